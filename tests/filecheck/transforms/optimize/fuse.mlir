// RUN: xdsl-opt %s -p shard-fuse | filecheck %s

#identity = affine_map<(i, j) -> (i, j)>
#row = affine_map<(i, j) -> (i)>

// CHECK-LABEL: func.func @into_reduction
// CHECK-NEXT:    linalg.generic {{.*}}"reduction"]} ins(%x : tensor<4x4xf32>) outs(%init : tensor<4xf32>)
// CHECK-NEXT:    ^bb0
// CHECK-NEXT:      %[[EXP:.*]] = math.exp
// CHECK-NEXT:      arith.addf %[[EXP]],
// CHECK-NOT:     linalg.generic
func.func @into_reduction(%x: tensor<4x4xf32>, %init: tensor<4xf32>) -> tensor<4xf32> {
  %y = linalg.generic {indexing_maps = [#identity, #identity], iterator_types = ["parallel", "parallel"]} ins(%x : tensor<4x4xf32>) outs(%x : tensor<4x4xf32>) {
  ^bb0(%a: f32, %b: f32):
    %exp = math.exp %a : f32
    linalg.yield %exp : f32
  } -> tensor<4x4xf32>
  %result = linalg.generic {indexing_maps = [#identity, #row], iterator_types = ["parallel", "reduction"]} ins(%y : tensor<4x4xf32>) outs(%init : tensor<4xf32>) {
  ^bb0(%a: f32, %total: f32):
    %sum = arith.addf %a, %total : f32
    linalg.yield %sum : f32
  } -> tensor<4xf32>
  return %result : tensor<4xf32>
}

// Fusing into a contraction would recompute the producer for each column.
// CHECK-LABEL: func.func @not_into_contraction
// CHECK-NEXT:    %y = linalg.generic
// CHECK:         linalg.matmul ins(%y, %x
func.func @not_into_contraction(%x: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %y = linalg.generic {indexing_maps = [#identity, #identity], iterator_types = ["parallel", "parallel"]} ins(%x : tensor<4x4xf32>) outs(%x : tensor<4x4xf32>) {
  ^bb0(%a: f32, %b: f32):
    %exp = math.exp %a : f32
    linalg.yield %exp : f32
  } -> tensor<4x4xf32>
  %result = linalg.matmul ins(%y, %x : tensor<4x4xf32>, tensor<4x4xf32>) outs(%x : tensor<4x4xf32>) -> tensor<4x4xf32>
  return %result : tensor<4x4xf32>
}
