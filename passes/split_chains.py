"""Independent work, to hide collectives behind."""

from __future__ import annotations

from dataclasses import dataclass

from shardpass.pipeline import Pass
from shardpass.rewrites.splitting import halving, split_chains
from shardpass.stages import PerDevice
from shardpass.target.target import Target


@dataclass(frozen=True)
class SplitChains(Pass, name="split-chains"):
    """Cut chains of products and collectives into parts that overlap, where the target gains time by it."""

    memory_budget: int | None = None
    reassociate: bool = True

    def apply(self, program: PerDevice, target: Target) -> PerDevice:
        if target.overlap == "none":
            return program
        return program.improved(target, self.memory_budget, split_chains, halving(self.reassociate))
