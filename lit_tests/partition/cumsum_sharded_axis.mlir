// RUN: shardpass-opt %s | filecheck %s --implicit-check-not=stablehlo.all_ --implicit-check-not=stablehlo.collective_ --implicit-check-not=stablehlo.reduce_scatter
// RUN: shardpass-opt --verify %s -o /dev/null

// Each shard scans its tile, and gathers one total for each row from the others.
// CHECK: stablehlo.reduce_window{{.*}}window_dimensions = array<i64: 1, 64>
// CHECK: stablehlo.all_gather{{.*}}(tensor<2x1xi32>) -> tensor<2x4xi32>
module @jit_cumsum_sharded_axis attributes {mhlo.num_partitions = 8 : i32, mhlo.num_replicas = 1 : i32} {
  sdy.mesh @mesh = <["x"=2, "y"=4]> {stablehlo.mesh = {axes = [{name = "x", size = 2 : i64}, {name = "y", size = 4 : i64}]}}
  func.func public @main(%arg0: tensor<4x256xi32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {"y"}]>}) -> (tensor<4x256xi32> {jax.result_info = "result", sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {"y"}]>}) {
    %0 = call @cumsum(%arg0) : (tensor<4x256xi32>) -> tensor<4x256xi32>
    return %0 : tensor<4x256xi32>
  }
  func.func private @cumsum(%arg0: tensor<4x256xi32>) -> tensor<4x256xi32> {
    %0 = call @cumsum_0(%arg0) : (tensor<4x256xi32>) -> tensor<4x256xi32>
    return %0 : tensor<4x256xi32>
  }
  func.func private @cumsum_0(%arg0: tensor<4x256xi32>) -> tensor<4x256xi32> {
    %c = stablehlo.constant dense<0> : tensor<i32>
    %0 = stablehlo.broadcast_in_dim %c, dims = [] : (tensor<i32>) -> tensor<i32>
    %1 = "stablehlo.reduce_window"(%arg0, %0) <{base_dilations = array<i64: 1, 1>, padding = dense<[[0, 0], [255, 0]]> : tensor<2x2xi64>, window_dilations = array<i64: 1, 1>, window_dimensions = array<i64: 1, 256>, window_strides = array<i64: 1, 1>}> ({
    ^bb0(%arg1: tensor<i32>, %arg2: tensor<i32>):
      %2 = stablehlo.add %arg1, %arg2 : tensor<i32>
      stablehlo.return %2 : tensor<i32>
    }) : (tensor<4x256xi32>, tensor<i32>) -> tensor<4x256xi32>
    return %1 : tensor<4x256xi32>
  }
}
