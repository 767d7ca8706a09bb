"""From the global program to the per-device one."""

from __future__ import annotations

from dataclasses import dataclass, replace

from shardpass.pipeline import Pass
from shardpass.solve.lowering import lower
from shardpass.stages import PerDevice, Solved
from shardpass.target.target import Target
from shardpass.timing.estimate import Steps


@dataclass(frozen=True)
class Partition(Pass, name="partition"):
    """Give every value the shape of its tile, and add the collectives."""

    per_axis_collectives: bool = False

    def retarget(self, target: Target) -> Target:
        return replace(target, per_axis_collectives=True) if self.per_axis_collectives else target

    def apply(self, program: Solved, target: Target) -> PerDevice:
        graph, ports, remarks = lower(program.graph, program.problems)
        savings = tuple(saving for problem in program.problems for saving in problem.savings)
        steps = Steps(problem.first_step for problem in program.problems if problem.first_step)
        for problem in program.problems:  # later passes change the code in place, so it serves only once
            problem.first_step = None
        return PerDevice(graph, ports, program, remarks, savings, steps)
