"""Groups per-device ops into what a back end launches: fused kernels, products and collectives."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Literal, TypeAlias

from shardpass.graph.ops import (
    BARRIER,
    COLLECTIVES,
    CONSTRAINT,
    CONTROL_FLOW,
    TO_GLOBAL,
    TO_LOCAL,
    Block,
    Op,
    Value,
    uses,
)
from shardpass.rules.elementwise import ELEMENTWISE
from shardpass.spmd.accounting import op_flops

# A "view" launches nothing: its results are its operands' buffers, or constants.
Kind: TypeAlias = Literal["product", "kernel", "collective", "control", "view"]
Reads: TypeAlias = dict[Value, float]  # the bytes that are read of each stored value; shared, so never changed
# What it takes to compute a value: its reads; its depth, which counts the launches that cannot fuse on the way to it;
# the reads at other positions than its own; and, if it is a stored value or only relabels one, whether it transposes.
_Source: TypeAlias = tuple[Reads, int, frozenset[Value], bool | None]


def _stablehlo(names: str) -> frozenset[str]:
    return frozenset(f"stablehlo.{name}" for name in names.split())


PRODUCTS = _stablehlo("dot_general dot convolution einsum") | {"chlo.ragged_dot"}
_SLICES = _stablehlo("slice dynamic_slice gather")
UPDATES = _stablehlo("dynamic_update_slice scatter")
_RELABELLINGS = _stablehlo("reshape bitcast_convert") | {CONSTRAINT, TO_LOCAL, TO_GLOBAL}
_TRANSPOSE = "stablehlo.transpose"
_GIVEN = _stablehlo("constant partition_id replica_id")
# These can be computed inside their users, an element at a time.
_FUSIBLE = _stablehlo("transpose broadcast_in_dim iota pad concatenate reverse").union(
    ELEMENTWISE, _SLICES, _RELABELLINGS, _GIVEN
)
# These take in their operands' fusible ops, but their own results are stored.
_ROOTS = UPDATES | _stablehlo("reduce reduce_window")
# Buffers. A kernel that reads more is cut, and beyond so many users a value is stored in any case.
_MAX_READS, _MAX_USERS = 48, 8
_MAX_SWEEPS = 2.5  # passes over a value. XLA recomputes one difference for the next, but stores a wider stencil.
_NOTHING = frozenset[Value]()
_NO_READS: Reads = {}
_LEADING = {"all_gather": "all_gather_dim", "reduce_scatter": "scatter_dimension", "all_to_all": "split_dimension"}


class Task:
    """One launch, which makes the results of `op`. It moves `touched` bytes to and from memory.

    `shares` maps a result to an operand whose buffer it takes: always in a view, and otherwise if that is dead then.
    A kernel that is `joined` runs in one launch with an earlier one. It cannot overwrite what it reads `shifted`.
    """

    __slots__ = ("flops", "joined", "kind", "op", "reads", "shares", "shifted", "touched")

    def __init__(self, kind: Kind, op: Op, reads: Reads, touched: float = 0.0, flops: float = 0.0) -> None:
        self.kind, self.op, self.reads, self.touched, self.flops = kind, op, reads, touched, flops
        self.shares: dict[Value, Value] = {}
        self.joined, self.shifted = False, _NOTHING


def tasks_of(block: Block, fusion: bool = True) -> list[Task]:
    """In the order of the ops. A value that no task makes is computed inside the kernels that use it."""
    return _Fuser(block, fusion).tasks


class _Sources(dict[Value, _Source]):
    def __missing__(self, outside: Value) -> _Source:
        return {outside: outside.type.bytes}, 0, _NOTHING, False


class _Fuser:
    def __init__(self, block: Block, fusion: bool) -> None:
        self.tasks: list[Task] = []
        self._fusion = fusion
        self._users: dict[Value, dict[Op, Collection[Op]]] = {}  # each with the kernels that would compute it
        self._returned = set(block.results)
        self._sliced: dict[Value, int] = defaultdict(int)  # how many elements the slices of each value have
        self._again: dict[Value, int] = {}  # those that need not be stored, and how many more times they are made then
        self._sources = _Sources()
        self._products: set[Value] = set()
        self._siblings: dict[tuple[int, int], set[Value]] = defaultdict(set)
        self._note_uses(block)
        for op in block.ops:
            if op.name in _FUSIBLE and len(op.results) == 1:
                self._add_fusible(op)
            else:
                self._add(op)

    def _note_uses(self, block: Block) -> None:
        """Follows each value to the kernels that would compute it, if nothing were stored that need not be."""
        users, stored = self._users, set(block.results)  # some user cannot compute these itself
        for op in reversed(block.ops):
            name, read = op.name, op.operands
            kernels: Collection[Op] = (op,)
            if name in _FUSIBLE and len(op.results) == 1:
                if (own := users.get(value := op.results[0])) and value not in stored and self._fusion:
                    if len(own) == 1:
                        (kernels,), self._again[value] = own.values(), 0
                    else:
                        kernels = _some_of(reversed(own.values()))
                        self._again[value] = min(len(kernels), len(own)) - 1
                if name in _SLICES:
                    for each in read:
                        self._sliced[each] += value.type.size
            elif name in UPDATES:
                stored.add(read[0])
            elif name not in _ROOTS:
                stored.update(read := uses(op))
            for value in read:
                if value in users:
                    users[value][op] = kernels
                else:
                    users[value] = {op: kernels}

    def _joined(self, values: Sequence[Value], share: float = 1.0) -> _Source:
        """What it takes to compute a `share` of the first value, and all of the others."""
        reads, depth, shifted = _NO_READS, 0, _NOTHING
        for value in values:
            more, deep, moved, _ = self._sources[value]
            if deep > depth:
                depth = deep
            if share < 1:
                more, share = {source: size * share for source, size in more.items()}, 1.0
            if not reads:
                reads, shifted = more, moved
            elif more:
                reads = reads.copy()
                for source, size in more.items():
                    reads[source] = min(reads[source] + size, source.type.bytes) if source in reads else size
                if moved:
                    shifted = shifted | moved if shifted else moved
        return reads, depth, shifted, None

    def _add(self, op: Op) -> None:
        name, (reads, depth, _, _) = op.name, self._joined(uses(op))
        if name == BARRIER:
            task = self._view(op, reads, dict(zip(op.results, op.operands)))
        elif name in CONTROL_FLOW:
            task = Task("control", op, reads)
        elif name in COLLECTIVES:
            task = Task("collective", op, reads, self._reordering(op))
            if name == "stablehlo.all_reduce":
                task.shares = dict(zip(op.results, op.operands))
        elif name in UPDATES:
            update = op.operands[1 if name.endswith("slice") else -1].type.bytes
            reads = reads | {op.operands[0]: 0.0 if name.endswith("slice") else update}
            task = Task("kernel", op, reads, sum(reads.values()) + update)
            task.shares = dict(zip(op.results, op.operands))
        else:
            touched = (sum(reads.values()) + sum([value.type.bytes for value in op.results])) * _passes(op)
            task = Task("product" if name in PRODUCTS else "kernel", op, reads, touched, op_flops(op))
            if name in PRODUCTS:
                self._products.update(op.results)
        self._launch(task, depth + 1)

    def _add_fusible(self, op: Op) -> None:
        name, operands, value = op.name, op.operands, op.results[0]
        if name in _SLICES:
            reads, depth, shifted, transposes = self._joined(operands, value.type.size / (operands[0].type.size or 1))
        else:
            reads, depth, shifted, transposes = (
                self._sources[operands[0]] if len(operands) == 1 else self._joined(operands)
            )
        if name in ELEMENTWISE:
            transposes = None
        elif name not in _RELABELLINGS:
            shifted, transposes = frozenset(reads), True if name == _TRANSPOSE and transposes is not None else None
        again = self._again.get(value)
        if (
            again is not None
            and len(reads) <= _MAX_READS
            and not (value in self._sliced and self._is_swept(op, shifted))
            and (not again or transposes is not None or again * sum(reads.values()) <= (again + 2) * value.type.bytes)
        ):
            self._sources[value] = reads, depth, shifted, transposes
        elif name in _GIVEN:
            self._launch(self._view(op, reads, {}), depth)
        elif transposes is not None and (not transposes or self._beside_products(value, *reads)):
            self._launch(self._view(op, reads, dict.fromkeys(op.results, *reads)), depth)
        else:
            self._launch(self._kernel(op, reads, depth, shifted), depth)

    def _launch(self, task: Task, depth: int) -> None:
        self.tasks.append(task)
        for value in task.op.results:
            self._sources[value] = {value: value.type.bytes}, depth, _NOTHING, False

    def _is_swept(self, op: Op, shifted: frozenset[Value]) -> bool:
        """Whether one step of a stencil makes what the next reads several times over. Fusing those would multiply."""
        size = op.result.type.size
        if op.name not in ELEMENTWISE or self._sliced[op.result] <= _MAX_SWEEPS * size:
            return False
        return any(each.type.size >= size / 2 for each in shifted)

    def _beside_products(self, transposed: Value, source: Value) -> bool:
        """A product reads and writes its matrices in either order."""
        users = self._users.get(transposed, ())
        return source in self._products or (transposed not in self._returned and all(u.name in PRODUCTS for u in users))

    def _view(self, op: Op, reads: Reads, shares: dict[Value, Value]) -> Task:
        task = Task("view", op, reads)
        task.shares = shares
        for result, source in shares.items():
            if source in self._products:
                self._products.add(result)
        return task

    def _kernel(self, op: Op, reads: Reads, depth: int, shifted: frozenset[Value]) -> Task:
        """Loops of one length that meet at a buffer, with nothing but loops between them, become one."""
        value = op.results[0]
        type, task = value.type, Task("kernel", op, reads, value.type.bytes)
        seen = self._siblings[depth, type.size] if self._fusion else set()
        for source, size in reads.items():
            if source in seen:
                task.joined = True
            else:
                task.touched += size
                if source.type.size == type.size:
                    seen.add(source)
            if source.type is type and not task.shares and source not in shifted:
                task.shares = {value: source}
        seen.add(value)
        task.shifted = shifted
        return task

    def _reordering(self, op: Op) -> float:
        """A library's collectives cut and join buffers along their first dimension, so any other takes a copy.

        A product on the large side saves it.
        """
        kind = op.name.partition(".")[2]
        if kind not in _LEADING or len(op.results) != 1:
            return 0.0
        operand, result = op.operands[0], op.result
        if math.prod(operand.shape[: op.attrs.integer(_LEADING[kind])]) == 1:
            return 0.0
        if kind == "all_gather" and all(user.name in PRODUCTS for user in self._users.get(result, (op,))):
            return 0.0
        return 0.0 if operand in self._products else 2.0 * max(operand.type.bytes, result.type.bytes)


def _some_of(groups: Iterable[Collection[Op]]) -> set[Op]:
    """Their union, until that is large enough for a value to be stored."""
    found: set[Op] = set()
    for group in groups:
        if len(found) < _MAX_USERS:
            found.update(group)
    return found


def _passes(op: Op) -> float:
    """How often an op goes over its data."""
    if op.name == "stablehlo.fft":
        return len(op.attrs.ints("fft_length"))
    if op.name == "stablehlo.sort" and op.result.shape:
        return math.log2(max(2, op.result.shape[op.attrs.integer("dimension", -1)]))
    return 1.0
