"""`jax.debug.inspect_array_sharding`, which expects the partitioner to call back with a value's sharding."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from jaxlib import xla_client
from jaxlib.mlir import ir

from shardpass import per_device, source
from shardpass.layout import Annotation, Layout
from shardpass.notation import proto
from shardpass.program import Program

_MARK = "shardpass.inspection"

# By the backend_config of their custom calls. JAX keeps each alive as long as its program.
callbacks: weakref.WeakValueDictionary[bytes, Callable[[Any], object]] = weakref.WeakValueDictionary()


def answer(module: ir.Module, propagate: Callable[[Program], None]) -> None:
    """Tell each of the module's callbacks the propagated sharding of its value, and erase its custom call."""
    asking: list[tuple[ir.Operation, Callable[[Any], object]]] = []
    for op in per_device.find(module.operation, {"stablehlo.custom_call"}):
        config = op.attributes.get("backend_config")
        if isinstance(config, ir.StringAttr) and (callback := callbacks.get(config.value_bytes)):
            op.attributes[_MARK] = ir.Attribute.parse(str(len(asking)), module.context)
            asking.append((op, callback))
    if not asking:
        return
    probe = Program(source.clone(module))
    propagate(probe)
    for problem in probe.problems():
        for node in (node for node in problem.nodes if _MARK in node.op.attrs):
            value = node.op.operands[0]
            layout = problem.edges[value].layout if value in problem.edges else Layout.replicated(value.type.rank)
            message = xla_client.OpSharding()
            message.ParseFromString(proto.encode(problem.signatures.target.devices.sharding(Annotation.closed(layout))))
            asking[node.op.attrs.integer(_MARK)][1](xla_client.HloSharding.from_proto(message))
    for op, _ in asking:
        per_device.replace(op, list(op.operands))
