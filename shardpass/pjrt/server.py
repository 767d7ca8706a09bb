"""The child process of a C or C++ plugin. docs/plugins.md describes the protocol, and c/shardpass.c is its client."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import IO, Any

from shardpass import extensions
from shardpass.errors import ShardpassError
from shardpass.from_jax.custom_partitioning import UnansweredError
from shardpass.pjrt import step
from shardpass.pjrt.formats import Format

PROTOCOL_VERSION = 1

_NUMBER = struct.Struct("<Q")
_MAX_FIELDS = 1 << 22  # a larger count is stray bytes, not a message
_CHUNK = 1 << 24  # bytes


def serve(
    requests: IO[bytes],
    replies: IO[bytes],
    options: dict[str, Any],
    program_format: Format | None = None,
    loads: Sequence[str] = (),
) -> None:
    """Greet, then answer requests in order until they end. Raises ShardpassError if they are not messages."""
    options = step.pinned(options)
    try:
        _load(loads)
        identity = step.identity(options, program_format)
    except ShardpassError as error:  # an extension does not load; each request will say so to the host
        identity = f"shardpass {error}".replace("\n", " ")
    write_message(replies, [b"shardpass", b"%d" % PROTOCOL_VERSION, identity.encode(errors="replace")])
    while (request := read_message(requests)) is not None:
        try:
            _load(loads)
            reply = _answer(request, options, program_format)
        except UnansweredError as unanswered:
            reply = [b"ask", *unanswered.questions]
        except Exception as failure:
            reply = [b"error", step.describe(failure).encode(errors="replace"), b"%d" % step.error_code(failure)]
        write_message(replies, reply)


def _load(modules: Sequence[str]) -> None:
    for each in modules:
        extensions.load(each)


def _answer(request: list[bytes], options: dict[str, Any], program_format: Format | None) -> list[bytes]:
    if len(request) >= 2 and request[0] == b"options":
        form = step.form_of(b"".join(request[2:3]).decode("latin-1")) or step.checked(options).form
        return [b"ok", b"", step.options_for_load(request[1], form), b"", b"0"]
    if len(request) < 4 or request[0] != b"prepare":
        raise ShardpassError("a request is the word 'prepare', a program, compile options and a StableHLO version")
    _, program, compile_options, stated, *of_plugin = request
    version = stated.decode("latin-1")
    if len(of_plugin) >= 2:
        host_format, callbacks, *answers = of_plugin
        plugin = step.Plugin(host_format.decode("latin-1"), version, answers if callbacks else None)
        done = step.prepare_for(plugin, program, compile_options, program_format, options)
    else:
        keywords = {**options, "stablehlo_version": version or None, "program_format": program_format}
        done = step.prepare(program, compile_options, **keywords)
    count = b"%d" % len(done.parameter_shardings)
    return [
        b"ok",
        done.program,
        done.compile_options,
        done.stub,
        count,
        *done.parameter_shardings,
        *done.output_shardings,
    ]


def write_message(stream: IO[bytes], fields: Sequence[bytes]) -> None:
    stream.write(_NUMBER.pack(len(fields)))
    for field in fields:
        stream.write(_NUMBER.pack(len(field)))
        stream.write(field)
    stream.flush()


def read_message(stream: IO[bytes]) -> list[bytes] | None:
    """None if the stream ends between messages."""
    if not (first := stream.read(1)):
        return None
    (count,) = _NUMBER.unpack(first + _read(stream, _NUMBER.size - 1))
    if count > _MAX_FIELDS:
        raise ShardpassError("the input is not a message of the shardpass protocol")
    return [_read(stream, *_NUMBER.unpack(_read(stream, _NUMBER.size))) for _ in range(count)]


def _read(stream: IO[bytes], size: int) -> bytes:
    """In chunks, so that a false size costs no more memory than the bytes that arrive."""
    chunks = []
    while size:
        if not (chunk := stream.read(min(size, _CHUNK))):
            raise ShardpassError("the input ends in the middle of a message")
        chunks.append(chunk)
        size -= len(chunk)
    return b"".join(chunks)
