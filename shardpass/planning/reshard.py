"""Plans a change of layout, uneven tiles included, and the tree of changes that serves all users of a value."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from shardpass.cost import CostModel
from shardpass.devices import Devices, Grid, coordinates
from shardpass.graph.types import Type
from shardpass.layout import Axes, Layout, Shape, count, tile_size
from shardpass.planning.moves import MoveSearch, State, price_of
from shardpass.planning.shift import launch_length, plan_rounds, total_length

# Changes how far each dimension is padded: locally where it is whole, by a shift where it is split.
RESIZE = "resize"
# Makes the tile of a tensor without elements.
EMPTY = "empty"

# Below this many bytes, a tile that outgrows both ends matters less than a launch.
_SMALL = 4096


class Step(NamedTuple):
    """`padded` is the global shape, padding included, after the step."""

    kind: str
    source: Layout
    target: Layout
    padded: Shape


class Plan(NamedTuple):
    steps: tuple[Step, ...] = ()
    price: float = 0.0

    def then(self, other: Plan) -> Plan:
        return Plan(self.steps + other.steps, self.price + other.price)


class Routes(NamedTuple):
    """For each wanted layout, the layout that it is made from."""

    parents: Mapping[Layout, Layout]
    price: float


class ReshardPlanner:
    """`manual` always names the axes that a plan must leave alone."""

    def __init__(self, devices: Devices, model: CostModel) -> None:
        self._devices, self._model = devices, model
        self._plans: dict[tuple[object, ...], Plan] = {}
        self._moves: dict[tuple[object, ...], list[tuple[str, State]]] = {}
        self._routes: dict[tuple[object, ...], Routes] = {}

    def routes(self, type: Type, source: Layout, wanted: frozenset[Layout], manual: Axes = ()) -> Routes:
        """The cheapest found way to have a value in all of the wanted layouts, each made from one at hand."""
        key = type, source, wanted, manual
        found = self._routes.get(key)
        if found is None:
            targets = sorted(wanted - {source}, key=lambda layout: layout.order)
            found = self._grow(type, source, targets, manual, nearest_first=False)
            if len(targets) > 1:
                other = self._grow(type, source, targets, manual, nearest_first=True)
                found = other if other.price <= found.price else found
            self._routes[key] = found
        return found

    def _grow(self, type: Type, source: Layout, targets: list[Layout], manual: Axes, nearest_first: bool) -> Routes:
        """Prim's algorithm; or else largest tiles first, from which the smaller ones may be sliced."""
        parents: dict[Layout, Layout] = {}
        total, remaining = 0.0, list(targets)
        while remaining:
            edges = (
                (old, new) for new in (remaining if nearest_first else remaining[:1]) for old in (source, *parents)
            )
            old, new = min(edges, key=lambda edge: self.plan(type, edge[0], edge[1], manual).price)
            total += self.plan(type, old, new, manual).price
            parents[new] = old
            remaining.remove(new)
        return Routes(parents, total)

    def plan(self, type: Type, source: Layout, target: Layout, manual: Axes = ()) -> Plan:
        key = type, source, target, manual
        found = self._plans.get(key)
        if found is None:
            found = self._plans[key] = self._plan(type, source, target, manual)
        return found

    def _plan(self, type: Type, source: Layout, target: Layout, manual: Axes) -> Plan:
        if source is target or type.opaque:
            return Plan()
        if not type.size:
            return Plan((Step(EMPTY, source, target, _padded(type.shape, target)),))
        if source.axes and target.axes and source.axes[0].grid is not target.axes[0].grid:
            if alike := self._on_grid(source, target.axes[0].grid):
                return self.plan(type, alike, target, manual)
            if alike := self._on_grid(target, source.axes[0].grid):
                return self.plan(type, source, alike, manual)
        if source.partial and target.partial and source.combiner != target.combiner:
            return self._via(type, source, target.reduced(), target, manual)

        # Ceilings do not nest, so the collectives work on a padded shape that both layouts split evenly.
        first, last = _padded(type.shape, source), _padded(type.shape, target)
        tiles = [math.lcm(count(old), count(new)) for old, new in zip(source.dims, target.dims)]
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
            own = coordinates((axis,), self._devices.size)
            twin = next((other for other in grid.axes if coordinates((other,), len(own)) == own), None)
            if twin is None:
                return None
            twins[axis] = twin
        dims = (tuple(twins[axis] for axis in axes) for axes in layout.dims)
        return Layout(dims, [twins[axis] for axis in layout.partial], layout.combiner)

    def _via(self, type: Type, source: Layout, middle: Layout, target: Layout, manual: Axes) -> Plan:
        return self.plan(type, source, middle, manual).then(self.plan(type, middle, target, manual))

    def _resize(self, type: Type, layout: Layout, before: Shape, after: Shape) -> Plan:
        """One step for each dimension whose padding changes."""
        plan, shape = Plan(), list(before)
        for d, (axes, size) in enumerate(zip(layout.dims, type.shape)):
            if before[d] != after[d]:
                old, new = before[d] // count(axes), after[d] // count(axes)
                needs = [[(j * new, min(size, (j + 1) * new))] for j in range(count(axes))]
                row = type.with_shape(shape).local(layout).with_dim(d, 1).bytes
                rounds = plan_rounds(needs, size, old, launch_length(self._model, row, axes))
                moved = row * total_length(rounds)
                shape[d] = after[d]
                step = Step(RESIZE, layout, layout, tuple(shape))
                plan = plan.then(Plan((step,), self._model.price(moved, axes, len(rounds))))
        return plan

    def _even(self, type: Type, source: Layout, target: Layout, manual: Axes) -> Plan:
        """Problems share a search if they differ only in the order of dimensions, in idle ones, or a little in size."""
        rooms = [math.gcd(size, self._devices.size) for size in type.shape]
        busy = [d for d, (old, new) in enumerate(zip(source.dims, target.dims)) if old or new]
        idle = [d for d in range(type.rank) if d not in busy]
        order = sorted(busy, key=lambda d: (source.dims[d], target.dims[d]))
        if idle and source.partial:  # a sum may be scattered over any dimension
            order.append(max(idle, key=rooms.__getitem__))
        start, goal = (State(tuple(each.dims[d] for d in order), each.partial) for each in (source, target))
        room = tuple(rooms[d] for d in order)
        rough_size = 16.0 ** (min(type.bytes, self._model.launches_vanish_at).bit_length() // 4)
        key = start, goal, room, manual, rough_size
        if key not in self._moves:
            spare = self._devices.free_axes(manual, (*source.axes, *source.partial, *target.axes))
            self._moves[key] = MoveSearch(start, goal, room, spare).run(rough_size, self._model)
        steps, price, before, dims = [], 0.0, source, list(source.dims)
        for kind, state in self._moves[key]:
            for d, axes in zip(order, state.dims):
                dims[d] = axes
            after = Layout(dims, state.partial, target.combiner if target.partial else source.combiner)
            steps.append(Step(kind, before, after, type.shape))
            price += price_of(kind, before, after, type.bytes, self._model)
            before = after
        return Plan(tuple(steps), price)


def _padded(shape: Shape, layout: Layout) -> Shape:
    return tuple(tile_size(size, axes) * count(axes) for size, axes in zip(shape, layout.dims))
