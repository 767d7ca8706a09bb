"""What the per-device program may hold, and what each part of it costs."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from numbers import Real
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, TypeAlias

from shardpass.errors import Remark, ShardpassError
from shardpass.graph.types import Type
from shardpass.placement.devices import by_mesh_axis, first_group, groups
from shardpass.placement.layout import Axes, Axis, Grid, count
from shardpass.target.capabilities import EVERYTHING, EXTREMA, Capabilities
from shardpass.target.habits import Habits, usual_habits
from shardpass.target.machine import Machine
from shardpass.target.network import Rate, received

# Bytes a second. A price is the bytes that a link of this bandwidth carries in the same time.
DEFAULT_BANDWIDTH = 1e11
# Bytes. Without a latency a launch costs little more than a tie-break: the aim is fewer bytes.
DEFAULT_LAUNCH_BYTES = 32.0
# Bytes. Above this, copying operands into one buffer costs about as much as the launches that it saves.
DEFAULT_COMBINE_BYTES = 1 << 16
# A share of its bytes. A reduce_scatter and an all_gather move as much as one all_reduce, in twice the launches, so
# they must share out more than a few elementwise ops to be worth it.
_ALL_REDUCE_DISCOUNT = 0.015
# Launches. Beside a tensor that is worth so many, the few of one reshard only break ties.
_NEGLIGIBLE_LAUNCHES = 16384
# Combining copies each operand into a buffer and each result out of it: two reads and two writes.
_COMBINING_PASSES = 4
# An all_to_all's pieces must be put in order on one of its sides: a read and a write.
_PACKING_PASSES = 2

# How a back end runs collectives beside kernels. With "scheduler" it orders the ops itself. With "stream" it keeps
# their order, and waits for a collective at its first use; with "async", at its `async_done`. With "none", at once.
Overlap: TypeAlias = Literal["scheduler", "stream", "async", "none"]
Form: TypeAlias = Literal["partition", "replica", "wrapped", "external"]


class Speed(NamedTuple):
    """In bytes a second, and seconds a collective."""

    bandwidth: float
    latency: float


_DEFAULT_SPEED = Speed(DEFAULT_BANDWIDTH, DEFAULT_LAUNCH_BYTES / DEFAULT_BANDWIDTH)


@dataclass(frozen=True, slots=True)
class Link:
    """The network along one mesh axis, in bytes a second and seconds a collective. What is None stays the machine's."""

    bandwidth: float | None = None
    latency: float | None = None

    def __post_init__(self) -> None:
        stated = [figure for figure in (self.bandwidth, self.latency) if figure is not None]
        if self.bandwidth == 0 or not all(isinstance(figure, Real) and 0 <= figure < math.inf for figure in stated):
            raise ShardpassError(f"a link needs a bandwidth above 0 and a latency of at least 0, both finite: {self}")

    def _over(self, speed: Speed) -> Speed:
        return Speed(self.bandwidth or speed.bandwidth, speed.latency if self.latency is None else self.latency)


@dataclass(frozen=True, eq=False)
class Target:
    """Without a `machine` the aim is the fewest bytes; with one, the shortest step.

    `links` are by mesh axis name, and take the place of the machine's network along their axes. `places` has
    the place in the machine of each of the program's devices, unless those are in order.
    """

    name: str = ""
    machine: Machine | None = None
    links: Mapping[str, Link] = field(default_factory=dict)
    places: tuple[int, ...] = ()
    combine_bytes: int | None = None
    per_axis_collectives: bool = False
    partition_id: bool = True
    form: Form = "partition"
    overlap: Overlap = "scheduler"
    fusion: bool = True
    habits: Habits = field(default_factory=usual_habits)
    compact_groups: bool = False
    extrema_keep_nan: bool = False
    sum_in_f32: bool = False
    own_random_bits: bool = False
    assume_finite: bool = False
    reassociate: bool = True
    capabilities: Capabilities = EVERYTHING
    warnings: tuple[Remark, ...] = field(default=(), repr=False, compare=False)  # about its file
    _narrowed: dict[Capabilities, Target] = field(default_factory=dict, init=False, repr=False)
    _rates: dict[tuple[str, Axes], Rate] = field(default_factory=dict, init=False, repr=False)
    _wired: dict[frozenset[Axis], bool] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        for name, link in self.links.items():
            if not isinstance(link, Link):
                raise ShardpassError(f"the link of axis {name} is a shardpass.Link, not {link!r}")
        object.__setattr__(self, "links", MappingProxyType(dict(self.links)))

    @cached_property
    def likeness(self) -> Hashable:
        """Equal for targets that say the same."""
        return _frozen(self)

    def has(self, what: str) -> bool:
        """Whether the back end itself runs a kind of collective, or has `dynamic_offsets`."""
        return self.capabilities.dynamic_offsets if what == "dynamic_offsets" else what in self.capabilities.collectives

    def may_lose_nan(self, type: Type, reduction: str | None) -> bool:
        """Whether a collective's own reduction of this type cannot be relied on."""
        return reduction in EXTREMA and type.is_float and not (self.extrema_keep_nan or self.assume_finite)

    def reducing(self, type: Type, reduction: str) -> Target:
        """The target as it is for a reduction of this kind, which its collectives may lack."""
        left = self.capabilities
        if not self.may_lose_nan(type, reduction):
            left = left.reducing(type.element, reduction)
        elif left.key(type, reduction) is None:
            left = left.without_extrema().reducing(type.element, reduction)
        if left is not self.capabilities and left not in self._narrowed:
            self._narrowed[left] = replace(self, capabilities=left)
        return self._narrowed.get(left, self)

    @cached_property
    def cuts_collectives(self) -> bool:
        return self.per_axis_collectives or self.capabilities.wiring.limits_groups

    def is_wired(self, axes: Axes) -> bool:
        """Whether one collective joins the groups along these axes, in some order of their members."""
        wiring = self.capabilities.wiring
        if not wiring.limits_groups or not axes:
            return True
        if (key := frozenset(axes)) not in self._wired:
            self._wired[key] = wiring.joins(list(map(sorted, groups(axes))), len(axes[0].grid.order))
        return self._wired[key]

    def spans(self, axes: Axes) -> list[Axes]:
        """The axes, cut into the longest runs that one collective may cross. What is left goes prime by prime."""
        runs = by_mesh_axis(axes) if self.per_axis_collectives else [axes] if axes else []
        if not self.capabilities.wiring.limits_groups:
            return runs
        spans: list[Axes] = []
        for rest in runs:
            while rest:
                length = next((n for n in range(len(rest), 1, -1) if self.is_wired(rest[:n])), 1)
                spans.append(rest[:length])
                rest = rest[length:]
        return spans

    def rate(self, kind: str, axes: Axes) -> Rate:
        """Of one collective. It runs at the pace of the worst link that it crosses."""
        found = self._rates.get((kind, axes))
        if found is None:
            links = {axis: self.links.get(axis.ref.name, Link()) for axis in axes}
            launches = [link.latency for link in links.values() if link.latency is not None]
            per_byte = [received(kind, 1, count(axes)) / link.bandwidth for link in links.values() if link.bandwidth]
            no_latency = tuple(axis for axis in axes if links[axis].latency is None)
            no_bandwidth = tuple(axis for axis in axes if links[axis].bandwidth is None)
            own = {crossed: self._own_rates(kind, axes, crossed) for crossed in {no_latency, no_bandwidth}}
            launches += [rate.launch for rate in own[no_latency]]
            per_byte += [rate.per_byte for rate in own[no_bandwidth]]
            ramping = max(own[no_latency], key=lambda rate: rate.ramp, default=Rate(0.0, 0.0))
            found = self._rates[kind, axes] = ramping._replace(launch=max(launches), per_byte=max(per_byte))
        return found

    def _own_rates(self, kind: str, axes: Axes, crossed: Axes) -> list[Rate]:
        """Without `links`: those of a collective over `axes`, on the part of the network that `crossed` takes."""
        if axes and not crossed:
            return []
        if (machine := self.machine) is None:
            return [Rate(_DEFAULT_SPEED.latency, received(kind, 1, count(axes)) / _DEFAULT_SPEED.bandwidth)]
        if not crossed:
            return [machine.network.rate(kind, (0, 1), 2)]
        grid, scale = crossed[0].grid, received(kind, 1, count(axes)) / received(kind, 1, count(crossed))
        sample = [first_group(crossed)] if self._is_regular(grid) else groups(crossed)
        rates = (self.group_rate(kind, group, len(grid.order)) for group in sample)
        return [rate._replace(per_byte=rate.per_byte * scale) for rate in rates]

    def group_rate(self, kind: str, group: Sequence[int], devices: int) -> Rate:
        """On the machine's network, among some of the program's `devices`."""
        assert self.machine is not None
        return self.machine.network.rate(kind, [self.places[each] for each in group] if self.places else group, devices)

    def check_devices(self, devices: int) -> None:
        if self.machine:
            self.machine.network.check(devices)
        self.capabilities.wiring.shape(devices)
        if self.places and len(self.places) != devices:
            raise ShardpassError(f"the device assignment has {len(self.places)} devices, but the program {devices}")

    def collective_price(self, kind: str, operand_bytes: float, axes: Axes) -> float:
        """Of all the collectives that it takes. A permute must keep to one span already."""
        if not self.cuts_collectives or kind == "collective_permute":
            return self._price(kind, operand_bytes, axes)
        total, growth = 0.0, {"all_gather": 1, "reduce_scatter": -1}.get(kind, 0)
        for span in self.spans(axes)[:: -1 if kind == "all_gather" else 1]:
            total += self._price(kind, operand_bytes, span)
            operand_bytes *= count(span) ** growth
        return total

    def _price(self, kind: str, operand_bytes: float, axes: Axes) -> float:
        if not self.cuts_collectives or kind == "collective_permute" or self.is_wired(axes):
            return self._wired_price(kind, operand_bytes, axes)
        total, members = 0.0, count(axes)
        for other, share in self.capabilities.unwired().launches(kind, members):
            if other == "collective_permute":
                total += self._wired_price(other, operand_bytes * share, axes)
                continue
            size = operand_bytes * share
            for lines in self.capabilities.wiring.cover(groups(axes), len(axes[0].grid.order)):
                total += self._wired_price(other, size * (len(lines[0]) - 1) / (members - 1), axes)
                size *= len(lines[0])
        return total

    def _wired_price(self, kind: str, operand_bytes: float, axes: Axes) -> float:
        if kind not in self.capabilities.collectives and self.capabilities.stand_in(kind):
            launches = self.capabilities.launches(kind, count(axes))
            return sum(self._price(other, operand_bytes * size, axes) for other, size in launches)
        if self.machine:
            packing = self.machine.roofline(_PACKING_PASSES * operand_bytes) if kind == "all_to_all" else 0.0
            return (self.rate(kind, axes).seconds(operand_bytes) + packing) * DEFAULT_BANDWIDTH
        share = 1 - _ALL_REDUCE_DISCOUNT if kind == "all_reduce" else 1
        if self.links:
            return self.rate(kind, axes).seconds(operand_bytes * share) * DEFAULT_BANDWIDTH
        return received(kind, operand_bytes, count(axes)) * share + DEFAULT_LAUNCH_BYTES

    def launch_bytes(self, kind: str, axes: Axes) -> float:
        """The size of operand that takes as long to send as the collective takes to launch."""
        if not self.machine and not self.links:
            return DEFAULT_LAUNCH_BYTES
        rate = self.rate(kind, axes)
        return rate.launch / rate.per_byte if rate.per_byte else 0.0

    def worth_combining(self, kind: str, axes: Axes) -> float:
        """The most bytes for which copying them into a shared buffer and out again is quicker than a launch."""
        if self.combine_bytes is not None or self.machine is None:
            return DEFAULT_COMBINE_BYTES if self.combine_bytes is None else self.combine_bytes
        return self.rate(kind, axes).launch * self.machine.memory_rate / _COMBINING_PASSES

    @cached_property
    def _every_link(self) -> list[Speed]:
        """Each as fast as it can be: a torus has two links a dimension, and all levels work at once."""
        speeds = [_DEFAULT_SPEED]
        if self.machine:
            levels = self.machine.network.levels
            bandwidth = sum(
                level.best.bandwidth * (2 * level.torus.dimensions if level.torus else 1) for level in levels
            )
            speeds = [Speed(bandwidth, level.best.latency) for level in levels]
        return [*speeds, *(link._over(speed) for link in self.links.values() for speed in speeds)]

    @cached_property
    def launches_vanish_at(self) -> int:
        """A size of tensor from which on launches only break ties."""
        return int(_NEGLIGIBLE_LAUNCHES * max(link.latency * link.bandwidth for link in self._every_link))

    def least_price(self, received: float) -> float:
        """A lower bound on the price of receiving this much, over whichever axes."""
        if not self.links and not self.machine:
            return received + DEFAULT_LAUNCH_BYTES
        return min([received / link.bandwidth + link.latency for link in self._every_link]) * DEFAULT_BANDWIDTH

    def between_hosts(self, axes: Axes) -> tuple[Axes, Speed] | None:
        """Those of the axes that leave a host, and the link that they take; None unless that is simple to say."""
        levels = self.machine.network.levels if self.machine and not self.links else ()
        if len(levels) < 2 or levels[-1].torus or not axes or not self._is_regular(axes[0].grid):
            return None
        outer = tuple(axis for axis in axes if axis.stride >= (levels[-2].devices or 1))
        return (outer, Speed(levels[-1].best.bandwidth, levels[-1].best.latency)) if outer else None

    def _is_regular(self, grid: Grid) -> bool:
        """Where all sizes are powers of two and the order is the natural one, every group lies alike."""
        levels = self.machine.network.levels if self.machine else ()
        sizes = (len(grid.order), *(level.devices or 1 for level in levels))
        return grid.natural and not self.places and all(size.bit_count() == 1 for size in sizes)


def _frozen(value: Any) -> Hashable:
    if isinstance(value, Target | Machine):
        return tuple(_frozen(getattr(value, each.name)) for each in fields(value) if each.init and each.compare)
    return tuple(value.items()) if isinstance(value, Mapping) else value
