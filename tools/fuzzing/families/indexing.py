"""Ops that move elements by amounts that are data."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fuzzing.builder import Builder, Family
from fuzzing.tensors import ANY, INTEGERS, NUMBERS, REAL, Shape, Tensor, array, resized

_INDEX_TYPES = ("i32", "i32", "i32", "i64", "ui32", "i8", "ui8")


def _part(b: Builder, size: int) -> int:
    return b.rng.choice([size, size, 1, b.rng.randint(1, size)])


def _starts(b: Builder, shape: Shape) -> list[Tensor]:
    element, static = b.rng.choice(_INDEX_TYPES), b.rng.choice([0, 0.5, 1])
    return [
        b.constant(min(b.rng.randint(-1, size + 1), 127), element) if b.chance(static) else b.fresh((), element)
        for size in shape
    ]


def dynamic_slice(b: Builder) -> Tensor:
    x = b.pick(least=1)
    sizes = [_part(b, size) for size in x.shape]
    return b.op("dynamic_slice", [x, *_starts(b, x.shape)], f"slice_sizes = {array(sizes)}", shape=sizes)


def dynamic_update(b: Builder) -> Tensor:
    x = b.pick(least=1)
    update = b.like([_part(b, size) for size in x.shape], x.element)
    return b.op("dynamic_update_slice", [x, update, *_starts(b, x.shape)])


@dataclass(frozen=True, slots=True)
class _Access:
    """The dimension numbers that gather and scatter share. `shape` is that of the result, or of the updates."""

    indices: Tensor
    shape: Shape
    sizes: list[int]
    numbers: tuple[object, ...]

    def spell(self, *keys: str) -> str:
        return ", ".join(
            f"{key} = {value}" for key, value in zip((*keys, "index_vector_dim"), self.numbers) if value != []
        )


def _access(b: Builder, x: Tensor, *, disjoint: bool) -> _Access:
    """With `disjoint`, no two windows overlap."""
    order = b.rng.sample(range(x.rank), x.rank)
    indexed = order[: b.rng.choice([1, 1, 1, 2, 3])]
    batching = sorted(dim for dim in order[len(indexed) :] if b.chance(0.35))
    extra = [b.size() for _ in range(b.rng.choice([0, 1, 1] if disjoint else [0, 1, 1, 1, 2]))]
    sizes = [1 if dim in batching else _part(b, size) if b.chance(0.3) else size for dim, size in enumerate(x.shape)]
    for dim in indexed:
        sizes[dim] = 1 if (extra and disjoint) or b.chance(0.6) else _part(b, x.shape[dim])
    collapsed = [dim for dim in range(x.rank) if sizes[dim] == 1 and dim not in batching and b.chance(0.8)]

    # Some extra dimensions pair with the operand's through an iota, as in take_along_axis before batching dimensions.
    along = {} if disjoint else {dim: i for i, dim in enumerate(indexed[: len(extra)]) if b.chance(0.25)}
    for dim, i in along.items():
        extra[i] = x.shape[dim]
    places = b.rng.sample(range(len(batching) + len(extra)), len(batching) + len(extra))
    batch = tuple(size for _, size in sorted(zip(places, [x.shape[dim] for dim in batching] + extra)))
    vector = len(batch) if b.chance(0.7) else b.rng.randint(0, len(batch))
    column = (*batch[:vector], 1, *batch[vector:])
    place_of = [place + (place >= vector) for place in places]
    element = "i32" if disjoint or along else b.rng.choice(_INDEX_TYPES)

    def component(dim: int) -> Tensor:
        if dim in along:
            return b.iota(column, place_of[len(batching) + along[dim]])
        if disjoint and extra and dim == indexed[0]:
            return _distinct(b, column, place_of[-1])
        if b.chance(0.2):
            return b.constant(min(b.rng.randint(0, x.shape[dim] - sizes[dim] + b.chance(0.2)), 127), element, column)
        return b.fresh(column, element)

    if (disjoint and extra) or along or b.chance(0.3):
        parts = [component(dim) for dim in indexed]
        indices = parts[0] if len(parts) == 1 else b.concatenate(parts, vector)
    else:
        indices = b.fresh(resized(column, vector, len(indexed)), element)
    if len(indexed) == 1 and vector == len(batch) and b.chance(0.2):
        indices = b.reshape(indices, batch)

    window = [size for dim, size in enumerate(sizes) if dim not in collapsed + batching]
    rank = len(window) + len(batch)
    offsets = sorted(b.rng.sample(range(rank), len(window))) if b.chance(0.4) else list(range(len(batch), rank))
    windows, batches = iter(window), iter(batch)
    shape = tuple(next(windows if dim in offsets else batches) for dim in range(rank))
    return _Access(indices, shape, sizes, (offsets, collapsed, batching, place_of[: len(batching)], indexed, vector))


def _distinct(b: Builder, shape: Shape, dim: int) -> Tensor:
    """Indices that differ along `dim`."""
    if b.chance(0.3):
        numbers = b.rng.sample(range(-1, shape[dim] + 2), shape[dim])
        return b.broadcast(b.dense(numbers, "i32", (shape[dim],)), shape, [dim])
    offset = b.broadcast(b.fresh((), "i32"), shape) if b.chance(0.4) else b.constant(b.rng.randint(-1, 2), "i32", shape)
    return b.add(b.iota(shape, dim), offset)


def gather(b: Builder) -> Tensor:
    x = b.pick(least=1, most=4)
    access = _access(b, x, disjoint=b.chance(0.1))
    numbers = access.spell(
        "offset_dims", "collapsed_slice_dims", "operand_batching_dims", "start_indices_batching_dims", "start_index_map"
    )
    attributes = f"dimension_numbers = #stablehlo.gather<{numbers}>, slice_sizes = {array(access.sizes)}"
    return b.op("gather", [x, access.indices], attributes, shape=access.shape)


_COMBINERS = {
    "set": ANY,
    "add": NUMBERS,
    "maximum": REAL,
    "minimum": REAL,
    "multiply": INTEGERS,
    "subtract": NUMBERS,
    "or": (*INTEGERS, "i1"),
    "and": (*INTEGERS, "i1"),
}


def scatter(b: Builder) -> list[Tensor]:
    kind = b.rng.choice([*_COMBINERS, "set", "set", "set", "add", "add", "add"])
    x = b.pick(_COMBINERS[kind], 1, 4)
    disjoint = kind in ("set", "subtract") or b.chance(0.1)
    access = _access(b, x, disjoint=disjoint)
    numbers = access.spell(
        "update_window_dims",
        "inserted_window_dims",
        "input_batching_dims",
        "scatter_indices_batching_dims",
        "scatter_dims_to_operand_dims",
    )
    attributes = f"scatter_dimension_numbers = #stablehlo.scatter<{numbers}>"
    attributes += ", unique_indices = true" if disjoint and b.chance(0.5) else ""
    targets = [b.constant(0, x.element, x.shape) if b.chance(0.15) else x]
    targets += [b.like(x.shape, x.element)] if b.chance(0.1) else []
    updates = [b.like(access.shape, x.element) for _ in targets]
    hits = math.prod(access.indices.shape) if kind == "add" and not disjoint else 1
    results = [
        Tensor("", x.shape, x.element, target.bound + hits * update.bound, target.exact and update.exact)
        for target, update in zip(targets, updates)
    ]

    def combine(inner: Builder, *scalars: Tensor) -> list[Tensor]:
        olds, news = scalars[: len(targets)], scalars[len(targets) :]
        return [new if kind == "set" else inner.op(kind, [old, new]) for old, new in zip(olds, news)]

    region = b.scalar_region([x.element] * 2 * len(targets), combine)
    return b.emit("scatter", [*targets, access.indices, *updates], results, attributes, region)


def static_update(b: Builder) -> Tensor:
    """`x.at[1:-1].set(y)` and its kin, as JAX writes them: one window at constant indices."""
    kind = b.rng.choice(["set", "set", "add"])
    x = b.pick(_COMBINERS[kind], 1)
    dims = b.some(x.rank, 1)
    sizes = [b.rng.randint(1, size) if dim in dims else size for dim, size in enumerate(x.shape)]
    starts = [b.rng.randint(0, x.shape[dim] - sizes[dim]) for dim in dims]
    inserted = [dim for dim in dims if sizes[dim] == 1 and b.chance(0.7)]
    indices = b.concatenate([b.broadcast(b.constant(start, "i32"), [1]) for start in starts], 0)
    update = b.like([size for dim, size in enumerate(sizes) if dim not in inserted], x.element)
    numbers = _Access(indices, update.shape, sizes, (list(range(update.rank)), inserted, dims, 0)).spell(
        "update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims"
    )
    attributes = f"scatter_dimension_numbers = #stablehlo.scatter<{numbers}>, unique_indices = true"
    return b.op("scatter", [x, indices, update], attributes, b.combiner(kind, x.element), bound=x.bound + update.bound)


FAMILIES: list[Family] = [dynamic_slice, dynamic_update, gather, scatter, static_update]
