"""Collectives that run beside their own products."""

from __future__ import annotations

from dataclasses import dataclass

from shardpass.cost.simulation import Simulation
from shardpass.pipeline import Pass
from shardpass.stages import PerDevice
from shardpass.transforms.device.form_rings import form_rings, is_short_ring
from shardpass.transforms.device.waiting import waiting_for
from shardpass.tune.choosing import improved
from shardpass.tune.evaluation import Context


@dataclass(frozen=True)
class FormRings(Pass, name="form-rings"):
    """Turn a gather or reduce_scatter and its product into a ring of permutes, where the target gains time by it."""

    def apply(self, program: PerDevice, context: Context) -> PerDevice:
        return improved(program, context, form_rings)

    def could_hide(self, step: Simulation) -> float:
        return waiting_for(step, is_short_ring)
