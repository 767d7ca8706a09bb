// Two partial products are added first and reduced once, unless reassociation is forbidden.
// RUN: shardpass-opt --combine-bytes 0 %s | filecheck %s --implicit-check-not=stablehlo.all_ --implicit-check-not=reduce_scatter
// RUN: shardpass-opt --combine-bytes 0 --no-reassociate %s | filecheck %s --check-prefix=STRICT
// RUN: shardpass-opt --verify %s -o /dev/null
sdy.mesh @m = <["x"=4]>
// CHECK-COUNT-2: stablehlo.dot
// CHECK: stablehlo.subtract {{.*}} : tensor<32x32xf32>
// CHECK: stablehlo.reduce_scatter
// STRICT-COUNT-2: stablehlo.reduce_scatter
// STRICT: stablehlo.subtract {{.*}} : tensor<8x32xf32>
func.func @main(%a: tensor<32x256xf32> {sdy.sharding = #sdy.sharding<@m, [{}, {"x"}]>},
                %b: tensor<256x32xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {}]>},
                %c: tensor<256x32xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {}]>})
    -> (tensor<32x32xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {}]>}) {
  %0 = stablehlo.dot %a, %b : (tensor<32x256xf32>, tensor<256x32xf32>) -> tensor<32x32xf32>
  %1 = stablehlo.dot %a, %c : (tensor<32x256xf32>, tensor<256x32xf32>) -> tensor<32x32xf32>
  %2 = stablehlo.subtract %0, %1 : tensor<32x32xf32>
  return %2 : tensor<32x32xf32>
}
