// The gather moves to the narrowest tensor of the chain. Run alone, the pass prints what it chose.
// RUN: shardpass-opt --choose-layouts %s | filecheck %s
// RUN: shardpass-opt %s | filecheck %s --check-prefix=CODE --implicit-check-not=stablehlo.all_
sdy.mesh @m = <["x"=4]>
// CHECK: stablehlo.convert {{.*}}[{"x"}]
// CHECK-SAME: tensor<4096xbf16>
// CHECK: stablehlo.convert {{.*}}[{}]
// CHECK-SAME: tensor<4096xf64>
// CODE: stablehlo.all_gather
// CODE-SAME: (tensor<1024xbf16>) -> tensor<4096xbf16>
func.func @main(%a: tensor<4096xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}]>})
    -> (tensor<4096xf64> {sdy.sharding = #sdy.sharding<@m, [{}]>}) {
  %0 = stablehlo.convert %a : (tensor<4096xf32>) -> tensor<4096xbf16>
  %1 = stablehlo.convert %0 : (tensor<4096xbf16>) -> tensor<4096xf64>
  return %1 : tensor<4096xf64>
}
