"""The library that `shardpass-pjrt wrap` builds: under JAX, and under a host that makes the other calls."""

import ctypes
import itertools
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from test_formats import PROTO
from test_handles import OPTIONS, STUB, UNSHARDED, WAYS_TO_LOAD, Host
from test_step import SINE, options_for
from test_through_jax import DIALECTS, assert_all_pass

from shardpass.pjrt import abi, prepare, wrapping
from shardpass.pjrt.abi import SizedPointer, Slot
from shardpass.pjrt.table import Table

STRICT = "cc -std=c99 -pedantic -Wall -Wextra -Werror"


def run_wrap(*words, compiler=STRICT, folder=None):
    command = [sys.executable, "-m", "shardpass.cli.pjrt", "wrap", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, cwd=folder, env={**os.environ, "CC": compiler})


def wrap(backend, folder, *flags):
    done = run_wrap(backend, folder / "wrapper.so", *flags)
    assert done.returncode == 0, done.stderr
    return folder / "wrapper.so"


class WrapperHost(Host):
    def __init__(self, backend, wrapper):
        self.backend, self.table, self.handles = ctypes.CDLL(backend), Table(str(wrapper)), itertools.count(8, 8)

    def function(self, slot):
        return self.table._native[slot]


@pytest.fixture(scope="module")
def idle(build):
    return build(Path(__file__).with_name("idle_backend.c"))


@pytest.fixture(scope="module")
def wrapper(idle, tmp_path_factory):
    return wrap(idle, tmp_path_factory.mktemp('a "strange" földer'))


@pytest.fixture
def host(idle, wrapper):
    return WrapperHost(idle, wrapper)


@pytest.mark.parametrize("flags", [[], ["--program-format", "hlo", "--form", "replica"]], ids=["mlir", "hlo"])
def test_jax_as_the_host(children, foreign_backend, cpu_plugin, tmp_path, flags):
    log = tmp_path / "program"
    environment = {"FOREIGN_INNER": str(cpu_plugin), "FOREIGN_LOG": str(log)}
    outcomes = children.run("child.py", "wrapper", wrap(foreign_backend, tmp_path, *flags), tmp_path, **environment)
    assert outcomes.pop("cache_hits") == 1
    assert_all_pass(outcomes)
    assert log.read_bytes().startswith(b"ML\xefR") == (not flags)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_custom_partitioning_reaches_the_child(children, cpu_plugin, tmp_path, dialect):
    assert_all_pass(children.run("partitioner_child.py", "wrap", dialect, wrap(cpu_plugin, tmp_path), tmp_path))


@pytest.mark.parametrize("way", WAYS_TO_LOAD)
def test_each_handle_has_the_shardings_and_a_reused_address_inherits_none(host, way):
    assert host.stub(host.executable(WAYS_TO_LOAD[way](host))) == STUB
    host.handles = itertools.repeat(8)
    assert host.stub(host.executable(host.compile())) == STUB
    assert host.stub(host.executable(WAYS_TO_LOAD[way](host, UNSHARDED, options_for(1)))) == b""


def test_a_load_gets_the_options_of_the_compilation(host):
    executable = host.compile_ahead()
    for load in (lambda given: host.load(executable, given), lambda x: host.deserialize(host.serialize(executable), x)):
        load(OPTIONS)
        assert host.loaded_options() == prepare(SINE, OPTIONS).compile_options
        load(b"")
        assert host.loaded_options() == b""


def test_hlo_goes_on_as_hlo_or_as_the_stablehlo_that_the_back_end_reads(host, idle, tmp_path):
    host.compile(PROTO, program_format=b"hlo")
    assert host.received() == (b"hlo", prepare(PROTO, OPTIONS).program)
    other = WrapperHost(idle, wrap(idle, tmp_path, "--program-format", "mlir"))
    executable = other.compile(PROTO, program_format=b"hlo")
    assert other.received()[0] == b"mlir" and b"StableHLO_v1.12.1\0" in other.received()[1]
    assert host.stub(host.executable(host.deserialize(other.serialize(executable)))) == other.stub(executable) != b""


@pytest.mark.parametrize(
    ("maker", "form"),
    [
        (b"shardpass 0.1.0", "partition"),
        (b"shardpass 0.1.0 optimize=0 form='replica'", "replica"),
        (b"shardpass 0.1.0 target=Target(name=\"a form='replica'\", machine=None)", "partition"),
        (b"shardpass 0.1.0 form='wrapped' program_format='hlo'", "wrapped"),
        (b"shardpass 0.2.0 0123456789abcdef0123456789abcdef form='replica'", "replica"),
    ],
)
def test_what_any_release_stored_loads_in_the_form_that_it_has(host, maker, form):
    stored = maker + b"\0" + STUB + b"\0"
    executable = host.executable(host.deserialize(stored + b"the back end's\0bytes", OPTIONS))
    assert host.received()[1] == b"the back end's\0bytes" and host.stub(executable) == STUB
    assert host.serialize(executable) == stored
    for _ in range(2):
        assert host.loaded_options() == prepare(SINE, OPTIONS, form=form).compile_options
        host.load(executable, OPTIONS)


@pytest.mark.parametrize("data", [b"", b"xla\0a\0b", b"shardpass 0.1.0\0stub", b"shardpass executable 1\n\0\0"])
def test_what_no_wrapper_stored_is_refused(host, data):
    args = abi.DeserializeArgs(serialized=SizedPointer.of(data))
    assert "not compiled through shardpass-pjrt wrap" in host.failure(Slot.DESERIALIZE_AND_LOAD, args)


def test_a_counted_handle_keeps_its_stub_until_the_last_holder_destroys_it(host):
    loaded = host.compile()
    host.handles = itertools.repeat(4096)
    handles = [host.executable(loaded) for _ in range(3)]
    for handle in handles:
        assert host.stub(handle) == STUB
        host.call(Slot.EXECUTABLE_DESTROY, abi.DestroyArgs, executable=handle)
    assert host.stub(4096) == b""


def test_a_child_that_dies_is_no_fault_of_the_program(idle, tmp_path):
    (tmp_path / "wrapper.so").write_bytes(wrapping.build(idle, ["false"], None))
    host, program = (
        WrapperHost(idle, tmp_path / "wrapper.so"),
        abi.Program(code=SizedPointer.of(SINE), format=SizedPointer.of(b"mlir")),
    )
    args = abi.ClientCompileArgs(program=ctypes.addressof(program), options=SizedPointer.of(OPTIONS))
    assert "ended before it answered" in host.failure(Slot.CLIENT_COMPILE, args, abi.INTERNAL)
    assert b"in process %d" % os.getpid() in host.version()


@pytest.mark.parametrize(
    ("code", "kind", "message"), [(PROTO[:-9], b"hlo", "nor a whole HLO proto"), (PROTO, b"neff", "only the formats")]
)
def test_a_bad_program_is_an_error(host, code, kind, message):
    program = abi.Program(code=SizedPointer.of(code), format=SizedPointer.of(kind))
    args = abi.ClientCompileArgs(program=ctypes.addressof(program), options=SizedPointer.of(OPTIONS))
    assert message in host.failure(Slot.CLIENT_COMPILE, args)


@pytest.mark.parametrize(("size", "seen"), [(80, 112), (112, 112), (120, 120)])
def test_the_execute_options_of_an_older_host_are_completed_with_zeros(host, size, seen):
    options = ctypes.create_string_buffer(size.to_bytes(8, sys.byteorder) + b"\1" * 200)
    args = (ctypes.c_size_t * 4)(32, 0, 8, ctypes.addressof(options))
    assert not abi.Function(host.table._native[55])(ctypes.addressof(args))
    assert host.loaded_options() == seen.to_bytes(8, sys.byteorder) + b"\1" * (size - 8) + b"\0" * (seen - size)
    assert args[3] == ctypes.addressof(options)


def test_a_back_end_that_does_not_load_is_an_error_in_jax(tmp_path):
    (tmp_path / "empty.so").touch()
    script = "import sys, jax; from jax._src import xla_bridge as b; b.register_plugin('x', library_path=sys.argv[1]); "
    command = [sys.executable, "-c", script + "jax.devices('x')", wrap(tmp_path / "empty.so", tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "JAX_PLATFORMS": "x"})
    assert done.returncode == 1 and f"shardpass: cannot load the plugin {tmp_path}/empty.so" in done.stderr


@pytest.mark.parametrize(
    ("words", "compiler", "message"),
    [
        (["missing.so", "out.so"], "cc", "missing.so: error: there is no such plugin"),
        (["plugin.so", "plugin.so"], "cc", "would replace the plugin"),
        (["plugin.so", "out.so", "--target", "nonesuch"], "cc", "nonesuch"),
        (["plugin.so", "out.so"], "no-such-cc", "cannot run the C compiler 'no-such-cc'"),
        (["plugin.so", "out.so"], "cc '-O1", "CC is not a command, as it has no closing quotation: cc '-O1"),
        (["plugin.so", "out.so"], "cc \\", "CC is not a command"),
        (["plugin.so", "out.so"], "''", "cannot run the C compiler ''"),
        (["plugin.so", "out.so"], "true", "it wrote no library"),
        (["plugin.so", "out.so"], "false", "the C compiler 'false' failed"),
    ],
)
def test_wrong_calls(tmp_path, words, compiler, message):
    (tmp_path / "plugin.so").touch()
    done = run_wrap(*words, compiler=compiler, folder=tmp_path)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr
    assert os.listdir(tmp_path) == ["plugin.so"]


@pytest.mark.parametrize("stated", ["", " \t", "{folder}/my cc", "'{folder}/my cc' -O1"])
def test_the_compiler_may_be_blank_or_have_spaces_and_arguments(idle, tmp_path, monkeypatch, stated):
    (tmp_path / "my cc").write_text('#!/bin/sh\nexec cc "$@"\n')
    (tmp_path / "my cc").chmod(0o755)
    monkeypatch.setenv("CC", stated.format(folder=tmp_path))
    assert b"GetPjrtApi" in wrapping.build(idle, ["serve"], None)


def test_a_relocatable_wrapper_works_from_another_folder_with_its_target_and_extension(idle, tmp_path, monkeypatch):
    (built := tmp_path / "built").mkdir()
    shutil.copy(idle, built / "backend.so")
    (built / "mine.toml").write_text('version = 1\nbackend.form = "replica"')
    (built / "rules.py").write_text("import pathlib\npathlib.Path(__file__).with_name('loaded').touch()")
    flags = ["--relocatable", "--target", "mine.toml", "--load", "rules.py"]
    assert run_wrap("backend.so", "wrapper.so", *flags, folder=built).returncode == 0
    (built / "loaded").unlink()
    moved = built.rename(tmp_path / "moved")
    assert not any(os.fsencode(path) in (moved / "wrapper.so").read_bytes() for path in (tmp_path, sys.prefix))
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"))
    monkeypatch.setenv("SHARDPASS_DUMP", str(tmp_path / "dump"))
    host = WrapperHost(moved / "backend.so", moved / "wrapper.so")
    assert host.stub(host.executable(host.compile())) == STUB
    assert (moved / "loaded").exists()
    assert "mhlo.num_replicas = 4" in next(tmp_path.glob("dump/0000-*/output.mlir")).read_text()
