// RUN: xdsl-opt %s -p shard-elementwise-to-linalg | filecheck %s

// CHECK-LABEL: func.func @tensor_operands
// CHECK:         %[[SUM:.*]] = linalg.generic {{.*}}["parallel"]} ins(%x, %y : tensor<4xf32>, tensor<4xf32>)
// CHECK-NEXT:    ^bb0(%[[X:[^:]*]]: f32, %[[Y:[^:]*]]: f32, %{{.*}}: f32):
// CHECK-NEXT:      %[[ELEMENT:.*]] = arith.addf %[[X]], %[[Y]] : f32
// CHECK-NEXT:      linalg.yield %[[ELEMENT]]
// CHECK:         linalg.generic {{.*}} ins(%[[SUM]] : tensor<4xf32>)
// CHECK:           math.exp %{{.*}} : f32
func.func @tensor_operands(%x: tensor<4xf32>, %y: tensor<4xf32>) -> tensor<4xf32> {
  %sum = arith.addf %x, %y : tensor<4xf32>
  %result = math.exp %sum : tensor<4xf32>
  return %result : tensor<4xf32>
}

// CHECK-LABEL: func.func @scalar_operands
// CHECK-NEXT:    %sum = arith.addf %x, %x : f32
// CHECK-NEXT:    return %sum
func.func @scalar_operands(%x: f32) -> f32 {
  %sum = arith.addf %x, %x : f32
  return %sum : f32
}
