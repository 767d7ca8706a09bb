"""Checks a partitioned program by running it beside the unpartitioned one."""

from __future__ import annotations

import os
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from shardpass.errors import Position, Remark, ShardpassError
from shardpass.mlir.worker import Worker, WorkerLostError
from shardpass.verification.back_ends import Plugin, PluginOptions, back_end_of
from shardpass.verification.outcome import Report, Settings, VerificationError, failure

if TYPE_CHECKING:
    from jaxlib.mlir import ir

    from shardpass.api import Partitioned
    from shardpass.mlir.source import ModuleSource

__all__ = ["VerificationError", "verify", "verify_with_warnings"]

_COMPARE = "shardpass.verification.trial:compare"
_worker = Worker()


def verify(
    source: ModuleSource,
    partitioned: Partitioned | ModuleSource | list[Partitioned | ModuleSource] | None = None,
    *,
    backend: str | os.PathLike[str] | None = None,
    plugin_options: PluginOptions | None = None,
    seed: int = 0,
    timeout: float | None = 600,
    **options: Any,
) -> None:
    """Run the per-device program on CPU devices, and compare its results with the unpartitioned program's.

    Both run in a child process with devices of its own, so the caller's JAX is neither needed nor touched.
    Raises VerificationError if they differ, and a plain ShardpassError if `source` itself cannot be run.
    What could not be checked, such as a module that ran only with a workaround, is told by a `UserWarning`.

    Args:
      source: the annotated program, as for `partition`.
      partitioned: the per-device program, in any form, or a list with that of each device; by default,
        `partition(source, **options)`.
      backend: what runs it: `xla`, StableHLO's `interpreter`, `iree`, or the path of a PJRT plugin. By default
        XLA, where it takes the form.
      plugin_options: those with which the plugin's client is created.
      seed: chooses the data.
      timeout: the seconds to wait for both programs; None waits for ever.
      options: those of `partition`. With `partitioned`, only `filename`, `argument_shapes`, `assume_finite` and
        `target` matter.
    """
    options |= {"backend": backend, "plugin_options": plugin_options, "seed": seed, "timeout": timeout}
    for remark in verify_with_warnings(source, partitioned, **options):
        warnings.warn(f"{remark.position}: {remark.message}", stacklevel=2)


def verify_with_warnings(
    source: ModuleSource,
    partitioned: Partitioned | ModuleSource | list[Partitioned | ModuleSource] | None,
    *,
    backend: str | os.PathLike[str] | None,
    plugin_options: PluginOptions | None = None,
    seed: int,
    timeout: float | None = 600,
    **options: Any,
) -> list[Remark]:
    """Like `verify`, but returns the warnings."""
    if backend is None and plugin_options:
        raise ShardpassError("plugin options need the path of a plugin as the backend")
    chosen = None if backend is None else back_end_of(backend, plugin_options)
    if isinstance(partitioned, list) and not partitioned:
        raise ShardpassError("the list of per-device modules is empty")
    if isinstance(chosen, Plugin):  # it may read variables that were set since the child started
        _worker.stop()
    _worker.start()
    from shardpass.mlir import editing
    from shardpass.mlir.source import Trusted, bytecode_of, name_of, read
    from shardpass.options import Options

    filename = options.get("filename")
    if partitioned is None:
        from shardpass.api import partition

        partitioned = partition(source, **options)
        if options.get("device") is not None:
            devices = range(partitioned.num_partitions * editing.count(partitioned.module, editing.REPLICAS))
            del options["device"]
            partitioned = [partition(source, device=device, **options) for device in devices]
    modules: list[Any] = partitioned if isinstance(partitioned, list) else [partitioned]
    local = [Trusted(bytecode_of(read(getattr(each, "module", each), "<partitioned>"))) for each in modules]
    whole = bytecode_of(_with_shapes(read(source, filename), options.get("argument_shapes")))
    place = Position(name_of(source, filename))
    finite = bool(options.get("assume_finite")) or any(getattr(each, "assumes_finite", False) for each in modules)

    def compare(settings: Settings) -> Report:
        try:
            report: Report = _worker.call(_COMPARE, Trusted(whole), local, settings, timeout=timeout)
        except WorkerLostError as lost:
            raise failure(lost.stage, lost.cause).at(place) from None
        except ShardpassError as error:
            raise error.at(place) from None
        finally:
            if isinstance(chosen, Plugin):  # only the end of its process makes it give its devices back
                _worker.stop()
        return report

    # A workaround keeps the meaning, so the run that has them decides. A back end's fault could hide one of ours.
    settings = Settings(
        seed, chosen, finite, capabilities=Options(target=options.get("target")).make_target().capabilities
    )
    report = compare(settings)
    remarks = [replace(remark, position=remark.position or place) for remark in report.warnings]
    if report.changes:
        try:
            compare(replace(settings, as_emitted=True))
        except ShardpassError as error:
            message = f"verified only with {' and '.join(report.changes)}; as it is emitted, {error.message}"
            remarks.append(Remark(message, place, 0, "warning"))
    return remarks


def _with_shapes(module: ir.Module, shapes: Any) -> ir.Module:
    if shapes is None:
        return module
    from shardpass.api import run_passes
    from shardpass.options import Options
    from shardpass.pipeline import Phase, default_passes

    return run_passes(module, default_passes(Options(argument_shapes=shapes), last=Phase.COMPLETE))
