// RUN: shardpass-opt %s | filecheck %s --implicit-check-not=stablehlo.all_ --implicit-check-not=stablehlo.collective_
// RUN: shardpass-opt --verify %s -o /dev/null

// Three local 1-D transforms with an all_to_all between each two. Every tile is one eighth of the cube.
// CHECK: stablehlo.fft {{.*}} length = [16] : (tensor<4x2x16xcomplex<f32>>)
// CHECK: stablehlo.all_to_all
// CHECK: stablehlo.fft {{.*}} length = [8] : (tensor<4x4x8xcomplex<f32>>)
// CHECK: stablehlo.all_to_all
// CHECK: stablehlo.fft {{.*}} length = [8] : (tensor<4x4x8xcomplex<f32>>)
module @jit_fft3d_pencil attributes {mhlo.num_partitions = 8 : i32, mhlo.num_replicas = 1 : i32} {
  sdy.mesh @mesh = <["x"=2, "y"=4]> {stablehlo.mesh = {axes = [{name = "x", size = 2 : i64}, {name = "y", size = 4 : i64}]}}
  func.func public @main(%arg0: tensor<8x8x16xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {"y"}, {}]>}) -> (tensor<8x8x16xf32> {jax.result_info = "result[0]", sdy.sharding = #sdy.sharding<@mesh, [{}, {"x"}, {"y"}]>}, tensor<8x8x16xf32> {jax.result_info = "result[1]", sdy.sharding = #sdy.sharding<@mesh, [{}, {"x"}, {"y"}]>}) {
    %0 = call @fft(%arg0) : (tensor<8x8x16xf32>) -> tensor<8x8x16xcomplex<f32>>
    %1 = stablehlo.real %0 : (tensor<8x8x16xcomplex<f32>>) -> tensor<8x8x16xf32>
    %2 = stablehlo.imag %0 : (tensor<8x8x16xcomplex<f32>>) -> tensor<8x8x16xf32>
    return %1, %2 : tensor<8x8x16xf32>, tensor<8x8x16xf32>
  }
  func.func private @fft(%arg0: tensor<8x8x16xf32>) -> tensor<8x8x16xcomplex<f32>> {
    %0 = stablehlo.convert %arg0 : (tensor<8x8x16xf32>) -> tensor<8x8x16xcomplex<f32>>
    %1 = stablehlo.fft %0, type = FFT, length = [8, 8, 16] : (tensor<8x8x16xcomplex<f32>>) -> tensor<8x8x16xcomplex<f32>>
    return %1 : tensor<8x8x16xcomplex<f32>>
  }
}
