"""Foretells the time of a block whose ops run in parts, from the timeline of the block as it is.

It cuts the launches and schedules them again, which takes a fraction of the time that it takes to make the code.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping
from typing import TypeAlias, TypeVar

from shardpass.cost.tasks import Task, is_reordered
from shardpass.cost.timeline import Simulator, Span, Timeline
from shardpass.graph.ops import Op, Value

_COPY = 2  # passes over a value that is sliced or joined: a read and a write

Item = TypeVar("Item")


# An op or a launch; what it needs of others, and what it gives them; whether it may be put off; whether it is of a
# later part than the first; and whether it is a collective of a part.
Turn: TypeAlias = tuple[Item, Iterable[object], Iterable[object], bool, bool, bool]


def staggered(turns: Iterable[Turn[Item]]) -> list[Item]:
    """The first part runs until it needs a collective's result. Only then do the others catch up."""
    order: list[Item] = []
    behind: list[Item] = []
    unmade, arriving = set[object](), set[object]()
    for item, needs, gives, may_wait, trails, sends in turns:
        if may_wait and (trails or not unmade.isdisjoint(needs)):
            behind.append(item)
            unmade.update(gives)
            continue
        if not may_wait or not arriving.isdisjoint(needs):
            order += behind
            behind, unmade, arriving = [], set(), set()
        order.append(item)
        if sends:
            arriving.update(gives)
    return order + behind


class Rehearsal:
    """Each of the `ops` runs `count` times, on parts of the values that have `dims`, and on the whole of any other."""

    def __init__(self, simulator: Simulator, ops: Container[Op], dims: Mapping[Value, int], count: int) -> None:
        self._simulator, self._ops, self._dims, self._count = simulator, ops, dims, count

    def of(self, timeline: Timeline) -> Timeline:
        copies = {span: self._copies(span) for span in timeline.listed}
        for span, own in copies.items():
            results = span.task.op.results
            in_parts = len(own) > 1 and all(map(self._dims.__contains__, results))
            for user in span.after:
                theirs = copies[user]
                for number, waiting in enumerate(theirs):
                    for each in [own[number]] if in_parts and len(theirs) > 1 else own:
                        each.after.append(waiting)
                        waiting.missing += 1
        listed = (
            (each, (each,), each.after, True, number > 0, each.on_network and len(own) > 1)
            for own in copies.values()
            for number, each in enumerate(own)
        )
        return self._simulator.timed(timeline.block, staggered(listed), math.inf)

    def _copies(self, span: Span) -> list[Span]:
        task, simulator = span.task, self._simulator
        if span.regions:
            return [simulator.control(task, map(self.of, span.regions))]
        if task.op not in self._ops:
            is_sliced = not self._dims.keys().isdisjoint(task.op.results)
            return [Span(task, span.alone + self._copying(span, False) if is_sliced else span.alone)]
        share = 1 / self._count
        seconds = simulator.seconds(task, task.touched * self._touched_share(task), share)
        copies = [Span(task, seconds) for _ in range(self._count)]
        copies[-1].seconds += self._copying(span, True)
        return copies

    def _touched_share(self, task: Task) -> float:
        if not task.touched:
            return 0.0
        if task.kind == "collective" and (dim := self._dims.get(operand := task.op.operands[0])) is not None:
            piece = operand.type.with_dim(dim, operand.shape[dim] // self._count)
            return is_reordered(task.op, piece.shape) / self._count
        whole = part = 0.0
        for value, size in (*task.reads.items(), *((each, each.type.bytes) for each in task.op.results)):
            whole += size
            part += size / self._count if value in self._dims else size
        return part / whole if whole else 0.0

    def _copying(self, span: Span, is_cut: bool) -> float:
        """The seconds that it takes to slice, join or add up its results. A kernel does that as it reads them."""
        touched, machine = 0, self._simulator.target.machine
        for value in span.task.op.results:
            if value in self._dims:
                others = (each.task for each in span.after if (each.task.op in self._ops) != is_cut)
                touched += _COPY * value.type.bytes * any(each.kind in ("product", "collective") for each in others)
            elif is_cut:
                is_fused = bool(span.after) and all(each.task.kind == "kernel" for each in span.after)
                touched += (self._count - 1 + _COPY * (not is_fused)) * value.type.bytes
        return machine.roofline(touched) if machine and touched else 0.0
