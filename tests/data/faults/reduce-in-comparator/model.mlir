func.func @main(%x: tensor<7xi32>) -> tensor<7xi32> {
  %sorted = "stablehlo.sort"(%x) ({
  ^bb0(%a: tensor<i32>, %b: tensor<i32>):
    %low = stablehlo.constant dense<-2147483648> : tensor<i32>
    %steps = stablehlo.constant dense<[0, 1, 2]> : tensor<3xi32>
    %wide = stablehlo.broadcast_in_dim %a, dims = [] : (tensor<i32>) -> tensor<3xi32>
    %below = stablehlo.subtract %wide, %steps : tensor<3xi32>
    %key = stablehlo.reduce(%below init: %low) applies stablehlo.maximum across dimensions = [0] : (tensor<3xi32>, tensor<i32>) -> tensor<i32>
    %less = stablehlo.compare LT, %key, %b, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %less : tensor<i1>
  }) {dimension = 0 : i64} : (tensor<7xi32>) -> tensor<7xi32>
  return %sorted : tensor<7xi32>
}
