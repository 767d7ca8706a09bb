// RUN: shardpass-opt --split-input-file %s | filecheck %s --implicit-check-not=sdy. --implicit-check-not=mhlo.sharding --implicit-check-not=stablehlo.if

// Not run: it needs a host.
// The first device runs each effect in turn; the others pass the token on, and get what was received by a sum.
// CHECK-LABEL: module @transfers
// CHECK: stablehlo.all_gather
// CHECK: stablehlo.if
// CHECK-NEXT: stablehlo.outfeed
// CHECK: stablehlo.if
// CHECK-NEXT: stablehlo.send{{.*}}handle = 5
// CHECK: stablehlo.if
// CHECK-NEXT: stablehlo.recv{{.*}}handle = 6
// CHECK: stablehlo.if
// CHECK-NEXT: stablehlo.infeed
// CHECK: stablehlo.reduce_scatter{{.*}}handle = 8
module @transfers {
  func.func @main(%t: !stablehlo.token, %a: tensor<8xf32> {mhlo.sharding = "{devices=[4]<=[4]}"})
      -> (!stablehlo.token, tensor<8xf32> {mhlo.sharding = "{devices=[4]<=[4]}"}) {
    %0 = "stablehlo.outfeed"(%a, %t) : (tensor<8xf32>, !stablehlo.token) -> !stablehlo.token
    %1 = "stablehlo.send"(%a, %0) {channel_handle = #stablehlo.channel_handle<handle = 5, type = 2>, is_host_transfer = true} : (tensor<8xf32>, !stablehlo.token) -> !stablehlo.token
    %2:2 = "stablehlo.recv"(%1) {channel_handle = #stablehlo.channel_handle<handle = 6, type = 3>, is_host_transfer = true} : (!stablehlo.token) -> (tensor<8xf32>, !stablehlo.token)
    %3:2 = "stablehlo.infeed"(%2#1) : (!stablehlo.token) -> (tensor<8xf32>, !stablehlo.token)
    %4 = stablehlo.add %2#0, %3#0 : tensor<8xf32>
    return %3#1, %4 : !stablehlo.token, tensor<8xf32>
  }
}

// -----

// Not run: it needs a host.
// A maximal sharding picks the device, even for a call without effects.
// CHECK-LABEL: module @placed
// CHECK: stablehlo.constant dense<3>
// CHECK: stablehlo.if
// CHECK-NEXT: custom_call @log
// CHECK: stablehlo.constant dense<2>
// CHECK: stablehlo.if
// CHECK-NEXT: custom_call @pure
// CHECK: stablehlo.all_reduce
module @placed attributes {mhlo.num_partitions = 4 : i32} {
  sdy.mesh @last = <[], device_ids=[3]>
  func.func @main(%a: tensor<8xf32>) -> tensor<8xf32> {
    stablehlo.custom_call @log(%a) {has_side_effect = true, sdy.sharding = #sdy.sharding_per_value<[<@last, []>]>} : (tensor<8xf32>) -> ()
    %0 = stablehlo.custom_call @pure(%a) {mhlo.sharding = "{maximal device=2}"} : (tensor<8xf32>) -> tensor<8xf32>
    return %0 : tensor<8xf32>
  }
}

// -----

// Not run: it needs a host.
// In a manual region each instance has its effects: here one for each x, on the device with y = 0.
// CHECK-LABEL: module @in_manual_regions
// CHECK: stablehlo.remainder
// CHECK: stablehlo.if
// CHECK-NEXT: custom_call @each_x
// CHECK: custom_call @each_device
module @in_manual_regions {
  sdy.mesh @m = <["x"=2, "y"=2]>
  func.func @main() {
    sdy.manual_computation() in_shardings=[] out_shardings=[] manual_axes={"x"} () {
      stablehlo.custom_call @each_x() {has_side_effect = true} : () -> ()
      sdy.manual_computation() in_shardings=[] out_shardings=[] manual_axes={"y"} () {
        stablehlo.custom_call @each_device() {has_side_effect = true} : () -> ()
        sdy.return
      } : () -> ()
      sdy.return
    } : () -> ()
    return
  }
}

// -----

// Not run: it needs a host.
// The effect in the body has no operand that ties it to the region.
// CHECK-LABEL: module @in_an_encoded_region
// CHECK: custom_call @each_device
// CHECK: stablehlo.if
// CHECK-NEXT: custom_call @once
module @in_an_encoded_region attributes {mhlo.frontend_attributes = {xla.sdy.meshes = "{m = #sdy.mesh<[\22x\22=2]>}"}} {
  func.func @main() -> tensor<8xf32> {
    %0 = call @xla.sdy.manual_computation_body() : () -> tensor<4xf32>
    %1 = stablehlo.custom_call @xla.sdy.LocalToGlobalShape(%0) {mhlo.frontend_attributes = {xla.sdy.manual_axes = "#sdy<manual_axes{\22x\22}>", xla.sdy.out_shardings = "#sdy.sharding_per_value<[<@m, [{\22x\22}]>]>"}} : (tensor<4xf32>) -> tensor<8xf32>
    stablehlo.custom_call @once() {has_side_effect = true} : () -> ()
    return %1 : tensor<8xf32>
  }
  func.func private @xla.sdy.manual_computation_body() -> tensor<4xf32> {
    stablehlo.custom_call @each_device() {has_side_effect = true} : () -> ()
    %0 = stablehlo.iota dim = 0 : tensor<4xf32>
    return %0 : tensor<4xf32>
  }
}

// -----

// Not run: it needs a host.
// A token that leaves manual code does not make the code after it manual.
// CHECK-LABEL: module @token_leaves_manual_code
// CHECK: custom_call @each_device(%arg0, %arg1)
// CHECK: stablehlo.all_gather
// CHECK: stablehlo.if
// CHECK-NEXT: custom_call @once
module @token_leaves_manual_code {
  func.func @main(%t: !stablehlo.token, %a: tensor<8xf32> {mhlo.sharding = "{devices=[2]<=[2]}"}) -> !stablehlo.token {
    %0 = stablehlo.custom_call @SPMDFullToShardShape(%a) {mhlo.sharding = "{manual}"} : (tensor<8xf32>) -> tensor<4xf32>
    %1 = stablehlo.custom_call @each_device(%t, %0) {has_side_effect = true, mhlo.sharding = "{manual}"} : (!stablehlo.token, tensor<4xf32>) -> !stablehlo.token
    %2 = stablehlo.custom_call @once(%1, %a) {has_side_effect = true} : (!stablehlo.token, tensor<8xf32>) -> !stablehlo.token
    return %2 : !stablehlo.token
  }
}

// -----

// CHECK-LABEL: module @tokens
// CHECK: @main(%arg0: !stablehlo.token, %arg1: tensor<4xf32>) -> (!stablehlo.token, tensor<4xf32>)
// CHECK: stablehlo.after_all
// CHECK: stablehlo.optimization_barrier
module @tokens {
  func.func @main(%t: !stablehlo.token {mhlo.sharding = "{replicated}"}, %a: tensor<8xf32> {mhlo.sharding = "{devices=[2]<=[2]}"}) -> (!stablehlo.token, tensor<8xf32>) {
    %0 = stablehlo.create_token : !stablehlo.token
    %1 = stablehlo.after_all %t, %0 : !stablehlo.token
    %2:2 = stablehlo.optimization_barrier %1, %a : !stablehlo.token, tensor<8xf32>
    return %2#0, %2#1 : !stablehlo.token, tensor<8xf32>
  }
}
