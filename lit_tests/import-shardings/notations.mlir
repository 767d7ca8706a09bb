// RUN: shardpass-opt --import-shardings --split-input-file %s | filecheck %s --implicit-check-not=xla.sdy --implicit-check-not=custom_call

// Four spellings of one layout. The named one lends its axes to the others.
// CHECK-LABEL: module @spellings
// CHECK: sdy.mesh @mesh = <["x"=2, "y"=4]>
// CHECK: %arg0: tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"y"}, {"x"}]>}
// CHECK-SAME: %arg1: tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"y"}, {"x"}]>}
// CHECK-SAME: %arg2: tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"y"}, {"x"}]>}
// CHECK-SAME: %arg3: tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"y"}, {"x"}]>}
module @spellings attributes {mhlo.num_partitions = 8 : i32} {
  func.func @main(
      %v1: tensor<8x8xf32> {mhlo.sharding = "{devices=[4,2]0,4,1,5,2,6,3,7 metadata={op_name=\"a{b}\" source_line=3}}"},
      %v2: tensor<8x8xf32> {mhlo.sharding = "{ devices = [4, 2] <= [2, 4] T(1, 0) }"},
      %named: tensor<8x8xf32> {mhlo.sharding = "{mesh['x'=2,'y'=4], [{'y'}, {'x'}]}"},
      %proto: tensor<8x8xf32> {mhlo.sharding = "\08\03\1A\02\04\02\22\08\00\04\01\05\02\06\03\07"}) -> tensor<8x8xf32> {
    %0 = stablehlo.add %v1, %v2 : tensor<8x8xf32>
    %1 = stablehlo.multiply %named, %proto : tensor<8x8xf32>
    %2 = stablehlo.subtract %0, %1 : tensor<8x8xf32>
    return %2 : tensor<8x8xf32>
  }
}

// -----

// CHECK-LABEL: module @count_from_shardings attributes {mhlo.num_partitions = 6 : i32}
// CHECK: sdy.mesh @mesh = <["_axis_0"=3, "_axis_1"=2]>
// CHECK: sdy.sharding_constraint %arg0 <@mesh, [{"_axis_0"}, {?}]>
// CHECK: sdy.sharding_constraint %{{.*}} <@mesh, [{}, {"_axis_0", "_axis_1"}]>
module @count_from_shardings {
  func.func @main(%a: tensor<6x6xf32>) -> tensor<6x6xf32> {
    %0 = stablehlo.custom_call @Sharding(%a) {backend_config = "unspecified_dims=[1]", mhlo.sharding = "{devices=[3,1,2]<=[6] last_tile_dim_replicate}"} : (tensor<6x6xf32>) -> tensor<6x6xf32>
    %1 = mhlo.copy %0 {mhlo.sharding = "{devices=[1,6]<=[6]}"} : tensor<6x6xf32>
    return %1 : tensor<6x6xf32>
  }
}

// -----

// CHECK-LABEL: module @count_from_mesh attributes {mhlo.num_partitions = 12 : i32}
module @count_from_mesh {
  sdy.mesh @m = <["x"=12]>
  func.func @main(%a: tensor<6xf32>) -> tensor<6xf32> {
    return %a : tensor<6xf32>
  }
}

// -----

// CHECK-LABEL: module @strings attributes {mhlo.frontend_attributes = {kept = "yes"}, mhlo.num_partitions = 4 : i32}
// CHECK: %arg0: tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x", ?}p1, {?}]>}
// CHECK-SAME: -> (tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"y"}]>}, tensor<8x8xf32>)
// CHECK: sdy.propagation_barrier %arg0 allowed_direction=BACKWARD
// CHECK: sdy.sharding_group %{{.*}} group_id=7
// CHECK: sdy.sharding_group %{{.*}} group_id=7
module @strings attributes {mhlo.frontend_attributes = {kept = "yes", xla.sdy.meshes = "{m = #sdy.mesh<[\22x\22=2, \22y\22=2]>}"}} {
  func.func @main(%a: tensor<8x8xf32> {mhlo.frontend_attributes = {xla.sdy.sharding = "#sdy.sharding<@m, [{\22x\22, ?}p1, {?}]>"}}, %b: tensor<8x8xf32>) -> (tensor<8x8xf32>, tensor<8x8xf32>) {
    %0 = stablehlo.custom_call @xla.sdy.PropagationBarrier(%a) {mhlo.frontend_attributes = {xla.sdy.allowed_direction = "2 : i32"}} : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %1 = stablehlo.custom_call @xla.sdy.ShardingGroup(%0) {has_side_effect = true, mhlo.frontend_attributes = {xla.sdy.sharding_group_id = "7 : i64"}} : (tensor<8x8xf32>) -> tuple<>
    %2 = stablehlo.custom_call @xla.sdy.ShardingGroup(%b) {has_side_effect = true, mhlo.frontend_attributes = {xla.sdy.sharding_group_id = "7 : i64"}} : (tensor<8x8xf32>) -> tuple<>
    %3 = stablehlo.custom_call @xla.sdy.FuncResultSharding(%0) {has_side_effect = true, mhlo.frontend_attributes = {xla.sdy.sharding = "#sdy.sharding_per_value<[<@m, [{}, {\22y\22}]>]>"}} : (tensor<8x8xf32>) -> tensor<8x8xf32>
    return %3, %b : tensor<8x8xf32>, tensor<8x8xf32>
  }
}

// -----

// CHECK-LABEL: module @packed_ports
// CHECK: %arg0: tuple<tensor<8xf32>, tensor<8xf32>> {mhlo.sharding = "{{[{][{]}}devices=[4]<=[4]}, {replicated}}"}
// CHECK-SAME: -> (tuple<tensor<8xf32>> {mhlo.sharding = "{{[{][{]}}devices=[4]<=[4]}}"})
module @packed_ports attributes {mhlo.frontend_attributes = {xla.sdy.meshes = "{m = #sdy.mesh<[\22x\22=4]>}", xla.sdy.tuple_args_shardings = "#sdy.sharding_per_value<[<@m, [{\22x\22}]>, <@m, [{}]>]>"}} {
  func.func @main(%t: tuple<tensor<8xf32>, tensor<8xf32>>) -> tuple<tensor<8xf32>> {
    %b = stablehlo.get_tuple_element %t[1] : (tuple<tensor<8xf32>, tensor<8xf32>>) -> tensor<8xf32>
    %0 = stablehlo.custom_call @xla.sdy.FuncResultSharding(%b) {has_side_effect = true, mhlo.frontend_attributes = {xla.sdy.sharding = "#sdy.sharding_per_value<[<@m, [{\22x\22}]>]>"}} : (tensor<8xf32>) -> tensor<8xf32>
    %1 = stablehlo.tuple %0 {mhlo.sharding = "{{devices=[4]<=[4]}}"} : tuple<tensor<8xf32>>
    return %1 : tuple<tensor<8xf32>>
  }
}

// -----

// CHECK-LABEL: module @shard_barriers
// CHECK: sdy.propagation_barrier %arg0 allowed_direction=BACKWARD
// CHECK: sdy.propagation_barrier %{{.*}} allowed_direction=FORWARD
module @shard_barriers {
  func.func @main(%a: tensor<8xf32> {mhlo.sharding = "{devices=[4]<=[4]}"}) -> tensor<8xf32> {
    %0 = stablehlo.custom_call @ShardBarrierFrom(%a) {has_side_effect = true} : (tensor<8xf32>) -> tensor<8xf32>
    %1 = stablehlo.custom_call @ShardBarrierTo(%0) {has_side_effect = true} : (tensor<8xf32>) -> tensor<8xf32>
    return %1 : tensor<8xf32>
  }
}

// -----

// The second mesh is the first one transposed, and the third cuts one of its axes in two.
// CHECK-LABEL: module @meshes_merge
// CHECK: sdy.mesh @mesh = <["x"=4, "y"=3]>
// CHECK-NEXT: %arg0: tensor<12x12xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {"y"}]>}
// CHECK-SAME: %arg1: tensor<12x12xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"y"}, {"x":(2)2}]>}
// CHECK-SAME: %arg2: tensor<12x12xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x":(2)2}, {}]>}
module @meshes_merge {
  sdy.mesh @m = <["x"=4, "y"=3]>
  sdy.mesh @t = <["y"=3, "x"=4], device_ids=[0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11]>
  func.func @main(
      %a: tensor<12x12xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {"y"}]>},
      %b: tensor<12x12xf32> {sdy.sharding = #sdy.sharding<@t, [{"y"}, {"x":(2)2}]>},
      %c: tensor<12x12xf32> {sdy.sharding = #sdy.sharding<mesh<["a"=2, "b"=2, "c"=3]>, [{"b"}, {}]>}) -> tensor<12x12xf32> {
    %0 = stablehlo.clamp %a, %b, %c : tensor<12x12xf32>
    return %0 : tensor<12x12xf32>
  }
}

// -----

// CHECK-LABEL: module @calls
// CHECK: %[[IN:.*]] = sdy.sharding_constraint %arg0 <@mesh, [{"x"}]>
// CHECK-NEXT: %[[A:.*]] = stablehlo.negate %[[IN]] {mhlo.frontend_attributes = {group = "1"}}
// CHECK-NEXT: %[[B:.*]] = stablehlo.abs %[[A]] :
// CHECK-NEXT: %[[C:.*]] = sdy.sharding_constraint %[[B]] <@mesh, [{}]>
// CHECK-NEXT: %[[D:.*]] = stablehlo.sine %[[C]]
// CHECK-NEXT: %[[E:.*]] = sdy.sharding_constraint %[[D]] <@mesh, [{"x", ?}]>
// CHECK-NEXT: return %[[E]]
// CHECK-NOT: func.func
module @calls {
  sdy.mesh @m = <["x"=4]>
  func.func @main(%a: tensor<8xf32>) -> tensor<8xf32> {
    %0 = call @negate(%a) {mhlo.frontend_attributes = {group = "1", inlineable = "true"}} : (tensor<8xf32>) -> tensor<8xf32>
    %1 = stablehlo.composite "my.abs" %0 {decomposition = @abs} : (tensor<8xf32>) -> tensor<8xf32>
    %2 = sdy.named_computation<"f">(%1) in_shardings=[<@m, [{}]>] out_shardings=[<@m, [{"x", ?}]>] (%b: tensor<8xf32>) {
      %3 = stablehlo.sine %b : tensor<8xf32>
      sdy.return %3 : tensor<8xf32>
    } : (tensor<8xf32>) -> tensor<8xf32>
    return %2 : tensor<8xf32>
  }
  func.func private @negate(%a: tensor<8xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}]>}) -> tensor<8xf32> {
    %0 = stablehlo.negate %a : tensor<8xf32>
    return %0 : tensor<8xf32>
  }
  func.func private @abs(%a: tensor<8xf32>) -> tensor<8xf32> {
    %0 = stablehlo.abs %a : tensor<8xf32>
    return %0 : tensor<8xf32>
  }
}
