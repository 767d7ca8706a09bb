"""`shardpass-pjrt check` and `verify` on plugins with planted faults, and on IREE."""

import re
import tomllib
from pathlib import Path

import pytest

import shardpass
from shardpass.cli import pjrt
from shardpass.mlir.source import read

HERE = Path(__file__).parent
FOUR = ["--plugin-option", "cpu_device_count=4"]
MOVES = ["all_gather", "all_reduce", "reduce_scatter", "all_to_all", "collective_permute", "collective_broadcast"]


@pytest.fixture(scope="module")
def library(build):
    return build(HERE / "faulty_plugin.c")


@pytest.fixture
def faulty(library, cpu_plugin, monkeypatch):
    def with_faults(*names):
        monkeypatch.syspath_prepend(HERE)
        monkeypatch.setenv("FAULTY_INNER", str(cpu_plugin))
        monkeypatch.setenv("FAULTS", " ".join(names))
        return library

    return with_faults


@pytest.fixture
def check(tmp_path, capfd):
    def run(backend, *words, only=(), name="found.toml"):
        """The exit status, the table, the probes that failed, and the last line."""
        selected = [word for pattern in only for word in ("--only", pattern)]
        status = pjrt.main(["check", *map(str, (backend, *words)), *selected, "-o", str(tmp_path / name)])
        errors = capfd.readouterr().err
        table = tomllib.loads((tmp_path / name).read_text())["backend"] if (tmp_path / name).exists() else None
        return status, table, dict(re.findall(r"^FAIL (\S+): (.*)", errors, re.M)), errors.splitlines()[-1]

    return run


def test_a_fixed_mesh_is_found_and_whole_programs_then_run_on_it(check, faulty, tmp_path):
    plugin, only = faulty("fixed_mesh"), ["all_*/all*", "all_*/*-[ao]*", "program/*"]
    status, table, failures, summary = check(plugin, *FOUR, "--reproducers", tmp_path / "faults", only=only)
    assert (status, table) == (1, {"mesh": [2, 2], "whole_axis_collectives": True})
    assert "this group is no axis" in failures["all_gather/all"] and "all_gather/runs-of-2" not in failures
    assert summary.endswith("the target avoids all of them")
    assert "stablehlo.all_gather" in str(read(tmp_path / "faults/all_gather-all.mlir"))
    status, table, failures, _ = check(plugin, *FOUR, "--target", tmp_path / "found.toml", only=only, name="again.toml")
    assert (status, table, failures) == (0, {}, {})


def test_wrong_values_and_crashes_each_get_the_narrowest_limit(check, faulty, tmp_path):
    plugin = faulty("crashes_on_all_to_all", "sums_bf16_as_maxima", "minimum_is_maximum", "ids_are_zero")
    only = ["all_*/all", "all_[gr]*/*[fi]32", "all_[gr]*/*f16", "added/partition-id", "program/rows-to-columns"]
    status, table, failures, summary = check(plugin, *FOUR, "--reproducers", tmp_path, only=only)
    assert status == 1 and summary.endswith("the target avoids all of them")
    assert table["collectives"] == [kind for kind in MOVES if kind != "all_to_all"]
    assert "bf16" not in table["collective_types"] and "f16" in table["collective_types"]
    assert "minimum" not in table["reductions"] and "maximum" in table["reductions"]
    assert table["partition_id"] is False
    assert failures["all_to_all/all"].startswith("while compiling, the process ended")
    assert re.fullmatch(r"on device 0, element \[0, \d\] is \S+, expected \S+", failures["all_reduce/bf16"])
    assert re.search(
        r"// argument 0 on device 3: .*\n// expected .*\n// got ", (tmp_path / "all_reduce-bf16.mlir").read_text()
    )


def test_another_form_is_tried_where_no_collective_runs(check, faulty):
    status, table, _, _ = check(faulty("knows_no_channels"), *FOUR, only=["all_reduce/all", "program/product"])
    assert (status, table) == (1, {"form": "replica"})


def test_iree_gets_the_limits_of_its_built_in_target(check):
    only = ["added/gather-out-of-range", "added/interior-padding", "added/partition-id", "all_gather/all"]
    status, table, failures, summary = check("iree", "--devices", 2, only=only)
    assert (status, list(failures)) == (1, only[:2]) and summary.endswith("all of them")
    assert table == {"out_of_range_indices": False, "interior_padding": False}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nowhere.so"], "or the path of a PJRT plugin, not 'nowhere.so'"),
        ([__file__], "the plugin does not start"),
        (["xla", "--devices", "1"], "at least 2 devices"),
        (["xla", "--target", "nothing"], "nothing"),
        (["xla", "--plugin-option", "a=1"], "only a plugin takes options"),
    ],
)
def test_a_wrong_call_gets_one_line_and_writes_nothing(check, words, message):
    status, table, _, said = check(*words)
    assert (status, table) == (1, None) and message in said


def test_verify_runs_on_a_plugin_and_finds_its_fault(faulty):
    source = """sdy.mesh @m = <["x"=2, "y"=2]>
    func.func @main(%a: tensor<4x4xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {"y"}]>})
        -> (tensor<4x4xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {}]>}) {
      %b = stablehlo.negate %a : tensor<4x4xf32>
      return %b : tensor<4x4xf32>
    }"""
    options = {"plugin_options": {"cpu_device_count": 4}}
    shardpass.verify(source, backend=faulty(), form="wrapped", **options)
    with pytest.raises(shardpass.VerificationError, match="result 0 differs"):
        shardpass.verify(source, backend=faulty("gathers_backwards"), **options)
    with pytest.raises(shardpass.ShardpassError, match="takes 4 devices, and the plugin has 2"):
        shardpass.verify(source, backend=faulty(), plugin_options={"cpu_device_count": 2})
