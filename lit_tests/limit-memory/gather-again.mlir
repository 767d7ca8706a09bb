// Over budget, the first weight is gathered again for its last user, behind a barrier.
// RUN: shardpass-opt --propagate --partition --limit-memory=memory-budget=0 %s | filecheck %s
// RUN: shardpass-opt --propagate --partition --limit-memory %s | filecheck %s --check-prefix=ROOMY --implicit-check-not=all_gather
sdy.mesh @m = <["x"=4]>
// CHECK: "stablehlo.all_gather"(%arg1)
// CHECK: "stablehlo.all_gather"(%arg2)
// CHECK: %[[HELD:.*]]:2 = stablehlo.optimization_barrier %arg1
// CHECK: "stablehlo.all_gather"(%[[HELD]]#0)
// ROOMY-COUNT-2: all_gather{{.*}}
func.func @main(%x: tensor<128x32xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {}]>},
                %v: tensor<32x32xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {}]>},
                %w: tensor<32x32xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {}]>}) -> tensor<128x32xf32> {
  %0 = stablehlo.dot %x, %v : (tensor<128x32xf32>, tensor<32x32xf32>) -> tensor<128x32xf32>
  %1 = stablehlo.dot %0, %w : (tensor<128x32xf32>, tensor<32x32xf32>) -> tensor<128x32xf32>
  %2 = stablehlo.dot %1, %v : (tensor<128x32xf32>, tensor<32x32xf32>) -> tensor<128x32xf32>
  return %2 : tensor<128x32xf32>
}
