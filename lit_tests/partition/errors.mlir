// RUN: shardpass-opt --split-input-file --verify-diagnostics %s

func.func @main(%a: tensor<8xf32> {mhlo.sharding = "{devices=[2]<=[2]}"}) -> tensor<8xf32> {
  // expected-error @below {{the body of this @CustomSPMDPartitioning call is not in the module}}
  %0 = stablehlo.custom_call @CustomSPMDPartitioning(%a) {backend_config = "1234"} : (tensor<8xf32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}

// -----

func.func @main(%a: tensor<8xf32> {mhlo.sharding = "{devices=[2]<=[2]}"}) -> tensor<?xf32> {
  // expected-error @below {{@read runs on one device, which cannot hand a result of type tensor<?xf32> to the others; give static shapes with --argument-shapes}}
  %0 = stablehlo.custom_call @read(%a) {has_side_effect = true} : (tensor<8xf32>) -> tensor<?xf32>
  return %0 : tensor<?xf32>
}
