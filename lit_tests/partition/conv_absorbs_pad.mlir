// RUN: shardpass-opt %s | filecheck %s --implicit-check-not=stablehlo.all_ --implicit-check-not=stablehlo.collective_ --implicit-check-not=stablehlo.reduce_scatter
// RUN: shardpass-opt --verify %s -o /dev/null

// Zeros padded around an input become the convolution's own padding, so no tile boundary moves.
// CHECK: stablehlo.collective_permute{{.*}}(tensor<2x1x16xf32>)
// CHECK: stablehlo.collective_permute{{.*}}(tensor<2x1x16xf32>)
sdy.mesh @m = <["x"=4]>
func.func @main(%x: tensor<2x256x16xf32> {sdy.sharding = #sdy.sharding<@m, [{}, {"x"}, {}]>},
                %w: tensor<3x16x16xf32> {sdy.sharding = #sdy.sharding<@m, [{}, {}, {}]>})
    -> (tensor<2x256x16xf32> {sdy.sharding = #sdy.sharding<@m, [{}, {"x"}, {}]>}) {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %wide = stablehlo.pad %x, %zero, low = [0, 1, 0], high = [0, 1, 0], interior = [0, 0, 0]
    : (tensor<2x256x16xf32>, tensor<f32>) -> tensor<2x258x16xf32>
  %y = stablehlo.convolution(%wide, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
    {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
    : (tensor<2x258x16xf32>, tensor<3x16x16xf32>) -> tensor<2x256x16xf32>
  return %y : tensor<2x256x16xf32>
}
