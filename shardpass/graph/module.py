"""A whole module as a graph, and writing it back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from jaxlib.mlir import ir

from shardpass.devices import Devices
from shardpass.graph.attrs import Attrs
from shardpass.graph.ops import Function
from shardpass.graph.writer import Writer


@dataclass(eq=False, slots=True)
class Graph:
    """The entry points, with all calls inlined; `@main` or its stand-in comes first."""

    source: ir.Module
    attrs: Attrs
    devices: Devices
    functions: list[Function]
    others: list[Any]  # symbols of `source` that are carried over as they are
    helpers: list[Function]  # those that custom calls refer to
    first_channel: int = 1  # above the channels of the program's sends and receives
    annotated: bool = True
    verbatim: bool = False  # write the functions as they are in `source`


def write(graph: Graph, meshes: tuple[Attrs, ...] = ()) -> ir.Module:
    with graph.source.context, graph.source.operation.location as loc:
        module, writer = ir.Module.create(loc), Writer(graph.first_channel)
        for name, attribute in writer.attributes(graph.attrs).items():
            module.operation.attributes[name] = attribute
        ip = ir.InsertionPoint(module.body)
        for mesh in meshes:
            ir.Operation.create("sdy.mesh", attributes=writer.attributes(mesh), ip=ip)
        for function in () if graph.verbatim else graph.functions + graph.helpers:
            writer.function(function, ip)
        for op in graph.source.body.operations if graph.verbatim else graph.others:
            op.clone(ip)
        return module
