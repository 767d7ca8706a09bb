"""Plans a change of layout, uneven tiles included, and the tree of changes that serves all users of a value."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping
from typing import NamedTuple

from shardpass.graph.types import Type
from shardpass.placement.devices import Devices, coordinates
from shardpass.placement.layout import Axes, Grid, Layout, Shape, common_prefix, count
from shardpass.spmd.moves import MoveSearch, MoveState, price_of, state_of
from shardpass.spmd.routing import in_groups, permute_price
from shardpass.spmd.shift_planner import launch_length, plan_rounds
from shardpass.target.target import Target

# Changes how far each dimension is padded: locally where it is whole, by a shift where it is split.
RESIZE = "resize"
# Makes the tile of a tensor without elements.
EMPTY = "empty"

# Below this many bytes, a tile that outgrows both ends matters less than a launch.
_SMALL = 4096
# A multiple of its lower bound. On hosts of GPUs, three plans in four cost less.
_ABOVE_LEAST = 4
_FEW_DEVICES = 16  # among so many, a plan is found about as quickly as it is guessed


class ReshardStep(NamedTuple):
    """`padded` is the global shape, padding included, after the step.

    A collective over several dimensions takes their axes in the `order` of those dimensions.
    """

    kind: str
    source: Layout
    target: Layout
    padded: Shape
    order: tuple[int, ...] = ()


class ReshardPlan(NamedTuple):
    steps: tuple[ReshardStep, ...] = ()
    price: float = 0.0

    def then(self, other: ReshardPlan) -> ReshardPlan:
        return ReshardPlan(self.steps + other.steps, self.price + other.price)


class Routes(NamedTuple):
    """For each wanted layout, the layout that it is made from."""

    parents: Mapping[Layout, Layout]
    price: float


class _Moves(NamedTuple):
    """Moves between two layouts that split a tensor evenly."""

    start: MoveState
    moves: list[tuple[str, MoveState]]
    target: Target

    def price(self, size: int) -> float:
        befores = (self.start, *(state for _, state in self.moves))
        return sum(
            price_of(kind, before, after, size, self.target) for before, (kind, after) in zip(befores, self.moves)
        )


class ReshardPlanner:
    """`manual` always names the axes that a plan must leave alone."""

    def __init__(self, devices: Devices, target: Target) -> None:
        self.devices, self._target = devices, target
        self._plans: dict[tuple[object, ...], ReshardPlan] = {}
        self._prices: dict[tuple[object, ...], float] = {}
        self._searched: dict[tuple[object, ...], _Moves] = {}
        self._routes: dict[tuple[object, ...], Routes] = {}

    @functools.cached_property
    def hopeful(self) -> ReshardPlanner:
        """One that guesses its prices where plans take long to find, and seldom too high."""
        return _HopefulPlanner(self) if self.devices.size > _FEW_DEVICES else self

    @property
    def entries(self) -> int:
        """How much it remembers."""
        return sum(
            len(each._plans) + len(each._prices) + len(each._searched) + len(each._routes)
            for each in {self, self.hopeful}
        )

    def routes(self, type: Type, source: Layout, wanted: frozenset[Layout], manual: Axes = ()) -> Routes:
        """The cheapest found way to have a value in all of the wanted layouts, each made from one at hand."""
        others = wanted - {source}
        key = type, source, others, manual
        found = self._routes.get(key)
        if found is None:
            targets = sorted(others, key=lambda layout: layout.order)
            orders = (True, False) if len(targets) > 1 else (True,)
            grown = (self._grow(type, source, targets, manual, nearest_first) for nearest_first in orders)
            found = self._routes[key] = min(grown, key=lambda routes: routes.price)
        return found

    def _grow(self, type: Type, source: Layout, targets: list[Layout], manual: Axes, nearest_first: bool) -> Routes:
        """Prim's algorithm; or else largest tiles first, from which the smaller ones may be sliced."""
        parents: dict[Layout, Layout] = {}
        total, remaining = 0.0, list(targets)
        while remaining:
            choices = remaining if nearest_first else remaining[:1]
            edges = [(self.price(type, old, new, manual), old, new) for new in choices for old in (source, *parents)]
            price, old, new = min(edges, key=operator.itemgetter(0))
            total += price
            parents[new] = old
            remaining.remove(new)
        return Routes(parents, total)

    def price(self, type: Type, source: Layout, target: Layout, manual: Axes = ()) -> float:
        """The price of `plan`. Most plans are priced and never emitted, so plain ones are not spelled out."""
        if source is target:
            return 0.0
        key = type, source, target, manual
        found = self._prices.get(key)
        if found is None:
            if _is_plain(type, source, target):
                found = self._moves(type, source, target, manual)[1].price(self._carried(type))
            else:
                found = self.plan(type, source, target, manual).price
            self._prices[key] = found
        return found

    def plan(self, type: Type, source: Layout, target: Layout, manual: Axes = ()) -> ReshardPlan:
        key = type, source, target, manual
        found = self._plans.get(key)
        if found is None:
            found = self._plans[key] = self._plan(type, source, target, manual)
        return found

    def _plan(self, type: Type, source: Layout, target: Layout, manual: Axes) -> ReshardPlan:
        if source is target or type.opaque:
            return ReshardPlan()
        if not type.size:
            return ReshardPlan((ReshardStep(EMPTY, source, target, _padded(type.shape, target)),))
        if _on_two_grids(source, target):
            if alike := self._on_grid(source, target.axes[0].grid):
                return self.plan(type, alike, target, manual)
            if alike := self._on_grid(target, source.axes[0].grid):
                return self.plan(type, source, alike, manual)
        # Terms of one reduction are no use to another, and not every type has an element that an extremum ignores.
        unfit = (source.partial and source.combiner != target.combiner) or (
            target.combiner != "add" and type.identity(target.combiner) is None
        )
        if target.partial and unfit and source is not target.reduced():
            return self._via(type, source, target.reduced(), target, manual)

        # Ceilings do not nest, so the collectives work on a padded shape that both layouts split evenly.
        first, last = _padded(type.shape, source), _padded(type.shape, target)
        tiles = map(math.lcm, source.counts, target.counts)
        padded = tuple(-(-size // n) * n for size, n in zip(type.shape, tiles))
        plan = self._resize(type, source, first, padded)
        plan = plan.then(self._even(type.with_shape(padded), source, target, manual))
        plan = plan.then(self._resize(type, target, padded, last))

        for d, (old, new) in enumerate(zip(source.dims, target.dims)):
            if old and new and first[d] != last[d]:  # made whole on the way, the dimension needs no shift
                for middle in (source.with_dim(d, ()), target.with_dim(d, ())):
                    if middle.tiles >= min(source.tiles, target.tiles) or type.local(middle).bytes <= _SMALL:
                        other = self._via(type, source, middle, target, manual)
                        plan = other if other.price < plan.price else plan
                break
        return plan

    def _on_grid(self, layout: Layout, grid: Grid) -> Layout | None:
        """The same placement in the axes of another grid, if that has them: device orders may differ only in part."""
        twins = {}
        for axis in (*layout.axes, *layout.partial):
            own = coordinates((axis,), self.devices.size)
            twin = next((other for other in grid.axes if coordinates((other,), len(own)) == own), None)
            if twin is None:
                return None
            twins[axis] = twin
        dims = (tuple(twins[axis] for axis in axes) for axes in layout.dims)
        return Layout(dims, [twins[axis] for axis in layout.partial], layout.combiner)

    def _via(self, type: Type, source: Layout, middle: Layout, target: Layout, manual: Axes) -> ReshardPlan:
        return self.plan(type, source, middle, manual).then(self.plan(type, middle, target, manual))

    def _resize(self, type: Type, layout: Layout, before: Shape, after: Shape) -> ReshardPlan:
        """One step for each dimension whose padding changes."""
        plan, shape = ReshardPlan(), list(before)
        for d, (axes, size) in enumerate(zip(layout.dims, type.shape)):
            if before[d] != after[d]:
                old, new = before[d] // count(axes), after[d] // count(axes)
                needs = [[(j * new, min(size, (j + 1) * new))] for j in range(count(axes))]
                row = type.with_shape(shape).local(layout).with_dim(d, 1).bytes
                rounds = plan_rounds(needs, size, old, launch_length(self._target, row, axes))
                pairs = (functools.partial(in_groups, [m[:2] for m in each.messages], axes) for each in rounds)
                price = sum(
                    permute_price(row * each.length, axes, own, self._target) for each, own in zip(rounds, pairs)
                )
                shape[d] = after[d]
                step = ReshardStep(RESIZE, layout, layout, tuple(shape))
                plan = plan.then(ReshardPlan((step,), price))
        return plan

    def _even(self, type: Type, source: Layout, target: Layout, manual: Axes) -> ReshardPlan:
        order, found = self._moves(type, source, target, manual)
        steps, before, dims = [], source, list(source.dims)
        # Once a collective is cut by mesh axis, its price depends on the order, so the priced one must be kept.
        emitted = order if self._target.cuts_collectives else tuple(sorted(order))
        for kind, state in found.moves:
            for d, axes in zip(order, state.dims):
                dims[d] = axes
            after = Layout(dims, state.partial, target.combiner if target.partial else source.combiner)
            steps.append(ReshardStep(kind, before, after, type.shape, emitted))
            before = after
        return ReshardPlan(tuple(steps), found.price(self._carried(type)))

    def _carried(self, type: Type) -> int:
        """The bytes of a tensor in the type that the back end's collectives take."""
        return (self._target.capabilities.carrier(type) or type).bytes

    def _moves(self, type: Type, source: Layout, target: Layout, manual: Axes) -> tuple[tuple[int, ...], _Moves]:
        """The dimensions that take part, and the moves among them.

        Problems share a search if they differ only in the order of dimensions, in idle ones, or a little in size.
        """
        size = self.devices.size
        ends = list(zip(source.dims, target.dims, range(type.rank)))
        busy = sorted([end for end in ends if end[0] or end[1]])
        if source.partial and len(busy) < len(ends):  # a sum may be scattered over any dimension
            idle = [end for end in ends if not end[0] and not end[1]]
            busy.append(max(idle, key=lambda end: math.gcd(type.shape[end[2]], size)))
        old, new, order = zip(*busy) if busy else ((), (), ())
        room = tuple([math.gcd(type.shape[d], size) for d in order])
        rough_size = 16.0 ** (min(type.bytes, self._target.launches_vanish_at).bit_length() // 4)
        prices = self._target.reducing(type, source.combiner) if source.partial else self._target
        key = old, source.partial, new, target.partial, room, manual, rough_size, prices
        found = self._searched.get(key)
        if found is None:
            start = state_of(old, source.partial)
            spare = self.devices.free_axes(manual, source.axes + source.partial + target.axes)
            moves = MoveSearch(start, state_of(new, target.partial), room, spare).run(rough_size, prices)
            found = self._searched[key] = _Moves(start, moves, prices)
        return order, found


class RoughPlanner(ReshardPlanner):
    """Prices a reshard as one collective of each kind, without searching for a plan. Most plans are just that."""

    def price(self, type: Type, source: Layout, target: Layout, manual: Axes = ()) -> float:
        lost = [axis for old, new in zip(source.dims, target.dims) for axis in old[len(common_prefix(old, new)) :]]
        summed = [axis for axis in source.partial if axis not in target.partial]
        steps = {
            "reduce_scatter": tuple(axis for axis in summed if axis in target.axes),
            "all_reduce": tuple(axis for axis in summed if axis not in target.axes),
            "all_to_all": tuple(axis for axis in lost if axis in target.axes),
            "all_gather": tuple(axis for axis in lost if axis not in target.axes),
        }
        total, size = 0.0, type.local(source).bytes / count(a for a in target.axes if a not in (*source.axes, *summed))
        for kind, axes in steps.items():
            total += self._target.collective_price(kind, size, axes) if axes else 0.0
            size /= count(axes) if kind == "reduce_scatter" else 1
        return total


class _HopefulPlanner(RoughPlanner):
    """A real plan may be far cheaper than the rough one, as when it lets idle devices share a slow link."""

    def __init__(self, exact: ReshardPlanner) -> None:
        super().__init__(exact.devices, exact._target)
        self._exact = exact

    def price(self, type: Type, source: Layout, target: Layout, manual: Axes = ()) -> float:
        key = type, source, target, manual
        found = self._prices.get(key)
        if found is None:
            if source is target or target.partial or not _is_plain(type, source, target):
                return self._exact.price(type, source, target, manual)
            spare = self.devices.free_axes(manual, source.axes + source.partial + target.axes)
            moves = MoveSearch(state_of(source.dims, source.partial), state_of(target.dims, ()), (), spare)
            least = moves.least_price(type.bytes, self._target)
            found = self._prices[key] = min(super().price(type, source, target), _ABOVE_LEAST * least)
        return found


def _on_two_grids(source: Layout, target: Layout) -> bool:
    return bool(source.axes and target.axes and source.axes[0].grid is not target.axes[0].grid)


def _is_plain(type: Type, source: Layout, target: Layout) -> bool:
    """Whether the moves between even tiles are all that it takes."""
    is_simple = type.size and not type.opaque and source.combiner == target.combiner
    is_even = _divides(source, type.shape) and _divides(target, type.shape)
    return bool(is_simple) and is_even and not _on_two_grids(source, target)


def _divides(layout: Layout, shape: Shape) -> bool:
    return not any(map(operator.mod, shape, layout.counts))


def _padded(shape: Shape, layout: Layout) -> Shape:
    return tuple(map(operator.mul, layout.local_shape(shape), layout.counts))
