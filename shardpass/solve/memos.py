"""What the solver works out for some devices and a target. It is kept for later programs, which have the same ops.

Every entry follows from its key alone and holds nothing of a program, so no output depends on what is kept. Threads
share it without a lock: at worst two work out one entry, and the first to store it wins.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from shardpass.placement.devices import Devices
from shardpass.placement.interning import remembered
from shardpass.placement.sharding import Sharding
from shardpass.rules.rule import Rule
from shardpass.solve.propagation_steps import Steps
from shardpass.solve.strategies import Found, Outline, Strategies
from shardpass.spmd.reshard_planner import ReshardPlanner
from shardpass.target.target import Target

# Entries of 400 to 500 bytes, in all. The train step of a transformer makes about 4,000.
MAX_ENTRIES = 30_000
_ENTRIES_PER_OUTLINE = 5  # its rules take the memory of so many others
_MAX_KEPT = 8  # pairs of devices and a target; a process seldom has more than a few meshes


class Memos:
    def __init__(self, devices: Devices, target: Target) -> None:
        self.planner = ReshardPlanner(devices, target)
        self.steps = Steps()
        self._found = Found({}, {}, {})
        self._strategies: dict[Outline, Strategies] = {}

    def strategies(self, outline: Outline, rules: Sequence[Rule]) -> Strategies:
        known = self._strategies.get(outline)
        return known or self._strategies.setdefault(outline, Strategies(outline, rules, self.planner, self._found))

    @property
    def entries(self) -> int:
        nearest, adapted, seeds = self._found
        own = _ENTRIES_PER_OUTLINE * len(self._strategies) + len(nearest) + len(adapted) + len(seeds)
        return own + self.steps.entries + self.planner.entries + self.planner.devices.entries


_kept: dict[Hashable, Memos] = {}  # the one that was used last comes last
_described = remembered(Devices)  # only to be compared, so they never grow


def known_devices(target: Target, size: int, shardings: tuple[Sharding, ...], replicas: int) -> Devices:
    """Those of an earlier program, if they are alike: layouts are made of their axes, and so mean nothing on others."""
    cuts = target.capabilities.wiring.cuts(size)
    devices = _described(size, shardings, replicas, cuts)
    if target.machine and devices.is_anonymous:  # an automatic plan may name them
        return Devices(size, shardings, replicas, cuts)
    key = devices.likeness, target.likeness
    known = _kept.pop(key, None)
    memos = _kept[key] = known or Memos(Devices(size, shardings, replicas, cuts), target)
    trim()
    return memos.planner.devices


def memos_for(devices: Devices, target: Target) -> Memos:
    memos = _kept.get((devices.likeness, target.likeness))
    return memos if memos and memos.planner.devices is devices else Memos(devices, target)


def trim() -> None:
    """Forget the least recently used, down to the bounds. Programs that are using them go on doing so."""
    entries = 0
    for place, (key, memos) in enumerate(reversed(_kept.copy().items())):
        entries += memos.entries
        if entries > MAX_ENTRIES or place >= _MAX_KEPT:
            _kept.pop(key, None)
