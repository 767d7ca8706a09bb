"""Lowers the price of an assignment by chains of moves, in the manner of Kernighan and Lin.

Its price is a screen: what it finds is only proposed.

Changing one op's strategy rarely pays: it only pushes a reshard to the op's other side. So a *chain* follows each
change with the cheapest change that it suggests to a neighbour, and so on, and keeps the best prefix if that gains.
This carries a reshard to the narrowest tensor, and a pending sum to where it meets another.

Few of the reshards that it looks at are kept. So on a large mesh their prices are guessed, and only those of a chain
that gains are planned.
"""

from __future__ import annotations

import functools
import heapq
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shardpass.placement.layout import Layout
from shardpass.solve.classes import EdgeClass, OpClass, Prices
from shardpass.solve.strategies import Strategy
from shardpass.spmd.reshard_planner import ReshardPlanner

_ROUNDING = 1e-6  # a smaller share of the traffic is an error of floating point, not a gain
# A gain of less than this share of the traffic at a place does not send the search back to its neighbours.
_NEGLIGIBLE = 0.005
# Progress is a gain of this share of all traffic.
_PROGRESS = 0.001
# Late progress promises more, so after it the search may go on for this many times as long as it has run, up to a cap.
_PERSISTENCE, _MAX_EXTENSION = 5, 6000

Move = tuple[OpClass, Strategy]
Place = EdgeClass | OpClass


class Reach(NamedTuple):
    """A chain ends after `patience` moves without a gain, or once it has lost `climb` times what it set out to save.

    At each costly place, chains start from the `openings` cheapest moves. They ignore edges that cost less than
    the `least` share of that traffic.
    """

    patience: int
    climb: float
    openings: int
    least: float


# Most gains need no climb, so every place gets a cheap try before any gets a dear one.
REACHES = (Reach(24, 1.0, 2, 0.005), Reach(12, 2.0, 1, 0.0), Reach(40, 4.0, 2, 0.0), Reach(40, 24.0, 64, 0.0))


class Search:
    """`touch` is the price of a byte that a device reads or writes, where a byte that it receives costs 1.

    The search ends when no chain gains, after `effort` priced moves, or, without progress, after `stamina` or more.
    Without `resplit`, every tensor keeps its splits, and only pending sums move.
    """

    def __init__(self, planner: ReshardPlanner, touch: float, stamina: int, effort: int, resplit: bool = True) -> None:
        self._planner, self._touch, self._resplit = planner, touch, resplit
        self._stamina, self._effort, self._progress = stamina, effort, 0.0
        self._spent, self._until = 0, stamina
        self._prices = functools.cache(lambda type, manual, costs: Prices(planner.hopeful, type, manual, touch, costs))
        self._fruitless: set[tuple[object, ...]] = set()

    def price(self, classes: list[OpClass], edges: list[EdgeClass]) -> float:
        """Of the present strategies."""
        for edge in edges:
            edge.layouts = [end.strategy.layouts[port] for end, port in edge.ends]
            edge.prices = self._prices(edge.type, edge.manual, edge.costs)
        total = self._settle(edges)
        for op in classes:
            total += op.weight * (op.strategy.price + self._touch * op.strategy.touched)
            total += 0.0 if op.costs is None else op.costs[op.strategy]
        return total

    def improve(self, classes: list[OpClass], edges: list[EdgeClass]) -> None:
        self.price(classes, edges)
        places: list[Place] = [*edges, *classes]
        self._progress = _PROGRESS * sum(map(self._traffic, places))
        for reach in REACHES:
            if reach is REACHES[-1] and any(len(each.members) > 1 for each in classes):
                # It tries nearly everything, which on a model of many layers pays at the dearest places or nowhere.
                self._until = min(self._until, self._spent + self._stamina)
            todo = places
            while todo and self._spent < self._until:
                changed: dict[Place, None] = {}
                traffic_at = {place: traffic for place in todo if (traffic := self._traffic(place))}
                for place in sorted(traffic_at, key=traffic_at.__getitem__, reverse=True):
                    for moved in self._improve_at(place, reach):
                        changed.update(dict.fromkeys((moved, *moved.edges)))
                todo = list(changed)

    def _improve_at(self, place: Place, reach: Reach) -> list[OpClass]:
        """The classes that changed for a gain worth following up."""
        traffic = self._traffic(place)
        if not traffic or self._spent >= self._until:
            return []
        # Places with the same strategies at their ends, such as those of other layers, seldom fare better.
        ends = place.ends if isinstance(place, EdgeClass) else ((place, -1),)
        look = (reach, *[(end.signature, end.strategy, port) for end, port in ends])
        if look in self._fruitless:
            return []
        priced = [(self._delta(*move), 0, *move) for move in dict.fromkeys(self._openings(place))]
        for opening in sorted(priced, key=lambda entry: entry[0])[: reach.openings]:
            gain, moved = self._chain(opening, traffic, reach)
            if gain > self._progress:
                extension = max(self._stamina, min(_PERSISTENCE * self._spent, _MAX_EXTENSION))
                self._until = min(self._spent + extension, self._effort)
            if gain > _NEGLIGIBLE * traffic:
                return moved
            if self._spent >= self._until:
                break
        self._fruitless.add(look)
        return []

    def _traffic(self, place: Place) -> float:
        if isinstance(place, OpClass):
            idle = place.costs.idle(place.strategy) if place.costs is not None and not place.frozen else 0.0
            return place.strategy.price * place.weight + idle
        return place.prices.traffic[tuple(place.layouts)] * place.weight

    def _allowed(self, op: OpClass, strategy: Strategy) -> bool:
        if not self._resplit and any(new.dims != old.dims for new, old in zip(strategy.layouts, op.strategy.layouts)):
            return False
        return strategy.work <= op.limit and (not strategy.pending or op.may_take(strategy))

    def _openings(self, place: Place) -> Iterator[Move]:
        """Let each end of an edge adopt another's layout, or a costly op split other factors, or more."""
        if isinstance(place, EdgeClass):
            layouts = dict.fromkeys(place.layouts)
            for (end, port), layout in itertools.product(place.ends, layouts):
                yield from ((end, follower) for follower in self._followers(end, port, layout))
        for end in (
            [place]
            if isinstance(place, OpClass)
            else [end for end, _ in place.ends if end.limit >= 1 and end.signature.rule.flops]
        ):
            if not end.frozen:
                yield from ((end, s) for s in end.strategies.neighbours(end.strategy) if self._allowed(end, s))
        if isinstance(place, OpClass) and self._traffic(place) > place.strategy.price * place.weight:
            yield from ((place, s) for s in place.strategies.spread(place.strategy) if self._allowed(place, s))

    def _followers(self, op: OpClass, port: int, layout: Layout) -> list[Strategy]:
        if op.frozen or op.strategy.layouts[port] is layout:
            return []
        return [each for each in op.strategies.adapted(op.strategy, port, layout) if self._allowed(op, each)]

    def _delta(self, op: OpClass, strategy: Strategy) -> float:
        self._spent += 1
        current = op.strategy
        delta = op.weight * (strategy.price - current.price + self._touch * (strategy.touched - current.touched))
        if op.costs is not None:
            delta += op.costs[strategy] - op.costs[current]
        layouts = strategy.layouts
        for edge, ends in op.edges.items():
            tried = edge.layouts.copy()
            for index, port in ends:
                tried[index] = layouts[port]
            delta += edge.prices[tuple(tried)] * edge.weight - edge.price
        return delta

    def _chain(
        self, opening: tuple[float, int, OpClass, Strategy], traffic: float, reach: Reach
    ) -> tuple[float, list[OpClass]]:
        """What it gained, and the classes that it changed for good."""
        order, spent = itertools.count(1), self._spent
        queue, fresh_from = [opening], 1  # moves numbered from `fresh_from` on were priced after the last change
        before: dict[OpClass, Strategy] = {}
        total = best = 0.0
        kept = 0
        while queue and len(before) - kept < reach.patience:
            delta, number, op, strategy = heapq.heappop(queue)
            if op in before:
                continue
            if number < fresh_from:
                delta = self._delta(op, strategy)
                if queue and delta > queue[0][0]:
                    heapq.heappush(queue, (delta, next(order), op, strategy))
                    continue
            if total + delta - best > reach.climb * traffic:
                break
            old = before[op] = op.strategy
            op.take(strategy)
            _reprice(op.edges)
            total, fresh_from = total + delta, next(order)
            if total < best - _ROUNDING * traffic:
                best, kept = total, len(before)
            for edge, port in [(edge, port) for edge, ends in op.edges.items() for _, port in ends]:
                layout = strategy.layouts[port]
                # Making terms of a whole value is free, but its producer may have had them to begin with.
                if layout is not old.layouts[port] and edge.price > (0 if layout.partial else reach.least * traffic):
                    for end, far in edge.ends:
                        for follower in self._followers(end, far, layout) if end not in before else ():
                            heapq.heappush(queue, (self._delta(end, follower), next(order), end, follower))
        trail = list(before)
        _undo(trail[kept:], before)
        changed = list(dict.fromkeys(edge for op in trail[:kept] for edge in op.edges))
        guessed = sum([edge.price for edge in changed])
        error = self._settle(changed) - guessed
        if error > _ROUNDING * traffic:  # with the real prices, the chain may go another way
            _undo(trail[:kept], before)
            self._spent = spent
            return self._chain(opening, traffic, reach)
        return -best - error, trail[:kept]

    def _settle(self, edges: list[EdgeClass]) -> float:
        """Gives them their real prices, and returns the sum."""
        for edge in edges:
            edge.price = edge.prices.settle(tuple(edge.layouts), self._planner) * edge.weight
        return sum([edge.price for edge in edges])


def _undo(ops: list[OpClass], before: dict[OpClass, Strategy]) -> None:
    for op in ops:
        op.take(before[op])
    _reprice({edge for op in ops for edge in op.edges})


def _reprice(edges: Iterable[EdgeClass]) -> None:
    for edge in edges:
        edge.price = edge.prices[tuple(edge.layouts)] * edge.weight
