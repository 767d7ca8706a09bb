// RUN: shardpass-opt %testdata/sine.mlir --mlir-print-ir-after-all --mlir-timing -o /dev/null 2>&1 | filecheck %s
// RUN: shardpass-opt %testdata/sine.mlir --mlir-print-debuginfo --mlir-print-op-generic | filecheck %s --check-prefix=DEBUG

// CHECK: IR Dump After import-shardings
// CHECK: stablehlo.sine {{.*}}tensor<512x512xf32>
// CHECK: IR Dump After partition
// CHECK: stablehlo.sine {{.*}}tensor<256x256xf32>
// CHECK: seconds share step
// CHECK-NEXT: read
// CHECK: propagate
// CHECK: write
// CHECK-NEXT: 100.0% total

// DEBUG: "stablehlo.sine"(%arg0) {{.*}} loc(
// DEBUG: sine.mlir":4:10)
