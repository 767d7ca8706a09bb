"""Frees gathered copies that would otherwise stay alive between distant users.

A fully sharded training step gathers each weight for the forward pass and needs it again in the backward pass.
Keeping all of them undoes the sharding; gathering again costs traffic. So it is done only as far as the budget asks.
"""

from __future__ import annotations

from itertools import accumulate, pairwise
from operator import sub
from typing import NamedTuple

from shardpass.graph.ops import BARRIER, CONTROL_FLOW, Block, Function, Op, Value, uses
from shardpass.placement.devices import Devices
from shardpass.spmd.accounting import memory_profile
from shardpass.target.target import Target
from shardpass.timing.estimate import Steps

# By default the copies may add this share to the peak, and this many bytes.
_SLACK, _ALLOWANCE = 0.1, 16 << 20
# Where the budget is out of reach, a smaller share of the peak than this is lost in the error of its estimate.
WORTH_SAVING = 0.02
_VIEWS = frozenset({"stablehlo.reshape", "stablehlo.transpose", "stablehlo.slice", "stablehlo.convert"})


class _Gap(NamedTuple):
    """`chain` is a gather and the views of it that make a value, which no op uses between `start` and `stop`."""

    chain: tuple[Op, ...]
    start: int
    stop: int

    @property
    def bytes(self) -> int:
        return self.chain[-1].result.type.bytes


def limit_memory(function: Function, target: Target, devices: Devices, budget: int | None, steps: Steps) -> None:
    """On a machine, time is spent on gathering again only if the step would not fit."""
    if target.machine is None:
        regather(function.body, budget)
    elif _gaps(function.body):
        room = target.machine.memory_bytes if budget is None else budget
        if excess := steps.excess(function, target, devices, room):
            regather(function.body, max(memory_profile(function.body)) - excess)


def regather(block: Block, budget: int | None) -> None:
    for op in block.ops:
        for region in op.regions if op.name in CONTROL_FLOW else ():
            regather(region, None)
    gaps = _gaps(block)
    if not gaps or (budget is None and sum(gap.bytes for gap in gaps) <= _ALLOWANCE):
        return
    profile = memory_profile(block)
    if budget is None:
        budget = int(max(_without(profile, gaps)) * (1 + _SLACK)) + _ALLOWANCE

    # The longest gaps are the likeliest to span every peak. Find how many of them are needed.
    gaps = [gap for gap in gaps if gap.start < gap.stop - 1]
    goal = max(budget, max(_without(profile, gaps)))
    if goal > budget and max(profile) <= goal * (1 + WORTH_SAVING):
        return
    over = [0, *accumulate(size > goal for size in profile)]
    gaps = sorted((g for g in gaps if over[g.stop] > over[g.start + 1]), key=lambda gap: gap.start - gap.stop)
    low, high = 0, len(gaps)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if max(_without(profile, gaps[:middle])) <= goal else (middle + 1, high)
    _gather_again(block, gaps[:low])


def _gaps(block: Block) -> list[_Gap]:
    """The longest gap in the uses of each gathered value."""
    chains: dict[Value, tuple[Op, ...]] = {}
    times: dict[Value, list[int]] = {}
    pinned, gathered = set(block.results), chains.keys()
    for i, op in enumerate(block.ops):
        if op.name in CONTROL_FLOW:
            pinned.update(uses(op) if chains else ())
        elif not gathered.isdisjoint(op.operands):
            for value in op.operands:
                if value in chains:
                    times[value].append(i)
        if op.name == "stablehlo.all_gather" and len(op.results) == 1 and op.traffic is not None:
            chains[op.result], times[op.result] = (op,), [i]
        elif op.name in _VIEWS and op.operands[0] in chains:
            chains[op.result], times[op.result] = (*chains[op.operands[0]], op), [i]
    return [
        _Gap(chain, *max(pairwise(times[value][1:]), key=lambda pair: pair[1] - pair[0]))
        for value, chain in chains.items()
        if len(times[value]) > 2 and value not in pinned
    ]


def _without(profile: list[int], gaps: list[_Gap]) -> list[int]:
    freed = [0] * (len(profile) + 1)
    for gap in gaps:
        if gap.start < gap.stop:
            freed[gap.start + 1] += gap.bytes
            freed[gap.stop] -= gap.bytes
    return list(map(sub, profile, accumulate(freed)))


def _gather_again(block: Block, gaps: list[_Gap]) -> None:
    """A barrier ties each new gather to another operand of its user, so that no back end merges or hoists it."""
    due: dict[int, list[_Gap]] = {}
    for gap in gaps:
        due.setdefault(gap.stop, []).append(gap)
    ops: list[Op] = []
    fresh: dict[Value, Value] = {}
    for i, op in enumerate(block.ops):
        for gap in due.get(i, ()):
            held = [
                gap.chain[0].operands[0],
                *(v for v in op.operands if v is not gap.chain[-1].result and v not in fresh),
            ][:2]
            ops.append(Op(BARRIER, held, [value.type for value in held], loc=op.loc))
            for each in gap.chain:
                ops.append(
                    Op(each.name, ops[-1].results[:1], [each.result.type], each.attrs, (), op.loc, (), each.traffic)
                )
            fresh[gap.chain[-1].result] = ops[-1].result
        if not fresh.keys().isdisjoint(op.operands):
            op.operands = [fresh.get(value, value) for value in op.operands]
        ops.append(op)
    block.ops = ops
