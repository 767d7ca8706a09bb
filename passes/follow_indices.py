"""For a model whose weights are split, and whose activations have no annotations."""

from __future__ import annotations

from dataclasses import dataclass

from shardpass.pipeline import Pass
from shardpass.solve.indices_first import spread_indices_first
from shardpass.stages import Solved
from shardpass.tune.evaluation import Context


@dataclass(frozen=True)
class FollowIndices(Pass, name="follow-indices"):
    """Spread the splits of integer arguments, such as tokens, before all others, if that needs less traffic."""

    def apply(self, program: Solved, context: Context) -> Solved:
        for problem in program.problems:
            spread_indices_first(problem)
        return Solved(program.graph, program.problems)
