func.func @main(%v0: tensor<2x4x9xi8>, %v1: tensor<2x40x1xi8>) -> (tensor<2x9x40xi8>) {
  %v2 = "stablehlo.convolution"(%v0, %v1) {dimension_numbers = #stablehlo.conv<[b, f, 0]x[i, o, 0]->[b, 0, f]>, window_strides = array<i64: 1>, padding = dense<[[0, 0]]> : tensor<1x2xi64>, lhs_dilation = array<i64: 1>, rhs_dilation = array<i64: 1>, window_reversal = array<i1: false>, feature_group_count = 2, batch_group_count = 1} : (tensor<2x4x9xi8>, tensor<2x40x1xi8>) -> tensor<2x9x40xi8>
  return %v2 : tensor<2x9x40xi8>
}
