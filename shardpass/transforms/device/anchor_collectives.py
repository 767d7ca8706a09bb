"""Keeps a back end's optimiser from undoing the overlap that was planned. Barriers bind it, and leave it the rest.

    while { %w = all_gather %layer ... }
    =>
    while { %held, _ = optimization_barrier %layer, %carried; %w = all_gather %held ... }

It would merge a layer's reductions into one, which must then wait for the last product; move gathers to the end of the
iteration before, where nothing hides them; and join products that share an operand, such as the parts of a split one.
It would also unroll a loop of microbatches, and run two of them at once.
"""

from __future__ import annotations

from shardpass.analysis.loops import counted, state_of
from shardpass.analysis.uses import dependents
from shardpass.cost.tasks import DOTS
from shardpass.graph.attrs import Attrs
from shardpass.graph.editing import substitute
from shardpass.graph.ops import BARRIER, IN_TURN, WHILE, Block, Op, Value, blocks, type_of, uses
from shardpass.target.machine import Machine
from shardpass.target.target import Target


def anchor(body: Block, target: Target) -> bool:
    """Whether it added a barrier that changes the timeline. Only a back end that orders the ops itself needs any."""
    if target.overlap != "scheduler":
        return False
    added = 0
    for block in blocks(body):
        for op in block.ops:
            if op.name == WHILE and target.habits.anchor_bytes:
                added += _anchor_collectives(op.regions[1], target.habits.anchor_bytes)
            if IN_TURN in op.attrs:
                added += _keep_trips_apart(op)
        if target.machine and target.habits.joins_products:
            _keep_products_apart(block, target.machine)
    return added > 0


def _anchor_collectives(body: Block, least_bytes: int) -> int:
    """A gather that could run at any time waits for the iteration to begin, and a reduction for the one before it."""
    tensors = state_of(body)
    varying = dependents(body.ops, tensors)
    ops: list[Op] = []
    read = {value for op in body.ops if not op.name.endswith("update_slice") for value in uses(op)}
    start = min((value for value in tensors if value in read), key=lambda value: value.type.bytes, default=None)
    reduced: Value | None = None
    for op in body.ops:
        is_large = op.traffic and max(op.operands[0].type.bytes, op.result.type.bytes) >= least_bytes
        after = None
        if is_large and op.name == "stablehlo.all_gather" and op.result not in varying:
            after = start
        elif is_large and op.name == "stablehlo.reduce_scatter":
            after, reduced = reduced, op.result
        if after is not None:
            held = [op.operands[0], after]
            ops.append(Op(BARRIER, held, map(type_of, held), loc=op.loc))
            op.operands = ops[-1].results[:1]
        ops.append(op)
    return _with_ops(body, ops)


def _keep_trips_apart(loop: Op) -> int:
    """A trip's counter waits for all that the one before it made. The test and the increment stay as they are."""
    body, found = loop.regions[1], counted(loop)
    if found is None or not state_of(body):
        return 0
    held, increment = [body.arguments[found.place], *state_of(body)], body.results[found.place].op
    barrier = Op(BARRIER, held, map(type_of, held), loc=loop.loc)
    assert increment is not None
    plain = increment.operands
    substitute(body, dict(zip(held, barrier.results)))
    increment.operands = plain
    return _with_ops(body, [barrier, *body.ops])


def _keep_products_apart(block: Block, machine: Machine) -> None:
    """Each further product reads a shared operand through one more barrier.

    Joining two products saves a launch, and copies their other operands and their results. So small ones may be joined.
    """
    latest: dict[tuple[Attrs, int, Value], Value] = {}
    ops: list[Op] = []
    for op in block.ops:
        for port, value in enumerate(op.operands) if op.name in DOTS else ():
            role, copied = (op.attrs, port, value), op.operands[1 - port].type.bytes + op.result.type.bytes
            if role in latest and machine.roofline(2 * copied) > machine.kernel_launch:
                held = [latest[role]] * 2  # XLA 0.10.2 fails on a barrier of one value in a loop that it unrolls
                ops.append(Op(BARRIER, held, map(type_of, held), loc=op.loc))
                op.operands = [*op.operands[:port], ops[-1].results[0], *op.operands[port + 1 :]]
            latest[role] = op.operands[port]
        ops.append(op)
    block.ops = ops


def _with_ops(block: Block, ops: list[Op]) -> int:
    """How many more it has now."""
    added = len(ops) - len(block.ops)
    block.ops = ops
    return added
