// Partitioning shows what was chosen: the local types, and where data moves.
// RUN: xdsl-opt %s -p 'sharding-propagation{traversal=forward},shard-partition' | filecheck %s --check-prefixes CHECK,FORWARD
// RUN: xdsl-opt %s -p 'sharding-propagation{traversal=backward},shard-partition' | filecheck %s --check-prefixes CHECK,BACKWARD
// RUN: xdsl-opt %s -p 'sharding-propagation{traversal=forward-backward},shard-partition' | filecheck %s --check-prefixes CHECK,BOTH
// RUN: xdsl-opt %s -p 'sharding-propagation{traversal=backward-forward},shard-partition' | filecheck %s --check-prefixes CHECK,BOTH

shard.grid @grid(shape = 2)

// CHECK-LABEL: func.func @middle
// FORWARD:       math.exp %{{.*}} : tensor<4x4xf32>
// FORWARD:       math.tanh %{{.*}} : tensor<2x4xf32>
// BACKWARD:      math.exp %{{.*}} : tensor<2x4xf32>
// BACKWARD:      math.tanh %{{.*}} : tensor<4x4xf32>
// BOTH:          math.exp %{{.*}} : tensor<2x4xf32>
// BOTH-NEXT:     math.tanh %{{.*}} : tensor<2x4xf32>
func.func @middle(%x: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %before = math.exp %x : tensor<4x4xf32>
  %rows = shard.sharding @grid split_axes = [[0]] : !shard.sharding
  %split = shard.shard %before to %rows annotate_for_users : tensor<4x4xf32>
  %after = math.tanh %split : tensor<4x4xf32>
  return %after : tensor<4x4xf32>
}

// A row split conflicts with a column split. With both directions, an op keeps its operand's split.
// CHECK-LABEL: func.func @conflict
// FORWARD:       math.sin %{{.*}} : tensor<2x4xf32>
// BACKWARD:      math.sin %{{.*}} : tensor<4x2xf32>
// BOTH:          math.sin %{{.*}} : tensor<2x4xf32>
func.func @conflict(%x: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %rows = shard.sharding @grid split_axes = [[0]] : !shard.sharding
  %columns = shard.sharding @grid split_axes = [[], [0]] : !shard.sharding
  %first = shard.shard %x to %rows : tensor<4x4xf32>
  %a = math.exp %first : tensor<4x4xf32>
  %b = math.sin %a : tensor<4x4xf32>
  %c = math.tanh %b : tensor<4x4xf32>
  %last = shard.shard %c to %columns : tensor<4x4xf32>
  return %last : tensor<4x4xf32>
}
