"""Runs the layout search on a problem, as often and at whichever prices it is asked to."""

from __future__ import annotations

from collections.abc import Sequence

from shardpass.analysis.donation import donations
from shardpass.solve.classes import fold
from shardpass.solve.problem import Problem
from shardpass.solve.search import Search
from shardpass.solve.strategies import Strategy
from shardpass.solve.terms import Terms

# The price of touching a byte, beside 1 for receiving it. The first only breaks ties; the others give up traffic
# for smaller tiles, and are tried in turn until the result fits.
TOUCH_PRICES = (2e-4, 2e-2, 8e-2, 0.3, 10.0)

# How many moves the search may price: in all, and without progress. Layered models settle well within these.
_EFFORT, _EFFORT_PER_OP = 60_000, 10
_STAMINA, _THOROUGH_STAMINA = 700, 30_000

Assignment = tuple[Strategy, ...]  # one for each class of ops


class Searcher:
    """Assigns strategies to a seeded problem."""

    def __init__(self, problem: Problem, keep_signature: bool, thorough: bool = False) -> None:
        frozen = keep_signature or any(op.constraint.group is not None for op in problem.hints)
        for node in (*problem.arguments, *problem.results):
            node.frozen = frozen
        for argument, result in donations(problem.function).items():  # so that a step can feed itself
            problem.arguments[argument].frozen = problem.results[result].frozen = True
        self.problem = problem
        self.classes, self.edges = fold(problem)
        for each in self.classes:
            each.passes_sums = problem.signatures.context.target.reassociate
        self.seeds = self._assignment()
        self._stamina = _THOROUGH_STAMINA if thorough else _STAMINA

    def assign(self, strategies: Sequence[Strategy]) -> None:
        for each, strategy in zip(self.classes, strategies):
            each.strategy = strategy
            for node in each.members:
                node.strategy = strategy

    def searched(self, touch: float, resplit: bool = True) -> Assignment:
        """What the search makes of the seeds. It is left assigned."""
        planner, effort = self.problem.signatures.context.planner, _EFFORT + _EFFORT_PER_OP * len(self.problem.nodes)
        while True:
            self.assign(self.seeds)
            Search(planner, touch, self._stamina, effort, resplit).improve(self.classes, self.edges)
            self.assign(self._assignment())
            if not self._bar_spoilers():
                return self._assignment()

    def price(self, strategies: Assignment) -> float:
        """What the search takes them to cost. They are left assigned."""
        self.assign(strategies)
        return Search(self.problem.signatures.context.planner, TOUCH_PRICES[0], 0, 0).price(self.classes, self.edges)

    def _assignment(self) -> Assignment:
        return tuple([each.strategy for each in self.classes])

    def _bar_spoilers(self) -> bool:
        """Keeps sums from passing where they would change moved data. Whether they did so anywhere."""
        passing = [each for each in self.classes if each.strategy.pending and each.passes_sums]
        spoilers = Terms(self.problem).spoilers() if passing else set()
        barred = [each for each in passing if not spoilers.isdisjoint(each.members)]
        for each in barred:
            each.passes_sums = False
        return bool(barred)
