"""Ops that make a tensor from nothing, or give one another shape."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from shardpass.graph.ops import Op, Value
from shardpass.placement.layout import Shape
from shardpass.rules.registry import rule
from shardpass.rules.rule import (
    Arithmetic,
    Dim,
    Factor,
    Flow,
    Lowering,
    Moved,
    Parallel,
    Rule,
    Site,
    Whole,
    parallel,
    unrelated,
)
from shardpass.spmd.shifting import retile


@rule("constant", "chlo.constant")
def constant(op: Op) -> Rule:
    """A constant of one repeated number is made at its tile's size; any other is sliced."""
    attribute = op.attrs.by_name.get("value")
    if not op.result.shape or not getattr(attribute, "is_splat", False) or op.result.type.is_quantized:
        return Rule([], unrelated(op.results), cheap=True)

    def lower(site: Site) -> Sequence[Value]:
        return site.same(value=f"{op.attrs.text('value').rpartition(' : ')[0]} : {site.types[0]}")

    return Rule([], [parallel(op.result.shape)], lower=lower, cheap=True)


@rule("iota")
def iota(op: Op) -> Rule:
    """Each device adds the offset of its tile."""
    dim, dims = op.attrs.integer("iota_dimension"), parallel(op.result.shape)

    def lower(site: Site) -> Sequence[Value]:
        b, type = site.b, site.types[0]
        if not site.axes(dims[dim]):
            return site.same()
        return [
            b.broadcast(b.convert(b.positions(site.axes(dims[dim]), type.shape[dim]), type.element), type.shape, (dim,))
        ]

    quantized = op.result.type.is_quantized
    return Rule([], [[None if quantized and d == dim else f for d, f in enumerate(dims)]], lower=lower, cheap=True)


def _moving(
    operand: Sequence[Dim],
    result: Sequence[Dim],
    lower: Lowering | None = None,
    flow: Flow = Flow.FIRST,
    alternatives: Sequence[Rule] = (),
) -> Rule:
    """The rule of an op that only moves or repeats the elements of its operand."""
    return Rule(
        [operand],
        [result],
        lower=lower,
        flow=flow,
        linear=[{0}],
        arithmetic=Arithmetic.NONE,
        cheap=True,
        alternatives=alternatives,
    )


@rule("broadcast_in_dim", "broadcast")
def broadcast(op: Op) -> Rule:
    """Any dimension may be split, with no traffic."""
    source, shape = op.operands[0].shape, op.result.shape
    dims = parallel(shape)
    places = op.attrs.ints("broadcast_dimensions", range(len(shape) - len(source), len(shape)))
    operand = [dims[d] if size == shape[d] else None for size, d in zip(source, places)]

    def lower(site: Site) -> Sequence[Value]:
        return [site.b.broadcast(site.operands[0], site.types[0].shape, places)]

    return _moving(operand, dims, lower, Flow.BACKWARD_FIRST)


@rule("transpose")
def transpose(op: Op) -> Rule:
    """Any dimension may be split, with no traffic."""
    dims = parallel(op.operands[0].shape)
    return _moving(dims, [dims[d] for d in op.attrs.ints("permutation")])


@rule("reshape")
def reshape(op: Op) -> Rule:
    """Free where the tiles of both shapes hold the same elements; otherwise the difference goes to neighbours."""
    source, target = op.operands[0].shape, op.result.shape
    if not op.result.type.size:
        return Rule(unrelated(op.operands), unrelated(op.results), cheap=True)
    groups = list(reshape_groups(source, target))

    def view(shifted: Sequence[tuple[range, range]], alternatives: Sequence[Rule] = ()) -> Rule:
        operand: list[Dim] = [None] * len(source)
        result: list[Dim] = [None] * len(target)
        for old, new in groups:
            if (old, new) in shifted:
                operand[old[0]] = result[new[0]] = Moved(max(source[old[0]], target[new[0]]))
            else:
                factors = _common_factors([source[d] for d in old], [target[d] for d in new])
                operand[old.start : old.stop], result[new.start : new.stop] = factors

        def lower(site: Site) -> Sequence[Value]:
            b, value, shape = site.b, site.operands[0], site.types[0].shape
            if shifted:
                value = b.reshape(value, (math.prod(value.shape[d] for d in old) for old, _ in groups))
                for i, (old, new) in enumerate(groups):
                    if (old, new) in shifted and (axes := site.operand_layouts[0].dims[old[0]]):
                        size, tile = math.prod(source[d] for d in old), math.prod(shape[d] for d in new)
                        value = retile(b, value, i, axes, size, tile)
            return [b.reshape(value, shape)]

        return _moving(operand, result, lower, alternatives=alternatives)

    mixed = [group for group in groups if len(group[0]) + len(group[1]) > 2]
    choices = [[group] for group in mixed] + ([mixed] if len(mixed) > 1 else [])
    return view((), [view(choice) for choice in choices])


def reshape_groups(source: Shape, target: Shape) -> Iterator[tuple[range, range]]:
    """The shortest runs of dimensions that hold the same elements in both shapes. None starts or ends with a 1."""
    i = j = 0
    while True:
        while i < len(source) and source[i] == 1:
            i += 1
        while j < len(target) and target[j] == 1:
            j += 1
        if i == len(source):
            return
        start_i, start_j, old, new = i, j, source[i], target[j]
        i, j = i + 1, j + 1
        while old != new:
            if old < new:
                old, i = old * source[i], i + 1
            else:
                new, j = new * target[j], j + 1
        yield range(start_i, i), range(start_j, j)


def _common_factors(source: list[int], target: list[int]) -> tuple[list[Dim], list[Dim]]:
    """Factors for one group, from the major end for as long as both shapes have them."""
    sides = source, target
    found: tuple[list[list[Factor]], ...] = tuple([[] for _ in side] for side in sides)
    at = [0, 0]
    while True:
        for s, side in enumerate(sides):
            while at[s] < len(side) and side[at[s]] == 1:
                at[s] += 1
        if at[0] == len(source) or (size := math.gcd(source[at[0]], target[at[1]])) == 1:
            break
        factor = Parallel(size)
        for s, side in enumerate(sides):
            found[s][at[s]].append(factor)
            side[at[s]] //= size
    operand, result = (
        [(*own, Whole(rest, propagates=False)) if own and rest > 1 else tuple(own) for own, rest in zip(factors, side)]
        for factors, side in zip(found, sides)
    )
    return list(operand), list(result)


@rule("get_dimension_size")
def dimension_size(op: Op) -> Rule:
    """The global size, as a constant."""
    size = op.operands[0].shape[op.attrs.integer("dimension")]
    return Rule([parallel(op.operands[0].shape)], [()], lower=lambda site: [site.b.constant(size, op.result.type)])


@rule("replica_id", "create_token", "after_all")
def per_device(op: Op) -> Rule:
    """Runs as it is on every device."""
    return Rule(unrelated(op.operands), unrelated(op.results))
