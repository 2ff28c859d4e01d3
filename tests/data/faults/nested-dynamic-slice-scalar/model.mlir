module @jit__lambda attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<10xf32>, %arg1: tensor<i32>, %arg2: tensor<i32>) -> (tensor<1xf32> {jax.result_info = "result"}) {
    %0 = stablehlo.dynamic_slice %arg0, %arg1, sizes = [4] : (tensor<10xf32>, tensor<i32>) -> tensor<4xf32>
    %1 = stablehlo.dynamic_slice %0, %arg2, sizes = [1] : (tensor<4xf32>, tensor<i32>) -> tensor<1xf32>
    return %1 : tensor<1xf32>
  }
}
