"""`measure`: that it recovers a machine from its times, and runs on real devices. No test depends on a clock."""

import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import jax
import pytest

import shardpass
from shardpass.measuring.bench import Unsupported
from shardpass.measuring.fitting import Sample, fit
from shardpass.measuring.survey import Survey
from shardpass.target import files

MLP = Path(__file__).parents[1] / "testdata" / "megatron_mlp.mlir"
COMMAND = [sys.executable, "-m", "shardpass.cli.measure", "--longest=1e-9"]  # every series stops at its least length


class SimulatedBench:
    """Answers with the times of a target's own model."""

    kind = 'simulated "device"\nversion = 2'

    def __init__(self, target, devices, host_devices, lacks=(), hidden=0.8, recomputing=0, straying=1):
        self.machine, self.devices, self.host_devices = files.load(target).machine, devices, host_devices
        self.launch, self.lacks, self.hidden = self.machine.kernel_launch, lacks, hidden
        self.target, self.recomputing, self.straying = target, recomputing, straying

    def memory(self):
        return self.machine.memory_bytes, "stated"

    def sweep(self, size):
        return self.launch + self.machine.roofline(3 * size)

    def stencil(self, steps, side):
        return steps ** (1 + self.recomputing) * self.sweep(4 * side * side)

    def product(self, element, side):
        if element in self.lacks:
            raise Unsupported
        return self.machine.product_launch + 2 * side**3 / self.machine.flop_rate(element)

    def program(self, function, shapes):
        lowered = jax.jit(function).lower(*(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes))
        estimate = shardpass.partition(lowered, target=self.target).estimate
        return estimate.product_seconds + self.straying * estimate.kernel_seconds

    def collective(self, kind, members, stride, size):
        if kind in self.lacks:
            raise Unsupported
        return self.machine.network.rate(kind, range(0, members * stride, stride), self.devices).seconds(size)

    def hidden_share(self, kind, size, side):
        return self.hidden


def loaded(text, folder):
    (folder / "measured.toml").write_text(text)
    return files.load(folder / "measured.toml")


def surveyed(bench, folder):
    return loaded(Survey(bench, 0.1, lambda series: None).findings().target_file(), folder)


@pytest.fixture
def lab(tmp_path):
    (tmp_path / "lab.toml").write_text("""
        version = 1
        compute = { flops = { f32 = 40e9, bf16 = 90e9 }, launch = 5e-6 }
        memory = { bytes = 4e9, bandwidth = 9e9 }
        network = [
            { devices = 2, bandwidth = 4e9, latency = 1e-4 },
            { bandwidth = 110e6, latency = 2e-3, member_latency = 1e-3, reduce_scatter = { bandwidth = 55e6 } },
        ]
    """)
    return tmp_path / "lab.toml"


@pytest.mark.parametrize("name, devices, host_devices, tolerance", [("lab", 8, 2, 0.01), ("h100", 32, 8, 0.35)])
def test_a_machine_is_recovered_from_its_times(name, devices, host_devices, tolerance, lab, tmp_path):
    bench = SimulatedBench(lab if name == "lab" else name, devices, host_devices)
    real, found = bench.machine, surveyed(bench, tmp_path).machine
    assert found.memory_bytes == real.memory_bytes
    assert found.memory_rate == pytest.approx(real.memory_rate, rel=tolerance)
    for element in ("f32", "f32_highest", "bf16", "i8"):
        assert found.flop_rate(element) == pytest.approx(real.flop_rate(element), rel=0.01)
    assert found.network.levels[-1].one_ring == real.network.levels[-1].one_ring
    for kind in ("all_gather", "all_reduce", "reduce_scatter", "all_to_all"):
        for group in (range(host_devices), range(0, devices, host_devices)):
            for size in (1 << 12, 1 << 20, 1 << 24):
                was, now = (each.network.rate(kind, group, devices).seconds(size) for each in (real, found))
                assert now == pytest.approx(was, rel=tolerance), (kind, group, size)


def test_what_the_back_end_lacks_is_left_out_and_never_emitted(lab, tmp_path):
    target = surveyed(SimulatedBench(lab, 8, 2, lacks=("all_reduce", "f8")), tmp_path)
    assert "f8" not in target.machine.flops
    assert "all_reduce" in str(shardpass.partition(MLP, target=lab))
    assert "all_reduce" not in str(shardpass.partition(MLP, target=tmp_path / "measured.toml"))


@pytest.mark.parametrize("hidden, overlap, slowdown", [(0.8, "scheduler", 0.25), (0.1, "none", 0), (0, "none", 0)])
def test_overlap_is_claimed_only_where_it_was_seen(hidden, overlap, slowdown, lab, tmp_path):
    target = surveyed(SimulatedBench(lab, 2, 2, hidden=hidden), tmp_path)
    assert (target.overlap, target.machine.slowdown) == (overlap, slowdown)


@pytest.mark.parametrize("recomputing", [0, 1])
def test_a_compiler_that_computes_steps_again_is_noticed(recomputing, lab, tmp_path):
    target = surveyed(SimulatedBench(lab, 2, 2, recomputing=recomputing), tmp_path)
    assert target.habits.recomputes_steps == recomputing


def test_kernels_get_the_rate_that_they_reach_in_a_step(lab, tmp_path):
    assert surveyed(SimulatedBench(lab, 2, 2, straying=3), tmp_path).machine.memory_rate == pytest.approx(3e9, rel=0.01)


def test_a_back_end_without_products_or_collectives_is_an_error(lab, tmp_path):
    with pytest.raises(shardpass.ShardpassError, match="cannot multiply"):
        surveyed(SimulatedBench(lab, 2, 2, lacks=("f32",)), tmp_path)
    with pytest.raises(shardpass.ShardpassError, match="runs no collective"):
        surveyed(SimulatedBench(lab, 2, 2, lacks=files.COLLECTIVES), tmp_path)


def test_times_that_do_not_grow_give_the_best_rate_seen():
    found = fit([Sample(seconds, work, {"latency": 1}) for seconds, work in ((3, 1), (2, 10), (1, 100))])
    assert found.rate == 100
    assert max(found.errors) > 0.3


def test_real_devices_give_a_target_that_plans(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    run = subprocess.run(COMMAND, capture_output=True, text=True, check=True)
    assert "timing all_gather within a process" in run.stderr
    target = loaded(run.stdout, tmp_path)
    assert set(files.COLLECTIVES) - set(target.capabilities.collectives) == {"collective_broadcast"}
    shardpass.verify(MLP, shardpass.partition(MLP, target=tmp_path / "measured.toml"))


def test_one_device_gives_no_network_to_plan_with(lab, tmp_path):
    surveyed(SimulatedBench(lab, 1, 1), tmp_path)
    with pytest.raises(shardpass.ShardpassError, match="joins 1 devices"):
        shardpass.partition(MLP, target=tmp_path / "measured.toml")


@pytest.mark.parametrize("arguments, cause", [({"devices": []}, "no devices"), ({"longest": 0}, "positive")])
def test_bad_arguments_are_refused(arguments, cause):
    with pytest.raises(shardpass.ShardpassError, match=cause):
        shardpass.measure(**arguments)


def test_the_command_measures_two_processes_and_the_first_writes(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [*COMMAND, f"--coordinator={address}"]
    runs = [
        subprocess.Popen([*command, "--processes=2", f"--process-id={i}", "-o", tmp_path / f"{i}.toml"]) for i in (0, 1)
    ]
    try:
        assert [run.wait(timeout=300) for run in runs] == [0, 0]
    finally:
        for run in runs:
            run.kill()
    assert [path.name for path in tmp_path.iterdir()] == ["0.toml"]
    (level,) = tomllib.loads((tmp_path / "0.toml").read_text())["network"]
    assert {"all_gather", "all_reduce", "reduce_scatter", "all_to_all", "collective_permute"} <= set(level)
