// The weights are gathered once, before the loop.
// RUN: shardpass-opt %s | filecheck %s --implicit-check-not=stablehlo.all_ --implicit-check-not=reduce_scatter
sdy.mesh @m = <["x"=4]>
// CHECK: stablehlo.all_gather
// CHECK: stablehlo.while
func.func @main(%start: tensor<32x32xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {}]>},
                %w: tensor<32x32xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {}]>})
    -> (tensor<32x32xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {}]>}) {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %loop:2 = stablehlo.while(%i = %zero, %x = %start) : tensor<i32>, tensor<32x32xf32>
  cond {
    %trips = stablehlo.constant dense<8> : tensor<i32>
    %more = stablehlo.compare LT, %i, %trips : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %one = stablehlo.constant dense<1> : tensor<i32>
    %next = stablehlo.add %i, %one : tensor<i32>
    %product = stablehlo.dot %x, %w : (tensor<32x32xf32>, tensor<32x32xf32>) -> tensor<32x32xf32>
    %new = stablehlo.tanh %product : tensor<32x32xf32>
    stablehlo.return %next, %new : tensor<i32>, tensor<32x32xf32>
  }
  return %loop#1 : tensor<32x32xf32>
}
