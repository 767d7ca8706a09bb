"""Undoes reshapes that fold split dimensions into one, such as batch and heads around a product.

    %y = reshape (tanh (reshape %x : 4x8 to 32) : 32 to 4x8)
    =>
    %y = tanh %x : 4x8

No layout describes a dimension whose minor part is split and whose major part is not. So the ops that carry the folded
dimension are replaced by ones that have its parts as dimensions, and the reshapes at their ends cancel out.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from shardpass.analysis.uses import Uses
from shardpass.graph.attrs import i64, i64_array, i64_matrix, struct
from shardpass.graph.builder import Builder
from shardpass.graph.ops import Block, Op, Value, walk
from shardpass.placement.layout import Layout, Shape, count
from shardpass.rules.elementwise import elementwise
from shardpass.rules.index_maps import IndexMap
from shardpass.rules.registry import ENTRIES
from shardpass.rules.rule import Moved, Parallel, Rule
from shardpass.rules.shapes import reshape_groups
from shardpass.transforms.logical.simplify import simplify

_RESHAPE = "stablehlo.reshape"
_INDEXING = ("stablehlo.gather", "stablehlo.scatter")
# Beside the elementwise ops, those that can have several dimensions in the place of one.
_NAMES = """
    broadcast_in_dim cholesky concatenate dot dot_general fft gather iota pad reduce reduce_window reverse scatter slice
    sort transpose triangular_solve
"""
_CARRIERS = frozenset({"chlo.top_k", "mhlo.topk", *(f"stablehlo.{name}" for name in _NAMES.split())})
# These work on their last dimensions, and take any number before those.
_BATCHED = frozenset(
    {"chlo.top_k", "mhlo.topk", *(f"stablehlo.{name}" for name in ("cholesky", "fft", "triangular_solve"))}
)


class _Fold(NamedTuple):
    """A dimension of a value that a reshape makes of several, or splits into several."""

    value: Value
    dim: int
    parts: Shape


class _Reach(NamedTuple):
    """The ops that carry one folded dimension, each with the index of its factor for it.

    `saved` counts the bytes of the reshapes that would cancel out, and `spent` those of the new ones at other ends.
    """

    factors: list[tuple[Op, int]]
    reshapes: list[Op]
    saved: int
    spent: int
    closed: bool  # all other ends are constants


def unfold(body: Block, layouts: Mapping[Value, Layout], rule_of: Callable[[Op], Rule]) -> bool:
    """Whether any split was lost in a reshape, and the block changed to keep it. `layouts` lacks free values."""
    reshapes = [op for op in walk(body) if op.name == _RESHAPE and op.result in layouts]
    lossy = [fold for op in reshapes for fold in _folds(op, layouts, only_lossy=True)]
    if not lossy:
        return False
    finder = _FoldFinder(body, layouts, rule_of)
    chosen = [(fold, reach) for fold in lossy if (reach := finder.reach(fold)) and reach.spent < reach.saved]
    if not chosen:
        return False
    # The split has not come past the first fold, so it cannot show which later ones are in its way.
    others = (fold for op in reshapes for fold in _folds(op, layouts, only_lossy=False))
    chosen += [(fold, reach) for fold in others if (reach := finder.reach(fold)) and reach.closed]
    parts: dict[Op, dict[int, Shape]] = defaultdict(dict)
    for fold, reach in chosen:
        for op, factor in reach.factors:
            parts[op][factor] = fold.parts
        parts.update((op, {}) for op in reach.reshapes)

    def rewrite(b: Builder, op: Op) -> Sequence[Value] | None:
        if op not in parts:
            return None
        results = op.operands if op.name == _RESHAPE else _Unfolded(op, rule_of(op), parts[op]).build(b)
        return [b.reshape(new, old.shape) for new, old in zip(results, op.results)]

    simplify(body, lambda name: rewrite)
    return True


def _folds(reshape: Op, layouts: Mapping[Value, Layout], only_lossy: bool) -> Iterator[_Fold]:
    for folded, other in itertools.permutations((reshape.operands[0], reshape.result)):
        for dim, parts, lossy in _folded_dims(folded.shape, other.shape, layouts.get(other)):
            if lossy or not only_lossy:
                yield _Fold(folded, dim, parts)


@functools.lru_cache(maxsize=4096)
def _groups(source: Shape, target: Shape) -> list[tuple[range, range]]:
    return list(reshape_groups(source, target)) if all(source) else []


def _folded_dims(folded: Shape, other: Shape, layout: Layout | None) -> Iterator[tuple[int, Shape, bool]]:
    """The dimensions that are several in the other shape, their lengths there, and whether a split of them is lost."""
    for one, several in _groups(folded, other):
        if len(one) == 1 < len(several):
            sizes = [(other[d], count(layout.dims[d]) if layout else 1) for d in several if other[d] > 1]
            uneven = any(size % tiles for size, tiles in sizes)
            skips = any(major[1] != major[0] and minor[1] > 1 for major, minor in itertools.pairwise(sizes))
            yield one[0], tuple(size for size, _ in sizes), uneven or skips


class _FoldFinder:
    """Follows folded dimensions through the factors of the rules; each only once."""

    def __init__(self, body: Block, layouts: Mapping[Value, Layout], rule_of: Callable[[Op], Rule]) -> None:
        self._layouts, self._rule_of = layouts, rule_of
        self._seen: set[tuple[Value, int]] = set()
        self._uses = Uses(body)

    def reach(self, fold: _Fold) -> _Reach | None:
        factors, reshapes, saved, spent, closed = [], [], 0, 0, True
        todo = [(fold.value, fold.dim)]
        while todo:
            value, dim = place = todo.pop()
            if place in self._seen:
                continue
            self._seen.add(place)
            maker, layout = value.op, self._layouts.get(value)
            made = [(maker, len(maker.operands) + maker.results.index(value))] if maker else []
            enters, leaves = not maker, value in self._uses.returned
            for op, port in (*made, *self._uses.readers[value]):
                ports, ends = (*op.operands, *op.results), False
                if op.name == _RESHAPE:
                    reshapes.append(op)
                    other = ports[1 - port]
                    same = [
                        new[0] for old, new in _groups(value.shape, other.shape) if len(new) == 1 and [*old] == [dim]
                    ]
                    todo += [(other, d) for d in same]
                    cancels = not same and _has_parts(other.shape, math.prod(value.shape[:dim]), fold.parts)
                    saved += value.type.bytes * cancels
                    ends = not same and not cancels
                elif (factor := self._carried(op, port, dim)) is not None:
                    factors.append((op, factor))
                    for other, dims in zip(ports, self._rule_of(op).ports):
                        todo += [(other, d) for d, own in enumerate(dims) if own == (factor,)]
                else:
                    ends = True
                enters |= ends and port >= len(op.operands)
                leaves |= ends and port < len(op.operands)
            # A value that comes whole can be cut in any way.
            spent += value.type.bytes * (leaves or (enters and bool(layout and layout.dims[dim])))
            closed &= not (leaves or (enters and layout))
        return _Reach(factors, reshapes, saved, spent, closed) if factors else None

    def _carried(self, op: Op, port: int, dim: int) -> int | None:
        """The factor of a dimension, if the op would do the same with several dimensions in its place."""
        entry, types = ENTRIES.get(op.name), [value.type for value in (*op.operands, *op.results)]
        is_elementwise = entry is not None and entry.make is elementwise and not op.regions
        if not (is_elementwise or op.name in _CARRIERS) or any(t.is_quantized or t.opaque or not t.size for t in types):
            return None
        if op.name == "stablehlo.dot_general" and len(op.operands) > 2:  # its scales and sparsity go by dimension
            return None
        rule = self._rule_of(op)
        own = rule.ports[port][dim]
        if len(own) != 1 or not rule.factors[own[0]].propagates:
            return None
        if op.name in _BATCHED or op.name in ("stablehlo.sort", "stablehlo.reduce_window"):
            return own[0] if _is_batch(op, dim) and isinstance(rule.factors[own[0]], Parallel) else None
        if op.name == "stablehlo.iota":
            return None if dim == op.attrs.integer("iota_dimension") else own[0]
        if op.name in _INDEXING:  # not a dimension in which the indices count positions
            index_map, slices = IndexMap.of(op), rule.ports[-1 if op.name.endswith("gather") else len(op.operands) - 1]
            return own[0] if own in slices and all(rule.ports[0][d] != own for d in index_map.indexed) else None
        return None if isinstance(rule.factors[own[0]], Moved) and op.name != "stablehlo.reduce" else own[0]


def _is_batch(op: Op, dim: int) -> bool:
    own = len(op.attrs.ints("fft_length")) or (1 if op.name.endswith(("top_k", "topk")) else 2)
    return op.name not in _BATCHED or dim < op.result.type.rank - own


def _has_parts(shape: Shape, before: int, parts: Shape) -> bool:
    """Whether a shape has a boundary between dimensions wherever the parts have one, after `before` elements."""
    edges = {*itertools.accumulate(shape, operator.mul, initial=1)}
    return edges.issuperset(itertools.accumulate(parts, operator.mul, initial=before))


class _Unfolded:
    """One op, with some of its factors in parts."""

    def __init__(self, op: Op, rule: Rule, parts: Mapping[int, Shape]) -> None:
        self._op = op
        self._shapes: list[Shape] = []
        self._dims: list[list[range]] = []  # for each port and old dimension, the new ones
        for value, dims in zip((*op.operands, *op.results), rule.ports):
            sizes = [parts.get(own[0], (n,)) if own else (n,) for n, own in zip(value.shape, dims)]
            self._shapes.append(sum(sizes, ()))
            edges = itertools.accumulate(map(len, sizes), initial=0)
            self._dims.append([range(*pair) for pair in itertools.pairwise(edges)])

    def _new(self, port: int, dims: Sequence[int]) -> list[int]:
        return [new for d in dims for new in self._dims[port][d]]

    def build(self, b: Builder) -> Sequence[Value]:
        op, n = self._op, len(self._op.operands)
        operands = [b.reshape(value, shape) for value, shape in zip(op.operands, self._shapes)]
        if op.name == "stablehlo.gather":
            return [self._index_map(1, -1).gather(b, operands[0], operands[1], op.attrs.flag("indices_are_sorted"))]
        if op.name == "stablehlo.scatter":
            k, unique = len(op.results), op.attrs.flag("unique_indices")
            return self._index_map(k, k + 1).scatter(b, op, operands[:k], operands[k], operands[k + 1 :], unique)
        types = [value.type.with_shape(shape) for value, shape in zip(op.results, self._shapes[n:])]
        name = "stablehlo.dot_general" if op.name == "stablehlo.dot" else op.name
        return b.emit(name, operands, types, op.attrs.replace(**self._attrs()), op.regions)

    def _attrs(self) -> dict[str, str]:
        attrs = self._op.attrs

        def by_dim(name: str, unfolded: Callable[[int], int]) -> str:
            """An attribute with an entry for each dimension."""
            rows = zip(attrs.ints(name), self._dims[0])
            return i64_array(old if len(dims) == 1 else unfolded(d) for old, dims in rows for d in dims)

        match self._op.name.removeprefix("stablehlo."):
            case "transpose":
                return {"permutation": i64_array(self._new(0, attrs.ints("permutation")))}
            case "reduce" | "reverse":
                return {"dimensions": i64_array(self._new(0, attrs.ints("dimensions")))}
            case "concatenate":
                return {"dimension": i64(self._dims[0][attrs.integer("dimension")][0])}
            case "sort":
                return {"dimension": i64(self._dims[0][attrs.integer("dimension", -1)][0])}
            case "reduce_window":
                window = "window_dimensions", "window_strides", "base_dilations", "window_dilations"
                pads = zip(attrs.pairs("padding", len(self._dims[0])), self._dims[0])
                padding = i64_matrix([pair for pair, dims in pads for _ in dims])
                return {name: by_dim(name, lambda d: 1) for name in window if name in attrs} | {"padding": padding}
            case "iota":
                return {"iota_dimension": i64(self._dims[0][attrs.integer("iota_dimension")][0])}
            case "broadcast_in_dim":
                rows = zip(self._dims[0], attrs.ints("broadcast_dimensions"))
                return {"broadcast_dimensions": i64_array(d for own, to in rows for d in self._dims[1][to][: len(own)])}
            case "slice":
                return {
                    "start_indices": by_dim("start_indices", lambda d: 0),
                    "limit_indices": by_dim("limit_indices", self._shapes[0].__getitem__),
                    "strides": by_dim("strides", lambda d: 1),
                }
            case "pad":
                names = "edge_padding_low", "edge_padding_high", "interior_padding"
                return {name: by_dim(name, lambda d: 0) for name in names}
            case "dot":
                lhs, rhs = self._dims[0][-1], self._dims[1][0]
                numbers = struct("dot", lhs_contracting_dimensions=lhs, rhs_contracting_dimensions=rhs)
                return {"dot_dimension_numbers": numbers}
            case "dot_general":
                fields = {
                    (field := f"{side}_{kind}_dimensions"): self._new(port, attrs.field("dot_dimension_numbers", field))
                    for kind in ("batching", "contracting")
                    for port, side in enumerate(("lhs", "rhs"))
                }
                return {"dot_dimension_numbers": struct("dot", **fields)}
        return {}

    def _index_map(self, indices: int, slices: int) -> IndexMap:
        old = IndexMap.of(self._op)
        dims, places = self._dims[0], self._dims[slices]
        batch_places = self._new(slices, old.batch_places)
        batch = [[batch_places.index(place) for place in places[own]] for own in old.batch_places]
        return IndexMap(
            len(self._shapes[0]),
            self._shapes[slices],
            {new: to for d, place in old.windows.items() for new, to in zip(dims[d], places[place])},
            {new: to for d, k in old.batching.items() for new, to in zip(dims[d], batch[k])},
            tuple(self._new(0, old.indexed)),
            sum(map(len, self._dims[indices][: old.vector_dim])),
        )
