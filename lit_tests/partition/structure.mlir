// RUN: shardpass-opt --split-input-file %s | filecheck %s --implicit-check-not=sdy. --implicit-check-not=mhlo.sharding

// CHECK-LABEL: module @tuples
// CHECK-SAME: mhlo.spmd_output_sharding = "{{[{][{]}}devices=[2]<=[2]}, {replicated}}"
// CHECK-SAME: mhlo.spmd_parameters_shardings = ["{{[{][{]}}devices=[2]<=[2]}, {replicated}}"]
// CHECK: @main(%arg0: tuple<tensor<4xf32>, tuple<tensor<i1>, tuple<>>>) -> tuple<tensor<4xf32>, tensor<i1>>
// CHECK: stablehlo.while({{.*}}) : tensor<4xf32>, tensor<i1>
!in = tuple<tensor<8xf32>, tuple<tensor<i1>, tuple<>>>
!state = tuple<tensor<8xf32>, tensor<i1>>
module @tuples {
  func.func @main(%t: !in {mhlo.sharding = "{{devices=[2]<=[2]}, {replicated}}"}) -> !state {
    %a = stablehlo.get_tuple_element %t[0] {mhlo.sharding = "{devices=[2]<=[2]}"} : (!in) -> tensor<8xf32>
    %rest = stablehlo.get_tuple_element %t[1] : (!in) -> tuple<tensor<i1>, tuple<>>
    %p = stablehlo.get_tuple_element %rest[0] : (tuple<tensor<i1>, tuple<>>) -> tensor<i1>
    %0:2 = stablehlo.while(%x = %a, %go = %p) : tensor<8xf32>, tensor<i1> attributes {mhlo.sharding = "{{devices=[2]<=[2]}, {replicated}}"} cond {
      stablehlo.return %go : tensor<i1>
    } do {
      %s = stablehlo.tuple %x, %go : !state
      %n = func.call @step(%s) : (!state) -> !state
      %y = stablehlo.get_tuple_element %n[0] : (!state) -> tensor<8xf32>
      %q = stablehlo.get_tuple_element %n[1] : (!state) -> tensor<i1>
      stablehlo.return %y, %q : tensor<8xf32>, tensor<i1>
    }
    %1 = stablehlo.tuple %0#0, %0#1 : !state
    %2 = mhlo.copy %1 : !state
    return %2 : !state
  }
  func.func private @step(%s: !state) -> !state {
    %x = stablehlo.get_tuple_element %s[0] : (!state) -> tensor<8xf32>
    %y = stablehlo.sine %x : tensor<8xf32>
    %no = stablehlo.constant dense<false> : tensor<i1>
    %n = stablehlo.tuple %y, %no {mhlo.sharding = "{{devices=[2]<=[2]}, {replicated}}"} : !state
    return %n : !state
  }
}

// -----

// Not run: the kernel does not exist.
// CHECK-LABEL: module @tuples_at_a_custom_call
// CHECK: %[[WHOLE:.*]] = "stablehlo.all_gather"(%arg0)
// CHECK: %[[IN:.*]] = stablehlo.tuple %[[WHOLE]], %[[WHOLE]]
// CHECK: stablehlo.custom_call @kernel(%[[IN]]) : (tuple<tensor<8xf32>, tensor<8xf32>>) -> tuple<tensor<8xf32>, tensor<8xf32>>
!pair = tuple<tensor<8xf32>, tensor<8xf32>>
module @tuples_at_a_custom_call {
  func.func @main(%a: tensor<8xf32> {mhlo.sharding = "{devices=[2]<=[2]}"}) -> tensor<8xf32> {
    %0 = stablehlo.tuple %a, %a : !pair
    %1 = stablehlo.custom_call @kernel(%0) {mhlo.sharding = "{{replicated}, {devices=[2]<=[2]}}"} : (!pair) -> !pair
    %2 = stablehlo.get_tuple_element %1[1] : (!pair) -> tensor<8xf32>
    return %2 : tensor<8xf32>
  }
}

// -----

// CHECK-LABEL: module @several_functions
// CHECK-SAME: mhlo.spmd_output_sharding = "{devices=[2,1]<=[2]}"
// CHECK: @main(%arg0: tensor<2x4xf32>) -> tensor<2x4xf32>
// CHECK: @other(%arg0: tensor<4x2xf32>) -> tensor<4x2xf32>
// CHECK-SAME: shardpass.output_sharding = "{devices=[1,2]<=[2]}", shardpass.parameters_shardings = ["{devices=[1,2]<=[2]}"]
module @several_functions {
  func.func public @other(%a: tensor<4x4xf32> {mhlo.sharding = "{devices=[1,2]<=[2]}"}) -> tensor<4x4xf32> {
    %0 = stablehlo.sine %a : tensor<4x4xf32>
    return %0 : tensor<4x4xf32>
  }
  func.func public @main(%a: tensor<4x4xf32> {mhlo.sharding = "{devices=[2,1]<=[2]}"}) -> (tensor<4x4xf32> {mhlo.sharding = "{devices=[2,1]<=[2]}"}) {
    %0 = call @other(%a) : (tensor<4x4xf32>) -> tensor<4x4xf32>
    return %0 : tensor<4x4xf32>
  }
}

// -----

// Not run: only the shardings of @main are understood when verifying.
// CHECK-LABEL: module @no_main attributes {mhlo.num_partitions = 2 : i32} {
// CHECK: @forward(%arg0: tensor<4xf32>) -> tensor<4xf32> attributes {shardpass.output_sharding = "{devices=[2]<=[2]}"
module @no_main {
  func.func @forward(%a: tensor<8xf32> {mhlo.sharding = "{devices=[2]<=[2]}"}) -> tensor<8xf32> {
    %0 = stablehlo.sine %a : tensor<8xf32>
    return %0 : tensor<8xf32>
  }
}

// -----

// CHECK-LABEL: module @reducer_with_a_call_and_a_constraint
// CHECK: stablehlo.reduce({{.*}}) applies stablehlo.maximum across dimensions = [0] : (tensor<2x3xf32>
module @reducer_with_a_call_and_a_constraint {
  sdy.mesh @m = <["x"=4]>
  func.func @main(%a: tensor<7x3xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {}]>}) -> tensor<3xf32> {
    %low = stablehlo.constant dense<0xFF800000> : tensor<f32>
    %0 = stablehlo.reduce(%a init: %low) across dimensions = [0] : (tensor<7x3xf32>, tensor<f32>) -> tensor<3xf32>
     reducer(%x: tensor<f32>, %y: tensor<f32>) {
      %1 = func.call @larger(%x, %y) : (tensor<f32>, tensor<f32>) -> tensor<f32>
      %2 = sdy.sharding_constraint %1 <@m, []> : tensor<f32>
      stablehlo.return %2 : tensor<f32>
    }
    return %0 : tensor<3xf32>
  }
  func.func private @larger(%x: tensor<f32>, %y: tensor<f32>) -> tensor<f32> {
    %0 = stablehlo.maximum %x, %y : tensor<f32>
    return %0 : tensor<f32>
  }
}

// -----

// Not run: XLA takes no body that reads a value from outside.
// CHECK-LABEL: module @body_captures
// CHECK: %[[SUM:.*]] = "stablehlo.all_reduce"(%arg1)
// CHECK: stablehlo.map
// CHECK: stablehlo.constant dense<2.0
// CHECK: stablehlo.multiply %{{.*}}, %[[SUM]]
module @body_captures {
  func.func @main(%a: tensor<8xf32> {mhlo.sharding = "{devices=[2]<=[2]}"}, %s: tensor<f32> {mhlo.sharding = "{unreduced}"}) -> tensor<8xf32> {
    %two = stablehlo.constant dense<2.0> : tensor<f32>
    %0 = "stablehlo.map"(%a) <{dimensions = array<i64: 0>}> ({
    ^bb0(%x: tensor<f32>):
      %1 = stablehlo.multiply %x, %s : tensor<f32>
      %2 = stablehlo.add %1, %two : tensor<f32>
      stablehlo.return %2 : tensor<f32>
    }) : (tensor<8xf32>) -> tensor<8xf32>
    return %0 : tensor<8xf32>
  }
}

// -----

// Not run: the kernel does not exist.
// CHECK-LABEL: module @called_and_declared
// CHECK: call @elsewhere(%{{.*}}) : (tensor<8xf32>) -> tensor<8xf32>
// CHECK: func.func @less(%arg0: tensor<f32>, %arg1: tensor<f32>) -> tensor<i1> {
// CHECK-NEXT: stablehlo.compare
// CHECK: func.func private @elsewhere(tensor<8xf32>) -> tensor<8xf32>
module @called_and_declared {
  sdy.mesh @m = <["x"=2]>
  func.func @main(%a: tensor<8xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}]>}) -> tensor<8xf32> {
    %0 = stablehlo.custom_call @kernel(%a) {called_computations = [@less]} : (tensor<8xf32>) -> tensor<8xf32>
    %1 = call @elsewhere(%0) : (tensor<8xf32>) -> tensor<8xf32>
    return %1 : tensor<8xf32>
  }
  func.func @less(%x: tensor<f32> {sdy.sharding = #sdy.sharding<@m, []>}, %y: tensor<f32>) -> tensor<i1> {
    %0 = stablehlo.compare LT, %x, %y : (tensor<f32>, tensor<f32>) -> tensor<i1>
    %1 = sdy.sharding_constraint %0 <@m, []> : tensor<i1>
    return %1 : tensor<i1>
  }
  func.func private @elsewhere(tensor<8xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}]>}) -> tensor<8xf32>
}

// -----

// An argument shares its buffer only with a result of the same layout; otherwise it is merely donated.
// CHECK-LABEL: module @attributes_survive
// CHECK-SAME: my.note = "kept"
// CHECK: %arg0: tensor<2x4xf32> {tf.aliasing_output = 0 : i32}, %arg1: tensor<2x4xf32> {jax.buffer_donor = true}
// CHECK-SAME: {jax.result_info = "first"}
// CHECK-DAG: stablehlo.sine {{.*}}mhlo.frontend_attributes = {tag = "sine"}
// CHECK-DAG: stablehlo.broadcast_in_dim {{.*}}mhlo.frontend_attributes = {tag = "broadcast"}
module @attributes_survive attributes {my.note = "kept"} {
  func.func @main(%a: tensor<4x4xf32> {mhlo.sharding = "{devices=[2,1]<=[2]}", tf.aliasing_output = 0 : i32},
                  %b: tensor<4x4xf32> {mhlo.sharding = "{devices=[2,1]<=[2]}", tf.aliasing_output = 1 : i32}, %c: tensor<4xf32>)
      -> (tensor<4x4xf32> {jax.result_info = "first", mhlo.sharding = "{devices=[2,1]<=[2]}"}, tensor<4x4xf32> {mhlo.sharding = "{devices=[1,2]<=[2]}"}) {
    %0 = stablehlo.sine %a {mhlo.frontend_attributes = {tag = "sine"}} : tensor<4x4xf32>
    %1 = stablehlo.broadcast_in_dim %c, dims = [1] {mhlo.frontend_attributes = {tag = "broadcast"}} : (tensor<4xf32>) -> tensor<4x4xf32>
    %2 = stablehlo.add %b, %1 : tensor<4x4xf32>
    return %0, %2 : tensor<4x4xf32>, tensor<4x4xf32>
  }
}

// -----

// CHECK-LABEL: module @one_device_passes_through
// CHECK: stablehlo.cosine
// CHECK-NEXT: call @f
// CHECK: func.func private @f
module @one_device_passes_through {
  func.func @main(%a: tensor<8xf32>) -> tensor<8xf32> {
    %dead = stablehlo.cosine %a : tensor<8xf32>
    %0 = call @f(%a) : (tensor<8xf32>) -> tensor<8xf32>
    return %0 : tensor<8xf32>
  }
  func.func private @f(%a: tensor<8xf32>) -> tensor<8xf32> {
    return %a : tensor<8xf32>
  }
}

// -----

// CHECK-LABEL: module @one_device_loses_its_annotations
// CHECK: %[[SINE:.*]] = stablehlo.sine %arg0 : tensor<8xf32>
// CHECK-NEXT: return %[[SINE]]
module @one_device_loses_its_annotations attributes {mhlo.num_partitions = 1 : i32} {
  sdy.mesh @m = <["x"=1]>
  func.func @main(%a: tensor<8xf32> {mhlo.sharding = "{maximal device=0}"}) -> (tensor<8xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}]>}) {
    %0 = sdy.manual_computation(%a) in_shardings=[<@m, [{"x"}]>] out_shardings=[<@m, [{"x"}]>] manual_axes={"x"} (%b: tensor<8xf32>) {
      %1 = stablehlo.sine %b : tensor<8xf32>
      sdy.return %1 : tensor<8xf32>
    } : (tensor<8xf32>) -> tensor<8xf32>
    return %0 : tensor<8xf32>
  }
}
