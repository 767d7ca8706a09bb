"""The ways to take a plan, and to start from the code that people have."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardpass

ROOT = Path(__file__).parent.parent
ON_16 = {"devices": 16, "target": "h100", "donate_argnums": 0}


def start(script, *arguments):
    environment = {key: value for key, value in os.environ.items() if key != "XLA_FLAGS"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tools"), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, ROOT / script, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def output_of(child):
    try:
        output = child.communicate(timeout=900)[0]
    finally:
        child.kill()
    assert child.returncode == 0, output[-4000:]
    return output


def array(*shape, dtype="bfloat16", **named):
    return jax.ShapeDtypeStruct(shape, dtype, **named)


def language_step(constrain=lambda x: x):
    def loss(params, tokens):
        x = constrain(params["embed"][tokens])
        for layer in params["layers"]:
            with jax.named_scope("mlp"):
                x = x + jax.nn.gelu(x @ layer["up"]) @ layer["down"]
        return jnp.mean(jnp.square((x @ params["embed"].T).astype("float32")))

    def step(params, tokens):
        return jax.tree.map(lambda p, g: p - 0.01 * g, params, jax.grad(loss)(params, tokens))

    return step


def language_arguments(batch=64, layers=3):
    layer = {"up": array(4096, 16384), "down": array(16384, 4096)}
    return {"embed": array(32000, 4096), "layers": [layer] * layers}, array(batch, 2048, dtype="int32")


def estimate_with(shardings, function, *arguments):
    jitted = jax.jit(
        function, in_shardings=shardings.in_shardings, out_shardings=shardings.out_shardings, donate_argnums=0
    )
    return shardpass.analyze(jitted, *arguments, target="h100").estimate


@pytest.fixture(scope="module")
def plan():
    return shardpass.plan(language_step(), *language_arguments(), memory_budget="60GB", **ON_16)


def test_the_jitted_plan_runs_on_plain_jax():
    output_of(start("tests/planned_runs.py"))


def test_the_jitted_plan_runs_in_several_processes():
    with socket.socket() as free:
        free.bind(("localhost", 0))
        port = free.getsockname()[1]
    for child in [start("tests/planned_runs.py", port, number) for number in range(2)]:
        output_of(child)


def test_the_example_trains_within_a_tight_budget():
    assert re.search(r"Recomputed.*the losses match", output_of(start("examples/tight_budget.py")), re.S)


def test_flax_applies_the_rules_as_they_were_priced():
    promised, applied, whole = map(float, re.findall(r"([\d.]+) s\b", output_of(start("examples/flax_axis_rules.py"))))
    assert applied == pytest.approx(promised, rel=0.02)
    assert promised < 1.15 * whole


def test_the_specs_stand_alone_and_the_estimate_is_theirs(plan):
    seconds = estimate_with(plan, language_step(), *language_arguments()).seconds
    assert seconds == pytest.approx(plan.estimate.seconds, rel=0.02)
    assert seconds < 1.1 * plan.whole.estimate.seconds
    assert (plan.warnings, plan.remarks) == ((), ())


def test_axis_rules_give_the_specs_again(plan):
    names = {"embed": ("vocab", "embed"), "layers": [{"up": ("embed", "mlp"), "down": P("mlp", "embed")}] * 3}
    found = plan.axis_rules(names, ("batch", "length"))
    assert dict(found.rules).keys() == {"vocab", "embed", "mlp", "batch", "length"}
    assert found.in_shardings[1] == plan.in_shardings[1]
    assert found.estimate.seconds < 1.05 * plan.estimate.seconds
    with pytest.raises(shardpass.ShardpassError, match="do not have its structure"):
        plan.axis_rules({"other": None})


def test_alike_layers_are_printed_once_and_read_back_whole(plan):
    assert str(plan).count("['up']") == 2
    exec(str(plan), printed := {"P": P})
    assert printed["arguments"]["params['layers'][2]['up']"] == plan.in_shardings[0]["layers"][2]["up"].spec


def test_axes_are_named_for_what_they_split():
    def names(function, *arguments):
        return set(shardpass.plan(function, *arguments, devices=8, target="h100").whole.axes)

    def experts(x, up, down):
        return jnp.einsum("eth,ehd->etd", jnp.tanh(jnp.einsum("etd,edh->eth", x, up)), down)

    def attend(x, w):
        q = x @ w
        return jax.nn.softmax(q @ q.T) @ x

    def mlp(x, up, down):
        return jnp.tanh(x @ up) @ down

    assert names(mlp, array(1 << 20, 256), array(256, 1024), array(1024, 256)) == {"data"}
    assert names(mlp, array(16, 8192), array(8192, 1 << 17), array(1 << 17, 8192)) == {"tensor"}
    assert names(experts, array(8, 512, 4096), array(8, 4096, 16384), array(8, 16384, 4096)) == {"expert"}
    assert names(attend, array(1 << 16, 128), array(128, 128)) == {"context"}


def test_annotations_in_the_way_are_named_and_can_be_ignored():
    mesh = AbstractMesh((16,), ("all",), (AxisType.Auto,))
    step = language_step(lambda x: jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P())))
    arguments, options = language_arguments(256, 1), ON_16 | {"memory_budget": "4.5GiB", "microbatch": False}
    with pytest.raises(
        shardpass.ShardpassError, match=r"The constraint at .*test_plans.py.* whole.* ignore_annotations"
    ):
        shardpass.plan(step, *arguments, **options)
    afresh = shardpass.plan(step, *arguments, ignore_annotations=True, **options)
    assert afresh.whole.estimate.seconds < afresh.as_written.seconds
    assert "As it was written" in str(afresh)


def test_one_call_says_where_the_time_goes(plan):
    jitted = jax.jit(language_step(), in_shardings=plan.in_shardings, donate_argnums=0)
    explanation = shardpass.analyze(jitted, *language_arguments(), target="h100", tokens=64 * 2048)
    text, profile = str(explanation), json.loads(explanation.json())["profile"]
    assert re.search(r"MFU.* tokens", text)
    assert text.index("test_plans.py") < text.index("all_")
    assert "mlp" in text
    assert profile
