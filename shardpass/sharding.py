"""A sharding as a user states it, in no particular notation."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Mesh:
    """Devices in a grid with named axes, major first.

    `device_ids` gives the device at each row-major position; empty means 0, 1, 2, ...
    A mesh without axes stands for all devices, however many; with one device id, for that device alone.
    """

    axes: tuple[tuple[str, int], ...] = ()
    device_ids: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(size for _, size in self.axes)

    @property
    def sole_device(self) -> int | None:
        """The device of a maximal mesh."""
        return self.device_ids[0] if self.device_ids and not self.axes else None

    def stride(self, ref: AxisRef) -> int:
        """The coordinate on `ref` of the device at a position is `position // stride % ref.size`."""
        names = [name for name, _ in self.axes]
        return math.prod(size for _, size in self.axes[names.index(ref.name) :]) // (ref.pre_size * ref.size)


@dataclass(frozen=True, slots=True)
class AxisRef:
    """A mesh axis, or the piece of it of `size` that follows a major piece of `pre_size`."""

    name: str
    size: int
    pre_size: int = 1


@dataclass(frozen=True, slots=True)
class DimSharding:
    """The axes that split one dimension, major first. An open dimension may gain minor axes."""

    axes: tuple[AxisRef, ...] = ()
    open: bool = False
    priority: int | None = None


@dataclass(frozen=True, slots=True)
class Sharding:
    """How a tensor lies on a mesh.

    `replicated` axes are barred from splitting it, its value is the sum over the `unreduced` axes,
    and along `manual` axes devices hold unrelated values.
    """

    mesh: Mesh
    dims: tuple[DimSharding, ...]
    replicated: tuple[AxisRef, ...] = ()
    unreduced: tuple[AxisRef, ...] = ()
    manual: tuple[AxisRef, ...] = ()
