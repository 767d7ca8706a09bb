// The suite's filecheck excludes a pattern everywhere but where a directive matched it.
// RUN: shardpass-opt %testdata/sine.mlir --pass-pipeline= -o %t
// RUN: filecheck %s --implicit-check-not=stablehlo. --implicit-check-not=@main < %t
// RUN: not filecheck %s --implicit-check-not='{{ret.rn}}' < %t

// CHECK-LABEL: @main
// CHECK: stablehlo.sine
