"""Prices a program by running the real rest of the pipeline on it. The code that this makes is the code emitted."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from shardpass.cost.simulation import Simulation
from shardpass.stages import PerDevice, Solved, Stage, verify_stage
from shardpass.target.target import Target
from shardpass.tune.objective import Figures, Objective, Score

# A multiple of the peak. Overlap seldom lowers one by more than this.
LEANER_AT_BEST = 1.25
LARGE = 4000  # ops. In a larger program each screen takes a good part of a second, and an evaluation several


class Transformation(Protocol):
    def apply(self, program: Any, context: Context) -> Stage: ...
    def could_hide(self, step: Simulation) -> float: ...


class BoundPass(NamedTuple):
    transformation: Transformation
    context: Context

    def run(self, stage: Stage) -> Stage:
        made = self.transformation.apply(stage, self.context)
        if self.context.verifies:
            verify_stage(made)
        return made


@dataclass(frozen=True, eq=False)
class Context:
    """What a pass is given. `lowering` and then `overlap` are the passes of the later phases, up to the emitted code.

    Those of its own phase are not among them: they start from its winner, and can only improve on that.
    With `refits`, a later pass makes a program again from its annotations if it holds too much.
    """

    target: Target
    objective: Objective
    lowering: tuple[BoundPass, ...]
    overlap: tuple[BoundPass, ...]
    verifies: bool
    refits: bool


class Candidate:
    """Per-device code, and the score of its first function. The passes of overlap run only as far as is needed.

    One that cannot fit may stand in for a search that is `postponed`, in the hope that it will be made again anyway.
    """

    def __init__(self, lowered: PerDevice, context: Context) -> None:
        assert lowered.solved is not None
        self.solved = lowered.solved
        self.postponed: Callable[[], Candidate] | None = None
        self._code = lowered
        self._pending = deque(context.overlap)
        self._target = context.target
        self._limit = context.objective.limit
        plain = lowered.simulation(context.target)
        self.lowered = Figures(plain.seconds, plain.exposed_seconds, plain.peak_bytes)

    @property
    def code(self) -> PerDevice:
        while self._pending:
            self._advance()
        return self._code

    @property
    def is_finished(self) -> bool:
        return not self._pending

    def settled(self) -> Candidate:
        """It, or the outcome of the search that it stands in for, whose strategies are then assigned."""
        return self.postponed() if self.postponed else self

    def _advance(self) -> None:
        made = self._pending.popleft().run(self._code)
        assert isinstance(made, PerDevice)
        self._code = made

    def at_best(self) -> Iterator[Score]:
        """Before each pass that is left, the score if those hid all that they could. Most candidates lose even so."""
        peak = self.lowered.peak_bytes
        if peak > self._limit:
            peak /= LEANER_AT_BEST
        while self._pending:
            step = self._code.simulation(self._target)
            hidden = min(step.exposed_seconds, sum(each.transformation.could_hide(step) for each in self._pending))
            yield Figures(step.seconds - hidden, step.exposed_seconds - hidden, peak)
            if peak > self._limit:
                return
            self._advance()

    @property
    def simulation(self) -> Simulation:
        return self.code.simulation(self._target)

    @property
    def _score(self) -> Figures | Simulation:
        """One that cannot fit even at best counts as it was lowered."""
        return self.lowered if self.lowered.peak_bytes > self._limit * LEANER_AT_BEST else self.simulation

    @property
    def seconds(self) -> float:
        return self._score.seconds

    @property
    def exposed_seconds(self) -> float:
        return self._score.exposed_seconds

    @property
    def peak_bytes(self) -> float:
        return self._score.peak_bytes


@dataclass(frozen=True, kw_only=True)
class Decided:
    """A stage of which the later passes of `context` have made the `winner` already."""

    winner: Candidate
    context: Context


@dataclass(frozen=True)
class Tuned(Solved, Decided):
    pass


def standing_in(stage: Stage | Decided | None) -> Candidate | None:
    """Its winner, if that stands in for a postponed search."""
    return stage.winner if isinstance(stage, Decided) and stage.winner.postponed else None


def evaluate(stage: Stage, context: Context) -> Candidate:
    for step in context.lowering:
        if isinstance(stage, Decided) and stage.context.lowering[0] is step:
            return stage.winner
        stage = step.run(stage)
    assert isinstance(stage, PerDevice)
    return Candidate(stage, context)
