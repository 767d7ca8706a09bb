"""Recomputation, microbatches and offloading: that they keep the values, and that the peak really falls."""

import functools
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from fuzzing.squeezing import squeezed
from traced import lowered
from train_steps import LAYER_KINDS, attention, batch_norm, lowered_step, mlp, train_step

import shardpass
from shardpass.cli.opt import main
from shardpass.frontend.importer import import_module
from shardpass.graph.ops import WHILE
from shardpass.mlir.source import read
from shardpass.transforms.memory.stretches import stretches_of
from shardpass.tune import fitting, layouts

ROOT = Path(__file__).parents[1]
SPLIT = {"mesh": {"x": 2, "y": 2}, "argument_specs": {"tokens": ("x",), "*[up]": (None, None, "y")}}
BY_BATCH = {"mesh": {"x": 2}, "argument_specs": {"tokens": ("x",), "weights": ("x",)}, "target": "h100"}
ONLY = {
    "recomputed": {"microbatch": False, "offload": False},
    "microbatches": {"recompute": False, "offload": False},
    "offloaded": {"recompute": False, "microbatch": False},
}
NONE = {"recompute": False, "microbatch": False, "offload": False}


def means(result):
    return {each.what.split()[-1] for each in result.explain().economies} - {"accumulated"}


def halved(source, **options):
    budget = shardpass.partition(source, **options | NONE).estimate.peak_bytes * 6 // 10
    return shardpass.partition(source, memory_budget=budget, **options), budget


@pytest.fixture(scope="module")
def scanned():
    return lowered_step(attention, batch=16, length=64)


@pytest.mark.parametrize(
    ("layer", "stacking", "seed"),
    [
        *((name, "scan", 1 + number) for number, name in enumerate(LAYER_KINDS)),
        ("dropout", "unrolled", 1),
        ("branching", "unrolled", 2),
        ("attention", "reversed", 5),
        ("mlp", "checkpointed", 5),
    ],
)
def test_every_economy_at_once_keeps_the_values(layer, stacking, seed):
    source = lowered_step(LAYER_KINDS[layer], stacking)
    result, used = squeezed(source, seed, **SPLIT)
    assert ("microbatches" in used) == (seed % 3 > 0 and layer != "batch_norm")
    assert ("offloaded" in used) == (seed % 2 > 0)
    assert "recomputed" in used
    shardpass.verify(source, result)


def test_the_interpreter_agrees():
    source = lowered_step(mlp, batch=4, length=2)
    result, used = squeezed(source, 1, mesh={"x": 2}, argument_specs={"tokens": ("x",)})
    assert used == {"microbatches", "recomputed", "offloaded"}
    shardpass.verify(source, result, backend="interpreter")


@pytest.mark.parametrize("only", ONLY)
def test_each_alone_meets_a_budget(scanned, only):
    result, budget = halved(scanned, **BY_BATCH, **ONLY[only])
    assert (means(result), result.warnings) == ({only}, ())
    assert result.estimate.peak_bytes <= budget
    shardpass.verify(scanned, result)


def test_with_all_turned_off_there_is_only_the_warning(scanned):
    result, _ = halved(scanned, **BY_BATCH, **NONE)
    assert means(result) == set()
    assert "above the memory budget" in result.warnings[0].message


def test_a_step_that_cannot_be_made_to_fit_still_gets_its_search(monkeypatch):
    source, options = ROOT / "testdata" / "train_fsdp.mlir", {"target": "h100", "memory_budget": 1000}
    postponed, is_beyond = [], layouts._is_beyond_layouts
    monkeypatch.setattr(
        layouts, "_is_beyond_layouts", lambda *given: postponed.append(is_beyond(*given)) or postponed[-1]
    )
    late = shardpass.partition(source, **options | NONE)
    monkeypatch.setattr(layouts, "_is_beyond_layouts", lambda *given: False)
    assert postponed == [True]
    assert str(late) == str(shardpass.partition(source, **options | NONE))


@pytest.mark.parametrize(("kept_share", "is_screened"), [(0.7, False), (1.5, True)])
def test_a_large_step_is_screened_only_if_the_first_guess_misses(monkeypatch, kept_share, is_screened):
    source = lowered_step(attention, "unrolled", batch=16, length=64)
    budget = shardpass.partition(source, **BY_BATCH | NONE).estimate.peak_bytes * 3 // 4
    screens, screen = [], fitting.screen
    monkeypatch.setattr(fitting, "screen", lambda *given: screens.append(1) or screen(*given))
    monkeypatch.setattr(fitting, "LARGE", 0)
    monkeypatch.setattr(fitting, "_PRICE_OF_HALVING", 1)
    monkeypatch.setattr(fitting, "_KEPT_SHARE", kept_share)
    result = shardpass.partition(source, memory_budget=budget, **BY_BATCH)
    assert (bool(screens), result.warnings) == (is_screened, ())
    assert result.estimate.peak_bytes <= budget
    shardpass.verify(source, result)


def test_an_annotated_step_that_fits_is_left_alone(scanned):
    assert str(shardpass.partition(scanned, **BY_BATCH)) == str(shardpass.partition(scanned, **BY_BATCH, **NONE))


def test_a_budget_is_met_without_a_target(scanned):
    options = BY_BATCH | {"target": None}
    budget = shardpass.partition(scanned, **options).costs.peak_memory * 6 // 10
    assert shardpass.partition(scanned, memory_budget=budget, **options).costs.peak_memory <= budget


def test_more_memory_is_used_to_recompute_less():
    source = lowered_step(attention, "unrolled", batch=16, length=64)
    options = BY_BATCH | ONLY["recomputed"]
    whole = shardpass.partition(source, **options).estimate.peak_bytes
    tight, loose = (shardpass.partition(source, memory_budget=int(whole * s), **options) for s in (0.6, 0.9))
    assert tight.estimate.peak_bytes < loose.estimate.peak_bytes < whole
    assert tight.costs.flops >= loose.costs.flops
    assert len(str(tight)) > len(str(loose))


@pytest.mark.parametrize(("width", "may_repeat"), [(1, True), (64, False)])
def test_a_loop_is_not_repeated_if_it_holds_more_than_can_be_freed(width, may_repeat):
    def step(x):
        kept = [jax.lax.fori_loop(0, 4, lambda _, h: jnp.sin(h[:, None] + x[:width]).sum(1), x)]
        for _ in range(31):
            kept.append(jnp.tanh(kept[-1]))
        return functools.reduce(jnp.multiply, kept[::-1])

    body = import_module(read(lowered(step, (64,), x64=False))).functions[0].body
    outer = next(stretches_of(body, lambda value: value.type.bytes))
    assert outer.block is body
    assert any(op.name == WHILE for op in outer.ops) == may_repeat


def test_what_couples_the_batch_or_forbids_regrouping_prevents_microbatches(scanned):
    coupled = lowered_step(batch_norm, batch=16, length=64)
    assert means(halved(coupled, **BY_BATCH, **ONLY["microbatches"])[0]) == set()
    assert means(halved(scanned, **BY_BATCH, **ONLY["microbatches"], reassociate=False)[0]) == set()


def test_an_effect_happens_once_for_each_layer():
    def printing(x, w, key):
        jax.debug.print("{}", w["up"][0, 0], ordered=False)
        return mlp(x, w, key)

    source = lowered_step(printing, "unrolled")
    result, used = squeezed(source, 4, mesh={"x": 2}, argument_specs={"tokens": ("x",)})
    assert "recomputed" in used
    assert str(result).count("python_cpu_callback") == source.count("python_cpu_callback")


def test_an_optimisers_state_goes_to_the_host_as_the_last_resort():
    def step(weights, moments, x):
        slopes = jax.grad(lambda weights: functools.reduce(lambda x, w: jnp.tanh(x @ w), weights, x).sum())(weights)
        moments = [(0.9 * m + g, 0.9 * v + g * g) for (m, v), g in zip(moments, slopes)]
        return [w - m / (v + 1) for w, (m, v) in zip(weights, moments)], moments

    w, x = jax.ShapeDtypeStruct((4096, 4096), "float32"), jax.ShapeDtypeStruct((8, 4096), "float32")
    arguments = [w] * 8, [(w, w)] * 8, x
    options = {"devices": 2, "target": "h100", "donate_argnums": (0, 1), "memory_budget": "700MiB"}
    plan = shardpass.plan(step, *arguments, **options)
    weights, moments, _ = plan.whole.in_shardings
    assert "pinned_host" in [each.memory_kind for each in jax.tree.leaves(moments)]
    assert "pinned_host" not in [each.memory_kind for each in weights]
    assert plan.whole.out_shardings[1] == moments
    with pytest.raises(shardpass.ShardpassError, match="no plan fits"):
        shardpass.plan(step, *arguments, offload=False, **options)


@pytest.mark.parametrize("dialect", ["sdy", "mhlo"])
def test_the_annotated_module_holds_it_all(scanned, dialect):
    options = {"target": "h100", "num_partitions": 2}
    budget = shardpass.plan(scanned, **options, **NONE).estimate.peak_bytes // 8
    plan = shardpass.plan(scanned, memory_budget=budget, **options)
    again = shardpass.partition(plan.text(dialect), memory_budget=budget, **options, **NONE)
    assert again.warnings == ()
    assert again.estimate.seconds == pytest.approx(plan.estimate.seconds, rel=0.05)
    shardpass.verify(scanned, again)


def test_each_economy_is_told_with_its_line():
    step, arguments = train_step(attention, batch=16, length=64)
    options = {"devices": 2, "target": "h100", "donate_argnums": (0, 1)}
    budget = shardpass.plan(step, *arguments, **options, **NONE).estimate.peak_bytes // 8
    plan = shardpass.plan(step, *arguments, memory_budget=budget, **options)
    assert re.search(r"Recomputed: .* less memory\n# +at train_steps.py:\d+", str(plan))
    assert re.search(r"Run in \d+ microbatches", str(plan))
    assert "with the specs alone" in plan.warnings[0].message
    explained = shardpass.analyze(step, *arguments, donate_argnums=(0, 1), memory_budget=budget, **BY_BATCH)
    assert "Recomputed" in str(explained)
    assert "Recomputed" in explained.html()
    assert "recomputed" in {each["what"] for each in json.loads(explained.json())["economies"]}


def test_a_sweep_of_budgets_plots_time_against_memory(scanned, tmp_path, capfd):
    (path := tmp_path / "step.mlir").write_text(scanned)
    flags = ["--target=h100", "--num-partitions=2", "--sweep-memory=1KiB,512KiB,1GiB", f"--report={tmp_path}/a.html"]
    assert main([str(path), *flags]) == 0
    _, none, tight, roomy = capfd.readouterr().out.splitlines()
    assert "no plan fits" in none
    assert "recomputed" in tight
    assert "microbatches" not in roomy
    assert (tmp_path / "a.html").read_text().count("<circle") == 4
