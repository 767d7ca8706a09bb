// RUN: shardpass-opt --form wrapped %s | filecheck %s

// Manual axes must divide a dimension, so 10 is padded to 4 tiles of 3 outside. The user's mesh is kept.
sdy.mesh @m = <["x"=2, "y"=2]>
// CHECK: sdy.mesh @mesh = <["x"=2, "y"=2]>
// CHECK: @main(%arg0: tensor<10xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"y", "x"}]>})
// CHECK: stablehlo.pad %arg0, {{.*}} high = [2]
// CHECK: sdy.manual_computation{{.*}}: tensor<3xf32>) {
// CHECK: stablehlo.slice %{{.*}} [0:10]
func.func @main(%a: tensor<10xf32> {sdy.sharding = #sdy.sharding<@m, [{"y", "x"}]>})
    -> (tensor<10xf32> {sdy.sharding = #sdy.sharding<@m, [{"y", "x"}]>}) {
  %r = stablehlo.negate %a : tensor<10xf32>
  return %r : tensor<10xf32>
}
