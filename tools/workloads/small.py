"""Whole programs of the usual kinds, small enough for XLA's CPU back end to compile in seconds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from workloads.grid import Grid, Tree, Workload
from workloads.llama import Llama, cross_entropy

SMALL: dict[str, Callable[[], Workload]] = {}


def _listed(build: Callable[[], Workload]) -> Callable[[], Workload]:
    return SMALL.setdefault(build.__name__, build)


@_listed
def train_data_parallel() -> Workload:
    return Llama(Grid(data=8), data="data").training()


@_listed
def train_zero1() -> Workload:
    model = Llama(Grid(data=4), data="data")
    return model.training(moments=replace(model, fsdp="data").params())


@_listed
def train_fsdp() -> Workload:
    return Llama(Grid(data=8), data="data", fsdp="data").training()


@_listed
def train_tensor_parallel() -> Workload:
    return Llama(Grid(model=4), tensor="model").training()


@_listed
def train_fsdp_tensor() -> Workload:
    return Llama(Grid(data=4, model=2), data="data", fsdp="data", tensor="model").training()


@_listed
def train_sequence_parallel() -> Workload:
    return Llama(Grid(data=2, model=4), data="data", tensor="model", sequence="model").training()


@_listed
def train_scan_remat() -> Workload:
    return Llama(Grid(data=2, model=4), data="data", fsdp="data", tensor="model", layers=4, scanned=True).training()


@_listed
def decode_split_heads() -> Workload:
    return Llama(Grid(data=2, model=4), data="data", tensor="model", length=256).decoding("data", None, "model")


@_listed
def decode_split_context() -> Workload:
    return Llama(Grid(context=4, model=2), tensor="model", length=256).decoding(None, "context", "model")


@_listed
def megatron_mlp() -> Workload:
    grid = Grid(data=2, model=4)
    x, up, down = (
        grid.array((512, 256), "data"),
        grid.array((256, 1024), None, "model"),
        grid.array((1024, 256), "model"),
    )
    return Workload(lambda x, up, down: x + jax.nn.gelu(x @ up) @ down, (x, up, down), x.sharding)


@_listed
def vocabulary_loss() -> Workload:
    grid = Grid(data=2, model=4)

    def loss(table: Array, tokens: Array, labels: Array) -> Array:
        x = jnp.tanh(grid.constrain(table[tokens], "data"))
        return cross_entropy(grid.constrain(x @ table.T, "data", None, "model"), labels)

    tokens = grid.ints((8, 32), "data")
    return grid.gradient(loss, grid.array((4096, 128), "model"), tokens, tokens)


@_listed
def mixture_of_experts() -> Workload:
    grid, experts, capacity = Grid(data=2, expert=4), 8, 24

    def loss(params: Tree, x: Array) -> Array:
        gates, choices = lax.top_k(jax.nn.softmax(x @ params["router"]), 2)
        chosen = jax.nn.one_hot(choices, experts, dtype=jnp.int32)
        queued = jnp.cumsum(chosen.reshape(len(x), -1, experts), axis=1).reshape(chosen.shape)
        slots = jax.nn.one_hot(queued * chosen - 1, capacity)
        inbox = grid.constrain(jnp.einsum("gtec,gtd->egcd", slots.sum(2), x), "expert", "data")
        hidden = jax.nn.gelu(jnp.einsum("egcd,edf->egcf", inbox, params["up"]))
        outbox = grid.constrain(jnp.einsum("egcf,efd->egcd", hidden, params["down"]), "expert", "data")
        y = jnp.einsum("gtec,egcd->gtd", jnp.einsum("gtk,gtkec->gtec", gates, slots), outbox)
        return jnp.mean(grid.constrain(x + y, ("data", "expert")) ** 2)

    params = {
        "router": grid.array((128, experts)),
        "up": grid.array((experts, 128, 256), "expert"),
        "down": grid.array((experts, 256, 128), "expert"),
    }
    return grid.gradient(loss, params, grid.array((8, 64, 128), ("data", "expert")))


@_listed
def spatial_convolutions() -> Workload:
    grid = Grid(height=2, width=4)

    def convolve(x: Array, kernel: Array, stride: int) -> Array:
        y = lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return jax.nn.silu((y - y.mean((0, 1, 2))) * lax.rsqrt(y.var((0, 1, 2)) + 1e-5))

    def loss(params: Tree, images: Array, labels: Array) -> Array:
        x = convolve(convolve(images, params["stem"], 2), params["down"], 2)
        return cross_entropy((x + convolve(x, params["block"], 1)).mean((1, 2)) @ params["classes"], labels)

    shapes = {"stem": (7, 7, 3, 16), "down": (3, 3, 16, 32), "block": (3, 3, 32, 32), "classes": (32, 10)}
    params = {name: grid.array(shape) for name, shape in shapes.items()}
    return grid.gradient(loss, params, grid.array((2, 128, 128, 3), None, "height", "width"), grid.ints((2,)))


@_listed
def heat_stencil() -> Workload:
    def diffuse(_: Array, u: Array) -> Array:
        return 0.2 * (u + sum(jnp.roll(u, shift, axis) for axis in (0, 1) for shift in (1, -1)))

    field = Grid(x=2, y=4).array((256, 256), "x", "y")
    return Workload(lambda u: lax.fori_loop(0, 10, diffuse, u), (field,), field.sharding, donated=(0,))


@_listed
def conjugate_gradient() -> Workload:
    def iterate(_: Array, state: Tree) -> Tree:
        x, residual, direction, norm = state
        u = jnp.pad(direction, 1)
        image = 5 * direction - (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
        step = norm / jnp.vdot(direction, image)
        residual -= step * image
        smaller = jnp.vdot(residual, residual)
        return x + step * direction, residual, residual + smaller / norm * direction, smaller

    def solve(b: Array) -> Array:
        return lax.fori_loop(0, 20, iterate, (jnp.zeros_like(b), b, b, jnp.vdot(b, b)))[0]

    field = Grid(x=4, y=2).array((128, 128), "x", "y")
    return Workload(solve, (field,), field.sharding)


@_listed
def poisson_fft() -> Workload:
    def solve(density: Array) -> Array:
        k, half = jnp.fft.fftfreq(64) ** 2, jnp.fft.rfftfreq(64) ** 2
        return jnp.fft.irfftn(jnp.fft.rfftn(density) / (1 + k[:, None, None] + k[:, None] + half))

    field = Grid(slab=8).array((64, 64, 64), "slab")
    return Workload(solve, (field,), field.sharding)


@_listed
def top_k_sampling() -> Workload:
    grid = Grid(data=2, model=4)

    def sample(logits: Array, noise: Array) -> Array:
        best, tokens = lax.top_k(logits, 16)
        return jnp.take_along_axis(tokens, (jax.nn.log_softmax(best) + noise).argmax(-1, keepdims=True), -1)

    arguments = grid.array((8, 4096), "data", "model"), grid.array((8, 16), "data")
    return Workload(sample, arguments, grid.sharding("data"))


@_listed
def manual_attention() -> Workload:
    grid, spec = Grid(context=4), PartitionSpec(None, "context")

    @jax.shard_map(mesh=grid.mesh, in_specs=spec, out_specs=spec)
    def attend(*qkv: Array) -> Array:
        by_head = (lax.all_to_all(x, "context", 2, 1, tiled=True) for x in qkv)
        return lax.all_to_all(jax.nn.dot_product_attention(*by_head), "context", 1, 2, tiled=True)

    x = grid.array((2, 256, 8, 16), None, "context")
    return Workload(attend, (x, x, x), x.sharding)
