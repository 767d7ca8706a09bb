"""Reads targets from TOML files. docs/targets.md describes the format."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import re
import tomllib
import typing
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from shardpass.errors import Position, Remark, ShardpassError
from shardpass.limits import MAX_DEVICES
from shardpass.target.capabilities import (
    CARRIED_TYPES,
    COLLECTIVES,
    CONTROL_FLOW,
    INDEX_TYPES,
    REDUCTIONS,
    Capabilities,
)
from shardpass.target.habits import BUILT_IN, Habits, usual_habits
from shardpass.target.machine import OTHER_TYPES, Machine
from shardpass.target.names import doubt_element, doubt_ops, hint
from shardpass.target.network import Level, Pace, Topology, Torus
from shardpass.target.target import Form, Overlap, Target
from shardpass.target.wiring import Wiring

VERSION = 1
_MAX_FILES = 100  # of one target; lists of files that extend lists could otherwise take for ever to read
_MACHINE = ("compute", "memory", "network")
_ELEMENT = re.compile(rf"(?:bf|tf|f|u?i)\d+\w*|complex<f\d+>|{OTHER_TYPES}")
_CAPABILITIES = [
    field.name for kind in (Capabilities, Wiring) for field in dataclasses.fields(kind) if field.name != "wiring"
]
_HOST_BANDWIDTH = 25e9  # bytes a second: four fifths of what 16 lanes of PCIe 4 carry
_PACE = ("bandwidth", "latency", "member_latency", "ramp", "member_ramp")
_REQUIRED: Any = object()
_MAX_DIMENSIONS = 16  # of a torus or a mesh: a hypercube of 65,536 devices. Each costs time in every price

Key = tuple[str | int, ...]


def built_in_names() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.toml"))


def load(target: str | os.PathLike[str]) -> Target:
    """A built-in target by its name, or the one in a file."""
    return _target(_chain(_find(target, Path(), None)))


def loads(text: str) -> Target:
    """The target that the text of a file describes."""
    return _target(_chain(Path("<target>"), text=text))


def _target(files: list[_File]) -> Target:
    root = _Table(functools.reduce(_merged, (file.data for file in reversed(files))), (), files)
    root.allow("version", "name", "extends", "backend", "habits", *_MACHINE)
    backend = root.table("backend", {})
    switches = "fusion", "sum_in_f32", "per_axis_collectives", "partition_id", "compact_groups", "extrema_keep_nan"
    backend.allow("form", "overlap", "combine_bytes", *switches, *_CAPABILITIES)
    return Target(
        name=root.text("name") if "name" in files[0].data else files[0].path.stem,
        machine=_machine(root) if any(key in root.data for key in _MACHINE) else None,
        combine_bytes=backend.count("combine_bytes", None, least=0),
        per_axis_collectives=backend.flag("per_axis_collectives", False),
        partition_id=backend.flag("partition_id", True),
        form=backend.choice("form", typing.get_args(Form)),
        overlap=backend.choice("overlap", typing.get_args(Overlap)),
        fusion=backend.flag("fusion", True),
        habits=_habits(root.table("habits", {})),
        extrema_keep_nan=backend.flag("extrema_keep_nan", False),
        sum_in_f32=backend.flag("sum_in_f32", False),
        compact_groups=backend.flag("compact_groups", False),
        capabilities=_capabilities(backend),
        warnings=tuple(_names_of_nothing(root)),
    )


def _names_of_nothing(root: _Table) -> Iterator[Remark]:
    """They are no errors, since a later jaxlib may know the name, and so may a custom call."""
    rates = root.table("compute", {}).table("flops", {})
    for element in rates.data:
        if complaint := doubt_element(element):
            yield rates.warning(element, complaint)
    backend = root.table("backend", {})
    for key in ("missing_ops", "fenced_ops"):
        if key in backend.data and not backend.is_built_in(key):  # to list MHLO's ops means a slow import
            for pattern in backend.names(key, ()):
                if complaint := doubt_ops(pattern, or_calls=key == "missing_ops"):
                    yield backend.warning(key, complaint)


def _capabilities(backend: _Table) -> Capabilities:
    index_types = backend.names("index_types", INDEX_TYPES, INDEX_TYPES)
    if "i32" not in index_types:
        backend.fail("index_types", "must hold 'i32', in which devices are counted")
    return Capabilities(
        collectives=backend.names("collectives", COLLECTIVES, COLLECTIVES),
        reductions=backend.names("reductions", None, REDUCTIONS),
        collective_types=backend.names("collective_types", None, CARRIED_TYPES),
        index_types=index_types,
        dynamic_offsets=backend.flag("dynamic_offsets", True),
        out_of_range_indices=backend.flag("out_of_range_indices", True),
        interior_padding=backend.flag("interior_padding", True),
        missing_ops=backend.names("missing_ops", ()),
        fenced_ops=backend.names("fenced_ops", ()),
        added_control_flow=backend.names("added_control_flow", CONTROL_FLOW, CONTROL_FLOW),
        composites=backend.names("composites", ()),
        identity_calls=backend.names("identity_calls", ()),
        pointwise_calls=backend.names("pointwise_calls", ()),
        wiring=_wiring(backend),
    )


def _wiring(backend: _Table) -> Wiring:
    mesh = backend.lengths("mesh", (), "[2, 4]")
    if len(mesh) > _MAX_DIMENSIONS or math.prod(mesh) > MAX_DEVICES:
        backend.fail("mesh", f"may have at most {_MAX_DIMENSIONS} axes and {MAX_DEVICES} devices")
    whole_axes = backend.flag("whole_axis_collectives", False)
    if whole_axes and not mesh:
        backend.fail("whole_axis_collectives", "needs a 'mesh', such as [2, 4]")
    return Wiring(mesh, whole_axes, backend.lengths("group_sizes", None, "[2, 8]"))


def _habits(table: _Table) -> Habits:
    table.allow(*Habits._fields)
    usual = usual_habits()
    return Habits(
        anchor_bytes=table.count("anchor_bytes", usual.anchor_bytes, least=0),
        joins_products=table.flag("joins_products", usual.joins_products),
        queues_collectives=table.flag("queues_collectives", usual.queues_collectives),
        schedule_doubt=table.number("schedule_doubt", usual.schedule_doubt, may_be_zero=True),
        regroups_batches=table.flag("regroups_batches", usual.regroups_batches),
        fusion_reads=table.count("fusion_reads", usual.fusion_reads),
        fusion_users=table.count("fusion_users", usual.fusion_users),
        fusion_sweeps=table.number("fusion_sweeps", usual.fusion_sweeps),
        recomputes_steps=table.flag("recomputes_steps", usual.recomputes_steps),
    )


def _machine(root: _Table) -> Machine:
    compute, memory = root.table("compute"), root.table("memory")
    compute.allow("flops", "efficiency", "launch", "product_launch", "corner", "slowdown")
    memory.allow("bytes", "bandwidth", "efficiency", "host_bandwidth")
    rates, efficiency = compute.table("flops"), compute.number("efficiency", 1.0, most=1)
    for element in rates.data:
        if not _ELEMENT.fullmatch(element):
            rates.fail(element, f"is no element type, such as bf16, f32, f8, i8 or {OTHER_TYPES}")
    flops = {element: rates.number(element) * efficiency for element in rates.data}
    if not flops:
        compute.fail("flops", "needs the rate of at least one type")
    flops.setdefault(OTHER_TYPES, min(flops.values()))
    memory_rate = memory.number("bandwidth") * memory.number("efficiency", 1.0, most=1)
    launch = compute.number("launch", 0.0, may_be_zero=True)
    return Machine(
        flops=flops,
        kernel_launch=launch,
        product_launch=compute.number("product_launch", launch, may_be_zero=True),
        corner=max(1.0, compute.number("corner", math.inf)),
        slowdown=compute.number("slowdown", 0.0, may_be_zero=True),
        memory_bytes=memory.count("bytes"),
        memory_rate=memory_rate,
        host_rate=memory.number("host_bandwidth", _HOST_BANDWIDTH),
        network=_network(root.tables("network")),
        efficiency=efficiency,
        offloads="host_bandwidth" in memory.data,
    )


def _network(tables: list[_Table]) -> Topology:
    levels: list[Level] = []
    for table in tables:
        table.allow("devices", *_PACE, "torus", "one_ring", *COLLECTIVES)
        if levels and "torus" in table.data:
            table.fail("torus", "can only be the first level")
        torus = _torus(table.table("torus")) if "torus" in table.data else None
        shaped = math.prod(torus.shape) if torus and torus.shape else None
        devices = table.count("devices", shaped if shaped or table is tables[-1] else _REQUIRED)
        if shaped and devices != shaped:
            table.fail("devices", f"must be {shaped}, which is what the torus's shape holds")
        if levels and devices and devices % (inner := levels[-1].devices or 1):
            table.fail("devices", f"must be a multiple of the {inner} of the level before it")
        pace, own = _pace(table, None), []
        for kind in (kind for kind in COLLECTIVES if kind in table.data):
            table.table(kind).allow(*_PACE, "least_members")
            own.append((kind, _pace(table.table(kind), pace)))
        levels.append(Level(devices, pace, torus, tuple(own), table.flag("one_ring", False)))
    return Topology(tuple(levels), tables[-1].position("devices"))


def _pace(table: _Table, usual: Pace | None) -> Pace:
    """What the table of one kind of collective leaves out is the `usual` of its level."""
    defaults = dataclasses.asdict(usual) if usual else dict.fromkeys(_PACE, 0.0) | dict.fromkeys(_PACE[:2], _REQUIRED)
    figures = {key: table.number(key, defaults[key], may_be_zero=key != "bandwidth") for key in _PACE}
    return Pace(**figures, least_members=table.count("least_members", 1))


def _torus(table: _Table) -> Torus:
    table.allow("dimensions", "shape", "wrap", "hop_latency", "wraps_together", "first_fastest")
    shape = table.lengths("shape", (), "[4, 4, 8]")
    dimensions = table.count("dimensions", len(shape) or _REQUIRED)
    if shape and dimensions != len(shape):
        table.fail("dimensions", f"must be {len(shape)}, as in the shape")
    if not shape and dimensions > _MAX_DIMENSIONS:
        table.fail("dimensions", f"must be at most {_MAX_DIMENSIONS}")
    hop = table.number("hop_latency", 0.0, may_be_zero=True)
    switches = (table.flag(name, False) for name in ("wraps_together", "first_fastest"))
    return Torus(dimensions, shape, table.count("wrap", 1), hop, *switches)


class _File:
    def __init__(self, path: Path, text: str | None) -> None:
        self.path = path
        if "\0" in str(path):
            raise ShardpassError(f"cannot read the target: {str(path)!r} is no path")
        try:
            self.text = path.read_text(encoding="utf-8-sig") if text is None else text
            self.data = tomllib.loads(self.text)
        except OSError as failure:
            raise ShardpassError(f"cannot read the target: {failure.strerror}", Position(str(path))) from None
        except UnicodeDecodeError:
            raise ShardpassError("a target file must be UTF-8 text", Position(str(path))) from None
        except (ValueError, RecursionError) as failure:
            message, _, where = str(failure).partition(" (at ")
            line, column = map(int, re.findall(r"\d+", where) or (len(self.text.splitlines()), 1))
            rest = "".join(self.text.split("\n")[line - 1 : line])[column - 1 :] if "column" in where else ""
            message += _foreign_cause(rest)
            raise ShardpassError(f"this is not TOML: {message}", Position(str(path), line, column)) from None

    def has(self, key: Key) -> bool:
        try:
            functools.reduce(lambda data, part: data[part], key, typing.cast(Any, self.data))
        except (LookupError, TypeError):
            return False
        return True

    def position(self, key: Key) -> Position:
        """Where the last part of the key is written. tomllib keeps no positions, so the parts are sought in turn."""
        text, at, last = re.sub("#.*", lambda comment: " " * len(comment[0]), self.text), 0, ""
        for part in key:
            name, skip = (last, part) if isinstance(part, int) else (part, 0)
            found = [each.start() for each in re.finditer(rf"""(?<![\w-]){re.escape(name)}["']?\s*[=.\]]""", text)]
            at, last = next(iter([start for start in found if start >= at][skip:]), at), name
        return Position(str(self.path), text.count("\n", 0, at) + 1, at - text.rfind("\n", 0, at))


def _foreign_cause(rest: str) -> str:
    """What a copy from a page leaves in a file, if the rest of a line starts with it."""
    if rest.startswith(("```", "~~~")):
        return "; remove the Markdown fence"
    return "" if rest[:1].isascii() else f"; this is a {unicodedata.name(rest[0], 'control character').lower()}"


def _find(target: str | os.PathLike[str], beside: Path, asked_at: Position | None) -> Path:
    names = built_in_names()
    if target in names:
        return BUILT_IN / f"{target}.toml"
    path = beside / os.path.expanduser(target)
    if isinstance(target, str) and not os.path.isfile(path) and not re.search(r"[./\\]", target):
        advice = hint(target.lower(), names) or f"the built-in ones are {', '.join(names)}"
        raise ShardpassError(f"there is no target or file named {target!r}; {advice}", asked_at)
    return path


def _chain(path: Path, extended_by: tuple[str, ...] = (), text: str | None = None) -> list[_File]:
    """A file, and then those that it extends, each before those that it overrides."""
    file, inside = _File(path, text), (*extended_by, os.path.realpath(path))
    own, files = _Table(file.data, (), [file]), [file]
    if "version" not in own.data:
        own.fail("version", f"is missing: a target file begins with 'version = {VERSION}'")
    if own.count("version") > VERSION:
        own.fail("version", f"is newer than this shardpass, which reads version {VERSION}")
    names = own.names("extends", ()) if isinstance(own.data.get("extends", []), list) else [own.text("extends")]
    for name in reversed(names):
        base = _find(name, path.parent, file.position(("extends",)))
        if os.path.realpath(base) in inside:
            own.fail("extends", "leads in a circle")
        if len(inside) + len(files) > _MAX_FILES:
            own.fail("extends", f"leads to more than {_MAX_FILES} files")
        files += _chain(base, inside)
    return files


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Tables are merged key by key. Anything else is replaced, and so is the list of a network's levels."""
    both = {key for key in changes if isinstance(changes[key], dict) and isinstance(base.get(key), dict)}
    return base | {key: _merged(base[key], value) if key in both else value for key, value in changes.items()}


class _Table:
    """A table's entries, checked as they are read. An error is placed in the first of `files` that has the key."""

    def __init__(self, data: dict[str, Any], key: Key, files: list[_File]) -> None:
        self.data, self._key, self._files = data, key, files

    def position(self, name: str) -> Position:
        """That of the entry, or of the table if it has none."""
        shown = (*self._key, name) if name in self.data else self._key
        return next(file for file in self._files if file.has(shown)).position(shown)

    def is_built_in(self, name: str) -> bool:
        return Path(self.position(name).file).parent == BUILT_IN

    def fail(self, name: str, complaint: str) -> NoReturn:
        raise ShardpassError(f"{self._spelled(name)!r} {complaint}", self.position(name))

    def warning(self, name: str, complaint: str) -> Remark:
        return Remark(f"{self._spelled(name)!r} {complaint}", self.position(name), 0, "warning")

    def _spelled(self, name: str) -> str:
        return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in (*self._key, name))[1:]

    def allow(self, *names: str) -> None:
        for name in self.data:
            if name not in names:
                self.fail(name, f"is not a known key; {hint(name, names) or 'those are ' + ', '.join(names)}")

    def _get(self, name: str, default: Any, valid: typing.Callable[[Any], bool], expected: str) -> Any:
        if name not in self.data:
            return self.fail(name, f"is missing: it is {expected}") if default is _REQUIRED else default
        if not valid(self.data[name]):
            self.fail(name, f"must be {expected}, not {self.data[name]!r:.40}")
        return self.data[name]

    def table(self, name: str, default: Any = _REQUIRED) -> _Table:
        data = self._get(name, default, lambda value: isinstance(value, dict), "a table")
        return _Table(data, (*self._key, name), self._files)

    def tables(self, name: str) -> list[_Table]:
        def valid(value: Any) -> bool:
            return isinstance(value, list) and bool(value) and all(isinstance(each, dict) for each in value)

        listed = self._get(name, _REQUIRED, valid, f"a list of tables, each headed [[{name}]]")
        return [_Table(data, (*self._key, name, index), self._files) for index, data in enumerate(listed)]

    def number(self, name: str, default: Any = _REQUIRED, most: float = 1e30, may_be_zero: bool = False) -> float:
        def valid(value: Any) -> bool:
            return type(value) in (int, float) and (1 / 1e30 <= value <= most or (may_be_zero and value == 0))

        expected = "a number " + ("of at least 0" if may_be_zero else "above 0") + " and at most 1" * (most == 1)
        return float(self._get(name, default, valid, expected))

    def count(self, name: str, default: Any = _REQUIRED, least: int = 1) -> Any:
        def valid(value: Any) -> bool:
            return type(value) in (int, float) and least <= value < 2**63 and value == int(value)

        value = self._get(name, default, valid, f"a whole number of at least {least}")
        return value and int(value)

    def lengths(self, name: str, default: Any, example: str) -> Any:
        def valid(value: Any) -> bool:
            return isinstance(value, list) and all(type(length) is int and length > 0 for length in value)

        listed = self._get(name, default, valid, f"a list of lengths, such as {example}")
        return listed if listed is None else tuple(listed)

    def flag(self, name: str, default: bool) -> bool:
        return bool(self._get(name, default, lambda value: isinstance(value, bool), "true or false"))

    def text(self, name: str) -> str:
        return str(self._get(name, _REQUIRED, lambda value: isinstance(value, str) and "\0" not in value, "a string"))

    def names(self, name: str, default: Any, known: tuple[str, ...] = ()) -> Any:
        """A list of strings, each once; with `known`, some of those."""

        def valid(value: Any) -> bool:
            return isinstance(value, list) and all(isinstance(each, str) and "\0" not in each for each in value)

        listed = self._get(name, default, valid, "a list of strings")
        for each in listed if known and listed else ():
            if each not in known:
                self.fail(name, f"cannot hold {each!r}; {hint(each, known) or 'it may hold ' + ', '.join(known)}")
        return listed if listed is None else tuple(dict.fromkeys(listed))

    def choice(self, name: str, choices: tuple[str, ...]) -> Any:
        """The first is the default."""
        return self._get(name, choices[0], choices.__contains__, "one of " + ", ".join(map(repr, choices)))
