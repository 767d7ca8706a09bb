"""A program without the annotations that only say where its data lies."""

from __future__ import annotations

from dataclasses import replace

from shardpass.graph.cloning import clone
from shardpass.graph.editing import bypass
from shardpass.graph.module import Graph
from shardpass.graph.ops import BoundaryOp, ConstraintOp, Function, walk
from shardpass.placement.layout import Annotation


def is_choice(annotation: Annotation | None) -> bool:
    """A pending sum, a manual axis or a sole device says what the data mean, not only where they lie."""
    return annotation is None or not (annotation.layout.partial or annotation.manual or annotation.device is not None)


def chosen_constraints(function: Function) -> list[ConstraintOp]:
    """Not those of manual regions."""
    ops = list(walk(function.body))
    crossing = {value for op in ops if isinstance(op, BoundaryOp) for value in (*op.operands, *op.results)}
    stated = (op for op in ops if isinstance(op, ConstraintOp) and is_choice(op.constraint.annotation))
    return [op for op in stated if not op.manual and crossing.isdisjoint((*op.operands, *op.results))]


def without_annotations(graph: Graph) -> Graph:
    """Of the first function."""
    function = replace(graph.functions[0], body=clone(graph.functions[0].body))
    bypass(function.body, set(chosen_constraints(function)))
    function.argument_annotations, function.result_annotations = (
        [None if is_choice(port) else port for port in side]
        for side in (function.argument_annotations, function.result_annotations)
    )
    return replace(graph, functions=[function, *graph.functions[1:]])
