builtin.module {
  shard.grid @grid(shape = 2) {shard.axis_names = ["x"]}
  func.func @main(%x: tensor<4x2xf32>, %w: tensor<4x2xf32>, %rows: tensor<2x1xi32>) -> tensor<4x2xf32> {
    %0 = shard.sharding @grid split_axes = [[0]] : !shard.sharding
    %1 = shard.sharding @grid split_axes = [[]] : !shard.sharding
    %2 = shard.sharding @grid split_axes = [[0]] : !shard.sharding
    %x_1 = shard.shard %x to %2 : tensor<4x2xf32>
    %3 = shard.sharding @grid split_axes = [[0]] : !shard.sharding
    %w_1 = shard.shard %w to %3 : tensor<4x2xf32>
    %4 = shard.sharding @grid split_axes = [[]] : !shard.sharding
    %rows_1 = shard.shard %rows to %4 : tensor<2x1xi32>
    %first = tensor.extract_slice %x_1[1, 0] [2, 2] [1, 1] : tensor<4x2xf32> to tensor<2x2xf32>
    %first_1 = shard.shard %first to %0 : tensor<2x2xf32>
    %zero = arith.constant dense<0.000000e+00> : tensor<2x2xf32>
    %zero_1 = shard.shard %zero to %1 : tensor<2x2xf32>
    %sum = linalg.matmul indexing_maps = [affine_map<(d0, d1, d2) -> (d2, d0)>, affine_map<(d0, d1, d2) -> (d2, d1)>, affine_map<(d0, d1, d2) -> (d0, d1)>] ins(%x_1, %w_1 : tensor<4x2xf32>, tensor<4x2xf32>) outs(%zero_1 : tensor<2x2xf32>) -> tensor<2x2xf32>
    %sum_1 = shard.shard %sum to %0 : tensor<2x2xf32>
    %updates = arith.addf %first_1, %sum_1 : tensor<2x2xf32>
    %updates_1 = shard.shard %updates to %0 : tensor<2x2xf32>
    %5 = shard.shard %updates_1 to %1 annotate_for_users : tensor<2x2xf32>
    %6 = shard.shard %x_1 to %1 annotate_for_users : tensor<4x2xf32>
    %y = tm_tensor.scatter {dimension_map = array<i64: 0>} unique_indices() ins(%5, %rows_1 : tensor<2x2xf32>, tensor<2x1xi32>) outs(%6 : tensor<4x2xf32>) {
    ^bb0(%new: f32, %old: f32):
      tm_tensor.yield %new : f32
    } -> tensor<4x2xf32>
    %y_1 = shard.shard %y to %1 : tensor<4x2xf32>
    %7 = shard.sharding @grid split_axes = [[]] : !shard.sharding
    %8 = shard.shard %y_1 to %7 annotate_for_users : tensor<4x2xf32>
    func.return %8 : tensor<4x2xf32>
  }
}
// -----
"builtin.module"() ({
  "shard.grid"() <{sym_name = "grid", shape = array<i64: 2>}> {shard.axis_names = ["x"]} : () -> ()
  "func.func"() <{sym_name = "main", function_type = (tensor<4x2xf32>, tensor<4x2xf32>, tensor<2x1xi32>) -> tensor<4x2xf32>}> ({
  ^bb0(%x: tensor<4x2xf32>, %w: tensor<4x2xf32>, %rows: tensor<2x1xi32>):
    %0 = "shard.sharding"() <{grid = @grid, split_axes = #shard<axisarray[[0]]>, static_halo_sizes = array<i64>, static_sharded_dims_offsets = array<i64>, operandSegmentSizes = array<i32: 0, 0>}> : () -> !shard.sharding
    %1 = "shard.sharding"() <{grid = @grid, split_axes = #shard<axisarray[[]]>, static_halo_sizes = array<i64>, static_sharded_dims_offsets = array<i64>, operandSegmentSizes = array<i32: 0, 0>}> : () -> !shard.sharding
    %2 = "shard.sharding"() <{grid = @grid, split_axes = #shard<axisarray[[0]]>, static_halo_sizes = array<i64>, static_sharded_dims_offsets = array<i64>, operandSegmentSizes = array<i32: 0, 0>}> : () -> !shard.sharding
    %x_1 = "shard.shard"(%x, %2) : (tensor<4x2xf32>, !shard.sharding) -> tensor<4x2xf32>
    %3 = "shard.sharding"() <{grid = @grid, split_axes = #shard<axisarray[[0]]>, static_halo_sizes = array<i64>, static_sharded_dims_offsets = array<i64>, operandSegmentSizes = array<i32: 0, 0>}> : () -> !shard.sharding
    %w_1 = "shard.shard"(%w, %3) : (tensor<4x2xf32>, !shard.sharding) -> tensor<4x2xf32>
    %4 = "shard.sharding"() <{grid = @grid, split_axes = #shard<axisarray[[]]>, static_halo_sizes = array<i64>, static_sharded_dims_offsets = array<i64>, operandSegmentSizes = array<i32: 0, 0>}> : () -> !shard.sharding
    %rows_1 = "shard.shard"(%rows, %4) : (tensor<2x1xi32>, !shard.sharding) -> tensor<2x1xi32>
    %first = "tensor.extract_slice"(%x_1) <{static_offsets = array<i64: 1, 0>, static_sizes = array<i64: 2, 2>, static_strides = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 0, 0, 0>}> : (tensor<4x2xf32>) -> tensor<2x2xf32>
    %first_1 = "shard.shard"(%first, %0) : (tensor<2x2xf32>, !shard.sharding) -> tensor<2x2xf32>
    %zero = "arith.constant"() <{value = dense<0.000000e+00> : tensor<2x2xf32>}> : () -> tensor<2x2xf32>
    %zero_1 = "shard.shard"(%zero, %1) : (tensor<2x2xf32>, !shard.sharding) -> tensor<2x2xf32>
    %sum = "linalg.matmul"(%x_1, %w_1, %zero_1) <{indexing_maps = [affine_map<(d0, d1, d2) -> (d2, d0)>, affine_map<(d0, d1, d2) -> (d2, d1)>, affine_map<(d0, d1, d2) -> (d0, d1)>], operandSegmentSizes = array<i32: 2, 1>}> ({
    ^bb0(%5: f32, %6: f32, %7: f32):
      %8 = "arith.mulf"(%5, %6) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
      %9 = "arith.addf"(%7, %8) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
      "linalg.yield"(%9) : (f32) -> ()
    }) : (tensor<4x2xf32>, tensor<4x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
    %sum_1 = "shard.shard"(%sum, %0) : (tensor<2x2xf32>, !shard.sharding) -> tensor<2x2xf32>
    %updates = "arith.addf"(%first_1, %sum_1) <{fastmath = #arith.fastmath<none>}> : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
    %updates_1 = "shard.shard"(%updates, %0) : (tensor<2x2xf32>, !shard.sharding) -> tensor<2x2xf32>
    %10 = "shard.shard"(%updates_1, %1) <{annotate_for_users}> : (tensor<2x2xf32>, !shard.sharding) -> tensor<2x2xf32>
    %11 = "shard.shard"(%x_1, %1) <{annotate_for_users}> : (tensor<4x2xf32>, !shard.sharding) -> tensor<4x2xf32>
    %y = "tm_tensor.scatter"(%10, %rows_1, %11) <{dimension_map = array<i64: 0>, unique_indices = true, operandSegmentSizes = array<i32: 2, 1>}> ({
    ^bb0(%new: f32, %old: f32):
      "tm_tensor.yield"(%new) : (f32) -> ()
    }) : (tensor<2x2xf32>, tensor<2x1xi32>, tensor<4x2xf32>) -> tensor<4x2xf32>
    %y_1 = "shard.shard"(%y, %1) : (tensor<4x2xf32>, !shard.sharding) -> tensor<4x2xf32>
    %12 = "shard.sharding"() <{grid = @grid, split_axes = #shard<axisarray[[]]>, static_halo_sizes = array<i64>, static_sharded_dims_offsets = array<i64>, operandSegmentSizes = array<i32: 0, 0>}> : () -> !shard.sharding
    %13 = "shard.shard"(%y_1, %12) <{annotate_for_users}> : (tensor<4x2xf32>, !shard.sharding) -> tensor<4x2xf32>
    "func.return"(%13) : (tensor<4x2xf32>) -> ()
  }) : () -> ()
}) : () -> ()
