"""Makes a step fit: proposes to recompute, to offload, and to run in microbatches."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from shardpass.cost.estimate import Economy
from shardpass.graph.cloning import clone
from shardpass.graph.module import Graph
from shardpass.graph.ops import Function, blocks
from shardpass.mlir.locations import position_of
from shardpass.rules.lookup import rewrite_for
from shardpass.solve.preparation import propagated
from shardpass.solve.problem import Problem
from shardpass.solve.seed import seed
from shardpass.solve.signature import Signatures
from shardpass.stages import Annotated, PerDevice, Solved
from shardpass.transforms.batches import batches_of, cuts_of
from shardpass.transforms.logical.simplify import simplify
from shardpass.transforms.memory.microbatches import in_microbatches
from shardpass.transforms.memory.stretches import tapes_of
from shardpass.transforms.parts import Parts
from shardpass.transforms.proposal import Proposal, Proposals
from shardpass.tune.choosing import choose
from shardpass.tune.evaluation import LARGE, LEANER_AT_BEST, Candidate, Context, Decided, evaluate, standing_in
from shardpass.tune.ladder import Ladder, Means, Rung
from shardpass.tune.objective import Figures, Objective
from shardpass.tune.screening import promise, screen

_HEADROOM = 0.06  # of the limit, left for what the overlap passes fetch ahead
_MOST_SCREENS, _MOST_EVALUATIONS = 3, 3  # to correct the ladder's sum of bytes by a simulated peak
_WORTH_TRYING = 0.02  # of the step: what must be at stake for another count of microbatches, or another evaluation
_LEAST_FREED = 0.05  # of the peak. If twice the microbatches free less, and it still does not fit, more will not help
_KEPT_SHARE = 0.95  # of the room beside the arguments; gradients and one layer's own values take the rest
# A share of the step. In ten train steps, twice the microbatches paid only where they spared more than this.
_PRICE_OF_HALVING = 0.08

Screened = TypeVar("Screened")


class Outcome(NamedTuple):
    """An annotated function, its code, and what was done to it for memory's sake."""

    function: Function
    candidate: Candidate
    economies: tuple[Economy, ...]


class Fitter:
    """For one annotated function, which it owns. `plain` has its figures as it is: those `evaluated`, or a screen's."""

    def __init__(
        self,
        function: Function,
        signatures: Signatures,
        objective: Objective,
        means: Means,
        evaluated: Candidate | None = None,
    ) -> None:
        self.function, self._signatures, self._objective, self._means = function, signatures, objective, means
        self._goal = objective.limit * (1 - _HEADROOM)
        self._by_kept: dict[float, Figures] = {}
        self._solved = next(iter(evaluated.solved.problems)) if evaluated else None
        self.plain = evaluated.lowered if evaluated else screen(self._problem, self._goal)

    def _screen(self, function: Function) -> Figures:
        return screen(propagated(function, self._signatures), self._goal)

    @cached_property
    def _problem(self) -> Problem:
        if self._solved and self._solved.function is self.function:
            return self._solved
        seed(problem := propagated(self.function, self._signatures))
        return problem

    @cached_property
    def _ladder(self) -> Ladder:
        return Ladder(self._problem, self._means)

    @cached_property
    def _lean(self) -> Figures:
        rung = self._ladder.leanest
        return screen(propagated(self._ladder.applied(rung), self._signatures), 0.0) if rung.changes else self.plain

    @cached_property
    def _allowed(self) -> float:
        """The kept bytes at which the peak is expected to reach the goal."""
        return self._ladder.leanest.kept + self._goal - self._lean.peak_bytes

    @property
    def _must_save(self) -> bool:
        return not self._objective.fits(self.plain) and (self._means.recompute or self._means.offload)

    @cached_property
    def expected(self) -> Figures:
        """Its figures once it is made to fit, as far as it can be."""
        if not self._must_save:
            return self.plain
        rung = self._ladder.within(self._allowed)
        figures, peak = self._screened(rung), self._lean.peak_bytes + rung.kept - self._ladder.leanest.kept
        if rung.kept < self._ladder.leanest.kept and figures.peak_bytes > self._goal:
            # What is offloaded comes back, and may be there at the peak.
            peak = max(peak, self._screened(self._ladder.within(-math.inf)).peak_bytes)
        return figures._replace(peak_bytes=peak)  # a miss is corrected later, by a slightly leaner rung

    def _screened(self, rung: Rung) -> Figures:
        if rung.kept not in self._by_kept:
            self._by_kept[rung.kept] = self._screen(self._ladder.applied(rung))
        return self._by_kept[rung.kept]

    @property
    def promise(self) -> tuple[float, float]:
        return promise(self.expected, self._objective.limit)

    @property
    def should_fit(self) -> bool:
        return self._objective.fits(self.expected)

    @property
    def has_overhead(self) -> bool:
        """Whether it does not fit, or pays so much for that that microbatches might do better."""
        if not self._must_save or not self.should_fit:
            return not self.should_fit
        best = self._ladder.within(math.inf)
        return self._ladder.within(self._allowed).seconds - best.seconds > _WORTH_TRYING * self.expected.seconds

    def guessed(self, rate: Callable[[Function], Candidate]) -> PerDevice | None:
        """A large step is first evaluated with no screen, keeping as much as its arguments leave room for.

        None if it then does not fit, or recomputes so much that microbatches might do better.
        """
        if not self._means.recompute or len(self._problem.nodes) <= LARGE or self._has_stacks:
            return None
        allowed = _KEPT_SHARE * (self._goal - self._ladder.argument_bytes)
        if allowed < self._ladder.leanest.kept:
            return None
        rung, halved = self._ladder.within(allowed), self._ladder.within(2 * allowed)
        if not rung.changes or rung.seconds - halved.seconds > _PRICE_OF_HALVING * (self.plain.seconds + rung.seconds):
            return None
        made = rate(self._ladder.applied(rung))
        return replace(made.code, economies=tuple(self._ladder.economies(rung))) if self._objective.fits(made) else None

    def outcome(self, rate: Callable[[Function], Candidate]) -> Outcome:
        """`rate` evaluates a function that it may change."""
        outcomes: dict[Candidate, Outcome] = {}

        def tried(rung: Rung | None) -> Candidate:
            function = self._ladder.applied(rung) if rung and rung.changes else self.function
            made = rate(replace(function, body=clone(function.body)))
            outcomes[made] = Outcome(function, made, tuple(self._ladder.economies(rung)) if rung else ())
            return made

        def proposals(best: Candidate, allowed: float) -> Proposals[Candidate]:
            """What is kept falls by what the last one held too much."""
            latest, kept = best, math.inf
            for _ in range(_MOST_EVALUATIONS):
                if outcomes[latest].economies:
                    allowed -= latest.peak_bytes - self._goal
                if self._objective.fits(latest) or (rung := self._ladder.within(allowed)).kept >= kept:
                    return
                kept, allowed = rung.kept, min(allowed, rung.kept)
                yield Proposal(latest := tried(rung))

        def quicker() -> Proposals[Candidate]:
            rung = self._quickest(self._ladder.within(math.inf))
            if self._screened(rung).seconds < (1 - _WORTH_TRYING) * self.plain.seconds:
                yield Proposal(tried(rung))

        if self._must_save and self.plain.peak_bytes > self._objective.limit * LEANER_AT_BEST:
            first = tried(rung := self._quickest(self._calibrated()))
            return outcomes[choose(first, proposals(first, rung.kept), self._objective)[0]]
        first = tried(None)
        if not self._objective.fits(first) and (self._means.recompute or self._means.offload):
            allowed = self._calibrated().kept - max(0.0, first.peak_bytes - max(self.plain.peak_bytes, self._goal))
            return outcomes[choose(first, proposals(first, allowed), self._objective)[0]]
        if self._means.recompute and self._has_stacks:
            return outcomes[choose(first, quicker(), self._objective)[0]]
        return outcomes[first]

    @cached_property
    def _has_stacks(self) -> bool:
        return any(any(tapes_of(block)) for block in blocks(self.function.body))

    def _quickest(self, rung: Rung) -> Rung:
        """It or a leaner one. What a stack costs depends on how its writes and reads fuse, which only a screen sees."""
        rivals = [rung, *self._ladder.leaner(rung)] if self._has_stacks else [rung]
        return (
            min(rivals, key=lambda each: promise(self._screened(each), self._objective.limit)) if rivals[1:] else rung
        )

    def _calibrated(self) -> Rung:
        """The richest rung that a screen finds to fit; or else the leanest that was tried."""
        allowed, screened = self._allowed, dict[float, tuple[Rung, Figures]]()
        for _ in range(_MOST_SCREENS):
            if (rung := self._ladder.within(allowed)).kept in screened:
                break
            screened[rung.kept] = rung, (figures := self._screened(rung))
            if abs(room := self._goal - figures.peak_bytes) < _HEADROOM / 2 * self._goal:
                break
            allowed = rung.kept + room
        most = self._goal * (1 + _HEADROOM / 2)
        return min(screened.values(), key=lambda each: (max(each[1].peak_bytes, most), -each[0].kept))[0]


@dataclass(frozen=True, eq=False)
class Batched:
    """A function in `count` microbatches. The values that it sums over them are made at these locations."""

    function: Function
    count: int = 1
    accumulated: tuple[Any, ...] = ()

    def economies(self, own: Figures, whole: Figures) -> list[Economy]:
        """`whole` are the figures without microbatches; both are before any other economy."""
        if self.count == 1:
            return []
        freed, seconds = round(whole.peak_bytes - own.peak_bytes), own.seconds - whole.seconds
        places = dict.fromkeys(position_of(loc) for loc in self.accumulated)
        split = Economy(f"run in {self.count} microbatches", position_of(self.function.loc), freed, seconds)
        return [split, *(Economy("accumulated", position, 0, 0.0) for position in places)]


def batchings(function: Function, signatures: Signatures, means: Means) -> Iterator[Batched]:
    """In ever more microbatches, each count a multiple of the last."""
    target = signatures.context.target
    has = target.capabilities
    if not (means.microbatch and target.reassociate and has.may_add("while") and has.dynamic_offsets):
        return
    batches, count = batches_of(function.body, signatures.rule_of), 1
    while batches and count < batches[0].size:
        count *= next(factor for factor in range(2, batches[0].size + 1) if batches[0].size // count % factor == 0)
        cut = next(cuts_of(function.body, batches, Parts(count, True, are_global=True), signatures.rule_of), None)
        if cut is None and len(batches) == 1:
            return
        if cut is None:
            batches, count = batches[1:], 1
            continue
        batches = [cut.batch]
        body, summed = in_microbatches(function.body, cut)
        simplify(body, rewrite_for)
        yield Batched(replace(function, body=body), count, tuple(each.op.loc for each in summed if each.op))


def rounds(by_count: Iterable[list[Screened]], fitter: Callable[[Screened], Fitter]) -> Iterator[list[Screened]]:
    """Ways to run a step are given for ever more microbatches, the best first. These are the ones worth comparing.

    A caller who finds that none fits, though the screen said so, asks again and gets ways with more microbatches.
    """
    ways: list[Screened] = []
    before: Fitter | None = None
    for own in by_count:
        ways += own
        if not _is_worth_going_on(latest := fitter(own[0]), before):
            yield ways
            if not any(fitter(each).should_fit for each in ways):
                return
            ways = []
        before = latest
    yield from filter(None, [ways])


def _is_worth_going_on(latest: Fitter, before: Fitter | None) -> bool:
    if before is None or not latest.has_overhead:
        return latest.has_overhead
    (excess, seconds), (old_excess, old_seconds) = latest.promise, before.promise
    if old_excess:
        return excess < max(old_excess - _LEAST_FREED * (before.expected.peak_bytes - old_excess), 1)
    return not excess and seconds < old_seconds


def fit_memory(program: PerDevice | Decided, context: Context, means: Means) -> PerDevice:
    """A program that holds too much is made again from its annotations. `context` is that of those.

    What is done must bring it within the limit. Short of that, the user is better served by the plain warning.
    """
    if plain := standing_in(program if isinstance(program, Decided) else program.solved):
        return _fitted(plain.solved, context, means, plain) or plain.settled().code
    if isinstance(program, Decided):
        winner = program.winner
        return winner.code if context.objective.fits(winner) else _fitted(winner.solved, context, means) or winner.code
    if program.solved is None or context.objective.fits(program.simulation(context.target)):
        return program
    return _fitted(program.solved, context, means) or program


def _fitted(solved: Solved, context: Context, means: Means, plain: Candidate | None = None) -> PerDevice | None:
    if not any(means):
        return None
    objective = context.objective
    graph, signatures = solved.graph, solved.problems[0].signatures
    whole = Batched(graph.functions[0])
    fitter = cache(lambda each: Fitter(each.function, signatures, objective, means, plain if each is whole else None))

    def rate(function: Function) -> Candidate:
        return evaluate(Annotated(with_entry(graph, function), signatures=signatures), context)

    if plain and (guessed := fitter(whole).guessed(rate)):
        return guessed
    for ways in rounds(([each] for each in chain([whole], batchings(whole.function, signatures, means))), fitter):
        best = min(ways, key=lambda each: fitter(each).promise)
        outcome = fitter(best).outcome(rate)
        economies = (*best.economies(fitter(best).plain, fitter(whole).plain), *outcome.economies)
        if economies and objective.fits(outcome.candidate):
            return replace(outcome.candidate.code, economies=economies)
    return None


def with_entry(graph: Graph, function: Function) -> Graph:
    """A graph for one evaluation, which changes ops in place."""
    others = [replace(each, body=clone(each.body)) for each in graph.functions[1:]]
    return replace(graph, functions=[function, *others], annotated=True)
