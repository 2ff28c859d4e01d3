func.func @main(%v0: tensor<4x2x1x6x8xf32>) -> (tensor<4x2x1x6x8xf32>) {
  %v1 = stablehlo.constant dense<-5> : tensor<i64>
  %v4:2 = stablehlo.while(%v2 = %v1, %v3 = %v0) : tensor<i64>, tensor<4x2x1x6x8xf32> cond {
  %v5 = stablehlo.constant dense<3> : tensor<i64>
  %v6 = "stablehlo.compare"(%v2, %v5) {comparison_direction = #stablehlo<comparison_direction LT>} : (tensor<i64>, tensor<i64>) -> tensor<i1>
  stablehlo.return %v6 : tensor<i1>
  } do {
  %v7 = stablehlo.constant dense<3> : tensor<i64>
  %v8 = "stablehlo.add"(%v2, %v7) {} : (tensor<i64>, tensor<i64>) -> tensor<i64>
  %v9 = "stablehlo.iota"() {iota_dimension = 4} : () -> tensor<4x2x1x6x8xf32>
  %v10 = "stablehlo.add"(%v3, %v9) {} : (tensor<4x2x1x6x8xf32>, tensor<4x2x1x6x8xf32>) -> tensor<4x2x1x6x8xf32>
  stablehlo.return %v8, %v10 : tensor<i64>, tensor<4x2x1x6x8xf32> }
  return %v4#1 : tensor<4x2x1x6x8xf32>
}
