"""The cheapest sequence of collectives between two layouts of a tensor that both split evenly, found by A*."""

from __future__ import annotations

import functools
import heapq
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from shardpass.placement.devices import by_mesh_axis
from shardpass.placement.layout import Axes, Axis, Layout, clashes, common_prefix, count, dividing_prefix
from shardpass.spmd.routing import between_layouts, permute_price
from shardpass.target.target import DEFAULT_BANDWIDTH, Speed, Target

# Moves that need no traffic. `scatter` puts a tile among identities, and `mask` keeps one replica as the only term.
SLICE, SCATTER, MASK = "slice", "scatter", "mask"
GATHER, EXCHANGE, PERMUTE = "all_gather", "all_to_all", "collective_permute"
REDUCE, REDUCE_SCATTER = "all_reduce", "reduce_scatter"
LOCAL = (SLICE, SCATTER, MASK)

_FUSES = (SLICE, GATHER, REDUCE_SCATTER)
_MAX_EXPANSIONS = 400  # layouts; a search that needs more gathers and slices, so that planning stays quick
_ROUNDING = 1e-12  # the relative error of a sum of prices
_STEP_PRICE = 1e-3  # so that of two equal plans the shorter wins


class MoveState(NamedTuple):
    """Make one with `state_of`."""

    dims: tuple[Axes, ...]
    partial: Axes
    tiles: int

    def edited(self, changes: dict[int, Axes], reduced: Axes = ()) -> MoveState:
        dims = list(self.dims)
        for d, axes in changes.items():
            dims[d] = axes
        return state_of(tuple(dims), _without(self.partial, reduced) if reduced else self.partial)


def state_of(dims: tuple[Axes, ...], partial: Axes) -> MoveState:
    return tuple.__new__(MoveState, (dims, partial, count(sum(dims, ()))))


def crossed_axes(kind: str, before: MoveState | Layout, after: MoveState | Layout) -> Axes:
    """The axes along which a move sends data."""
    if kind == REDUCE:
        return _without(before.partial, after.partial)
    if kind == REDUCE_SCATTER:
        before, after = after, before
    lost: Axes = ()
    for old, new in zip(before.dims, after.dims):
        if old and old != new:
            lost += old[len(common_prefix(old, new)) :]
    return lost


def price_of(kind: str, before: MoveState, after: MoveState, size: float, target: Target) -> float:
    """`size` is the bytes of the whole tensor."""
    if kind in LOCAL:
        return 0.0
    axes, tile = crossed_axes(kind, before, after), size / before.tiles
    if kind != PERMUTE:
        return target.collective_price(kind, tile, axes)
    pairs = functools.partial(between_layouts, sum(before.dims, ()), sum(after.dims, ()), before.partial)
    return permute_price(tile, axes, pairs, target)


class MoveSearch:
    """`room` is, for each dimension, the number of tiles that it can be cut into; `spare` axes may be borrowed.

    No layout on the way has a larger tile than both ends.
    """

    def __init__(self, source: MoveState, goal: MoveState, room: tuple[int, ...], spare: Axes) -> None:
        self._start, self._goal = source, goal
        self._room, self._fewest_tiles = room, min(source.tiles, goal.tiles)
        self._wanted, self._spare = sum(goal.dims, ()), spare
        self._goal_counts, self._devices = list(map(count, goal.dims)), count(spare)
        self._follows = dict(itertools.chain.from_iterable(map(itertools.pairwise, goal.dims)))
        self._foreign = sum(axis.bit for axis in set(self._wanted).difference(spare))  # on another grid

    def least_price(self, size: float, target: Target) -> float:
        """No moves cost less. It takes no search."""
        hosts = None if self._foreign else target.between_hosts(self._spare)
        outer = self._least_between_hosts(self._start, size, set(hosts[0]), hosts[1]) if hosts else 0.0
        return max(self._least_price(self._start, size, target), outer)

    def run(self, size: float, target: Target) -> list[tuple[str, MoveState]]:
        """The moves, each with the layout after it. `size` is the bytes of the whole tensor."""
        if direct := self._direct():
            return [(direct, self._goal)]
        order, hosts = itertools.count(), None if self._foreign else target.between_hosts(self._spare)
        # The bound, a tie-break, the price so far, that price without the last move, the state, and the moves.
        queue: list[tuple[float, int, float, float, MoveState, tuple[tuple[str, MoveState], ...]]]
        queue = [(0, 0, 0, 0, self._start, ())]
        visited: set[MoveState] = set()
        least_from = functools.cache(lambda state: self._least_price(state, size, target))
        least_between_hosts = functools.cache(
            lambda state: self._least_between_hosts(state, size, set(hosts[0]), hosts[1]) if hosts else 0.0
        )
        least = self.least_price(size, target)
        while queue and len(visited) < _MAX_EXPANSIONS:
            _, _, spent, before_last, state, path = heapq.heappop(queue)
            if state in visited:
                continue
            if state.dims == self._goal.dims and not self._pending(state):
                return [*path, (MASK, self._goal)] if state != self._goal else list(path)
            visited.add(state)
            for kind, after in self._moves(state):
                if after in visited:
                    continue
                before, earlier, base = state, path, spent
                if path and kind in _FUSES and path[-1][0] == kind:
                    before, earlier, base = path[-2][1] if len(path) > 1 else self._start, path[:-1], before_last
                price = base + price_of(kind, before, after, size, target) + _STEP_PRICE
                bound = price + least_from(after)
                if hosts:  # a collective that later moves fuse with may do their work between hosts at no extra price
                    paid, at = (base, before) if kind in (GATHER, REDUCE_SCATTER) else (price, after)
                    bound = max(bound, paid + least_between_hosts(at))
                if after == self._goal and price <= least * (1 + _ROUNDING) + _STEP_PRICE:  # no plan can be cheaper
                    return [*earlier, (kind, after)]
                heapq.heappush(queue, (bound, -next(order), price, base, after, (*earlier, (kind, after))))
        return self._by_gathering()

    def _direct(self) -> str | None:
        """The one move that suffices, where a device then receives only what it needs and does not hold."""
        start, goal = self._start, self._goal
        if start.partial != goal.partial or start == goal:
            return None
        for kind, coarse, fine in (SLICE, start, goal), (GATHER, goal, start):
            if all(more[: len(less)] == less for less, more in zip(coarse.dims, fine.dims)):
                return kind
        return None

    def _pending(self, state: MoveState) -> Axes:
        return _without(state.partial, self._goal.partial)

    def _least_price(self, state: MoveState, size: float, target: Target) -> float:
        """What some device needs and does not hold."""
        if self._goal.partial:
            return 0.0
        if state.partial:  # each term but one must be received somewhere, and then each copy of the sum but one
            return target.least_price(size * ((count(state.partial) - 2) / self._devices + 1 / self._goal.tiles))
        held = size
        for have, want, tiles in zip(state.dims, self._goal.dims, self._goal_counts):
            if want[: len(have)] == have:
                held /= tiles
            elif have[: len(want)] == want:
                held /= count(have)
            else:
                held = 0.0
                break
        missing = size / self._goal.tiles - held
        return target.least_price(missing) if missing > size * _ROUNDING else 0.0

    def _least_between_hosts(self, state: MoveState, size: float, outer: set[Axis], link: Speed) -> float:
        """What the average host needs and does not hold. Hosts differ on the `outer` axes, which are all of size 2."""
        if self._goal.partial:
            return 0.0
        copies = 2.0 ** len(outer.difference(self._wanted))
        if outer.isdisjoint(state.partial):
            ends = (
                itertools.zip_longest(have, want) for have, want in zip(state.dims, self._goal.dims) if have != want
            )
            held = 0.5 ** len(
                [axis for pairs in ends for axis, wanted in pairs if axis is not wanted and axis in outer]
            )
            tensors = (1 - held) * copies
        else:  # as in `_least_price`, with hosts for devices
            tensors = 2.0 ** len(outer.intersection(state.partial)) - 2 + copies
        if not tensors:
            return 0.0
        received = size * tensors / self._devices
        return (received / link.bandwidth + link.latency) * DEFAULT_BANDWIDTH

    def _moves(self, state: MoveState) -> Iterator[tuple[str, MoveState]]:
        dims, goal = state.dims, self._goal.dims
        taken = clashes(sum(dims, state.partial))
        right = list(map(len, map(common_prefix, dims, goal)))

        def towards_goal(usable: set[Axis]) -> dict[int, Axes]:
            """The dimensions that are right so far, extended by as many of their next axes as are usable."""
            extended = {}
            for d, have in enumerate(dims):
                if right[d] == len(have) < len(goal[d]) and goal[d][len(have)] in usable:
                    extended[d] = have + tuple(itertools.takewhile(usable.__contains__, goal[d][len(have) :]))
            return extended

        idle = [axis for axis in self._wanted if not axis.bit & taken]
        if idle and (sliced := towards_goal(set(idle))):
            yield SLICE, state.edited(sliced)
            return
        pending = self._pending(state)
        if pending or self._foreign & taken:
            idle = [axis for axis in self._spare if not axis.bit & taken]
        for d, axes in self._placements(state, _without(tuple(idle), self._goal.partial)) if idle else ():
            yield SLICE, state.edited({d: dims[d] + axes})
        if pending:
            if scattered := towards_goal(set(pending)):
                yield REDUCE_SCATTER, state.edited(scattered, tuple(a for axes in scattered.values() for a in axes))
            for d, axes in self._placements(state, pending):
                yield REDUCE_SCATTER, state.edited({d: dims[d] + axes}, axes)
            yield REDUCE, state.edited({}, pending)
            return

        for d, have in enumerate(dims):
            for cut in self._cuts(d, have, right[d]) if right[d] < len(have) else ():
                kept, leaving = have[:cut], have[cut:]
                if state.tiles // count(leaving) >= self._fewest_tiles:
                    yield GATHER, (coarser := state.edited({d: kept}))
                    if self._goal.partial and all(axis in self._goal.partial for axis in leaving):
                        yield SCATTER, state_of(coarser.dims, tuple(sorted(state.partial + leaving)))
                for e, other in enumerate(dims):
                    if e != d and right[e] < len(goal[e]) and self._room[e] % count(other + leaving) == 0:
                        yield EXCHANGE, state.edited({d: kept, e: other + leaving})
        movable = {axis for have, n in zip(dims, right) for axis in have[n:]}
        while gained := towards_goal(movable):
            arriving = {axis for d, axes in gained.items() for axis in axes[len(dims[d]) :]}
            left = {d: _without_suffix(have, arriving) for d, have in enumerate(dims) if d not in gained}
            movable = {axis for d, kept in left.items() for axis in dims[d][len(kept) :]}
            if movable == arriving:
                yield EXCHANGE, state.edited(left | gained)
                break
        if relabelled := self._relabelled(state):
            yield PERMUTE, relabelled

    def _placements(self, state: MoveState, axes: Axes) -> Iterator[tuple[int, Axes]]:
        """Ways to append some of the axes to a dimension: a mesh axis, or just enough for the goal's tile count."""
        for run in by_mesh_axis(axes) if axes else ():
            idle_seen = set()
            for d, have in enumerate(state.dims):
                room, (missing, rest) = self._room[d] // count(have), divmod(self._goal_counts[d], count(have))
                if not have and not self._goal.dims[d]:
                    if room in idle_seen:
                        continue
                    idle_seen.add(room)
                for part in dict.fromkeys((dividing_prefix(run, room), () if rest else dividing_prefix(run, missing))):
                    if part:
                        yield d, part

    def _cuts(self, d: int, have: Axes, right: int) -> Iterator[int]:
        """Where a dimension's wrong suffix is worth cutting: not inside a run that the goal keeps together."""
        yield right
        for cut in range(right + 1, len(have)):
            major, minor = have[cut - 1], have[cut]
            together = self._follows.get(major) is minor or (
                major not in self._wanted and minor not in self._wanted and major.ref.name == minor.ref.name
            )
            if not together or len(have) <= 3 or count(have[:cut]) == self._goal_counts[d]:
                yield cut

    def _relabelled(self, state: MoveState) -> MoveState | None:
        """The layout with the same tile counts that agrees with the goal furthest."""
        counts = list(map(count, state.dims))
        dims = list(map(dividing_prefix, self._goal.dims, counts))
        if all(map(tuple.__eq__, dims, state.dims)):
            return None
        grid = self._wanted[0].grid.axes if self._wanted and self._wanted[0] not in self._spare else self._spare
        placed, own = set(sum(dims, state.partial)), filter(grid.__contains__, sum(state.dims, ()))
        pool = list(itertools.filterfalse(placed.__contains__, dict.fromkeys((*self._wanted, *own, *grid))))
        for d, n in enumerate(counts):
            rest, fillers = n // count(dims[d]), []
            if rest == 1:
                continue
            for axis in list(pool):
                if rest % axis.size == 0:
                    rest //= axis.size
                    fillers.append(axis)
                    pool.remove(axis)
            if rest > 1:
                return None
            dims[d] += tuple(sorted(fillers, key=self._wanted.__contains__))  # those that move on go last
        after = MoveState(tuple(dims), state.partial, state.tiles)
        return after if after != state and all(axis in grid for axis in state.partial) else None

    def _by_gathering(self) -> list[tuple[str, MoveState]]:
        """The plan that always exists, though it may hold a larger tile."""
        start, goal = self._start, self._goal
        reduced = start.edited({}, self._pending(start))
        common = state_of(tuple(map(common_prefix, start.dims, goal.dims)), reduced.partial)
        stages = (REDUCE, reduced), (GATHER, common), (SLICE, state_of(goal.dims, reduced.partial)), (MASK, goal)
        return [stage for stage, before in zip(stages, (start, *(s for _, s in stages))) if stage[1] != before]


def _without(axes: Axes, removed: Axes) -> Axes:
    return tuple([axis for axis in axes if axis not in removed]) if axes and removed else axes


def _without_suffix(axes: Axes, removable: set[Axis]) -> Axes:
    while axes and axes[-1] in removable:
        axes = axes[:-1]
    return axes
