"""Ops that work element by element, those that make values, and sharding constraints."""

from __future__ import annotations

import math

import numpy as np

from fuzzing.builder import Builder, Family
from fuzzing.tensors import ANY, COMPLEX, FLOATS, INTEGERS, NUMBERS, PRECISE, REAL, SIGNED, Tensor, UnfitError, array

_UNARY = {
    (*FLOATS, *SIGNED): ["negate", "abs", "sign"],
    FLOATS: ["floor", "ceil", "round_nearest_even", "round_nearest_afz"],
    INTEGERS: ["not", "popcnt", "count_leading_zeros"],
}
_BINARY = {
    NUMBERS: ["add", "subtract", "multiply"],
    REAL: ["maximum", "minimum"],
    (*INTEGERS, "i1"): ["and", "or", "xor"],
    INTEGERS: ["divide", "remainder", "shift_left", "shift_right_logical", "shift_right_arithmetic"],
}


def elementwise(b: Builder) -> Tensor:
    table = b.rng.choice([_UNARY, _BINARY, _BINARY])
    elements = b.rng.choices(list(table), [4, *[1] * (len(table) - 1)])[0]
    kind, x = b.rng.choice(table[elements]), b.pick(elements, exact=table is _UNARY, empty=True)
    if table is _UNARY:
        return b.op(kind, [x])
    y = b.like(x.shape, x.element) if b.chance(0.8) else b.constant(b.rng.randint(-2, 3), x.element, x.shape)
    return b.op(kind, [x, y], bound=x.bound * y.bound if kind == "multiply" else x.bound + y.bound)


def selection(b: Builder) -> Tensor:
    x = b.pick(REAL, empty=True)
    y, small = b.like(x.shape, x.element), () if b.chance(0.3) else x.shape
    match b.rng.randrange(3):
        case 0:
            return b.select(b.like(small, "i1"), x, y)
        case 1:
            return b.op("clamp", [b.constant(0, x.element, small), x, b.constant(2, x.element, small)], shape=x.shape)
    condition = b.compare(b.rng.choice(["LT", "GE", "EQ", "NE"]), x, y)
    return condition if b.chance(0.3) else b.select(condition, x, b.constant(1, x.element, x.shape))


def smooth(b: Builder) -> Tensor:
    """Functions with a slope of about 1 at most, which do not magnify a rounding error."""
    x = b.pick(PRECISE, empty=True)
    if b.chance(0.5):
        return b.op(b.rng.choice(["sine", "cosine", "tanh", "logistic"]), [x], exact=False)
    positive = b.add(b.op("abs", [x]), b.constant(1, x.element, x.shape))
    if b.chance(0.3):
        y = b.like(x.shape, x.element)
        return b.op("divide", [y, positive], bound=y.bound * (1 if x.exact else x.bound), exact=False)
    return b.op(b.rng.choice(["sqrt", "rsqrt", "cbrt", "log", "log_plus_one"]), [positive], exact=False)


def chlo(b: Builder) -> Tensor:
    if b.chance(0.5):
        return b.op(f"chlo.{b.rng.choice(['erf', 'erfc', 'atan', 'asinh'])}", [b.pick(PRECISE)], exact=False)
    x = b.pick(REAL)
    if b.chance(0.3):
        return b.op("chlo.square", [x := b.convert(x, "f32")], bound=x.bound**2)
    y = b.like(x.shape[b.rng.randint(0, x.rank) :], x.element)
    return b.op(f"chlo.broadcast_{b.rng.choice(['add', 'subtract', 'maximum'])}", [x, y], bound=x.bound + y.bound)


def convert(b: Builder) -> Tensor:
    if b.chance(0.8):
        x = b.pick(empty=True)
        return b.convert(x, b.rng.choice([element for element in ANY if element != x.element]))
    if b.chance(0.5):
        x = b.pick(COMPLEX)
        return b.op(b.rng.choice(["real", "imag"]), [x], element=x.element[8:-1])
    x = b.pick(PRECISE)
    y = b.like(x.shape, x.element)
    return b.op("complex", [x, y], element=f"complex<{x.element}>", bound=x.bound + y.bound)


def bitcast(b: Builder) -> Tensor:
    x = b.pick((*INTEGERS, "f32"), exact=True)
    if x.element == "f32":  # the sign of a zero and the payload of a NaN depend on the order of a reduction
        x = b.select(b.compare("EQ", x, x), b.op("abs", [x]), b.constant(0, x.element, x.shape))
    bits = int(x.element.lstrip("uif"))
    if x.rank and x.shape[-1] in (2, 4, 8) and bits * x.shape[-1] <= 64 and x.element != "f32":
        return b.op("bitcast_convert", [x], shape=x.shape[:-1], element=f"i{bits * x.shape[-1]}")
    parts = b.rng.choice([count for count in (1, 2, 4) if bits >= 8 * count])
    return b.op("bitcast_convert", [x], shape=x.shape + (parts,) * (parts > 1), element=f"ui{bits // parts}")


def map_(b: Builder) -> Tensor:
    x = b.pick(REAL)
    y = b.like(x.shape, x.element)
    body = b.scalar_region([x.element] * 2, lambda inner, p, q: inner.op("subtract", [inner.add(p, p), q]))
    return b.op("map", [x, y], f"dimensions = {array(range(x.rank))}", body, bound=2 * x.bound + y.bound)


def iota(b: Builder) -> Tensor:
    x = b.pick(REAL, 1)
    counted = b.iota(x.shape, b.rng.randrange(x.rank), x.element)
    return counted if b.chance(0.2) else b.add(x, counted)


def constant(b: Builder) -> Tensor:
    x = b.pick(("f32", "i32"), 1)
    if math.prod(x.shape) > 400:
        raise UnfitError
    numbers = np.reshape(b.rng.choices(range(-3, 4), k=math.prod(x.shape)), x.shape)
    table = b.dense(numbers.astype(float if x.element == "f32" else int).tolist(), x.element, x.shape, 3)
    return table if b.chance(0.2) else b.add(x, table)


def random_bits(b: Builder) -> list[Tensor]:
    algorithm, words = b.rng.choice([("THREE_FRY", 2), ("PHILOX", 3), ("DEFAULT", 2)])
    state, shape = b.fresh([words], "ui64"), b.pick(most=3).shape
    bits = Tensor("", shape, b.rng.choice(["ui32", "ui32", "ui64"]))
    return b.emit("rng_bit_generator", [state], [state, bits], f"rng_algorithm = #stablehlo<rng_algorithm {algorithm}>")


def constraint(b: Builder, x: Tensor | None = None, pending: float = 0.03) -> Tensor:
    if b.free_axes == []:
        raise UnfitError
    x, topology = x or b.pick(empty=True), b.draft.topology
    sharding = b.sharding(x, pending)
    if not topology.shardy:
        return b.op("custom_call", [x], f'call_target_name = "Sharding", {topology.on_call(sharding)}')
    if b.chance(0.05):
        return b.op("sdy.propagation_barrier", [x], f"allowed_direction = {b.rng.randrange(3)} : i32")
    closed = not any(dim.open for dim in sharding.dims)
    kind = "sdy.reshard" if closed and not sharding.unreduced and b.chance(0.2) else "sdy.sharding_constraint"
    return b.op(kind, [x], f"sharding = #sdy.sharding{topology.in_shardy(sharding)}")


FAMILIES: list[Family] = [
    *(elementwise, selection, smooth, chlo, convert, bitcast, map_),
    *(iota, constant, random_bits, constraint),
]
