// RUN: shardpass-opt --import-shardings --split-input-file --verify-diagnostics %s

// expected-error @below {{sharding `{devices=[2,1,4]<=[8]}` is for rank 3, but tensor<8x8xf32> has rank 2; if the last count is the number of copies, add `last_tile_dim_replicate`}}
func.func @main(%a: tensor<8x8xf32> {mhlo.sharding = "{devices=[2,1,4]<=[8]}"}) {
  return
}

// -----

func.func @main(%a: tensor<8x8xf32>) -> tensor<8x8xf32> {
  // expected-error @below {{is for rank 1, but tensor<8x8xf32> has rank 2; give one tile count for each dimension, 1 where it is not split}}
  %0 = stablehlo.sine %a {mhlo.sharding = "{devices=[2]<=[2]}"} : tensor<8x8xf32>
  return %0 : tensor<8x8xf32>
}

// -----

// expected-error @below {{`{devices=[4]0,1,1,3}` of tensor<8xf32>: device 1 is listed twice and device 2 never; list each once}}
func.func @main(%a: tensor<8xf32> {mhlo.sharding = "{devices=[4]0,1,1,3}"}) {
  return
}

// -----

// expected-error @below {{`{devices=[4]0,1,2,4}` of tensor<8xf32>: device 4 is out of range; 4 devices have the ids 0 to 3}}
func.func @main(%a: tensor<8xf32> {mhlo.sharding = "{devices=[4]0,1,2,4}"}) {
  return
}

// -----

module attributes {mhlo.num_partitions = 2 : i32} {
  // expected-error @below {{`{maximal device=2}` of tensor<8xf32> names device 2, which is out of range; the program has the devices 0 to 1}}
  func.func @main(%a: tensor<8xf32> {mhlo.sharding = "{maximal device=2}"}) {
    return
  }
}

// -----

// expected-error @below {{of tensor<8xf32>: unknown axis 'z'; the mesh has 'x', 'y'}}
func.func @main(%a: tensor<8xf32> {mhlo.sharding = "{mesh['x'=2,'y'=2], [{'z'}]}"}) {
  return
}

// -----

sdy.mesh @m = <["x"=2, "y"=2]>
// expected-error @below {{`#sdy.sharding<@m, [{"z"}]>` of tensor<8xf32>: unknown axis 'z'; the mesh has 'x', 'y'}}
func.func @main(%a: tensor<8xf32> {sdy.sharding = #sdy.sharding<@m, [{"z"}]>}) {
  return
}

// -----

sdy.mesh @m = <["x"=2, "y"=2]>
// expected-error @below {{is for rank 2, but tensor<8xf32> has rank 1; give one `{...}` for each dimension}}
func.func @main(%a: tensor<8xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {}]>}) {
  return
}

// -----

sdy.mesh @m = <["x"=2, "y"=2]>
func.func @main(%a: tensor<8x4xf32>) {
  // expected-error @below {{of tensor<8x4xf32>: axis 'x' is used twice; an axis may appear in one place only}}
  %0 = sdy.sharding_constraint %a <@m, [{"x"}, {"x"}]> : tensor<8x4xf32>
  return
}

// -----

sdy.mesh @m = <["x"=2, "y"=2]>
// expected-error @below {{is for rank 0, but tensor<4xi1> has rank 1}}
func.func @main(%a: tensor<8xf32>, %b: tensor<4xi1>) -> (tensor<8xf32>, tensor<4xi1> {sdy.sharding = #sdy.sharding<@m, []>}) {
  return %a, %b : tensor<8xf32>, tensor<4xi1>
}

// -----

module attributes {mhlo.frontend_attributes = {xla.sdy.meshes = "{m = #sdy.mesh<[\22x\22=2]>}"}} {
  // expected-error @below {{unknown mesh @n; there is @m}}
  func.func @main(%a: tensor<8xf32> {mhlo.frontend_attributes = {xla.sdy.sharding = "#sdy.sharding<@n, [{}]>"}}) {
    return
  }
}

// -----

module attributes {mhlo.num_partitions = 8 : i32} {
  // expected-error @below {{`{devices=[4]<=[4]}` of tensor<8xf32> is for 4 devices, but the program has 8 (mhlo.num_partitions); to keep 2 copies of each tile, append the count 2 and `last_tile_dim_replicate`}}
  func.func @main(%a: tensor<8xf32> {mhlo.sharding = "{devices=[4]<=[4]}"}) {
    return
  }
}

// -----

module attributes {mhlo.num_partitions = 8 : i32} {
  sdy.mesh @m = <["x"=4]>
  // expected-error @below {{of tensor<8xf32> is for 4 devices, but the program has 8 (mhlo.num_partitions); the mesh must cover all devices}}
  func.func @main(%a: tensor<8xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}]>}) {
    return
  }
}

// -----

// expected-error @below {{it needs more devices than the limit of 1048576}}
func.func @main(%a: tensor<8x8xf32> {mhlo.sharding = "{devices=[1000000,1000000]<=[1000000000000]}"}) {
  return
}

// -----

// expected-error @below {{there are 3 shardings for 2 values; give one for each}}
func.func @main(%a: tuple<tensor<8xf32>, tensor<8xf32>> {mhlo.sharding = "{{replicated}, {replicated}, {devices=[2]<=[2]}}"}) {
  return
}

// -----

// expected-error @below {{mhlo.sharding is a string, such as "{replicated}", but here it is 4 : i64}}
func.func @main(%a: tensor<8xf32> {mhlo.sharding = 4}) {
  return
}

// -----

// expected-error @below {{tensor<?x8xf32> has dynamic dimensions, so it cannot be split; give static shapes with --argument-shapes}}
func.func @main(%a: tensor<?x8xf32> {mhlo.sharding = "{devices=[2,1]<=[2]}"}) {
  return
}

// -----

func.func @main() {
  call @ping() : () -> ()
  return
}
func.func private @ping() {
  call @pong() : () -> ()
  return
}
func.func private @pong() {
  // expected-error @below {{recursive call (@ping -> @pong -> @ping); write the recursion as a stablehlo.while loop}}
  call @ping() : () -> ()
  return
}

// -----

func.func @main(%a: tensor<8xf32>) -> tensor<4xf32> {
  // expected-error @below {{@Sharding must return the types that it is given, but its type is (tensor<8xf32>) -> (tensor<4xf32>)}}
  %0 = stablehlo.custom_call @Sharding(%a) {mhlo.sharding = "{devices=[2]<=[2]}"} : (tensor<8xf32>) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}

// -----

func.func @main(%a: tensor<7xf32> {mhlo.sharding = "{devices=[2]<=[2]}"}) -> tensor<4xf32> {
  // expected-error @below {{does not cut tensor<7xf32> into tensor<4xf32>; manual axes must come first in their dimension and divide it}}
  %0 = stablehlo.custom_call @SPMDFullToShardShape(%a) {mhlo.sharding = "{manual}"} : (tensor<7xf32>) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}

// -----

// expected-error @below {{a per-device value of type tensor<4xf32> meets one that is split over the same devices}}
func.func @main(%a: tensor<4xf32> {mhlo.sharding = "{manual}"}, %b: tensor<4xf32> {mhlo.sharding = "{devices=[2]<=[2]}"}) -> tensor<4xf32> {
  %0 = stablehlo.add %a, %b : tensor<4xf32>
  return %0 : tensor<4xf32>
}

// -----

// expected-error @below {{the module has no function to partition}}
module {
  func.func private @declared()
}
