"""Damaged bytecode is an error, whatever it would do to MLIR, and the child that reads it stays out of the way."""

import os
import random
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from jaxlib.mlir import ir

import shardpass
from shardpass import ShardpassError
from shardpass.mlir import compat, integrity, screening, source
from shardpass.mlir.source import Trusted, bytecode_of, read
from shardpass.mlir.worker import Worker

SINE = (Path(__file__).parent.parent / "testdata" / "sine.mlir").read_text()
GOOD = bytecode_of(read(SINE, "sine.mlir"))
FORMS = [bytecode_of, lambda module: compat.portable_artifact(module, compat.stablehlo_version())]
both_forms = pytest.mark.parametrize("write", FORMS, ids=["bytecode", "artifact"])


def with_absurd_count():
    counts = GOOD.index(b"\0") + 3  # after the producer's name, and the first section's id and size
    huge = b"\0" + (1 << 34).to_bytes(8, "little")  # a nine-byte varint, as the number of dialects
    return GOOD[:counts] + huge + GOOD[counts + len(huge) :]


def constant(values, type):
    return f"""func.func @main() -> {type} {{
      %c = stablehlo.constant dense<{values}> : {type}
      return %c : {type} }}"""


def python(script):
    """What a script prints in a process of its own, where `good` is bytecode."""
    start = "import os, sys; from shardpass.mlir import screening, source; good = sys.stdin.buffer.read()\n"
    command = [sys.executable, "-c", start + textwrap.dedent(script)]
    done = subprocess.run(command, input=GOOD, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().split()


def prepare(data):
    from jaxlib import xla_client

    from shardpass import pjrt

    options = xla_client.CompileOptions()
    options.num_partitions = 4
    return pjrt.prepare(data, options.SerializeAsString())


@pytest.mark.parametrize(
    "entry",
    [shardpass.partition, shardpass.verify, prepare, lambda data: shardpass.run_passes(data, [])],
    ids=["partition", "verify", "prepare", "run_passes"],
)
def test_every_entry_refuses_damage(entry):
    for data in (with_absurd_count(), GOOD.replace(b"mhlo.sharding", b"mhlo.\xffharding")):
        with pytest.raises(ShardpassError, match=r"^<input>: error: .* damaged"):
            entry(data)


@both_forms
def test_random_damage_gives_a_module_or_an_error(write):
    good, rng, refused = write(read(SINE)), random.Random(0), 0
    for _ in range(60):
        data = bytearray(good)
        data[rng.randrange(4, len(data))] = rng.randrange(256)
        try:
            shardpass.partition(data).explain().json()
        except ShardpassError:
            refused += 1
    assert refused > 30
    assert str(read(good)) == str(read(SINE))


@both_forms
@pytest.mark.parametrize("name", [b"mhlo.sharding", b"jax.result_info", b"sine.mlir", b"main", b"jit_sin"])
def test_a_name_that_is_not_utf8_is_refused(write, name):
    with pytest.raises(ShardpassError, match="is not UTF-8"):
        read(write(read(SINE, "sine.mlir")).replace(name, name[:-1] + b"\xff"))


@pytest.mark.parametrize(
    "text", ['module attributes {"a.\\FF"} {}', '%0 = "a.\\FF"() : () -> i1', 'module {} loc("\\FF":1:1)']
)
def test_text_can_spell_such_a_name_too(text):
    with pytest.raises(ShardpassError, match="is not UTF-8"):
        read(text)


def test_a_binary_value_is_kept_unless_it_must_be_text():
    text = SINE.replace('"result"', '"\\FF", "a.é" = ["\\FE", "\\FD"]')
    assert '["\\FE", "\\FD"]' in str(shardpass.partition(bytecode_of(read(text))))
    with pytest.raises(ShardpassError, match="must be text"):
        shardpass.partition(
            SINE.replace("mhlo.num_replicas", 'mhlo.frontend_attributes = {xla.sdy.meshes = "\\FF"}, a.b')
        )


@both_forms
@pytest.mark.parametrize(
    ("one", "two", "element"), [(1.0, 2.0, "f32"), ((1.0, 1.0), (2.0, 1.0), "complex<f32>"), (1, 2, "i4")]
)
@pytest.mark.parametrize(
    ("size", "claimed"), [(23, 22), (23, 29), (1023, 1029), (4101, 4100), (4101, 4102), (4096, 2048), (4090, 8180)]
)
def test_a_constant_whose_data_does_not_fit_its_type_is_refused(write, one, two, element, size, claimed):
    def dimension(n):  # a signed varint
        return bytes([n << 2 | 1]) if n < 64 else (n << 3 | 2).to_bytes(2, "little")

    data = write(read(constant([one] * (size - 1) + [two], f"tensor<{size}x{element}>")))
    shape = b"\3" + dimension(size)
    assert data.count(shape) == 1
    with pytest.raises(ShardpassError, match="damaged"):
        read(data.replace(shape, b"\3" + dimension(claimed)))


@both_forms
@pytest.mark.parametrize(
    ("pair", "element"),
    [
        ("true, false", "i1"),
        ("-1, 2", "i4"),
        ("-1.0, 2.0", "f4E2M1FN"),
        ("0xFF, 2.0", "f8E4M3FN"),
        ("0xFFC1, -0.0", "bf16"),
        ("0x7F800001, 0.1", "f32"),
        ("(0.1, 0x7FF8000000000001), (2.0, 3.0)", "complex<f64>"),
    ],
)
def test_sound_constants_pass(write, pair, element):
    for count in (1, 100, 2500):
        text = constant(f"[{', '.join([pair] * count)}]", f"tensor<{2 * count}x{element}>")
        assert str(read(write(read(text)))) == str(read(text))


@pytest.mark.parametrize(
    ("value", "element"), [("true", "i1"), ("-1", "i4"), ("7", "ui8"), ("0xFFC1", "bf16"), ("1.0", "f4E2M1FN")]
)
@pytest.mark.parametrize("shape", ["", "0x", "3x5x"])
def test_sound_splats_pass(value, element, shape):
    text = constant(value, f"tensor<{shape}{element}>")
    assert str(read(bytecode_of(read(text)))) == str(read(text))


def test_a_splat_is_checked_without_writing_it(monkeypatch):
    monkeypatch.setattr(integrity, "_written_sizes", lambda _: pytest.fail("it was written"))
    integrity.check_constants(read(constant(2.0, "tensor<f32>")))


def test_data_for_one_element_and_a_half_does_not_pass_for_a_splat():
    data = bytecode_of(read(constant([1, 2, 3], "tensor<3xi8>")))
    i8, i16 = b"\x01\x41", b"\x01\x81"
    assert data.count(i8) == 1
    with pytest.raises(ShardpassError, match="does not fit"):
        read(data.replace(i8, i16))


def test_a_large_quantised_constant_passes():
    text = f"""func.func @main() {{
      %c = "stablehlo.constant"() {{value = dense<{[1, 2] * 2500}> : tensor<5000xi8>}}
        : () -> tensor<5000x!quant.uniform<i8:f32, 0.5>>
      return }}"""
    assert str(read(bytecode_of(read(text)))) == str(read(text))


@pytest.mark.parametrize(("pair", "element"), [("1, 2", "i8"), ("1.0, 2.0", "bf16"), ("1.0, 2.0", "f32")])
def test_large_constants_are_checked_without_printing_them(monkeypatch, pair, element):
    module = read(constant(f"[{', '.join([pair] * 2500)}]", f"tensor<5000x{element}>"))
    monkeypatch.setattr(ir.Operation, "parse", lambda *_, **__: pytest.fail("it went through text"))
    integrity.check_constants(module)


def test_constants_in_regions_in_resources_and_with_shardings_pass():
    text = """sdy.mesh @m = <["x"=2]>
    func.func @main(%i: tensor<i32>) {
      %a = stablehlo.constant {sdy.sharding = #sdy.sharding_per_value<[<@m, [{"x"}]>]>} dense<[1, 2]> : tensor<2xi8>
      %b = stablehlo.constant dense_resource<r> : tensor<2xi8>
      %c = "stablehlo.case"(%i) ({
        %d = stablehlo.constant dense<[3, 4]> : tensor<2xi8>
        stablehlo.return %d : tensor<2xi8>
      }) : (tensor<i32>) -> tensor<2xi8>
      return
    }
    {-# dialect_resources: { builtin: { r: "0x010000000708" } } #-}"""
    assert str(read(bytecode_of(read(text)))) == str(read(text))


@pytest.fixture
def own_worker(monkeypatch):
    monkeypatch.setattr(screening, "_worker", worker := Worker())
    yield worker
    worker.stop()


def test_one_child_serves_all_threads_and_each_gets_its_own_module(own_worker):
    texts = [SINE.replace("512", str(size)) for size in range(2, 66, 2)]
    read(GOOD)
    child = own_worker._child
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda data: str(read(data)), [bytecode_of(read(text)) for text in texts]))
    assert found == [str(read(text)) for text in texts]
    assert own_worker._child is child


def test_the_caller_reads_what_the_child_wrote_which_is_sent_back_only_if_it_differs():
    def screened(data):
        return screening.screened(source._rewritten, data, "<input>")

    assert screened(GOOD) is GOOD
    producer = GOOD[5 : GOOD.index(b"\0")]
    for other in (b"", b"x" * len(producer), producer + b"x" * 100):
        assert screened(GOOD.replace(producer, other, 1)) == GOOD


def test_text_and_our_own_bytecode_start_no_child(own_worker):
    shardpass.partition(SINE.replace("512x512", "?x512"), argument_shapes=[(8, 512)])
    read(Trusted(GOOD))
    assert own_worker._child is None


def test_a_child_that_was_already_unwell_does_not_condemn_good_bytecode(own_worker, tmp_path, monkeypatch):
    poison = "import os, shardpass.mlir.source as s\ndef poison(announce): s.read = lambda *_, **__: os.abort()"
    (tmp_path / "poisoner.py").write_text(poison)
    monkeypatch.syspath_prepend(tmp_path)
    own_worker.call("poisoner:poison")
    assert str(read(GOOD)) == str(read(SINE))


@pytest.mark.parametrize("executable", [None, "/bin/false"])
def test_without_a_child_bytecode_is_read_with_a_warning(own_worker, executable, monkeypatch):
    monkeypatch.setattr(sys, "executable", executable)
    with pytest.warns(UserWarning, match="unscreened"):
        assert str(read(GOOD)) == str(read(SINE))


def test_the_bounds_end_a_runaway():
    script = """
        if not (pid := os.fork()):
            screening._CPU_SECONDS = 0.1
            screening._bound(0)
            try:
                bytearray(2 << 30)
            except MemoryError:
                while True: pass
            os._exit(0)
        import signal
        print(signal.Signals(os.WTERMSIG(os.waitpid(pid, 0)[1])).name)
    """
    assert python(script) == ["SIGPROF"]


def test_a_fork_gets_its_own_child_though_another_thread_holds_the_turn():
    script = """
        import threading
        source.read(good)
        ours, held, done = screening._worker._child, threading.Event(), threading.Event()
        def hold():
            with screening._worker.turn:
                held.set(), done.wait()
        threading.Thread(target=hold).start()
        held.wait()
        if not (pid := os.fork()):
            source.read(good)
            sys.exit(screening._worker._child.process.pid == ours.process.pid)
        print(os.waitpid(pid, 0)[1])
        done.set()
        source.read(good)
        print(screening._worker._child is ours)
    """
    assert python(script) == ["0", "True"]


def test_the_child_ends_with_its_parent():
    (pid,) = python("source.read(good); print(screening._worker._child.process.pid)")
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)
