"""Chooses the mesh, the shardings that a module leaves open, and what it takes to fit.

Sketches say how the work is split. The best few, each with a few ways to store the arguments, become annotations such
as a user would write. A screen simulates those as they propagate, with what each must recompute. Where that is much,
all is done again for ever more microbatches. The best few of all are proposed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from shardpass.cost.estimate import Economy, Estimate, estimate_of
from shardpass.errors import ShardpassError
from shardpass.graph.module import Graph
from shardpass.graph.ops import Function, walk
from shardpass.placement.devices import by_mesh_axis
from shardpass.placement.sharding import Mesh
from shardpass.solve.composites import composite_rule
from shardpass.solve.problem import Problem
from shardpass.solve.signature import Signatures
from shardpass.stages import Annotated
from shardpass.transforms.proposal import Proposal, Proposals
from shardpass.tune.choosing import choose
from shardpass.tune.drafting import AutoPlan, Drafter
from shardpass.tune.evaluation import LARGE, Candidate, Context, Decided, evaluate
from shardpass.tune.fitting import Batched, Fitter, Outcome, batchings, rounds, with_entry
from shardpass.tune.ladder import Means
from shardpass.tune.objective import Figures, Score
from shardpass.tune.roles import DATA, named_mesh
from shardpass.tune.screening import UNHIDDEN
from shardpass.tune.sketches import Sketch, Sketcher

# Ops that may be lowered and simulated in all, and the least and most plans that are. It bounds the search by work.
_WORK, _FEWEST_PLANS, _MOST_PLANS = 20_000, 3, 10
_RESTORED = 2  # the least sketches that are tried with every way to store the arguments
_FINALISTS = 3  # plans that are evaluated, which takes several times as long
# A share of the step, for which a plan may take the place of a leaner one, or of one that is simpler to write.
_LEAST_GAIN = 0.01
_PER_INTRICACY = 0.005  # of the step, in the screen
_NEAR = 0.05  # of the step: the usual gap between a screen and an evaluation

AS_IT_IS = Means(recompute=False, microbatch=False, offload=False, offload_state=False)


@dataclass(frozen=True, eq=False)
class Rated:
    """A plan for a planner's function. It is screened, and then evaluated, when a figure is first asked for."""

    plan: AutoPlan
    planner: Planner
    means: Means = AS_IT_IS

    @cached_property
    def fitter(self) -> Fitter:
        planner = self.planner
        return Fitter(self.plan.applied(planner.function), planner.signatures, planner.objective, self.means)

    @property
    def promise(self) -> tuple[float, float]:
        """The simpler of two plans counts as a little quicker."""
        excess, seconds = self.fitter.promise
        return excess, seconds * (1 + _PER_INTRICACY * self.plan.intricacy)

    @cached_property
    def outcome(self) -> Outcome:
        with self.named():
            if any(self.means):
                return self.fitter.outcome(self.planner.evaluated)
            function, copy = (self.plan.applied(self.planner.function) for _ in range(2))
            return Outcome(function, self.planner.evaluated(copy), ())

    @cached_property
    def estimate(self) -> Estimate:
        with self.named():
            return estimate_of(self.outcome.candidate.simulation)

    @contextmanager
    def named(self) -> Iterator[None]:
        """Meanwhile the axes have the names of its mesh."""
        devices = self.planner.graph.devices
        before = devices.grids[0].mesh
        devices.rename(self.plan.mesh or before)
        try:
            yield
        finally:
            devices.rename(before)


class Planner:
    """Rates plans for the first function of a graph. With `names_mesh`, each plan gets the mesh that suits it."""

    def __init__(
        self, graph: Graph, context: Context, names_mesh: bool = False, batched: Batched | None = None
    ) -> None:
        if context.target.machine is None:
            raise ShardpassError("choosing shardings needs a target with speeds and memory, such as h100")
        self.graph, self.batched = graph, batched or Batched(graph.functions[0])
        self.function = self.batched.function
        self.objective = replace(context.objective, memory_price=0.0)  # no plan is the one that the user had in mind
        self.signatures = Signatures(graph.devices, context.target, composite_rule)
        self.context, self.names_mesh = context, names_mesh
        self.screened: list[Rated] = []  # the most promising first

    @cached_property
    def size(self) -> int:
        """In ops."""
        return max(1, sum(1 for _ in walk(self.function.body)))

    def evaluated(self, function: Function) -> Candidate:
        graph = with_entry(self.graph, function)
        graph.annotated = graph.devices.size > 1 or len(function.body.ops) != len(self.graph.functions[0].body.ops)
        # Strategies and moves follow the mesh's axes, so those that were found under another mesh do not serve.
        return evaluate(Annotated(graph, signatures=None if self.names_mesh else self.signatures), self.context)

    def best(self, means: Means = AS_IT_IS) -> list[Rated]:
        """The chosen plan, and then its rivals."""
        found: list[Rated] = []
        for ways in rounds(self._screens(means), lambda each: each.fitter):
            ranked = self._decided(sorted(ways, key=lambda each: each.promise))
            with ranked[0].named():
                if self.objective.fits(ranked[0].outcome.candidate):
                    return ranked
                found = min(found or ranked, ranked, key=lambda each: each[0].outcome.candidate.peak_bytes)
        return found

    def _screens(self, means: Means) -> Iterator[list[Rated]]:
        yield self._screen(means)
        for batched in batchings(self.function, self.signatures, means):
            planner = Planner(self.graph, self.context, self.names_mesh, batched)
            planner.signatures = self.signatures
            yield planner._screen(means)

    def _decided(self, ranked: list[Rated]) -> list[Rated]:
        distinct: dict[tuple[str, ...], Rated] = {}
        for each in ranked:
            distinct.setdefault(tuple(f"{figure:.3g}" for figure in each.fitter.expected), each)
        is_tight, (excess, seconds) = not self.objective.fits(ranked[0].fitter.plain), ranked[0].promise
        is_large, finalists = self.size > LARGE, list(islice(distinct.values(), _FINALISTS))
        # Of the near ones, the simplest and then the leanest goes first. Where memory is short, the quickest does.
        near = [each for each in finalists if each.promise <= (excess, seconds * (1 + _NEAR * (not is_tight)))]
        first = min(near, key=lambda each: (each.plan.intricacy, each.fitter.expected.peak_bytes))
        first = finalists[0] if is_large else first  # the screen alone ranks large plans that fit
        others = sorted((each for each in finalists if each is not first), key=lambda each: each.fitter.expected[2])
        evaluated = {first.outcome.candidate: first}

        def proposals(best: Candidate) -> Proposals[Candidate]:
            for each in () if is_large and self.objective.fits(best) else others:
                holder, is_hopeless = evaluated[best], each.promise[0] and self.objective.fits(best)
                gain = _LEAST_GAIN * (each.plan.intricacy >= holder.plan.intricacy)
                hope = _at_best(each.fitter.expected, holder.fitter.expected, best)
                if not (is_tight and is_hopeless) and self.objective.prefers(hope, best, gain):
                    with each.named():
                        evaluated[each.outcome.candidate] = each
                        best = yield Proposal(each.outcome.candidate, least_gain=gain)
            if not is_tight:  # the hints may bar what the layout search would find
                bare = replace(evaluated[best], plan=replace(evaluated[best].plan, hints={}))
                with bare.named():
                    evaluated[bare.outcome.candidate] = bare
                    yield Proposal(bare.outcome.candidate, least_gain=_LEAST_GAIN)

        with first.named():  # the passes of overlap run late, and follow the mesh's axes
            start = first.outcome.candidate
            chosen = evaluated[choose(start, proposals(start), self.objective)[0]]
        return [chosen, *(each for each in finalists if each.plan.arguments is not chosen.plan.arguments)]

    def _screen(self, means: Means) -> list[Rated]:
        runs = by_mesh_axis(self.graph.devices.grids[0].axes)
        sketcher = Sketcher(Problem(self.function, self.signatures))
        sketches = sketcher.sketches(runs)
        drafter = Drafter(sketcher, runs, self.context.target, self.names_mesh)
        affordable = _WORK // max(len(sketcher.problem.nodes), 1)
        tried = self._tried(drafter, sketches, affordable, means)
        if all(each.promise[0] for each in tried):
            tried += self._tried(drafter, sorted(sketches, key=lambda sketch: sketch.touched), affordable, means)
        is_annotated = any(port and port.layout.axes for port in self.function.annotations)
        unplanned = Rated(self._unplanned(), self, AS_IT_IS if tried and not is_annotated else means)
        self.screened = sorted([unplanned, *tried], key=lambda each: each.promise)
        return self.screened

    def _unplanned(self) -> AutoPlan:
        axes, function = self.graph.devices.grids[0].axes, self.function
        stated = [port for port in function.annotations if port]
        mesh = named_mesh(dict.fromkeys(axes, DATA), stated) if self.names_mesh else None
        return AutoPlan(function.argument_annotations, function.result_annotations, mesh=mesh)

    def _tried(self, drafter: Drafter, sketches: Sequence[Sketch], affordable: int, means: Means) -> list[Rated]:
        """Sketches are compared with the leanest storage. The best get the others, within the `affordable` plans."""
        is_costly = self.batched.count > 1 and self.size > LARGE
        allowed = 1 if is_costly else min(max(affordable, _FEWEST_PLANS), _MOST_PLANS)
        restored = max(_RESTORED, (affordable - allowed) // len(drafter.storages))

        def drafted(sketch: Sketch, storages: slice) -> list[tuple[Sketch, Rated]]:
            return [(sketch, Rated(plan, self, means)) for plan in drafter.plans(sketch.styles, storages)]

        tried: list[tuple[Sketch, Rated]] = []
        for sketch in sketches:
            if len(tried) < allowed:
                tried += drafted(sketch, slice(1))
        ranked = sorted(tried, key=lambda pair: pair[1].promise)
        if ranked and not self.objective.fits(ranked[0][1].fitter.plain):
            restored = min(restored, 1)  # memory is short already, and each screen takes several times as long
        for sketch, _ in ranked[:restored]:
            tried += drafted(sketch, slice(1, None))
        return [rated for _, rated in tried]


def _at_best(rival: Figures, known: Figures, outcome: Candidate) -> Figures:
    """If the later passes did for it what they did for a known plan, and hid still more of what that left waiting."""

    def scaled(figure: Callable[[Score], float]) -> float:
        return figure(rival) * min(1.0, figure(outcome) / (figure(known) or 1))

    exposed = scaled(lambda score: score.exposed_seconds) * UNHIDDEN
    busy = scaled(lambda score: score.seconds - score.exposed_seconds)
    return Figures(busy + exposed, exposed, scaled(lambda score: score.peak_bytes))


@dataclass(frozen=True)
class Planned(Annotated, Decided):
    """An annotated program whose open shardings were chosen: by the first of the `plans`, which are the best found.

    The `planner` is that of the program as it came, without microbatches.
    """

    planner: Planner
    plans: Sequence[Rated]
    economies: tuple[Economy, ...]

    @property
    def fits(self) -> bool:
        return self.context.objective.fits(self.winner.simulation)


def choose_plan(graph: Graph, context: Context, means: Means) -> Planned:
    """The best, whether it fits or not. It names the mesh, if the module has none."""
    devices, is_free = graph.devices, graph.devices.is_anonymous
    if is_free:
        devices.rename(Mesh(tuple((f"axis_{n}", axis.size) for n, axis in enumerate(devices.grids[0].axes))))
    planner = Planner(graph, context, names_mesh=is_free)
    ranked = planner.best(means)
    best, whole = ranked[0], planner.screened[0].fitter.plain
    devices.rename(best.plan.mesh or devices.grids[0].mesh)
    function, winner, own = best.outcome
    economies = (*best.planner.batched.economies(best.fitter.plain, whole), *own)
    made = replace(with_entry(graph, function), annotated=winner.solved.graph.annotated)
    return Planned(made, planner, ranked, economies, winner=winner, context=context)
