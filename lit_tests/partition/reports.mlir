// RUN: shardpass-opt --split-input-file %s | filecheck %s --implicit-check-not=sdy. --implicit-check-not=mhlo.sharding --implicit-check-not=stablehlo.all_ --implicit-check-not=stablehlo.collective_ --implicit-check-not=stablehlo.reduce_scatter

// The first two shardings are the same layout in V1 and V2 spelling (no traffic); the third has an order no iota gives and needs one collective_permute of one tile.
// CHECK-LABEL: module @device_order_v1_v2
// CHECK: stablehlo.add %arg0, %arg1 : tensor<2x4xf32>
// CHECK: stablehlo.collective_permute{{.*}} -> tensor<2x4xf32>
module @device_order_v1_v2 attributes {mhlo.num_partitions = 8 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%a: tensor<8x8xf32> {mhlo.sharding = "{devices=[4,2]0,4,1,5,2,6,3,7}"}, %b: tensor<8x8xf32> {mhlo.sharding = "{devices=[4,2]<=[2,4]T(1,0)}"}, %c: tensor<8x8xf32> {mhlo.sharding = "{devices=[4,2]0,1,2,3,6,7,4,5}"}) -> (tensor<8x8xf32> {mhlo.sharding = "{devices=[4,2]<=[2,4]T(1,0)}"}) {
    %sum = stablehlo.add %a, %b : tensor<8x8xf32>
    %out = stablehlo.multiply %sum, %c : tensor<8x8xf32>
    return %out : tensor<8x8xf32>
  }
}

// -----

// Both iotas are split and each needs its shard offset added: no collective.
// CHECK-LABEL: module @iota_offset_mask
// CHECK: stablehlo.partition_id
// CHECK: stablehlo.select {{.*}} tensor<4x4xf32>
module @iota_offset_mask attributes {mhlo.num_partitions = 8 : i32, mhlo.num_replicas = 1 : i32} {
  sdy.mesh @mesh = <["x"=2, "y"=4]>
  func.func public @main(%arg0: tensor<16x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"y"}, {"x"}]>}, %arg1: tensor<16xi32> {sdy.sharding = #sdy.sharding<@mesh, [{"y"}]>}) -> (tensor<16x8xf32> {jax.result_info = "result", sdy.sharding = #sdy.sharding<@mesh, [{"y"}, {"x"}]>}) {
    %0 = stablehlo.iota dim = 0 : tensor<16xi32>
    %1 = stablehlo.iota dim = 1 : tensor<16x8xi32>
    %2 = stablehlo.broadcast_in_dim %arg1, dims = [0] : (tensor<16xi32>) -> tensor<16x1xi32>
    %3 = stablehlo.broadcast_in_dim %2, dims = [0, 1] : (tensor<16x1xi32>) -> tensor<16x8xi32>
    %4 = stablehlo.compare EQ, %1, %3, SIGNED : (tensor<16x8xi32>, tensor<16x8xi32>) -> tensor<16x8xi1>
    %5 = stablehlo.broadcast_in_dim %0, dims = [0] : (tensor<16xi32>) -> tensor<16x1xi32>
    %6 = stablehlo.convert %5 : (tensor<16x1xi32>) -> tensor<16x1xf32>
    %7 = call @_where(%4, %6, %arg0) : (tensor<16x8xi1>, tensor<16x1xf32>, tensor<16x8xf32>) -> tensor<16x8xf32>
    return %7 : tensor<16x8xf32>
  }
  func.func private @_where(%arg0: tensor<16x8xi1>, %arg1: tensor<16x1xf32>, %arg2: tensor<16x8xf32>) -> tensor<16x8xf32> {
    %0 = stablehlo.broadcast_in_dim %arg1, dims = [0, 1] : (tensor<16x1xf32>) -> tensor<16x8xf32>
    %1 = stablehlo.select %arg0, %0, %arg2 : tensor<16x8xi1>, tensor<16x8xf32>
    return %1 : tensor<16x8xf32>
  }
}

// -----

// Manual over x only, with the axis index read inside a branch and y left to the partitioner: one all_reduce over y for the row sums.
// CHECK-LABEL: module @manual_partial_axis_index
// CHECK: stablehlo.case
// CHECK: stablehlo.all_reduce{{.*}}dense<{{\[\[}}0, 1, 2, 3], [4, 5, 6, 7]]>
module @manual_partial_axis_index attributes {mhlo.num_partitions = 8 : i32, mhlo.num_replicas = 1 : i32} {
  sdy.mesh @mesh = <["x"=2, "y"=4]>
  func.func public @main(%arg0: tensor<4x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {"y"}]>}, %arg1: tensor<i32> {sdy.sharding = #sdy.sharding<@mesh, []>}) -> (tensor<4x8xf32> {jax.result_info = "result", sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {"y"}]>}) {
    %0 = sdy.manual_computation(%arg0, %arg1) in_shardings=[<@mesh, [{"x", ?}, {?}]>, <@mesh, []>] out_shardings=[<@mesh, [{"x", ?}, {?}]>] manual_axes={"x"} (%arg2: tensor<2x8xf32>, %arg3: tensor<i32>) {
      %1 = sdy.manual_computation() in_shardings=[] out_shardings=[<@mesh, []>] manual_axes={"y"} () {
        %c_1 = stablehlo.constant dense<4> : tensor<ui32>
        %c_2 = stablehlo.constant dense<2> : tensor<ui32>
        %19 = stablehlo.partition_id : tensor<ui32>
        %20 = stablehlo.divide %19, %c_1 : tensor<ui32>
        %21 = stablehlo.remainder %20, %c_2 : tensor<ui32>
        %22 = stablehlo.convert %21 : (tensor<ui32>) -> tensor<i32>
        sdy.return %22 : tensor<i32>
      } : () -> tensor<i32>
      %c = stablehlo.constant dense<1> : tensor<i32>
      %2 = stablehlo.add %1, %c : tensor<i32>
      %3 = sdy.sharding_constraint %2 <@mesh, []> : tensor<i32>
      %4 = stablehlo.convert %3 : (tensor<i32>) -> tensor<f32>
      %5 = sdy.sharding_constraint %4 <@mesh, []> : tensor<f32>
      %c_0 = stablehlo.constant dense<0> : tensor<i32>
      %6 = stablehlo.compare GE, %arg3, %c_0, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
      %7 = stablehlo.convert %6 : (tensor<i1>) -> tensor<i32>
      %8 = sdy.sharding_constraint %7 <@mesh, []> : tensor<i32>
      %9 = "stablehlo.case"(%8) ({
        stablehlo.return %arg2 : tensor<2x8xf32>
      }, {
        %19 = stablehlo.broadcast_in_dim %5, dims = [] : (tensor<f32>) -> tensor<2x8xf32>
        %20 = sdy.sharding_constraint %19 <@mesh, [{?}, {?}]> : tensor<2x8xf32>
        %21 = stablehlo.multiply %arg2, %20 : tensor<2x8xf32>
        %22 = sdy.sharding_constraint %21 <@mesh, [{?}, {?}]> : tensor<2x8xf32>
        stablehlo.return %22 : tensor<2x8xf32>
      }) : (tensor<i32>) -> tensor<2x8xf32>
      %10 = sdy.sharding_constraint %9 <@mesh, [{?}, {?}]> : tensor<2x8xf32>
      %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
      %11 = stablehlo.reduce(%arg2 init: %cst) applies stablehlo.add across dimensions = [1] : (tensor<2x8xf32>, tensor<f32>) -> tensor<2xf32>
      %12 = sdy.sharding_constraint %11 <@mesh, [{?}]> : tensor<2xf32>
      %13 = stablehlo.broadcast_in_dim %12, dims = [0] : (tensor<2xf32>) -> tensor<2x1xf32>
      %14 = sdy.sharding_constraint %13 <@mesh, [{?}, {?}]> : tensor<2x1xf32>
      %15 = stablehlo.broadcast_in_dim %14, dims = [0, 1] : (tensor<2x1xf32>) -> tensor<2x8xf32>
      %16 = sdy.sharding_constraint %15 <@mesh, [{?}, {?}]> : tensor<2x8xf32>
      %17 = stablehlo.add %10, %16 : tensor<2x8xf32>
      %18 = sdy.sharding_constraint %17 <@mesh, [{?}, {?}]> : tensor<2x8xf32>
      sdy.return %18 : tensor<2x8xf32>
    } : (tensor<4x8xf32>, tensor<i32>) -> tensor<4x8xf32>
    return %0 : tensor<4x8xf32>
  }
}

// -----

// Ties are frequent and the lowest global index must win: the shards agree on each row's extremum, and then on the least index that has it.
// CHECK-LABEL: module @argmax_sharded_ties
// CHECK: stablehlo.all_reduce
// CHECK: stablehlo.maximum
// CHECK: -> tensor<3xi32>
// CHECK: stablehlo.all_reduce
// CHECK: stablehlo.minimum
// CHECK: -> tensor<3xi32>
// CHECK: stablehlo.all_reduce
// CHECK: stablehlo.minimum
// CHECK: -> tensor<1x6xi32>
module @argmax_sharded_ties attributes {mhlo.num_partitions = 8 : i32, mhlo.num_replicas = 1 : i32} {
  sdy.mesh @mesh = <["x"=2, "y"=4]>
  func.func public @main(%arg0: tensor<6x400xi32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {"y"}]>}) -> (tensor<6xi32> {jax.result_info = "result[0]", sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}, tensor<6xi32> {jax.result_info = "result[1]", sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}) {
    %0 = call @argmax(%arg0) : (tensor<6x400xi32>) -> tensor<6xi32>
    %1 = call @argmin(%arg0) : (tensor<6x400xi32>) -> tensor<6xi32>
    return %0, %1 : tensor<6xi32>, tensor<6xi32>
  }
  func.func private @argmax(%arg0: tensor<6x400xi32>) -> tensor<6xi32> {
    %0 = stablehlo.iota dim = 1 : tensor<6x400xi32>
    %c = stablehlo.constant dense<-2147483648> : tensor<i32>
    %c_0 = stablehlo.constant dense<0> : tensor<i32>
    %1:2 = stablehlo.reduce(%arg0 init: %c), (%0 init: %c_0) across dimensions = [1] : (tensor<6x400xi32>, tensor<6x400xi32>, tensor<i32>, tensor<i32>) -> (tensor<6xi32>, tensor<6xi32>)
     reducer(%arg1: tensor<i32>, %arg3: tensor<i32>) (%arg2: tensor<i32>, %arg4: tensor<i32>)  {
      %2 = stablehlo.compare GT, %arg1, %arg3, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
      %3 = stablehlo.compare NE, %arg1, %arg1, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
      %4 = stablehlo.or %2, %3 : tensor<i1>
      %5 = stablehlo.compare EQ, %arg1, %arg3, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
      %6 = stablehlo.compare LT, %arg2, %arg4, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
      %7 = stablehlo.and %5, %6 : tensor<i1>
      %8 = stablehlo.or %4, %7 : tensor<i1>
      %9 = stablehlo.select %4, %arg1, %arg3 : tensor<i1>, tensor<i32>
      %10 = stablehlo.select %8, %arg2, %arg4 : tensor<i1>, tensor<i32>
      stablehlo.return %9, %10 : tensor<i32>, tensor<i32>
    }
    return %1#1 : tensor<6xi32>
  }
  func.func private @argmin(%arg0: tensor<6x400xi32>) -> tensor<6xi32> {
    %0 = stablehlo.iota dim = 1 : tensor<6x400xi32>
    %c = stablehlo.constant dense<2147483647> : tensor<i32>
    %c_0 = stablehlo.constant dense<0> : tensor<i32>
    %1:2 = stablehlo.reduce(%arg0 init: %c), (%0 init: %c_0) across dimensions = [1] : (tensor<6x400xi32>, tensor<6x400xi32>, tensor<i32>, tensor<i32>) -> (tensor<6xi32>, tensor<6xi32>)
     reducer(%arg1: tensor<i32>, %arg3: tensor<i32>) (%arg2: tensor<i32>, %arg4: tensor<i32>)  {
      %2 = stablehlo.compare LT, %arg1, %arg3, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
      %3 = stablehlo.compare NE, %arg1, %arg1, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
      %4 = stablehlo.or %2, %3 : tensor<i1>
      %5 = stablehlo.compare EQ, %arg1, %arg3, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
      %6 = stablehlo.compare LT, %arg2, %arg4, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
      %7 = stablehlo.and %5, %6 : tensor<i1>
      %8 = stablehlo.or %4, %7 : tensor<i1>
      %9 = stablehlo.select %4, %arg1, %arg3 : tensor<i1>, tensor<i32>
      %10 = stablehlo.select %8, %arg2, %arg4 : tensor<i1>, tensor<i32>
      stablehlo.return %9, %10 : tensor<i32>, tensor<i32>
    }
    return %1#1 : tensor<6xi32>
  }
}

// -----

// Two axes on two dims merge onto a third: all_to_all only (one over all 8 devices is enough), never the full tensor.
// CHECK-LABEL: module @reshard_merge_axes
// CHECK: stablehlo.all_to_all{{.*}}split_count = 8
module @reshard_merge_axes attributes {mhlo.num_partitions = 8 : i32, mhlo.num_replicas = 1 : i32} {
  sdy.mesh @mesh = <["x"=4, "y"=2]>
  func.func public @main(%arg0: tensor<4x16x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"y"}, {}, {"x"}]>}) -> (tensor<4x16x8xf32> {jax.result_info = "result", sdy.sharding = #sdy.sharding<@mesh, [{}, {"x", "y"}, {}]>}) {
    %cst = stablehlo.constant dense<2.000000e+00> : tensor<f32>
    %0 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f32>) -> tensor<4x16x8xf32>
    %1 = stablehlo.multiply %arg0, %0 : tensor<4x16x8xf32>
    return %1 : tensor<4x16x8xf32>
  }
}

// -----

// The bits must equal the one-device bits exactly (the counters are global iotas): no collective.
// CHECK-LABEL: module @rng_bits_sharded
// CHECK: -> (tensor<7x3xui32>
module @rng_bits_sharded attributes {mhlo.num_partitions = 8 : i32, mhlo.num_replicas = 1 : i32} {
  sdy.mesh @mesh = <["x"=2, "y"=4]>
  func.func public @main(%arg0: tensor<2xui32> {sdy.sharding = #sdy.sharding<@mesh, [{}]>}) -> (tensor<28x6xui32> {jax.result_info = "result", sdy.sharding = #sdy.sharding<@mesh, [{"y"}, {"x"}]>}) {
    %0 = stablehlo.slice %arg0 [0:1] : (tensor<2xui32>) -> tensor<1xui32>
    %1 = stablehlo.reshape %0 : (tensor<1xui32>) -> tensor<ui32>
    %2 = stablehlo.slice %arg0 [1:2] : (tensor<2xui32>) -> tensor<1xui32>
    %3 = stablehlo.reshape %2 : (tensor<1xui32>) -> tensor<ui32>
    %4 = stablehlo.iota dim = 0 : tensor<28x6xui64>
    %5 = stablehlo.iota dim = 1 : tensor<28x6xui64>
    %c = stablehlo.constant dense<6> : tensor<ui64>
    %6 = stablehlo.broadcast_in_dim %c, dims = [] : (tensor<ui64>) -> tensor<28x6xui64>
    %7 = stablehlo.multiply %6, %4 : tensor<28x6xui64>
    %c_0 = stablehlo.constant dense<1> : tensor<ui64>
    %8 = stablehlo.broadcast_in_dim %c_0, dims = [] : (tensor<ui64>) -> tensor<28x6xui64>
    %9 = stablehlo.multiply %8, %5 : tensor<28x6xui64>
    %10 = stablehlo.add %7, %9 : tensor<28x6xui64>
    %c_1 = stablehlo.constant dense<32> : tensor<ui64>
    %11 = stablehlo.broadcast_in_dim %c_1, dims = [] : (tensor<ui64>) -> tensor<28x6xui64>
    %12 = stablehlo.shift_right_logical %10, %11 : tensor<28x6xui64>
    %13 = stablehlo.convert %10 : (tensor<28x6xui64>) -> tensor<28x6xui32>
    %14 = stablehlo.convert %12 : (tensor<28x6xui64>) -> tensor<28x6xui32>
    %15:2 = call @threefry2x32(%1, %3, %14, %13) : (tensor<ui32>, tensor<ui32>, tensor<28x6xui32>, tensor<28x6xui32>) -> (tensor<28x6xui32>, tensor<28x6xui32>)
    %16 = stablehlo.xor %15#0, %15#1 : tensor<28x6xui32>
    return %16 : tensor<28x6xui32>
  }
  func.func private @threefry2x32(%arg0: tensor<ui32>, %arg1: tensor<ui32>, %arg2: tensor<28x6xui32>, %arg3: tensor<28x6xui32>) -> (tensor<28x6xui32>, tensor<28x6xui32>) {
    %c = stablehlo.constant dense<[13, 15, 26, 6]> : tensor<4xui32>
    %c_0 = stablehlo.constant dense<[17, 29, 16, 24]> : tensor<4xui32>
    %0 = stablehlo.xor %arg0, %arg1 : tensor<ui32>
    %c_1 = stablehlo.constant dense<466688986> : tensor<ui32>
    %1 = stablehlo.xor %0, %c_1 : tensor<ui32>
    %2 = stablehlo.broadcast_in_dim %arg0, dims = [] : (tensor<ui32>) -> tensor<28x6xui32>
    %3 = stablehlo.add %arg2, %2 : tensor<28x6xui32>
    %4 = stablehlo.broadcast_in_dim %arg1, dims = [] : (tensor<ui32>) -> tensor<28x6xui32>
    %5 = stablehlo.add %arg3, %4 : tensor<28x6xui32>
    %c_2 = stablehlo.constant dense<0> : tensor<i32>
    %c_3 = stablehlo.constant dense<0> : tensor<i32>
    %6:9 = stablehlo.while(%iterArg = %c_3, %iterArg_4 = %c_2, %iterArg_5 = %3, %iterArg_6 = %5, %iterArg_7 = %arg1, %iterArg_8 = %1, %iterArg_9 = %arg0, %iterArg_10 = %c, %iterArg_11 = %c_0) : tensor<i32>, tensor<i32>, tensor<28x6xui32>, tensor<28x6xui32>, tensor<ui32>, tensor<ui32>, tensor<ui32>, tensor<4xui32>, tensor<4xui32>
    cond {
      %c_12 = stablehlo.constant dense<5> : tensor<i32>
      %7 = stablehlo.compare LT, %iterArg, %c_12, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
      stablehlo.return %7 : tensor<i1>
    } do {
      %7:8 = func.call @closed_call(%iterArg_4, %iterArg_5, %iterArg_6, %iterArg_7, %iterArg_8, %iterArg_9, %iterArg_10, %iterArg_11) : (tensor<i32>, tensor<28x6xui32>, tensor<28x6xui32>, tensor<ui32>, tensor<ui32>, tensor<ui32>, tensor<4xui32>, tensor<4xui32>) -> (tensor<i32>, tensor<28x6xui32>, tensor<28x6xui32>, tensor<ui32>, tensor<ui32>, tensor<ui32>, tensor<4xui32>, tensor<4xui32>)
      %c_12 = stablehlo.constant dense<1> : tensor<i32>
      %8 = stablehlo.add %iterArg, %c_12 : tensor<i32>
      stablehlo.return %8, %7#0, %7#1, %7#2, %7#3, %7#4, %7#5, %7#6, %7#7 : tensor<i32>, tensor<i32>, tensor<28x6xui32>, tensor<28x6xui32>, tensor<ui32>, tensor<ui32>, tensor<ui32>, tensor<4xui32>, tensor<4xui32>
    }
    return %6#2, %6#3 : tensor<28x6xui32>, tensor<28x6xui32>
  }
  func.func private @closed_call(%arg0: tensor<i32>, %arg1: tensor<28x6xui32>, %arg2: tensor<28x6xui32>, %arg3: tensor<ui32>, %arg4: tensor<ui32>, %arg5: tensor<ui32>, %arg6: tensor<4xui32>, %arg7: tensor<4xui32>) -> (tensor<i32>, tensor<28x6xui32>, tensor<28x6xui32>, tensor<ui32>, tensor<ui32>, tensor<ui32>, tensor<4xui32>, tensor<4xui32>) {
    %c = stablehlo.constant dense<1> : tensor<i32>
    %0 = stablehlo.add %arg0, %c : tensor<i32>
    %1 = stablehlo.slice %arg6 [0:1] : (tensor<4xui32>) -> tensor<1xui32>
    %2 = stablehlo.reshape %1 : (tensor<1xui32>) -> tensor<ui32>
    %3 = stablehlo.add %arg1, %arg2 : tensor<28x6xui32>
    %4 = stablehlo.broadcast_in_dim %2, dims = [] : (tensor<ui32>) -> tensor<28x6xui32>
    %5 = stablehlo.shift_left %arg2, %4 : tensor<28x6xui32>
    %c_0 = stablehlo.constant dense<32> : tensor<ui32>
    %6 = stablehlo.subtract %c_0, %2 : tensor<ui32>
    %7 = stablehlo.broadcast_in_dim %6, dims = [] : (tensor<ui32>) -> tensor<28x6xui32>
    %8 = stablehlo.shift_right_logical %arg2, %7 : tensor<28x6xui32>
    %9 = stablehlo.or %5, %8 : tensor<28x6xui32>
    %10 = stablehlo.xor %3, %9 : tensor<28x6xui32>
    %11 = stablehlo.slice %arg6 [1:2] : (tensor<4xui32>) -> tensor<1xui32>
    %12 = stablehlo.reshape %11 : (tensor<1xui32>) -> tensor<ui32>
    %13 = stablehlo.add %3, %10 : tensor<28x6xui32>
    %14 = stablehlo.broadcast_in_dim %12, dims = [] : (tensor<ui32>) -> tensor<28x6xui32>
    %15 = stablehlo.shift_left %10, %14 : tensor<28x6xui32>
    %c_1 = stablehlo.constant dense<32> : tensor<ui32>
    %16 = stablehlo.subtract %c_1, %12 : tensor<ui32>
    %17 = stablehlo.broadcast_in_dim %16, dims = [] : (tensor<ui32>) -> tensor<28x6xui32>
    %18 = stablehlo.shift_right_logical %10, %17 : tensor<28x6xui32>
    %19 = stablehlo.or %15, %18 : tensor<28x6xui32>
    %20 = stablehlo.xor %13, %19 : tensor<28x6xui32>
    %21 = stablehlo.slice %arg6 [2:3] : (tensor<4xui32>) -> tensor<1xui32>
    %22 = stablehlo.reshape %21 : (tensor<1xui32>) -> tensor<ui32>
    %23 = stablehlo.add %13, %20 : tensor<28x6xui32>
    %24 = stablehlo.broadcast_in_dim %22, dims = [] : (tensor<ui32>) -> tensor<28x6xui32>
    %25 = stablehlo.shift_left %20, %24 : tensor<28x6xui32>
    %c_2 = stablehlo.constant dense<32> : tensor<ui32>
    %26 = stablehlo.subtract %c_2, %22 : tensor<ui32>
    %27 = stablehlo.broadcast_in_dim %26, dims = [] : (tensor<ui32>) -> tensor<28x6xui32>
    %28 = stablehlo.shift_right_logical %20, %27 : tensor<28x6xui32>
    %29 = stablehlo.or %25, %28 : tensor<28x6xui32>
    %30 = stablehlo.xor %23, %29 : tensor<28x6xui32>
    %31 = stablehlo.slice %arg6 [3:4] : (tensor<4xui32>) -> tensor<1xui32>
    %32 = stablehlo.reshape %31 : (tensor<1xui32>) -> tensor<ui32>
    %33 = stablehlo.add %23, %30 : tensor<28x6xui32>
    %34 = stablehlo.broadcast_in_dim %32, dims = [] : (tensor<ui32>) -> tensor<28x6xui32>
    %35 = stablehlo.shift_left %30, %34 : tensor<28x6xui32>
    %c_3 = stablehlo.constant dense<32> : tensor<ui32>
    %36 = stablehlo.subtract %c_3, %32 : tensor<ui32>
    %37 = stablehlo.broadcast_in_dim %36, dims = [] : (tensor<ui32>) -> tensor<28x6xui32>
    %38 = stablehlo.shift_right_logical %30, %37 : tensor<28x6xui32>
    %39 = stablehlo.or %35, %38 : tensor<28x6xui32>
    %40 = stablehlo.xor %33, %39 : tensor<28x6xui32>
    %41 = stablehlo.broadcast_in_dim %arg3, dims = [] : (tensor<ui32>) -> tensor<28x6xui32>
    %42 = stablehlo.add %33, %41 : tensor<28x6xui32>
    %43 = stablehlo.broadcast_in_dim %arg4, dims = [] : (tensor<ui32>) -> tensor<28x6xui32>
    %44 = stablehlo.add %40, %43 : tensor<28x6xui32>
    %c_4 = stablehlo.constant dense<1> : tensor<i32>
    %45 = stablehlo.add %arg0, %c_4 : tensor<i32>
    %46 = stablehlo.convert %45 : (tensor<i32>) -> tensor<ui32>
    %47 = stablehlo.broadcast_in_dim %46, dims = [] : (tensor<ui32>) -> tensor<28x6xui32>
    %48 = stablehlo.add %44, %47 : tensor<28x6xui32>
    return %0, %42, %48, %arg4, %arg5, %arg3, %arg7, %arg6 : tensor<i32>, tensor<28x6xui32>, tensor<28x6xui32>, tensor<ui32>, tensor<ui32>, tensor<ui32>, tensor<4xui32>, tensor<4xui32>
  }
}

// -----

// The product is unreduced over x and y and the result is split on y only: the sum must cover both axes (cheapest: reduce_scatter over y, then all_reduce over x).
// CHECK-LABEL: module @unreduced_to_mixed
// CHECK: stablehlo.reduce_scatter
// CHECK: stablehlo.all_{{reduce|gather}}
// CHECK: return {{.*}} : tensor<40x30xf32>
module @unreduced_to_mixed attributes {mhlo.num_partitions = 8 : i32, mhlo.num_replicas = 1 : i32} {
  sdy.mesh @mesh = <["x"=2, "y"=2, "z"=2]>
  func.func public @main(%arg0: tensor<80x16xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"x", "y"}]>}, %arg1: tensor<16x60xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x", "y"}, {"z"}]>}) -> (tensor<80x60xf32> {jax.result_info = "result", sdy.sharding = #sdy.sharding<@mesh, [{"y"}, {"z"}]>}) {
    %0 = stablehlo.dot_general %arg0, %arg1, contracting_dims = [1] x [0], precision = [DEFAULT, DEFAULT] : (tensor<80x16xf32>, tensor<16x60xf32>) -> tensor<80x60xf32>
    %1 = sdy.sharding_constraint %0 <@mesh, [{}, {"z"}], unreduced={"x", "y"}> : tensor<80x60xf32>
    %2 = sdy.sharding_constraint %1 <@mesh, [{"y"}, {"z"}]> : tensor<80x60xf32>
    return %2 : tensor<80x60xf32>
  }
}
