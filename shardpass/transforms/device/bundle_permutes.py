"""Sends independent permutes, whatever their pairs, as one all_to_all: fewer launches for more bytes.

    %north = collective_permute %a; %south = collective_permute %b
    =>
    %rows = all_to_all (%a and %b, each in the row of its receiver)
    %north = dynamic_slice %rows, %sender_of_a; %south = dynamic_slice %rows, %sender_of_b

The buffer has a row for each member of the group. Permutes that never join the same two devices share its columns.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import repeat
from typing import NamedTuple

from shardpass.cost.simulation import Simulation
from shardpass.graph.cloning import clone
from shardpass.graph.ops import CONTROL_FLOW, Block, Op, Traffic, Value, blocks, is_pure
from shardpass.graph.types import INDEX
from shardpass.placement.devices import groups
from shardpass.placement.layout import Axes, count
from shardpass.spmd.builder import DeviceBuilder, DeviceContext
from shardpass.transforms.proposal import Proposal, Proposals

_PERMUTE = "stablehlo.collective_permute"
# Which permutes may go together: those of one grid, or only those along the same axes.
_KINSHIPS: tuple[Callable[[Axes], Hashable], ...] = (lambda axes: axes[0].grid, frozenset)


class _Route(NamedTuple):
    """By device, the member of its group that it sends to, and the one that it receives from."""

    op: Op
    receivers: dict[int, int]
    senders: dict[int, int]


def bundle_permutes(step: Simulation) -> Proposals[Simulation]:
    """Each block by itself."""
    context = DeviceContext(step.devices, step.target)
    for number, block in enumerate(_blocks(step.body)):
        permutes = list(filter(_is_permute, block.ops))
        if len(permutes) < 2 or all(len(together) < 2 for _, together in _rounds(block.ops)):
            continue
        before = step
        for kinship in _KINSHIPS[: len({frozenset(_axes(op)) for op in permutes})]:
            body = clone(before.body)
            twin = _blocks(body)[number]
            twin.ops, bundled = _bundled(twin.ops, kinship, context)
            if bundled:
                what = "sent independent permutes as one all_to_all"
                step = yield Proposal(before.with_body(body), what, permutes[0].loc)


def _blocks(body: Block) -> list[Block]:
    return blocks(body)[::-1]


def _is_permute(op: Op) -> bool:
    return op.name == _PERMUTE and bool(op.traffic and op.traffic.axes and op.result.type.size)


def _axes(op: Op) -> Axes:
    assert op.traffic is not None
    return op.traffic.axes


def _bundled(ops: list[Op], kinship: Callable[[Axes], Hashable], context: DeviceContext) -> tuple[list[Op], bool]:
    """New ops that make the same values, and whether any is a bundle."""
    done: list[Op] = []
    bundled = False
    for before, permutes in _rounds(ops):
        done += before
        kin: dict[Hashable, list[Op]] = {}
        for op in permutes:
            kin.setdefault((kinship(_axes(op)), op.result.type.element), []).append(op)
        for batch in kin.values():
            merged = _merged(batch, context) if len(batch) > 1 else None
            done += merged or batch
            bundled |= merged is not None
    return done, bundled


def _rounds(ops: list[Op]) -> list[tuple[list[Op], list[Op]]]:
    """Independent permutes, each time with the other ops that go before them. None passes an effect or control flow."""
    rounds: defaultdict[int, tuple[list[Op], list[Op]]] = defaultdict(lambda: ([], []))
    ends: dict[int, int] = {}  # where the last permute of each round stands
    waits: dict[Value, int] = {}  # for how many rounds
    others, fence = list[tuple[int, int, Op]](), 0
    for index, op in enumerate(ops):
        if op.name in CONTROL_FLOW or not is_pure(op):
            fence = len(ends)
        number = max([fence, *map(waits.get, op.operands, repeat(0))])
        if _is_permute(op):
            rounds[number][1].append(op)
            ends[number], number = index, number + 1
        else:
            others.append((index, number, op))
        waits.update(zip(op.results, repeat(number)))
    for index, number, op in others:  # no op moves ahead of a round that stood before it
        while ends.get(number, index) < index:
            number += 1
        rounds[number][0].append(op)
    return list(rounds.values())


def _merged(batch: Sequence[Op], context: DeviceContext) -> list[Op] | None:
    """None if the permutes leave the groups of their axes, or the target takes no one collective over those."""
    axes = tuple(sorted({axis for op in batch for axis in _axes(op)}))
    grid, rows = axes[0].grid, count(axes)
    if (
        any(axis.grid is not grid for axis in axes)
        or len(context.target.spans(axes)) > 1
        or not context.target.is_wired(axes)
    ):
        return None
    places = {device: (g, member) for g, group in enumerate(groups(axes)) for member, device in enumerate(group)}
    routes = []
    for op in batch:
        pairs = list(_pairs(op))
        if any(places[sender][0] != places[receiver][0] for sender, receiver in pairs):
            return None
        routes.append(_Route(op, {s: places[r][1] for s, r in pairs}, {r: places[s][1] for s, r in pairs}))

    b = DeviceBuilder(context)
    b.loc = batch[0].loc

    def own(members: dict[int, int], absent: int | None) -> Value:
        return b.like(b.lookup(grid.axes, [members.get(device, absent) for device in grid.order]), INDEX)

    lanes, columns = _lanes(routes), []
    for lane in lanes:
        type = lane[0].op.result.type.with_shape((rows, max(route.op.result.type.size for route in lane)))
        column = b.constant(0, type)
        for op, receivers, _ in lane:
            flat = b.window(b.reshape(op.operands[0], (op.result.type.size,)), 0, 0, type.shape[1])
            addressed = b.compare("EQ", b.positions((), rows), own(receivers, -1))
            column = b.where(addressed, 0, b.broadcast(flat, type.shape, (1,)), column)
        columns.append(column)
    buffer = b.all_to_all(b.concatenate(columns, 1), 0, 0, axes)
    b.ops[-1].traffic = Traffic(axes, tuple(reason for op in batch if op.traffic for reason in op.traffic.reasons))

    start = 0
    for lane, column in zip(lanes, columns):
        for op, _, senders in lane:
            type = op.result.type
            row = b.dynamic_slice(buffer, {0: own(senders, None), 1: b.constant(start)}, (1, type.size))
            if len(senders) < len(places):  # whoever is no receiver gets zeros
                row = b.select(b.compare("GE", own(senders, -1), 0), row, 0)
            b.ops.append(Op("stablehlo.reshape", [row], (), loc=op.loc).making(op.results))
        start += column.shape[1]
    return b.ops


def _pairs(op: Op) -> Iterator[tuple[int, int]]:
    ends = op.attrs.ints("source_target_pairs")
    return zip(ends[::2], ends[1::2])


def _lanes(routes: Sequence[_Route]) -> list[list[_Route]]:
    """Largest first, each into the first lane in which none of its senders has the same receiver already."""
    lanes: list[list[_Route]] = []
    for route in sorted(routes, key=lambda each: -each.op.result.type.size):
        links = route.receivers.items()
        if lane := next((own for own in lanes if all(links.isdisjoint(r.receivers.items()) for r in own)), None):
            lane.append(route)
        else:
            lanes.append([route])
    return lanes
