"""Partitioning for a host, whose compile options and callbacks have a say."""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
from collections.abc import Sequence
from typing import Any

from jaxlib.mlir import ir

from shardpass import api
from shardpass.errors import Remark, ShardpassError
from shardpass.from_jax import custom_partitioning, splicing
from shardpass.mlir import editing
from shardpass.mlir.source import read
from shardpass.options import Options
from shardpass.pipeline import default_passes
from shardpass.pjrt import cache_keys, dumping, inspection
from shardpass.pjrt.compile_options import CompileOptions
from shardpass.program import Program

_AUTO = "mhlo.use_auto_spmd_partitioning"  # where an HLO module asks for what the compile options can ask for


def partition_for(
    given: CompileOptions,
    source: bytes | ir.Module,
    options: dict[str, Any],
    answers: Sequence[bytes] | None = None,
    *,
    any_signature: bool,
) -> api.Partitioned:
    """Partition as the host's options ask. Remarks and warnings are logged, as `jax.jit` returns none.

    The signature keeps its propagated shardings. The host's user sees them, and the next program starts from them, so
    a result that is cheaper to leave scattered would only move the cost there.

    `answers` are those that the host's callbacks have given so far, if it offers any from another process.
    """
    chosen = _options(given, options)
    with dumping.dumped(source) as dump, api.working_on("<input>"):
        module = read(source)
        if answers is not None and custom_partitioning.is_in(module.operation):
            module = _with_remote_code(module, given, answers)
        dump.input(module)
        splicing.unwrap_markers(module)
        module_asks = str(editing.pop(module.operation, _AUTO)) == "true"
        if given.num_partitions > 1 and (given.asks_for_auto or module_asks):
            chosen = _automatic(chosen, given.auto_mesh)
        inspection.answer(module, chosen)
        program = Program(module, chosen)
        program.run(default_passes(chosen, keep_signature=True, any_signature=any_signature))
        dump.output(result := api.Partitioned(program))
    for level, said in ((logging.INFO, result.remarks), (logging.WARNING, result.warnings)):
        for each in said:
            logging.getLogger("shardpass").log(level, "%s", each)
    return result


def self_contained(module: ir.Module, compile_options: bytes) -> ir.Module:
    """JAX's module, or a copy that holds the code which its calls of `custom_partitioning` keep in callbacks.

    This comes before JAX's persistent cache, whose key then has that code, and not the address of the callbacks.
    """
    if custom_partitioning.is_in(module.operation):
        from shardpass.jax_compat import CustomPartitioner

        given = CompileOptions.parse(compile_options)
        options = _options(given, {})
        with api.working_on("<input>"):
            module = custom_partitioning.resolved(module, given.num_partitions, options, CustomPartitioner.of)
    cache_keys.note_rules(module)
    return module


def _with_remote_code(module: ir.Module, given: CompileOptions, answers: Sequence[bytes]) -> ir.Module:
    from shardpass.pjrt.remote_callbacks import RemotePartitioner  # it imports jax

    remote = functools.partial(RemotePartitioner, propagates=not given.uses_shardy, answers=iter(answers))
    return custom_partitioning.resolved(module, given.num_partitions, _options(given, {}), remote)


def _automatic(chosen: Options, mesh: Sequence[int]) -> Options:
    """The options for a host that sets use_auto_spmd_partitioning, and perhaps the shape of the mesh."""
    if chosen.make_target().machine is None:
        message = (
            "the host sets use_auto_spmd_partitioning, but an automatic plan needs a target with speeds and memory, "
            "such as h100; the program is split only as its annotations say"
        )
        logging.getLogger("shardpass").warning("%s", Remark(message, None, 0, "warning"))
        return chosen
    if mesh and math.prod(mesh) != chosen.num_partitions:
        raise ShardpassError(f"the compile options ask for a mesh of {list(mesh)} on {chosen.num_partitions} devices")
    axes = {f"axis_{index}": size for index, size in enumerate(mesh)}
    return dataclasses.replace(chosen, auto=True, mesh=axes or None)


def _options(given: CompileOptions, options: dict[str, Any]) -> Options:
    flags: dict[str, Any] = {"open_arguments": given.open_arguments, "open_results": given.open_results}
    if len(set(given.device_ids)) == given.num_partitions:
        flags["device_assignment"] = given.device_ids
    return Options(num_partitions=given.num_partitions, **flags, **options)
