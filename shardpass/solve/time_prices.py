"""Works out, from the global program, which values a back end stores and which traffic it can hide."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from shardpass.analysis.loops import state_of
from shardpass.cost.tasks import UPDATES, tasks_of, update_of
from shardpass.cost.work import Work
from shardpass.graph.ops import Value
from shardpass.solve.classes import EdgeClass, OpClass
from shardpass.solve.local_costs import EdgeCosts, OpCosts
from shardpass.solve.problem import Control, Edge, Node, Problem, Scope

_SAMPLE = 4  # members of a class, which stand for all. They have the same ops around them, and so mostly fuse alike


class TimePrices:
    """Gives every class of ops its `costs`, and with a `guess` every class of edges. Work then needs no limit."""

    def __init__(self, problem: Problem, classes: list[OpClass], edges: list[EdgeClass]) -> None:
        context = problem.signatures.context
        machine = context.target.machine
        assert machine is not None
        written, read = _touches(problem)
        shares = _shares(problem, read)
        durations: dict[Node, float] = {}
        for each in classes:
            passes = [0.0] * len(each.signature.types)
            sample = each.members[:: -(-len(each.members) // _SAMPLE)]
            for node in sample:
                for port, share in enumerate(_passes(node, written, shares)):
                    passes[port] += share * each.weight / len(sample)
            each.costs = OpCosts(machine, each.signature, passes, each.weight)
            durations.update(dict.fromkeys(each.members, each.costs[each.strategy] / each.weight))
            if each.signature.rule.flops:
                each.limit = math.inf

        slacks = dict(_slacks(problem.root, durations)) if context.target.overlap != "none" else {}
        traffic = 0.0
        self._costs: dict[EdgeClass, EdgeCosts] = {}
        for group in edges:
            first = group.members[0]
            traffic += context.planner.routes(group.type, first.made, first.wanted, group.manual).price * group.weight
            slack = min([slacks.get(edge, 0.0) for edge in group.members])
            rough = 2.0 ** math.floor(math.log2(slack)) if slack >= 1 else 0.0  # so that edges share their prices
            is_stored = first.value in written or first.value.op is None
            self._costs[group] = EdgeCosts(machine, rough, 1.0, is_stored, _is_beside_product(first))
        work = sum(duration * node.weight for node, duration in durations.items())
        self._network_load = traffic / (work or 1)

    def guess(self, hidden_share: float) -> bool:
        """Traffic that other work could hide costs this share of its time, or more on a busy network.

        Says whether that changed a price.
        """
        share = min(1.0, max(hidden_share, self._network_load))
        changed = False
        for group, own in self._costs.items():
            costs = own._replace(hidden_share=share)
            changed |= bool(own.slack) and costs != group.costs
            group.costs = costs
        return changed


def _is_beside_product(edge: Edge) -> bool:
    return bool(edge.source.signature.rule.flops) or all(user.signature.rule.flops for user, _ in edge.uses)


def _touches(problem: Problem) -> tuple[dict[Value, float], dict[Value, float]]:
    """How many times each stored value is written, and how many times it is read by kernels other than products."""
    written: dict[Value, float] = {}
    read: dict[Value, float] = defaultdict(float)
    work = Work(problem.signatures.rule_of)
    for scope in problem.root.nested():
        for task in tasks_of(scope.block, problem.signatures.context.target, work):
            share = float(task.kind in ("kernel", "product"))
            if task.op.name in UPDATES:
                share = min(1.0, update_of(task.op).type.size / (task.op.result.type.size or 1))
            written.update(dict.fromkeys(task.op.results, share))
            if task.kind == "kernel":
                for value, size in task.reads.items():
                    read[value] += size / (value.type.bytes or 1) * scope.weight
    return written, read


def _shares(problem: Problem, read: dict[Value, float]) -> dict[Edge | None, float]:
    """The reads of a value are shared out among its users, since any of them may be part of the kernel that reads."""
    shares: dict[Edge | None, float] = {}
    for value, times in read.items():
        edge = problem.edges.get(value)
        if edge and (users := sum([user.weight for user, _ in edge.uses if not user.signature.rule.flops])):
            shares[edge] = times / users
    return shares


def _passes(node: Node, written: dict[Value, float], shares: dict[Edge | None, float]) -> list[float]:
    if node.signature.rule.flops:
        return [1.0] * len(node.edges)
    passes = [shares.get(edge, 0.0) for edge in node.edges[: node.signature.operands]]
    real = not node.op.name.startswith("shardpass.") or node.op.details is not None
    return passes + [written.get(value, 0.0) * real for value in node.op.results]


# A node or a piece of control flow, as the critical-path method sees it: its time, its inputs and its outputs.
_Activity = tuple[float, Sequence[Edge | None], Sequence[Edge | None]]


def _activity(step: Node | Control, scope: Scope, durations: dict[Node, float]) -> _Activity:
    if isinstance(step, Node):
        ports = step.signature.operands
        return durations[step], step.edges[:ports], step.edges[ports:]
    nodes = [node for inner in step.scopes for each in inner.nested() for node in each.steps if isinstance(node, Node)]
    nodes += step.nodes
    read = (edge for node in nodes for edge in node.edges[: node.signature.operands])
    inputs = [edge for edge in read if edge and edge.scope is scope]
    outputs = [edge for node in step.nodes if (edge := node.edges[node.signature.operands])]
    return sum(durations[node] * node.weight for node in nodes) / scope.weight, inputs, outputs


def _slacks(root: Scope, durations: dict[Node, float]) -> Iterator[tuple[Edge, float]]:
    """How long each value may be under way without lengthening the critical path of its scope.

    In a loop, what does not depend on the last trip can be fetched during it, and what only updates a buffer can be
    sent during the next.
    """
    for scope in root.nested():
        activities = [_activity(step, scope, durations) for step in scope.steps]
        trip = sum(each[0] for each in activities) if scope.is_loop else 0.0
        ready = _earliest(activities, set(state_of(scope.block)), trip)
        end = max(ready.values(), default=0.0)
        due = _latest(activities, end, trip)
        yield from ((edge, due.get(edge, end) - at) for edge, at in ready.items() if edge.scope is scope)


def _earliest(activities: list[_Activity], carried: set[Value], trip: float) -> dict[Edge, float]:
    ready: dict[Edge, float] = {}
    for time, inputs, outputs in activities:
        start = -trip
        for edge in filter(None, inputs):
            if (at := ready.get(edge)) is None:
                at = ready[edge] = 0.0 if edge.value in carried else -trip
            if at > start:
                start = at
        for edge in filter(None, outputs):
            ready[edge] = start + time
    return ready


def _latest(activities: list[_Activity], end: float, trip: float) -> dict[Edge | None, float]:
    due: dict[Edge | None, float] = {}
    for time, inputs, outputs in reversed(activities):
        is_update = trip and any(edge and edge.source.op.name in UPDATES for edge in outputs)
        unread = end + trip if is_update else end
        finish = due.get(outputs[0], unread) if outputs else end
        for edge in outputs[1:]:
            finish = min(finish, due.get(edge, unread))
        for edge in inputs:
            if finish - time < due.get(edge, math.inf):
                due[edge] = finish - time
    return due
