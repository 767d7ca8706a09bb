"""The speeds and the memory of one device, and the network between devices."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from shardpass.target.network import Topology

OTHER_TYPES = "other"


@dataclass(frozen=True, slots=True, eq=False)
class Machine:
    """Rates are those that kernels reach, not the peaks: `flops` a second by element type, and bytes a second."""

    flops: Mapping[str, float]
    kernel_launch: float
    product_launch: float
    corner: float  # the power of the norm that joins a product's two bounds; infinite for the larger of them
    slowdown: float  # the share by which a kernel takes longer while a collective runs
    memory_bytes: int
    memory_rate: float
    host_rate: float  # between the device's memory and its host's
    network: Topology
    efficiency: float = 1.0  # the share of the peak flops that `flops` are
    offloads: bool = False  # whether `host_rate` was stated, and so the back end is known to reach the host's memory

    def flop_rate(self, element: str) -> float:
        """`f8` stands for all the 8-bit floats, `i8` for the unsigned type too, and `f32` for `f32_highest`."""
        family = element.partition("E")[0].partition("_")[0].removeprefix("u")
        return self.flops.get(element) or self.flops.get(family) or self.flops[OTHER_TYPES]

    def roofline(self, touched: float, multiplying: float = 0.0) -> float:
        """The seconds that a kernel takes once it is launched, if its arithmetic alone would take `multiplying`."""
        moving = touched / self.memory_rate
        if not multiplying:
            return moving
        shorter, longer = sorted((moving, multiplying))
        return float(longer * (1 + (shorter / longer) ** self.corner) ** (1 / self.corner))
