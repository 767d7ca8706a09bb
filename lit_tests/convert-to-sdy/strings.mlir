// RUN: shardpass-opt --convert-to-sdy %s | filecheck %s
// RUN: shardpass-opt --convert-to-sdy %s | filecheck %s --check-prefix=GONE
// GONE-NOT: xla.sdy
// GONE-NOT: mhlo.sharding

// CHECK: sdy.mesh @m = <["x"=2]>
// CHECK-NEXT: @main(%arg0: tensor<8xf32> {mhlo.frontend_attributes = {mine = "kept"}, sdy.sharding = #sdy.sharding<@m, [{"x", ?}p1]>})
// CHECK-SAME: -> (tensor<8xf32> {sdy.sharding = #sdy.sharding<@m, [{}]>})
// CHECK-NEXT: sdy.sharding_group %arg0 group_id=4
// CHECK-NEXT: sdy.propagation_barrier %arg0 allowed_direction=FORWARD
// CHECK-NEXT: sdy.sharding_constraint %0 <@m, [{?}]>
// CHECK-NEXT: @kernel(%1) {sdy.sharding_rule = #sdy.op_sharding_rule<([i])->([i]) {i=8}, custom>}
// CHECK-NEXT: return %2
module attributes {mhlo.frontend_attributes = {xla.sdy.meshes = "{m = #sdy.mesh<[\22x\22=2]>}"}} {
  func.func @main(%a: tensor<8xf32> {mhlo.sharding = "{devices=[2]<=[2]}",
      mhlo.frontend_attributes = {mine = "kept", xla.sdy.sharding = "#sdy.sharding<@m, [{\22x\22, ?}p1]>"}}) -> tensor<8xf32> {
    %0 = stablehlo.custom_call @xla.sdy.ShardingGroup(%a)
      {mhlo.frontend_attributes = {xla.sdy.sharding_group_id = "4 : i64"}} : (tensor<8xf32>) -> tuple<>
    %1 = stablehlo.custom_call @xla.sdy.PropagationBarrier(%a)
      {mhlo.frontend_attributes = {xla.sdy.allowed_direction = "1 : i32"}} : (tensor<8xf32>) -> tensor<8xf32>
    %2 = stablehlo.custom_call @Sharding(%1) {mhlo.sharding = "{replicated}",
      mhlo.frontend_attributes = {xla.sdy.sharding = "#sdy.sharding_per_value<[<@m, [{?}]>]>"}} : (tensor<8xf32>) -> tensor<8xf32>
    %3 = stablehlo.custom_call @kernel(%2) {mhlo.frontend_attributes =
      {xla.sdy.sharding_rule = "#sdy.op_sharding_rule<([i])->([i]) {i=8}, custom>"}} : (tensor<8xf32>) -> tensor<8xf32>
    %4 = stablehlo.custom_call @xla.sdy.FuncResultSharding(%3)
      {mhlo.frontend_attributes = {xla.sdy.sharding = "#sdy.sharding_per_value<[<@m, [{}]>]>"}} : (tensor<8xf32>) -> tensor<8xf32>
    return %4 : tensor<8xf32>
  }
}
