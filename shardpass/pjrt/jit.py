"""`jax.jit` through shardpass, on the clients that JAX already has."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from jaxlib.mlir import ir

from shardpass.pjrt import cache_keys, hosted, inspection, step
from shardpass.pjrt.compile_options import CompileOptions


@contextmanager
def partitioning(**options: Any) -> Iterator[None]:
    """Within this block, and on this thread, shardpass partitions what JAX compiles for several devices.

    JAX's caches keep these programs apart from those compiled outside the block or with other options.

    Args:
      **options: those of `shardpass.partition` that suit any program, except `form`.
    """
    from shardpass import jax_compat

    if options.setdefault("form", "wrapped") != "wrapped":
        raise TypeError("JAX's own clients take only the wrapped form")
    options = step.pinned(options)
    jax_compat.record_sharding_inspections(inspection.callbacks)
    with jax_compat.rewriting_programs(_Rewrite(step.identity(options), options)):
        yield


@dataclass(frozen=True, slots=True)
class _Rewrite:
    identity: str
    options: dict[str, Any] = field(compare=False)

    def before_cache(self, module: ir.Module, options: bytes) -> ir.Module:
        return hosted.self_contained(module, options)

    def key(self) -> str:
        return self.identity + cache_keys.of_extensions()  # a rule may be registered within the block

    def after_cache(self, module: ir.Module, options: bytes) -> tuple[ir.Module, bytes]:
        given = CompileOptions.parse(options)
        return hosted.partition_for(given, module, self.options, any_signature=False).module, given.for_form("wrapped")
