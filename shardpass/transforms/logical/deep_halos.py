"""Runs several trips of a counted loop on one exchange of rims. Like a fusion, it leaves the function itself unchanged.

    while %i < 8 { %u = step %u; %i += 1 }
    =>
    while %i < 8 { %u = shardpass.stencil {trips = 4} %u; %i += 4 }

The trips stay a loop, on the tile and its halo. Unrolled, a back end may fuse them, and compute each many times over.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from shardpass.analysis.loops import Counted, carried_by, counted
from shardpass.analysis.uses import dependents
from shardpass.graph.builder import Builder
from shardpass.graph.cloning import draft
from shardpass.graph.ops import CONTROL_FLOW, WHILE, Block, Op, Value, captures, is_pure, type_of
from shardpass.placement.layout import Layout
from shardpass.rules.elementwise import ELEMENTWISE
from shardpass.rules.stencils import STENCIL, Stencil, scheme_of
from shardpass.transforms.logical.fuse_stencils import is_splat, reads_of


def deepen_halos(block: Block, layouts: dict[Value, Layout], trips: int, is_wanted: Callable[[Block], bool]) -> Block:
    """A draft in which each loop of stencil ops runs so many `trips` at a time. The layouts of new values are added."""

    def deepened(op: Op) -> list[Op]:
        count = _countable(op, trips)
        return (count and is_wanted(op.regions[1]) and _Trips(op, count, layouts).grouped(trips)) or [op]

    return draft(block, lambda ops: [made for op in ops for made in deepened(op)])


def _countable(op: Op, trips: int) -> Counted | None:
    count = counted(op) if op.name == WHILE and is_pure(op) else None
    if count is None or count.trips < trips or any(inner.name in CONTROL_FLOW for inner in op.regions[1].ops):
        return None
    low, high = op.operands[count.place].type.integer_range
    return count if low <= trips * count.counter.step <= high else None


class _Trips:
    """The ops of a loop that differ from trip to trip, as a `step` from the values that it changes to their next.

    The `loop` is a draft's own. Its other ops are `fixed`, and move out of it.
    """

    def __init__(self, loop: Op, count: Counted, layouts: dict[Value, Layout]) -> None:
        self._loop, self._count, self._layouts = loop, count, layouts
        body = loop.regions[1]
        self._places = [place for place, each in enumerate(carried_by(loop)) if not each.is_invariant]
        changing = [body.arguments[place] for place in self._places]
        varying = dependents(body.ops, changing)
        self._fixed = [op for op in body.ops if op.results and varying.isdisjoint(op.results)]
        own = [op for op in body.ops if not varying.isdisjoint(op.results)]
        self._step = Block(changing, own, [body.results[place] for place in self._places])
        splats = [value.op for value in captures(self._step) if value.op and is_splat(value)]
        self._step.ops[:0] = splats
        self._step.arguments = [*changing, *captures(self._step)]

    def grouped(self, trips: int) -> list[Op] | None:
        """The trips that are left over run first, so that the condition stays as it is."""
        loop, body, count = self._loop, self._loop.regions[1], self._count
        layout = self._shared_layout()
        invariants = {each.argument: each.initial for each in carried_by(loop) if each.is_invariant}
        reads_argument = any(value in invariants for op in self._fixed for value in op.operands)
        if layout is None or reads_argument or not scheme_of(self._step, layout, False, trips):
            return None
        before, inside = Builder(), Builder()
        before.loc = inside.loc = loop.loc
        index = body.arguments[count.place]
        if left_over := count.trips % trips:
            loop.operands = self._advanced(before, layout, loop.operands, left_over)
            loop.operands[count.place] = before.constant(count.counter.after(left_over), index.type)
        body.results = self._advanced(inside, layout, body.arguments, trips)
        body.results[count.place] = inside.binary("add", index, trips * count.counter.step)
        body.ops = inside.ops
        return [*self._fixed, *before.ops, loop]

    def _shared_layout(self) -> Layout | None:
        """That of all tensors, if each op is one of a stencil, or works on scalars alone."""
        tensors = [value for value in self._step.results if value.shape]
        tensors += self._step.arguments[: len(self._places)]
        for op in self._step.ops:
            if not op.result.shape:
                fits = op.name in ELEMENTWISE and not op.manual
            elif not (fits := is_splat(op.result)):
                fits = reads_of(op, self._layouts) is not None
                tensors += op.results
            if not fits:
                return None
        found = {self._layouts.get(value) for value in tensors if value.shape}
        is_plain = not any(value.type.opaque for value in self._step.arguments)
        return found.pop() if len(found) == 1 and is_plain else None

    def _advanced(self, b: Builder, layout: Layout, carried: Sequence[Value], trips: int) -> list[Value]:
        given = dict(zip(self._loop.regions[1].arguments, carried))
        operands = [given.get(value, value) for value in self._step.arguments]
        stencil = Stencil(STENCIL, operands, map(type_of, self._step.results), loc=b.loc)
        scheme = scheme_of(self._step, layout, False, trips)
        assert scheme is not None
        stencil.scheme = scheme
        b.ops.append(stencil)
        self._layouts.update((value, layout) for value in stencil.results if value.shape)
        made = dict(zip(self._places, stencil.results))
        return [made.get(place, value) for place, value in enumerate(carried)]
