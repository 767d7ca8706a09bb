"""Reading a module, from any form in which people have one."""

from __future__ import annotations

import io
import json
import os
import re
import stat
from collections.abc import Callable
from types import SimpleNamespace
from typing import BinaryIO, TypeAlias

from jaxlib.mlir import ir

from shardpass import limits
from shardpass.errors import Position, ShardpassError, refusing_binary_text
from shardpass.interpreter import count_input
from shardpass.mlir import compat, editing, hlo_formats, integrity, jax_export, pasted
from shardpass.mlir.contexts import context_for_parsing, recycling
from shardpass.mlir.locations import error_from
from shardpass.mlir.packed_booleans import Unpacked

ModuleSource: TypeAlias = str | bytes | os.PathLike[str] | ir.Module

_BYTECODE_MAGIC = b"ML\xefR"
_ARTIFACT_HEADER = re.compile(rb"ML\xefR.StableHLO_v(\d{1,9}\.\d{1,9}\.\d{1,9})\0", re.DOTALL)
_BLANK = r"(?:\s+|//[^\n]*)*+"
_ONLY_BLANK = re.compile(_BLANK + r"\Z")
_QUOTED_HLO = re.compile(r"""['"]HloModule\b""")
_PRINTED_PROTO = re.compile(r'\bentry(?:_computation_name|ComputationName)"?\s*:')
_CONTROL_CHARACTER = re.compile(r"[\0-\x08]")
_MODULE_FIRST = re.compile(rf'(?:{_BLANK}[#!][^\n]*)*+{_BLANK}(?:(?:builtin\.)?module\b|"builtin\.module")')
_PATH = re.compile(r"[^\n{}]{1,1000}\.mlir(?:bc)?\Z")
_LOOKALIKES = {"\u00a0": "a no-break space", "\u201c": "a curly quote", "\u201d": "a curly quote"}


class Trusted(bytes):
    """Bytecode that this process or its child has just written. It cannot be damaged, so it is read unscreened."""

    __slots__ = ()


def read(source: ModuleSource, filename: str | None = None, *, trusted: bool = False) -> ir.Module:
    """A verified module that the caller owns, from MLIR in any form, a `jax.export`, HLO, a path or a module.

    `filename` names the source in errors and in the locations of ops that have none. `trusted` says what `Trusted`
    does, without a copy of the bytes.
    """
    name = name_of(source, filename)
    if isinstance(source, os.PathLike):
        source = read_file(os.fspath(source))
    if not isinstance(source, str | bytes | bytearray | memoryview | ir.Module):
        raise TypeError(f"expected MLIR text, bytes, a path or an ir.Module, not {type(source).__name__}")
    try:
        with refusing_binary_text():
            plain = source if isinstance(source, str | bytes | ir.Module) else bytes(source)
            return _read(plain, name, trusted or isinstance(source, Trusted))
    except ir.MLIRError as failure:
        raise error_from(failure).at(Position(name)) from None
    except UnicodeDecodeError:
        raise ShardpassError("the module is damaged: a name in it is not UTF-8", Position(name)) from None
    except ShardpassError as error:
        error.at(Position(name))
        raise


def name_of(source: object, filename: str | None = None) -> str:
    """What errors and locations call the source."""
    name = filename or (os.fspath(source) if isinstance(source, os.PathLike) else "<input>")
    return name.encode(errors="replace").decode()  # MLIR holds names as UTF-8, which a file's name need not be


def read_file(path: str) -> bytes:
    """The contents of a file, if it is within the size limit."""
    try:
        with open(path, "rb") as stream:
            status = os.fstat(stream.fileno())
            if not stat.S_ISREG(status.st_mode):
                return read_stream(stream, path)
            _check_size(status.st_size, limits.MAX_FILE_BYTES, path)
            return stream.read()
    except OSError as failure:
        raise ShardpassError(f"cannot read the file: {failure.strerror}", Position(path)) from None


def read_stream(stream: BinaryIO, name: str) -> bytes:
    """The contents of a pipe, if it is within the size limit."""
    chunks, size = [], 0
    while chunk := stream.read(1 << 20):
        chunks.append(chunk)
        size += len(chunk)
        _check_size(size, limits.MAX_STREAM_BYTES, name)
    return b"".join(chunks)


def is_bytecode(data: bytes) -> bool:
    return data.startswith(_BYTECODE_MAGIC)


def artifact_version(data: bytes) -> str | None:
    """The StableHLO version that a portable artifact states."""
    header = _ARTIFACT_HEADER.match(data)
    return header[1].decode() if header else None


def is_binary(data: bytes) -> bool:
    return is_bytecode(_unwrapped(data)) or hlo_formats.proto_in(data) is not None


def is_blank(text: str) -> bool:
    """Whether `text` holds only spaces and comments."""
    return _ONLY_BLANK.match(text) is not None


def text_of(data: str | bytes) -> str:
    """The text of a file with plain line ends and no colours, however an editor or a shell saved it."""
    text = (data if isinstance(data, str) else _decode(data)).removeprefix("\ufeff")
    if "\x1b" in text:  # a terminal's colours
        text = re.sub(r"\x1b\[[\d;]*[mK]", "", text)
    return re.sub(r"\r\r?\n|\r", "\n", text) if "\r" in text else text


def _decode(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))  # UTF-8, UTF-16 or UTF-32, with a mark or without
    except UnicodeDecodeError as failure:
        readable = failure.object.decode(failure.encoding, "replace")
        if failure.encoding != "utf-8" or _CONTROL_CHARACTER.search(readable):
            raise ShardpassError(
                "the input is neither text nor MLIR bytecode, nor a whole HLO proto: is it cut short, or compressed?"
            ) from None
        line = failure.object.count(b"\n", 0, failure.start) + 1
        byte = failure.object[failure.start]
        raise ShardpassError(f"line {line} is not UTF-8, at the byte 0x{byte:02X}; save the file as UTF-8") from None


def _unwrapped(data: bytes) -> bytes:
    """The artifact in a serialised `jax.export`. Any other data stays as it is."""
    inner = None if is_bytecode(data) else jax_export.module_in(data)
    return inner if inner and is_bytecode(inner) else data


def clone(module: ir.Module) -> ir.Module:
    """A copy in the same context, which shares the module's constants."""
    return _adopt(module.operation.clone(ip=False))


def bytecode_of(module: ir.Module) -> bytes:
    stream = io.BytesIO()
    module.operation.write_bytecode(stream)
    return stream.getvalue()


def outline(module: ir.Module) -> str:
    """The text of a verified module, with its locations but without the data of its constants."""
    return str(module.operation.get_asm(large_elements_limit=0, enable_debug_info=True, assume_verified=True))


def _check_size(size: int, limit: int, name: str) -> None:
    if size > limit:
        raise ShardpassError(f"the input is larger than {limit >> 30} GiB, which is the limit", Position(name))


def _read(source: str | bytes | ir.Module, name: str, trusted: bool) -> ir.Module:
    if isinstance(source, ir.Module):
        compat.load_dialects(source.context)
        module = clone(source)
        module.operation.verify()
    else:
        _check_size(len(source), limits.MAX_FILE_BYTES, name)
        count_input(len(source))
        if isinstance(source, bytes):
            source = _unwrapped(source)
        if isinstance(source, bytes) and is_bytecode(source):
            if not trusted:
                from shardpass.mlir.screening import screened

                return _parse_bytecode(screened(_rewritten, source, name))  # the child has done what follows
            module = _parse_bytecode(source)
        elif isinstance(source, bytes) and hlo_formats.proto_in(source):
            return _read_hlo(source, name)
        elif hlo_formats.is_text(source := text_of(source)):
            return _read_hlo(source.encode(errors="replace"), name)
        else:
            module = _parse_text(source, name)
            if integrity.may_be_binary(source):
                integrity.check_names(outline(module))
    if _is_versioned(module):
        newest = compat.stablehlo_version()
        is_newest = isinstance(source, bytes) and artifact_version(source) == newest
        upgrade = "" if is_newest else f"vhlo-to-version{{target={newest}}},"
        compat.run_mlir_passes(module, f"{upgrade}vhlo-legalize-to-stablehlo")
    if not isinstance(source, str) or "replica_group_mesh_axes" in source:
        from shardpass.mlir.replica_groups import expand_mesh_axes

        expand_mesh_axes(module)
    return module


def _is_versioned(module: ir.Module) -> bool:
    """By a walk: to list the ops, the bindings would search the disk each time for a Python dialect that VHLO lacks."""
    names = []

    def note(op: ir.Operation) -> ir.WalkResult:
        names.append(op.name)
        return ir.WalkResult.SKIP if len(names) > 1 else ir.WalkResult.ADVANCE

    module.operation.walk(note, ir.WalkOrder.PRE_ORDER)
    return any(name.startswith("vhlo.") for name in names)


def _rewritten(data: bytes, name: str) -> bytes:
    """Runs in the screening child."""
    with recycling(data):
        module = read(data, name, trusted=True)
        integrity.check_names(outline(module))
        integrity.check_constants(module)
        return _written_over(data, module)


def _written_over(data: bytes, module: ir.Module) -> bytes:
    """The module's bytecode. The stream copies `data` only at the first difference, and often there is none."""
    stream = io.BytesIO(data)

    def write(piece: bytes) -> int:
        return stream.seek(len(piece), io.SEEK_CUR) if data.startswith(piece, stream.tell()) else stream.write(piece)

    module.operation.write_bytecode(SimpleNamespace(write=write))
    stream.truncate()
    return stream.getvalue()


def _read_hlo(data: bytes, name: str) -> ir.Module:
    from shardpass.mlir.screening import HLO, screened

    return _parse_bytecode(screened(_converted, data, name, HLO))


def _converted(data: bytes, name: str) -> bytes:
    """Runs in the screening child."""
    from shardpass.mlir import hlo_import

    proto = hlo_formats.proto_in(data)
    module = hlo_import.from_proto(proto, name) if proto else hlo_import.from_text(data.decode(), name)
    return _rewritten(bytecode_of(module), name)


def _parse_bytecode(data: bytes) -> ir.Module:
    try:
        return ir.Module.parse(data, context=context_for_parsing())
    except ir.MLIRError as failure:
        cause = "the bytecode is damaged or cut short"
        if theirs := artifact_version(data):
            ours = compat.stablehlo_version()
            if [int(part) for part in theirs.split(".")] > [int(part) for part in ours.split(".")]:
                cause = f"the artifact is for StableHLO {theirs}, and the installed jaxlib reads up to {ours}"
        raise ShardpassError(f"{cause}: {error_from(failure).message}") from None
    except (ValueError, MemoryError):  # an absurd count, or a name that is not UTF-8
        raise ShardpassError("the bytecode is damaged or cut short") from None


def _parse_text(text: str, name: str) -> ir.Module:
    if is_blank(text):
        raise ShardpassError("the input is empty: it holds no module")
    try:
        limits.check_nesting(text.encode())
    except UnicodeEncodeError:
        raise ShardpassError("the input is not valid Unicode; pass bytecode as bytes") from None
    unpacked = Unpacked(text, name)
    try:
        return _parse_unpacked(unpacked, name)
    except ir.MLIRError as failure:
        error = _restated(failure, text)
        if (at := error.position) and at.file in ("-", name):
            error.position = Position(at.file, at.line, unpacked.original_column(at.line, at.column))
        error = _explain(error, text, name)
    except UnicodeDecodeError:  # MLIR's message quotes a string that is not UTF-8
        error = ShardpassError("the module is not valid MLIR, near a string that holds binary data")
    if (bare := pasted.without_surroundings(text, name)) == text:
        raise error
    return _parse_text(bare, name)


def _parse_unpacked(unpacked: Unpacked, name: str) -> ir.Module:
    context = compat.new_context()
    if _MODULE_FIRST.match(unpacked.text) and not unpacked.has_grown:
        return _adopt(ir.Operation.parse(unpacked.text, source_name=name, context=context))
    return _name_locations(ir.Module.parse(unpacked.text, context=context), name, unpacked.original_column)


def _adopt(parsed: ir.Operation | ir.OpView) -> ir.Module:
    """The bindings have no cast from a `builtin.module` op to a Module, so its contents move into a new one."""
    op = parsed.operation
    module = ir.Module.create(op.location)
    for key in op.attributes:
        module.operation.attributes[key] = op.attributes[key]
    for child in list(op.regions[0].blocks[0].operations):
        module.body.append(child)
    return module


def _name_locations(module: ir.Module, name: str, column_in_file: Callable[[int, int], int]) -> ir.Module:
    """Only Module.parse takes several top-level ops, and it calls every source `-`."""

    def renamed(location: ir.Location) -> ir.Location:
        if isinstance(location, ir.FileLineColLoc) and location.filename == "-":
            column = column_in_file(location.start_line, location.start_col)
            return ir.Location.file(name, location.start_line, column, context=module.context)
        return location

    for op in (module.operation, *editing.operations(module.operation)):
        op.location = renamed(op.location)
        for region in op.regions:
            for block in region.blocks:
                for argument in block.arguments:
                    argument.set_location(renamed(argument.location))
    return module


def _restated(failure: ir.MLIRError, text: str) -> ShardpassError:
    from shardpass.mlir.sharding_errors import restated

    error = error_from(failure)
    op = "".join(note.message for diagnostic in failure.error_diagnostics[:1] for note in diagnostic.notes[:1])
    return ShardpassError(restated(error.message, op, text) or error.message, error.position)


def _explain(error: ShardpassError, text: str, name: str) -> ShardpassError:
    """A parser's error, with the likely cause where the text shows one."""
    if _QUOTED_HLO.search(text):
        return ShardpassError("this is HLO text inside a string; save what `print` shows")
    if _PRINTED_PROTO.search(text):
        return ShardpassError("this is an HLO proto printed as text (.pbtxt or JSON); give the binary .pb, or HLO text")
    if "ML\\xefR" in text[:1000]:
        return ShardpassError("this is Python's repr of bytecode; write the bytes themselves, to a file opened as 'wb'")
    if _PATH.match(text):
        return ShardpassError("this is the name of a file, not MLIR; pass the file's contents or a pathlib.Path")
    if error.position is None or error.position.file not in ("-", name):
        return error
    position = Position(name, error.position.line, error.position.column)
    lines = text.split("\n", position.line)
    line, rest = lines[min(position.line, len(lines)) - 1], "".join(lines[position.line :])
    # The parser blames the end of the line before one that cannot start an op.
    ends_line = position.column > len(line.partition("//")[0].rstrip())
    if stray := pasted.stray_line(line) or (ends_line and pasted.stray_line(rest)):
        below = 0 if pasted.stray_line(line) else 1 + rest[: len(rest) - len(rest.lstrip())].count("\n")
        message = f"this is {stray}, not MLIR; is the module around it whole? ({error.message})"
        return ShardpassError(message, Position(name, position.line + below, 1))
    code = pasted.code_of(text)
    if is_blank(rest) and code.count("{") > code.count("}"):
        return ShardpassError(f"the module is cut short: it ends before its closing '}}' ({error.message})", position)
    for character, description in _LOOKALIKES.items():
        if character in line and character in code:
            return ShardpassError(f"{error.message}; this line has {description} (U+{ord(character):04X})", position)
    return ShardpassError(error.message, position)
