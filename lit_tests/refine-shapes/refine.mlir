// RUN: shardpass-opt %s --split-input-file --refine-shapes=shapes=8x4,_ | filecheck %s --implicit-check-not='tensor<?'
// RUN: shardpass-opt %s --split-input-file --argument-shapes 8x4,_ --verify -o /dev/null

sdy.mesh @m = <["x"=4]>

// Shapes flow through calls and constraints, and the function keeps its name and annotations.
// CHECK-LABEL: @forward(%arg0: tensor<8x4xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {}]>}, %arg1: tensor<4x4xf32>)
// CHECK: sdy.sharding_constraint {{.*}} : tensor<8x4xf32>
func.func @forward(%a: tensor<?x4xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {}]>}, %b: tensor<4x4xf32>)
    -> tensor<?x4xf32> {
  %0 = call @product(%a, %b) : (tensor<?x4xf32>, tensor<4x4xf32>) -> tensor<?x4xf32>
  %1 = sdy.sharding_constraint %0 <@m, [{}, {"x"}]> : tensor<?x4xf32>
  return %1 : tensor<?x4xf32>
}
func.func private @product(%a: tensor<?x4xf32>, %b: tensor<4x4xf32>) -> tensor<?x4xf32> {
  %0 = stablehlo.dot_general %a, %b, contracting_dims = [1] x [0] : (tensor<?x4xf32>, tensor<4x4xf32>) -> tensor<?x4xf32>
  return %0 : tensor<?x4xf32>
}

// -----

sdy.mesh @m = <["x"=4]>

// A size that is passed into a manual region is known there too.
// CHECK-LABEL: @main
// CHECK: stablehlo.iota dim = 0 : tensor<2x4xf32>
func.func @main(%a: tensor<?x4xf32>, %unused: tensor<f32>) -> tensor<?x4xf32> {
  %rows = stablehlo.get_dimension_size %a, dim = 0 : (tensor<?x4xf32>) -> tensor<i32>
  %0 = sdy.manual_computation(%rows, %a) in_shardings=[<@m, []>, <@m, [{"x"}, {}]>] out_shardings=[<@m, [{"x"}, {}]>]
      manual_axes={"x"} (%n: tensor<i32>, %local: tensor<?x4xf32>) {
    %four = stablehlo.constant dense<4> : tensor<1xi32>
    %global = stablehlo.reshape %n : (tensor<i32>) -> tensor<1xi32>
    %mine = stablehlo.divide %global, %four : tensor<1xi32>
    %shape = stablehlo.concatenate %mine, %four, dim = 0 : (tensor<1xi32>, tensor<1xi32>) -> tensor<2xi32>
    %iota = stablehlo.dynamic_iota %shape, dim = 0 : (tensor<2xi32>) -> tensor<?x4xf32>
    %sum = stablehlo.add %local, %iota : tensor<?x4xf32>
    sdy.return %sum : tensor<?x4xf32>
  } : (tensor<i32>, tensor<?x4xf32>) -> tensor<?x4xf32>
  return %0 : tensor<?x4xf32>
}

// -----

sdy.mesh @m = <["x"=4]>

// A constraint without users binds its operand, so it is not dead code.
// CHECK-LABEL: @main
// CHECK: sdy.sharding_constraint {{.*}} : tensor<8x4xf32>
func.func @main(%a: tensor<?x?xf32>, %unused: tensor<f32>) -> tensor<?x?xf32> {
  %0 = stablehlo.sine %a : tensor<?x?xf32>
  %1 = sdy.sharding_constraint %0 <@m, [{"x"}, {}]> : tensor<?x?xf32>
  return %0 : tensor<?x?xf32>
}
