"""Folds a problem onto its classes of like ops, so that repeated layers are solved once.

All members of a class take one strategy. The price of the folded problem is exactly that of the whole.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np

from shardpass.graph.types import Type
from shardpass.placement.layout import Axes, Layout
from shardpass.rules.linearity import is_safe
from shardpass.solve.local_costs import EdgeCosts, OpCosts
from shardpass.solve.problem import Edge, Node, Problem
from shardpass.solve.strategies import Strategy
from shardpass.spmd.reshard_planner import ReshardPlanner

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Ops are alike if everything within this many steps of them is. Fewer confuse the roles within a layer.
_RADIUS = 3
# Ops. A smaller problem is quick to search whole, and gains from the freedom.
_FOLD_FROM = 300


class OpClass:
    """`edges` says, for each group at its ports, which of the group's ends it is. `costs` needs a machine."""

    __slots__ = (
        *("_safe", "costs", "edges", "frozen", "limit", "members"),
        *("passes_sums", "signature", "strategies", "strategy", "weight"),
    )

    def __init__(self, first: Node) -> None:
        self.signature, self.strategy, self.limit = first.signature, first.strategy, first.limit
        self.strategies, self.frozen, self.weight = first.signature.strategies, first.frozen, 0.0
        self.costs: OpCosts | None = None
        self.members: list[Node] = []
        self.edges: dict[EdgeClass, list[tuple[int, int]]] = {}  # the index of each end, and its port
        self.passes_sums = True
        self._safe: dict[frozenset[int], bool] = {}

    def may_take(self, strategy: Strategy) -> bool:
        """Whether the sum that it leaves pending, if any, may pass through every member."""
        rule, carriers = strategy.rule, strategy.carriers
        if not strategy.pending or rule.annotation:
            return True
        if not self.passes_sums:
            return False
        if carriers not in self._safe:
            is_assumed = self.signature.context.target.assume_finite
            self._safe[carriers] = is_assumed or all(is_safe(node.op, rule, carriers) for node in self.members)
        return self._safe[carriers]

    def take(self, strategy: Strategy) -> None:
        self.strategy, layouts = strategy, strategy.layouts
        for group, ends in self.edges.items():
            for index, port in ends:
                group.layouts[index] = layouts[port]


class Prices(dict[tuple[Layout, ...], float]):
    """What a value of one type costs, by the layout in which it is made and those in which it is used."""

    def __init__(
        self, planner: ReshardPlanner, type: Type, manual: Axes, touch: float, costs: EdgeCosts | None
    ) -> None:
        self._planner, self._type, self._manual, self._touch, self._costs = planner, type, manual, touch, costs
        self.traffic: dict[tuple[Layout, ...], float] = {}  # each price, without that of touching the copies
        self._settled: set[tuple[Layout, ...]] = set()

    def __missing__(self, layouts: tuple[Layout, ...]) -> float:
        return self._priced(layouts, self._planner)

    def settle(self, layouts: tuple[Layout, ...], exact: ReshardPlanner) -> float:
        """From now on their price is that of this planner."""
        if exact is self._planner or layouts in self._settled:
            return self[layouts]
        self._settled.add(layouts)
        return self._priced(layouts, exact)

    def _priced(self, layouts: tuple[Layout, ...], planner: ReshardPlanner) -> float:
        made, copies = layouts[0], set(layouts)
        copies.remove(made)
        if len(copies) > 1:
            traffic = planner.routes(self._type, made, frozenset(copies), self._manual).price
        else:
            traffic = planner.price(self._type, made, next(iter(copies), made), self._manual)
        if traffic and self._costs:
            traffic = self._costs.price(traffic, self._type, made, copies)
        touched = 0
        for layout in copies:
            touched += self._type.local(layout).bytes
        self.traffic[layouts], self[layouts] = traffic, traffic + self._touch * touched
        return self[layouts]


class EdgeClass:
    """Values with the same `ends`: the port that makes them, then their users.

    The search keeps the `layouts` at the ends, and `prices` for one value by those layouts.
    """

    __slots__ = ("costs", "ends", "layouts", "manual", "members", "price", "prices", "type", "weight")
    layouts: list[Layout]
    prices: Prices

    def __init__(self, type: Type, manual: Axes, ends: tuple[tuple[OpClass, int], ...]) -> None:
        self.type, self.manual, self.ends = type, manual, ends
        self.weight = self.price = 0.0
        self.costs: EdgeCosts | None = None
        self.members: list[Edge] = []
        for index, (end, port) in enumerate(ends):
            end.edges.setdefault(self, []).append((index, port))


def fold(problem: Problem) -> tuple[list[OpClass], list[EdgeClass]]:
    nodes = problem.nodes
    colours = _colours(problem) if len(nodes) >= _FOLD_FROM else range(len(nodes))
    classes: dict[int, OpClass] = {}
    class_of: dict[Node, OpClass] = {}
    for node, colour in zip(nodes, colours):
        own = classes.get(colour)
        if own is None:
            own = classes[colour] = OpClass(node)
        own.members.append(node)
        own.weight += node.weight
        class_of[node] = own

    edges: dict[tuple[object, ...], EdgeClass] = {}
    for edge in problem.edges.values():
        if edge.uses:
            found = {(class_of[edge.source], edge.port): None}
            for node, port in edge.uses:
                found[class_of[node], port] = None
            ends = tuple(found)
            group = edges.get(ends)
            if group is None:
                group = edges[ends] = EdgeClass(edge.type, edge.manual, ends)
            group.weight += edge.weight
            group.members.append(edge)
    return list(classes.values()), list(edges.values())


def _colours(problem: Problem) -> list[int]:
    """Colour refinement: a node's next colour is its own, with those of the nodes at the far ends of its edges.

    Colours are hashes. The first colour is kept exactly, so a collision could only cost some freedom.
    """
    nodes, names = problem.nodes, dict[object, int]()
    first = [names.setdefault((n.signature, n.strategy, n.limit, n.weight, n.frozen), len(names)) for n in nodes]
    numbers = dict[Edge | None, int](zip(problem.edges.values(), itertools.count(1))) | {None: 0}
    # An entry for each port of each node.
    ports = np.array([len(node.edges) for node in nodes])
    node_at = np.repeat(np.arange(len(nodes)), ports)
    edge_at = np.fromiter(map(numbers.__getitem__, itertools.chain.from_iterable(n.edges for n in nodes)), np.intp)
    port_at = _mixed(np.arange(len(node_at)) - np.repeat(ports.cumsum() - ports, ports))
    colours, mixed_edge_at = _mixed(np.array(first)), _mixed(edge_at)
    for _ in range(_RADIUS):
        ends = _mixed(colours[node_at] + port_at)
        order = np.argsort(uses := ends + mixed_edge_at)
        distinct = order[np.diff(uses[order], prepend=np.uint64(0)) != 0]  # alike users of a value count once
        around = np.zeros(len(numbers), np.uint64)
        np.add.at(around, edge_at[distinct], ends[distinct])
        around[0] = 0
        np.add.at(colours, node_at, _mixed(around[edge_at] + port_at))
    return [colour << 32 | own for colour, own in zip(colours.tolist(), first)]


def _mixed(numbers: NDArray[np.integer[Any]]) -> NDArray[np.uint64]:
    """A hash of each number, by the steps of SplitMix64, so that sums of different numbers differ."""
    mixed = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return mixed
