"""Fits the collectives that the program came with to the back end. Those that shardpass adds are made to fit.

%y = all_to_all %x    // the target has none
=>
%y = dynamic_slice (all_gather %x), %own_piece
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress

from shardpass.analysis.constants import combiner_of
from shardpass.errors import ShardpassError
from shardpass.graph.builder import Builder
from shardpass.graph.exchange import DIMENSIONS, Exchange
from shardpass.graph.ops import COLLECTIVES, Op, Value
from shardpass.placement.devices import groups
from shardpass.placement.layout import Axes, count
from shardpass.spmd.builder import DeviceBuilder, DeviceContext, record
from shardpass.spmd.routing import crossed_axes
from shardpass.spmd.substitutes import LackingError, Substitutes


def fitted(context: DeviceContext, b: Builder, op: Op) -> Sequence[Value] | None:
    kind, devices, has = op.name.removeprefix("stablehlo."), context.devices, context.target.capabilities
    if op.name not in COLLECTIVES or kind not in DIMENSIONS:
        return None
    body = op.regions[0] if op.regions else None
    reduction = None if body is None else combiner_of(body) or ""
    spans = _spans(context, op)
    native = kind in has.collectives and has.carrier(op.result.type, reduction) is op.result.type
    if len(spans) <= 1 and not has.limits_collectives:
        return None
    if len(spans) <= 1 and native and len(op.operands) == 1 and not has.wiring.limits_groups:
        return None
    exchange = Exchange.of(kind, op.attrs, reduction, devices.replicas, devices.size)
    is_joined = kind == "collective_permute" or has.wiring.joins(exchange.groups, devices.size)
    if is_joined and not context.target.per_axis_collectives:
        spans = []
    if len(spans) <= 1 and native and len(op.operands) == 1 and is_joined:
        return None
    values = [b.convert(value, result.type.element) for value, result in zip(op.operands, op.results)]
    try:
        if len(spans) > 1:
            with suppress(*[] if context.target.per_axis_collectives else [LackingError]):  # any groups take permutes
                return [_axis_by_axis(context, b, exchange, spans, value) for value in values]
        return [Substitutes(b, devices, has).run(exchange, value, body) for value in values]
    except LackingError as lacking:
        raise ShardpassError(f"{op.title} cannot be expressed: the target has no {lacking.message}") from None


def _spans(context: DeviceContext, op: Op) -> list[Axes]:
    """On the first mesh, unless the op must be cut there and crosses less of another, for which it was then written."""
    if op.traffic or not context.target.cuts_collectives:
        return []
    crossed = [crossed_axes(op, grid) for grid in context.devices.grids]
    spans = context.target.spans(crossed[0])
    return spans if len(spans) <= 1 else context.target.spans(min(crossed, key=count))


def _axis_by_axis(context: DeviceContext, b: Builder, exchange: Exchange, spans: list[Axes], value: Value) -> Value:
    own = {row for row in exchange.groups if max(row) < context.devices.size}
    if len(own) * context.devices.replicas != len(exchange.groups) or exchange.reduction == "":
        raise LackingError("collectives across several mesh axes")
    cut, joined, reduction = exchange.split_dimension or 0, exchange.concat_dimension or 0, exchange.reduction or ""

    def build(inner: DeviceBuilder, tile: Value) -> list[Value]:
        if exchange.kind == "collective_permute":
            return [inner.permute_devices(tile, sorted((s, r) for s, r in own), sum(spans, ()))]
        arranged: Callable[[Sequence[int]], list[int]] = sorted if exchange.kind == "all_reduce" else list
        orders = (sum(order, ()) for order in itertools.permutations(spans))
        axes = next((a for a in orders if sorted(map(arranged, groups(a))) == sorted(map(arranged, own))), None)
        match exchange.kind if axes else None:
            case "all_gather":
                return [inner.all_gather(tile, joined, axes or ())]
            case "all_reduce":
                return [inner.all_reduce(tile, axes or (), reduction)]
            case "reduce_scatter":
                return [inner.reduce_scatter(tile, cut, axes or (), reduction)]
            case "all_to_all":
                return [inner.all_to_all(tile, cut, joined, axes or ())]
        raise LackingError("collectives across several mesh axes, and these groups are not whole axes")

    first = len(b.ops)
    (result,) = b.inline(record(context, (), [value.type], build), [value])
    for made in b.ops[first:]:
        made.traffic = None  # it is still the program's own
    return result
