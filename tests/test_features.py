"""Runs the modules that the lit tests only read, and checks what no FileCheck line can.

In those files, `// Not run` excuses a module that XLA's CPU back end cannot run, and `// Same values as the module
above` names the one-device program that a module with per-device code must match.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import shardpass
from shardpass.api import run_passes
from shardpass.passes.choose_layouts import ChooseLayouts
from shardpass.passes.import_shardings import ImportShardings
from shardpass.passes.propagate import Propagate
from shardpass.passes.simplify import Simplify

ROOT = Path(__file__).parent.parent
FILES = [
    "import-shardings/notations",
    "simplify/simplify",
    "propagate/propagate",
    *(f"partition/{name}" for name in ("shardings", "structure", "effects", "manual", "reports")),
]
FRONT_PASSES = [ImportShardings(), Simplify(), Propagate(), ChooseLayouts()]


def modules():
    reference = None
    for file in FILES:
        for text in (ROOT / "lit_tests" / f"{file}.mlir").read_text().split("// -----"):
            reference = reference if "// Same values" in text else text
            name = re.search(r"^module @(\w+)", text, re.M)[1]
            yield pytest.param(text, None if "// Not run" in text else reference, id=name)
    for path in sorted(ROOT.glob("testdata/*.mlir")):
        if path.stat().st_size < 50_000:
            yield pytest.param(path.read_text(), path.read_text(), id=path.stem)


def effects(partitioned):
    """Each effect in order, with whether one device is picked to run it."""
    return re.findall(r"stablehlo\.(if|infeed|outfeed|send|recv|custom_call @\w+)", str(partitioned))


@pytest.mark.parametrize(("source", "reference"), list(modules()))
def test_values_are_right_also_after_printing_any_pass(source, reference):
    direct = shardpass.partition(source)
    resumed = [shardpass.partition(str(run_passes(source, [each]))) for each in FRONT_PASSES]
    for result in {str(each): each for each in (direct, *resumed)}.values():
        assert effects(result) == effects(direct)
        if reference:
            shardpass.verify(reference, result)


CALLBACKS = """
import jax, jax.numpy as jnp, numpy as np
from jax.experimental import io_callback
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
from shardpass.pjrt import partitioning

mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
whole = np.arange(24, dtype=np.float32).reshape(4, 6)

def run(shardy):
    jax.config.update("jax_use_shardy_partitioner", shardy)
    ordered, others = [], []

    def noting(log, name):
        return lambda x: (log.append((name, x.shape, float(x.sum()))), np.asarray(x) + 1)[1]

    def step(i, x):
        jax.debug.callback(noting(others, "print"), x)
        return io_callback(noting(ordered, "loop"), x, x, ordered=True)

    def f(x):
        x = jax.lax.fori_loop(0, 2, step, io_callback(noting(ordered, "first"), x, x, ordered=True))
        x = jax.pure_callback(noting(others, "pure"), x, x)
        each = lambda tile: io_callback(noting(others, "tile"), tile, tile)
        return jax.shard_map(each, mesh=mesh, in_specs=P("x", "y"), out_specs=P("x", "y"), check_vma=False)(x)

    with partitioning():
        compiled = jax.jit(f)
        result = np.asarray(compiled(jax.device_put(whole, NamedSharding(mesh, P("x", "y")))))
    jax.effects_barrier()
    np.testing.assert_array_equal(result, whole + 5)
    assert ordered == [("first", (4, 6), 276), ("loop", (4, 6), 300), ("loop", (4, 6), 324)], ordered
    tiles = [("tile", (2, 3), total) for total in (48, 66, 120, 138)]
    assert sorted(others) == [("print", (4, 6), 300), ("print", (4, 6), 324), ("pure", (4, 6), 348), *tiles], others

run(shardy=True)
run(shardy=False)
"""


def python(code, *arguments, **environment):
    run = subprocess.run(
        [sys.executable, "-c", code, *arguments], env=os.environ | environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_jax_callbacks_run_once_and_in_order():
    python(CALLBACKS, JAX_PLATFORMS="cpu", XLA_FLAGS="--xla_force_host_platform_device_count=4")


def test_the_output_does_not_depend_on_the_hash_seed():
    code = """if True:
        import shardpass, sys
        for file in sys.argv[1:]:
            for text in open(file).read().split("// -----"):
                print(shardpass.partition(text))
    """
    files = [*(ROOT / "lit_tests" / f"{file}.mlir" for file in FILES), ROOT / "testdata" / "train_fsdp.mlir"]
    assert python(code, *files, PYTHONHASHSEED="1") == python(code, *files, PYTHONHASHSEED="2")


VECTOR = "tensor<8xf32>"


def main_of(body, last, more=""):
    split = '{mhlo.sharding = "{devices=[2]<=[2]}"}'
    return f"""module {{ func.func @main(%v0: {VECTOR} {split}, %p: tensor<i1>) -> {VECTOR} {{
        {body}
        return {last} : {VECTOR} }}
        {more} }}"""


def test_locations_survive_on_ops_and_on_the_collectives_that_they_need():
    callee = f"""func.func private @f(%a: {VECTOR}) -> {VECTOR} {{
        %0 = stablehlo.reverse %a, dims = [0] : {VECTOR} loc("model.py":7:1)
        return %0 : {VECTOR} }}"""
    call = f'%v1 = call @f(%v0) {{mhlo.sharding = "{{devices=[2]<=[2]}}"}} : ({VECTOR}) -> {VECTOR} loc("train.py":3:1)'
    module = shardpass.partition(main_of(call, "%v1", callee)).module
    places = {op.operation.name: str(op.location) for op in module.body.operations[0].regions[0].blocks[0]}
    expected = 'loc(callsite("model.py":7:1 at "train.py":3:1))'
    assert places["stablehlo.reverse"] == places["stablehlo.collective_permute"] == expected


def test_calls_that_double_are_refused_before_they_are_inlined():
    def calls(i):
        return "".join(f"%v{j + 1} = call @f{i}(%v{j}) : ({VECTOR}) -> {VECTOR}\n" for j in range(2))

    bodies = [calls(i + 1) + f"return %v2 : {VECTOR}" for i in range(40)] + [f"return %v0 : {VECTOR}"]
    more = "".join(f"func.func private @f{i}(%v0: {VECTOR}) -> {VECTOR} {{ {body} }}" for i, body in enumerate(bodies))
    with pytest.raises(shardpass.ShardpassError, match="more ops than the limit of 2000000"):
        shardpass.partition(main_of(calls(0), "%v2", more))


def nested(kind, depth=200):
    def around(body, i):
        inner = f"{body}\n stablehlo.return %r{i + 1} : {VECTOR}"
        if kind == "loops":
            head = f"stablehlo.while(%v{i + 1} = %v{i}) : {VECTOR} cond {{ stablehlo.return %p : tensor<i1> }}"
            return f"%r{i} = {head} do {{ {inner} }}"
        other = f"stablehlo.return %v0 : {VECTOR}"
        return f'%r{i} = "stablehlo.if"(%p) ({{ {inner} }}, {{ {other} }}) : (tensor<i1>) -> {VECTOR}'

    body = f"%r{depth} = stablehlo.sine %v{depth if kind == 'loops' else 0} : {VECTOR}"
    for i in reversed(range(depth)):
        body = around(body, i)
    return main_of(body, "%r0")


@pytest.mark.parametrize("kind", ["loops", "branches"])
def test_regions_may_nest_deeply(kind):
    result = shardpass.partition(nested(kind))
    assert re.search(r"stablehlo.sine %\w+ : tensor<4xf32>", str(result))
    assert result.costs.collectives == 0


def chain(length):
    return main_of("".join(f"%v{i + 1} = stablehlo.sine %v{i} : {VECTOR}\n" for i in range(length)), f"%v{length}")


def test_a_chain_longer_than_any_recursion_limit():
    assert str(shardpass.partition(chain(40_000))).count(" : tensor<4xf32>\n") == 40_001


def test_an_initial_value_survives_a_move_of_the_split():
    """Twelve shards of three rows make an all_to_all cheapest, after which XLA would drop an init left in the op."""
    source = """sdy.mesh @m = <["x"=12]>
    func.func @main(%init: tensor<ui16>, %a: tensor<3x13xui16> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {}]>})
        -> tensor<13xui16> {
      %0 = stablehlo.reduce(%a init: %init) applies stablehlo.maximum across dimensions = [0]
          {sdy.sharding = #sdy.sharding_per_value<[<@m, [{"x":(6)2, "x":(1)6}]>]>}
          : (tensor<3x13xui16>, tensor<ui16>) -> tensor<13xui16>
      return %0 : tensor<13xui16>
    }"""
    result = shardpass.partition(source)
    assert "all_to_all" in str(result)
    shardpass.verify(source, result)
