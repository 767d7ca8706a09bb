"""The forms and the switches, by running them beside the unpartitioned program."""

import numpy as np
import pytest
from jaxlib.mlir import ir

import shardpass
from shardpass.graph.ops import COLLECTIVES
from shardpass.mlir.editing import find


def sdy(mesh, argument, result, shape="8x12", body="stablehlo.reverse %a, dims = [0]"):
    tensor = f"tensor<{shape}xf32>"
    return f"""
    sdy.mesh @m = <{mesh}>
    func.func @main(%a: {tensor} {{sdy.sharding = #sdy.sharding<@m, {argument}>}})
        -> ({tensor} {{sdy.sharding = #sdy.sharding<@m, {result}>}}) {{
      %r = {body} : {tensor}
      return %r : {tensor}
    }}"""


def hlo(count, argument, result):
    return f"""
    module attributes {{mhlo.num_partitions = {count} : i32}} {{
      func.func @main(%a: tensor<6x12xf32> {{mhlo.sharding = "{argument}"}})
          -> (tensor<6x12xf32> {{mhlo.sharding = "{result}"}}) {{
        %r = stablehlo.negate %a : tensor<6x12xf32>
        return %r : tensor<6x12xf32>
      }}
    }}"""


SQUARE, OBLONG = '["x"=2, "y"=2]', '["x"=2, "y"=4]'
# Each of these would be cheapest with a collective over both axes, or needs the device's id.
ON_ONE_MESH = {
    "gather": sdy(OBLONG, '[{"x", "y"}, {}]', "[{}, {}]"),
    "slice": sdy(OBLONG, "[{}, {}]", '[{"y", "x"}, {}]'),
    "exchange": sdy(OBLONG, '[{"x", "y"}, {}]', '[{}, {"x", "y"}]', "8x16", "stablehlo.negate %a"),
    "sum": sdy(OBLONG, '[{}, {}], unreduced={"x", "y"}', "[{}, {}]", body="stablehlo.negate %a"),
    "scatter": sdy(OBLONG, '[{}, {}], unreduced={"x", "y"}', '[{"x", "y"}, {}]', body="stablehlo.negate %a"),
    "uneven": sdy(OBLONG, '[{"x", "y"}, {}]', '[{"x"}, {"y"}]', "11x7"),
}
PENDING = "{{devices=[2,1,2]{} last_tile_dims={{unreduced}}}}"
PROGRAMS = {
    **{name: ON_ONE_MESH[name] for name in ("slice", "uneven")},
    "more tiles than rows": sdy(OBLONG, "[{}, {}]", '[{"y"}, {"x"}]', "2x4"),
    "unreduced": sdy(SQUARE, '[{"x"}, {}], unreduced={"y"}', '[{}, {"x"}], unreduced={"y"}'),
    "sub-axes": sdy(OBLONG, '[{"y":(1)2}, {"x"}]', '[{"x"}, {"y":(2)2}]'),
    "permuted": sdy(f"{SQUARE}, device_ids=[2, 0, 3, 1]", '[{"x"}, {}]', '[{"y"}, {"x"}]'),
    "two orders": hlo(4, "{devices=[2,2]0,1,3,2}", "{devices=[1,4]2,1,0,3}"),
    "unreduced in its own order": hlo(4, "{devices=[2,2]<=[4]}", PENDING.format("3,0,1,2")),
    "unreduced over all": hlo(4, "{unreduced}", PENDING.format("3,0,1,2")),
    "no @main": ON_ONE_MESH["uneven"].replace("@main", "@forward"),
    "two grids": hlo(6, "{devices=[2,3]<=[6]}", "{devices=[3,1,2]<=[6] last_tile_dim_replicate}"),
    "from one device": hlo(4, "{maximal device=2}", "{devices=[2,2]<=[4]}"),
    "to one device": hlo(4, "{devices=[2,2]<=[4]}", "{maximal device=3}"),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize(
    ("form", "partition_id"), [("replica", True), ("wrapped", True), ("partition", False), ("wrapped", False)]
)
def test_form(name, form, partition_id):
    result = shardpass.partition(PROGRAMS[name], form=form, partition_id=partition_id)
    assert str(result).count("sdy.manual_computation") == (form == "wrapped")
    assert (partition_id and form != "replica") or "partition_id" not in str(result)
    shardpass.verify(PROGRAMS[name], result)


# The arguments fit no one mesh, so wrapping adds a permute and a gather. With several replicas, jaxlib's client
# runs a wrapped program only if no result is tiled.
REPLICATED_TWICE = """
module attributes {mhlo.num_partitions = 4 : i32, mhlo.num_replicas = 2 : i32} {
  func.func @main(%a: tensor<8x4xf32> {mhlo.sharding = "{devices=[2,2]0,1,3,2}"},
                  %b: tensor<8x4xf32> {mhlo.sharding = "{devices=[1,4]2,1,0,3}"})
      -> (tensor<8x4xf32> {mhlo.sharding = "{maximal device=1}"}) {
    %r = stablehlo.subtract %a, %b : tensor<8x4xf32>
    return %r : tensor<8x4xf32>
  }
}"""


@pytest.mark.parametrize(("form", "partition_id"), [("wrapped", True), ("partition", False), ("wrapped", False)])
def test_form_with_two_replicas(form, partition_id):
    shardpass.verify(REPLICATED_TWICE, shardpass.partition(REPLICATED_TWICE, form=form, partition_id=partition_id))


@pytest.mark.parametrize("name", ["two orders", "two grids", "from one device"])
def test_partition_id_is_removed_with_two_replicas(name):
    source = PROGRAMS[name].replace(": i32}", ": i32, mhlo.num_replicas = 2 : i32}")
    shardpass.verify(source, shardpass.partition(source, partition_id=False))


def test_replica_id_is_removed_too():
    body = """%id = stablehlo.replica_id : tensor<ui32>
        %scalar = stablehlo.convert %id : (tensor<ui32>) -> tensor<f32>
        %all = stablehlo.broadcast_in_dim %scalar, dims = [] : (tensor<f32>) -> tensor<6x12xf32>
        %r = stablehlo.add %a, %all"""
    source = hlo(2, "{replicated}", "{devices=[2,1]<=[2]}").replace("%r = stablehlo.negate %a", body)
    source = source.replace(": i32}", ": i32, mhlo.num_replicas = 3 : i32}")
    result = shardpass.partition(source, partition_id=False)
    assert not find(result.module.operation, {"stablehlo.replica_id", "stablehlo.partition_id"})
    shardpass.verify(source, result)


@pytest.mark.parametrize("name", ON_ONE_MESH)
def test_one_collective_for_each_axis(name):
    result = shardpass.partition(ON_ONE_MESH[name], per_axis_collectives=True, partition_id=False)
    devices = np.arange(8).reshape(2, 4)
    collectives = find(result.module.operation, COLLECTIVES)
    assert collectives and "partition_id" not in str(result)
    for op in collectives:
        if "replica_groups" in op.attributes:
            groups = np.asarray(ir.DenseElementsAttr(op.attributes["replica_groups"])).tolist()
            assert groups in (devices.tolist(), devices.T.tolist()), op
    shardpass.verify(ON_ONE_MESH[name], result)


@pytest.mark.parametrize(
    "source",
    [
        hlo(4, PENDING.format("0,1,2,3"), PENDING.format("3,0,1,2")),
        sdy(SQUARE, "[{}, {}]", '[{"x"}, {}], unreduced={"y"}', "5x4"),
    ],
    ids=["two device orders", "uneven"],
)
def test_pending_sums_that_cannot_be_wrapped(source):
    with pytest.raises(shardpass.ShardpassError, match="must split evenly, on one mesh"):
        shardpass.partition(source, form="wrapped")


def test_arguments_without_elements_are_wrapped():
    shardpass.verify(
        """func.func @main(%a: tensor<0xf32>, %b: tensor<0xf32>) -> tensor<2xf32> {
          %both = stablehlo.concatenate %a, %b, dim = 0 : (tensor<0xf32>, tensor<0xf32>) -> tensor<0xf32>
          %one = stablehlo.constant dense<1.0> : tensor<f32>
          %sum = stablehlo.reduce(%both init: %one) applies stablehlo.add across dimensions = [0]
              : (tensor<0xf32>, tensor<f32>) -> tensor<f32>
          %r = stablehlo.broadcast_in_dim %sum, dims = [] : (tensor<f32>) -> tensor<2xf32>
          return %r : tensor<2xf32>
        }""",
        form="wrapped",
        num_partitions=3,
    )


def test_every_entry_point_is_wrapped():
    second = ON_ONE_MESH["gather"].partition(">\n")[2].replace("@main", "@second")
    wrapped = str(shardpass.partition(ON_ONE_MESH["slice"] + second, form="wrapped"))
    assert wrapped.count("sdy.manual_computation") == 2
    assert "@second(%arg0: tensor<8x12xf32>" in wrapped and "output_sharding" not in wrapped


def test_a_printed_module_can_be_wrapped():
    source = PROGRAMS["permuted"]
    wrapped = shardpass.run_passes(str(shardpass.partition(source)), [shardpass.pipeline.create("to-wrapped-form")])
    shardpass.verify(source, wrapped)
