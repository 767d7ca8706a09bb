// RUN: shardpass-opt --to-replica-form --split-input-file --verify-diagnostics %s \
// RUN:   | filecheck %s --implicit-check-not=channel_handle --implicit-check-not=use_global_device_ids

// Partitions become replicas, and groups keep their devices.
// CHECK: mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 4 : i32, mhlo.spmd_output_sharding
module attributes {mhlo.num_partitions = 4 : i32, mhlo.spmd_parameters_shardings = [],
                   mhlo.spmd_output_sharding = "{devices=[4]<=[4]}"} {
  func.func @main() -> tensor<2xui32> {
    // CHECK: %[[ID:.*]] = stablehlo.replica_id
    // CHECK: %[[ZERO:.*]] = stablehlo.constant dense<0> : tensor<ui32>
    // CHECK: stablehlo.add %[[ID]], %[[ZERO]]
    %partition = stablehlo.partition_id : tensor<ui32>
    %replica = stablehlo.replica_id : tensor<ui32>
    %sum = stablehlo.add %partition, %replica : tensor<ui32>
    %0 = stablehlo.reshape %sum : (tensor<ui32>) -> tensor<1xui32>
    // CHECK: all_gather{{.*}}dense<{{\[\[}}0, 2], [1, 3]]>
    %1 = "stablehlo.all_gather"(%0) {all_gather_dim = 0 : i64, replica_groups = dense<[[0, 2], [1, 3]]> : tensor<2x2xi64>,
        channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>, use_global_device_ids}
        : (tensor<1xui32>) -> tensor<2xui32>
    // CHECK: collective_permute{{.*}}dense<{{\[\[}}0, 1]]>
    %2 = "stablehlo.collective_permute"(%1) {source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>,
        channel_handle = #stablehlo.channel_handle<handle = 2, type = 1>} : (tensor<2xui32>) -> tensor<2xui32>
    return %2 : tensor<2xui32>
  }
}

// -----

// Groups that listed the one replica: with a channel they meant all its partitions, without one each device alone.
module attributes {mhlo.num_partitions = 2 : i32, mhlo.spmd_parameters_shardings = ["{devices=[2]<=[2]}"],
                   mhlo.spmd_output_sharding = "{replicated}"} {
  func.func @main(%x: tensor<1xf32>) -> tensor<2xf32> {
    // CHECK: all_gather{{.*}}dense<{{\[\[}}0], [1]]>
    %0 = "stablehlo.all_gather"(%x) {all_gather_dim = 0 : i64, replica_groups = dense<0> : tensor<1x1xi64>}
        : (tensor<1xf32>) -> tensor<1xf32>
    // CHECK: all_gather{{.*}}dense<{{\[\[}}0, 1]]>
    %1 = "stablehlo.all_gather"(%0) {all_gather_dim = 0 : i64, replica_groups = dense<0> : tensor<1x1xi64>,
        channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>} : (tensor<1xf32>) -> tensor<2xf32>
    return %1 : tensor<2xf32>
  }
}

// -----

// expected-error @+1 {{the replica form needs one replica, and this program has 2}}
module attributes {mhlo.num_partitions = 2 : i32, mhlo.num_replicas = 2 : i32, mhlo.spmd_output_sharding = "{}"} {
  func.func @main() {
    return
  }
}

// -----

// expected-error @+1 {{the module is not in the partition form}}
module attributes {mhlo.num_partitions = 2 : i32} {
  func.func @main() {
    return
  }
}
