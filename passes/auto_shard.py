"""Annotations for a module that has few or none."""

from __future__ import annotations

from dataclasses import dataclass

from shardpass.graph.module import Graph
from shardpass.mlir.source import clone
from shardpass.pipeline import Pass, create
from shardpass.stages import Annotated
from shardpass.tune.auto import Planned, choose_plan
from shardpass.tune.evaluation import Context
from shardpass.tune.ladder import Means
from shardpass.tune.refusal import NothingFitsError, remedy, shortfall


@dataclass(frozen=True)
class AutoShard(Pass, name="auto-shard"):
    """Choose the mesh, and the shardings that the module leaves open, for the shortest step that fits the target.

    It may recompute, run in microbatches and offload; with keep-signature, it offloads no argument.
    If nothing fits, it searches for a remedy unless advise is false.
    """

    recompute: bool = True
    microbatch: bool = True
    offload: bool = True
    keep_signature: bool = False
    advise: bool = True

    def apply(self, program: Annotated, context: Context) -> Planned:
        means = Means(self.recompute, self.microbatch, self.offload, self.offload and not self.keep_signature)

        def plan(graph: Graph) -> Planned:
            return choose_plan(graph, context, means)

        def imported(devices: int) -> Graph:
            importing = create("import-shardings", num_partitions=devices, recount=True)
            stage = create("simplify").apply(importing.apply(clone(program.graph.source), context), context)
            assert isinstance(stage, Annotated)
            return stage.graph

        if (planned := plan(program.graph)).fits:
            return planned
        error = shortfall(planned)
        advice = remedy(planned, plan, imported) if self.advise else ""
        raise NothingFitsError(". ".join(filter(None, (error.message, advice))), error.position)
