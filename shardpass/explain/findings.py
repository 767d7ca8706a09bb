"""What an explanation is made of: plain values, which the text, the JSON and the page all show."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from shardpass.errors import Position

Role: TypeAlias = Literal["splits", "contracts", "sums", "wants", "forbids", "occupies", "needs-whole"]


@dataclass(frozen=True, slots=True)
class Source:
    """An annotation or op that has a part in a collective, and what it does with the mesh `axes`.

    `what` is "argument", "result", "constraint" or an op's name. Only an annotation has a `sharding`, and only an
    argument or a result has a `name`, such as `3 (params['w'])`.
    """

    role: Role
    axes: tuple[str, ...]
    what: str
    name: str
    sharding: str
    position: Position | None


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


@dataclass(frozen=True, slots=True)
class Collective:
    """One collective of the per-device program. A device receives `bytes` in all its `runs` together.

    It has several `causes` if small ones were combined into it, and none if the input already had it.
    """

    kind: str
    axes: tuple[str, ...]
    bytes: float
    runs: int
    conditional: bool  # it stands in a branch
    type: str  # of one device's operand
    position: Position | None
    causes: tuple[Cause, ...]


def alike(collectives: Iterable[Collective], module_file: str | None) -> list[list[Collective]]:
    """Groups that differ only as a model's repeated layers do, dearest first."""
    groups: dict[object, list[Collective]] = {}
    for each in collectives:
        causes = frozenset(likeness(cause, module_file) for cause in each.causes)
        written = None if causes else _written(each.position, module_file)
        key = each.kind, each.axes, each.type, each.bytes, each.runs, each.conditional, causes, written
        groups.setdefault(key, []).append(each)
    return sorted(groups.values(), key=lambda group: -group[0].bytes * len(group))


def likeness(cause: Cause, module_file: str | None) -> object:
    """What a cause shares with those of other layers: all but the ports' names and the lines of the module itself."""
    sources = tuple((s.role, s.axes, s.what, s.sharding, _written(s.position, module_file)) for s in cause.sources)
    return cause.op, _written(cause.position, module_file), cause.type, cause.before, cause.after, sources


def _written(position: Position | None, module_file: str | None) -> Position | None:
    return position if position and position.file != module_file else None
