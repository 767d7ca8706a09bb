// RUN: shardpass-opt %s | filecheck %s --implicit-check-not=stablehlo.all_ --implicit-check-not=stablehlo.collective_

// An axis on the matrices moves to the batch, so no device factorises more than its share.
// CHECK: stablehlo.all_to_all
// CHECK: stablehlo.cholesky {{.*}} : tensor<2x16x16xf32>
sdy.mesh @m = <["x"=4]>
func.func @main(%a: tensor<8x16x16xf32> {sdy.sharding = #sdy.sharding<@m, [{}, {"x"}, {}]>}) -> tensor<8x16x16xf32> {
  %r = stablehlo.cholesky %a, lower = true : tensor<8x16x16xf32>
  return %r : tensor<8x16x16xf32>
}
