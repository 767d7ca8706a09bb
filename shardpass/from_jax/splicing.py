"""Puts one device's code in the place of a custom call, as a manual region.

The region is spelled with XLA's markers, since these let each value have its own device order. jaxlib would take them
for a sign that the whole module is not Shardy's, so they travel wrapped in custom calls that it does not know.
"""

from __future__ import annotations

from collections.abc import Sequence

from jaxlib.mlir import ir

from shardpass.from_jax.probing import Probed
from shardpass.frontend.encoder import ENTER, LEAVE
from shardpass.frontend.ports import padded_shape
from shardpass.mlir import editing
from shardpass.mlir.editing import Value, shape_of, with_shape
from shardpass.mlir.entry import entry_function
from shardpass.placement.notation import hlo
from shardpass.placement.sharding import Sharding

_WRAPPED = "shardpass.wrapped."  # starts the target of a marker whose backend_config is its sharding
_HAS_WRAPPED = "shardpass.has_wrapped_markers"
_MANUAL = "{manual}"


def splice(
    module: ir.Module,
    call: ir.Operation,
    probed: Probed,
    code: ir.Module,
    takes: Sequence[Sharding],
    gives: Sequence[Sharding],
) -> None:
    """Replace the call by `code`, which is consumed. Its main function takes and gives tiles of those shardings.

    The values around the region keep their probed shardings, so the rest of the program propagates as it did.
    """
    signature = editing.signature_of(entry_function(code))
    with editing.at(call):
        tiles = []
        for value, outside, edge, local in zip(call.operands, probed.operands, takes, signature.inputs, strict=True):
            padded = _padded(_marker(value, hlo.format(outside)), padded_shape(shape_of(local), edge))
            tiles.append(_marker(_marker(padded, hlo.format(edge)), _MANUAL, ENTER, local))
        callee = ir.FlatSymbolRefAttr.get(_adopt(module, code))
        made = editing.create("func.call", tiles, signature.results, callee=callee).results
        results = []
        for tile, edge, outside, result in zip(made, gives, probed.results, call.results, strict=True):
            whole = with_shape(tile.type, padded_shape(shape_of(tile.type), edge))
            value = _marker(_marker(tile, _MANUAL), hlo.format(edge), LEAVE, whole)
            results.append(_marker(_cut(value, result.type), hlo.format(outside)))
        module.operation.attributes[_HAS_WRAPPED] = ir.BoolAttr.get(True)
    editing.replace(call, results)


def unwrap_markers(module: ir.Module) -> None:
    if editing.pop(module.operation, _HAS_WRAPPED) is None:
        return
    for op in editing.find(module.operation, {"stablehlo.custom_call"}):
        if (target := editing.target(op)).startswith(_WRAPPED):
            op.attributes["call_target_name"] = ir.StringAttr.get(target.removeprefix(_WRAPPED), module.context)
            op.attributes["mhlo.sharding"] = op.attributes["backend_config"]
            del op.attributes["backend_config"]


def _marker(value: Value, sharding: str, target: str = "Sharding", type: ir.Type | None = None) -> Value:
    name, config = ir.StringAttr.get(_WRAPPED + target), ir.StringAttr.get(sharding)
    return editing.emit("custom_call", [value], type or value.type, call_target_name=name, backend_config=config)


def _padded(value: Value, shape: Sequence[int]) -> Value:
    """The edge of a manual region must cut evenly, so the last tiles are filled up with zeros."""
    extra = [padded - size for padded, size in zip(shape, shape_of(value.type))]
    return editing.pad(value, [0] * len(extra), extra, [0] * len(extra)) if any(extra) else value


def _cut(value: Value, type: ir.Type) -> Value:
    if value.type == type:
        return value
    shape = list(shape_of(type))
    bounds = {"start_indices": [0] * len(shape), "limit_indices": shape, "strides": [1] * len(shape)}
    return editing.emit("slice", [value], type, **{key: ir.DenseI64ArrayAttr.get(each) for key, each in bounds.items()})


def _adopt(module: ir.Module, code: ir.Module) -> str:
    """Move the symbols of `code` into `module`, under names that neither has. Gives that of the main function."""
    main, symbols = entry_function(code), editing.ops_of(code.body)
    ir.SymbolTable.set_visibility(main, "private")
    for key in ("arg_attrs", "res_attrs"):
        editing.pop(main, key)
    prefix = editing.fresh_name(module, "per_device")
    for symbol in symbols:
        old = editing.name_of(symbol)
        new = prefix if symbol == main else f"{prefix}.{old}"
        for user in symbols:
            ir.SymbolTable.replace_all_symbol_uses(old, new, user)
        ir.SymbolTable.set_symbol_name(symbol, new)
    for symbol in symbols:
        module.body.append(symbol)
    return prefix
