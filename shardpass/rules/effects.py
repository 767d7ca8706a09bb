"""Ops with effects. They happen once, on one device, which hands the results to the others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from shardpass.errors import ShardpassError
from shardpass.graph.builder import Builder
from shardpass.graph.ops import DEVICE_ID, Op, Value
from shardpass.graph.types import TOKEN
from shardpass.mlir.locations import position_of
from shardpass.rules.registry import replicated, rule
from shardpass.rules.rule import Arithmetic, Rule, Site


@rule("infeed", "outfeed", "send", "recv", "rng")
def run_once(op: Op) -> Rule:
    """Runs once, on whole operands: on the device of its maximal sharding, else on the first."""
    return replace(replicated(op), lower=_lower, once=True, arithmetic=Arithmetic.NONE)


def _lower(site: Site) -> Sequence[Value]:
    b, op = site.b, site.op
    axes = b.context.devices.free_axes(op.manual)
    if not axes:
        return site.same()
    for type in site.types:
        if type.opaque and type is not TOKEN:
            hint = "; give static shapes with --argument-shapes" if "?" in type.element else ""
            message = f"{op.title} runs on one device, which cannot hand a result of type {type} to the others{hint}"
            raise ShardpassError(message, position_of(op.loc))
    chosen = b.is_first(axes) if op.manual else b.compare("EQ", b.device_id(), op.attrs.by_name.get(DEVICE_ID, 0))
    if not b.context.target.capabilities.may_add("if"):
        if op.name != "stablehlo.rng":
            message = f"{op.title} must run on one device, which takes an `if`, and the target allows none to be added"
            raise ShardpassError(message, position_of(op.loc))
        return [b.select(chosen, drawn, 0.0) for drawn in site.same()]  # that the others draw too cannot be seen
    tokens = [value for value in site.operands if value.type is TOKEN]

    def idle(inner: Builder) -> list[Value]:
        def token() -> Value:
            return tokens[0] if tokens else inner.op("after_all", (), TOKEN)

        return [token() if type.opaque else inner.constant(0.0, type) for type in site.types]

    running = b.body((), lambda inner: replace(site, b=inner).same())
    return b.emit("stablehlo.if", (chosen,), site.types, regions=(running, b.body((), idle)))
