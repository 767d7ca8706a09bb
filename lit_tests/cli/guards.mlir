// RUN: shardpass-opt %s --max-bytes 1kB 2>&1 | filecheck %s
// RUN: not shardpass-opt %s --fail-on-fallback 2>&1 | filecheck %s --check-prefix=FALLBACK --implicit-check-not=func.func
// RUN: not shardpass-opt %s --max-bytes 100 2>&1 | filecheck %s --check-prefix=BYTES --implicit-check-not=func.func

// CHECK: guards.mlir:12:8: remark:
// CHECK: stablehlo.all_gather
// FALLBACK: guards.mlir:12:8: remark:
// FALLBACK: guards.mlir: error: 1 op is computed replicated, which --fail-on-fallback forbids
// BYTES: guards.mlir: error: a device receives 192 bytes, above --max-bytes 100
sdy.mesh @m = <["x"=4]>
func.func @main(%a: tensor<64xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}]>}) -> tensor<64xf32> {
  %0 = stablehlo.custom_call @mystery(%a) : (tensor<64xf32>) -> tensor<64xf32>
  return %0 : tensor<64xf32>
}
