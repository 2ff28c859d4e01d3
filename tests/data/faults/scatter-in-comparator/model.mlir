func.func @main(%x: tensor<7xi32>) -> tensor<7xi32> {
  %sorted = "stablehlo.sort"(%x) ({
  ^bb0(%a: tensor<i32>, %b: tensor<i32>):
    %zeros = stablehlo.constant dense<0> : tensor<3xi32>
    %at = stablehlo.constant dense<[[1], [2]]> : tensor<2x1xi32>
    %wide = stablehlo.broadcast_in_dim %a, dims = [] : (tensor<i32>) -> tensor<2xi32>
    %put = "stablehlo.scatter"(%zeros, %at, %wide) ({
    ^bb0(%p: tensor<i32>, %q: tensor<i32>):
      stablehlo.return %q : tensor<i32>
    }) {scatter_dimension_numbers = #stablehlo.scatter<inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>} : (tensor<3xi32>, tensor<2x1xi32>, tensor<2xi32>) -> tensor<3xi32>
    %one = stablehlo.slice %put [1:2] : (tensor<3xi32>) -> tensor<1xi32>
    %key = stablehlo.reshape %one : (tensor<1xi32>) -> tensor<i32>
    %less = stablehlo.compare LT, %key, %b, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %less : tensor<i1>
  }) {dimension = 0 : i64} : (tensor<7xi32>) -> tensor<7xi32>
  return %sorted : tensor<7xi32>
}
