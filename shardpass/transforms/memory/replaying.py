"""Makes values again where they are needed, or fetches them from the host, in place of keeping them on the device.

    %h = tanh %a; ...; %g = multiply %h, %dy
    =>
    %h = tanh %a; ...; %a2, %dy2 = optimization_barrier %a, %dy; %g = multiply (tanh %a2), %dy2

The barrier keeps a back end from merging the copy with its original, and from running it early. Across two loops none
is needed: the backward loop computes a row from what is still stacked, and the forward loop no longer stacks that row.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from shardpass.analysis.loops import Carried
from shardpass.analysis.memory_spaces import DEVICE, HOST, move_to
from shardpass.graph.builder import Builder
from shardpass.graph.cloning import Values, clone, clone_op
from shardpass.graph.editing import substitute
from shardpass.graph.ops import (
    BARRIER,
    CONSTRAINT,
    CONTROL_FLOW,
    Block,
    Op,
    Value,
    blocks,
    remove_dead_ops,
    type_of,
    uses,
    walk,
)
from shardpass.transforms.memory.stretches import Stretch, Tape

_RESHAPES = ("stablehlo.reshape", "stablehlo.broadcast_in_dim")
_VIEWS = (*_RESHAPES, "stablehlo.transpose", "stablehlo.convert")


class Keeping(NamedTuple):
    """The ops of a stretch that run `again`, and those of its stored values that wait on the host."""

    again: set[Op]
    hosted: frozenset[Value] = frozenset()


def replayed(body: Block, choices: Mapping[Stretch, Keeping]) -> Block:
    """A copy that keeps only what the choices leave."""
    values: Values = {}
    copy = clone(body, values)
    twins, places = dict(zip(walk(body), walk(copy))), dict(zip(blocks(body), blocks(copy)))
    homes = {op: block for block in places.values() for op in block.ops}
    # Positions in a block are read before any tape adds ops to it, and a tape reads its rows before they are renamed.
    ordered = sorted(choices.items(), key=lambda item: item[0].tape is None)
    firsts = {each: twins[each.block.ops[each.pivot]] for each in choices if each.pivot < len(each.block.ops)}
    for stretch, (again, hosted) in ordered:
        if again or hosted:
            own = Keeping({twins[op] for op in again}, frozenset(map(values.__getitem__, hosted)))
            if tape := stretch.tape:
                stored = [values[value] for value in stretch.stored(again)]
                _across_loops(_twin(tape, twins, values), homes[twins[tape.forward]], own, stored)
            elif stretch in firsts:
                segments = {twins[op]: number for op, number in stretch.segments.items()}
                _Straight(places[stretch.block], own, segments).rewrite(firsts[stretch])
    remove_dead_ops(copy)
    return copy


def _twin(tape: Tape, twins: Mapping[Op, Op], values: Values) -> Tape:
    stacks = [
        each._replace(
            carried=Carried(*map(values.__getitem__, each.carried)),
            row=values.get(each.row, each.row),
            reads=[twins[op] for op in each.reads],
        )
        for each in tape.stacks
    ]
    return Tape(twins[tape.forward], twins[tape.backward], values[tape.written], values[tape.read], stacks)


def moved(b: Builder, value: Value, kind: str) -> Value:
    return b.emit("stablehlo.custom_call", [value], [value.type], move_to(kind))[0]


class _Lazily:
    """Builds a block's new ops. Those that are put off are made just before their first reader."""

    def __init__(self, hinted: Iterable[Op]) -> None:
        self.b, self.latest = Builder(), dict[Value, Value]()
        self.put_off: dict[Value, Op | Callable[[], Value]] = {}
        self._hints: dict[Value, list[Op]] = defaultdict(list)
        for op in hinted:
            if op.name == CONSTRAINT and not op.results:
                self._hints[op.operands[0]].append(op)

    def add(self, op: Op) -> None:
        is_view = op.name in _VIEWS or (op.name == CONSTRAINT and op.results)
        if is_view and op.operands[0] in self.put_off:
            self.put_off[op.result] = op
        elif op.results or op.name != CONSTRAINT or op.operands[0] not in self.put_off:
            self.obtain(uses(op))
            op.operands = [self._now(value) for value in op.operands]
            for region in op.regions if op.name in CONTROL_FLOW else ():
                substitute(region, {value: self._now(value) for value in self.latest})
            self.b.ops.append(op)

    def obtain(self, wanted: Iterable[Value]) -> None:
        pending = [value for value in wanted if value in self.put_off][::-1]
        while pending:
            source = self.put_off.get(value := pending[-1])
            if isinstance(source, Op) and (missing := [each for each in uses(source) if each in self.put_off]):
                pending += missing[::-1]
                continue
            pending.pop()
            if isinstance(source, Op):
                self._repeat(source)
            elif source is not None:
                del self.put_off[value]
                self.latest[value] = source()

    def _now(self, value: Value) -> Value:
        while value in self.latest:
            value = self.latest[value]
        return value

    def _repeat(self, op: Op) -> None:
        self.before_repeating(op)
        made = clone_op(op, {value: self._now(value) for value in uses(op)})
        results, inner = made.results, made.operands[0].op if made.operands else None
        if made.name in _RESHAPES and inner and inner.name in _RESHAPES and _undoes(made, inner):
            results = [inner.operands[0]]
        else:
            self.b.ops.append(made)
        for old, new in zip(op.results, results):
            self.put_off.pop(old, None)
            self.latest[old] = new
            self.b.ops += [clone_op(hint, {old: new}) for hint in self._hints[old]]

    def before_repeating(self, op: Op) -> None:
        pass

    def finish(self, block: Block) -> None:
        self.obtain(block.results)
        block.ops, block.results = self.b.ops, list(map(self._now, block.results))


def _undoes(outer: Op, inner: Op) -> bool:
    source, order = inner.operands[0].type, inner.attrs.ints("broadcast_dimensions")
    is_plain = inner.result.type.size == source.size and list(order) == sorted(order)
    return outer.name == _RESHAPES[0] and outer.result.type is source and is_plain


class _Straight(_Lazily):
    def __init__(self, block: Block, keeping: Keeping, segments: Mapping[Op, int]) -> None:
        super().__init__(block.ops)
        self._block, self._keeping, self._segments = block, keeping, segments
        self._members: dict[int, list[Op]] = defaultdict(list)
        for op in filter(keeping.again.__contains__, block.ops):
            self._members[segments[op]].append(op)
        self._order = {value: index for index, op in enumerate(block.ops) for value in op.results}
        self._trigger: list[Value] = []

    def rewrite(self, first: Op) -> None:
        ops, pivot = self._block.ops, self._block.ops.index(first)
        for op in ops[:pivot]:
            self.b.ops.append(op)
            self.b.loc = op.loc
            for value in op.results:
                if op in self._keeping.again:
                    self.put_off[value] = op
                elif value in self._keeping.hosted:
                    self.put_off[value] = self._fetching(moved(self.b, value, HOST))
        depths: dict[Value, int] = {}  # ops since the pivot; the deepest operand is the latest to be ready
        for op in ops[pivot:]:
            late = [value for value in uses(op) if value in depths and not value.type.opaque]
            self._trigger = sorted(late, key=depths.__getitem__)[-1:] or self._trigger
            self.b.loc = op.loc
            self.add(op)
            if self.put_off.keys().isdisjoint(op.results) and op.operands:
                depths.update(dict.fromkeys(op.results, 1 + max(map(depths.__getitem__, late), default=0)))
        self.finish(self._block)

    def _fetching(self, on_host: Value) -> Callable[[], Value]:
        return lambda: moved(self.b, on_host, DEVICE)

    def before_repeating(self, op: Op) -> None:
        """One barrier serves a segment. Of each op it takes only the newest operand, so weights may come early."""
        fresh: set[Value] = set()
        held: list[Value] = []
        for member in self._members.pop(self._segments[op], ()) if op in self._keeping.again else ():
            if fresh.isdisjoint(read := uses(member)) and read:
                held.append(max(read, key=lambda value: (value.type.size > 1, self._order.get(value, -1))))
                fresh.add(held[-1])
            fresh.update(member.results)
        if held:
            self.obtain(held)
            current = list(dict.fromkeys(map(self._now, (*held, *self._trigger))))
            self.latest.update(zip(current, self.b.emit(BARRIER, current, map(type_of, current))))


def _across_loops(tape: Tape, block: Block, keeping: Keeping, stored: Collection[Value]) -> None:
    forward, backward, trips = tape.forward, tape.backward.regions[1], tape.stacks[0].carried.result.shape[0]
    condition, body = forward.regions
    old = {stack.carried.result for stack in tape.stacks}
    kept = [place for place, value in enumerate(forward.results) if value not in old]
    carried = [[side[place] for place in kept] for side in _sides(forward)]
    updates = {stack.carried.yielded.op for stack in tape.stacks}
    rows = {stack.row for stack in tape.stacks}
    outside, inside, lazily = Builder(), Builder(), _Lazily((*body.ops, *backward.ops))
    outside.loc = forward.loc

    def stacked(value: Value) -> Callable[[], Value]:
        inside.loc = loc = value.op.loc if value.op else forward.loc
        row = value if value in rows else inside.reshape(value, (1, *value.shape))
        is_hosted, type = value in keeping.hosted, row.type.with_dim(0, trips)
        argument, result = Value(type), Value(type, forward)
        written = inside.dynamic_update_slice(
            argument, moved(inside, row, HOST) if is_hosted else row, {0: tape.written}
        )
        for side, new in zip(carried, (outside.constant(0, type), Value(type), argument, written, result)):
            side.append(new)

        def read() -> Value:
            b = lazily.b
            b.loc = loc
            own = b.dynamic_slice(result, {0: tape.read}, row.shape)
            return b.reshape(moved(b, own, DEVICE) if is_hosted else own, value.shape)

        return read

    def index() -> Value:
        lazily.b.loc = forward.loc
        return lazily.b.convert(lazily.b.clamp(0, tape.read, trips - 1), tape.written.type.element)

    lazily.put_off |= {value: stacked(value) for value in stored}
    lazily.put_off |= {value: op for op in keeping.again for value in op.results}
    if tape.written in {*body.arguments, *(value for op in body.ops for value in op.results)}:
        lazily.put_off[tape.written] = index
    reads = {op: stack.row for stack in tape.stacks for op in stack.reads}
    for op in backward.ops:
        if op in reads:
            lazily.put_off[op.result] = _alias(lazily, reads[op])
        else:
            lazily.add(op)
    lazily.finish(backward)
    forward.operands, condition.arguments, body.arguments, body.results, forward.results = carried
    body.ops = [op for op in body.ops if op not in updates] + inside.ops
    place = block.ops.index(forward)
    block.ops[place:place] = outside.ops


def _alias(lazily: _Lazily, row: Value) -> Callable[[], Value]:
    def obtained() -> Value:
        lazily.obtain([row])
        return row

    return obtained


def _sides(loop: Op) -> tuple[Sequence[Value], ...]:
    condition, body = loop.regions
    return loop.operands, condition.arguments, body.arguments, body.results, loop.results
