"""Makes MLIR modules fit to run: flat signatures, and no annotations where one device is to run them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from jaxlib.mlir import ir

from shardpass.compat import run_mlir_passes
from shardpass.errors import Position, ShardpassError
from shardpass.locations import error_from, position_of
from shardpass.verification.samples import DType

Value: TypeAlias = "ir.Value[Any]"

_MANUAL = {"sdy.manual_computation", "@SPMDFullToShardShape", "@SPMDShardToFullShape", "@xla.sdy.LocalToGlobalShape"}
_DECLARATIONS = {"sdy.mesh", "sdy.sharding_group", "@xla.sdy.ShardingGroup"}
_SHARDING_CALLS = {"@Sharding", "@ShardBarrierFrom", "@ShardBarrierTo"}
_MEMORY_CALLS = {"@MoveToHost", "@MoveToDevice", "@LayoutConstraint", "@annotate_device_placement"}
_INDEXING = {f"stablehlo.{name}" for name in ("gather", "scatter", "dynamic_slice", "dynamic_update_slice")}
_NEEDS_HOST = {f"stablehlo.{name}" for name in ("infeed", "outfeed", "send", "recv")}
_NEUTRAL = {"add": 0, "xor": 0, "multiply": 1} | dict.fromkeys(("maximum", "minimum", "and", "or"))
"""None where a value may be used twice without harm."""
_PORT_ANNOTATIONS = ("sdy.sharding", "mhlo.sharding", "mhlo.frontend_attributes")


@dataclass(frozen=True, slots=True)
class Port:
    """A tensor in a signature, or a token (which has no `dtype`). `number` is that of its argument or result."""

    label: str
    number: int
    shape: tuple[int, ...]
    dtype: DType | None


def operations(root: ir.Operation) -> list[ir.Operation]:
    """All ops below `root`, each after those nested in it."""
    found: list[ir.Operation] = []

    def note(op: ir.Operation) -> ir.WalkResult:
        found.append(op)
        return ir.WalkResult.ADVANCE

    root.walk(note)
    return found[:-1]


def _types(module: ir.Module) -> set[ir.Type]:
    return {value.type for op in operations(module.operation) for value in (*op.operands, *op.results)}


def _lower_quantised(module: ir.Module) -> None:
    """XLA knows no quantised types, so they become their integers."""
    try:
        run_mlir_passes(module, "func.func(stablehlo-legalize-quant-to-math)")
    except ir.MLIRError as failure:
        raise error_from(failure) from None


def _kind(op: ir.Operation) -> str:
    if op.name == "stablehlo.custom_call":
        return "@" + ir.StringAttr(op.attributes["call_target_name"]).value
    return op.name


def _dtype(element: ir.Type) -> DType:
    name = str(element)
    if match := re.fullmatch(r"(u?)s?i(\d+)|f(16|32|64)|f(\d)(E\w+)|complex<f(32|64)>|bf16", name):
        unsigned, bits, wide, narrow, encoding, half = match.groups()
        spelled = (
            "bool" if name == "i1"
            else f"{unsigned}int{bits}" if bits
            else f"float{wide}" if wide
            else f"float{narrow}_{encoding.lower()}" if narrow
            else f"complex{2 * int(half)}" if half
            else "bfloat16"
        )  # fmt: skip
        if scalar := getattr(np, spelled, None) or getattr(ml_dtypes, spelled, None):
            dtype: DType = np.dtype(scalar)
            return dtype
    raise ShardpassError(f"XLA's CPU back end takes no arguments or results of type {name}")


def _members(type_: ir.Type) -> list[ir.Type] | None:
    if not isinstance(type_, ir.TupleType):
        return None
    return [type_.get_type(i) for i in range(type_.num_types)]


def _ports(label: str, number: int, type_: ir.Type) -> Iterator[Port]:
    if (members := _members(type_)) is not None:
        for i, member in enumerate(members):
            yield from _ports(f"{label}[{i}]", number, member)
    elif not isinstance(type_, ir.ShapedType):
        yield Port(label, number, (), None)
    elif type_.has_static_shape:
        yield Port(label, number, tuple(type_.shape), _dtype(type_.element_type))
    else:
        raise ShardpassError(f"{label} has the dynamic type {type_}; give the argument shapes")


class Subject:
    """A module that is about to be run, and may be changed to that end."""

    def __init__(self, module: ir.Module) -> None:
        if "!quant." in " ".join(map(str, _types(module))):
            _lower_quantised(module)
        self.module, self.attributes = module, module.operation.attributes
        self._ops = [(_kind(op), op) for op in operations(module.operation)]
        self.kinds = {kind for kind, _ in self._ops}
        functions = [op for kind, op in self._ops if kind == "func.func" and len(op.regions[0].blocks)]
        if not functions:
            raise ShardpassError("the module has no function to run")
        self.entry = min(functions, key=lambda op: (self._name(op) != "main", self._is_private(op)))
        signature = ir.FunctionType(ir.TypeAttr(self.entry.attributes["function_type"]).value)
        self._inputs, self._outputs = list(signature.inputs), list(signature.results)
        self.arguments = [port for i, each in enumerate(self._inputs) for port in _ports(f"argument {i}", i, each)]
        self.results = [port for i, each in enumerate(self._outputs) for port in _ports(f"result {i}", i, each)]

    @staticmethod
    def _name(function: ir.Operation) -> str:
        return ir.StringAttr(function.attributes["sym_name"]).value

    @staticmethod
    def _is_private(function: ir.Operation) -> bool:
        return "sym_visibility" in function.attributes and "public" not in str(function.attributes["sym_visibility"])

    def count(self, what: str) -> int | None:
        """The stated number of "replicas" or "partitions"."""
        name = f"mhlo.num_{what}"
        return ir.IntegerAttr(self.attributes[name]).value if name in self.attributes else None

    @property
    def has_manual_code(self) -> bool:
        return not _MANUAL.isdisjoint(self.kinds)

    def _port_attributes(self, key: str, number: int) -> dict[str, ir.Attribute]:
        """What "arg_attrs" or "res_attrs" has for one argument or result."""
        if key not in self.entry.attributes:
            return {}
        stated = ir.DictAttr(ir.ArrayAttr(self.entry.attributes[key])[number])
        return {stated[i].name: stated[i].attr for i in range(len(stated))}

    def result_position(self, number: int) -> Position | None:
        """Where the result is computed, or else returned."""
        ops = self.entry.regions[0].blocks[0].operations
        terminator = ops[len(ops) - 1]
        return position_of(terminator.operands[number].location) or position_of(terminator.location)

    def indexed_extents(self) -> list[int]:
        shapes = [ir.ShapedType(op.operands[0].type).shape for kind, op in self._ops if kind in _INDEXING]
        return sorted({size for shape in shapes for size in shape if size > 1})

    def epsilon(self) -> float:
        """The rounding error of the narrowest float type of 16 bits or more that the module computes with."""
        types = " ".join(map(str, _types(self.module)))
        return next((2.0**-bits for name, bits in (("bf16", 8), ("f16", 11), ("f32", 24)) if name in types), 2.0**-53)

    def refuse_effects(self) -> None:
        for kind, op in self._ops:
            if kind in _NEEDS_HOST or re.fullmatch(r"@xla_(ffi_)?(partitioned_)?python_\w+", kind):
                raise ShardpassError(f"{kind} needs a host to talk to", position_of(op.location))
            if kind == "stablehlo.rng":
                raise ShardpassError(f"{kind} has no single right answer", position_of(op.location))

    def strip_annotations(self) -> None:
        """Leaves the program that one device would run. Every sdy op but a manual region keeps its global value."""
        for kind, op in self._ops:
            if kind in _DECLARATIONS:
                op.erase()
            elif kind == "sdy.constant":
                _drop(op, "sdy.")
                plain = ir.Operation.parse(_constant_text(op.results[0]).replace(kind, "stablehlo.constant", 1))
                _replace(op, plain.operation.clone(ip=ir.InsertionPoint(op)).results[0])
            elif kind == "sdy.named_computation":
                _inline(op)
            elif kind.startswith(("sdy.", "@xla.sdy.")) or kind in _SHARDING_CALLS:
                if kind != "sdy.return":
                    _replace(op, *op.operands)
            else:
                _drop(op, "sdy.", "mhlo.sharding", *(("arg_attrs", "res_attrs") if kind == "func.func" else ()))
                if "xla.sdy." in str(_attribute(op, "mhlo.frontend_attributes")):
                    _drop(op, "mhlo.frontend_attributes")
        _drop(self.module.operation, "sdy.", "mhlo.frontend_attributes", "mhlo.num_partitions")

    def finish(self) -> ir.Module:
        """The module with a @main that takes and returns only tensors, none of them donated, all in one memory."""
        _drop(self.module.operation, "mhlo.spmd_", "mhlo.input_output_alias")
        for op in operations(self.module.operation):
            if op.name == "stablehlo.reduce":
                _count_initial_value_once(op)
            elif op.name == "sdy.reshard":  # which XLA makes, but does not read
                sharding = op.attributes["sharding"]
                _replace(
                    op, _create("sdy.sharding_constraint", [*op.operands], op.results[0].type, op, sharding=sharding)
                )
            elif _kind(op) in _MEMORY_CALLS:
                _replace(op, *op.operands)
        annotations = {
            "arg_attrs": self._annotations("arg_attrs", self.arguments, self._inputs),
            "res_attrs": self._annotations("res_attrs", self.results, self._outputs),
        }
        flat = all(isinstance(each, ir.ShapedType) for each in self._inputs + self._outputs)
        main = self.entry if flat and self._name(self.entry) == "main" else self._wrap()
        main.attributes["sym_visibility"] = ir.StringAttr.get("public")
        for key, dictionaries in annotations.items():
            main.attributes[key] = dictionaries
        return self.module

    def _annotations(self, key: str, ports: Sequence[Port], types: Sequence[ir.Type]) -> ir.Attribute:
        def kept(port: Port) -> ir.Attribute:
            stated = self._port_attributes(key, port.number) if isinstance(types[port.number], ir.ShapedType) else {}
            return ir.DictAttr.get({name: stated[name] for name in _PORT_ANNOTATIONS if name in stated})

        return ir.ArrayAttr.get([kept(port) for port in ports if port.dtype is not None])

    def _wrap(self) -> ir.Operation:
        callee = self._name(self.entry)
        if callee == "main":
            callee = "main.under_test"
            self.entry.attributes["sym_name"] = ir.StringAttr.get(callee)
        self.entry.attributes["sym_visibility"] = ir.StringAttr.get("private")
        _drop(self.entry, "arg_attrs", "res_attrs")
        main = ir.Operation.create("func.func", regions=1, ip=ir.InsertionPoint(self.module.body))
        block = main.regions[0].blocks.append()

        def build(type_: ir.Type) -> Value:
            if isinstance(type_, ir.ShapedType):
                argument: Value = block.add_argument(type_, ir.Location.unknown())
                return argument
            members = _members(type_)
            return _create("after_all" if members is None else "tuple", [build(m) for m in members or ()], type_)

        def tensors(value: Value) -> Iterator[Value]:
            if isinstance(value.type, ir.ShapedType):
                yield value
            for i, member in enumerate(_members(value.type) or ()):
                index = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), i)
                yield from tensors(_create("get_tuple_element", [value], member, index=index))

        with ir.InsertionPoint(block):
            operands = [build(each) for each in self._inputs]
            call = ir.Operation.create(
                "func.call", self._outputs, operands, {"callee": ir.FlatSymbolRefAttr.get(callee)}
            )
            results = [leaf for result in call.results for leaf in tensors(result)]
            ir.Operation.create("func.return", [], results)
        signature = ir.FunctionType.get([each.type for each in block.arguments], [each.type for each in results])
        main.attributes["function_type"] = ir.TypeAttr.get(signature)
        main.attributes["sym_name"] = ir.StringAttr.get("main")
        return main.operation


def _count_initial_value_once(op: ir.Operation) -> None:
    """XLA takes the initial value to be neutral, and uses it any number of times. So combine it after the reduction."""
    *body, _ = op.regions[0].blocks[0].operations
    combiner = body[0].operation.name.removeprefix("stablehlo.") if len(body) == 1 else ""
    if len(op.results) > 1 or combiner not in _NEUTRAL:
        return
    (operand, start), result, neutral = op.operands, op.results[0], _NEUTRAL[combiner]
    before, after = ir.ShapedType(operand.type), ir.ShapedType(result.type)
    if before.element_type != after.element_type or not after.has_static_shape:
        return
    if neutral is None:
        if math.prod(before.shape) != math.prod(after.shape):
            return
    elif re.search(rf"dense<{neutral}(\.0+e\+00)?>", _constant_text(start)):
        return
    else:
        number = ir.Attribute.parse(f"dense<{neutral}> : tensor<i8>")
        narrow = _create("constant", [], ir.Type.parse("tensor<i8>"), op, value=number)
        op.operands[1] = _create("convert", [narrow], start.type, op)
    spread = _create("broadcast_in_dim", [start], after, op, broadcast_dimensions=ir.Attribute.parse("array<i64>"))
    reduced = op.clone(ip=ir.InsertionPoint(op)).results[0]
    _replace(op, _create(combiner, [spread, reduced], after, op))


def _constant_text(value: Value) -> str:
    """The op that makes `value`, if it is a constant. As text, because the bindings cannot hold complex elements."""
    maker = value.owner
    if isinstance(maker, ir.Block) or not maker.operation.name.endswith(".constant"):
        return ""
    return maker.operation.get_asm(use_local_scope=True)


def _create(
    name: str, operands: list[Value], type_: ir.Type, before: ir.Operation | None = None, **attributes: ir.Attribute
) -> Value:
    point = ir.InsertionPoint(before) if before is not None else None
    name = name if "." in name else f"stablehlo.{name}"
    result: Value = ir.Operation.create(name, [type_], operands, attributes, ip=point).results[0]
    return result


def _attribute(op: ir.Operation, name: str) -> ir.Attribute | None:
    return op.attributes[name] if name in op.attributes else None  # noqa: SIM401 (the map has no `get`)


def _drop(op: ir.Operation, *prefixes: str) -> None:
    attributes = op.attributes
    for name in [attributes[i].name for i in range(len(attributes))]:
        if name.startswith(prefixes):
            del attributes[name]


def _replace(op: ir.Operation, *values: Value) -> None:
    for result, value in zip(op.results, values):
        result.replace_all_uses_with(value)
    op.erase()


def _inline(op: ir.Operation) -> None:
    block = op.regions[0].blocks[0]
    for argument, operand in zip(block.arguments, op.operands):
        argument.replace_all_uses_with(operand)
    *body, terminator = block.operations
    for inner in body:
        inner.move_before(op)
    _replace(op, *terminator.operands)
