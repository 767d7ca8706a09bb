// RUN: shardpass-opt %s | filecheck %s --implicit-check-not=stablehlo.all_ --implicit-check-not=stablehlo.collective_ --implicit-check-not=stablehlo.reduce_scatter
// RUN: shardpass-opt --verify %s -o /dev/null

// An index select is a gather, and its shared leading dimensions are batching dimensions.
// CHECK-LABEL: @main(%arg0: tensor<2x3x7x2xf32>, %arg1: tensor<2x5xi32>
// CHECK: operand_batching_dims = [0]
sdy.mesh @m = <["x"=4]>
func.func @main(%a: tensor<8x3x7x2xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {}, {}, {}]>}, %i: tensor<8x5xi32>)
    -> tensor<8x3x5x2xf32> {
  %r = "stablehlo.torch_index_select"(%a, %i) <{dim = 2 : i64, batch_dims = 1 : i64}>
    : (tensor<8x3x7x2xf32>, tensor<8x5xi32>) -> tensor<8x3x5x2xf32>
  return %r : tensor<8x3x5x2xf32>
}
