"""Programs whose data could go a long way round. Some only look like those that have a shorter one."""

from __future__ import annotations

import math
from dataclasses import replace

from fuzzing.builder import Builder, Family
from fuzzing.families.algebra import contract
from fuzzing.families.expert import small
from fuzzing.families.reductions import reduced
from fuzzing.tensors import Tensor, UnfitError, array

_ELEMENTS = ("f32", "i32")


def chunked_map(b: Builder) -> Tensor:
    """The function may couple the rows of a chunk, know their places, or be another for the remainder."""
    x, chunk = b.fresh((b.size() * b.rng.randint(1, 4), 3), b.rng.choice(_ELEMENTS)), b.rng.randint(2, 6)
    w, (trips, rest) = b.fresh((3, 2), x.element), divmod(x.shape[0], chunk)
    flaw = b.rng.choice(["none"] * 5 + ["coupled", "placed", "other"])
    if trips < 2:
        raise UnfitError

    def mapped(b: Builder, rows: Tensor, is_rest: bool) -> Tensor:
        if flaw == "coupled":
            rows = b.add(rows, b.broadcast(reduced(b, rows, [0], "maximum"), rows.shape, [1]))
        elif flaw == "placed":
            rows = b.add(rows, b.iota(rows.shape, 0, rows.element))
        made = small(b, contract(b, rows, w, [[], []], [[1], [0]]))
        return b.op("negate", [made]) if is_rest and flaw == "other" else made

    chunks = b.reshape(b.slice_dim(x, 0, 0, trips * chunk), (trips, chunk, 3))
    carried = [b.constant(0, "i32"), replace(b.constant(0, x.element, (trips, chunk, 2)), bound=3)]
    tested, slots = ([replace(each, name=b.name()) for each in carried] for _ in range(2))
    test, body = b.nested([]), b.nested([])
    condition = test.block(tested, [test.compare("LT", tested[0], test.constant(trips, "i32"))])
    starts, part = [slots[0], *[body.constant(0, "i32")] * 2], (1, chunk, 3)
    rows = body.reshape(
        body.op("dynamic_slice", [chunks, *starts], f"slice_sizes = {array(part)}", shape=part), part[1:]
    )
    piece = body.reshape(mapped(body, rows, False), (1, chunk, 2))
    results = [body.add(slots[0], body.constant(1, "i32")), body.op("dynamic_update_slice", [slots[1], piece, *starts])]
    head = b.reshape(b.emit("while", carried, slots, "", condition, body.block(slots, results))[1], (trips * chunk, 2))
    return b.concatenate([head, mapped(b, b.slice_dim(x, 0, trips * chunk, x.shape[0]), True)], 0) if rest else head


def independent_items(b: Builder) -> list[Tensor]:
    """Each item counts up to a limit. Another value may stand still with it, go on changing, or read all items."""
    x = small(b, b.pick(("i32",), 1, 2))
    carried = [b.constant(0, "i32"), x, b.fresh(x.shape, "i32")]
    tested, slots = ([replace(each, name=b.name()) for each in carried] for _ in range(2))
    test, body, flaw = b.nested([]), b.nested([]), b.rng.choice(["none"] * 4 + ["changing", "coupled"])

    def is_busy(b: Builder, x: Tensor) -> Tensor:
        return b.compare("LT", x, b.constant(3, "i32", x.shape))

    initial, every = test.constant(0, "i1"), f"dimensions = {array(range(x.rank))}"
    goes_on = test.op("reduce", [is_busy(test, tested[1]), initial], every, test.combiner("or", "i1"), shape=())
    if b.chance(0.5):
        goes_on = test.op("and", [test.compare("LT", tested[0], test.constant(b.rng.randint(1, 6), "i32")), goes_on])
    busy, other = is_busy(body, slots[1]), body.add(slots[2], slots[1])
    if flaw == "coupled":
        other = body.add(other, body.broadcast(reduced(body, slots[1], list(range(x.rank)), "add"), x.shape))
    results = [
        body.add(slots[0], body.constant(1, "i32")),
        body.select(busy, body.add(slots[1], body.constant(1, "i32", x.shape)), slots[1]),
        other if flaw == "changing" else body.select(busy, other, slots[2]),
    ]
    return b.emit("while", carried, slots, "", test.block(tested, [goes_on]), body.block(slots, results))[
        b.chance(0.5) :
    ]


def joined_leaves(b: Builder) -> list[Tensor]:
    element = b.rng.choice(_ELEMENTS)
    leaves = [b.fresh((b.size(), b.size()), element) for _ in range(b.rng.randint(2, 4))]
    flat = b.concatenate([b.reshape(leaf, [math.prod(leaf.shape)]) for leaf in leaves], 0)
    other = b.like(flat.shape, element, exact=True) if b.chance(0.2) else small(b, flat)
    total = b.rng.choice(["add", "maximum", None])
    figure = reduced(b, b.add(flat, other), [0], total) if total else contract(b, flat, other, [[], []], [[0], [0]])
    flat, start, parts = b.add(flat, b.broadcast(figure, flat.shape)), 0, []
    for leaf in leaves:
        stop, shift = start + math.prod(leaf.shape), int(start > 0 and b.chance(0.1))
        parts.append(b.reshape(b.slice_dim(flat, 0, start - shift, stop - shift), leaf.shape))
        start = stop
    return parts


def scaled_blocks(b: Builder) -> Tensor:
    shape, element = tuple(b.rng.choice([1, 2, 3, 4, 6]) for _ in range(4)), b.rng.choice(_ELEMENTS)
    flat, dims = (shape[0] * shape[1], shape[2] * shape[3]), b.some(4)
    scales = b.fresh([shape[d] if b.chance(0.8) else 1 for d in dims], element)
    return b.reshape(b.add(b.reshape(b.fresh(flat, element), shape), b.broadcast(scales, shape, dims)), flat)


def turned_edge(b: Builder) -> Tensor:
    """A thin part is reversed along some dimensions, and written next to where it was."""
    x = b.pick(_ELEMENTS, 2, 3)
    dim = b.rng.randrange(x.rank)
    size, depth = x.shape[dim], b.rng.randint(1, 2)
    if size < 2 * depth:
        raise UnfitError
    edge = b.slice_dim(x, dim, size - 2 * depth, size - depth)
    edge = b.op("reverse", [edge], f"dimensions = {array(b.some(x.rank, 1))}")
    return b.concatenate([b.slice_dim(x, dim, 0, size - depth), edge][:: b.rng.choice([1, -1])], dim)


FAMILIES: list[Family] = [chunked_map, independent_items, joined_leaves, scaled_blocks, turned_edge]
