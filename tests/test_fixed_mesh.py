"""A back end with one physical mesh: only its groups are used, at the price that was planned, and all is right."""

import contextlib
import itertools
import re

import jax
import jax.numpy as jnp
import pytest
from fuzzing.examination import Examiner
from fuzzing.generation import aimed, generate
from traced import lowered, sharded

import shardpass
from shardpass.graph.types import Type
from shardpass.placement.devices import Devices
from shardpass.spmd.builder import DeviceContext, record, traffic_price
from shardpass.target.files import load, loads
from shardpass.target.wiring import Wiring

AXES_OF_2X4 = {"[[0, 1, 2, 3], [4, 5, 6, 7]]", "[[0, 4], [1, 5], [2, 6], [3, 7]]"}


def backend(text):
    return loads(f"version = 1\n[backend]\n{text}")


def groups(result):
    return set(re.findall(r"replica_groups = dense<(.*?)>", str(result)))


def on_tenstorrent(text, **options):
    result = shardpass.partition(text, target="tenstorrent", form="partition", **options)
    assert groups(result) <= AXES_OF_2X4
    shardpass.verify(text, result)
    return result


def layers(x, w):
    for _ in range(4):
        x = jnp.tanh(x @ w.T) @ w
    return x


@pytest.mark.parametrize("mesh", [{"x": 4, "y": 2}, {"x": 2, "y": 4}, {"x": 2, "z": 2, "y": 2}])
def test_any_mesh_runs_on_whole_axes_and_keeps_its_signature(mesh):
    text = sharded(lowered(layers, (32, 16), (64, 16)), mesh, [[["x"], []], [["y"], []], [["x"], ["y"]]])
    result, free = on_tenstorrent(text), shardpass.partition(text)
    assert (result.argument_shardings, result.result_shardings) == (free.argument_shardings, free.result_shardings)


def test_the_axes_are_placed_where_that_pays_for_moving_the_ports():
    def sums(x):
        return jax.lax.fori_loop(0, 50, lambda _, x: x - x.mean(0), x)

    def partitioned(function):
        return on_tenstorrent(sharded(lowered(function, (8, 512)), {"x": 4, "y": 2}, [[["x"], ["y"]]] * 2))

    assert str(partitioned(sums)).count("collective_permute") == 2
    assert partitioned(jnp.sin).costs.collectives == 0


@pytest.mark.parametrize("kinds", ["", 'collectives = ["all_gather", "all_reduce", "reduce_scatter", "all_to_all"]'])
@pytest.mark.parametrize("kind", ["all_gather", "all_reduce", "reduce_scatter"])
def test_what_is_priced_is_what_is_emitted(kind, kinds):
    target = backend(f"mesh = [2, 4]\nwhole_axis_collectives = true\n{kinds}")
    devices, type = Devices(8, cuts=(4,)), Type((64, 64), "f32")
    for axes in (each for n in (1, 2, 3) for each in itertools.combinations(devices.grids[0].axes, n)):
        builds = {
            "all_gather": lambda b, x: [b.all_gather(x, 0, axes)],  # noqa: B023
            "all_reduce": lambda b, x: [b.all_reduce(x, axes, "add")],  # noqa: B023
            "reduce_scatter": lambda b, x: [b.reduce_scatter(x, 0, axes, "add")],  # noqa: B023
        }
        code = record(DeviceContext(devices, target), (), [type], builds[kind])
        assert traffic_price(code, target) == pytest.approx(target.collective_price(kind, type.bytes, axes), rel=0.02)


@pytest.mark.parametrize(("devices", "shape"), [(8, (2, 4)), (4, (1, 4)), (2, (1, 2)), (6, (2, 3)), (1, (1, 1))])
def test_a_program_on_fewer_devices_takes_a_part_of_the_mesh(devices, shape):
    assert Wiring((2, 4)).shape(devices) == shape


def test_a_program_that_no_part_of_the_mesh_holds_is_refused():
    text = sharded(lowered(jnp.sin, (16,)), {"x": 16}, [[["x"]]] * 2)
    with pytest.raises(shardpass.ShardpassError, match="no part of the target's mesh of 2x4 has 16 devices"):
        shardpass.partition(text, target="tenstorrent")
    larger = loads('version = 1\nextends = "tenstorrent"\nbackend.mesh = [4, 8]')
    assert '["_axis_0"=2, "_axis_1"=8]' in str(shardpass.partition(text, target=larger))


def test_the_target_gives_the_form_unless_one_is_asked_for():
    text = sharded(lowered(jnp.sin, (8, 8)), {"x": 2, "y": 4}, [[["x"], ["y"]]] * 2)
    assert load("tenstorrent").form == "wrapped"
    result = shardpass.partition(text, target="tenstorrent")
    assert "sdy.manual_computation" in str(result) and not result.warnings
    assert "sdy." not in str(shardpass.partition(text, target="tenstorrent", form="partition"))


def test_a_wrapped_signature_that_needs_another_mesh_gets_a_warning():
    text = sharded(lowered(jnp.sin, (8, 8)), {"x": 4, "y": 2}, [[["x"], ["y"]]] * 2)
    (warning,) = shardpass.partition(text, target="tenstorrent").warnings
    assert "do not fit the target's mesh" in warning.message


@pytest.mark.parametrize("size", [64, 61])
@pytest.mark.parametrize("function", [jnp.argmax, jnp.argmin])
def test_a_split_argmax_has_only_reductions_over_an_iota(function, size):
    text = sharded(lowered(lambda x: function(x, 1), (3, size)), {"x": 8}, [[[], ["x"]], [[]]])
    result = on_tenstorrent(text)
    iotas = set(re.findall(r"(%\w+) = stablehlo.iota", str(result)))
    counted = re.findall(r"stablehlo.reduce\(.*?\), \((%\w+) init", str(result))
    assert len(counted) == 2 and iotas.issuperset(counted)
    assert result.costs.bytes < 3 * size * 4


def test_a_split_top_k_adds_no_sort():
    text = sharded(lowered(lambda x: jax.lax.top_k(x, 3), (2, 512)), {"x": 8}, [[[], ["x"]], [[], []], [[], []]])
    result = on_tenstorrent(text)
    assert "stablehlo.sort" not in str(result) and result.costs.bytes < 1024


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("whole_axis_collectives = true", "needs a 'mesh'"),
        ("mesh = [2, 0]", "a list of lengths"),
        ('added_control_flow = ["for"]', "for"),
        ('form = "flat"', "flat"),
    ],
)
def test_a_mistake_in_the_table_is_named(text, message):
    with pytest.raises(shardpass.ShardpassError, match=message):
        backend(text)


@pytest.mark.parametrize("families", [(), ("composite",)], ids=["any", "composites"])
@pytest.mark.parametrize("target", ["fixed_mesh", "fixed_rows", "pairs"])
def test_random_programs(target, families):
    with contextlib.closing(Examiner(timeout=300)) as examine:
        cases = (aimed(generate(seed, families), target) for seed in range(12))
        assert [(case.seed, failure) for case in cases if (failure := examine(case))] == []
