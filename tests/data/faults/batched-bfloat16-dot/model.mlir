func.func @main(%v0: tensor<8x2x6x96xbf16>, %v1: tensor<3x2x6x8xbf16>) -> (tensor<8x2x96x3xf32>) {
  %v2 = "stablehlo.dot_general"(%v0, %v1) {dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = [0, 1], rhs_batching_dimensions = [3, 1], lhs_contracting_dimensions = [2], rhs_contracting_dimensions = [2]>} : (tensor<8x2x6x96xbf16>, tensor<3x2x6x8xbf16>) -> tensor<8x2x96x3xf32>
  return %v2 : tensor<8x2x96x3xf32>
}
