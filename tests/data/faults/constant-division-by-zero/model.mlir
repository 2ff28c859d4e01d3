module @jit__lambda attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<2xi32>) -> (tensor<2xi32> {jax.result_info = "result"}) {
    %c = stablehlo.constant dense<[7, 8]> : tensor<2xi32>
    %c_0 = stablehlo.constant dense<[0, 2]> : tensor<2xi32>
    %c_1 = stablehlo.constant dense<[7, 8]> : tensor<2xi32>
    %c_2 = stablehlo.constant dense<[0, 2]> : tensor<2xi32>
    %0 = stablehlo.divide %c, %c_0 : tensor<2xi32>
    %1 = stablehlo.add %arg0, %0 : tensor<2xi32>
    %2 = stablehlo.remainder %c_1, %c_2 : tensor<2xi32>
    %3 = stablehlo.add %1, %2 : tensor<2xi32>
    return %3 : tensor<2xi32>
  }
}
