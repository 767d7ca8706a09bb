"""The one place where a proposal is kept or dropped."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import TypeVar

from shardpass.cost.estimate import Saving
from shardpass.cost.simulation import Simulation
from shardpass.mlir.locations import position_of
from shardpass.stages import PerDevice, Solved
from shardpass.transforms.proposal import Proposals
from shardpass.tune.evaluation import Candidate, Context, standing_in
from shardpass.tune.objective import Objective, Score

Scored = TypeVar("Scored", bound=Score)


def choose(current: Scored, proposals: Proposals[Scored], objective: Objective) -> tuple[Scored, list[Saving]]:
    """The best of all, and what each proposal saved that was kept on the way, if it says what it did."""
    savings = []
    proposal = next(proposals, None)
    while proposal:
        new = proposal.candidate
        if new is not current and _wins(new, current, objective, proposal.least_gain):
            if proposal.what:
                position = proposal.loc and position_of(proposal.loc)
                savings.append(Saving(proposal.what, position, current.seconds - new.seconds))
            current = new
        try:
            proposal = proposals.send(current)
        except StopIteration:
            break
    return current, savings


def _wins(new: Score, old: Score, objective: Objective, least_gain: float) -> bool:
    """The likelier winner is overlapped first, and the other only until it is seen to lose even at its best."""
    if not (isinstance(new, Candidate) and isinstance(old, Candidate)):
        return objective.prefers(new, old, least_gain)
    if not old.is_finished and objective.prefers(new.lowered, old.lowered, least_gain):
        return any(objective.prefers(new, each, least_gain) for each in chain(old.at_best(), [old]))
    return all(objective.prefers(each, old, least_gain) for each in chain(new.at_best(), [new]))


def improved(
    program: PerDevice, context: Context, proposer: Callable[[Simulation], Proposals[Simulation]]
) -> PerDevice:
    """With the best that is proposed for each function. Without a machine there is no time to gain."""
    if context.target.machine is None or program.graph.verbatim:
        return program
    for index in range(len(program.graph.functions)):
        current = program.simulation(context.target, index)
        best, savings = choose(current, proposer(current), context.objective)
        program = program.with_function(index, best, savings)
    return program


def each_function(program: Solved, tune: Callable[[Solved], Solved]) -> Solved:
    """Several entry points are tuned one by one, each as a program of its own."""
    if len(program.problems) == 1:
        return tune(program)
    pairs = zip(program.graph.functions, program.problems)
    tuned = [tune(Solved(replace(program.graph, functions=[function]), [problem])) for function, problem in pairs]
    for plain in filter(None, map(standing_in, tuned)):  # no later pass will know of it
        plain.settled()
    graph = replace(program.graph, functions=[each.graph.functions[0] for each in tuned])
    return Solved(graph, [each.problems[0] for each in tuned])
