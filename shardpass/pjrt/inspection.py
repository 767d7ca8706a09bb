"""`jax.debug.inspect_array_sharding`, which expects the partitioner to call back with a value's sharding."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from jaxlib.mlir import ir

from shardpass.from_jax.probing import probe
from shardpass.mlir import editing
from shardpass.options import Options

# By the backend_config of their custom calls. JAX keeps each alive as long as its program.
callbacks: weakref.WeakValueDictionary[bytes, Callable[[Any], object]] = weakref.WeakValueDictionary()


def answer(module: ir.Module, options: Options) -> None:
    """Tell each of the module's callbacks the propagated sharding of its value, and erase its custom call."""
    asking: list[tuple[ir.Operation, Callable[[Any], object]]] = []
    for op in editing.find(module.operation, {"stablehlo.custom_call"}) if callbacks else ():
        config = op.attributes.get("backend_config")
        if isinstance(config, ir.StringAttr) and (callback := callbacks.get(config.value_bytes)):
            asking.append((op, callback))
    if not asking:
        return
    from shardpass.jax_compat import hlo_sharding

    for number, (sharding,), _ in probe(module, [op for op, _ in asking], options):
        asking[number][1](hlo_sharding(sharding))
    for op, _ in asking:
        editing.replace(op, list(op.operands))
