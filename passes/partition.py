"""From the global program to the per-device one."""

from __future__ import annotations

from dataclasses import dataclass, replace

from shardpass.cost.estimate import unknown_calls
from shardpass.options import Options
from shardpass.pipeline import Pass
from shardpass.solve.lowering import lower
from shardpass.stages import PerDevice, Solved
from shardpass.tune.evaluation import Context, standing_in


@dataclass(frozen=True)
class Partition(Pass, name="partition"):
    """Give every value the shape of its tile, and add the collectives."""

    per_axis_collectives: bool = False

    def configure(self, options: Options) -> Options:
        return replace(options, per_axis_collectives=True) if self.per_axis_collectives else options

    def apply(self, program: Solved, context: Context) -> PerDevice:
        graph, ports, remarks = lower(program.graph, program.problems)
        if context.target.machine:
            remarks += tuple(unknown_calls(graph.functions[0], program.problems[0].signatures.simulator.work))
        solved = program if standing_in(program) else Solved(program.graph, program.problems)
        return PerDevice(graph, ports, solved, remarks)
