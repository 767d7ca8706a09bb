"""Saying a sharding with the axes of another mesh, and finding one mesh that many shardings fit."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpass.errors import ShardpassError
from shardpass.placement.devices import UNNAMED
from shardpass.placement.layout import prime_factors
from shardpass.placement.notation.order import Digit
from shardpass.placement.sharding import AxisRef, DimSharding, Mesh, Sharding

Indices = NDArray[np.int64]


def tile_indices(mesh: Mesh, refs: Iterable[AxisRef]) -> Indices:
    """For each device id, its coordinate on `refs` taken as one axis."""
    positions = np.argsort(mesh.device_ids) if mesh.device_ids and mesh.axes else np.arange(mesh.size)
    indices = np.zeros(mesh.size, np.int64)
    for ref in refs:
        indices = indices * ref.size + positions // mesh.stride(ref) % ref.size
    return indices


def on_mesh(sharding: Sharding, mesh: Mesh) -> Sharding | None:
    """The sharding over `mesh` that gives every device the same data, if there is one. It may use sub-axes."""
    old = sharding.mesh
    if old == mesh:
        return sharding
    if old.sole_device is not None or mesh.sole_device is not None or (old.axes and old.size != mesh.size):
        return None

    def moved(refs: tuple[AxisRef, ...], *, ordered: bool = False) -> tuple[AxisRef, ...]:
        if not refs or (len(refs) == 1 and old.device_ids == mesh.device_ids):
            runs = [Digit(ref.size, old.stride(ref)) for ref in refs]
        else:
            indices = tile_indices(old, refs)[list(mesh.device_ids) or slice(None)]
            runs = _runs(indices if ordered else _by_first_appearance(indices))
        pieces = tuple(piece for run in runs for piece in _pieces(run, mesh))
        return pieces if ordered else mesh.in_order(pieces)

    try:
        dims = tuple(replace(dim, axes=moved(dim.axes, ordered=True)) for dim in sharding.dims)
        replicated, unreduced, manual = map(moved, (sharding.replicated, sharding.unreduced, sharding.manual))
        return Sharding(mesh, dims, replicated, unreduced, manual, sharding.reduction).checked()
    except ShardpassError:
        return None


def uses_whole_axes(sharding: Sharding) -> bool:
    whole = {AxisRef(name, size) for name, size in sharding.mesh.axes}
    return all(whole.issuperset(refs) for refs in _groups(sharding))


def common_mesh(shardings: Sequence[Sharding], count: int) -> Mesh:
    """A mesh of `count` devices whose whole axes can say as many of `shardings` as possible, and at least one."""
    natural = _divided(shardings, count, ())
    misfits = [sharding for sharding in shardings if not fits(sharding, natural)]
    if not misfits:
        return natural
    # Devices sorted by all their tile indices lie as on the mesh that the shardings came from, if there was one.
    ranked = sorted(misfits, key=lambda sharding: -np.prod([dim.tiles for dim in sharding.dims]))
    ranked += [sharding for sharding in shardings if sharding not in misfits]
    keys = [tile_indices(sharding.mesh, (ref,)) for sharding in ranked for refs in _groups(sharding) for ref in refs]
    permuted = _divided(ranked, count, tuple(np.lexsort(keys[::-1]).tolist()))
    return max(natural, permuted, key=lambda mesh: sum(fits(sharding, mesh) for sharding in shardings))


def fits(sharding: Sharding, mesh: Mesh) -> bool:
    """Whether whole axes of `mesh` can say `sharding`."""
    moved = on_mesh(sharding, mesh)
    return moved is not None and uses_whole_axes(moved)


class Crossing(NamedTuple):
    """A sharding as whole axes of another mesh say it, or come nearest to it.

    `moves` pairs the device that has a tile under `sharding` with the one that has it under the original.
    It is empty unless the original's device order cannot be said on that mesh.
    """

    sharding: Sharding
    moves: tuple[tuple[int, int], ...] = ()


def crossings(
    shardings: Sequence[Sharding], count: int, preferred: Mesh | None = None
) -> tuple[Mesh, dict[Sharding, Crossing]]:
    """One mesh for all: the `preferred` or their own if it says each, or else the split into primes that says most.

    Unreduced shardings come first, as Shardy cannot take a pending sum from one mesh to another.
    A value on one device counts as replicated.
    """
    spread = {each: each if each.mesh.axes else replace(each, mesh=Mesh()) for each in shardings}
    given = list(dict.fromkeys(each.mesh for each in spread if each.mesh.size == count)) or [unnamed([count])]

    def said(mesh: Mesh) -> tuple[int, int]:
        sayable = [sharding for sharding in spread.values() if fits(sharding, mesh)]
        return sum(bool(sharding.unreduced) for sharding in sayable), len(sayable)

    primes = (unnamed((p for _, size in each.axes for p in prime_factors(size)), each.device_ids) for each in given)
    whole = [preferred, *given] if preferred else given
    mesh = next((each for each in whole if said(each)[1] == len(spread)), None) or max(primes, key=said)
    return mesh, {original: _crossing(sharding, mesh) for original, sharding in spread.items()}


def _crossing(sharding: Sharding, mesh: Mesh) -> Crossing:
    if (moved := on_mesh(sharding, mesh)) and uses_whole_axes(moved):
        return Crossing(moved)
    free = [AxisRef(name, size) for name, size in mesh.axes]  # all prime, so any tile count can be made of them

    def take(refs: Sequence[AxisRef]) -> tuple[AxisRef, ...]:
        primes = prime_factors(math.prod(ref.size for ref in refs))
        return tuple(free.pop([axis.size for axis in free].index(prime)) for prime in primes)

    dims = tuple(DimSharding(take(dim.axes)) for dim in sharding.dims)
    similar = Sharding(mesh, dims, unreduced=take(sharding.unreduced))
    sources, targets = (
        np.lexsort([tile_indices(each.mesh, refs) for refs in _groups(each)]).tolist() for each in (similar, sharding)
    )
    return Crossing(similar, tuple(sorted(zip(sources, targets))))


def _groups(sharding: Sharding) -> tuple[tuple[AxisRef, ...], ...]:
    return (*(dim.axes for dim in sharding.dims), sharding.manual, sharding.unreduced, sharding.replicated)


def _divided(shardings: Iterable[Sharding], count: int, ids: tuple[int, ...]) -> Mesh:
    """The devices `ids`, cut into axes wherever a sharding needs it and the earlier ones allow."""
    line = Mesh((("line", count),), ids).checked()
    cuts = {1, count}
    for sharding in shardings:
        if moved := on_mesh(sharding, line):
            refs = [ref for group in _groups(moved) for ref in group]
            wanted = cuts.union(*((ref.pre_size, ref.pre_size * ref.size) for ref in refs))
            if all(upper % lower == 0 for lower, upper in pairwise(sorted(wanted))):
                cuts = wanted
    sizes = [upper // lower for lower, upper in pairwise(sorted(cuts))] or [1]
    return unnamed(sizes, line.device_ids)


def unnamed(sizes: Iterable[int], ids: tuple[int, ...] = ()) -> Mesh:
    return Mesh(tuple((f"{UNNAMED}{index}", size) for index, size in enumerate(sizes)), ids)


def _by_first_appearance(indices: Indices) -> Indices:
    """Renumbered 0, 1, 2, ... as they appear: along a set of axes, only who differs from whom has a meaning."""
    _, first = np.unique(indices, return_index=True)
    return np.argsort(np.argsort(first))[indices]


def _runs(indices: Indices) -> list[Digit]:
    """The digits of a position, major first, that spell the index at that position."""
    runs: list[Digit] = []
    positions, spelt = np.arange(len(indices)), np.zeros_like(indices)
    weight, count = 1, int(indices.max()) + 1
    while weight < count and (stride := int(np.argmax(indices == weight))):
        size = 2
        while size * stride < len(indices) and indices[size * stride] == size * weight:
            size += 1
        runs.insert(0, Digit(size, stride))
        spelt += positions // stride % size * weight
        weight *= size
    if not np.array_equal(spelt, indices):
        raise ShardpassError("the tiles do not follow the order of the mesh")
    return runs


def _pieces(run: Digit, mesh: Mesh) -> list[AxisRef]:
    """`run`, cut at the borders between the axes of `mesh`."""
    pieces, top = [], mesh.size
    for name, size in mesh.axes:
        bottom = top // size
        low, high = max(bottom, run.stride), min(top, run.stride * run.size)
        if low < high:
            if top % high or high % low or low % bottom or low % run.stride or run.stride * run.size % high:
                raise ShardpassError("the tiles straddle the axes of the mesh")
            pieces.append(AxisRef(name, high // low, top // high))
        top = bottom
    return pieces
