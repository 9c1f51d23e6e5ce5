// RUN: xdsl-opt %s -p shard-cse | filecheck %s

// CHECK-LABEL: func.func @equal_linalg_ops
// CHECK-NEXT:    %a = linalg.matmul
// CHECK-NEXT:    return %a, %a
func.func @equal_linalg_ops(%x: tensor<4x4xf32>) -> (tensor<4x4xf32>, tensor<4x4xf32>) {
  %a = linalg.matmul ins(%x, %x : tensor<4x4xf32>, tensor<4x4xf32>) outs(%x : tensor<4x4xf32>) -> tensor<4x4xf32>
  %b = linalg.matmul ins(%x, %x : tensor<4x4xf32>, tensor<4x4xf32>) outs(%x : tensor<4x4xf32>) -> tensor<4x4xf32>
  return %a, %b : tensor<4x4xf32>, tensor<4x4xf32>
}

// CHECK-LABEL: func.func @signed_zeros
// CHECK:         return %positive, %negative, %positive
func.func @signed_zeros() -> (f32, f32, f32) {
  %positive = arith.constant 0.0 : f32
  %negative = arith.constant -0.0 : f32
  %duplicate = arith.constant 0.0 : f32
  return %positive, %negative, %duplicate : f32, f32, f32
}

// CHECK-LABEL: func.func @loads_around_store
// CHECK:         return %before, %after
func.func @loads_around_store(%buffer: memref<f32>, %x: f32) -> (f32, f32) {
  %before = memref.load %buffer[] : memref<f32>
  memref.store %x, %buffer[] : memref<f32>
  %after = memref.load %buffer[] : memref<f32>
  return %before, %after : f32, f32
}
