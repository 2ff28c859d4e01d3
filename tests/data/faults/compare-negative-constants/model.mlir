func.func @main() -> (tensor<13x2xi1>) {
  %v0 = stablehlo.constant dense<[[3, 3], [-2, 1], [-1, 0], [-3, 1], [3, -1], [-2, 0], [2, 3], [-2, 3], [2, 2], [3, -1], [-1, -3], [2, 2], [-2, 2]]> : tensor<13x2xi32>
  %v1 = stablehlo.constant dense<[[1, 1], [1, 1], [1, 1], [1, 1], [1, 1], [1, 1], [1, 1], [1, 1], [1, 1], [1, 1], [1, 1], [1, 1], [1, 1]]> : tensor<13x2xi32>
  %v2 = "stablehlo.compare"(%v0, %v1) {comparison_direction = #stablehlo<comparison_direction LE>} : (tensor<13x2xi32>, tensor<13x2xi32>) -> tensor<13x2xi1>
  return %v2 : tensor<13x2xi1>
}
