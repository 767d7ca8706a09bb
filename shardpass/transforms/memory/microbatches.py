"""Runs most of a program in a loop over parts of one dimension. Results are summed or joined, and the rest runs once.

    %g = dot_general %x^T, %dy; %w2 = subtract %w, %g
    =>
    %g = while %i { %g += dot_general %x[%i::4]^T, %dy[%i::4] }; %w2 = subtract %w, %g

The parts are strided, so each has a share of every device's tile.
"""

from __future__ import annotations

from collections.abc import Sequence

from shardpass.analysis.loops import passed_values
from shardpass.graph.attrs import Attrs
from shardpass.graph.builder import Builder
from shardpass.graph.cloning import Values, clone, clone_op
from shardpass.graph.ops import IN_TURN, WHILE, Block, ConstraintOp, Op, Value, remove_dead_ops, type_of, uses
from shardpass.graph.types import INDEX, Type
from shardpass.rules.elementwise import ELEMENTWISE
from shardpass.transforms.memory.batches import IOTA, PASSING, Cut, filler_of

_REMADE = ELEMENTWISE | {f"stablehlo.{name}" for name in ("reshape", "transpose", "slice", "broadcast_in_dim")}


def in_microbatches(body: Block, cut: Cut, count: int) -> tuple[Block, list[Value]]:
    """A new block, and the old values that it accumulates."""
    loop = _Loop(body, cut, count)
    before = [op for op in body.ops if op not in loop.ops and op not in cut.after]
    made = clone(Block(body.arguments, [*before, *loop.built(), *cut.after], body.results, body.terminator))
    remove_dead_ops(made)
    return made, [value for value in loop.leaving if value in cut.terms]


def _sum_element(type: Type) -> str:
    """A long sum of narrow floats would lose its small terms."""
    return "f32" if type.is_float and type.bits < 32 else type.element


class _Loop:
    def __init__(self, body: Block, cut: Cut, count: int) -> None:
        self._cut, self._count, self._dims = cut, count, cut.batch.dims
        self._outside, self._inside, self._number = Builder(), Builder(), Value(INDEX)
        self._parts: Values = {}
        outer = {*body.results, *(value for op in cut.after for value in uses(op))}
        self.leaving = [value for op in cut.inside for value in op.results if value in outer]
        # Light ops on weights go inside too, or their results would be gathered before the loop, and all stay.
        inner, own = set[Value](), []
        for op in reversed(body.ops):
            is_light = op.name in _REMADE and not op.manual and op not in cut.after and not filler_of(op.result)
            is_light = is_light and self._dims.keys().isdisjoint((*op.operands, *op.results))
            if op in cut.inside or (is_light and op.result in inner and op.result not in outer):
                own.append(op)
                inner.update(uses(op))
            else:
                outer.update(uses(op))
        self.ops = dict.fromkeys(own[::-1])

    def built(self) -> list[Op]:
        """Ops of a draft, which stand for the values that leave."""
        b, outside, cut, loc = self._inside, self._outside, self._cut, next(reversed(self.ops)).loc
        self._copy(b, list(self.ops))
        initial, arguments, results = [outside.constant(0)], [self._number], [b.binary("add", self._number, 1)]
        for value in self.leaving:
            b.loc = outside.loc = value.op and value.op.loc
            part, combiner, dim = self._parts[value], cut.terms.get(value), self._dims.get(value)
            if combiner:
                type = value.type.with_element(_sum_element(value.type))
                initial.append(outside.constant(type.identity(combiner) or 0, type))
                arguments.append(Value(type))
                results.append(b.binary(combiner, arguments[-1], b.convert(part, type.element)))
                continue
            type = value.type if dim is None else self._strided(value.type, dim, self._count)
            initial.append(outside.constant(0, type))
            arguments.append(Value(type))
            if dim is not None:
                piece = b.reshape(part, self._strided(value.type, dim, 1).shape)
                part = b.dynamic_update_slice(arguments[-1], piece, {dim + 1: self._number})
            results.append(part)
        types = list(map(type_of, arguments))
        condition = Builder.body(types, lambda inner, number, *_: [inner.compare("LT", number, self._count)])
        loop = Op(WHILE, initial, types, Attrs({IN_TURN: True}), (condition, Block(arguments, b.ops, results)), loc)
        for op in (*outside.ops, *condition.ops, *b.ops):
            op.loc = op.loc or loc
        after = []
        for value, total in zip(self.leaving, loop.results[1:]):
            name = "reshape" if total.type.element == value.type.element else "convert"
            after.append(Op(f"stablehlo.{name}", [total], (), loc=value.op and value.op.loc).standing_for([value]))
        return [*outside.ops, loop, *after]

    def _strided(self, type: Type, dim: int, parts: int) -> Type:
        size, shape = self._cut.batch.size, type.shape
        rest = [shape[dim] // size] * (shape[dim] > size)
        return type.with_shape((*shape[:dim], size // self._count, parts, *rest, *shape[dim + 1 :]))

    def _type(self, value: Value, dim: int | None) -> Type:
        return value.type if dim is None else value.type.with_dim(dim, value.shape[dim] // self._count)

    def _part(self, b: Builder, value: Value, dim: int | None) -> Value:
        """A filler is made anew. Whatever else comes from outside is cut in the loop's own block, once."""
        if dim is not None and (filler := filler_of(value)):
            scalar = self._parts.get(filler.operands[0], filler.operands[0]) if filler.operands else 0
            return b.like(scalar, self._type(value, dim))
        if value not in self._parts and dim is not None:
            self._outside.loc = self._inside.loc = b.loc
            whole = self._outside.reshape(value, self._strided(value.type, dim, self._count).shape)
            piece = self._inside.dynamic_slice(whole, {dim + 1: self._number}, self._strided(value.type, dim, 1).shape)
            self._parts[value] = self._inside.reshape(piece, self._type(value, dim).shape)
        return self._parts.get(value, value)

    def _copy(self, b: Builder, ops: Sequence[Op]) -> None:
        for op in ops:
            b.loc, division = op.loc, self._cut.divisions.get(op)
            if op.name in PASSING:
                made = self._passing(b, op)
            elif division:
                operands = [self._part(b, *each) for each in zip(op.operands, division.dims)]
                made = division.part(b, operands, self._number)
            elif op.name == IOTA and op.result in self._dims:
                made = [self._iota(b, op)]
            else:
                is_cut = isinstance(op, ConstraintOp) and op.results and op.result in self._dims
                operands = {v: self._part(b, v, self._dims.get(op.result if is_cut else v)) for v in op.operands}
                b.ops.append(copy := clone_op(op, operands))
                if is_cut:
                    copy.result.type = copy.operands[0].type
                made = copy.results
            self._parts.update(zip(op.results, made))

    def _iota(self, b: Builder, op: Op) -> Value:
        dim, counted = self._dims[op.result], op.attrs.integer("iota_dimension")
        local = b.iota(self._type(op.result, dim), counted)
        if dim != counted:
            return local
        rest = op.result.shape[dim] // self._cut.batch.size
        places = b.iota(local.type.with_element(INDEX.element), dim)
        skipped = b.binary("add", b.binary("multiply", b.binary("divide", places, rest), self._count - 1), self._number)
        return b.convert(b.binary("add", places, b.binary("multiply", skipped, rest)), local.type.element)

    def _passing(self, b: Builder, op: Op) -> list[Value]:
        dims = [self._dims.get(made[0]) for _, made in passed_values(op)]
        types = list(map(self._type, op.results, dims))
        is_carrying = op.name == WHILE or not op.regions
        operands = [self._part(b, v, dim) for v, dim in zip(op.operands, dims if is_carrying else [None])]
        regions = []
        for number, region in enumerate(op.regions):
            inner, arguments = Builder(), [Value(type) for type, _ in zip(types, region.arguments)]
            self._parts.update(zip(region.arguments, arguments))
            self._copy(inner, region.ops)
            inner.loc, own = op.loc, [None] if op.name == WHILE and not number else dims
            results = [self._part(inner, *each) for each in zip(region.results, own)]
            regions.append(Block(arguments, inner.ops, results, region.terminator))
        b.ops.append(made := Op(op.name, operands, types, op.attrs, tuple(regions), op.loc))
        return made.results
