// RUN: xdsl-opt %s -p shard-normalize | filecheck %s

shard.grid @g(shape = 2)

// CHECK-LABEL: func.func @tosa
// CHECK-NOT:     tosa.abs
// CHECK:         linalg.generic {{.*}} ins(%x : tensor<4xf32>)
// CHECK:           math.absf
func.func @tosa(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = tosa.abs %x : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// CHECK-LABEL: func.func @inverse_reshapes
// CHECK:         %sharded = shard.shard %x
// CHECK-NEXT:    return %sharded
func.func @inverse_reshapes(%x: tensor<3x4xf32>) -> tensor<3x4xf32> {
  %columns = shard.sharding @g split_axes = [[], [0]] : !shard.sharding
  %sharded = shard.shard %x to %columns : tensor<3x4xf32>
  %flat = tensor.collapse_shape %sharded [[0, 1]] : tensor<3x4xf32> into tensor<12xf32>
  %result = tensor.expand_shape %flat [[0, 1]] output_shape [3, 4] : tensor<12xf32> into tensor<3x4xf32>
  return %result : tensor<3x4xf32>
}

// The user reads the broadcast's source, so resharding transfers the smaller tensor.
// CHECK-LABEL: func.func @broadcast_operand
// CHECK-NOT:     linalg.broadcast
// CHECK:         linalg.generic {{.*}} ins(%x, %bias : tensor<3x4xf32>, tensor<4xf32>)
func.func @broadcast_operand(%x: tensor<3x4xf32>, %bias: tensor<4xf32>) -> tensor<3x4xf32> {
  %empty = tensor.empty() : tensor<3x4xf32>
  %rows = linalg.broadcast ins(%bias : tensor<4xf32>) outs(%empty : tensor<3x4xf32>) dimensions = [0]
  %sum = linalg.add ins(%x, %rows : tensor<3x4xf32>, tensor<3x4xf32>) outs(%empty : tensor<3x4xf32>) -> tensor<3x4xf32>
  return %sum : tensor<3x4xf32>
}
