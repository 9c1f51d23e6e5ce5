func.func @main(%x: tensor<7x16xf32>, %weight: tensor<16xf32>) -> tensor<7x16xf32> {
  %normed = "demo.rms_norm"(%x, %weight) : (tensor<7x16xf32>, tensor<16xf32>) -> tensor<7x16xf32>
  %sum = arith.addf %x, %normed : tensor<7x16xf32>
  return %sum : tensor<7x16xf32>
}
