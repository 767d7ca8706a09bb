"""Keeps donated arguments, such as an optimiser's moments, in the host's memory, and updates them a group at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from shardpass.analysis.memory_spaces import DEVICE, HOST, MEMORY_KIND
from shardpass.graph.attrs import quoted
from shardpass.graph.builder import Builder
from shardpass.graph.cloning import clone
from shardpass.graph.connected import Connected
from shardpass.graph.editing import substitute
from shardpass.graph.ops import BARRIER, Function, Op, Value, is_pure, type_of, uses
from shardpass.transforms.memory.replaying import moved

_IN_FLIGHT = 2  # groups that are on the device at once: one arrives while another is updated


def with_state_on_host(function: Function, donated: Mapping[int, int]) -> Function:
    """`donated` gives each such argument's result. A barrier holds a group back until an earlier one has left."""
    body, b, fetched = clone(function.body), Builder(), dict[Value, Value]()
    groups = _groups(body.ops, [(body.arguments[each], body.results[result]) for each, result in donated.items()])
    inner, ports = list(body.arguments), {body.arguments[each]: (each, result) for each, result in donated.items()}
    later = {member for group in groups for member in group}
    b.ops = [op for op in body.ops if op not in later]
    places, stored = {op: place for place, op in enumerate(body.ops)}, list[list[int]]()
    for group in groups:
        ops = sorted((each for each in group if isinstance(each, Op)), key=places.__getitem__)
        own = sorted(ports[each] for each in group if isinstance(each, Value) and each in ports)
        b.loc = ops[0].loc if ops else function.return_loc
        for index, _ in own:
            body.arguments[index] = Value(inner[index].type)
        hosted = [body.arguments[index] for index, _ in own]
        if len(stored) >= _IN_FLIGHT:
            held = [*hosted, *(body.results[result] for result in stored[-_IN_FLIGHT])]
            held = b.emit(BARRIER, held, map(type_of, held))
            hosted = held[: len(hosted)]
            for result, value in zip(stored[-_IN_FLIGHT], held[len(hosted) :]):
                body.results[result] = value
        fetched |= {inner[index]: moved(b, value, DEVICE) for (index, _), value in zip(own, hosted)}
        b.ops += ops
        for _, result in own:
            body.results[result] = moved(b, body.results[result], HOST)
        stored.append([result for _, result in own])
    body.ops = b.ops
    substitute(body, fetched)
    arguments, results = (
        [attrs.replace(**{MEMORY_KIND: quoted(HOST)}) if index in chosen else attrs for index, attrs in enumerate(side)]
        for side, chosen in ((function.argument_attrs, donated), (function.result_attrs, donated.values()))
    )
    return replace(function, body=body, argument_attrs=arguments, result_attrs=results)


def _groups(ops: Sequence[Op], states: Sequence[tuple[Value, Value]]) -> list[list[Op | Value]]:
    """The states, before and after, with the ops that follow from them. No group needs another. Effects are in one."""
    tied, following = Connected[Op | Value](), {before for before, _ in states}
    for pair in states:
        tied.join(pair)
    effect: list[Op] = []
    for op in ops:
        if (read := [value for value in uses(op) if value in following]) or (effect and not is_pure(op)):
            effect = effect if is_pure(op) else [*effect[:1], op]
            tied.join([op, *read, *op.results, *(effect if op in effect else ())])
            following.update(op.results)
    return tied.sets()
