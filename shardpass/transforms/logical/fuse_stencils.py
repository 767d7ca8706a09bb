"""Finds the stencils of a function, and makes each one op. Like a fusion, it leaves the function itself unchanged.

%y = add (roll %x, 1), (roll %x, -1)
=>
%y = shardpass.stencil %x    // one exchange of rims, and its interior meanwhile
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence

from shardpass.analysis.uses import Uses
from shardpass.graph.cloning import draft
from shardpass.graph.ops import CONSTRAINT, CONTROL_FLOW, Block, Op, Value, is_pure, notes_of, type_of, uses
from shardpass.placement.layout import Layout
from shardpass.rules.elementwise import ELEMENTWISE
from shardpass.rules.lookup import likeness
from shardpass.rules.rearranging import REARRANGING, Rearrangement, boxes_of
from shardpass.rules.stencils import STENCIL, Origins, Read, Scheme, Stencil, across, reads, scheme_of
from shardpass.rules.traps import divides_integers
from shardpass.spmd.halos import Offset, Ring

Layouts = Mapping[Value, Layout]
_HORIZON = 128  # ops between two of a stencil's own. It keeps the search linear, and is several equations of a solver


def reads_of(op: Op, layouts: Layouts) -> list[list[Read]] | None:
    """For each result, the tensors that it reads and how far across tiles; None if no stencil can take the op."""
    layout = layouts.get(op.result) if op.results else None
    if layout is None or not layout.axes or layout.partial or op.regions or op.manual or notes_of(op):
        return None
    types = [value.type for value in (*op.operands, *op.results)]
    if any(type.opaque or type.is_quantized or not type.size for type in types):
        return None
    if (layers := boxes_of(op)) is not None:
        fits = all(each.step == each.stride == 1 for boxes in layers for box in boxes for each in box.segments)
    elif op.name == CONSTRAINT:
        fits = layouts.get(op.operands[0]) is layout
    else:  # a halo may hold garbage, so nothing must trap on it
        fits = op.name in ELEMENTWISE and not divides_integers(op)
    if not fits:
        return None
    lengths = [max(sizes) for sizes in zip(*(type.shape for type in types if type.shape))]
    # A ring of one tile, so that a shift is measured around the tensor's own length.
    rings = [Ring(dim, (), lengths[dim], closed=True) for dim, axes in enumerate(layout.dims) if axes]
    found = [[(source, across(by, layout)) for source, by in reads(op, result, rings)] for result in op.results]
    tiles = layout.local_shape(tuple(lengths))
    near = all(2 * abs(by) <= tile for own in found for _, shift in own for by, tile in zip(shift, tiles))
    return found if near else None


def shifting(ops: Sequence[Op], layouts: Layouts) -> list[Op]:
    """Those that can be part of a stencil, and read across the edges of tiles."""
    found, known = [], dict[object, bool]()
    for op in ops:
        if op.name in REARRANGING or isinstance(op, Rearrangement):
            key = likeness(op), *map(layouts.get, op.results)
            if key not in known:
                known[key] = any(any(shift) for own in reads_of(op, layouts) or () for _, shift in own)
            found += [op] * known[key]
    return found


def is_one_step(body: Block, layouts: Layouts) -> bool:
    """Whether no op reads, at several offsets, what another has made of several offsets."""
    return sum(isinstance(op, Stencil) for op in fuse_stencils(body, layouts, 1, False).ops) == 1


def fuse_stencils(body: Block, layouts: Layouts, depth: int, interior_first: bool) -> Block:
    """A draft. Each stencil has at most `depth` steps, where a step reads the one before it at several offsets."""
    counts, schemes = Uses(body).counts, _Schemes(interior_first)
    return draft(body, lambda ops: _StencilFinder(ops, layouts, counts).fused(depth, schemes))


class _Schemes:
    """Stencils that do the same share one, and so their code is built once."""

    def __init__(self, interior_first: bool) -> None:
        self._interior_first, self._known = interior_first, dict[object, Scheme | None]()

    def of(self, body: Block, layout: Layout) -> Scheme | None:
        values = (*body.arguments, *(value for op in body.ops for value in op.results))
        number = {value: index for index, value in enumerate(values)}.__getitem__
        ops = ((likeness(op), boxes_of(op), *map(number, op.operands)) for op in body.ops)
        key = layout, *map(type_of, body.arguments), *ops, *map(number, body.results)
        if key not in self._known:
            self._known[key] = scheme_of(body, layout, self._interior_first)
        return self._known[key]


class _StencilFinder:
    def __init__(self, ops: list[Op], layouts: Layouts, counts: Mapping[Value, int]) -> None:
        self._ops, self._layouts, self._counts = ops, layouts, counts
        self._reads = {op: found for op in ops if (found := reads_of(op, layouts)) is not None}
        self._seeds = {op for op, found in self._reads.items() if any(any(by) for own in found for _, by in own)}
        self._shifts: dict[Value, set[Offset]] = defaultdict(set)  # at which each value is read
        for value, shift in (read for found in self._reads.values() for own in found for read in own):
            self._shifts[value].add(shift)

    def fused(self, depth: int, schemes: _Schemes) -> list[Op]:
        done, rest = list[Op](), deque(self._ops)
        while rest:
            if (seed := rest[0]) not in self._seeds:
                done.append(rest.popleft())
                continue
            layout = self._layouts[seed.result]
            before, members, after = self._grown(rest, layout, depth)
            done += before
            done[-_HORIZON:], members = self._with_producers(done[-_HORIZON:], members, layout)
            members, tail = self._without_tail(members)
            body = self._body(members)
            if scheme := schemes.of(body, layout):
                stencil = Stencil(STENCIL, body.arguments, (), loc=seed.loc).standing_for(body.results)
                stencil.scheme, members = scheme, [stencil]
            done += members
            rest.extendleft(reversed(tail + after))
            self._seeds.difference_update(members)
        return done

    def _joins(self, op: Op, layout: Layout) -> bool:
        return op in self._reads and self._layouts[op.result] is layout

    def _grown(self, ops: deque[Op], layout: Layout, depth: int) -> tuple[list[Op], list[Op], list[Op]]:
        """Takes ops: those that go before the stencil that the first begins, its own, and those that go after it.

        It passes no effect.
        """
        before: list[Op] = []
        members: list[Op] = []
        after: list[Op] = []
        late: set[Value] = set()
        steps: dict[Value, int] = {}
        origins = Origins()

        def step(value: Value, shift: Offset) -> int:
            return steps.get(value, 1) + (origins.is_mixed(value) and any(shift) and len(self._shifts[value]) > 1)

        passed = 0  # ops since the last member
        while ops and passed < _HORIZON and ops[0].name not in CONTROL_FLOW and is_pure(ops[0]):
            op, passed = ops.popleft(), passed + 1
            follows, waits = any(value in steps for value in uses(op)), not late.isdisjoint(uses(op))
            if not waits and self._joins(op, layout) and (follows or op in self._seeds):
                own = [max((step(*read) for read in found), default=1) for found in self._reads[op]]
                if max(own) <= depth:
                    members.append(op)
                    passed = 0
                    steps.update(zip(op.results, own))
                    for result, found in zip(op.results, self._reads[op]):
                        origins.add(result, [read for read in found if not is_splat(read[0])])
                    continue
            (after if follows or waits else before).append(op)
            late.update(op.results if follows or waits else ())
        return before, members, after

    def _with_producers(self, before: list[Op], members: list[Op], layout: Layout) -> tuple[list[Op], list[Op]]:
        """Takes in what only the stencil reads, so that it need not be stored."""
        read, taken = Counter(_operands(members)), dict[Op, None]()
        for op in reversed(before):
            if self._joins(op, layout) and all(read[value] == self._counts[value] for value in op.results):
                taken[op] = None
                read.update(op.operands)
        return [op for op in before if op not in taken], [*reversed(taken), *members]

    def _without_tail(self, members: list[Op]) -> tuple[list[Op], list[Op]]:
        """Leaves out last ops that need only what is stored anyway: their users may compute them on the fly."""
        read, tail = Counter(_operands(members)), dict[Op, None]()
        made = {value for op in members for value in op.results}
        for op in reversed(members):
            stored = all(read[value] < self._counts[value] for value in op.operands if value in made)
            if stored and op not in self._seeds and not any(read[value] for value in op.results):
                tail[op] = None
                read.subtract(op.operands)
        return [op for op in members if op not in tail], [*reversed(tail)]

    def _body(self, members: list[Op]) -> Block:
        read, made = Counter(_operands(members)), [value for op in members for value in op.results]
        splats = [value.op for value in read if value.op and is_splat(value)]
        ops, own = [*splats, *members], {*made, *(op.result for op in splats)}
        inputs = [value for value in dict.fromkeys(_operands(ops)) if value not in own]
        return Block(inputs, ops, [value for value in made if read[value] < self._counts[value]])


def _operands(ops: Sequence[Op]) -> Iterator[Value]:
    return (value for op in ops for value in op.operands)


def is_splat(value: Value) -> bool:
    op = value.op
    return bool(op and op.name == "stablehlo.broadcast_in_dim" and value.shape and not op.operands[0].shape)
