"""Proposes the restructured variants of a function, each solved and searched as the function itself was."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain

from shardpass.graph.ops import Op, Value
from shardpass.placement.layout import Annotation, Layout
from shardpass.rules.rule import Rule
from shardpass.solve.preparation import fused, propagated, unfolded
from shardpass.solve.problem import Node
from shardpass.solve.seed import seed
from shardpass.stages import Solved
from shardpass.target.target import DEFAULT_BANDWIDTH
from shardpass.transforms.logical.blockwise import work_across_blocks
from shardpass.transforms.logical.dealing import deal_jobs
from shardpass.transforms.logical.own_rows import map_own_rows
from shardpass.transforms.logical.own_stops import stop_on_own_items
from shardpass.transforms.logical.ownership import work_where_rows_lie
from shardpass.transforms.logical.pieces import keep_pieces_apart
from shardpass.transforms.logical.rebuilding import Rebuilder, Restructuring, Solution
from shardpass.transforms.logical.simplify import simplify
from shardpass.transforms.logical.split_loops import split_loops
from shardpass.transforms.proposal import Proposal, Proposals
from shardpass.tune.choosing import choose
from shardpass.tune.evaluation import Candidate, Context, Tuned, evaluate
from shardpass.tune.layouts import choose_layouts

RESTRUCTURINGS: tuple[Restructuring, ...] = (
    map_own_rows,
    split_loops,
    stop_on_own_items,
    deal_jobs,
    work_where_rows_lie,
    keep_pieces_apart,
    work_across_blocks,
)
_LEAST_GAIN = 0.02  # a share of the step; less is no reason to give the program another shape


def choose_structure(program: Solved, context: Context, keep_signature: bool, thorough: bool) -> Solved:
    def variant(of: Solved, restructuring: Restructuring) -> Solved | None:
        found = _restructured(of, restructuring, keep_signature)
        return found and choose_layouts(found, context, keep_signature, thorough)

    def proposals(first: Solved, best: Solved) -> Proposals[Candidate]:
        for each in filter(None, chain([first], (variant(best, other) for other in remaining))):
            winner = yield Proposal(evaluate(each, context), least_gain=_LEAST_GAIN)
            best = _as_tuned(winner, context)

    remaining = iter(RESTRUCTURINGS if program.graph.devices.size > 1 else ())
    first = next(filter(None, (variant(program, each) for each in remaining)), None)
    if first is None:
        return program
    return _as_tuned(choose(evaluate(program, context), proposals(first, program), context.objective)[0], context)


def _as_tuned(winner: Candidate, context: Context) -> Tuned:
    return Tuned(winner.solved.graph, winner.solved.problems, winner=winner, context=context)


def _restructured(program: Solved, restructuring: Restructuring, keep_signature: bool) -> Solved | None:
    """Propagated and seeded. The program is left as it is."""
    function, problem = program.graph.functions[0], program.problems[0]
    if not (edits := restructuring(function.body, _solution(program))):
        return None
    variant = replace(function, body=Rebuilder(edits, {}).rebuilt(function.body, {}))
    simplify(variant.body, lambda name: None)
    if keep_signature or any(op.constraint.group is not None for op in problem.hints):
        variant.argument_annotations = _as_solved(problem.arguments)
        variant.result_annotations = _as_solved(problem.results)
    rival = fused(unfolded(variant, propagated(variant, problem.signatures)))
    seed(rival)
    return Solved(replace(program.graph, functions=[variant]), [rival])


def _solution(program: Solved) -> Solution:
    problem = program.problems[0]
    edges, context = problem.edges_by_origin, problem.signatures.context

    def layout(value: Value) -> Layout:
        return edges[value].layout if value in edges else Layout.replicated(value.type.rank)

    def price(value: Value) -> float:
        if (edge := edges.get(value)) is None:
            return 0.0
        made, moving = edge.made, 0.0
        for node, port in edge.uses:
            if node.strategy.layouts[port] is not made:
                moving = context.planner.routes(edge.type, made, edge.wanted, edge.manual).price
                break
        making = edge.source.strategy.price if edge.port == edge.source.signature.operands else 0.0
        return moving * edge.weight + making * edge.source.weight

    def rule(op: Op) -> Rule:
        edge = edges.get(op.results[0]) if op.results else None
        return edge.source.signature.rule if edge and edge.source.op is op else problem.signatures.rule_of(op)

    def is_worth_a_search(gain: float) -> bool:
        if isinstance(program, Tuned) and gain <= _LEAST_GAIN * program.winner.seconds * DEFAULT_BANDWIDTH:
            return False
        return all(_LEAST_GAIN * so_far < gain for so_far in accumulate(map(price, edges)))

    return Solution(layout, price, rule, context, context.target.reassociate, is_worth_a_search)


def _as_solved(ports: Sequence[Node]) -> list[Annotation | None]:
    stated = ((node.signature.rule.annotation, node.strategy.layouts[0]) for node in ports)
    return [each and each._replace(layout=layout, open=(False,) * len(layout.dims)) for each, layout in stated]
