"""Building c/wrapper.c for one plugin. Its settings are compiled in, as a host can say nothing but its path."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from shardpass.errors import ShardpassError
from shardpass.pjrt.formats import Format

C_FILES = Path(__file__).with_name("c")
_ORIGIN = "$ORIGIN"  # wrapper.c puts its own folder in the place of this


def locate(path: str | Path, library: str | None) -> str:
    """How a wrapper names a file: from its own folder, if that of the `library` is given, or else absolutely."""
    if library is None:
        return os.path.abspath(path)
    folder, name = os.path.split(path)
    steps = os.path.relpath(os.path.realpath(folder), os.path.dirname(os.path.realpath(library)))
    return f"{_ORIGIN}/{os.path.normpath(os.path.join(steps, name))}"


def build(backend: str | Path, server: Sequence[str], program_format: Format | None) -> bytes:
    """A shared library that runs the command `server` in front of the plugin `backend`. See `locate` for paths."""
    settings = (
        f"const char wrapped_plugin[] = {_literal(str(backend))};\n"
        f"const char wrapped_format[] = {_literal(program_format or '')};\n"
        f"const char* const server_command[] = {{{', '.join(map(_literal, server))}, 0}};\n"
    )
    compiler = _compiler()
    with tempfile.TemporaryDirectory() as scratch:
        source, library = Path(scratch, "settings.c"), Path(scratch, "wrapper.so")
        source.write_text(settings)
        flags = ["-shared", "-fPIC", "-pthread", "-fvisibility=hidden"]
        command = [*compiler, *flags, source, C_FILES / "wrapper.c", C_FILES / "shardpass.c", "-o", library, "-ldl"]
        try:
            done = subprocess.run(list(map(str, command)), input="", capture_output=True, text=True, errors="replace")
        except OSError as failure:
            raise ShardpassError(f"cannot run the C compiler '{compiler[0]}': {failure.strerror}; set CC") from None
        if done.returncode or not library.exists():
            said = (done.stderr + done.stdout).strip() or f"it wrote no library, and its status is {done.returncode}"
            raise ShardpassError(f"the C compiler '{compiler[0]}' failed: {said}")
        return library.read_bytes()


def _compiler() -> list[str]:
    """$CC is a command with its arguments, split as a shell would. A blank one is not set."""
    stated = os.environ.get("CC", "")
    if shutil.which(stated):  # a path with spaces, or an apostrophe
        return [stated]
    try:
        return shlex.split(stated) or ["cc"]
    except ValueError as failure:
        raise ShardpassError(f"CC is not a command, as it has {str(failure).lower()}: {stated}") from None


def _literal(text: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(text)) + '"'
