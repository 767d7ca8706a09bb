"""Where the elements of a tensor lie: prime axes of the device space, assigned to dimensions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from shardpass.placement.interning import Interned
from shardpass.placement.sharding import AxisRef, Mesh


class Axis:
    """One digit, of prime `size`, of a device's position in a grid. A mesh axis is a run of these.

    `clash` has the `bit` of every axis that cannot be used beside this one: itself, and those of other grids.
    """

    __slots__ = ("bit", "clash", "grid", "ref", "size", "stride")
    bit: int
    clash: int
    ref: AxisRef

    def __init__(self, grid: Grid, stride: int, size: int) -> None:
        self.grid, self.stride, self.size = grid, stride, size

    def __lt__(self, other: Axis) -> bool:
        return self.bit < other.bit

    def __repr__(self) -> str:
        return f"{self.ref.name}:({self.ref.pre_size}){self.size}"


Axes = tuple[Axis, ...]
Shape = tuple[int, ...]


class Grid:
    """An order of the devices, with each position written in prime digits.

    Meshes that differ by a reshape or a transposition share a grid, so shardings flow between them.
    """

    __slots__ = ("axes", "mesh", "order", "positions")
    mesh: Mesh  # the names under which users see the axes

    def __init__(self, order: Sequence[int], cuts: Iterable[int]) -> None:
        """`cuts` are the strides at which digits must begin; each divides the next."""
        self.order: Sequence[int] = order
        self.positions = order if isinstance(order, range) else sorted(range(len(order)), key=order.__getitem__)
        axes = []
        for low, high in pairwise(sorted({1, len(order), *cuts})):
            for prime in reversed(prime_factors(high // low)):
                axes.append(Axis(self, low, prime))
                low *= prime
        self.axes: Axes = tuple(reversed(axes))

    @property
    def natural(self) -> bool:
        return isinstance(self.order, range)


def prime_factors(number: int) -> list[int]:
    primes, prime = [], 2
    while prime * prime <= number:
        if number % prime:
            prime += 1
        else:
            primes.append(prime)
            number //= prime
    return [*primes, number] if number > 1 else primes


def count(axes: Iterable[Axis]) -> int:
    """How many coordinates the axes have together."""
    total = 1
    for axis in axes:
        total *= axis.size
    return total


def clashes(axes: Iterable[Axis]) -> int:
    """The bits of all axes that cannot be used beside these."""
    mask = 0
    for axis in axes:
        mask |= axis.clash
    return mask


def common_prefix(a: Axes, b: Axes) -> Axes:
    if not a or not b or a[0] is not b[0]:
        return ()
    shared = min(len(a), len(b))
    while a[:shared] != b[:shared]:
        shared -= 1
    return a[:shared]


def dividing_prefix(axes: Axes, size: int) -> Axes:
    """The longest prefix that splits `size` evenly."""
    for i, axis in enumerate(axes):
        if size % axis.size:
            return axes[:i]
        size //= axis.size
    return axes


def tile_size(size: int, axes: Axes) -> int:
    return -(-size // count(axes))


class Layout(Interned):
    """The axes that split each dimension, major first. Tiles are padded at the end, with garbage.

    Along the `partial` axes devices hold terms, which the op named by `combiner` has yet to combine.
    """

    __slots__ = ("axes", "bits", "combiner", "counts", "dims", "partial", "tile_types", "tiles")
    dims: tuple[Axes, ...]
    partial: Axes
    combiner: str
    counts: tuple[int, ...]  # the tiles of each dimension
    tiles: int
    axes: Axes  # of all dimensions
    bits: int  # of those axes
    tile_types: dict[Any, Any]  # the memo of `Type.local`

    def __new__(cls, dims: Iterable[Axes], partial: Iterable[Axis] = (), combiner: str = "add") -> Layout:
        partial = tuple(sorted(partial)) if partial else ()
        return cls._intern((tuple(dims), partial, combiner if partial else "add"))

    def _fill(self, *fields: Any) -> None:
        self.dims, self.partial, self.combiner = fields
        self.axes, self.counts = sum(self.dims, ()), tuple(map(count, self.dims))
        self.tiles, self.bits, self.tile_types = math.prod(self.counts), sum({axis.bit for axis in self.axes}), {}

    @property
    def order(self) -> tuple[object, ...]:
        """Sorts layouts by falling size of tile, and alike in every run."""
        return self.tiles, self.dims, self.partial, self.combiner

    @staticmethod
    def replicated(rank: int) -> Layout:
        return Layout(((),) * rank)

    def reduced(self) -> Layout:
        return Layout(self.dims) if self.partial else self

    def with_dims(self, dims: Iterable[Axes]) -> Layout:
        return Layout(dims, self.partial, self.combiner)

    def with_dim(self, dim: int, axes: Axes) -> Layout:
        return self.with_dims((*self.dims[:dim], axes, *self.dims[dim + 1 :]))

    def local_shape(self, shape: Shape) -> Shape:
        return tuple([-(-size // n) for size, n in zip(shape, self.counts)]) if self.tiles > 1 else shape

    def __repr__(self) -> str:
        return f"{[list(axes) for axes in self.dims]}" + (
            f" {self.combiner}{list(self.partial)}" if self.partial else ""
        )


class Annotation(NamedTuple):
    """What a user asks of one value's layout."""

    layout: Layout
    open: tuple[bool, ...]
    priorities: tuple[int, ...]
    replicated: Axes = ()
    device: int | None = None  # a maximal sharding: only this device's copy counts
    manual: Axes = ()

    @staticmethod
    def closed(layout: Layout) -> Annotation:
        return Annotation(layout, (False,) * len(layout.dims), (0,) * len(layout.dims))

    @staticmethod
    def unconstrained(rank: int) -> Annotation:
        return Annotation(Layout.replicated(rank), (True,) * rank, (0,) * rank)

    @property
    def says_nothing(self) -> bool:
        """Whether it allows every layout."""
        own = self.layout
        return all(self.open) and not (own.axes or own.partial or self.replicated or any(self.priorities))

    def nearest(self, layout: Layout) -> Layout:
        """The allowed layout most like `layout`."""
        own = self.layout
        taken = clashes((*own.axes, *own.partial, *self.replicated))
        dims = list(own.dims)
        for dim, (axes, wished) in enumerate(zip(own.dims, layout.dims)):
            if self.open[dim] and wished[: len(axes)] == axes:
                for axis in wished[len(axes) :]:
                    if axis.bit & taken:
                        break
                    dims[dim] += (axis,)
        return own.with_dims(dims)
