"""The links between devices, and how long a collective takes on them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardpass.errors import Position, ShardpassError

RINGS = ("all_gather", "reduce_scatter", "all_reduce")
ONE_TO_ONE = ("collective_permute", "collective_broadcast")


# Bytes received. A library changes its protocol with the size of a message, and from here on uses that for large ones.
LARGE_MESSAGE = 32 << 20


def ramped(size: float) -> float:
    """The share of a ramp that a message waits for, by its size as a share of a large one's."""
    return math.sqrt(min(1.0, size))


class Rate(NamedTuple):
    """A collective takes `launch` seconds, and `per_byte` more for each byte of one device's operand.

    Its latency rises with the root of that size, by `ramp` seconds in all up to an operand of `ramp_bytes`.
    """

    launch: float
    per_byte: float
    ramp: float = 0.0
    ramp_bytes: float = LARGE_MESSAGE

    def seconds(self, operand_bytes: float) -> float:
        rising = self.ramp * ramped(operand_bytes / self.ramp_bytes) if self.ramp else 0.0
        return self.launch + rising + self.per_byte * operand_bytes


@dataclass(frozen=True, slots=True)
class Torus:
    """Devices on a grid, numbered with the last dimension fastest, or with the `first_fastest`.

    Without a `shape`, it is as near a cube as can be, with its longest sides last.
    A dimension closes into a ring if its length is a multiple of `wrap`; with `wraps_together`, only if all are.
    """

    dimensions: int
    shape: tuple[int, ...] = ()
    wrap: int = 1
    hop_latency: float = 0.0
    wraps_together: bool = False
    first_fastest: bool = False

    def shape_for(self, devices: int) -> tuple[int, ...]:
        if self.shape:
            return self.shape
        block = self.wrap if self.wraps_together and devices % self.wrap**self.dimensions == 0 else 1
        devices //= block**self.dimensions  # a large slice is made of whole cubes
        shape = []
        for left in range(self.dimensions, 0, -1):
            shape.append(max(n for n in range(1, round(devices ** (1 / left)) + 1) if devices % n == 0))
            devices //= shape[-1]
        return tuple(block * length for length in sorted(shape))

    def reach(self, kind: str, members: Sequence[int], devices: int) -> tuple[float, int]:
        """How many links' worth of bandwidth a member receives through, and the hops that the data takes."""
        shape, stride = self.shape_for(devices), 1
        lanes, cuts, hops = [], [], 0
        may_wrap = not self.wraps_together or not any(length % self.wrap for length in shape)
        for length in shape if self.first_fastest else reversed(shape):
            places = sorted({member // stride % length for member in members})
            stride *= length
            if len(places) > 1:
                gap = min(far - near for near, far in itertools.pairwise(places))  # so many groups share each link
                ring = may_wrap and length % self.wrap == 0 and len(places) * gap == length and len(places) > 2
                lanes.append((1 + ring) / gap)
                cuts.append(lanes[-1] * 4 / len(places))  # a quarter of a line's data crosses its middle each way
                hops += (places[-1] - places[0] + ring) // (1 + ring)
        if kind in ONE_TO_ONE:
            return min(1.0, *lanes), 1
        return min(cuts) * (1 - 1 / len(members)) if kind == "all_to_all" else sum(lanes), hops


@dataclass(frozen=True, slots=True)
class Pace:
    """`bandwidth` is what one device receives in a second: in all through a switch, or on each link of a torus.

    A collective waits for the `latency`, and for the `member_latency` once for each other member of its group. For
    large messages those are longer by the two ramps. It holds for groups of `least_members` or more.
    """

    bandwidth: float
    latency: float
    member_latency: float = 0.0
    ramp: float = 0.0
    member_ramp: float = 0.0
    least_members: int = 1


@dataclass(frozen=True, slots=True)
class Level:
    """A network that joins `devices` consecutive devices; the last level may join any number.

    Some kinds of collective have `own` paces. With `one_ring`, a gather or a sum sends all data round the whole group.
    """

    devices: int | None
    pace: Pace
    torus: Torus | None = None
    own: tuple[tuple[str, Pace], ...] = ()
    one_ring: bool = False

    def pace_of(self, kind: str, members: int) -> Pace:
        own = dict(self.own).get(kind)
        return own if own and members >= own.least_members else self.pace

    @property
    def best(self) -> Pace:
        """No collective is quicker."""
        paces = [self.pace, *(pace for _, pace in self.own)]
        return Pace(max(pace.bandwidth for pace in paces), min(pace.latency for pace in paces))


@dataclass(frozen=True, slots=True)
class Topology:
    """Levels from the innermost out. A gather or a sum works on all of them at once, each device taking its share."""

    levels: tuple[Level, ...]
    size_at: Position | None = field(default=None, compare=False, repr=False)  # where the last level's is stated

    def check(self, devices: int) -> None:
        if devices > (most := self.levels[-1].devices or devices):
            message = f"the target's network joins {most} devices, but the program has {devices}"
            raise ShardpassError(message, self.size_at)

    def rate(self, kind: str, group: Sequence[int], devices: int) -> Rate:
        n = len(group)
        launch, per_byte, ramp = self.levels[0].pace.latency, 0.0, 0.0
        inner = n  # the parts of the level below that the group reaches into
        crossed = (level for below, level in itertools.pairwise(self.levels) if _parts(group, below) > 1)
        is_one_ring = kind in RINGS and any(level.one_ring for level in crossed)
        for level in self.levels:
            width = min(level.devices or devices, devices)
            outer = _parts(group, level)
            if outer < inner:
                pace = level.pace_of(kind, n if outer == 1 else 1)
                others = 1 if kind in ONE_TO_ONE else n - 1
                launch = pace.latency + others * pace.member_latency
                ramp = pace.ramp + others * pace.member_ramp
                bandwidth = pace.bandwidth
                if level.torus:
                    fullest = max(_by_part(group, width), key=len)
                    links, hops = level.torus.reach(kind, fullest, width)
                    bandwidth *= links
                    launch += hops * level.torus.hop_latency
                # On one ring, the members of a part share the traffic that enters it.
                share = received(kind, 1, n) * inner / n if is_one_ring else _share(kind, n, inner, outer)
                per_byte = max(per_byte, share / bandwidth)
            inner = outer
        return Rate(launch, per_byte, ramp, LARGE_MESSAGE / (received(kind, 1, n) or 1))


def _parts(group: Sequence[int], level: Level) -> int:
    return len({device // level.devices for device in group}) if level.devices else 1


def _by_part(group: Sequence[int], width: int) -> list[list[int]]:
    return [list(members) for _, members in itertools.groupby(sorted(group), lambda device: device // width)]


def _share(kind: str, group: int, inner: int, outer: int) -> float:
    """The bytes that a device receives on one level, for each byte of its operand."""
    if kind in ONE_TO_ONE:
        return 1.0
    if kind == "all_to_all":
        return 1 / outer - 1 / inner
    return {"all_gather": group, "all_reduce": 2}.get(kind, 1) * (inner - outer) / group


def received(kind: str, operand_bytes: float, group: int) -> float:
    """The bytes that one device receives in a collective among `group` devices, on a ring."""
    if kind == "all_gather":
        return operand_bytes * (group - 1)
    if kind in ONE_TO_ONE:
        return operand_bytes
    return operand_bytes * (group - 1) / group * (2 if kind == "all_reduce" else 1)
