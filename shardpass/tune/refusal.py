"""Says why no plan fits, and what would help. Each remedy that it names has been planned, and fits."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from shardpass.errors import ShardpassError
from shardpass.graph.module import Graph
from shardpass.graph.names import argument_names
from shardpass.graph.ops import Function
from shardpass.graph.types import Type
from shardpass.mlir.locations import position_of
from shardpass.placement.layout import Annotation
from shardpass.tune.auto import Planned
from shardpass.tune.lifting import chosen_constraints, is_choice, without_annotations
from shardpass.units import size

_MOST_COUNTS = 4  # of devices that are tried, each for the time of one more plan
_LEAST_FALL = 0.1  # of the peak. If twice the devices free less, more will not help


class NothingFitsError(ShardpassError):
    """Even the leanest plan holds more than a device may."""


def shortfall(planned: Planned) -> NothingFitsError:
    least, room = planned.plans[0].estimate, planned.context.objective.limit
    largest = least.largest_values[0]
    place = f" at {largest.position}" if largest.position else ""
    return NothingFitsError(
        f"no plan fits {planned.graph.devices.size} devices: the leanest holds {size(least.peak_bytes)} on each, "
        f"{size(least.peak_bytes - room)} more than the {size(room)} that it may. Arguments take "
        f"{size(least.argument_bytes)}, and the largest value is a {largest.type} from {largest.op}{place}",
        position_of(planned.planner.function.loc),
    )


def remedy(planned: Planned, plan: Callable[[Graph], Planned], imported: Callable[[int], Graph]) -> str:
    """`imported` gives the program afresh, for a count of devices."""
    devices, peak = planned.graph.devices.size, planned.winner.peak_bytes
    obstacle = max(_annotations(planned.planner.function), default=None)
    if obstacle and plan(without_annotations(imported(devices))).fits:
        return f"{obstacle[1]}. Without the annotations a plan fits: use ignore_annotations, or --ignore-annotations"
    count = devices * 2 ** max(0, math.ceil(math.log2(peak / max(planned.context.objective.limit, 1))) - 1)
    for _ in range(_MOST_COUNTS if planned.planner.names_mesh else 0):
        try:
            more = plan(imported(count := 2 * count))
        except ShardpassError:  # the target, or the program, does not go with so many
            break
        if more.fits:
            return f"A plan for {count} devices fits"
        if more.winner.peak_bytes > peak * (1 - _LEAST_FALL):
            held = f"More devices do not help: on {count} the leanest still holds {size(more.winner.peak_bytes)}"
            return f"{held}. {obstacle[1]}" if obstacle else held
        peak = more.winner.peak_bytes
    return obstacle[1] if obstacle else ""


def _annotations(function: Function) -> Iterator[tuple[int, str]]:
    """The closed ones that leave copies, with the bytes of a tile."""

    def described(subject: str, type: Type, stated: Annotation | None) -> Iterator[tuple[int, str]]:
        if stated and is_choice(stated) and type.rank and not any(stated.open):
            tile, tiles = type.local(stated.layout).bytes, stated.layout.tiles
            extent = "whole" if tiles == 1 else f"in only {tiles} parts"
            yield tile, f"{subject} keeps a {type!r} {extent}, which takes {size(tile)} on each device"

    ports = zip(function.body.arguments, function.argument_annotations, argument_names(function))
    for index, (value, stated, name) in enumerate(ports):
        yield from described(f"The sharding of argument {name or index}", value.type, stated)
    for op in chosen_constraints(function):
        place = f" at {position}" if op.loc and (position := position_of(op.loc)) else ""
        yield from described(f"The constraint{place}", op.operands[0].type, op.constraint.annotation)
