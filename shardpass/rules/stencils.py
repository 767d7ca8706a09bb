"""A *stencil*: shifts and elementwise ops that run on a tile and its halo, after one exchange of rims.

Along a split dimension all its values lie on one ring of tiles, from position 0 on. A box of a rearrangement is then
a shift, the same on every device, under a mask by position. On a closed ring a roll is one shift, and needs no mask.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from shardpass.graph.ops import CONSTRAINT, Block, Op, Value, type_of
from shardpass.placement.layout import Layout, tile_size
from shardpass.rules.rearranging import Box, boxes_of
from shardpass.rules.registry import rule
from shardpass.rules.rule import Dim, Moved, Pinned, Rule, Site
from shardpass.spmd.builder import DeviceBuilder
from shardpass.spmd.halos import Halo, Offset, Piece, Ring, Window, common, cut, depths, moved, with_range
from shardpass.spmd.shifting import retile

STENCIL = "shardpass.stencil"

Read = tuple[Value, Offset]  # a tensor, and how far ahead it is read


@dataclass(frozen=True, eq=False, slots=True)
class Scheme:
    """`body` has global types. To make one position of its results, it reads each tensor at its `offsets` on the rings.

    With `interior_first`, all that needs no rim is computed apart, so that it need not wait for them. It runs so many
    `trips`, each of which gives the next its first arguments.
    """

    body: Block
    rings: Sequence[Ring]
    offsets: Mapping[Value, Collection[Offset]]
    interior_first: bool
    trips: int

    def depths(self, ring: Ring) -> tuple[int, int]:
        """Of the halo that one trip needs before a tile, and after it."""
        return depths([offset for value in self.body.arguments for offset in self.offsets.get(value, ())], ring.dim)


class Stencil(Op):
    __slots__ = ("scheme",)
    scheme: Scheme

    @property
    def details(self) -> Scheme:
        return self.scheme


def scheme_of(body: Block, layout: Layout, interior_first: bool, trips: int = 1) -> Scheme | None:
    """None if it needs no halo, or one that reaches beyond the next tile."""
    ports = [value for value in (*body.arguments, *body.results) if value.shape]
    made = _tensors_of(body)
    shifts = [shift for op, value in made for _, shift in reads(op, value, ())]
    rings = []
    for dim, axes in enumerate(layout.dims):
        if axes:
            ring = Ring(dim, axes, max(tile_size(value.shape[dim], axes) for value in ports))
            closed = any(2 * abs(shift[dim]) > ring.length for shift in shifts)
            if closed and any(value.shape[dim] > ring.length for _, value in made):
                return None
            rings.append(ring._replace(closed=closed))
    offsets = defaultdict(set, {value: {(0,) * len(layout.dims)} for value in body.results if value.shape})
    for op, value in reversed(made):
        for source, shift in reads(op, value, rings) if value in offsets else ():
            offsets[source].update(added(offset, across(shift, layout)) for offset in offsets[value])
    scheme = Scheme(body, rings, dict(offsets), interior_first, trips)
    deepest = [trips * max(scheme.depths(ring)) for ring in rings]
    return scheme if any(deepest) and all(depth <= ring.tile for depth, ring in zip(deepest, rings)) else None


def _tensors_of(body: Block) -> list[tuple[Op, Value]]:
    return [(op, value) for op in body.ops for value in op.results if value.shape]


def reads(op: Op, result: Value, rings: Sequence[Ring]) -> Iterator[Read]:
    """What a result is made from."""
    if (layers := boxes_of(op)) is None:
        return ((value, (0,) * value.type.rank) for value in op.operands if value.shape)
    boxes = layers[op.results.index(result)]
    return ((op.operands[box.operand], _shift(box, rings)) for box in boxes if op.operands[box.operand].shape)


def _shift(box: Box, rings: Sequence[Ring]) -> Offset:
    """On a closed ring, by the shorter way."""
    shift = [segment.source - segment.start for segment in box.segments]
    for ring in rings:
        if ring.closed:
            shift[ring.dim] = (shift[ring.dim] + ring.length // 2) % ring.length - ring.length // 2
    return tuple(shift)


def across(shift: Offset, layout: Layout) -> Offset:
    """The part of a shift that crosses the edges of tiles."""
    return tuple(by if axes else 0 for by, axes in zip(shift, layout.dims))


def added(a: Offset, b: Offset) -> Offset:
    return tuple(map(operator.add, a, b))


class Origins:
    """Follows values forwards. One is *mixed* if it depends on the inputs at more than one offset."""

    def __init__(self) -> None:
        self._offsets: dict[Value, set[Offset]] = {}  # two are enough to tell

    def add(self, value: Value, reads: Collection[Read]) -> None:
        found = {added(own, by) for source, by in reads for own in self._offsets.get(source, [(0,) * len(by)])}
        self._offsets[value] = set(sorted(found)[:2])

    def is_mixed(self, value: Value) -> bool:
        return len(self._offsets.get(value, ())) > 1


class _Shifted(Pinned, Moved):
    __slots__ = ()


@rule(STENCIL)
def stencil(op: Stencil) -> Rule:
    """Keeps the layout for which it was made. The rims of each operand travel once."""
    scheme = op.scheme
    shape = next(value.shape for value in op.results if value.shape)
    dims: list[Dim] = [None] * len(shape)
    for ring in scheme.rings:
        dims[ring.dim] = _Shifted(shape[ring.dim], ring.axes)

    def lower(site: Site) -> Sequence[Value]:
        b, tiles = site.b, list(site.operands)
        for ring in scheme.rings:
            pairs = zip(tiles, scheme.body.arguments)
            tiles = [_retiled(b, tile, ring, value, ring.tile) if value.shape else tile for tile, value in pairs]
        results = _in_trips(b, scheme, tiles) if scheme.trips > 1 else _in_parts(b, scheme, tiles)
        for ring in scheme.rings:
            for index, (value, type) in enumerate(zip(op.results, site.types)):
                if value.shape:
                    results[index] = _retiled(b, results[index], ring, value, type.shape[ring.dim])
        return results

    operands, results = ([dims if value.shape else () for value in side] for side in (op.operands, op.results))
    return Rule(operands, results, lower=lower)


def _retiled(b: DeviceBuilder, tile: Value, ring: Ring, whole: Value, length: int) -> Value:
    same = tile.shape[ring.dim] == length
    return tile if same else retile(b, tile, ring.dim, ring.axes, whole.shape[ring.dim], length)


def _in_trips(b: DeviceBuilder, scheme: Scheme, tiles: Sequence[Value]) -> list[Value]:
    """A loop on the tiles with their halos. Each trip leaves garbage one reach further in, and the last at the tile."""
    arguments, results = scheme.body.arguments, scheme.body.results

    def grown(value: Value, trips: int) -> Window:
        window = tuple(map(range, value.shape))
        for ring in scheme.rings if value.shape else ():
            before, after = scheme.depths(ring)
            window = with_range(window, ring.dim, range(-trips * before, ring.tile + trips * after))
        return window

    def extended(value: Value, tile: Value) -> Value:
        window = grown(value, scheme.trips)
        corners = [tuple(each.start for each in window), tuple(each.stop - n for each, n in zip(window, tile.shape))]
        return Halo(b, tile, scheme.rings, corners).cut(window) if value.shape else tile

    def trip(inner: DeviceBuilder, *carried: Value) -> list[Value]:
        held = dict(zip(arguments, (*carried, *wide[len(carried) :])))
        inputs = {value: Piece(inner, own, grown(value, scheme.trips)) for value, own in held.items()}
        windows = [grown(value, scheme.trips - 1) for value in results]
        made = zip(results, _Evaluation(inner, scheme, inputs, windows).results, windows)
        return [held.get(value) or cut(inner, own, window, grown(value, scheme.trips)) for value, own, window in made]

    wide = list(map(extended, arguments, tiles))
    last = b.repeat(scheme.trips, wide[: len(results)], trip)
    return [cut(b, own, grown(value, scheme.trips), grown(value, 0)) for value, own in zip(results, last)]


def _in_parts(b: DeviceBuilder, scheme: Scheme, tiles: Sequence[Value]) -> list[Value]:
    """The tiles of the results: at once, or first without the rims, and then the strips that those reach, in place."""
    inputs = {
        value: Halo(b, tile, scheme.rings if value.shape else (), scheme.offsets.get(value, ()))
        for value, tile in zip(scheme.body.arguments, tiles)
    }

    def evaluated(inputs: Mapping[Value, Halo], part: Mapping[int, range]) -> list[Value]:
        shapes = (value.shape for value in scheme.body.results)
        windows = [tuple(part.get(d, range(size)) for d, size in enumerate(shape)) for shape in shapes]
        return _Evaluation(b, scheme, inputs, windows).results

    rest, interior = {ring.dim: range(ring.tile) for ring in scheme.rings}, {}
    for ring in scheme.rings:
        before, after = scheme.depths(ring)
        interior[ring.dim] = range(before, ring.tile - after)
    if not (scheme.interior_first and all(interior.values())):
        return evaluated(inputs, rest)
    # On the whole tile: of plain slices, XLA would merge the work with that on the strips, and store it.
    results = evaluated({value: own.bare() for value, own in inputs.items()}, rest)
    for dim, inner in interior.items():
        for strip in filter(None, (range(inner.start), range(inner.stop, rest[dim].stop))):
            part = rest | {dim: strip}
            starts = {d: b.constant(positions.start) for d, positions in part.items()}
            results = [b.dynamic_update_slice(*pair, starts) for pair in zip(results, evaluated(inputs, part))]
        rest[dim] = inner
    return results


class _Evaluation:
    """A window of each result.

    A mixed value is computed once, on a window that serves all its readers. Any other is computed for each reader
    anew, which is quicker than to store it.
    """

    def __init__(
        self, b: DeviceBuilder, scheme: Scheme, inputs: Mapping[Value, Halo | Piece], windows: Sequence[Window]
    ) -> None:
        self._b, self._inputs, self._rings = b, dict(inputs), scheme.rings
        self._made: dict[Value, dict[Window, Value]] = {}
        for op in scheme.body.ops:
            if not op.result.shape:
                operands = [self._read(value, ()) for value in op.operands]
                scalars = b.emit(op.name, operands, map(type_of, op.results), op.attrs, op.regions)
                self._inputs.update((value, Piece(b, own, ())) for value, own in zip(op.results, scalars))
        made, origins = _tensors_of(scheme.body), Origins()
        for op, value in made:
            origins.add(value, list(reads(op, value, self._rings)))
        wanted = defaultdict(list, {value: [window] for value, window in zip(scheme.body.results, windows)})
        for op, value in reversed(made):
            own = list(dict.fromkeys(wanted[value]))
            wanted[value] = own = [self._hull(value, own)] if own and origins.is_mixed(value) else own
            for source, shift in reads(op, value, self._rings):
                wanted[source] += [tuple(map(moved, window, shift)) for window in own]
        for op, value in made:
            self._made[value] = {window: self._computed(op, value, window) for window in wanted[value]}
        self.results = list(map(self._read, scheme.body.results, windows))

    def _hull(self, value: Value, windows: Sequence[Window]) -> Window:
        hull = tuple(range(min(r.start for r in along), max(r.stop for r in along)) for along in zip(*windows))
        for dim in set(range(len(hull))) - {ring.dim for ring in self._rings}:
            hull = with_range(hull, dim, common(hull[dim], range(value.shape[dim])) or range(1))
        return hull

    def _read(self, value: Value, window: Window) -> Value:
        if value not in self._made:
            return self._inputs[value].cut(window if value.shape else ())
        copies = self._made[value]
        held = window if window in copies else next(iter(copies))
        return cut(self._b, copies[held], held, window)

    def _computed(self, op: Op, value: Value, window: Window) -> Value:
        b, type = self._b, value.type.with_shape(map(len, window))
        if (layers := boxes_of(op)) is None:
            operands = [self._read(operand, window) for operand in op.operands]
            return operands[0] if op.name == CONSTRAINT else b.emit(op.name, operands, [type], op.attrs)[0]
        result = None
        for box in layers[op.results.index(value)]:
            layer = self._read(op.operands[box.operand], tuple(map(moved, window, _shift(box, self._rings))))
            layer = b.like(layer, type)
            result = layer if result is None else self._overlaid(layer, box, value, window, result)
        assert result is not None
        return result

    def _overlaid(self, layer: Value, box: Box, whole: Value, window: Window, below: Value) -> Value:
        b, mask = self._b, None
        for dim, (segment, size) in enumerate(zip(box.segments, whole.shape)):
            for direction, bound, end in ("GE", segment.start, 0), ("LE", segment.last, size - 1):
                if bound != end:
                    test = b.compare(direction, self._positions(dim, window[dim]), bound)
                    test = b.broadcast(test, layer.shape, (dim,))
                    mask = test if mask is None else b.binary("and", mask, test)
        return layer if mask is None else b.select(mask, layer, below)

    def _positions(self, dim: int, local: range) -> Value:
        b, ring = self._b, next((ring for ring in self._rings if ring.dim == dim), Ring(dim, (), len(local)))
        positions = b.binary("add", b.positions(ring.axes, ring.tile, len(local)), local.start)
        if not ring.closed:
            return positions
        turned = b.binary("remainder", positions, ring.length)
        return b.select(b.compare("LT", turned, 0), b.binary("add", turned, ring.length), turned)
