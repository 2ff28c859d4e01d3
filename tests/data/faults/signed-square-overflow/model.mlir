module @jit__lambda attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<5xi8>) -> (tensor<5xi8> {jax.result_info = "result"}) {
    %0 = stablehlo.multiply %arg0, %arg0 : tensor<5xi8>
    %c = stablehlo.constant dense<0> : tensor<i8>
    %1 = stablehlo.broadcast_in_dim %c, dims = [] : (tensor<i8>) -> tensor<5xi8>
    %2 = stablehlo.compare LT, %0, %1, SIGNED : (tensor<5xi8>, tensor<5xi8>) -> tensor<5xi1>
    %3 = stablehlo.abs %0 : tensor<5xi8>
    %4 = call @_where(%2, %3, %0) : (tensor<5xi1>, tensor<5xi8>, tensor<5xi8>) -> tensor<5xi8>
    return %4 : tensor<5xi8>
  }
  func.func private @_where(%arg0: tensor<5xi1>, %arg1: tensor<5xi8>, %arg2: tensor<5xi8>) -> tensor<5xi8> {
    %0 = stablehlo.select %arg0, %arg1, %arg2 : tensor<5xi1>, tensor<5xi8>
    return %0 : tensor<5xi8>
  }
}
