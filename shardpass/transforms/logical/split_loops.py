"""Lets each device run its own trips of a loop that steps along a split dimension.

    %sum = while %i < 64 { %sum += f(dynamic_slice %x, %i) }         // %x is split four ways
    =>
    %term = while %i < 16 { %term += f(dynamic_slice %tile, %i) }    // per device
    %sum = %initial + all_reduce %term

State is handed on: all devices run their trips and pass their last state to the next, until each has started from the
right one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from shardpass.analysis.loops import Carried
from shardpass.graph.ops import Block, Op, Value, captures, uses
from shardpass.placement.layout import count, tile_size
from shardpass.transforms.logical.loop_roles import SLICE, Roles, SteppingLoop, Stride
from shardpass.transforms.logical.rebuilding import Edits, Rebuilder, Solution, blocks_of, replacing

Held = dict[Carried, Value]  # one device's own value for some of those that the loop carries


def split_loops(body: Block, solution: Solution) -> Edits:
    proposal: Edits = {}
    may_add_loop = solution.context.target.capabilities.may_add("while")  # state is handed on in one
    for block in blocks_of(body):
        loops = [loop for op in block.ops if (loop := SteppingLoop.of(op, solution))]
        # A backward pass reads what the forward one stacked, and propagation does not carry a split that far.
        axes_by_trips = {loop.trips: axes for loop in loops if (axes := loop.split_axes())}
        builds = {}
        for loop in loops:
            roles = loop.roles(loop.split_axes() or axes_by_trips.get(loop.trips, ()))
            if roles and (may_add_loop or not roles.states):
                builds[loop.op] = _Splitter(loop, roles).build
        if builds:
            proposal[block] = replacing(block, builds)
    return proposal


class _Surroundings(NamedTuple):
    """What a device's trips read: whole values from outside, its part of what each slice reads, and its coordinate."""

    whole: dict[Value, Value]
    parts: dict[Op, Value]
    shard: Value


class _Splitter(NamedTuple):
    loop: SteppingLoop
    roles: Roles

    def build(self, b: Rebuilder) -> None:
        roles = self.roles
        b.loc = self.loop.op.loc
        whole = {value: b.enter(b.values[value], roles.axes) for value in captures(self.loop.body)}
        whole |= {each.argument: b.enter(b.values[each.initial], roles.axes) for each in roles.invariants}
        parts = {
            op: self._own_part(b, op.operands[0], stride)
            for op, stride in roles.strides.items()
            if op.operands[0] not in self.loop.body.arguments
        }
        states = {each: b.enter(b.values[each.initial], roles.axes) for each in roles.states}
        around = _Surroundings(whole, parts, b.shard(roles.axes))

        held = self._handed_on(b, states, around) if states else {}
        held |= {each: self._own_part(b, each.initial, stride) for each, stride in roles.stacks.items()}
        with b.per_device(roles.axes):
            for each, combiner in roles.sums.items():
                held[each] = b.constant(each.initial.type.identity(combiner) or 0, each.initial.type)
        ends = self._own_trips(b, held, around)
        for each in self.loop.carried:
            b.values[each.result] = self._result(b, each, ends)

    def _own_part(self, b: Rebuilder, value: Value, stride: Stride) -> Value:
        idle_trips = -self.loop.trips % count(self.roles.axes)
        padded = b.pad(b.values[value], {stride.dim: (0, idle_trips * stride.width, 0)})
        return b.enter(padded, self.roles.axes, stride.dim)

    def _handed_on(self, b: Rebuilder, initial: Held, around: _Surroundings) -> Held:
        """The state from which this device's trips start. Each round makes that right on one more device."""
        axes, backwards = self.roles.axes, self.roles.backwards
        shards = count(axes)

        def received(b: Rebuilder, stacks: Sequence[Value]) -> Held:
            arrived = [b.enter(stack, axes, 0) for stack in stacks]
            with b.per_device(axes):
                is_first = b.compare("EQ", around.shard, shards - 1 if backwards else 0)
                pairs = zip(initial.items(), arrived)
                return {each: b.select(is_first, own, b.reshape(value, own.shape)) for (each, own), value in pairs}

        def one_round(b: Rebuilder, _: Value, *stacks: Value) -> list[Value]:
            ends = self._own_trips(b, received(b, stacks), around).values()
            by_one = (-1, 1, 0) if backwards else (1, -1, 0)
            return [b.pad(self._stacked(b, end), {0: by_one}) for end in ends]

        blanks = [b.constant(0, own.type.with_shape((shards, *own.shape))) for own in initial.values()]
        return received(b, b.repeat(shards - 1, blanks, one_round))

    def _stacked(self, b: Rebuilder, state: Value) -> Value:
        with b.per_device(self.roles.axes):
            return b.leave(b.reshape(state, (1, *state.shape)), self.roles.axes, 0)

    def _result(self, b: Rebuilder, carried: Carried, ends: Held) -> Value:
        roles, type = self.roles, carried.result.type
        if counter := self.loop.counters.get(carried):
            return b.constant(counter.after(self.loop.trips), type)
        if stride := roles.stacks.get(carried):
            return b.slice(b.leave(ends[carried], roles.axes, stride.dim), {stride.dim: range(type.shape[stride.dim])})
        if combiner := roles.sums.get(carried):
            return b.binary(combiner, b.values[carried.initial], b.leave_as_term(ends[carried], roles.axes, combiner))
        if carried in roles.states:
            last = 0 if roles.backwards else count(roles.axes) - 1
            return b.reshape(b.slice(self._stacked(b, ends[carried]), {0: range(last, last + 1)}), type.shape)
        return b.values[carried.initial]

    def _own_trips(self, b: Rebuilder, held: Held, around: _Surroundings) -> Held:
        """The loop over a device's trips. It carries only the `held` values."""
        loop, roles = self.loop, self.roles
        trips = tile_size(loop.trips, roles.axes)

        def trip(b: Rebuilder, step: Value, *arguments: Value) -> list[Value]:
            # Where the trip's window lies, in the tile and in the whole dimension, and its number in the original.
            place = b.binary("subtract", b.constant(trips - 1), step) if roles.backwards else step
            position = b.binary("add", b.binary("multiply", around.shard, trips), place)
            number = b.binary("subtract", b.constant(loop.trips - 1), position) if roles.backwards else position
            values = around.whole | {each.argument: value for each, value in zip(held, arguments)}
            for each, counter in loop.counters.items():
                advanced = b.binary("multiply", b.convert(number, each.argument.type.element), counter.step)
                values[each.argument] = b.binary("add", advanced, counter.start)
            for op in loop.body.ops:
                if all(value in values for value in uses(op)):
                    self._copy(b, op, values, place, around)
            yielded = [values[each.yielded] for each in held]
            if not loop.trips % count(roles.axes):
                return yielded
            is_real = b.compare("LT", position, loop.trips)
            every = zip(held, yielded, arguments)
            return [new if each in roles.stacks else b.select(is_real, new, old) for each, new, old in every]

        with b.per_device(roles.axes):
            return dict(zip(held, b.repeat(trips, list(held.values()), trip)))

    def _copy(self, b: Rebuilder, op: Op, values: dict[Value, Value], place: Value, around: _Surroundings) -> None:
        """A window that steps along the split dimension now does so within the device's part."""
        stride = self.roles.strides.get(op)
        if stride is None:
            b.copy(op, values)
            return
        operands = [values[value] for value in op.operands]
        operands[0] = around.parts.get(op, operands[0])
        start = stride.dim - operands[0].type.rank  # the starts come last
        operands[start] = b.convert(b.binary("multiply", place, stride.width), operands[start].type.element)
        type = op.result.type if op.name == SLICE else operands[0].type
        (values[op.result],) = b.emit(op.name, operands, [type], op.attrs)
