"""Decides whether what the devices hold is the expected result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardpass.verification.placement import Placement
from shardpass.verification.samples import Array, finfo, is_inexact, widen

_MOST_EXCUSED = 0.05
"""A result that rounding alone moves by more than this share of its size says nothing about the partitioner."""


@dataclass(frozen=True, slots=True)
class Expectation:
    """A result, and how far each element may be from it."""

    value: Array
    slack: float | Array

    @staticmethod
    def up_to_rounding(value: Array, epsilon: float) -> Expectation:
        """Allows for sums in another order, whose error is relative to the largest element and not to each."""
        if not is_inexact(value.dtype):
            return Expectation(value, 0.0)
        epsilon = max(epsilon, float(finfo(value.dtype).eps) / 2)
        return Expectation(value, _size(value) * epsilon * (256 if epsilon < 1e-5 else 8 if epsilon < 1e-2 else 2))

    def loosened(self, nudged: Sequence[Array]) -> Expectation:
        """Also allows for the program's own sensitivity, seen in its results for slightly different arguments."""
        moves = np.max([_distance(other, self.value) for other in nudged], axis=0)
        unstable = np.isinf(moves)
        noise = float(np.max(moves, where=~unstable, initial=0))
        return Expectation(self.value, np.where(unstable, np.inf, self.slack + 8 * noise))

    @property
    def is_vague(self) -> bool:
        return bool(self.value.size and np.median(self.slack) > 2 * _MOST_EXCUSED * _size(self.value))

    def difference(self, placement: Placement, buffers: Sequence[Array]) -> str | None:
        """Names the first device that holds something else, and an element that shows it."""
        slack = np.broadcast_to(self.slack, self.value.shape)
        faults = []
        for piece, held in placement.read(buffers):
            wrong = _distance(held, np.asarray(self.value[piece.region])) > slack[piece.region]
            if wrong.any():
                faults.append((piece, held, np.asarray(wrong)))
        if not faults:
            return None
        piece, held, wrong = faults[0]
        local = tuple(int(i) for i in np.unravel_index(wrong.argmax(), wrong.shape))
        index = tuple(part.start + i for part, i in zip(piece.region, local))
        others = sorted(device for other, _, _ in faults[1:] for device in other.devices)
        return (
            f"{'in the sum over' if len(piece.devices) > 1 else 'on'} {_devices(piece.devices)}: "
            f"{f'element {list(index)}' if index else 'it'} is {held[local]!s}, expected {self.value[index]!s} "
            f"({wrong.sum()} of {wrong.size} wrong there{f'; also wrong on {_devices(others)}' if others else ''})"
        )


def _devices(ids: Sequence[int]) -> str:
    listed = ", ".join(map(str, ids[:8])) + (f" and {len(ids) - 8} more" if len(ids) > 8 else "")
    return f"device{'s' if len(ids) > 1 else ''} {listed}"


def _size(value: Array) -> float:
    wide = np.abs(widen(value))
    return float(np.max(wide, where=np.isfinite(wide), initial=0))


def _distance(left: Array, right: Array) -> Array:
    """0 between two NaNs; infinite between unequal integers, and between a number and what is none."""
    a, b = widen(left), widen(right)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    apart = np.abs(a - b) if is_inexact(left.dtype) else np.inf
    return np.where(same, 0.0, np.where(np.isnan(apart), np.inf, apart))
