module @jit__lambda attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<300xf32>, %arg1: tensor<3xf32>, %arg2: tensor<ui8>) -> (tensor<300xf32> {jax.result_info = "result"}) {
    %0 = stablehlo.dynamic_update_slice %arg0, %arg1, %arg2 : (tensor<300xf32>, tensor<3xf32>, tensor<ui8>) -> tensor<300xf32>
    return %0 : tensor<300xf32>
  }
}
