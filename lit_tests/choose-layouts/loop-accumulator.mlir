// The accumulator stays partial, with its initial value on one device, and is reduced after the loop.
// RUN: shardpass-opt %s | filecheck %s --implicit-check-not=stablehlo.all_ --implicit-check-not=reduce_scatter
// RUN: shardpass-opt --verify %s -o /dev/null
sdy.mesh @m = <["x"=4]>
// CHECK: stablehlo.select
// CHECK: %[[LOOP:.*]]:2 = stablehlo.while
// CHECK: "stablehlo.all_reduce"(%[[LOOP]]#1)
func.func @main(%a: tensor<32x32xf32> {sdy.sharding = #sdy.sharding<@m, [{}, {"x"}]>},
                %b: tensor<32x32xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {}]>},
                %start: tensor<32x32xf32> {sdy.sharding = #sdy.sharding<@m, [{}, {}]>})
    -> (tensor<32x32xf32> {sdy.sharding = #sdy.sharding<@m, [{}, {}]>}) {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %loop:2 = stablehlo.while(%i = %zero, %acc = %start) : tensor<i32>, tensor<32x32xf32>
  cond {
    %trips = stablehlo.constant dense<8> : tensor<i32>
    %more = stablehlo.compare LT, %i, %trips : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %one = stablehlo.constant dense<1> : tensor<i32>
    %next = stablehlo.add %i, %one : tensor<i32>
    %step = stablehlo.convert %i : (tensor<i32>) -> tensor<f32>
    %scale = stablehlo.broadcast_in_dim %step, dims = [] : (tensor<f32>) -> tensor<32x32xf32>
    %scaled = stablehlo.add %a, %scale : tensor<32x32xf32>
    %term = stablehlo.dot %scaled, %b : (tensor<32x32xf32>, tensor<32x32xf32>) -> tensor<32x32xf32>
    %new = stablehlo.add %acc, %term : tensor<32x32xf32>
    stablehlo.return %next, %new : tensor<i32>, tensor<32x32xf32>
  }
  return %loop#1 : tensor<32x32xf32>
}
