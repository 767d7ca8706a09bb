"""Chooses strategies for the shortest step on a machine.

The search's prices only guess what overlap will hide. So a few plans are rehearsed: lowered, overlapped and simulated.
"""

from __future__ import annotations

from typing import NamedTuple

from shardpass.rewrites.parts import Parts
from shardpass.rewrites.regathering import limit_memory, regather
from shardpass.rewrites.rotation import rotate_loops
from shardpass.rewrites.splitting import halving, split_chains
from shardpass.rewrites.trials import improved
from shardpass.solve.choice import MEMORY_ALLOWANCE, MEMORY_SLACK, TOUCH_PRICES, Choice
from shardpass.solve.lowering import Lowering
from shardpass.solve.problem import Problem, Rehearsed
from shardpass.solve.strategies import Strategy
from shardpass.solve.time_prices import price_time
from shardpass.timing.estimate import Step, Steps

# What traffic costs, as a share of its time, where other work could hide it: a hopeful guess, and a wary one.
_HOPEFUL, _WARY = 0.6, 1.0
# A share of the step. A plan that waits less than this leaves another guess nothing to gain.
_SETTLED = 0.02
# Where even the simulation's schedule waits, a back end's own waits longer: XLA's by about this share of it.
_DOUBT = 0.7
# A share of the step, within the simulation's error. By so little the user's plan is given up only for a leaner one.
_TIE = 0.02
# A multiple of the memory. Splitting seldom lowers a peak by more than this, so a larger plan counts by its peak alone.
_BEYOND_HELP = 1.25


class Rehearsal(NamedTuple):
    plain: Step  # before any overlap
    step: Step


class _Plan(NamedTuple):
    strategies: list[Strategy]
    plain: Step
    step: Step
    exposed: float


def choose_quickest(choice: Choice, memory_budget: int | None) -> None:
    """A plan must fit the device, and may hold a little more than the propagated one, or what a budget allows."""
    target = choice.problem.signatures.context.target
    assert target.machine is not None
    room = target.machine.memory_bytes if memory_budget is None else memory_budget
    doubt = _DOUBT * (target.overlap == "scheduler")
    plans, parts = list[_Plan](), halving(choice.reassociate)

    def rehearse(strategies: list[Strategy]) -> _Plan:
        if all(plan.strategies != strategies for plan in plans):
            choice.assign(strategies)
            too_large = bool(plans) and plans[-1].step.peak_bytes > _BEYOND_HELP * room
            plain, step = _rehearsal(choice.problem, parts, memory_budget, too_large)
            plans.append(_Plan(strategies, plain, step, step.timeline.exposed))
        least, usual = min(plan.step.peak_bytes for plan in plans), plans[0].plain.peak_bytes
        most = room if memory_budget is not None else min(room, usual * (1 + MEMORY_SLACK) + MEMORY_ALLOWANCE)
        fitting = (plan for plan in plans if plan.step.peak_bytes <= max(most, least))
        favourite = plans[0] if plans[0].step.peak_bytes <= least * (1 + MEMORY_SLACK) else None
        return min(fitting, key=lambda p: (p.step.seconds + doubt * p.exposed) * (1 - _TIE * (p is favourite)))

    # The propagated splits keep to the user's plan, which is often the one that overlaps best.
    best = rehearse(choice.searched(TOUCH_PRICES[0], resplit=False))
    choice.assign(choice.seeds)
    guess = price_time(choice.problem, choice.classes, choice.edges, _HOPEFUL)
    best = rehearse(choice.searched(TOUCH_PRICES[0]))
    if best.exposed > _SETTLED * best.step.seconds and guess(_WARY):
        best = rehearse(choice.searched(TOUCH_PRICES[0]))
    for touch in TOUCH_PRICES[1:]:
        if best.step.peak_bytes > room:
            best = rehearse(choice.searched(touch))
    choice.assign(best.strategies)
    choice.problem.rehearsed = Rehearsed(best.step.seconds, best.step.peak_bytes)
    choice.problem.first_step = best.plain


def rehearsal(problem: Problem, reassociate: bool, memory_budget: int | None) -> Rehearsal:
    """The step that the later passes would make of the present strategies, but for their smaller gains."""
    return _rehearsal(problem, halving(reassociate), memory_budget)


def _rehearsal(problem: Problem, parts: Parts, memory_budget: int | None, too_large: bool = False) -> Rehearsal:
    """A plan that is likely to be `too_large` at once gathers again all that it can, which saves a simulation."""
    context, function = problem.signatures.context, Lowering(problem).function()
    target, devices, steps = context.target, context.devices, Steps()
    assert target.machine is not None
    room = target.machine.memory_bytes if memory_budget is None else memory_budget
    if too_large:
        regather(function.body, 0)
    else:
        limit_memory(function, target, devices, memory_budget, steps)
    plain = step = steps.of(function, target, devices)
    if plain.peak_bytes > _BEYOND_HELP * room:
        return Rehearsal(plain, plain)
    if too_large:  # it is not, so it may need to gather less
        return _rehearsal(problem, parts, memory_budget)
    if target.overlap != "none":
        step = improved(step, memory_budget, split_chains, parts)[0]
        step = improved(step, memory_budget, rotate_loops)[0]
    return Rehearsal(plain, step)
