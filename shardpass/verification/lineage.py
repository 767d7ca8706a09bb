"""What each result of a program is computed with, as far as that decides how it may be judged."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from jaxlib.mlir import ir

from shardpass.mlir import editing
from shardpass.mlir.editing import Value
from shardpass.verification.freedoms import NESTING, Freedom, freedom_of, is_float, short_name

_ROUNDING_BITS = (("bf16", 8), ("f16", 11), ("f32", 24))
_COMPARING = {f"stablehlo.{name}" for name in ("sort", "reduce", "reduce_window", "scatter", "select_and_scatter")}
_ANY_ALGORITHM = {
    f"stablehlo.{name}"
    for name in (
        "fft",
        "cholesky",
        "triangular_solve",
        "batch_norm_inference",
        "batch_norm_training",
        "batch_norm_grad",
    )
}
"""A back end picks the formula, XLA even by the size of the batch, and that decides where a NaN arises and spreads."""


@dataclass(frozen=True, slots=True)
class Lineage:
    epsilon: float = 2.0**-53
    """The rounding error of the narrowest float type of 16 bits or more on the way."""
    needs_finite: bool = False
    """Whether an op on the way has no single right result for a NaN or an infinity."""
    computed: bool = False
    """Whether an op on the way does more with floats than move them."""
    loose_zeros: bool = False
    """Whether each of its zeros is known to be right with either sign."""


def _merged(lineages: Sequence[Lineage]) -> Lineage:
    epsilon = max((each.epsilon for each in lineages), default=Lineage().epsilon)
    return Lineage(epsilon, any(each.needs_finite for each in lineages), any(each.computed for each in lineages))


def lineages(module: ir.Module, entry: ir.Operation) -> list[Lineage]:
    """One for each result. Every result of an op with regions is taken to depend on all that the op holds and reads."""
    functions = editing.functions(module)

    @functools.cache
    def of_type(type_: ir.Type) -> Lineage:
        return next((Lineage(2.0**-bits) for name, bits in _ROUNDING_BITS if name in str(type_)), Lineage())

    @functools.cache
    def of_call(name: str, arguments: tuple[Lineage, ...]) -> list[Lineage]:
        body = editing.body_of(functions[name])
        known: dict[Value, Lineage] = dict(zip(body.arguments, arguments))

        def of_value(value: Value) -> Lineage:
            return known.get(value) or of_type(value.type)

        *ops, terminator = editing.ops_of(body)
        for op in ops:
            known.update(zip(op.results, of_results(op, of_value)))
        return list(map(of_value, terminator.operands))

    def of_results(op: ir.Operation, of_value: Callable[[Value], Lineage]) -> list[Lineage]:
        operands = tuple(map(of_value, op.operands))
        if (callee := editing.callee(op)) in functions and len(functions[callee].regions[0].blocks):
            return of_call(callee, operands)
        parts = [*operands, *map(of_type, op.results.types)]
        freedom = Freedom.NONE
        if len(op.results) and any(map(is_float, op.operands)):
            freedom = freedom_of(op)
            parts.append(Lineage(computed=freedom is not Freedom.NONE))
        checks = _is_solver, _is_complex_product, _is_grouped, _has_holes, _is_unordered
        if op.name in _ANY_ALGORITHM or any(check(op) for check in checks):
            parts.append(Lineage(needs_finite=True))
        if len(op.regions):
            nested = [inner for region in op.regions for block in region.blocks for inner in editing.ops_of(block)]
            parts += [part for inner in nested for part in of_results(inner, of_value)]
        return [replace(_merged(parts), loose_zeros=_has_loose_zeros(op, freedom, operands))] * max(len(op.results), 1)

    return of_call(editing.name_of(entry), tuple(map(of_type, editing.signature_of(entry).inputs)))


def _has_loose_zeros(op: ir.Operation, freedom: Freedom, operands: Sequence[Lineage]) -> bool:
    if short_name(op) in NESTING or not any(map(is_float, op.results)):
        return False
    loose = [lineage.loose_zeros for lineage, value in zip(operands, op.operands) if is_float(value)]
    return freedom.frees_zeros or (any(loose) and (freedom is Freedom.FLUSHING or all(loose)))


def _compares_floats(op: ir.Operation) -> bool:
    return op.name == "stablehlo.compare" and isinstance(op.operands[0].type.element_type, ir.FloatType)


def _is_solver(op: ir.Operation) -> bool:
    """LAPACK's routines are those that JAX calls for a factorisation or a solve."""
    return editing.target(op).startswith("lapack_")


def _is_complex_product(op: ir.Operation) -> bool:
    """XLA picks their kernel by size, and one gives NaN where another gives an infinity."""
    is_product = op.name in ("stablehlo.dot", "stablehlo.dot_general", "stablehlo.convolution")
    return is_product and isinstance(op.results[0].type.element_type, ir.ComplexType)


def _is_grouped(op: ir.Operation) -> bool:
    """XLA may compute a grouped convolution as a dense one, whose zeros spread a NaN to the other groups."""
    counts = ("feature_group_count", "batch_group_count")
    return any(name in op.attributes and ir.IntegerAttr(op.attributes[name]).value > 1 for name in counts)


def _has_holes(op: ir.Operation) -> bool:
    """XLA skips the holes and the padding of a dilated input, where the spec multiplies zeros with the kernel."""
    return "lhs_dilation" in op.attributes and max(ir.DenseI64ArrayAttr(op.attributes["lhs_dilation"]), default=1) > 1


def _is_unordered(op: ir.Operation) -> bool:
    """A comparator is no order on NaNs, unless it uses the total order or compares a value with itself."""
    if op.name not in _COMPARING:
        return False
    comparisons = list(filter(_compares_floats, editing.operations(op)))
    return bool(comparisons) and not any(
        each.operands[0] == each.operands[1] or "TOTALORDER" in str(each.attributes.get("compare_type"))
        for each in comparisons
    )


def open_ended_loop(module: ir.Module) -> ir.Operation | None:
    """A loop over floats that no counter ends, and so might run for ever on a special value."""
    for op in editing.find(module.operation, {"stablehlo.while"}):
        goes_on = editing.ops_of(editing.body_of(op))[-1].operands[0]
        values = [value for inner in editing.operations(op) for value in inner.operands]
        if not _is_counted(goes_on) and any(map(is_float, values)):
            return op
    return None


def _is_counted(goes_on: Value) -> bool:
    if isinstance(goes_on.owner, ir.Block):
        return False
    maker = goes_on.owner.operation
    if maker.name not in ("stablehlo.and", "stablehlo.compare", "stablehlo.convert"):
        return False
    if str(maker.operands[0].type.element_type) == "i1":
        return any(map(_is_counted, maker.operands))
    return not is_float(maker.operands[0])
