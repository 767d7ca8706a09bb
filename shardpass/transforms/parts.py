"""Computes an op a part at a time. Its rule says how, as if the parts lay on devices of their own."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from weakref import WeakKeyDictionary

from shardpass.analysis.uses import Uses
from shardpass.cost.timeline import Simulator
from shardpass.graph.builder import Builder
from shardpass.graph.ops import (
    COLLECTIVES,
    Block,
    Op,
    Value,
    inherit_notes,
    is_kept_composite,
    is_pure,
    remove_dead_ops,
)
from shardpass.placement.devices import Devices
from shardpass.placement.layout import Axes, Layout
from shardpass.rules.collectives import across_other_axes
from shardpass.rules.lookup import likeness, rule_for
from shardpass.rules.rule import Arithmetic, InfeasibleError, Parallel, Reduced, Rule, Site
from shardpass.rules.scans import is_inexact_product
from shardpass.spmd.builder import DeviceBuilder, DeviceContext
from shardpass.target.target import Target


@dataclass(eq=False)
class Division:
    """`dims` has, for each port, the dimension that is cut, if any. A result without one is combined from terms.

    `code` takes a part of each operand and, if it needs that, the part's number.
    """

    rule: Rule
    dims: tuple[int | None, ...]
    recorded: Callable[[], Block]

    @cached_property
    def code(self) -> Block:
        return self.recorded()

    def part(self, b: Builder, operands: Sequence[Value], number: Value) -> list[Value]:
        return b.inline(self.code, [*operands, number][: len(self.code.arguments)])


class _PartBuilder(DeviceBuilder):
    number: Value

    def coordinate(self, axes: Axes) -> Value:
        return self.number if axes else self.constant(0)


@dataclass(frozen=True)
class Parts:
    """With `reassociate`, a sum may be cut into terms. Like ops share what is found for the first of them.

    The rule of a custom call speaks of global shapes, so such a call is cut only where the ops `are_global`.
    """

    count: int
    reassociate: bool
    are_global: bool = False
    _rules: dict[Hashable, tuple[Rule | None, dict[int, Division | None]]] = field(default_factory=dict, compare=False)

    @cached_property
    def _context(self) -> DeviceContext:
        return DeviceContext(Devices(self.count), Target())

    def division(self, op: Op, port: int, dim: int) -> Division | None:
        """How the op works on equal, consecutive parts of one dimension; None if it cannot."""
        key = likeness(op)
        rule, by_factor = self._rules.get(key) or self._rules.setdefault(key, (_rule_of(op, self.are_global), {}))
        if rule is None or not (factors := rule.ports[port][dim]):
            return None
        if factors[0] not in by_factor:
            by_factor[factors[0]] = self._divided(op, rule, factors[0])
        return by_factor[factors[0]]

    def _divided(self, op: Op, rule: Rule, index: int) -> Division | None:
        factor = rule.factors[index]
        if factor.size % self.count or any(index in own[1:] for dims in rule.ports for own in dims):
            return None
        dims = tuple(next((d for d, own in enumerate(each) if index in own), None) for each in rule.ports)
        sums = None in dims[len(op.operands) :]
        if type(factor) is not (Reduced if sums else Parallel) or (sums and not self.reassociate):
            return None
        if sums and (rule.arithmetic is Arithmetic.NONE or is_inexact_product(op.result.type, rule.combiner)):
            return None  # adding up picks would change their bits
        division = Division(rule, dims, partial(self._code, op, rule, index, dims))
        try:  # only a rule's own code can fail, or hold traffic
            return None if rule.lower and any(each.traffic for each in division.code.ops) else division
        except InfeasibleError:
            return None

    def _code(self, op: Op, rule: Rule, factor: int, dims: Sequence[int | None]) -> Block:
        axes, values, n = self._context.devices.grids[0].axes, (*op.operands, *op.results), len(op.operands)
        layouts = [Layout(axes if d == dim else () for d in range(v.type.rank)) for v, dim in zip(values, dims)]
        tiles = [Value(value.type.local(layout)) for value, layout in zip(op.operands, layouts)]
        b = _PartBuilder(self._context)
        b.number = Value(b.constant(0).type)
        split = [axes if index == factor else () for index in range(len(rule.factors))]
        site = Site(b, op, rule, split, tiles, layouts[:n], layouts[n:])
        code = Block([*tiles, b.number], b.ops, list(rule.lower(site) if rule.lower else site.same()))
        remove_dead_ops(code)
        inherit_notes(op, code.ops, code.results)
        if not Uses(code).counts[b.number]:
            code.arguments.pop()
        return code


_known: WeakKeyDictionary[Simulator, dict[int, Parts]] = WeakKeyDictionary()


def parts_for(simulator: Simulator, count: int) -> Parts:
    """The candidates for one program have one simulator, and most of their ops in common."""
    return _known.setdefault(simulator, {}).setdefault(count, Parts(count, simulator.target.reassociate))


def _rule_of(op: Op, is_global: bool) -> Rule | None:
    if (op.name == "stablehlo.custom_call" and not is_global) or not is_pure(op) or is_kept_composite(op):
        return None
    values = (*op.operands, *op.results)
    if any(value.type.opaque or value.type.is_quantized or not value.type.size for value in values):
        return None
    return across_other_axes(op) if op.name in COLLECTIVES else rule_for(op)
