"""Lets each device leave a loop over independent items when its own items are done.

    while any(busy(%x)) { %x = select busy(%x), step(%x), %x }    // %x is split; an all_reduce on each trip
    =>
    while any(busy(%tile)) { ... }                                // per device

That is exact if a trip changes nothing of items that are done, so that they also stay done.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from shardpass.analysis.constants import combiner_of, splat_of
from shardpass.analysis.loops import Carried, carried_by, induction_of
from shardpass.analysis.sameness import Sameness, behind_views
from shardpass.analysis.uses import Uses, dependents
from shardpass.graph.ops import WHILE, Block, Op, Value, walk
from shardpass.placement.layout import Axes, Layout, count
from shardpass.transforms.batches import IndependentCut, batch_with, closed_block
from shardpass.transforms.logical.rebuilding import Edits, Rebuilder, Solution, blocks_of, can_be_manual, replacing
from shardpass.transforms.part_copier import on_parts
from shardpass.transforms.parts import Parts

_SPREADING = ("stablehlo.broadcast_in_dim", "stablehlo.reshape", "stablehlo.transpose")
# For each combiner of booleans, the outcome that shows what all operands are.
_UNANIMOUS = {"or": False, "maximum": False, "and": True, "minimum": True}


def stop_on_own_items(body: Block, solution: Solution) -> Edits:
    edits: Edits = {}
    for block in blocks_of(body):
        loops = (op for op in block.ops if op.name == WHILE and not op.manual)
        builds = {op: partial(_build, op, local) for op in loops if (local := _per_device(op, solution))}
        edits |= {block: replacing(block, builds)} if builds else {}
    return edits


class _Ending:
    """What holds for every item once a loop's condition fails on their account. `votes` reduce over the items."""

    def __init__(self, loop: Op) -> None:
        self.votes: list[Op] = []
        self._carried, self._condition = carried_by(loop), loop.regions[0]
        self._same = Sameness((each.tested, each.argument) for each in self._carried)
        self._of_items = dependents(self._condition.ops, (v for v in self._condition.arguments if v.shape))
        self._facts = list(self._implied(self._condition.results[0], False))
        self.changing = [each for each in self._carried if self.votes and not self._stays(each)]

    @property
    def is_final(self) -> bool:
        """Whether further trips change only counters, on which the items have no bearing."""
        counts = Uses(self._condition).counts
        moving = dependents(self._condition.ops, (each.tested for each in self.changing))
        are_votes_fixed = all(vote.result not in moving and counts[vote.result] == 1 for vote in self.votes)
        return bool(self.votes) and are_votes_fixed and all(map(induction_of, self.changing))

    def _implied(self, value: Value, truth: bool) -> Iterator[tuple[Value, bool]]:
        yield value, truth
        if (op := value.op) is None or op not in self._condition.ops:
            return
        name, is_decision = op.name.removeprefix("stablehlo."), not value.shape
        if name == "not":
            yield from self._implied(op.operands[0], not truth)
        elif name == "reduce" and is_decision and _UNANIMOUS.get(combiner_of(op.regions[0]) or "") == truth:
            self.votes.append(op)
            yield from self._implied(op.operands[0], truth)
        elif _UNANIMOUS.get(name) == truth:
            yield from (fact for operand in op.operands for fact in self._implied(operand, truth))
        elif name in _UNANIMOUS and is_decision:  # the other operand, such as a limit on the trips, ends all alike
            own = [operand for operand in op.operands if operand in self._of_items]
            yield from self._implied(own[0], truth) if len(own) == 1 else ()

    def _truth(self, value: Value) -> bool | None:
        """Of all elements of a value of the body, in a trip after the ending."""
        stated = next((truth for fact, truth in self._facts if fact.shape and self._same(fact, value)), None)
        if stated is not None or (op := value.op) is None or not value.type.is_bool:
            return stated
        name = op.name.removeprefix("stablehlo.")
        if op.name in _SPREADING or name == "not":
            inner = self._truth(op.operands[0])
            return None if inner is None else inner ^ (name == "not")
        if name in _UNANIMOUS:
            found, whole = set(map(self._truth, op.operands)), _UNANIMOUS[name]
            return not whole if (not whole) in found else whole if found == {whole} else None
        return None if (number := splat_of(value)) is None else bool(number)

    def _stays(self, carried: Carried) -> bool:
        value = carried.yielded
        while (op := value.op) and op.name == "stablehlo.select" and (truth := self._truth(op.operands[0])) is not None:
            value = op.operands[2 - truth]
        if behind_views(value) is carried.argument:
            return True
        return (
            value.type.is_bool and (truth := self._truth(value)) is not None and truth == self._truth(carried.argument)
        )


class _Local(NamedTuple):
    """A loop on tiles. It reads the `inputs`, and the `layouts` are theirs and then its results'."""

    block: Block
    inputs: list[Value]
    layouts: list[Layout]
    axes: Axes
    counters: list[int]


def _per_device(loop: Op, solution: Solution) -> _Local | None:
    if not (ending := _Ending(loop)).is_final:
        return None
    items, (block, inputs) = ending.votes[0].operands[0], closed_block([loop], loop.results)
    counters = [carried_by(loop).index(each) for each in ending.changing]
    if any((counter := induction_of(each)) is None or counter.step <= 0 for each in ending.changing):
        return None
    layouts = [Layout.replicated(value.type.rank) for value in (*inputs, *loop.results)]
    every: Axes = ()
    for dim, axes in enumerate(solution.layout(items).dims):
        if not axes:
            continue
        if not can_be_manual(loop, axes) or (cut := _cut(block, dim, count(axes), solution)) is None:
            return None
        dims = [cut.batch.dims.get(value) for value in (*block.arguments, *block.results)]
        layouts = [
            old if d is None else old.with_dim(d, axes) for old, d in zip(layouts, dims) if d is None or not old.dims[d]
        ]
        if len(layouts) < len(dims):  # two dimensions of the items are one of some value
            return None
        block, every = on_parts(block, cut, dims[len(inputs) :]), every + axes
    return _Local(block, inputs, layouts, every, counters) if every else None


def _cut(block: Block, dim: int, parts: int, solution: Solution) -> IndependentCut | None:
    """Along a dimension of the items. Loops within may also end early, unless their counters are read."""
    outermost, read, votes = block.ops[-1], Uses(block).counts, list[Op]()
    for loop in (op for op in walk(block) if op.name == WHILE):
        ending = _Ending(loop)
        if ending.is_final and (loop is outermost or not any(read[each.result] for each in ending.changing)):
            votes += ending.votes
    own = [vote for vote in votes if vote in outermost.regions[0].ops]
    batch = batch_with(block, solution.rule, (own[0].operands[0], dim)) if own else None
    return IndependentCut.of(block, batch, Parts(parts, True, are_global=True), solution.rule, votes) if batch else None


def _build(loop: Op, local: _Local, b: Rebuilder) -> None:
    """A counter ends where it does on the device that ran longest."""
    b.loc = loop.loc
    tiles = [b.enter_tile(b.values[value], local.axes, layout) for value, layout in zip(local.inputs, local.layouts)]
    with b.per_device(local.axes):
        ends = b.copy_block(local.block, tiles)
    for place, (old, end, layout) in enumerate(zip(loop.results, ends, local.layouts[len(tiles) :])):
        is_counter = place in local.counters
        b.values[old] = (
            b.leave_as_term(end, local.axes, "maximum") if is_counter else b.leave_tile(end, local.axes, layout)
        )
