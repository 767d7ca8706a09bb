"""What a restructuring is told of a solved function, what it answers, and the builder that carries the answer out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from shardpass.analysis.constants import splat_of
from shardpass.graph.attrs import NO_ATTRS, Attrs
from shardpass.graph.builder import Builder
from shardpass.graph.cloning import clone_op
from shardpass.graph.ops import (
    CONTROL_FLOW,
    TO_GLOBAL,
    TO_LOCAL,
    WHILE,
    Block,
    BoundaryOp,
    ConstraintOp,
    Op,
    Traffic,
    Value,
    is_pure,
    walk,
)
from shardpass.graph.types import INDEX, Type
from shardpass.placement.layout import Annotation, Axes, Layout, clashes, count
from shardpass.rules.rule import Rule
from shardpass.spmd.builder import DeviceContext
from shardpass.spmd.encodings import PICK


class Solution(NamedTuple):
    """`layout` is a value's by propagation. `price` is what its traffic costs as solved, with that of making it.

    It takes a whole search to judge a proposal, so `is_worth_a_search` tells whether a promised gain is large enough.
    """

    layout: Callable[[Value], Layout]
    price: Callable[[Value], float]
    rule: Callable[[Op], Rule]
    context: DeviceContext
    reassociate: bool
    is_worth_a_search: Callable[[float], bool]

    def splits(self, values: Iterable[Value], axes: Axes) -> bool:
        """Whether any of the values is split by one of the axes."""
        taken = clashes(axes)
        return any(axis.bit & taken for value in values for axis in self.layout(value).axes)


Edit: TypeAlias = "Op | Callable[[Rebuilder], None]"
# For some blocks, what to put in place of their ops: ops to copy, and functions that build others.
Edits: TypeAlias = "dict[Block, list[Edit]]"
Restructuring: TypeAlias = Callable[[Block, Solution], Edits]


def blocks_of(block: Block) -> Iterator[Block]:
    """The block, and those of the control flow in it, unless they are per-device code."""
    yield block
    for op in block.ops:
        if op.regions and op.name in CONTROL_FLOW and not op.manual:
            for region in op.regions:
                yield from blocks_of(region)


def can_be_manual(op: Op, axes: Axes) -> bool:
    """Whether each device may run the op on data of its own: it has no effects, and says nothing of the axes."""
    taken = clashes(axes)
    for each in walk(Block(ops=[op])):
        stated = each.constraint.annotation if isinstance(each, ConstraintOp) else None
        named = (*stated.layout.axes, *stated.layout.partial) if stated else ()
        is_grouped = isinstance(each, ConstraintOp) and each.constraint.group is not None
        if each.manual or is_grouped or any(axis.bit & taken for axis in named):
            return False
        if any(value.type.opaque or value.type.is_quantized for value in (*each.operands, *each.results)):
            return False
    return is_pure(op)


class Rebuilder(Builder):
    """Builds a block anew, and leaves the old one as it is. `values` has the new value for each old one."""

    def __init__(self, proposal: Edits, values: dict[Value, Value], manual: Axes = ()) -> None:
        super().__init__()
        self.proposal, self.values, self.manual = proposal, values, manual
        self._made_by_axes: dict[Axes, dict[tuple[object, ...], list[Value]]] = defaultdict(dict, {manual: self._made})
        self._entered: dict[tuple[Value, Axes, int | None], Value] = {}

    def emit(
        self,
        name: str,
        operands: Sequence[Value],
        types: Iterable[Type],
        attrs: Attrs = NO_ATTRS,
        regions: tuple[Block, ...] = (),
        traffic: Traffic | None = None,
    ) -> list[Value]:
        first, results = len(self.ops), super().emit(name, operands, types, attrs, regions, traffic)
        for op in self.ops[first:]:
            op.manual = self.manual
        return results

    def region(self, types: Iterable[Type], build: Callable[..., Sequence[Value]]) -> Block:
        """A block within this one: `build` takes a builder and the arguments."""
        inner, arguments = Rebuilder(self.proposal, self.values, self.manual), [Value(type) for type in types]
        inner.loc = self.loc
        results = list(build(inner, *arguments))
        return Block(arguments, inner.ops, results)

    def rebuilt(self, block: Block, values: dict[Value, Value]) -> Block:
        """A copy, with the proposed steps unless it is per-device code by now."""
        inner, arguments = Rebuilder(self.proposal, values, self.manual), [Value(v.type) for v in block.arguments]
        values.update(zip(block.arguments, arguments))
        for step in block.ops if self.manual else self.proposal.get(block, block.ops):
            if isinstance(step, Op):
                inner.copy(step, values)
            else:
                step(inner)
        return Block(arguments, inner.ops, [values[value] for value in block.results], block.terminator)

    def copy(self, op: Op, values: dict[Value, Value]) -> None:
        """Add an op like this one, which reads what `values` has for its operands. Its results are entered there."""
        made = clone_op(op, values, self.rebuilt)
        made.manual = op.manual or self.manual
        self.ops.append(made)

    def copy_block(self, block: Block, arguments: Sequence[Value]) -> list[Value]:
        """Add the ops of one that reads nothing from outside, and give its results."""
        values = dict(zip(block.arguments, arguments))
        for op in block.ops:
            self.copy(op, values)
        return [values[value] for value in block.results]

    def repeat(self, trips: int, initial: Sequence[Value], trip: Callable[..., list[Value]]) -> list[Value]:
        """A counted loop. `trip` takes a builder, the counter and the carried values."""
        if trips == 1:
            return trip(self, self.constant(0), *initial)
        types = [INDEX, *(value.type for value in initial)]
        condition = self.region(types, lambda b, step, *_: [b.compare("LT", step, trips)])
        body = self.region(types, lambda b, step, *carried: [b.binary("add", step, 1), *trip(b, step, *carried)])
        return self.emit(WHILE, [self.constant(0), *initial], types, regions=(condition, body))[1:]

    # Per-device code

    @contextmanager
    def per_device(self, axes: Axes) -> Iterator[None]:
        """What is built in here is manual along the axes; with none, it is global."""
        outer, self.manual = self.manual, tuple(sorted(axes))
        self._made = self._made_by_axes[self.manual]
        yield
        self.manual, self._made = outer, self._made_by_axes[outer]

    def enter(self, value: Value, axes: Axes, dim: int | None = None) -> Value:
        """A device's part of a global value's dimension, which is padded to divide evenly; or else all of it."""
        if (value, axes, dim) not in self._entered:
            with self.per_device(()):
                padded = value if dim is None else self.pad(value, {dim: (0, -value.shape[dim] % count(axes), 0)})
            self._entered[value, axes, dim] = self.enter_tile(padded, axes, _on_dim(value, dim, axes))
        return self._entered[value, axes, dim]

    def enter_tile(self, value: Value, axes: Axes, layout: Layout) -> Value:
        """Under a layout that splits it evenly, by some of the axes."""
        with self.per_device(axes):
            if (number := splat_of(value)) is not None:
                return self.constant(number, value.type.local(layout))
            return self._cross(TO_LOCAL, value, value.type.local(layout), layout, axes)

    def shard(self, axes: Axes) -> Value:
        """This device's joint coordinate on the axes."""
        with self.per_device(()):
            numbers = self.iota(INDEX.with_shape((count(axes),)))
        with self.per_device(axes):
            return self.reshape(self.enter(numbers, axes, 0), ())

    def leave(self, value: Value, axes: Axes, dim: int) -> Value:
        """The devices' values, side by side in a dimension."""
        return self.leave_tile(value, axes, _on_dim(value, dim, axes))

    def leave_tile(self, value: Value, axes: Axes, layout: Layout) -> Value:
        type = value.type.with_shape(size * count(own) for size, own in zip(value.shape, layout.dims))
        return self._cross(TO_GLOBAL, value, type, layout, axes)

    def leave_as_term(self, value: Value, axes: Axes, combiner: str = "add") -> Value:
        """The devices' values, combined."""
        layout = Layout(((),) * value.type.rank, axes, "add" if combiner == PICK else combiner)
        return self._cross(TO_GLOBAL, value, value.type, layout, axes, picks=combiner == PICK)

    def _cross(self, name: str, value: Value, type: Type, layout: Layout, axes: Axes, picks: bool = False) -> Value:
        op = BoundaryOp(name, [value], [type], loc=self.loc, manual=tuple(sorted(axes)))
        op.annotation, op.outer = Annotation.closed(layout)._replace(manual=op.manual), ()
        op.picks = picks
        self.ops.append(op)
        return op.result


def replacing(block: Block, instead: Mapping[Op, Edit | None]) -> list[Edit]:
    """The block's ops, with other steps for some; None drops one."""
    return [step for op in block.ops if (step := instead.get(op, op)) is not None]


def _on_dim(value: Value, dim: int | None, axes: Axes) -> Layout:
    return Layout(axes if d == dim else () for d in range(value.type.rank))
