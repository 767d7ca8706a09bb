"""The options of a whole run, each declared once, and the target and the passes that they ask for."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

from shardpass import option_syntax as syntax
from shardpass.errors import ShardpassError
from shardpass.target.capabilities import REDUCTIONS
from shardpass.target.files import load
from shardpass.target.target import Form, Link, Target

# For each dimension: no axis, one axis, or several, major first. JAX's PartitionSpec is one.
Spec: TypeAlias = Sequence[str | Sequence[str] | None]
INPUT, PARTITIONING, BACK_END = "completing the input", "partitioning", "fitting a back end"


class Declaration(NamedTuple):
    """An option in words, and as a flag: `--name VALUE`, or a bare `--name` that turns the default around.

    A `keyed` flag may be repeated, and `parse` gives one entry of a mapping.
    """

    section: str
    flag: str
    meaning: str
    parse: Callable[[str], Any] | None = None
    choices: tuple[Any, ...] | None = None
    least: int | None = None
    keyed: bool = False
    per_program: bool = False  # it speaks of one program, so a host's compile options stand in for it
    any_pipeline: bool = False  # it also holds beside a pipeline that is spelled out


def _option(default: Any, *declared: Any, **more: Any) -> Any:
    return dataclasses.field(default=default, metadata={Declaration: Declaration(*declared, **more)})


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """The keywords of `shardpass.partition`. docs/options.md is written from these declarations."""

    mesh: Mapping[str, int] | None = _option(
        None,
        INPUT,
        "--mesh AXES",
        "Axis names and sizes, major first, for the argument specs or `--auto`: `x=2,y=4`.",
        lambda text: dict(syntax.parse_mesh(text)),
        per_program=True,
        any_pipeline=True,
    )
    argument_specs: Sequence[Spec | None] | Mapping[int | str, Spec] | None = _option(
        None,
        INPUT,
        "--shard ARGUMENT=SPEC",
        "How to shard arguments, in place of their annotations: `0=x+y,_` splits argument 0's first dimension over x "
        "and y. Dimensions left off stay whole. In place of an index, a pattern with `*` and `?` picks arguments by "
        "the names that JAX gave them: `params*[wo]=y,x`. In Python, a list or a dict of specs like JAX's "
        "`PartitionSpec`.",
        syntax.parse_spec,
        keyed=True,
        per_program=True,
        any_pipeline=True,
    )
    argument_shapes: Sequence[Sequence[int] | None] | None = _option(
        None,
        INPUT,
        "--argument-shapes SHAPES",
        "A static shape for each argument, for dynamic dimensions: `8x16,_,4`. `_`, or `None`, keeps one as it is.",
        syntax.parse_shapes,
        per_program=True,
        any_pipeline=True,
    )
    num_partitions: int | None = _option(
        None,
        INPUT,
        "--num-partitions N",
        "The device count, where the module does not state it. With `--auto` it overrides the module's.",
        syntax.parse_count,
        least=1,
        per_program=True,
    )
    auto: bool = _option(
        False,
        PARTITIONING,
        "--auto",
        "Choose the mesh, and every sharding that the module leaves open, for the shortest step on the target.",
    )
    ignore_annotations: bool = _option(
        False,
        PARTITIONING,
        "--ignore-annotations",
        "Drop the module's shardings and constraints, so that `--auto` plans afresh, over all meshes.",
    )
    optimize: int = _option(
        1,
        PARTITIONING,
        "-O LEVEL",
        "0 keeps the propagated layouts and combines no collectives. 2 searches for longer.",
        syntax.parse_count,
        (0, 1, 2),
    )
    reassociate: bool = _option(
        True,
        PARTITIONING,
        "--no-reassociate",
        "The search may change the order of floating-point sums.",
        any_pipeline=True,
    )
    assume_finite: bool = _option(
        False,
        PARTITIONING,
        "--assume-finite",
        "No value is NaN, infinite or near overflow. So pending sums may pass through any product, and products "
        "skip the zeros of a constant.",
        any_pipeline=True,
    )
    sum_in_f32: bool = _option(
        False,
        PARTITIONING,
        "--sum-in-f32",
        "Devices add up their `bf16` and `f16` terms in `f32`, which doubles the bytes of those collectives.",
        any_pipeline=True,
    )
    own_random_bits: bool = _option(
        False,
        PARTITIONING,
        "--own-random-bits",
        "Each device draws only its own tile of an `rng_bit_generator`. The bits then depend on the layout.",
        any_pipeline=True,
    )
    recompute: bool = _option(
        True, PARTITIONING, "--no-recompute", "Values may be computed again in place of being kept, to fit in memory."
    )
    microbatch: bool = _option(
        True,
        PARTITIONING,
        "--no-microbatch",
        "A step may run in microbatches, to fit in memory. It needs `reassociate`.",
    )
    offload: bool = _option(
        True,
        PARTITIONING,
        "--no-offload",
        "Values may wait in the host's memory, if nothing else makes the step fit and the target states a link to it.",
    )
    memory_budget: int | None = _option(
        None,
        PARTITIONING,
        "--memory-budget SIZE",
        "The bytes that one device may hold, such as `60GB`. If the step cannot be made to fit, a warning says so.",
        syntax.parse_bytes,
        least=0,
        any_pipeline=True,
    )
    fail_over_budget: bool = _option(False, PARTITIONING, "--fail-over-budget", "A missed memory budget is an error.")
    open_arguments: bool | Sequence[bool] = _option(
        True,
        PARTITIONING,
        "--closed-arguments",
        "An argument may be split further than its annotation says. In Python, also one bool for each.",
        per_program=True,
    )
    open_results: bool | Sequence[bool] = _option(
        True,
        PARTITIONING,
        "--closed-results",
        "A result may be split further than its annotation says. In Python, also one bool for each.",
        per_program=True,
    )
    target: str | os.PathLike[str] | Target | None = _option(  # noqa: RUF009 (it gives a field)
        None,
        BACK_END,
        "--target NAME|FILE",
        "The machine and its back end: a built-in one, such as `h100`, `tpu-v5p` or `iree`, or a TOML file. "
        "With a machine, the aim is the shortest step that fits in memory, not the fewest bytes.",
        str,
        any_pipeline=True,
    )
    links: Mapping[str, Link] | None = _option(
        None,
        BACK_END,
        "--link AXIS=BANDWIDTH[,LATENCY]",
        "The network along a mesh axis: `x=100GB/s,5us`. In Python, a `shardpass.Link` by axis name.",
        syntax.parse_link,
        keyed=True,
        any_pipeline=True,
    )
    device_assignment: Sequence[int] | None = _option(
        None,
        BACK_END,
        "--device-assignment IDS",
        "The machine's device for each of the module's, such as `0,4,1,5,2,6,3,7`. It decides which axes are slow.",
        syntax.parse_counts,
        per_program=True,
        any_pipeline=True,
    )
    combine_bytes: int | None = _option(
        None,
        BACK_END,
        "--combine-bytes SIZE",
        "The largest size to which collectives are combined.",
        syntax.parse_bytes,
        least=0,
    )
    per_axis_collectives: bool = _option(
        False, BACK_END, "--per-axis-collectives", "Each collective spans one mesh axis."
    )
    partition_id: bool = _option(
        True, BACK_END, "--no-partition-id", "The result may use `stablehlo.partition_id`.", any_pipeline=True
    )
    id_argument: bool = _option(
        False,
        BACK_END,
        "--id-argument",
        "Each entry point takes the device's number as one more argument, in place of `partition_id` and `replica_id`.",
        per_program=True,
        any_pipeline=True,
    )
    device: int | None = _option(
        None,
        BACK_END,
        "--device N",
        "Give the module of this device alone: its id is a constant, and the offsets that follow from it are static.",
        syntax.parse_count,
        least=0,
        per_program=True,
        any_pipeline=True,
    )
    form: Form = _option(  # noqa: RUF009 (it gives a field)
        None,
        BACK_END,
        "--form FORM",
        "The calling convention of the result: `partition`, `replica`, `wrapped` or `external`. "
        "By default the target's, or else `partition`.",
        str,
        ("partition", "replica", "wrapped", "external"),
        any_pipeline=True,
    )

    def __post_init__(self) -> None:
        if not isinstance(self.target, str | os.PathLike | Target | None):
            raise ShardpassError(f"target is the name of a built-in target or the path of a file, not {self.target!r}")
        if self.form is None:
            object.__setattr__(self, "form", "partition" if self.target is None else self.make_target().form)
        for name, declared in DECLARATIONS.items():
            value, least = getattr(self, name), declared.least
            if isinstance(value, str) and declared.parse is syntax.parse_bytes:
                try:
                    object.__setattr__(self, name, value := syntax.parse_bytes(value))
                except ValueError as failure:
                    raise ShardpassError(f"{name}: {failure}") from None
            if declared.choices and value not in declared.choices:
                *others, last = map(str, declared.choices)
                raise ShardpassError(f"{name} is one of {', '.join(others)} or {last}, not {value!r}")
            if least is not None and value is not None and not (isinstance(value, int | float) and value >= least):
                raise ShardpassError(f"{name} is a number of at least {least}, not {value!r}")
        if self.fail_over_budget and self.memory_budget is None and self.make_target().machine is None:
            raise ShardpassError("failing over the budget needs a memory budget, or a target that states its memory")
        if self.form == "wrapped" and (self.id_argument or self.device is not None):
            raise ShardpassError("the wrapped form is one global program, so it goes with no id argument or device")
        if self.auto and self.make_target().machine is None:
            raise ShardpassError("auto needs a target with speeds and memory, such as h100")
        if (ids := self.device_assignment) is not None and len({n for n in ids if isinstance(n, Integral)}) != len(ids):
            raise ShardpassError(f"device_assignment lists each device's id once, unlike {ids!r}")
        if self.argument_specs and self.mesh is None:
            raise ShardpassError("argument_specs needs a mesh")

    def make_target(self) -> Target:
        """The named target, with what the other options say of it."""
        named = self.target if isinstance(self.target, Target) else Target()
        if isinstance(self.target, str | os.PathLike):
            named = load(self.target)
        has = named.capabilities
        if self.form == "external" and has.reductions is None:  # its table can only name a reduction
            has = dataclasses.replace(has, reductions=REDUCTIONS)
        return dataclasses.replace(
            named,
            capabilities=has,
            links=self.links or {},
            places=_places(self.device_assignment) if named.machine else (),
            sum_in_f32=named.sum_in_f32 or self.sum_in_f32,
            own_random_bits=self.own_random_bits,
            assume_finite=self.assume_finite,
            reassociate=self.reassociate,
            combine_bytes=named.combine_bytes if self.combine_bytes is None else self.combine_bytes,
            per_axis_collectives=named.per_axis_collectives or self.per_axis_collectives,
            partition_id=named.partition_id and self.partition_id,
        )

    def pass_fields(self) -> dict[str, Any]:
        """The options that concern single passes, by the names and in the types of their fields."""
        given = self.argument_specs or ()
        specs = given.items() if isinstance(given, Mapping) else enumerate(given)
        return {
            "shapes": tuple(None if shape is None else tuple(shape) for shape in self.argument_shapes or ()),
            "mesh": tuple((self.mesh or {}).items()),
            "specs": tuple((index, _axes_by_dimension(spec)) for index, spec in specs if spec is not None),
            "num_partitions": self.num_partitions,
            "recount": self.auto,
            "open_arguments": _flags(self.open_arguments),
            "open_results": _flags(self.open_results),
            "thorough": self.optimize > 1,
            "recompute": self.recompute,
            "microbatch": self.microbatch,
            "offload": self.offload,
            "fail": self.fail_over_budget,
            "device": self.device,
        }


DECLARATIONS: dict[str, Declaration] = {each.name: each.metadata[Declaration] for each in dataclasses.fields(Options)}


def _places(ids: Sequence[int] | None) -> tuple[int, ...]:
    """Only their order counts, since back ends leave gaps between the ids of hosts."""
    listed = [] if ids is None else list(ids)
    ranks = {device: rank for rank, device in enumerate(sorted(listed))}
    return () if listed == list(ranks) else tuple(map(ranks.__getitem__, listed))


def _flags(flags: bool | Sequence[bool]) -> tuple[bool, ...]:
    return (flags,) if isinstance(flags, bool) else tuple(map(bool, flags))


def _axes_by_dimension(spec: Spec) -> tuple[tuple[str, ...], ...]:
    if isinstance(spec, str):
        raise ShardpassError(f"a spec has an entry for each dimension, such as ({spec!r}, None); {spec!r} is a string")
    try:
        return tuple(() if entry is None else (entry,) if isinstance(entry, str) else tuple(entry) for entry in spec)
    except TypeError:
        raise ShardpassError(f"a spec's entries are None, an axis name or a tuple of names, unlike {spec!r}") from None
