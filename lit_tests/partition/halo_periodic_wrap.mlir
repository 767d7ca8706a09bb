// RUN: shardpass-opt %s | filecheck %s --implicit-check-not=stablehlo.all_ --implicit-check-not=stablehlo.collective_ --implicit-check-not=stablehlo.reduce_scatter
// RUN: shardpass-opt --verify %s -o /dev/null

// A periodic extension that is only sliced again is never built: two rows go each way.
// CHECK: stablehlo.collective_permute{{.*}}(tensor<2x4xf32>)
// CHECK: stablehlo.collective_permute{{.*}}(tensor<2x4xf32>)
module @jit_halo_periodic_wrap attributes {mhlo.num_partitions = 8 : i32, mhlo.num_replicas = 1 : i32} {
  sdy.mesh @mesh = <["x"=8]> {stablehlo.mesh = {axes = [{name = "x", size = 8 : i64}]}}
  func.func public @main(%arg0: tensor<64x4xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>}) -> (tensor<64x4xf32> {jax.result_info = "result", sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>}) {
    %0 = stablehlo.slice %arg0 [62:64, 0:4] : (tensor<64x4xf32>) -> tensor<2x4xf32>
    %1 = stablehlo.slice %arg0 [0:2, 0:4] : (tensor<64x4xf32>) -> tensor<2x4xf32>
    %2 = stablehlo.concatenate %0, %arg0, %1, dim = 0 : (tensor<2x4xf32>, tensor<64x4xf32>, tensor<2x4xf32>) -> tensor<68x4xf32>
    %3 = stablehlo.slice %2 [4:68, 0:4] : (tensor<68x4xf32>) -> tensor<64x4xf32>
    %4 = stablehlo.slice %2 [0:64, 0:4] : (tensor<68x4xf32>) -> tensor<64x4xf32>
    %5 = stablehlo.add %3, %4 : tensor<64x4xf32>
    %cst = stablehlo.constant dense<2.000000e+00> : tensor<f32>
    %6 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f32>) -> tensor<64x4xf32>
    %7 = stablehlo.multiply %6, %arg0 : tensor<64x4xf32>
    %8 = stablehlo.subtract %5, %7 : tensor<64x4xf32>
    return %8 : tensor<64x4xf32>
  }
}
