"""What an op does beside reading and writing its values: its arithmetic, which its rule states, and its traffic."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable
from typing import NamedTuple

from shardpass.analysis.loops import trip_count
from shardpass.errors import ShardpassError
from shardpass.graph.exchange import is_ragged_exchange
from shardpass.graph.ops import COLLECTIVES, CONTROL_FLOW, Block, Op, is_kept_composite
from shardpass.rules.elementwise import ELEMENTWISE
from shardpass.rules.lookup import likeness, rule_for
from shardpass.rules.rule import Rule
from shardpass.target.machine import OTHER_TYPES, Machine

_NO_PRODUCTS = COLLECTIVES.union(CONTROL_FLOW, ELEMENTWISE)
_ALGORITHM = re.compile(r"lhs_precision_type = (\w+).*num_primitive_operations = (\d+)")


class Flops(NamedTuple):
    """So many, which run at the `pace` of the machine's rate for one of the `elements`: the slowest."""

    total: float = 0.0
    elements: tuple[str, ...] = (OTHER_TYPES,)
    pace: float = 1.0
    is_known: bool = True

    def rate(self, machine: Machine) -> float:
        return min(map(machine.flop_rate, self.elements)) * self.pace


_NONE = Flops()


def flops_of(op: Op, rule: Rule) -> Flops:
    if not rule.flops or not rule.is_product:
        return Flops(rule.flops, is_known=not rule.hides_work)
    if stated := _ALGORITHM.search(op.attrs.text("algorithm")):
        element = {"tf32": "f32", "f32": "f32_highest"}.get(stated[1], stated[1])
        return Flops(rule.flops, (element,), rule.pace / max(int(stated[2]), 1))
    precisions = op.attrs.text("precision_config")
    suffix = "_highest" if "HIGHEST" in precisions else "_high" if "HIGH" in precisions else ""
    elements = (value.type.element for value in op.operands[:2])
    return Flops(rule.flops, tuple(each + suffix * (each == "f32") for each in elements), rule.pace)


class Work:
    """A *product* is an op with flops. Like ops share what is found for the first of them."""

    def __init__(self, rule_of: Callable[[Op], Rule] = rule_for) -> None:
        self._rule_of = rule_of
        self._known: dict[Hashable, Flops] = {}

    def of(self, op: Op) -> Flops:
        if op.name in _NO_PRODUCTS:
            return _NONE
        key = likeness(op)
        if key not in self._known:
            try:
                self._known[key] = (
                    self._of_all(op.regions[0]) if is_kept_composite(op) else flops_of(op, self._rule_of(op))
                )
            except ShardpassError:  # the factors that a custom call states are those of the global call
                self._known[key] = Flops(is_known=False)
        return self._known[key]

    def _of_all(self, block: Block) -> Flops:
        """All run at the rate of the largest part."""
        parts = [_NONE]
        for op in block.ops:
            if op.name in CONTROL_FLOW:
                parts += (each._replace(total=each.total * trip_count(op)) for each in map(self._of_all, op.regions))
            else:
                parts.append(self.of(op))
        return max(parts, key=lambda each: each.total)._replace(total=sum(each.total for each in parts))

    def flops(self, op: Op) -> float:
        return self.of(op).total


class Sent(NamedTuple):
    """A collective of this `kind`, on operands of so many `bytes`."""

    kind: str
    bytes: int


def sent_by(op: Op) -> Sent | None:
    """None for any other op, and for a collective whose groups are single devices."""
    if op.name in COLLECTIVES:
        if op.traffic is None and op.attrs.text("replica_groups").endswith("x1xi64>"):
            return None
        return Sent(op.name.partition(".")[2], sum([value.type.bytes for value in op.operands]))
    if is_ragged_exchange(op):  # as if the smaller buffer were full, and went to all alike
        return Sent("all_to_all", min(value.type.bytes for value in op.operands[:2]))
    return None


def passes_over_data(op: Op) -> float:
    if op.name == "stablehlo.fft":
        return len(op.attrs.ints("fft_length"))
    if op.name == "stablehlo.sort" and op.result.shape:
        return math.log2(max(2, op.result.shape[op.attrs.integer("dimension", -1)]))
    return 1.0
