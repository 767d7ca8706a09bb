"""Works on the operands of a concatenation where they lie, if it is only computed with, reduced and cut up again.

%v = concatenate %a, %b; %y = slice (divide %v, (reduce %v)) [:4]
=>
%y = divide %a, (add (reduce %a), (reduce %b))
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from shardpass.analysis.constants import is_filled_with
from shardpass.analysis.uses import Uses
from shardpass.graph.ops import CONTROL_FLOW, Block, ConstraintOp, Op, Value, is_pure
from shardpass.rules.rearranging import boxes_of
from shardpass.rules.rule import Arithmetic, Parallel, Reduced
from shardpass.rules.scans import is_inexact_product
from shardpass.transforms.logical.rebuilding import Edit, Edits, Rebuilder, Solution, blocks_of

_CONCATENATE, _BROADCAST, _RESHAPE = (f"stablehlo.{name}" for name in ("concatenate", "broadcast_in_dim", "reshape"))
_RESIZABLE = (_CONCATENATE, _BROADCAST, _RESHAPE)  # they have a lowering of their own, but no attribute with a size


class _Cuts(NamedTuple):
    """A dimension that is in pieces, each from one of the `edges` to the next."""

    dim: int
    edges: tuple[int, ...]

    @property
    def ranges(self) -> list[range]:
        return [range(*pair) for pair in itertools.pairwise(self.edges)]


def keep_pieces_apart(body: Block, solution: Solution) -> Edits:
    edits: Edits = {}
    uses = Uses(body)
    for block in blocks_of(body):
        joins = [op for op in block.ops if op.name == _CONCATENATE and _is_split(op, solution)]
        if joins and (pieces := _Pieces(block, joins, uses, solution)).is_worth_a_search():
            edits[block] = pieces.edits()
    return edits


def _is_split(join: Op, solution: Solution) -> bool:
    dim, values = join.attrs.integer("dimension"), (*join.operands, join.result)
    is_plain = not join.manual and all(value.type.size for value in values)
    return is_plain and any(solution.layout(value).dims[dim] for value in values)


class _Pieces:
    """Every op is also copied as it is. Those copies die, unless something needs a value whole."""

    def __init__(self, block: Block, joins: Sequence[Op], uses: Uses, solution: Solution) -> None:
        self._block, self._joins, self._uses, self._solution = block, joins, uses, solution
        self._cuts: dict[Value, _Cuts] = {}
        self._dims: dict[Op, tuple[_Cuts, list[int | None]]] = {}  # for each port of an op that works piece by piece
        self._slices: dict[Op, tuple[int, dict[int, range]]] = {}  # of one piece
        self._made: dict[tuple[Value, _Cuts], list[Value]] = {}
        for op in block.ops:
            cut = next((port for port, value in enumerate(op.operands) if value in self._cuts), None)
            if cut is not None and not op.manual and op.name not in CONTROL_FLOW and not isinstance(op, ConstraintOp):
                self._follow(op, cut)
            if op in joins and op not in self._dims:
                dim = op.attrs.integer("dimension")
                edges = itertools.accumulate((value.shape[dim] for value in op.operands), initial=0)
                self._cuts[op.result] = _Cuts(dim, tuple(edges))

    def _follow(self, op: Op, port: int) -> None:
        cuts = self._cuts[op.operands[port]]
        if op.name == "stablehlo.slice" and (layers := boxes_of(op)) and layers[0]:
            ranges = [
                range(own.source, own.source + own.length * own.stride - own.stride + 1, own.stride)
                for own in layers[0][0].segments
            ]
            for number, piece in enumerate(cuts.ranges):
                if (own := ranges[cuts.dim]).start in piece and own[-1] in piece:
                    ranges[cuts.dim] = range(own.start - piece.start, own.stop - piece.start, own.step)
                    self._slices[op] = number, dict(enumerate(ranges))
                    return
        elif len(op.results) == 1 and is_pure(op) and (dims := self._divided(op, port, cuts.dim)):
            self._dims[op] = cuts, dims
            self._cuts |= {} if dims[-1] is None else {op.result: cuts._replace(dim=dims[-1])}

    def _divided(self, op: Op, port: int, dim: int) -> list[int | None] | None:
        rule, type = self._solution.rule(op), op.result.type
        own = rule.ports[port][dim]
        if len(own) != 1 or (rule.lower and op.name not in _RESIZABLE) or op.name == "stablehlo.custom_call":
            return None
        if any(own[0] in factors and factors != own for dims in rule.ports for factors in dims):
            return None
        dims = [each.index(own) if own in each else None for each in rule.ports]
        if dims[-1] is not None:
            return dims if isinstance(rule.factors[own[0]], Parallel) else None
        identity = type.identity(rule.combiner) if isinstance(rule.factors[own[0]], Reduced) else None
        may_regroup = rule.combiner != "add" or type.is_integer or self._solution.reassociate
        if (
            identity is None
            or not may_regroup
            or rule.arithmetic is Arithmetic.NONE
            or is_inexact_product(type, rule.combiner)
        ):
            return None
        return dims if all(is_filled_with(op.operands[place], identity) for place in rule.accumulates) else None

    def is_worth_a_search(self) -> bool:
        """If the traffic that goes away with the values that nothing needs whole is worth it."""
        whole, uses = set[Value](), self._uses
        for value in reversed(self._cuts):
            needs = (
                op not in self._slices and (op not in self._dims or op.result in whole) for op, _ in uses.readers[value]
            )
            if value in uses.returned or any(needs):
                whole.add(value)
        gone = [value for value in self._cuts if value not in whole]
        gone += [
            *(op.result for op in self._slices),
            *(v for op in self._joins if op.result in gone for v in op.operands),
        ]
        return bool(gone) and self._solution.is_worth_a_search(sum(map(self._solution.price, set(gone))))

    def edits(self) -> list[Edit]:
        return [
            functools.partial(self._build, op) if op in self._dims or op in self._slices else op
            for op in self._block.ops
        ]

    def _build(self, op: Op, b: Rebuilder) -> None:
        b.loc = op.loc
        if op in self._slices:
            number, ranges = self._slices[op]
            b.values[op.result] = b.slice(self._of(b, op.operands[0], self._cuts[op.operands[0]])[number], ranges)
            return
        cuts, (*dims, made_dim) = self._dims[op]
        columns = [
            [b.values[value]] * len(cuts.ranges) if dim is None else self._of(b, value, cuts._replace(dim=dim))
            for value, dim in zip(op.operands, dims)
        ]
        made = []
        for piece, *operands in zip(cuts.ranges, *columns):
            type = op.result.type if made_dim is None else op.result.type.with_dim(made_dim, len(piece))
            made += b.emit(op.name, operands, [type], op.attrs, op.regions)
        if made_dim is None:
            b.values[op.result] = functools.reduce(functools.partial(b.binary, self._solution.rule(op).combiner), made)
        else:
            self._made[op.result, self._cuts[op.result]] = made
            b.copy(op, b.values)

    def _of(self, b: Rebuilder, value: Value, cuts: _Cuts) -> list[Value]:
        """What is spread along the dimension is made anew for each piece, and anything else is sliced."""
        if made := self._made.get((value, cuts)):
            return made
        op, dim = value.op, cuts.dim
        if op and op.name == _CONCATENATE and self._cuts.get(value) == cuts:
            return [b.values[each] for each in op.operands]
        places = op.attrs.ints("broadcast_dimensions") if op and op.name == _BROADCAST else None
        if op and places is not None and (dim not in places or op.operands[0].shape[places.index(dim)] == 1):
            shapes = (value.type.with_dim(dim, len(piece)).shape for piece in cuts.ranges)
            return [b.broadcast(b.values[op.operands[0]], shape, places) for shape in shapes]
        return [b.slice(b.values[value], {dim: piece}) for piece in cuts.ranges]
