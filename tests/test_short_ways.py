"""Ordinary programs whose data could go a long way round, in several spellings, and those that only look alike."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.flatten_util import ravel_pytree
from traced import ints, lowered, sharded

import shardpass

X, Y, XY, _ = ["x"], ["y"], ["x", "y"], []
MESH = {"x": 2, "y": 4}


def row(w, x):
    return jnp.log(jnp.cosh(x @ w / 4)).sum()


def mapped(function, chunk):
    return lambda w, *xs: lax.map(lambda own: function(w, *own), xs, batch_size=chunk)


def padded_map(w, x):
    chunks = jnp.pad(x, ((0, -len(x) % 12), (0, 0))).reshape(-1, 12, x.shape[1])
    return lax.map(lambda chunk: jnp.tanh(chunk @ w), chunks).reshape(-1, w.shape[1])[: len(x)]


def two_ways(w, x, scale):
    return jnp.tanh(x @ w) * scale, lax.fori_loop(0, 3, lambda i, h: jnp.sin(h) + 1, x).max()


def chunks_and(chunk_function, rest_function):
    def function(w, x):
        head = lax.map(partial(chunk_function, w), x[:60].reshape(5, 12, -1))
        return jnp.concatenate([head.reshape(60, -1), rest_function(w, x[60:])])

    return function


def halving(x):
    return lax.while_loop(lambda s: s[0] > 0.1, lambda s: (s[0] / 2, s[1] + 1), (jnp.minimum(abs(x), 9), 0))


def nested_halving(x):
    return lax.while_loop(lambda s: s[0] < 9, lambda s: (s[0] + 1 + halving(s[1])[1], s[1] / 3), (0, x))[0]


def until_all_done(x, may_wake=False, changes=False):
    def step(state):
        trips, x, done = state
        x = x / 2 if changes else jnp.where(done, x, x / 2)
        return trips + 1, x, (x < 0.1) & (trips != 2) if may_wake else done | (x < 0.1)

    return lax.while_loop(lambda s: (s[0] < 6) & ~s[2].all(), step, (0, x, x < 0.1))[:2]


def clipped(*leaves):
    flat, unravel = ravel_pytree(leaves)
    return unravel(flat / jnp.maximum(1.0, jnp.linalg.norm(flat)))


def projected(a, b, c, d):
    (u, unravel), (v, _) = ravel_pytree((a, b)), ravel_pytree((c, d))
    return unravel(u - v * (u @ v) / (1 + jnp.vdot(v, v)))


def gram(a, b, c, d):
    rows = jnp.stack([ravel_pytree((a, b))[0], ravel_pytree((c, d))[0]])
    return rows @ rows.T


def dequantised(x, w, scales, zeros):
    blocks = (w.reshape(6, 8, 3, 4).astype("float32") - zeros[:, None, :, None]) * scales[:, None, :, None]
    return x @ blocks.reshape(48, 12)


def folded(function):
    return lambda x: function(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:2], -1)


def north_fold(u):
    return jnp.concatenate([u[:-2], u[-4:-2][::-1, ::-1]])


W, ROWS, BY_ROWS = (8, 6), (64, 8), [[_, _], [XY, _]]
LEAVES, BY_LEAVES = [(16, 8), (8, 24)], [[XY, _], [_, XY]]
# The function, its arguments, the specs of those and of its results, and the bytes that it may take.
SHORT = {
    "chunks with a remainder": (mapped(row, 12), [W, ROWS], [*BY_ROWS, [XY]], 0),
    "a remainder of one": (mapped(row, 9), [W, ROWS], [*BY_ROWS, [XY]], 0),
    "chunks of a prime size": (mapped(row, 7), [W, (88, 8)], [*BY_ROWS, [XY]], 0),
    "too few chunks": (mapped(row, 16), [W, ROWS], [*BY_ROWS, [XY]], 0),
    "uneven tiles": (mapped(row, 12), [W, (61, 8)], [*BY_ROWS, [XY]], 0),
    "padded chunks": (padded_map, [W, ROWS], [*BY_ROWS, [XY, _]], 0),
    "trees in and out": (mapped(two_ways, 10), [W, ROWS, (64,)], [*BY_ROWS, [XY], [XY, _], [XY]], 0),
    "a vmapped loop": (jax.vmap(halving), [(16,)], [[XY]] * 3, 0),
    "twice vmapped": (jax.vmap(jax.vmap(halving)), [(4, 8)], [[X, Y]] * 3, 0),
    "nested loops": (jax.vmap(nested_halving), [(16,)], [[XY]] * 2, 0),
    "a mask of those that are done": (until_all_done, [(16,)], [[XY], _, [XY]], 7),
    "a norm of all leaves": (clipped, LEAVES, BY_LEAVES * 2, 7),
    "products of two trees": (projected, LEAVES * 2, BY_LEAVES * 3, 14),
    "a matrix of products": (gram, LEAVES * 2, [*BY_LEAVES * 2, [_, _]], 28),
    "blocks in two dimensions": (
        dequantised,
        [(2, 48), ints(48, 12, element="int8"), (6, 3), (6, 3)],
        [[_, Y], [Y, X], [_, _], [_, _], [_, X]],
        72,
    ),
    "a top-k of folded rows": (folded(lambda x: lax.top_k(x, 2)[0]), [(4, 8, 6)], [[X, Y, _]] * 2, 0),
    "a sort of folded rows": (folded(jnp.sort), [(4, 8, 6)], [[X, Y, _]] * 2, 0),
    "running sums of folded rows": (folded(partial(jnp.cumsum, axis=1)), [(4, 8, 6)], [[X, Y, _]] * 2, 0),
    "a transform of folded rows": (folded(lambda x: abs(jnp.fft.rfft(x))), [(4, 8, 6)], [[X, Y, _]] * 2, 0),
    "turned rows": (north_fold, [(32, 16)], [[X, Y]] * 2, 32),
    "the place of a maximum": (partial(jnp.argmax, axis=1), [(4, 64)], [[_, XY], [_]], 56),
    "the place of a minimum of integers": (partial(jnp.argmin, axis=1), [ints(4, 61)], [[_, XY], [_]], 56),
}
LOOKALIKES = {
    "another function for the remainder": (chunks_and(lambda w, x: x @ w, lambda w, x: x @ -w), [W, ROWS]),
    "rows that depend on their chunk": (chunks_and(*[lambda w, x: (x - x.mean(0)) @ w] * 2), [W, ROWS]),
    "rows that depend on their place": (chunks_and(*[lambda w, x: x @ w + jnp.arange(len(x))[:, None]] * 2), [W, ROWS]),
    "items that wake again": (partial(until_all_done, may_wake=True), [(16,)]),
    "items that go on changing": (partial(until_all_done, changes=True), [(16,)]),
}


@pytest.mark.parametrize("name", SHORT)
def test_only_the_least_travels(name):
    function, types, specs, most = SHORT[name]
    source = sharded(lowered(function, *types, x64=False), MESH, specs)
    result = shardpass.partition(source)
    assert result.costs.bytes <= most
    shardpass.verify(source, result)


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_keeps_its_values(name):
    function, types = LOOKALIKES[name]
    specs = [*BY_ROWS, [XY, _]] if types[1:] else [[XY], _, [XY]]
    source = sharded(lowered(function, *types, x64=False), MESH, specs)
    result = shardpass.partition(source)
    assert result.costs.bytes > 7
    shardpass.verify(source, result)


def test_leaves_are_joined_if_sums_may_not_be_regrouped():
    source = sharded(lowered(clipped, *LEAVES, x64=False), MESH, BY_LEAVES * 2)
    assert shardpass.partition(source, reassociate=False).costs.bytes > 7


def test_a_sum_before_a_norm_stays_one_collective():
    def encoder(x, *weights):
        for up, down in zip(weights[::2], weights[1::2]):
            x = x + jax.nn.gelu(x @ up) @ down
            x = (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
        return x

    types, specs = [(2, 512, 1024), *[(1024, 4096), (4096, 1024)] * 3], [[_, _, _], *[[_, XY], [XY, _]] * 3, [_, _, _]]
    assert shardpass.partition(sharded(lowered(encoder, *types, x64=False), MESH, specs)).costs.collectives == 3
