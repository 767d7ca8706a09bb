"""Specs that are good with nothing else, and the few constraints inside that would make them better.

Specs cannot speak of the ops inside, so propagation decides those. The plans of the search are therefore screened again
by their arguments alone.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardpass.errors import Position
from shardpass.graph.cloning import Values
from shardpass.graph.ops import Value, walk
from shardpass.mlir.locations import position_of
from shardpass.placement.devices import nameable_prefix
from shardpass.placement.layout import Annotation, Axes, Layout, count
from shardpass.solve.preparation import propagated
from shardpass.toolkit.specs import Spec
from shardpass.tune.auto import Planned, Rated
from shardpass.tune.drafting import AutoPlan, with_donors_alike

# A share of the step: the error of the estimate. Specs within this of their plan need no rival or constraint.
_NEAR_ENOUGH = 0.03
_WORK, _FEWEST_SCREENS, _MOST_SCREENS = 60_000, 3, 16  # ops that may be screened for rivals, and again for constraints
_MOST_CONSTRAINTS = 4  # as many as one would paste
_VIEWS = ("stablehlo.transpose", "stablehlo.reshape", "stablehlo.convert")


class Specs(NamedTuple):
    """The arguments of the `parent` plan, `alone`."""

    alone: Rated
    parent: Rated


@dataclass(frozen=True, slots=True)
class InnerConstraint:
    """The value of this `type`, made at `position`, should have this `spec`.

    Where the layouts are only propagated, as by XLA, that saves a `share` of the step, and so many `bytes`.
    """

    position: Position | None
    type: str
    spec: str
    share: float
    bytes: int

    @property
    def code(self) -> str:
        return f"jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, {self.spec}))"


def best_specs(planned: Planned) -> Specs:
    """Those of the chosen plan, unless another's are plainly better."""
    planner, whole = planned.planner, planned.plans[0]
    alone, objective = _alone(whole), planner.objective
    is_whole = not (whole.plan.hints or planned.economies) and alone.arguments == whole.plan.arguments
    parent = next((each for each in planner.screened if each.plan.arguments is whole.plan.arguments), whole)
    own = Specs(whole if is_whole and alone.results == whole.plan.results else Rated(alone, planner), parent)
    if objective.fits(own.alone.estimate) and own.alone.estimate.seconds < whole.estimate.seconds * (1 + _NEAR_ENOUGH):
        return own
    rivals = {tuple(own.alone.plan.arguments): own}
    for parent in planner.screened:
        if len(rivals) <= _affordable(planned):
            rivals.setdefault(tuple((plan := _alone(parent)).arguments), Specs(Rated(plan, planner), parent))
    # A screen may overlook what the layout search does for specs, so those of the simplest plan are tried as well.
    fitting = [each for each in rivals.values() if each is not own and not each.alone.promise[0]]
    simplest = min(fitting, key=lambda each: (each.parent.plan.intricacy, each.parent.promise), default=own)
    best = own
    for rival in dict.fromkeys((simplest, min(rivals.values(), key=lambda each: each.alone.promise))):
        if rival is not best and objective.prefers(rival.alone.estimate, best.alone.estimate, _NEAR_ENOUGH):
            best = rival
    return best


def _affordable(planned: Planned) -> int:
    return max(_FEWEST_SCREENS, min(_WORK // planned.planner.size, _MOST_SCREENS))


def _is_near(alone: Rated, parent: Rated) -> bool:
    return alone.promise <= (0.0, parent.promise[1] * (1 + _NEAR_ENOUGH))


def _alone(parent: Rated) -> AutoPlan:
    function, plan = parent.planner.function, parent.plan
    layouts = [port and port.layout for port in plan.arguments]
    if any(port is None or any(port.open) for port in plan.arguments):
        found = _layouts(parent.plan, parent)
        layouts = [found[value] for value in function.body.arguments]
    arguments: list[Annotation | None] = [
        as_spec(layout, value) if layout else None for layout, value in zip(layouts, function.body.arguments)
    ]
    return replace(plan, arguments=arguments, results=with_donors_alike(function, arguments), hints={}, mixtures=0)


def as_spec(layout: Layout, value: Value) -> Annotation:
    """JAX's arrays are split evenly."""

    def kept(axes: Axes, length: int) -> Axes:
        return kept(axes[:-1], length) if length % count(axes) else axes

    return Annotation.closed(layout.with_dims(map(kept, layout.dims, value.shape)))


def _layouts(plan: AutoPlan, rated: Rated) -> dict[Value, Layout]:
    clones: Values = {}
    edges = propagated(plan.applied(rated.planner.function, clones), rated.planner.signatures).edges
    return {old: edges[new].layout for old, new in clones.items() if new in edges}


def inner_constraints(specs: Specs, planned: Planned) -> list[InnerConstraint]:
    """Each goes where propagation first leaves the plan, and is kept if the step, with those before it, gains.

    That is judged by the screen, which follows the propagated layouts, as XLA's partitioner does.
    """
    current, parent = specs.alone, specs.parent
    if parent.planner is not planned.planner:  # its values are those of microbatches
        return []
    wanted, tried, found = _layouts(parent.plan, parent), set[Position | None](), list[InnerConstraint]()
    with parent.named():
        for _ in range(_affordable(planned)):
            if _is_near(current, parent) or len(found) == _MOST_CONSTRAINTS:
                break
            strayed = next((each for each in _strayed(current, wanted) if each[0] not in tried), None)
            if strayed is None:
                break
            position, values = strayed
            tried.add(position)
            stated = Annotation.closed(wanted[values[0]].reduced())
            rival = Rated(
                replace(current.plan, hints={**current.plan.hints, **dict.fromkeys(values, stated)}), current.planner
            )
            (excess, before), (own_excess, after) = current.promise, rival.promise
            if (own_excess, after) < (excess, before * (1 - _NEAR_ENOUGH / 3)):
                spec = str(Spec.of(parent.planner.graph.devices.sharding(stated)))
                share, freed = (
                    1 - after / before,
                    round(current.fitter.plain.peak_bytes - rival.fitter.plain.peak_bytes),
                )
                found.append(InnerConstraint(position, repr(values[0].type), spec, share, freed))
                current = rival
    return found


def _strayed(rated: Rated, wanted: dict[Value, Layout]) -> Iterator[tuple[Position | None, Sequence[Value]]]:
    """What a line gives, in each of its runs, if that is large and lies otherwise than the plan has it."""
    actual, lines = _layouts(rated.plan, rated), dict[Position | None, list[Value]]()
    heavy = {value for each in rated.planner.screened for value in each.plan.hints}
    ends: dict[Value, Value] = {}
    for op in walk(rated.planner.function.body):
        if len(op.results) != 1 or op.result not in wanted or op.manual or not op.loc:
            continue
        if op.result in heavy or op.name == "stablehlo.gather":
            ends[op.result] = op.result
        elif op.name in _VIEWS and (source := op.operands[0]) in ends and _position(source) == _position(op.result):
            ends[op.result] = ends.pop(source)  # the line's own value is the last of its ops
    for value in ends:
        lines.setdefault(_position(value), []).append(value)
    for position, (first, *others) in lines.items():
        layout = wanted[first].reduced()
        if actual[first].dims != layout.dims and all(nameable_prefix(axes) == axes for axes in layout.dims):
            yield (
                position,
                [first, *(each for each in others if each.type is first.type and wanted[each].dims == layout.dims)],
            )


def _position(value: Value) -> Position | None:
    return position_of(value.op.loc) if value.op and value.op.loc else None
