"""The portable artifact that a back end receives, in the StableHLO version that it reads."""

from __future__ import annotations

import functools
import re
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from shardpass.errors import ShardpassError
from shardpass.frontend.ports import ARGUMENT_SHARDINGS, RESULT_SHARDINGS
from shardpass.mlir import compat, editing
from shardpass.mlir.locations import error_from, position_of
from shardpass.mlir.source import artifact_version

_FIRST_MIXED = "1.11.0"  # the first version whose readers take other dialects in an artifact
_VERSIONED = ("stablehlo.", "func.", "builtin.module")
_LOWERED_BY_XLA = ("chlo.", "mhlo.")


def target_version(program: bytes, asked: str | None) -> str:
    """The version to write: the one asked for, else that of `program`, and none newer than this jaxlib's."""
    return _writable((artifact_version(program) or compat.stablehlo_version()) if asked is None else asked)


def version_for_plugin(program: bytes, declared: str) -> str:
    """The older of the artifact's version and the plugin's. With neither, that which XLA sends to any plugin."""
    if known := [version for version in (artifact_version(program), declared) if version]:
        return min(map(_writable, known), key=_numbers)
    twelve_weeks = stablehlo.StablehloCompatibilityRequirement.WEEK_12
    return _writable(stablehlo.get_version_from_compatibility_requirement(twelve_weeks))


@functools.lru_cache(maxsize=8)
def _writable(asked: str) -> str:
    oldest, newest = compat.oldest_stablehlo_version(), compat.stablehlo_version()
    if not re.fullmatch(r"[0-9]{1,9}\.[0-9]{1,9}\.[0-9]{1,9}", asked) or _numbers(asked) < _numbers(oldest):
        raise ShardpassError(f"a StableHLO version is three numbers, {oldest} or later, unlike {asked!r}")
    return min(asked, newest, key=_numbers)


def serialize(module: ir.Module, version: str) -> bytes:
    """`module`, which this consumes, with what is newer than `version` expanded as a PJRT host would expand it."""
    # MHLO's verifier cannot make sense of these in an artifact, so a reader that knows MHLO would reject it.
    editing.drop(module.operation, ARGUMENT_SHARDINGS, RESULT_SHARDINGS)
    cannot = f"the program cannot be written as StableHLO {version}: "
    mixed = _numbers(version) >= _numbers(_FIRST_MIXED)
    others = [op for op in editing.operations(module.operation) if not op.name.startswith(_VERSIONED)]
    lowered = [op.name.startswith(_LOWERED_BY_XLA) for op in others]
    if not mixed and not all(lowered):
        op = others[lowered.index(False)]
        raise ShardpassError(f"{cannot}{op.name} needs {_FIRST_MIXED} or later", position_of(op.location))
    # XLA's writer keeps ops such as chlo.top_k as composites. Where it fails, the way below does without or says where.
    if any(lowered) and (written := compat.host_artifact(module, version, mixed)):
        return written
    passes = [compat.LOWER_CHLO] if any(lowered) else []
    if version != compat.stablehlo_version():  # the expansions may use CHLO
        passes += [f"stablehlo-compatibility-expander{{target={version}}}", compat.LOWER_CHLO]
    try:
        if passes:
            compat.run_mlir_passes(module, ",".join(passes))
    except ir.MLIRError as failure:
        raise error_from(failure, cannot) from None
    return _write(module, version, mixed, cannot)


def _write(module: ir.Module, version: str, mixed: bool, cannot: str) -> bytes:
    faults: list[ShardpassError] = []

    def record(diagnostic: ir.Diagnostic) -> bool:
        faults.append(ShardpassError(cannot + diagnostic.message, position_of(diagnostic.location)))
        return True

    handler: Any = module.context.attach_diagnostic_handler(record)
    try:
        return compat.portable_artifact(module, version, mixed)
    except ValueError as failure:
        raise faults[0] if faults else ShardpassError(f"{cannot}{failure}") from None
    finally:
        handler.detach()


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]
