module @jit__lambda attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<6x5xf32>) -> (tensor<1x6x5xf32> {jax.result_info = "result"}) {
    %0 = stablehlo.multiply %arg0, %arg0 : tensor<6x5xf32>
    %1 = stablehlo.slice %0 [0:5, 0:5] : (tensor<6x5xf32>) -> tensor<5x5xf32>
    %c = stablehlo.constant dense<1> : tensor<i32>
    %2 = stablehlo.broadcast_in_dim %c, dims = [] : (tensor<i32>) -> tensor<1xi32>
    %3 = "stablehlo.scatter"(%0, %2, %1) <{indices_are_sorted = true, scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [0, 1], scatter_dims_to_operand_dims = [0]>, unique_indices = true}> ({
    ^bb0(%arg1: tensor<f32>, %arg2: tensor<f32>):
      stablehlo.return %arg2 : tensor<f32>
    }) : (tensor<6x5xf32>, tensor<1xi32>, tensor<5x5xf32>) -> tensor<6x5xf32>
    %4 = stablehlo.reshape %3 : (tensor<6x5xf32>) -> tensor<1x6x5xf32>
    return %4 : tensor<1x6x5xf32>
  }
}
