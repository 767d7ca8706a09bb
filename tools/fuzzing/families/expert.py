"""What the restructurings look for: loops along a dimension, alike jobs, and work on rows that one device owns."""

from __future__ import annotations

from dataclasses import replace

from fuzzing.builder import Builder, Family
from fuzzing.families.algebra import contract
from fuzzing.families.reductions import reduced
from fuzzing.tensors import Tensor, UnfitError, array, resized


def small(b: Builder, x: Tensor) -> Tensor:
    """A function that is not linear, and keeps numbers exact."""
    low, high = (b.constant(end, x.element, x.shape) for end in (-2, 3))
    return replace(b.op("clamp", [low, x, high]), bound=3)


def strided_loop(b: Builder) -> list[Tensor]:
    """Steps along any dimension, in either direction. It has a sum, a stack, and perhaps state."""
    x = b.pick(("f32", "i32"), 1, 3, exact=True)
    dim, backwards, has_state = b.rng.randrange(x.rank), b.chance(0.4), b.chance(0.5)
    width = b.rng.choice([n for n in (1, 1, 2, 3) if x.shape[dim] % n == 0])
    trips, part = x.shape[dim] // width, resized(x.shape, dim, width)
    if trips > 24:
        raise UnfitError
    carried = [b.constant(0, "i32"), *(small(b, b.fresh(shape, x.element)) for shape in (x.shape, part, part))]
    carried[2] = replace(carried[2], bound=3 * trips + 3)
    tested, slots = ([replace(each, name=b.name()) for each in carried] for _ in range(2))
    test, body = b.nested([]), b.nested([])
    condition = test.block(tested, [test.compare("LT", tested[0], test.constant(trips, "i32"))])
    step = body.op("subtract", [body.constant(trips - 1, "i32"), slots[0]]) if backwards else slots[0]
    starts = [body.constant(0, "i32")] * x.rank
    starts[dim] = body.op("multiply", [step, body.constant(width, "i32")])
    read = body.op("dynamic_slice", [x, *starts], f"slice_sizes = {array(part)}", shape=part)
    term = small(body, body.op("subtract", [read, slots[3]], bound=x.bound + 3))
    results = [
        body.add(slots[0], body.constant(1, "i32")),
        body.op("dynamic_update_slice", [slots[1], term, *starts]),
        body.op(b.rng.choice(["add", "subtract", "maximum"]), [slots[2], term]),
        term if has_state else slots[3],
    ]
    return b.emit("while", carried, slots, "", condition, body.block(slots, results))[1:]


def alike_jobs(b: Builder) -> list[Tensor]:
    first = b.fresh((b.size(), b.size()), b.rng.choice(["f32", "i32"]))
    leaves = [first, *(b.fresh(first.shape, first.element) for _ in range(b.rng.randint(1, 5)))]
    for _ in range(3):
        grams = [small(b, contract(b, x, x, [[], []], [[1], [1]])) for x in leaves]
        leaves = [small(b, contract(b, gram, x, [[], []], [[1], [0]])) for gram, x in zip(grams, leaves)]
    return leaves


def owned_rows(b: Builder) -> Tensor:
    """Rows of a table go through ops that are not linear, and are then reduced."""
    table = b.fresh((b.size() * 2, b.size(), 8), b.rng.choice(["f32", "i32"]))
    batch = (b.size(), b.rng.randint(1, 4))
    places = b.add(b.fresh(batch, "i32"), b.iota(batch, 0))
    numbers = "offset_dims = [2, 3], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 2"
    attributes = f"dimension_numbers = #stablehlo.gather<{numbers}>, slice_sizes = {array(resized(table.shape, 0, 1))}"
    rows = small(b, b.op("gather", [table, places], attributes, shape=batch + table.shape[1:]))
    if b.chance(0.5):
        rows = b.reshape(rows, (batch[0], batch[1] * table.shape[1], 8))
    if b.chance(0.5):
        return contract(b, rows, small(b, b.op("negate", [rows])), [[0], [0]], [[*range(1, rows.rank)]] * 2)
    return reduced(b, rows, b.some(rows.rank, 2), b.rng.choice(["add", "maximum", "minimum"]))


def masked_experts(b: Builder) -> Tensor:
    tokens, groups, element = b.size(), b.size(), b.rng.choice(["f32", "i32"])
    x, choice = b.fresh((tokens, 2), element), b.add(b.fresh((tokens,), "i32"), b.iota((tokens,), 0))
    for width in (16, 2):
        shape = (groups, *x.shape)
        mask = b.compare("EQ", b.broadcast(choice, shape, [1]), b.iota(shape, 0))
        masked = b.select(mask, b.broadcast(x, shape, [1, 2]), b.constant(0, element, shape))
        x = small(b, contract(b, masked, b.fresh((groups, x.shape[1], width), element), [[], []], [[0, 2], [0, 1]]))
    return x


FAMILIES: list[Family] = [strided_loop, alike_jobs, owned_rows, masked_experts]
