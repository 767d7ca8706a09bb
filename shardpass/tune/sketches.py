"""Searches for the style of each mesh axis, priced roughly on classes of like ops."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from shardpass.placement.layout import Axes, count
from shardpass.solve.classes import Prices
from shardpass.solve.problem import Node, Problem
from shardpass.solve.searcher import TOUCH_PRICES, Searcher
from shardpass.solve.strategies import Strategy
from shardpass.solve.time_prices import TimePrices
from shardpass.spmd.reshard_planner import RoughPlanner
from shardpass.tune.colours import Colours, Style

_BASES = 3  # the styles that others are mixed into
_KINDS = 4  # mixtures of different styles that are sure to be tried
_HIDDEN_SHARE = 0.3  # of its time, what traffic costs where other work can hide it
_CORNER = 3  # the power of the norm that joins the time of the work and that of the network, as neither hides fully

Styles = tuple[tuple[Axes, Style], ...]


class Sketch(NamedTuple):
    """`touched` is the bytes that a device reads and writes, which stands in for its memory."""

    styles: Styles
    price: float
    touched: float


class Sketcher:
    """It takes over the strategies of the problem's nodes."""

    def __init__(self, problem: Problem) -> None:
        for node in problem.nodes:
            node.strategy, node.limit = node.signature.strategies.replicated, 0.0
        self.problem, self._searcher = problem, Searcher(problem, keep_signature=False)
        self._price_time()
        classes = self._searcher.classes
        seconds = {
            n: each.costs[each.strategy] / len(each.members)
            for each in classes
            if each.costs is not None
            for n in each.members
        }
        self.colours = Colours(problem, seconds)
        self.products = [node for node in problem.nodes if node.signature.rule.flops]
        self.feeding = _ancestors(self.products)
        self.fed = _descendants(self.products)
        self._arguments = set(problem.arguments)
        heaviest = max(self.products, key=lambda node: node.signature.rule.flops * node.weight, default=None)
        self._width = (
            heaviest.signature.types[0].bits / 8 if heaviest else 0.0
        )  # bytes of an element that is multiplied

    def sketches(self, runs: list[Axes]) -> list[Sketch]:
        """The cheapest first. Each has one style, or gives the innermost or the outermost runs of one to another."""
        styles = self.colours.styles()
        if not styles or not runs:
            return []

        @functools.cache
        def sketch(chosen: tuple[Style, ...]) -> Sketch:
            return self._sketch(tuple(zip(runs, chosen)))

        def mixtures(base: tuple[Style, ...]) -> Iterator[tuple[Style, ...]]:
            """For each style and end, more runs are given for as long as that gains."""
            for style, inner in itertools.product(styles, (True, False)):
                last = math.inf
                for given in range(1, len(runs)):
                    mixed = base[:-given] + (style,) * given if inner else (style,) * given + base[given:]
                    if style in base or sketch(mixed).price >= last:
                        break
                    last = sketch(mixed).price
                    yield mixed

        def cheapest(candidates: Iterable[tuple[Style, ...]]) -> list[tuple[Style, ...]]:
            return sorted(dict.fromkeys(candidates), key=lambda chosen: sketch(chosen).price)

        pure = cheapest((style,) * len(runs) for style in styles)
        # Slack depends on how long the ops take, so it is worked out again with the work shared out.
        self._searcher.assign(self._strategies(sketch(pure[0]).styles))
        self._price_time()
        sketch.cache_clear()
        pure = cheapest(pure)
        pairs = cheapest(mixed for base in pure[:_BASES] for mixed in mixtures(base))
        triples = [mixed for base in pairs[:1] for mixed in mixtures(base)]
        ranked = cheapest([*pure, *pairs, *triples])
        # The prices are rough, so the best of each kind comes before the second best of any.
        kinds: dict[frozenset[Style], tuple[Style, ...]] = {}
        for chosen in ranked:
            kinds.setdefault(frozenset(chosen), chosen)
        unmixed = set(filter(self.colours.is_unmixed, styles))
        plain = [chosen for chosen in kinds.values() if unmixed.issuperset(chosen) and len(set(chosen)) > 1]
        firsts = [ranked[0], pure[0], *plain[:1], *pairs[:2], *list(kinds.values())[:_KINDS]]
        return [sketch(chosen) for chosen in dict.fromkeys([*firsts, *ranked])]

    def _price_time(self) -> None:
        searcher, context = self._searcher, self.problem.signatures.context
        TimePrices(self.problem, searcher.classes, searcher.edges).guess(_HIDDEN_SHARE)
        planner = RoughPlanner(context.devices, context.target)
        prices = functools.cache(lambda type, manual, costs: Prices(planner, type, manual, TOUCH_PRICES[0], costs))
        for edge in searcher.edges:
            edge.prices = prices(edge.type, edge.manual, edge.costs)
        self._traffic = [prices(edge.type, edge.manual, None) for edge in searcher.edges]

    def _strategies(self, styles: Styles) -> list[Strategy]:
        known: dict[tuple[object, ...], Strategy] = {}
        found = []
        for each in self._searcher.classes:
            key = (each.signature, *self.colours.of[each.members[0]])
            if key not in known:
                known[key] = self.colours.strategy(each.members[0], styles)
            found.append(known[key])
        return found

    def _sketch(self, styles: Styles) -> Sketch:
        price = touched = traffic = 0.0
        for each, strategy in zip(self._searcher.classes, self._strategies(styles)):
            assert each.costs is not None
            each.strategy = strategy
            # What lies before all products or after them, as an update of weights does, follows how those are stored.
            node = each.members[0]
            idle = self.products and not (node in self.feeding and node in self.fed)
            share = count(sum(strategy.split, ())) / count(sum((axes for axes, _ in styles), ())) if idle else 1
            price += each.costs[strategy] * share + strategy.price * each.weight
            touched += strategy.touched * each.weight
            traffic += strategy.price * each.weight
        for edge, unhidden in zip(self._searcher.edges, self._traffic):
            layouts = tuple([end.strategy.layouts[port] for end, port in edge.ends])
            price += edge.prices[layouts] * edge.weight
            traffic += unhidden[layouts] * edge.weight
        # However much work there is to hide it, the network must carry all of it.
        traffic += self._fetching(styles)
        return Sketch(styles, (price**_CORNER + traffic**_CORNER) ** (1 / _CORNER), touched)

    def _fetching(self, styles: Styles) -> float:
        """The price of one more gather of each weight, if the arguments must be stored split."""
        target, axes = self.problem.signatures.context.target, sum((axes for axes, _ in styles), ())
        ports = [each for each in self._searcher.classes if each.members[0] in self._arguments]
        tiles = [each.signature.types[0].local(each.strategy.layouts[0]) for each in ports]
        assert target.machine is not None
        if sum(tile.bytes * len(each.members) for tile, each in zip(tiles, ports)) < target.machine.memory_bytes:
            return 0.0
        total = 0.0
        for tile, each in zip(tiles, ports):
            if idle := tuple(axis for axis in axes if axis not in each.strategy.layouts[0].axes):
                weights = sum(node in self.feeding for node in each.members)
                total += weights * target.collective_price("all_gather", tile.size * self._width / count(idle), idle)
        return total


def _ancestors(nodes: list[Node]) -> set[Node]:
    return _reached(nodes, lambda node: (edge.source for edge in node.edges[: node.signature.operands] if edge))


def _descendants(nodes: list[Node]) -> set[Node]:
    return _reached(
        nodes, lambda n: (user for edge in n.edges[n.signature.operands :] if edge for user, _ in edge.uses)
    )


def _reached(nodes: list[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found, pending = set(nodes), list(nodes)
    for node in pending:
        pending += (fresh := set(neighbours(node)) - found)
        found |= fresh
    return found
