"""shardpass-opt, where lit cannot see: exit statuses, files, terminals and the syntax of values."""

import io
import os
import signal
import subprocess
import sys
import threading
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest

from shardpass import Link, Pass, option_syntax
from shardpass.cli.console import Console
from shardpass.cli.opt import main
from shardpass.cli.pass_syntax import parse_pipeline
from shardpass.mlir.source import bytecode_of, read

SINE = str(Path(__file__).parent.parent / "testdata" / "sine.mlir")


@dataclass(frozen=True, slots=True)
class Faulty(Pass, name="test-faulty"):
    """Fail as a bug would."""

    count: int | None = None
    flags: tuple[bool, ...] = ()
    label: str = ""
    mode: Literal["fast", "slow"] = "fast"
    dry_run: bool = False

    def run(self, program):
        raise KeyError("planted")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--verfy"], "did you mean --verify?"),
        (["--propogate"], "did you mean --propagate?"),
        (["--test-faulty=size=1"], "test-faulty has no option 'size'; it has count, flags"),
        (["--test-faulty=count=many"], "expected an integer, not 'many'"),
        (["--pass-pipeline=propagate{"], "unbalanced"),
        (["--shard-arguments"], "needs its option mesh"),
        (["--propagate", "-O0"], "-O tunes the default pipeline"),
        (["-O3"], "invalid choice"),
        (["--shard", "0=x"], "--shard needs a --mesh"),
        (["--mesh", "x=2", "--shard", "0=x", "--shard", "0=_"], "twice"),
        (["--mesh", "2x2"], "such as x=2,y=4"),
        (["--memory-budget", "lots"], "such as 4096, 30MB or 16GiB"),
        (["--link", "x=0"], "bandwidth above 0"),
        (["--num-partitions", "0"], "at least 1"),
        (["--emit-bytecode", "--split-input-file"], "cannot go with"),
        (["--mlir-print-ir-after=nothing"], "no pass named 'nothing'"),
        (["second.mlir"], "unrecognized arguments"),
    ],
)
def test_a_wrong_call_exits_with_2(flags, message, capsys):
    with pytest.raises(SystemExit) as caught:
        main([SINE, *flags])
    printed = capsys.readouterr()
    assert (caught.value.code, printed.out, printed.err.count("\n")) == (2, "", 1)
    assert message in printed.err


def test_bad_input_leaves_the_output_file_alone(tmp_path, capsys):
    bad, out = tmp_path / "bad.mlir", tmp_path / "out.mlir"
    bad.write_text(Path(SINE).read_text() + "// -----\nnonsense")
    out.write_text("precious")
    for flags in ([str(bad)], [str(bad), "--split-input-file"], [str(tmp_path / "missing.mlir")], [str(tmp_path)]):
        assert main([*flags, "-o", str(out)]) == 1
        assert capsys.readouterr().err.startswith(flags[0])
    assert out.read_text() == "precious"
    assert sorted(tmp_path.iterdir()) == [bad, out]


def test_bytecode_that_would_crash_the_reader_is_one_error(tmp_path):
    data = bytecode_of(read(Path(SINE), "sine"))
    counts = data.index(b"\0") + 3  # after the producer's name, and the first section's id and size
    huge = b"\0" + (1 << 34).to_bytes(8, "little")  # a nine-byte varint, as the number of dialects
    (path := tmp_path / "damaged.mlirbc").write_bytes(data[:counts] + huge + data[counts + len(huge) :])
    run = subprocess.run([sys.executable, "-m", "shardpass.cli.opt", path], capture_output=True, text=True)
    assert (run.returncode, run.stderr.count("\n")) == (1, 1)
    assert run.stderr.startswith(f"{path}: error: the bytecode is damaged")


def test_the_output_keeps_its_link_and_mode(tmp_path):
    target, link = tmp_path / "target.mlir", tmp_path / "link.mlir"
    target.touch(0o600)
    link.symlink_to(target)
    assert main([SINE, "-o", str(link)]) == 0
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert "tensor<256x256xf32>" in target.read_text()


def test_an_unwritable_output_is_one_error(tmp_path, capsys):
    out = tmp_path / "missing" / "out.mlir"
    assert main([SINE, "-o", str(out)]) == 1
    assert capsys.readouterr().err == f"{out}: error: cannot write the file: No such file or directory\n"


@pytest.mark.parametrize("flag", ["-o", "--report", "--explain-json"])
@pytest.mark.parametrize(
    ("path", "cause"),
    [
        *((path, "names a folder") for path in ("folder", "folder/", "absent/", "absent/.", "file/", "to-folder")),
        *((path, "No such file") for path in ("absent/out", "absent/../out", "dangling")),
        ("file/out", "Not a directory"),
    ],
)
def test_a_path_that_cannot_be_a_file_makes_none(flag, path, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    os.mkdir("folder")
    Path("file").write_text("precious")
    os.symlink("folder", "to-folder")
    os.symlink("absent/out", "dangling")
    before = sorted(tmp_path.rglob("*"))
    paths = {"-o": "out.mlir", "--report": "out.html", "--explain-json": "out.json", flag: path}
    assert main([SINE, *(word for pair in paths.items() for word in pair)]) == 1
    printed = capsys.readouterr()
    assert printed.err.startswith(f"{path}: error: cannot write") and cause in printed.err
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert (sorted(tmp_path.rglob("*")), Path("file").read_text()) == (before, "precious")


def test_a_bug_is_one_line_unless_a_traceback_is_asked_for(capsys):
    assert main([SINE, "--test-faulty"]) == 1
    error = capsys.readouterr().err
    assert error.startswith("shardpass-opt: internal error: KeyError: 'planted'") and error.count("\n") == 1
    with pytest.raises(KeyError):
        main([SINE, "--test-faulty", "--traceback"])


def test_a_closed_pipe_is_quiet():
    reading, writing = os.pipe()
    os.close(reading)
    run = subprocess.run([sys.executable, "-m", "shardpass.cli.opt", SINE], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (run.returncode, run.stderr) == (141, b"")


def test_a_plain_run_imports_neither_jax_nor_what_is_off_its_path():
    script = "import sys; from shardpass.cli.opt import main; main(sys.argv[1:]); print(*sys.modules)"
    run = subprocess.run([sys.executable, "-c", script, SINE, "-o", os.devnull], capture_output=True, text=True)
    loaded = set(run.stdout.split())
    assert "shardpass.passes.partition" in loaded
    assert not loaded & {"jax", "jaxlib._jax", "scipy", "shardpass.verification", "shardpass.cli.pass_syntax"}


def test_pass_options_follow_the_fields_types():
    text = "builtin.module(test-faulty{count=3 flags=true,0 label='a, {b' mode=slow dry-run}, test-faulty{count=none})"
    assert parse_pipeline(text) == [Faulty(3, (True, False), "a, {b", "slow", True), Faulty()]


def test_the_syntax_of_values():
    sizes = [option_syntax.parse_bytes(text) for text in ("12", "1e3", "1.5kB", "2M", "16GiB")]
    assert sizes == [12, 1000, 1500, 2_000_000, 16 << 30]
    assert option_syntax.parse_link("x=100GB/s,2ms") == ("x", Link(1e11, 0.002))
    assert option_syntax.parse_link("data=1e9") == ("data", Link(1e9))
    assert option_syntax.parse_link("data=,2ms") == ("data", Link(latency=0.002))
    assert option_syntax.parse_specs("0=x+y,_; 2=") == ((0, (("x", "y"), ())), (2, ()))
    assert option_syntax.parse_shapes("8x16,_,4") == ((8, 16), None, (4,))


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.written = threading.Event()

    def isatty(self):
        return True

    def flush(self):
        self.written.set()


def test_a_terminal_shows_progress_and_is_left_clean():
    terminal = Terminal()
    with Console(terminal, quiet_seconds=0, refresh_seconds=0.001) as console:
        with console.step("propagate"):
            terminal.written.wait()
        console.say("done")
    assert terminal.getvalue().startswith("\r\x1b[Kpropagate... ")
    assert terminal.getvalue().endswith(" s\r\x1b[Kdone\n")


SCRIPTS = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]["scripts"]


def launched(command, words, preparation):
    """Runs a command as its installed script does, after some Python."""
    module, _, function = SCRIPTS[command].partition(":")
    start = "import os, signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler)"
    script = f"{start}\n{preparation}\nfrom {module} import {function}\nsys.exit({function}())"
    return subprocess.run([sys.executable, "-c", script, *map(str, words)], input="", capture_output=True, text=True)


# `shardpass.errors` is the first of the project's modules that takes a while, and every other imports it.
INTERRUPT_AN_IMPORT = """
sys.addaudithook(lambda event, about: event == "import" and about[0] == "shardpass.errors" and os.kill(os.getpid(), 2))
"""


@pytest.mark.parametrize("command", SCRIPTS)
def test_ctrl_c_during_the_imports_ends_a_command_quietly(command):
    run = launched(command, ["--version"], INTERRUPT_AN_IMPORT)
    assert (run.returncode, run.stdout, run.stderr) == (-signal.SIGINT, "", "")


def test_ctrl_c_is_not_for_a_server_or_a_job_that_ignores_it():
    assert launched("shardpass-pjrt", ["serve", "--help"], INTERRUPT_AN_IMPORT).returncode == 0
    ignoring = f"signal.signal(signal.SIGINT, signal.SIG_IGN){INTERRUPT_AN_IMPORT}"
    assert launched("shardpass-sharding", ["--version"], ignoring).returncode == 0


def test_ctrl_c_while_writing_leaves_no_draft(tmp_path):
    hook = 'sys.addaudithook(lambda event, about: event == "os.chmod" and os.kill(os.getpid(), 2))'
    (out := tmp_path / "out.mlir").touch()
    run = launched("shardpass-opt", [SINE, "-o", out], hook)
    assert (run.returncode, run.stderr, list(tmp_path.iterdir())) == (-signal.SIGINT, "", [out])
    assert out.read_text().rstrip().endswith("}")


def test_values_that_outlive_their_module_go_quietly_at_exit():
    script = """import json, sys
from shardpass.graph.attrs import Attrs
from shardpass.placement import interning
json.kept = Attrs(a="1")  # modules that are still held are cleared in turn, the oldest last
sys.kept = json, interning"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr == ""
