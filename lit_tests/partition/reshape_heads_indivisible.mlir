// RUN: shardpass-opt %s | filecheck %s --implicit-check-not=stablehlo.all_ --implicit-check-not=stablehlo.collective_ --implicit-check-not=stablehlo.reduce_scatter
// RUN: shardpass-opt --verify %s -o /dev/null

// Six heads do not divide over four devices. Each exchanges half a tile with one neighbour, and then the sums.
// CHECK: stablehlo.all_to_all{{.*}}dense<{{\[\[}}0, 1], [2, 3]]>{{.*}}(tensor<4x12xf32>) -> tensor<2x24xf32>
// CHECK: stablehlo.all_gather{{.*}}dense<{{\[\[}}0, 1], [2, 3]]>{{.*}}(tensor<2x3xf32>) -> tensor<4x3xf32>
module @jit_reshape_heads_indivisible attributes {mhlo.num_partitions = 4 : i32, mhlo.num_replicas = 1 : i32} {
  sdy.mesh @mesh = <["x"=4]> {stablehlo.mesh = {axes = [{name = "x", size = 4 : i64}]}}
  func.func public @main(%arg0: tensor<4x48xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"x"}]>}) -> (tensor<4x48xf32> {jax.result_info = "result", sdy.sharding = #sdy.sharding<@mesh, [{}, {"x"}]>}) {
    %0 = stablehlo.reshape %arg0 : (tensor<4x48xf32>) -> tensor<4x6x8xf32>
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %1 = stablehlo.reduce(%0 init: %cst) applies stablehlo.add across dimensions = [2] : (tensor<4x6x8xf32>, tensor<f32>) -> tensor<4x6xf32>
    %2 = stablehlo.broadcast_in_dim %1, dims = [0, 1] : (tensor<4x6xf32>) -> tensor<4x6x1xf32>
    %3 = stablehlo.broadcast_in_dim %2, dims = [0, 1, 2] : (tensor<4x6x1xf32>) -> tensor<4x6x8xf32>
    %4 = stablehlo.subtract %0, %3 : tensor<4x6x8xf32>
    %5 = stablehlo.reshape %4 : (tensor<4x6x8xf32>) -> tensor<4x48xf32>
    return %5 : tensor<4x48xf32>
  }
}
