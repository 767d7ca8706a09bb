"""Lets each device map its own rows, where a loop maps a split dimension in chunks that do not line up with the tiles.

    %y = concatenate (map f over the chunks of %x[:240]), f(%x[240:])
    =>
    %y = map f over the chunks of the tile    // per device

The rows are regrouped, so f must treat each by itself, and be the same for the chunks and the remainder.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from shardpass.analysis.loops import Carried
from shardpass.analysis.sameness import Sameness
from shardpass.analysis.uses import Uses, dependents, producers
from shardpass.graph.builder import Builder
from shardpass.graph.ops import Block, Op, Value, captures
from shardpass.placement.layout import Axes, count, tile_size
from shardpass.rules.rearranging import boxes_of
from shardpass.rules.traps import may_trap
from shardpass.spmd.shift_planner import Segment
from shardpass.transforms.batches import IndependentCut, batch_with, closed_block
from shardpass.transforms.logical.loop_roles import SLICE, UPDATE, Stepping, Stride
from shardpass.transforms.logical.rebuilding import (
    Edit,
    Edits,
    Rebuilder,
    Solution,
    blocks_of,
    can_be_manual,
    replacing,
)
from shardpass.transforms.part_copier import on_parts
from shardpass.transforms.parts import Parts

_MOST_WASTE = 0.125  # of a tile's rows, which its last chunk maps a second time. Beyond it, chunks get smaller
_MOST_PARTS = 32  # of a chunk; smaller ones would leave the kernels too little to do


class _Rows(NamedTuple):
    """A dimension of a `whole` value, of which one trip reads or writes a `piece`, [..., 1, chunk, ...]."""

    whole: Value
    dim: int
    piece: Value


class _Function(NamedTuple):
    """A block that takes so many `rows` of some arguments, and then the `others`."""

    block: Block
    others: list[Value]
    row_dim: int
    rows: int

    def on(self, rows: int, solution: Solution) -> Block | None:
        """For fewer rows, which it treats one by one."""
        block, parts = self.block, Parts(self.rows // rows, True, are_global=True)
        if parts.count == 1:
            return block
        batch = batch_with(block, solution.rule, (block.arguments[0], self.row_dim))
        others = block.arguments[len(block.arguments) - len(self.others) :]
        if batch is None or not batch.dims.keys().isdisjoint(others):
            return None
        cut = IndependentCut.of(block, batch, parts, solution.rule)
        return on_parts(block, cut, list(map(batch.dims.get, block.results))) if cut else None


def map_own_rows(body: Block, solution: Solution) -> Edits:
    edits: Edits = {}
    for block in blocks_of(body):
        instead: dict[Op, Edit | None] = {}
        for loop in filter(None, map(Stepping.of_loop, block.ops)):
            if found := _Map.of(loop, block, solution):
                instead |= {each.whole.op: partial(found.build, each) for each in found.written if each.whole.op}
        edits |= {block: replacing(block, instead)} if instead else {}
    return edits


class _Map:
    """Each result is built where it stood, and the loop, which has no other use, is then dead."""

    def __init__(self, read: list[_Rows], written: list[_Rows], function: _Function, axes: Axes) -> None:
        self._read, self.written, self._function, self._axes = read, written, function, axes
        self._made: dict[_Rows, Value] = {}

    @staticmethod
    def of(loop: Stepping, block: Block, solution: Solution) -> _Map | None:
        windows = [op for op in loop.body.ops if op.name == SLICE and op.operands[0] not in loop.body.arguments]
        read = [*filter(None, (_read_rows(op, loop) for op in windows))]
        if not read or not can_be_manual(loop.op, axes := solution.layout(read[0].whole).dims[read[0].dim]):
            return None
        size, chunk = read[0].whole.shape[read[0].dim], read[0].piece.shape[read[0].dim + 1]
        if not axes or (size == chunk * loop.trips and loop.trips % count(axes) == 0):  # its trips can be dealt out
            return None
        uses = Uses(block)
        stacks = [each for each in loop.carried if uses.counts[each.result]]
        written = [*filter(None, (_written_rows(each, loop, uses, size) for each in stacks))]
        if not written or len(written) < len(stacks) or any(each.whole.shape[each.dim] != size for each in read):
            return None
        given, made = ([each.piece for each in ports] for ports in (read, written))
        function = _function(loop.body, given, made, read[0].dim + 1)
        if function is None or not set(function.others) <= set(captures(loop.body)):
            return None
        one = function.on(1, solution)
        if one is None or not _has_one_row_each(one, (*read, *written), len(read)):
            return None
        if size > chunk * loop.trips and not _is_remainder_alike(block, read, written, function.others, one, solution):
            return None
        tile = tile_size(size, axes)
        rows = _chunk_for(tile, chunk)
        if (size % count(axes) or rows > tile) and may_trap(loop.op):
            return None
        local = function.on(rows, solution)
        return _Map(read, written, function._replace(block=local, rows=rows), axes) if local else None

    def build(self, wanted: _Rows, b: Rebuilder) -> None:
        if not self._made:
            b.loc = wanted.piece.op and wanted.piece.op.loc
            self._made = dict(zip(self.written, self._mapped(b)))
        b.values[wanted.whole] = self._made[wanted]

    def _mapped(self, b: Rebuilder) -> list[Value]:
        """The last chunk overlaps the one before it, so that none reaches past the tile."""
        axes, function, size = self._axes, self._function, self._read[0].whole.shape[self._read[0].dim]
        tile, rows = tile_size(size, axes), function.rows
        length = max(tile, rows)
        tiles = [b.enter(b.values[each.whole], axes, each.dim) for each in self._read]
        others = [b.enter(b.values[value], axes) for value in function.others]

        def trip(b: Rebuilder, number: Value, *filled: Value) -> list[Value]:
            start = b.binary("minimum", b.binary("multiply", number, rows), length - rows)
            pieces = [
                b.reshape(b.dynamic_slice(own, {each.dim: start}, own.type.with_dim(each.dim, rows).shape), taken.shape)
                for each, own, taken in zip(self._read, tiles, function.block.arguments)
            ]
            made = b.copy_block(function.block, [*pieces, *others])
            return [
                b.dynamic_update_slice(
                    own, b.reshape(piece, own.type.with_dim(each.dim, rows).shape), {each.dim: start}
                )
                for each, own, piece in zip(self.written, filled, made)
            ]

        with b.per_device(axes):
            tiles = [b.window(own, each.dim, 0, length) for each, own in zip(self._read, tiles)]
            blanks = [b.constant(0, each.whole.type.with_dim(each.dim, length)) for each in self.written]
            ends = b.repeat(-(-length // rows), blanks, trip)
            ends = [b.window(own, each.dim, 0, tile) for each, own in zip(self.written, ends)]
        return [b.window(b.leave(own, axes, each.dim), each.dim, 0, size) for each, own in zip(self.written, ends)]


def _chunk_for(tile: int, chunk: int) -> int:
    sizes = [chunk // parts for parts in range(1, _MOST_PARTS + 1) if chunk % parts == 0]
    return min(sizes, key=lambda rows: max(-tile % rows, _MOST_WASTE * tile))


def _is_chunked(chunks: Value, flat: Value, dim: int) -> bool:
    shape = chunks.shape
    return len(shape) > dim + 1 and flat.shape == (*shape[:dim], shape[dim] * shape[dim + 1], *shape[dim + 2 :])


def _moved_from(op: Op | None, dim: int, start: int) -> Value | None:
    """The tensor of which the op's result has the rows from `start` on, as far as both go, and all else."""
    layers = boxes_of(op) if op and op.name in ("stablehlo.slice", "stablehlo.pad") else None
    if op is None or not layers or not layers[0]:
        return None
    source = op.operands[0]
    length = min(op.result.shape[dim], source.shape[dim] - start)
    wanted = tuple(Segment(0, length, start) if d == dim else Segment(0, n) for d, n in enumerate(source.shape))
    is_alike = source.type.with_dim(dim, 0) is op.result.type.with_dim(dim, 0)
    return source if is_alike and layers[0][-1] == (0, wanted) else None


def _read_rows(window: Op, loop: Stepping) -> _Rows | None:
    chunks = window.operands[0]
    if not chunks.op or chunks.op.name != "stablehlo.reshape" or not (stride := _whole_stride(window, loop)):
        return None
    flat = chunks.op.operands[0]
    if not _is_chunked(chunks, flat, stride.dim):
        return None
    return _Rows(_moved_from(flat.op, stride.dim, 0) or flat, stride.dim, window.result)


def _whole_stride(window: Op, loop: Stepping) -> Stride | None:
    """If each trip takes one position of a dimension, in order, and all of the others."""
    stride, piece = loop.stride(window), window.result if window.name == SLICE else window.operands[1]
    is_whole = stride and piece.type is window.operands[0].type.with_dim(stride.dim, 1) and not stride.backwards
    return stride if is_whole else None


def _written_rows(stack: Carried, loop: Stepping, uses: Uses, size: int) -> _Rows | None:
    update = stack.yielded.op
    if not update or update.name != UPDATE or update.operands[0] is not stack.argument:
        return None
    stride, merge = _whole_stride(update, loop), _sole_reader(stack.result, uses)
    if not stride or not merge or merge.name != "stablehlo.reshape":
        return None
    if not _is_chunked(stack.result, merge.result, stride.dim):
        return None
    dim, whole = stride.dim, merge.result
    if whole.shape[dim] != size:
        if (last := _sole_reader(whole, uses)) is None:
            return None
        is_joined = last.name == "stablehlo.concatenate" and last.attrs.integer("dimension") == dim
        is_joined = is_joined and len(last.operands) == 2 and last.operands[0] is whole
        if not (is_joined if whole.shape[dim] < size else _moved_from(last, dim, 0) is whole):
            return None
        whole = last.result
    return _Rows(whole, dim, update.operands[1]) if whole.shape[dim] == size else None


def _sole_reader(value: Value, uses: Uses) -> Op | None:
    return uses.readers[value][0].op if uses.counts[value] == len(uses.readers[value]) == 1 else None


def _function(block: Block, given: Sequence[Value], made: Sequence[Value], row_dim: int) -> _Function | None:
    """What the block's ops make of some values."""
    makers = {value.op for value in given}
    ops = producers([op for op in block.ops if op not in makers], made)
    if not dependents(ops, given).issuperset(made):
        return None
    closed, inputs = closed_block(ops, made, given)
    return _Function(closed, inputs[len(given) :], row_dim, given[0].shape[row_dim])


def _has_one_row_each(one: Block, ports: Sequence[_Rows], taken: int) -> bool:
    """Whether the rows of the function's ports are those that the loop steps through."""
    values = (*one.arguments[:taken], *one.results)
    return all(value.type is each.piece.type.with_dim(each.dim + 1, 1) for value, each in zip(values, ports))


def _is_remainder_alike(
    block: Block,
    read: Sequence[_Rows],
    written: Sequence[_Rows],
    others: Sequence[Value],
    one: Block,
    solution: Solution,
) -> bool:
    """`one` is the loop's function for one row, which reads the `others` too."""
    joins = [each.whole.op for each in written if each.whole.op]
    made, done = [join.operands[1] for join in joins], joins[0].operands[0].shape[written[0].dim]
    given = [*filter(None, (_remainder(block, each, done) for each in read))]
    if len(given) < len(read):
        return False
    following = dependents(block.ops, given)
    ops = [op for op in block.ops if not following.isdisjoint(op.results) or _is_spread(op)]
    function = _function(Block(ops=ops), given, made, read[0].dim)
    rival = function and function.on(1, solution)
    if function is None or rival is None:
        return False
    b, rows = Builder(), one.arguments[: len(read)]
    ports = (*zip(rows, rival.arguments), *zip(one.results, rival.results))
    if any(own.type.size != other.type.size for own, other in ports):
        return False
    viewed = [b.reshape(row, own.shape) for row, own in zip(rows, rival.arguments)]
    return all(map(Sameness(()), b.inline(one, [*rows, *others]), b.inline(rival, [*viewed, *function.others])))


def _remainder(block: Block, rows: _Rows, done: int) -> Value | None:
    """The slice that has all rows after the first `done`."""
    wanted = rows.whole.type.with_dim(rows.dim, rows.whole.shape[rows.dim] - done)
    slices = (op for op in block.ops if op.name == "stablehlo.slice" and op.result.type is wanted)
    return next((op.result for op in slices if _moved_from(op, rows.dim, done) is rows.whole), None)


def _is_spread(op: Op) -> bool:
    """Whether it may give a value the rows without depending on them."""
    return op.name in ("stablehlo.broadcast_in_dim", "stablehlo.iota", "stablehlo.constant")
