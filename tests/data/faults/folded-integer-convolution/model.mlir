func.func @main(%v0: tensor<i32>, %v1: tensor<7xui8>, %v2: tensor<1x7x16xui8>, %v3: tensor<1x4x1xi32>, %v4: tensor<i64>) -> (tensor<1x7x17xi32>) {
  %v5 = stablehlo.constant dense<[[[1, 3, -1, 3, 1, 1, -1, -2, 2, 0, 3, -3, 1, -3, 3, -1, 3], [3, 2, 0, -3, 3, -3, -1, 1, 1, -3, -1, -2, -2, -2, -1, -3, -1], [-1, -1, 2, 2, -3, -1, 2, 1, -1, 1, -2, 0, 3, -1, -2, 0, -3], [-2, 1, -2, -2, 1, -2, 0, 2, 2, -1, 2, -3, -3, -1, 1, -2, 1], [-2, 2, -3, 0, 1, 3, -1, 2, 1, -3, 3, 1, 1, -1, -2, 2, 0], [-1, 0, 3, 1, -2, -1, -2, -3, -1, 3, -1, -1, 0, 0, -2, -1, 0], [-2, -2, 1, -3, 2, 0, 3, -1, 1, 1, -1, -1, 3, 2, 2, 3, 1]]]> : tensor<1x7x17xi32>
  %v6 = "stablehlo.case"(%v0) ({
  %v7 = "stablehlo.convert"(%v5) {} : (tensor<1x7x17xi32>) -> tensor<1x7x17xui8>
  %v8 = stablehlo.constant dense<3> : tensor<ui8>
  %v9 = "stablehlo.broadcast_in_dim"(%v8) {broadcast_dimensions = array<i64>} : (tensor<ui8>) -> tensor<1x17x16xui8>
  %v10 = "stablehlo.convolution"(%v7, %v9) {dimension_numbers = #stablehlo.conv<[b, 0, f]x[0, i, o]->[b, 0, f]>, window_strides = array<i64: 1>, padding = dense<[[0, 0]]> : tensor<1x2xi64>, lhs_dilation = array<i64: 1>, rhs_dilation = array<i64: 1>, window_reversal = array<i1: false>, feature_group_count = 1, batch_group_count = 1} : (tensor<1x7x17xui8>, tensor<1x17x16xui8>) -> tensor<1x7x16xui8>
  %v11 = "stablehlo.broadcast_in_dim"(%v1) {broadcast_dimensions = array<i64: 1>} : (tensor<7xui8>) -> tensor<1x7x16xui8>
  %v12 = "stablehlo.multiply"(%v10, %v11) {} : (tensor<1x7x16xui8>, tensor<1x7x16xui8>) -> tensor<1x7x16xui8>
  %v13 = stablehlo.constant dense<[0, 0, 0, 0, 0, 0, 0]> : tensor<7xui8>
  %v14 = "stablehlo.broadcast_in_dim"(%v13) {broadcast_dimensions = array<i64: 1>} : (tensor<7xui8>) -> tensor<1x7x16xui8>
  %v15 = "stablehlo.subtract"(%v12, %v14) {} : (tensor<1x7x16xui8>, tensor<1x7x16xui8>) -> tensor<1x7x16xui8>
  %v16 = "stablehlo.add"(%v15, %v2) {} : (tensor<1x7x16xui8>, tensor<1x7x16xui8>) -> tensor<1x7x16xui8>
  %v17 = stablehlo.constant dense<0> : tensor<ui8>
  %v18 = "stablehlo.broadcast_in_dim"(%v17) {broadcast_dimensions = array<i64>} : (tensor<ui8>) -> tensor<1x7x16xui8>
  %v19 = "stablehlo.maximum"(%v16, %v18) {} : (tensor<1x7x16xui8>, tensor<1x7x16xui8>) -> tensor<1x7x16xui8>
  %v20 = "stablehlo.reshape"(%v19) {} : (tensor<1x7x16xui8>) -> tensor<112xui8>
  %v21 = stablehlo.constant dense<1> : tensor<ui8>
  %v22 = "stablehlo.pad"(%v20, %v21) {edge_padding_low = array<i64: 0>, edge_padding_high = array<i64: 7>, interior_padding = array<i64: 0>} : (tensor<112xui8>, tensor<ui8>) -> tensor<119xui8>
  %v23 = "stablehlo.reshape"(%v22) {} : (tensor<119xui8>) -> tensor<1x7x17xui8>
  %v24 = "stablehlo.convert"(%v23) {} : (tensor<1x7x17xui8>) -> tensor<1x7x17xi32>
  %v25 = "stablehlo.add"(%v24, %v5) {} : (tensor<1x7x17xi32>, tensor<1x7x17xi32>) -> tensor<1x7x17xi32>
  stablehlo.return %v25 : tensor<1x7x17xi32> }, {
  %v26 = stablehlo.constant dense<4> : tensor<i64>
  %v27 = stablehlo.constant dense<0> : tensor<i64>
  %v28 = "stablehlo.dynamic_update_slice"(%v5, %v3, %v4, %v26, %v27) {} : (tensor<1x7x17xi32>, tensor<1x4x1xi32>, tensor<i64>, tensor<i64>, tensor<i64>) -> tensor<1x7x17xi32>
  stablehlo.return %v28 : tensor<1x7x17xi32> }) : (tensor<i32>) -> tensor<1x7x17xi32>
  return %v6 : tensor<1x7x17xi32>
}
