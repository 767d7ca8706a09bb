// The second sum needs the first, and the third stands behind a barrier: none are merged.
// RUN: shardpass-opt %s | filecheck %s --implicit-check-not=stablehlo.concatenate
sdy.mesh @m = <["x"=4]>
// CHECK-COUNT-3: stablehlo.all_reduce
func.func @main(%a: tensor<16xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}]>},
                %b: tensor<16xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}]>}) -> (tensor<f32>, tensor<f32>) {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %0 = stablehlo.reduce(%a init: %zero) applies stablehlo.add across dimensions = [0] : (tensor<16xf32>, tensor<f32>) -> tensor<f32>
  %1 = stablehlo.broadcast_in_dim %0, dims = [] : (tensor<f32>) -> tensor<16xf32>
  %2 = stablehlo.maximum %a, %1 : tensor<16xf32>
  %3 = stablehlo.reduce(%2 init: %zero) applies stablehlo.add across dimensions = [0] : (tensor<16xf32>, tensor<f32>) -> tensor<f32>
  %4 = stablehlo.sqrt %3 : tensor<f32>
  %5 = stablehlo.optimization_barrier %b : tensor<16xf32>
  %6 = stablehlo.reduce(%5 init: %zero) applies stablehlo.add across dimensions = [0] : (tensor<16xf32>, tensor<f32>) -> tensor<f32>
  return %4, %6 : tensor<f32>, tensor<f32>
}
