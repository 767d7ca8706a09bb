"""Spreads shardings from the annotations to every value, along the factors of the rules.

Axes are only ever appended to open dimensions, so it ends. Conflicts are settled by order: users' priorities first,
then the kind of op, then the size of the tensor that an axis comes from.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from shardpass.graph.ops import CONSTRAINT, Op
from shardpass.interning import Interned
from shardpass.layout import Annotation, Axes, Layout, clashes, common_prefix, count
from shardpass.rules.layouts import PASSED, PORT
from shardpass.rules.rule import Flow, Parallel, Pinned, Rule
from shardpass.solve.problem import Edge, Node, Problem
from shardpass.solve.signature import Signature, joined_dim, project


class _State(Interned):
    """A value's sharding so far: which dimensions may still grow, and the bits of the axes that they may not take."""

    __slots__ = ("layout", "open", "reserved")
    layout: Layout
    open: tuple[bool, ...]
    reserved: int

    def __new__(cls, layout: Layout, open: tuple[bool, ...], reserved: int) -> _State:
        return cls._intern((layout, open, reserved))

    def _fill(self, *fields: Any) -> None:
        self.layout, self.open, self.reserved = fields


class _Mode(NamedTuple):
    forward: bool = True
    backward: bool = True
    every_factor: bool = True


_BOTH, _FORWARD, _BACKWARD = _Mode(), _Mode(backward=False), _Mode(forward=False)
_PARALLEL, _PARALLEL_BACKWARD = _Mode(every_factor=False), _Mode(forward=False, every_factor=False)
# What each kind of op may do in each phase. The first phase is only for ops whose operands have no other user.
_PHASES: dict[Flow, tuple[_Mode | None, ...]] = {
    Flow.FIRST: (_BOTH,) * 5,
    Flow.FORWARD_FIRST: (_FORWARD, _FORWARD, _PARALLEL, _BOTH, _BOTH),
    Flow.NORMAL: (None, None, _PARALLEL, _BOTH, _BOTH),
    Flow.BACKWARD_FIRST: (None, None, _PARALLEL_BACKWARD, _BACKWARD, _BOTH),
    Flow.FORWARD_ONLY: (_FORWARD,) * 5,
    Flow.BACKWARD_ONLY: (_BACKWARD,) * 5,
    Flow.NEVER: (None,) * 5,
}

_States = tuple[_State | None, ...]


def propagate(problem: Problem) -> None:
    """Set the `layout` of every edge."""
    stated = _annotations(problem)
    blank = {
        rank: _State(Layout.replicated(rank), (True,) * rank, 0)
        for rank in {e.type.rank for e in problem.edges.values()}
    }
    states: dict[Edge | None, _State | None] = {edge: blank[edge.type.rank] for edge in problem.edges.values()}
    states[None] = None
    nodes = [node for node in problem.nodes if node.signature.rule.factors] + _group_nodes(problem)
    neighbours: dict[Edge | None, list[Node]] = defaultdict(list)
    for node in nodes:
        for edge in node.edges:
            neighbours[edge].append(node)

    steps: dict[tuple[object, ...], list[tuple[int, _State]]] = {}
    for priority in sorted({0, *(p for annotation in stated.values() for p in annotation.priorities)}):
        for edge, annotation in stated.items():
            states[edge] = _activated(states[edge] if priority else None, annotation, priority)
        done: dict[Node, _Mode | None] = {}  # the mode in which a node has nothing more to add
        for phase in range(5):
            modes = {node: mode for node in nodes if (mode := _PHASES[node.signature.rule.flow][phase])}
            if not phase:
                modes = {node: mode for node, mode in modes.items() if not _shares_an_operand(node)}
            queue = deque([node for node, mode in modes.items() if done.get(node) is not mode])
            queued = set(queue)
            while queue:
                node = queue.popleft()
                queued.remove(node)
                mode = done[node] = modes[node]
                key = (node.signature, mode, *[states[edge] for edge in node.edges])
                changes = steps.get(key)
                if changes is None:
                    changes = steps[key] = _step(node.signature, mode, tuple(states[edge] for edge in node.edges))
                for port, state in changes:
                    if states[changed := node.edges[port]] is key[2 + port]:  # else a value is at two ports
                        states[changed] = state
                        for other in neighbours[changed]:
                            done[other] = None
                            if other not in queued and other in modes:
                                queued.add(other)
                                queue.append(other)
    for edge in problem.edges.values():
        final = states[edge]
        assert final is not None
        edge.layout = final.layout


def _shares_an_operand(node: Node) -> bool:
    return any(edge and len(edge.uses) > 1 and edge.type.rank for edge in node.edges[: node.signature.operands])


def _annotations(problem: Problem) -> dict[Edge, Annotation]:
    """What is stated of each value. A closed constraint also speaks for its operand, unless another disagrees."""
    stated: dict[Edge, Annotation] = {}
    inherited: dict[Edge, set[Annotation]] = defaultdict(set)
    for op in (*(node.op for node in problem.nodes if node.op.name in (PORT, CONSTRAINT)), *problem.hints):
        annotation = op.info if op.name == PORT else op.info.annotation
        if annotation is None:
            continue
        if op.results:
            stated[problem.edges[op.result]] = annotation
        speaks = op.name == CONSTRAINT and op.info.backward and (op.info.binds_operand or not any(annotation.open))
        if speaks and (operand := problem.edges.get(op.operands[0])):
            inherited[operand].add(annotation)
    return {edge: each.pop() for edge, each in inherited.items() if len(each) == 1} | stated


def _group_nodes(problem: Problem) -> list[Node]:
    """An identity among the members of each sharding group."""
    members: dict[tuple[object, ...], list[Edge]] = defaultdict(list)
    for op in problem.hints:
        if op.info.group is not None and (edge := problem.edges.get(op.operands[0])):
            members[op.info.group, edge.type.shape, edge.manual].append(edge)
    nodes = []
    for edges in members.values():
        op = Op(PASSED, [edge.value for edge in edges], (), manual=edges[0].manual)
        nodes.append(Node(op, problem.signatures.of(op), 1.0))
        nodes[-1].edges += edges
    return nodes


def _activated(state: _State | None, annotation: Annotation, priority: int) -> _State:
    """Until its priority comes, a dimension is closed and empty, and its axes are kept for it."""
    own = annotation.layout
    dims = [
        () if rank > priority else state.layout.dims[d] if state and rank < priority else own.dims[d]
        for d, rank in enumerate(annotation.priorities)
    ]
    is_open = tuple(flag and rank <= priority for flag, rank in zip(annotation.open, annotation.priorities))
    return _State(Layout(dims, own.partial), is_open, clashes((*own.axes, *own.partial, *annotation.replicated)))


def _step(signature: Signature, mode: _Mode, states: _States) -> list[tuple[int, _State]]:
    """Project the shardings onto the factors, pick the axes of each factor, and extend the ports that can take them."""
    rule, operands = signature.rule, signature.operands
    if not signature.barred and not any(state and state.layout.axes for state in states):
        return []
    held = [project(rule, port, state.layout) if state else {} for port, state in enumerate(states)]
    alike = len(set(filter(None, rule.ports))) == 1
    if alike and len({state.layout.dims for state in states if state and state.open}) == 1:
        return []
    elementwise = alike and rule.flow is Flow.FIRST and rule.lower is None

    offers = []
    for index, factor in enumerate(rule.factors):
        if isinstance(factor, Pinned):
            offers.append(((-1e30, 0, 0), index, factor.axes))
        elif factor.propagates and (mode.every_factor or isinstance(factor, Parallel)):
            sources = [
                (port, own[index])
                for port, own in enumerate(held)
                if own.get(index) and (mode.forward if port < operands else mode.backward)
            ]
            if axes := _agreed([axes for _, axes in sources]):
                size, port = min((-signature.types[p].size, p) for p, own in sources if len(own) >= len(axes))
                offers.append(((size, -count(axes) if elementwise else 0, port), index, axes))
    offers.sort(key=lambda offer: offer[:2])

    changes = []
    for port in (*range(operands, len(states)), *range(operands)):
        state = states[port]
        if state is None or not offers or not (mode.backward if port < operands else mode.forward):
            continue
        # An elementwise operand gains no more than the result has.
        bound = (
            held[operands] if elementwise and port < operands < len(states) and signature.op.name != PASSED else None
        )
        own = held[port]
        news = [
            (i, common_prefix(axes, bound[i]) if bound else axes) for _, i, axes in offers if own.get(i, axes) != axes
        ]
        if news and (layout := _extended(rule, port, state, own, news, signature)) is not state.layout:
            changes.append((port, _State(layout, state.open, state.reserved)))
            held[port] = project(rule, port, layout)
    return changes


def _agreed(lists: Sequence[Axes]) -> Axes:
    """The longest list that agrees with each as far as that one goes."""
    longest = max(lists, key=len, default=())
    for axes in lists:
        if len(shared := common_prefix(longest, axes)) < min(len(axes), len(longest)):
            longest = shared
    return longest


def _extended(
    rule: Rule, port: int, state: _State, held: dict[int, Axes], offers: list[tuple[int, Axes]], signature: Signature
) -> Layout:
    dims, shape = list(state.layout.dims), signature.types[port].shape
    used = state.reserved | clashes(state.layout.axes)
    split = [held.get(index, ()) for index in range(len(rule.factors))]
    for index, offered in offers * 2:  # twice, since a minor factor waits for the major ones
        own = split[index]
        dim = next((d for d, factors in enumerate(rule.ports[port]) if index in factors), None)
        if dim is None or not state.open[dim] or shape[dim] <= 1 or offered[: len(own)] != own:
            continue
        taken = used | (0 if isinstance(rule.factors[index], Pinned) else signature.barred)
        for axis in offered[len(own) :]:
            wider = [*split[:index], (*split[index], axis), *split[index + 1 :]]
            if axis.bit & taken or joined_dim(rule, rule.ports[port][dim], wider) != (*dims[dim], axis):
                break
            split, dims[dim], used = wider, (*dims[dim], axis), used | axis.clash
    return Layout(dims, state.layout.partial)
