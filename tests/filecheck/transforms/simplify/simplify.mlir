// RUN: xdsl-opt %s -p shard-simplify | filecheck %s

shard.grid @g(shape = 2x2)

// CHECK-LABEL: func.func @main
func.func @main(%x: tensor<4xf32>, %y: tensor<4xf32>, %condition: i1) -> (tensor<4xf32>, tensor<2xf32>, tensor<4xf32>, tensor<4xf32>, tensor<4xf32>) {
  // The sum of two all-reduces becomes one all-reduce of the sum.
  // CHECK-NEXT: %[[LOCAL:.*]] = arith.addf %x, %y
  // CHECK-NEXT: %[[SUM:.*]] = shard.all_reduce %[[LOCAL]] on @g grid_axes = [0] :
  %a = shard.all_reduce %x on @g grid_axes = [0] : tensor<4xf32> -> tensor<4xf32>
  %b = shard.all_reduce %y on @g grid_axes = [0] : tensor<4xf32> -> tensor<4xf32>
  %sum = arith.addf %a, %b : tensor<4xf32>

  // CHECK-NEXT: %[[SLICE:.*]] = shard.reduce_scatter %x on @g grid_axes = [1] scatter_axis = 0
  %c = shard.all_reduce %x on @g grid_axes = [1] : tensor<4xf32> -> tensor<4xf32>
  %slice = shard.all_slice %c on @g grid_axes = [1] slice_axis = 0 : tensor<4xf32> -> tensor<2xf32>

  // CHECK-NEXT: %[[TOTAL:.*]] = shard.all_reduce %y on @g grid_axes = [0, 1] :
  %d = shard.all_reduce %y on @g grid_axes = [0] : tensor<4xf32> -> tensor<4xf32>
  %total = shard.all_reduce %d on @g grid_axes = [1] : tensor<4xf32> -> tensor<4xf32>

  // Inverse collectives cancel.
  %e = shard.all_gather %x on @g grid_axes = [0] gather_axis = 0 : tensor<4xf32> -> tensor<8xf32>
  %same = shard.all_slice %e on @g grid_axes = [0] slice_axis = 0 : tensor<8xf32> -> tensor<4xf32>

  // Collectives in a branch are not merged, because another branch may have the matching ops.
  // CHECK-NEXT: scf.if
  // CHECK-NEXT:   shard.all_reduce %x on @g grid_axes = [0] :
  // CHECK-NEXT:   shard.all_reduce %{{.*}} on @g grid_axes = [1] :
  %branch = scf.if %condition -> tensor<4xf32> {
    %f = shard.all_reduce %x on @g grid_axes = [0] : tensor<4xf32> -> tensor<4xf32>
    %h = shard.all_reduce %f on @g grid_axes = [1] : tensor<4xf32> -> tensor<4xf32>
    scf.yield %h : tensor<4xf32>
  } else {
    scf.yield %x : tensor<4xf32>
  }

  // CHECK: return %[[SUM]], %[[SLICE]], %[[TOTAL]], %x, %branch
  return %sum, %slice, %total, %same, %branch : tensor<4xf32>, tensor<2xf32>, tensor<4xf32>, tensor<4xf32>, tensor<4xf32>
}
