"""Partitioning for a host, whose compile options and callbacks have a say."""

from __future__ import annotations

import functools
import logging
from typing import Any

from jaxlib.mlir import ir

from shardpass import api
from shardpass.mlir.source import read
from shardpass.options import Options
from shardpass.pipeline import Pass, Program
from shardpass.pjrt import custom_partitioning, inspection, splicing
from shardpass.pjrt.compile_options import CompileOptions
from shardpass.target.target import Target


def partition_for(given: CompileOptions, source: bytes | ir.Module, options: dict[str, Any]) -> api.Partitioned:
    """Partition as the host's options ask. Remarks and warnings are logged, as `jax.jit` returns none.

    The signature keeps its propagated shardings. The host's user sees them, and the next program starts from them, so
    a result that is cheaper to leave scattered would only move the cost there.
    """
    chosen = _options(given, options)
    with api.working_on("<input>"):
        module = read(source)
        splicing.unwrap_markers(module)
        inspection.answer(module, chosen)
        program = Program(module, chosen.make_target())
        program.run(_passes(chosen))
        result = api.Partitioned(program)
    for level, said in ((logging.INFO, result.remarks), (logging.WARNING, result.warnings)):
        for each in said:
            logging.getLogger("shardpass").log(level, "%s", each)
    return result


def self_contained(module: ir.Module, compile_options: bytes) -> ir.Module:
    """JAX's module, or a copy that holds the code which its calls of `custom_partitioning` keep in callbacks.

    This comes before JAX's persistent cache, whose key then has that code, and not the address of the callbacks.
    """
    if not custom_partitioning.is_in(module.operation):
        return module
    given = CompileOptions.parse(compile_options)
    with api.working_on("<input>"):
        return custom_partitioning.resolved(module, given.num_partitions, _options(given, {}).propagation())


def _passes(chosen: Options) -> tuple[Pass, ...]:
    """Passes are values, so equal options share theirs. A target's file may change, and links cannot be a key."""
    lasting = chosen.links is None and isinstance(chosen.target, Target | None)
    return (_shared_passes if lasting else _shared_passes.__wrapped__)(chosen)


@functools.lru_cache(maxsize=16)
def _shared_passes(chosen: Options) -> tuple[Pass, ...]:
    return tuple(chosen.passes(keep_signature=True))


def _options(given: CompileOptions, options: dict[str, Any]) -> Options:
    flags: dict[str, Any] = {"open_arguments": given.open_arguments, "open_results": given.open_results}
    return Options(num_partitions=given.num_partitions, **flags, **options)
