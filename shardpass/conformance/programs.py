"""Whole programs, which are exact on small whole numbers, in any order of sums. Only for the child process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from shardpass import jax_compat
from shardpass.conformance.probe import Data

_ROWS, _COLUMNS, _TILES, _WHOLE = (("x", "y"), None), (None, ("x", "y")), ("x", "y"), ()

Spec = tuple[Any, ...]


def _train_step(x: Any, up: Any, down: Any) -> Any:
    return jax.grad(lambda up: jnp.sum(jnp.sign(jnp.clip(x @ up, 0, 2)) * (x @ up) @ down))(up)


def _stencil(u: Any) -> Any:
    return jax.lax.fori_loop(0, 3, lambda _, u: jnp.roll(u, 1, 0) - jnp.pad(u, ((0, 0), (0, 1)))[:, 1:], u)


def _embedding(table: Any, x: Any) -> Any:
    tokens = (x[:, 0] + 3 * x[:, 1]).astype("int32") % len(table)
    return jnp.zeros_like(table).at[tokens].add(table[tokens])


def _uneven(x: Any) -> Any:
    return jnp.concatenate([x[3:][::-1], x[:3] + x[1:].sum()])


def _best(x: Any) -> Any:
    return jnp.concatenate([jnp.argmax(x, 1)[:, None], jax.lax.top_k(x, 2)[1]], 1)


def _extrema(x: Any) -> Any:
    return jnp.stack([x.max(1), x.min(1)], 1)


# By name: the function, the specs of its arguments, that of its result, and its data.
_PROGRAMS: dict[str, tuple[Callable[..., Any], list[Spec], Spec, Data]] = {
    "product": (jnp.matmul, [_TILES, ("y", None)], _TILES, "small"),
    "train-step": (_train_step, [("x", None), _TILES, ("y", "x")], _TILES, "small"),
    "transpose": (jnp.transpose, [_TILES], _TILES, "bits"),
    "rows-to-columns": (jnp.copy, [_ROWS], _COLUMNS, "bits"),
    "stencil": (_stencil, [_TILES], _TILES, "small"),
    "embedding": (_embedding, [_ROWS, ("x", None)], _ROWS, "small"),
    "uneven": (_uneven, [_ROWS], _ROWS, "small"),
    "running-sum": (jnp.cumsum, [_ROWS], (("x", "y"),), "small"),
    "sort": (jnp.sort, [_COLUMNS], _COLUMNS, "small"),
    "argmax-and-top-k": (_best, [_TILES], ("x", None), "small"),
    "extrema-of-nan": (_extrema, [_COLUMNS], _WHOLE, "nans"),
}


def programs(devices: int, *, announce: Callable[[str], None]) -> list[tuple[str, str, Data]]:
    """The name, the module and the data of each."""
    # JAX must not take the devices of a plugin that is installed.
    jax.config.update("jax_platforms", "cpu")  # type: ignore[no-untyped-call]
    rows = next(size for size in range(2, devices + 1) if devices % size == 0)
    mesh = AbstractMesh((rows, devices // rows), ("x", "y"), (AxisType.Auto,) * 2)
    square = jax.ShapeDtypeStruct((2 * devices, 2 * devices), "float32")  # type: ignore[no-untyped-call]
    found = []
    for name, (function, arguments, result, data) in _PROGRAMS.items():
        *given, made = (NamedSharding(mesh, jax.P(*spec)) for spec in (*arguments, result))  # type: ignore[no-untyped-call]
        traced = jax.jit(function, in_shardings=given, out_shardings=made).trace(*[square] * len(given))
        found.append((name, jax_compat.lower(traced, "cpu", with_callbacks=False).as_text(), data))
    return found
