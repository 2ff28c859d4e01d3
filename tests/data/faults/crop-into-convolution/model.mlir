module @jit__lambda attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<1x1x8x2xf32>, %arg1: tensor<1x3x2x2xf32>) -> (tensor<1x1x6x2xf32> {jax.result_info = "result"}) {
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %0 = stablehlo.pad %arg0, %cst, low = [0, 0, -2, 0], high = [0, 0, 0, 0], interior = [0, 2, 0, 0] : (tensor<1x1x8x2xf32>, tensor<f32>) -> tensor<1x1x6x2xf32>
    %1 = stablehlo.convolution(%0, %arg1) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {stride = [1, 1], pad = [[0, 0], [2, 0]], lhs_dilate = [1, 1], rhs_dilate = [1, 1], reverse = [false, false]} {batch_group_count = 1 : i64, feature_group_count = 1 : i64, precision_config = [#stablehlo<precision DEFAULT>, #stablehlo<precision DEFAULT>]} : (tensor<1x1x6x2xf32>, tensor<1x3x2x2xf32>) -> tensor<1x1x6x2xf32>
    return %1 : tensor<1x1x6x2xf32>
  }
}
