"""Finds a dimension that a program may work through a part at a time, and the ops that can."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from shardpass.analysis.constants import is_filled_with
from shardpass.analysis.loops import passed_values
from shardpass.analysis.memory_spaces import destination
from shardpass.analysis.uses import Uses, producers
from shardpass.graph.cloning import clone
from shardpass.graph.connected import Connected
from shardpass.graph.ops import (
    BARRIER,
    CONTROL_FLOW,
    WHILE,
    Block,
    ConstraintOp,
    Op,
    Value,
    captures,
    is_pure,
    uses,
    walk,
)
from shardpass.rules.linearity import is_safe
from shardpass.rules.rule import Rule
from shardpass.transforms.parts import Division, Parts

_MOST_TRIED = 3  # dimensions, the heaviest first; a batch is in every activation, so few others outweigh it
_LEAST_SHARE = 0.5  # of the bytes that have the dimension. With less in the loop, the rest decides the peak
PASSING = CONTROL_FLOW | {BARRIER}
IOTA = "stablehlo.iota"

RuleOf = Callable[[Op], Rule]


def filler_of(value: Value) -> Op | None:
    """The op that fills the value with one scalar, or leaves it blank. Any of its dimensions may be cut."""
    op = value.op
    if op is None or op.manual or not value.shape or value.type.opaque:
        return None
    is_spread = op.name == "stablehlo.broadcast_in_dim" and not op.operands[0].shape
    return (
        op if is_spread or is_blank(value) or (op.name == "stablehlo.constant" and is_filled_with(value, 0)) else None
    )


def is_blank(value: Value) -> bool:
    return value.op is not None and value.op.attrs.string("call_target_name") == "AllocateBuffer"


@dataclass(eq=False)
class Batch:
    """`dims` has the dimension of each value that has it. Each is `size` major positions, times some rest."""

    dims: dict[Value, int]
    size: int

    def weight(self, ops: Iterable[Op]) -> int:
        every = walk(Block(ops=list(ops)))
        return sum(value.type.bytes for op in every for value in op.results if value in self.dims)


def batches_of(body: Block, rule_of: RuleOf) -> list[Batch]:
    """The heaviest few."""
    return sorted(_batches(body, rule_of), key=lambda each: -sum(value.type.bytes for value in each.dims))[:_MOST_TRIED]


def batch_with(body: Block, rule_of: RuleOf, place: tuple[Value, int]) -> Batch | None:
    """The one that has this dimension of a value."""
    return next((each for each in _batches(body, rule_of) if each.dims.get(place[0]) == place[1]), None)


def _batches(body: Block, rule_of: RuleOf) -> list[Batch]:
    """The dimensions that ops tie together, if no value has two of them."""
    tied, names, sizes = Connected[tuple[Value, int]](), dict[tuple[Value, int], tuple[Value, int]](), []

    def join(places: Iterable[tuple[Value, int]], size: int) -> None:
        if own := [names.setdefault(each, each) for each in places if not filler_of(each[0])]:
            tied.join(own)
            sizes.append((own[0], size))

    for op in walk(body):
        if op.name in PASSING:
            for given, made in passed_values(op):
                for dim, size in enumerate(given[0].shape):
                    join(((value, dim) for value in (*given, *made)), size)
        elif op.results:
            rule, values = rule_of(op), (*op.operands, *op.results)
            for index, factor in enumerate(rule.factors):
                ports = zip(values, rule.ports)
                join(((v, d) for v, dims in ports for d, own in enumerate(dims) if own[:1] == (index,)), factor.size)
    common: dict[tuple[Value, int], int] = {}
    for place, size in sizes:
        common[tied.leader(place)] = math.gcd(common.get(tied.leader(place), 0), size, place[0].shape[place[1]])
    found = [Batch(dict(each), common[tied.leader(each[0])]) for each in tied.sets() if len(dict(each)) == len(each)]
    return [each for each in found if each.size > 1]


def closed_block(ops: Sequence[Op], results: Sequence[Value], first: Sequence[Value] = ()) -> tuple[Block, list[Value]]:
    """A copy of the ops that takes all that it reads as arguments, and the values that these stand for.

    It makes fillers itself, as each may be cut in several ways, and scalar constants, so that they stay known.
    """
    block = Block(list(first), list(ops), list(results))
    block.ops[:0] = filter(None, map(filler_of, captures(block)))
    block.ops[:0] = (v.op for v in captures(block) if v.op and v.op.name == "stablehlo.constant" and not v.shape)
    block.arguments += captures(block)
    return clone(block), block.arguments


class Cut:
    """The ops of a block that run `inside` a loop over the parts, and those that must wait until `after` it.

    In the loop, each of the `terms` is one part's share of a value, by that combiner. An op that needs such a value
    complete runs after the loop. If much depends on it, all that it needs runs whole, before the loop.
    """

    def __init__(self, body: Block, batch: Batch, parts: Parts, rule_of: RuleOf) -> None:
        self.batch, self.parts, self._rule_of = batch, parts, rule_of
        self._body, self._counts = body, Uses(body).counts
        self.divisions: dict[Op, Division] = {}
        self.terms: dict[Value, str] = {}
        self.inside: dict[Op, None] = {}
        self.after: dict[Op, None] = {}
        total = batch.weight(body.ops)
        self.is_sound = self._assign(set())
        if batch.weight(self.after) > (1 - _LEAST_SHARE) / 2 * total:
            waiting = producers(body.ops, (value for op in self.after for value in op.results if value in batch.dims))
            syncs = [op for op in waiting if op in self.after and batch.dims.keys().isdisjoint(op.results)]
            self.is_sound = self._assign(set(producers(body.ops, (value for op in syncs for value in op.results))))
        self.is_sound &= batch.weight(self.inside) > _LEAST_SHARE * total

    def _assign(self, whole: set[Op]) -> bool:
        """False if effects would change their order."""
        self.terms, self.inside, self.after = {}, {}, {}
        looped, late, effect_is_late = set[Value](), set[Value](), False
        for op in self._body.ops:
            read, is_ordered = uses(op), not is_pure(op)
            is_early = late.isdisjoint(read) and looped.isdisjoint(read)
            if op in whole or (is_early and op.results and filler_of(op.result)):
                if is_ordered and effect_is_late:
                    return False
            elif late.isdisjoint(read) and self._is_touched(op, looped) and self._runs_on_parts(op, is_outermost=True):
                self.inside[op] = None
                looped.update(op.results)
            elif not is_early or (is_ordered and effect_is_late):
                self.after[op] = None
                late.update(op.results)
                effect_is_late |= is_ordered
        return True

    def _is_touched(self, op: Op, looped: set[Value]) -> bool:
        read = uses(op)
        return not looped.isdisjoint(read) or (bool(op.results) and self._has_batch((*read, *op.results)))

    def _has_batch(self, values: Iterable[Value]) -> bool:
        return not self.batch.dims.keys().isdisjoint(values)

    def _runs_on_parts(self, op: Op, is_outermost: bool = False) -> bool:
        """If so, it notes the terms among the results."""
        if not is_pure(op) or op.manual or destination(op):
            return False
        if op.name in PASSING:
            known = dict(self.terms)
            if not (follows := self._passes(op)):
                self.terms = known
            return follows
        if not op.results:
            return True
        if carriers := {port for port, value in enumerate(op.operands) if value in self.terms}:
            # Each term that leaves the loop takes a buffer, so none is copied or grown on its way out.
            terms = [op.operands[port] for port in carriers]
            if is_outermost and any(self._counts[v] > 1 or v.type.size < op.result.type.size for v in terms):
                return False
            carries = not self._has_batch((*op.operands, *op.results)) and self._carries(op, carriers)
            if carries or not is_outermost:  # its other operands may yet turn out to be terms, by way of the loop
                self.terms.update(dict.fromkeys(op.results, "add"))
            return carries
        return not self._has_batch((*op.operands, *op.results)) or self._divides(op)

    def _carries(self, op: Op, carriers: set[int]) -> bool:
        rule = self._rule_of(op)
        linear = (set(ports) for ports in ([{0}] if isinstance(op, ConstraintOp) else rule.linear))
        own = (ports for ports in linear if carriers <= ports and self._are_terms(op.operands[port] for port in ports))
        return any(is_safe(op, rule, ports) for ports in own)

    def _are_terms(self, values: Iterable[Value]) -> bool:
        return all(self.terms.get(each) == "add" or is_blank(each) or is_filled_with(each, 0) for each in values)

    def _divides(self, op: Op) -> bool:
        values, dims = (*op.operands, *op.results), self.batch.dims
        if isinstance(op, ConstraintOp):
            return not (op.constraint.annotation and op.constraint.annotation.layout.partial)
        if op.name == IOTA and op.result.type.is_integer:
            return True
        port = next(port for port, value in enumerate(values) if value in dims)
        division = self.parts.division(op, port, dims[values[port]])
        # The parts are strided, so code that places a part by its number would be wrong.
        if division is None or len(division.code.arguments) > len(op.operands):
            return False
        if any(dims.get(value) != dim for value, dim in zip(values, division.dims) if not filler_of(value)):
            return False
        if summed := [value for value in op.results if value not in dims]:
            rule = division.rule
            identity = summed[0].type.identity(rule.combiner)
            if identity is None or not all(is_filled_with(op.operands[port], identity) for port in rule.accumulates):
                return False
            self.terms.update(dict.fromkeys(summed, rule.combiner))
        self.divisions[op] = division
        return True

    def _passes(self, op: Op) -> bool:
        """What control flow hands on is a term wherever one may be, and none decides which way it goes."""
        passed, known = passed_values(op), -1
        while known < (known := len(self.terms)):
            inner = [self._runs_on_parts(each) or not each.results for region in op.regions for each in region.ops]
            for given, made in passed:
                if not self.terms.keys().isdisjoint(given):
                    self.terms.update(dict.fromkeys(made, "add"))
        deciding = op.regions[0].results if op.name == WHILE else () if op.name == BARRIER else op.operands
        are_alike = all(made[0] not in self.terms or self._are_terms(given) for given, made in passed)
        return all(inner) and are_alike and self.terms.keys().isdisjoint(deciding)


class IndependentCut(Cut):
    """The parts have nothing to do with each other, nor with where they lie. Each takes the `votes` by itself."""

    def __init__(self, body: Block, batch: Batch, parts: Parts, rule_of: RuleOf, votes: Container[Op]) -> None:
        self._votes = votes
        super().__init__(body, batch, parts, rule_of)

    @classmethod
    def of(cls, body: Block, batch: Batch, parts: Parts, rule_of: RuleOf, votes: Container[Op] = ()) -> Self | None:
        if batch.size % parts.count:
            return None
        cut = cls(body, batch, parts, rule_of, votes)
        touched = (op for op in body.ops if cut._has_batch((*uses(op), *op.results)))
        return cut if not cut.terms and all(op in cut.inside for op in touched) else None

    def _divides(self, op: Op) -> bool:
        if op.name == IOTA and self.batch.dims[op.result] == op.attrs.integer("iota_dimension"):
            return False
        divides = super()._divides(op)
        if op in self._votes:
            self.terms.pop(op.result, None)
        return divides


def cuts_of(body: Block, batches: Sequence[Batch], parts: Parts, rule_of: RuleOf) -> Iterator[Cut]:
    cuts = (Cut(body, batch, parts, rule_of) for batch in batches if batch.size % parts.count == 0)
    return (cut for cut in cuts if cut.is_sound)
