"""What `--explain` and `--trace` say of the simulated step."""

import dataclasses
import json
from itertools import pairwise
from pathlib import Path

import pytest

import shardpass
from shardpass.cli.opt import main
from shardpass.cost.estimate import Saving
from shardpass.errors import Position
from shardpass.explain import Explanation
from shardpass.mlir.source import read
from shardpass.options import Options
from shardpass.pipeline import default_passes
from shardpass.program import Program

TESTDATA = Path(__file__).parents[2] / "testdata"

# Two devices share a fast link along x. Along y the network is a hundred times slower.
MACHINE = """version = 1
compute = { flops = { f32 = 1e9 } }
memory = { bytes = 1e6, bandwidth = 1e9 }
network = [{ devices = 2, bandwidth = 1e8, latency = 0 }, { bandwidth = 1e6, latency = 0 }]
backend = { overlap = "none" }
"""
GATHERS = """sdy.mesh @m = <["y"=2, "x"=2]>
func.func @main(%a: tensor<2000xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}]>},
                %b: tensor<500xf32> {sdy.sharding = #sdy.sharding<@m, [{"y"}]>})
    -> (tensor<2000xf32> {sdy.sharding = #sdy.sharding<@m, [{}]>},
        tensor<500xf32> {sdy.sharding = #sdy.sharding<@m, [{}]>}) {
  return %a, %b : tensor<2000xf32>, tensor<500xf32>
}"""
DOT = """sdy.mesh @m = <["x"=2]>
func.func @main(%a: tensor<10x100xf32> {sdy.sharding = #sdy.sharding<@m, [{}, {"x"}]>},
                %b: tensor<100x10xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {}]>})
    -> (tensor<10x10xf32> {sdy.sharding = #sdy.sharding<@m, [{}, {}]>}) {
  %r = stablehlo.dot %a, %b : (tensor<10x100xf32>, tensor<100x10xf32>) -> tensor<10x10xf32>
  return %r : tensor<10x10xf32>
}"""
LOOP = """sdy.mesh @m = <["x"=2]>
func.func @main(%a: tensor<64xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}]>})
    -> (tensor<64xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}]>}) {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %r:2 = stablehlo.while(%i = %zero, %v = %a) : tensor<i32>, tensor<64xf32>
  cond {
    %n = stablehlo.constant dense<TRIPS> : tensor<i32>
    %more = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %one = stablehlo.constant dense<1> : tensor<i32>
    %next = stablehlo.add %i, %one : tensor<i32>
    %w = stablehlo.reverse %v, dims = [0] : tensor<64xf32>
    stablehlo.return %next, %w : tensor<i32>, tensor<64xf32>
  }
  return %r#1 : tensor<64xf32>
}"""


@pytest.fixture
def machine(tmp_path):
    (path := tmp_path / "toy.toml").write_text(MACHINE)
    return path


def explain(text, target, **options):
    return shardpass.partition(text, filename="some/folder/in.mlir", target=target, **options).explain()


def test_it_opens_with_the_step_and_ranks_by_exposed_time(machine):
    lines = str(explain(GATHERS, machine)).splitlines()
    assert lines[0].startswith("Step on toy, simulated: 1.04 ms, of which 100% is exposed communication, 0% products")
    assert lines[3].split()[:4] == ["1.04", "ms", "100%", "network"]
    assert lines[4:10] == [
        "Exposed by mesh axis: y 1.00 ms (96%), x 40.0 us (4%). Hidden: 0 s",
        "Memory fits, with 14.65 KiB of 976.56 KiB at the peak: 4.88 KiB arguments, 9.77 KiB kept, 0 B temporary",
        "  7.81 KiB tensor<2000xf32>: stablehlo.all_gather at in.mlir:6:3",
        "  3.91 KiB tensor<1000xf32>: argument 0 at in.mlir:2:17",
        "  1.95 KiB tensor<500xf32>: stablehlo.all_gather at in.mlir:6:3",
        "1. all_gather over y: 1.00 ms (96%) exposed of 1.00 ms, 1000 B",
    ]
    assert [each.axes for each in explain(GATHERS, machine).collectives] == [("y",), ("x",)]
    assert [each.axes for each in explain(GATHERS, None).collectives] == [("x",), ("y",)]


def test_it_says_so_if_the_step_does_not_fit(machine):
    machine.write_text(MACHINE.replace("bytes = 1e6", "bytes = 1024"))
    explanation = explain(GATHERS, machine)
    assert "\nMemory does not fit, with 14.65 KiB of 1.00 KiB" in str(explanation)
    assert json.loads(explanation.json())["estimate"]["fits"] is False


def test_the_next_best_choice_has_its_cost(machine):
    """The sum takes 400 B at 1e8 a second. In its place, trading `a` for rows takes 1,000 B and gathering `b` 2,000."""
    explanation = explain(DOT, machine, optimize=0)
    (collective,) = explanation.collectives
    choice = collective.next_best
    assert (collective.kind, collective.seconds) == ("all_reduce", pytest.approx(4e-6))
    assert (choice.op, choice.position.line) == ("stablehlo.dot", 5)
    assert (*choice.operands, *choice.results) == ("[x, _]", "[_, _]", "[x, _]")
    packing, result = 2 * 2000 / 1e9, 200 / 1e8
    assert choice.communication_seconds == pytest.approx(3000 / 1e8 + packing + result - 4e-6)
    assert "\n   next best: stablehlo.dot at in.mlir:5:8 on [x, _] and [_, _], giving [x, _]\n" in str(explanation)


def test_savings_are_added_up_and_the_largest_come_first(machine):
    options = Options(target=machine)
    program = Program(read(DOT, "in.mlir"), options)
    program.run(default_passes(options))
    place = Position("a/model.py", 3, 1)
    savings = [Saving("split", place, 2e-3), Saving("prefetched", None, 3e-3), Saving("split", place, 2e-3)]
    savings += [Saving(f"trifle {n}", None, 1e-6) for n in range(3)]
    program.per_device = dataclasses.replace(program.per_device, savings=tuple(savings))
    explanation = Explanation(program)
    assert [line for line in str(explanation).splitlines() if line.startswith("Saved")] == [
        "Saved 4.00 ms at model.py:3:1: split",
        "Saved 3.00 ms: prefetched",
        "Saved 1.00 us: trifle 0",
        "Saved 2.00 us by 2 other changes",
    ]
    assert "prefetched" in explanation.html()
    assert len(json.loads(explanation.json())["savings"]) == 5


def slices(trace, *kinds):
    return [each for each in trace["traceEvents"] if each["ph"] == "X" and (not kinds or each["cat"] in kinds)]


@pytest.mark.parametrize("path", sorted(TESTDATA.glob("*.mlir")), ids=lambda path: path.stem)
def test_the_list_and_the_trace_add_up_to_the_estimate(path):
    partitioned = shardpass.partition(path, target="h100")
    estimate, explanation = partitioned.estimate, partitioned.explain()
    assert sum(each.exposed_seconds for each in explanation.collectives) == pytest.approx(estimate.exposed_seconds)
    trace = json.loads(explanation.trace())
    parts = {
        "product": estimate.product_seconds,
        "kernel": estimate.kernel_seconds,
        "waiting": estimate.exposed_seconds,
    }
    for kind, seconds in parts.items():
        assert sum(each["dur"] for each in slices(trace, kind)) == pytest.approx(seconds * 1e6, rel=1e-3, abs=1e-2)
    counters = [each for each in trace["traceEvents"] if each["ph"] == "C"]
    assert max(each["args"]["bytes"] for each in counters) == estimate.peak_bytes
    assert all(early["ts"] <= late["ts"] for early, late in pairwise(counters))
    named = {each["tid"] for each in trace["traceEvents"] if each["name"] == "thread_name"}
    assert {each["tid"] for each in slices(trace)} <= named
    for track in named:  # a viewer drops events that overlap without nesting
        own = [each for each in slices(trace) if each["tid"] == track and each["cat"] != "control"]
        assert all(early["ts"] + early["dur"] <= late["ts"] + 1e-6 for early, late in pairwise(own))


@pytest.mark.parametrize("trips", [0, 3, 10**9])
def test_a_loop_is_unrolled_as_far_as_a_viewer_can_take(machine, trips):
    explanation = explain(LOOP.replace("TRIPS", str(trips)), machine, optimize=0)
    trace = json.loads(explanation.trace())
    shown = len(slices(trace, "collective_permute"))
    assert shown == trips or 1000 < shown < 20_000
    assert [each["name"] for each in slices(trace, "folded")] == [f"{trips - shown:,} more trips"] * (shown < trips)
    assert len(explanation.html()) < 100_000


def test_the_command_writes_the_trace(machine, tmp_path):
    (source := tmp_path / "in.mlir").write_text(GATHERS)
    assert main([str(source), "--target", str(machine), "--trace", str(tmp_path / "trace.json")]) == 0
    gathers = slices(json.loads((tmp_path / "trace.json").read_text()), "all_gather")
    assert {(each["name"], each["dur"]) for each in gathers} == {("all_gather over x", 40), ("all_gather over y", 1000)}
