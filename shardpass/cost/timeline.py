"""Simulates a block in time. Kernels run one after another. Beside them so do collectives, and so do transfers."""

from __future__ import annotations

import bisect
import math
from collections import deque
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from heapq import heappop, heappush

from shardpass.analysis.loops import trip_count
from shardpass.cost.tasks import Task, tasks_of
from shardpass.cost.work import Work, sent_by
from shardpass.graph.attrs import Attrs
from shardpass.graph.exchange import group_attributes, partners
from shardpass.graph.ops import WHILE, Block, Op, Value, is_pure
from shardpass.placement.devices import Devices
from shardpass.spmd.routing import crossed_axes
from shardpass.target.network import Rate
from shardpass.target.target import DEFAULT_BANDWIDTH, Target


class Span:
    """A task in time. Kernels wait `exposed` seconds for a collective, and take longer beside one than `alone`.

    Control flow has a timeline for each of its `regions`. Those that are `inner` make up one of its `trips`: a loop's
    two, or that of the longest branch.
    The spans `after` it wait for it. It waits for `missing` launches, and until those so far have ended, at `ready`.
    """

    __slots__ = (
        *("after", "alone", "end", "exposed", "inner", "latest", "missing", "number"),
        *("on_network", "place", "ready", "regions", "seconds", "start", "task", "trips"),
    )
    number: int  # in the order of the ops
    place: float  # when it would start if collectives took no time
    latest: float  # when it must start, so that those after it have the time

    def __init__(self, task: Task, seconds: float) -> None:
        self.task = task
        self.seconds = self.alone = seconds
        self.on_network = task.kind in ("collective", "transfer")
        self.regions: tuple[Timeline, ...] = ()
        self.inner: tuple[Timeline, ...] = ()
        self.trips = 1
        self.missing = 0
        self.start = self.end = self.exposed = self.ready = 0.0
        self.after: list[Span] = []


@dataclass(slots=True)
class Timeline:
    """`spans` are in the order of their launches, and `listed` has them in that of the ops."""

    block: Block
    listed: list[Span]
    spans: list[Span]
    seconds: float

    @property
    def exposed(self) -> float:
        waits = (span for span in self.spans if span.exposed or span.inner)
        return sum(span.exposed + span.trips * sum(each.exposed for each in span.inner) for span in waits)

    def every_span(self, runs: int = 1) -> Iterator[tuple[Span, int]]:
        """Its own and those of its control flow, each with how often it runs."""
        for span in self.spans:
            yield span, runs
            for inner in span.inner:
                yield from inner.every_span(runs * span.trips)


class Simulator:
    """Runs blocks as the target's back end would.

    Without a machine the ops keep their order, kernels take no time, and a collective takes as long as its price says.
    """

    def __init__(self, target: Target, devices: Devices) -> None:
        self.target = target
        self.devices = devices
        self.work = Work()
        self._overlaps = target.machine is not None and target.overlap != "none"
        self._own_rates: dict[tuple[str, Attrs], Rate] = {}

    def run(self, block: Block, reach: float | None = None, hosted: Container[Value] = ()) -> Timeline:
        """`reach` is how far ahead of its place a task may run, as a share of the block's time. With 0 none moves."""
        if reach is None:
            reach = math.inf if self.target.overlap == "scheduler" else 0.0
        spans = [
            self.control(task, [self.run(region, reach, hosted) for region in task.op.regions])
            if task.kind == "control"
            else Span(task, self.seconds(task, task.touched))
            for task in tasks_of(block, self.target, self.work, hosted)
        ]
        if self._overlaps:
            _link(spans)
        return self.timed(block, spans, reach)

    def timed(self, block: Block, spans: list[Span], reach: float) -> Timeline:
        """Launches spans that are linked, and in the order of their ops."""
        machine = self.target.machine
        clocks = _Clocks(self._overlaps, machine.slowdown if machine else 0.0)
        if reach and clocks.overlap and any(span.on_network for span in spans):
            _schedule(spans, clocks, reach, self.target.habits.queues_collectives or self.target.overlap != "scheduler")
        else:
            for span in spans:
                clocks.launch(span)
        clocks.wait_until(max(clocks.network, clocks.host_link))
        return Timeline(block, spans, clocks.launched, clocks.compute)

    def seconds(self, task: Task, touched: float, share: float = 1.0) -> float:
        """Of a launch that does this `share` of the task's arithmetic and traffic."""
        op, machine = task.op, self.target.machine
        if task.kind == "view":
            return 0.0
        if task.kind == "collective" and (sent := sent_by(op)):
            if machine is None:
                return self.target.collective_price(*sent, crossed_axes(op, self.devices.grids[0])) / DEFAULT_BANDWIDTH
            rate = self.target.rate(sent.kind, op.traffic.axes) if op.traffic else self._own_rate(op, sent.kind)
            return rate.seconds(sent.bytes * share) + machine.roofline(touched)
        if machine is None:
            return 0.0
        if task.kind == "transfer":
            return machine.kernel_launch + op.result.type.bytes / machine.host_rate
        if task.kind == "product":
            flops = self.work.of(op)
            return machine.product_launch + machine.roofline(touched, flops.total * share / flops.rate(machine))
        return (0.0 if task.joined else machine.kernel_launch) + machine.roofline(touched)

    def _own_rate(self, op: Op, kind: str) -> Rate:
        """That of the slowest group of a collective that the program came with. Its groups need not follow any axes."""
        if (kind, op.attrs) not in self._own_rates:
            target, devices = self.target, self.devices
            axes, groups = crossed_axes(op, devices.grids[0]), partners(group_attributes(op))
            rates = [target.rate(kind, axes)]
            if target.machine and not target.links and axes and devices.replicas == 1 and groups and len(groups[0]) > 1:
                rates = [target.group_rate(kind, group, devices.size) for group in groups]
            self._own_rates[kind, op.attrs] = max(rates, key=lambda rate: (rate.per_byte, rate.launch))
        return self._own_rates[kind, op.attrs]

    @staticmethod
    def control(task: Task, regions: Iterable[Timeline]) -> Span:
        span = Span(task, 0.0)
        span.inner = span.regions = tuple(regions)
        if task.op.name != WHILE:
            span.inner = (max(span.regions, key=lambda timeline: timeline.seconds),)
        span.trips = trip_count(task.op)
        span.seconds = span.trips * sum(each.seconds for each in span.inner)
        return span


def _link(spans: list[Span]) -> None:
    """Each task follows those whose results it reads, and effects keep their order."""
    makers: dict[Value, Span] = {}
    effect: Span | None = None
    for span in spans:
        task = span.task
        for value in task.reads:
            if value in makers:
                makers[value].after.append(span)
                span.missing += 1
        if task.kind != "view" and not is_pure(task.op):
            if effect:
                effect.after.append(span)
                span.missing += 1
            effect = span
        for value in task.op.results:
            makers[value] = span


class _Clocks:
    """When each resource is free again."""

    def __init__(self, overlap: bool, slowdown: float) -> None:
        self.overlap = overlap
        self.compute = self.network = self.host_link = 0.0
        self.launched: list[Span] = []
        self._slowdown = slowdown
        self._queue: deque[Span] = deque()  # collectives that may still be running
        self._transfer: Span | None = None  # the latest

    def launch(self, span: Span) -> list[Span]:
        """Gives the spans that waited for no other launch."""
        if span.ready > self.compute:
            self.wait_until(span.ready)
        self.launched.append(span)
        if not span.on_network:
            if self.network > self.compute and not span.inner:
                beside = min(span.seconds * (1 + self._slowdown), self.network - self.compute)
                span.seconds += beside * self._slowdown / (1 + self._slowdown)
            span.start = self.compute
            self.compute = span.end = span.start + span.seconds
        elif span.task.kind == "transfer":
            span.start = max(self.compute, self.host_link)
            self.host_link = span.end = span.start + span.seconds
            self._transfer = span
        else:
            span.start = max(self.compute, self.network)
            self.network = span.end = span.start + span.seconds
            self._queue.append(span)
        if span.on_network and not self.overlap:
            self.wait_until(span.end)
        freed = []
        for each in span.after:
            each.missing -= 1
            if each.ready < span.end:
                each.ready = span.end
            if not each.missing:
                freed.append(each)
        span.missing = -1
        return freed

    def wait_until(self, until: float) -> None:
        """The wait is laid to the collectives that run during it, and what is left of it to a transfer."""
        if until > self.compute:
            if self._transfer and until > self.network:
                self._transfer.exposed += until - max(self.network, self.compute)
            while self._queue and (span := self._queue[0]).start < until:
                span.exposed += max(0.0, min(span.end, until) - max(span.start, self.compute))
                if span.end > until:
                    break
                self._queue.popleft()
            self.compute = until


def _find_urgencies(spans: list[Span]) -> None:
    clock = 0.0
    for number, span in enumerate(spans):
        span.number, span.place = number, clock
        if not span.on_network:
            clock += span.seconds
    places = [span.place for span in spans]
    for span in reversed(spans):
        due = clock
        for each in span.after:
            if each.latest < due:
                due = each.latest
        latest = due - span.seconds if due - span.seconds < span.place else span.place
        if span.on_network and latest > 0:  # a kernel cannot be interrupted, so it must be launched before that
            latest = places[bisect.bisect(places, latest) - 1]
        span.latest = latest


def _schedule(spans: list[Span], clocks: _Clocks, reach: float, queues: bool) -> None:
    """List scheduling, most urgent first. A collective starts when it is due, or when nothing else can be done.

    While kernels would wait, the most urgent that need not runs in their place. Unless the back end `queues`
    collectives, one is launched only once that before it has ended.
    """
    _find_urgencies(spans)
    reach *= spans[-1].place + spans[-1].seconds
    # Tasks whose inputs are all launched: by the time that those end, and after that time by urgency.
    coming = [(0.0, span.number, span) for span in spans if not span.missing]
    kernels: list[tuple[float, int, Span]] = []
    collectives: list[tuple[float, int, Span]] = []
    first, now = 0, 0.0  # the earliest task in program order that is not launched
    while coming or kernels or collectives:
        while coming and coming[0][0] <= now:
            span = heappop(coming)[2]
            heappush(collectives if span.on_network else kernels, (span.latest, span.number, span))
        while spans[first].missing < 0:
            first += 1
        horizon = spans[first].place + reach if coming else math.inf
        kernel = kernels[0][2] if kernels and kernels[0][0] <= horizon else None
        collective = collectives[0][2] if collectives and collectives[0][0] <= horizon else None
        if collective and kernel:  # it waits while it is not due, or the network is busy throughout the kernel
            due = collective.latest <= kernel.latest + kernel.seconds
            collective = collective if due and clocks.network <= now + kernel.seconds * queues else None
        elif collective and coming and coming[0][0] <= clocks.network and clocks.network > now:
            collective = None  # a more urgent one may be ready by the time that the network is
        if not collective and not kernel:
            now = coming[0][0]
            continue
        for span in clocks.launch(heappop(collectives if collective else kernels)[2]):
            heappush(coming, (span.ready, span.number, span))
        if now < clocks.compute:
            now = clocks.compute
