"""Sharding propagation."""

from __future__ import annotations

from dataclasses import dataclass

from shardpass.pipeline import Pass
from shardpass.solve.composites import composite_rule
from shardpass.solve.preparation import propagated_problems
from shardpass.solve.signature import Signatures
from shardpass.stages import Annotated, Propagated
from shardpass.tune.evaluation import Context


@dataclass(frozen=True)
class SpreadShardings(Pass, name="spread-shardings"):
    """Spread the annotations to every value, forwards and backwards."""

    def apply(self, program: Annotated, context: Context) -> Propagated:
        signatures = program.signatures or Signatures(program.graph.devices, context.target, composite_rule)
        return Propagated(program.graph, propagated_problems(program.graph, signatures))
