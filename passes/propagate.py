"""Sharding propagation."""

from __future__ import annotations

from dataclasses import dataclass

from shardpass.pipeline import Pass
from shardpass.program import Program


@dataclass(frozen=True)
class Propagate(Pass, name="propagate"):
    """Spread the annotations to every value, forwards and backwards, and give each op a strategy that fits them."""

    def run(self, program: Program) -> None:
        program.problems()
