func.func @main(%v0: tensor<i32>, %v1: tensor<13x2xf32>, %v2: tensor<f32>) -> (tensor<13x2xf32>) {
  %v5:2 = stablehlo.while(%v3 = %v0, %v4 = %v1) : tensor<i32>, tensor<13x2xf32> cond {
  %v6 = stablehlo.constant dense<2> : tensor<i32>
  %v7 = "stablehlo.compare"(%v3, %v6) {comparison_direction = #stablehlo<comparison_direction LT>} : (tensor<i32>, tensor<i32>) -> tensor<i1>
  stablehlo.return %v7 : tensor<i1>
  } do {
  %v8 = stablehlo.constant dense<2> : tensor<i32>
  %v9 = "stablehlo.add"(%v3, %v8) {} : (tensor<i32>, tensor<i32>) -> tensor<i32>
  %v10 = "stablehlo.broadcast_in_dim"(%v2) {broadcast_dimensions = array<i64>} : (tensor<f32>) -> tensor<13x2xf32>
  %v11 = "stablehlo.clamp"(%v4, %v4, %v10) {} : (tensor<13x2xf32>, tensor<13x2xf32>, tensor<13x2xf32>) -> tensor<13x2xf32>
  %v12 = "stablehlo.maximum"(%v11, %v4) {} : (tensor<13x2xf32>, tensor<13x2xf32>) -> tensor<13x2xf32>
  %v13 = "stablehlo.add"(%v12, %v4) {} : (tensor<13x2xf32>, tensor<13x2xf32>) -> tensor<13x2xf32>
  stablehlo.return %v9, %v13 : tensor<i32>, tensor<13x2xf32> }
  return %v5#1 : tensor<13x2xf32>
}
