// RUN: shardpass-opt --propagate --split-input-file %s | filecheck %s

// CHECK-LABEL: module @both_ways
// CHECK: %arg1: tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"y"}, {"z"}]>}
// CHECK-SAME: -> (tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {"z"}]>})
// CHECK: stablehlo.dot_general {{.*}} [{"x"}, {"z"}], unreduced={"y"}>
module @both_ways {
  sdy.mesh @m = <["x"=2, "y"=2, "z"=2]>
  func.func @main(%a: tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {"y"}]>}, %b: tensor<8x8xf32>)
      -> (tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@m, [{?}, {"z"}]>}) {
    %0 = stablehlo.dot_general %a, %b, contracting_dims = [1] x [0] : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    return %0 : tensor<8x8xf32>
  }
}

// -----

// CHECK-LABEL: module @open_closed_replicated
// CHECK: %arg1: tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x", "y"}]>}
// CHECK-SAME: %arg2: tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}
// CHECK-SAME: %arg3: tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}
module @open_closed_replicated {
  sdy.mesh @m = <["x"=2, "y"=2]>
  func.func @main(%a: tensor<8xf32> {sdy.sharding = #sdy.sharding<@m, [{"x", "y"}]>},
                  %b: tensor<8xf32> {sdy.sharding = #sdy.sharding<@m, [{"x", ?}]>},
                  %c: tensor<8xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}]>},
                  %d: tensor<8xf32> {sdy.sharding = #sdy.sharding<@m, [{?}], replicated={"y"}>}) -> (tensor<8xf32>, tensor<8xf32>) {
    %0 = stablehlo.add %a, %b : tensor<8xf32>
    %1 = stablehlo.clamp %a, %c, %d : tensor<8xf32>
    return %0, %1 : tensor<8xf32>, tensor<8xf32>
  }
}

// -----

// CHECK-LABEL: module @priorities
// CHECK: -> (tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"x"}]>})
module @priorities {
  sdy.mesh @m = <["x"=2]>
  func.func @main(%a: tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}p1, {?}]>},
                  %b: tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@m, [{?}, {"x"}p0]>}) -> tensor<8x8xf32> {
    %0 = stablehlo.add %a, %b : tensor<8x8xf32>
    return %0 : tensor<8x8xf32>
  }
}

// -----

// CHECK-LABEL: module @reshape_makes_sub_axes
// CHECK: stablehlo.reshape {{.*}} [{"x":(1)2}, {"x":(2)2}]>
module @reshape_makes_sub_axes {
  sdy.mesh @m = <["x"=4]>
  func.func @main(%a: tensor<8xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}]>}) -> tensor<2x4xf32> {
    %0 = stablehlo.reshape %a : (tensor<8xf32>) -> tensor<2x4xf32>
    return %0 : tensor<2x4xf32>
  }
}

// -----

// CHECK-LABEL: module @barriers
// CHECK: %arg1: tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}]>}
// CHECK-SAME: -> (tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}, tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}]>},
module @barriers {
  sdy.mesh @m = <["x"=2]>
  func.func @main(%a: tensor<8xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}]>}, %b: tensor<8xf32>)
      -> (tensor<8xf32>, tensor<8xf32>, tensor<8xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}]>}) {
    %0 = sdy.propagation_barrier %a allowed_direction=FORWARD : tensor<8xf32>
    %1 = sdy.propagation_barrier %a allowed_direction=BACKWARD : tensor<8xf32>
    %2 = sdy.propagation_barrier %b allowed_direction=FORWARD : tensor<8xf32>
    return %0, %1, %2 : tensor<8xf32>, tensor<8xf32>, tensor<8xf32>
  }
}

// -----

// Nothing but the groups connects these values.
// CHECK-LABEL: module @groups
// CHECK: %arg1: tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"_axis_0"}]>}
// CHECK-SAME: -> (tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"_axis_0"}]>}, tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"_axis_0"}]>})
module @groups {
  func.func @main(%a: tensor<8xf32> {mhlo.sharding = "{devices=[4]<=[4] shard_as 0}"}, %b: tensor<8xf32> {mhlo.sharding = "{unknown shard_as 0}"})
      -> (tensor<8xf32>, tensor<8xf32> {mhlo.sharding = "{unknown shard_as 0}"}) {
    %iota = stablehlo.iota dim = 0 : tensor<8xf32>
    %ones = stablehlo.constant dense<1.0> : tensor<8xf32>
    %0 = stablehlo.custom_call @Sharding(%b) {has_side_effect = true, mhlo.sharding = "{unknown shard_like 0}"} : (tensor<8xf32>) -> tensor<8xf32>
    %1 = stablehlo.custom_call @Sharding(%iota) {has_side_effect = true, mhlo.sharding = "{unknown shard_like 0}"} : (tensor<8xf32>) -> tensor<8xf32>
    return %1, %ones : tensor<8xf32>, tensor<8xf32>
  }
}

// -----

// CHECK-LABEL: module @control_flow
// CHECK: %arg0: tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}, %arg1: tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}
// CHECK-SAME: -> (tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>})
module @control_flow {
  sdy.mesh @m = <["x"=2]>
  func.func @main(%a: tensor<8xf32>, %b: tensor<8xf32>, %p: tensor<i1>) -> tensor<8xf32> {
    %true = stablehlo.constant dense<true> : tensor<i1>
    %0:2 = stablehlo.while(%go = %true, %x = %a) : tensor<i1>, tensor<8xf32> cond {
      stablehlo.return %go : tensor<i1>
    } do {
      %y = sdy.sharding_constraint %x <@m, [{"x"}]> : tensor<8xf32>
      %stop = stablehlo.not %go : tensor<i1>
      stablehlo.return %stop, %y : tensor<i1>, tensor<8xf32>
    }
    %1 = "stablehlo.if"(%p) ({
      stablehlo.return %0#1 : tensor<8xf32>
    }, {
      stablehlo.return %b : tensor<8xf32>
    }) : (tensor<i1>) -> tensor<8xf32>
    return %1 : tensor<8xf32>
  }
}

// -----

// CHECK-LABEL: module @through_a_partly_manual_region
// CHECK: -> (tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {"y"}]>})
// CHECK: stablehlo.sine {{.*}} [{}, {"y"}]>]>} : tensor<4x8xf32>
module @through_a_partly_manual_region {
  sdy.mesh @m = <["x"=2, "y"=2]>
  func.func @main(%a: tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {"y"}]>}) -> tensor<8x8xf32> {
    %0 = sdy.manual_computation(%a) in_shardings=[<@m, [{"x", ?}, {?}]>] out_shardings=[<@m, [{"x", ?}, {?}]>] manual_axes={"x"} (%b: tensor<4x8xf32>) {
      %1 = stablehlo.sine %b : tensor<4x8xf32>
      sdy.return %1 : tensor<4x8xf32>
    } : (tensor<8x8xf32>) -> tensor<8x8xf32>
    return %0 : tensor<8x8xf32>
  }
}

// -----

// A caller can hold only even tiles, so what is chosen for a port stops at an axis that does not divide.
// CHECK-LABEL: module @ports_divide
// CHECK: -> (tensor<6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>})
module @ports_divide {
  sdy.mesh @m = <["x"=2, "y"=2]>
  func.func @main(%a: tensor<6xf32> {sdy.sharding = #sdy.sharding<@m, [{"x", "y"}]>}) -> tensor<6xf32> {
    %0 = stablehlo.sine %a : tensor<6xf32>
    return %0 : tensor<6xf32>
  }
}
