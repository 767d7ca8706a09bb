// RUN: shardpass-opt %s --shard-arguments='mesh=x=2,y=2 specs=0=y+x;2=_,x' | filecheck %s
// RUN: shardpass-opt %s --mesh x=2,y=2 --shard 0=y+x --shard 2=_,x --verify | filecheck %s --check-prefix=LOCAL

// A short spec leaves the rest whole, a spec replaces an annotation, and other attributes stay.
// CHECK:      mhlo.num_partitions = 4
// CHECK-NEXT: sdy.mesh @mesh = <["x"=2, "y"=2]>
// CHECK-NEXT: %arg0: tensor<8x6xf32> {jax.buffer_donor = true, sdy.sharding = #sdy.sharding<@mesh, [{"y", "x"}, {}]>},
// CHECK-SAME: %arg1: tensor<f32>,
// CHECK-SAME: %arg2: tensor<8x6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"x"}]>})

// LOCAL: @main(%arg0: tensor<2x6xf32> {jax.buffer_donor = true}, %arg1: tensor<f32>, %arg2: tensor<8x3xf32>)
module attributes {mhlo.num_partitions = 1 : i32} {
  func.func @main(%a: tensor<8x6xf32> {jax.buffer_donor = true}, %b: tensor<f32>,
                  %c: tensor<8x6xf32> {mhlo.sharding = "{replicated}"}) -> tensor<8x6xf32> {
    %0 = stablehlo.add %a, %c : tensor<8x6xf32>
    return %0 : tensor<8x6xf32>
  }
}
