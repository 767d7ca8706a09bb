"""Advice with a price: how the annotations compare with the planner's, and which changes to them gain most."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile, zip_longest

from shardpass.analysis.donation import donations
from shardpass.explain.findings import Advice, Change, Contender
from shardpass.explain.survey import spelled
from shardpass.graph.names import argument_names
from shardpass.graph.ops import Function, walk
from shardpass.pipeline import Phase, phase_of
from shardpass.placement.devices import by_mesh_axis
from shardpass.placement.layout import Annotation, Axes, Layout, clashes
from shardpass.program import Program
from shardpass.stages import Annotated
from shardpass.tune.auto import Planner, Rated
from shardpass.tune.drafting import AutoPlan
from shardpass.tune.lifting import is_choice, without_annotations

# Ops that may be lowered and simulated for changes, and the least and most changes that are. It bounds the work.
_WORK, _FEWEST_TRIED, _MOST_TRIED = 40_000, 6, 40
_MAX_CHANGES = 3  # as many as one would try at a sitting
_NOISE = 0.005  # of the step; a smaller gain is not worth an edit


def advice(program: Program, search: bool) -> Advice | None:
    """The planner's own plans cost nothing to show. Others need a `search`."""
    if planned := program.planned:
        titles = ("chosen", *(f"plan {number}" for number in range(2, len(planned.plans) + 1)))
        rivals = sorted(planned.plans[1:], key=lambda each: each.estimate.seconds)
        return _advice(planned.planner, list(zip(titles, [planned.plans[0], *rivals])), None)
    if not search:
        return None
    again = program.afresh()
    again.run(takewhile(lambda each: phase_of(each) is Phase.ANNOTATE, program.history))
    assert isinstance(again.stage, Annotated)
    graph, context = again.stage.graph, program.contexts[Phase.ANNOTATE]
    runs = by_mesh_axis(graph.devices.grids[0].axes)
    best = sorted(Planner(without_annotations(graph), context).best(), key=lambda each: each.estimate.seconds)
    planner = Planner(graph, context)
    written = Rated(AutoPlan(planner.function.argument_annotations, planner.function.result_annotations), planner)
    titled = [("as written", written), *((f"plan {number}", each) for number, each in enumerate(best, 1))]
    return _advice(planner, titled, _changes(planner, written, best, runs))


def _advice(planner: Planner, plans: Sequence[tuple[str, Rated]], changes: tuple[Change, ...] | None) -> Advice:
    function, fits = planner.function, planner.objective.fits

    def contender(title: str, rated: Rated) -> Contender:
        with rated.named():
            step, layouts = rated.estimate, tuple(map(_spelled, rated.plan.arguments))
            mesh = dict(planner.graph.devices.grids[0].mesh.axes)
        figures = step.seconds, step.exposed_seconds, step.peak_bytes, fits(step)
        return Contender(title, *figures, layouts, mesh, rated.planner.batched.count)

    sizes = tuple(value.type.bytes for value in function.body.arguments)
    return Advice(tuple(contender(*each) for each in plans), changes, tuple(argument_names(function)), sizes)


def _spelled(annotation: Annotation | None) -> str:
    return spelled(annotation.layout, annotation.open) if annotation else "open"


def _changes(planner: Planner, written: Rated, best: Sequence[Rated], runs: list[Axes]) -> tuple[Change, ...]:
    """The best change of each group of arguments is found by the screen, and the best few are evaluated."""
    function, stated = planner.function, written.plan.arguments
    allowed = min(max(_WORK // (len(list(walk(function.body))) or 1), _FEWEST_TRIED), _MOST_TRIED)
    screened = [
        (Rated(_changed(written.plan, function, group, layout), planner), group)
        for group, layout in islice(_proposals(function, best, runs), allowed)
    ]
    leaders: dict[tuple[int, ...], Rated] = {}
    for each, group in sorted(screened, key=lambda pair: pair[0].promise):
        leaders.setdefault(group, each)
    changes = []
    for group, rated in islice(leaders.items(), _MAX_CHANGES):
        step, plan = rated.estimate, rated.plan
        if planner.objective.prefers(step, written.estimate, _NOISE):
            layouts = _spelled(stated[group[0]]), _spelled(plan.arguments[group[0]])
            changes.append(Change(group, *layouts, written.estimate.seconds - step.seconds, step.peak_bytes))
    return tuple(sorted(changes, key=lambda each: (max(each.peak_bytes, planner.objective.limit), -each.seconds)))


def _changed(plan: AutoPlan, function: Function, group: Sequence[int], layout: Layout) -> AutoPlan:
    arguments, results, donated = list(plan.arguments), list(plan.results), donations(function)
    for index in group:
        arguments[index] = Annotation.closed(layout)
        if index in donated:
            results[donated[index]] = arguments[index]
    return AutoPlan(arguments, results)


def _proposals(function: Function, best: Sequence[Rated], runs: list[Axes]) -> Iterator[tuple[tuple[int, ...], Layout]]:
    """Each group's first proposal comes before any second: the layouts of the best plans, then its own neighbours."""
    values, stated, rows = function.body.arguments, function.argument_annotations, []
    for group in sorted(_groups(function), key=lambda group: -len(group) * values[group[0]].type.bytes):
        own, type = stated[group[0]], values[group[0]].type
        layout = own.layout if own else Layout.replicated(type.rank)
        wished = (port.layout for each in best if (port := each.plan.arguments[group[0]]))
        others = dict.fromkeys((*wished, *_neighbours(layout, runs)))
        even = (each for each in others if not any(size % tiles for size, tiles in zip(type.shape, each.counts)))
        rows.append([(group, each) for each in even if each is not layout])
    return (proposal for column in zip_longest(*rows) for proposal in column if proposal)


def _groups(function: Function) -> list[tuple[int, ...]]:
    """Arguments that one would change together: a weight in every layer, and the optimiser's state for it."""
    groups: dict[object, list[int]] = {}
    ports = zip(function.body.arguments, function.argument_annotations, argument_names(function))
    for index, (value, stated, name) in enumerate(ports):
        if value.type.rank and is_choice(stated):
            last_word = tuple(re.findall(r"[^\W\d]\w*", name)[-1:])
            groups.setdefault((value.type, stated, last_word), []).append(index)
    return list(map(tuple, groups.values()))


def _neighbours(layout: Layout, runs: list[Axes]) -> Iterator[Layout]:
    """With its dimensions' axes in reverse, and with one mesh axis moved, added or dropped."""
    yield layout.with_dims(layout.dims[::-1])
    for run in runs:
        rest = layout.with_dims(tuple(axis for axis in axes if axis not in run) for axes in layout.dims)
        if not clashes(run) & clashes(rest.axes):
            yield from (rest.with_dim(dim, axes + run) for dim, axes in enumerate(rest.dims))
        yield rest
