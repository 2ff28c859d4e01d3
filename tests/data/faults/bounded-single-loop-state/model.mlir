func.func @main(%x: tensor<64xi32>, %n: tensor<i32>) -> tensor<i32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %part = stablehlo.set_dimension_size %x, %n, dim = 0 : (tensor<64xi32>, tensor<i32>) -> tensor<?xi32, #stablehlo.bounds<64>>
  %y = stablehlo.while(%v = %part) : tensor<?xi32, #stablehlo.bounds<64>>
  cond {
    %z = stablehlo.constant dense<0> : tensor<i32>
    %limit = stablehlo.constant dense<100> : tensor<i32>
    %s = stablehlo.reduce(%v init: %z) applies stablehlo.add across dimensions = [0] : (tensor<?xi32, #stablehlo.bounds<64>>, tensor<i32>) -> tensor<i32>
    %more = stablehlo.compare LT, %s, %limit, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %twice = stablehlo.add %v, %v : tensor<?xi32, #stablehlo.bounds<64>>
    stablehlo.return %twice : tensor<?xi32, #stablehlo.bounds<64>>
  }
  %total = stablehlo.reduce(%y init: %zero) applies stablehlo.add across dimensions = [0] : (tensor<?xi32, #stablehlo.bounds<64>>, tensor<i32>) -> tensor<i32>
  return %total : tensor<i32>
}
