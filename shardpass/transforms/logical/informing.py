"""Evaluates the constant operands that say where an op reads or writes, and tells the op's rule.

%y = gather %x, (iota + 1)
=>
%y = gather %x, (iota + 1)    // `Informed` that row i reads row i + 1, so that a halo will do
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable

import numpy as np

from shardpass.analysis.bounds import Bounds, bounds_of, is_evaluable
from shardpass.analysis.literals import literal_of
from shardpass.analysis.uses import Uses
from shardpass.graph.ops import (
    CAPTURED,
    CONSTRAINT,
    CONTROL_FLOW,
    PLACE_ONLY,
    POSITIONS,
    Block,
    Constraint,
    ConstraintOp,
    Op,
    Value,
)
from shardpass.rules.index_maps import IndexMap, index_element
from shardpass.rules.known_operands import Informed, KnownIndices, KnownZeros, Track
from shardpass.rules.lookup import rule_for
from shardpass.rules.rule import Reduced

_MAX_TRACK = 1 << 17  # indices; each is planned in Python, and is a number in the result's text
_MAX_DENSITY = 0.5  # of a matrix's fullest column; with more, most of the other operand is needed anyway
_GATHER, _SCATTER = "stablehlo.gather", "stablehlo.scatter"
_PRODUCTS = ("stablehlo.dot_general", "stablehlo.dot")
_READERS = frozenset({_GATHER, _SCATTER, *_PRODUCTS})
# What is done to frozen weights before a product.
_KEEPS_DENSE = {CONSTRAINT} | {
    f"stablehlo.{name}" for name in ("broadcast_in_dim", "convert", "divide", "multiply", "reshape", "transpose")
}
_DENSE = 0.9  # the share of nonzeros; a product of a few such factors stays above _MAX_DENSITY
_MAX_DENSE_DEPTH = 6  # ops; dequantising takes four, and the walk branches

Evaluate = Callable[[Value], Bounds | None]


def inform(body: Block, assume_finite: bool) -> None:
    """In place, ops become `Informed` ones that compute the same. A zero times what is not finite would be NaN."""
    constant, uses = set[Value](), Uses(body)
    evaluate = functools.lru_cache(maxsize=8)(lambda value: bounds_of(value) if value in constant else None)

    def visit(block: Block) -> None:
        found: dict[Op, KnownIndices | KnownZeros] = {}
        for op in block.ops:
            if op.name in CONTROL_FLOW:
                for region in op.regions:
                    visit(region)
            elif op.name in _READERS:
                is_exact = op.name not in _PRODUCTS or assume_finite or op.result.type.is_integer
                if is_exact and not constant.isdisjoint(op.operands) and _is_plain(op):
                    known = _zeros(op, evaluate) if op.name in _PRODUCTS else _indices(op, evaluate)
                    found.update({op: known} if known else {})
            elif (port := op.attrs.by_name.get(POSITIONS)) is not None:
                if not uses.counts[op.results[1 - port]]:
                    op.attrs = op.attrs.replace(**{PLACE_ONLY: "true"})
            elif constant.issuperset(op.operands) and is_evaluable(op):
                constant.add(op.result)
        if found:
            _share_halos(found)
            readers = Counter(value for op in found for value in constant.intersection(op.operands))
            shared = {value for value, times in readers.items() if times > 1}
            made = (_informed(op, found[op], shared) if op in found else [op] for op in block.ops)
            block.ops = list(itertools.chain.from_iterable(made))

    visit(body)


def _is_plain(op: Op) -> bool:
    types = [value.type for value in (*op.operands, *op.results)]
    sized = all(type.size and not type.opaque and not type.is_quantized for type in types)
    return sized and CAPTURED not in op.attrs and not isinstance(op, Informed)


def _informed(op: Op, known: KnownIndices | KnownZeros, shared: set[Value]) -> list[Op]:
    """No split propagates into a `shared` constant. Its readers may want different tiles, and would then send them."""
    fences = {
        value: ConstraintOp(Constraint(forward=False, backward=False), [value], op.loc, op.manual)
        for value in op.operands
        if value in shared
    }
    operands = [fences[value].result if value in fences else value for value in op.operands]
    made = Informed(op.name, operands, (), op.attrs, op.regions, op.loc, op.manual).making(op.results)
    made.known = known
    return [*fences.values(), made]


def _indices(op: Op, evaluate: Evaluate) -> KnownIndices | None:
    index_map, shape = IndexMap.of(op), op.operands[0].shape
    if index_element(shape) != "i32" or (bounds := evaluate(op.operands[len(op.results)])) is None:
        return None
    batch, v = index_map.batch_shape, index_map.vector_dim
    vectors = bounds.map(lambda side: np.moveaxis(side, v, 0) if side.ndim > len(batch) else side[None])
    tracks: dict[int, Track] = {}
    for d, low, high in zip(index_map.indexed, *vectors):
        limits = (0, shape[d] - 1) if op.name == _GATHER else (-1, shape[d])
        for k, size in enumerate(batch):
            if index_map.width(d) > 1 or k in tracks or k in index_map.batching.values():
                continue
            others = tuple(j for j in range(len(batch)) if j != k)
            lows, highs = np.clip(low.min(others), *limits), np.clip(high.max(others), *limits)
            if 1 < size <= _MAX_TRACK and shape[d] > 1 and (highs - lows <= 1).all():
                tracks[k] = Track(d, k, *(tuple(side.astype(int).tolist()) for side in (lows, highs)))
                break
    return KnownIndices(tuple(tracks.values())) if tracks else None


def _zeros(op: Op, evaluate: Evaluate) -> KnownZeros | None:
    if len(op.operands) > 2:  # with a zero point or sparsity, a stored zero is not what is multiplied
        return None
    rule = rule_for(op)
    for side, value in enumerate(op.operands):
        if value.type.rank < 2 or _is_dense(value) or (bounds := evaluate(value)) is None:
            continue
        nonzero, dims = (bounds.low != 0) | (bounds.high != 0), rule.operands[side]
        summed = [d for d, factor in enumerate(dims) if isinstance(factor, Reduced)]
        free = [d for d, factor in enumerate(dims) if factor not in rule.operands[1 - side] and value.shape[d] > 1]
        for k, j in itertools.product(summed, free):
            matrix = np.moveaxis(nonzero, (k, j), (0, 1)).any(tuple(range(2, nonzero.ndim)))
            if 0 < matrix.sum(0).max() <= _MAX_DENSITY * len(matrix):
                return KnownZeros(side, k, j, np.packbits(matrix).tobytes())
    return None


def _is_dense(value: Value, depth: int = _MAX_DENSE_DEPTH) -> bool:
    """Whether it is made of literals with few zeros, as weights are. Evaluating those would take long, for nothing."""
    if (op := value.op) is None or not depth or not is_evaluable(op):
        return False
    if op.name == "stablehlo.constant":
        return (literal := literal_of(op)) is not None and bool(np.count_nonzero(literal) > _DENSE * literal.size)
    return op.name in _KEEPS_DENSE and value.type.is_float and all(_is_dense(each, depth - 1) for each in op.operands)


def _share_halos(found: dict[Op, KnownIndices | KnownZeros]) -> None:
    """The taps of an interpolation read one operand at places that rise together, so their halos overlap."""
    families: dict[object, dict[Op, tuple[Track, ...]]] = defaultdict(dict)
    for op, known in found.items():
        if op.name == _GATHER and isinstance(known, KnownIndices):
            lines = tuple((track.dim, len(track.low)) for track in known.tracks)
            if all(list(track.low) == sorted(track.low) for track in known.tracks):
                families[op.operands[0], lines][op] = known.tracks
    for family in families.values():
        tables = [{table for track in column for table in (track.low, track.high)} for column in zip(*family.values())]
        spreads = [(np.ptp(np.array(list(each)), axis=0).max(), len(each)) for each in tables]
        for op, tracks in family.items() if all(spread <= 2 * taps for spread, taps in spreads) else ():
            found[op] = KnownIndices(tuple(t._replace(beside=tuple(sorted(each))) for t, each in zip(tracks, tables)))
