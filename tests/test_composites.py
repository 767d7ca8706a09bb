"""Composites that a target keeps, and the custom calls that it names."""

import re

import jax
import jax.numpy as jnp
import pytest
from traced import lowered, sharded

import shardpass
from shardpass.target.files import loads

KEEPS = loads('version = 1\n[backend]\ncomposites = ["fused.*"]\nidentity_calls = ["mark"]\npointwise_calls = ["act"]')
MESH = {"x": 2, "y": 2}
HEADS = (4, 4, 8, 6)


def fused(function, **attributes):
    composite = jax.lax.composite(lambda *operands, **_: function(*operands), name="fused.kernel")
    return lambda *operands: composite(*operands, **attributes)


def attention(q, k, v):
    scores = jnp.einsum("bhsd,bhtd->bhst", q, k)
    return jnp.einsum("bhst,bhtd->bhsd", jax.nn.softmax(jnp.where(jnp.tri(8, dtype=bool), scores, -1e9)), v)


def norm(x, gain):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-3) * gain


def partitioned(function, shapes, specs, **options):
    text = sharded(lowered(function, *shapes, x64=False), MESH, specs)
    shardpass.verify(text, result := shardpass.partition(text, target=KEEPS, **options))
    return result


def kernels(result):
    return re.findall(r"stablehlo.composite .* -> tensor<(\w+)>", str(result))


def test_attention_split_by_batch_and_heads_stays_one_op_on_tiles():
    result = partitioned(fused(attention), [HEADS] * 3, [[["x"], ["y"], [], []]] * 4)
    assert kernels(result) == ["2x2x8x6xf32"]
    assert (result.costs.collectives, result.remarks) == (0, ())


def test_its_work_is_that_of_its_decomposition():
    specs = [[["x"], ["y"], [], []]] * 4
    kept, plain = (partitioned(each, [HEADS] * 3, specs).costs.flops for each in (fused(attention), attention))
    assert kept == plain > 0


def test_a_dimension_along_which_the_kernel_counts_is_not_split_while_it_stays():
    """On a tile of the queries, the kernel's own causal mask would start from the first row again."""
    result = partitioned(fused(attention), [HEADS] * 3, [[[], [], ["x", "y"], []]] * 4)
    assert all(kernel.split("x")[2] == "8" for kernel in kernels(result))


def test_it_is_opened_with_a_remark_where_that_saves_much_traffic():
    result = partitioned(fused(norm), [(1, 4096), (4096,)], [[[], ["x", "y"]], [["x", "y"]], [[], ["x", "y"]]])
    assert kernels(result) == [] and result.costs.bytes < 16
    assert "the composite fused.kernel is opened" in result.remarks[0].message


def test_a_product_stays_whole_over_a_split_sum():
    result = partitioned(fused(jnp.matmul), [(2, 64), (64, 2)], [[[], ["x", "y"]], [["x", "y"], []], [[], []]])
    assert kernels(result) == ["2x2xf32"] and "tensor<2x16xf32>" in str(result)


@pytest.mark.parametrize(
    ("attributes", "tile", "stated"),
    [
        ({"shape": (8, 6)}, "4x3", "[4, 3]"),
        ({"rows": 8}, "8x", "rows = 8"),
        ({"normalized_shape": (6,)}, "x6", "6"),
        ({"axis": 1, "scale": 0.5}, "4x3", "axis = 1"),
    ],
)
def test_an_attribute_with_a_size_is_right_for_the_tile_or_keeps_that_dimension_whole(attributes, tile, stated):
    result = partitioned(fused(jnp.tanh, **attributes), [(8, 6)], [[["x"], ["y"]]] * 2, optimize=0)
    (kernel,) = kernels(result)
    assert tile in kernel and stated in re.search(r"composite_attributes = \{.*?\}", str(result))[0]


def test_on_one_device_and_in_a_shard_map_it_always_stays():
    alone = lowered(fused(norm), (4, 8), (8,), x64=False)
    assert kernels(shardpass.partition(alone, target=KEEPS)) == ["4x8xf32"]
    mesh = jax.sharding.AbstractMesh((4,), ("x",))
    mapped = jax.shard_map(fused(norm), mesh=mesh, in_specs=(jax.P(None, "x"), jax.P("x")), out_specs=jax.P(None, "x"))
    gain = jax.ShapeDtypeStruct((8,), "float32", sharding=jax.NamedSharding(mesh, jax.P("x")))
    text = jax.jit(mapped).trace(jax.ShapeDtypeStruct((4, 8), "float32"), gain).lower(lowering_platforms=("cpu",))
    assert kernels(shardpass.partition(text, target=KEEPS)) == ["4x2xf32"]


def called(name, x):
    return jax.ffi.ffi_call(name, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


@pytest.mark.parametrize(("name", "tile"), [("mark", "4x3"), ("act", "4x3"), ("other", "8x6")])
def test_a_call_that_the_target_names_runs_on_tiles(name, tile):
    text = sharded(lowered(lambda x: called(name, x), (8, 6)), MESH, [[["x"], ["y"]]] * 2)
    assert re.search(rf"custom_call @{name}.* -> tensor<{tile}xf32>", str(shardpass.partition(text, target=KEEPS)))


def test_in_the_wrapped_form_a_mark_stays_on_the_argument():
    text = sharded(lowered(lambda x: -called("mark", x[None])[0], (8, 6)), MESH, [[["x"], ["y"]]] * 2)
    result = shardpass.partition(text, target=KEEPS, form="wrapped")
    assert re.search(r"@mark\(%arg0\).*tensor<8x6xf32>\n.*sdy.manual_computation", str(result))
    assert str(result).count("@mark") == 1
    shardpass.verify(text, result, target=KEEPS)
