// RUN: shardpass-opt %s --load %S/Inputs/stamp.py --stamp='by="a user"' 2>&1 | filecheck %s
// RUN: not shardpass-opt %s --load no_such_module 2>&1 | filecheck %s --check-prefix=MISSING

// CHECK: load.mlir:6:1: remark: stamped by a user
// CHECK: module attributes {test.stamp = "a user"}
func.func private @f()

// MISSING: no_such_module: error: cannot load the extension: ModuleNotFoundError
