// RUN: shardpass-opt --split-input-file %s | filecheck %s --implicit-check-not=sdy. --implicit-check-not=mhlo.sharding --implicit-check-not=stablehlo.all_ --implicit-check-not=stablehlo.collective_ --implicit-check-not=stablehlo.reduce_scatter

// What the next three modules compute, each with a region over x around one over y.
// CHECK-LABEL: module @nested_on_one_device
module @nested_on_one_device {
  func.func @main(%a: tensor<2x2x6xf32>, %b: tensor<2x2x6xf32>) -> tensor<2x2x6xf32> {
    %0 = stablehlo.reverse %a, dims = [0] : tensor<2x2x6xf32>
    %1 = stablehlo.add %0, %b : tensor<2x2x6xf32>
    %2 = stablehlo.reverse %1, dims = [1] : tensor<2x2x6xf32>
    return %2 : tensor<2x2x6xf32>
  }
}

// -----

// Same values as the module above.
// CHECK-LABEL: module @nested_shardy
// CHECK: stablehlo.collective_permute{{.*}}handle = 1{{.*}} -> tensor<1x1x6xf32>
// CHECK: stablehlo.collective_permute{{.*}}handle = 2{{.*}} -> tensor<1x1x6xf32>
module @nested_shardy {
  sdy.mesh @m = <["x"=2, "y"=2]>
  func.func @main(%a: tensor<2x2x6xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {"y"}, {}]>}, %b: tensor<2x2x6xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {"y"}, {}]>}) -> (tensor<2x2x6xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {"y"}, {}]>}) {
    %0 = sdy.manual_computation(%a, %b) in_shardings=[<@m, [{"x", ?}, {?}, {?}]>, <@m, [{"x", ?}, {?}, {?}]>] out_shardings=[<@m, [{"x", ?}, {?}, {?}]>] manual_axes={"x"} (%c: tensor<1x2x6xf32>, %d: tensor<1x2x6xf32>) {
      %1 = "stablehlo.collective_permute"(%c) {channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>, source_target_pairs = dense<[[0, 2], [2, 0], [1, 3], [3, 1]]> : tensor<4x2xi64>} : (tensor<1x2x6xf32>) -> tensor<1x2x6xf32>
      %2 = stablehlo.add %1, %d : tensor<1x2x6xf32>
      %3 = sdy.manual_computation(%2) in_shardings=[<@m, [{}, {"y"}, {}]>] out_shardings=[<@m, [{}, {"y"}, {}]>] manual_axes={"y"} (%e: tensor<1x1x6xf32>) {
        %4 = "stablehlo.collective_permute"(%e) {channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>, source_target_pairs = dense<[[0, 1], [1, 0], [2, 3], [3, 2]]> : tensor<4x2xi64>} : (tensor<1x1x6xf32>) -> tensor<1x1x6xf32>
        sdy.return %4 : tensor<1x1x6xf32>
      } : (tensor<1x2x6xf32>) -> tensor<1x2x6xf32>
      sdy.return %3 : tensor<1x2x6xf32>
    } : (tensor<2x2x6xf32>, tensor<2x2x6xf32>) -> tensor<2x2x6xf32>
    return %0 : tensor<2x2x6xf32>
  }
}

// -----

// Same values as the module above.
// CHECK-LABEL: module @nested_xla
// CHECK: stablehlo.collective_permute{{.*}}handle = 1{{.*}} -> tensor<1x1x6xf32>
// CHECK: stablehlo.collective_permute{{.*}}handle = 2{{.*}} -> tensor<1x1x6xf32>
module @nested_xla {
  func.func @main(%a: tensor<2x2x6xf32> {mhlo.sharding = "{devices=[2,2,1]<=[4]}"}, %b: tensor<2x2x6xf32> {mhlo.sharding = "{devices=[2,2,1]<=[4]}"}) -> (tensor<2x2x6xf32> {mhlo.sharding = "{devices=[2,2,1]<=[4]}"}) {
    %0 = stablehlo.custom_call @Sharding(%a) {backend_config = "unspecified_dims=[1,2]", mhlo.sharding = "{devices=[2,1,1,2]<=[4] last_tile_dim_replicate}"} : (tensor<2x2x6xf32>) -> tensor<2x2x6xf32>
    %c = stablehlo.custom_call @SPMDFullToShardShape(%0) {backend_config = "unspecified_dims=[1,2]", mhlo.sharding = "{devices=[1,1,1,2,2]<=[4] last_tile_dims={manual, replicated}}"} : (tensor<2x2x6xf32>) -> tensor<1x2x6xf32>
    %1 = stablehlo.custom_call @Sharding(%b) {backend_config = "unspecified_dims=[1,2]", mhlo.sharding = "{devices=[2,1,1,2]<=[4] last_tile_dim_replicate}"} : (tensor<2x2x6xf32>) -> tensor<2x2x6xf32>
    %d = stablehlo.custom_call @SPMDFullToShardShape(%1) {backend_config = "unspecified_dims=[1,2]", mhlo.sharding = "{devices=[1,1,1,2,2]<=[4] last_tile_dims={manual, replicated}}"} : (tensor<2x2x6xf32>) -> tensor<1x2x6xf32>
    %2 = "stablehlo.collective_permute"(%c) {channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>, source_target_pairs = dense<[[0, 2], [2, 0], [1, 3], [3, 1]]> : tensor<4x2xi64>} : (tensor<1x2x6xf32>) -> tensor<1x2x6xf32>
    %3 = stablehlo.add %2, %d : tensor<1x2x6xf32>
    %4 = stablehlo.custom_call @Sharding(%3) {mhlo.sharding = "{devices=[1,2,1,2]<=[2,2]T(1,0) last_tile_dims={manual}}"} : (tensor<1x2x6xf32>) -> tensor<1x2x6xf32>
    %e = stablehlo.custom_call @SPMDFullToShardShape(%4) {mhlo.sharding = "{manual}"} : (tensor<1x2x6xf32>) -> tensor<1x1x6xf32>
    %5 = "stablehlo.collective_permute"(%e) {channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>, source_target_pairs = dense<[[0, 1], [1, 0], [2, 3], [3, 2]]> : tensor<4x2xi64>} : (tensor<1x1x6xf32>) -> tensor<1x1x6xf32>
    %6 = stablehlo.custom_call @Sharding(%5) {mhlo.sharding = "{manual}"} : (tensor<1x1x6xf32>) -> tensor<1x1x6xf32>
    %7 = stablehlo.custom_call @SPMDShardToFullShape(%6) {mhlo.sharding = "{devices=[1,2,1,2]<=[2,2]T(1,0) last_tile_dims={manual}}"} : (tensor<1x1x6xf32>) -> tensor<1x2x6xf32>
    %8 = stablehlo.custom_call @Sharding(%7) {backend_config = "unspecified_dims=[1,2]", mhlo.sharding = "{devices=[1,1,1,2,2]<=[4] last_tile_dims={manual, replicated}}"} : (tensor<1x2x6xf32>) -> tensor<1x2x6xf32>
    %9 = stablehlo.custom_call @SPMDShardToFullShape(%8) {backend_config = "unspecified_dims=[1,2]", mhlo.sharding = "{devices=[2,1,1,2]<=[4] last_tile_dim_replicate}"} : (tensor<1x2x6xf32>) -> tensor<2x2x6xf32>
    return %9 : tensor<2x2x6xf32>
  }
}

// -----

// Same values as the module above.
// The inner region has its attributes on the call, as older releases of XLA write them.
// CHECK-LABEL: module @nested_strings
// CHECK: stablehlo.collective_permute{{.*}}handle = 1{{.*}} -> tensor<1x1x6xf32>
// CHECK: stablehlo.collective_permute{{.*}}handle = 2{{.*}} -> tensor<1x1x6xf32>
!pair = tuple<tensor<1x2x6xf32>, tensor<1x2x6xf32>>
module @nested_strings attributes {mhlo.frontend_attributes = {xla.sdy.meshes = "{m = #sdy.mesh<[\22x\22=2, \22y\22=2]>}"}} {
  func.func @main(%a: tensor<2x2x6xf32> {mhlo.sharding = "{devices=[2,2,1]<=[4]}"}, %b: tensor<2x2x6xf32> {mhlo.sharding = "{devices=[2,2,1]<=[4]}"}) -> (tensor<2x2x6xf32> {mhlo.sharding = "{devices=[2,2,1]<=[4]}"}) {
    %0 = stablehlo.custom_call @xla.sdy.GlobalToLocalShape(%a, %b) {mhlo.frontend_attributes = {xla.sdy.in_shardings = "#sdy.sharding_per_value<[<@m, [{\22x\22, ?}, {?}, {?}]>, <@m, [{\22x\22, ?}, {?}, {?}]>]>", xla.sdy.manual_axes = "#sdy<manual_axes{\22x\22}>"}} : (tensor<2x2x6xf32>, tensor<2x2x6xf32>) -> !pair
    %c = stablehlo.get_tuple_element %0[0] : (!pair) -> tensor<1x2x6xf32>
    %d = stablehlo.get_tuple_element %0[1] : (!pair) -> tensor<1x2x6xf32>
    %1 = call @xla.sdy.manual_computation_body(%c, %d) : (tensor<1x2x6xf32>, tensor<1x2x6xf32>) -> tensor<1x2x6xf32>
    %2 = stablehlo.custom_call @xla.sdy.LocalToGlobalShape(%1) {mhlo.frontend_attributes = {xla.sdy.out_shardings = "#sdy.sharding_per_value<[<@m, [{\22x\22, ?}, {?}, {?}]>]>", xla.sdy.manual_axes = "#sdy<manual_axes{\22x\22}>"}} : (tensor<1x2x6xf32>) -> tensor<2x2x6xf32>
    return %2 : tensor<2x2x6xf32>
  }
  func.func private @xla.sdy.manual_computation_body(%c: tensor<1x2x6xf32>, %d: tensor<1x2x6xf32>) -> tensor<1x2x6xf32> {
    %0 = "stablehlo.collective_permute"(%c) {channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>, source_target_pairs = dense<[[0, 2], [2, 0], [1, 3], [3, 1]]> : tensor<4x2xi64>} : (tensor<1x2x6xf32>) -> tensor<1x2x6xf32>
    %1 = stablehlo.add %0, %d : tensor<1x2x6xf32>
    %2 = stablehlo.custom_call @xla.sdy.GlobalToLocalShape(%1) : (tensor<1x2x6xf32>) -> tensor<1x1x6xf32>
    %3 = call @xla.sdy.manual_computation_body_0(%2) {mhlo.frontend_attributes = {xla.sdy.in_shardings = "#sdy.sharding_per_value<[<@m, [{}, {\22y\22}, {}]>]>", xla.sdy.out_shardings = "#sdy.sharding_per_value<[<@m, [{}, {\22y\22}, {}]>]>", xla.sdy.manual_axes = "#sdy<manual_axes{\22y\22}>"}} : (tensor<1x1x6xf32>) -> tensor<1x1x6xf32>
    %4 = stablehlo.custom_call @xla.sdy.LocalToGlobalShape(%3) : (tensor<1x1x6xf32>) -> tensor<1x2x6xf32>
    return %4 : tensor<1x2x6xf32>
  }
  func.func private @xla.sdy.manual_computation_body_0(%e: tensor<1x1x6xf32>) -> tensor<1x1x6xf32> {
    %0 = "stablehlo.collective_permute"(%e) {channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>, source_target_pairs = dense<[[0, 1], [1, 0], [2, 3], [3, 2]]> : tensor<4x2xi64>} : (tensor<1x1x6xf32>) -> tensor<1x1x6xf32>
    return %0 : tensor<1x1x6xf32>
  }
}

// -----

// CHECK-LABEL: module @product_on_one_device
module @product_on_one_device {
  func.func @main(%a: tensor<4x8xf32>, %b: tensor<4x4xf32>) -> tensor<4x4xf32> {
    %0 = stablehlo.dot_general %a, %a, contracting_dims = [1] x [1] : (tensor<4x8xf32>, tensor<4x8xf32>) -> tensor<4x4xf32>
    %1 = stablehlo.add %0, %b : tensor<4x4xf32>
    return %1 : tensor<4x4xf32>
  }
}

// -----

// Same values as the module above.
// Terms enter and leave the region as they are, and are summed once.
// CHECK-LABEL: module @unreduced_edges
// CHECK: stablehlo.dot_general
// CHECK: stablehlo.add
// CHECK: stablehlo.all_reduce
module @unreduced_edges {
  sdy.mesh @m = <["x"=2]>
  func.func @main(%a: tensor<4x8xf32>, %b: tensor<4x4xf32>) -> (tensor<4x4xf32> {sdy.sharding = #sdy.sharding<@m, [{}, {}]>}) {
    %0 = sdy.manual_computation(%a, %b) in_shardings=[<@m, [{}, {"x"}]>, <@m, [{}, {}], unreduced={"x"}>] out_shardings=[<@m, [{}, {}], unreduced={"x"}>] manual_axes={"x"} (%c: tensor<4x4xf32>, %d: tensor<4x4xf32>) {
      %1 = stablehlo.dot_general %c, %c, contracting_dims = [1] x [1] : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
      %2 = stablehlo.add %1, %d : tensor<4x4xf32>
      sdy.return %2 : tensor<4x4xf32>
    } : (tensor<4x8xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
    return %0 : tensor<4x4xf32>
  }
}

// -----

// Not run: per-device arguments have no global value.
// A result made of per-device arguments is per-device too; the other ports are partitioned as usual.
// CHECK-LABEL: module @manual_signature
// CHECK-SAME: mhlo.spmd_output_sharding = "{{[{][{]}}manual}, {replicated}, {devices=[2]<=[2]}}"
// CHECK-SAME: mhlo.spmd_parameters_shardings = ["{manual}", "{devices=[2]<=[2]}"]
// CHECK: @main(%arg0: tensor<4xf32>, %arg1: tensor<4xf32>) -> (tensor<4xf32>, tensor<8xf32>, tensor<4xf32>)
// CHECK: stablehlo.all_gather"(%arg1)
module @manual_signature {
  func.func @main(%a: tensor<4xf32> {mhlo.sharding = "{manual}"}, %b: tensor<8xf32> {mhlo.sharding = "{devices=[2]<=[2]}"})
      -> (tensor<4xf32>, tensor<8xf32> {mhlo.sharding = "{replicated}"}, tensor<8xf32>) {
    %0 = stablehlo.sine %a : tensor<4xf32>
    %1 = stablehlo.custom_call @SPMDShardToFullShape(%0) {mhlo.sharding = "{devices=[2]<=[2]}"} : (tensor<4xf32>) -> tensor<8xf32>
    return %0, %b, %1 : tensor<4xf32>, tensor<8xf32>, tensor<8xf32>
  }
}
