"""Lowers the price of an assignment by chains of moves.

Changing one op's strategy rarely pays: it only pushes a reshard to the op's other side. So a *chain* follows each
change with the cheapest change that it suggests to a neighbour, and so on, and keeps the best prefix if that gains.
This carries a reshard to the narrowest tensor, and a pending sum to where it meets another.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator

from shardpass.layout import Layout
from shardpass.planning.reshard import ReshardPlanner
from shardpass.solve.classes import Link, OpClass
from shardpass.solve.signature import Strategy

_GAIN = 1e-6  # smaller differences are rounding

Move = tuple[OpClass, Strategy]


class Search:
    """`touch` is the price of a byte that a device reads or writes, where a byte that it receives costs 1.

    A chain gives up after `patience` moves without a gain, and the search after `effort` priced moves.
    """

    def __init__(self, planner: ReshardPlanner, touch: float, reassociate: bool, patience: int, effort: int) -> None:
        self._planner, self._touch, self._reassociate = planner, touch, reassociate
        self._patience, self._effort = patience, effort
        self._prices: dict[tuple[object, ...], float] = {}

    def improve(self, classes: list[OpClass], links: list[Link]) -> None:
        for link in links:
            link.price = self._price(link)
        todo: list[Link | OpClass] = [*links, *classes]
        while todo and self._effort > 0:
            changed: dict[Link | OpClass, None] = {}
            for place in sorted(todo, key=self._traffic, reverse=True):
                tried: set[Move] = set()
                while self._effort > 0 and (stake := self._traffic(place)):
                    opening = next((move for move in self._openings(place) if move not in tried), None)
                    if opening is None:
                        break
                    tried.add(opening)
                    for moved in self._chain(opening, stake):
                        changed.update(dict.fromkeys((moved, *moved.links)))
                        changed.update((far, None) for link in moved.links for end, _ in link.ends for far in end.links)
            todo = list(changed)

    def _traffic(self, place: Link | OpClass) -> float:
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

    def _openings(self, place: Link | OpClass) -> Iterator[Move]:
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

    def _chain(self, opening: Move, stake: float) -> list[OpClass]:
        """The classes that it changed for good."""
        order = itertools.count()
        queue = [(0.0, 0, *opening)]
        before: dict[OpClass, Strategy] = {}
        total = best = 0.0
        kept = 0
        while queue and len(before) - kept < self._patience:
            expected, _, op, strategy = heapq.heappop(queue)
            if op in before:
                continue
            delta = self._delta(op, strategy)
            if queue and delta > max(expected, queue[0][0]) + _GAIN:
                heapq.heappush(queue, (delta, next(order), op, strategy))
                continue
            if total + delta - best > _MAX_CLIMB * stake:
                break
            old = before[op] = op.strategy
            self._assign(op, strategy)
            total += delta
            if total < best - _GAIN * (1 + stake * 1e-3):
                best, kept = total, len(before)
            for link in op.links:
                for own, port in link.ends if link.price else ():
                    if own is op and (layout := strategy.layouts[port]) is not old.layouts[port]:
                        for end, far in link.ends:
                            for move in self._followers(end, far, layout) if end not in before else ():
                                heapq.heappush(queue, (self._delta(*move), next(order), *move))
        trail = list(before)
        for op in trail[kept:]:
            op.strategy = before[op]
        for link in {link: None for op in trail[kept:] for link in op.links}:
            link.price = self._price(link)
        return trail[:kept]


# A chain is dropped once it has lost this many times the traffic that it set out to save.
_MAX_CLIMB = 24.0
