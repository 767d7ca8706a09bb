"""Merges small collectives of one kind into one, on a flat buffer, which every back end takes.

    %p = all_reduce %a; %q = all_reduce %b
    =>
    %both = all_reduce (concatenate %a, %b); %p = slice %both; %q = slice %both

An op's *depth* is the most collectives on any path to it. Collectives of one depth cannot depend on one another,
and merging them cannot make a cycle.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from shardpass.cost.simulation import Simulation
from shardpass.graph.attrs import Attrs, i64
from shardpass.graph.builder import Builder
from shardpass.graph.cloning import Values, clone, twin
from shardpass.graph.editing import Replacement, substitute
from shardpass.graph.ops import (
    BARRIER,
    COLLECTIVES,
    CONTROL_FLOW,
    Block,
    Op,
    Traffic,
    Value,
    blocks,
    is_pure,
    remove_dead_ops,
    uses,
)
from shardpass.transforms.proposal import Proposal, Proposals

# For each kind: the attribute of the dimension that it cuts in the operand, and of the one that it joins in the result.
_DIMENSIONS = {
    "stablehlo.all_reduce": (None, None),
    "stablehlo.collective_permute": (None, None),
    "stablehlo.all_gather": (None, "all_gather_dim"),
    "stablehlo.reduce_scatter": ("scatter_dimension", None),
    "stablehlo.all_to_all": ("split_dimension", "concat_dimension"),
}

# The limits that are tried, as shares of the size at which copying costs as much as a launch.
_SIZE_SHARES = (1 / 32, 1)
# A share of the step. Collectives that take less in all are not worth a copy and a simulation of the function.
_LEAST_AT_STAKE = 0.001
_FEW_OPS = 1000  # are copied and simulated in a few milliseconds, so any gain is worth that

_Batches = dict[Op, list[Op]]


def combine(block: Block, max_bytes: float) -> None:
    if batches := _batches(block, max_bytes):
        _combine(block, batches)
        remove_dead_ops(block)


def combine_by_time(step: Simulation) -> Proposals[Simulation]:
    """A batch waits for its last member and holds a buffer of its own, so the best size is found by trying."""
    spans = [(span, runs) for span, runs in step.timeline.every_span() if span.task.op.name in _DIMENSIONS]
    waited_for = {span.task.op for span, _ in spans if span.exposed}
    timed = sorted((_size(span.task.op), span.seconds * runs) for span, runs in spans)
    sizes = [size for size, _ in timed]
    least = _LEAST_AT_STAKE * step.seconds if sum(len(each.ops) for each in blocks(step.body)) > _FEW_OPS else 0.0
    limits: dict[int, float] = {}
    for share in _SIZE_SHARES:
        limit = step.target.worth_combining("all_gather", ()) * share
        limits.setdefault(bisect.bisect(sizes, limit), limit)  # a larger limit that admits no more is not tried
    for admitted, limit in limits.items():
        is_worth_a_look = admitted > 1 and waited_for and sum(seconds for _, seconds in timed[:admitted]) > least
        batches = _batches(step.body, limit) if is_worth_a_look else {}
        at_stake = sum(span.seconds * runs for span, runs in spans if span.task.op in batches)
        if at_stake > least and not waited_for.isdisjoint(batches):
            values: Values = {}
            body = clone(step.body, values)
            _combine(body, _of_twins(batches, values))
            yield Proposal(step.with_body(body), "combined small collectives", least_gain=0.0)


def _size(op: Op) -> int:
    return max(op.operands[0].type.bytes, op.result.type.bytes)


def _of_twins(batches: _Batches, values: Values) -> _Batches:
    copies = ([twin(each, values) for each in batch] for op, batch in batches.items() if op is batch[0])
    return {op: batch for batch in copies for op in batch}


def _combine(body: Block, batches: _Batches) -> None:
    for block in blocks(body):
        block.ops = _scheduled(block.ops, batches)
    instead: Values = {}

    def merged(op: Op) -> Replacement | None:
        if (batch := batches.get(op)) is None:
            return None
        b = Builder()
        b.loc = op.loc
        if op is batch[-1]:
            instead.update(zip((each.result for each in batch), _merged(b, batch)))
        return Replacement(b.ops, ())

    substitute(body, instead, merged)


def _batches(block: Block, max_bytes: float) -> _Batches:
    """The batch of each collective that has company. None reaches across an effect, a barrier or control flow."""
    depths: dict[Value, int] = {}
    filling: dict[tuple[object, ...], tuple[list[Op], int]] = {}
    batches: _Batches = {}
    for op in block.ops:
        depth = 0
        for value in op.operands:
            if depths.get(value, 0) > depth:
                depth = depths[value]
        if op.name in COLLECTIVES:
            depth += 1
            size = _size(op)
            if op.name in _DIMENSIONS and len(op.operands) == 1 and 0 < size <= max_bytes:
                shared = op.attrs.without("channel_handle", *filter(None, _DIMENSIONS[op.name]))
                has_channel = op.attrs.field("channel_handle", "handle") > (0,)
                key = (
                    depth,
                    op.name,
                    shared,
                    has_channel,
                    op.regions,
                    op.operands[0].type.element,
                    op.result.type.element,
                )
                batch, total = filling.get(key, ([], 0))
                if total + size > max_bytes:
                    batch, total = [], 0
                batch.append(op)
                filling[key], batches[op] = (batch, total + size), batch
        elif op.name in CONTROL_FLOW:
            filling.clear()
            for region in op.regions:
                batches |= _batches(region, max_bytes)
        elif filling and (op.name == BARRIER or not is_pure(op)):
            filling.clear()
        if depth:
            for value in op.results:
                depths[value] = depth
    return {op: batch for op, batch in batches.items() if len(batch) > 1}


def _scheduled(ops: list[Op], batches: _Batches) -> list[Op]:
    """The ops in their old order, except that a batch waits for its last member, and its users wait with it."""
    order: list[Op] = []
    waiting: dict[Value, list[Op]] = {}  # values that are not made yet, with the ops that need them
    missing: dict[Op, int] = {}
    ready: dict[int, int] = {}
    for op in ops:
        if op not in batches and (not waiting or waiting.keys().isdisjoint(uses(op))):
            order.append(op)
            continue
        late = [value for value in uses(op) if value in waiting]
        missing[op] = len(late)
        for value in late:
            waiting[value].append(op)
        waiting.update((value, []) for value in op.results)
        runnable = [] if late else [op]
        for each in runnable:
            batch = batches.get(each, [each])
            ready[id(batch[0])] = ready.get(id(batch[0]), 0) + 1
            for member in batch if ready[id(batch[0])] == len(batch) else ():
                order.append(member)
                for user in (user for value in member.results for user in waiting.pop(value)):
                    missing[user] -= 1
                    if not missing[user]:
                        runnable.append(user)
    return order


def _merged(b: Builder, batch: Sequence[Op]) -> list[Value]:
    """One collective on a matrix with a row for each piece that a device sends or receives."""
    first = batch[0]
    cut, joined = _DIMENSIONS[first.name]
    source, result = first.operands[0].type, first.result.type
    group = first.attrs.integer("split_count") or max(source.size, result.size) // min(source.size, result.size)
    rows_in, rows_out = group if cut else 1, group if joined else 1

    pieces, shapes = [], []
    for op in batch:
        value = op.operands[0]
        dim = op.attrs.integer(cut) if cut else 0
        shape = [size // rows_in if d == dim else size for d, size in enumerate(value.shape)]
        spread = b.reshape(value, (*shape[:dim], rows_in, *shape[dim:]))
        pieces.append(
            b.reshape(b.transpose(spread, _moved(dim, 0, len(shape) + 1)), (rows_in, value.type.size // rows_in))
        )
        shapes.append(shape)
    buffer = b.concatenate(pieces, 1)

    attrs = Attrs(first.attrs.by_name, **{name: i64(0) for name in (cut, joined) if name})
    reasons = tuple(reason for op in batch if op.traffic for reason in op.traffic.reasons)
    traffic = Traffic(first.traffic.axes, reasons) if first.traffic else None
    type = result.with_shape((rows_out, buffer.shape[1]))
    buffer = b.emit(first.name, (buffer,), (type,), attrs, first.regions, traffic)[0]

    results, start = [], 0
    for op, piece, shape in zip(batch, pieces, shapes):
        own = b.reshape(b.slice(buffer, {1: range(start, start := start + piece.shape[1])}), (rows_out, *shape))
        dim = op.attrs.integer(joined) if joined else 0
        results.append(b.reshape(b.transpose(own, _moved(0, dim, len(shape) + 1)), op.result.shape))
    return results


def _moved(source: int, target: int, rank: int) -> list[int]:
    order = [d for d in range(rank) if d != source]
    order.insert(target, source)
    return order
