"""Spreads shardings from the annotations to every value, along the factors of the rules.

Axes are only ever appended to open dimensions, so it ends. Conflicts are settled by order: users' priorities first,
then the kind of op, then the size of the tensor that an axis comes from.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator
from operator import itemgetter
from typing import Any

from shardpass.analysis.donation import donations
from shardpass.graph.connected import Connected
from shardpass.graph.ops import CONSTRAINT, Constraint, ConstraintOp, Op
from shardpass.placement.layout import Annotation, Layout, clashes
from shardpass.rules.layouts import PASSED, PORT
from shardpass.solve.problem import Edge, Node, Problem, Scope
from shardpass.solve.propagation_steps import PHASES, Phases, State, StepTable

_FREE = 0  # the cell of every free operand, which has no state


class _Task:
    """A node with the cells of its ports. It has nothing more to add by the steps that it has `settled`."""

    __slots__ = ("cells", "phases", "queued", "read", "settled", "steps")
    steps: StepTable | None

    def __init__(self, phases: Phases, cells: list[int]) -> None:
        self.phases, self.cells, self.queued = phases, cells, False
        self.read = itemgetter(*cells, _FREE)  # of one item alone it would make no tuple
        self.settled: StepTable | None = None


def propagate(problem: Problem, leading: Collection[Edge] = ()) -> None:
    """Set the `layout` of every edge. The annotations of the `leading` ones come before all others."""
    edges, stated = problem.edges.values(), _annotations(problem)
    for edge, annotation in stated.items() if leading else ():
        stated[edge] = annotation._replace(priorities=tuple(p + (edge not in leading) for p in annotation.priorities))
    ranks = [edge.type.rank for edge in edges]
    blank = {rank: State(Layout.replicated(rank), (True,) * rank, 0) for rank in set(ranks)}
    states: list[Any] = [None, *map(blank.__getitem__, ranks)]
    cells = _cells(problem, stated)
    tasks = _tasks(problem, cells)
    readers: list[list[_Task]] = [[] for _ in states]
    for task in tasks:
        for cell in task.cells:
            readers[cell].append(task)

    activated = functools.cache(_activated)
    for priority in sorted({0}.union(*{annotation.priorities for annotation in stated.values()})):
        for edge, annotation in stated.items():
            cell = cells[edge]
            states[cell] = activated(states[cell] if priority else None, annotation, priority)
            for task in readers[cell]:
                task.settled = None
        for phase in range(PHASES):
            _settle(tasks, phase, states, readers)
    for edge in edges:
        edge.layout = states[cells[edge]].layout


def _cells(problem: Problem, stated: dict[Edge, Annotation]) -> dict[Edge | None, int]:
    """Where the state of each value is kept. Those that must end up alike share a cell."""
    cells = dict(zip((None, *problem.edges.values()), itertools.count(_FREE)))
    tied = Connected[Edge]()
    for edges in _ties(problem):
        tied.join(edges)
    for edges in tied.sets():
        said = next((stated[edge] for edge in edges if edge in stated), None)
        alike = [edge for edge in edges if stated.get(edge, said) == said]  # the others keep their own annotation
        cells.update(dict.fromkeys(alike, cells[alike[0]]))
    return cells


def _tasks(problem: Problem, cells: dict[Edge | None, int]) -> list[_Task]:
    phases_of = functools.cache(problem.signatures.memos.steps.by_phase)
    shared = (edge for edge in problem.edges.values() if len(edge.uses) > 1 and edge.type.rank)
    sharing = {node for edge in shared for node, _ in edge.uses}
    tasks, cell_of = [], cells.__getitem__
    for node in (*problem.results, *_inside_out(problem.root)):
        if node.signature.rule.factors:
            phases = phases_of(node.signature.strategies)
            if node in sharing and not _goes_first(node.op):
                phases = (None, *phases[1:])
            tasks.append(_Task(phases, [*map(cell_of, node.edges)]))
    return tasks


def _settle(tasks: list[_Task], phase: int, states: list[Any], readers: list[list[_Task]]) -> None:
    queue: list[Any] = []
    for task in tasks:
        steps = task.steps = task.phases[phase]
        if steps is not None and steps is not task.settled:
            task.queued = True
            queue.append(task)
    for turn in queue:  # it grows meanwhile
        turn.queued, turn.settled = False, turn.steps
        before = turn.read(states)
        for port, state in turn.steps[before]:
            cell = turn.cells[port]
            if states[cell] is before[port]:  # else a value is at two ports
                states[cell] = state
                for other in readers[cell]:
                    other.settled = None
                    if not other.queued and other.steps is not None:
                        other.queued = True
                        queue.append(other)


def _inside_out(scope: Scope) -> list[Node]:
    """The nodes in program order, with what control flow passes along after its regions."""
    nodes: list[Node] = []
    for step in scope.steps:
        if isinstance(step, Node):
            nodes.append(step)
        else:
            for inner in step.scopes:
                nodes += _inside_out(inner)
            nodes += step.nodes
    return nodes


def _goes_first(op: Op) -> bool:
    """Results, control flow and barriers do not wait for the other users of their operands."""
    return op.name in (PORT, PASSED) or (
        isinstance(op, ConstraintOp) and op.constraint.forward != op.constraint.backward
    )


def _annotations(problem: Problem) -> dict[Edge, Annotation]:
    """What is stated of each value. A closed constraint also speaks for its operand, unless another disagrees."""
    stated: dict[Edge, Annotation] = {}
    inherited: dict[Edge, set[Annotation]] = defaultdict(set)
    for op in (*(node.op for node in problem.nodes if isinstance(node.op, ConstraintOp)), *problem.hints):
        constraint, annotation = op.constraint, op.constraint.annotation
        if annotation is None:
            continue
        if op.results:
            stated[problem.edges[op.result]] = annotation
        speaks = (
            op.name == CONSTRAINT and constraint.backward and (constraint.binds_operand or not any(annotation.open))
        )
        if speaks and (operand := problem.edges.get(op.operands[0])):
            inherited[operand].add(annotation)
    stated = {edge: each.pop() for edge, each in inherited.items() if len(each) == 1} | stated
    return {edge: each for edge, each in stated.items() if not each.says_nothing}


def _ties(problem: Problem) -> Iterator[list[Edge]]:
    """Values that share one sharding: a loop's result with its arguments, a donor with its result, and a group."""
    for node in problem.nodes:
        if node.op.name == PASSED and len(node.op.results) > 1:
            yield [problem.edges[value] for value in node.op.results]
    for argument, result in donations(problem.function).items():
        yield [problem.edges[node.op.result] for node in (problem.arguments[argument], problem.results[result])]
    members: dict[tuple[object, ...], list[Edge]] = defaultdict(list)
    for op in problem.hints:
        if op.constraint.group is not None and (edge := problem.edges.get(op.operands[0])):
            # A value joins through an empty constraint, which stands for it.
            joiner = edge.source
            behind = joiner.edges[0] if joiner.op.name == CONSTRAINT and joiner.op.details == Constraint() else None
            members[op.constraint.group, edge.type.shape, edge.manual] += (edge, behind) if behind else (edge,)
    yield from members.values()


def _activated(state: State | None, annotation: Annotation, priority: int) -> State:
    """Until its priority comes, a dimension is closed and empty, and its axes are kept for it."""
    own = annotation.layout
    dims = [
        () if rank > priority else state.layout.dims[d] if state and rank < priority else own.dims[d]
        for d, rank in enumerate(annotation.priorities)
    ]
    is_open = tuple(flag and rank <= priority for flag, rank in zip(annotation.open, annotation.priorities))
    return State(own.with_dims(dims), is_open, clashes((*own.axes, *own.partial, *annotation.replicated)))
