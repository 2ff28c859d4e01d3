module @jit__lambda attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<300xf32>) -> (tensor<3xf32> {jax.result_info = "result"}) {
    %c = stablehlo.constant dense<200> : tensor<ui8>
    %0 = stablehlo.dynamic_slice %arg0, %c, sizes = [3] : (tensor<300xf32>, tensor<ui8>) -> tensor<3xf32>
    return %0 : tensor<3xf32>
  }
}
