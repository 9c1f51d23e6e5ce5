// RUN: xdsl-opt %s -p shard-drop-dead | filecheck %s

#identity = affine_map<(i) -> (i)>
shard.grid @g(shape = 2)

// CHECK-LABEL: func.func @unused_chain
// CHECK-NEXT:    return %x
func.func @unused_chain(%x: f32) -> f32 {
  %a = arith.mulf %x, %x : f32
  %b = math.exp %a : f32
  return %x : f32
}

// CHECK-LABEL: func.func @unused_result
// CHECK-NEXT:    linalg.generic {{.*}} outs(%y : tensor<4xf32>)
// CHECK-NEXT:    ^bb0
// CHECK-NEXT:      %exp = math.exp
// CHECK-NEXT:      linalg.yield %exp : f32
func.func @unused_result(%x: tensor<4xf32>, %y: tensor<4xf32>, %z: tensor<4xf32>) -> tensor<4xf32> {
  %results:2 = linalg.generic {indexing_maps = [#identity, #identity, #identity], iterator_types = ["parallel"]} ins(%x : tensor<4xf32>) outs(%y, %z : tensor<4xf32>, tensor<4xf32>) {
  ^bb0(%a: f32, %b: f32, %c: f32):
    %exp = math.exp %a : f32
    %log = math.log %a : f32
    linalg.yield %exp, %log : f32, f32
  } -> (tensor<4xf32>, tensor<4xf32>)
  return %results#0 : tensor<4xf32>
}

// CHECK-LABEL: func.func @side_effects
// CHECK-NEXT:    cf.assert
// CHECK-NEXT:    shard.send
func.func @side_effects(%condition: i1, %x: tensor<4xf32>) {
  cf.assert %condition, "condition is false"
  %sent = shard.send %x on @g grid_axes = [0] destination = [1] : (tensor<4xf32>) -> tensor<4xf32>
  return
}
