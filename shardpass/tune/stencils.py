"""Proposes ways to run a function's stencils: ever deeper halos, each with and without the interior first."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from shardpass.graph.ops import Block, Value, walk
from shardpass.placement.layout import Layout
from shardpass.rules.stencils import Stencil
from shardpass.solve.preparation import layouts_of, restated
from shardpass.solve.problem import Problem
from shardpass.solve.seed import seed
from shardpass.stages import Solved
from shardpass.target.target import Target
from shardpass.transforms.logical.deep_halos import deepen_halos
from shardpass.transforms.logical.fuse_stencils import fuse_stencils, is_one_step, shifts
from shardpass.transforms.proposal import Proposal, Proposals
from shardpass.tune.choosing import choose
from shardpass.tune.evaluation import Candidate, Context, Tuned, evaluate

# Steps for one exchange. Beyond the last, a launch is a small part of any step.
_DEPTHS = (1, 2, 4, 8, 16)
# Steps. A deep halo has corners, which take a second launch, so only beyond this depth must it show a gain.
_BREAK_EVEN = 2
# A share of the step. A variant ties the hands of the layout search, so it must gain more than a little.
_LEAST_GAIN = 0.02


class _Variant(NamedTuple):
    depth: int
    interior_first: bool
    problem: Problem


def choose_stencils(program: Solved, context: Context) -> Solved:
    layouts = layouts_of(program.problems[0])
    if not any(shifts(op, layouts) for op in walk(program.problems[0].function.body)):
        return program
    variants = _variants(program.problems[0], layouts, context.target)
    if (first := next(variants, None)) is None:
        return program
    plain = evaluate(program, context)
    proposals = _proposals(program, chain([first], variants), context)
    winner, savings = choose(plain, proposals, context.objective)
    if savings:
        winner.solved.problems[0].savings = (replace(savings[-1], seconds=plain.seconds - winner.seconds),)
    return Tuned(program.graph, winner.solved.problems, winner=winner, context=context)


def _proposals(program: Solved, variants: Iterator[_Variant], context: Context) -> Proposals[Candidate]:
    for depth, interior_first, problem in variants:
        what = "exchanged a stencil's rims " + ("once a step" if depth == 1 else f"once in {depth} steps")
        what += ", and computed its interior meanwhile" if interior_first else ""
        stencil = next(op for op in walk(problem.function.body) if isinstance(op, Stencil))
        candidate = evaluate(Solved(program.graph, [problem]), context)
        best = yield Proposal(candidate, what, stencil.loc, _LEAST_GAIN)
        if best is not candidate and depth > _BREAK_EVEN and not interior_first:
            return


def _variants(problem: Problem, layouts: dict[Value, Layout], target: Target) -> Iterator[_Variant]:
    """By rising depth, for as long as that makes the stencils larger."""

    habits = target.habits

    def may_repeat(body: Block) -> bool:
        return target.capabilities.may_add("while") and (not habits.recomputes_steps or is_one_step(body, layouts))

    source, sizes = problem.function.body, list[int]()
    for depth in _DEPTHS:
        deepened = deepen_halos(source, layouts, depth, may_repeat) if depth > 1 else source
        for interior_first in (False, True):
            body = fuse_stencils(deepened, layouts, 1 if habits.recomputes_steps else depth, interior_first)
            schemes = [op.scheme for op in walk(body) if isinstance(op, Stencil)]
            if interior_first and not any(scheme.interior_first for scheme in schemes):
                continue
            before, sizes = sizes, [len(scheme.body.ops) * scheme.trips for scheme in schemes]
            if not sizes or (sizes == before and not interior_first):
                return
            variant = restated(problem, body, layouts)
            seed(variant)
            yield _Variant(depth, interior_first, variant)
