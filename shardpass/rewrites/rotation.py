"""Moves collectives of a counted loop into a neighbouring iteration, where there is work to hide them behind."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from shardpass.graph.builder import Builder
from shardpass.graph.constants import Counter, counter_of
from shardpass.graph.memory_spaces import host_values
from shardpass.graph.ops import CONTROL_FLOW, WHILE, Block, Op, Value, is_pure, rewire, type_of, use_counts, uses, walk
from shardpass.rewrites.trials import LEAST_GAIN, Trials, copied, copy_of
from shardpass.timing.estimate import every_span
from shardpass.timing.tasks import PRODUCTS

_MAX_TRIES = 6  # loops in one function; each try copies and simulates all of it

# Takes a loop and the ops of it that move. Gives the ops that take its place, and the values for its results.
Rotation = Callable[[Op, Counter, Sequence[Op]], tuple[list[Op], list[Value]]]


def rotate_loops(trials: Trials) -> None:
    if not _waiting_loops(trials) or host_values(trials.step.function):
        return
    for movable, rotation, what in (
        (_fetchable, _prefetched, "fetched for the next iteration"),
        (_delayable, _delayed, "reduced in the next iteration"),
    ):
        tried: set[int] = set()
        for _ in range(_MAX_TRIES):
            found = next((each for each in _waiting_loops(trials) if each[0] not in tried), None)
            if found is None:
                break
            number, loop, choices = found
            tried.add(number)
            counter = counter_of(loop)
            if counter is None or counter.trips < 2 or not all(map(is_pure, loop.regions[0].ops)):
                continue
            moves = dict.fromkeys(tuple(movable(loop, counter, chosen)) for chosen in choices)
            trials.best_of(what, loop.loc, *(_rotated(trials.body, loop, counter, m, rotation) for m in moves if m))


def _waiting_loops(trials: Trials) -> list[tuple[int, Op, list[list[Op]]]]:
    """The number of each, and what is worth moving: the collectives that kernels wait for, or else all."""
    found, loops = [], ((span, runs) for span, runs in every_span(trials.step.timeline) if span.task.op.name == WHILE)
    for number, (span, runs) in enumerate(loops):
        collectives = [each for each in span.inner[1].spans if each.on_network]
        exposed = sum(each.exposed for each in collectives) * span.trips * runs
        if exposed > LEAST_GAIN * trials.step.seconds:
            choices = [each.task.op for each in collectives if each.exposed], [each.task.op for each in collectives]
            found.append((exposed, number, span.task.op, list(choices[: 1 + (choices[0] != choices[1])])))
    return [each[1:] for each in sorted(found, key=lambda each: -each[0])]


def _rotated(original: Block, loop: Op, counter: Counter, moving: Sequence[Op], rotation: Rotation) -> Block:
    twins: dict[Op, Op] = {}
    body, loop = copied(original, twins), twins[loop]
    made = rotation(loop, counter, [twins[op] for op in moving])
    blocks = [body, *(region for op in walk(body) if op.name in CONTROL_FLOW for region in op.regions)]
    owner = next(block for block in blocks if loop in block.ops)
    at = owner.ops.index(loop)
    owner.ops[at : at + 1] = made[0]
    rewire(body, dict(zip(loop.results, made[1])))
    return body


def _fetchable(loop: Op, counter: Counter, chosen: Sequence[Op]) -> list[Op]:
    """Those that depend only on the counter."""
    body = loop.regions[1]
    changing = set(body.arguments) - {body.arguments[counter.place]}
    for op in body.ops:
        if op.name in CONTROL_FLOW or not changing.isdisjoint(op.operands) or not is_pure(op):
            changing.update(op.results)
    return [op for op in chosen if changing.isdisjoint(op.results)]


def _prefetched(loop: Op, counter: Counter, moving: Sequence[Op]) -> tuple[list[Op], list[Value]]:
    """They are made an iteration early. The last fetches its own again, and drops that."""
    body, fetched = loop.regions[1], [value for op in moving for value in op.results]
    index = body.arguments[counter.place]
    needed, early = set(fetched), list[Op]()
    for op in reversed(body.ops):
        if not needed.isdisjoint(op.results):
            needed.update(op.operands)
            early.insert(0, op)

    first, following = {index: loop.operands[counter.place]}, Builder()
    before = [copy_of(op, first) for op in early]
    following.loc, last = loop.loc, counter.start + (counter.trips - 1) * counter.step
    advanced = following.binary("add", index, counter.step)
    ahead = {index: following.binary("minimum" if counter.step > 0 else "maximum", advanced, last)}
    following.ops += [copy_of(op, ahead) for op in early]
    carried = [Value(value.type) for value in fetched]
    rewire(body, dict(zip(fetched, carried)))
    body.ops += following.ops
    made = _carrying(loop, loop.operands, [first[v] for v in fetched], carried, [ahead[v] for v in fetched])
    return [*before, made], made.results


def _delayable(loop: Op, counter: Counter, chosen: Sequence[Op]) -> list[Op]:
    """Those that only add to or fill a carried buffer, and the ops with which they do."""
    late = {op for each in chosen for op in _aftermath(loop, each)}
    return [op for op in loop.regions[1].ops if op in late]


def _delayed(loop: Op, counter: Counter, tail: Sequence[Op]) -> tuple[list[Op], list[Value]]:
    """The `tail` runs an iteration late. So the first is peeled off without it."""
    body, late = loop.regions[1], set(tail)
    prompt = [op for op in body.ops if op not in late]
    made_late = {value for op in tail for value in op.results}
    buffers = {old for old, new in zip(body.arguments, body.results) if new in made_late}
    own = {*body.arguments, *(value for op in prompt for value in op.results)} - buffers
    owed = list(dict.fromkeys(value for op in tail for value in uses(op) if value in own))

    values = dict(zip(body.arguments, loop.operands))
    before = [copy_of(op, values) for op in prompt]
    initial = [
        values[old] if old in buffers else values.get(new, new) for old, new in zip(body.arguments, body.results)
    ]
    carried = [Value(value.type) for value in owed]
    inside = dict(zip(owed, carried))
    yielded = list(body.results)
    body.ops = [copy_of(op, inside) for op in tail] + prompt
    body.results = [inside[value] if value in made_late else value for value in yielded]
    arguments = list(body.arguments)
    made = _carrying(loop, initial, [values[value] for value in owed], carried, owed)

    values = dict(zip([*arguments], made.results)) | dict(zip(owed, made.results[len(arguments) :]))
    after = [copy_of(op, values) for op in tail]
    return [*before, made, *after], [values[v] if v in made_late else r for v, r in zip(yielded, made.results)]


def _aftermath(loop: Op, collective: Op) -> set[Op]:
    """The collective and all that follows from it, in any iteration. Nothing, if that is more than light work."""
    condition, body = loop.regions
    tainted, ops, size = set(collective.results), {collective}, 0
    while size < len(tainted):
        size = len(tainted)
        for op in body.ops:
            if not tainted.isdisjoint(uses(op)):
                if op.name in PRODUCTS or op.name in CONTROL_FLOW or not is_pure(op):
                    return set()
                ops.add(op)
                tainted.update(op.results)
        tainted.update(old for old, new in zip(body.arguments, body.results) if new in tainted)
    read, made = use_counts(condition), {value for op in ops for value in op.results}
    for tested, old, new in zip(condition.arguments, body.arguments, body.results):
        if old in tainted and (read[tested] or new not in made):
            return set()
    return ops


def _carrying(loop: Op, operands: Sequence[Value], initial: list[Value], old: list[Value], new: list[Value]) -> Op:
    """The loop with more carried values."""
    condition, body = loop.regions
    condition.arguments += [Value(value.type) for value in old]
    body.arguments += old
    body.results += new
    operands = [*operands, *initial]
    return Op(WHILE, operands, map(type_of, operands), loop.attrs, loop.regions, loop.loc)
