"""What a JAX function has beside its module: callbacks, and an order of devices."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax._src import compiler
from jax.experimental.custom_partitioning import custom_partitioning

import shardpass
import shardpass.pjrt
from shardpass.target.network import Torus

HOSTS_OF_TWO = """version = 1
extends = "h100"
network = [{ devices = 2, bandwidth = 100e9, latency = 0 }, { bandwidth = 1e9, latency = 0 }]
"""
GATHER = """
sdy.mesh @m = <["a"=2, "b"=2]>
func.func @main(%x: tensor<1024x1024xf32> {sdy.sharding = #sdy.sharding<@m, [{"a"}, {"b"}]>})
    -> (tensor<1024x1024xf32> {sdy.sharding = #sdy.sharding<@m, [{"a"}, {}]>}) {
  return %x : tensor<1024x1024xf32>
}"""
TILE = 512 * 512 * 4


@pytest.fixture
def target(tmp_path):
    (tmp_path / "pairs.toml").write_text(HOSTS_OF_TWO)
    return tmp_path / "pairs.toml"


@pytest.mark.parametrize("ids, bandwidth", [(None, 100e9), ((8, 9, 2048, 2049), 100e9), ((0, 2, 1, 3), 1e9)])
def test_the_device_assignment_decides_which_axes_are_slow(target, ids, bandwidth):
    estimate = shardpass.partition(GATHER, target=target, device_assignment=ids).estimate
    assert estimate.exposed_seconds == pytest.approx(TILE / bandwidth, rel=0.2)


@pytest.mark.parametrize("ids, cause", [((0, 1, 1, 2), "each device's id once"), ((1, 0), "has 2 devices")])
def test_a_wrong_assignment_is_refused(target, ids, cause):
    with pytest.raises(shardpass.ShardpassError, match=cause):
        shardpass.partition(GATHER, target=target, device_assignment=ids)


def test_a_plugin_plans_for_the_assignment_of_its_options(target):
    """An automatic plan puts its busiest axis within the hosts, wherever those are."""

    def layer(x, up, down):
        return jax.nn.relu(x @ up) @ down

    shapes = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((4096, 1024), (1024, 65536), (65536, 1024))]
    text = jax.jit(layer).lower(*shapes).as_text().replace("num_partitions = 1", "num_partitions = 4")
    programs = []
    for ids in [0, 1, 2, 3], [4, 5, 6, 7], [0, 2, 1, 3]:
        options = compiler.get_compile_options(1, 4, device_assignment=[ids])
        options.executable_build_options.allow_spmd_sharding_propagation_to_parameters = [False, True, True]
        given = text.encode(), options.SerializeAsString()
        programs.append(shardpass.pjrt.prepare(*given, target=target, auto=True, memory_budget="350MB").program)
    assert programs[0] == programs[1] != programs[2]


def test_slices_of_tpus_have_their_real_shapes_and_numbers():
    torus = Torus(3, wrap=4, wraps_together=True, first_fastest=True)
    assert [torus.shape_for(n) for n in (16, 128, 192, 768)] == [(2, 2, 4), (4, 4, 8), (4, 4, 12), (8, 8, 12)]
    assert torus.reach("all_gather", range(4), 128) == (2, 2)  # the ring along x
    assert torus.reach("all_gather", range(0, 128, 16), 128) == (2, 4)


@custom_partitioning
def squared(x):
    return x @ x.T @ x


squared.def_partition(
    lambda mesh, operands, result: (mesh, jnp.tanh, operands[0].sharding, (operands[0].sharding,)),
    sharding_rule="i j -> i j",
)


def test_on_an_abstract_mesh_a_call_is_the_function_that_it_decorates():
    mesh = jax.sharding.AbstractMesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
    x = jax.ShapeDtypeStruct((4096, 4096), "float32", sharding=jax.NamedSharding(mesh, P("x")))
    assert shardpass.plan(squared, x, target="h100").estimate.product_seconds > 0


def on_real_devices(target):
    jax.config.update("jax_num_cpu_devices", 4)
    devices = jax.devices()
    mesh = jax.sharding.Mesh([devices[:2], devices[2:]], ("a", "b"))
    x = jax.ShapeDtypeStruct((1024, 1024), "float32", sharding=jax.NamedSharding(mesh, P("a", "b")))
    result = shardpass.partition(jax.jit(squared).lower(x), target=target)
    assert "stablehlo.tanh %arg0 : tensor<512x512xf32>" in str(result)
    assert "simulated" in str(result.explain())
    assert shardpass.plan(squared, x, target=target).estimate.product_seconds == 0
    waits = []
    for order in mesh, jax.sharding.Mesh(mesh.devices.T, mesh.axis_names):
        gather = jax.jit(
            lambda x: x,
            in_shardings=jax.NamedSharding(order, P("a", "b")),
            out_shardings=jax.NamedSharding(order, P("a")),
        )
        lowered = gather.lower(jax.ShapeDtypeStruct(x.shape, x.dtype))
        waits.append(shardpass.partition(lowered, target=target).estimate.exposed_seconds)
    assert waits == pytest.approx([TILE / 100e9, TILE / 1e9], rel=0.2)


def test_a_lowered_function_brings_its_callbacks_and_its_devices(target):
    subprocess.run([sys.executable, __file__, target], check=True)


if __name__ == "__main__":
    on_real_devices(sys.argv[1])
