"""What a back end receives is within the StableHLO version that it reads."""

import re

import pytest
from jaxlib.mlir import ir
from test_forms import SQUARE, sdy
from test_step import options_for

import shardpass
from shardpass.mlir.source import read
from shardpass.pjrt import prepare

ROWS = '[{"x"}, {}]'
BATCHED_GATHER = """
  %i = stablehlo.iota dim = 0 : tensor<8x12x1xi32>
  %r = "stablehlo.gather"(%a, %i) {slice_sizes = array<i64: 1, 1>, dimension_numbers = #stablehlo.gather<
      collapsed_slice_dims = [1], operand_batching_dims = [0], start_indices_batching_dims = [0],
      start_index_map = [1], index_vector_dim = 2>} : (tensor<8x12xf32>, tensor<8x12x1xi32>) -> tensor<8x12xf32>"""


def program(body):
    placeholder = "%r = BODY : tensor<8x12xf32>"
    return sdy(SQUARE, ROWS, ROWS, body="BODY").replace(placeholder, body)


TAN = program("%r = stablehlo.tan %a : tensor<8x12xf32>")
ERF = program("%r = chlo.erf %a : tensor<8x12xf32> -> tensor<8x12xf32>")


def written(source, version, **options):
    artifact = prepare(source.encode(), options_for(4), stablehlo_version=version, **options).program
    assert f"StableHLO_v{version}\0".encode() in artifact[:40]
    return read(artifact)


@pytest.mark.parametrize(
    ("source", "version", "word", "kept"),
    [
        (TAN, "0.9.0", "stablehlo.tan", False),
        (TAN, "1.4.0", "stablehlo.tan", True),
        (program(BATCHED_GATHER), "1.0.0", "operand_batching_dims", False),
        (program(BATCHED_GATHER), "1.1.0", "operand_batching_dims", True),
        (ERF, "0.9.0", "composite", False),
        (ERF, "1.10.0", 'composite "chlo.erf"', True),
        (ERF, "1.13.3", 'composite "chlo.erf"', True),
    ],
    ids=lambda value: value if len(str(value)) < 30 else "",
)
def test_only_what_is_too_new_is_expanded(source, version, word, kept):
    module = written(source, version)
    assert (word in str(module)) == kept
    assert not re.search(r"[ #](chlo|shape|sdy)\.", str(module))
    whole = shardpass.partition(source).module.operation
    for key in ("mhlo.spmd_parameters_shardings", "mhlo.spmd_output_sharding"):  # an artifact cannot carry these
        assert key not in module.operation.attributes
        module.operation.attributes[key] = ir.Attribute.parse(str(whole.attributes[key]), module.context)
    shardpass.verify(source, module)


@pytest.mark.parametrize(
    ("source", "form", "name"),
    [
        (TAN, "wrapped", "sdy.mesh"),
        (program('%r = "vendor.op"(%a) : (tensor<8x12xf32>) -> tensor<8x12xf32>'), "partition", "vendor.op"),
    ],
    ids=["sdy", "vendor"],
)
def test_other_dialects_need_a_reader_of_mixed_artifacts(source, form, name):
    assert name in str(written(source, "1.11.0", form=form))
    with pytest.raises(shardpass.ShardpassError, match=rf"<input>:\d+:\d+: error: .* 1.10.0: {name} needs 1.11.0"):
        written(source, "1.10.0", form=form)


def test_chlo_is_lowered_beside_a_dialect_that_xla_refuses():
    source = ERF.replace(
        "%r = chlo.erf %a", '%v = "vendor.op"(%a) : (tensor<8x12xf32>) -> tensor<8x12xf32>\n%r = chlo.erf %v'
    )
    text = str(written(source, "1.13.3"))
    assert "vendor.op" in text and "chlo." not in text
