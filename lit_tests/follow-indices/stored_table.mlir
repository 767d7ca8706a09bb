// RUN: shardpass-opt --propagate --follow-indices --partition %s | filecheck %s
// RUN: shardpass-opt --propagate --partition %s | filecheck %s --check-prefix=SHARDY

// The table and the weight are split only to store them. The rows that are looked up follow the tokens.
// CHECK: stablehlo.tanh{{.*}} tensor<1024x8xf32>
// SHARDY: stablehlo.tanh{{.*}} tensor<4096x2xf32>
sdy.mesh @mesh = <["x"=4]>
func.func @main(%table: tensor<16x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"x"}]>},
                %w: tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>},
                %tokens: tensor<4096xi32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}) -> tensor<f32> {
  %at = stablehlo.broadcast_in_dim %tokens, dims = [0] : (tensor<4096xi32>) -> tensor<4096x1xi32>
  %rows = "stablehlo.gather"(%table, %at) {slice_sizes = array<i64: 1, 8>, dimension_numbers =
      #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>}
      : (tensor<16x8xf32>, tensor<4096x1xi32>) -> tensor<4096x8xf32>
  %bent = stablehlo.tanh %rows : tensor<4096x8xf32>
  %mixed = stablehlo.dot %bent, %w : (tensor<4096x8xf32>, tensor<8x8xf32>) -> tensor<4096x8xf32>
  %sines = stablehlo.sine %mixed : tensor<4096x8xf32>
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%sines init: %zero) applies stablehlo.add across dimensions = [0, 1]
      : (tensor<4096x8xf32>, tensor<f32>) -> tensor<f32>
  return %sum : tensor<f32>
}
