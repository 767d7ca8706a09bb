"""The Python API, the pass registry, and extensions."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax import export

import shardpass
from shardpass import Pass, ShardpassError, pipeline
from shardpass.mlir.source import read
from shardpass.options import Options

PATH = Path(__file__).parent.parent / "testdata" / "sine.mlir"
SINE = PATH.read_text()
MATMUL = """
func.func @main(%a: tensor<8x16xf32>, %b: tensor<16x4xf32>) -> tensor<8x4xf32> {
  %0 = stablehlo.dot_general %a, %b, contracting_dims = [1] x [0]
      : (tensor<8x16xf32>, tensor<16x4xf32>) -> tensor<8x4xf32>
  return %0 : tensor<8x4xf32>
}"""


def python(script, **environment):
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=os.environ | environment)
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_the_result_in_each_of_its_forms():
    result = shardpass.partition(PATH)
    assert "stablehlo.sine %arg0 : tensor<256x256xf32>" in str(result)
    assert str(read(result.bytecode())) == str(result.module) == str(result)
    assert f'loc("{PATH}":4:10)' in result.text(debug_info=True)
    assert (result.num_partitions, result.remarks, result.costs.bytes) == (4, (), 0)
    (argument,), (output,) = result.argument_shardings, result.result_shardings
    assert [dim.tiles for dim in argument.dims] == [dim.tiles for dim in output.dims] == [2, 2]


def test_a_module_is_left_unchanged():
    module = read(SINE)
    before = str(module)
    assert str(shardpass.partition(module)) == str(shardpass.partition(SINE))
    assert str(module) == before


def test_a_module_that_jax_holds_is_left_unchanged():
    module = jax.jit(lambda x: jnp.tanh(x).sum(1)).lower(jnp.zeros((8, 4))).compiler_ir()
    before = str(module)
    assert "tensor<2x4xf32>" in str(shardpass.partition(module, mesh={"x": 4}, argument_specs=[jax.P("x")]))
    assert str(module) == before


def test_threads_agree_with_one_thread():
    def run(size):
        return str(shardpass.partition(MATMUL, mesh={"x": size}, argument_specs={0: (None, "x"), 1: ("x",)}))

    sizes = [2, 3, 4, 8] * 6
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(run, sizes)) == [run(size) for size in sizes]


def test_two_hundred_nested_regions():
    tensor, body = "tensor<8xf32>", "%r0 = stablehlo.sine %a : tensor<8xf32>"
    for level in range(1, 201):
        body = f"""%r{level} = "stablehlo.case"(%i) ({{ {body}
            stablehlo.return %r{level - 1} : {tensor} }}) : (tensor<i32>) -> {tensor}"""
    text = f"func.func @main(%a: {tensor}, %i: tensor<i32>) -> {tensor} {{ {body}\n return %r200 : {tensor} }}"
    result = shardpass.partition(text, mesh={"x": 4}, argument_specs=[("x",)])
    assert "stablehlo.sine %arg0 : tensor<2xf32>" in str(result)


def test_an_exported_polymorphic_function():
    (batch,) = export.symbolic_shape("2*b")
    function = jax.jit(lambda x: jnp.cumsum(x, 0).reshape(-1) + jnp.arange(x.size))
    artifact = export.export(function)(jax.ShapeDtypeStruct((batch, 3), jnp.float32)).mlir_module_serialized
    shardpass.verify(artifact, argument_shapes=[(8, 3)], mesh={"x": 4}, argument_specs=[("x",)])
    with pytest.raises(ShardpassError, match="the argument shapes do not fit the program"):
        shardpass.partition(artifact, argument_shapes=[(7, 3)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimize": 3}, "optimize is one of 0, 1 or 2"),
        ({"form": "spmd"}, "form is one of partition, replica, wrapped or external"),
        ({"memory_budget": "plenty"}, "memory_budget"),
        ({"argument_specs": [("x",)]}, "needs a mesh"),
        ({"mesh": {"x": 2}, "argument_specs": ["x"]}, "is a string"),
        ({"mesh": {"x": 2}, "argument_specs": [(0,)]}, "None, an axis name or a tuple"),
        ({"mesh": {"x": 0}}, "at least 1"),
        ({"argument_shapes": [(8, -1), None]}, "does not fit argument 0"),
    ],
)
def test_bad_options_are_errors(options, message):
    with pytest.raises(ShardpassError, match=message):
        shardpass.partition(MATMUL, **options)


def test_options_choose_the_passes():
    def names(**options):
        return " ".join(stage.name for stage in pipeline.default_passes(Options(**options)))

    solving = "import-shardings simplify spread-shardings unfold-reshapes fuse-ops propagate"
    assert names(optimize=0) == f"{solving} partition"
    assert names(argument_shapes=[], mesh={"x": 2}, form="replica", partition_id=False) == (
        f"refine-shapes shard-arguments {solving} follow-indices choose-layouts restructure partition limit-memory "
        "combine-collectives anchor-collectives remove-partition-id to-replica-form"
    )


def test_every_public_name_exists_and_importing_loads_no_jaxlib():
    assert all(getattr(shardpass, name) for name in shardpass.__all__)
    assert python("import sys, shardpass; print('jaxlib' in sys.modules, 'jax' in sys.modules)") == "False False\n"


def test_each_built_in_pass_is_found_by_its_name_and_has_help():
    for kind in pipeline.available():
        if kind.__module__.startswith("shardpass."):
            assert kind.__module__ == "shardpass.passes." + kind.name.replace("-", "_")
            assert kind.__doc__ and not kind.__doc__.startswith(kind.__name__ + "(")


def test_a_pass_from_python():
    @dataclass(frozen=True)
    class Stamp(Pass, name="test-stamp"):
        """Copy an attribute."""

        key: str

        def run(self, program):
            attributes = program.module.operation.attributes
            attributes[self.key] = attributes["sym_name"]

    assert 'a.b = "jit_sin"' in str(shardpass.run_passes(SINE, [pipeline.create("test-stamp", key="a.b")]))


def test_code_from_outside_may_build_ops_of_upstream_dialects():
    def knows_math(module):
        return module.context.is_registered_operation("math.sin")

    class Probe(Pass, name="test-probe"):
        def run(self, program):
            seen.append(knows_math(program.module))

    seen = []
    for passes in ([Probe()], [pipeline.create("propagate"), Probe()]):
        shardpass.run_passes(SINE, passes)
    assert seen == [True, True]
    assert knows_math(shardpass.run_passes(SINE, [])) and knows_math(shardpass.partition(SINE).module)


def test_an_invalid_result_is_not_handed_on():
    class Vandal(Pass, name="test-vandal"):
        def run(self, program):
            program.module.body.operations[0].regions[0].blocks[0].operations[1].erase()

    with pytest.raises(ShardpassError, match="a pass left an invalid module"):
        shardpass.run_passes(SINE, [Vandal()])


@pytest.mark.parametrize("name", ["propagate", "Upper", "under_score"])
def test_a_taken_or_misspelt_pass_name_is_refused(name):
    with pytest.raises(ValueError, match=name):
        type("Other", (Pass,), {}, name=name)


def test_a_pass_from_an_entry_point(tmp_path):
    (tmp_path / "outside.py").write_text("import shardpass\nclass Outside(shardpass.Pass, name='outside'): ...")
    (metadata := tmp_path / "outside-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: outside\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[shardpass.extensions]\noutside = outside\n")
    script = "from shardpass import pipeline; print(pipeline.lookup('outside').__module__)"
    assert python(script, PYTHONPATH=str(tmp_path)) == "outside\n"


def test_a_complex_constant_outlives_no_module():
    text = """func.func @main() -> tensor<2xcomplex<f32>> {
      %0 = stablehlo.constant dense<[(1.0, 2.0), (3.0, 4.0)]> : tensor<2xcomplex<f32>>
      return %0 : tensor<2xcomplex<f32>>
    }"""
    for _ in range(3):
        assert "(3.000000e+00,4.000000e+00)" in str(shardpass.partition(text))
        gc.collect()


def test_the_checkout_finds_its_passes_whatever_is_installed():
    root = Path(__file__).parent.parent
    script = "import shardpass.passes.propagate as found; print(found.__file__)"
    no_finders = "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in repr(f).lower()]"
    run = subprocess.run([sys.executable, "-c", f"{no_finders}; {script}"], cwd=root, capture_output=True, text=True)
    assert run.stdout.strip() == str(root / "passes" / "propagate.py"), run.stderr
