// RUN: not shardpass-opt %s 2>&1 | filecheck %s

// Its sharding rule is no help, since there is no code to run on the tiles.
sdy.mesh @m = <["x"=2]>
func.func @main(%a: tensor<8xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}]>}) -> tensor<8xf32> {
  // CHECK: custom_partitioning_refused.mlir:8:8: error: the body of this @CustomSPMDPartitioning call is not in the module
  // CHECK-SAME: shardpass.register_custom_call
  %r = stablehlo.custom_call @CustomSPMDPartitioning(%a) {backend_config = "140021",
    sdy.sharding_rule = #sdy.op_sharding_rule<([i])->([i]) {i=8}, custom>} : (tensor<8xf32>) -> tensor<8xf32>
  return %r : tensor<8xf32>
}
