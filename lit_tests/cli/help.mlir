// RUN: shardpass-opt --help --load %S/Inputs/stamp.py | filecheck %s
// RUN: shardpass-opt --version | filecheck %s --check-prefix=VERSION

// CHECK: usage: shardpass-opt
// CHECK: --verify
// CHECK: passes (a flag each
// CHECK: --propagate
// CHECK: --stamp
// CHECK-NEXT: Sign the module.
// CHECK-NEXT: options: by

// VERSION: shardpass {{[0-9]+\.[0-9]+}}
