module @jit__lambda attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<3xf32>, %arg1: tensor<i8>) -> (tensor<200xf32> {jax.result_info = "result"}) {
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %0 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f32>) -> tensor<200xf32>
    %1 = stablehlo.dynamic_update_slice %0, %arg0, %arg1 : (tensor<200xf32>, tensor<3xf32>, tensor<i8>) -> tensor<200xf32>
    return %1 : tensor<200xf32>
  }
}
