"""shardpass-pjrt check: tests a back end, and writes the target file that avoids its faults."""

from __future__ import annotations

import argparse
import os
import sys

from shardpass.cli import output
from shardpass.cli.option_flags import add_plugin_options, keeping_messages
from shardpass.conformance.survey import Failure, Survey
from shardpass.errors import Position, ShardpassError
from shardpass.option_syntax import parse_count
from shardpass.verification.back_ends import back_end_of


def add_flags(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, keeping_messages(parse_count)
    add("backend", metavar="BACKEND", help="the path of a PJRT plugin, or xla, iree or interpreter")
    add_plugin_options(parser)
    add("--devices", type=count, metavar="N", help="how many to use (default: up to 8)")
    add("--target", metavar="TARGET", help="start from these limits; the file that is written extends it")
    add("--only", action="append", default=[], metavar="PATTERN", help="run only probes such as 'all_reduce/*'")
    add("--timeout", type=count, default=120, metavar="SECONDS", help="for each probe (default: 120)")
    add("--reproducers", metavar="FOLDER", help="write the module and the data of each failure there")
    add("-o", "--output", default="-", metavar="FILE", help="the target file; by default, standard output")


def run(flags: argparse.Namespace) -> int:
    def report(failure: Failure) -> None:
        print(f"FAIL {failure.name}: {failure.fault.message}", file=sys.stderr, flush=True)
        if flags.reproducers is not None:
            name = failure.name.replace("/", "-")
            output.write(os.path.join(flags.reproducers, f"{name}.mlir"), failure.reproducer().encode())

    backend = back_end_of(flags.backend, dict(flags.plugin_option))
    output.check(flags.output)
    is_file = flags.target is not None and os.path.isfile(flags.target)
    if is_file and os.path.realpath(flags.target) == os.path.realpath(flags.output):
        raise ShardpassError("the file that is written extends the target, so it needs another name")
    if flags.reproducers is not None:
        try:
            os.makedirs(flags.reproducers, exist_ok=True)
        except OSError as failure:
            raise ShardpassError(f"cannot make the folder: {failure.strerror}", Position(flags.reproducers)) from None
    extends = os.path.abspath(flags.target) if is_file else flags.target
    found = Survey(backend, extends, flags.only, flags.timeout, report).findings(flags.devices)
    if is_file and flags.output != "-":
        found.extends = os.path.join(
            os.curdir, os.path.relpath(extends, os.path.dirname(os.path.abspath(flags.output)))
        )
    output.write(flags.output, found.target_file().encode())
    summary = f"{len(found.failures)} of {len(found.tried)} probes fail"
    if found.failures:
        summary += f"; the target avoids {f'all but {len(found.unavoided)}' if found.unavoided else 'all'} of them"
    print(summary, file=sys.stderr)
    return int(bool(found.failures))
