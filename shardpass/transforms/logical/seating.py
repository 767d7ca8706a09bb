"""Moves a program's mesh to other devices. Its arguments and results stay, so lowering adds a permute for each.

mesh a=4, b=2 on a physical 2x4: neither axis is whole
=>
the same mesh, with the devices 0, 4, 1, 5, 2, 6, 3, 7
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from shardpass.analysis.memory_spaces import host_buffers
from shardpass.graph.cloning import clone
from shardpass.graph.exchange import DIMENSIONS
from shardpass.graph.module import Graph
from shardpass.graph.ops import COLLECTIVES, CONTROL_FLOW, BoundaryOp, ConstraintOp, Function, Op, is_pure, walk
from shardpass.placement.layout import Annotation, Axes, Layout, count

_ID = "stablehlo.partition_id"


def may_move(graph: Graph) -> bool:
    """Whether all that names a device is a collective or an id, which their rules can renumber."""

    def is_movable(op: Op) -> bool:
        if op.name in CONTROL_FLOW:
            return True
        if op.name in COLLECTIVES:
            is_plain = op.name.partition(".")[2] in DIMENSIONS and "has_dynamic_root" not in op.attrs
            return is_plain and count(op.manual) == graph.devices.size
        is_opaque = op.name == "stablehlo.custom_call" or op.name.startswith("mhlo.")
        inner = (each for region in op.regions for each in walk(region))
        names_devices = any(each.name == _ID or each.name in COLLECTIVES for each in inner)
        return not names_devices and not (op.manual and (is_opaque or not is_pure(op)))

    if graph.devices.replicas > 1 or graph.helpers or any(map(host_buffers, graph.functions)):
        return False
    return all(is_movable(op) for function in graph.functions for op in walk(function.body))


def seated(graph: Graph, seats: Sequence[int]) -> Graph:
    """A copy in which device `seats[d]` does the work of device `d`."""
    devices, twins = graph.devices.seated(seats)

    def moved(axes: Axes) -> Axes:
        return tuple(map(twins.__getitem__, axes))

    def restated(old: Annotation) -> Annotation:
        layout = Layout(map(moved, old.layout.dims), moved(old.layout.partial), old.layout.combiner)
        return old._replace(layout=layout, replicated=moved(old.replicated), manual=moved(old.manual))

    def copied(function: Function) -> Function:
        body = clone(function.body)
        for op in walk(body):
            op.manual = moved(op.manual)
            if isinstance(op, ConstraintOp) and op.constraint.annotation:
                op.constraint = op.constraint._replace(annotation=restated(op.constraint.annotation))
            elif isinstance(op, BoundaryOp):
                op.annotation = restated(op.annotation)
                op.outer = moved(op.outer)
        return replace(
            function,
            body=body,
            argument_annotations=[each and restated(each) for each in function.argument_annotations],
            result_annotations=[each and restated(each) for each in function.result_annotations],
        )

    return replace(graph, devices=devices, functions=list(map(copied, graph.functions)))
