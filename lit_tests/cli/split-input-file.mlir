// A piece that fails does not stop the others, and its line is that of the whole file.
// RUN: not shardpass-opt %s --split-input-file --pass-pipeline= 2>%t | filecheck %s
// RUN: filecheck %s --check-prefix=ERROR < %t

// -----

// CHECK: @first
func.func private @first()

// -----

// ERROR: split-input-file.mlir:13:1: error: custom op 'nonsense' is unknown
nonsense

// -----

// CHECK: // ---{{--}}
// CHECK: @third
func.func private @third()
