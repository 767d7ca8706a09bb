"""The time and the memory of one run, as users see them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

from shardpass.errors import Position, Remark
from shardpass.graph.ops import CONTROL_FLOW, Block, Function, Value, type_of, walk
from shardpass.mlir.locations import position_of
from shardpass.placement.devices import Devices
from shardpass.spmd.accounting import crossed_axes, memory_profile
from shardpass.target.target import Target
from shardpass.timing.memory import Buffer, Memory, function_memory
from shardpass.timing.timeline import Simulator, Span, Timeline

# A share of the step. A value that lives this long is kept for a later phase, as activations are for gradients.
_KEPT_SHARE = 0.1
_LARGEST = 10  # values that are listed
_own_fields = attrgetter("name", "attrs", "loc", "manual", "traffic")


@dataclass(frozen=True, slots=True)
class LiveValue:
    """A value that a device holds at the peak. `op` makes it, or is "argument", and then `argument` numbers it."""

    bytes: int
    type: str
    op: str
    position: Position | None
    argument: int | None = None


@dataclass(frozen=True, slots=True)
class Saving:
    """Why a pass changed the program: `what` it did at `position` shortens the estimated run by `seconds`."""

    what: str
    position: Position | None
    seconds: float


@dataclass(frozen=True, slots=True)
class Estimate:
    """One run on one device, by simulation.

    `seconds` is the sum of `product_seconds`, `kernel_seconds` and `exposed_seconds`; `hidden_seconds` of
    communication run beside kernels. `exposed_by_axis` is by the mesh axes that a collective crosses, such as `x+y`.
    `peak_bytes` is the sum of `argument_bytes`, `kept_bytes` and `temporary_bytes`.
    """

    target: str
    seconds: float
    product_seconds: float
    kernel_seconds: float
    exposed_seconds: float
    hidden_seconds: float
    exposed_by_axis: Mapping[str, float]
    peak_bytes: int
    argument_bytes: int
    kept_bytes: int
    temporary_bytes: int
    largest_values: tuple[LiveValue, ...]
    memory_bytes: int  # what the device has

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.memory_bytes


class Step:
    """The simulation of a function, as the target's back end would run it as it stands.

    `sequels` has what a rehearsal made of it, by the way of improving: a step, with the savings that led there.
    """

    def __init__(self, function: Function, target: Target, devices: Devices, reach: float | None = None) -> None:
        reach = default_reach(target) if reach is None else reach
        self.function, self.target, self.devices = function, target, devices
        self._simulator = Simulator(target, devices, reach)
        self.timeline = self._simulator.run(function.body)
        self.argument_bytes = sum(value.type.bytes for value in function.body.arguments)
        self.seconds = self.timeline.seconds
        self.sequels: dict[Hashable, tuple[Step, list[Saving]]] = {}

    @cached_property
    def memory(self) -> Memory:
        """Most trials lose by their time, and are never asked for this."""
        return function_memory(self.function, self.timeline)

    @property
    def peak_bytes(self) -> int:
        return self.argument_bytes + self.memory.peak

    def estimate(self) -> Estimate:
        seconds, by_axis = defaultdict[str, float](float), defaultdict[str, float](float)
        for span, runs in every_span(self.timeline):
            seconds[span.task.kind] += span.seconds * runs
            if span.on_network:
                by_axis[self._axes(span)] += span.exposed * runs
        exposed = sum(by_axis.values(), 0.0)
        alive = self.memory.at_peak()
        kept = sum(buffer.bytes for buffer, memory in alive if memory is self.memory and self._is_kept(buffer))
        return Estimate(
            target=self.target.name,
            seconds=self.seconds,
            product_seconds=seconds["product"],
            kernel_seconds=seconds["kernel"],
            exposed_seconds=exposed,
            hidden_seconds=max(0.0, seconds["collective"] - exposed),
            exposed_by_axis=dict(sorted(by_axis.items(), key=lambda item: -item[1])),
            peak_bytes=self.peak_bytes,
            argument_bytes=self.argument_bytes,
            kept_bytes=kept,
            temporary_bytes=self.memory.peak - kept,
            largest_values=self._largest(alive),
            memory_bytes=self._simulator.machine.memory_bytes,
        )

    def _axes(self, span: Span) -> str:
        op = span.task.op
        axes = crossed_axes(op, self.devices.grids[0])
        return "+".join(dict.fromkeys(axis.ref.name for axis in sorted(axes))) or "replicas"

    def _is_kept(self, buffer: Buffer) -> bool:
        spans = self.timeline.spans
        return buffer.returned or spans[buffer.last].end - spans[buffer.first].end >= _KEPT_SHARE * self.seconds

    def _largest(self, alive: list[tuple[Buffer, Memory]]) -> tuple[LiveValue, ...]:
        function = self.function
        locs = function.argument_locs if len(function.argument_locs) == len(function.body.arguments) else ()
        held = [(buffer.value, buffer.op.title, buffer.op.loc) for buffer, _ in alive if buffer.op]
        held += [(v, "argument", locs[i] if locs else None) for i, v in enumerate(function.body.arguments)]
        largest = sorted(held, key=lambda each: -each[0].type.bytes)[:_LARGEST]
        numbers = {value: number for number, value in enumerate(function.body.arguments)}
        return tuple(
            LiveValue(v.type.bytes, repr(v.type), op, loc and position_of(loc), numbers.get(v))
            for v, op, loc in largest
        )


class Steps:
    """The latest simulation of each function, which serves again for as long as no pass changes that function.

    A `rehearsed` step serves once, for a function of the same code. That function then takes the step's body.
    """

    def __init__(self, rehearsed: Iterable[Step] = ()) -> None:
        self._latest: dict[str, tuple[Step, list[object]]] = {}
        self._rehearsed = {step.function.name: step for step in rehearsed}

    def of(self, function: Function, target: Target, devices: Devices) -> Step:
        step, wiring = self._latest.get(function.name, (None, None))
        if step and step.function.body is function.body and step.target == target and wiring == _wiring(function.body):
            return step
        step = self._rehearsed.get(function.name)
        if step and step.target == target and same_code(step.function.body, function.body):
            function.body = step.function.body
            return self.keep(self._rehearsed.pop(function.name))
        return self.keep(Step(function, target, devices))

    def keep(self, step: Step) -> Step:
        self._latest[step.function.name] = step, _wiring(step.function.body)
        return step

    def excess(self, function: Function, target: Target, devices: Devices, budget: int) -> int:
        """By how many bytes the peak is above the budget.

        Without a machine, nothing is known of fusion or the order of ops, so every value counts as written.
        """
        if target.machine is None:
            return max(0, max(memory_profile(function.body)) - budget)
        made = (value.type.bytes for op in walk(function.body) for value in op.results)
        if sum(made) + sum(value.type.bytes for value in function.body.arguments) <= budget:
            return 0
        return max(0, self.of(function, target, devices).peak_bytes - budget)


def _wiring(block: Block) -> list[object]:
    """All that a pass may change in place."""
    found: list[object] = [*block.arguments, *block.results]
    for op in block.ops:
        found += op, op.attrs, *op.operands
        if op.name in CONTROL_FLOW:
            found += map(_wiring, op.regions)
    return found


def same_code(one: Block, other: Block) -> bool:
    """Whether the blocks differ only in the identity of their ops and values."""
    twins: dict[Value, Value] = {}
    return _wired_alike(one, other, twins) and [*map(type_of, twins)] == [*map(type_of, twins.values())]


def _wired_alike(one: Block, other: Block, twins: dict[Value, Value]) -> bool:
    """`twins` gets, for each value of the one, the value of the other that stands in its place."""
    if len(one.ops) != len(other.ops) or len(one.arguments) != len(other.arguments):
        return False
    twins.update(zip(one.arguments, other.arguments))
    for op, twin in zip(one.ops, other.ops):
        if _own_fields(op) != _own_fields(twin) or [*map(twins.get, op.operands)] != [*twin.operands]:
            return False
        if len(op.results) != len(twin.results) or len(op.regions) != len(twin.regions):
            return False
        if op.regions != twin.regions and not all(_wired_alike(*pair, twins) for pair in zip(op.regions, twin.regions)):
            return False
        twins.update(zip(op.results, twin.results))
    return [*map(twins.get, one.results)] == other.results


def default_reach(target: Target) -> float:
    return float("inf") if target.overlap == "scheduler" else 0.0


def every_span(timeline: Timeline, runs: int = 1) -> Iterator[tuple[Span, int]]:
    """The spans of a timeline and of its control flow, each with how often it runs."""
    for span in timeline.spans:
        yield span, runs
        for inner in span.inner:
            yield from every_span(inner, runs * span.trips)


def over_budget(
    function: Function, target: Target, devices: Devices, budget: int | None, steps: Steps
) -> Remark | None:
    limit = f"the memory budget of {budget:,}" if budget is not None else ""
    if budget is None and target.machine:
        budget = target.machine.memory_bytes
        limit = f"the {budget:,} that a device of {target.name} has"
    if budget is None or not (excess := steps.excess(function, target, devices, budget)):
        return None
    peak = budget + excess
    arguments = sum(value.type.bytes for value in function.body.arguments)
    message = (
        f"a device holds about {peak:,} bytes at the peak, {arguments:,} of them arguments, which is above {limit}"
    )
    return Remark(message, position_of(function.loc), peak, "warning")
