"""Proposes ways to run a function's stencils: ever deeper halos, each with and without the interior first."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice, product
from typing import Any

from shardpass.cost.estimate import Saving
from shardpass.graph.ops import Block, Function, Op, Value, blocks, captures, walk
from shardpass.placement.layout import Annotation, Layout
from shardpass.rules.stencils import Stencil
from shardpass.solve.preparation import layouts_of, propagated, restated
from shardpass.solve.problem import Problem
from shardpass.solve.seed import seed
from shardpass.stages import Solved
from shardpass.target.target import Target
from shardpass.transforms.batches import closed_block
from shardpass.transforms.logical.deep_halos import deepen_halos
from shardpass.transforms.logical.fuse_stencils import fuse_stencils, is_one_step, shifting
from shardpass.transforms.proposal import Proposal, Proposals
from shardpass.tune.choosing import choose
from shardpass.tune.evaluation import Candidate, Context, Tuned, evaluate
from shardpass.tune.objective import Figures, Score

# Steps for one exchange. Beyond the last, a launch is a small part of any step.
_DEPTHS = (1, 2, 4, 8, 16)
# Steps. A deep halo has corners, which take a second launch, so only beyond this depth must it show a gain.
_BREAK_EVEN = 2
# A share of the step. A variant ties the hands of the layout search, so it must gain more than a little.
_LEAST_GAIN = 0.02
_RIMS_AT_BEST = 0.5  # of their time at the depth before, as half as many exchanges have rims
_SAMPLE = 3 * _DEPTHS[-1]  # ops that read across tiles: a few exchanges at the greatest depth

_Way = tuple[int, bool]  # a depth, and whether the interior comes first
_Variant = tuple[_Way, Callable[[], Problem]]
_EVERY_WAY = tuple(product(_DEPTHS, (False, True)))


def choose_stencils(program: Solved, context: Context) -> Solved:
    """Of a long chain, a sample shows which variant to propose."""
    problem, layouts = program.problems[0], layouts_of(program.problems[0])
    seeds = {block: shifting(block.ops, layouts) for block in blocks(problem.function.body)}
    longest = max(seeds, key=lambda block: len(seeds[block]))
    if not seeds[longest]:
        return program
    if len(seeds[longest]) <= 2 * _SAMPLE:
        return _tuned(program, context)[0]
    sample = _sample(program, longest.ops[: longest.ops.index(seeds[longest][_SAMPLE])], longest, layouts)
    variant = next(_variants(problem, layouts, context.target, _tuned(sample, context)[1][-1:]), None)
    if variant is None:
        return program
    plain, proposal = evaluate(program, context), _proposal(program, variant, context)
    # If it beats what the plain code could hope for, the overlap of that need not be made.
    rivals: list[Score] = [*islice(plain.at_best(), 1), plain]
    for rival in rivals:
        if savings := choose(rival, _only(proposal), context.objective)[1]:
            return _decided(program, proposal.candidate, savings, context)
    return _decided(program, plain, [], context)


def _only(proposal: Proposal[Any]) -> Proposals[Any]:
    yield proposal


def _sample(program: Solved, ops: list[Op], block: Block, layouts: dict[Value, Layout]) -> Solved:
    """The first ops of a block, as a program whose ports have their layouts."""
    problem, later = program.problems[0], set(captures(Block([], block.ops[len(ops) :], block.results)))
    results = [value for op in ops for value in op.results if value in later and value in layouts]
    body, inputs = closed_block(ops, results)
    stated = ([Annotation.closed(layouts[v]) if v in layouts else None for v in side] for side in (inputs, results))
    function = Function.around(body, problem.function.loc, *stated)
    seed(sample := propagated(function, problem.signatures))
    return Solved(replace(program.graph, functions=[function]), [sample])


def _tuned(program: Solved, context: Context) -> tuple[Solved, list[_Way]]:
    """With each way that was the best for a time."""
    problem, kept = program.problems[0], list[_Way]()
    variants = _variants(problem, layouts_of(problem), context.target, _EVERY_WAY)
    if (first := next(variants, None)) is None:
        return program, kept

    def proposals(best: Candidate) -> Proposals[Candidate]:
        busy = rims = 0.0  # the seconds of kernels at this depth, and what computing the rims apart has last added
        for variant in chain([first], variants):
            depth, interior_first = variant[0]
            hope = Figures(busy + _RIMS_AT_BEST * rims, 0.0, best.lowered.peak_bytes)
            if interior_first and not context.objective.prefers(hope, best, _LEAST_GAIN):
                continue
            best = yield (proposal := _proposal(program, variant, context))
            candidate = proposal.candidate
            kept.extend([variant[0]] * (best is candidate))
            own = candidate.lowered.seconds - candidate.lowered.exposed_seconds
            busy, rims = (busy, own - busy) if interior_first else (own, rims)
            if best is not candidate and depth > _BREAK_EVEN and not interior_first:
                return

    plain = evaluate(program, context)
    winner, savings = choose(plain, proposals(plain), context.objective)
    return _decided(program, winner, savings, context), kept


def _proposal(program: Solved, variant: _Variant, context: Context) -> Proposal[Candidate]:
    (depth, interior_first), made = variant
    seed(problem := made())
    what = "exchanged a stencil's rims " + ("once a step" if depth == 1 else f"once in {depth} steps")
    what += ", and computed its interior meanwhile" if interior_first else ""
    stencil = next(op for op in walk(problem.function.body) if isinstance(op, Stencil))
    return Proposal(evaluate(Solved(program.graph, [problem]), context), what, stencil.loc, _LEAST_GAIN)


def _decided(program: Solved, winner: Candidate, savings: Sequence[Saving], context: Context) -> Tuned:
    """Each variant that was kept replaced the one before it, so the last is credited with all that they saved."""
    if savings:
        winner.solved.problems[0].savings = (replace(savings[-1], seconds=sum(each.seconds for each in savings)),)
    return Tuned(program.graph, winner.solved.problems, winner=winner, context=context)


def _variants(
    problem: Problem, layouts: dict[Value, Layout], target: Target, ways: Container[_Way]
) -> Iterator[_Variant]:
    """By rising depth, for as long as that makes the stencils larger."""
    habits = target.habits

    def may_repeat(body: Block) -> bool:
        return target.capabilities.may_add("while") and (not habits.recomputes_steps or is_one_step(body, layouts))

    source, sizes = problem.function.body, list[int]()
    for way in filter(ways.__contains__, _EVERY_WAY):
        depth, interior_first = way
        deepened = deepen_halos(source, layouts, depth, may_repeat) if depth > 1 else source
        body = fuse_stencils(deepened, layouts, 1 if habits.recomputes_steps else depth, interior_first)
        schemes = [op.scheme for op in walk(body) if isinstance(op, Stencil)]
        if interior_first and not any(scheme.interior_first for scheme in schemes):
            continue
        before, sizes = sizes, [len(scheme.body.ops) * scheme.trips for scheme in schemes]
        if not sizes or (sizes == before and not interior_first):
            return
        yield way, partial(restated, problem, body, layouts)
