func.func @main(%v0: tensor<4x1x6x1xf64>, %v1: tensor<1x3x1x4xf64>) -> (tensor<1x1x3x4xf64>) {
  %v2 = "stablehlo.convolution"(%v0, %v1) {dimension_numbers = #stablehlo.conv<[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]>, window_strides = array<i64: 2, 1>, padding = dense<[[0, 0], [2, -1]]> : tensor<2x2xi64>, lhs_dilation = array<i64: 1, 1>, rhs_dilation = array<i64: 1, 2>, window_reversal = array<i1: true, false>, feature_group_count = 1, batch_group_count = 4} : (tensor<4x1x6x1xf64>, tensor<1x3x1x4xf64>) -> tensor<1x1x3x4xf64>
  return %v2 : tensor<1x1x3x4xf64>
}
