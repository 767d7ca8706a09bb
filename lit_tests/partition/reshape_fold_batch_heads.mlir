// RUN: shardpass-opt %s | filecheck %s --implicit-check-not=stablehlo.all_ --implicit-check-not=stablehlo.collective_ --implicit-check-not=stablehlo.reduce_scatter
// RUN: shardpass-opt --verify %s -o /dev/null

// Batch and split heads are folded into one dimension around a product; nothing travels.
// CHECK-LABEL: @main(%arg0: tensor<3x2x4x6xf32>
// CHECK-NEXT: stablehlo.dot_general %arg0, %arg1, batching_dims = [0, 1] x [0, 1]
module @jit_reshape_fold_batch_heads attributes {mhlo.num_partitions = 4 : i32, mhlo.num_replicas = 1 : i32} {
  sdy.mesh @mesh = <["x"=4]> {stablehlo.mesh = {axes = [{name = "x", size = 4 : i64}]}}
  func.func public @main(%arg0: tensor<3x8x4x6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"x"}, {}, {}]>}, %arg1: tensor<3x8x4x6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"x"}, {}, {}]>}) -> (tensor<3x8x4x4xf32> {jax.result_info = "result", sdy.sharding = #sdy.sharding<@mesh, [{}, {"x"}, {}, {}]>}) {
    %0 = stablehlo.reshape %arg0 : (tensor<3x8x4x6xf32>) -> tensor<24x4x6xf32>
    %1 = stablehlo.reshape %arg1 : (tensor<3x8x4x6xf32>) -> tensor<24x4x6xf32>
    %2 = stablehlo.dot_general %0, %1, batching_dims = [0] x [0], contracting_dims = [2] x [2], precision = [DEFAULT, DEFAULT] : (tensor<24x4x6xf32>, tensor<24x4x6xf32>) -> tensor<24x4x4xf32>
    %3 = stablehlo.reshape %2 : (tensor<24x4x4xf32>) -> tensor<3x8x4x4xf32>
    return %3 : tensor<3x8x4x4xf32>
  }
}
