func.func @main(%v0: tensor<4x7x1x2xi8>, %v1: tensor<2x17xi8>) -> (tensor<4x7x1x17xi32>) {
  %v2 = "stablehlo.dot_general"(%v0, %v1) {dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = [], rhs_batching_dimensions = [], lhs_contracting_dimensions = [3], rhs_contracting_dimensions = [0]>} : (tensor<4x7x1x2xi8>, tensor<2x17xi8>) -> tensor<4x7x1x17xi32>
  return %v2 : tensor<4x7x1x17xi32>
}
