"""Ever leaner ways to keep a function's values: all on the device, then more and more made again, then on the host."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from shardpass.analysis.donation import donations
from shardpass.analysis.loops import trip_count
from shardpass.analysis.memory_spaces import host_values
from shardpass.analysis.uses import Uses, producers
from shardpass.cost.estimate import Economy
from shardpass.cost.work import flops_of
from shardpass.errors import Position
from shardpass.graph.connected import Connected
from shardpass.graph.ops import CONTROL_FLOW, Block, Function, Op, Value, uses, walk
from shardpass.mlir.locations import position_of
from shardpass.solve.problem import Problem
from shardpass.target.files import load
from shardpass.target.target import DEFAULT_BANDWIDTH
from shardpass.transforms.memory.cuts import Cuts
from shardpass.transforms.memory.hosted_state import with_state_on_host
from shardpass.transforms.memory.replaying import Keeping, replayed
from shardpass.transforms.memory.stretches import Ledger, Stretch, stretches_of

# Prices of a stored byte, in the time that it takes to read one. A fused op is made again for less than the first,
# and a product with 65,536 terms for less than the last.
_PRICES = (0.0, *(2.0**power for power in range(-1, 13)))
_FUSED_SHARE = 0.25  # of a pass over its largest value, what an op adds to a kernel that it is fused into
_MARKEDLY_LEANER = 0.85  # of the kept bytes; closer rungs differ by less than a screen's error
_NOMINAL = "h100"  # whose proportions rank the ops, where the target has no speeds
_LEAST_MOVED = 1e-3  # of the bytes that must go to the host; a smaller value is not worth a transfer


class Means(NamedTuple):
    """What may be done to save memory. To `offload_state` changes where the caller keeps arguments."""

    recompute: bool
    microbatch: bool
    offload: bool
    offload_state: bool


class Rung(NamedTuple):
    """It leaves `kept` bytes on a device, less those of the `state` on the host, and adds so many `seconds`."""

    choices: Mapping[Stretch, Keeping]
    state: Mapping[int, int]
    kept: float
    seconds: float

    @property
    def changes(self) -> bool:
        return bool(self.state) or any(any(each) for each in self.choices.values())


class Ladder:
    """Sizes and times are those of one device, under the propagated layouts of a problem that has strategies."""

    def __init__(self, problem: Problem, means: Means) -> None:
        self._problem, self._function, self._nodes = problem, problem.function, {n.op: n for n in problem.nodes}
        target = problem.signatures.context.target
        machine = target.machine or load(_NOMINAL).machine
        assert machine is not None
        self._machine = machine
        self._may_offload = means.offload and target.machine is not None and machine.offloads
        self._may_move_state = self._may_offload and means.offload_state
        self._seconds = functools.cache(self._op_seconds)
        self._stretches = list(stretches_of(self._function.body, self._held))
        cuts = [Cuts(each, self._seconds, functools.partial(self._size, each)) for each in self._stretches]
        self._frontier = [
            [cut.cheapest(self._price(each, price)) for each, cut in zip(self._stretches, cuts)]
            for price in (_PRICES if means.recompute else ())
        ] or [[set() for _ in cuts]]
        self._kept_along = [sum(map(self._kept, self._stretches, each)) for each in self._frontier]
        self.leanest = self._rung(self._frontier[-1])
        self.argument_bytes = sum(map(self._held, self._function.body.arguments))

    def within(self, kept: float) -> Rung:
        """The quickest that keeps at most so many bytes, or else the leanest of all."""
        if kept < self.leanest.kept:
            return self._offloaded(self.leanest.kept - kept)
        first = next(index for index, held in enumerate(self._kept_along) if held <= kept)
        room, chosen = kept - self._kept_along[first], zip(self._stretches, self._frontier[first])
        ledgers = [Ledger(stretch, again, functools.partial(self._size, stretch)) for stretch, again in chosen]
        for richer in self._frontier[:first][::-1]:
            for stretch, ledger, fewer in zip(self._stretches, ledgers, richer):
                for group in _groups(stretch, ledger.again - fewer):
                    room -= ledger.keep(group, room)
        return self._rung([ledger.again for ledger in ledgers])

    def leaner(self, rung: Rung) -> Iterator[Rung]:
        """The ever leaner ones that differ markedly, and offload nothing."""
        kept = rung.kept
        for again, held in zip(self._frontier, self._kept_along):
            if held < _MARKEDLY_LEANER * kept:
                kept = held
                yield self._rung(again)

    def applied(self, rung: Rung) -> Function:
        function = replace(self._function, body=replayed(self._function.body, rung.choices))
        return with_state_on_host(function, rung.state) if rung.state else function

    def economies(self, rung: Rung) -> list[Economy]:
        """By source line. Storing what it is made from is charged to the line that is made again."""
        totals: dict[tuple[str, Position | None], list[float]] = defaultdict(lambda: [0.0, 0.0])

        def add(what: str, loc: Any, freed: float, seconds: float) -> None:
            total = totals[what, position_of(loc) if loc else None]
            total[:] = total[0] + freed, total[1] + seconds

        for stretch, (again, hosted) in rung.choices.items():
            dropped = [value for value in dict.fromkeys(stretch.needed) if value.op in again]
            whole = sum(self._size(stretch, value) for value in dropped) or 1
            share = (self._kept(stretch, set()) - self._kept(stretch, again)) / whole
            for value in dropped:
                freed = self._size(stretch, value) * share
                add("recomputed", value.op and value.op.loc, freed, -freed * self._price(stretch, 0.0) * stretch.runs)
            for op in filter(again.__contains__, stretch.ops):
                add("recomputed", op.loc, 0.0, self._seconds(op) * stretch.copies * stretch.runs)
            for value in filter(hosted.__contains__, stretch.stored(again)):
                size = self._size(stretch, value) * stretch.copies
                add("offloaded", value.op and value.op.loc, size, self._round_trip(size) * stretch.runs)
        for result in rung.state.values():
            size = self._held(value := self._function.body.results[result])
            add("offloaded", value.op and value.op.loc, size, self._round_trip(size))
        return [Economy(what, position, round(freed), seconds) for (what, position), (freed, seconds) in totals.items()]

    def _held(self, value: Value) -> float:
        edge = self._problem.edges.get(value)
        return edge.type.local(edge.layout).bytes if edge else 0

    def _size(self, stretch: Stretch, value: Value) -> float:
        """A stack stores even what is made of constants."""
        return self._held(value) or (value.type.bytes if stretch.tape else 0)

    def _price(self, stretch: Stretch, price: float) -> float:
        """Of a byte in one run. A stack's is also written and read, even where memory costs nothing."""
        return (price + 2 * bool(stretch.tape)) / self._machine.memory_rate

    def _op_seconds(self, op: Op) -> float:
        if op.name in CONTROL_FLOW:
            return trip_count(op) * sum(self._seconds(each) for region in op.regions for each in region.ops)
        if (node := self._nodes.get(op)) is None:
            return 0.0
        strategy, planner = node.strategy, self._problem.signatures.context.planner
        edges = (self._problem.edges[value] for value in op.results)
        traffic = strategy.price + sum(planner.price(e.type, e.made, e.layout, e.manual) for e in edges)
        if node.signature.rule.flops:
            rate = flops_of(op, node.signature.rule).rate(self._machine)
            return traffic / DEFAULT_BANDWIDTH + self._machine.roofline(strategy.touched, strategy.work / rate)
        share = 1.0 if op.regions else _FUSED_SHARE * (not node.signature.rule.annotation)
        largest = max(map(self._held, op.operands if op.regions else op.results), default=0)
        return traffic / DEFAULT_BANDWIDTH + self._machine.roofline(largest * share)

    def _kept(self, stretch: Stretch, again: set[Op]) -> float:
        return stretch.copies * sum(self._size(stretch, value) for value in stretch.stored(again))

    def _rung(self, chosen: list[set[Op]]) -> Rung:
        kept = seconds = 0.0
        for stretch, again in zip(self._stretches, chosen):
            kept += (own := self._kept(stretch, again))
            repeated = stretch.copies * sum(map(self._seconds, filter(again.__contains__, stretch.ops)))
            seconds += stretch.runs * (repeated + (own - self._kept(stretch, set())) * self._price(stretch, 0.0))
        return Rung({each: Keeping(again) for each, again in zip(self._stretches, chosen)}, {}, kept, seconds)

    def _round_trip(self, size: float) -> float:
        return 2 * size / self._machine.host_rate

    def _offloaded(self, excess: float) -> Rung:
        """Kept values go first, as their transfers can run beside the work between making and using them."""
        rung, hosted, state = self.leanest, defaultdict[Stretch, set[Value]](set), {}
        movable = [
            (self._size(stretch, value) * stretch.copies, stretch, value)
            for stretch, keeping in (rung.choices.items() if self._may_offload else ())
            for value in stretch.stored(keeping.again)
            if not value.type.opaque and (stretch.tape or value not in stretch.block.results)
        ]
        freed, seconds, least = 0.0, 0.0, _LEAST_MOVED * min(excess, rung.kept)
        for size, stretch, value in sorted(movable, key=lambda each: -each[0]):
            if freed < excess and size > least:
                hosted[stretch].add(value)
                freed, seconds = freed + size, seconds + self._round_trip(size) * stretch.runs
        for size, argument, result in sorted(self._movable_state(), key=lambda each: -each[0]):
            if freed < excess and size > least:
                state[argument] = result
                freed, seconds = freed + size, seconds + self._round_trip(size)
        choices = {each: own._replace(hosted=frozenset(hosted[each])) for each, own in rung.choices.items()}
        return Rung(choices, state, rung.kept - freed, rung.seconds + seconds)

    def _movable_state(self) -> Iterator[tuple[float, int, int]]:
        """Donated arguments that no product reads, such as an optimiser's moments."""
        body = self._function.body
        if not self._may_move_state:
            return
        heavy = (op for op in body.ops if any(map(self._is_product, walk(Block(ops=[op])))))
        read = {value for op in producers(body.ops, (v for op in heavy for v in op.results)) for value in uses(op)}
        counts, hosted = Uses(body).counts, host_values(self._function)
        for argument, result in donations(self._function).items():
            value = body.arguments[argument]
            if value not in read and value not in hosted and counts[value] and value not in body.results:
                yield self._held(value), argument, result

    def _is_product(self, op: Op) -> bool:
        return op in self._nodes and bool(self._nodes[op].signature.rule.flops)


def _groups(stretch: Stretch, ops: set[Op]) -> list[set[Op]]:
    """Those that feed each other. The latest come first, as what they make is kept for the shortest time."""
    tied = Connected[Op]()
    for op in reversed(stretch.ops):
        if op in ops:
            tied.join([op, *(value.op for value in uses(op) if value.op and value.op in ops)])
    return list(map(set, tied.sets()))
