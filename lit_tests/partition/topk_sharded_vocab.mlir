// RUN: shardpass-opt %s | filecheck %s --implicit-check-not=stablehlo.all_ --implicit-check-not=stablehlo.collective_
// RUN: shardpass-opt --verify %s -o /dev/null

// Only three values and their positions leave each shard, and the rows stay split.
// CHECK: chlo.top_k({{.*}}, k = 3{{.*}}) : tensor<2x128xf32>
// CHECK: stablehlo.all_gather{{.*}}(tensor<2x3xf32>) -> tensor<2x12xf32>
// CHECK: stablehlo.all_gather{{.*}}(tensor<2x3xui16>) -> tensor<2x12xui16>
// CHECK: chlo.top_k({{.*}}, k = 3{{.*}}) : tensor<2x12xf32>
module @jit_topk_sharded_vocab attributes {mhlo.num_partitions = 8 : i32, mhlo.num_replicas = 1 : i32} {
  sdy.mesh @mesh = <["x"=2, "y"=4]> {stablehlo.mesh = {axes = [{name = "x", size = 2 : i64}, {name = "y", size = 4 : i64}]}}
  func.func public @main(%arg0: tensor<4x512xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {"y"}]>}) -> (tensor<4x3xf32> {jax.result_info = "result[0]", sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>}, tensor<4x3xi32> {jax.result_info = "result[1]", sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>}) {
    %values, %indices = chlo.top_k(%arg0, k = 3) : tensor<4x512xf32> -> (tensor<4x3xf32>, tensor<4x3xi32>)
    return %values, %indices : tensor<4x3xf32>, tensor<4x3xi32>
  }
}
