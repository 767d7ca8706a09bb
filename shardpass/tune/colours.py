"""Finds the dimensions that a program splits alike, and the ways to put a mesh axis on them.

A *colour* is a set of dimensions that factors tie together, such as all that hold the batch. Colours that play the same
part in the same kinds of op, as those of repeated layers do, are one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations

from shardpass.graph.connected import Connected
from shardpass.placement.layout import Axes, count
from shardpass.rules.layouts import PORT
from shardpass.rules.rule import Pinned, Whole
from shardpass.solve.problem import Node, Problem
from shardpass.solve.strategies import Strategy

_MAX_LEADS = 8  # colours that a style may start from; the heaviest few hold nearly all the work
_MAX_COLOURS = 48  # lighter ones are left to propagation

# Colours in order of preference: an op puts the axis on the first of them that it has and that the axis divides.
Style = tuple[int, ...]


class Colours:
    """`of` gives the colour of each factor of a node, or -1. Colours are numbered from the heaviest."""

    def __init__(self, problem: Problem, seconds: dict[Node, float]) -> None:
        """`seconds` is the time of each node on one device."""
        tied, names = Connected[tuple[object, int]](), dict[tuple[object, int], tuple[object, int]]()
        for node in problem.nodes:
            rule = node.signature.rule
            for edge, dims in zip(node.edges, rule.ports):
                for dim, factors in enumerate(dims if edge else ()):
                    if factors and rule.factors[factors[0]].size > 1:
                        tied.join([names.setdefault(each, each) for each in ((node, factors[0]), (edge, dim))])
        members = [[each for each in found if isinstance(each[0], Node)] for found in tied.sets()]
        alike: dict[object, list[tuple[Node, int]]] = defaultdict(list)
        for own in members:
            places = [(node, factor) for node, factor in own if isinstance(node, Node)]
            heavy = frozenset((node.signature, factor) for node, factor in places if node.signature.rule.flops)
            alike[heavy or frozenset((node.signature, factor) for node, factor in places)] += places

        def nodes(places: list[tuple[Node, int]]) -> dict[Node, None]:
            return {n: None for n, factor in places if not isinstance(n.signature.rule.factors[factor], Whole | Pinned)}

        ranked = sorted(alike.values(), key=lambda places: -sum(seconds[node] for node in nodes(places)))[:_MAX_COLOURS]
        self.of = {node: [-1] * len(node.signature.rule.factors) for node in problem.nodes}
        for colour, places in enumerate(ranked):
            for node, factor in places:
                self.of[node][factor] = colour
        self._nodes = [set(nodes(places)) for places in ranked]
        self.in_products = {c for c, own in enumerate(self._nodes) if any(node.signature.rule.flops for node in own)}

    def styles(self) -> list[Style]:
        """Each heavy colour, with all that never meet it in an op; and with the heaviest one for the other ops."""
        found: dict[frozenset[int] | Style, Style] = {}
        for lead in range(min(len(self._nodes), _MAX_LEADS)):
            style, covered = [lead], set(self._nodes[lead])
            for colour in sorted(self.in_products) or range(len(self._nodes)):
                if covered.isdisjoint(self._nodes[colour]):
                    style.append(colour)
                    covered |= self._nodes[colour]
            found.setdefault(frozenset(style), tuple(style))
            for other in [c for c in range(min(len(self._nodes), 3)) if c not in style]:
                if any(node.signature.rule.flops for node in self._nodes[other] - self._nodes[lead]):
                    found[lead, other] = lead, other
        return list(found.values())

    def is_unmixed(self, style: Style) -> bool:
        """Whether no op has two of its colours, so that it is one way to split the work."""
        return all(self._nodes[one].isdisjoint(self._nodes[other]) for one, other in combinations(style, 2))

    def strategy(self, node: Node, choices: Sequence[tuple[Axes, Style]]) -> Strategy:
        """The node's strategy if each run of axes has its style."""
        strategies, colours = node.signature.strategies, self.of[node]
        factors = strategies.rule.factors
        split: list[Axes] = [()] * len(factors)
        for axes, style in choices:
            wanted = (index for colour in style for index in _results_first(node, colours, colour))
            for index in wanted:
                if factors[index].size % count(split[index] + axes) == 0 and not isinstance(factors[index], Whole):
                    split[index] += axes
                    break
        return strategies.nearest(strategies.rule, tuple(split)) or strategies.replicated


def _results_first(node: Node, colours: list[int], colour: int) -> list[int]:
    """Where one op has a colour twice, as attention has the sequence, a factor that leaves no sum goes first."""
    found = [index for index, own in enumerate(colours) if own == colour]
    if len(found) > 1 and node.op.name != PORT:
        kept = [index for dim in node.signature.rule.ports[-1] for index in dim]
        found.sort(key=lambda index: kept.index(index) if index in kept else len(kept))
    return found
