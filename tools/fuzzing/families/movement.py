"""Ops that move elements by amounts known in advance."""

from __future__ import annotations

import functools
import math

from fuzzing.builder import Builder, Family
from fuzzing.families.pointwise import constraint
from fuzzing.tensors import NUMBERS, Tensor, array, resized


def broadcast(b: Builder) -> Tensor:
    x = b.pick(most=3, empty=True)
    shape = [b.size() for _ in range(x.rank + b.rng.choice([0, 1, 1, 2]))]
    dims = b.rng.sample(range(len(shape)), x.rank)
    dims = dims if b.chance(0.2) else sorted(dims)
    for size, dim in zip(x.shape, dims):
        shape[dim] = shape[dim] if size == 1 else size
    return b.broadcast(x, shape, dims)


def transpose(b: Builder) -> Tensor:
    x = b.pick(least=2, empty=True)
    return b.transpose(x, b.rng.sample(range(x.rank), x.rank))


def reshape(b: Builder) -> Tensor:
    """Deals the elements of some neighbouring dimensions out afresh."""
    x = b.pick(empty=True)
    start = b.rng.randint(0, max(x.rank - 1, 0))
    stop = b.rng.randint(min(start + 1, x.rank), x.rank)
    rest, sizes = math.prod(x.shape[start:stop]), []
    for _ in range(b.rng.choice([0, 1, 1, 2])):
        sizes.append(b.rng.choice([size for size in range(2, rest) if rest % size == 0] or [1]))
        rest //= sizes[-1]
    sizes += [] if rest == 1 and b.chance(0.7) else [rest]
    return b.reshape(x, (*x.shape[:start], *b.rng.sample(sizes, len(sizes)), *x.shape[stop:]))


def fold(b: Builder) -> Tensor:
    """Merges two dimensions, works on the result, and splits them again."""
    x = b.pick(NUMBERS, 2)
    dim = b.rng.randrange(x.rank - 1)
    folded = b.reshape(x, (*x.shape[:dim], x.shape[dim] * x.shape[dim + 1], *x.shape[dim + 2 :]))
    folded = b.add(folded, folded if b.chance(0.5) else b.like(folded.shape, x.element))
    return b.reshape(constraint(b, folded) if b.chance(0.2) else folded, x.shape)


def slice_(b: Builder) -> Tensor:
    x = b.pick(least=1, empty=True)
    ranges = [range(size) for size in x.shape]
    for dim in b.some(x.rank, 1):
        size = x.shape[dim]
        start = b.rng.randint(0, b.rng.choice([min(2, size // 2), max(size - 1, 0)]))
        stop = b.rng.randint(min(start + b.chance(0.97), size), size) if b.chance(0.5) else size
        ranges[dim] = range(start, stop, b.rng.choice([1, 1, 1, 2, 3]))
    return b.slice(x, ranges)


def pad(b: Builder) -> Tensor:
    x = b.pick(least=1, empty=True)
    low, high, interior, shape = [0] * x.rank, [0] * x.rank, [0] * x.rank, list(x.shape)
    for dim in b.some(x.rank, 1):
        low[dim], high[dim] = b.rng.choices([0, 0, 1, 1, 2, 3, 7, -1, -2], k=2)
        interior[dim] = b.rng.choice([0, 0, 0, 1, 2])
        shape[dim] += low[dim] + high[dim] + interior[dim] * max(shape[dim] - 1, 0)
    filler = b.constant(b.rng.choice([0, 0, 2]), x.element) if b.chance(0.7) else b.like((), x.element)
    amounts = (
        f"edge_padding_low = {array(low)}, edge_padding_high = {array(high)}, interior_padding = {array(interior)}"
    )
    return b.op("pad", [x, filler], amounts, shape=shape)


def concatenate(b: Builder) -> Tensor:
    x = b.pick(least=1, empty=True)
    dim = b.rng.randrange(x.rank)
    sizes = [b.rng.choice([x.shape[dim], 1, b.size(), b.size(), 0]) for _ in range(b.rng.randint(1, 3))]
    parts = [x, *(b.like(resized(x.shape, dim, size), x.element) for size in sizes)]
    return b.concatenate(b.rng.sample(parts, len(parts)), dim)


def reverse(b: Builder) -> Tensor:
    x = b.pick(least=1, empty=True)
    return b.op("reverse", [x], f"dimensions = {array(b.some(x.rank, 1))}")


def rolled(b: Builder, x: Tensor, dim: int, shift: int) -> Tensor:
    size = x.shape[dim]
    cut = -shift % size
    return b.concatenate([b.slice_dim(x, dim, cut, size), b.slice_dim(x, dim, 0, cut)], dim)


def roll(b: Builder) -> Tensor:
    x = b.pick(least=1)
    dim = b.rng.randrange(x.rank)
    if b.chance(0.7):
        return rolled(b, x, dim, b.rng.choice([1, -1, b.rng.randrange(x.shape[dim])]))
    size = x.shape[dim]
    width = b.rng.randint(1, min(size, 3))
    return b.concatenate([b.slice_dim(x, dim, size - width, size), x, b.slice_dim(x, dim, 0, width)], dim)


def stencil(b: Builder) -> Tensor:
    """Sums neighbours that are sibling slices or rolls of one value, and may write the sum back into its middle."""
    x = b.pick(NUMBERS, 1)
    if b.chance(0.3):
        shifted = [rolled(b, x, dim, shift) for dim in b.some(x.rank, 1)[:2] for shift in (1, -1)]
        return functools.reduce(b.add, shifted, x)
    radii = [min(b.rng.choice([0, 1, 1, 1, 2, 3]), (size - 1) // 2) for size in x.shape]

    def neighbour() -> Tensor:
        offsets = [b.rng.randint(0, 2 * radius) for radius in radii]
        return b.slice(x, [range(at, at + size - 2 * radius) for at, size, radius in zip(offsets, x.shape, radii)])

    total = functools.reduce(b.add, [neighbour() for _ in range(b.rng.randint(2, 5))])
    if b.chance(0.5):
        return total
    return b.op("dynamic_update_slice", [x, total, *(b.constant(radius, "i32") for radius in radii)])


FAMILIES: list[Family] = [broadcast, transpose, reshape, fold, slice_, pad, concatenate, reverse, roll, stencil]
