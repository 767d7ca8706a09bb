// Four elements in and four out are 32 bytes.
// RUN: shardpass-opt --memory-budget 32 --partition --check-memory=fail %s -o /dev/null
// RUN: shardpass-opt --memory-budget 31 --partition --check-memory %s -o /dev/null 2>&1 | filecheck %s
// RUN: not shardpass-opt --memory-budget 31 --partition --check-memory=fail %s 2>&1 | filecheck %s --check-prefix=FAIL
sdy.mesh @m = <["x"=4]>
// CHECK: warning: a device holds about 32 B at the peak, 16 B of that in arguments, which is above the memory budget of 31 B
// FAIL: error: a device holds about 32 B
func.func @main(%a: tensor<16xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}]>}) -> tensor<16xf32> {
  %0 = stablehlo.tanh %a : tensor<16xf32>
  return %0 : tensor<16xf32>
}
