// RUN: shardpass-opt %s | filecheck %s --implicit-check-not=stablehlo.all_ --implicit-check-not=stablehlo.collective_ --implicit-check-not=stablehlo.reduce_scatter
// RUN: shardpass-opt --verify %s -o /dev/null

// A kernel gradient reads the halo that the forward convolution read, and leaves a sum.
// CHECK: stablehlo.collective_permute{{.*}}(tensor<8x1x16xf32>)
// CHECK: stablehlo.collective_permute{{.*}}(tensor<8x1x16xf32>)
// CHECK: stablehlo.all_reduce
// CHECK: (tensor<3x16x4xf32>) -> tensor<3x16x4xf32>
sdy.mesh @m = <["x"=4]>
func.func @main(%x: tensor<8x256x16xf32> {sdy.sharding = #sdy.sharding<@m, [{}, {"x"}, {}]>},
                %w: tensor<3x16x4xf32> {sdy.sharding = #sdy.sharding<@m, [{}, {}, {}]>})
    -> (tensor<3x16x4xf32> {sdy.sharding = #sdy.sharding<@m, [{}, {}, {}]>}) {
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {pad = [[1, 1]]}
    {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
    : (tensor<8x256x16xf32>, tensor<3x16x4xf32>) -> tensor<8x256x4xf32>
  %dw = stablehlo.convolution(%x, %y) dim_numbers = [f, 0, b]x[i, 0, o]->[0, b, f], window = {pad = [[1, 1]]}
    {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
    : (tensor<8x256x16xf32>, tensor<8x256x4xf32>) -> tensor<3x16x4xf32>
  return %dw : tensor<3x16x4xf32>
}
