// RUN: shardpass-opt %s | filecheck %s --implicit-check-not=stablehlo.all_ --implicit-check-not=stablehlo.collective_
// RUN: shardpass-opt --verify %s -o /dev/null

// XLA's own form, with a tuple. The last shard has one place of padding, so each picks one candidate more.
// CHECK: stablehlo.custom_call @TopK{{.*}}(tensor<2x500xf32>) -> tuple<tensor<2x3xf32>, tensor<2x3xi32>>
// CHECK: stablehlo.all_gather{{.*}}(tensor<2x2xf32>) -> tensor<2x4xf32>
// CHECK: stablehlo.all_gather{{.*}}(tensor<2x2xui16>) -> tensor<2x4xui16>
func.func @main(%a: tensor<2x999xf32> {mhlo.sharding = "{devices=[1,2]<=[2]}"}) -> (tensor<2x2xf32>, tensor<2x2xi32>) {
  %t = stablehlo.custom_call @TopK(%a) : (tensor<2x999xf32>) -> tuple<tensor<2x2xf32>, tensor<2x2xi32>>
  %v = stablehlo.get_tuple_element %t[0] : (tuple<tensor<2x2xf32>, tensor<2x2xi32>>) -> tensor<2x2xf32>
  %i = stablehlo.get_tuple_element %t[1] : (tuple<tensor<2x2xf32>, tensor<2x2xi32>>) -> tensor<2x2xi32>
  return %v, %i : tensor<2x2xf32>, tensor<2x2xi32>
}
