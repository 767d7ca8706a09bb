"""The form for a back end that reads Shardy: a global entry function around one manual computation.

func @main(%tile: 256x256) { ... }
=>
func @main(%x: 512x512) { sdy.manual_computation(%x) (%tile: 256x256) { ... } }
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from jaxlib.mlir import ir

from shardpass.errors import ShardpassError
from shardpass.frontend.ports import Port, Ports, padded_shape, without_ports
from shardpass.graph.attrs import Attrs, i64, i64_matrix, quoted
from shardpass.graph.builder import Builder
from shardpass.graph.cloning import clone
from shardpass.graph.editing import bypass
from shardpass.graph.module import Graph, write
from shardpass.graph.ops import CONSTRAINT, MARKS, Block, Function, Op, Value, walk
from shardpass.graph.writer import CHANNEL
from shardpass.mlir import editing
from shardpass.mlir.locations import position_of
from shardpass.placement.notation import sdy
from shardpass.placement.notation.meshes import Crossing, crossings, on_mesh, unnamed, uses_whole_axes
from shardpass.placement.sharding import DimSharding, Mesh, Sharding


def wrapped(graph: Graph, ports: Sequence[Ports], shape: Sequence[int] = (), any_signature: bool = False) -> ir.Module:
    """On a physical mesh of this `shape`, if that can say the ports.

    With `any_signature` it always can: a port that does not fit becomes all devices' tiles, end to end.
    """
    graph = without_ports(graph)
    if graph.devices.size == 1:
        return write(graph)
    physical = unnamed(shape) if shape else None
    wrapper, functions = _Wrapper(graph, physical), []
    for function, own in zip(graph.functions, ports):
        if physical and any_signature:
            own = Ports(*(tuple(_as_tiles(_closed(port), physical) for port in side) for side in own))
        try:
            functions.append(wrapper.function(function, own))
        except ShardpassError as error:
            raise error.at(position_of(function.loc)) from None
    meshes = tuple(Attrs(sym_name=quoted(name), mesh=sdy.format_mesh(mesh)) for mesh, name in wrapper.meshes.items())
    return write(replace(graph, functions=functions), meshes)


class _Wrapper:
    def __init__(self, graph: Graph, physical: Mesh | None) -> None:
        self._devices, self._physical = graph.devices, physical
        taken = {editing.name_of(op) for op in editing.ops_of(graph.source.body) if op.name != "sdy.mesh"}
        names = itertools.chain(["mesh"], (f"mesh_{index}" for index in itertools.count()))
        self._names = (name for name in names if name not in taken)
        self._crossings: dict[Sharding, Crossing] = {}
        self.meshes: dict[Mesh, str] = {}

    def function(self, local: Function, ports: Ports) -> Function:
        arguments, results = ([_closed(port) for port in side] for side in ports)
        mesh, self._crossings = crossings(
            [port.sharding for port in arguments + results], self._devices.size, self._physical
        )
        self._check(local, arguments + results)
        local, marks = _without_marks(local)
        before, after, outside = Builder(), Builder(), Builder()
        inputs = {tile: Value(port.type) for tile, port in zip(local.body.arguments, arguments)}
        # XLA rejects a manual computation that reads only tensors without elements, so those are made inside it.
        passed = {t: port for t, port in zip(inputs, arguments) if t.type.opaque or t.type.size}
        before.ops += [op for tile in inputs if tile not in passed for op in _making_empty(tile)]
        # Shardy lets no op but a reshard drop an unreduced axis, so such arguments leave again, as unused results.
        pending = {tile: port for tile, port in passed.items() if port.sharding.unreduced}
        leaving = [*results, *pending.values()]
        entering = [self._enter(before, tile, port) for tile, port in passed.items()]
        tiles = [*(self._leave(after, tile, port) for tile, port in zip(local.body.results, results)), *pending]
        body = Block(entering, [*before.ops, *local.body.ops, *after.ops], tiles, "sdy.return")

        marked = dict(inputs)
        for mark in marks:
            tile, port = local.body.arguments[number := mark.by_name[MARKS]], arguments[number]
            attrs = mark.replace(**{"sdy.sharding": self._boundary([port])})
            (marked[tile],) = outside.emit("stablehlo.custom_call", [marked[tile]], [marked[tile].type], attrs)
        # Manual axes must divide a dimension. Padding to whole tiles moves no element to another device.
        operands = [outside.pad(marked[tile], _padding(port)) for tile, port in passed.items()]
        types = [
            t.type.with_shape(padded_shape(t.shape, p.sharding)) if t.shape else t.type for t, p in zip(tiles, leaving)
        ]
        attrs = Attrs(
            in_shardings=self._boundary(list(passed.values())),
            out_shardings=self._boundary(leaving),
            manual_axes=sdy.format_manual_axes(name for name, _ in mesh.axes),
        )
        outside.ops.append(manual := Op("sdy.manual_computation", operands, types, attrs, (body,)))
        outputs = [
            self._unpadded(outside, value, port) if value.shape else value
            for value, port in zip(manual.results, results)
        ]
        return replace(
            local,
            body=Block(list(inputs.values()), outside.ops, outputs),
            argument_attrs=[self._annotated(*each, is_result=False) for each in zip(local.argument_attrs, arguments)],
            result_attrs=[self._annotated(*each, is_result=True) for each in zip(local.result_attrs, results)],
        )

    def _unpadded(self, b: Builder, value: Value, port: Port) -> Value:
        """A dimension with more tiles than elements is gathered. XLA would add zeros to it, and so spoil a -0.0."""
        sharding = self._crossings[port.sharding].sharding
        dims = tuple(DimSharding() if size < dim.tiles else dim for size, dim in zip(port.type.shape, sharding.dims))

        def gathered(tensor: Value) -> Value:
            if dims == sharding.dims or not port.type.size or not (port.type.is_float or port.type.is_complex):
                return tensor
            attrs = Attrs(sharding=sdy.format(*self._named(replace(sharding, dims=dims))))
            return b.emit(CONSTRAINT, [tensor], [tensor.type], attrs)[0]

        return gathered(b.slice(gathered(value), dict(enumerate(map(range, port.type.shape)))))

    def _check(self, local: Function, ports: Sequence[Port]) -> None:
        if any(nesting is not None for side in local.nesting for nesting in side):
            raise ShardpassError("the wrapped form cannot pass a tuple; use another form")
        for port in ports:
            if port.type.opaque and port.type.element.startswith("tensor"):
                raise ShardpassError(f"the wrapped form cannot pass a value of type {port.type}; use another form")
            if port.sharding.reduction != "sum":
                raise ShardpassError("the wrapped form cannot pass a pending maximum or minimum; use another form")
            # Outside the manual computation, Shardy would complete the sum, or abort.
            if port.sharding.unreduced and (self._crossings[port.sharding].moves or _padding(port)):
                message = "in the wrapped form, unreduced arguments and results must split evenly, on one mesh"
                raise ShardpassError(f"{message}; use another form")

    def _enter(self, b: Builder, tile: Value, port: Port) -> Value:
        """The argument of the manual computation from which `tile` comes."""
        if not (moves := self._crossings[port.sharding].moves):
            return tile
        _permute(b, argument := Value(tile.type), moves)
        b.ops[-1].making([tile])
        return argument

    def _leave(self, b: Builder, tile: Value, port: Port) -> Value:
        if moves := self._crossings[port.sharding].moves:
            return _permute(b, tile, [(target, source) for source, target in moves])
        if (device := port.sharding.mesh.sole_device) is None or tile.type.opaque:
            return tile
        # A value on one device leaves as replicated, so all devices must have it.
        size, replicas = self._devices.size, self._devices.replicas
        copies = b.op(
            "all_gather",
            [b.reshape(tile, (1, *tile.shape))],
            tile.type.with_shape((size, *tile.shape)),
            all_gather_dim=i64(0),
            replica_groups=i64_matrix([range(first, first + size) for first in range(0, size * replicas, size)]),
            channel_handle=CHANNEL,
            use_global_device_ids="unit",
        )
        return b.reshape(b.slice(copies, {0: range(device, device + 1)}), tile.shape)

    def _boundary(self, ports: Sequence[Port]) -> str:
        return sdy.format_per_value(self._named(self._crossings[port.sharding].sharding) for port in ports)

    def _annotated(self, attrs: Attrs, port: Port, is_result: bool) -> Attrs:
        crossing = self._crossings[port.sharding]
        # Shardy allows a result on one device, but not an argument: that is declared replicated.
        own = crossing.moves or (is_result and port.sharding.mesh.sole_device is not None)
        return attrs.replace(**{"sdy.sharding": sdy.format(*self._named(port.sharding if own else crossing.sharding))})

    def _named(self, sharding: Sharding) -> tuple[Sharding, str]:
        if sharding.mesh not in self.meshes:
            self.meshes[sharding.mesh] = next(self._names)
        return sharding, self.meshes[sharding.mesh]


def _without_marks(local: Function) -> tuple[Function, list[Attrs]]:
    """An identity that marks an argument is read by a front end which knows nothing of manual computations."""
    if not any(MARKS in op.attrs for op in walk(local.body)):
        return local, []
    body = clone(local.body)
    calls = dict.fromkeys(op for op in walk(body) if MARKS in op.attrs)
    bypass(body, calls)
    marks = dict.fromkeys(op.attrs.without("operand_layouts", "result_layouts") for op in calls)
    return replace(local, body=body), list(marks)


def _closed(port: Port) -> Port:
    """With a sharding that says only where the data lies, and has the tensor's dimensions even on one device."""
    dims = tuple(DimSharding(dim.axes) for dim in port.sharding.dims) or (DimSharding(),) * port.type.rank
    return Port(port.type, replace(port.sharding, dims=dims, replicated=(), manual=()))


def _as_tiles(port: Port, mesh: Mesh) -> Port:
    """A port with the same tiles, which splits evenly over whole axes of the mesh, in their order."""
    sharding, tiles = port.sharding, [dim.tiles for dim in port.sharding.dims]
    if math.prod(tiles) == 1 and not sharding.unreduced:
        return Port(port.type, Sharding(mesh, (DimSharding(),) * port.type.rank))
    tile = [-(-size // count) for size, count in zip(port.type.shape, tiles)]
    said = on_mesh(sharding, mesh)
    if not (said and uses_whole_axes(said) and all(dim.axes == mesh.in_order(dim.axes) for dim in said.dims)):
        if not tile:
            raise ShardpassError("the wrapped form cannot pass this unreduced scalar on the target's mesh")
        every = DimSharding(tuple(mesh.axis(name) for name, size in mesh.axes if size > 1))
        said = Sharding(mesh, (every, *(DimSharding() for _ in tile[1:])))
    return Port(port.type.with_shape(padded_shape(tile, said)), said)


def _making_empty(tile: Value) -> list[Op]:
    (b := Builder()).constant(0, tile.type)
    b.ops[-1].making([tile])
    return b.ops


def _padding(port: Port) -> dict[int, tuple[int, int, int]]:
    extra = (-size % dim.tiles for size, dim in zip(port.type.shape, port.sharding.dims))
    return {index: (0, high, 0) for index, high in enumerate(extra) if high}


def _permute(b: Builder, tile: Value, moves: Sequence[tuple[int, int]]) -> Value:
    return b.op("collective_permute", [tile], tile.type, source_target_pairs=i64_matrix(moves), channel_handle=CHANNEL)
