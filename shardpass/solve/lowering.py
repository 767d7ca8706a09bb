"""Builds the per-device function from a solved problem."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from shardpass.analysis.constants import splat_of
from shardpass.cost.counts import counts
from shardpass.errors import Remark
from shardpass.frontend.ports import Port, Ports, with_ports
from shardpass.graph.attrs import Attrs
from shardpass.graph.module import Graph
from shardpass.graph.ops import (
    BARRIER,
    WHILE,
    Block,
    Function,
    Op,
    Reason,
    Traffic,
    Value,
    remove_dead_ops,
    walk,
)
from shardpass.graph.types import Type
from shardpass.mlir.locations import position_of
from shardpass.placement.devices import coordinates
from shardpass.placement.layout import Annotation, Axes, Layout, clashes
from shardpass.placement.sharding import Sharding
from shardpass.rules.rule import Whole
from shardpass.solve import memos
from shardpass.solve.problem import Control, Free, Node, Problem, Scope
from shardpass.solve.strategies import Strategies, Strategy, project
from shardpass.solve.terms import Terms
from shardpass.spmd.builder import DeviceBuilder, record
from shardpass.spmd.divergence import may_diverge, replace_permutes
from shardpass.spmd.encodings import PICK
from shardpass.spmd.offloading import Offloading
from shardpass.spmd.resharding import reshard
from shardpass.spmd.routing import axes_between
from shardpass.target.target import Target


def lower(graph: Graph, problems: Sequence[Problem]) -> tuple[Graph, list[Ports], tuple[Remark, ...]]:
    """The per-device graph, the ports of each of its functions, and what there is to say about it."""
    lowerings = list(map(Lowering, problems))
    ports = [Ports(_ports(graph, each.arguments), _ports(graph, each.results)) for each in problems]
    local = with_ports(graph, [lowering.function() for lowering in lowerings], ports)
    local.verbatim = graph.devices.size == 1 and not graph.annotated
    memos.trim()
    remarks = (remark for lowering in lowerings for remark in lowering.remarks)
    return local, ports, (*remarks, *_unknown_links(graph, problems[0].signatures.context.target))


def _ports(graph: Graph, nodes: Sequence[Node]) -> tuple[Port, ...]:
    @functools.cache
    def sharding(layout: Layout, stated: Annotation | None) -> Sharding:
        chosen = Annotation.closed(layout)
        return graph.devices.sharding(chosen._replace(device=stated.device, manual=stated.manual) if stated else chosen)

    return tuple(Port(n.op.result.type, sharding(n.strategy.layouts[0], n.signature.rule.annotation)) for n in nodes)


def _unknown_links(graph: Graph, target: Target) -> Iterator[Remark]:
    names = dict.fromkeys(name for grid in graph.devices.grids for name, _ in grid.mesh.axes)
    for name in target.links if graph.devices.size > 1 else ():
        if name not in names:
            message = f"the link of axis {name} has no effect: the mesh axes are {', '.join(names)}"
            yield Remark(message, position_of(graph.functions[0].loc), 0, "warning")


class _Place:
    """The code of one scope so far, and the copies of values that it has made."""

    __slots__ = ("b", "copies")

    def __init__(self, b: DeviceBuilder) -> None:
        self.b = b
        self.copies: dict[tuple[Value, Layout], Value] = {}


class Lowering:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._context = problem, problem.signatures.context
        self._tiles: dict[Value, tuple[Layout, Value]] = {}
        self._places: dict[Scope, _Place] = {}
        self._reshards: dict[tuple[object, ...], Block] = {}
        self._fits: dict[tuple[Strategies, Layout], Strategy] = {}
        self._terms = Terms(problem)
        self._offloading = Offloading(problem.function)
        self.remarks: list[Remark] = []

    def function(self) -> Function:
        return replace(self._problem.function, body=self.body(reseats=True), argument_attrs=self._argument_attrs())

    def body(self, reseats: bool = False) -> Block:
        """Only the ports of an entry point lie on other devices than those that work on them."""
        problem, source = self._problem, self._problem.function
        b = self._open(problem.root, [node.strategy.layouts[0] for node in problem.arguments])
        arguments = [self._tiles[value][1] for value in source.body.arguments]
        for node, tile in zip(problem.arguments, arguments):
            stated = node.signature.rule.annotation
            if stated and stated.device is not None and self._context.devices.size > 1:
                b.loc, value = node.op.loc, node.op.result
                (shared,) = self._offloading.run(
                    b, self._from_device(tile.type, stated.device), [value], [tile], [value]
                )
                self._tiles[value] = node.strategy.layouts[0], shared
                _explain(b.ops, Reason(node.op))
            elif reseats:
                self._tiles[node.op.result] = node.strategy.layouts[0], self._reseated(b, node, tile, entering=True)
        self._steps(problem.root)
        results = [self._operand(node, 0, problem.root) for node in problem.results]
        if reseats:
            results = [self._reseated(b, *each, entering=False) for each in zip(problem.results, results)]
        body = Block(arguments, b.ops, results, source.body.terminator)
        remove_dead_ops(body)
        return body

    def _reseated(self, b: DeviceBuilder, port: Node, tile: Value, *, entering: bool) -> Value:
        """Between the device that a port's sharding names and the one that does its work."""
        devices, layout = self._context.devices, port.strategy.layouts[0]
        if not devices.seats or not tile.type.size:
            return tile
        parts = coordinates((*layout.axes, *layout.partial, *port.op.manual), devices.size)
        if all(parts[named] == parts[working] for named, working in enumerate(devices.seats)):
            return tile
        pairs = [pair if entering else pair[::-1] for pair in enumerate(devices.seats)]
        b.loc, first = port.op.loc, len(b.ops)
        moved = b.permute_devices(tile, pairs, axes_between(pairs, devices.grids[0]))
        _explain(b.ops[first:], Reason(port.op))
        return moved

    def _argument_attrs(self) -> list[Attrs]:
        """An argument can share its buffer only with a result of the same layout; otherwise it is merely donated."""
        problem, kept = self._problem, list(self._problem.function.argument_attrs)
        if len(kept) == len(problem.arguments):
            for i, (attrs, node) in enumerate(zip(kept, problem.arguments)):
                result = attrs.integer("tf.aliasing_output", -1)
                if (
                    0 <= result < len(problem.results)
                    and problem.results[result].strategy.layouts[0] is not node.strategy.layouts[0]
                ):
                    kept[i] = attrs.without("tf.aliasing_output").replace(**{"jax.buffer_donor": "true"})
        return kept

    def _open(self, scope: Scope, layouts: Sequence[Layout]) -> DeviceBuilder:
        self._places[scope] = _Place(DeviceBuilder(self._context))
        for value, layout in zip(scope.block.arguments, layouts):
            self._tiles[value] = layout, Value(value.type.local(layout))
        return self._places[scope].b

    def _steps(self, scope: Scope) -> None:
        b, tiles, on_host = self._places[scope].b, self._tiles, self._offloading.on_host
        for step in scope.steps:
            if isinstance(step, Control):
                self._control(step, scope)
                continue
            op, strategy = step.op, step.strategy
            operands: list[Value] = []
            for value in op.operands:
                held, wanted = tiles.get(value), strategy.layouts[len(operands)]
                operands.append(held[1] if held and held[0] is wanted else self._value(value, wanted, scope, step))
            b.loc, first = op.loc, len(b.ops)
            code = step.signature.code(strategy)
            results = self._offloading.op(b, op, code, operands) if on_host else b.inline(code, operands)
            if op.regions and step.signature.is_opened(strategy):
                _explain(walk(Block(ops=b.ops[first:])), Reason(op))
                self._remark_opened(step, code)
            elif strategy.price:
                _explain(b.ops[first:], Reason(op))
            if len(results) == 1:
                tiles[op.results[0]] = strategy.layouts[-1], results[0]
            else:
                tiles.update(zip(op.results, zip(strategy.layouts[len(operands) :], results)))
            if step.signature.rule.needs_whole:
                self._remark(step)

    def _control(self, control: Control, scope: Scope) -> None:
        op, nodes = control.op, control.nodes
        layouts = [node.strategy.layouts[0] for node in nodes]
        whole = Layout.replicated(0)
        if op.name in (WHILE, BARRIER):
            operands = [self._operand(node, 0, scope) for node in nodes]
        else:
            operands = [self._value(selector, whole, scope, None) for selector in op.operands]
        regions = []
        for index, inner in enumerate(control.scopes):
            b = self._open(inner, layouts)
            self._steps(inner)
            if op.name == WHILE and not index:
                results = [self._value(inner.block.results[0], whole, inner, None)]
            else:
                results = [self._operand(node, index, inner) for node in nodes]
            arguments = [self._tiles[value][1] for value in inner.block.arguments]
            regions.append(Block(arguments, b.ops, results, inner.block.terminator))
        types = [value.type.local(layout) for value, layout in zip(op.results, layouts)]
        made = Op(op.name, operands, types, op.attrs, tuple(regions), op.loc)
        if may_diverge(op):
            made.manual = op.manual  # so that later passes add no permutes either
            for region in regions:
                replace_permutes(region, self._context)
        self._places[scope].b.ops.append(made)
        self._tiles.update(zip(op.results, zip(layouts, made.results)))

    def _operand(self, node: Node, port: int, scope: Scope) -> Value:
        return self._value(node.op.operands[port], node.strategy.layouts[port], scope, node)

    def _value(self, value: Value, layout: Layout, scope: Scope, user: Node | None) -> Value:
        """This device's tile of a value in some layout, made where it is first needed."""
        if (held := self._tiles.get(value)) and held[0] is layout:
            return held[1]
        free = self._problem.free.get(value)
        visible: Scope | None = free.scope if free else scope
        while visible is not None:
            if (copy := self._places[visible].copies.get((value, layout))) is not None:
                return copy
            visible = visible.parent
        if free:
            scope, copy = free.scope, self._computed(free, layout)
        else:
            edge = self._problem.edges[value]
            scope = scope.hoisted(edge.scope)
            source = self._context.planner.routes(edge.type, edge.made, edge.wanted, edge.manual).parents[layout]
            user = user or next(node for node, port in edge.uses if node.strategy.layouts[port] is layout)
            tile = self._value(value, source, scope, user)
            b = self._places[scope].b
            b.loc, first = user.op.loc, len(b.ops)
            code = self._reshard(edge.type, source, layout, edge.manual, self._terms.is_pick(edge, source))
            (copy,) = self._offloading.run(b, code, [value], [tile], [value])
            _explain(b.ops[first:], Reason(user.op, value, source, layout))
        self._places[scope].copies[value, layout] = copy
        return copy

    def _from_device(self, type: Type, device: int) -> Block:
        """Hands everyone an argument of which only one device's copy holds data."""

        def build(b: DeviceBuilder, tile: Value) -> list[Value]:
            own = b.select(b.compare("EQ", b.device_id(), device), tile, 0.0)
            return [b.all_reduce(own, self._context.devices.free_axes(()), PICK)]

        return record(self._context, (), [type], build)

    def _computed(self, free: Free, layout: Layout) -> Value:
        """Compute just the wanted tile of a free value, or else as little as needs no traffic, and slice that."""
        op, signature = free.op, free.signature
        identity = op.result.type.identity(layout.combiner) if layout.partial else None
        neutral = identity is not None and splat_of(op.result) == identity
        wanted = layout.reduced() if neutral else layout
        strategy = self._fits.get((signature.strategies, wanted))
        if strategy is None:
            strategy = self._fits[signature.strategies, wanted] = _without_traffic(signature.strategies, wanted)
        operands = [self._value(value, own, free.scope, None) for value, own in zip(op.operands, strategy.layouts)]
        b = self._places[free.scope].b
        b.loc = op.loc
        tile = b.inline(signature.code(strategy), operands)
        if strategy.layouts[-1] is not wanted:
            tile = b.inline(self._reshard(op.result.type, strategy.layouts[-1], wanted, ()), tile)
        return tile[0]

    def _reshard(self, type: Type, source: Layout, target: Layout, manual: Axes, is_pick: bool = False) -> Block:
        def build(b: DeviceBuilder, tile: Value) -> list[Value]:
            return [reshard(b, tile, type, source, target, is_pick)]

        key = type, source, target, manual, is_pick
        if key not in self._reshards:
            self._reshards[key] = record(self._context, manual, [type.local(source)], build)
        return self._reshards[key]

    def _remark_opened(self, node: Node, code: Block) -> None:
        received = counts(code, self._context.devices).bytes * node.weight
        message = f"the composite {node.op.attrs.string('name')} is opened, since its split needs more than the tile"
        self.remarks.append(
            Remark(f"{message}: each device receives {received:,.0f} bytes", position_of(node.op.loc), received)
        )

    def _remark(self, node: Node) -> None:
        """Say so if axes arrive on a factor that must be whole, and find no other to split."""
        rule, used = node.signature.rule, clashes(axis for axes in node.strategy.split for axis in axes)
        received = 0.0
        for port, edge in enumerate(node.edges[: node.signature.operands]):
            arriving = project(rule, port, edge.layout).items() if edge else ()
            lost = (a for index, axes in arriving if isinstance(rule.factors[index], Whole) for a in axes)
            if edge and any(not axis.bit & used for axis in lost):
                code = self._reshard(
                    edge.type, edge.layout.reduced(), node.strategy.layouts[port].reduced(), edge.manual
                )
                received += counts(code, self._context.devices).bytes * node.weight
        if received:
            message = f"{node.op.title} is computed replicated, for which each device receives {received:,.0f} bytes"
            self.remarks.append(Remark(message, position_of(node.op.loc), received))
        made = filter(None, node.edges[node.signature.operands :])
        if rule.advice and any(edge.layout.tiles > edge.made.tiles for edge in made):
            self.remarks.append(Remark(f"{node.op.title} {rule.advice}", position_of(node.op.loc), 0))


def _without_traffic(strategies: Strategies, wanted: Layout) -> Strategy:
    for rule in strategies.rules:
        made = strategies.nearest(rule, strategies.merged(rule, [(strategies.operands, wanted)]))
        if made and not made.price and not strategies.planner.price(strategies.types[-1], made.layouts[-1], wanted):
            return made
    return strategies.replicated


def _explain(ops: Iterable[Op], reason: Reason) -> None:
    for op in ops:
        if op.traffic and not op.traffic.reasons:
            op.traffic = Traffic(op.traffic.axes, (reason,))
