// The wide product is only summed over its rows, so it is made for some of them at a time.
// RUN: shardpass-opt --memory-budget 400KiB --partition --fit-memory --check-memory=fail %s | filecheck %s
// RUN: not shardpass-opt --memory-budget 400KiB --partition --fit-memory=microbatch=false --check-memory=fail %s
// CHECK: stablehlo.while
// CHECK: stablehlo.dot_general {{.*}} -> tensor<128x512xf32>
// CHECK: stablehlo.all_reduce
sdy.mesh @m = <["x"=2]>
func.func @main(%x: tensor<1024x8xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {}]>},
                %w: tensor<8x512xf32> {sdy.sharding = #sdy.sharding<@m, [{}, {}]>})
    -> (tensor<8x512xf32> {sdy.sharding = #sdy.sharding<@m, [{}, {}]>}) {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0]
      : (tensor<1024x8xf32>, tensor<8x512xf32>) -> tensor<1024x512xf32>
  %1 = stablehlo.dot_general %x, %0, contracting_dims = [0] x [0]
      : (tensor<1024x8xf32>, tensor<1024x512xf32>) -> tensor<8x512xf32>
  return %1 : tensor<8x512xf32>
}
