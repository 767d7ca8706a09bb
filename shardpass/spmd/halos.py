"""A tile with the rims of its neighbours around it, from which any window can be cut."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from shardpass.graph.ops import Value
from shardpass.placement.layout import Axes, count
from shardpass.spmd.builder import DeviceBuilder
from shardpass.spmd.shifting import side_by_side

# Both have an entry for each dimension. A window's positions count from the start of this device's tile.
Offset = tuple[int, ...]
Window = tuple[range, ...]


class Ring(NamedTuple):
    """A split dimension. If it is `closed`, the first tile follows the last."""

    dim: int
    axes: Axes
    tile: int
    closed: bool = False

    @property
    def length(self) -> int:
        return self.tile * count(self.axes)


class Piece(NamedTuple):
    """A value that holds one window of a tensor."""

    b: DeviceBuilder
    value: Value
    held: Window

    def cut(self, window: Window) -> Value:
        return cut(self.b, self.value, self.held, window)


class Halo:
    """Fetches what it takes to read the tile at each of the `offsets`, none of which is longer than a tile.

    All rims travel at once, unless corners are needed: those come along if one dimension follows another.
    """

    def __init__(self, b: DeviceBuilder, tile: Value, rings: Sequence[Ring], offsets: Collection[Offset]) -> None:
        self._b, self._tile, self._rings = b, tile, rings
        self._rims: list[list[tuple[Value, Window]]] = []  # by ring, each with where it lies
        own = tuple(map(range, tile.shape))
        corners = any(sum(bool(offset[ring.dim]) for ring in rings) > 1 for offset in offsets)
        for dim, axes, length, closed in rings:
            (before, after), n, rims = depths(offsets, dim), count(axes), []
            for side, place in (-1, range(-before, 0)), (1, range(length, length + after)):
                if place:
                    sent = self.cut(with_range(own, dim, moved(place, -side * length)))
                    pairs = [((j + side) % n, j) for j in range(n) if closed or 0 <= j + side < n]
                    rims.append((b.permute(sent, axes, pairs), with_range(own, dim, place)))
            self._rims.append(rims)
            if corners:
                own = with_range(own, dim, range(-before, length + after))

    def cut(self, window: Window) -> Value:
        """What was not fetched is garbage."""
        return self._joined(window, len(self._rims))

    def bare(self) -> Halo:
        """The tile without its rims."""
        return Halo(self._b, self._tile, self._rings, ())

    def _joined(self, window: Window, rings: int) -> Value:
        """From the tile and the rims of the first so many rings."""
        if not rings:
            return cut(self._b, self._tile, tuple(map(range, self._tile.shape)), window)
        dim, _, tile, _ = self._rings[rings - 1]
        wanted, pieces = window[dim], {}
        for rim, place in self._rims[rings - 1]:
            if part := common(wanted, place[dim]):
                pieces[part.start] = cut(self._b, rim, place, with_range(window, dim, part))
        if not pieces:
            return self._joined(window, rings - 1)
        if part := common(wanted, range(tile)):
            pieces[part.start] = self._joined(with_range(window, dim, part), rings - 1)
        joined = side_by_side(self._b, [pieces[start] for start in sorted(pieces)], dim)
        return self._b.window(joined, dim, wanted.start - min(pieces), len(wanted))


def depths(offsets: Collection[Offset], dim: int) -> tuple[int, int]:
    """How far the offsets reach before a tile, and after it."""
    along = [0, *(offset[dim] for offset in offsets)]
    return -min(along), max(along)


def cut(b: DeviceBuilder, value: Value, held: Window, wanted: Window) -> Value:
    """One window from a value that holds another, with zeros where it holds nothing."""
    shared = list(map(common, held, wanted))
    if not all(shared):
        return b.constant(0, value.type.with_shape(map(len, wanted)))
    inside = b.slice(value, {dim: moved(part, -held[dim].start) for dim, part in enumerate(shared)})
    edges = ((part.start - whole.start, whole.stop - part.stop, 0) for part, whole in zip(shared, wanted))
    return b.pad(inside, dict(enumerate(edges)))


def with_range(window: Window, dim: int, positions: range) -> Window:
    return (*window[:dim], positions, *window[dim + 1 :])


def moved(positions: range, by: int) -> range:
    return range(positions.start + by, positions.stop + by)


def common(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))
