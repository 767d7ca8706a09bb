// RUN: shardpass-opt %s --split-input-file --verify-diagnostics --refine-shapes=shapes=8x4,_

// expected-error @below {{the function takes 1 arguments, but the list of shapes has 2}}
func.func @main(%a: tensor<?x4xf32>) { return }

// -----

// expected-error @below {{the shape 8x4 does not fit argument 0, tensor<?x5xf32>}}
func.func @main(%a: tensor<?x5xf32>, %b: tensor<f32>) { return }

// -----

// expected-error @below {{the shape 8x4 does not fit argument 0, tensor<?xf32>}}
func.func @main(%a: tensor<?xf32>, %b: tensor<f32>) { return }

// -----

// expected-error @below {{argument 1 is tensor<?xf32>, so it needs a shape}}
func.func @main(%a: tensor<?x4xf32>, %b: tensor<?xf32>) { return }

// -----

func.func @main(%a: tensor<?x4xf32>, %b: tensor<6x4xf32>) -> tensor<?x4xf32> {
  // expected-error @below {{the argument shapes do not fit the program}}
  %0 = stablehlo.add %a, %b : (tensor<?x4xf32>, tensor<6x4xf32>) -> tensor<?x4xf32>
  return %0 : tensor<?x4xf32>
}

// -----

func.func @main(%a: tensor<?x4xf32>, %b: tensor<f32>) {
  %rows = stablehlo.get_dimension_size %a, dim = 0 : (tensor<?x4xf32>) -> tensor<i32>
  %least = stablehlo.constant dense<16> : tensor<i32>
  %enough = stablehlo.compare GE, %rows, %least : (tensor<i32>, tensor<i32>) -> tensor<i1>
  // expected-error @below {{8 rows are too few}}
  stablehlo.custom_call @shape_assertion(%enough, %rows)
      {error_message = "{0} rows are too few", has_side_effect = true} : (tensor<i1>, tensor<i32>) -> ()
  return
}
