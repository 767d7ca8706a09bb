"""Does elementwise work on blocks in the shape that they were cut from, where the blocks straddle the tiles.

    %y = reshape (multiply (reshape %w : 768 to 12x64), (broadcast %scales : 12 to 12x64)) : 12x64 to 768
    =>
    %y = multiply %w, (gather %scales, (iota / 64))

So the small values come to the large ones, which stay where they are.
"""

from __future__ import annotations

import math
from functools import partial

from shardpass.graph.ops import Block, Op, Value
from shardpass.graph.types import Type
from shardpass.placement.layout import Shape
from shardpass.rules.elementwise import ELEMENTWISE
from shardpass.rules.index_maps import IndexMap, index_element
from shardpass.rules.shapes import reshape_groups
from shardpass.transforms.logical.rebuilding import Edits, Rebuilder, Solution, blocks_of, replacing

_RESHAPE, _BROADCAST = "stablehlo.reshape", "stablehlo.broadcast_in_dim"


def work_across_blocks(body: Block, solution: Solution) -> Edits:
    edits: Edits = {}
    for block in blocks_of(body):
        merges = (op for op in block.ops if op.name == _RESHAPE and _merges(op) and _is_worth_it(op, solution))
        builds = {op: partial(_build, op) for op in merges}
        edits |= {block: replacing(block, builds)} if builds else {}
    return edits


def _merges(reshape: Op) -> bool:
    blocks, flat = reshape.operands[0], reshape.result
    if (
        reshape.manual
        or not flat.type.size
        or flat.type.opaque
        or flat.type.is_quantized
        or flat.type.rank >= blocks.type.rank
    ):
        return False
    groups = list(reshape_groups(blocks.shape, flat.shape))
    return all(len(new) == 1 for _, new in groups) and any(len(old) > 1 for old, _ in groups)


def _is_worth_it(merge: Op, solution: Solution) -> bool:
    """If all that is large comes from the merged shape, and moves on its way."""
    found, seen = [merge.operands[0]], {merge.result, merge.operands[0]}
    has_source = False
    for value in found:
        op = value.op
        if op and op.name == _RESHAPE and op.operands[0].shape == merge.result.shape:
            has_source = True
            seen.add(op.operands[0])
        elif op and op.name in ELEMENTWISE and not op.manual and not value.type.is_quantized:
            found += (each for each in op.operands if each.shape and each not in seen)
            seen.update(op.operands)
        elif not op or op.name != _BROADCAST or _spread(value)[0].type.size == value.type.size:
            return False
    return has_source and solution.is_worth_a_search(sum(map(solution.price, seen)))


def _build(merge: Op, b: Rebuilder) -> None:
    shape, made = merge.result.shape, dict[Value, Value]()

    def merged(value: Value) -> Value:
        if not value.shape or value in made:
            return made.get(value) or b.values[value]
        op = value.op
        assert op is not None
        operands = list(map(merged, op.operands)) if op.name in ELEMENTWISE else []
        b.loc = op.loc
        if op.name in ELEMENTWISE:
            (made[value],) = b.emit(op.name, operands, [value.type.with_shape(shape)], op.attrs, op.regions)
        else:
            made[value] = b.values[op.operands[0]] if op.name == _RESHAPE else _repeated(b, value, shape)
        return made[value]

    b.values[merge.result] = merged(merge.operands[0])


def _spread(value: Value) -> tuple[Value, list[int]]:
    """What a chain of broadcasts starts from, and where its dimensions end up."""
    places = list(range(value.type.rank))
    while (op := value.op) and op.name == _BROADCAST:
        value, places = op.operands[0], [places[d] for d in op.attrs.ints("broadcast_dimensions")]
    return value, places


def _repeated(b: Rebuilder, value: Value, shape: Shape) -> Value:
    """A broadcast in the merged shape. Each position looks up the entry of its block."""
    source, places = _spread(value)
    varying = {place for place, size in zip(places, source.shape) if size > 1}
    kept, short = [1] * value.type.rank, [1] * len(shape)
    for old, new in reshape_groups(value.shape, shape):
        major = range(old.start, max(varying.intersection(old), default=old.start - 1) + 1)
        kept[major.start : major.stop] = value.shape[major.start : major.stop]
        short[new[0]] = math.prod(kept[old.start : old.stop])
    table = b.reshape(b.broadcast(b.values[source], kept, places), short)
    for dim, (entries, size) in enumerate(zip(short, shape)):
        if 1 < entries < size:
            numbers = b.binary("divide", b.iota(Type((size, 1), index_element(shape))), size // entries)
            windows = {d: d for d in range(len(shape)) if d != dim}
            index_map = IndexMap(len(shape), table.type.with_dim(dim, size).shape, windows, {}, (dim,), 1)
            table = index_map.gather(b, table, numbers)
    return b.broadcast(table, shape, range(len(shape)))
