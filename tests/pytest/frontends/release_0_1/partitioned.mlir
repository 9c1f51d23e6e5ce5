builtin.module {
  shard.grid @grid(shape = 2) {shard.axis_names = ["x"]}
  func.func @main(%x: tensor<2x2xf32>, %w: tensor<2x2xf32>, %rows: tensor<2x1xi32>) -> tensor<4x2xf32> {
    %0 = arith.constant dense<[1, 2]> : tensor<2xindex>
    %1 = shard.process_multi_index on @grid axes = [0] : index
    %2 = tensor.extract %0[%1] : tensor<2xindex>
    %3 = arith.constant 2 : index
    %4 = arith.muli %1, %3 : index
    %5 = arith.maxsi %2, %4 : index
    %6 = arith.constant 1 : index
    %7 = arith.addi %1, %6 : index
    %8 = arith.muli %7, %3 : index
    %9 = arith.minsi %5, %8 : index
    %10 = arith.subi %9, %4 : index
    %first = tensor.extract_slice %x[%10, 0] [1, 2] [1, 1] : tensor<2x2xf32> to tensor<1x2xf32>
    %zero = arith.constant dense<0.000000e+00> : tensor<2x2xf32>
    %sum = linalg.matmul indexing_maps = [affine_map<(d0, d1, d2) -> (d2, d0)>, affine_map<(d0, d1, d2) -> (d2, d1)>, affine_map<(d0, d1, d2) -> (d0, d1)>] ins(%x, %w : tensor<2x2xf32>, tensor<2x2xf32>) outs(%zero : tensor<2x2xf32>) -> tensor<2x2xf32>
    %11 = shard.reduce_scatter %sum on @grid grid_axes = [0] scatter_axis = 0 : tensor<2x2xf32> -> tensor<1x2xf32>
    %updates = arith.addf %first, %11 : tensor<1x2xf32>
    %12 = shard.all_gather %updates on @grid grid_axes = [0] gather_axis = 0 : tensor<1x2xf32> -> tensor<2x2xf32>
    %13 = shard.all_gather %x on @grid grid_axes = [0] gather_axis = 0 : tensor<2x2xf32> -> tensor<4x2xf32>
    %y = tm_tensor.scatter {dimension_map = array<i64: 0>} unique_indices() ins(%12, %rows : tensor<2x2xf32>, tensor<2x1xi32>) outs(%13 : tensor<4x2xf32>) {
    ^bb0(%new: f32, %old: f32):
      tm_tensor.yield %new : f32
    } -> tensor<4x2xf32>
    func.return %y : tensor<4x2xf32>
  }
}
// -----
"builtin.module"() ({
  "shard.grid"() <{sym_name = "grid", shape = array<i64: 2>}> {shard.axis_names = ["x"]} : () -> ()
  "func.func"() <{sym_name = "main", function_type = (tensor<2x2xf32>, tensor<2x2xf32>, tensor<2x1xi32>) -> tensor<4x2xf32>}> ({
  ^bb0(%x: tensor<2x2xf32>, %w: tensor<2x2xf32>, %rows: tensor<2x1xi32>):
    %0 = "arith.constant"() <{value = dense<[1, 2]> : tensor<2xindex>}> : () -> tensor<2xindex>
    %1 = "shard.process_multi_index"() <{grid = @grid, axes = array<i16: 0>}> : () -> index
    %2 = "tensor.extract"(%0, %1) : (tensor<2xindex>, index) -> index
    %3 = "arith.constant"() <{value = 2 : index}> : () -> index
    %4 = "arith.muli"(%1, %3) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index
    %5 = "arith.maxsi"(%2, %4) : (index, index) -> index
    %6 = "arith.constant"() <{value = 1 : index}> : () -> index
    %7 = "arith.addi"(%1, %6) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index
    %8 = "arith.muli"(%7, %3) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index
    %9 = "arith.minsi"(%5, %8) : (index, index) -> index
    %10 = "arith.subi"(%9, %4) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index
    %first = "tensor.extract_slice"(%x, %10) <{static_offsets = array<i64: -9223372036854775808, 0>, static_sizes = array<i64: 1, 2>, static_strides = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 1, 0, 0>}> : (tensor<2x2xf32>, index) -> tensor<1x2xf32>
    %zero = "arith.constant"() <{value = dense<0.000000e+00> : tensor<2x2xf32>}> : () -> tensor<2x2xf32>
    %sum = "linalg.matmul"(%x, %w, %zero) <{indexing_maps = [affine_map<(d0, d1, d2) -> (d2, d0)>, affine_map<(d0, d1, d2) -> (d2, d1)>, affine_map<(d0, d1, d2) -> (d0, d1)>], operandSegmentSizes = array<i32: 2, 1>}> ({
    ^bb0(%11: f32, %12: f32, %13: f32):
      %14 = "arith.mulf"(%11, %12) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
      %15 = "arith.addf"(%13, %14) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
      "linalg.yield"(%15) : (f32) -> ()
    }) : (tensor<2x2xf32>, tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
    %16 = "shard.reduce_scatter"(%sum) <{grid = @grid, grid_axes = array<i16: 0>, scatter_axis = 0 : index, reduction = #shard<partial sum>}> : (tensor<2x2xf32>) -> tensor<1x2xf32>
    %updates = "arith.addf"(%first, %16) <{fastmath = #arith.fastmath<none>}> : (tensor<1x2xf32>, tensor<1x2xf32>) -> tensor<1x2xf32>
    %17 = "shard.all_gather"(%updates) <{grid = @grid, grid_axes = array<i16: 0>, gather_axis = 0 : index}> : (tensor<1x2xf32>) -> tensor<2x2xf32>
    %18 = "shard.all_gather"(%x) <{grid = @grid, grid_axes = array<i16: 0>, gather_axis = 0 : index}> : (tensor<2x2xf32>) -> tensor<4x2xf32>
    %y = "tm_tensor.scatter"(%17, %rows, %18) <{dimension_map = array<i64: 0>, unique_indices = true, operandSegmentSizes = array<i32: 2, 1>}> ({
    ^bb0(%new: f32, %old: f32):
      "tm_tensor.yield"(%new) : (f32) -> ()
    }) : (tensor<2x2xf32>, tensor<2x1xi32>, tensor<4x2xf32>) -> tensor<4x2xf32>
    "func.return"(%y) : (tensor<4x2xf32>) -> ()
  }) : () -> ()
}) : () -> ()
