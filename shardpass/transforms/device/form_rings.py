"""Collective matmul: a gather or a reduce_scatter and its product as a ring. One piece travels as another is used.

%y = dot (all_gather %x), %w
=>
%next = collective_permute %x; %y = dynamic_update_slice %y, (dot %x, %w)    // once for each piece
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardpass.analysis.uses import Uses
from shardpass.cost.simulation import Simulation
from shardpass.graph.cloning import Values, clone, twin
from shardpass.graph.editing import Replacement, substitute
from shardpass.graph.ops import Block, Op, Traffic, Value, blocks, walk
from shardpass.placement.layout import count
from shardpass.spmd.builder import DeviceBuilder, DeviceContext
from shardpass.transforms.device.waiting import promise, same_shapes, waited_for
from shardpass.transforms.parts import Division, Parts, parts_for
from shardpass.transforms.proposal import Proposal, Proposals

_MAX_STEPS = 16  # a ring is unrolled, and each step is a launch
_MAX_TRIES = 3  # kinds of collective; each try copies and simulates the whole function
# A share of the step. Products of small pieces run below the rate that the simulation assumes.
_LEAST_GAIN = 0.01
# A share of the step. A ring may gain more than it promises, as others get the network between its pieces.
_LEAST_PROMISE = 0.005
_GATHER, _SCATTER = "stablehlo.all_gather", "stablehlo.reduce_scatter"


class _Pair(NamedTuple):
    """The collective stands at this `port` of the product."""

    collective: Op
    product: Op
    port: int
    division: Division


def form_rings(step: Simulation) -> Proposals[Simulation]:
    if step.target.overlap == "none" or not step.target.has("collective_permute"):
        return
    context = DeviceContext(step.devices, step.target)
    tried: set[object] = set()
    for _ in range(_MAX_TRIES):
        groups = (group for group in waited_for(step) if same_shapes(group[0]) not in tried)
        group = next((each for each in groups if is_short_ring(each[0])), None)
        if group is None:
            return
        tried.add(same_shapes(group[0]))
        assert group[0].traffic is not None
        parts = parts_for(step.simulator, count(group[0].traffic.axes))
        pairs = list(_pairs(step, group, parts))
        ops = {op for pair in pairs for op in (pair.collective, pair.product)}
        if pairs and promise(step, ops, parts.count - 1) >= _LEAST_PROMISE:
            candidate = step.with_body(_with_rings(step.body, pairs, context))
            what = f"ran {group[0].title} as a ring beside its product"
            step = yield Proposal(candidate, what, group[0].loc, _LEAST_GAIN)


def is_short_ring(op: Op) -> bool:
    return op.name in (_GATHER, _SCATTER) and op.traffic is not None and count(op.traffic.axes) <= _MAX_STEPS


def _pairs(step: Simulation, collectives: Sequence[Op], parts: Parts) -> Iterator[_Pair]:
    """Those that have a product to themselves, which can work on their pieces."""
    uses = Uses(step.body)
    homes = {op: block for block in blocks(step.body) for op in block.ops}
    diverging = (region for op in homes if op.manual for region in op.regions)
    taken = {op for region in diverging for op in walk(region)}  # no permute may stand there
    for op in collectives:
        gathers = op.name == _GATHER
        value = op.result if gathers else op.operands[0]
        if uses.counts[value] != 1 or not uses.readers[value] or not (gathers or parts.reassociate):
            continue
        product = uses.readers[value][0].op if gathers else value.op
        if product is None or product in taken or homes[product] is not homes[op]:
            continue
        port = (*product.operands, *product.results).index(value)
        dim = op.attrs.integer("all_gather_dim" if gathers else "scatter_dimension")
        if step.simulator.work.flops(product) and (way := parts.division(product, port, dim)):
            taken.add(product)
            yield _Pair(op, product, port, way)


def _with_rings(original: Block, pairs: Sequence[_Pair], context: DeviceContext) -> Block:
    values: Values = {}
    body = clone(original, values)
    rings: dict[Op, Replacement] = {}
    for pair in pairs:
        collective, product = twin(pair.collective, values), twin(pair.product, values)
        assert collective.traffic is not None
        ring = _Ring(DeviceBuilder(context), collective.traffic, product, pair.division)
        if collective.name == _GATHER:
            rings[product] = Replacement(ring.b.ops, [ring.gathered(pair.port, collective.operands[0])])
        else:
            rings[collective] = Replacement(ring.b.ops, [ring.scattered(collective)])
    substitute(body, {}, rings.get)
    return body


class _Ring:
    """Every device sends to the one before it, so in step i it has the piece numbered i above its own."""

    def __init__(self, b: DeviceBuilder, traffic: Traffic, product: Op, division: Division) -> None:
        self.b, self._traffic, self._product, self._division = b, traffic, product, division
        self._steps, b.loc = count(traffic.axes), product.loc

    def gathered(self, port: int, piece: Value) -> Value:
        b, dim, total = self.b, self._division.dims[-1], None
        for step in range(self._steps):
            coming = self._handed_on(piece) if step + 1 < self._steps else piece
            number, part = self._part(step, {port: piece})
            if dim is None:
                total = b.binary("add", total, part) if total else part
            else:
                start = b.binary("multiply", number, part.shape[dim])
                total = b.dynamic_update_slice(total or b.constant(0, self._product.result.type), part, {dim: start})
            piece = coming
        assert total is not None
        return total

    def scattered(self, scatter: Op) -> Value:
        total = self._part(1, {})[1]
        for step in range(2, self._steps + 1):
            (total,) = self._combined(scatter.regions[0], [self._handed_on(total), self._part(step, {})[1]])
        return total

    def _combined(self, body: Block, terms: Sequence[Value]) -> list[Value]:
        return self.b.emit(body.ops[0].name, terms, [terms[0].type])

    def _part(self, step: int, given: dict[int, Value]) -> tuple[Value, Value]:
        b = self.b
        number = b.binary("remainder", b.binary("add", b.coordinate(self._traffic.axes), step), self._steps)
        operands = []
        for port, (value, dim) in enumerate(zip(self._product.operands, self._division.dims)):
            if dim is not None and port not in given:
                part = value.type.with_dim(dim, value.shape[dim] // self._steps)
                value = b.dynamic_slice(value, {dim: b.binary("multiply", number, part.shape[dim])}, part.shape)
            operands.append(given.get(port, value))
        return number, self._division.part(b, operands, number)[0]

    def _handed_on(self, value: Value) -> Value:
        first = len(self.b.ops)
        pairs = [((place + 1) % self._steps, place) for place in range(self._steps)]
        arrived = self.b.permute(value, self._traffic.axes, pairs)
        for op in self.b.ops[first:]:
            op.traffic = op.traffic and Traffic(op.traffic.axes, self._traffic.reasons)
        return arrived
