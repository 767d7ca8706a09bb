"""Loops along a split dimension, alike jobs, and work on rows that one device owns."""

import types

import jax
import jax.numpy as jnp
import pytest
from fuzzing.generation import generate
from jax import lax
from traced import ints, lowered, randomly_sharded, sharded

import shardpass
from shardpass.cli.opt import main
from shardpass.options import Options
from shardpass.pipeline import Phase, default_passes
from shardpass.transforms.logical import dealing, ownership
from shardpass.tune import restructuring
from shardpass.tune.choosing import choose

SEEDS = 70


def recurrence(xs, w, reverse=False):
    return lax.scan(lambda h, x: (jnp.tanh(h @ w / 8 + x),) * 2, jnp.ones(xs.shape[1:]), xs, reverse=reverse)


def tiled_loss(x, w):
    def step(totals, tile):
        return (totals[0] + jnp.tanh(tile @ w / 8).sum(), jnp.maximum(totals[1], tile.max())), None

    return lax.scan(step, (1.0, -9.0), x.reshape(-1, 8, x.shape[-1]))[0]


def windows(x, w):
    def step(i, y):
        return lax.dynamic_update_slice_in_dim(y, lax.dynamic_slice_in_dim(x, i * 3, 3) @ w, i * 3, 0)

    return lax.fori_loop(0, len(x) // 3, step, jnp.zeros_like(x))


def orthogonalised(x):
    def step(_, x):
        return 1.5 * x - 0.5 * (x @ x.T) @ x

    return step(0, lax.fori_loop(0, 2, step, x / (jnp.linalg.norm(x) + 1)))


def optimiser(rate, *leaves):
    norm = 1 + sum((leaf**2).mean() for leaf in leaves)
    updates = [orthogonalised(leaf / norm) * rate for leaf in leaves]
    return [update / (1 + sum(abs(each).sum() for each in updates)) for update in updates]


def paged(keys, values, table, q):
    pages = (table + jnp.arange(table.size).reshape(table.shape) * 5) % len(keys)
    k, v = (each[pages].reshape(len(q), -1, q.shape[-1]) for each in (keys, values))
    return jnp.einsum("bt,btd->bd", jax.nn.softmax(jnp.einsum("bd,btd->bt", q, k) / 8), v)


def experts(x, choice, up, down):
    choice = (choice + jnp.arange(len(x)) * 3) % len(up)
    order = jnp.argsort(choice)
    sizes = jnp.bincount(choice, length=len(up)).astype("int32")
    return lax.ragged_dot(jnp.maximum(lax.ragged_dot(x[order], up, sizes), 0), down, sizes)[jnp.argsort(order)]


def rnn_gradient(xs, w):
    return jax.grad(lambda xs, w: recurrence(xs, w)[1].sum(), (0, 1))(xs, w)


STATE, WEIGHT, LEAF, TOKENS = 2 * 16 * 4, 16 * 16 * 4, 16 * 32 * 4, 32 * 8 * 4
EXPERTS = [(32, 8), ints(32), (7, 8, 64), (7, 64, 8)]
# The function, its arguments, which of those and of its results are split along their first dimension, and the most
# bytes on four devices.
PROGRAMS = {
    "recurrence": (lambda xs, w: recurrence(xs, w)[1], [(32, 2, 16), (16, 16)], "x_x", 3 * STATE),
    "uneven recurrence": (recurrence, [(29, 2, 16), (16, 16)], "x__x", 6 * STATE),
    "backwards": (lambda xs, w: recurrence(xs, w, True), [(29, 2, 16), (16, 16)], "x__x", 6 * STATE),
    "its gradient": (rnn_gradient, [(30, 2, 16), (16, 16)], "x_x_", 6 * STATE + 1.5 * WEIGHT),
    "tiled loss": (tiled_loss, [(64, 16), (16, 16)], "x___", 24),
    "windows": (windows, [(36, 16), (16, 16)], "x_x", 0),
    "four jobs": (optimiser, [(), *[(16, 32)] * 4], "_" + "x" * 8, 1.5 * LEAF + 100),
    "uneven jobs": (optimiser, [(), *[(15, 32)] * 8], "_" + "x" * 16, 3 * LEAF + 200),
    "pages": (paged, [(13, 16, 8), (13, 16, 8), ints(3, 4), (3, 8)], "xx___", 1.5 * (3 * 8 + 6) * 4),
    "experts": (experts, EXPERTS, "xxxxx", 1.5 * TOKENS + 200),
}


def by_first_dimension(text, splits):
    head = text[text.index("@main") :].partition("\n")[0]
    ranks = [each.partition(">")[0].count("x") for each in head.split("tensor<")[1:]]
    specs = [[split.strip("_"), *[""] * rank][:rank] for split, rank in zip(splits, ranks, strict=True)]
    return sharded(text, {"x": 4}, specs)


def for_tpu(function, *types):
    """There `ragged_dot` is one op."""
    return lowered(function, *types, x64=False, platform="tpu")


def program(name):
    function, types, splits, _ = PROGRAMS[name]
    return by_first_dimension(for_tpu(function, *types), splits)


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_moves_what_an_expert_would(name):
    partitioned = shardpass.partition(text := program(name))
    assert partitioned.costs.bytes <= PROGRAMS[name][-1]
    shardpass.verify(text, partitioned)


@pytest.mark.parametrize("name", ["its gradient", "tiled loss", "four jobs", "pages", "experts"])
def test_results_are_right_under_random_shardings(name):
    function, types, *_ = PROGRAMS[name]
    shardpass.verify(randomly_sharded(for_tpu(function, *types), name))


@pytest.mark.parametrize("name", ["tiled loss", "four jobs", "pages"])
def test_a_restructured_program_is_printed_explained_and_timed(name, tmp_path):
    (path := tmp_path / "in.mlir").write_text(program(name))
    printed = tmp_path / "out.mlir"
    assert main([str(path), "--choose-layouts", "--restructure", "-o", str(printed)]) == 0
    shardpass.verify(path, shardpass.partition(printed))
    assert str(shardpass.partition(path).explain())
    shardpass.verify(path, target="h100")


@pytest.mark.parametrize("family", ["strided_loop", "alike_jobs", "owned_rows", "chunked_map", "independent_items"])
def test_random_variants_are_right_even_where_they_do_not_pay(family, monkeypatch):
    eager = types.SimpleNamespace(prefers=lambda *_: True)
    monkeypatch.setattr(restructuring, "_LEAST_GAIN", -1e9)
    monkeypatch.setattr(restructuring, "choose", lambda current, proposals, _: choose(current, proposals, eager))
    for each in (dealing, ownership):
        monkeypatch.setattr(each, "_PROMISE", 1e-9)
    changed = 0
    for case in (generate(seed, [family]) for seed in range(SEEDS)):
        if "GlobalToLocal" in str(shardpass.run_passes(case.source, default_passes(Options(), last=Phase.SEARCH))):
            shardpass.verify(case.source)
            changed += 1
    assert changed
