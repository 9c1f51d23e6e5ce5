// RUN: xdsl-opt %s -p sharding-propagation | filecheck %s

shard.grid @grid(shape = 2)

// The other operand is split along the contracted dimension too, and the result is replicated.
// CHECK-LABEL: func.func @matmul
// CHECK-DAG:     %[[REPLICATED:.*]] = shard.sharding @grid split_axes = {{\[\[}}]] :
// CHECK-DAG:     %[[ROWS:.*]] = shard.sharding @grid split_axes = {{\[\[}}0]] :
// CHECK:         shard.shard %b to %[[ROWS]] :
// CHECK:         shard.shard %product to %[[REPLICATED]] :
func.func @matmul(%a: tensor<4x6xf32>, %b: tensor<6x8xf32>, %c: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %columns = shard.sharding @grid split_axes = [[], [0]] : !shard.sharding
  %left = shard.shard %a to %columns : tensor<4x6xf32>
  %product = linalg.matmul ins(%left, %b : tensor<4x6xf32>, tensor<6x8xf32>) outs(%c : tensor<4x8xf32>) -> tensor<4x8xf32>
  return %product : tensor<4x8xf32>
}

// A split goes to the outer factor of a reshaped dimension.
// CHECK-LABEL: func.func @heads
// CHECK-NEXT:    %[[SECOND:.*]] = shard.sharding @grid split_axes = {{\[\[}}], [0]] :
// CHECK:         shard.shard %heads to %[[SECOND]] :
func.func @heads(%x: tensor<5x12xf32>) -> tensor<5x4x3xf32> {
  %columns = shard.sharding @grid split_axes = [[], [0]] : !shard.sharding
  %split = shard.shard %x to %columns : tensor<5x12xf32>
  %heads = tensor.expand_shape %split [[0], [1, 2]] output_shape [5, 4, 3] : tensor<5x12xf32> into tensor<5x4x3xf32>
  return %heads : tensor<5x4x3xf32>
}

// A loop's initial value, carried value and result have the same layout.
// CHECK-LABEL: func.func @loop
// CHECK-NEXT:    %[[SPLIT:.*]] = shard.sharding @grid split_axes = {{\[\[}}0]] :
// CHECK:         shard.shard %x to %[[SPLIT]] :
// CHECK:         shard.shard %carried to %[[SPLIT]] :
// CHECK:         shard.shard %last to %[[SPLIT]] :
func.func @loop(%x: tensor<8xf32>, %trips: index) -> tensor<8xf32> {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %last = scf.for %i = %zero to %trips step %one iter_args(%carried = %x) -> tensor<8xf32> {
    %next = math.exp %carried : tensor<8xf32>
    %rows = shard.sharding @grid split_axes = [[0]] : !shard.sharding
    %split = shard.shard %next to %rows : tensor<8xf32>
    scf.yield %split : tensor<8xf32>
  }
  return %last : tensor<8xf32>
}
