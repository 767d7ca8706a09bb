"""The command line of shardpass-opt."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import shardpass
from shardpass import extensions, pipeline
from shardpass.cli.option_flags import add_flags, add_plugin_options, given_options, keeping_messages
from shardpass.option_syntax import parse_bytes, parse_count
from shardpass.options import DECLARATIONS, Options
from shardpass.pipeline import Pass, Phase, default_passes

_DESCRIPTION = """\
Partition a StableHLO module with sharding annotations into the one program
that every device runs. Exit status: 0, 1 for bad input or a failed check, 2
for a wrong call."""


class Arguments(argparse.Namespace):
    """The flags, and what they add up to."""

    options: Options
    passes: list[Pass]

    @property
    def sweeps(self) -> bool:
        return bool(self.sweep or self.sweep_memory)


def parse(argv: Sequence[str]) -> Arguments:
    """Exits with status 2 on a wrong call."""
    parser = _Parser()
    arguments = parser.parse_args(parser.with_pass_flags_as_pipelines(argv), Arguments())
    for target in arguments.load:
        extensions.load(target)
    if arguments.help:
        parser.print_help()
        parser.exit()
    try:
        _check(arguments)
        plans: dict[str, Any] = {"auto": True} if arguments.emit_plan or arguments.sweeps else {}
        arguments.options = Options(**given_options(arguments) | plans)
        if arguments.advise and arguments.options.make_target().machine is None:
            raise ValueError("--advise needs a --target with speeds and memory, such as h100")
        arguments.passes = _passes(arguments, parser)
    except ValueError as failure:
        parser.error(str(failure))
    except shardpass.ShardpassError as error:
        if error.position:  # an extension that failed to load, not a wrong call
            raise
        parser.error(error.message)
    return arguments


class _Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(
            prog="shardpass-opt",
            usage="%(prog)s [options] [input]",
            description=_DESCRIPTION,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            add_help=False,
            allow_abbrev=False,
        )
        self._section = self.add_argument_group("input and output")
        self._add("input", "StableHLO or HLO, as text or binary; - or none is stdin", nargs="?", default="-")
        self._add("-o", "write here, and only if all goes well", dest="output", metavar="FILE", default="-")
        self._add("--emit-bytecode", "write MLIR bytecode")
        self._add("--emit-hlo", "write an HloModuleProto")
        self._add("--mlir-print-debuginfo", "print source locations")
        self._add("--mlir-print-op-generic", "print ops in the generic syntax")
        self._add(
            "--mlir-elide-elementsattrs-if-larger", "elide constants above N elements", metavar="N", type=parse_count
        )
        self._add("-h --help", "show this help, with the list of passes")
        self._add("--version", "show the version", action="version", version=f"shardpass {shardpass.__version__}")

        add_flags(self, per_program=True)
        self._section = self.add_argument_group("planning (each implies --auto, and stops before partitioning)")
        forms = ("sdy", "mhlo", "specs")
        self._add("--emit-plan", "write the plan: a module for Shardy or XLA, or specs by name", choices=forms)
        self._add(
            "--sweep", "plan for each device count, as in 8,16,32; --report plots", metavar="COUNTS", type=_counts
        )

        meaning = "plan for each memory budget, as in 20GB,40GB,80GB; --report plots"
        self._add("--sweep-memory", meaning, metavar="SIZES", type=_sizes)

        self._section = self.add_argument_group("explaining")
        self._add("--explain", "say on stderr where the time goes, and which annotations cause each collective")
        self._add("--tokens", "the tokens of one step, for a rate; it needs a --target", metavar="N", type=parse_count)
        self._add("--advise", "explain, and search for better shardings on the module's mesh; it needs a --target")
        self._add("--explain-json", "write the same as JSON", metavar="FILE")
        self._add("--report", "write the same and more as one self-contained page", metavar="FILE.html")
        self._add("--trace", "write the simulated step as a trace that Perfetto opens", metavar="FILE.json")

        self._section = self.add_argument_group("checks")
        self._add("--verify", "run the result on CPU devices and compare it with the unpartitioned program")
        self._add("--verify-on", "likewise on xla, interpreter, iree or a PJRT plugin, by its path", metavar="BACKEND")
        add_plugin_options(self._section)
        self._add("--seed", "the seed of --verify's data (default 0)", metavar="N", type=parse_count, default=0)
        self._add("--fail-on-fallback", "fail if any op is computed replicated for want of a cheaper way")
        self._add("--max-bytes", "fail if one device receives more than this", metavar="SIZE", type=parse_bytes)

        self._section = self.add_argument_group("working on passes")
        many = {"action": "append", "default": []}
        self._add("--pass-pipeline", "run these passes instead: 'a,b{key=value}'", metavar="PASSES", **many)
        self._add("--load", "import a module or .py file that registers passes or rules", metavar="MODULE", **many)
        self._add("--split-input-file", "treat the pieces between '// -----' lines as separate inputs")
        self._add("--verify-diagnostics", "check errors and remarks against 'expected-error' comments")
        self._add("--mlir-print-ir-after-all", "print the module to stderr after each pass")
        self._add("--mlir-print-ir-after", "likewise after this pass; repeatable", metavar="PASS", **many)
        self._add("--mlir-timing", "print the time of each pass to stderr")
        self._add("--traceback", "show the Python traceback of an error")

    def _add(self, names: str, help: str, **settings: Any) -> None:
        if "type" in settings:
            settings["type"] = keeping_messages(settings["type"])
        self._section.add_argument(*names.split(), help=help, **(settings or {"action": "store_true"}))

    @property
    def flags(self) -> list[str]:
        return [name for action in self._actions for name in action.option_strings if name.startswith("--")]

    def with_pass_flags_as_pipelines(self, argv: Sequence[str]) -> list[str]:
        """Any long flag that is not ours names a pass, so that none need be imported to parse the command line."""
        words: list[str] = []
        for index, word in enumerate(argv):
            if word == "--":
                return [*words, *argv[index:]]
            name, assigned, value = word.partition("=")
            if len(name) > 3 and name[0] == "-" and name[1].islower():
                name = "-" + name  # mlir-opt takes long flags with one dash too
                word = name + assigned + value
            if name.startswith("--") and name not in self.flags:
                word = f"--pass-pipeline={name[2:]}{{{value}}}"
            words.append(word)
        return words

    def format_help(self) -> str:
        from shardpass.cli.pass_syntax import describe

        heading = "passes (a flag each, run in the order given; options as --NAME='KEY=VALUE ...'):"
        return "\n".join([super().format_help(), heading, *map(describe, pipeline.available())]) + "\n"

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def _check(arguments: Arguments) -> None:
    specs = getattr(arguments, "argument_specs", ())
    if specs and "mesh" not in arguments:
        raise ValueError("--shard needs a --mesh, such as --mesh x=2,y=4")
    if len(dict(specs)) != len(specs):
        raise ValueError("--shard is given twice for one argument")
    if arguments.emit_bytecode and arguments.emit_hlo:
        raise ValueError("give only one of --emit-bytecode and --emit-hlo")
    if arguments.emit_bytecode or arguments.emit_hlo:
        flag, what = ("--emit-hlo", "an HLO proto") if arguments.emit_hlo else ("--emit-bytecode", "bytecode")
        if arguments.split_input_file:
            raise ValueError(f"{flag} writes one module, so it cannot go with --split-input-file")
        if arguments.output == "-" and sys.stdout.isatty():
            raise ValueError(f"{what} is not for a terminal; give -o FILE")
    if arguments.verify_on is not None:
        from shardpass.verification.back_ends import back_end_of

        back_end_of(arguments.verify_on, dict(arguments.plugin_option))
    elif arguments.plugin_option:
        raise ValueError("--plugin-option needs --verify-on with the path of a plugin")
    _check_reports(arguments)
    _check_planning(arguments)
    for name in arguments.mlir_print_ir_after:
        if pipeline.lookup(name) is None:
            raise ValueError(f"--mlir-print-ir-after: there is no pass named '{name}'")
    for name in given_options(arguments) if arguments.pass_pipeline else ():
        if not DECLARATIONS[name].any_pipeline:
            flag = DECLARATIONS[name].flag.split()[0]
            raise ValueError(f"{flag} tunes the default pipeline; a pass that is named takes options of its own")


def _counts(text: str) -> list[int]:
    counts = sorted({parse_count(item.strip()) for item in text.split(",")})
    if not counts[0]:
        raise ValueError("a count of devices is at least 1")
    return counts


def _sizes(text: str) -> list[int]:
    return sorted(set(map(parse_bytes, text.split(","))))


def _check_planning(arguments: Arguments) -> None:
    """What needs a per-device program has none."""
    barred = "--pass-pipeline --explain --advise --explain-json --trace --verify --fail-on-fallback --max-bytes"
    if arguments.sweep:
        own, barred = "--sweep", f"{barred} --emit-plan --emit-bytecode --mesh --num-partitions --sweep-memory"
    elif arguments.sweep_memory:
        own, barred = "--sweep-memory", f"{barred} --emit-plan --emit-bytecode --memory-budget"
    elif arguments.emit_plan:
        own = f"--emit-plan {arguments.emit_plan}"
        barred += " --report" + " --emit-bytecode" * (arguments.emit_plan == "specs")
    else:
        return
    for flag in barred.split():
        value = getattr(arguments, flag[2:].replace("-", "_"), None)
        if value is not None and value is not False and value != []:
            raise ValueError(f"{own} cannot go with {'a named pass' if flag == '--pass-pipeline' else flag}")


def _check_reports(arguments: Arguments) -> None:
    taken = {os.path.realpath(arguments.input): "the input"} if arguments.input != "-" else {}
    taken[os.path.realpath(arguments.output)] = "the output"
    files = {"--explain-json": arguments.explain_json, "--report": arguments.report, "--trace": arguments.trace}
    for flag, path in files.items():
        if path is not None:
            if arguments.split_input_file:
                raise ValueError(f"{flag} describes one module, so it cannot go with --split-input-file")
            if not path or (other := taken.setdefault(os.path.realpath(path), flag)) != flag:
                raise ValueError(f"{flag} needs a file of its own" + (f", not that of {other}" if path else ""))


def _passes(arguments: Arguments, parser: _Parser) -> list[Pass]:
    if arguments.emit_plan:
        return default_passes(arguments.options, last=Phase.ANNOTATE)
    if not arguments.pass_pipeline:
        return default_passes(arguments.options)
    from shardpass.cli.pass_syntax import UnknownPassError, parse_pipeline

    try:
        named = [stage for text in arguments.pass_pipeline for stage in parse_pipeline(text)]
    except UnknownPassError as unknown:
        from difflib import get_close_matches

        known = parser.flags + [f"--{kind.name}" for kind in pipeline.available()]
        close = get_close_matches(f"--{unknown.name}", known, 1)
        hint = f"did you mean {close[0]}?" if close else "--help lists them"
        raise ValueError(f"there is no option or pass named '{unknown.name}'; {hint}") from None
    return (
        default_passes(arguments.options, last=Phase.COMPLETE) + named + default_passes(arguments.options, Phase.ADAPT)
    )
