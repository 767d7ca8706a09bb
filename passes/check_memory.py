"""Tells of a memory budget that the per-device program misses."""

from __future__ import annotations

from dataclasses import dataclass, replace

from shardpass.errors import Remark, ShardpassError
from shardpass.mlir.locations import position_of
from shardpass.pipeline import Pass
from shardpass.stages import PerDevice
from shardpass.tune.evaluation import Context
from shardpass.units import size


@dataclass(frozen=True)
class CheckMemory(Pass, name="check-memory"):
    """Warn, or fail, if the estimated peak of one device's memory is above the budget, or else the target's memory."""

    fail: bool = False

    def apply(self, program: PerDevice, context: Context) -> PerDevice:
        target, most = context.target, context.objective.budget
        if most is not None:
            limit = f"the memory budget of {size(most)}"
        elif target.machine:
            most = target.machine.memory_bytes
            limit = f"the {size(most)} that a device of {target.name} has"
        else:
            return program
        warnings = []
        for index, function in enumerate(program.graph.functions):
            step = program.simulation(target, index)
            if step.peak_bytes > most:
                held = f"about {size(step.peak_bytes)} at the peak, {size(step.argument_bytes)} of that in arguments"
                message = f"a device holds {held}, which is above {limit}"
                warnings.append(Remark(message, position_of(function.loc), step.peak_bytes, "warning"))
        if warnings and self.fail:
            raise ShardpassError(warnings[0].message, warnings[0].position)
        return replace(program, remarks=(*program.remarks, *warnings))
