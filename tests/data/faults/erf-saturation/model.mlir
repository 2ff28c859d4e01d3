module @jit__lambda attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<7x1xf32>) -> (tensor<7x1xf32> {jax.result_info = "result"}) {
    %0 = chlo.erf %arg0 : tensor<7x1xf32> -> tensor<7x1xf32>
    %1 = stablehlo.floor %0 : tensor<7x1xf32>
    return %1 : tensor<7x1xf32>
  }
}
