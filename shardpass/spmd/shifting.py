"""Carries out the shift planner's plans: every halo, slice, pad and realignment of a split dimension."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardpass.graph.attrs import i64_array, struct
from shardpass.graph.ops import Value
from shardpass.graph.types import INDEX, Scalar, Type
from shardpass.placement.layout import Axes, count, tile_size
from shardpass.spmd.builder import DeviceBuilder
from shardpass.spmd.shift_planner import Interval, Segment, launch_length, merged, plan_rounds

# A window is selected from up to this many slices of the pool, which a back end fuses. Of more, it is gathered.
_MAX_SLICES = 8


class _Piece(NamedTuple):
    """From position `begin` on, a window is the slice of the pool that starts at `origin`."""

    begin: int
    origin: int


class Read(NamedTuple):
    """What each shard wants of one dimension.

    `segment` lays the source out along a line, of which the first `size` positions matter.
    Shard j, by its coordinate on `axes`, wants `length` positions from `j * pitch` on, or from `starts[j]` if given.
    """

    segment: Segment
    size: int
    axes: Axes
    length: int
    pitch: int
    starts: tuple[int, ...] = ()

    def start(self, shard: int) -> int:
        return self.starts[shard] if self.starts else shard * self.pitch

    def positions(self, b: DeviceBuilder) -> Value:
        """Where on the line this device's window lies."""
        if not self.starts:
            return b.positions(self.axes, self.pitch, self.length)
        start = b.lookup(self.axes, self.starts)
        iota = b.iota((start.type if isinstance(start, Value) else INDEX).with_shape((self.length,)))
        return b.binary("add", iota, start)

    def narrowed(self) -> Read | None:
        """Of only the part of each window that the segment reaches, if that is at most half."""
        starts = list(map(self.start, range(count(self.axes))))
        parts = [self.segment.clipped(start, min(start + self.length, self.size)) for start in starts]
        length = max((part.last + 1 - part.start for part in parts if part.length), default=self.length)
        own = (
            min(part.start, start + self.length - length) if part.length else start
            for part, start in zip(parts, starts)
        )
        return self._replace(length=length, starts=tuple(own)) if 0 < 2 * length <= self.length else None

    def needs(self) -> list[Interval | None]:
        """The source positions that each shard needs."""
        starts = map(self.start, range(count(self.axes)))
        return [self.segment.clipped(start, min(start + self.length, self.size)).sources() for start in starts]


class _Stretch(NamedTuple):
    """Global positions [start, stop) lie in the pool at their own number plus `shift`."""

    start: int
    stop: int
    shift: int

    def within(self, outer: _Stretch) -> _Stretch | None:
        """The part that this span maps into `outer`, which maps it on."""
        start, stop = max(self.start, outer.start - self.shift), min(self.stop, outer.stop - self.shift)
        return _Stretch(start, stop, self.shift + outer.shift) if start < stop else None


def fetch(
    b: DeviceBuilder, value: Value, shape: Sequence[int], held: Sequence[Axes], requests: Sequence[Mapping[int, Read]]
) -> list[Value]:
    """For each request, a read for some dimensions, this device's window. Off the segment, it is garbage.

    `value` is a tile of a tensor of `shape`. Each dimension that is read is `held` whole or split by the read's axes.
    All requests name the same dimensions, and what several of them need is sent once.
    """
    pools: dict[int, list[list[_Stretch]]] = {}
    every = {dim: list(dict.fromkeys(request[dim] for request in requests)) for dim in requests[0]}
    thin = {dim: own for dim, reads in every.items() if len(every) > 1 == len(reads) and (own := reads[0].narrowed())}
    # Dimensions that shrink go first, so that later messages are thin. Going one by one brings the corners along.
    for dim in sorted(every, key=lambda d: max(thin.get(d, read).length for read in every[d]) / value.shape[d]):
        reads = [thin[dim]] if dim in thin else every[dim]
        if held[dim]:
            value, spans = _pool(b, value, dim, shape[dim], reads[0].axes, _needs(reads), _lattice(reads))
        else:
            spans = [[_Stretch(0, shape[dim], 0)]] * count(reads[0].axes)
        if len(reads) == 1:
            value = _pick(b, value, dim, spans, reads[0])
        else:
            pools[dim] = spans
    for dim, own in thin.items():
        (read,) = every[dim]
        starts = [need and read.start(shard) - own.start(shard) for shard, need in enumerate(own.needs())]
        value = slide(b, value, dim, read.axes, starts, read.length)
    windows = []
    for request in requests:
        window = value
        for dim, spans in pools.items():
            window = _pick(b, window, dim, spans, request[dim])
        windows.append(window)
    return windows


def fetch_jointly(b: DeviceBuilder, dim: int, sources: Sequence[tuple[Value, Sequence[Read]]]) -> list[Value]:
    """The windows of all reads, in order, of tiles that differ only in one split dimension.

    The tiles are joined into one, so that a shard that is idle in a round for one source can send another.
    """
    pool, spans = _joint_pool(b, dim, sources)
    return [_pick(b, pool, dim, found, read) for (_, reads), found in zip(sources, spans) for read in reads]


def splice(b: DeviceBuilder, dim: int, sources: Sequence[tuple[Value, Sequence[Read]]]) -> Value:
    """Like `fetch_jointly`, for plain segments that lie side by side on one line: the one window that they fill."""
    pool, spans = _joint_pool(b, dim, sources)
    first = sources[0][1][0]
    pieces: list[list[_Piece]] = [[] for _ in range(count(first.axes))]
    for (_, reads), found in zip(sources, spans):
        for read in reads:
            for shard, need in enumerate(read.needs()):
                origin = read.segment.source + read.start(shard) - read.segment.start
                pieces[shard] += _pieces(found[shard], need, origin) if need else ()
    return _assembled(b, pool, dim, first.axes, list(map(sorted, pieces)), first.length)


def _joint_pool(
    b: DeviceBuilder, dim: int, sources: Sequence[tuple[Value, Sequence[Read]]]
) -> tuple[Value, list[list[list[_Stretch]]]]:
    """One pool for all sources, and for each source and shard where it finds what."""
    axes, tiles = sources[0][1][0].axes, [value.shape[dim] for value, _ in sources]
    shards, width, places = range(count(axes)), sum(tiles), list(itertools.accumulate([0, *tiles]))
    # For each source and shard: stretches of the source, each with the shift to its place in the joined dimension.
    wanted = [
        [
            [
                _Stretch(max(low, owner * tile), min(high, (owner + 1) * tile), owner * (width - tile) + place)
                for low, high in merged(intervals)
                for owner in range(low // tile, (high - 1) // tile + 1)
            ]
            for intervals in _needs(reads)
        ]
        for (_, reads), tile, place in zip(sources, tiles, places)
    ]
    needs = [[(start + shift, stop + shift) for own in wanted for start, stop, shift in own[j]] for j in shards]
    pool, spans = _pool(b, b.concatenate([value for value, _ in sources], dim), dim, width * len(shards), axes, needs)
    starts = [[span.start for span in held] for held in spans]

    def found(part: _Stretch, shard: int) -> list[_Stretch]:
        first, last = (bisect.bisect_right(starts[shard], at + part.shift) for at in (part.start, part.stop - 1))
        return [met for span in spans[shard][max(first - 1, 0) : last] if (met := part.within(span))]

    return pool, [[[met for part in own[j] for met in found(part, j)] for j in shards] for own in wanted]


def overlay(b: DeviceBuilder, window: Value, request: Mapping[int, Read], background: Value | Scalar) -> Value:
    """The window where the request's segments reach, and the background elsewhere."""
    mask = None
    for dim, read in request.items():
        segment, tests = read.segment, []
        positions = read.positions(b)
        if segment.start > read.start(0):
            tests.append(b.compare("GE", positions, segment.start))
        if segment.last < read.size - 1:
            tests.append(b.compare("LE", positions, segment.last))
        if segment.step > 1:
            tests.append(b.compare("EQ", b.binary("remainder", positions, segment.step), segment.start % segment.step))
        for test in tests:
            spread = b.broadcast(test, window.shape, (dim,))
            mask = spread if mask is None else b.binary("and", mask, spread)
    return window if mask is None else b.select(mask, window, background)


def give_back(b: DeviceBuilder, window: Value, dim: int, size: int, read: Read, combiner: str) -> Value:
    """The reverse of a fetch without strides: a tile of `size`, combined from all windows that overlap it."""
    axes, needs, tile = read.axes, read.needs(), tile_size(size, read.axes)
    identity = window.type.identity(combiner)
    assert identity is not None
    origins = [read.start(shard) - read.segment.start + read.segment.source for shard in range(len(needs))]

    def placed(piece: Value, spans: Mapping[int, tuple[int, int, int]]) -> Value:
        """Each shard's span says where its piece begins, and which positions [start, stop) of it count."""
        local = [[at - j * tile for at in spans[j]] if j in spans else None for j in range(len(needs))]
        moved = slide(b, piece, dim, axes, [-span[0] if span else None for span in local], tile)
        starts = b.lookup(axes, [span[1] if span else tile for span in local])
        stops = b.lookup(axes, [span[2] if span else None for span in local])
        index = b.positions((), tile)
        inside = b.binary("and", b.compare("GE", index, starts), b.compare("LT", index, stops))
        return b.where(inside, dim, moved, identity)

    held = ((j, max(need[0], j * tile), min(need[1], (j + 1) * tile)) for j, need in enumerate(needs) if need)
    total = placed(window, {j: (origins[j], start, stop) for j, start, stop in held if start < stop})
    for each in plan_rounds([[need] if need else [] for need in needs], size, tile):
        cuts: list[int | None] = [None] * len(needs)
        spans = {}
        for owner, holder, start, stop in each.messages:
            cut = cuts[holder] = min(start - origins[holder], read.length - each.length)
            spans[owner] = origins[holder] + cut, start, stop
        pairs = [(holder, owner) for owner, holder, _, _ in each.messages]
        arrived = b.permute(slide(b, window, dim, axes, cuts, each.length), axes, pairs)
        total = b.binary(combiner, total, placed(arrived, spans))
    return total


def retile(b: DeviceBuilder, value: Value, dim: int, axes: Axes, size: int, tile: int) -> Value:
    """The same dimension of `size`, split by the same axes, in tiles of another length."""
    shape, held = list(value.shape), [()] * value.type.rank
    shape[dim] = size
    request = {dim: Read(Segment(0, size), size, axes, tile, tile)}
    return fetch(b, value, shape, [*held[:dim], axes, *held[dim + 1 :]], [request])[0]


def held_part(b: DeviceBuilder, value: Value, dim: int, axes: Axes, start: Value, length: int) -> Value:
    """`length` positions of a split dimension from a global `start` on, with zeros for those that others hold.

    The positions must all exist, and `start` has the type of the builder's offsets.
    """
    tile = value.shape[dim]
    taken = min(length, tile)
    wanted = b.binary("subtract", start, b.offset(axes, tile))
    nearest = b.clamp(0, wanted, tile - taken)
    piece = b.dynamic_slice(value, {dim: nearest}, value.type.with_dim(dim, taken).shape)
    if length == 1:
        return b.select(b.compare("EQ", wanted, nearest), piece, 0)
    moved = b.clamp(0, b.binary("add", b.binary("subtract", wanted, nearest), length), length + taken)
    padded = b.pad(piece, {dim: (length, length, 0)})
    return b.dynamic_slice(padded, {dim: moved}, value.type.with_dim(dim, length).shape)


def slide(b: DeviceBuilder, value: Value, dim: int, axes: Axes, starts: Sequence[int | None], length: int) -> Value:
    """`length` positions from each shard's own start on. Outside the value, and for a start of None, it is garbage."""
    known = [start for start in starts if start is not None] or [0]
    low, high = min(known), max(known)
    if low == high:
        return _cut(b, value, dim, low, length)
    reach = b.window(value, dim, low, high - low + length) if low < 0 else value
    if low >= 0:
        low, reach = 0, b.window(value, dim, 0, max(value.shape[dim], high + length))
    start = b.lookup(axes, [None if start is None else start - low for start in starts])
    assert isinstance(start, Value)
    return b.dynamic_slice(reach, {dim: start}, value.type.with_dim(dim, length).shape)


def _cut(b: DeviceBuilder, value: Value, dim: int, start: int, length: int) -> Value:
    """A static window. That of a pool is joined from the pool's parts, so that the pool need never be stored."""
    op, inside = value.op, 0 <= start < start + length <= value.shape[dim]
    if not inside or op is None or op.name != "stablehlo.concatenate" or op.attrs.integer("dimension") != dim:
        return b.window(value, dim, start, length)
    pieces = []
    for part in op.operands:
        if kept := range(max(start, 0), min(start + length, part.shape[dim])):
            pieces.append(b.slice(part, {dim: kept}))
        start -= part.shape[dim]
    return side_by_side(b, pieces, dim)


def side_by_side(b: DeviceBuilder, pieces: Sequence[Value], dim: int) -> Value:
    """A concatenation that need not be stored."""
    length = sum(piece.shape[dim] for piece in pieces)
    if dim + 1 < pieces[0].type.rank or not dim:
        return b.concatenate(pieces, dim)
    # XLA stores a concatenation along the innermost dimension, but computes a selection inside its users.
    joined, filled = b.window(pieces[0], dim, 0, length), pieces[0].shape[dim]
    for piece in pieces[1:]:
        joined = b.where(
            b.compare("GE", b.positions((), length), filled), dim, b.window(piece, dim, -filled, length), joined
        )
        filled += piece.shape[dim]
    return joined


def _needs(reads: Sequence[Read]) -> list[list[Interval]]:
    return [[need for need in wanted if need] for wanted in zip(*(read.needs() for read in reads))]


def _lattice(reads: Sequence[Read]) -> tuple[int, int]:
    """A source position, and a gap such that all that the reads need lie a multiple of it from there."""
    segments = [read.segment for read in reads]
    return segments[0].source, math.gcd(
        *(n for segment in segments for n in (segment.stride, segment.source - segments[0].source))
    )


def _pool(
    b: DeviceBuilder,
    value: Value,
    dim: int,
    size: int,
    axes: Axes,
    needs: Sequence[Sequence[Interval]],
    lattice: tuple[int, int] = (0, 1),
) -> tuple[Value, list[list[_Stretch]]]:
    """The tile with all that it needs from other shards beside it, and where each shard finds what.

    Only the positions on the lattice travel.
    """
    tile, shards, (anchor, gap) = value.shape[dim], range(count(axes)), lattice
    launch = launch_length(b.context.target, value.type.with_dim(dim, 1).bytes, axes) * gap
    rounds = [thin for each in plan_rounds(needs, size, tile, launch) if (thin := each.on_lattice(anchor, gap))]
    own = sum(each.length for each in rounds if each.side < 0)
    spans = [[_Stretch(j * tile, min(size, (j + 1) * tile), own - j * tile)] for j in shards]
    before: list[Value] = []
    after: list[Value] = []
    base = 0
    for each in rounds:
        if each.side >= 0 and not after:
            base = own + tile
        starts: list[int | None] = [None] * len(shards)
        for sender, receiver, start, stop in each.messages:
            # A short message is aligned with the receiver's tile, so that the two make one span.
            local = (stop - each.length if each.side < 0 else start) - sender * tile
            local = starts[sender] = min(max(local, 0), tile - each.length) if gap == 1 else local
            spans[receiver].append(_Stretch(start, stop, base - sender * tile - local))
        sent = b.slice(slide(b, value, dim, axes, starts, each.length), {dim: range(0, each.length, gap)})
        arrived = b.permute(sent, axes, [message[:2] for message in each.messages])
        (before if each.side < 0 else after).append(b.pad(arrived, {dim: (0, 0, gap - 1)}))
        base += each.length
    return b.concatenate([*before, value, *after], dim), [sorted(each) for each in spans]


def _pick(b: DeviceBuilder, pool: Value, dim: int, spans: list[list[_Stretch]], read: Read) -> Value:
    """Assemble the stretch of the source under each shard's window, then thin, turn and spread it."""
    segment, needs = read.segment, read.needs()
    placed = [
        divmod(read.start(shard) - segment.start, segment.step) if need else None for shard, need in enumerate(needs)
    ]
    phases = [place and place[1] for place in placed]
    terms = (max(phase or 0 for phase in phases) + read.length - 1) // segment.step + 1
    stretch = (terms - 1) * abs(segment.stride) + 1

    pieces: list[list[_Piece]] = [[] for _ in needs]
    for shard, (need, place) in enumerate(zip(needs, placed)):
        if need and place:
            origin = segment.source + (place[0] if segment.stride > 0 else place[0] + terms - 1) * segment.stride
            pieces[shard] = _pieces(spans[shard], need, origin)
    result = _assembled(b, pool, dim, read.axes, pieces, stretch)
    result = b.slice(result, {dim: range(0, stretch, abs(segment.stride))})
    if segment.stride < 0:
        result = b.reverse(result, (dim,))
    if segment.step > 1:
        result = slide(b, b.pad(result, {dim: (0, 0, segment.step - 1)}), dim, read.axes, phases, read.length)
    return result


def _pieces(held: Sequence[_Stretch], need: Interval, origin: int) -> list[_Piece]:
    """Where a window whose position 0 is the source's `origin` finds the positions that it needs."""
    pieces: list[_Piece] = []
    for span in held:
        if span.start < need[1] and need[0] < span.stop and (not pieces or pieces[-1].origin != origin + span.shift):
            pieces.append(_Piece(max(span.start, need[0]) - origin, origin + span.shift))
    return pieces


def _assembled(b: DeviceBuilder, pool: Value, dim: int, axes: Axes, pieces: list[list[_Piece]], length: int) -> Value:
    """A window of `length` from each shard's own pieces. The first of them also fills what comes before it."""
    most = max(map(len, pieces))
    if most > _MAX_SLICES:
        return gathered(b, pool, dim, _places(b, axes, pieces, length))
    result = slide(b, pool, dim, axes, [own[0].origin if own else None for own in pieces], length)
    for i in range(1, most):
        more = slide(b, pool, dim, axes, [own[i].origin if i < len(own) else None for own in pieces], length)
        begins = b.lookup(axes, [own[i].begin if i < len(own) else length if own else None for own in pieces])
        index = b.iota(begins.type.with_shape((length,))) if isinstance(begins, Value) else b.positions((), length)
        result = b.where(b.compare("GE", index, begins), dim, more, result)
    return result


def _places(b: DeviceBuilder, axes: Axes, pieces: list[list[_Piece]], length: int) -> Value:
    """The place in the pool of each position of the window: its own number, plus the jumps of the pieces up to it."""
    most = max(map(len, pieces))
    begins: list[int] = []
    jumps: list[int] = []
    for own in pieces:
        idle = [0] * (most - len(own))
        begins += [piece.begin if i else 0 for i, piece in enumerate(own)] + idle
        jumps += [new - old for old, new in itertools.pairwise([0, *(piece.origin for piece in own)])] + idle
    grid = Type((length, most), INDEX.element if max(length, *map(abs, jumps)) < 2**29 else "i64")

    def own_row(table: list[int]) -> Value:
        row = b.dynamic_slice(b.table(table, grid.element), {0: b.offset(axes, most)}, (most,))
        return b.broadcast(row, grid.shape, (1,))

    passed = b.select(b.compare("GE", b.iota(grid), own_row(begins)), own_row(jumps), 0)
    zero, adding = b.constant(0, grid.with_shape(())), b.context.combiner_body("add", grid.element)
    return b.binary("add", b.reduce([passed], [zero], (1,), adding)[0], b.iota(grid.with_shape((length,))))


def gathered(b: DeviceBuilder, pool: Value, dim: int, places: Value) -> Value:
    others, row = [d for d in range(pool.type.rank) if d != dim], pool.type.with_dim(dim, 1)
    numbers = struct(
        "gather", offset_dims=others, collapsed_slice_dims=[dim], start_index_map=[dim], index_vector_dim=1
    )
    operands, type = (pool, b.clamp(0, places, pool.shape[dim] - 1)), pool.type.with_dim(dim, places.shape[0])
    return b.op("gather", operands, type, dimension_numbers=numbers, slice_sizes=i64_array(row.shape))
