"""A `jax.stages.Lowered` as a source. It keeps its callbacks alive, so their keys cannot have passed to others."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

from jaxlib.mlir import ir

from shardpass.from_jax import custom_partitioning, splicing
from shardpass.mlir import editing
from shardpass.mlir.source import read
from shardpass.options import Options


@runtime_checkable
class Lowered(Protocol):
    def compiler_ir(self, dialect: str | None = None) -> Any: ...


def read_lowered(lowered: Lowered, filename: str, options: Options) -> tuple[ir.Module, Options]:
    """Its module with the code that its callbacks give, and the options with the order of its devices."""
    from shardpass import jax_compat  # it imports jax

    module = read(lowered.compiler_ir("stablehlo"), filename)
    devices, ids = editing.count(module, editing.PARTITIONS), jax_compat.device_ids(lowered)
    if options.device_assignment is None and len(ids) == devices == (options.num_partitions or devices):
        options = replace(options, device_assignment=ids)
    if custom_partitioning.is_in(module.operation):
        annotated = Options(mesh=options.mesh, argument_specs=options.argument_specs)
        module = custom_partitioning.resolved(module, devices, annotated, jax_compat.CustomPartitioner.of)
        splicing.unwrap_markers(module)
    return module, options
