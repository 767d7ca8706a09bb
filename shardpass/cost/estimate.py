"""The time and the memory of one run, as users see them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from shardpass.cost.memory import Buffer
from shardpass.cost.simulation import Simulation
from shardpass.cost.work import Work
from shardpass.errors import Position, Remark
from shardpass.graph.ops import Function, Op, walk
from shardpass.mlir.locations import position_of
from shardpass.spmd.routing import crossed_axes

# A share of the step. A value that lives this long is kept for a later phase, as activations are for gradients.
_KEPT_SHARE = 0.1
_LARGEST = 10  # values that are listed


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
class Economy:
    """`what` is done at `position` for memory's sake frees so many `bytes` on a device, for so many `seconds`.

    Both are reckoned op by op, before any is hidden behind other work.
    """

    what: str
    position: Position | None
    bytes: int
    seconds: float


@dataclass(frozen=True, slots=True)
class Estimate:
    """One run on one device, by simulation.

    `seconds` is the sum of `product_seconds`, `kernel_seconds` and `exposed_seconds`; `hidden_seconds` of
    communication run beside kernels. `exposed_by_axis` is by the mesh axes that a collective crosses, such as `x+y`,
    or is `host` for transfers to and from its memory.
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


def estimate_of(step: Simulation) -> Estimate:
    assert step.target.machine is not None
    seconds: defaultdict[str, float] = defaultdict(float)
    by_axis: defaultdict[str, float] = defaultdict(float)
    for span, runs in step.timeline.every_span():
        seconds[span.task.kind] += span.seconds * runs
        if span.task.kind == "transfer":
            by_axis["host"] += span.exposed * runs
        elif span.on_network:
            axes = crossed_axes(span.task.op, step.devices.grids[0])
            names = "+".join(dict.fromkeys(axis.ref.name for axis in sorted(axes)))
            by_axis[names or "replicas"] += span.exposed * runs
    exposed = sum(by_axis.values(), 0.0)
    alive = step.memory.at_peak()
    kept = sum(buffer.bytes for buffer, memory in alive if memory is step.memory and _is_kept(buffer, step))
    return Estimate(
        target=step.target.name,
        seconds=step.seconds,
        product_seconds=seconds["product"],
        kernel_seconds=seconds["kernel"],
        exposed_seconds=exposed,
        hidden_seconds=max(0.0, seconds["collective"] + seconds["transfer"] - exposed),
        exposed_by_axis=dict(sorted(by_axis.items(), key=lambda item: -item[1])),
        peak_bytes=step.peak_bytes,
        argument_bytes=step.argument_bytes,
        kept_bytes=kept,
        temporary_bytes=step.memory.peak - kept,
        largest_values=_largest(step, [buffer for buffer, _ in alive]),
        memory_bytes=step.target.machine.memory_bytes,
    )


def unknown_calls(function: Function, work: Work) -> Iterator[Remark]:
    """A warning for each kind of custom call of which the estimate knows only the bytes."""
    first: dict[str, Op] = {}
    for op in walk(function.body):
        if op.name == "stablehlo.custom_call" and not work.of(op).is_known:
            kernel = op.attrs.string("kernel_name")
            first.setdefault(f"@{op.attrs.string('call_target_name')}" + f" ({kernel})" * bool(kernel), op)
    for name, op in first.items():
        message = f"the work of {name} is not known, so the estimate counts only its reads and writes"
        yield Remark(message, position_of(op.loc), 0, "warning")


def _is_kept(buffer: Buffer, step: Simulation) -> bool:
    spans = step.timeline.spans
    return buffer.returned or spans[buffer.last].end - spans[buffer.first].end >= _KEPT_SHARE * step.seconds


def _largest(step: Simulation, alive: list[Buffer]) -> tuple[LiveValue, ...]:
    function = step.function
    arguments = function.body.arguments
    locs = function.argument_locs if len(function.argument_locs) == len(arguments) else [None] * len(arguments)
    held = [(buffer.value, buffer.op.title, buffer.op.loc) for buffer in alive if buffer.op]
    held += [(value, "argument", loc) for value, loc in zip(arguments, locs) if value not in step.hosted]
    held.sort(key=lambda each: -each[0].type.bytes)
    numbers = {value: number for number, value in enumerate(arguments)}
    return tuple(
        LiveValue(value.type.bytes, repr(value.type), op, loc and position_of(loc), numbers.get(value))
        for value, op, loc in held[:_LARGEST]
    )
