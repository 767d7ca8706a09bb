"""Cuts a chain of products and collectives into independent parts, so that one computes while another communicates.

    %y = dot (all_reduce (dot %x, %v)), %w
    =>
    %h0 = all_reduce (dot %x[:n], %v); %h1 = all_reduce (dot %x[n:], %v)
    %y = concatenate (dot %h0, %w), (dot %h1, %w)

A dimension of a collective that kernels wait for is followed through the factors of the ops around it, and through
loops. Every op that it reaches runs once for each part. Where it ends, parts are sliced out or joined again.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence

from shardpass.analysis.loops import passed_values
from shardpass.cost.rehearsal import Rehearsal, staggered
from shardpass.cost.simulation import Simulation
from shardpass.graph.builder import Builder
from shardpass.graph.cloning import clone_op
from shardpass.graph.ops import (
    BARRIER,
    BRANCHES,
    CALL,
    COLLECTIVES,
    CONTROL_FLOW,
    WHILE,
    Block,
    Op,
    Value,
    is_pure,
    type_of,
    uses,
    walk,
)
from shardpass.transforms.device.waiting import promise, same_shapes, waited_for
from shardpass.transforms.parts import Division, Parts, parts_for
from shardpass.transforms.proposal import Proposal, Proposals

# Two parts hide as much as they can of a long chain, with the fewest launches and the largest products.
_PARTS = 2
# Dimensions that are tried in one function. Each try goes through all of it.
_MAX_TRIES = 4
# A share of the step. It doubles the code and makes products smaller, which the simulation does not charge for.
_LEAST_GAIN = 0.01
# A share of the step. A cut frees the schedule of all around it, so it may gain several times what it promises.
_LEAST_PROMISE = 0.002
# A share of the step. What still waits after a cut is scattered, and a second cut hides too little of less than this.
_LEAST_LEFT = 0.025
# The share of the ops in the parts of one cut that the next may cut again.
_RECUT = 0.5

Dimension = tuple[Value, int]


def split_chains(step: Simulation) -> Proposals[Simulation]:
    parts = parts_for(step.simulator, _PARTS)
    tried: set[Hashable] = set()
    cuts = _cuts(step, parts, tried, set())
    for _ in range(_MAX_TRIES):
        if (cut := next(cuts, None)) is None:
            return
        if promise(step, cut.divisions, _PARTS - 1) < _LEAST_PROMISE or not _does_well_in_rehearsal(step, cut):
            continue
        rebuilder = _Rebuilder(cut, parts, step.body)
        candidate = step.with_body(rebuilder.block(step.body))
        what = f"split the chain around {cut.collective.title} into {_PARTS} parts that overlap"
        step = yield Proposal(candidate, what, cut.collective.loc, _LEAST_GAIN)
        if step is candidate:
            if step.exposed_seconds < _LEAST_LEFT * step.seconds:
                return
            # The parts are not cut again: that would double the launches once more, for half the gain.
            tried.update(_halves(step.body, cut))
            cuts = _cuts(step, parts, tried, rebuilder.leading | rebuilder.trailing)


def _does_well_in_rehearsal(step: Simulation, cut: _Cut) -> bool:
    """Of 115 cuts in real models, this dropped half, and 4 of the 48 that gained: those changed what is fused."""
    if step.target.overlap != "scheduler":  # the new order of the ops counts then, which only the code shows
        return True
    foretold = Rehearsal(step.simulator, cut.divisions.keys() | cut.barriers, cut.dims, _PARTS).of(step.timeline)
    spared = step.target.habits.schedule_doubt * (step.exposed_seconds - foretold.exposed)
    return step.seconds - foretold.seconds + spared > 0


def _cuts(step: Simulation, parts: Parts, tried: set[Hashable], halves: set[Op]) -> Iterator[_Cut]:
    """Along each dimension of the collectives that are waited for. Those that it looks at are entered in `tried`."""
    if step.target.overlap == "none" or step.exposed_seconds <= _LEAST_GAIN * step.seconds:
        return
    if not (waits := waited_for(step)) or step.hosted:
        return
    ways = _Ways(step.body)
    seen: set[Dimension] = set()
    for group in waits:
        op = group[0]
        for dim in range(op.result.type.rank):
            if (same_shapes(op), dim) in tried or (op.result, dim) in seen or not parts.division(op, -1, dim):
                continue
            cut = _Cut(ways, parts, group, dim)
            seen.update(cut.dims.items())
            tried.add((same_shapes(op), dim))
            if len(halves.intersection(cut.divisions)) <= _RECUT * len(halves):
                yield cut


def _halves(body: Block, cut: _Cut) -> list[Hashable]:
    reasons = {op.traffic for op in cut.divisions if op.traffic}
    halves = (op for op in walk(body) if op.traffic in reasons)
    return [(same_shapes(op), dim) for op in halves for dim in range(op.result.type.rank)]


class _Ways:
    """For each value, the ops that make or read it, and the values that control flow passes it on as."""

    def __init__(self, body: Block) -> None:
        self.ops: dict[Value, list[Op]] = defaultdict(list)
        self.ties: dict[Value, list[Value]] = defaultdict(list)
        self.barriers: list[Op] = []
        self._add(body)

    def _add(self, block: Block) -> None:
        for op in block.ops:
            if op.name in CONTROL_FLOW and op.name != CALL:  # a callee stays whole
                for region in op.regions:
                    self._add(region)
            if op.name in (WHILE, BARRIER):
                self.barriers += [op] * (op.name == BARRIER)
                for given, made in passed_values(op):
                    for value in (*made, *given):
                        self.ties[value] += (*made, *given)
            elif op.name not in CONTROL_FLOW:
                for value in (*op.operands, *op.results):
                    self.ops[value].append(op)


class _Cut:
    """The dimension that each value is cut in, and how each op runs in parts. The nearest seed wins a conflict."""

    def __init__(self, ways: _Ways, parts: Parts, collectives: Sequence[Op], along: int) -> None:
        self.collective = collectives[0]
        seeds = [(each.result, along) for each in collectives]
        self.dims: dict[Value, int] = dict(seeds)
        self.divisions: dict[Op, Division] = {}
        queue = deque(seeds)
        while queue:
            value, dim = queue.popleft()
            reached: list[tuple[Value, int | None]] = [(other, dim) for other in ways.ties.get(value, ())]
            for op in itertools.filterfalse(self.divisions.__contains__, ways.ops.get(value, ())):
                values = (*op.operands, *op.results)
                if division := parts.division(op, values.index(value), dim):
                    self.divisions[op] = division
                    reached += zip(values, division.dims)
            for other, own in reached:
                if own is not None and other not in self.dims:
                    self.dims[other] = own
                    queue.append((other, own))
        # Each part gets a barrier of its own, or one would hold them all back together.
        self.barriers = {op for op in ways.barriers if all(map(self.dims.__contains__, op.results))}


class _Rebuilder:
    """Each value that is cut gets its parts where it is made, and is joined there if something may read it whole."""

    def __init__(self, cut: _Cut, parts: Parts, body: Block) -> None:
        self._cut, self._count = cut, parts.count
        self._read_whole = set(body.results)
        for op in walk(body):
            if division := cut.divisions.get(op):
                for value, dim in zip(op.operands, division.dims):
                    if dim is None or dim != cut.dims[value]:
                        self._read_whole.add(value)
            else:
                self._read_whole.update(op.operands)
                for region in op.regions:
                    self._read_whole.update(region.results)
        self._number = functools.cache(Builder.constant)
        self._whole: dict[Value, Value] = {}
        self.leading: set[Op] = set()  # the ops of the first part
        self.trailing: set[Op] = set()
        self._parts: dict[Dimension, list[Value]] = {}

    def block(self, block: Block, carried: Sequence[int | None] = (), returns: Sequence[int | None] = ()) -> Block:
        """`carried` and `returns` say in which dimensions the arguments and the results are passed as parts."""
        b, carried = Builder(), carried or [None] * len(block.arguments)
        arguments, b.loc = self._stand_ins(block.arguments, carried), self._cut.collective.loc
        self._enter(b, block.arguments, carried, arguments)
        for op in block.ops:
            b.loc = op.loc
            if division := self._cut.divisions.get(op):
                self._divide(b, op, division)
            elif op.name in (WHILE, BARRIER):
                self._pass_on(b, op)
            else:
                b.ops.append(made := self._branches(op) if op.name in BRANCHES else clone_op(op, self._whole))
                if op.name in BRANCHES or not self._cut.dims.keys().isdisjoint(op.results):
                    self._enter(b, op.results, [None] * len(op.results), made.results)
        results = self._passed(b, block.results, returns or [None] * len(block.results))
        turns = (
            (op, uses(op), op.results, is_pure(op), op in self.trailing, op.name in COLLECTIVES and op in self.leading)
            for op in b.ops
        )
        return Block(arguments, staggered(turns), results, block.terminator)

    def _stand_ins(self, values: Sequence[Value], dims: Sequence[int | None]) -> list[Value]:
        found = []
        for value, dim in zip(values, dims):
            type = value.type if dim is None else value.type.with_dim(dim, value.shape[dim] // self._count)
            found += [Value(type) for _ in range(1 if dim is None else self._count)]
        return found

    def _enter(self, b: Builder, values: Sequence[Value], dims: Sequence[int | None], made: Sequence[Value]) -> None:
        """`made` has each of the values, whole or in parts."""
        rest = iter(made)
        for value, dim in zip(values, dims):
            if dim is None:
                self._whole[value] = next(rest)
            else:
                self._parts[value, dim] = [next(rest) for _ in range(self._count)]
                if value in self._read_whole or dim != self._cut.dims.get(value):
                    self._whole[value] = b.concatenate(self._parts[value, dim], dim)
            if (own := self._cut.dims.get(value)) is not None:
                self._parts[value, own] = self._in_parts(b, value, own)

    def _in_parts(self, b: Builder, value: Value, dim: int) -> list[Value]:
        if parts := self._parts.get((value, dim)):
            return parts
        size = value.shape[dim] // self._count
        return [b.slice(self._whole[value], {dim: range(i * size, (i + 1) * size)}) for i in range(self._count)]

    def _passed(self, b: Builder, values: Sequence[Value], dims: Sequence[int | None]) -> list[Value]:
        forms = ([self._whole[v]] if dim is None else self._in_parts(b, v, dim) for v, dim in zip(values, dims))
        return [each for form in forms for each in form]

    def _branches(self, op: Op) -> Op:
        """They may read parts, and return whole values."""
        operands, regions = [self._whole[value] for value in op.operands], tuple(map(self.block, op.regions))
        return Op(op.name, operands, map(type_of, op.results), op.attrs, regions, op.loc, op.manual)

    def _pass_on(self, b: Builder, op: Op) -> None:
        dims = [self._cut.dims.get(value) for value in op.results]
        regions = tuple(self.block(region, dims, dims if i else ()) for i, region in enumerate(op.regions))
        if op in self._cut.barriers:
            rows = zip(*(self._in_parts(b, value, dim) for value, dim in zip(op.operands, dims) if dim is not None))
            held = [b.emit(BARRIER, row, map(type_of, row), op.attrs) for row in rows]
            self._enter(b, op.results, dims, [each for column in zip(*held) for each in column])
            return
        operands = self._passed(b, op.operands, dims)
        b.ops.append(made := Op(op.name, operands, map(type_of, operands), op.attrs, regions, op.loc, op.manual))
        self._enter(b, op.results, dims, made.results)

    def _divide(self, b: Builder, op: Op, division: Division) -> None:
        rule, dims, given = division.rule, division.dims, len(op.operands)
        columns = [
            [self._whole[value]] * self._count if dim is None else self._in_parts(b, value, dim)
            for value, dim in zip(op.operands, dims)
        ]
        made: list[list[Value]] = []
        sums, chained = None in dims[given:], False
        for number in range(self._count):
            operands, first = [column[number] for column in columns], len(b.ops)
            for port in rule.accumulates if sums and number else ():  # what the op adds to counts once
                type = operands[port].type
                chained = bool(type.rank)
                operands[port] = made[-1][0] if chained else b.constant(type.identity(rule.combiner) or -0.0, type)
            made.append(division.part(b, operands, self._number(b, number)))
            for each in b.ops[first:]:
                if each.operands:
                    (self.trailing if number else self.leading).add(each)
                if op.name in COLLECTIVES:
                    each.traffic = op.traffic if each.name == op.name else None
        results: list[Value] = []
        for column, dim in zip(zip(*made), dims[given:]):
            total = column[-1]
            for term in column[:-1] if dim is None and not chained else ():
                total = b.binary(rule.combiner, term, total)
            results += [total] if dim is None else column
        self._enter(b, op.results, dims[given:], results)
