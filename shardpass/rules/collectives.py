"""Collectives that the program already has: those of manual regions, and those between replicas."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from shardpass.graph.exchange import Exchange, as_rows
from shardpass.graph.ops import Op, Value
from shardpass.graph.types import INDEX
from shardpass.rules.registry import replicated, rule
from shardpass.rules.rule import Dim, Flow, Parallel, Rule, Site
from shardpass.spmd.routing import crossed_axes

_OWN_DIMENSIONS = ("all_gather_dim", "scatter_dimension", "split_dimension", "concat_dimension")


@rule("all_gather", "all_reduce", "all_to_all", "reduce_scatter", "collective_permute", "collective_broadcast")
@rule("collective_reduce", "cross-replica-sum")
def collective(op: Op) -> Rule:
    """Dimensions that it does not touch may be split by axes that it does not cross."""
    split = across_other_axes(op) if _keeps_to_manual_axes(op) else None
    return replace(split or replicated(op), lower=_among_seats, sends=bool(split and op.manual))


def _among_seats(site: Site) -> Sequence[Value]:
    attrs, seats = site.op.attrs, site.b.context.devices.seats
    if not seats:
        return site.same()
    exchange = Exchange.of(site.op.name.partition(".")[2], attrs, None, 1, len(seats))
    moved = exchange._replace(groups=as_rows(map(seats.__getitem__, row) for row in exchange.groups)).attrs(
        1, len(seats)
    )
    return site.b.emit(site.op.name, site.operands, site.types, moved or attrs, site.op.regions)


@rule("partition_id")
def partition_id(op: Op) -> Rule:
    """The number of the device whose work this one does."""

    def lower(site: Site) -> Sequence[Value]:
        b, devices = site.b, site.b.context.devices
        if not devices.seats:
            return site.same()
        named = {working: device for device, working in enumerate(devices.seats)}
        grid = devices.grids[0]
        return [b.convert(b.like(b.lookup(grid.axes, [named[each] for each in grid.order]), INDEX), "ui32")]

    return Rule([], [()], lower=lower)


def across_other_axes(op: Op) -> Rule | None:
    if len(op.operands) != 1:
        return None
    touched = {op.attrs.integer(name) for name in _OWN_DIMENSIONS if name in op.attrs}
    dims: list[Dim] = [None if d in touched else Parallel(size) for d, size in enumerate(op.result.shape)]
    return Rule([dims], [dims], flow=Flow.NORMAL if touched else Flow.FIRST)


def _keeps_to_manual_axes(op: Op) -> bool:
    """Whether all devices that it connects have the same coordinates on the other axes."""
    if not op.manual:
        return op.attrs.field("channel_handle", "handle") <= (0,)  # it connects replicas
    return set(crossed_axes(op, op.manual[0].grid)) <= set(op.manual)
