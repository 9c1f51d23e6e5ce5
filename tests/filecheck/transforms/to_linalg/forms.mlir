// RUN: xdsl-opt -p shard-lower-to-linalg %s | filecheck %s

shard.grid @grid(shape = 2)

// One op reads the annotated operands and gives the annotated result.
func.func @annotated(%a: tensor<2x4x4xf32>, %zero: tensor<1xf32>) -> tensor<2x4x4xf32> {
  %rows = shard.sharding @grid split_axes = [[0]] : !shard.sharding
  %x = shard.shard %a to %rows annotate_for_users : tensor<2x4x4xf32>
  %y = tosa.matmul %x, %x, %zero, %zero : (tensor<2x4x4xf32>, tensor<2x4x4xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<2x4x4xf32>
  %z = shard.shard %y to %rows : tensor<2x4x4xf32>
  return %z : tensor<2x4x4xf32>
}
// CHECK-LABEL: @annotated
// CHECK:       linalg.fill
// CHECK-NEXT:  %y = linalg.generic {{.*}} ins(%x, %x :
// CHECK:       %z = shard.shard %y

// A splat is a scalar in the body, and a small integer power is `fpowi`.
func.func @square(%x: tensor<3x4xf32>) -> tensor<3x4xf32> {
  %two = "tosa.const"() <{values = dense<2.0> : tensor<1x1xf32>}> : () -> tensor<1x1xf32>
  %y = tosa.pow %x, %two : (tensor<3x4xf32>, tensor<1x1xf32>) -> tensor<3x4xf32>
  return %y : tensor<3x4xf32>
}
// CHECK-LABEL: @square
// CHECK-NEXT:  tensor.empty
// CHECK-NEXT:  linalg.generic {{.*}} ins(%x : tensor<3x4xf32>)
// CHECK-NEXT:  ^bb0
// CHECK-NEXT:  arith.constant 2 : i64
// CHECK-NEXT:  math.fpowi

// Tiling a dimension of size 1 is a broadcast.
func.func @tile(%x: tensor<1x4xf32>) -> tensor<3x4xf32> {
  %times = tosa.const_shape {values = dense<[3, 1]> : tensor<2xindex>} : () -> !tosa.shape<2>
  %y = tosa.tile %x, %times : (tensor<1x4xf32>, !tosa.shape<2>) -> tensor<3x4xf32>
  return %y : tensor<3x4xf32>
}
// CHECK-LABEL: @tile
// CHECK-NEXT:  tensor.empty
// CHECK-NEXT:  %y = linalg.generic {{.*}}(d0, d1) -> (0, d1)
// CHECK-NOT:   tensor.collapse_shape
