module @jit__lambda attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<2xi8>) -> (tensor<2xi1> {jax.result_info = "result"}) {
    %0 = stablehlo.abs %arg0 : tensor<2xi8>
    %c = stablehlo.constant dense<0> : tensor<i8>
    %1 = stablehlo.broadcast_in_dim %c, dims = [] : (tensor<i8>) -> tensor<2xi8>
    %2 = stablehlo.compare LT, %0, %1, SIGNED : (tensor<2xi8>, tensor<2xi8>) -> tensor<2xi1>
    return %2 : tensor<2xi1>
  }
}
