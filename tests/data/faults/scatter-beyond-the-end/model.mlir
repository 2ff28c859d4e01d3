func.func @main(%v0: tensor<13x8x5x5xui32>, %v1: tensor<5x1x1x5xui32>) -> (tensor<13x8x5x5xui32>) {
  %v2 = stablehlo.constant dense<[[[13, 7]]]> : tensor<1x1x2xui8>
  %v6 = "stablehlo.scatter"(%v0, %v2, %v1) ({ ^bb0(%v3: tensor<ui32>, %v4: tensor<ui32>): %v5 = stablehlo.add %v3, %v4 : tensor<ui32> stablehlo.return %v5 : tensor<ui32> }) {scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [0, 3], inserted_window_dims = [0, 1], input_batching_dims = [], scatter_indices_batching_dims = [], scatter_dims_to_operand_dims = [0, 2], index_vector_dim = 2>} : (tensor<13x8x5x5xui32>, tensor<1x1x2xui8>, tensor<5x1x1x5xui32>) -> tensor<13x8x5x5xui32>
  return %v6 : tensor<13x8x5x5xui32>
}
