"""What is private to jax, or differs between its releases."""

from shardpass.jax_compat.compiling import (
    backends_started,
    has_backend,
    record_sharding_inspections,
    register_plugin,
    rewriting_programs,
)
from shardpass.jax_compat.lowering import device_ids, kept_arguments, lower, static_arguments
from shardpass.jax_compat.partitioners import CustomPartitioner
from shardpass.jax_compat.shardings import hlo_sharding, spec_parts, xla_sharding_parts
from shardpass.jax_compat.standing_in import standing_in

__all__ = [
    "CustomPartitioner",
    "backends_started",
    "device_ids",
    "has_backend",
    "hlo_sharding",
    "kept_arguments",
    "lower",
    "record_sharding_inspections",
    "register_plugin",
    "rewriting_programs",
    "spec_parts",
    "standing_in",
    "static_arguments",
    "xla_sharding_parts",
]
