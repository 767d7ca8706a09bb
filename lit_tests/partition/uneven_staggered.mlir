// RUN: shardpass-opt -O0 %s | filecheck %s --implicit-check-not=stablehlo.all_ --implicit-check-not=stablehlo.collective_ --implicit-check-not=stablehlo.reduce_scatter
// RUN: sed 's/3xf32/300xf32/g; s/0:3]/0:300]/' %s | shardpass-opt --max-bytes 9600 -o /dev/null
// RUN: shardpass-opt -O0 --verify %s -o /dev/null
// RUN: shardpass-opt --verify %s -o /dev/null

// Nine rows lie as 3, 3, 3, 0. Both slices share one message, and padding reaches neither reduction.
// With rows of three numbers the search would rather save three launches than 12 bytes, so it is given wider ones:
// of those, the permutes and reductions below move 9,600 bytes, and gathering the array 10,800.
// CHECK: stablehlo.collective_permute{{.*}}(tensor<3x3xf32>)
// CHECK: stablehlo.collective_permute{{.*}}(tensor<2x3xf32>)
// CHECK-COUNT-2: stablehlo.all_reduce
module @uneven_staggered attributes {mhlo.num_partitions = 4 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%faces: tensor<9x3xf32> {mhlo.sharding = "{devices=[4,1]<=[4]}"}) -> (tensor<8x3xf32> {mhlo.sharding = "{devices=[4,1]<=[4]}"}, tensor<3xf32> {mhlo.sharding = "{replicated}"}, tensor<3xf32> {mhlo.sharding = "{replicated}"}) {
    %hi = stablehlo.slice %faces [1:9, 0:3] : (tensor<9x3xf32>) -> tensor<8x3xf32>
    %lo = stablehlo.slice %faces [0:8, 0:3] : (tensor<9x3xf32>) -> tensor<8x3xf32>
    %diff = stablehlo.subtract %hi, %lo : tensor<8x3xf32>
    %back = stablehlo.reverse %diff, dims = [0] : tensor<8x3xf32>
    %two = stablehlo.constant dense<2.0> : tensor<9x3xf32>
    %neg = stablehlo.subtract %faces, %two : tensor<9x3xf32>
    %floor = stablehlo.constant dense<-1.0e+30> : tensor<f32>
    %max = stablehlo.reduce(%neg init: %floor) applies stablehlo.maximum across dimensions = [0] : (tensor<9x3xf32>, tensor<f32>) -> tensor<3xf32>
    %exp = stablehlo.exponential %faces : tensor<9x3xf32>
    %zero = stablehlo.constant dense<0.0> : tensor<f32>
    %sum = stablehlo.reduce(%exp init: %zero) applies stablehlo.add across dimensions = [0] : (tensor<9x3xf32>, tensor<f32>) -> tensor<3xf32>
    return %back, %max, %sum : tensor<8x3xf32>, tensor<3xf32>, tensor<3xf32>
  }
}
