// Names and comments in any script (données, 数据), tabs, location aliases, generic syntax and no module around it.
// RUN: shardpass-opt %s --verify | filecheck %s --implicit-check-not=stablehlo.all_

#here = loc("modèle.py":3:7)
sdy.mesh @m = <["données"=2, "模型"=2]>

// CHECK: stablehlo.negate %arg0 : tensor<2x3xf32>
func.func @main(%a: tensor<4x6xf32> {sdy.sharding = #sdy.sharding<@m, [{"données"}, {"模型"}]>}) -> tensor<4x6xf32> {
	%0 = "stablehlo.negate"(%a) : (tensor<4x6xf32>) -> tensor<4x6xf32> loc(#here)
	return %0 : tensor<4x6xf32>
}
