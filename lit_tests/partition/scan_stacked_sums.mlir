// RUN: shardpass-opt %s | filecheck %s --implicit-check-not=stablehlo.all_ --implicit-check-not=stablehlo.collective_ --implicit-check-not=stablehlo.reduce_scatter
// RUN: shardpass-opt --verify %s -o /dev/null

// The sums that a loop stacks stay pending, and are reduced once, after it.
// CHECK: stablehlo.while
// CHECK: stablehlo.dynamic_update_slice
// CHECK: stablehlo.return
// CHECK: stablehlo.all_reduce
// CHECK: }) : (tensor<6x4xf32>)
sdy.mesh @m = <["x"=4]>
func.func @main(%a: tensor<6x8x4xf32> {sdy.sharding = #sdy.sharding<@m, [{}, {"x"}, {}]>})
    -> (tensor<6x4xf32> {sdy.sharding = #sdy.sharding<@m, [{}, {}]>}) {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %six = stablehlo.constant dense<6> : tensor<i32>
  %init = stablehlo.constant dense<0.0> : tensor<f32>
  %empty = stablehlo.constant dense<0.0> : tensor<6x4xf32>
  %r:2 = stablehlo.while(%i = %zero, %stack = %empty) : tensor<i32>, tensor<6x4xf32> cond {
    %more = stablehlo.compare LT, %i, %six : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %layer = stablehlo.dynamic_slice %a, %i, %zero, %zero, sizes = [1, 8, 4]
      : (tensor<6x8x4xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<1x8x4xf32>
    %sum = stablehlo.reduce(%layer init: %init) applies stablehlo.add across dimensions = [1]
      : (tensor<1x8x4xf32>, tensor<f32>) -> tensor<1x4xf32>
    %grown = stablehlo.dynamic_update_slice %stack, %sum, %i, %zero
      : (tensor<6x4xf32>, tensor<1x4xf32>, tensor<i32>, tensor<i32>) -> tensor<6x4xf32>
    %next = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %next, %grown : tensor<i32>, tensor<6x4xf32>
  }
  return %r#1 : tensor<6x4xf32>
}
