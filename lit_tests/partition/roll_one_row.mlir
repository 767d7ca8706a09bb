// RUN: shardpass-opt %s | filecheck %s --implicit-check-not=stablehlo.all_ --implicit-check-not=stablehlo.collective_ --implicit-check-not=stablehlo.reduce_scatter
// RUN: shardpass-opt --verify %s -o /dev/null

// A roll by one sends one row.
// CHECK: stablehlo.collective_permute{{.*}}(tensor<1x6xf32>)
module @jit_roll_one_row attributes {mhlo.num_partitions = 8 : i32, mhlo.num_replicas = 1 : i32} {
  sdy.mesh @mesh = <["x"=8]> {stablehlo.mesh = {axes = [{name = "x", size = 8 : i64}]}}
  func.func public @main(%arg0: tensor<32x6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>}) -> (tensor<32x6xf32> {jax.result_info = "result", sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>}) {
    %0 = call @_roll_static(%arg0) : (tensor<32x6xf32>) -> tensor<32x6xf32>
    return %0 : tensor<32x6xf32>
  }
  func.func private @_roll_static(%arg0: tensor<32x6xf32>) -> tensor<32x6xf32> {
    %0 = stablehlo.slice %arg0 [31:32, 0:6] : (tensor<32x6xf32>) -> tensor<1x6xf32>
    %1 = stablehlo.slice %arg0 [0:31, 0:6] : (tensor<32x6xf32>) -> tensor<31x6xf32>
    %2 = stablehlo.concatenate %0, %1, dim = 0 : (tensor<1x6xf32>, tensor<31x6xf32>) -> tensor<32x6xf32>
    return %2 : tensor<32x6xf32>
  }
}
