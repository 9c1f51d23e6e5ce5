builtin.module {
  func.func @main(%arg0: tensor<30x4xf32>, %arg1: tensor<30x1xf32>, %arg2: tensor<16x4xf32>, %arg3: tensor<16xf32>, %arg4: tensor<1x16xf32>, %arg5: tensor<1xf32>) -> (tensor<f32>, tensor<16x4xf32>, tensor<16xf32>, tensor<1x16xf32>, tensor<1xf32>) {
    %c2_i64 = arith.constant 2 : i64
    %c1_i64 = arith.constant 1 : i64
    %cst = arith.constant 0.000000e+00 : f32
    %cst_1 = arith.constant dense<1.000000e+00> : tensor<30x1xf32>
    %cst_2 = arith.constant 2.000000e-01 : f64
    %cst_3 = arith.constant 3.000000e+01 : f32
    %cst_4 = arith.constant 2.000000e+00 : f32
    %cst_5 = arith.constant dense<1> : tensor<i64>
    %0 = tensor.empty() : tensor<4x16xf32>
    %transposed = linalg.transpose ins(%arg2 : tensor<16x4xf32>) outs(%0 : tensor<4x16xf32>) permutation = [1, 0]
    %1 = tensor.empty() : tensor<30x16xf32>
    %2 = linalg.fill ins(%cst : f32) outs(%1 : tensor<30x16xf32>) -> tensor<30x16xf32>
    %3 = linalg.matmul ins(%arg0, %transposed : tensor<30x4xf32>, tensor<4x16xf32>) outs(%2 : tensor<30x16xf32>) -> tensor<30x16xf32>
    %4 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%3, %arg3 : tensor<30x16xf32>, tensor<16xf32>) outs(%1 : tensor<30x16xf32>) {
    ^bb0(%in: f32, %in_1: f32, %out: f32):
      %5 = arith.addf %in, %in_1 : f32
      linalg.yield %5 : f32
    } -> tensor<30x16xf32>
    %6 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%4 : tensor<30x16xf32>) outs(%1 : tensor<30x16xf32>) {
    ^bb0(%in_2: f32, %out_1: f32):
      %7 = math.tanh %in_2 : f32
      linalg.yield %7 : f32
    } -> tensor<30x16xf32>
    %8 = tensor.empty() : tensor<16x1xf32>
    %transposed_1 = linalg.transpose ins(%arg4 : tensor<1x16xf32>) outs(%8 : tensor<16x1xf32>) permutation = [1, 0]
    %9 = tensor.empty() : tensor<30x1xf32>
    %10 = linalg.fill ins(%cst : f32) outs(%9 : tensor<30x1xf32>) -> tensor<30x1xf32>
    %11 = linalg.matmul ins(%6, %transposed_1 : tensor<30x16xf32>, tensor<16x1xf32>) outs(%10 : tensor<30x1xf32>) -> tensor<30x1xf32>
    %12 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%11, %arg5 : tensor<30x1xf32>, tensor<1xf32>) outs(%9 : tensor<30x1xf32>) {
    ^bb0(%in_3: f32, %in_4: f32, %out_2: f32):
      %13 = arith.addf %in_3, %in_4 : f32
      linalg.yield %13 : f32
    } -> tensor<30x1xf32>
    %14 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%12, %arg1 : tensor<30x1xf32>, tensor<30x1xf32>) outs(%9 : tensor<30x1xf32>) {
    ^bb0(%in_5: f32, %in_6: f32, %out_3: f32):
      %15 = arith.subf %in_5, %in_6 : f32
      linalg.yield %15 : f32
    } -> tensor<30x1xf32>
    %16 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%14 : tensor<30x1xf32>) outs(%9 : tensor<30x1xf32>) {
    ^bb0(%in_7: f32, %out_4: f32):
      %17 = math.fpowi %in_7, %c2_i64 : f32, i64
      linalg.yield %17 : f32
    } -> tensor<30x1xf32>
    %18 = tensor.empty() : tensor<f32>
    %19 = linalg.fill ins(%cst : f32) outs(%18 : tensor<f32>) -> tensor<f32>
    %20 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> ()>], iterator_types = ["reduction", "reduction"]} ins(%16 : tensor<30x1xf32>) outs(%19 : tensor<f32>) {
    ^bb0(%in_8: f32, %out_5: f32):
      %21 = arith.addf %in_8, %out_5 : f32
      linalg.yield %21 : f32
    } -> tensor<f32>
    %22 = linalg.generic {indexing_maps = [affine_map<() -> ()>, affine_map<() -> ()>], iterator_types = []} ins(%20 : tensor<f32>) outs(%18 : tensor<f32>) {
    ^bb0(%in_9: f32, %out_6: f32):
      %23 = arith.divf %in_9, %cst_3 : f32
      linalg.yield %23 : f32
    } -> tensor<f32>
    %24 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%cst_1 : tensor<30x1xf32>) outs(%9 : tensor<30x1xf32>) {
    ^bb0(%in_10: f32, %out_7: f32):
      %25 = arith.divf %in_10, %cst_3 : f32
      linalg.yield %25 : f32
    } -> tensor<30x1xf32>
    %26 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%14 : tensor<30x1xf32>) outs(%9 : tensor<30x1xf32>) {
    ^bb0(%in_11: f32, %out_8: f32):
      %27 = math.fpowi %in_11, %c1_i64 : f32, i64
      linalg.yield %27 : f32
    } -> tensor<30x1xf32>
    %28 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%26 : tensor<30x1xf32>) outs(%9 : tensor<30x1xf32>) {
    ^bb0(%in_12: f32, %out_9: f32):
      %29 = arith.mulf %in_12, %cst_4 : f32
      linalg.yield %29 : f32
    } -> tensor<30x1xf32>
    %30 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%24, %28 : tensor<30x1xf32>, tensor<30x1xf32>) outs(%9 : tensor<30x1xf32>) {
    ^bb0(%in_13: f32, %in_14: f32, %out_10: f32):
      %31 = arith.mulf %in_13, %in_14 : f32
      linalg.yield %31 : f32
    } -> tensor<30x1xf32>
    %32 = linalg.matmul ins(%30, %arg4 : tensor<30x1xf32>, tensor<1x16xf32>) outs(%2 : tensor<30x16xf32>) -> tensor<30x16xf32>
    %33 = tensor.empty() : tensor<1x30xf32>
    %transposed_2 = linalg.transpose ins(%30 : tensor<30x1xf32>) outs(%33 : tensor<1x30xf32>) permutation = [1, 0]
    %34 = tensor.empty() : tensor<1x16xf32>
    %35 = linalg.fill ins(%cst : f32) outs(%34 : tensor<1x16xf32>) -> tensor<1x16xf32>
    %36 = linalg.matmul ins(%transposed_2, %6 : tensor<1x30xf32>, tensor<30x16xf32>) outs(%35 : tensor<1x16xf32>) -> tensor<1x16xf32>
    %37 = tensor.empty() : tensor<1x1xf32>
    %38 = linalg.fill ins(%cst : f32) outs(%37 : tensor<1x1xf32>) -> tensor<1x1xf32>
    %39 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (0, d1)>], iterator_types = ["reduction", "parallel"]} ins(%30 : tensor<30x1xf32>) outs(%38 : tensor<1x1xf32>) {
    ^bb0(%in_15: f32, %out_11: f32):
      %40 = arith.addf %in_15, %out_11 : f32
      linalg.yield %40 : f32
    } -> tensor<1x1xf32>
    %collapsed = tensor.collapse_shape %39 [[0 : i64, 1 : i64]] : tensor<1x1xf32> into tensor<1xf32>
    %41 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%6, %6 : tensor<30x16xf32>, tensor<30x16xf32>) outs(%1 : tensor<30x16xf32>) {
    ^bb0(%in_16: f32, %in_17: f32, %out_12: f32):
      %42 = arith.mulf %in_16, %in_17 : f32
      linalg.yield %42 : f32
    } -> tensor<30x16xf32>
    %43 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> ()>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%cst_5, %41 : tensor<i64>, tensor<30x16xf32>) outs(%1 : tensor<30x16xf32>) {
    ^bb0(%in_18: i64, %in_19: f32, %out_13: f32):
      %44 = arith.sitofp %in_18 : i64 to f32
      %45 = arith.subf %44, %in_19 : f32
      linalg.yield %45 : f32
    } -> tensor<30x16xf32>
    %46 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%32, %43 : tensor<30x16xf32>, tensor<30x16xf32>) outs(%1 : tensor<30x16xf32>) {
    ^bb0(%in_20: f32, %in_21: f32, %out_14: f32):
      %47 = arith.mulf %in_20, %in_21 : f32
      linalg.yield %47 : f32
    } -> tensor<30x16xf32>
    %48 = tensor.empty() : tensor<16x30xf32>
    %transposed_3 = linalg.transpose ins(%46 : tensor<30x16xf32>) outs(%48 : tensor<16x30xf32>) permutation = [1, 0]
    %49 = tensor.empty() : tensor<16x4xf32>
    %50 = linalg.fill ins(%cst : f32) outs(%49 : tensor<16x4xf32>) -> tensor<16x4xf32>
    %51 = linalg.matmul ins(%transposed_3, %arg0 : tensor<16x30xf32>, tensor<30x4xf32>) outs(%50 : tensor<16x4xf32>) -> tensor<16x4xf32>
    %52 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (0, d1)>], iterator_types = ["reduction", "parallel"]} ins(%46 : tensor<30x16xf32>) outs(%35 : tensor<1x16xf32>) {
    ^bb0(%in_22: f32, %out_15: f32):
      %53 = arith.addf %in_22, %out_15 : f32
      linalg.yield %53 : f32
    } -> tensor<1x16xf32>
    %collapsed_1 = tensor.collapse_shape %52 [[0 : i64, 1 : i64]] : tensor<1x16xf32> into tensor<16xf32>
    %54 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%51 : tensor<16x4xf32>) outs(%49 : tensor<16x4xf32>) {
    ^bb0(%in_23: f32, %out_16: f32):
      %55 = arith.truncf %cst_2 : f64 to f32
      %56 = arith.mulf %in_23, %55 : f32
      linalg.yield %56 : f32
    } -> tensor<16x4xf32>
    %57 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg2, %54 : tensor<16x4xf32>, tensor<16x4xf32>) outs(%49 : tensor<16x4xf32>) {
    ^bb0(%in_24: f32, %in_25: f32, %out_17: f32):
      %58 = arith.subf %in_24, %in_25 : f32
      linalg.yield %58 : f32
    } -> tensor<16x4xf32>
    %59 = tensor.empty() : tensor<16xf32>
    %60 = linalg.generic {indexing_maps = [affine_map<(d0) -> (d0)>, affine_map<(d0) -> (d0)>], iterator_types = ["parallel"]} ins(%collapsed_1 : tensor<16xf32>) outs(%59 : tensor<16xf32>) {
    ^bb0(%in_26: f32, %out_18: f32):
      %61 = arith.truncf %cst_2 : f64 to f32
      %62 = arith.mulf %in_26, %61 : f32
      linalg.yield %62 : f32
    } -> tensor<16xf32>
    %63 = linalg.generic {indexing_maps = [affine_map<(d0) -> (d0)>, affine_map<(d0) -> (d0)>, affine_map<(d0) -> (d0)>], iterator_types = ["parallel"]} ins(%arg3, %60 : tensor<16xf32>, tensor<16xf32>) outs(%59 : tensor<16xf32>) {
    ^bb0(%in_27: f32, %in_28: f32, %out_19: f32):
      %64 = arith.subf %in_27, %in_28 : f32
      linalg.yield %64 : f32
    } -> tensor<16xf32>
    %65 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%36 : tensor<1x16xf32>) outs(%34 : tensor<1x16xf32>) {
    ^bb0(%in_29: f32, %out_20: f32):
      %66 = arith.truncf %cst_2 : f64 to f32
      %67 = arith.mulf %in_29, %66 : f32
      linalg.yield %67 : f32
    } -> tensor<1x16xf32>
    %68 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%arg4, %65 : tensor<1x16xf32>, tensor<1x16xf32>) outs(%34 : tensor<1x16xf32>) {
    ^bb0(%in_30: f32, %in_31: f32, %out_21: f32):
      %69 = arith.subf %in_30, %in_31 : f32
      linalg.yield %69 : f32
    } -> tensor<1x16xf32>
    %70 = tensor.empty() : tensor<1xf32>
    %71 = linalg.generic {indexing_maps = [affine_map<(d0) -> (d0)>, affine_map<(d0) -> (d0)>], iterator_types = ["parallel"]} ins(%collapsed : tensor<1xf32>) outs(%70 : tensor<1xf32>) {
    ^bb0(%in_32: f32, %out_22: f32):
      %72 = arith.truncf %cst_2 : f64 to f32
      %73 = arith.mulf %in_32, %72 : f32
      linalg.yield %73 : f32
    } -> tensor<1xf32>
    %74 = linalg.generic {indexing_maps = [affine_map<(d0) -> (d0)>, affine_map<(d0) -> (d0)>, affine_map<(d0) -> (d0)>], iterator_types = ["parallel"]} ins(%arg5, %71 : tensor<1xf32>, tensor<1xf32>) outs(%70 : tensor<1xf32>) {
    ^bb0(%in_33: f32, %in_34: f32, %out_23: f32):
      %75 = arith.subf %in_33, %in_34 : f32
      linalg.yield %75 : f32
    } -> tensor<1xf32>
    func.return %22, %57, %63, %68, %74 : tensor<f32>, tensor<16x4xf32>, tensor<16xf32>, tensor<1x16xf32>, tensor<1xf32>
  }
}
