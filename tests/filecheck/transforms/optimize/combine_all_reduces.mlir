// RUN: xdsl-opt %s -p shard-combine-all-reduces | filecheck %s

shard.grid @g(shape = 2)

func.func @main(%x: tensor<4xf32>, %y: tensor<2xf32>, %large: tensor<8192xf32>) -> (tensor<4xf32>, tensor<2xf32>, tensor<4xf32>, tensor<8192xf32>, tensor<4xf32>) {
  // CHECK:      %[[INPUT:.*]] = tensor.concat dim(0) %x, %y
  // CHECK-NEXT: %[[SUM:.*]] = shard.all_reduce %[[INPUT]] {{.*}} -> tensor<6xf32>
  // CHECK-NEXT: %[[A:.*]] = tensor.extract_slice %[[SUM]][0] [4] [1]
  // CHECK-NEXT: %[[B:.*]] = tensor.extract_slice %[[SUM]][4] [2] [1]
  %a = shard.all_reduce %x on @g grid_axes = [0] : tensor<4xf32> -> tensor<4xf32>
  %b = shard.all_reduce %y on @g grid_axes = [0] : tensor<2xf32> -> tensor<2xf32>

  // CHECK-NEXT: %other_kind = shard.all_reduce %x
  %other_kind = shard.all_reduce %x on @g grid_axes = [0] reduction = max : tensor<4xf32> -> tensor<4xf32>

  // CHECK-NEXT: %dependent = shard.all_reduce %[[A]]
  %dependent = shard.all_reduce %a on @g grid_axes = [0] : tensor<4xf32> -> tensor<4xf32>

  // CHECK-NEXT: %too_large = shard.all_reduce %large
  %too_large = shard.all_reduce %large on @g grid_axes = [0] : tensor<8192xf32> -> tensor<8192xf32>

  // CHECK-NEXT: return %[[A]], %[[B]],
  return %a, %b, %other_kind, %too_large, %dependent : tensor<4xf32>, tensor<2xf32>, tensor<4xf32>, tensor<8192xf32>, tensor<4xf32>
}
