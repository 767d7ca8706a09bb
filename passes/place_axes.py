"""For a back end with a fixed mesh."""

from __future__ import annotations

from dataclasses import dataclass

from shardpass.pipeline import Pass
from shardpass.stages import Annotated
from shardpass.tune.evaluation import Context
from shardpass.tune.placing import choose_placement


@dataclass(frozen=True)
class PlaceAxes(Pass, name="place-axes"):
    """Lay the mesh's axes along the target's physical ones, where that pays for moving the arguments and results."""

    def apply(self, program: Annotated, context: Context) -> Annotated:
        return choose_placement(program, context)
