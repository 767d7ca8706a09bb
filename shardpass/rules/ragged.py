"""Products whose operands are cut into groups of sizes that only the data know, as in a mixture of experts."""

from __future__ import annotations

import math
from collections.abc import Sequence

from shardpass.graph.builder import Builder
from shardpass.graph.ops import FILLED, Op, Value
from shardpass.graph.types import INDEX, Type
from shardpass.rules.registry import rule
from shardpass.rules.rule import Dim, Factor, Parallel, Reduced, Rule, Site, Whole

RAGGED_DOTS = ("chlo.ragged_dot", "mhlo.ragged_dot")
_NUMBERS = "ragged_dot_dimension_numbers"


@rule(*RAGGED_DOTS)
def ragged_dot(op: Op) -> Rule | None:
    """Like `dot_general`. The ragged dimension and the groups split too: each device trims the sizes to its tile."""
    if not all(value.type.size and not value.type.is_quantized for value in (*op.operands, op.result)):
        return None
    return _RaggedDot(op).rule()


def ragged_length(op: Op) -> int:
    shape, (dim,) = op.operands[0].shape, op.attrs.field(_NUMBERS, "lhs_ragged_dimensions")
    return shape[dim] if shape else 0


class _RaggedDot:
    def __init__(self, op: Op) -> None:
        def field(name: str) -> tuple[int, ...]:
            return op.attrs.field(_NUMBERS, f"{name}_dimensions")

        self.op, (lhs, rhs, sizes) = op, op.operands
        summed = Reduced if op.result.type.identity("add") is not None else Whole
        batch, contracting, (self.ragged,) = field("lhs_batching"), field("lhs_contracting"), field("lhs_ragged")
        free = [d for d in range(lhs.type.rank) if d not in batch + contracting]
        self.lhs = [(summed if d in contracting else Parallel)(size) for d, size in enumerate(lhs.shape)]

        # Ragged rows pick their group's matrix; a ragged contraction gives a result for each group.
        self.by_rows, self.by_depth = self.ragged in free, self.ragged in contracting
        self.groups: Factor = (summed if self.by_rows else Parallel if self.by_depth else Whole)(sizes.shape[-1])
        self.group_dim = next(iter(field("rhs_group")), 0)
        partners = zip(field("rhs_batching") + field("rhs_contracting"), batch + contracting)
        shared = {own: self.lhs[d] for own, d in partners} | dict.fromkeys(field("rhs_group"), self.groups)
        self.rhs = [shared.get(d) or Parallel(size) for d, size in enumerate(rhs.shape)]

        columns = [factor for d, factor in enumerate(self.rhs) if d not in shared]
        self.result = [self.groups] * self.by_depth + [self.lhs[d] for d in (*batch, *free)] + columns
        order = [*batch, *(contracting if self.by_depth else free)]
        self.leading = order[: order.index(self.ragged)] if sizes.type.rank > 1 else []  # what the sizes vary by

    def rule(self) -> Rule:
        sizes: list[Dim] = [*(self.lhs[d] for d in self.leading), None]
        factors = {*self.lhs, *self.rhs} - {self.groups}
        flops = 2 * math.prod(factor.size for factor in factors) * self.op.attrs.by_name.get(FILLED, 1)
        return Rule([self.lhs, self.rhs, sizes], [self.result], lower=self._lower, flops=flops)

    def _lower(self, site: Site) -> Sequence[Value]:
        b, (lhs, rhs, _), (type,) = site.b, site.neutral_operands(), site.types
        sizes = site.masked(2, 0, Factor)
        rows, groups, last = site.axes(self.lhs[self.ragged]), site.axes(self.groups), sizes.type.rank - 1
        if not rows and not groups:
            return site.same([lhs, rhs, sizes])

        # A device's groups start at the first of these edges, and end at each of the others.
        own = rhs.shape[self.group_dim] if self.by_rows else type.shape[0] if self.by_depth else sizes.shape[last]
        edges = sums_below(b, sizes, b.positions(groups, own, own + 1))
        tile = lhs.shape[self.ragged]
        edges = b.clamp(0, b.binary("subtract", edges, b.convert(b.offset(rows, tile), "i32")), tile)
        if groups and self.by_rows and not last:
            product = own_groups(b, self.op, lhs, rhs, edges, type)
            row = b.iota(type.with_element("i32"), self.result.index(self.lhs[self.ragged]))
            start, stop = (b.reshape(b.window(edges, 0, i, 1), ()) for i in (0, own))
            return [b.select(b.binary("and", b.compare("GE", row, start), b.compare("LT", row, stop)), product, 0)]
        if groups:  # one more group stands for all that come before
            edges = b.pad(edges, {last: (1, 0, 0)})
        sizes = b.binary("subtract", *(b.window(edges, last, i, edges.shape[last] - 1) for i in (1, 0)))
        sizes = b.convert(sizes, site.operands[2].type.element)
        if not groups:
            return site.same([lhs, rhs, sizes])
        if self.by_depth:
            return [b.window(site.same([lhs, rhs, sizes], [type.with_dim(0, own + 1)])[0], 0, 1, own)]

        product = site.same([lhs, b.pad(rhs, {self.group_dim: (1, 0, 0)}), sizes])[0]
        places = [self.result.index(self.lhs[d]) for d in self.leading]
        row = b.iota(type.with_element("i32"), self.result.index(self.lhs[self.ragged]))
        start, stop = (
            b.broadcast(b.reshape(b.window(edges, last, i, 1), edges.shape[:last]), type.shape, places)
            for i in (1, own + 1)
        )
        return [b.select(b.binary("and", b.compare("GE", row, start), b.compare("LT", row, stop)), product, 0)]


def own_groups(b: Builder, op: Op, lhs: Value, rhs: Value, edges: Value, type: Type) -> Value:
    """The ragged product for the rows of some groups, which lie between these edges. The other rows are garbage.

    The rows are shifted to the front and back again, so that the weights are used as they lie.
    """
    (dim,), groups = op.attrs.field(_NUMBERS, "lhs_ragged_dimensions"), edges.shape[0] - 1
    rows, place = lhs.shape[dim], ragged_result_dim(op)
    start = b.clamp(0, b.reshape(b.window(edges, 0, 0, 1), ()), rows)
    sizes = b.binary("subtract", *(b.window(edges, 0, i, groups) for i in (1, 0)))
    sizes = b.convert(sizes, op.operands[2].type.element)
    shifted = b.dynamic_slice(b.pad(lhs, {dim: (0, rows, 0)}), {dim: start}, lhs.shape)
    (product,) = b.emit(op.name, [shifted, rhs, sizes], [type], op.attrs)
    back = b.binary("subtract", b.constant(rows), start)
    return b.dynamic_slice(b.pad(product, {place: (rows, 0, 0)}), {place: back}, type.shape)


def ragged_result_dim(op: Op) -> int:
    """Where the result of a product with ragged rows has them."""
    product = _RaggedDot(op)
    return product.result.index(product.lhs[product.ragged])


def group_dim(op: Op) -> int | None:
    """The dimension of the right operand that numbers the groups, if one list of sizes cuts the rows into them."""
    product = _RaggedDot(op)
    return product.group_dim if product.by_rows and op.operands[2].type.rank == 1 else None


def sums_below(b: Builder, sizes: Value, limits: Value) -> Value:
    """For each limit, the total size of the groups with a lower number, as i32."""
    sizes, last = b.convert(sizes, INDEX.element), sizes.type.rank - 1
    grid = sizes.type.with_shape((*sizes.shape, *limits.shape))
    below = b.compare("LT", b.iota(grid, last), b.broadcast(b.convert(limits, grid.element), grid.shape, (last + 1,)))
    return sum_of_integers(b, b.select(below, b.broadcast(sizes, grid.shape, range(last + 1)), 0), last)


def sum_of_integers(b: Builder, terms: Value, dim: int) -> Value:
    adding = Builder.body([INDEX] * 2, lambda b, x, y: [b.binary("add", x, y)])
    return b.reduce([terms], [b.constant(0)], (dim,), adding)[0]
