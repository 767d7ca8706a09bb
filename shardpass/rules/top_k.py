"""The first few elements in some order. Each shard picks its own candidates, and only those travel."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from shardpass.graph.attrs import Attrs, i64
from shardpass.graph.builder import Builder
from shardpass.graph.ops import Op, Value, is_effect
from shardpass.placement.layout import Axes, count
from shardpass.rules.index_maps import along
from shardpass.rules.registry import rule
from shardpass.rules.rule import Dim, Factor, InfeasibleError, Lowering, Moved, Rule, Site, Whole, parallel, unrelated
from shardpass.rules.sorting import Columns, Order, position_column, position_element, sorted_dim
from shardpass.spmd.builder import DeviceBuilder

SORT_END = "shardpass.sort_end"  # a sort with shorter results: its first elements, or with `last`, its last
_CALL_ATTRIBUTES = "mhlo.attributes"  # where a custom call keeps those of the op that it stands for


def _selection(op: Op, dim: int, searched: Factor, lower: Lowering, inputs: int) -> Rule:
    """The first `inputs` operands are searched along `dim`."""
    batch = parallel(op.result.shape)
    source: list[Dim] = [*batch[:dim], searched, *batch[dim + 1 :]]
    result: list[Dim] = [*batch[:dim], None, *batch[dim + 1 :]]
    return Rule([source] * inputs + unrelated(op.operands[inputs:]), [result] * len(op.results), lower=lower)


def _best(b: Builder, columns: Columns, order: Order, k: int, last: bool = False) -> Columns:
    length = columns[0].shape[order.dim]
    start = max(length - k, 0) if last else 0
    return order.part(b, order.sort(b, columns), start, min(start + k, length))


def _tournament(b: DeviceBuilder, axes: Axes, dim: int, columns: Columns, best: Callable[..., Columns]) -> Columns:
    """The `best` of all shards' candidates: in one round, or in one for each prime axis, which sends fewer of them.

    Either way it is given them in the order of their shards.
    """

    def play(inner: DeviceBuilder, rounds: Sequence[Axes], candidates: Columns) -> Columns:
        for rivals in rounds:
            candidates = best(inner, [inner.all_gather(column, dim, rivals) for column in candidates])
        return candidates

    return b.cheapest(
        columns,
        lambda inner, *own: play(inner, [axes], own),
        lambda inner, *own: play(inner, [(axis,) for axis in reversed(axes)], own),
    )


@rule(SORT_END)
def sort_end(op: Op) -> Rule:
    """A sort of which only one end is read gathers candidates, like `top_k`."""
    dim, last = sorted_dim(op), op.attrs.flag("last")
    size, k = op.operands[0].shape[dim], op.result.shape[dim]

    def lower(site: Site) -> Sequence[Value]:
        b, axes, order = site.b, site.operand_layouts[0].dims[dim], Order(op.regions[0], dim)
        if not axes:
            return _best(b, site.operands, order, k, last)
        columns = list(site.operands)
        if size % count(axes):  # otherwise the program's own comparator will do, as the sorts are stable
            columns.append(position_column(b, columns[0].shape, dim, axes))
            order = order.numbered(columns[-1].type.element, size, padding_first=last)
        best = functools.partial(_best, order=order, k=k, last=last)
        return _tournament(b, axes, dim, best(b, columns), best)[: len(site.operands)]

    return _selection(op, dim, Moved(size), lower, len(op.operands))


@rule("chlo.top_k", "mhlo.topk", "@TopK", "@mhlo.topk")
def top_k(op: Op) -> Rule | None:
    """Batch dimensions split freely. Along the last, each shard finds its top k, and those candidates are gathered."""
    if len(op.operands) != 1 or len(op.results) != 2 or not op.results[1].type.is_integer:
        return None
    source = op.operands[0].type
    if not _selects(op, source.rank - 1, 1) or source.element != op.result.type.element:
        return None
    kind = Moved if source.is_float or source.is_integer else Whole
    return _selection(op, source.rank - 1, kind(source.shape[-1]), _lower_top_k, 1)


def _selects(op: Op, dim: int, inputs: int) -> bool:
    """Whether a call, which no verifier has checked, gives a part of each of its inputs along `dim`."""
    source, result = op.operands[0].type, op.result.type
    if is_effect(op) or not (0 <= dim < source.rank == result.rank and result.size):
        return False
    alike = all(v.shape == source.shape for v in op.operands[:inputs]) and len({v.shape for v in op.results}) == 1
    return alike and result.shape[dim] <= source.shape[dim] and result.with_dim(dim, 0) is source.with_dim(dim, 0)


def _lower_top_k(site: Site) -> Sequence[Value]:
    b, op, axes = site.b, site.op, site.operand_layouts[0].dims[-1]
    if not axes:
        return site.same()
    source, dim = site.operands[0].type, op.result.type.rank - 1
    size, tile, k = op.operands[0].shape[dim], source.shape[dim], op.result.shape[dim]
    # Padding may win some places, so a shard picks as many more as it can have padding.
    picked = min(tile, k + -size % tile)
    types = [type.with_dim(dim, picked) for type in site.types]
    values, indices = site.same(site.operands, types, **_with_k(op.attrs, picked))
    element = position_element(b, tile * count(axes))
    positions = b.binary("add", b.convert(indices, element), b.convert(b.offset(axes, tile), element))

    def by_top_k(inner: DeviceBuilder, candidates: Columns) -> Columns:
        kept = min(k, candidates[0].shape[dim])
        kept_types = [type.with_dim(dim, kept) for type in site.types]
        best, places = replace(site, b=inner).same(candidates[:1], kept_types, **_with_k(op.attrs, kept))
        return [best, along(inner, candidates[1], places, dim)]

    if not size % count(axes):  # then the op itself picks among the candidates, and no sort is added
        values, positions = _tournament(b, axes, dim, [values, positions], by_top_k)
        return [values, b.convert(positions, indices.type.element)]
    smallest = op.attrs.text("largest") == "false" or "largest = false" in op.attrs.text(_CALL_ATTRIBUTES)
    test = {"comparison_direction": f"#stablehlo<comparison_direction {'LT' if smallest else 'GT'}>"}
    if source.is_float:
        test["compare_type"] = "#stablehlo<comparison_type TOTALORDER>"
    scalar = source.with_shape(())
    before = b.body([scalar] * 2, lambda inner, *pair: [inner.op("compare", pair, scalar.with_element("i1"), **test)])
    best = functools.partial(_best, order=Order(before, dim).numbered(element, size), k=k)
    candidates = best(b, [values, positions]) if picked > k else [values, positions]
    values, positions = _tournament(b, axes, dim, candidates, best)
    return [values, b.convert(positions, indices.type.element)]


def _with_k(attrs: Attrs, k: int) -> dict[str, str]:
    if _CALL_ATTRIBUTES in attrs:
        return _with_entries(attrs, _CALL_ATTRIBUTES, k=i64(k))
    return {"k": i64(k)} if "k" in attrs else {}


def _with_entries(attrs: Attrs, name: str, **entries: str) -> dict[str, str]:
    """A dictionary attribute of numbers with some of them changed."""
    text = attrs.text(name)
    for key, value in entries.items():
        text = re.sub(rf"\b{key} = [^,}}]*", f"{key} = {value}", text)
    return {name: text}


@rule("@ApproxTopK")
def approximate_top_k(op: Op) -> Rule | None:
    """Like `top_k`, with an exact choice among the candidates. Without `aggregate_to_topk`, only batches split."""
    config = "mhlo.backend_config" if "mhlo.backend_config" in op.attrs else "backend_config"
    inputs, stated = len(op.results), op.attrs.field(config, "reduction_dim")
    if not stated or not inputs or len(op.operands) != 2 * inputs or not _selects(op, stated[0], inputs):
        return None
    dim = stated[0]
    size, k = op.operands[0].shape[dim], op.result.shape[dim]

    def lower(site: Site) -> Sequence[Value]:
        axes = site.operand_layouts[0].dims[dim]
        if not axes:
            return site.same()
        if site.operands[0].shape[dim] < k:
            raise InfeasibleError
        gathered = [site.b.all_gather(column, dim, axes) for column in site.same()]
        exact = _with_entries(op.attrs, config, recall_target="1.0 : f32", reduction_input_size_override=i64(-1))
        return site.same([*gathered, *site.operands[inputs:]], site.types, **exact)

    aggregates = "aggregate_to_topk = true" in op.attrs.text(config)
    return _selection(op, dim, Moved(size, even=True) if aggregates else Whole(size), lower, inputs)
