// A constraint is kept even where ignoring it would save all traffic.
// RUN: shardpass-opt %s | filecheck %s
sdy.mesh @m = <["x"=4]>
// CHECK: stablehlo.all_to_all
// CHECK-SAME: -> tensor<32x8xf32>
// CHECK: stablehlo.all_to_all
func.func @main(%a: tensor<32x32xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {}]>})
    -> (tensor<32x32xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {}]>}) {
  %0 = sdy.sharding_constraint %a <@m, [{}, {"x"}]> : tensor<32x32xf32>
  %1 = stablehlo.tanh %0 : tensor<32x32xf32>
  return %1 : tensor<32x32xf32>
}
