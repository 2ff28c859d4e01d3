module @jit__lambda attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<300xf32>, %arg1: tensor<i8>, %arg2: tensor<i8>) -> (tensor<3xf32> {jax.result_info = "result"}) {
    %0 = stablehlo.dynamic_slice %arg0, %arg1, sizes = [150] : (tensor<300xf32>, tensor<i8>) -> tensor<150xf32>
    %1 = stablehlo.dynamic_slice %0, %arg2, sizes = [3] : (tensor<150xf32>, tensor<i8>) -> tensor<3xf32>
    return %1 : tensor<3xf32>
  }
}
