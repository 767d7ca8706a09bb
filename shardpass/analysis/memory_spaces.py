"""Which values lie in the host's memory, where no collective can reach them."""

from __future__ import annotations

from shardpass.analysis.loops import carried_by, passed_values
from shardpass.graph.attrs import Attrs, quoted
from shardpass.graph.ops import (
    BARRIER,
    CONTROL_FLOW,
    FRONTEND,
    PLACEMENT,
    WHILE,
    Function,
    Op,
    Value,
    leaf_ranges,
    walk,
)

DEVICE, HOST = "device", "pinned_host"
MEMORY_KIND = "mhlo.memory_kind"  # of a port
_HOST_KINDS = (HOST, "unpinned_host")
_MOVES = {"MoveToHost": HOST, "MoveToDevice": DEVICE}


def destination(op: Op) -> str | None:
    """The memory kind to which the op moves its operand, if that is what it does."""
    if op.name != "stablehlo.custom_call" or len(op.operands) != 1:
        return None
    target = op.attrs.string("call_target_name")
    if target != PLACEMENT:
        return _MOVES.get(target)
    spelled = op.attrs.text(FRONTEND)
    return next((kind for kind in _HOST_KINDS if f'"{kind}"' in spelled), DEVICE)


def move_to(kind: str) -> Attrs:
    """The attributes of a custom call that does so, as JAX spells it."""
    placement = {FRONTEND: f"{{_xla_buffer_placement = {quoted(kind)}}}"}
    return Attrs(placement, call_target_name=quoted(PLACEMENT), has_side_effect="true")


def host_values(function: Function) -> dict[Value, str]:
    """The memory kind of each. As in XLA, what is made from such a value stays there until it is moved back."""
    kinds: dict[Value, str] = {}
    for attrs, leaves in zip(function.argument_attrs, leaf_ranges(function.nesting[0])):
        if (stated := attrs.string(MEMORY_KIND)) in _HOST_KINDS:
            kinds.update(dict.fromkeys(function.body.arguments[leaves], stated))
    ops = list(walk(function.body))
    moves = {op: kind for op in ops if op.name == "stablehlo.custom_call" and (kind := destination(op))}
    kinds.update((op.result, kind) for op, kind in moves.items() if kind != DEVICE)
    if not kinds:
        return kinds
    derived: dict[Value, list[Value]] = {}
    for op in (op for op in ops if op not in moves):
        for source, made in _flows(op):
            derived.setdefault(source, []).extend(made)
    pending = list(kinds)
    while pending:
        source = pending.pop()
        for value in derived.get(source, ()):
            if value not in kinds and not value.type.opaque:
                kinds[value] = kinds[source]
                pending.append(value)
    return kinds


def host_buffers(function: Function) -> set[Value]:
    """The values that take none of the device's memory. A blank that a loop fills on the host is made there."""
    found = set(host_values(function))
    for op in walk(function.body) if found else ():
        if op.name == WHILE:
            found.update(each.initial for each in carried_by(op) if each.result in found and each.initial.op)
    return found


def _flows(op: Op) -> list[tuple[Value, list[Value]]]:
    """Values, each with those that the op makes from it."""
    if op.name in CONTROL_FLOW or op.name == BARRIER:
        return [(source, made) for sources, made in passed_values(op) for source in sources]
    return [(operand, op.results) for operand in op.operands]
