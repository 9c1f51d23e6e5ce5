// RUN: xdsl-opt -p shard-optimize %s | filecheck %s
// RUN: xdsl-opt -p 'shard-optimize{disable=shard-fuse,shard-inline}' %s | filecheck %s --check-prefix=OFF

#all = affine_map<(i, j) -> (i, j)>
#row = affine_map<(i, j) -> (i)>

func.func private @square(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %y = arith.mulf %x, %x : tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}

// The square is needed later, so it becomes a second result. The unused count is removed.
func.func @extra_result(%x: tensor<4x8xf32>, %sum: tensor<4xf32>, %count: tensor<4xi32>) -> (tensor<4xf32>, tensor<4x8xf32>) {
  %y = func.call @square(%x) : (tensor<4x8xf32>) -> tensor<4x8xf32>
  %r:2 = linalg.generic {indexing_maps = [#all, #row, #row], iterator_types = ["parallel", "reduction"]} ins(%y : tensor<4x8xf32>) outs(%sum, %count : tensor<4xf32>, tensor<4xi32>) {
  ^bb0(%a: f32, %s: f32, %n: i32):
    %t = arith.addf %a, %s : f32
    %m = arith.addi %n, %n : i32
    linalg.yield %t, %m : f32, i32
  } -> (tensor<4xf32>, tensor<4xi32>)
  return %r#0, %y : tensor<4xf32>, tensor<4x8xf32>
}
// CHECK-NOT:   @square
// CHECK-LABEL: @extra_result
// CHECK:       linalg.generic {{.*}}"reduction"]} ins(%x : tensor<4x8xf32>) outs(%sum, %{{.*}} : tensor<4xf32>, tensor<4x8xf32>)
// CHECK-NEXT:  ^bb0
// CHECK-NEXT:  arith.mulf
// CHECK-NEXT:  arith.addf
// CHECK-NEXT:  linalg.yield
// OFF:         func.call @square

// Nothing is recomputed under a broadcast, or fused into a contraction.
func.func @not_fused(%v: tensor<4xf32>, %x: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %e = math.exp %v : tensor<4xf32>
  %b = linalg.broadcast ins(%e : tensor<4xf32>) outs(%x : tensor<4x4xf32>) dimensions = [1]
  %y = arith.addf %x, %b : tensor<4x4xf32>
  %z = linalg.matmul ins(%y, %x : tensor<4x4xf32>, tensor<4x4xf32>) outs(%x : tensor<4x4xf32>) -> tensor<4x4xf32>
  return %z : tensor<4x4xf32>
}
// CHECK-LABEL: @not_fused
// CHECK:       math.exp
// CHECK-NEXT:  linalg.yield
// CHECK-NOT:   linalg.broadcast
// CHECK:       arith.addf
// CHECK:       linalg.matmul

// A loop that may not run keeps its division. Constants that differ in sign are not merged.
func.func @loops(%n: index, %d: index, %x: f32) -> (index, index, f32, f32) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c9 = arith.constant 9 : index
  %static = scf.for %i = %c0 to %c9 step %c1 iter_args(%a = %c0) -> index {
    %q = arith.muli %n, %d : index
    %duplicate = arith.muli %n, %d : index
    %s = arith.addi %a, %q : index
    %t = arith.addi %s, %duplicate : index
    scf.yield %t : index
  }
  %dynamic = scf.for %i = %c0 to %n step %c1 iter_args(%a = %c0) -> index {
    %q = arith.divsi %n, %d : index
    scf.yield %q : index
  }
  %plus = arith.constant 0.0 : f32
  %minus = arith.constant -0.0 : f32
  return %static, %dynamic, %plus, %minus : index, index, f32, f32
}
// CHECK-LABEL: @loops
// CHECK:       arith.muli
// CHECK-NEXT:  scf.for
// CHECK-NOT:   arith.muli
// CHECK:       scf.for
// CHECK-NEXT:  arith.divsi
// CHECK:       %plus, %minus

func.func @unused_check(%x: tensor<4x8xi1>) {
  %y = linalg.generic {indexing_maps = [#all], iterator_types = ["parallel", "parallel"]} outs(%x : tensor<4x8xi1>) {
  ^bb0(%a: i1):
    cf.assert %a, "false"
    linalg.yield %a : i1
  } -> tensor<4x8xi1>
  return
}
// CHECK-LABEL: @unused_check
// CHECK:       cf.assert
