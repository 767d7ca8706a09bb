"""The step in front of an existing plugin, with no C compiler."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast, get_args

from shardpass import extensions
from shardpass.errors import ShardpassError
from shardpass.mlir import hlo_layouts
from shardpass.mlir.source import Trusted
from shardpass.pjrt import abi, cache_keys, formats, hosted, inspection, step
from shardpass.pjrt.abi import SizedPointer, Slot
from shardpass.pjrt.formats import Format
from shardpass.pjrt.table import Error, Table
from shardpass.placement.notation import proto
from shardpass.protobuf import Message
from shardpass.target.target import Form

_MLIR = b"mlir"
_XLA_PROGRAM = b"hlo_with_config"
_HLO_MODULE, _OUTPUT_SHARDING, _PARAMETER_SHARDINGS = 1, 12, 14  # fields of that format, and of the module in it
# A serialised executable starts with this, then a message of the back end's own bytes (1) and a _Report (2 to 5).
_ENVELOPE = b"shardpass executable 1\n"


@dataclass(frozen=True, slots=True)
class _Report:
    """How the host learns an executable's shardings: from `stub`, or else from XLA's own answer and `suffix`.

    XLA's answer shows the compiled program, but has no shardings unless it was given HLO or the wrapped form. On
    a fixed mesh those of the wrapped form need not be the host's, and so there is `only_stub`.
    `form` is that in which it was compiled, which the options of a later load must match.
    """

    stub: bytes = b""
    suffix: bytes = b""
    form: Form | None = None
    only_stub: bool = False


@functools.lru_cache(maxsize=64)
def _shared(report: _Report) -> _Report:
    return report


def _stated(prepared: step.Prepared) -> bytes:
    """What adds the shardings to XLA's answer, as messages that follow each other merge."""
    outputs = prepared.output_shardings or (b"",)  # XLA counts a tuple without elements as one replicated value
    module = Message().add(_PARAMETER_SHARDINGS, *prepared.parameter_shardings)
    module = module.add(_OUTPUT_SHARDING, outputs[0] if len(outputs) == 1 else proto.join(outputs))
    return bytes(Message().add(_HLO_MODULE, module))


def register(
    name: str,
    library_path: str | os.PathLike[str] | None = None,
    options: Mapping[str, Any] | Callable[[], Mapping[str, Any]] | None = None,
    *,
    c_api: object = None,
    priority: int | None = None,
    factory: Callable[[], Any] | None = None,
    make_topology: Callable[..., Any] | None = None,
    program_format: Format | None = None,
    **partition_options: Any,
) -> object:
    """Register a PJRT plugin with JAX, with shardpass in front of its compiler. Call it before JAX first uses a device.

    It takes what JAX's `register_plugin` takes, and returns the capsule of the function table that JAX was given.

    Args:
      name: the name of the back end, as in `jax.devices(name)`. It is the default unless JAX_PLATFORMS says otherwise.
      library_path: the plugin's shared library.
      options: the options with which the plugin's client is created.
      c_api: in place of `library_path`, a capsule with the function table of a plugin that is loaded already.
      priority: JAX's default back end is that of the highest.
      factory: in place of `options`, a function that creates the client.
      make_topology: a function that describes devices which are not there.
      program_format: what the plugin's compiler takes, if not what the host sends: "hlo" or "hlo_with_config".
      **partition_options: those of `shardpass.partition` that suit any program, such as `form`.
    """
    from shardpass import jax_compat

    if (library_path is None) == (c_api is None):
        raise TypeError("register takes either the library_path or the c_api of a plugin")
    if factory is not None and options is not None:
        raise TypeError("a factory gives the client its options, so register takes only one of the two")
    partition_options = step.pinned(partition_options)
    formats.check(program_format)
    extensions.load_installed()  # now, as a host aborts on an error in the platform's version
    if jax_compat.backends_started():
        raise ShardpassError(
            f"JAX has already chosen its back ends; register {name!r} before the first use of a device"
        )
    if jax_compat.has_backend(name):
        raise ShardpassError(f"JAX already has a back end named {name!r}; choose another name")
    table = Table(c_api if library_path is None else library_path)
    _Interposer(table, partition_options, program_format)
    jax_compat.record_sharding_inspections(inspection.callbacks)
    given = {"options": options, "priority": priority, "factory": factory, "make_topology": make_topology}
    keywords = {key: value for key, value in given.items() if value is not None}
    jax_compat.register_plugin(
        name, capsule := table.capsule(), keywords, hosted.self_contained, cache_keys.of_extensions
    )
    return capsule


class _Interposer:
    """The calls that differ from the plugin's.

    The destroy calls stay native: the host makes them while it frees Python objects, perhaps with an exception in
    flight, which a ctypes callback would swallow. So an executable's entry outlives it, until its address is reused;
    equal reports are shared to keep that small.
    """

    def __init__(self, table: Table, options: dict[str, Any], program_format: Format | None = None) -> None:
        chosen = step.checked(options)
        self._table, self._options, self._form = table, options, chosen.form
        self._only_stub = chosen.form == "wrapped" and bool(chosen.make_target().capabilities.wiring.mesh)
        self._format = program_format
        # Every call that makes a handle sets its entry, so that none inherits the report of a freed one.
        self._loaded: dict[int, _Report] = {}  # by loaded executable
        self._reports: dict[int, _Report] = {}  # by executable
        self._versions: dict[bytes, bytes] = {}
        self._libc = ctypes.CDLL(None)
        self._libc.malloc.restype, self._libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]

        def compiling(slot: Slot, reports: dict[int, _Report]) -> Callable[[abi.CompileArgs], Error]:
            return lambda args: self._compile(slot, args, reports)

        def versioning(slot: Slot) -> Callable[[abi.PlatformVersionArgs], Error]:
            return lambda args: self._platform_version(slot, args)

        table.override(Slot.CLIENT_COMPILE, abi.ClientCompileArgs, compiling(Slot.CLIENT_COMPILE, self._loaded))
        table.override(Slot.COMPILE, abi.TopologyCompileArgs, compiling(Slot.COMPILE, self._reports))
        table.override(Slot.GET_EXECUTABLE, abi.GetExecutableArgs, self._get_executable)
        table.provide(Slot.OPTIMIZED_PROGRAM, abi.OptimizedProgramArgs, self._optimized_program)
        table.override(Slot.SERIALIZE, abi.SerializeArgs, self._serialize)
        table.override(Slot.DESERIALIZE_AND_LOAD, abi.DeserializeArgs, self._deserialize)
        table.override(Slot.CLIENT_LOAD, abi.LoadArgs, self._load)
        table.provide(Slot.CLIENT_PLATFORM_VERSION, abi.PlatformVersionArgs, versioning(Slot.CLIENT_PLATFORM_VERSION))
        topology_version = versioning(Slot.TOPOLOGY_PLATFORM_VERSION)
        table.override(Slot.TOPOLOGY_PLATFORM_VERSION, abi.PlatformVersionArgs, topology_version)
        # The back end sees no shardings, so it has none to report. A compilation in phases would pass us by.
        table.hide_extensions({abi.SHARDINGS_EXTENSION, abi.PHASE_COMPILE_EXTENSION})

    def _compile(self, slot: Slot, args: abi.CompileArgs, reports: dict[int, _Report]) -> Error:
        """A back end may choose layouts only if it shows the host its program, which is known once it has one."""
        given = abi.Program.from_address(args.program)
        code = Trusted(given.code.read())
        plugin = step.Plugin(given.format.read().decode("latin-1"), self._table.stablehlo_version())
        if hlo_layouts.may_be_automatic(code) and not self._only_stub:
            if error := self._compile_for(replace(plugin, shows_own_program=True), code, slot, args, reports):
                return error
            is_loaded = slot == Slot.CLIENT_COMPILE
            if not reports[args.executable].stub or self._shows_own_program(args.executable, is_loaded):
                return None
            self._destroy(Slot.LOADED_DESTROY if is_loaded else Slot.EXECUTABLE_DESTROY, args.executable)
        return self._compile_for(plugin, code, slot, args, reports)

    def _shows_own_program(self, handle: int, is_loaded: bool) -> bool:
        if not is_loaded:
            return self._is_xla(handle)
        args = abi.GetExecutableArgs(ctypes.sizeof(abi.GetExecutableArgs), None, handle)
        if not self._table.attempt(Slot.GET_EXECUTABLE, args):
            return False
        is_xla = self._is_xla(args.executable)
        self._destroy(Slot.EXECUTABLE_DESTROY, args.executable)
        return is_xla

    def _destroy(self, slot: Slot, handle: int) -> None:
        self._table.attempt(slot, abi.DestroyArgs(ctypes.sizeof(abi.DestroyArgs), None, handle))

    def _compile_for(
        self, plugin: step.Plugin, code: bytes, slot: Slot, args: abi.CompileArgs, reports: dict[int, _Report]
    ) -> Error:
        given, kind = abi.Program.from_address(args.program), plugin.host_format
        prepared = step.prepare_for(plugin, code, args.options.read(), self._format, self._options)
        if kind in formats.FORMATS:
            kind = self._format or kind
        spelled = kind.encode("latin-1")
        program = abi.Program(
            given.struct_size, given.extension_start, SizedPointer.of(prepared.program), SizedPointer.of(spelled)
        )
        local = type(args).from_buffer(abi.copy_of(ctypes.addressof(args)))
        local.program, local.options = ctypes.addressof(program), SizedPointer.of(prepared.compile_options)
        if error := self._table.call(slot, local):
            return error
        args.executable = local.executable
        is_told = self._form == "wrapped" or spelled != _MLIR or not prepared.stub
        report = _Report(prepared.stub, b"" if is_told else _stated(prepared), self._form, self._only_stub)
        reports[args.executable] = _shared(report)
        return None

    def _get_executable(self, args: abi.GetExecutableArgs) -> Error:
        if error := self._table.call(Slot.GET_EXECUTABLE, args):
            return error
        self._reports[args.executable] = self._loaded.get(args.loaded, _Report())
        return None

    def _optimized_program(self, args: abi.OptimizedProgramArgs) -> Error:
        """The host asks for the size, with no buffer, and then for the bytes."""
        report, program = self._reports.get(args.executable, _Report()), abi.Program.from_address(args.program)
        if report.stub and not report.only_stub and self._is_xla(args.executable):
            report = self._reports[args.executable] = _shared(replace(report, stub=b""))
        ours = report.stub or report.suffix
        if program.code.data:
            if program.code.size < len(ours):
                raise ShardpassError(f"the optimized program needs more than {program.code.size} bytes")
            program.code.size -= len(ours)
        if report.stub:
            program.code.size, program.format = 0, SizedPointer.of(_MLIR)
        elif error := self._table.call(Slot.OPTIMIZED_PROGRAM, args):
            return error
        if program.code.data:
            ctypes.memmove(program.code.data + program.code.size, ours, len(ours))
        program.code.size += len(ours)
        return None

    def _is_xla(self, executable: int) -> bool:
        """XLA's own answer keeps the shardings of the module, and has the compiled program besides."""
        program = abi.Program(ctypes.sizeof(abi.Program))
        args = abi.OptimizedProgramArgs(
            ctypes.sizeof(abi.OptimizedProgramArgs), None, executable, ctypes.addressof(program)
        )
        return self._table.attempt(Slot.OPTIMIZED_PROGRAM, args) and program.format.read() == _XLA_PROGRAM

    def _serialize(self, args: abi.SerializeArgs) -> Error:
        if error := self._table.call(Slot.SERIALIZE, args):
            return error
        report = self._reports.get(args.executable, _Report())
        envelope = Message().add(1, args.serialized.read()).add(2, report.stub).add(3, report.suffix)
        data = _ENVELOPE + bytes(envelope.add(4, report.form or "").add(5, report.only_stub))
        if args.deleter:
            abi.Deleter(args.deleter)(args.backing)
        args.backing, args.deleter = self._libc.malloc(len(data)), abi.address_of(self._libc.free)
        if not args.backing:
            raise MemoryError
        args.serialized = SizedPointer(ctypes.memmove(args.backing, data, len(data)), len(data))
        return None

    def _deserialize(self, args: abi.DeserializeArgs) -> Error:
        data = args.serialized.read()
        if not data.startswith(_ENVELOPE):
            raise ShardpassError("this executable was not compiled through shardpass")
        envelope = Message.parse(data[len(_ENVELOPE) :])
        form = envelope.blob(4).decode("latin-1")  # not every envelope has one
        known = cast(Form, form) if form in get_args(Form) else None
        report = _Report(envelope.blob(2), envelope.blob(3), known, bool(envelope.integer(5)))
        memory = abi.copy_of(ctypes.addressof(args))
        local = abi.DeserializeArgs.from_address(ctypes.addressof(memory))
        local.serialized = SizedPointer.of(envelope.blob(1))
        return self._load_as(Slot.DESERIALIZE_AND_LOAD, args, local, report)

    def _load(self, args: abi.LoadArgs) -> Error:
        local = abi.LoadArgs.from_buffer(abi.copy_of(ctypes.addressof(args)))
        return self._load_as(Slot.CLIENT_LOAD, args, local, self._reports.get(args.executable, _Report()))

    def _load_as(self, slot: Slot, args: abi.Struct, local: abi.Struct, report: _Report) -> Error:
        """Load with `local`, a copy of `args`. The host may give again the options of the unpartitioned program."""
        if args.struct_size >= ctypes.sizeof(args) and args.options.size:
            options = step.options_for_load(args.options.read(), report.form or self._form)
            local.options = SizedPointer.of(options)
        if error := self._table.call(slot, local):
            return error
        args.loaded = local.loaded
        self._loaded[args.loaded] = _shared(report)
        return None

    def _platform_version(self, slot: Slot, args: abi.PlatformVersionArgs) -> Error:
        """JAX's persistent cache has this in its key."""
        if not self._table.has(slot):
            args.version = SizedPointer()
        elif error := self._table.call(slot, args):
            return error
        # JAX asks while it starts its back ends, and a module that uses a device would wait for that for ever.
        identity = step.identity(self._options, self._format, importing=False)
        version = b"%s\n%s" % (args.version.read(), identity.encode())
        args.version = SizedPointer.of(self._versions.setdefault(version, version))
        return None
