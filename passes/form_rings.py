"""Collectives that run beside their own products."""

from __future__ import annotations

from dataclasses import dataclass

from shardpass.pipeline import Pass
from shardpass.rewrites.rings import form_rings
from shardpass.stages import PerDevice
from shardpass.target.target import Target


@dataclass(frozen=True)
class FormRings(Pass, name="form-rings"):
    """Turn a gather or reduce_scatter and its product into a ring of permutes, where the target gains time by it."""

    memory_budget: int | None = None
    reassociate: bool = True

    def apply(self, program: PerDevice, target: Target) -> PerDevice:
        if target.overlap == "none" or not target.has("collective_permute"):
            return program
        return program.improved(target, self.memory_budget, form_rings, self.reassociate)
