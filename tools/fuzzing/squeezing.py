"""Partitions a program with all that saves memory, whether it pays or not. A budget would seldom ask for that."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import islice
from typing import Any

from shardpass.api import Partitioned, program_of, working_on
from shardpass.options import Options
from shardpass.pipeline import Phase, default_passes
from shardpass.solve.composites import composite_rule
from shardpass.solve.preparation import propagated
from shardpass.solve.seed import seed as seed_strategies
from shardpass.solve.signature import Signatures
from shardpass.stages import Annotated
from shardpass.target.files import load
from shardpass.tune.fitting import batchings, with_entry
from shardpass.tune.ladder import Ladder, Means


def squeezed(source: str, seed: int, **options: Any) -> tuple[Partitioned, set[str]]:
    """With the means that were used. The seed says in how many microbatches it runs, and whether it offloads."""
    with working_on("<input>"):
        program = program_of(source, None, Options(**options))
        program.run(default_passes(program.options, last=Phase.ANNOTATE))
        assert isinstance(program.stage, Annotated)
        graph, means, used = program.stage.graph, Means(True, True, True, False), set()
        signatures = Signatures(graph.devices, replace(program.target, machine=load("h100").machine), composite_rule)
        function = graph.functions[0]
        for batched in islice(batchings(function, signatures, means), seed % 3):
            function, used = batched.function, {"microbatches"}
        seed_strategies(problem := propagated(function, signatures))
        ladder = Ladder(problem, means)
        rung = ladder.within(-math.inf if seed % 2 else ladder.leanest.kept)
        program.stage = Annotated(with_entry(graph, ladder.applied(rung)))
        program.run(default_passes(program.options, first=Phase.PROPAGATE))
        return Partitioned(program), used | {each.what for each in ladder.economies(rung)}
