"""From the global program to the per-device one."""

from __future__ import annotations

from dataclasses import dataclass

from shardpass.pipeline import Pass
from shardpass.program import Program


@dataclass(frozen=True)
class Partition(Pass, name="partition"):
    """Give every value the shape of its tile, and add the collectives."""

    per_axis_collectives: bool = False

    def run(self, program: Program) -> None:
        program.partition(self.per_axis_collectives)
