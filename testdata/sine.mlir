module @jit_sin attributes {mhlo.num_partitions = 4 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<512x512xf32> {mhlo.sharding = "{devices=[2,2]<=[4]}"})
      -> (tensor<512x512xf32> {jax.result_info = "result"}) {
    %0 = stablehlo.sine %arg0 : tensor<512x512xf32>
    return %0 : tensor<512x512xf32>
  }
}
