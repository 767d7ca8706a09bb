"""The families of ops. Each is a function that adds a few ops to a block and returns what later ops may use."""

from __future__ import annotations

from fuzzing.builder import Family
from fuzzing.families import (
    algebra,
    conditioning,
    control,
    detours,
    expert,
    extremes,
    indexing,
    known,
    manual,
    movement,
    pointwise,
    reductions,
    stencils,
)

_MODULES = (
    *(pointwise, movement, indexing, reductions, algebra, control, manual),
    *(known, expert, stencils, extremes, conditioning, detours),
)
FAMILIES: dict[str, Family] = {family.__name__.rstrip("_"): family for module in _MODULES for family in module.FAMILIES}
