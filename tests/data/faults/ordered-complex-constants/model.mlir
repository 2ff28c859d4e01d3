func.func @main(%x: tensor<2xi1>) -> tensor<2xi1> {
  %a = stablehlo.constant dense<[(1.0, 2.0), (9.0, 4.0)]> : tensor<2xcomplex<f64>>
  %b = stablehlo.constant dense<[(5.0, 6.0), (7.0, 8.0)]> : tensor<2xcomplex<f64>>
  %less = stablehlo.compare LT, %a, %b : (tensor<2xcomplex<f64>>, tensor<2xcomplex<f64>>) -> tensor<2xi1>
  %y = stablehlo.and %x, %less : tensor<2xi1>
  return %y : tensor<2xi1>
}
