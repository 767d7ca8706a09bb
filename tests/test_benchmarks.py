"""The benchmarks' instruments: they must read true, whatever the figures are."""

import math
from pathlib import Path
from xml.etree import ElementTree

import benchmark_clock
import benchmark_speed
import benchmark_steps
import benchmark_traffic
import pytest
import replay
from benchmark_traffic import Figures, Result
from benchmarking import cluster, hlo, meter, simulator, stopwatch, tables

import shardpass
from shardpass.mlir import source
from shardpass.target.machine import Machine
from shardpass.target.network import Level, Pace, Topology

TESTDATA = Path(__file__).parent.parent / "testdata"

SUM = """
func.func @main(%x: tensor<8x4xf32>, %i: tensor<i32>) -> tensor<ROWSx4xf32> {
  %sum = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %c = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %c : tensor<f32>
  }) : (tensor<8x4xf32>) -> tensor<8x4xf32>
  %part = stablehlo.dynamic_slice %sum, %i, %i, sizes = [ROWS, 4]
      : (tensor<8x4xf32>, tensor<i32>, tensor<i32>) -> tensor<ROWSx4xf32>
  return %part : tensor<ROWSx4xf32>
}"""


@pytest.mark.parametrize(("rows", "received"), [(8, 192), (4, 128), (2, 96)])
def test_an_all_reduce_that_is_sliced_counts_as_a_reduce_scatter(rows, received):
    assert meter.measure(source.read(SUM.replace("ROWS", str(rows)))) == (received, 1, 0)


@pytest.mark.parametrize("name", ["megatron_mlp", "heat_stencil", "ring_attention", "torch_xla_mlp_step"])
def test_the_meter_and_the_cost_model_agree(name):
    partitioned = shardpass.partition(TESTDATA / f"{name}.mlir")
    costs = partitioned.costs
    assert meter.measure(partitioned.module) == (costs.bytes, costs.collectives, costs.flops)


def test_xla_all_reduces_the_output_of_a_megatron_mlp():
    figures = benchmark_traffic.of_xla(TESTDATA / "megatron_mlp.mlir")
    assert figures[:3] == (2 * (4 * 64 * 256 * 4) * 3 / 4, 1, 2 * (2 * 8 * 64 * 256 * 1024) / 8)
    assert figures.memory > 2 * 256 * 256 * 4


def test_the_table_and_the_chart_show_ratios():
    results = {"a": Result(Figures(1, 1, 0, 8), Figures(4, 1, 0, 8)), "b": Result(*[Figures(4, 1, 0, 8)] * 2)}
    overall = [row.replace("|", "").split() for row in benchmark_traffic.table(results).splitlines()[-3:]]
    assert overall == [["bytes", "0.50", "0.62", "1.00"], ["collectives", *["1.00"] * 3], ["memory", *["1.00"] * 3]]
    _, short, full = ElementTree.fromstring(benchmark_traffic.chart(results)).iterfind("{*}rect")
    assert float(full.get("width")) == 4 * float(short.get("width"))


# A byte of memory and a flop take 1 s each, a launch 7 s, and a byte received 10 s in a host of two, or else 100 s.
MACHINE = Machine(
    flops={"other": 1.0},
    kernel_launch=7.0,
    product_launch=7.0,
    corner=math.inf,
    slowdown=0.0,
    memory_bytes=0,
    memory_rate=1.0,
    host_rate=1.0,
    network=Topology((Level(2, Pace(0.1, 50.0)), Level(None, Pace(0.01, 60.0)))),
)
SCHEDULE = """HloModule step, is_scheduled=true, num_partitions=4

%first_row (p: f32[10,10]) -> f32[1,10] {
  %p = f32[10,10]{1,0} parameter(0)
  %sine = f32[10,10]{1,0} sine(%p)
  ROOT %row = f32[1,10]{1,0} slice(%sine), slice={[0:1], [0:10]}
}

%test (s: f32[10,10]) -> pred[] {
  %s = f32[10,10]{1,0} parameter(0)
  ROOT %go = pred[] constant(true)
}

%square (v: f32[10,10]) -> f32[10,10] {
  %v = f32[10,10]{1,0} parameter(0)
  ROOT %w = f32[10,10]{1,0} dot(%v, %v), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}

ENTRY %main (a: f32[5,10], b: f32[10,10]) -> f32[1,10] {
  %a = f32[5,10]{1,0} parameter(0)
  %b = f32[10,10]{1,0} parameter(1)
  %start = (f32[5,10]{1,0}, f32[10,10]{1,0}) all-gather-start(%a), replica_groups=GROUPS, dimensions={0}
  %loop = f32[10,10]{1,0} while(%b), condition=%test, body=%square, backend_config={"known_trip_count":{"n":"TRIPS"}}
  %done = f32[10,10]{1,0} all-gather-done(%start)
  ROOT %fused = f32[1,10]{1,0} fusion(%done), kind=kLoop, calls=%first_row, metadata={op_name="f(x), calls=%square"}
}
"""


@pytest.mark.parametrize(
    ("groups", "trips", "waiting"),
    [("{{0,1},{2,3}}", 1, 2050 - 2007), ("{{0,1},{2,3}}", 5, 0), ("[2,2]<=[2,2]T(1,0)", 5, 20060 - 5 * 2007)],
)
def test_the_simulator_waits_for_what_a_schedule_does_not_hide(groups, trips, waiting):
    clock = simulator.simulate(SCHEDULE.replace("GROUPS", groups).replace("TRIPS", str(trips)), MACHINE)
    product, fusion = 7 + 2000, 7 + 40 + 40
    assert (clock.seconds, clock.waiting, clock.collectives) == (trips * product + waiting + fusion, waiting, 1)


@pytest.mark.parametrize(
    "text", ["{{0,2},{1,3}}", "[2,2]<=[2,2]T(1,0)", "mesh['a'=2,'b'=2] {'a'}", "mesh['a'=4] {'a':(1)2}"]
)
def test_every_notation_of_groups_is_read(text):
    assert hlo.device_groups(text, 4) == [[0, 2], [1, 3]]


def test_the_table_of_steps_shows_ratios_and_errors():
    figures = [(2.0, 4e9, 1.0), (1.0, 5e9, 0.1), (3.0, 4e9), (0.5, 4e9), (1.1, 4e9)]
    result = benchmark_steps.Result(*(benchmark_steps.Figures(*each) for each in figures))
    row = benchmark_steps.table({"a": result}).splitlines()[2].replace("|", " ").split()
    assert " ".join(row) == "a 2,000.0 ms 50% 1,000.0 ms 10% 0.50 1.50 0.25 5.0 GB 1.25 +10% -20%"


def test_every_partitioner_reports_its_steps():
    runs = benchmark_speed.measure(TESTDATA / "megatron_mlp.mlir", ["shardpass", "XLA"], repeats=1, timeout=300)
    assert [step.name for step in runs["XLA"].steps] == ["shardy-xla", "spmd-partitioning"]
    assert {"read", "choose-layouts", "write", "print"} < {step.name for step in runs["shardpass"].steps}
    assert all(run.peak_bytes > 1e7 and not run.failure for run in runs.values())


def test_variants_are_set_beside_the_first_call():
    tools = ["shardpass", *stopwatch.VARIANTS]
    runs = benchmark_speed.measure(TESTDATA / "megatron_mlp.mlir", tools, repeats=1, timeout=300)
    assert ["fuse-stencils" in {step.name for step in runs[tool].steps} for tool in tools] == [False, False, True]
    fixed = {
        tool: stopwatch.Run([stopwatch.Step("read", seconds, 0)], 0, "") for tool, seconds in zip(tools, (2, 1, 6))
    }
    row = benchmark_speed.variants({"a": fixed}).splitlines()[-1]
    assert " ".join(row.replace("|", "").split()) == "a 2.00 s 1.00 s 0.50 6.00 s 3.00"


def test_a_failure_is_no_figure(tmp_path):
    (tmp_path / "bad.mlir").write_text("nonsense")
    row = benchmark_speed.summary({"bad": {"shardpass": stopwatch.run("shardpass", tmp_path / "bad.mlir", 300)}})
    assert row.splitlines()[-1].replace("|", "").split() == ["bad", "failed"]


@pytest.mark.parametrize("marker", ["steps", "traffic", "speed", "variants", "startup"])
def test_figures_replace_only_their_own_place(marker, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(before := (tables.DOCS / "benchmarks.md").read_text())
    tables.fill(marker, r"new \1", page)
    head, tail = before.partition(f"<!-- {marker} -->")[0], before.partition(f"<!-- /{marker} -->")[2]
    assert page.read_text() == f"{head}<!-- {marker} -->\nnew \\1\n<!-- /{marker} -->{tail}"


def test_replay_notices_a_change(tmp_path, capsys):
    assert replay.main(["record", str(tmp_path), str(TESTDATA / "sine.mlir")]) == 0
    assert replay.main(["check", str(tmp_path)]) == 0
    recorded = next(path for path in tmp_path.glob("*.out") if "h100" in path.read_text())
    recorded.write_text(recorded.read_text().replace("stablehlo.sine", "stablehlo.cosine"))
    assert replay.main(["check", str(tmp_path)]) == 1
    assert "stablehlo.cosine" in capsys.readouterr().out


def test_the_clock_runs_each_side_on_four_processes(tmp_path):
    (tmp_path / "t.toml").write_text('version = 1\nextends = "h100"')
    results = cluster.on_processes(4, benchmark_clock.clocked, ["heat_3d"], tmp_path / "t.toml", 2)
    assert [len(side) for side in results["heat_3d"][:3]] == [2, 2, 2]


def test_a_ratio_by_the_clock_compares_rounds_of_one_number():
    result = benchmark_clock.Result([1, 10, 100], [0.5, 5, 300], [2, 10, 100], 4)
    assert (result.ratios(), result.error) == ([0.5, 1], pytest.approx(-0.2))
