builtin.module {
  func.func @main(%x: tensor<7x16xf32>, %up.weight: tensor<64x16xf32>, %up.bias: tensor<64xf32>, %down.weight: tensor<4x64xf32>, %down.bias: tensor<4xf32>) -> tensor<7x4xf32> {
    %cst = arith.constant 0.000000e+00 : f32
    %cst_1 = arith.constant 1.000000e+00 : f32
    %cst_2 = arith.constant 5.000000e-01 : f32
    %cst_3 = arith.constant 1.41421354 : f32
    %0 = tensor.empty() : tensor<16x64xf32>
    %transposed = linalg.transpose ins(%up.weight : tensor<64x16xf32>) outs(%0 : tensor<16x64xf32>) permutation = [1, 0]
    %1 = tensor.empty() : tensor<7x64xf32>
    %2 = linalg.fill ins(%cst : f32) outs(%1 : tensor<7x64xf32>) -> tensor<7x64xf32>
    %3 = linalg.matmul ins(%x, %transposed : tensor<7x16xf32>, tensor<16x64xf32>) outs(%2 : tensor<7x64xf32>) -> tensor<7x64xf32>
    %4 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%3, %up.bias : tensor<7x64xf32>, tensor<64xf32>) outs(%1 : tensor<7x64xf32>) {
    ^bb0(%in: f32, %in_1: f32, %out: f32):
      %5 = arith.addf %in, %in_1 : f32
      linalg.yield %5 : f32
    } -> tensor<7x64xf32>
    %6 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%4 : tensor<7x64xf32>) outs(%1 : tensor<7x64xf32>) {
    ^bb0(%in_2: f32, %out_1: f32):
      %7 = arith.divf %in_2, %cst_3 : f32
      %8 = math.erf %7 : f32
      %9 = arith.addf %8, %cst_1 : f32
      %10 = arith.mulf %9, %cst_2 : f32
      %11 = arith.mulf %in_2, %10 : f32
      linalg.yield %11 : f32
    } -> tensor<7x64xf32>
    %12 = tensor.empty() : tensor<64x4xf32>
    %transposed_1 = linalg.transpose ins(%down.weight : tensor<4x64xf32>) outs(%12 : tensor<64x4xf32>) permutation = [1, 0]
    %13 = tensor.empty() : tensor<7x4xf32>
    %14 = linalg.fill ins(%cst : f32) outs(%13 : tensor<7x4xf32>) -> tensor<7x4xf32>
    %15 = linalg.matmul ins(%6, %transposed_1 : tensor<7x64xf32>, tensor<64x4xf32>) outs(%14 : tensor<7x4xf32>) -> tensor<7x4xf32>
    %16 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%15, %down.bias : tensor<7x4xf32>, tensor<4xf32>) outs(%13 : tensor<7x4xf32>) {
    ^bb0(%in_3: f32, %in_4: f32, %out_2: f32):
      %17 = arith.addf %in_3, %in_4 : f32
      linalg.yield %17 : f32
    } -> tensor<7x4xf32>
    func.return %16 : tensor<7x4xf32>
  }
}
