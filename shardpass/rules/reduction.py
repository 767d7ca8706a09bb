"""Reductions over whole dimensions."""

from __future__ import annotations

from collections.abc import Sequence

from shardpass.analysis.constants import combiner_of, is_filled_with, sole_op_of
from shardpass.graph.attrs import Attrs
from shardpass.graph.builder import Builder
from shardpass.graph.ops import POSITIONS, Block, Op, Value, type_of
from shardpass.graph.types import Scalar, Type
from shardpass.placement.layout import Axes, count
from shardpass.rules.arg_extrema import first_extremum, positions_port
from shardpass.rules.registry import rewrite, rule
from shardpass.rules.rule import Arithmetic, Factor, Moved, Parallel, Reduced, Rule, Site, Whole


@rule("reduce")
def reduce(op: Op) -> Rule:
    """A sum, product, maximum or minimum stays pending. Any other body gathers one partial result from each shard."""
    inputs, reduced = len(op.results), op.attrs.ints("dimensions")
    source, result, combiner = op.operands[0].type, op.result.type, combiner_of(op.regions[0])
    converts = any(value.type.element != out.type.element for value, out in zip(op.operands, op.results))
    pending = combiner is not None and not converts and result.identity(combiner) is not None
    kind: type[Factor] = Reduced if pending else Whole if not source.size else Moved
    dims = [(kind if d in reduced else Parallel)(size) for d, size in enumerate(source.shape)]
    operands = [dims] * inputs + [[]] * inputs
    results = [[factor for d, factor in enumerate(dims) if d not in reduced]] * inputs
    if not pending:
        return Rule(operands, results, lower=lambda site: first_extremum(site) or _in_two_stages(site))
    linear = [{0, 1}] if combiner == "add" and not result.is_bool else []
    return Rule(operands, results, combiner=combiner or "", accumulates={1}, linear=linear, arithmetic=Arithmetic.SUMS)


@rewrite("reduce")
def respell(b: Builder, op: Op) -> Sequence[Value] | None:
    if POSITIONS not in op.attrs and (port := positions_port(op)) is not None:
        return b.emit(
            op.name, op.operands, map(type_of, op.results), Attrs({**op.attrs.by_name, POSITIONS: port}), op.regions
        )
    return separate_init(b, op)


def separate_init(b: Builder, op: Op) -> Sequence[Value] | None:
    """Back ends take the initial value to be neutral, and may drop or repeat it. So any other is combined after."""
    (value, init, *more), type, combiner = op.operands, op.result.type, sole_op_of(op.regions[0]) or ""
    neutral = None if more or value.type.opaque else _neutral(type, combiner)
    if neutral is None or is_filled_with(init, neutral):
        return None
    value, init = b.convert(value, type.element), b.convert(init, type.element)
    (rest,) = b.emit(op.name, (value, b.constant(neutral, init.type)), [type], op.attrs, op.regions)
    return [b.binary(combiner, rest, init)]


def _neutral(type: Type, combiner: str) -> Scalar | None:
    """The element that an op ignores, also where no collective could reduce with that op."""
    if type.is_integer and combiner in ("and", "or", "xor"):
        return sum(type.integer_range) if combiner == "and" else 0
    if type.is_bool and combiner == "xor":
        return False
    return 1.0 if type.is_complex and combiner == "multiply" else type.identity(combiner)


def _in_two_stages(site: Site) -> Sequence[Value]:
    """Reduce the tile, gather the partial results in order, and reduce those."""
    b, op, inputs = site.b, site.op, len(site.op.results)
    reduced, layout = sorted(op.attrs.ints("dimensions")), site.operand_layouts[0]
    axes: Axes = tuple(axis for d in reduced for axis in layout.dims[d])
    if not axes:
        return site.same()
    body, inits = op.regions[0], site.operands[inputs:]
    values = [b.convert(value, out.type.element) for value, out in zip(site.operands, op.results)]
    inits = [b.convert(init, out.type.element) for init, out in zip(inits, op.results)]

    counts = b.constant(True, values[0].type.with_element("i1"))
    for d in reduced:
        counts = b.mask_padding(counts, d, op.operands[0].shape[d], layout.dims[d], False)
    nothing = b.constant(False, counts.type.with_shape(()))
    *partial, _ = b.reduce([*values, counts], [*inits, nothing], reduced, flagged_body(body))

    gathered = [b.all_gather(b.reshape(value, (1, *value.shape)), 0, axes) for value in partial]
    # Which shards are all padding is known without asking them.
    has_data = [True]
    for d in reduced:
        starts = range(0, count(layout.dims[d]) * values[0].shape[d], values[0].shape[d])
        has_data = [before and start < op.operands[0].shape[d] for before in has_data for start in starts]
    kept = [b.concatenate([b.slice(g, {0: run}) for run in _runs(has_data)], 0) for g in gathered]
    return b.reduce(kept, inits, (0,), body)


def _runs(flags: list[bool]) -> list[range]:
    edges = [i for i, (a, b) in enumerate(zip([False, *flags], [*flags, False])) if a != b]
    return [range(start, stop) for start, stop in zip(edges[::2], edges[1::2])]


def flagged_body(body: Block) -> Block:
    """For a body with no known neutral element: each side gets one more value, a flag that says whether it counts."""
    types = [*(value.type for value in body.results), body.results[0].type.with_element("i1")]
    return Builder.body(types * 2, lambda b, *both: _combine_flagged(b, body, both[: len(types)], both[len(types) :]))


def _combine_flagged(b: Builder, body: Block, left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
    both = b.inline(body, [*left[:-1], *right[:-1]])
    values = [b.select(left[-1], b.select(right[-1], mixed, x), y) for mixed, x, y in zip(both, left, right)]
    return [*values, b.binary("or", left[-1], right[-1])]
