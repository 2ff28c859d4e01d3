func.func @main(%x: tensor<8192xf32>) -> tensor<f32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %y = "stablehlo.reduce"(%x, %zero) ({
  ^bb0(%p: tensor<f32>, %q: tensor<f32>):
    %t = stablehlo.after_all : !stablehlo.token
    %u = "stablehlo.outfeed"(%p, %t) {outfeed_config = ""} : (tensor<f32>, !stablehlo.token) -> !stablehlo.token
    %r = stablehlo.add %p, %q : tensor<f32>
    stablehlo.return %r : tensor<f32>
  }) {dimensions = array<i64: 0>} : (tensor<8192xf32>, tensor<f32>) -> tensor<f32>
  return %y : tensor<f32>
}
