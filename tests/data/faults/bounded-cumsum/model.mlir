func.func @main(%x: tensor<64xi32>, %n: tensor<i32>) -> tensor<i32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %part = stablehlo.set_dimension_size %x, %n, dim = 0 : (tensor<64xi32>, tensor<i32>) -> tensor<?xi32, #stablehlo.bounds<64>>
  %y = "stablehlo.reduce_window"(%part, %zero) ({
  ^bb0(%p: tensor<i32>, %q: tensor<i32>):
    %r = stablehlo.add %p, %q : tensor<i32>
    stablehlo.return %r : tensor<i32>
  }) {window_dimensions = array<i64: 64>, padding = dense<[[63, 0]]> : tensor<1x2xi64>} : (tensor<?xi32, #stablehlo.bounds<64>>, tensor<i32>) -> tensor<?xi32, #stablehlo.bounds<64>>
  %total = stablehlo.reduce(%y init: %zero) applies stablehlo.add across dimensions = [0] : (tensor<?xi32, #stablehlo.bounds<64>>, tensor<i32>) -> tensor<i32>
  return %total : tensor<i32>
}
