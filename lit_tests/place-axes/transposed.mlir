// RUN: shardpass-opt --target tenstorrent --form partition %s | filecheck %s --implicit-check-not=stablehlo.all_

// On a physical 2x4, the axis "a" of a 4x2 mesh is no whole axis. Its devices move to a row, and their tiles with them.
// CHECK: collective_permute{{.*}}dense<{{\[\[}}0, 0], [1, 4], [2, 1], [3, 5], [4, 2], [5, 6], [6, 3], [7, 7]]>
// CHECK: stablehlo.all_reduce{{.*}}dense<{{\[\[}}0, 1, 2, 3], [4, 5, 6, 7]]>
// CHECK: collective_permute{{.*}}dense<{{\[\[}}0, 0], [1, 2], [2, 4], [3, 6], [4, 1], [5, 3], [6, 5], [7, 7]]>
sdy.mesh @mesh = <["a"=4, "b"=2]>
func.func @main(%x: tensor<4x2xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}, {"b"}]>})
    -> (tensor<4x2xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}, {"b"}]>}) {
  %y = sdy.manual_computation(%x) in_shardings=[<@mesh, [{"a"}, {"b"}]>] out_shardings=[<@mesh, [{"a"}, {"b"}]>]
      manual_axes={"a", "b"} (%tile: tensor<1x1xf32>) {
    %wide = stablehlo.iota dim = 1 : tensor<1x65536xf32>
    %many = stablehlo.broadcast_in_dim %tile, dims = [0, 1] : (tensor<1x1xf32>) -> tensor<1x65536xf32>
    %terms = stablehlo.multiply %wide, %many : tensor<1x65536xf32>
    %sum = "stablehlo.all_reduce"(%terms) ({
    ^bb0(%p: tensor<f32>, %q: tensor<f32>):
      %r = stablehlo.add %p, %q : tensor<f32>
      stablehlo.return %r : tensor<f32>
    }) {replica_groups = dense<[[0, 2, 4, 6], [1, 3, 5, 7]]> : tensor<2x4xi64>, use_global_device_ids,
        channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>} : (tensor<1x65536xf32>) -> tensor<1x65536xf32>
    %one = stablehlo.slice %sum [0:1, 1:2] : (tensor<1x65536xf32>) -> tensor<1x1xf32>
    sdy.return %one : tensor<1x1xf32>
  } : (tensor<4x2xf32>) -> tensor<4x2xf32>
  return %y : tensor<4x2xf32>
}
