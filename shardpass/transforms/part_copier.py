"""Copies the ops of a cut, so that they work on one part of its batch."""

from __future__ import annotations

from collections.abc import Sequence

from shardpass.analysis.loops import passed_values
from shardpass.graph.builder import Builder
from shardpass.graph.cloning import Values, clone_op
from shardpass.graph.ops import WHILE, Block, ConstraintOp, Op, Value
from shardpass.graph.types import Type
from shardpass.transforms.batches import IOTA, PASSING, Cut, filler_of


class PartCopier:
    """`parts` has the copy of each value. Whatever has the batch and comes from outside must be entered there."""

    def __init__(self, cut: Cut) -> None:
        self.cut, self.count, self.dims = cut, cut.parts.count, cut.batch.dims
        self.parts: Values = {}

    def type(self, value: Value, dim: int | None) -> Type:
        return value.type if dim is None else value.type.with_dim(dim, value.shape[dim] // self.count)

    def part(self, b: Builder, value: Value, dim: int | None) -> Value:
        """A filler is made anew."""
        if dim is not None and (filler := filler_of(value)):
            scalar = self.parts.get(filler.operands[0], filler.operands[0]) if filler.operands else 0
            return b.like(scalar, self.type(value, dim))
        return self.parts.get(value, value)

    def iota(self, b: Builder, op: Op) -> Value:
        """One that counts along the batch depends on which part this is, which only a subclass can know."""
        return b.iota(self.type(op.result, self.dims[op.result]), op.attrs.integer("iota_dimension"))

    def copy(self, b: Builder, ops: Sequence[Op]) -> None:
        for op in ops:
            b.loc, division = op.loc, self.cut.divisions.get(op)
            if op.name in PASSING:
                made = self._passing(b, op)
            elif division:
                made = b.inline(division.code, [self.part(b, *each) for each in zip(op.operands, division.dims)])
            elif op.name == IOTA and op.result in self.dims:
                made = [self.iota(b, op)]
            else:
                is_cut = isinstance(op, ConstraintOp) and op.results and op.result in self.dims
                operands = {v: self.part(b, v, self.dims.get(op.result if is_cut else v)) for v in op.operands}
                b.ops.append(copy := clone_op(op, operands))
                if is_cut:
                    copy.result.type = copy.operands[0].type
                made = copy.results
            self.parts.update(zip(op.results, made))

    def _passing(self, b: Builder, op: Op) -> list[Value]:
        dims = [self.dims.get(made[0]) for _, made in passed_values(op)]
        types = list(map(self.type, op.results, dims))
        is_carrying = op.name == WHILE or not op.regions
        operands = [self.part(b, v, dim) for v, dim in zip(op.operands, dims if is_carrying else [None])]
        regions = []
        for number, region in enumerate(op.regions):
            inner, arguments = Builder(), [Value(type) for type, _ in zip(types, region.arguments)]
            self.parts.update(zip(region.arguments, arguments))
            self.copy(inner, region.ops)
            inner.loc, own = op.loc, [None] if op.name == WHILE and not number else dims
            results = [self.part(inner, *each) for each in zip(region.results, own)]
            regions.append(Block(arguments, inner.ops, results, region.terminator))
        b.ops.append(made := Op(op.name, operands, types, op.attrs, tuple(regions), op.loc))
        return made.results


def on_parts(block: Block, cut: Cut, result_dims: Sequence[int | None]) -> Block:
    """A block that reads nothing from outside, for one part of its arguments."""
    b, copier = Builder(), PartCopier(cut)
    arguments = [Value(copier.type(value, copier.dims.get(value))) for value in block.arguments]
    copier.parts.update(zip(block.arguments, arguments))
    copier.copy(b, block.ops)
    return Block(arguments, b.ops, [copier.part(b, *each) for each in zip(block.results, result_dims)])
