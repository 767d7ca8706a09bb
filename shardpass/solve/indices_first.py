"""A second order of propagation, for programs whose batch comes in as indices.

In Shardy's order, the split of tokens passes a broadcast and a look-up only after the products have spread those of the
weights. Weights that are split only to store them then decide how all activations lie.
"""

from __future__ import annotations

from shardpass.solve.problem import Edge, Problem
from shardpass.solve.propagation import propagate
from shardpass.solve.seed import seed

_MOST_PRICE = 0.9  # of the usual order's traffic; the search improves either by about a tenth


def spread_indices_first(problem: Problem) -> None:
    """If that needs less traffic, a seeded problem gets those layouts. Its arguments and results keep theirs."""
    edges = (problem.edges[node.op.result] for node in problem.arguments)
    indices = {edge for edge in edges if edge.type.is_integer and edge.layout.axes}
    if not indices or not _are_overruled(indices):
        return
    usual, price = {edge: edge.layout for edge in problem.edges.values()}, _traffic_price(problem)
    propagate(problem, leading=indices)
    for node in (*problem.arguments, *problem.results):
        port = problem.edges[node.op.result]
        port.layout = usual[port]
    seed(problem)
    if _traffic_price(problem) > _MOST_PRICE * price:
        for edge, layout in usual.items():
            edge.layout = layout
        seed(problem)


def _are_overruled(indices: set[Edge]) -> bool:
    """Whether the first floats that follow from them have one of their axes along another dimension, or not at all."""
    pending, seen = list(indices), set(indices)
    for edge in pending:
        for node, port in edge.uses:
            ports, first = node.signature.rule.ports, node.signature.operands
            split = {own[0]: axes for own, axes in zip(ports[port], edge.layout.dims) if own and axes}
            for made, dims in zip(node.edges[first:], ports[first:]) if split else ():
                if made is None or made in seen:
                    continue
                if any(own and len(axes) < len(split.get(own[0], ())) for own, axes in zip(dims, made.layout.dims)):
                    return True
                if not made.type.is_float or node.op.name == "stablehlo.convert":
                    seen.add(made)
                    pending.append(made)
    return False


def _traffic_price(problem: Problem) -> float:
    routes = problem.signatures.context.planner.routes
    between = (routes(e.type, e.made, e.wanted, e.manual).price * e.weight for e in problem.edges.values() if e.uses)
    return sum(between) + sum(node.strategy.price * node.weight for node in problem.nodes)
