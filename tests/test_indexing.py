"""Gathers, scatters and dynamic slices as JAX writes them, and folded dimensions, under random shardings."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from annotated import module, tensor
from jax import lax
from traced import ints, lowered, randomly_sharded, sharded

import shardpass


def spread(indices, size):
    """Indices on both sides of a dimension, and all over it."""
    counter = jnp.arange(indices.size, dtype=indices.dtype).reshape(indices.shape)
    return (indices * 5 + counter * 3) % (size + 6) - 3


def windows(x, starts):
    return jax.vmap(lambda start: lax.dynamic_slice(x, (start, start * 0), (3, x.shape[1])))(spread(starts, len(x)))


def add_windows(x, starts, updates):
    numbers = lax.ScatterDimensionNumbers((1, 2), (), (0,))
    return lax.scatter_add(x, spread(starts, len(x))[:, None], updates, numbers, mode="promise_in_bounds")


def attention(q, k):
    q, k = (each.reshape(-1, 4, 6) for each in (q, k))
    turned = jnp.concatenate([-q[..., 3:], jnp.pad(q[..., 2::-1], ((0, 0), (0, 0), (1, 0)))[..., :3]], -1)
    scores = jnp.einsum("bsd,btd->bst", turned, k) + lax.broadcasted_iota("float32", (len(q), 4, 4), 2)
    return (scores - scores.max(-1, keepdims=True)).reshape(3, 8, 4, 4)


def two_layers(x, w, v):
    hidden = jnp.maximum((x.reshape(24, 5) @ w).reshape(3, 8, 7), 0)
    return (hidden.reshape(24, 7) @ v).reshape(3, 8, 5)


def picked_logits(logits, labels):
    return jnp.take_along_axis(logits.reshape(24, 5), labels.reshape(24, 1) % 5, 1).sum()


PROGRAMS = {
    "rows": (lambda x, i: x.at[spread(i, 11)].get(mode="clip"), (11, 6), ints(5, 3)),
    "rows of f8": (lambda x, i: x.at[spread(i, 11)].get(mode="clip"), ((11, 2), "float8_e4m3fn"), ints(7)),
    "windows": (windows, (13, 4), ints(9)),
    "counted rows": (lambda x, i: x[jnp.arange(6), spread(i, 7)], (6, 7, 3), ints(6)),
    "strided read": (lambda x: x[np.array([9, 6, 3, 0])] + x[jnp.arange(4) * 2 + 1], (10, 5)),
    "add rows": (lambda x, i, u: x.at[spread(i, 11)].add(u), (11, 6), ints(5, 3), (5, 3, 6)),
    "subtract rows": (lambda x, i, u: x.at[spread(i, 5)].subtract(u), (5,), ints(21, element="int8"), (21,)),
    "largest": (lambda x, i, u: x.at[spread(i, 5)].max(u), (5,), ints(21, element="int64"), (21,)),
    "add windows": (add_windows, (13, 4), ints(9), (9, 3, 4)),
    "set counted": (lambda x, i, u: x.at[jnp.arange(6), spread(i, 7)].set(u), (6, 7, 3), ints(6), (6, 3)),
    "set inside": (lambda x, u: x.at[1:-1, 2].set(u), (11, 5, 3), (9, 3)),
    "set strided": (lambda x, u: x.at[1::2, ::-3].set(u), (11, 7), (5, 3)),
    "add strided": (lambda x, u: x.at[::3, 1:].add(u), (11, 7), (4, 6)),
    "subtract inside": (lambda x, u: x.at[2:-1].subtract(u), (11, 7), (8, 7)),
    "short slice": (lambda x, i: lax.dynamic_slice(x, (i * 3, i), (3, 1)), (17, 5), ints()),
    "long slice": (lambda x, i: lax.dynamic_slice_in_dim(x, i * 7 + 20, 90), (190, 8), ints()),
    "nearly all": (lambda x, i: lax.dynamic_slice(x, (i, jnp.int32(1)), (60, 30)), (63, 33), ints()),
    "short update": (lambda x, u, i: lax.dynamic_update_slice(x, u, (i * 3, i)), (17, 5), (4, 1), ints()),
    "long update": (lambda x, u, i: lax.dynamic_update_slice_in_dim(x, u, i * 7 + 20, 0), (190, 8), (90, 8), ints()),
    "update nearly all": (lambda x, u, i: lax.dynamic_update_slice(x, u, (i, i)), (63, 33), (60, 31), ints()),
    "attention": (attention, (3, 8, 4, 6), (3, 8, 4, 6)),
    "two layers": (two_layers, (3, 8, 5), (5, 7), (7, 5)),
    "their gradient": (jax.grad(lambda *a: (two_layers(*a) ** 2).sum(), (0, 1, 2)), (3, 8, 5), (5, 7), (7, 5)),
    "picked logits": (jax.value_and_grad(picked_logits), (3, 8, 5), ints(3, 8)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_results_are_right_under_random_shardings(name):
    text = lowered(*PROGRAMS[name])
    for seed in range(2):
        shardpass.verify(randomly_sharded(text, f"{name} {seed}"), seed=seed, optimize=seed % 2)


@pytest.mark.parametrize(
    ("name", "specs", "most_bytes"),
    [
        ("counted rows", [["x", "", ""], ["x"], ["x", ""]], 0),
        ("set counted", [["x", "", ""], ["x"], ["x", ""], ["x", "", ""]], 0),
        ("add windows", [["x", ""], [""], ["", "", ""], ["x", ""]], 0),
        ("attention", [["", "x", "", ""]] * 3, 0),
        ("two layers", [["", "x", ""], ["", ""], ["", ""], None], 0),
        ("picked logits", [["", "x", ""], ["", "x"], [], ["", "x", ""]], 8),
        ("nearly all", [["x", ""], [], ["x", ""]], 6 * 30 * 4),
    ],
)
def test_only_what_must_move_moves(name, specs, most_bytes):
    text = sharded(lowered(*PROGRAMS[name]), {"x": 4}, specs)
    partitioned = shardpass.partition(text)
    assert partitioned.costs.bytes <= most_bytes
    shardpass.verify(text, partitioned)


@pytest.mark.parametrize("row", [-20, 0, 5, 11])
def test_one_update_of_a_tile_that_was_just_cut_out(row):
    def update(x, u, i):
        return x.at[jnp.clip(i, row, row), 1:4].set(u)

    shardpass.verify(sharded(lowered(update, (11, 7), (3,), ints()), {"x": 6}, [["", ""], [""], [], ["x", ""]]))


ONE_SLICE = """%far = stablehlo.constant dense<{start}> : tensor<1xi32>
  %i = stablehlo.clamp %far, {index}, %far : tensor<1xi32>
  %hidden = stablehlo.optimization_barrier %i : tensor<1xi32>
"""
GATHER = """"stablehlo.gather"({operand}, %hidden) <{{slice_sizes = array<i64: 6>,
  dimension_numbers = #stablehlo.gather<offset_dims = [0], start_index_map = [0]>}}>
  : (tensor<8xi32>, tensor<1xi32>) -> tensor<6xi32>"""
SCATTER = """"stablehlo.scatter"({operand}, %hidden, %update) <{{scatter_dimension_numbers =
  #stablehlo.scatter<update_window_dims = [0], scatter_dims_to_operand_dims = [0]>}}>
  ({{^bb0(%p: tensor<i32>, %q: tensor<i32>): %s = stablehlo.add %p, %q : tensor<i32>
    stablehlo.return %s : tensor<i32>}})
  : (tensor<8xi32>, tensor<1xi32>, tensor<6xi32>) -> tensor<8xi32>"""


@pytest.mark.parametrize("start", [-3, 1, 5])
@pytest.mark.parametrize(("op", "size"), [(GATHER, 6), (SCATTER, 8)], ids=["gather", "scatter"])
def test_one_slice_of_a_whole_operand_is_cut_into_tiles_afterwards(op, size, start):
    type = tensor((size,), "i32")
    body = ONE_SLICE.format(start=start, index="%x1") + "%update = stablehlo.iota dim = 0 : tensor<6xi32>\n"
    body += f"%r = {op.format(operand='%x0')}\n %y0 = sdy.sharding_constraint %r <@mesh, [{{}}]> : {type}"
    shardpass.verify(module((2,), [("tensor<8xi32>", ""), ("tensor<1xi32>", "")], [(type, "a")], body))


@pytest.mark.parametrize("start", [-3, 1, 5])
@pytest.mark.parametrize(("op", "size"), [(GATHER, 6), (SCATTER, 8)], ids=["gather", "scatter"])
def test_one_slice_in_per_device_code_whose_tile_was_just_cut_out(op, size, start):
    tile, whole = tensor((size,), "i32"), tensor((2 * size,), "i32")
    ports = [("tensor<16xi32>", ""), ("tensor<1xi32>", "")], [(whole, "a")]
    index = ONE_SLICE + "%update = stablehlo.iota dim = 0 : tensor<6xi32>\n"
    manual = f"""%y0 = sdy.manual_computation(%x0, %x1) in_shardings=[<@mesh, [{{"a"}}]>, <@mesh, [{{}}]>]
      out_shardings=[<@mesh, [{{"a"}}]>] manual_axes={{"a"}} (%t: tensor<8xi32>, %j: tensor<1xi32>) {{
        {index.format(start=start, index="%j")} %r = {op.format(operand="%t")}
        sdy.return %r : {tile}
      }} : (tensor<16xi32>, tensor<1xi32>) -> {whole}"""
    halves = "".join(
        f"""%t{i} = stablehlo.slice %x0 [{8 * i}:{8 * i + 8}] : (tensor<16xi32>) -> tensor<8xi32>
        %r{i} = {op.format(operand=f"%t{i}")}\n"""
        for i in range(2)
    )
    plain = f"{index.format(start=start, index='%x1')} {halves}"
    plain += f"%y0 = stablehlo.concatenate %r0, %r1, dim = 0 : ({tile}, {tile}) -> {whole}"
    shardpass.verify(module((2,), *ports, plain), shardpass.partition(module((2,), *ports, manual)))
    shardpass.verify(module((2,), *ports, manual))


@pytest.mark.parametrize("start", [-3, 5])
@pytest.mark.parametrize(("op", "size"), [(GATHER, 6), (SCATTER, 8)], ids=["gather", "scatter"])
def test_one_slice_of_a_dynamic_slice(op, size, start):
    body = f"""{ONE_SLICE.format(start=start, index="%x1")} %update = stablehlo.iota dim = 0 : tensor<6xi32>
      %at = stablehlo.reshape %x1 : (tensor<1xi32>) -> tensor<i32>
      %t = stablehlo.dynamic_slice %x0, %at, sizes = [8] : (tensor<16xi32>, tensor<i32>) -> tensor<8xi32>
      %y0 = {op.format(operand="%t")}"""
    shardpass.verify(
        module((2,), [("tensor<16xi32>", ""), ("tensor<1xi32>", "")], [(tensor((size,), "i32"), "")], body)
    )


@pytest.mark.parametrize("devices", [16, 24])
@pytest.mark.parametrize("start", [-1, 317, 2001, 2900])
def test_a_long_shift_moves_whole_tiles_by_the_digits_of_its_distance(start, devices):
    def shifted(x, y, i):
        at = jnp.clip(i, start, start)
        taken = lax.dynamic_slice_in_dim(x, at, 2600, allow_negative_indices=False)
        return taken, lax.dynamic_update_slice_in_dim(x, y, at, 0, allow_negative_indices=False)

    text = sharded(lowered(shifted, (5220,), (2600,), ints()), {"x": devices}, [["x"], ["x"], [], ["x"], ["x"]])
    partitioned = shardpass.partition(text)
    assert not re.search("all_gather|all_reduce|reduce_scatter", str(partitioned))
    shardpass.verify(text, partitioned)
