"""From what `PJRT_Client_Compile` receives to what a back end without a partitioner needs."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
from dataclasses import dataclass
from typing import Any

from jaxlib.mlir import ir

import shardpass
from shardpass.errors import Remark, ShardpassError
from shardpass.frontend.ports import ARGUMENT_SHARDINGS, RESULT_SHARDINGS
from shardpass.mlir import editing
from shardpass.mlir.contexts import recycling
from shardpass.mlir.entry import entry_function
from shardpass.mlir.hlo_export import to_hlo
from shardpass.mlir.source import read
from shardpass.options import DECLARATIONS, Form, Options
from shardpass.pjrt import artifact, formats, hosted
from shardpass.pjrt.compile_options import CompileOptions
from shardpass.pjrt.formats import Format
from shardpass.placement.interning import remembered
from shardpass.placement.notation import hlo, proto

_OPTIONS = [name for name, declared in DECLARATIONS.items() if not declared.per_program]
_EMPTY_TUPLE = "{replicated}"  # XLA counts a tuple without elements as one value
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


def _prepared(
    program: bytes,
    compile_options: bytes,
    stablehlo_version: str | None,
    program_format: Format | None,
    options: dict[str, Any],
) -> Prepared:
    form = checked(options).form
    formats.check(program_format)
    given, came = CompileOptions.parse(bytes(compile_options)), formats.format_of(program)
    alone, wanted = given.num_partitions == 1, program_format or came or "hlo"
    unchanged = wanted == came and (stablehlo_version is None or wanted != "mlir")
    if alone and unchanged and not _SHARDING_OPS.search(program):
        return Prepared(program, compile_options)
    version = artifact.target_version(program, stablehlo_version)
    result = hosted.partition_for(given, program if alone else _for_replicas(program, given.num_replicas), options)
    tuples = formats.take_tuples(result.module, given)
    local_options = compile_options if alone else _for_form(given, form, os.environ.get("XLA_FLAGS"))

    def serialized() -> bytes:
        if wanted == "hlo_with_config":
            return formats.with_config(result.module, tuples, CompileOptions.parse(local_options), program)
        return to_hlo(result.module, tuples) if wanted == "hlo" else artifact.serialize(result.module, version)

    if alone:
        return Prepared(serialized(), local_options)
    attributes = result.module.operation.attributes
    if not result.result_shardings and RESULT_SHARDINGS in attributes:
        attributes[RESULT_SHARDINGS] = ir.StringAttr.get(_EMPTY_TUPLE, result.module.context)
    stub = _stub(result)  # before serialising, which consumes the module
    return Prepared(
        serialized(),
        local_options,
        stub,
        tuple(map(_as_proto, result.argument_shardings)),
        tuple(map(_as_proto, result.result_shardings)),
        result.remarks,
    )


@functools.lru_cache(maxsize=8)
def _for_form(given: CompileOptions, form: Form, xla_flags: str | None) -> bytes:
    """The result may also depend on XLA's flags."""
    return given.for_form(form)


def options_for_load(compile_options: bytes, options: dict[str, Any]) -> bytes:
    """When it loads an executable, a host may give again the options of the unpartitioned program."""
    given = CompileOptions.parse(compile_options)
    return given.for_form(checked(options).form) if given.num_partitions > 1 else compile_options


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


def identity(options: dict[str, Any], program_format: Format | None = None) -> str:
    """All that decides the output, apart from the input. Caches of compiled programs need it in their key."""
    chosen, default = checked(options), Options()
    changed = (
        field.name
        for field in dataclasses.fields(Options)
        if getattr(chosen, field.name) != getattr(default, field.name)
    )
    stated = {name: chosen.make_target() if name == "target" else getattr(chosen, name) for name in changed}
    stated |= {"program_format": program_format} if program_format else {}
    return " ".join([f"shardpass {shardpass.__version__}", *(f"{name}={value!r}" for name, value in stated.items())])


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


def _stub(result: shardpass.Partitioned) -> bytes:
    """A module with the signature and the shardings, and no op that a host might not know."""
    signature = editing.signature_of(entry_function(result.module))
    takes, gives = (list(map(str, types)) for types in (signature.inputs, signature.results))
    inputs, outputs = ", ".join(takes), ", ".join(gives)
    arguments = ", ".join(f"%arg{index}: {kind}" for index, kind in enumerate(takes))
    operands = ", ".join(f"%arg{index}" for index in range(len(takes)))
    values = ", ".join(f"%{index}" for index in range(len(gives)))
    parameters = ", ".join(f'"{hlo.format_port(sharding)}"' for sharding in result.argument_shardings)
    shardings = result.result_shardings
    output = hlo.format_port(shardings[0]) if len(shardings) == 1 else hlo.join(map(hlo.format_port, shardings))
    output = output if shardings else _EMPTY_TUPLE
    if ARGUMENT_SHARDINGS in (stated := result.module.operation.attributes):  # these keep tuples together
        parameters = str(stated[ARGUMENT_SHARDINGS])[1:-1]
    call = f"{values} = stablehlo.custom_call @partitioned({operands}) : ({inputs}) -> ({outputs})"
    body = f"{call}\n    return {values} : {outputs}" if values else "return"
    return (
        f"module attributes {{{editing.PARTITIONS} = {result.num_partitions} : i32, "
        f'{ARGUMENT_SHARDINGS} = [{parameters}], {RESULT_SHARDINGS} = "{output}"}} {{\n'
        f"  func.func public @main({arguments}) -> ({outputs}) {{\n    {body}\n  }}\n}}\n"
    ).encode()
