"""Marks the custom calls that the target names as identities or as pointwise, for their rule to see."""

from __future__ import annotations

from shardpass.graph.attrs import Attrs
from shardpass.graph.module import Graph
from shardpass.graph.ops import ACTS_AS, MARKS, Block, ConstraintOp, Op, is_effect, walk
from shardpass.target.capabilities import Capabilities, matches

_RESHAPES = ("stablehlo.reshape", "stablehlo.broadcast_in_dim")


def mark_named_calls(graph: Graph, has: Capabilities) -> None:
    named = {"identity": has.identity_calls, "pointwise": has.pointwise_calls}
    if not any(named.values()):
        return
    for function in graph.functions:
        for op in walk(function.body):
            target = op.attrs.string("call_target_name") if op.name == "stablehlo.custom_call" else None
            if kind := next((kind for kind, patterns in named.items() if target and matches(target, patterns)), None):
                marked = _argument_of(op, function.body) if kind == "identity" else None
                op.attrs = Attrs({**op.attrs.by_name, ACTS_AS: kind} | ({} if marked is None else {MARKS: marked}))


def _argument_of(call: Op, body: Block) -> int | None:
    """A front end may reshape an argument before it marks it."""
    if len(call.operands) != 1 or [call.operands[0].type] != [each.type for each in call.results] or is_effect(call):
        return None
    value = call.operands[0]
    while value.op and value.op.operands and (value.op.name in _RESHAPES or isinstance(value.op, ConstraintOp)):
        value = value.op.operands[0]
    return body.arguments.index(value) if value in body.arguments else None
