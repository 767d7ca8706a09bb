"""Lowers the price of an assignment by chains of moves.

Changing one op's strategy rarely pays: it only pushes a reshard to the op's other side. So a *chain* follows each
change with the cheapest change that it suggests to a neighbour, and so on, and keeps the best prefix if that gains.
This carries a reshard to the narrowest tensor, and a pending sum to where it meets another.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from shardpass.layout import Layout
from shardpass.planning.reshard import ReshardPlanner
from shardpass.solve.classes import Link, OpClass
from shardpass.solve.signature import Strategy

_ROUNDING = 1e-6
# A gain of less than this share of the traffic at a place does not send the search back to its neighbours.
_NEGLIGIBLE = 0.005
# Progress is a gain of this share of all traffic.
_PROGRESS, _STAMINA = 0.002, 6000

Move = tuple[OpClass, Strategy]
Place = Link | OpClass


class Reach(NamedTuple):
    """A chain ends after `patience` moves without a gain, or once it has lost `climb` times what it set out to save.

    At each costly place, chains start from the `openings` cheapest moves. They ignore links that cost less than
    the `least` share of that traffic.
    """

    patience: int
    climb: float
    openings: int
    least: float


# Most gains are near, so every place gets a short try before any gets a long one.
REACHES = (Reach(6, 1.5, 2, 0.005), Reach(16, 4.0, 4, 0.005), Reach(40, 24.0, 64, 0.0))


class Search:
    """`touch` is the price of a byte that a device reads or writes, where a byte that it receives costs 1.

    The search ends when no chain gains, after `effort` priced moves, or after `_STAMINA` of them without progress.
    """

    def __init__(self, planner: ReshardPlanner, touch: float, reassociate: bool, effort: int) -> None:
        self._planner, self._touch, self._reassociate = planner, touch, reassociate
        self._effort, self._reserve, self._progress = _STAMINA, effort - _STAMINA, 0.0
        self._prices: dict[tuple[object, ...], float] = {}

    def improve(self, classes: list[OpClass], links: list[Link]) -> None:
        for link in links:
            link.price = self._price(link)
        places: list[Place] = [*links, *classes]
        self._progress = _PROGRESS * sum(map(self._traffic, places))
        for reach in REACHES:
            todo = places
            while todo and self._effort > 0:
                stirred: dict[Place, None] = {}
                for place in sorted(filter(self._traffic, todo), key=self._traffic, reverse=True):
                    for moved in self._improve_at(place, reach):
                        stirred.update(dict.fromkeys((moved, *moved.links)))
                todo = list(stirred)

    def _improve_at(self, place: Place, reach: Reach) -> list[OpClass]:
        """The classes that changed for a gain worth following up."""
        stake = self._traffic(place)
        if not stake or self._effort <= 0:
            return []
        priced = [(self._delta(*move), 0, *move) for move in dict.fromkeys(self._openings(place))]
        for opening in sorted(priced, key=lambda entry: entry[0])[: reach.openings]:
            gain, moved = self._chain(opening, stake, reach)
            if gain > self._progress:
                refill = min(self._reserve, _STAMINA - self._effort)
                self._effort, self._reserve = self._effort + refill, self._reserve - refill
            if gain > _NEGLIGIBLE * stake:
                return moved
            if self._effort <= 0:
                break
        return []

    def _traffic(self, place: Place) -> float:
        if isinstance(place, OpClass):
            return place.strategy.price * place.weight
        if not place.price:
            return 0.0
        made, *wanted = (end.strategy.layouts[port] for end, port in place.ends)
        return self._planner.routes(place.type, made, frozenset(wanted), place.manual).price * place.weight

    def _price(self, link: Link) -> float:
        key = (link.kind, *[end.strategy.layouts[port] for end, port in link.ends])
        price = self._prices.get(key)
        if price is None:
            made, *wanted = (end.strategy.layouts[port] for end, port in link.ends)
            routes = self._planner.routes(link.type, made, frozenset(wanted), link.manual)
            copies = sum(link.type.local(layout).bytes for layout in routes.parents)
            price = self._prices[key] = routes.price + self._touch * copies
        return price * link.weight

    def _allowed(self, op: OpClass, strategy: Strategy) -> bool:
        reassociates = strategy.pending and not strategy.rule.annotation
        return strategy.work <= op.limit and (self._reassociate or not reassociates)

    def _openings(self, place: Place) -> Iterator[Move]:
        """Let each end of a link adopt another's layout, or a costly op split other factors."""
        if isinstance(place, Link):
            layouts = dict.fromkeys(end.strategy.layouts[port] for end, port in place.ends)
            for (end, port), layout in itertools.product(place.ends, layouts):
                yield from self._followers(end, port, layout)
        for end in [place] if isinstance(place, OpClass) else [end for end, _ in place.ends if end.limit >= 1]:
            if not end.frozen:
                yield from ((end, s) for s in end.signature.neighbours(end.strategy) if self._allowed(end, s))

    def _followers(self, op: OpClass, port: int, layout: Layout) -> list[Move]:
        if op.frozen or op.strategy.layouts[port] is layout:
            return []
        return [(op, each) for each in op.signature.adapted(op.strategy, port, layout) if self._allowed(op, each)]

    def _delta(self, op: OpClass, strategy: Strategy) -> float:
        self._effort -= 1
        current, op.strategy = op.strategy, strategy
        delta = op.weight * (strategy.price - current.price + self._touch * (strategy.touched - current.touched))
        for link in op.links:
            delta += self._price(link) - link.price
        op.strategy = current
        return delta

    def _assign(self, op: OpClass, strategy: Strategy) -> None:
        op.strategy = strategy
        for link in op.links:
            link.price = self._price(link)

    def _chain(
        self, opening: tuple[float, int, OpClass, Strategy], stake: float, reach: Reach
    ) -> tuple[float, list[OpClass]]:
        """What it gained, and the classes that it changed for good."""
        order = itertools.count(1)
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
            if total + delta - best > reach.climb * stake:
                break
            old = before[op] = op.strategy
            self._assign(op, strategy)
            total, fresh_from = total + delta, next(order)
            if total < best - _ROUNDING * stake:
                best, kept = total, len(before)
            for link in op.links:
                for own, port in link.ends if link.price else ():
                    if own is op and (layout := strategy.layouts[port]) is not old.layouts[port]:
                        # Making terms of a whole value is free, but its producer may have had them to begin with.
                        for end, far in link.ends if layout.partial or link.price > reach.least * stake else ():
                            for move in self._followers(end, far, layout) if end not in before else ():
                                heapq.heappush(queue, (self._delta(*move), next(order), *move))
        trail = list(before)
        for op in trail[kept:]:
            op.strategy = before[op]
        for link in {link: None for op in trail[kept:] for link in op.links}:
            link.price = self._price(link)
        return -best, trail[:kept]
