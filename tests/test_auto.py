"""Automatic plans: that they are right, fit and keep what the user said, and the forms in which one can keep them."""

import contextlib
import json
import math
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import optimality
import pytest
from fuzzing.examination import Examiner
from fuzzing.generation import MACHINES, generate, planned
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from workloads import cache
from workloads.bare import without_annotations

import shardpass
from shardpass.cli.opt import main

QUICK_NETWORK = MACHINES["quick_network"]


def step(params, x):
    def loss(params):
        h = x
        for layer in params:
            h = h + jnp.tanh(h @ layer["up"]) @ layer["down"]
        return jnp.mean(h.astype(jnp.float32) ** 2)

    return jax.tree.map(lambda weight, slope: weight - 0.1 * slope, params, jax.grad(loss)(params))


def arguments(rows, width, dtype=jnp.bfloat16):
    up, down, x = (
        jax.ShapeDtypeStruct(each, dtype) for each in ((width, 4 * width), (4 * width, width), (rows, width))
    )
    return [{"up": up, "down": down}] * 2, x


def lowered(*shape):
    return jax.jit(step, donate_argnums=0).lower(*arguments(*shape)).as_text(debug_info=True)


def tiles(sharding):
    return [dim.tiles for dim in sharding.dims]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    (path := tmp_path_factory.mktemp("auto") / "step.mlir").write_text(lowered(8192, 8192))
    return path


@pytest.mark.parametrize(
    "name",
    ["train_scan_remat", "decode_split_heads", "mixture_of_experts", "spatial_convolutions", "heat_stencil"],
)
def test_a_stripped_workload_is_split_to_fit_and_keeps_its_values(name, tmp_path):
    source = without_annotations(*cache.modules([f"{name}.sdy"]))
    whole = shardpass.partition(source, target="h100").estimate.peak_bytes
    (small := tmp_path / "small.toml").write_text(f'version = 1\nextends = "h100"\nmemory.bytes = {whole * 2 // 3}')
    result = shardpass.partition(source, target=small, auto=True)
    assert result.estimate.fits
    shardpass.verify(source, result)


def test_random_programs_are_split_and_keep_their_values():
    cases = [planned(generate(seed)) for seed in range(20)]
    with contextlib.closing(Examiner()) as examine:
        assert [examine(case) for case in cases] == [None] * len(cases)
    results = [shardpass.partition(case.source, **case.options) for case in cases if case.seed % 3]
    split = [any(max(tiles(each), default=1) > 1 for each in result.argument_shardings) for result in results]
    assert 2 * sum(split) > len(split)


def test_the_plan_is_near_the_best_of_all():
    ratios = [optimality.compare_plans(seed, ops=2) for seed in range(4)]
    assert max(ratios) < 1.1


def test_an_operand_is_stored_whole_where_that_saves_every_collective():
    def product(x, w):
        return x.T @ w

    x, w = (jax.ShapeDtypeStruct((32768, size), jnp.float32) for size in (512, 4096))
    made = shardpass.partition(jax.jit(product).lower(x, w).as_text(), auto=True, target="h100", mesh={"x": 2, "y": 2})
    assert made.costs.collectives == 0
    assert tiles(made.result_shardings[0]) == [1, 4]


def test_the_shapes_decide_between_splitting_rows_and_splitting_weights():
    def weights_and_rows(*shape):
        *weights, x = shardpass.partition(
            lowered(*shape), target="h100", auto=True, num_partitions=8
        ).argument_shardings
        return math.prod(tiles(weights[0])), tiles(x)[0]

    assert weights_and_rows(1 << 20, 256)[1] == 8
    assert weights_and_rows(64, 16384) == (8, 1)


def test_a_step_feeds_itself(large):
    for options in ({"auto": True}, {"mesh": {"x": 2, "y": 8}, "argument_specs": {"x": ("x", "y")}}):
        result = shardpass.partition(large, target="h100", num_partitions=16, **options)
        assert result.result_shardings == result.argument_shardings[:4]


def test_annotations_and_the_mesh_hold(large):
    options = {"mesh": {"hosts": 2, "cards": 8}, "argument_specs": {"*[up]": ("hosts", None)}}
    result = shardpass.partition(large, target="h100", auto=True, **options)
    assert [tiles(result.argument_shardings[i]) for i in (1, 3)] == [[2, 1], [2, 1]]
    assert shardpass.plan(large, target="h100", **options).axes == options["mesh"]
    assert result.estimate.seconds < shardpass.partition(large, target="h100", **options).estimate.seconds


def test_where_nothing_fits_the_error_says_what_would(large):
    with pytest.raises(shardpass.ShardpassError, match=r"no plan fits 2 devices.* more than .* largest value") as error:
        shardpass.partition(large, target="h100", auto=True, num_partitions=2, memory_budget=10**9)
    enough = int(re.search(r"A plan for (\d+) devices fits", error.value.message)[1])
    result = shardpass.partition(large, target="h100", auto=True, num_partitions=enough, memory_budget=10**9)
    assert result.estimate.peak_bytes <= 10**9


def test_the_plan_does_not_depend_on_the_hash_seed(large):
    command = [sys.executable, "-m", "shardpass.cli.opt", large, "--target=h100", "--auto", "--num-partitions=16"]
    printed = {subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"}
    assert len(printed) == 1


@pytest.mark.parametrize("dialect", ["sdy", "mhlo"])
def test_a_printed_plan_gives_the_same_step(dialect):
    source, options = lowered(16, 8, jnp.float32), {"target": QUICK_NETWORK, "num_partitions": 4}
    annotated = shardpass.plan(source, **options).text(dialect)
    assert ("mhlo.sharding" in annotated, "sdy.sharding" in annotated) == (dialect == "mhlo", dialect == "sdy")
    kept, direct = shardpass.partition(annotated, **options), shardpass.partition(source, auto=True, **options)
    assert kept.estimate.seconds == pytest.approx(direct.estimate.seconds, rel=0.02)
    shardpass.verify(source, kept)


def test_a_function_gets_a_mesh_and_pytrees_for_jit():
    abstract = arguments(8192, 8192)
    plan = shardpass.plan(step, *abstract, devices=16, target="h100", donate_argnums=0)
    assert plan.mesh.size == 16
    assert jax.tree.structure(plan.in_shardings) == jax.tree.structure(abstract)
    assert plan.out_shardings == plan.in_shardings[0]
    jitted = jax.jit(step, in_shardings=plan.in_shardings, out_shardings=plan.out_shardings, donate_argnums=0)
    annotated = jitted.trace(*abstract).lower(lowering_platforms=("cpu",)).as_text()
    assert shardpass.partition(annotated, target="h100").estimate.seconds <= 1.02 * plan.estimate.seconds

    printed = {"P": PartitionSpec}
    exec(str(plan), printed)
    assert printed["mesh"] == dict(plan.mesh.shape)
    assert printed["arguments"]["params[1]['up']"] == plan.in_shardings[0][1]["up"].spec


def test_a_sharding_on_an_abstract_argument_holds():
    params, x = arguments(8192, 8192)
    by_columns = NamedSharding(AbstractMesh((2, 8), ("a", "b")), PartitionSpec(None, "b"))
    plan = shardpass.plan(step, params, jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=by_columns), target="h100")
    assert plan.in_shardings[1] == by_columns


def test_advice_prices_a_change_that_gains(large):
    options = {"target": "h100", "mesh": {"x": 2, "y": 8}}
    whole = {"params*": (None, None), "x": (("x", "y"), None)}
    explanation = shardpass.partition(large, argument_specs=whole, **options).explain(advise=True)
    assert re.search(r"As written, a step takes [12]\.\d\d times as long", str(explanation))
    assert re.search(r"Split params\[0\]\['\w+'\] and 1 alike as \[.*\], not \[_, _\]: .* less", str(explanation))
    assert 'id="plans"' in explanation.html()
    written, *others = json.loads(explanation.json())["advice"]["plans"]
    assert min(each["seconds"] for each in others) < written["seconds"]


def test_the_planners_own_hints_are_not_judged_as_constraints(large):
    text = str(shardpass.partition(large, target="h100", auto=True, num_partitions=16).explain())
    assert "chosen" in text
    assert not re.search("Necessary|go away", text)


def test_a_sweep_has_a_row_and_a_point_for_each_count(large, tmp_path, capfd):
    flags = ["--target=h100", "--memory-budget=2GB", "--sweep=1,8,16", f"--report={tmp_path / 'sweep.html'}"]
    assert main([str(large), *flags]) == 0
    _, one, eight, sixteen = (row.split() for row in capfd.readouterr().out.splitlines())
    assert "no plan fits" in " ".join(one)
    assert float(sixteen[1]) < float(eight[1])
    assert (tmp_path / "sweep.html").read_text().count("<circle") == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"auto": True}, "auto needs a target"),
        ({"mesh": {"x": 2}, "argument_specs": {"wo": ("x",)}}, r"no argument's name matches wo; the names are params"),
    ],
)
def test_a_wrong_call_is_explained(large, options, message):
    with pytest.raises(shardpass.ShardpassError, match=message):
        shardpass.partition(large, **options)
