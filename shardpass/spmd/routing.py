"""The axes that a collective crosses, and the hops that a permute takes where each must keep to one mesh axis."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shardpass.graph.exchange import group_attributes, partners
from shardpass.graph.ops import Op
from shardpass.placement.devices import by_mesh_axis, coordinates, groups
from shardpass.placement.layout import Axes, Grid, count
from shardpass.target.target import Target

Pair = tuple[int, int]


class Direction(NamedTuple):
    """A mesh axis, as a digit of a device's position."""

    stride: int
    size: int

    def coordinate(self, position: int) -> int:
        return position // self.stride % self.size

    def moved(self, position: int, coordinate: int) -> int:
        return position + (coordinate - self.coordinate(position)) * self.stride


def permute_steps(pairs: list[Pair], axes: Axes, target: Target) -> list[tuple[Axes, list[Pair]]]:
    """The permutes of devices that the target needs for one, each with the axes that it crosses."""
    if not (target.per_axis_collectives and pairs and axes):
        return [(axes, pairs)]
    grid = axes[0].grid
    spans = {Direction(span[-1].stride, count(span)): span for span in by_mesh_axis(grid.axes)}
    routed = hops([(grid.positions[s], grid.positions[r]) for s, r in pairs], list(spans))
    return [(spans[direction], [(grid.order[s], grid.order[r]) for s, r in hop]) for direction, hop in routed]


def permute_price(operand_bytes: float, axes: Axes, pairs: Callable[[], list[Pair]], target: Target) -> float:
    """The pairs are worked out only if the price depends on them."""
    if axes and not target.has("collective_permute"):  # a gather stands in for each hop
        spans = [span for _, hop in permute_steps(pairs(), axes, target) if (span := axes_between(hop, axes[0].grid))]
    else:
        spans = [span for span, _ in permute_steps(pairs(), axes, target)] if target.per_axis_collectives else [axes]
    return sum(target.collective_price("collective_permute", operand_bytes, span) for span in spans)


def axes_between(pairs: Sequence[Pair], grid: Grid) -> Axes:
    """Those on which some sender differs from its receiver."""
    places = [(grid.positions[sender], grid.positions[receiver]) for sender, receiver in pairs]
    return tuple(a for a in grid.axes if any((p // a.stride - q // a.stride) % a.size for p, q in places))


def in_groups(pairs: Sequence[Pair], axes: Axes) -> list[Pair]:
    """The pairs of devices, from pairs of coordinates on the axes."""
    return [(group[sender], group[receiver]) for group in groups(axes) for sender, receiver in pairs]


def between_layouts(source: Axes, target: Axes, fixed: Axes) -> list[Pair]:
    """Who sends to whom, between layouts with equal tile counts. A device that has its tile keeps it."""
    devices = len(source[0].grid.order)
    has, wants = coordinates(source + fixed, devices), coordinates(target + fixed, devices)
    senders = defaultdict(list)
    for device in reversed(range(devices)):
        if has[device] != wants[device]:
            senders[has[device]].append(device)
    return [(device if has[device] == tile else senders[tile].pop(), device) for device, tile in enumerate(wants)]


def hops(pairs: Sequence[Pair], directions: Sequence[Direction]) -> list[tuple[Direction, list[Pair]]]:
    """Permutes of positions that together carry each sender's tile to its receiver. Whoever waits sends to itself.

    One hop for each axis is enough if no two tiles meet on the way. Otherwise, as in a Benes network, a first hop
    spreads them out, which makes at most 2n - 1 hops for n axes.
    """
    crossed = [each for each in directions if any(each.coordinate(s) != each.coordinate(r) for s, r in pairs)]
    if len(crossed) <= 1:
        return [(each, list(pairs)) for each in crossed or directions[:1]]
    senders, receivers = zip(*pairs)
    for first in crossed:
        stops = [first.moved(s, first.coordinate(r)) for s, r in pairs]
        if len(set(stops)) == len(stops):
            return [(first, list(zip(senders, stops))), *hops(list(zip(stops, receivers)), crossed)]
    first = crossed[0]
    lanes = _edge_colours([(first.moved(s, 0), first.moved(r, 0)) for s, r in pairs])
    starts, ends = (list(map(first.moved, side, lanes)) for side in (senders, receivers))
    middle = hops(list(zip(starts, ends)), crossed)
    return [(first, list(zip(senders, starts))), *middle, (first, list(zip(ends, receivers)))]


def _edge_colours(edges: Sequence[Pair]) -> list[int]:
    """Colours, fewer than the highest degree, that differ on all edges which meet in a bipartite multigraph."""
    colours = [0] * len(edges)
    at: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)  # by side and vertex, the edge of each colour

    def paint(edge: int, colour: int) -> None:
        colours[edge] = colour
        for end in enumerate(edges[edge]):
            at[end][colour] = edge

    for edge, ends in enumerate(edges):
        wanted, spare = (min(set(range(len(at[end]) + 1)) - set(at[end])) for end in enumerate(ends))
        # Swapping the two colours along their path from the far end frees the wanted one there.
        path, side, vertex, colour = [], 1, ends[1], wanted
        while (step := at[side, vertex].get(colour)) is not None:
            path.append(step)
            side, vertex, colour = 1 - side, edges[step][1 - side], wanted + spare - colour
        for step in path:
            for end in enumerate(edges[step]):
                del at[end][colours[step]]
        for step in path:
            paint(step, wanted + spare - colours[step])
        paint(edge, wanted)
    return colours


def crossed_axes(op: Op, grid: Grid) -> Axes:
    """The axes on which the partners of a collective differ: those of its manual region, or else those of `grid`."""
    if op.traffic:
        return op.traffic.axes
    attrs = group_attributes(op)
    if attrs.field("channel_handle", "handle") <= (0,) and "channel_id" not in attrs:
        return ()  # it connects replicas
    grid = op.manual[0].grid if op.manual else grid
    lists_replicas = op.name.endswith(("gather", "reduce", "scatter")) and "use_global_device_ids" not in op.attrs
    if lists_replicas or not (rows := partners(attrs)):
        return grid.axes
    size = len(grid.order)
    return axes_between([(each % size, row[0] % size) for row in rows for each in row], grid)
