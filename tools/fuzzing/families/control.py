"""Loops, branches and calls, whose bodies are random programs too; tuples and barriers."""

from __future__ import annotations

from dataclasses import replace

from fuzzing.builder import Builder, Family
from fuzzing.families.reductions import reduced
from fuzzing.tensors import NUMBERS, REAL, Tensor, UnfitError, array, names, types


def grown(outer: Builder, inner: Builder) -> Tensor:
    """The last value of a few random steps in a nested block."""
    if outer.depth >= 2:
        raise UnfitError
    for _ in range(outer.rng.choice([1, 1, 2])):
        inner.grow()
    return inner.values[-1]


def _slot(b: Builder, x: Tensor) -> Tensor:
    """A block argument that can hold `x`, and whatever `Builder.fit` makes for it."""
    return replace(x, name=b.name(), bound=max(x.bound, 4))


def while_(b: Builder) -> list[Tensor]:
    carried = [b.constant(0, "i32"), *(b.pick(exact=True, empty=True) for _ in range(b.rng.choice([1, 1, 2])))]
    test, tested = b.nested([]), [_slot(b, each) for each in carried]
    limit = test.constant(b.rng.randint(0, 3), "i32")
    if b.chance(0.3):  # every device must agree on a trip count that depends on split data
        limit = test.op("remainder", [_digest(test, tested[1]), test.constant(4, "i32")])
    condition = test.block(tested, [test.compare("LT", tested[0], limit)])
    slots = [_slot(b, each) for each in carried]
    body = b.nested(slots)
    last = body.fit(grown(b, body), slots[-1])
    results = [body.add(slots[0], body.constant(1, "i32")), *slots[1:-1], last]
    return b.emit("while", carried, slots, "", condition, body.block(slots, results))[1:]


def scan(b: Builder) -> list[Tensor]:
    """A loop that reads one layer of a stack in each turn, and writes one of another, as `jax.lax.scan` does."""
    stack = b.pick(NUMBERS, 1, 4)
    turns, layer = stack.shape[0], (1, *stack.shape[1:])
    if turns > 12:
        raise UnfitError
    carried = [b.constant(0, "i32"), b.constant(0, stack.element, stack.shape), b.constant(0, stack.element, layer)]
    grows = [replace(each, bound=stack.bound * turns, exact=stack.exact) for each in carried[1:]]
    tested, slots = ([replace(each, name=b.name()) for each in (carried[0], *grows)] for _ in range(2))
    test, body = b.nested([]), b.nested([])
    condition = test.block(tested, [test.compare("LT", tested[0], test.constant(turns, "i32"))])
    starts = [slots[0], *[body.constant(0, "i32")] * (stack.rank - 1)]
    total = body.add(slots[2], body.op("dynamic_slice", [stack, *starts], f"slice_sizes = {array(layer)}", shape=layer))
    written = body.op("dynamic_update_slice", [slots[1], total, *starts])
    results = [body.add(slots[0], body.constant(1, "i32")), written, total]
    return b.emit("while", carried, slots, "", condition, body.block(slots, results))[1:]


def _digest(b: Builder, x: Tensor) -> Tensor:
    return reduced(b, b.convert(x, "i32"), list(range(x.rank)))


def branch(b: Builder) -> list[Tensor]:
    count = b.rng.choice([1, 2, 2, 3])
    index = _digest(b, b.pick(REAL, exact=True)) if b.chance(0.4) else b.fresh((), "i32")
    index = b.op("remainder", [index, b.constant(count + 1, "i32")])
    first = b.nested([])
    result = grown(b, first)
    regions, slot = [first.block([], [result])], _slot(b, result)
    for _ in range(count - 1):
        other = b.nested([])
        value = other.fit(grown(b, other) if b.chance(0.6) else other.like(slot.shape, slot.element), slot)
        regions.append(other.block([], [value]))
    if count == 2 and b.chance(0.6):
        return b.emit("if", [b.compare("EQ", index, b.constant(1, "i32"))], [slot], "", *regions)
    return b.emit("case", [index], [slot], "", *regions)


def call(b: Builder) -> list[Tensor]:
    """One body, often called twice with operands that are sharded differently."""
    x = b.pick(empty=True)
    slot = _slot(b, x)
    body = b.nested([slot], isolated=True)
    result = grown(b, body)
    if b.draft.topology.shardy and b.chance(0.2):
        return b.emit(
            "sdy.named_computation", [x], [result], 'name = "part"', body.block([slot], [result], "sdy.return")
        )
    name, text = body.function([slot], [result])
    b.draft.functions.append(text)
    operands = [x, b.fit(b.fresh(x.shape, x.element), slot)] if b.chance(0.5) else [x]
    return [b.emit("func.call", [each], [result], f"callee = {name}")[0] for each in operands]


def composite(b: Builder) -> list[Tensor]:
    """Some targets keep it as one op."""
    operands = [b.pick(empty=True) for _ in range(b.rng.choice([1, 1, 2]))]
    slots = [_slot(b, each) for each in operands]
    body = b.nested(slots, isolated=True)
    results = [grown(b, body) for _ in range(b.rng.choice([1, 1, 2]))]
    name, text = body.function(slots, results)
    b.draft.functions.append(text)
    return b.emit("composite", operands, results, f'name = "fuzz.part", decomposition = {name}')


def tuple_(b: Builder) -> list[Tensor]:
    members, packed = [b.pick(empty=True) for _ in range(2)], b.name()
    type_ = f"tuple<{types(members)}>"
    b.lines.append(f"{packed} = stablehlo.tuple {names(members)} : {type_}")
    results = [replace(each, name=b.name()) for each in members]
    for i, result in enumerate(results):
        b.lines.append(f"{result.name} = stablehlo.get_tuple_element {packed}[{i}] : ({type_}) -> {result.type}")
    return results


def barrier(b: Builder) -> list[Tensor]:
    operands = [b.pick(empty=True) for _ in range(b.rng.randint(1, 2))]
    return b.emit("optimization_barrier", operands, operands)


FAMILIES: list[Family] = [while_, scan, branch, call, composite, tuple_, barrier]
