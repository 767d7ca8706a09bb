"""Damage that MLIR's verifier lets through: names on which its bindings abort, and constants that lack their data."""

from __future__ import annotations

import math
import re
from types import SimpleNamespace

from jaxlib.mlir import ir

from shardpass.errors import ShardpassError
from shardpass.mlir import editing

_HIGH_BYTE = re.compile(r"\\[89a-fA-F][0-9a-fA-F]")
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
# An attribute's value may be binary, as a backend_config often is. Every other string is a name.
_VALUE_OR_NAME = re.compile(rf"= (?:{_STRING}(?!\()|\[{_STRING}(?:, {_STRING})*\])|({_STRING})")
_ESCAPE = re.compile(rb"\\(?:([0-9A-F]{2})|.)")
_CONSTANTS = {f"{dialect}.constant" for dialect in ("stablehlo", "sdy", "chlo", "mhlo", "arith")}
_LARGE = 1 << 12  # bytes; more than an op takes beside its data
_SAMPLE = 64  # elements; MLIR also takes the data of one element for all, which must not pass for that of so many


def may_be_binary(text: str) -> bool:
    """Whether MLIR text spells a byte beyond ASCII as an escape, which is the only way to write a bad name."""
    return _HIGH_BYTE.search(text) is not None


def check_names(printed: str) -> None:
    """Refuse a module, as MLIR prints it, in which the name of an op, attribute, symbol or file is not UTF-8."""
    for name in _VALUE_OR_NAME.findall(printed) if may_be_binary(printed) else ():
        try:
            _ESCAPE.sub(lambda escape: bytes.fromhex((escape[1] or b"3F").decode()), name.encode()).decode()
        except UnicodeDecodeError:
            raise ShardpassError(f"the module is damaged: the name {name[:100]} is not UTF-8") from None


def check_constants(module: ir.Module) -> None:
    """The bytecode reader takes data that a constant's type claims from nearby memory, so this may crash.

    The bindings give no way to the data's size, but MLIR writes the data as one piece, which in a large constant is
    nearly all. Any other sound constant is written in as many bytes after a trip through text, which is far slower.
    """
    constants: dict[object, ir.Operation] = {}  # one op for each value
    for op in editing.find(module.operation, _CONSTANTS):
        try:
            constants[op.attributes["value"]] = op
        except TypeError:  # the bindings cannot wrap complex data
            constants[len(constants)] = op
    for value, op in constants.items():
        if _is_sound_splat(value):
            continue
        alone = op.clone(ip=False).operation  # MLIR's writer crashes on an op that is inside a region
        alone.location = ir.Location.unknown(op.context)
        for name in set(alone.attributes) - {"value"}:  # they may name symbols
            del alone.attributes[name]
        sizes, type = _written_sizes(alone), op.result.type
        if sum(sizes) - max(sizes) < _LARGE <= max(sizes) and _takes(type, max(sizes)):
            continue
        text = str(alone.get_asm(use_local_scope=True, assume_verified=True, large_resource_limit=0))
        if "dense_resource<" in text[:100]:
            continue
        parsed = ir.Operation.parse(text, context=op.context).operation
        parsed.location = alone.location
        if sum(_written_sizes(parsed)) != sum(sizes):
            raise ShardpassError(f"the bytecode is damaged: a constant's data does not fit {type}")


def _is_sound_splat(value: object) -> bool:
    """Attributes are uniqued by their data, so one that MLIR makes again from its element has the right amount."""
    if not isinstance(value, ir.DenseIntElementsAttr | ir.DenseFPElementsAttr) or not value.is_splat:
        return False
    return value == ir.DenseElementsAttr.get_splat(value.type, value.get_splat_value())


def _takes(type: ir.Type, data_bytes: int) -> bool:
    """Whether `type` has whole bytes for each element, and this many in all. MLIR is asked about a small sample."""
    if not isinstance(type, ir.RankedTensorType) or not type.has_static_shape:
        return False
    count, element = math.prod(type.shape), type.element_type
    if count < _SAMPLE or data_bytes % count or not isinstance(element, ir.IntegerType | ir.FloatType | ir.ComplexType):
        return False  # no attribute has a quantised type
    sample = ir.RankedTensorType.get([_SAMPLE], element, loc=ir.Location.unknown(type.context))
    try:
        ir.DenseElementsAttr.get(bytearray(_SAMPLE * data_bytes // count), type=sample, context=type.context)
    except ValueError:
        return False
    return True


def _written_sizes(op: ir.Operation) -> list[int]:
    """Those of the pieces in which MLIR hands over its bytecode. None of them is kept."""
    sizes: list[int] = []
    op.write_bytecode(SimpleNamespace(write=lambda piece: sizes.append(len(piece))))
    return sizes
