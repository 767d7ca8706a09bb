"""For an annotated program that holds too much."""

from __future__ import annotations

from dataclasses import dataclass

from shardpass.pipeline import Pass
from shardpass.stages import PerDevice
from shardpass.tune.evaluation import Context, Decided
from shardpass.tune.fitting import fit_memory
from shardpass.tune.ladder import Means


@dataclass(frozen=True)
class FitMemory(Pass, name="fit-memory"):
    """Recompute, run in microbatches or offload, if the program would not fit the budget or the target without."""

    recompute: bool = True
    microbatch: bool = True
    offload: bool = True

    def apply(self, program: PerDevice | Decided, context: Context) -> PerDevice:
        return fit_memory(program, context, Means(self.recompute, self.microbatch, self.offload, offload_state=False))
