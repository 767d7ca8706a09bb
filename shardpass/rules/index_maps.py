"""What gathers and scatters have in common: which slices of an operand their indices name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from shardpass.graph.attrs import i64_array, struct
from shardpass.graph.builder import Builder
from shardpass.graph.ops import Op, Value
from shardpass.graph.types import INDEX, Type
from shardpass.placement.layout import Axes, Shape
from shardpass.rules.rule import Factor, Moved, Reduced, Whole
from shardpass.spmd.builder import DeviceBuilder

# The fields of the dimension numbers: window, collapsed, operand batching, indices batching and indexed dimensions.
_GATHER = (
    "offset_dims",
    "collapsed_slice_dims",
    "operand_batching_dims",
    "start_indices_batching_dims",
    "start_index_map",
)
_SCATTER = (
    "update_window_dims",
    "inserted_window_dims",
    "input_batching_dims",
    "scatter_indices_batching_dims",
    "scatter_dims_to_operand_dims",
)


class IndexMap(NamedTuple):
    """How an operand relates to its indices and to its *slices*: a gather's result, or a scatter's updates.

    *Batch* dimensions are those of the indices without the one that holds an index vector, and are counted as such.
    """

    rank: int  # of the operand
    slices: Shape
    windows: Mapping[int, int]  # for operand dimensions that the slices keep, their place in the slices
    batching: Mapping[int, int]  # for operand dimensions that go along with a batch dimension, which
    indexed: tuple[int, ...]  # the operand dimension of each entry of an index vector
    vector_dim: int

    @staticmethod
    def of(op: Op) -> IndexMap:
        if op.name == "stablehlo.torch_index_select":
            return _index_select(op)
        scatters = op.name == "stablehlo.scatter"
        name, fields = ("scatter_dimension_numbers", _SCATTER) if scatters else ("dimension_numbers", _GATHER)
        window, collapsed, batching, paired, indexed = (op.attrs.field(name, field) for field in fields)
        vector_dim, rank = (*op.attrs.field(name, "index_vector_dim"), 0)[0], op.operands[0].type.rank
        return IndexMap(
            rank,
            (op.operands[-1] if scatters else op.result).shape,
            dict(zip((d for d in range(rank) if d not in collapsed + batching), window)),
            {d: k - (k > vector_dim) for d, k in zip(batching, paired)},
            indexed,
            vector_dim,
        )

    @property
    def batch_places(self) -> list[int]:
        """Where the slices have each batch dimension."""
        return [place for place in range(len(self.slices)) if place not in self.windows.values()]

    @property
    def batch_shape(self) -> Shape:
        return tuple(self.slices[place] for place in self.batch_places)

    def width(self, dim: int) -> int:
        """The length of a slice in a dimension of the operand."""
        return self.slices[self.windows[dim]] if dim in self.windows else 1

    def starts(self, b: Builder, indices: Value) -> dict[int, Value]:
        """For each indexed dimension, where the slices start: a tensor of the batch's shape."""
        if len(self.indexed) == 1:
            return {self.indexed[0]: b.reshape(indices, self.batch_shape)}
        entries = (b.slice(indices, {self.vector_dim: range(i, i + 1)}) for i in range(len(self.indexed)))
        return {d: b.reshape(entry, self.batch_shape) for d, entry in zip(self.indexed, entries)}

    def starting_at(self, b: Builder, starts: Mapping[int, Value]) -> tuple[IndexMap, Value]:
        """The map and the indices that have these starts."""
        batch = self.batch_shape
        entries = [b.reshape(start, (*batch, 1)) for start in starts.values()]
        indices = b.concatenate(entries, len(batch)) if entries else b.constant(0, INDEX.with_shape((*batch, 0)))
        return self._replace(indexed=tuple(starts), vector_dim=len(batch)), indices

    def gather(self, b: Builder, operand: Value, indices: Value, is_sorted: bool = False) -> Value:
        return b.op(
            "gather",
            (operand, indices),
            operand.type.with_shape(self.slices),
            dimension_numbers=self._numbers("gather", _GATHER),
            indices_are_sorted=str(is_sorted).lower(),
            slice_sizes=i64_array(map(self.width, range(self.rank))),
        )

    def scatter(
        self, b: Builder, like: Op, inputs: Sequence[Value], indices: Value, updates: Sequence[Value], unique: bool
    ) -> list[Value]:
        """A scatter with the body of another."""
        attrs = like.attrs.replace(
            scatter_dimension_numbers=self._numbers("scatter", _SCATTER),
            indices_are_sorted="false",
            unique_indices=str(unique).lower(),
        )
        types = [result.type.with_shape(inputs[0].shape) for result in like.results]
        return b.emit(like.name, (*inputs, indices, *updates), types, attrs, like.regions)

    def _numbers(self, kind: str, fields: Sequence[str]) -> str:
        batching = sorted(self.batching)
        collapsed = [d for d in range(self.rank) if d not in self.windows and d not in self.batching]
        paired = [k + (k >= self.vector_dim) for k in map(self.batching.__getitem__, batching)]
        lists = sorted(self.windows.values()), collapsed, batching, paired, self.indexed
        return struct(kind, **dict(zip(fields, lists)), index_vector_dim=self.vector_dim)


def _index_select(op: Op) -> IndexMap:
    rank, index_rank = (value.type.rank for value in op.operands)
    dim, shared = op.attrs.integer("dim") % rank, op.attrs.integer("batch_dims")
    shared += index_rank if shared < 0 else 0
    windows = {d: d if d < dim else d + index_rank - shared - 1 for d in range(shared, rank) if d != dim}
    return IndexMap(rank, op.result.shape, windows, {d: d for d in range(shared)}, (dim,), index_rank)


def along(b: Builder, value: Value, places: Value, dim: int) -> Value:
    """For each element of `places`, that of `value` at that place of a dimension, and its own in the others."""
    rank = value.type.rank
    index_map = IndexMap(rank, places.shape, {}, {d: d for d in range(rank) if d != dim}, (dim,), rank)
    return index_map.gather(b, value, b.reshape(places, (*places.shape, 1)))


def index_element(shape: Shape) -> str:
    """An integer type with room for sums and differences of positions in this shape."""
    return INDEX.element if max(shape, default=0) < 2**29 else "i64"


def bounded(b: Builder, index: Value, low: int, high: int, element: str) -> Value:
    """An index of any integer type, clamped before it is converted so that it cannot wrap around."""
    lowest, highest = index.type.integer_range
    return b.convert(b.clamp(max(low, lowest), index, min(high, highest)), element)


def picking(type: Type) -> type[Factor]:
    """The kind of a factor of which devices pick out the elements that they hold, with zeros for all others."""
    if type.identity("add") is not None:
        return Reduced
    return Moved if type.is_float and type.bits == 8 else Whole


def picked(b: DeviceBuilder, value: Value, axes: Axes, pick: Callable[[Value], Value]) -> Value:
    """What `pick` takes of a tile. Floats too small to have a neutral zero are summed at once, as integers."""
    if not axes or picking(value.type) is Reduced:
        return pick(value)
    byte = "ui8" if "ui8" in b.context.target.capabilities.index_types else "i8"
    bits = b.all_reduce(pick(b.op("bitcast_convert", (value,), value.type.with_element(byte))), axes)
    return b.op("bitcast_convert", (bits,), bits.type.with_element(value.type.element))
