"""Target files, the network that they describe, and the ways in which a target is given."""

import ast
import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import shardpass
from shardpass import Link, ShardpassError
from shardpass.cli.opt import main
from shardpass.pjrt.step import identity
from shardpass.target.files import built_in_names, load
from shardpass.target.network import Level, Pace, Topology, Torus
from shardpass.target.target import Target

ROOT = Path(__file__).parent.parent
GOOD = """version = 1

[compute]
flops = { bf16 = 4e12, f32 = 2e12 }
efficiency = 0.5
launch = 1e-6

[memory]
bytes = 1e9
bandwidth = 1e11

[[network]]
devices = 4
bandwidth = 1e9
latency = 1e-6

[[network]]
bandwidth = 1e7
latency = 1e-5

[backend]
overlap = "none"
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("good.toml").write_text(GOOD)


def written(text, name="t.toml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return name


def error_of(target):
    with pytest.raises(ShardpassError) as caught:
        load(target)
    return str(caught.value)


def gather(axis, mesh='["host"=2, "chip"=4]'):
    """Each device starts with 1,000 bytes."""
    count = 250 * int(re.search(rf'"{axis}"=(\d+)', mesh)[1])
    return f"""sdy.mesh @m = <{mesh}>
    func.func @main(%a: tensor<{count}xf32> {{sdy.sharding = #sdy.sharding<@m, [{{"{axis}"}}]>}})
        -> (tensor<{count}xf32> {{sdy.sharding = #sdy.sharding<@m, [{{}}]>}}) {{ return %a : tensor<{count}xf32> }}"""


def seconds(text, target="good.toml", **options):
    return shardpass.partition(text, target=target, **options).estimate.seconds


# Files


def test_rates_are_those_that_kernels_reach():
    machine = load("good.toml").machine
    assert [machine.flop_rate(each) for each in ("bf16", "f32", "f64")] == [2e12, 1e12, 1e12]
    assert (machine.kernel_launch, machine.memory_bytes, machine.memory_rate) == (1e-6, 10**9, 1e11)
    h100 = load("h100").machine
    assert h100.flop_rate("f8E4M3FN") == h100.flop_rate("ui8") == pytest.approx(0.71 * 1979e12)


TORUS = "latency = 1e-6\ntorus = "
BAD = [
    ("version = 1\n", "", "1:1", "'version' is missing"),
    ("version = 1", "version = 2", "1:1", "'version' is newer than this shardpass"),
    ("version = 1", 'version = "1"', "1:1", "'version' must be a whole number"),
    ("version = 1\n", "version = 1\nname = 3", "2:1", "'name' must be a string"),
    ("version = 1\n", "version = 1\nextends = 3", "2:1", "'extends' must be a string"),
    ("version = 1\n", 'version = 1\nextends = "t.toml"', "2:1", "'extends' leads in a circle"),
    ("version = 1\n", 'version = 1\nextends = "H100"', "2:1", "named 'H100'; did you mean 'h100'?"),
    ("bytes = 1e9", "bytes = 1 GB", "9:11", "this is not TOML"),
    ("bytes = 1e9", "bytes = 1\nbytes = 2", "10:10", "this is not TOML"),
    ('"none"\n', '"""none', "22:1", "this is not TOML"),
    ("[memory]", "[memroy]", "8:2", "'memroy' is not a known key; did you mean 'memory'?"),
    ("[memory]\nbytes = 1e9\nbandwidth = 1e11", "", "1:1", "'memory' is missing"),
    ("launch =", "colour =", "6:1", "'compute.colour' is not a known key; those are flops, efficiency, launch"),
    ("bytes = 1e9\n", "", "8:2", "'memory.bytes' is missing"),
    ("bytes = 1e9", 'bytes = "80GB"', "9:1", "'memory.bytes' must be a whole number of at least 1, not '80GB'"),
    ("bytes = 1e9", "bytes = 1.5", "9:1", "must be a whole number"),
    ("bytes = 1e9", "bytes = inf", "9:1", "must be a whole number"),
    ("bandwidth = 1e11", "bandwidth = 0", "10:1", "'memory.bandwidth' must be a number above 0"),
    ("bandwidth = 1e11", "bandwidth = nan", "10:1", "must be a number above 0"),
    ("bandwidth = 1e11", "bandwidth = true", "10:1", "must be a number above 0"),
    ("efficiency = 0.5", "efficiency = 50", "5:1", "and at most 1, not 50"),
    ("launch = 1e-6", "launch = -1", "6:1", "must be a number of at least 0"),
    ("{ bf16 = 4e12, f32 = 2e12 }", "4e12", "4:1", "'compute.flops' must be a table"),
    ("{ bf16 = 4e12, f32 = 2e12 }", "{}", "4:1", "needs the rate of at least one type"),
    ("f32 =", "float32 =", "4:24", "'compute.flops.float32' is no element type"),
    ("bandwidth = 1e7", "bandwidth = -1e7", "18:1", "'network[1].bandwidth' must be a number above 0"),
    ("latency = 1e-5\n", "", "17:3", "'network[1].latency' is missing"),
    ("devices = 4\n", "", "12:3", "'network[0].devices' is missing"),
    ("bandwidth = 1e7", "devices = 6\nbandwidth = 1e7", "18:1", "must be a multiple of the 4"),
    ("latency = 1e-5", "latency = 1e-5\ntorus = { dimensions = 2 }", "20:1", "can only be the first level"),
    ("latency = 1e-6", TORUS + "{ shape = [2, 4] }", "13:1", "must be 8, which is what the torus's shape holds"),
    ("latency = 1e-6", TORUS + "{ shape = [2, 0] }", "16:11", "must be a list of lengths"),
    ("latency = 1e-6", TORUS + "{ wrap = 4 }", "16:1", "'network[0].torus.dimensions' is missing"),
    ("latency = 1e-6", TORUS + "{ dimensions = 1e12 }", "16:11", "must be at most 16"),
    ("latency = 1e-6", TORUS + "{ dimensions = 3, shape = [2, 2] }", "16:11", "must be 2, as in the shape"),
    ('"none"', '"yes"', "22:1", "'backend.overlap' must be one of 'scheduler', 'stream', 'async', 'none'"),
    ('overlap = "none"', "fusion = 1", "22:1", "must be true or false"),
]


@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["LF", "CRLF"])
@pytest.mark.parametrize(("old", "new", "place", "words"), BAD, ids=[each[3] for each in BAD])
def test_a_bad_file_gets_a_located_error(old, new, place, words, newline):
    assert old in GOOD
    message = error_of(written(GOOD.replace(old, new, 1).replace("\n", newline)))
    assert message.startswith(f"t.toml:{place}: error: "), message
    assert words in message


def test_a_network_is_a_list_of_levels():
    text = 'version = 1\nextends = "h100"\n[network]\nbandwidth = 1e9'
    assert error_of(written(text)).startswith("t.toml:3:2: error: 'network' must be a list of tables, each headed")


def test_what_cannot_be_read_is_an_error():
    assert error_of("missing.toml") == "missing.toml: error: cannot read the target: No such file or directory"
    assert error_of(Path()).startswith(".: error: cannot read the target")
    assert error_of(written(GOOD.encode("utf-16"))) == "t.toml: error: a target file must be UTF-8 text"
    assert "this is not TOML" in error_of(written("a = " + "[" * 100_000))
    assert "'version' is missing" in error_of(written(""))
    assert "the built-in ones are a100, b200, h100" in error_of("cray")
    assert "there is no target or file" in error_of("")
    assert "cannot read the target" in error_of("a\0.toml")
    with pytest.raises(ShardpassError, match="target is the name of a built-in target or the path of a file, not 3"):
        shardpass.partition(gather("chip"), target=3)


def test_a_file_saved_on_windows_is_the_same_target():
    windows = written(b"\xef\xbb\xbf" + GOOD.replace("\n", "\r\n").encode(), "windows/good.toml")
    assert repr(load(windows)) == repr(load("good.toml"))


def test_extends_merges_tables_and_replaces_the_network():
    written('version = 1\nname = "base"\nextends = "h100"\ncompute.flops.f32 = 1e12', "sub/base.toml")
    text = 'version = 1\nextends = "base.toml"\nmemory.bytes = 141e9\nnetwork = [{ bandwidth = 5, latency = 0 }]'
    target, h100 = load(written(text, "sub/mine.toml")), load("h100").machine
    assert target.name == "mine"
    assert (target.machine.memory_bytes, target.machine.memory_rate) == (141e9, h100.memory_rate)
    assert target.machine.flops == {**h100.flops, "f32": 0.71e12}
    assert target.machine.network.levels == (Level(None, Pace(5, 0)),)


def test_an_error_is_placed_in_the_file_that_has_it():
    written(GOOD.replace("bytes = 1e9", "bytes = 0"), "base.toml")
    assert error_of(written('version = 1\nextends = "base.toml"')).startswith("base.toml:9:1: ")
    assert load(written('version = 1\nextends = "base.toml"\nmemory.bytes = 1')).machine.memory_bytes == 1


def test_a_file_without_speeds_describes_only_a_back_end():
    target = written("version = 1\nbackend.per_axis_collectives = true")
    assert load(target).per_axis_collectives
    assert shardpass.partition(gather("chip"), target=target).estimate is None


def test_the_built_in_targets_are_data_of_a_package_and_so_in_the_wheel():
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]["*"]
    files = [path for path in ROOT.glob("shardpass/target/**/*.toml") if path.with_name("__init__.py").exists()]
    packed = {path.stem for path in files if any(map(path.match, patterns))}
    assert packed == set(built_in_names()) >= {"h100", "a100", "tpu-v5e", "tpu-v5p"}


# The network


def test_the_device_order_decides_which_axes_are_slow():
    fast, slow = 1e-6 + 3000 / 1e9, 1e-5 + 1000 / 1e7
    assert (seconds(gather("chip")), seconds(gather("host"))) == pytest.approx((fast, slow))
    # Now each pair along `host` is within one host, and each four along `chip` have two in either host.
    near, across = 1e-6 + 1000 / 1e9, 1e-5 + 1000 / 1e7
    for mesh in ('["chip"=4, "host"=2]', '["host"=2, "chip"=4], device_ids=[0, 2, 4, 6, 1, 3, 5, 7]'):
        assert (seconds(gather("host", mesh)), seconds(gather("chip", mesh))) == pytest.approx((near, across))


def test_the_slowest_group_sets_the_pace():
    """Of the groups of three, the first lies within a host of four, but the second does not."""
    assert seconds(gather("b", '["a"=2, "b"=3]')) == pytest.approx(1e-5 + 1000 / 1e7)


@pytest.mark.parametrize(
    ("kind", "group", "wrap", "per_byte", "hops"),
    [
        ("all_gather", range(4), 4, 3 / 2, 2),  # a ring, both ways
        ("all_gather", range(4), 8, 3, 3),  # a line
        ("all_gather", range(0, 16, 4), 4, 3 / 2, 2),  # the other dimension
        ("all_gather", (0, 2), 4, 2, 2),  # two groups share each link
        ("all_gather", range(16), 4, 15 / 4, 4),  # both rings at once
        ("all_reduce", range(16), 4, 2 * 15 / 16 / 4, 4),
        ("all_to_all", range(4), 4, 4 / 8, 2),  # a quarter of the ring's data crosses its middle, on two links
        ("collective_permute", range(4), 4, 1, 1),
    ],
)
def test_rates_on_a_torus(kind, group, wrap, per_byte, hops):
    network = Topology((Level(16, Pace(1.0, 100.0), Torus(2, wrap=wrap, hop_latency=1.0)),))
    assert network.rate(kind, group, 16)[:2] == pytest.approx((100 + hops, per_byte))


def test_a_torus_without_a_shape_is_near_a_cube():
    assert [Torus(3).shape_for(n) for n in (1, 7, 8, 64, 128)] == [
        (1, 1, 1),
        (1, 1, 7),
        (2, 2, 2),
        (4, 4, 4),
        (4, 4, 8),
    ]


def test_a_link_takes_the_place_of_the_network_along_its_axis():
    links = {"host": Link(bandwidth=1e6, latency=1e-3)}
    assert seconds(gather("host"), links=links) == pytest.approx(1e-3 + 1000 / 1e6)
    assert seconds(gather("chip"), links=links) == seconds(gather("chip"))


def test_what_a_link_does_not_state_stays_the_machines():
    def on_hosts(**figures):
        return seconds(gather("host"), links={"host": Link(**figures)})

    assert on_hosts() == seconds(gather("host"))
    assert on_hosts(bandwidth=1e6) == pytest.approx(1e-5 + 1000 / 1e6)
    assert on_hosts(latency=1e-3) == pytest.approx(1e-3 + 1000 / 1e7)
    assert on_hosts(latency=0) == pytest.approx(1000 / 1e7)


@pytest.mark.parametrize("figures", [(0,), (-1,), (float("nan"),), (float("inf"),), ("fast",), (1e9, -1e-6)], ids=str)
def test_a_link_that_cannot_be_is_refused(figures):
    with pytest.raises(ShardpassError, match="a link needs"):
        Link(*figures)


def test_what_a_copy_from_a_page_leaves_is_named():
    assert "Markdown fence" in error_of(written(f"```toml\n{GOOD}```"))
    assert "no-break space" in error_of(written(GOOD.replace("launch = ", "launch =\u00a0")))
    assert "left double quotation mark" in error_of(written(GOOD.replace('"none"', "\u201cnone\u201d")))


def warnings_of(text):
    return "\n".join(map(str, shardpass.partition(gather("chip"), target=written(text)).warnings))


@pytest.mark.parametrize(
    ("typed", "meant"), [("f23", "f32"), ("bf61", "bf16"), ("f8E4M3Fn", "f8E4M3FN"), ("i88", "i8")]
)
def test_a_rate_of_no_type_gets_a_warning(typed, meant):
    complaint = f"'compute.flops.{typed}' is the rate of no element type; did you mean '{meant}'?"
    assert warnings_of(GOOD.replace("f32", typed)) == f"t.toml:4:24: warning: {complaint}"


@pytest.mark.parametrize("key", ["missing_ops", "fenced_ops"])
@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("tanh", "stablehlo.tanh"),
        ("reduce_w*", "stablehlo.reduce_w*"),
        ("top_k", "chlo.top_k"),
        ("stablehlo.scater", "stablehlo.scatter"),
        ("stablehlo.erf_inv", "chlo.erf_inv"),
        ("stabelhlo.sort", "stablehlo.sort"),
        ("dot-general", "stablehlo.dot_general"),
        ("stablehlo.nothing_like_it", None),
    ],
)
def test_a_pattern_of_no_op_gets_a_warning(key, typed, meant):
    complaint = f"'backend.{key}' holds '{typed}', which matches no op" + f"; did you mean '{meant}'?" * bool(meant)
    assert warnings_of(f'{GOOD}{key} = ["chlo.*", "{typed}"]') == f"t.toml:23:1: warning: {complaint}"


def test_names_that_can_match_get_no_warning():
    calls = '["mhlo.erf", "lapack_*", "TopK", "vendor.gelu", "vendor.sort", "stablehlo.dynamic_top_k"]'
    assert warnings_of(f"{GOOD}missing_ops = {calls}".replace("f32", "f8 = 1, ui8 = 1, other")) == ""
    for path in (ROOT / "shardpass/target/built_in").glob("*.toml"):
        assert load(written(path.read_text())).warnings == ()


@pytest.mark.parametrize("flags", [[], ["--emit-plan", "specs"], ["--sweep", "4"]], ids=str)
def test_every_kind_of_run_gives_the_targets_warnings(flags, capsys):
    source = written("func.func @main(%a: tensor<8xf32>) -> tensor<8xf32> { return %a : tensor<8xf32> }", "in.mlir")
    assert main([source, "--target", written(GOOD.replace("f32", "f23")), *flags]) == 0
    assert capsys.readouterr().err.count("warning: 'compute.flops.f23'") == 1


def test_fenced_ops_are_patterns():
    target = written('version = 1\nbackend = { fenced_ops = ["stablehlo.sin?"] }')
    assert "optimization_barrier" in str(shardpass.partition(ROOT / "testdata/sine.mlir", target=target))


@pytest.mark.parametrize("name", ["a\nimport os #", "a\rimport os #", "coding: utf-7 +AAo-import os #", "encoding"])
def test_a_targets_name_is_only_a_comment_in_a_plan(name):
    target = written(f"name = {json.dumps(name)}\n{GOOD}")
    printed = str(shardpass.plan(gather("chip"), target=target)).encode()
    assert [statement.targets[0].id for statement in ast.parse(printed).body] == ["mesh", "arguments", "results"]


def test_a_program_must_fit_on_the_network():
    target = written(GOOD.replace("bandwidth = 1e7", "devices = 8\nbandwidth = 1e7"))
    assert seconds(gather("chip"), target) > 0
    with pytest.raises(ShardpassError) as caught:
        seconds(gather("chip", '["host"=4, "chip"=4]'), target)
    assert str(caught.value) == "t.toml:18:1: error: the target's network joins 8 devices, but the program has 16"


# Giving a target


@pytest.mark.parametrize("name", ["h100", "a100", "tpu-v5e", "tpu-v5p"])
def test_a_program_for_a_built_in_target_is_right(name):
    source = ROOT / "testdata/megatron_mlp.mlir"
    result = shardpass.partition(source, target=name)
    assert (result.estimate.target, result.estimate.fits) == (name, True)
    shardpass.verify(source, result)


def test_the_command_takes_a_name_or_a_file(capfd):
    source = written(gather("chip"), "in.mlir")
    for target, name in (("h100", "h100"), ("good.toml", "good")):
        assert main([source, "--target", target, "--explain"]) == 0
        assert capfd.readouterr().err.startswith(f"Step on {name}, simulated: ")
    assert main([source, "--target", written(GOOD.replace("1e9", "0", 1))]) == 1
    assert capfd.readouterr() == ("", "t.toml:9:1: error: 'memory.bytes' must be a whole number of at least 1, not 0\n")


def test_the_identity_follows_the_content_of_the_file():
    before = identity({"target": "good.toml"})
    assert identity({"target": Path(written("# the same\n" + GOOD, "elsewhere/good.toml"))}) == before
    changes = [("1e9", "2e9"), ("1e7", "2e7"), ("4e12", "5e12"), ("1e-5", "2e-5"), ('"none"', '"stream"')]
    others = {identity({"target": written(GOOD.replace(*change), "good.toml")}) for change in changes}
    assert len(others - {before}) == len(changes)


def test_the_identity_is_the_same_in_every_process():
    names = [*built_in_names(), "good.toml"]
    script = f"from shardpass.pjrt.step import identity; print([identity({{'target': each}}) for each in {names}])"
    # Not in this one, whose identity also has the passes that other tests have registered.
    run = [sys.executable, "-c", script]
    first, second = (subprocess.check_output(run, env={**os.environ, "PYTHONHASHSEED": seed}) for seed in "12")
    assert first == second
    assert len(set(ast.literal_eval(first.decode()))) == len(names)


def test_habits_are_those_of_the_back_end_that_a_file_extends(tmp_path):
    path = tmp_path / "own.toml"
    path.write_text('version = 1\nextends = "tpu-v5e"\n[habits]\nschedule_doubt = 0.25')
    habits = load(path).habits
    assert (habits.anchor_bytes, habits.joins_products, habits.schedule_doubt) == (0, False, 0.25)
    path.write_text("version = 1")
    assert load(path).habits == load("h100").habits == Target().habits != habits


MEASURED = """version = 1
compute.flops.other = 1
memory = { bytes = 1, bandwidth = 1 }
[[network]]
devices = 4
bandwidth = 100
latency = 1
member_latency = 2
ramp = 8
all_reduce = { least_members = 4, bandwidth = 200 }
[[network]]
one_ring = true
bandwidth = 10
latency = 30
member_ramp = 1
all_to_all = { latency = 50, member_ramp = 0 }
"""


@pytest.mark.parametrize(
    ("kind", "group", "launch", "per_byte", "ramp"),
    [
        ("all_gather", [0, 1, 2, 3], 1 + 3 * 2, 3 / 100, 8),
        ("all_reduce", [0, 1], 1 + 2, 1 / 100, 8),
        ("all_reduce", [0, 1, 2, 3], 1 + 3 * 2, 1.5 / 200, 8),
        ("collective_permute", [0, 1, 2, 3], 1 + 2, 1 / 100, 8),
        ("all_gather", [0, 1, 4, 5], 30, 3 / 2 / 10, 3),  # two adapters of each host share the ring's traffic
        ("all_to_all", [0, 1, 4, 5], 50, 0.5 / 10, 0),
    ],
)
def test_each_kind_and_size_of_group_has_its_own_rate(tmp_path, kind, group, launch, per_byte, ramp):
    (tmp_path / "t.toml").write_text(MEASURED)
    rate = load(tmp_path / "t.toml").machine.network.rate(kind, group, 8)
    assert rate[:3] == pytest.approx((launch, per_byte, ramp))
    for share, reached in (0, 0), (0.25, 0.5), (4, 1):
        size = share * rate.ramp_bytes
        assert rate.seconds(size) - size * rate.per_byte == pytest.approx(launch + reached * ramp)


@pytest.mark.parametrize(("devices", "links"), [(64, 2), (32, 1)])
def test_only_a_slice_of_whole_cubes_has_rings(devices, links):
    along_z = range(0, devices, devices // 4)
    assert load("tpu-v5p").machine.network.rate("all_gather", along_z, devices).per_byte == 3 / 90e9 / links
