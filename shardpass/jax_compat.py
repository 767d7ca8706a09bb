"""What is private to jax, or differs between its releases."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax._src import compiler, core, custom_partitioning, xla_bridge
from jax._src.interpreters import mlir
from jaxlib import xla_client
from jaxlib.mlir import ir

from shardpass.errors import ShardpassError

# From a module and serialised compile options to those that the back end gets. It must be hashable.
Rewrite = Callable[[ir.Module, bytes], tuple[ir.Module, bytes]]

_encode_inspection = xla_client.encode_inspect_sharding_callback
_installing = threading.Lock()
_current_rewrite: Any = None


def backends_started() -> bool:
    return xla_bridge.backends_are_initialized()


def has_backend(name: str) -> bool:
    return name in xla_bridge._backend_factories


def register_plugin(
    name: str, capsule: object, options: Mapping[str, Any] | Callable[[], Mapping[str, Any]] | None
) -> None:
    _inline_custom_partitioning()
    xla_bridge.register_plugin(name, c_api=capsule, options=options)


def rewriting_programs(rewrite: Rewrite) -> AbstractContextManager[None]:
    """A context in which this thread's programs for several devices pass through `rewrite` before they compile.

    `rewrite` is in the key of JAX's caches in memory, and the persistent cache sees only what it returns.
    """
    global _current_rewrite
    with _installing:
        if _current_rewrite is None:
            _current_rewrite = jax.make_user_context(None)  # type: ignore[no-untyped-call]
            _rewrite_before_compiling()
            _inline_custom_partitioning()
    context: AbstractContextManager[None] = _current_rewrite(rewrite)
    return context


def record_sharding_inspections(callbacks: MutableMapping[bytes, Callable[[Any], object]]) -> None:
    """From now on, enter each callback of `inspect_array_sharding` under the backend_config of its custom call."""

    def encode(callback: Callable[[Any], object]) -> bytes:
        key: bytes = _encode_inspection(callback)
        callbacks[key] = callback
        return key

    xla_client.encode_inspect_sharding_callback = encode


def _rewrite_before_compiling() -> None:
    original = compiler.compile_or_get_cached

    def compile_or_get_cached(backend: Any, module: ir.Module, devices: Any, options: Any, *rest: Any) -> Any:
        if (rewrite := _current_rewrite.value) and options.num_partitions > 1:
            module, serialized = rewrite(module, options.SerializeAsString())
            options = xla_client.CompileOptions.ParseFromString(serialized)
        return original(backend, module, devices, options, *rest)

    compiler.compile_or_get_cached = compile_or_get_cached  # type: ignore[assignment]


@functools.cache
def _inline_custom_partitioning() -> None:
    """Only XLA's partitioner can call a `custom_partitioning`'s callbacks, so lower the function that it decorates."""

    def lower(context: mlir.LoweringRuleContext, *values: Any, call: Any, **parameters: Any) -> Any:
        version = getattr(context.module_context.backend, "platform_version", "")
        if getattr(_current_rewrite, "value", None) or "\nshardpass " in version:
            return mlir.lower_fun(core.jaxpr_as_fun(call), multiple_results=True)(context, *values)
        return custom_partitioning._custom_partitioning_lowering_rule(context, *values, call=call, **parameters)

    mlir.register_lowering(custom_partitioning.custom_partitioning_p, lower)


def spec_parts(spec: Any) -> tuple[tuple[Any, ...], frozenset[str], frozenset[str]]:
    """A PartitionSpec's entries, unreduced axes and reduced axes. Newer releases can defer more than a sum."""
    kind = getattr(spec, "unreduced_kind", None)
    if spec.unreduced and kind is not None and kind.name.lower() != "sum":
        raise ShardpassError(f"a pending {kind.name.lower()} is not supported, only a pending sum")
    return tuple(spec.partitions), spec.unreduced, spec.reduced


def xla_sharding_parts(sharding: Any, rank: int) -> tuple[tuple[Any, ...], bytes]:
    """The devices of any JAX sharding, in the order that its tiles number them, and its serialised OpSharding."""
    return tuple(sharding._device_assignment), sharding._to_xla_hlo_sharding(rank).to_proto().SerializeToString()
