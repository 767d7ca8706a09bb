"""Chooses the mesh, and the shardings that a module leaves open.

Sketches say how the work is split. The best few, each with a few ways to store the arguments, become annotations such
as a user would write. A screen simulates those as they propagate, and the best few of them are proposed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, pairwise
from typing import NamedTuple

from shardpass.analysis.donation import donations
from shardpass.cost.estimate import Estimate, estimate_of
from shardpass.cost.simulation import Simulation
from shardpass.errors import ShardpassError
from shardpass.graph.cloning import Values, clone, draft
from shardpass.graph.module import Graph
from shardpass.graph.ops import Constraint, ConstraintOp, Function, Op, Value
from shardpass.mlir.locations import position_of
from shardpass.placement.devices import by_mesh_axis
from shardpass.placement.layout import Annotation, Axes, Layout, clashes, count
from shardpass.placement.sharding import Mesh
from shardpass.solve.composites import composite_rule
from shardpass.solve.lowering import Lowering
from shardpass.solve.preparation import fused, propagated
from shardpass.solve.problem import Node, Problem
from shardpass.solve.seed import seed
from shardpass.solve.signature import Signatures
from shardpass.stages import Annotated
from shardpass.target.target import Target
from shardpass.transforms.proposal import Proposal, Proposals
from shardpass.tune.choosing import choose
from shardpass.tune.evaluation import Candidate, Context, Decided, evaluate
from shardpass.tune.objective import Figures, Score
from shardpass.tune.sketches import Sketch, Sketcher, Styles

# Ops that may be lowered and simulated in all, and the least and most plans that are. It bounds the search by work.
_WORK, _FEWEST_PLANS, _MOST_PLANS = 20_000, 3, 10
_RESTORED = 2  # the least sketches that are tried with every way to store the arguments
_FINALISTS = 3  # plans that are evaluated, which takes several times as long
_UNHIDDEN = 0.5  # the share of a plan's waiting that is assumed to outlast the overlap passes
_LEAST_GAIN = 0.01  # a share of the step, for which a plan may take the place of a leaner one
_SMALL = 1e-4  # of the arguments' bytes; a smaller argument is not worth a collective to store it split
_AXIS_NAMES = "xyzwvuts"


class NothingFitsError(ShardpassError):
    """Even the leanest plan holds more than a device may."""


@dataclass(frozen=True, eq=False)
class AutoPlan:
    """Annotations for a function: those of its ports, and `hints` that steer propagation at its products."""

    arguments: list[Annotation | None]
    results: list[Annotation | None]
    hints: dict[Value, Annotation]

    def applied(self, function: Function, values: Values | None = None) -> Function:
        """A clone with these annotations."""
        body = clone(draft(function.body, self._hinted), values)
        return replace(function, body=body, argument_annotations=self.arguments, result_annotations=self.results)

    def _hinted(self, ops: list[Op]) -> list[Op]:
        hinted: list[Op] = []
        for op in ops:
            hinted.append(op)
            for value in filter(self.hints.__contains__, op.results):
                hint = Constraint(self.hints[value], binds_operand=True)
                hinted.append(ConstraintOp(hint, [value], op.loc, op.manual).making(()))
        return hinted


class Screened(NamedTuple):
    """`figures` are those of the propagated layouts, with no search and no overlap."""

    plan: AutoPlan
    figures: Figures


@dataclass(frozen=True, eq=False)
class Rated:
    """It is evaluated when a figure is first asked for."""

    plan: AutoPlan
    planner: Planner

    @cached_property
    def candidate(self) -> Candidate:
        return self.planner.evaluated(self.plan)

    @cached_property
    def estimate(self) -> Estimate:
        return estimate_of(self.candidate.simulation)


class Planner:
    """Rates plans for the first function of a graph. With `names_mesh`, each plan gets the mesh that suits it."""

    def __init__(self, graph: Graph, context: Context, names_mesh: bool = False) -> None:
        if context.target.machine is None:
            raise ShardpassError("choosing shardings needs a target with speeds and memory, such as h100")
        self.graph = graph
        self.function = graph.functions[0]
        self.objective = replace(context.objective, memory_price=0.0)  # no plan is the one that the user had in mind
        self.signatures = Signatures(graph.devices, context.target, composite_rule)
        self._context = context
        self._names_mesh = names_mesh

    def annotated(self, plan: AutoPlan) -> Graph:
        functions = [plan.applied(self.function), *self.graph.functions[1:]]
        return replace(self.graph, functions=functions, annotated=self.graph.devices.size > 1)

    def evaluated(self, plan: AutoPlan) -> Candidate:
        graph = self.annotated(plan)
        graph.functions[1:] = [replace(each, body=clone(each.body)) for each in graph.functions[1:]]
        # Strategies and moves follow the mesh's axes, so those that were found under another mesh do not serve.
        stage = Annotated(graph, signatures=None if self._names_mesh else self.signatures)
        return evaluate(stage, self._context)

    def screened(self, plan: AutoPlan) -> Screened:
        problem = fused(propagated(plan.applied(self.function), self.signatures))
        seed(problem)
        step = Simulation(Lowering(problem).function(), self.signatures.simulator)
        return Screened(plan, Figures(step.seconds, step.exposed_seconds, step.peak_bytes))

    def promise(self, screened: Screened) -> tuple[float, float]:
        """The bytes by which it misses the limit, and its seconds after overlap."""
        seconds, exposed, peak = screened.figures
        return max(0.0, peak - self.objective.limit), seconds - (1 - _UNHIDDEN) * exposed

    def best(self, runs: list[Axes]) -> list[Rated]:
        """The chosen one of the plans that put a style on each run of axes, and then its rivals."""
        distinct: dict[Figures, Screened] = {}
        for each in sorted(self._screened_plans(runs), key=self.promise):
            distinct.setdefault(each.figures, each)
        finalists = {each: Rated(each.plan, self) for each in islice(distinct.values(), _FINALISTS)}
        leanest, *others = sorted(finalists, key=lambda each: each.figures.peak_bytes)
        evaluated: dict[Candidate, Screened] = {}

        def candidate(screened: Screened) -> Candidate:
            self._name_mesh(screened.plan)
            evaluated[finalists[screened].candidate] = screened
            return finalists[screened].candidate

        def proposals(best: Candidate) -> Proposals[Candidate]:
            for each in others:
                if self.objective.prefers(_at_best(each, evaluated[best], best), best, _LEAST_GAIN):
                    best = yield Proposal(candidate(each), least_gain=_LEAST_GAIN)

        first = candidate(leanest)
        chosen = evaluated[choose(first, proposals(first), self.objective)[0]]
        self._name_mesh(chosen.plan)
        return [finalists.pop(chosen), *finalists.values()]

    def best_of(self, plans: Iterable[AutoPlan]) -> Rated:
        rated = [Rated(plan, self) for plan in plans]

        def proposals() -> Proposals[Candidate]:
            for each in rated[1:]:
                yield Proposal(each.candidate, least_gain=0.0)

        winner = choose(rated[0].candidate, proposals(), self.objective)[0]
        return next(each for each in rated if each.candidate is winner)

    def _name_mesh(self, plan: AutoPlan) -> None:
        if self._names_mesh:
            self.graph.devices.rename(_mesh(_kept_together(self.graph.devices.grids[0].axes, plan)))

    def _screened_plans(self, runs: list[Axes]) -> list[Screened]:
        sketcher = Sketcher(Problem(self.function, self.signatures))
        sketches = sketcher.sketches(runs)
        drafter = _Drafter(sketcher, runs, self._context.target)
        affordable = _WORK // max(len(sketcher.problem.nodes), 1)
        tried = [self.screened(AutoPlan(self.function.argument_annotations, self.function.result_annotations, {}))]
        tried += self._tried(drafter, sketches, affordable)
        if not any(self.objective.fits(each.figures) for each in tried):
            tried += self._tried(drafter, sorted(sketches, key=lambda sketch: sketch.touched), affordable)
        return tried

    def _tried(self, drafter: _Drafter, sketches: Sequence[Sketch], affordable: int) -> list[Screened]:
        """Sketches are compared with the leanest storage. The best get the others, within the `affordable` plans."""
        allowed = min(max(affordable, _FEWEST_PLANS), _MOST_PLANS)
        restored = max(_RESTORED, (affordable - allowed) // len(drafter.storages))

        def screen(sketch: Sketch, storages: slice) -> list[tuple[Sketch, Screened]]:
            return [(sketch, self.screened(plan)) for plan in drafter.plans(sketch.styles, storages)]

        tried: list[tuple[Sketch, Screened]] = []
        for sketch in sketches:
            if len(tried) < allowed:
                tried += screen(sketch, slice(1))
        for sketch, _ in sorted(tried, key=lambda pair: self.promise(pair[1]))[:restored]:
            tried += screen(sketch, slice(1, None))
        return [screened for _, screened in tried]

    def refusal(self, least: Estimate) -> NothingFitsError:
        devices, largest, room = self.graph.devices.size, least.largest_values[0], self.objective.limit
        enough = devices * 2 ** math.ceil(math.log2(least.peak_bytes / max(room, 1)))
        place = f" at {largest.position}" if largest.position else ""
        return NothingFitsError(
            f"no plan fits {devices} devices: the leanest holds {least.peak_bytes:,} bytes on each, "
            f"{least.peak_bytes - room:,.0f} more than the {room:,.0f} that it may. Arguments take "
            f"{least.argument_bytes:,}, and the largest value is a {largest.type} from {largest.op}{place}. "
            f"About {enough} devices would do, if the work divides among them",
            position_of(self.function.loc),
        )


def _at_best(rival: Screened, known: Screened, outcome: Candidate) -> Figures:
    """If the later passes did for it what they did for a known plan, and hid still more of what that left waiting."""

    def scaled(figure: Callable[[Score], float]) -> float:
        return figure(rival.figures) * min(1.0, figure(outcome) / (figure(known.figures) or 1))

    exposed = scaled(lambda score: score.exposed_seconds) * _UNHIDDEN
    busy = scaled(lambda score: score.seconds - score.exposed_seconds)
    return Figures(busy + exposed, exposed, scaled(lambda score: score.peak_bytes))


@dataclass(frozen=True)
class Planned(Annotated, Decided):
    """An annotated program whose open shardings were chosen: by the first of the `plans`, which are the best found."""

    planner: Planner
    plans: Sequence[Rated]


def choose_plan(graph: Graph, context: Context) -> Planned:
    """It names the mesh, if the module has none."""
    axes = graph.devices.grids[0].axes
    is_free = graph.devices.is_anonymous
    if is_free:
        graph.devices.rename(_mesh([(axis,) for axis in axes]))
    planner = Planner(graph, context, names_mesh=is_free)
    ranked = planner.best(by_mesh_axis(axes))
    if not context.objective.fits(ranked[0].candidate.simulation):
        raise planner.refusal(ranked[0].estimate)
    return Planned(planner.annotated(ranked[0].plan), planner, ranked, winner=ranked[0].candidate, context=context)


def _mesh(runs: Sequence[Axes]) -> Mesh:
    names = [*_AXIS_NAMES, *(f"axis_{number}" for number in range(len(_AXIS_NAMES), len(runs)))]
    return Mesh(tuple(zip(names, map(count, runs))))


def _kept_together(axes: Axes, plan: AutoPlan) -> list[Axes]:
    """The runs of axes that every annotation uses whole and in order."""
    stated = [each for each in (*plan.arguments, *plan.results, *plan.hints.values()) if each]
    dims = {dim for each in stated for dim in (*each.layout.dims, each.layout.partial, each.manual)}
    starts = [0]
    for index, pair in enumerate(pairwise(axes), 1):
        if not all(pair in pairwise(dim) for dim in dims if not set(pair).isdisjoint(dim)):
            starts.append(index)
    return [axes[start:stop] for start, stop in pairwise([*starts, len(axes)]) if axes]


class _Drafter:
    """Turns a sketch into plans. What the user annotated holds; only its open dimensions may gain axes."""

    def __init__(self, sketcher: Sketcher, runs: list[Axes], target: Target) -> None:
        self._problem, self._colours = sketcher.problem, sketcher.colours
        self._products = sketcher.products
        self._least = _SMALL * sum(node.op.result.type.bytes for node in self._problem.arguments)
        launch = [target.rate("all_gather", axes).launch for axes in runs]
        near = [axes for axes, seconds in zip(runs, launch) if seconds == min(launch)]
        unmultiplied = {node for node in self._problem.arguments if node not in sketcher.feeding}
        # Which arguments are stored split, and along which idle axes: all, none, those that only the update reads, or
        # all within the quickest network.
        every = set(self._problem.arguments)
        self.storages = [(every, runs), (set(), runs), (unmultiplied, runs), (every, near)]
        self._drafted: set[object] = set()

    def plans(self, styles: Styles, storages: slice) -> Iterator[AutoPlan]:
        function = self._problem.function
        layouts = {node: self._colours.strategy(node, styles).layouts[-1] for node in self._products}
        hints = {
            node.op.results[-1]: Annotation.closed(layout.reduced())._replace(open=(True,) * len(layout.dims))
            for node, layout in layouts.items()
        }
        for split, runs in self.storages[storages]:
            arguments = [
                self._argument(node, stated, styles, runs if node in split else [])
                for node, stated in zip(self._problem.arguments, function.argument_annotations)
            ]
            results = list(function.result_annotations)
            for argument, result in donations(function).items():
                if (own := results[result]) is not None and not any(own.open):
                    given = function.argument_annotations[argument]
                    arguments[argument] = own if given is None else arguments[argument]
                elif own is None or own.says_nothing:
                    results[result] = arguments[argument]
            key = (*arguments, *hints.values())
            if key not in self._drafted:
                self._drafted.add(key)
                yield AutoPlan(arguments, results, hints)

    def _argument(self, node: Node, stated: Annotation | None, styles: Styles, runs: list[Axes]) -> Annotation | None:
        type = node.op.result.type
        if type.opaque or (stated and not any(stated.open)):
            return stated
        layout = self._colours.strategy(node, styles).layouts[0]
        # A dimension that products use is whole when they read it, unlike one that a loop steps along.
        order = sorted(range(type.rank), key=lambda d: self._colours.of[node][d] not in self._colours.in_products)
        for axes in runs if type.bytes > self._least else ():
            fits = (d for d in order if type.shape[d] % count(layout.dims[d] + axes) == 0)
            if not clashes(axes) & clashes(layout.axes) and (dim := next(fits, None)) is not None:
                layout = layout.with_dim(dim, layout.dims[dim] + axes)
        return _closed(layout, stated)


def _closed(layout: Layout, stated: Annotation | None) -> Annotation:
    if stated is None:
        return Annotation.closed(layout)
    return Annotation.closed(stated.nearest(layout))._replace(device=stated.device, manual=stated.manual)
