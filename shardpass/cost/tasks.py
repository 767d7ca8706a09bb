"""Groups per-device ops into what a back end launches: fused kernels, products and collectives.

    %0 = multiply %a, %b       fused: it is computed inside the kernel of %1, and never stored
    %1 = tanh %0               a kernel, which reads %a and %b; a product needs its operands stored
    %2 = transpose %w          a view, since a product reads a matrix in either order
    %3 = dot_general %1, %2    a product

A pass from the last op to the first finds the values that every user could compute by itself. A pass from the first
to the last then fuses each of them, unless storing it touches fewer bytes or the back end's limits forbid it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from shardpass.analysis.memory_spaces import destination
from shardpass.cost.work import Work, passes_over_data, sent_by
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
from shardpass.target.target import Target

# A "transfer" goes to the host's memory or comes from it. A "view" launches nothing: its results are
# its operands' buffers, or constants.
Kind: TypeAlias = Literal["product", "kernel", "collective", "transfer", "control", "view"]
Reads: TypeAlias = dict[Value, float]  # the bytes that are read of each stored value; shared, so never changed


def _stablehlo(names: str) -> frozenset[str]:
    return frozenset(f"stablehlo.{name}" for name in names.split())


DOTS = _stablehlo("dot_general dot")
UPDATES = _stablehlo("dynamic_update_slice scatter")
_SLICES = _stablehlo("slice dynamic_slice gather")
_RELABELLINGS = _stablehlo("reshape bitcast_convert") | {CONSTRAINT, TO_LOCAL, TO_GLOBAL}
_GIVEN = _stablehlo("constant partition_id replica_id")
# These can be computed inside their users, an element at a time.
_FUSIBLE = _stablehlo("transpose broadcast_in_dim iota pad concatenate reverse").union(
    ELEMENTWISE, _SLICES, _RELABELLINGS, _GIVEN
)
# These take in their operands' fusible ops, but their own results are stored.
_REDUCTIONS = _stablehlo("reduce reduce_window")
_LEADING = {"all_gather": "all_gather_dim", "reduce_scatter": "scatter_dimension", "all_to_all": "split_dimension"}
_NOTHING = frozenset[Value]()


class Task:
    """One launch, which makes the results of `op`. It moves `touched` bytes to and from memory.

    `shares` maps a result to an operand whose buffer it takes: always in a view, and otherwise if that is dead then.
    A kernel that is `joined` runs in one launch with an earlier one. It cannot overwrite what it reads `shifted`.
    """

    __slots__ = ("joined", "kind", "op", "reads", "shares", "shifted", "touched")

    def __init__(self, kind: Kind, op: Op, reads: Reads, touched: float = 0.0) -> None:
        self.kind = kind
        self.op = op
        self.reads = reads
        self.touched = touched
        self.shares: dict[Value, Value] = {}
        self.joined = False
        self.shifted = _NOTHING


def tasks_of(block: Block, target: Target, work: Work, hosted: Container[Value] = ()) -> list[Task]:
    """In the order of the ops. A value that no task makes is computed inside the kernels that use it.

    The `hosted` values lie in the host's memory.
    """
    return _Fuser(block, target, work, hosted).tasks


def update_of(op: Op) -> Value:
    """What one of the `UPDATES` writes into its first operand."""
    return op.operands[1 if op.name.endswith("slice") else -1]


def is_reordered(collective: Op, shape: Sequence[int]) -> bool:
    """Whether an operand of this shape takes a copy, as a library cuts and joins only along the first dimension."""
    attribute = _LEADING.get(collective.name.partition(".")[2])
    if attribute is None or len(collective.results) != 1:
        return False
    return math.prod(shape[: collective.attrs.integer(attribute)]) != 1


@dataclass(slots=True)
class _Recipe:
    """How a kernel gets a value. It is shared, so never changed.

    `depth` counts the launches on the way to it that nothing fuses across. What is `shifted` is read at other
    positions than the value's own.
    """

    reads: Reads
    depth: int
    shifted: frozenset[Value]
    form: Literal["stored", "transposed", "computed"]  # in the first two, the value is one buffer, perhaps relabelled


_CONSTANT = _Recipe({}, 0, _NOTHING, "computed")


class _Demand:
    """Who needs each value of a block, if nothing were stored that need not be."""

    def __init__(self, block: Block, target: Target) -> None:
        self.returned = set(block.results)
        self._users: dict[Value, Op | list[Op]] = {}  # most have one, and making a list for each takes long
        self.sliced: defaultdict[Value, int] = defaultdict(int)  # the elements of all slices of a value
        self.repeats: dict[Value, int] = {}  # for each that need not be stored: how many more times it is made then
        self.aliases: dict[Value, Value] = {}
        users, repeats = self._users, self.repeats
        stored = set(block.results)
        hosts: dict[Op, Collection[Op]] = {}  # the kernels that run each op which need not have its own
        for op in reversed(block.ops):
            name, read = op.name, op.operands
            if name in _FUSIBLE and len(op.results) == 1:
                value = op.results[0]
                own = users.get(value)
                if own and value not in stored and target.fusion:
                    if isinstance(own, list):
                        groups = (hosts.get(each) or (each,) for each in reversed(own))
                        kernels = hosts[op] = _some_of(groups, target.habits.fusion_users)
                        repeats[value] = min(len(kernels), len(own)) - 1
                    else:
                        hosts[op] = hosts.get(own) or (own,)
                        repeats[value] = 0
                if name in _SLICES:
                    for each in read:
                        self.sliced[each] += value.type.size
            elif name in UPDATES:
                stored.add(read[0])
            elif name == BARRIER and self._only_parts_products(op):
                self.aliases[op.result] = read[0]
                stored.add(read[0])
                continue
            elif name not in _REDUCTIONS:
                read = uses(op)
                stored.update(read)
            for each in read:
                if (own := users.setdefault(each, op)) is op:
                    continue
                if not isinstance(own, list):
                    users[each] = [own, op]
                elif own[-1] is not op:
                    own.append(op)

    def _only_parts_products(self, barrier: Op) -> bool:
        """Whether it hands one value to products under another name. That keeps them apart, and costs nothing."""
        if len(barrier.operands) != 2 or barrier.operands[0] is not barrier.operands[1]:
            return False
        first, spare = barrier.results
        if spare in self._users or not self.returned.isdisjoint(barrier.results):
            return False
        return all(user.name in DOTS for user in self.users(first))

    def users(self, value: Value) -> list[Op]:
        own = self._users.get(value, [])
        return own if isinstance(own, list) else [own]


def _some_of(groups: Iterable[Collection[Op]], enough: int) -> set[Op]:
    """Their union, until that has `enough` kernels for a value to be stored."""
    found: set[Op] = set()
    for group in groups:
        if len(found) < enough:
            found.update(group)
    return found


class _Recipes(dict[Value, _Recipe]):
    def __missing__(self, outside: Value) -> _Recipe:
        return self.setdefault(outside, _Recipe({outside: outside.type.bytes}, 0, _NOTHING, "stored"))

    def of_all(self, values: Sequence[Value], share: float = 1.0) -> _Recipe:
        """What it takes to compute a `share` of the first value, and all of the others."""
        if not values:
            return _CONSTANT
        first = self[values[0]]
        reads, depth, shifted = first.reads, first.depth, first.shifted
        if share < 1:
            reads = {source: size * share for source, size in reads.items()}
        for value in values[1:]:
            other = self[value]
            if other.depth > depth:
                depth = other.depth
            if not reads:
                reads, shifted = other.reads, other.shifted
            elif other.reads:
                reads = reads.copy()
                for source, size in other.reads.items():
                    reads[source] = min(reads[source] + size, source.type.bytes) if source in reads else size
                if other.shifted:
                    shifted = shifted | other.shifted
        if reads is first.reads and depth == first.depth and first.form == "computed":
            return first
        return _Recipe(reads, depth, shifted, "computed")

    def of_fusible(self, op: Op) -> _Recipe:
        name, operands = op.name, op.operands
        if name in _SLICES:
            given = self.of_all(operands, op.result.type.size / (operands[0].type.size or 1))
        else:
            given = self[operands[0]] if len(operands) == 1 else self.of_all(operands)
        if name in _RELABELLINGS or (name in ELEMENTWISE and given.form == "computed"):
            return given
        if name in ELEMENTWISE:
            return _Recipe(given.reads, given.depth, given.shifted, "computed")
        if not given.reads:
            return given
        is_view = name == "stablehlo.transpose" and given.form != "computed"
        return _Recipe(given.reads, given.depth, frozenset(given.reads), "transposed" if is_view else "computed")


class _Fuser:
    def __init__(self, block: Block, target: Target, work: Work, hosted: Container[Value]) -> None:
        self.tasks: list[Task] = []
        self._target = target
        self._most_reads = target.habits.fusion_reads
        self._work = work
        self._hosted = hosted
        self._demand = _Demand(block, target)
        self._recipes = _Recipes()
        self._products: set[Value] = set()  # their results, and views of those
        self._siblings: dict[tuple[int, int], set[Value]] = defaultdict(set)  # by depth and size, what kernels touch
        for op in block.ops:
            if op.name in _FUSIBLE and len(op.results) == 1:
                recipe = self._recipes.of_fusible(op)
                if self._fuses(op, recipe):
                    self._recipes[op.results[0]] = recipe
                else:
                    self._launch(self._storing(op, recipe), recipe.depth)
            elif op.name == BARRIER and op.results and op.result in self._demand.aliases:
                self._recipes[op.result] = self._recipes[op.operands[0]]
            else:
                recipe = self._recipes.of_all(uses(op))
                self._launch(self._alone(op, recipe.reads), recipe.depth + 1)

    def _launch(self, task: Task, depth: int) -> None:
        if task.kind == "kernel" and task.op.results and task.op.result in self._hosted:
            task.touched = 0.0  # a transfer reads and writes the host's slice in place
        self.tasks.append(task)
        for value in task.op.results:
            self._recipes[value] = _Recipe({value: value.type.bytes}, depth, _NOTHING, "stored")

    def _fuses(self, op: Op, recipe: _Recipe) -> bool:
        value = op.results[0]
        repeats = self._demand.repeats.get(value)
        if repeats is None or len(recipe.reads) > self._most_reads:
            return False
        if value in self._demand.sliced and self._is_swept(op, recipe):
            return False
        if not repeats or recipe.form != "computed":
            return True
        # Stored, it would be written once, and read by each of its kernels.
        return repeats * sum(recipe.reads.values()) <= (repeats + 2) * value.type.bytes

    def _is_swept(self, op: Op, recipe: _Recipe) -> bool:
        """Whether one step of a stencil makes what the next reads several times over. Fusing those would multiply."""
        size = op.result.type.size
        if op.name not in ELEMENTWISE or self._demand.sliced[op.result] <= self._target.habits.fusion_sweeps * size:
            return False
        return sum(each.type.size for each in recipe.shifted) >= size / 2

    def _storing(self, op: Op, recipe: _Recipe) -> Task:
        """The task of a fusible op that is not fused."""
        if op.name in _GIVEN:
            return self._view(op, recipe.reads, ())
        if recipe.form == "stored" or (recipe.form == "transposed" and self._is_free(op.result, *recipe.reads)):
            return self._view(op, recipe.reads, recipe.reads)
        return self._kernel(op, recipe)

    def _alone(self, op: Op, reads: Reads) -> Task:
        """The task of an op that no user can compute by itself."""
        if op.name == BARRIER:
            return self._view(op, reads, op.operands)
        if op.name in CONTROL_FLOW:
            return Task("control", op, reads)
        if destination(op):
            is_moved = (op.operands[0] in self._hosted) != (op.result in self._hosted)
            return Task("transfer", op, reads) if is_moved else self._view(op, reads, op.operands)
        if op.name in COLLECTIVES and not sent_by(op):
            return self._view(op, reads, op.operands)
        if sent_by(op):
            task = Task("collective", op, reads, self._reordered_bytes(op))
        elif op.name in UPDATES:
            written = update_of(op).type.bytes
            reads = reads | {op.operands[0]: written if op.name == "stablehlo.scatter" else 0.0}
            task = Task("kernel", op, reads, sum(reads.values()) + written)
        else:
            touched = sum(reads.values()) + sum([value.type.bytes for value in op.results])
            touched += self._regrouped_bytes(op)
            flops = self._flops(op)
            task = Task("product" if flops else "kernel", op, reads, touched * passes_over_data(op))
            if flops:
                self._products.update(op.results)
        if op.name in UPDATES or op.name == "stablehlo.all_reduce":
            task.shares = dict(zip(op.results, op.operands))
        elif op.name == "stablehlo.custom_call" and task.kind == "collective":  # it fills its second operand
            task.shares = dict(zip(op.results, op.operands[1:]))
        return task

    def _flops(self, op: Op) -> float:
        is_light = op.name in _FUSIBLE or op.name in _REDUCTIONS  # which saves asking its rule
        return 0.0 if is_light else self._work.flops(op)

    def _only_products_read(self, value: Value) -> bool:
        return all(map(self._flops, self._demand.users(value)))

    def _is_free(self, transposed: Value, source: Value) -> bool:
        """A product reads and writes its matrices in either order."""
        if source in self._products:
            return True
        return transposed not in self._demand.returned and self._only_products_read(transposed)

    def _view(self, op: Op, reads: Reads, sources: Iterable[Value]) -> Task:
        task = Task("view", op, reads)
        task.shares = dict(zip(op.results, sources))
        for result, source in task.shares.items():
            if source in self._products:
                self._products.add(result)
        return task

    def _kernel(self, op: Op, recipe: _Recipe) -> Task:
        """Loops of one length that meet at a buffer, with nothing but loops between them, become one."""
        value = op.results[0]
        task = Task("kernel", op, recipe.reads, value.type.bytes)
        task.shifted = recipe.shifted
        seen = self._siblings[recipe.depth, value.type.size] if self._target.fusion else set()
        for source, size in recipe.reads.items():
            if source in seen:
                task.joined = True
            else:
                task.touched += size
                if source.type.size == value.type.size:
                    seen.add(source)
            if source.type is value.type and not task.shares and source not in recipe.shifted:
                task.shares = {value: source}
        seen.add(value)
        return task

    def _regrouped_bytes(self, op: Op) -> float:
        """A library's product takes one stride for its batch, so batch dimensions that lie apart take a copy.

        The kernel that makes an operand saves it, unless that only updates a buffer.
        """
        if op.name != "stablehlo.dot_general" or not self._target.habits.regroups_batches:
            return 0.0
        copied = 0.0
        for side, value in zip(("lhs", "rhs"), op.operands):
            while value in self._demand.aliases:
                value = self._demand.aliases[value]
            if value.op is None or value.op.name in UPDATES:
                batch = op.attrs.field("dot_dimension_numbers", f"{side}_batching_dimensions")
                long = [dim for dim, size in enumerate(value.shape) if size > 1]
                places = [place for place, dim in enumerate(long) if dim in batch]
                if places and places[-1] - places[0] >= len(places):
                    copied += 2 * value.type.bytes
        return copied

    def _reordered_bytes(self, op: Op) -> float:
        """A product on the large side saves the copy."""
        operand = op.operands[0]
        if not is_reordered(op, operand.shape) or operand in self._products:
            return 0.0
        is_read = op.name == "stablehlo.all_gather" and self._demand.users(op.result)
        if is_read and self._only_products_read(op.result):
            return 0.0
        return 2.0 * max(operand.type.bytes, op.result.type.bytes)
