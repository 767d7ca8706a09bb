"""Lists the collectives of a per-device program, with their causes in the user's terms."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from shardpass.analysis.loops import trip_count
from shardpass.analysis.memory_spaces import destination
from shardpass.cost.counts import op_bytes
from shardpass.cost.simulation import Simulation
from shardpass.cost.work import sent_by
from shardpass.errors import Position
from shardpass.explain import wording
from shardpass.explain.alternatives import next_best
from shardpass.explain.blame import Blame, Blamed, annotation_of
from shardpass.explain.findings import Alternative, Cause, Collective, Role, Source, alike
from shardpass.explain.sites import Sites, caller_of
from shardpass.graph.module import Graph
from shardpass.graph.ops import (
    BRANCHES,
    CONSTRAINT,
    CONTROL_FLOW,
    Block,
    ConstraintOp,
    Op,
    Reason,
    Traffic,
    leaf_ranges,
    type_of,
)
from shardpass.mlir.locations import name_in, position_of
from shardpass.placement.devices import mesh_refs
from shardpass.placement.layout import Annotation, Axes, Axis, Layout
from shardpass.rules.layouts import NEEDED, PASSED
from shardpass.rules.rearranging import REARRANGE
from shardpass.solve.problem import Problem
from shardpass.spmd.routing import crossed_axes

_MAX_ALTERNATIVES = 3  # entries. Advice on cheaper ones would bury that on these
_TITLES = {
    CONSTRAINT: "constraint",
    PASSED: "loop, branch or barrier",
    NEEDED: "use of a scalar",
    REARRANGE: "slice, pad or concatenate",
}


class Surveyed(NamedTuple):
    """A collective, with the op of the global program that needs it, and the first reason why."""

    collective: Collective
    user: Op
    reason: Reason | None


class Survey:
    """`found` is in program order. `ports` has the kind and the name of each argument and result.

    `step` is the `simulation`, if the target has speeds.
    """

    def __init__(self, graph: Graph, problem: Problem, simulation: Simulation) -> None:
        self.problem, self._devices, self._blame = problem, graph.devices, Blame(problem)
        self.site = functools.cache(Sites(problem.function.body).of)
        self.ports = dict(_ports(problem))
        place = position_of(graph.source.operation.location)
        self.module_file = place.file if place and not place.file.endswith(".py") else None
        self.simulation = simulation
        self.step = simulation if simulation.target.machine else None
        spans = self.step.timeline.every_span() if self.step else ()
        self._times = {span.task.op: (span.seconds * n, span.exposed * n) for span, n in spans if span.on_network}
        self.found = list(self._collectives(graph.functions[0].body, 1, False))
        if self.step:
            self._add_alternatives()

    def position(self, op: Op) -> Position | None:
        return None if op.loc is None else position_of(op.loc)

    def site_at(self, position: Position | None) -> Position | None:
        """A helper's line stands for many. This is the site of the longest collective that has the position."""
        placed = [found for found in self.found if position and found.collective.position == position]
        return self.site(max(placed, key=lambda found: found.collective.seconds or 0).user) if placed else position

    def axes(self, collective: Op) -> str:
        if destination(collective):
            return "host"
        return wording.over(axis_names(sorted(crossed_axes(collective, self._devices.grids[0]))))

    def source(self, role: Role, axes: Iterable[Axis], op: Op) -> Source:
        places = self.position(op), caller_of(op), self.site(op)
        return Source(role, axis_names(axes), *self._title(op), _spelled_annotation(op), *places)

    def _add_alternatives(self) -> None:
        groups = alike((found.collective for found in self.found), self.module_file)
        dearest = {id(group[0]) for group in groups[:_MAX_ALTERNATIVES]}
        nodes = {node.op: node for node in self.problem.nodes}
        for index, (collective, user, reason) in enumerate(self.found):
            if id(collective) in dearest and reason and (choice := next_best(self.problem, nodes[user], reason)):
                op, layouts = choice.node.op, tuple(map(spelled, choice.strategy.layouts))
                sides = layouts[: len(op.operands)], layouts[len(op.operands) :]
                other = Alternative(self._title(op)[0], self.site(op), *sides, choice.communication, choice.compute)
                self.found[index] = Surveyed(replace(collective, next_best=other), user, reason)

    def _collectives(self, block: Block, runs: int, conditional: bool) -> Iterator[Surveyed]:
        for op in block.ops:
            if op.name in CONTROL_FLOW:
                trips = trip_count(op)
                for region in op.regions:
                    yield from self._collectives(region, runs * trips, conditional or op.name in BRANCHES)
            elif sent := sent_by(op):
                traffic = op.traffic or Traffic(crossed_axes(op, self._devices.grids[0]))
                seconds, exposed = self._times.get(op, (0.0, 0.0)) if self.step else (None, None)
                collective = Collective(
                    kind=sent.kind,
                    axes=axis_names(sorted(traffic.axes)),
                    bytes=op_bytes(op, self._devices) * runs,
                    runs=runs,
                    conditional=conditional,
                    type=", ".join(repr(value.type) for value in op.operands),
                    position=self.position(op),
                    causes=tuple(self._cause(reason, traffic.axes) for reason in traffic.reasons),
                    seconds=seconds,
                    exposed_seconds=exposed,
                )
                reason = next(iter(traffic.reasons), None)
                yield Surveyed(collective, reason.user if reason else op, reason)

    def _cause(self, reason: Reason, axes: Axes) -> Cause:
        op = reason.user
        blamed: dict[Blamed, list[Axis]] = {}
        for axis in sorted(axes):
            for each in self._blame.of(reason, axis):
                blamed.setdefault(each, []).append(axis)
        sources = tuple(self.source(role, own, by) for (role, by), own in blamed.items())
        type = max(map(type_of, [reason.value] if reason.value else (*op.operands, *op.results)), key=lambda t: t.bytes)
        before, after = (spelled(layout) if layout else None for layout in (reason.source, reason.target))
        return Cause(*self._title(op), self.position(op), repr(type), before, after, sources, self.site(op))

    def _title(self, op: Op) -> tuple[str, str]:
        if isinstance(op, ConstraintOp) and op.constraint.is_planned:
            return "the plan", ""
        return self.ports.get(op) or (_TITLES.get(op.name) or re.sub(r"^shardpass\.", "fused ", op.title), "")


def axis_names(axes: Iterable[Axis]) -> tuple[str, ...]:
    """A piece of a mesh axis is written as Shardy does: `x:(2)4` follows a major piece of size 2."""
    axes = tuple(axes)
    sizes = dict(axes[0].grid.mesh.axes) if axes else {}
    return tuple(
        ref.name if ref.size == sizes.get(ref.name) else f"{ref.name}:({ref.pre_size}){ref.size}"
        for ref in mesh_refs(axes)
    )


def spelled(layout: Layout, is_open: tuple[bool, ...] = ()) -> str:
    """Like `[x+y, _, z?] unreduced over w`."""
    marks = is_open or (False,) * len(layout.dims)
    dims = ("+".join(axis_names(axes)) + "?" * mark or "_" for axes, mark in zip(layout.dims, marks))
    pending = f" unreduced over {'+'.join(axis_names(layout.partial))}" if layout.partial else ""
    return f"[{', '.join(dims)}]{pending}"


def _spelled_annotation(op: Op) -> str:
    stated: Annotation | None = annotation_of(op)
    return spelled(stated.layout, stated.open) if stated else ""


def _ports(problem: Problem) -> Iterator[tuple[Op, tuple[str, str]]]:
    function = problem.function
    labels = (
        [name_in(location) for location in function.argument_locs],
        [attrs.string("jax.result_info") for attrs in function.result_attrs],
    )
    sides = zip(("argument", "result"), (problem.arguments, problem.results), function.nesting, labels)
    for kind, nodes, nesting, own in sides:
        for index, (leaves, label) in enumerate(zip(leaf_ranges(nesting), own)):
            for node in nodes[leaves]:
                yield node.op, (kind, f"{index} ({label})" if label not in ("", kind) else str(index))
