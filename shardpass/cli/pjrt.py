"""shardpass-pjrt: what a C or C++ plugin needs to build with shardpass, and to run it."""

from __future__ import annotations

import argparse
import functools
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import shardpass
from shardpass import extensions
from shardpass.cli import check, interrupts, output
from shardpass.cli.option_flags import add_flags, given_options
from shardpass.pjrt import step, wrapping
from shardpass.pjrt.formats import FORMATS, Format
from shardpass.pjrt.server import serve

# This interpreter and this shardpass, whatever the host's own environment says of Python.
_BOOT = f"import sys; sys.path[:] = {list(map(os.path.abspath, sys.path))!a}; from {__package__} import launch"
_SERVER = [sys.executable, "-I", "-c", f"{_BOOT}; sys.exit(launch.pjrt())", "serve"]
_INSTALLED_SERVER = ["shardpass-pjrt", "serve"]
_RELOCATABLE = "--relocatable"


def main(argv: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(argv)
    if flags.command in ("include", "source"):
        print(wrapping.C_FILES if flags.command == "include" else wrapping.C_FILES / "shardpass.c")
        return 0
    try:
        if flags.command == "wrap":
            _wrap(flags.backend, flags.output, flags.flags, flags.relocatable)
        elif flags.command == "check":
            return check.run(flags)
        else:
            _serve(given_options(flags), flags.program_format, flags.load)
    except shardpass.ShardpassError as error:
        print(f"shardpass-pjrt: {error}", file=sys.stderr)
        return 1
    except ConnectionError:  # the plugin is gone, and with it anyone to tell
        return 1
    return 0


def _wrap(backend: Path, library: str, words: list[str], relocatable: bool) -> None:
    """The host may run in any folder, so the files that the flags name are located."""
    files = argparse.ArgumentParser(prog="shardpass-pjrt wrap", add_help=False, allow_abbrev=False)
    files.add_argument(_RELOCATABLE, action="store_true", default=relocatable)
    files.add_argument("--target")
    files.add_argument("--load", action="append", default=[])
    named, words = files.parse_known_args(words)
    flags = _parser().parse_args(["serve", *words])
    for extension in named.load:
        extensions.load(extension)
    step.checked(given_options(flags) | {"target": named.target})
    output.check(library)
    if not backend.is_file():
        raise shardpass.ShardpassError("there is no such plugin", shardpass.Position(str(backend)))
    if os.path.realpath(library) == os.path.realpath(backend):
        raise shardpass.ShardpassError("the wrapper would replace the plugin that it wraps; give it another path")
    locate = functools.partial(wrapping.locate, library=library if named.relocatable else None)
    if named.target is not None:
        words += ["--target", locate(named.target) if os.path.isfile(named.target) else named.target]
    for extension in named.load:
        words += ["--load", locate(extension) if extensions.is_file(extension) else extension]
    server = [*(_INSTALLED_SERVER if named.relocatable else _SERVER), *words]
    with interrupts.deferred():
        output.write(library, wrapping.build(locate(backend), server, flags.program_format))


def _serve(options: dict[str, Any], program_format: Format | None, loads: Sequence[str]) -> None:
    if sys.stdin.isatty():
        raise shardpass.ShardpassError("serve speaks a binary protocol, and is for a plugin to start")
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the host, and this process ends with its input
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # nothing that a library prints may enter the replies
        serve(sys.stdin.buffer, replies, options, program_format, loads)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="shardpass-pjrt", description="Use shardpass from a C or C++ PJRT plugin.")
    parser.add_argument("--version", action="version", version=f"shardpass {shardpass.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("include", help="print the directory of shardpass.h")
    commands.add_parser("source", help="print the path of shardpass.c")
    summary = "answer a plugin's requests on standard input and output"
    server = commands.add_parser("serve", help=summary, description=summary, allow_abbrev=False)
    server.add_argument("--program-format", choices=FORMATS, help="what the back end takes; by default, what came")
    meaning = "import a module or .py file that registers passes or rules"
    server.add_argument("--load", action="append", default=[], metavar="MODULE", help=meaning)
    add_flags(server, per_program=False)
    summary = "build a plugin that puts shardpass in front of another, for hosts that load a plugin by its path"
    wrapper = commands.add_parser("wrap", help=summary, description=summary)
    wrapper.add_argument("backend", type=Path, help="the plugin to wrap")
    wrapper.add_argument("output", help="the shared library to write")
    meaning = "name files from the wrapper's own folder, and run the shardpass that is installed where it is used"
    wrapper.add_argument(_RELOCATABLE, action="store_true", help=meaning)
    wrapper.add_argument("flags", nargs=argparse.REMAINDER, help="those of serve")
    summary = "test a back end, and write the target file that avoids its faults"
    check.add_flags(commands.add_parser("check", help=summary, description=summary, allow_abbrev=False))
    return parser


if __name__ == "__main__":
    sys.exit(main())
