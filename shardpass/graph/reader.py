"""Lifts MLIR functions into the graph, flattening tuples on the way.

Names of ops are interned: every pass reads them, and one shared string stays in the processor's cache.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from sys import intern
from typing import Any

from jaxlib.mlir import ir

from shardpass.errors import ShardpassError
from shardpass.graph.attrs import NO_ATTRS, Attrs
from shardpass.graph.ops import BARRIER, CONTROL_FLOW, ORIGINAL, TUPLES, Block, Function, Nesting, Op, Value, plain_op
from shardpass.graph.types import Type
from shardpass.mlir.locations import position_of

# These only pass values on, so they can take the leaves of a tuple in its place.
_TAKES_LEAVES = CONTROL_FLOW | {BARRIER, "func.call", "stablehlo.composite", "sdy.named_computation"}
_SIGNATURE_ATTRS = ("function_type", "arg_attrs", "res_attrs")
# The hash of an MLIR value or type is its address. As a key that spares a call to compare wrappers, and keeps none
# alive, which would slow every call into the bindings.
_address = hash


class Reader:
    def __init__(self, any_shape: bool = False) -> None:
        """With `any_shape` no ranked tensor is opaque, and a dynamic size is -1. No rule can split such a graph."""
        self._any_shape = any_shape
        self._types: dict[int, Any] = {}  # a Type, or nested tuples of them
        self._attrs: dict[tuple[Any, ...], Attrs] = {}
        self._ports: dict[ir.Attribute, Attrs] = {}
        self._values: dict[int, Any] = {}  # a Value, or nested tuples of them
        self._has_tuples = False

    @property
    def op_attrs(self) -> Iterable[Attrs]:
        """The distinct attribute dictionaries of all ops read so far."""
        return self._attrs.values()

    def function(self, op: Any) -> Function:
        attrs, source = Attrs(dict(op.attributes.items())), op.regions[0].blocks[0]
        signature = attrs.by_name["function_type"].value
        body = self._block(op.regions[0], op)
        self._values.clear()

        def port_attrs(key: str, ports: int) -> list[Attrs]:
            listed = attrs.by_name.get(key)
            return list(map(self._port_attrs, _listed(listed))) if listed else [NO_ATTRS] * ports

        return Function(
            name=attrs.string("sym_name"),
            body=body,
            attrs=attrs.without(*_SIGNATURE_ATTRS),
            argument_attrs=port_attrs("arg_attrs", len(signature.inputs)),
            result_attrs=port_attrs("res_attrs", len(signature.results)),
            nesting=(_nestings(map(self._type, signature.inputs)), _nestings(map(self._type, signature.results))),
            loc=op.location,
            argument_locs=[argument.location for argument in _listed(source.arguments)],
            return_loc=source.operations[-1].location,
        )

    def _port_attrs(self, source: Any) -> Attrs:
        found = self._ports.get(source)
        if found is None:
            found = self._ports[source] = Attrs({entry.name: entry.attr for entry in _listed(source)})
        return found

    def _type(self, source: ir.Type) -> Any:
        found = self._types.get(_address(source))
        if found is None:
            found = self._types[_address(source)] = self._lift_type(source)
        return found

    def _lift_type(self, source: Any) -> Any:
        if isinstance(source, ir.TupleType):
            self._has_tuples = True
            return tuple(self._type(source.get_type(i)) for i in range(source.num_types))
        if isinstance(source, ir.RankedTensorType) and self._any_shape:
            encoding = "" if source.encoding is None else f", {source.encoding}"
            return Type((max(size, -1) for size in source.shape), f"{source.element_type}{encoding}")
        if isinstance(source, ir.RankedTensorType) and source.has_static_shape and source.encoding is None:
            element = str(source.element_type)
            if "{" not in element:  # scales per index of a dimension tie a quantised type to its shape
                return Type(source.shape, element)
        return Type((), str(source), opaque=True)

    def _block(self, region: Any, owner: Any) -> Block:
        if len(region.blocks) != 1:
            message = f"{owner.name} has a region of {len(region.blocks)} blocks; StableHLO regions have exactly one"
            raise ShardpassError(message, position_of(owner.location))
        source, block, values = region.blocks[0], Block(), self._values
        for argument in _listed(source.arguments):
            shaped = self._type(argument.type)
            if isinstance(shaped, Type):
                block.arguments.append(values.setdefault(_address(argument), Value(shaped)))
                continue
            leaves = [Value(leaf) for leaf in _leaves((shaped,))]
            values[_address(argument)] = _nest(shaped, iter(leaves))
            block.arguments += leaves

        types, known_attrs, ops = self._types, self._attrs, block.ops
        for view in source.operations:
            op = view.operation
            try:
                items = tuple(op.attributes.items())
            except TypeError:
                # An op hashes by its content, which is gone once its module is; a partial hashes by identity.
                items = (*_readable_attributes(op), (ORIGINAL, partial(op.clone)))
            attrs = known_attrs.get(items)
            if attrs is None:
                attrs = known_attrs[items] = Attrs(dict(items))
            made, used, regions, operands = op.results, op.operands, op.regions, []
            for i in range(len(used)):
                operands.append(values[_address(used[i])])
            if len(made) == 1 and not len(regions) and not self._has_tuples:
                result = made[0]
                if type := types.get(_address(result.type)):  # the common case, with the fewest calls into the bindings
                    ops.append(plain_op(intern(op.name), operands, type, attrs, op.location))
                    values[_address(result)] = ops[-1].results[0]
                    continue
            results = _listed(made)
            shaped = [self._type(result.type) for result in results]
            blocks = tuple(self._block(regions[i], op) for i in range(len(regions))) if len(regions) else ()
            if self._has_tuples and any(isinstance(x, tuple) for x in (*operands, *shaped)):
                lifted = self._with_tuples(op, operands, shaped, attrs, blocks, ops)
            else:
                ops.append(Op(intern(op.name), operands, shaped, attrs, blocks, op.location))
                lifted = ops[-1].results
            for result, value in zip(results, lifted):
                values[_address(result)] = value
        terminator = ops.pop()
        block.results, block.terminator = list(terminator.operands), terminator.name
        return block

    def _with_tuples(
        self, op: Any, operands: list[Any], shaped: list[Any], attrs: Attrs, blocks: tuple[Block, ...], ops: list[Op]
    ) -> list[Any]:
        name = op.name
        if name in ("stablehlo.tuple", "stablehlo.get_tuple_element"):
            value = tuple(operands) if name == "stablehlo.tuple" else operands[0][attrs.integer("index")]
            if not attrs.without("index").items:
                return [value]
            name, operands, attrs = "mhlo.copy", [value], attrs.without("index")  # it may carry a sharding
        elif name not in _TAKES_LEAVES:
            attrs = Attrs({**attrs.by_name, TUPLES: (_nestings(operands), _nestings(shaped))})
        ops.append(Op(name, _leaves(operands), _leaves(shaped), attrs, blocks, op.location))
        results = iter(ops[-1].results)
        return [_nest(entry, results) for entry in shaped]


def _listed(sequence: Any) -> list[Any]:
    """By index, since an iterator of the bindings may end with a C++ exception, which costs as much as ten items."""
    return [sequence[i] for i in range(len(sequence))]


def _readable_attributes(op: Any) -> Iterator[tuple[str, Any]]:
    for name in op.attributes:
        with suppress(TypeError):
            yield name, op.attributes[name]


def _leaves(entries: Iterable[Any]) -> list[Any]:
    return [leaf for entry in entries for leaf in (_leaves(entry) if isinstance(entry, tuple) else (entry,))]


def _nestings(entries: Iterable[Any]) -> tuple[Nesting, ...]:
    return tuple(_nestings(entry) if isinstance(entry, tuple) else None for entry in entries)


def _nest(like: Any, leaves: Iterator[Value]) -> Any:
    return tuple(_nest(entry, leaves) for entry in like) if isinstance(like, tuple) else next(leaves)
