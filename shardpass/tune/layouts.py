"""Chooses the strategies of a solved function.

The search's prices only screen: they guess what overlap will hide, and know nothing of the peak. So it runs under a
few settings, and each outcome is a proposal.
"""

from __future__ import annotations

from collections.abc import Callable

from shardpass.solve.peak import PeakScreen
from shardpass.solve.searcher import TOUCH_PRICES, Assignment, Searcher
from shardpass.solve.time_prices import TimePrices
from shardpass.stages import Solved
from shardpass.target.target import DEFAULT_BANDWIDTH
from shardpass.transforms.proposal import Proposal, Proposals
from shardpass.tune.choosing import Scored, choose
from shardpass.tune.evaluation import LARGE, LEANER_AT_BEST, Candidate, Context, Tuned, evaluate
from shardpass.tune.objective import Figures, Objective

# What traffic costs, as a share of its time, where other work could hide it: a hopeful guess, and a wary one.
_HOPEFUL, _WARY = 0.6, 1.0
# A share of the step. A plan that waits less than this leaves another guess nothing to gain.
_SETTLED = 0.02
# A share of the step. In 20 real steps that waited less, no rival gained over 0.3% more than the search said.
_LONG_WAIT = 0.05
# A share of the step. The propagated splits are the user's own plan, which is not given up for less.
_LEAST_GAIN = 0.02


class _Scores(dict[Assignment, Scored]):
    """The search often ends where it has ended before."""

    def __init__(self, searcher: Searcher, score: Callable[[], Scored]) -> None:
        self.searcher = searcher
        self._score = score

    def __missing__(self, assignment: Assignment) -> Scored:
        self.searcher.assign(assignment)
        return self.setdefault(assignment, self._score())

    def searched(self, touch: float = TOUCH_PRICES[0], resplit: bool = True) -> Scored:
        return self[self.searcher.searched(touch, resplit)]

    def settle(self, first: Scored, proposals: Proposals[Scored], objective: Objective) -> Scored:
        """Leaves the winner assigned."""
        self.searcher.assign(self.assignment_of(winner := choose(first, proposals, objective)[0]))
        return winner

    def assignment_of(self, wanted: Scored) -> Assignment:
        return next(assignment for assignment, score in self.items() if score is wanted)


def choose_layouts(program: Solved, context: Context, keep_signature: bool, thorough: bool) -> Solved:
    searcher = Searcher(program.problems[0], keep_signature, thorough)
    objective = context.objective
    if context.target.machine is None and objective.budget is None:
        _screen(searcher, objective)
        return program
    undecided = Solved(program.graph, program.problems)
    scores = _Scores(searcher, lambda: evaluate(undecided, context))
    if isinstance(program, Tuned):
        scores[searcher.seeds] = evaluate(program, context)
    first = scores.searched(resplit=context.target.machine is None)

    def settled() -> Candidate:
        first.postponed = None
        proposals = (_quicker if context.target.machine else _leaner)(scores, first, objective)
        return scores.settle(first, proposals, objective)

    if context.refits and _is_beyond_layouts(scores, first, objective):
        first.postponed = settled
    return Tuned(program.graph, program.problems, winner=first if first.postponed else settled(), context=context)


def _is_beyond_layouts(scores: _Scores[Candidate], first: Candidate, objective: Objective) -> bool:
    """Whether it would hold far too much even with the smallest tiles. It leaves the first assigned."""
    searcher, most = scores.searcher, objective.limit * LEANER_AT_BEST
    if first.lowered.peak_bytes <= most:
        return False
    screen = PeakScreen(searcher.problem, searcher.edges)
    searcher.searched(TOUCH_PRICES[-1])
    leanest = screen.peak_bytes()
    searcher.assign(scores.assignment_of(first))
    return first.lowered.peak_bytes * leanest > most * screen.peak_bytes()


def _screen(searcher: Searcher, objective: Objective) -> None:
    """With no machine and no budget, the search's price is the aim itself, and a rough peak will do."""
    found = searcher.searched(TOUCH_PRICES[0])
    if found != searcher.seeds:
        screen = PeakScreen(searcher.problem, searcher.edges)
        scores = _Scores(searcher, lambda: Figures(0.0, 0.0, screen.peak_bytes()))
        objective = objective.beside(scores[searcher.seeds].peak_bytes)
        scores.settle(scores[found], _leaner(scores, scores[found], objective), objective)


def _quicker(scores: _Scores[Candidate], first: Candidate, objective: Objective) -> Proposals[Candidate]:
    searcher = scores.searcher
    searcher.assign(searcher.seeds)
    prices = TimePrices(searcher.problem, searcher.classes, searcher.edges)
    prices.guess(_HOPEFUL)
    found, plain = searcher.searched(TOUCH_PRICES[0]), first.lowered
    is_large = len(searcher.problem.nodes) > LARGE  # a smaller one is lowered, as a rival may also win by its peak
    if is_large and objective.fits(plain) and plain.exposed_seconds < _LONG_WAIT * plain.seconds:
        gain = (searcher.price(scores.assignment_of(first)) - searcher.price(found)) / DEFAULT_BANDWIDTH
        if gain < _LEAST_GAIN * plain.seconds:
            return
    best = yield Proposal(hopeful := scores[found], least_gain=_LEAST_GAIN)
    was_too_hopeful = best is first or hopeful.lowered.exposed_seconds > plain.exposed_seconds
    if was_too_hopeful and best.exposed_seconds > _SETTLED * best.seconds and prices.guess(_WARY):
        wary = scores.searched()
        if objective.prefers(wary.lowered, hopeful.lowered):
            best = yield Proposal(wary, least_gain=_LEAST_GAIN if best is first else 0.0)
    if objective.fits(best):
        return
    best = yield Proposal(scores.searched(TOUCH_PRICES[-1]))
    if objective.fits(best):  # so a milder price may do
        for touch in TOUCH_PRICES[1:-1]:
            milder = scores.searched(touch)
            yield Proposal(milder)
            if objective.fits(milder):
                return


def _leaner(scores: _Scores[Scored], best: Scored, objective: Objective) -> Proposals[Scored]:
    """Until one fits: ever smaller tiles for ever more traffic, and at last the propagated layouts."""
    for touch in TOUCH_PRICES[1:]:
        if not objective.fits(best):
            best = yield Proposal(scores.searched(touch))
    if not objective.fits(best):
        yield Proposal(scores[scores.searcher.seeds])
