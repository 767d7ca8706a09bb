"""Tells avoidable traffic from necessary: it partitions the program again without a constraint, and compares.

Nothing less is sure. A sum must be completed somewhere, so the constraint at which that happens is not its cause.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from shardpass.cost.estimate import estimate_of
from shardpass.cost.simulation import Simulation
from shardpass.errors import ShardpassError
from shardpass.explain.findings import Source, Trial, costly_constraints, identity
from shardpass.explain.survey import Survey
from shardpass.graph.ops import CONSTRAINT, Constraint, ConstraintOp, walk
from shardpass.pipeline import Phase
from shardpass.program import Program
from shardpass.stages import Annotated

# Ops, over the trials of single constraints: some seconds of work. The first constraint is tried in any case.
_EFFORT = 40_000
# A share. The search is a heuristic, so any change to a program moves its result by about this much.
_NOISE = 0.02
_MAX_REPEATS = 5  # constraints; each may cost a trial


def trials(program: Program, survey: Survey) -> Iterator[Trial]:
    """One for each of the constraints that stand at the most traffic."""

    def tried(*sources: Source) -> Trial:
        try:
            return _compared(sources[0], program, _without(sources, program, survey), survey.step)
        except ShardpassError:  # such as a memory budget that only the constraint keeps
            return Trial(sources[0])

    suspects = costly_constraints((found.collective for found in survey.found), survey.module_file)
    alone = [tried(source) for source in suspects[: max(1, _EFFORT // (len(survey.problem.nodes) or 1))]]
    # Constraints that force the same traffic cover for each other. Those that the gain does not need are let off.
    cleared = [trial.source for trial in alone if not trial.avoidable]
    group = [*cleared, *_repeats(cleared, suspects, survey)]
    if len(group) < 2 or not (joint := tried(*group)).avoidable:
        yield from alone
        return
    for source in group[::-1]:
        rest = [each for each in group if each is not source]
        if len(rest) > 1 and (fewer := tried(*rest)).gain >= (1 - _NOISE) * joint.gain:
            group, joint = rest, fewer
    yield from (trial for trial in alone if trial.source not in group)
    yield from (replace(joint, source=source, others=len(group) - 1) for source in group)


def _repeats(cleared: Sequence[Source], suspects: Sequence[Source], survey: Survey) -> list[Source]:
    """Other constraints with the same shardings. One that follows another has no traffic of its own."""
    shardings, found = {each.sharding for each in cleared}, dict[object, Source]()
    for op in walk(survey.problem.function.body):
        if op.name == CONSTRAINT and (source := survey.source("wants", (), op)).sharding in shardings:
            found.setdefault(identity(source, survey.module_file), source)
    known = {identity(each, survey.module_file) for each in suspects}
    return [source for key, source in found.items() if key not in known][:_MAX_REPEATS]


def _compared(source: Source, program: Program, other: Program, step: Simulation | None) -> Trial:
    """On a machine, traffic is measured in time; and without it the step must be shorter, and still fit."""
    received = program.costs().bytes
    saved = received - other.costs().bytes
    if step is None:
        return Trial(source, True, saved) if saved > _NOISE * received else Trial(source)
    assert other.per_device is not None
    own, its = estimate_of(step), estimate_of(other.per_device.simulation(other.target))
    less = its.exposed_seconds + its.hidden_seconds < (1 - _NOISE) * (own.exposed_seconds + own.hidden_seconds)
    better = its.seconds < own.seconds and program.contexts[Phase.SEARCH].objective.prefers(its, own, _NOISE)
    return Trial(source, True, max(saved, 0.0), own.seconds - its.seconds) if less and better else Trial(source)


def _without(sources: Sequence[Source], program: Program, survey: Survey) -> Program:
    """The same passes on the same input, less the constraints that the sources stand for."""
    again = program.afresh()
    importing, *others = program.history
    again.run([importing])
    assert isinstance(again.stage, Annotated)
    dropped = {identity(source, survey.module_file) for source in sources}
    for op in walk(again.stage.graph.functions[0].body):
        if isinstance(op, ConstraintOp) and identity(survey.source("wants", (), op), survey.module_file) in dropped:
            op.constraint = Constraint(group=op.constraint.group)
    again.run(others)
    return again
