"""What a verification is asked, and how it ends: well, with a fault of the per-device program, or with no answer."""

from __future__ import annotations

from dataclasses import dataclass

from shardpass.errors import Remark, ShardpassError
from shardpass.target.capabilities import EVERYTHING, Capabilities
from shardpass.verification.back_ends import BackEnd

UNPARTITIONED, PARTITIONED = "the unpartitioned program", "the per-device program"
EXPLAINING = "; a variant of the unpartitioned program that might explain this"
"""Ends the stage that a difference begins. The difference stands if that stage fails."""


@dataclass(frozen=True, slots=True)
class Settings:
    seed: int = 0
    backend: BackEnd | None = None
    finite: bool = False
    """Whether the per-device program may assume that no value is NaN or infinite."""
    as_emitted: bool = False
    """Whether it runs without the workarounds for its back end."""
    capabilities: Capabilities = EVERYTHING
    """Those of the target for which the per-device program was made."""


@dataclass(frozen=True, slots=True)
class Report:
    """Of programs that agree."""

    changes: list[str]
    """What the workarounds did to the per-device program."""
    warnings: list[Remark]


class VerificationError(ShardpassError):
    """The per-device program does not compute what the unpartitioned one does."""


def failure(stage: str, cause: str) -> ShardpassError:
    """The error for a program that could not be run; `stage` says which."""
    if stage == PARTITIONED or stage.endswith(EXPLAINING):
        return VerificationError(f"{stage} cannot be run: {cause}")
    return ShardpassError(f"cannot verify: {stage} cannot be run: {cause}" if stage else f"cannot verify: {cause}")
