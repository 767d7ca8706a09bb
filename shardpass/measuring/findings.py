"""What a survey found of a machine, and its spelling as a target file."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass

from shardpass.measuring.fitting import Fit
from shardpass.target.files import VERSION

_LEAST_HIDDEN = 0.5  # the share of a collective that must be hidden; on a shared machine, noise explains less
_RECOMPUTED = 2.0  # times as long for each step of a chain; XLA's CPU compiler gives over ten, and caches less than one


@dataclass(frozen=True, slots=True)
class Network:
    """`levels` have the fit of each kind of collective that runs on all of them. Products hide a share of one."""

    levels: list[dict[str, Fit]]
    one_ring: bool
    hidden_share: float


@dataclass(frozen=True, slots=True)
class Findings:
    """`chained_step` is the time of a stencil's step in a chain, over that of one alone."""

    kind: str
    devices: int
    host_devices: int
    launch: float
    products: dict[str, Fit]
    memory: int
    memory_source: str
    sweeps: Fit
    chained_step: float | None
    network: Network | None  # one device has none
    kernel_efficiency: float | None = None

    def target_file(self) -> str:
        header = [
            f"# Measured on {self.devices} of {json.dumps(self.kind)}, {self.host_devices} in each process.",
            "# Each fit has its median error beside it.",
            f"version = {VERSION}",
        ]
        return "\n".join([*header, *self._device(), *self._network(), *self._habits(), ""])

    @property
    def _overlaps(self) -> bool:
        return self.network is not None and self.network.hidden_share >= _LEAST_HIDDEN

    def _device(self) -> Iterator[str]:
        yield "\n[compute]"
        yield f"launch = {self.launch:.3g}"
        yield f"product_launch = {min(each.delays['launch'] for each in self.products.values()):.3g}"
        if self.network and self._overlaps:
            yield f"slowdown = {1 / self.network.hidden_share - 1:.2f}"
        for element, each in self.products.items():
            yield f"flops.{element} = {each.rate:.3g}  # {each}"
        yield "\n[memory]"
        yield f"bytes = {self.memory}  # {self.memory_source}"
        yield f"bandwidth = {self.sweeps.rate:.3g}  # {self.sweeps}"
        if self.kernel_efficiency is not None:
            yield f"efficiency = {self.kernel_efficiency:.3g}  # in a small train step"

    def _network(self) -> Iterator[str]:
        if self.network is None:
            yield "\n# One device has no network to time. To plan for more, describe theirs."
            yield f"[[network]]\ndevices = 1\nbandwidth = {self.sweeps.rate:.3g}\nlatency = 0"
            return
        levels = self.network.levels
        for level in levels:
            yield "\n[[network]]"
            if level is not levels[-1]:
                yield f"devices = {self.host_devices}"
            elif self.network.one_ring:
                yield "one_ring = true"
            usual = next(iter(level.values()))
            yield f"bandwidth = {usual.rate:.3g}\nlatency = {usual.delays['latency']:.3g}"
            for kind, pace in level.items():
                yield f"{kind} = {{ {', '.join(_entries(pace))} }}  # {pace}"
        yield f"\n[backend]\ncollectives = {json.dumps(list(levels[0]))}"
        overlap = "scheduler" if self._overlaps else "none"
        yield f'overlap = "{overlap}"  # products hid {self.network.hidden_share:.0%} of a collective'

    def _habits(self) -> Iterator[str]:
        if self.chained_step is not None:
            recomputes = json.dumps(self.chained_step >= _RECOMPUTED)
            yield "\n[habits]"
            yield f"recomputes_steps = {recomputes}  # in a chain, a step took {self.chained_step:.2g} times as long"


def _entries(pace: Fit) -> Iterator[str]:
    yield f"bandwidth = {pace.rate:.3g}"
    yield from (f"{name} = {seconds:.3g}" for name, seconds in pace.delays.items() if seconds or name == "latency")
