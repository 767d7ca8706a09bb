"""Runs most of a program in a loop over parts of one dimension. Results are summed or joined, and the rest runs once.

    %g = dot_general %x^T, %dy; %w2 = subtract %w, %g
    =>
    %g = while %i { %g += dot_general %x[%i::4]^T, %dy[%i::4] }; %w2 = subtract %w, %g

The parts are strided, so each has a share of every device's tile.
"""

from __future__ import annotations

from shardpass.graph.attrs import Attrs
from shardpass.graph.builder import Builder
from shardpass.graph.cloning import clone
from shardpass.graph.ops import IN_TURN, WHILE, Block, Op, Value, remove_dead_ops, type_of, uses
from shardpass.graph.types import INDEX, Type
from shardpass.rules.elementwise import ELEMENTWISE
from shardpass.transforms.batches import Cut, filler_of
from shardpass.transforms.part_copier import PartCopier

_REMADE = ELEMENTWISE | {f"stablehlo.{name}" for name in ("reshape", "transpose", "slice", "broadcast_in_dim")}


def in_microbatches(body: Block, cut: Cut) -> tuple[Block, list[Value]]:
    """A new block, and the old values that it accumulates."""
    loop = _Loop(body, cut)
    before = [op for op in body.ops if op not in loop.ops and op not in cut.after]
    made = clone(Block(body.arguments, [*before, *loop.built(), *cut.after], body.results, body.terminator))
    remove_dead_ops(made)
    return made, [value for value in loop.leaving if value in cut.terms]


def _sum_element(type: Type) -> str:
    """A long sum of narrow floats would lose its small terms."""
    return "f32" if type.is_float and type.bits < 32 else type.element


class _Loop(PartCopier):
    def __init__(self, body: Block, cut: Cut) -> None:
        super().__init__(cut)
        self._outside, self._inside, self._number = Builder(), Builder(), Value(INDEX)
        outer = {*body.results, *(value for op in cut.after for value in uses(op))}
        self.leaving = [value for op in cut.inside for value in op.results if value in outer]
        # Light ops on weights go inside too, or their results would be gathered before the loop, and all stay.
        inner, own = set[Value](), []
        for op in reversed(body.ops):
            is_light = op.name in _REMADE and not op.manual and op not in cut.after and not filler_of(op.result)
            is_light = is_light and self.dims.keys().isdisjoint((*op.operands, *op.results))
            if op in cut.inside or (is_light and op.result in inner and op.result not in outer):
                own.append(op)
                inner.update(uses(op))
            else:
                outer.update(uses(op))
        self.ops = dict.fromkeys(own[::-1])

    def built(self) -> list[Op]:
        """Ops of a draft, which stand for the values that leave."""
        b, outside, cut, loc = self._inside, self._outside, self.cut, next(reversed(self.ops)).loc
        self.copy(b, list(self.ops))
        initial, arguments, results = [outside.constant(0)], [self._number], [b.binary("add", self._number, 1)]
        for value in self.leaving:
            b.loc = outside.loc = value.op and value.op.loc
            part, combiner, dim = self.parts[value], cut.terms.get(value), self.dims.get(value)
            if combiner:
                type = value.type.with_element(_sum_element(value.type))
                initial.append(outside.constant(type.identity(combiner) or 0, type))
                arguments.append(Value(type))
                results.append(b.binary(combiner, arguments[-1], b.convert(part, type.element)))
                continue
            type = value.type if dim is None else self._strided(value.type, dim, self.count)
            initial.append(outside.constant(0, type))
            arguments.append(Value(type))
            if dim is not None:
                piece = b.reshape(part, self._strided(value.type, dim, 1).shape)
                part = b.dynamic_update_slice(arguments[-1], piece, {dim + 1: self._number})
            results.append(part)
        types = list(map(type_of, arguments))
        condition = Builder.body(types, lambda inner, number, *_: [inner.compare("LT", number, self.count)])
        loop = Op(WHILE, initial, types, Attrs({IN_TURN: True}), (condition, Block(arguments, b.ops, results)), loc)
        for op in (*outside.ops, *condition.ops, *b.ops):
            op.loc = op.loc or loc
        after = []
        for value, total in zip(self.leaving, loop.results[1:]):
            name = "reshape" if total.type.element == value.type.element else "convert"
            after.append(Op(f"stablehlo.{name}", [total], (), loc=value.op and value.op.loc).standing_for([value]))
        return [*outside.ops, loop, *after]

    def _strided(self, type: Type, dim: int, parts: int) -> Type:
        size, shape = self.cut.batch.size, type.shape
        rest = [shape[dim] // size] * (shape[dim] > size)
        return type.with_shape((*shape[:dim], size // self.count, parts, *rest, *shape[dim + 1 :]))

    def part(self, b: Builder, value: Value, dim: int | None) -> Value:
        """What comes from outside is cut in the loop's own block, once."""
        if value not in self.parts and dim is not None and not filler_of(value):
            self._outside.loc = self._inside.loc = b.loc
            whole = self._outside.reshape(value, self._strided(value.type, dim, self.count).shape)
            piece = self._inside.dynamic_slice(whole, {dim + 1: self._number}, self._strided(value.type, dim, 1).shape)
            self.parts[value] = self._inside.reshape(piece, self.type(value, dim).shape)
        return super().part(b, value, dim)

    def iota(self, b: Builder, op: Op) -> Value:
        dim, local = self.dims[op.result], super().iota(b, op)
        if dim != op.attrs.integer("iota_dimension"):
            return local
        rest = op.result.shape[dim] // self.cut.batch.size
        places = b.iota(local.type.with_element(INDEX.element), dim)
        skipped = b.binary("add", b.binary("multiply", b.binary("divide", places, rest), self.count - 1), self._number)
        return b.convert(b.binary("add", places, b.binary("multiply", skipped, rest)), local.type.element)
