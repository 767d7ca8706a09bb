// RUN: shardpass-opt %s --split-input-file --verify-diagnostics

// expected-error @unknown {{this is HLO text, not StableHLO}}
HloModule jit_f

ENTRY main {
  ROOT x = f32[4] parameter(0)
}

// -----

func.func @main(%a: tensor<4xf32>) -> tensor<4xf32> {
  %0 = stablehlo.sine %a : tensor<4x // expected-error {{the module is cut short}}

// -----

func.func @main(%a: tensor<4xf32>) -> tensor<8xf32> {
  // expected-error @below {{doesn't match function result type}}
  return %a : tensor<4xf32>
}
