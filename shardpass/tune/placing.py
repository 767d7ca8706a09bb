"""Proposes placements of a program's mesh axes on the axes of a physical mesh."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, permutations

from shardpass.graph.module import Graph
from shardpass.placement.devices import Devices, by_mesh_axis, coordinates, groups
from shardpass.stages import Annotated
from shardpass.target.wiring import Wiring
from shardpass.transforms.logical.seating import may_move, seated
from shardpass.transforms.proposal import Proposal, Proposals
from shardpass.tune.choosing import choose
from shardpass.tune.evaluation import Candidate, Context, Decided, evaluate

_MOST_ORDERS = 120  # of a mesh's axes that are screened: all, for up to five
_FINALISTS = 2  # placements that are evaluated beside the program's own, each for the time of one more partitioning

Seats = tuple[int, ...]


@dataclass(frozen=True)
class Placed(Annotated, Decided):
    pass


def choose_placement(program: Annotated, context: Context) -> Annotated:
    graph = program.graph
    rivals = _better_wired(graph.devices, context.target.capabilities.wiring)[:_FINALISTS]
    if not rivals or not may_move(graph):
        return program
    graphs: dict[Candidate, Graph] = {}

    def candidate(seats: Seats) -> Candidate:
        found = evaluate(Annotated(seated(graph, seats)), context)
        graphs[found] = seated(graph, seats)  # a copy of its own, as evaluating rewrites ops in place
        return found

    def proposals() -> Proposals[Candidate]:
        for seats in rivals:
            yield Proposal(candidate(seats))

    winner = choose(candidate(tuple(range(graph.devices.size))), proposals(), context.objective)[0]
    return Placed(graphs[winner], winner=winner, context=context)


def _better_wired(devices: Devices, wiring: Wiring) -> list[Seats]:
    """Those under which more of the program's mesh axes take one collective each, the best first."""
    axes = [groups(run) for grid in devices.grids for run in by_mesh_axis(grid.axes)]

    def wired(seats: Seats) -> int:
        return sum(wiring.joins([sorted(seats[d] for d in group) for group in rows], devices.size) for rows in axes)

    least = wired(tuple(range(devices.size)))
    scores = {seats: wired(seats) for seats in _orders(devices)} if least < len(axes) else {}
    return sorted((seats for seats in scores if scores[seats] > least), key=lambda seats: -scores[seats])


def _orders(devices: Devices) -> Iterator[Seats]:
    for grid in devices.grids:
        for order in islice(permutations(by_mesh_axis(grid.axes)), _MOST_ORDERS):
            yield tuple(coordinates(sum(order, ()), devices.size))
