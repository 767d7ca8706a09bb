// RUN: shardpass-opt --split-input-file %s | filecheck %s --implicit-check-not=sdy. --implicit-check-not=mhlo.sharding

// Only the named device holds a maximal argument, so it hands it to the others.
// CHECK-LABEL: module @maximal
// CHECK-SAME: mhlo.spmd_output_sharding = "{{[{][{]}}maximal device=1}, {devices=[3]<=[3]}}"
// CHECK-SAME: mhlo.spmd_parameters_shardings = ["{maximal device=2}", "{maximal device=0}"]
// CHECK-COUNT-1: stablehlo.all_reduce
module @maximal attributes {mhlo.num_partitions = 3 : i32} {
  sdy.mesh @one = <[], device_ids=[1]>
  func.func @main(%a: tensor<6xf32> {mhlo.sharding = "{maximal device=2}"}, %p: tensor<6xi1> {mhlo.sharding = "{maximal device=0}"})
      -> (tensor<6xf32> {sdy.sharding = #sdy.sharding<@one, []>}, tensor<6xi1> {mhlo.sharding = "{devices=[3]<=[3]}"}) {
    %0 = stablehlo.sine %a {mhlo.sharding = "{maximal device=1}"} : tensor<6xf32>
    return %0, %p : tensor<6xf32>, tensor<6xi1>
  }
}

// -----

// 2x3 and 3x2 over six devices are not digits of one number.
// CHECK-LABEL: module @no_common_mesh
// CHECK: @main(%arg0: tensor<3x2xf32>, %arg1: tensor<2x3xf32>, %arg2: tensor<4x2xf32>) -> tensor<2x3xf32>
module @no_common_mesh {
  func.func @main(%a: tensor<6x6xf32> {mhlo.sharding = "{devices=[2,3]<=[6]}"}, %b: tensor<6x6xf32> {mhlo.sharding = "{devices=[3,2]<=[6]}"},
                  %c: tensor<7x6xf32> {mhlo.sharding = "{devices=[2,3]<=[2,3]T(1,0)}"}) -> (tensor<6x6xf32> {mhlo.sharding = "{devices=[3,2]5,0,3,1,4,2}"}) {
    %0 = stablehlo.add %a, %b : tensor<6x6xf32>
    %1 = stablehlo.dot_general %c, %c, contracting_dims = [0] x [0] : (tensor<7x6xf32>, tensor<7x6xf32>) -> tensor<6x6xf32>
    %2 = stablehlo.multiply %0, %1 : tensor<6x6xf32>
    return %2 : tensor<6x6xf32>
  }
}

// -----

// CHECK-LABEL: module @rival_sub_axes
// CHECK: @main(%arg0: tensor<6x2xf32>, %arg1: tensor<4x3xf32>) -> tensor<6x6xf32>
module @rival_sub_axes {
  sdy.mesh @m = <["x"=12]>
  func.func @main(%a: tensor<12x12xf32> {sdy.sharding = #sdy.sharding<@m, [{"x":(1)2}, {"x":(2)6}]>},
                  %b: tensor<12x12xf32> {sdy.sharding = #sdy.sharding<@m, [{"x":(1)3}, {"x":(3)4}]>})
      -> (tensor<12x12xf32> {sdy.sharding = #sdy.sharding<@m, [{"x":(6)2}, {"x":(1)2}]>}) {
    %0 = stablehlo.add %a, %b : tensor<12x12xf32>
    return %0 : tensor<12x12xf32>
  }
}

// -----

// CHECK-LABEL: module @more_tiles_than_elements
// CHECK: @main(%arg0: tensor<1x5xf32>, %arg1: tensor<0x1xf32>) -> (tensor<5xf32>, tensor<3x1xf32>, tensor<3xf32>)
module @more_tiles_than_elements {
  func.func @main(%a: tensor<3x5xf32> {mhlo.sharding = "{devices=[8,1]<=[8]}"}, %none: tensor<0x3xf32> {mhlo.sharding = "{devices=[2,4]<=[8]}"})
      -> (tensor<5xf32> {mhlo.sharding = "{replicated}"}, tensor<3x5xf32> {mhlo.sharding = "{devices=[1,8]<=[8]}"}, tensor<3xf32> {mhlo.sharding = "{replicated}"}) {
    %one = stablehlo.constant dense<1.0> : tensor<f32>
    %0 = stablehlo.reduce(%a init: %one) applies stablehlo.add across dimensions = [0] : (tensor<3x5xf32>, tensor<f32>) -> tensor<5xf32>
    %1 = stablehlo.reduce(%none init: %one) applies stablehlo.add across dimensions = [0] : (tensor<0x3xf32>, tensor<f32>) -> tensor<3xf32>
    return %0, %a, %1 : tensor<5xf32>, tensor<3x5xf32>, tensor<3xf32>
  }
}

// -----

// A sum stays pending from port to port, and a whole value counts once in it.
// CHECK-LABEL: module @unreduced_ports
// CHECK-SAME: mhlo.spmd_output_sharding = "{devices=[2,2]<=[4] last_tile_dims={unreduced}}"
// CHECK-NOT: stablehlo.all_
// CHECK: return
module @unreduced_ports {
  sdy.mesh @m = <["x"=2, "y"=2]>
  func.func @main(%a: tensor<8xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}], unreduced={"y"}>}, %b: tensor<8xf32> {sdy.sharding = #sdy.sharding<@m, [{}]>})
      -> (tensor<8xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}], unreduced={"y"}>}) {
    %0 = stablehlo.add %a, %b : tensor<8xf32>
    return %0 : tensor<8xf32>
  }
}

// -----

// CHECK-LABEL: module @unannotated_result_is_reduced
// CHECK-NOT: output_sharding = "{{[^"]*}}unreduced
// CHECK: {{all_reduce|reduce_scatter}}
module @unannotated_result_is_reduced attributes {mhlo.num_partitions = 4 : i32} {
  func.func @main(%a: tensor<8xi32> {mhlo.sharding = "{unreduced}"}) -> tensor<8xi32> {
    return %a : tensor<8xi32>
  }
}

// -----

// CHECK-LABEL: module @explicit_collectives
// CHECK: stablehlo.all_gather
// CHECK: stablehlo.all_to_all
// CHECK: stablehlo.collective_permute
// CHECK: stablehlo.reduce_scatter
// CHECK: stablehlo.all_reduce
module @explicit_collectives {
  sdy.mesh @m = <["x"=2, "y"=2]>
  func.func @main(%a: tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {"y"}]>}) -> tensor<8x8xf32> {
    %0 = sdy.all_gather [{}, {"y"}] %a out_sharding=<@m, [{"x"}, {}]> : tensor<8x8xf32>
    %1 = sdy.all_to_all [{"x"}: 0->1] %0 out_sharding=<@m, [{}, {"x"}]> : tensor<8x8xf32>
    %2 = sdy.collective_permute %1 out_sharding=<@m, [{}, {"y"}]> : tensor<8x8xf32>
    %3 = sdy.replicated_to_unreduced {"x"} %2 out_sharding=<@m, [{}, {"y"}], unreduced={"x"}> : tensor<8x8xf32>
    %4 = sdy.reduce_scatter [{"x"}, {}] %3 out_sharding=<@m, [{"x"}, {"y"}]> : tensor<8x8xf32>
    %5 = sdy.sharded_to_unreduced [{"x"}, {}] %4 out_sharding=<@m, [{}, {"y"}], unreduced={"x"}> : tensor<8x8xf32>
    %6 = sdy.all_reduce {"x"} %5 out_sharding=<@m, [{}, {"y"}]> : tensor<8x8xf32>
    %7 = sdy.all_slice [{"x"}, {}] %6 out_sharding=<@m, [{"x"}, {"y"}]> : tensor<8x8xf32>
    %8 = sdy.reshard %7 <@m, [{"x", "y"}, {}]> : tensor<8x8xf32>
    return %8 : tensor<8x8xf32>
  }
}

// -----

// Groups count the devices of both replicas, and the program's own sum over replicas runs on tiles.
// CHECK-LABEL: module @replicas
// CHECK: replica_groups = dense<{{\[\[}}0, 1]]>
// CHECK: (tensor<2x4xf32>) -> tensor<2x4xf32>
// CHECK: replica_groups = dense<{{\[\[}}0, 1], [2, 3]]>
module @replicas attributes {mhlo.num_partitions = 2 : i32, mhlo.num_replicas = 2 : i32} {
  func.func @main(%a: tensor<4x4xf32> {mhlo.sharding = "{devices=[2,1]<=[2]}"})
      -> (tensor<4x4xf32> {mhlo.sharding = "{devices=[2,1]<=[2]}"}, tensor<4x4xf32> {mhlo.sharding = "{replicated}"}, tensor<4x4xf32> {mhlo.sharding = "{devices=[1,2]<=[2]}"}, tensor<4x4xf32> {mhlo.sharding = "{devices=[2,1]1,0}"}) {
    %0 = "stablehlo.all_reduce"(%a) <{replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> ({
    ^bb0(%x: tensor<f32>, %y: tensor<f32>):
      %s = stablehlo.add %x, %y : tensor<f32>
      stablehlo.return %s : tensor<f32>
    }) : (tensor<4x4xf32>) -> tensor<4x4xf32>
    %1 = stablehlo.sine %a : tensor<4x4xf32>
    %2 = stablehlo.cosine %a : tensor<4x4xf32>
    return %0, %a, %1, %2 : tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>
  }
}

// -----

// CHECK-LABEL: module @element_types
// CHECK: @main(%arg0: tensor<2x3xf8E4M3FN>, %arg1: tensor<2x3xi4>, %arg2: tensor<2x3xcomplex<f32>>, %arg3: tensor<2x3xi1>)
module @element_types {
  func.func @main(%a: tensor<7x3xf8E4M3FN> {mhlo.sharding = "{devices=[4,1]<=[4]}"}, %b: tensor<7x3xi4> {mhlo.sharding = "{devices=[4,1]<=[4]}"},
                  %c: tensor<7x3xcomplex<f32>> {mhlo.sharding = "{devices=[4,1]<=[4]}"}, %d: tensor<7x3xi1> {mhlo.sharding = "{devices=[4,1]<=[4]}"})
      -> (tensor<7x3xf8E4M3FN> {mhlo.sharding = "{devices=[1,4]<=[4]}"}, tensor<7x3xi4> {mhlo.sharding = "{replicated}"},
          tensor<7x3xcomplex<f32>> {mhlo.sharding = "{unreduced}"}, tensor<7x3xi1> {mhlo.sharding = "{devices=[2,2]3,1,2,0}"}) {
    %k = stablehlo.constant dense<(1.0, 2.0)> : tensor<7x3xcomplex<f32>>
    %0 = stablehlo.multiply %c, %k : tensor<7x3xcomplex<f32>>
    return %a, %b, %0, %d : tensor<7x3xf8E4M3FN>, tensor<7x3xi4>, tensor<7x3xcomplex<f32>>, tensor<7x3xi1>
  }
}

// -----

// CHECK-LABEL: module @quantised
// CHECK: stablehlo.uniform_quantize %arg0 : (tensor<2x4xf32>) -> tensor<2x4x!quant.uniform<i8:f32, 2.500000e-01:3>>
// CHECK: stablehlo.uniform_quantize {{.*}} -> tensor<4x4x!quant.uniform<i8:f32:1,
!q = !quant.uniform<i8:f32, 0.25:3>
!channels = !quant.uniform<i8:f32:1, {0.5, 0.25, 0.125, 0.0625}>
module @quantised {
  func.func @main(%a: tensor<4x4xf32> {mhlo.sharding = "{devices=[2,1]<=[2]}"}) -> (tensor<4x4xf32>, tensor<4x4xf32>) {
    %0 = stablehlo.uniform_quantize %a {mhlo.sharding = "{devices=[2,1]<=[2]}"} : (tensor<4x4xf32>) -> tensor<4x4x!q>
    %1 = stablehlo.uniform_dequantize %0 : (tensor<4x4x!q>) -> tensor<4x4xf32>
    %2 = stablehlo.uniform_quantize %a {mhlo.sharding = "{devices=[2,1]<=[2]}"} : (tensor<4x4xf32>) -> tensor<4x4x!channels>
    %3 = stablehlo.uniform_dequantize %2 : (tensor<4x4x!channels>) -> tensor<4x4xf32>
    return %1, %3 : tensor<4x4xf32>, tensor<4x4xf32>
  }
}

// -----

// Not run: XLA cannot sum quantised values.
// The other devices add the zero point, which stands for zero.
// CHECK-LABEL: module @quantised_maximal
// CHECK: dense<3> : tensor<i8>
// CHECK: stablehlo.all_reduce
!q = !quant.uniform<i8:f32, 0.25:3>
module @quantised_maximal attributes {mhlo.num_partitions = 2 : i32} {
  func.func @main(%a: tensor<4x!q> {mhlo.sharding = "{maximal device=1}"}) -> (tensor<4x!q> {mhlo.sharding = "{replicated}"}) {
    return %a : tensor<4x!q>
  }
}

// -----

// Not run: the shapes are dynamic.
// CHECK-LABEL: module @dynamic_values_stay_whole
// CHECK: @main(%arg0: tensor<?x8xf32>, %arg1: tensor<4xf32>) -> (tensor<?x8xf32>, tensor<4xf32>)
module @dynamic_values_stay_whole {
  func.func @main(%a: tensor<?x8xf32> {mhlo.sharding = "{replicated}"}, %b: tensor<8xf32> {mhlo.sharding = "{devices=[2]<=[2]}"})
      -> (tensor<?x8xf32>, tensor<8xf32> {mhlo.sharding = "{devices=[2]<=[2]}"}) {
    %zero = stablehlo.constant dense<0.0> : tensor<f32>
    %0 = stablehlo.sine %a : tensor<?x8xf32>
    %1 = stablehlo.reduce(%0 init: %zero) applies stablehlo.add across dimensions = [0] : (tensor<?x8xf32>, tensor<f32>) -> tensor<8xf32>
    %2 = stablehlo.add %1, %b : tensor<8xf32>
    return %0, %2 : tensor<?x8xf32>, tensor<8xf32>
  }
}
