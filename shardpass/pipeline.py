"""The pipeline, as one table, and the passes that it names."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import pkgutil
import typing
from collections.abc import Callable, Iterable
from enum import IntEnum, auto
from typing import Any, ClassVar, NamedTuple

from jaxlib.mlir import ir

from shardpass import extensions
from shardpass.cost.simulation import Simulation
from shardpass.errors import ShardpassError
from shardpass.options import Options
from shardpass.stages import Stage
from shardpass.target.capabilities import EVERYTHING
from shardpass.target.target import Target
from shardpass.tune.evaluation import BoundPass, Context
from shardpass.tune.objective import Objective


class Phase(IntEnum):
    """A pass evaluates its proposals by the passes of the later phases, up to the end of `OVERLAP`."""

    COMPLETE = auto()  # the input, which stays MLIR
    ANNOTATE = auto()
    PROPAGATE = auto()
    SEARCH = auto()
    LOWER = auto()
    OVERLAP = auto()
    CHECK = auto()
    ADAPT = auto()  # to a back end


class Row(NamedTuple):
    """A pass runs by default if the options and the target say `when`. They also give it these `fields`."""

    phase: Phase
    name: str
    when: Callable[[Options, Target], object] = lambda options, target: True
    fields: str = ""


def _optimizing(options: Options, target: Target) -> bool:
    return options.optimize > 0


def _timed(options: Options, target: Target) -> bool:
    return options.optimize > 0 and target.machine is not None


def _limited(options: Options, target: Target) -> bool:
    return options.memory_budget is not None or target.machine is not None


PIPELINE = (
    Row(Phase.COMPLETE, "refine-shapes", lambda o, t: o.argument_shapes is not None, "shapes"),
    Row(Phase.COMPLETE, "ignore-annotations", lambda o, t: o.ignore_annotations),
    Row(Phase.COMPLETE, "shard-arguments", lambda o, t: o.mesh is not None, "mesh specs"),
    Row(Phase.ANNOTATE, "import-shardings", fields="num_partitions recount open_arguments open_results"),
    Row(Phase.ANNOTATE, "simplify"),
    Row(Phase.ANNOTATE, "auto-shard", lambda o, t: o.auto, "recompute microbatch offload keep_signature"),
    Row(Phase.ANNOTATE, "place-axes", lambda o, t: o.optimize and not o.auto and t.capabilities.wiring.limits_groups),
    Row(Phase.PROPAGATE, "spread-shardings"),
    Row(Phase.PROPAGATE, "unfold-reshapes"),
    Row(Phase.PROPAGATE, "fuse-ops"),
    Row(Phase.PROPAGATE, "propagate"),
    Row(Phase.SEARCH, "follow-indices", _optimizing),
    Row(Phase.SEARCH, "fuse-stencils", _timed),
    Row(Phase.SEARCH, "choose-layouts", _optimizing, "keep_signature thorough"),
    Row(Phase.SEARCH, "restructure", _optimizing, "keep_signature thorough"),
    Row(Phase.LOWER, "partition"),
    Row(Phase.LOWER, "limit-memory", _optimizing),
    Row(Phase.OVERLAP, "split-chains", _timed),
    Row(Phase.OVERLAP, "form-rings", _timed),
    Row(Phase.OVERLAP, "combine-collectives", _optimizing),
    Row(Phase.OVERLAP, "bundle-permutes", _timed),
    Row(Phase.OVERLAP, "rotate-loops", _timed),
    Row(Phase.OVERLAP, "schedule", _timed),
    Row(Phase.OVERLAP, "anchor-collectives", _optimizing),
    Row(
        Phase.CHECK,
        "fit-memory",
        lambda o, t: _limited(o, t) and o.optimize and not o.auto,
        "recompute microbatch offload",
    ),
    Row(Phase.CHECK, "check-memory", _limited, "fail"),
    Row(Phase.ADAPT, "legalize", lambda o, t: t.capabilities != EVERYTHING or t.per_axis_collectives),
    Row(Phase.ADAPT, "specialize", lambda o, t: o.device is not None, "device"),
    Row(Phase.ADAPT, "make-offsets-static", lambda o, t: not t.has("dynamic_offsets")),
    Row(Phase.ADAPT, "add-id-argument", lambda o, t: o.id_argument),
    Row(Phase.ADAPT, "remove-partition-id", lambda o, t: not (t.partition_id or o.id_argument)),
    Row(Phase.ADAPT, "make-async", lambda o, t: t.overlap == "async" and o.form != "external"),
    Row(Phase.ADAPT, "to-replica-form", lambda o, t: o.form == "replica"),
    Row(Phase.ADAPT, "to-wrapped-form", lambda o, t: o.form == "wrapped", "any_signature"),
    Row(Phase.ADAPT, "to-external-form", lambda o, t: o.form == "external"),
    Row(Phase.ADAPT, "expand-missing-ops", lambda o, t: t.capabilities != EVERYTHING),
    Row(Phase.ADAPT, "compact-groups", lambda o, t: t.compact_groups and o.form in ("partition", "replica")),
)
_PHASES = {row.name: row.phase for row in PIPELINE}
_BUILT_IN = "shardpass.passes"
_registry: dict[str, type[Pass]] = {}


class Pass:
    """One named step. Subclass it as a frozen dataclass, `class X(Pass, name="kebab-name")`, which registers it.

    The fields are its options and the docstring is its help. A pass from outside overrides `run`. A built-in one
    overrides `apply`, whose annotations declare the stages that it takes and gives.
    """

    __slots__ = ()
    name: ClassVar[str]

    def __init_subclass__(cls, name: str | None = None) -> None:
        name = name or cls.__dict__.get("name")  # `dataclass(slots=True)` makes the class again, without keywords
        if name is None:
            return
        if not all(word.isascii() and word.isalnum() and word == word.lower() for word in name.split("-")):
            raise ValueError(f"a pass's name is lower-case words joined by hyphens, unlike {name!r}")
        other = _registry.get(name)
        owner = other.__module__ if other else _built_in_module(name)
        if owner not in (None, cls.__module__) or (other and other.__name__ != cls.__name__):
            raise ValueError(f"the pass name {name!r} is taken, by {owner}")
        cls.name = name
        _registry[name] = cls

    def run(self, program: Any) -> None:
        program.apply(self)

    def apply(self, program: Any, context: Context) -> Stage:
        """The pass owns `program`, and may build its result from the parts."""
        raise NotImplementedError

    def could_hide(self, step: Simulation) -> float:
        """For a pass of overlap: the most seconds of waiting that it could end."""
        return step.exposed_seconds

    def configure(self, options: Options) -> Options:
        """The options, with what this pass's own say of them. They are settled before the first pass runs."""
        return options


class Stages(NamedTuple):
    takes: tuple[type, ...]
    gives: tuple[type, ...]


@functools.cache
def stages_of(apply: Callable[..., Stage]) -> Stages:
    """Those that the `apply` of a kind of pass declares."""
    hints = typing.get_type_hints(apply) if apply is not Pass.apply else {}
    declared = (hints.get(key, ir.Module) for key in ("program", "return"))
    return Stages(*(typing.get_args(each) or (each,) for each in declared))


def phase_of(built_in: Pass) -> Phase:
    return _PHASES.get(built_in.name, Phase.ADAPT)


def names_in(phase: Phase) -> list[str]:
    return [row.name for row in PIPELINE if row.phase is phase]


def default_passes(
    options: Options,
    first: Phase = Phase.COMPLETE,
    last: Phase = Phase.ADAPT,
    *,
    keep_signature: bool = False,
    any_signature: bool = False,
) -> list[Pass]:
    """With `keep_signature`, arguments and results keep their propagated layouts.

    With `any_signature`, the caller passes tiles, and does not read the shardings off the wrapped form.
    """
    target = options.make_target()
    values = options.pass_fields() | {"keep_signature": keep_signature, "any_signature": any_signature}
    rows = (row for row in PIPELINE if first <= row.phase <= last and row.when(options, target))
    return [create(row.name, **{name: values[name] for name in row.fields.split()}) for row in rows]


def contexts(passes: Iterable[Pass], options: Options, target: Target, verifies: bool) -> dict[Phase, Context]:
    """That of each phase. Passes that stop short of `partition` are taken to be followed by the default ones."""
    named = {each.name: each for each in passes if each.name in _PHASES}
    last = Phase.PROPAGATE if "partition" in named else Phase.OVERLAP
    if last is Phase.OVERLAP or not named.keys() >= set(names_in(Phase.PROPAGATE)):
        named = {each.name: each for each in default_passes(options, Phase.PROPAGATE, last)} | named
    objective = Objective.of(target, options.memory_budget, is_planning="auto-shard" in named)
    refits = "fit-memory" in named
    found = {}
    lowering: tuple[BoundPass, ...] = ()
    overlap: tuple[BoundPass, ...] = ()
    for phase in reversed(Phase):
        found[phase] = Context(target, objective, lowering, overlap, verifies, refits)
        steps = tuple(BoundPass(named[name], found[phase]) for name in names_in(phase) if name in named)
        if phase is Phase.OVERLAP:
            overlap = steps
        elif phase < Phase.OVERLAP:
            lowering = steps + lowering
    return found | {Phase.CHECK: found[Phase.ANNOTATE]}  # what fails a check starts again from its annotations


def lookup(name: str) -> type[Pass] | None:
    """The pass of this name. The built-in `a-b` lives in passes/a_b.py."""
    if name not in _registry:
        if module := _built_in_module(name):
            importlib.import_module(module)
        else:
            extensions.load_installed()
    return _registry.get(name)


def create(name: str, **options: Any) -> Pass:
    """The pass of this name, with these options."""
    kind = lookup(name)
    if kind is None:
        raise ShardpassError(f"there is no pass named '{name}'")
    return kind(**options)


def available() -> list[type[Pass]]:
    """Every pass, by name. This imports them all."""
    for module in pkgutil.iter_modules(importlib.import_module(_BUILT_IN).__path__):
        importlib.import_module(f"{_BUILT_IN}.{module.name}")
    extensions.load_installed()
    return loaded()


def loaded() -> list[type[Pass]]:
    """The passes that have been imported so far, by name."""
    return [_registry[name] for name in sorted(_registry)]


def _built_in_module(name: str) -> str | None:
    stem = name.replace("-", "_")
    if "_" in name or not stem.isidentifier() or stem.startswith("_"):
        return None
    return f"{_BUILT_IN}.{stem}" if importlib.util.find_spec(f"{_BUILT_IN}.{stem}") else None
