// RUN: shardpass-opt %s | filecheck %s --implicit-check-not=stablehlo.all_ --implicit-check-not=stablehlo.collective_ --implicit-check-not=stablehlo.reduce_scatter
// RUN: shardpass-opt --verify %s -o /dev/null

// An update at a 64-bit start may straddle two shards; each device writes its own part.
// CHECK-LABEL: @main(%arg0: tensor<16x4xf64>
// CHECK: stablehlo.dynamic_update_slice %arg0
module @jit_dus_straddle_i64 attributes {mhlo.num_partitions = 4 : i32, mhlo.num_replicas = 1 : i32} {
  sdy.mesh @mesh = <["x"=4]> {stablehlo.mesh = {axes = [{name = "x", size = 4 : i64}]}}
  func.func public @main(%arg0: tensor<64x4xf64> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>}, %arg1: tensor<6x4xf64> {sdy.sharding = #sdy.sharding<@mesh, [{}, {}]>}, %arg2: tensor<i64> {sdy.sharding = #sdy.sharding<@mesh, []>}) -> (tensor<64x4xf64> {jax.result_info = "result", sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>}) {
    %c = stablehlo.constant dense<11> : tensor<i64>
    %0 = stablehlo.add %arg2, %c : tensor<i64>
    %c_0 = stablehlo.constant dense<0> : tensor<i64>
    %1 = stablehlo.dynamic_update_slice %arg0, %arg1, %0, %c_0 : (tensor<64x4xf64>, tensor<6x4xf64>, tensor<i64>, tensor<i64>) -> tensor<64x4xf64>
    return %1 : tensor<64x4xf64>
  }
}
