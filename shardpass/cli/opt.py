"""shardpass-opt: read, run passes, check, write."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from jaxlib.mlir import ir

import shardpass
from shardpass import api, pipeline
from shardpass.cli import arguments, output
from shardpass.cli.console import Console
from shardpass.cli.expectations import mismatches
from shardpass.errors import Remark, ShardpassError
from shardpass.mlir import editing, pasted, printing, source
from shardpass.program import Program

_SEPARATOR = "// -----"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and give its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    with Console(sys.stderr) as console:
        try:
            return _Invocation(arguments.parse(argv), console).all()
        except KeyboardInterrupt:
            return 130
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit complains
            return 141
        except Exception as failure:
            if "--traceback" in argv:
                raise
            console.say(_one_line(failure))
            return 1


def _one_line(failure: Exception) -> str:
    if isinstance(failure, ShardpassError):
        return str(failure)
    if isinstance(failure, MemoryError):
        return "shardpass-opt: error: out of memory"
    what = f"{type(failure).__name__}: {' '.join(str(failure).split())[:500]}"
    return f"shardpass-opt: internal error: {what} (this is a bug; --traceback shows where)"


def _said(program: Program) -> list[ShardpassError | Remark]:
    return [*program.diagnostics("remark"), *program.diagnostics("warning")]


class _Invocation:
    def __init__(self, flags: arguments.Arguments, console: Console) -> None:
        self.flags, self.console = flags, console
        self.name = "<stdin>" if flags.input == "-" else source.name_of("", flags.input)

    def all(self) -> int:
        """Process every piece of the input. A file is written only if all of them succeed."""
        for path in (self.flags.output, self.flags.explain_json, self.flags.report, self.flags.trace):
            if path is not None:
                output.check(path)
        outputs, failed = [], False
        for piece in self._pieces():
            printed, diagnostics = self._process(piece)
            if self.flags.verify_diagnostics:
                text = "" if isinstance(piece, bytes) and source.is_binary(piece) else source.text_of(piece)
                diagnostics = [*mismatches(text, self.name, diagnostics)]
            for diagnostic in diagnostics:
                self.console.say(diagnostic)
            failed |= any(isinstance(diagnostic, ShardpassError) for diagnostic in diagnostics)
            outputs.append(printed)
        if self.flags.mlir_timing:
            self.console.say(self.console.timing())
        if not failed or (self.flags.output == "-" and any(outputs)):
            output.write(self.flags.output, f"{_SEPARATOR}\n".encode().join(outputs))
        return int(failed)

    def _pieces(self) -> Iterator[str | bytes]:
        if self.flags.input != "-":
            data = source.read_file(self.flags.input)
        else:
            if sys.stdin.isatty():
                self.console.say("shardpass-opt: reading standard input; end it with Ctrl-D, or see --help")
            data = source.read_stream(sys.stdin.buffer, self.name)
        if not self.flags.split_input_file or source.is_binary(data):
            yield data
            return
        with api.working_on(self.name):
            pieces = pasted.SEPARATOR.split(source.text_of(data))
        lines_before, all_blank = 0, all(map(source.is_blank, pieces))
        for piece in pieces:
            if all_blank or not source.is_blank(piece) or "expected-" in piece:
                yield "\n" * lines_before + piece  # so that positions are those of the whole file
            lines_before += piece.count("\n")

    def _process(self, piece: str | bytes) -> tuple[bytes, list[ShardpassError | Remark]]:
        """The output for one module, empty if it failed, and what there is to say about it."""
        program = None
        try:
            with api.working_on(self.name):
                if self.flags.sweeps:
                    return self._sweep(piece), [*self.flags.options.make_target().warnings]
                with self.console.step("read"):
                    program = Program(source.read(piece, self.name), self.flags.options)
                self._transform(program)
                if self.flags.emit_plan:
                    return self._plan(program), _said(program)
                self._explain(program)
                self._check(program, piece)
                with self.console.step("write"):
                    printed = self._serialize(api.finished(program))
                return printed, _said(program)
        except ShardpassError as error:
            if self.flags.traceback:
                raise
            return b"", [*(_said(program) if program else ()), error]

    def _transform(self, program: Program) -> None:
        @contextmanager
        def observed(stage: pipeline.Pass) -> Iterator[None]:
            with self.console.step(stage.name):
                yield
            if self.flags.mlir_print_ir_after_all or stage.name in self.flags.mlir_print_ir_after:
                self.console.say(f"// -----// IR Dump After {stage.name} //----- //\n{self._text(program.written())}")

        prints = self.flags.mlir_print_ir_after_all or bool(self.flags.mlir_print_ir_after)
        program.run(self.flags.passes, observed, stepwise=prints)

    def _plan(self, program: Program) -> bytes:
        with self.console.step("write"):
            plan, form = shardpass.ShardingPlan(program), self.flags.emit_plan
            program.remarks += plan.misfits() if form == "specs" else ()
            return f"{plan}\n".encode() if form == "specs" else self._serialize(plan.module(form))

    def _sweep(self, piece: str | bytes) -> bytes:
        from shardpass.planning import sweep

        flags, module = self.flags, source.read(piece, self.name)
        made = sweep.Sweep(flags.sweep or flags.sweep_memory, of_memory=not flags.sweep)
        lines, is_streamed = [made.heading()], flags.output == "-" and not flags.split_input_file
        for number, setting in enumerate(made.settings, 1):
            with self.console.step(f"plan {number} of {len(made.settings)}"):
                lines.append(made.row(module, flags.options, setting))
            if is_streamed:  # each row may take minutes
                output.write("-", "".join(f"{line}\n" for line in lines).encode())
                lines.clear()
        if flags.report:
            output.write(flags.report, made.page(self.name).encode())
        return "".join(f"{line}\n" for line in lines).encode()

    def _explain(self, program: Program) -> None:
        """This comes before the checks, since it is wanted most when one of them fails."""
        advise = self.flags.advise
        if self.flags.explain or advise or self.flags.explain_json or self.flags.report or self.flags.trace:
            with self.console.step("advise" if advise else "explain"):
                from shardpass.explain import Explanation

                explanation = Explanation(program, advise, self.flags.tokens)
                if self.flags.explain or (advise and not (self.flags.explain_json or self.flags.report)):
                    self.console.say(explanation)
                paths = self.flags.trace, self.flags.explain_json, self.flags.report
                for path, form in zip(paths, (explanation.trace, explanation.json, explanation.html)):
                    if path:
                        output.write(path, form().encode())

    def _check(self, program: Program, piece: str | bytes) -> None:
        if self.flags.fail_on_fallback and (count := len(program.diagnostics("remark"))):
            ops = "1 op is" if count == 1 else f"{count} ops are"
            raise ShardpassError(f"{ops} computed replicated, which --fail-on-fallback forbids")
        if self.flags.max_bytes is not None and (received := program.costs().bytes) > self.flags.max_bytes:
            raise ShardpassError(f"a device receives {received:,.0f} bytes, above --max-bytes {self.flags.max_bytes:,}")
        if self.flags.verify or self.flags.verify_on:
            with self.console.step("verify"):
                from shardpass.verification import verify_with_warnings

                for warning in verify_with_warnings(
                    piece,
                    self._of_every_device(program.written(), piece),
                    backend=self.flags.verify_on,
                    plugin_options=dict(self.flags.plugin_option),
                    target=program.target,
                    seed=self.flags.seed,
                    filename=self.name,
                    argument_shapes=self.flags.options.argument_shapes,
                    assume_finite=program.target.assume_finite,
                ):
                    self.console.say(warning)

    def _of_every_device(self, module: ir.Module, piece: str | bytes) -> list[Any]:
        """A module for one device cannot run without those of the others."""
        if not any(each.name == "specialize" for each in self.flags.passes):
            return [module]
        modules = []
        for device in range(editing.count(module, editing.PARTITIONS) * editing.count(module, editing.REPLICAS)):
            other = Program(source.read(piece, self.name), self.flags.options)
            own = pipeline.create("specialize", device=device)
            other.run(own if each.name == own.name else each for each in self.flags.passes)
            modules.append(other.written())
        return modules

    def _serialize(self, module: ir.Module) -> bytes:
        if self.flags.emit_hlo:
            from shardpass.mlir.hlo_export import to_hlo

            return to_hlo(module)
        return source.bytecode_of(module) if self.flags.emit_bytecode else self._text(module, verified=True).encode()

    def _text(self, module: ir.Module, verified: bool = False) -> str:
        return printing.printed(
            module,
            enable_debug_info=self.flags.mlir_print_debuginfo,
            print_generic_op_form=self.flags.mlir_print_op_generic,
            large_elements_limit=self.flags.mlir_elide_elementsattrs_if_larger,
            assume_verified=verified,
        )


if __name__ == "__main__":
    sys.exit(main())
