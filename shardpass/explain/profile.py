"""Where the time of the simulated step goes: by source line, and by name scope."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from jaxlib.mlir import ir

from shardpass.cost.simulation import Simulation
from shardpass.cost.timeline import Span
from shardpass.errors import Position
from shardpass.explain import tables
from shardpass.explain.findings import Bound, Profile, Spent
from shardpass.graph.ops import Op
from shardpass.units import duration, quantity

_MAX_NESTING = 32  # calls; locations share their parts, so a small file can spell an exponential tree
_SCOPE_DEPTH = 3  # parts of a scope in the table by scope: the pass, a kind of layer, and a part of it
_NEARLY_ALL = 0.8  # of the step
# JAX's own parts of a name stack, and an einsum's formula, which say nothing of the model.
_PLUMBING = re.compile(
    r"p?jit\(.*\)|while|body|cond|closed_call|checkpoint|shard_map|custom_[jv][vj]p_call\w*|branch_.*|.*->.*"
)
_TRANSFORMATION = re.compile(r"\b(?:transpose|jvp|vmap)\(")


def profile(step: Simulation, site: Callable[[Op], Position | None], tokens: int | None) -> Profile:
    machine = step.target.machine
    assert machine is not None
    scope_of = functools.cache(lambda attribute, loc: _scope(loc))
    launches: list[tuple[tuple[str, ...], Op, Bound, float, float]] = []
    for span, runs in step.timeline.every_span():
        op = span.task.op
        if span.inner or not (seconds := (span.exposed if span.on_network else span.seconds) * runs):
            continue
        flops = step.simulator.work.of(op)
        multiplying = flops.total / flops.rate(machine) if span.task.kind == "product" else 0.0
        ideal = multiplying * flops.pace * machine.efficiency * runs
        bound = _bound(span, multiplying, span.task.touched / machine.memory_rate)
        launches.append((scope_of(op.loc.attr, op.loc) if op.loc else ("",), op, bound, seconds, ideal))
    lines, scopes = defaultdict[tuple[Position | None, str], _Tally](_Tally), defaultdict[str, _Tally](_Tally)
    outer = _wrappers([(scope[1:], seconds) for scope, _, _, seconds, _ in launches])
    for (phase, *names), op, bound, seconds, ideal in launches:
        parts = [*filter(None, [phase]), *(names[len(outer) :] if tuple(names[: len(outer)]) == outer else names)]
        for tally in (lines[site(op), "/".join(parts)], scopes["/".join(parts[:_SCOPE_DEPTH])]):
            tally.add(op, bound, seconds, ideal)
    return Profile(
        by_line=_ranked([tally.spent(*key) for key, tally in lines.items()]),
        by_scope=_ranked([tally.spent(None, scope) for scope, tally in scopes.items()]),
        flops_utilization=sum(ideal for *_, ideal in launches) / (step.seconds or 1),
        tokens_per_second=tokens / step.seconds if tokens and step.seconds else None,
    )


def _wrappers(spent: Sequence[tuple[tuple[str, ...], float]]) -> tuple[str, ...]:
    """The outer names that nearly all the time is spent within, but for the last. They tell nothing apart."""
    within = defaultdict[tuple[str, ...], float](float)
    for names, seconds in spent:
        for depth in range(len(names) + 1):
            within[names[:depth]] += seconds
    return max((names for names in within if within[names] >= _NEARLY_ALL * within[()]), key=len, default=())[:-1]


class _Tally:
    def __init__(self) -> None:
        self._bounds, self._ops, self._ideal = defaultdict[Bound, float](float), defaultdict[str, float](float), 0.0

    def add(self, op: Op, bound: Bound, seconds: float, ideal: float) -> None:
        self._bounds[bound] += seconds
        self._ops[op.title.removeprefix("stablehlo.")] += seconds
        self._ideal += ideal

    def spent(self, position: Position | None, scope: str) -> Spent:
        seconds, op = sum(self._bounds.values()), max(self._ops, key=self._ops.__getitem__)
        return Spent(
            position, scope, op, seconds, max(self._bounds, key=self._bounds.__getitem__), self._ideal / seconds
        )


def _ranked(rows: list[Spent]) -> tuple[Spent, ...]:
    return tuple(sorted(rows, key=lambda each: -each.seconds))


def _bound(span: Span, multiplying: float, moving: float) -> Bound:
    if span.on_network:
        return "host" if span.task.kind == "transfer" else "network"
    if max(multiplying, moving) < span.seconds / 2:
        return "launch"
    return "flops" if multiplying > moving else "memory"


def _scope(location: ir.Location) -> tuple[str, ...]:
    """The pass, if any, and then the names, like `backward`, `layer_*` and `attention`. Layers differ in a number."""
    stack = "/".join(name.rpartition("/")[0] for name in _names(location, _MAX_NESTING))
    phase = "recomputed" if "rematted_computation" in stack else "backward" if "transpose(" in stack else ""
    parts = (part for part in stack.split("/") if not _PLUMBING.fullmatch(_bare(part)))
    named = (re.sub(r"\d+", "*", _bare(part)) for part in parts if _bare(part) != "rematted_computation")
    return phase or "forward" * ("jvp(" in stack), *filter(None, named)


def _bare(part: str) -> str:
    part = _TRANSFORMATION.sub("", part)
    return part[: len(part) - max(0, part.count(")") - part.count("("))]


def _names(location: ir.Location, depth: int) -> Iterator[str]:
    """The name stacks of the calls that were inlined, and then the op's own. Each ends with a primitive's name."""
    match ir.Location.from_attr(location.attr, location.context):
        case ir.CallSiteLoc() as call if depth:
            yield from _names(call.caller, depth // 2)
            yield from _names(call.callee, depth // 2)
        case ir.NameLoc() as named:
            yield named.name_str


def summary(found: Profile, devices: int) -> str:
    words = f"Products use {found.flops_utilization:.0%} of the peak flops over the step (MFU, with what is recomputed)"
    if (rate := found.tokens_per_second) is None:
        return words
    return f"{words}; {quantity(rate)} tokens a second, {quantity(rate / devices)} for each device"


def rows(spent: Sequence[Spent], most: int, place: Callable[[Position | None], str] | None) -> tables.Rows:
    """Without `place` they are by scope."""
    total, shown = sum(each.seconds for each in spent) or 1, spent[:most]
    has_scopes = any(each.scope for each in shown)
    table = [["time", "share", "bound by", "of peak", "mostly", *["line"] * bool(place), *["scope"] * has_scopes]]
    for each in shown:
        figures = [duration(each.seconds), f"{each.seconds / total:.0%}", each.bound]
        figures.append(f"{each.flops_utilization:.0%}" if each.flops_utilization else "-")
        table.append([*figures, each.op, *([place(each.position)] if place else []), *[each.scope] * has_scopes])
    if rest := sum(each.seconds for each in spent[most:]):
        others = [duration(rest), f"{rest / total:.0%}", "", "", f"{len(spent) - most:,} others"]
        table.append(others + [""] * (len(table[0]) - len(others)))
    return table
