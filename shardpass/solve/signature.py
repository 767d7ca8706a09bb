"""Ops that look alike share one signature, so a repeated layer costs look-ups."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from shardpass.cost.tasks import tasks_of
from shardpass.cost.timeline import Simulator
from shardpass.cost.work import Work, sent_by
from shardpass.graph.ops import Block, Op, Value, inherit_notes, is_kept_composite
from shardpass.placement.devices import Devices
from shardpass.rules.lookup import likeness, rule_for
from shardpass.rules.rule import Rule, Site
from shardpass.solve.memos import Memos, memos_for
from shardpass.solve.strategies import Outline, Strategies, Strategy
from shardpass.spmd.builder import DeviceBuilder, DeviceContext, record, traffic_price
from shardpass.spmd.routing import crossed_axes
from shardpass.target.target import DEFAULT_BANDWIDTH, Target

# Of a device's memory over its links, where no machine says. The built-in ones have between 7 and 14.
_MEMORY_SPEEDUP = 10


class Signature:
    """A kind of op, with its strategies and their code. Ports are numbered through the operands, then the results."""

    def __init__(self, op: Op, rule: Rule, context: DeviceContext, memos: Memos) -> None:
        self.op, self.context, self.rule = op, context, rule
        self._rules = (self.rule, *self.rule.alternatives)
        self._codes: dict[Strategy, Block] = {}
        outline = Outline.of(op, self.rule)
        self.types, self.operands = outline.types, len(op.operands)
        if any(rule.moves for rule in self._rules):  # only this op's own code tells their prices
            self.strategies = Strategies(outline, self._rules, context.planner, price=self._price)
        else:
            self.strategies = memos.strategies(outline, self._rules)

    def code(self, strategy: Strategy) -> Block:
        """One device's code, from the tiles of the operands to those of the results."""
        code = self._codes.get(strategy)
        if code is None:
            code = self._codes[strategy] = self._recorded(strategy)
        return code

    def _recorded(self, strategy: Strategy) -> Block:
        rule, layouts, n = self._rules[self.strategies.rules.index(strategy.rule)], strategy.layouts, self.operands

        def build(b: DeviceBuilder, *operands: Value) -> Sequence[Value]:
            site = Site(b, self.op, rule, strategy.split, operands, layouts[:n], layouts[n:])
            return rule.lower(site) if rule.lower else site.same(site.neutral_operands())

        tiles = [type.local(layout) for type, layout in zip(self.types, layouts)]
        code = record(self.context, self.op.manual, tiles[:n], build)
        assert [value.type for value in code.results] == tiles[n:], f"{self.op.title} gives wrong tiles"
        inherit_notes(self.op, code.ops, code.results)
        return code

    def _price(self, strategy: Strategy) -> float:
        target = self.context.target
        if self.rule.sends and (sent := sent_by(self.op)):
            tile, axes = self.types[0].local(strategy.layouts[0]), crossed_axes(self.op, self.op.manual[0].grid)
            return target.collective_price(sent.kind, tile.bytes, axes) if axes else 0.0
        code = self.code(strategy)
        price = traffic_price(code, target)
        if self.is_opened(strategy):
            touched = sum(task.touched for task in tasks_of(code, target, Work()))
            rate = target.machine.memory_rate if target.machine else _MEMORY_SPEEDUP * DEFAULT_BANDWIDTH
            price += max(0.0, touched - strategy.touched) * DEFAULT_BANDWIDTH / rate
        return price

    def is_opened(self, strategy: Strategy) -> bool:
        """Whether it is a composite that falls into the ops of its decomposition, whose values are then stored."""
        if not is_kept_composite(self.op):
            return False
        name = self.op.attrs.string("name")
        return not any(is_kept_composite(op) and op.attrs.string("name") == name for op in self.code(strategy).ops)


class Signatures:
    """The signatures of a program's ops. That of a composite takes a solver, and so `composite_rule` is given."""

    def __init__(self, devices: Devices, target: Target, composite_rule: Callable[[Op, Signatures], Rule]) -> None:
        self._composite_rule = composite_rule
        self.memos = memos_for(devices, target)
        self.context = DeviceContext(devices, target, self.memos.planner)
        self.simulator = Simulator(target, devices)
        self._known: dict[tuple[object, ...], Signature] = {}

    def of(self, op: Op) -> Signature:
        key = likeness(op)
        found = self._known.get(key)
        if found is None:
            rule = self._composite_rule(op, self) if is_kept_composite(op) else rule_for(op)
            found = self._known[key] = Signature(op, rule, self.context, self.memos)
        return found

    def rule_of(self, op: Op) -> Rule:
        return self.of(op).rule
