"""Rewrites what XLA's CPU back end refuses or computes wrongly."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace as changed
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from shardpass.mlir import editing
from shardpass.mlir.editing import Value, emit, replace
from shardpass.placement.notation import sdy
from shardpass.placement.notation.leaf import HloLeaf
from shardpass.placement.sharding import Sharding
from shardpass.target.capabilities import matches
from shardpass.verification.decompositions import SYNCHRONOUS, spread
from shardpass.verification.rewriting import Rewrite

_NEUTRAL = {"add": 0, "xor": 0, "multiply": 1} | dict.fromkeys(("maximum", "minimum", "and", "or"))
"""None where a value may be used twice without harm."""


def port_shardings(
    module: ir.Module, entry: ir.Operation, wanted: Callable[[Sharding], object] = bool
) -> tuple[dict[int, HloLeaf], dict[int, HloLeaf]]:
    """Those of the wrapped form's arguments and results, by their numbers."""
    meshes, count = editing.declared_meshes(module), len(editing.body_of(entry).arguments)
    found = dict[int, HloLeaf](), dict[int, HloLeaf]()
    with editing.ports(entry) as ports:
        for number, (_, attributes) in enumerate(ports):
            stated = attributes.get("sdy.sharding")
            if stated is not None and wanted(sharding := sdy.parse(str(stated), meshes)):
                found[number >= count][number - count if number >= count else number] = HloLeaf.over_mesh(sharding)
    return found


def pending_ports(module: ir.Module, entry: ir.Operation) -> tuple[dict[int, HloLeaf], dict[int, HloLeaf]]:
    """The unreduced ones, which XLA reports as copies."""
    return port_shardings(module, entry, lambda sharding: sharding.unreduced)


def without_identities(patterns: tuple[str, ...], kinds: Iterable[str]) -> Rewrite:
    """Only the target's own back end knows the custom calls that it names so."""
    named = [kind for kind in kinds if kind.startswith("@") and matches(kind[1:], patterns)]
    return Rewrite("no calls of identities", named, _bypass_identity)


def _bypass_identity(op: ir.Operation) -> None:
    if [each.type for each in op.operands] == [each.type for each in op.results]:
        _bypass(op)


def hide_pending_sums(module: ir.Module, entry: ir.Operation) -> None:
    """For the wrapped form, since newer XLA aborts on unreduced arguments and results.

    They pass straight to and from the manual computation, so as copies each device still has its own buffer.
    """
    meshes, body = editing.declared_meshes(module), editing.body_of(entry)
    names = {mesh: name for name, mesh in meshes.items()}

    def as_copies(sharding: Sharding) -> tuple[Sharding, str | None]:
        return changed(sharding, unreduced=()), names.get(sharding.mesh)

    with editing.ports(entry) as ports:
        for _, attributes in ports:
            stated = attributes.get("sdy.sharding")
            if stated is not None and (sharding := sdy.parse(str(stated), meshes)).unreduced:
                attributes["sdy.sharding"] = ir.Attribute.parse(sdy.format(*as_copies(sharding)))
    for op in editing.ops_of(body):
        for key in ("in_shardings", "out_shardings") if op.name == "sdy.manual_computation" else ():
            shardings = sdy.parse_per_value(str(op.attributes[key]), meshes)
            op.attributes[key] = ir.Attribute.parse(sdy.format_per_value(map(as_copies, shardings)))


def shield_reference(module: ir.Module) -> None:
    """For the unpartitioned program alone. Users' back ends have these faults too, so the other must cope by itself."""
    # Each of these may become a slice; XLA merges two, and loses a clamp.
    slices = [f"stablehlo.{name}" for name in ("dynamic_slice", "gather", "scatter")]
    for rewrite in (
        Rewrite("initial values counted once", ["stablehlo.reduce"], _count_initial_value_once),
        Rewrite("slices kept apart", slices, _hide_operand),
        Rewrite("updates out of place", ["stablehlo.dynamic_update_slice"], _update_out_of_place),
    ):
        rewrite.apply(module)


def _constrain_instead(op: ir.Operation) -> None:
    """XLA makes reshards, but does not read them."""
    sharding = op.attributes["sharding"]
    replace(op, [editing.create("sdy.sharding_constraint", [*op.operands], [op.result.type], sharding=sharding).result])


def _bypass(op: ir.Operation) -> None:
    replace(op, list(op.operands))


def _hide_operand(op: ir.Operation) -> None:
    op.operands[0] = emit("optimization_barrier", [op.operands[0]], op.operands[0].type)


def _update_out_of_place(op: ir.Operation) -> None:
    """In place, XLA may overwrite elements that it has yet to read for the update. So update blanks, and select."""
    operand, update, *starts = op.operands
    whole, part = ir.ShapedType(operand.type), ir.ShapedType(update.type)
    if not (whole.has_static_shape and part.has_static_shape):
        return

    def placed(value: Value) -> Value:
        blank = spread(editing.scalar(0, value.type.element_type), whole.shape, ())
        return emit("dynamic_update_slice", [blank, value, *starts], blank.type)

    mask = placed(spread(editing.scalar(1, ir.IntegerType.get_signless(1)), part.shape, ()))
    replace(op, [emit("select", [mask, placed(update), operand], whole)])


def _count_initial_value_once(op: ir.Operation) -> None:
    """XLA takes the initial value to be neutral, and uses it any number of times. So combine it after the reduction."""
    *body, _ = editing.ops_of(editing.body_of(op))
    combiner = body[0].name.removeprefix("stablehlo.") if len(body) == 1 else ""
    if len(op.results) > 1 or combiner not in _NEUTRAL:
        return
    (operand, start), result, neutral = op.operands, op.results[0], _NEUTRAL[combiner]
    before, after = ir.ShapedType(operand.type), ir.ShapedType(result.type)
    if before.element_type != after.element_type or not after.has_static_shape:
        return
    if neutral is None:
        if math.prod(before.shape) != math.prod(after.shape):
            return
    elif _number_of(start) == neutral:
        return
    else:
        op.operands[1] = editing.scalar(neutral, before.element_type)
    replace(op, [emit(combiner, [spread(start, after.shape, ()), op.clone().results[0]], after)])


def _number_of(scalar: Value) -> float | None:
    """That of a real constant. The bindings cannot hold complex elements."""
    maker = scalar.owner
    if isinstance(maker, ir.Block) or isinstance(scalar.type.element_type, ir.ComplexType):
        return None
    value = maker.attributes["value"] if maker.operation.name.endswith(".constant") else None
    literal: Any = value.get_splat_value() if isinstance(value, ir.DenseElementsAttr) and value.is_splat else None
    return None if literal is None else float(literal.value)


def _crop_before_convolving(op: Any) -> None:
    """The XLA of jaxlib 0.10.2 ignores a padding such as (-2, 2). So a negative one becomes an op of its own."""
    if min(op.attributes.get("padding") or (), default=0) < 0:
        pad_before_convolving(op)


def pad_before_convolving(op: Any) -> None:
    shape = op.operands[0].type.shape
    padding = list(op.attributes.get("padding") or [0] * 2 * len(shape))
    dilation = op.attributes.get("lhs_dilation")
    low, high, interior = ([0] * len(shape) for _ in range(3))
    for i, dim in enumerate(
        stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"]).input_spatial_dimensions
    ):
        low[dim], high[dim] = padding[2 * i], padding[2 * i + 1]
        interior[dim] = 0 if dilation is None else dilation[i] - 1
    if all(a + size + b + gap * max(size - 1, 0) > 0 for size, a, b, gap in zip(shape, low, high, interior)):
        op.operands[0] = editing.pad(op.operands[0], low, high, interior)
        _hide_operand(op)  # or XLA would fold the padding back in
        editing.drop(op, "padding", "lhs_dilation")


def _reverse_before_convolving(op: Any) -> None:
    """XLA overlooks the reversal of a window that covers its whole input. So it becomes an op of its own."""
    spatial = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"]).kernel_spatial_dimensions
    if dims := [dim for dim, reversed in zip(spatial, op.attributes.get("window_reversal") or ()) if reversed]:
        kernel = op.operands[1]
        op.operands[1] = editing.emit("reverse", [kernel], kernel.type, dimensions=ir.DenseI64ArrayAttr.get(dims))
        editing.drop(op, "window_reversal")


FOR_ALL = (
    Rewrite("no moves between host and device", ["@MoveToHost", "@MoveToDevice"], _bypass),
    Rewrite("no layout constraints", ["@LayoutConstraint"], _bypass),
)
FOR_OTHERS = (SYNCHRONOUS, Rewrite("all values in device memory", ["@annotate_device_placement"], _bypass))
FOR_XLA = (
    Rewrite("a convolution's negative padding as a pad", ["stablehlo.convolution"], _crop_before_convolving),
    Rewrite("a convolution's reversed window as a reverse", ["stablehlo.convolution"], _reverse_before_convolving),
    Rewrite("reshards as constraints", ["sdy.reshard"], _constrain_instead),
)
