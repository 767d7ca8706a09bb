// RUN: shardpass-opt --simplify --split-input-file %s | filecheck %s

// CHECK-LABEL: module @equal_and_dead_ops
// CHECK: %[[SINE:.*]] = stablehlo.sine %arg0
// CHECK-NEXT: %[[SUM:.*]] = stablehlo.add %[[SINE]], %[[SINE]]
// CHECK-NEXT: return %[[SUM]]
module @equal_and_dead_ops {
  func.func @main(%a: tensor<8xf32> {mhlo.sharding = "{devices=[2]<=[2]}"}) -> tensor<8xf32> {
    %0 = stablehlo.sine %a : tensor<8xf32>
    %1 = stablehlo.sine %a : tensor<8xf32>
    %2 = stablehlo.cosine %a : tensor<8xf32>
    %3 = stablehlo.add %0, %1 : tensor<8xf32>
    return %3 : tensor<8xf32>
  }
}

// -----

// Not run: it needs a host.
// CHECK-LABEL: module @effects_stay
// CHECK-COUNT-2: custom_call @log(%arg0)
// CHECK-NEXT: stablehlo.case
// CHECK-NEXT: custom_call @log(%arg0)
// CHECK-NOT: @pure
module @effects_stay {
  func.func @main(%a: tensor<8xf32> {mhlo.sharding = "{devices=[2]<=[2]}"}, %i: tensor<i32>) {
    stablehlo.custom_call @log(%a) {has_side_effect = true} : (tensor<8xf32>) -> ()
    stablehlo.custom_call @log(%a) {has_side_effect = true} : (tensor<8xf32>) -> ()
    "stablehlo.case"(%i) ({
      stablehlo.custom_call @log(%a) {has_side_effect = true} : (tensor<8xf32>) -> ()
      stablehlo.return
    }) : (tensor<i32>) -> ()
    %0 = stablehlo.custom_call @pure(%a) : (tensor<8xf32>) -> tensor<8xf32>
    return
  }
}

// -----

// CHECK-LABEL: module @loop_invariant
// CHECK: stablehlo.while(%[[I:[a-zA-Z_0-9]*]] = %c, %[[X:[a-zA-Z_0-9]*]] = %arg0) :
// CHECK: stablehlo.multiply %[[X]], %arg1
// CHECK: return %{{.*}}#1, %arg1
module @loop_invariant {
  func.func @main(%a: tensor<8xf32> {mhlo.sharding = "{devices=[2]<=[2]}"}, %w: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>) {
    %zero = stablehlo.constant dense<0> : tensor<i32>
    %0:3 = stablehlo.while(%i = %zero, %x = %a, %y = %w) : tensor<i32>, tensor<8xf32>, tensor<8xf32> cond {
      %three = stablehlo.constant dense<3> : tensor<i32>
      %go = stablehlo.compare LT, %i, %three : (tensor<i32>, tensor<i32>) -> tensor<i1>
      stablehlo.return %go : tensor<i1>
    } do {
      %one = stablehlo.constant dense<1> : tensor<i32>
      %j = stablehlo.add %i, %one : tensor<i32>
      %z = stablehlo.multiply %x, %y : tensor<8xf32>
      stablehlo.return %j, %z, %y : tensor<i32>, tensor<8xf32>, tensor<8xf32>
    }
    return %0#1, %0#2 : tensor<8xf32>, tensor<8xf32>
  }
}

// -----

// Open constraints may end up apart, and one without users still binds its operand.
// CHECK-LABEL: module @constraints_stay
// CHECK-COUNT-2: sdy.sharding_constraint %arg0 <@mesh, [{"x"}, {?}]>
// CHECK-NEXT: sdy.sharding_constraint %arg0 <@mesh, [{"x"}, {}]>
module @constraints_stay {
  sdy.mesh @m = <["x"=2, "y"=2]>
  func.func @main(%a: tensor<8x8xf32>) -> (tensor<8x8xf32>, tensor<8x8xf32>) {
    %0 = sdy.sharding_constraint %a <@m, [{"x"}, {?}]> : tensor<8x8xf32>
    %1 = sdy.sharding_constraint %a <@m, [{"x"}, {?}]> : tensor<8x8xf32>
    %2 = sdy.sharding_constraint %a <@m, [{"x"}, {}]> : tensor<8x8xf32>
    return %0, %1 : tensor<8x8xf32>, tensor<8x8xf32>
  }
}

// -----

// XLA drops the initial value of a reduction over a concatenation, which is what its all_to_all gives.
// CHECK-LABEL: module @initial_value_of_a_reduction
// CHECK: %[[LOWEST:.*]] = stablehlo.constant dense<0> : tensor<ui16>
// CHECK: %[[REST:.*]] = stablehlo.reduce(%arg0 init: %[[LOWEST]]) applies stablehlo.maximum
// CHECK: %[[INIT:.*]] = stablehlo.broadcast_in_dim %arg1
// CHECK: stablehlo.maximum %[[REST]], %[[INIT]]
module @initial_value_of_a_reduction {
  func.func @main(%a: tensor<3x8xui16> {mhlo.sharding = "{devices=[4,1]<=[4]}"}, %init: tensor<ui16>) -> tensor<8xui16> {
    %0 = stablehlo.reduce(%a init: %init) applies stablehlo.maximum across dimensions = [0]
        : (tensor<3x8xui16>, tensor<ui16>) -> tensor<8xui16>
    return %0 : tensor<8xui16>
  }
}

// -----

// Likewise for a window that covers a whole tile with its halo.
// CHECK-LABEL: module @initial_value_of_a_window
// CHECK: %[[HIGHEST:.*]] = stablehlo.constant dense<2147483647> : tensor<i32>
// CHECK: %[[REST:.*]] = "stablehlo.reduce_window"(%arg0, %[[HIGHEST]])
// CHECK: %[[INIT:.*]] = stablehlo.broadcast_in_dim %arg1
// CHECK: stablehlo.minimum %[[REST]], %[[INIT]]
module @initial_value_of_a_window {
  func.func @main(%a: tensor<8x3xi32> {mhlo.sharding = "{devices=[8,1]<=[8]}"}, %init: tensor<i32>) -> tensor<6x3xi32> {
    %0 = "stablehlo.reduce_window"(%a, %init) <{window_dimensions = array<i64: 3, 1>}> ({
    ^bb0(%p: tensor<i32>, %q: tensor<i32>):
      %1 = stablehlo.minimum %p, %q : tensor<i32>
      stablehlo.return %1 : tensor<i32>
    }) : (tensor<8x3xi32>, tensor<i32>) -> tensor<6x3xi32>
    return %0 : tensor<6x3xi32>
  }
}
