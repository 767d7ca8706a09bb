// RUN: shardpass-opt --pass-pipeline=ignore-annotations %s | filecheck %s --implicit-check-not=sharding
// CHECK: mhlo.num_partitions = 4
// CHECK: %[[BENT:.*]] = stablehlo.tanh %arg0 : tensor<16xf32>
// CHECK: return %[[BENT]]
sdy.mesh @m = <["x"=4]>
func.func @main(%a: tensor<16xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}]>}) -> tensor<16xf32> {
  %0 = stablehlo.tanh %a : tensor<16xf32>
  %1 = sdy.sharding_constraint %0 <@m, [{}]> : tensor<16xf32>
  return %1 : tensor<16xf32>
}
