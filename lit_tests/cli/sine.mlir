// The same output from a file, standard input, bytecode, and the pipeline spelled out in either way.
// RUN: shardpass-opt %testdata/sine.mlir -o %t && filecheck %s --match-full-lines < %t
// RUN: shardpass-opt < %testdata/sine.mlir | diff %t -
// RUN: shardpass-opt %testdata/sine.mlir --pass-pipeline= --emit-bytecode | shardpass-opt - -O0 --verify | diff %t -
// RUN: shardpass-opt %testdata/sine.mlir --import-shardings -propagate --partition | diff %t -
// RUN: shardpass-opt %testdata/sine.mlir --pass-pipeline='builtin.module(import-shardings,propagate,partition)' | diff %t -

// CHECK:      module @jit_sin attributes {mhlo.num_partitions = 4 : i32, mhlo.num_replicas = 1 : i32, mhlo.spmd_output_sharding = "{devices=[2,2]<=[4]}", mhlo.spmd_parameters_shardings = ["{devices=[2,2]<=[4]}"]} {
// CHECK-NEXT:   func.func public @main(%arg0: tensor<256x256xf32>) -> (tensor<256x256xf32> {jax.result_info = "result"}) {
// CHECK-NEXT:     %0 = stablehlo.sine %arg0 : tensor<256x256xf32>
// CHECK-NEXT:     return %0 : tensor<256x256xf32>
// CHECK-NEXT:   }
// CHECK-NEXT: }
