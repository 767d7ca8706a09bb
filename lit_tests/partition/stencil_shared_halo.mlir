// RUN: shardpass-opt %s | filecheck %s --implicit-check-not=stablehlo.all_ --implicit-check-not=stablehlo.collective_ --implicit-check-not=stablehlo.reduce_scatter
// RUN: shardpass-opt --verify %s -o /dev/null

// Slices of one value share a halo: the rows that the nearer ones need come with the farther ones'.
// CHECK: stablehlo.collective_permute{{.*}}(tensor<2x512xf32>)
// CHECK: stablehlo.collective_permute{{.*}}(tensor<2x512xf32>)
sdy.mesh @m = <["x"=4]>
func.func @main(%u: tensor<64x512xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {}]>})
    -> (tensor<64x512xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {}]>}) {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %wide = stablehlo.pad %u, %zero, low = [2, 0], high = [2, 0], interior = [0, 0]
    : (tensor<64x512xf32>, tensor<f32>) -> tensor<68x512xf32>
  %a = stablehlo.slice %wide [0:64, 0:512] : (tensor<68x512xf32>) -> tensor<64x512xf32>
  %b = stablehlo.slice %wide [1:65, 0:512] : (tensor<68x512xf32>) -> tensor<64x512xf32>
  %c = stablehlo.slice %wide [3:67, 0:512] : (tensor<68x512xf32>) -> tensor<64x512xf32>
  %d = stablehlo.slice %wide [4:68, 0:512] : (tensor<68x512xf32>) -> tensor<64x512xf32>
  %near = stablehlo.subtract %c, %b : tensor<64x512xf32>
  %far = stablehlo.subtract %d, %a : tensor<64x512xf32>
  %r = stablehlo.add %near, %far : tensor<64x512xf32>
  return %r : tensor<64x512xf32>
}
