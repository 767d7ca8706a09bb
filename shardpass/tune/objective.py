"""What makes one program better than another."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from shardpass.cost.memory import WORTH_SAVING
from shardpass.target.target import Target

# The share of the step that must be gained for each share by which the peak grows. The price rises with that
# share: 2.4% for a tenth more, 20% for half as much again, and 60% for twice as much.
_MEMORY_PRICE = 0.2
# A share of the peak, beyond which a difference is plainly no error of the estimate.
_MARKED = 0.1
# Bytes that are not worth a thought: on a machine, and in programs of unknown scale.
_MACHINE_ALLOWANCE, _ALLOWANCE = 1 << 20, 1 << 14
# A share of the device's memory. A back end needs some for itself, and XLA may hold 10% more than the estimate.
_USABLE = 0.85


class Score(Protocol):
    """Without a machine, the seconds are those that the price of the traffic stands for."""

    @property
    def seconds(self) -> float: ...
    @property
    def exposed_seconds(self) -> float: ...
    @property
    def peak_bytes(self) -> float: ...


class Figures(NamedTuple):
    """A score without code."""

    seconds: float
    exposed_seconds: float
    peak_bytes: float


@dataclass(frozen=True)
class Objective:
    """The shortest step that holds at most `limit` bytes. Below a `budget` that the user states, memory has no price.

    A back end's own schedule waits longer than the simulated one, by the share `doubt`.
    """

    limit: float
    budget: int | None
    allowance: int
    doubt: float
    memory_price: float

    @staticmethod
    def of(target: Target, budget: int | None, is_planning: bool) -> Objective:
        """An automatic plan answers for fitting, so it leaves some of the memory unused."""
        price = _MEMORY_PRICE if budget is None else 0.0
        if target.machine is None:
            return Objective(math.inf if budget is None else budget, budget, _ALLOWANCE, 0.0, price)
        room = target.machine.memory_bytes * (_USABLE if is_planning else 1)
        doubt = target.habits.schedule_doubt if target.overlap == "scheduler" else 0.0
        return Objective(room if budget is None else budget, budget, _MACHINE_ALLOWANCE, doubt, price)

    def beside(self, usual_bytes: float) -> Objective:
        """Where time is not known, memory cannot be traded for it: a change may then add a little to the usual."""
        if self.budget is not None:
            return self
        return replace(self, limit=min(self.limit, usual_bytes * (1 + _MARKED) + self.allowance))

    def fits(self, score: Score) -> bool:
        return score.peak_bytes <= self.limit

    def prefers(self, new: Score, old: Score, least_gain: float = 0.0) -> bool:
        if not self.fits(old) and (self.fits(new) or new.peak_bytes < old.peak_bytes * (1 - WORTH_SAVING)):
            return True
        gain = self._cost(old) - self._cost(new)
        if gain <= 0 or new.peak_bytes > max(self.limit, old.peak_bytes):
            return False
        if new.peak_bytes * (1 + _MARKED) + self.allowance < old.peak_bytes:
            return True  # a gain within the error counts if much memory comes with it
        growth = max(0.0, new.peak_bytes - old.peak_bytes - self.allowance) / (old.peak_bytes or 1)
        return gain > self._cost(old) * max(least_gain, self.memory_price * growth * (1 + 2 * growth))

    def _cost(self, score: Score) -> float:
        return score.seconds + self.doubt * score.exposed_seconds
