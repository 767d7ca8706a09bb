"""What a back end's optimiser does to a program after it has left the partitioner."""

from __future__ import annotations

import functools
import tomllib
from pathlib import Path
from typing import NamedTuple

BUILT_IN = Path(__file__).with_name("built_in")


class Habits(NamedTuple):
    """The keys of a target file's `[habits]`. docs/targets.md explains each."""

    anchor_bytes: int
    joins_products: bool
    queues_collectives: bool
    schedule_doubt: float
    regroups_batches: bool
    fusion_reads: int
    fusion_users: int
    fusion_sweeps: float
    recomputes_steps: bool


@functools.cache
def usual_habits() -> Habits:
    """A back end of which nothing is known is taken to be XLA's GPU compiler, the one that could be observed."""
    return Habits(**tomllib.loads((BUILT_IN / "xla-gpu.toml").read_text(encoding="utf-8"))["habits"])
