"""The place of a maximum or a minimum along a split dimension, by two reductions that are spelled like the program's.

Back ends know an argmax only by its shape: that body, over values and an iota. So each shard runs it on its tile,
and a second one picks among the shards' winners. Or else two all_reduces do: of the extremum, and of the first place
that has it.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shardpass.analysis.affine import Affine, elements_of
from shardpass.analysis.constants import splat_of
from shardpass.graph.builder import Builder
from shardpass.graph.ops import PLACE_ONLY, POSITIONS, Block, Op, Value
from shardpass.placement.layout import count
from shardpass.rules.index_maps import along
from shardpass.rules.rule import Site
from shardpass.spmd.builder import DeviceBuilder

_MOST_SELECTS = 16  # shards; among more, a gather is shorter than a select for each
_OPS: dict[str, Callable[..., Any]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.not_,
    "select": lambda test, yes, no: yes if test else no,
}


class _Number(NamedTuple):
    """An argument of the body: a value, or a position."""

    is_position: bool
    number: float


def positions_port(op: Op) -> int | None:
    """The operand that counts along the reduced dimension from 0, if the reduction finds the first extremum."""
    dims = op.attrs.ints("dimensions")
    if len(op.results) != 2 or len(op.operands) != 4 or len(dims) != 1 or op.operands[0].type.opaque:
        return None
    if any(value.type.element != result.type.element for value, result in zip(op.operands, op.results)):
        return None
    shape = op.operands[0].shape
    counters = Affine.counters(shape)
    for port in (1, 0):
        counts = elements_of(op.operands[port], counters, shape) == counters[dims[0]]
        if counts and splat_of(op.operands[2 + port]) == 0 and _extremum_of(op.regions[0], port):
            return port
    return None


def _extremum_of(body: Block, port: int) -> str | None:
    """That of which it keeps the first. The body only compares, so two values and two positions show all it does."""

    def agrees(sign: int) -> bool:
        pairs = itertools.product(itertools.product((0, 1), (0, 1)), repeat=2)
        return all(_outcome(body, port, a, b) == min(a, b, key=lambda p: (sign * p[0], p[1])) for a, b in pairs)

    return "minimum" if agrees(1) else "maximum" if agrees(-1) else None


def _keeps_nan(body: Block, port: int) -> bool:
    outcomes = _outcome(body, port, (math.nan, 0), (0, 1)), _outcome(body, port, (0, 1), (math.nan, 0))
    return all(each is not None and each[1] == 0 for each in outcomes)


def _outcome(body: Block, port: int, *sides: tuple[float, int]) -> tuple[float, ...] | None:
    """The value and the position that it makes of two such; None if it does more than compare like with like."""
    order = 1 if port else -1
    given = [each for value, place in sides for each in [_Number(False, value), _Number(True, place)][::order]]
    known: dict[Value, Any] = dict(zip(body.arguments, given))
    for op in body.ops:
        name, operands = op.name.removeprefix("stablehlo."), [known[value] for value in op.operands]
        kinds = {each.is_position if isinstance(each, _Number) else None for each in operands[name == "select" :]}
        if len(kinds) != 1 or op.attrs.keyword("compare_type") == "TOTALORDER":
            return None
        if name == "compare" and kinds != {None}:
            test = getattr(operator, op.attrs.keyword("comparison_direction").lower())
            known[op.result] = test(*(each.number for each in operands))
        elif name in ("maximum", "minimum") and kinds != {None}:
            known[op.result] = (max if name == "maximum" else min)(operands, key=lambda each: each.number)
        elif name == "select" or (name in _OPS and kinds == {None}):
            known[op.result] = _OPS[name](*operands)
        else:
            return None
    results = [known[value] for value in body.results][::order]
    is_pair = [getattr(each, "is_position", None) for each in results] == [False, True]
    return tuple(each.number for each in results) if is_pair else None


def first_extremum(site: Site) -> Sequence[Value] | None:
    """The initial value stands in each shard's first place, and for its padding. It can win only in the first shard."""
    b, op, port = site.b, site.op, site.op.attrs.by_name.get(POSITIONS)
    (dim, *others), body, inits = op.attrs.ints("dimensions"), op.regions[0], site.operands[2:]
    if port is None or others or not (axes := site.operand_layouts[0].dims[dim]):
        return None
    values, element = site.operands[1 - port], inits[port].type.element
    tile, shards = values.shape[dim], count(axes)
    if tile * shards != op.operands[0].shape[dim] and values.type.is_float and not _keeps_nan(body, port):
        return None  # padding could take the place of a NaN
    if tile * shards > inits[port].type.integer_range[1]:
        return None
    order = 1 if port else -1

    def winners(b: Builder, candidates: Value, dim: int, inits: Sequence[Value]) -> list[Value]:
        places = b.iota(candidates.type.with_element(element), dim)
        return b.reduce([candidates, places][::order], inits, [dim], body)[::order]

    best, place = winners(b, b.mask_padding(values, dim, op.operands[0].shape[dim], axes, inits[1 - port]), dim, inits)
    place = b.binary("add", place, b.convert(b.offset(axes, tile), element))

    def gathered(b: DeviceBuilder, best: Value, place: Value, *inits: Value) -> list[Value]:
        bests, places = (b.all_gather(b.reshape(each, (1, *each.shape)), 0, axes) for each in (best, place))
        best, shard = winners(b, bests, 0, inits)
        return [best, _of_shard(b, places, shard)]

    def reduced(b: DeviceBuilder, best: Value, place: Value, *_: Value) -> list[Value]:
        overall = b.all_reduce(best, axes, _extremum_of(body, port) or "")
        wins = b.compare("EQ", best, overall)
        wins = b.binary("or", wins, b.compare("NE", best, best)) if best.type.is_float else wins
        return [overall, b.all_reduce(b.select(wins, place, place.type.integer_range[1]), axes, "minimum")]

    # An extremum between devices keeps NaN, but not its bits, so it serves only to find the place.
    is_exact = values.type.is_integer or (values.type.is_float and PLACE_ONLY in op.attrs and _keeps_nan(body, port))
    may_reduce = is_exact and not b.context.target.capabilities.limits_collectives
    return b.cheapest([best, place, *inits], gathered, *[reduced] * may_reduce)[::order]


def _of_shard(b: Builder, stack: Value, shard: Value) -> Value:
    shards = stack.shape[0]
    if shards > _MOST_SELECTS:
        return b.reshape(along(b, stack, b.reshape(shard, (1, *shard.shape)), 0), shard.shape)
    chosen, *others = (b.reshape(b.slice(stack, {0: range(i, i + 1)}), shard.shape) for i in range(shards))
    for number, each in enumerate(others, 1):
        chosen = b.select(b.compare("EQ", shard, number), each, chosen)
    return chosen
