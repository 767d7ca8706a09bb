"""The groups of devices among which a back end runs one collective."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from shardpass.errors import ShardpassError

Lines = tuple[tuple[int, ...], ...]


@dataclass(frozen=True, slots=True)
class Wiring:
    """The partitions lie on a physical `mesh` in their order, last axis fastest. None stands for any size of group."""

    mesh: tuple[int, ...] = ()
    whole_axis_collectives: bool = False
    group_sizes: tuple[int, ...] | None = None

    @property
    def limits_groups(self) -> bool:
        return self.whole_axis_collectives or self.group_sizes is not None

    def shape(self, devices: int) -> tuple[int, ...]:
        """The part of the mesh that a program takes. It has as much of the last axes as it can."""
        if not self.mesh:
            return (devices,)
        sides = ([n for n in range(min(length, devices), 0, -1) if devices % n == 0] for length in self.mesh[::-1])
        for backwards in itertools.product(*sides):
            if math.prod(backwards) == devices:
                return backwards[::-1]
        raise ShardpassError(f"no part of the target's mesh of {'x'.join(map(str, self.mesh))} has {devices} devices")

    def wired_shape(self, devices: int) -> tuple[int, ...]:
        """A mesh along whose axes collectives run, as far as the sizes allow; none if they run in any groups."""
        if self.whole_axis_collectives or self.group_sizes is None:
            return self.shape(devices) if self.mesh else ()
        sizes: list[int] = []
        while devices > 1:
            sizes.append(max((size for size in self.group_sizes if size > 1 and devices % size == 0), default=devices))
            devices //= sizes[-1]
        return tuple(sizes[::-1])

    def cuts(self, devices: int) -> tuple[int, ...]:
        """The strides at which the mesh's axes begin."""
        shape = self.shape(devices)
        return tuple(math.prod(shape[axis:]) for axis in range(1, len(shape)))

    def joins(self, groups: Sequence[Sequence[int]], devices: int) -> bool:
        """Whether one collective runs in these groups, with their members in this order. Ids count replicas too."""
        own = [group for group in groups if len(group) > 1]
        if self.group_sizes is not None and any(len(group) not in self.group_sizes for group in own):
            return False
        if not self.whole_axis_collectives or any(min(group) // devices != max(group) // devices for group in own):
            return True
        within = {tuple(member % devices for member in group) for group in own}
        return any(within.issubset(lines) for lines in _lines(self.shape(devices)))

    def cover(self, groups: Iterable[Sequence[int]], devices: int) -> list[Lines]:
        """The groups of one gather after another that bring each of these together: minor axes first."""
        shape = self.shape(devices) if self.whole_axis_collectives else (devices,)
        places = [np.unravel_index([member % devices for member in group], shape) for group in groups]
        crossed = (axis for axis in reversed(range(len(shape))) if any(np.ptp(each[axis]) for each in places))
        return [_lines(shape)[axis] for axis in crossed]


@functools.lru_cache(maxsize=8)
def _lines(shape: tuple[int, ...]) -> list[Lines]:
    """For each axis, the groups along it."""
    ids = np.arange(math.prod(shape)).reshape(shape)
    along = (np.moveaxis(ids, axis, -1).reshape(-1, length) for axis, length in enumerate(shape))
    return [tuple(map(tuple, rows.tolist())) for rows in along]
