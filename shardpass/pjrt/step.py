"""From what `PJRT_Client_Compile` receives to what a back end without a partitioner needs."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast, get_args

from jaxlib.mlir import ir

import shardpass
from shardpass.errors import Remark, ShardpassError
from shardpass.frontend.ports import RESULT_SHARDINGS
from shardpass.mlir import editing, hlo_layouts
from shardpass.mlir.contexts import recycling
from shardpass.mlir.entry import entry_function
from shardpass.mlir.hlo_export import to_hlo
from shardpass.mlir.hlo_layouts import Leaves
from shardpass.mlir.source import read
from shardpass.options import DECLARATIONS, Options
from shardpass.pjrt import abi, artifact, cache_keys, dumping, formats, hosted
from shardpass.pjrt.compile_options import CompileOptions
from shardpass.pjrt.digests import digest
from shardpass.pjrt.formats import Format
from shardpass.pjrt.stub import EMPTY_TUPLE, stub
from shardpass.placement.interning import remembered
from shardpass.placement.notation import proto
from shardpass.target.target import Form

_OPTIONS = [name for name, declared in DECLARATIONS.items() if not declared.per_program]
# Every release's identity ends with the form, unless that is the default. Stored executables hold it.
_IDENTITY = re.compile(r"shardpass \d.*?(?: form='(?P<form>\w+)')?(?: program_format='\w+')?", re.DOTALL)
_DIGEST_DIGITS = 32  # 128 bits
_SHARDING_OPS = re.compile(rb"sdy[.\0]|Sharding[\0\"(]|\x08Sharding|SPMD(?:FullToShard|ShardToFull)Shape")
_as_proto = remembered(proto.encode)


@dataclass(frozen=True, slots=True, repr=False)
class Prepared:
    """What the back end compiles, and what the plugin tells the host. For one device there is nothing to tell.

    Attributes:
      program: what every device runs, as a StableHLO portable artifact or an HLO proto.
      compile_options: the serialised CompileOptionsProto that goes with it.
      stub: MLIR text that carries the shardings: the answer to `PJRT_Executable_OptimizedProgram`, in format "mlir".
      parameter_shardings: a serialised OpSharding for each parameter.
      output_shardings: likewise for each output.
      remarks: one for each op that is computed replicated for want of a cheaper way.
    """

    program: bytes
    compile_options: bytes
    stub: bytes = b""
    parameter_shardings: tuple[bytes, ...] = ()
    output_shardings: tuple[bytes, ...] = ()
    remarks: tuple[Remark, ...] = ()


@dataclass(frozen=True, slots=True)
class Plugin:
    """What the step knows when it stands between a host and a plugin.

    Attributes:
      host_format: the format that the host gave with the program.
      stablehlo_version: the plugin's `stablehlo_current_version`, if it has one.
      answers: what the host's `custom_partitioning` callbacks have said so far, if they are offered.
      shows_own_program: the host will see the back end's compiled program rather than the stub.
    """

    host_format: str
    stablehlo_version: str = ""
    answers: Sequence[bytes] | None = None
    shows_own_program: bool = False


def prepare(
    program: bytes,
    compile_options: bytes,
    *,
    stablehlo_version: str | None = None,
    program_format: Format | None = None,
    **options: Any,
) -> Prepared:
    """Partition a program as a PJRT host hands it over. Safe to call from several threads.

    Args:
      program: a portable artifact, MLIR bytecode, MLIR text, an HLO proto with or without its config, or HLO text.
      compile_options: a serialised CompileOptionsProto.
      stablehlo_version: the newest version that the back end reads; by default, that of `program`.
      program_format: what the back end takes: "mlir", "hlo" or "hlo_with_config"; by default, that of `program`.
      **options: those of `shardpass.partition` that suit any program, such as `form`.
    """
    with recycling(program):
        return _prepared(program, compile_options, stablehlo_version, program_format, options)


def prepare_for(
    plugin: Plugin, program: bytes, compile_options: bytes, program_format: Format | None, options: dict[str, Any]
) -> Prepared:
    """A format that only the plugin knows passes through, if there is nothing to partition."""
    if plugin.host_format in formats.FORMATS:
        with recycling(program):
            return _prepared(program, compile_options, None, program_format or plugin.host_format, options, plugin)
    if CompileOptions.parse(compile_options).num_partitions == 1:
        return Prepared(program, compile_options)
    known = ", ".join(formats.FORMATS)
    raise ShardpassError(f"only the formats {known} can be partitioned, not {plugin.host_format!r}")


def _prepared(
    program: bytes,
    compile_options: bytes,
    stablehlo_version: str | None,
    program_format: Format | None,
    options: dict[str, Any],
    plugin: Plugin | None = None,
) -> Prepared:
    form = checked(options).form
    formats.check(program_format)
    given, came = CompileOptions.parse(bytes(compile_options)), formats.format_of(program)
    alone, wanted = given.num_partitions == 1, program_format or came or "hlo"
    unchanged = wanted == came and (stablehlo_version is None or wanted != "mlir")
    if alone and unchanged and not _SHARDING_OPS.search(program):
        with dumping.dumped(program) as dump:
            dump.unchanged(program)
        return Prepared(program, compile_options)
    if plugin and wanted == "mlir":
        stablehlo_version = artifact.version_for_plugin(program, plugin.stablehlo_version)
    version = artifact.target_version(program, stablehlo_version)
    source = program if alone else _for_replicas(program, given.num_replicas)
    result = hosted.partition_for(given, source, options, plugin.answers if plugin else None, any_signature=True)
    tuples = formats.take_tuples(result.module, given)
    entry = entry_function(result.module)
    if not alone and hlo_layouts.may_be_automatic(program) and not (plugin and plugin.shows_own_program):
        hlo_layouts.settle_automatic(entry)  # the stub could not tell the host what the back end chose
    leaves = Leaves.of(entry)
    local = given if alone else _for_form(given, form, os.environ.get("XLA_FLAGS")).resized(leaves)
    shown = b"" if alone else stub(result, leaves, local)  # before serialising, which consumes the module
    attributes = result.module.operation.attributes
    if not alone and not result.result_shardings and RESULT_SHARDINGS in attributes:
        attributes[RESULT_SHARDINGS] = ir.StringAttr.get(EMPTY_TUPLE, result.module.context)
    if wanted == "mlir":
        code = artifact.serialize(result.module, version)
    else:
        code, local = formats.as_hlo(to_hlo(result.module, tuples), wanted, leaves, local, program)
    if alone:
        return Prepared(code, compile_options if local is given else local.serialized)
    return Prepared(
        code,
        local.serialized,
        shown,
        tuple(map(_as_proto, result.argument_shardings)),
        tuple(map(_as_proto, result.result_shardings)),
        result.remarks,
    )


@functools.lru_cache(maxsize=8)
def _for_form(given: CompileOptions, form: Form, xla_flags: str | None) -> CompileOptions:
    """The result may also depend on XLA's flags."""
    return CompileOptions.parse(given.for_form(form))


def options_for_load(compile_options: bytes, form: Form) -> bytes:
    """When it loads an executable, a host may give again the options of the unpartitioned program."""
    given = CompileOptions.parse(compile_options)
    return given.for_load(form) if given.num_partitions > 1 else compile_options


def checked(options: dict[str, Any]) -> Options:
    for name in options:
        if name not in _OPTIONS:
            raise TypeError(f"unexpected keyword argument {name!r}; the options are {', '.join(_OPTIONS)}")
    chosen = Options(**options)
    if chosen.form == "external":
        raise ShardpassError("a PJRT plugin cannot be given the external form: nothing would supply its functions")
    if chosen.target is not None:
        chosen.make_target()  # a bad file is an error now, not at the first compilation
    return chosen


def pinned(options: dict[str, Any]) -> dict[str, Any]:
    """With the target as its file is now. A later edit, or another working directory, must not belie the `identity`."""
    chosen = checked(options)
    return options if chosen.target is None else options | {"target": Options(target=chosen.target).make_target()}


def identity(options: dict[str, Any], program_format: Format | None = None, *, importing: bool = True) -> str:
    """All that decides the output, apart from the input. Caches of compiled programs need it in their key."""
    chosen = checked(options)
    stated = {name: getattr(chosen, name) for name in _OPTIONS} | {"target": chosen.make_target()}
    whole = digest((cache_keys.of_own_code(), cache_keys.of_extensions(importing=importing), stated, program_format))
    form = "" if chosen.form == "partition" else f" form={chosen.form!r}"
    return f"shardpass {shardpass.__version__} {whole[:_DIGEST_DIGITS]}{form}"


def form_of(maker: str) -> Form | None:
    """The form that a partitioner of this `identity` made. None if it is not an identity."""
    if not (found := _IDENTITY.fullmatch(maker)):
        return None
    form = found["form"] or "partition"
    if form not in get_args(Form):
        raise ShardpassError(f"this executable has the form {form!r}, which this release of shardpass does not know")
    return cast(Form, form)


def error_code(failure: BaseException) -> int:
    """The `PJRT_Error_Code` that goes with `describe`."""
    if isinstance(failure, MemoryError):
        return abi.RESOURCE_EXHAUSTED
    return abi.INVALID_ARGUMENT if isinstance(failure, ShardpassError) else abi.INTERNAL


def describe(failure: BaseException) -> str:
    """The message for a host that cannot take a Python exception."""
    if isinstance(failure, ShardpassError):
        return f"shardpass: {failure}"
    import traceback

    return f"shardpass: internal error: {''.join(traceback.format_exception(failure))}"


def _for_replicas(program: bytes, count: int) -> bytes | ir.Module:
    """Global device ids count the replicas that the options ask for, which a module need not state."""
    if count == 1:
        return program
    module = read(program)
    editing.set_count(module, editing.REPLICAS, count)
    return module
