"""The quick figures of an annotated function: those of its propagated layouts, with no search and no overlap."""

from __future__ import annotations

import math

from shardpass.cost.simulation import Simulation
from shardpass.solve.lowering import Lowering
from shardpass.solve.preparation import fused
from shardpass.solve.problem import Problem
from shardpass.solve.seed import seed
from shardpass.transforms.device.limit_memory import limit_memory
from shardpass.tune.objective import Figures

UNHIDDEN = 0.5  # the share of a screen's waiting that is assumed to outlast the overlap passes


def screen(propagated: Problem, limit: float = math.inf) -> Figures:
    """Above the `limit`, gathered copies are not kept for distant users."""
    seed(problem := fused(propagated))
    step = Simulation(Lowering(problem).function(), problem.signatures.simulator)
    if step.peak_bytes > limit and limit_memory(step, limit, lambda peak: limit):
        step = step.with_body(step.body)
    return Figures(step.seconds, step.exposed_seconds, step.peak_bytes)


def promise(screened: Figures, limit: float) -> tuple[float, float]:
    """The bytes by which it misses the limit, and its seconds after overlap."""
    return max(0.0, screened.peak_bytes - limit), screened.seconds - (1 - UNHIDDEN) * screened.exposed_seconds
