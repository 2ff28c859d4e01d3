module @jit__lambda attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<13xf32>, %arg1: tensor<2xf32>, %arg2: tensor<i32>, %arg3: tensor<i32>) -> (tensor<13xf32> {jax.result_info = "result"}) {
    %0 = stablehlo.dynamic_slice %arg0, %arg2, sizes = [6] : (tensor<13xf32>, tensor<i32>) -> tensor<6xf32>
    %1 = stablehlo.dynamic_update_slice %0, %arg1, %arg3 : (tensor<6xf32>, tensor<2xf32>, tensor<i32>) -> tensor<6xf32>
    %2 = stablehlo.dynamic_update_slice %arg0, %1, %arg2 : (tensor<13xf32>, tensor<6xf32>, tensor<i32>) -> tensor<13xf32>
    return %2 : tensor<13xf32>
  }
}
