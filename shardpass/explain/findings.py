"""What an explanation is made of: plain values, which the text, the JSON and the page all show."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from shardpass.cost.counts import Costs
from shardpass.cost.estimate import Economy, Estimate, Saving
from shardpass.errors import Position

_MAX_CONSTRAINTS = 5  # as many as one takes in at a glance

Role: TypeAlias = Literal["splits", "contracts", "sums", "scatters", "wants", "forbids", "occupies", "needs-whole"]
Bound: TypeAlias = Literal["flops", "memory", "launch", "network", "host"]


@dataclass(frozen=True, slots=True)
class Source:
    """An annotation or op that has a part in a collective, and what it does with the mesh `axes`.

    `what` is "argument", "result", "constraint", "the plan" or an op's name.
    Only an annotation has a `sharding`, and only an
    argument or a result has a `name`, such as `3 (params['w'])`.
    """

    role: Role
    axes: tuple[str, ...]
    what: str
    name: str
    sharding: str
    position: Position | None
    caller: Position | None  # of a constraint, since code often states all of them through one small function
    site: Position | None = None  # the position; for a constraint, that of the first frame outside such functions


@dataclass(frozen=True, slots=True)
class Cause:
    """`op` needs a value of this global `type` in the layout `after`, but it is in the layout `before`.

    The layouts are None where the op's own algorithm exchanges data, as for a halo.
    """

    op: str
    name: str
    position: Position | None
    type: str
    before: str | None
    after: str | None
    sources: tuple[Source, ...]
    site: Position | None = None


@dataclass(frozen=True, slots=True)
class Alternative:
    """Another way to run `op`, with these layouts, and the seconds that it adds if no other op changes."""

    op: str
    position: Position | None
    operands: tuple[str, ...]
    results: tuple[str, ...]
    communication_seconds: float
    compute_seconds: float


@dataclass(frozen=True, slots=True)
class Collective:
    """One collective of the per-device program. A device receives `bytes` in all its `runs` together.

    It has several `causes` if small ones were combined into it, and none if the input already had it. The times are
    those of all runs, by simulation, and None unless the target has speeds.
    """

    kind: str
    axes: tuple[str, ...]
    bytes: float
    runs: int
    conditional: bool  # it stands in a branch
    type: str  # of one device's operand
    position: Position | None
    causes: tuple[Cause, ...]
    seconds: float | None = None
    exposed_seconds: float | None = None
    next_best: Alternative | None = None  # sought for the dearest few


@dataclass(frozen=True, slots=True)
class Trial:
    """Whether a constraint's traffic is `avoidable`; if so, the `bytes` and the `seconds` that go away without it.

    Where several force the same traffic, so many `others` must go too.
    """

    source: Source
    avoidable: bool = False
    bytes: float = 0.0
    seconds: float = 0.0
    others: int = 0

    @property
    def gain(self) -> float:
        return self.seconds or self.bytes


@dataclass(frozen=True, slots=True)
class Contender:
    """A plan, with its simulated step, and the layout of each argument."""

    title: str
    seconds: float
    exposed_seconds: float
    peak_bytes: int
    fits: bool
    layouts: tuple[str, ...]
    mesh: dict[str, int]
    microbatches: int


@dataclass(frozen=True, slots=True)
class Change:
    """With these `arguments` in the layout `after`, a step saves so many `seconds`, and holds `peak_bytes`."""

    arguments: tuple[int, ...]
    before: str
    after: str
    seconds: float
    peak_bytes: int


@dataclass(frozen=True, slots=True)
class Advice:
    """The first plan is the one in use. `changes` is None if the planner chose it. Arguments count by leaf."""

    plans: tuple[Contender, ...]
    changes: tuple[Change, ...] | None
    argument_names: tuple[str, ...]
    argument_bytes: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Spent:
    """The time of one line's kernels, or one scope's, and of the waits for its collectives. `op` takes most of it."""

    position: Position | None
    scope: str
    op: str
    seconds: float
    bound: Bound
    flops_utilization: float  # the share of the peak that its products reach over that time


@dataclass(frozen=True, slots=True)
class Profile:
    """Each list adds up to the step, and has the dearest first."""

    by_line: tuple[Spent, ...]
    by_scope: tuple[Spent, ...]
    flops_utilization: float
    tokens_per_second: float | None


@dataclass(frozen=True, slots=True)
class Findings:
    """All that there is to say, each list with the dearest first. `module_file` is the MLIR's own."""

    groups: Sequence[Sequence[Collective]]
    costs: Costs
    estimate: Estimate | None
    savings: Sequence[Saving]
    trials: Sequence[Trial]
    argument_names: Sequence[str]
    module_file: str | None
    advice: Advice | None = None
    profile: Profile | None = None
    economies: Sequence[Economy] = ()
    devices: int = 1

    def share(self, received: float) -> float:
        return received / (sum(group[0].bytes * len(group) for group in self.groups) or 1)


def dearness(group: Sequence[Collective]) -> tuple[float, float, float]:
    """The exposed seconds, all seconds, and the bytes."""
    exposed, seconds = sum(each.exposed_seconds or 0.0 for each in group), sum(each.seconds or 0.0 for each in group)
    return exposed, seconds, group[0].bytes * len(group)


def alike(collectives: Iterable[Collective], module_file: str | None) -> list[list[Collective]]:
    """Groups that differ only as a model's repeated layers do, dearest first."""
    groups: dict[object, list[Collective]] = {}
    for each in collectives:
        causes = frozenset(likeness(cause, module_file) for cause in each.causes)
        written = None if causes else _written(each.position, module_file)
        key = each.kind, each.axes, each.type, each.bytes, each.runs, each.conditional, causes, written
        groups.setdefault(key, []).append(each)
    return sorted(groups.values(), key=dearness, reverse=True)


def likeness(cause: Cause, module_file: str | None) -> object:
    """What a cause shares with those of other layers: all but its ports and the lines of the module itself."""
    sources = frozenset(
        (each.role, each.axes, None if each.name else identity(each, module_file)) for each in cause.sources
    )
    return cause.op, _written(cause.site, module_file), cause.type, cause.before, cause.after, sources


def costly_constraints(collectives: Iterable[Collective], module_file: str | None) -> list[Source]:
    """The few constraints that have a part in the most bytes.

    A wrong one may cause many small collectives, none of which would come first alone.
    """
    totals: dict[object, tuple[Source, float]] = {}
    for collective in collectives:
        for cause in collective.causes:
            own = (each for each in cause.sources if each.what == "constraint")
            for key, source in {identity(each, module_file): each for each in own}.items():
                first, total = totals.get(key, (source, 0.0))
                totals[key] = first, total + collective.bytes / len(collective.causes)
    return [source for source, _ in sorted(totals.values(), key=lambda total: -total[1])[:_MAX_CONSTRAINTS]]


def identity(source: Source, module_file: str | None) -> object:
    """Constraints are one if the same line asks for the same sharding, or, with no line known, if they ask alike."""
    return source.sharding, _written(source.site, module_file)


def _written(position: Position | None, module_file: str | None) -> Position | None:
    return position if position and position.file != module_file else None
