"""Turns the graph back into MLIR."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from jaxlib.mlir import ir

from shardpass.graph.attrs import Attrs
from shardpass.graph.ops import (
    CALL,
    CAPTURED,
    COLLECTIVES,
    ORIGINAL,
    TUPLES,
    UNWRITTEN,
    Block,
    Function,
    Nesting,
    Op,
    Value,
    captures,
    is_kept_composite,
)
from shardpass.graph.types import Type

CHANNEL = "#stablehlo.channel_handle<handle = 1, type = 1>"  # for any collective, as the writer numbers them


class Writer:
    """Use it with the module's context entered. Every collective with a channel gets one of its own."""

    def __init__(self, top: ir.InsertionPoint, symbols: Iterable[str], first_channel: int = 1) -> None:
        """Functions go to `top`. `symbols` are the names that the module's own symbols have."""
        self._top, self._symbols = top, set(symbols)
        self._types: dict[Type, ir.Type] = {}
        self._attrs: dict[Attrs, dict[str, ir.Attribute]] = {}
        self._values: dict[Value, Any] = {}
        self._decompositions: dict[Block, ir.Attribute] = {}
        self._channel = first_channel

    def attributes(self, attrs: Attrs) -> dict[str, ir.Attribute]:
        found = self._attrs.get(attrs)
        if found is None:
            found = self._attrs[attrs] = {
                name: ir.Attribute.parse(value) if isinstance(value, str) else value
                for name, value in attrs.items
                if name not in UNWRITTEN
            }
        return found

    def function(self, function: Function) -> None:
        body, (argument_nesting, result_nesting) = function.body, function.nesting
        inputs = self._nested_types(argument_nesting, iter(body.arguments))
        outputs = self._nested_types(result_nesting, iter(body.results))
        attributes = {**self.attributes(function.attrs)}
        attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, outputs))
        for key, ports in (("arg_attrs", function.argument_attrs), ("res_attrs", function.result_attrs)):
            if any(port.items for port in ports):
                attributes[key] = ir.ArrayAttr.get([ir.DictAttr.get(self.attributes(port)) for port in ports])
        op = ir.Operation.create("func.func", attributes=attributes, regions=1, loc=function.loc, ip=self._top)
        target = op.regions[0].blocks.append(*inputs, arg_locs=function.argument_locs)
        inside = ir.InsertionPoint(target)
        self._values.update(zip(body.arguments, _unpack(target.arguments, function.loc, inside)))
        self._ops(body.ops, inside, function.loc)
        results = _pack(result_nesting, (self._values[value] for value in body.results), function.return_loc, inside)
        ir.Operation.create("func.return", operands=results, loc=function.return_loc, ip=inside)
        self._values.clear()

    def _type(self, type: Type) -> ir.Type:
        found = self._types.get(type)
        if found is None:
            found = self._types[type] = ir.Type.parse(repr(type))
        return found

    def _nested_types(self, nestings: Iterable[Nesting], leaves: Iterator[Value]) -> list[ir.Type]:
        return [
            self._type(next(leaves).type)
            if inner is None
            else ir.TupleType.get_tuple(self._nested_types(inner, leaves))
            for inner in nestings
        ]

    def _ops(self, ops: Sequence[Op], ip: ir.InsertionPoint, outer_loc: Any) -> None:
        values, types, known_attrs, create = self._values, self._types, self._attrs, ir.Operation.create
        for op in ops:
            loc, attrs = op.loc or outer_loc, op.attrs
            operands = list(map(values.__getitem__, op.operands))
            attributes = known_attrs.get(attrs)
            if attributes is None:
                attributes = self.attributes(attrs)
            if op.name == CALL:
                values.update(zip(op.results, self._call(op, attributes, loc, ip)))
            elif op.regions and is_kept_composite(op):
                values.update(zip(op.results, self._composite(op, operands, attributes, loc, ip)))
            elif ORIGINAL in attrs.by_name:
                values.update(zip(op.results, self._cloned(op, operands, attributes, ip)))
            elif op.regions or TUPLES in attrs.by_name or op.name in COLLECTIVES or len(op.results) != 1:
                values.update(zip(op.results, self._general_op(op, operands, attributes, loc, ip)))
            else:
                result = op.results[0]
                type = types.get(result.type) or self._type(result.type)
                values[result] = create(op.name, [type], operands, attributes, None, 0, loc, ip).result

    def _call(self, op: Op, attributes: dict[str, Any], loc: Any, ip: ir.InsertionPoint) -> Any:
        """The region becomes a function of its own, which takes the values that it reads from outside."""
        body = op.regions[0]
        outside = {value: self._values[value] for value in captures(body)}
        callee = self._callee(attributes["callee"].value, Block(list(outside), body.ops, body.results), loc)
        self._values.update(outside)
        attributes, outputs = {**attributes, "callee": callee}, [self._type(value.type) for value in op.results]
        return ir.Operation.create("func.call", outputs, [*outside.values()], attributes, loc=loc, ip=ip).results

    def _composite(
        self, op: Op, operands: list[Any], attributes: dict[str, Any], loc: Any, ip: ir.InsertionPoint
    ) -> Any:
        body = op.regions[0]
        if body not in self._decompositions:
            self._decompositions[body] = self._callee(f"{attributes['name'].value}.impl", body, loc)
        attributes = {**attributes, "decomposition": self._decompositions[body]}
        outputs = [self._type(value.type) for value in op.results]
        return ir.Operation.create(op.name, outputs, operands, attributes, loc=loc, ip=ip).results

    def _callee(self, stem: str, body: Block, loc: Any) -> ir.Attribute:
        """A new private function."""
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(len(self._symbols))))
        name = next(name for name in names if name not in self._symbols)
        self._symbols.add(name)
        inputs, outputs = ([self._type(value.type) for value in side] for side in (body.arguments, body.results))
        header = {
            "sym_name": ir.StringAttr.get(name),
            "sym_visibility": ir.StringAttr.get("private"),
            "function_type": ir.TypeAttr.get(ir.FunctionType.get(inputs, outputs)),
        }
        callee = ir.Operation.create("func.func", attributes=header, regions=1, loc=loc, ip=self._top)
        self._block(callee.regions[0], replace(body, terminator="func.return"), [], loc)
        return ir.FlatSymbolRefAttr.get(name)

    def _cloned(self, op: Op, operands: list[Any], attributes: dict[str, ir.Attribute], ip: ir.InsertionPoint) -> Any:
        made = op.attrs.by_name[ORIGINAL](ip).operation
        for name in [name for name in made.attributes if name.startswith("sdy.") or name == "mhlo.sharding"]:
            del made.attributes[name]
        for name, attribute in attributes.items():
            made.attributes[name] = attribute
        for i, operand in enumerate(operands):
            made.operands[i] = operand
        for result, value in zip(made.results, op.results):
            result.set_type(self._type(value.type))
        return made.results

    def _general_op(
        self, op: Op, operands: list[Any], attributes: dict[str, ir.Attribute], loc: Any, ip: ir.InsertionPoint
    ) -> Iterable[Any]:
        own = len(operands) - op.attrs.by_name.get(CAPTURED, 0)
        operands, captured = operands[:own], operands[own:]
        if op.name in COLLECTIVES and op.attrs.field("channel_handle", "handle") > (0,):
            kind = op.attrs.field("channel_handle", "type")[0]
            handle = ir.Attribute.parse(f"#stablehlo.channel_handle<handle = {self._channel}, type = {kind}>")
            attributes = {**attributes, "channel_handle": handle}
            self._channel += 1
        tuples = op.attrs.by_name.get(TUPLES)
        if tuples:
            operands, types = _pack(tuples[0], iter(operands), loc, ip), self._nested_types(tuples[1], iter(op.results))
        else:
            types = [self._type(value.type) for value in op.results]
        made = ir.Operation.create(op.name, types, operands, attributes, None, len(op.regions), loc, ip)
        for region, block in zip(made.regions, op.regions):
            self._block(region, block, captured, loc)
        return _unpack(made.results, loc, ip) if tuples else made.results

    def _block(self, region: Any, block: Block, captured: list[Any], loc: Any) -> None:
        types = [self._type(value.type) for value in block.arguments[: len(block.arguments) - len(captured)]]
        target = region.blocks.append(*types, arg_locs=[loc] * len(types))
        self._values.update(zip(block.arguments, [*target.arguments, *captured]))
        ip = ir.InsertionPoint(target)
        self._ops(block.ops, ip, loc)
        ir.Operation.create(block.terminator, None, [self._values[v] for v in block.results], None, None, 0, loc, ip)


def _pack(nestings: Iterable[Nesting], leaves: Iterator[Any], loc: Any, ip: ir.InsertionPoint) -> list[Any]:
    packed = []
    for nesting in nestings:
        if nesting is None:
            packed.append(next(leaves))
        else:
            parts = _pack(nesting, leaves, loc, ip)
            type = ir.TupleType.get_tuple([part.type for part in parts])
            packed.append(ir.Operation.create("stablehlo.tuple", [type], parts, loc=loc, ip=ip).result)
    return packed


def _unpack(values: Iterable[Any], loc: Any, ip: ir.InsertionPoint) -> list[Any]:
    leaves = []
    for value in values:
        if isinstance(value.type, ir.TupleType):
            for i in range(value.type.num_types):
                index = {"index": ir.Attribute.parse(f"{i} : i32")}
                types = [value.type.get_type(i)]
                part = ir.Operation.create("stablehlo.get_tuple_element", types, [value], index, loc=loc, ip=ip)
                leaves += _unpack(part.results, loc, ip)
        else:
            leaves.append(value)
    return leaves
