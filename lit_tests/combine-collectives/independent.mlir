// Independent gathers share one launch, whatever their dimensions, up to the size limit.
// RUN: shardpass-opt --partition %s | shardpass-opt --combine-collectives | filecheck %s --implicit-check-not=stablehlo.all_
// RUN: shardpass-opt --combine-bytes 128 %s | filecheck %s --check-prefix=APART
// RUN: shardpass-opt --verify %s -o /dev/null
sdy.mesh @m = <["x"=4]>
// CHECK: stablehlo.all_gather
// CHECK-SAME: (tensor<1x14xf32>) -> tensor<4x14xf32>
// APART-COUNT-2: stablehlo.all_gather
func.func @main(%a: tensor<8x4xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {}]>},
                %b: tensor<3x8xf32> {sdy.sharding = #sdy.sharding<@m, [{}, {"x"}]>})
    -> (tensor<8x4xf32> {sdy.sharding = #sdy.sharding<@m, [{}, {}]>},
        tensor<3x8xf32> {sdy.sharding = #sdy.sharding<@m, [{}, {}]>}) {
  return %a, %b : tensor<8x4xf32>, tensor<3x8xf32>
}
