// RUN: xdsl-opt %s -p shard-inline | filecheck %s

// An inlined private function is removed.
// CHECK-NOT:   @square
func.func private @square(%x: f32) -> f32 {
  %y = arith.mulf %x, %x : f32
  return %y : f32
}

// CHECK-LABEL: func.func @two_calls
// CHECK-NEXT:    %[[FIRST:.*]] = arith.mulf %x, %x
// CHECK-NEXT:    %[[SECOND:.*]] = arith.mulf %[[FIRST]], %[[FIRST]]
// CHECK-NEXT:    return %[[SECOND]]
func.func @two_calls(%x: f32) -> f32 {
  %a = func.call @square(%x) : (f32) -> f32
  %b = func.call @square(%a) : (f32) -> f32
  return %b : f32
}

// CHECK-LABEL: func.func private @recursive
// CHECK-NEXT:    func.call @recursive
func.func private @recursive(%x: f32) -> f32 {
  %y = func.call @recursive(%x) : (f32) -> f32
  return %y : f32
}

// CHECK-LABEL: func.func @recursive_call
// CHECK-NEXT:    func.call @recursive
func.func @recursive_call(%x: f32) -> f32 {
  %y = func.call @recursive(%x) : (f32) -> f32
  return %y : f32
}
