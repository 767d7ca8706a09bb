"""A small train step. In one, kernels come with transposes, transcendentals and fresh memory, which a sum has not."""

from __future__ import annotations

import jax
import jax.numpy as jnp

_HEAD = 64  # features, and no model's are far from it


def shapes(width: int) -> list[tuple[int, int]]:
    """Of the tokens, and then of the weights. `width` is a multiple of a head's."""
    return [(2 * width, width), *[(width, width)] * 3, *[(width, 4 * width)] * 2, (4 * width, width)]


def step(tokens: jax.Array, *weights: jax.Array) -> list[jax.Array]:
    """The next weights of a layer with attention and a gated unit."""
    return [old - 1e-3 * gradient for old, gradient in zip(weights, jax.grad(_loss)(weights, tokens))]


def _loss(weights: tuple[jax.Array, ...], x: jax.Array) -> jax.Array:
    *projections, gate, up, down = weights
    width = x.shape[1]
    q, k, v = ((_normed(x) @ each / width).reshape(2, width, -1, _HEAD) for each in projections)
    shares = jax.nn.softmax(jnp.einsum("bshd,bthd->bhst", q, k))
    x = _normed(x + jnp.einsum("bhst,bthd->bshd", shares, v).reshape(x.shape))
    return jnp.mean(jax.nn.log_softmax(x + (jax.nn.silu(x @ gate / width) * (x @ up / width)) @ down / width))


def _normed(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)
