"""A device's id without `partition_id` and `replica_id`, from collectives, or from an argument.

%id = partition_id
=>
%id = slice (all_to_all %table_of_ids)    // or the function's last argument
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from shardpass.analysis.uses import Uses
from shardpass.errors import ShardpassError
from shardpass.frontend.ports import ARGUMENT_SHARDINGS, ID_ARGUMENT, OWN_ARGUMENTS, Ports
from shardpass.graph.attrs import Attrs
from shardpass.graph.builder import Builder
from shardpass.graph.cloning import Values, clone
from shardpass.graph.editing import Replacement, bypass, substitute
from shardpass.graph.exchange import Exchange, as_rows
from shardpass.graph.module import Graph
from shardpass.graph.ops import CONTROL_FLOW, Block, Function, Op, Value
from shardpass.graph.types import INDEX
from shardpass.mlir.locations import position_of
from shardpass.placement.notation.meshes import Indices
from shardpass.placement.sharding import Mesh
from shardpass.spmd.substitutes import Substitutes
from shardpass.target.capabilities import Capabilities

_IDS = {f"{dialect}.{kind}": kind for dialect in ("stablehlo", "mhlo") for kind in ("partition_id", "replica_id")}


def without_ids(graph: Graph, ports: Ports, sizes: Sequence[int], has: Capabilities) -> Graph:
    """A copy in which each function works out the ids that it uses, on a mesh of `sizes` or else that of `ports`."""
    replicas, count = graph.devices.replicas, graph.devices.size

    def own_id(start: Builder, kind: str) -> Value:
        if kind == "replica_id":
            return _own_entry(start, graph, has, np.arange(replicas), np.arange(replicas * count).reshape(-1, count).T)
        mesh = _partitions(graph, ports, sizes)
        return _own_entry(start, graph, has, mesh, np.add.outer(np.arange(replicas) * count, mesh))

    functions = [_rewritten(each, own_id) for each in graph.functions]
    _refuse_in_helpers(graph)
    return graph if functions == graph.functions else replace(graph, functions=functions, verbatim=False)


def with_id_argument(graph: Graph) -> Graph:
    """A copy in which each entry point takes the device's number last, whether or not it uses it."""

    def extended(function: Function) -> Function:
        number, devices = Value(INDEX), graph.devices

        def own_id(start: Builder, kind: str) -> Value:
            if kind == "replica_id":
                return start.binary("divide", number, devices.size)
            return start.binary("remainder", number, devices.size) if devices.replicas > 1 else number

        function = _rewritten(function, own_id)
        return replace(
            function,
            body=replace(function.body, arguments=[*function.body.arguments, number]),
            attrs=_with_manual_entry(function.attrs, OWN_ARGUMENTS),
            argument_attrs=[*function.argument_attrs, Attrs({ID_ARGUMENT: "unit"})],
            argument_locs=[*function.argument_locs, function.loc],
            nesting=((*function.nesting[0], None), function.nesting[1]),
        )

    _refuse_in_helpers(graph)
    attrs = _with_manual_entry(graph.attrs, ARGUMENT_SHARDINGS)
    return replace(graph, attrs=attrs, functions=list(map(extended, graph.functions)), verbatim=False)


def _with_manual_entry(attrs: Attrs, name: str) -> Attrs:
    listed = attrs.text(name)[1:-1]
    return attrs.replace(**{name: f'[{listed}{", " * bool(listed)}"{{manual}}"]'}) if name in attrs else attrs


def _refuse_in_helpers(graph: Graph) -> None:
    def refuse(start: Builder, kind: str) -> Value:
        raise ShardpassError(f"cannot remove {kind} from a function that a custom call refers to")

    for function in graph.helpers:
        _rewritten(function, refuse)


def _rewritten(function: Function, own_id: Callable[[Builder, str], Value]) -> Function:
    """Devices may disagree on a branch or a trip count, so only the function's first ops are safe to meet at."""
    start = Builder()
    ids: Values = {}

    def converted(op: Op) -> Replacement | None:
        if op.name == "stablehlo.convert":  # it reads the i32, so no ui32 need stay
            op.operands = [ids.get(op.operands[0], op.operands[0])]
        elif op.name in _IDS:
            try:
                ids[op.result] = own_id(start, _IDS[op.name])
            except ShardpassError as error:
                raise error.at(position_of(op.loc or function.loc)) from None
            return Replacement([Op("stablehlo.convert", [ids[op.result]], (), loc=op.loc).making(op.results)], ())
        elif op.name not in CONTROL_FLOW:
            op.regions = tuple(map(without_own_ids, op.regions))
        return None

    def without_own_ids(block: Block) -> Block:
        block = clone(block)
        substitute(block, {}, converted)
        counts = Uses(block).counts
        bypass(block, {value.op for value in ids if value.op and not counts[value]})
        return block

    body = without_own_ids(function.body)
    body.ops[:0] = start.ops
    return replace(function, body=body) if ids else function


def _partitions(graph: Graph, ports: Ports, sizes: Sequence[int]) -> Indices:
    """The device at each position of the mesh."""
    count = graph.devices.size
    if sizes:
        if math.prod(sizes) != count or min(sizes) < 1:
            message = f"a mesh of sizes {list(sizes)} does not hold {count} devices"
            raise ShardpassError(message, position_of(graph.source.operation.location))
        return np.arange(count).reshape(sizes)
    whole = [port.sharding.mesh for side in ports for port in side if port.sharding.mesh.size == count]
    mesh = max(whole, key=lambda mesh: len(mesh.axes), default=Mesh((("", count),)))
    return np.reshape(mesh.device_ids or range(count), [size for _, size in mesh.axes])


def _own_entry(b: Builder, graph: Graph, has: Capabilities, ids: Indices, devices: Indices) -> Value:
    """All devices hold the table of ids. An all_to_all along an axis hands each the slab at its own coordinate, and a
    reduce_scatter a multiple of it. `devices` are the copies of the mesh of `ids`."""
    table, emitter = b.reshape(b.table(ids.ravel().tolist()), ids.shape), Substitutes(b, graph.devices, has)
    for axis, size in enumerate(ids.shape):
        groups = as_rows(np.moveaxis(devices, axis + 1, -1).reshape(-1, size).tolist())
        if size == 1:
            continue
        is_joined = has.wiring.joins(groups, graph.devices.size)  # what stands in for a collective needs the id itself
        if is_joined and "all_to_all" in has.collectives and has.carrier(INDEX):
            table = b.slice(emitter.run(Exchange("all_to_all", groups, axis, axis), table), {axis: range(1)})
        elif is_joined and "reduce_scatter" in has.reducing(INDEX.element, "add").collectives:
            table = b.binary("divide", emitter.run(Exchange("reduce_scatter", groups, axis, None, "add"), table), size)
        else:
            message = "a device needs its id here, and the target has no partition_id, all_to_all or reduce_scatter"
            raise ShardpassError(f"{message} of integers to tell it; use --id-argument or --device")
    return b.reshape(table, ())
