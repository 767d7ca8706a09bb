// RUN: shardpass-opt %s --load %S/Inputs/stamp.py --stamp --split-input-file --verify-diagnostics -o /dev/null
// RUN: not shardpass-opt %s --load %S/Inputs/stamp.py --stamp=by=me --split-input-file --verify-diagnostics -o /dev/null 2>&1 | filecheck %s

// CHECK: verify-diagnostics.mlir:7:1: error: unexpected remark: stamped by me
// CHECK-NEXT: verify-diagnostics.mlir:6:4: error: expected remark "by nobody" was not produced
// expected-remark @below {{by nobody}}
func.func private @f()

// -----

nonsense // expected-error {{custom op 'nonsense' is unknown}}

// -----

// expected-error-re @+1 {{custom op '{{[a-z]+}}' is unknown}}
nonsense

// -----

// expected-error @unknown {{the input is empty}}
