"""Finds the code whose values are kept for much later: in a straight block, or by a loop that fills stacks."""

from __future__ import annotations

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

from shardpass.analysis.loops import Carried, trip_count
from shardpass.analysis.memory_spaces import destination
from shardpass.analysis.uses import Uses
from shardpass.cost.memory import held_over_time
from shardpass.graph.ops import BARRIER, CONTROL_FLOW, WHILE, Block, BoundaryOp, Op, Value, is_mergeable, uses
from shardpass.transforms.logical.loop_roles import SLICE, UPDATE, Stepping

_FINEST_SEGMENT = 8  # halvings of a block's kept bytes; 256 segments are two for each layer of the deepest models

Bytes = Callable[[Value], float]  # on one device; 0 for what a back end computes where it is used


class Stack(NamedTuple):
    """A buffer of which each trip writes one `row`. Only the `reads` of one later loop see it."""

    carried: Carried
    row: Value
    reads: list[Op]


class Tape(NamedTuple):
    """A forward loop writes its stacks at the index `written`, and a backward loop reads them at `read`."""

    forward: Op
    backward: Op
    written: Value
    read: Value
    stacks: list[Stack]


@dataclass(eq=False)
class Stretch:
    """The `needed` values are read long after the `ops` that could make them again. The `given` are there anyway.

    The block runs so many `runs`. A stretch with a `tape` is the body of its forward loop, and keeps a copy of each
    value for every trip. Any other is the ops before the `pivot`, which are made again a segment at a time.
    """

    block: Block
    ops: list[Op]
    needed: list[Value]
    given: set[Value]
    runs: float
    tape: Tape | None = None
    pivot: int = 0
    segments: dict[Op, int] = field(default_factory=dict)

    @property
    def copies(self) -> int:
        return trip_count(self.tape.forward) if self.tape else 1

    def stored(self, again: set[Op]) -> list[Value]:
        """What must be kept if these ops run again."""
        read = dict.fromkeys((*self.needed, *(value for op in self.ops if op in again for value in uses(op))))
        return [value for value in read if value.op not in again and value not in self.given]

    def pruned(self, again: set[Op]) -> set[Op]:
        """Those of the ops whose results are read."""
        wanted, found = set(self.needed), set()
        for op in reversed(self.ops):
            if op in again and not wanted.isdisjoint(op.results):
                found.add(op)
                wanted.update(uses(op))
        return found


class Ledger:
    """The ops of a stretch that run `again`, as they become fewer. A change takes time for its own ops only."""

    def __init__(self, stretch: Stretch, again: set[Op], size: Bytes) -> None:
        self._stretch, self.again, self._size = stretch, set(again), size
        self._readers = Counter((*stretch.needed, *(value for op in again for value in uses(op))))

    def keep(self, ops: Iterable[Op], room: float) -> float:
        """These no longer run again, if their results take at most `room` more bytes. How many they took."""
        readers, before, gone = self._readers, dict[Value, float](), list[Op]()
        pending = list(ops)
        for op in pending:
            if op in self.again:
                before |= {value: self._stored(value) for value in (*op.results, *uses(op)) if value not in before}
                self.again.remove(op)
                readers.subtract(uses(op))
                gone.append(op)
                pending += (v.op for v in uses(op) if v.op and not any(readers[each] for each in v.op.results))
        if (more := self._stretch.copies * sum(self._stored(value) - old for value, old in before.items())) <= room:
            return more
        self.again.update(gone)
        readers.update(value for op in gone for value in uses(op))
        return 0.0

    def _stored(self, value: Value) -> float:
        is_stored = self._readers[value] and value.op not in self.again and value not in self._stretch.given
        return self._size(value) if is_stored else 0.0


def stretches_of(block: Block, size: Bytes, runs: float = 1.0) -> Iterator[Stretch]:
    tapes = list(tapes_of(block))
    taped = {loop for tape in tapes for loop in (tape.forward, tape.backward)}
    for tape in tapes:
        body = tape.forward.regions[1]
        own = {*body.arguments, *(value for op in body.ops for value in op.results)}
        given = {value for op in body.ops for value in uses(op) if value not in own} | {tape.written}
        ops = [op for op in body.ops if may_repeat(op) and given.isdisjoint(op.results)]
        rows = [stack.row for stack in tape.stacks]
        yield Stretch(body, ops, rows, given | (set(rows) - own), runs, tape)
    if straight := _straight(block, size, runs, taped):
        yield straight
    for op in block.ops:
        if op.name == WHILE and op not in taped:
            yield from stretches_of(op.regions[1], size, runs * trip_count(op))


def may_repeat(op: Op) -> bool:
    """A draw from an explicit state gives the same bits again. A barrier is where the user's own checkpoint starts."""
    if not op.results or op.name == BARRIER or isinstance(op, BoundaryOp) or op.manual or destination(op):
        return False
    return is_mergeable(op) and not any(value.type.opaque for value in op.results)


def tapes_of(block: Block) -> Iterator[Tape]:
    loops = [op for op in block.ops if op.name == WHILE and not op.manual]
    if len(loops) < 2:
        return
    every, homes = Uses(block), {op: loop for loop in loops for op in loop.regions[1].ops}
    for loop in loops:
        found: dict[tuple[Op, Value, Value], list[Stack]] = defaultdict(list)
        for stack, written in _stacks_of(loop, every):
            places = {(homes.get(op), op.operands[1]) for op in stack.reads}
            if len(places) == 1 and (place := places.pop())[0]:
                found[place[0], written, place[1]].append(stack)
        if found:
            key = max(found, key=lambda key: sum(stack.row.type.bytes for stack in found[key]))
            yield Tape(loop, *key, found[key])


def _stacks_of(loop: Op, every: Uses) -> Iterator[tuple[Stack, Value]]:
    """Every row is written, so a read never sees what the buffer held before."""
    stepping, covers = Stepping.of_loop(loop), dict[Value, bool]()
    for each in stepping.carried if stepping else ():
        update, shape = each.yielded.op, each.argument.shape
        if not stepping or not update or update.name != UPDATE or update.operands[0] is not each.argument or not shape:
            continue
        row, written, reads = update.operands[1], update.operands[2], [op for op, _ in every.readers[each.result]]
        if row.shape != (1, *shape[1:]) or shape[0] != stepping.trips or not row.type.size:
            continue
        if (every.counts[each.argument], every.counts[each.yielded], every.counts[each.tested]) != (1, 1, 0):
            continue
        if each.result in every.returned or not all(op.name == SLICE and op.result.type is row.type for op in reads):
            continue
        if written not in covers:
            covers[written] = (stride := stepping.stride(update)) is not None and stride.dim == 0
        if covers[written] and reads:
            yield Stack(each, row, reads), written


def _lives(block: Block, size: Bytes) -> tuple[dict[Value, list[int]], Sequence[int]]:
    """For each stored value of the block, where it is made and then read; and the bytes that they hold at each op."""
    reads = {value: [index] for index, op in enumerate(block.ops) for value in op.results if size(value)}
    for index, read in enumerate((*(uses(op) if op.results else () for op in block.ops), block.results)):
        for value in read:
            if value in reads:
                reads[value].append(index)
    lives = ((times[0] + 1, times[-1], int(size(value))) for value, times in reads.items())
    return reads, held_over_time(lives, len(block.ops) + 1)


def _working_bytes(op: Op, size: Bytes) -> int:
    return max(max(_lives(region, size)[1]) for region in op.regions) if op.name in CONTROL_FLOW else 0


def _straight(block: Block, size: Bytes, runs: float, taped: set[Op]) -> Stretch | None:
    ops, (reads, profile) = block.ops, _lives(block, size)
    made, pivot = {value: times[0] for value, times in reads.items()}, profile.index(max(profile))
    needed = [value for value, times in reads.items() if times[0] < pivot <= times[-1]]
    kept = [0.0] * pivot
    for value in needed:
        kept[made[value]] += size(value)
    early = {value: max(t for t in times if t < pivot) for value, times in reads.items() if times[0] < pivot}
    lives = ((made[value] + 1, last, int(size(value))) for value, last in early.items())
    starts = _segment_starts(kept, held_over_time(lives, pivot + 1)) if pivot else []
    # The last segment is needed at once, so nothing is gained by making it again.
    segments = {op: number for number, ends in enumerate(pairwise(starts)) for op in ops[slice(*ends)]}
    pinned = {value for value, last in early.items() if segments.get(ops[made[value]]) != segments.get(ops[last])}
    pinned.update(block.results)
    repeatable = [op for op in segments if may_repeat(op) and op not in taped and pinned.isdisjoint(op.results)]
    repeatable = [op for op in repeatable if all(value in made for value in op.results)]
    at_stake = sum(kept[made[op.results[0]]] for op in repeatable)
    repeatable = [
        op for op in repeatable if _working_bytes(op, size) <= at_stake
    ]  # or it would hold more than it frees
    if not repeatable:
        return None
    given = {value for op in repeatable for value in uses(op) if value not in made}
    needed = [value for value in needed if value.op not in taped]
    return Stretch(block, repeatable, needed, given, runs, None, pivot, segments)


def _segment_starts(kept: Sequence[float], widths: Sequence[int]) -> list[int]:
    """What crosses from one segment into the next is stored, and one whole segment is alive: the least sum of both."""
    before, best = [0.0, *accumulate(kept)], (math.inf, [0])
    for halvings in range(1, _FINEST_SEGMENT + 1):
        starts = _narrowest(before, widths, before[-1] / 2**halvings)
        largest = max(before[stop] - before[start] for start, stop in pairwise([*starts, len(kept)]))
        best = min(best, (largest + sum(widths[start] for start in starts), starts))
    return best[1]


def _narrowest(before: Sequence[float], widths: Sequence[int], most: float) -> list[int]:
    """Starts of the least total width, such that no segment of several ops keeps more than `most`."""
    end = len(before) - 1
    totals, previous, window = [0.0] * (end + 1), [0] * (end + 1), deque([0])
    for place in range(1, end + 1):
        while len(window) > 1 and before[place] - before[window[0]] > most:
            window.popleft()
        previous[place] = window[0]
        totals[place] = totals[window[0]] + widths[place] + 1  # a byte more, so that no cut is made for nothing
        while window and totals[window[-1]] >= totals[place]:
            window.pop()
        window.append(place)
    starts = [previous[end]]
    while starts[-1]:
        starts.append(previous[starts[-1]])
    return starts[::-1]
