// RUN: xdsl-opt %s -p shard-partition | filecheck %s

shard.grid @grid(shape = 2)

// CHECK-LABEL: func.func @elementwise(%x: tensor<4xf32>) -> tensor<4xf32>
// CHECK-NEXT:    %y = math.exp %x : tensor<4xf32>
// CHECK-NEXT:    return %y
func.func @elementwise(%x: tensor<8xf32>) -> tensor<8xf32> {
  %rows = shard.sharding @grid split_axes = [[0]] : !shard.sharding
  %split = shard.shard %x to %rows : tensor<8xf32>
  %y = math.exp %split : tensor<8xf32>
  return %y : tensor<8xf32>
}

// The shards have 3 and 4 elements.
// CHECK-LABEL: func.func @uneven(%x: tensor<?xf32>) -> tensor<7xf32>
// CHECK-NEXT:    %[[ALL:.*]] = shard.all_gather %x on @grid grid_axes = [0] gather_axis = 0
// CHECK-NEXT:    tensor.cast %[[ALL]] : tensor<?xf32> to tensor<7xf32>
func.func @uneven(%x: tensor<7xf32>) -> tensor<7xf32> {
  %rows = shard.sharding @grid split_axes = [[0]] : !shard.sharding
  %replicated = shard.sharding @grid split_axes = [[]] : !shard.sharding
  %split = shard.shard %x to %rows : tensor<7xf32>
  %y = shard.shard %split to %replicated annotate_for_users : tensor<7xf32>
  return %y : tensor<7xf32>
}

// CHECK-LABEL: func.func @rows_to_columns(%x: tensor<2x6xf32>) -> tensor<4x3xf32>
// CHECK-NEXT:    shard.all_to_all %x on @grid grid_axes = [0] split_axis = 1 concat_axis = 0
func.func @rows_to_columns(%x: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %rows = shard.sharding @grid split_axes = [[0]] : !shard.sharding
  %columns = shard.sharding @grid split_axes = [[], [0]] : !shard.sharding
  %split = shard.shard %x to %rows : tensor<4x6xf32>
  %y = shard.shard %split to %columns annotate_for_users : tensor<4x6xf32>
  return %y : tensor<4x6xf32>
}

// Only the first device starts from the initial value.
// CHECK-LABEL: func.func @dot(%a: tensor<4xf32>, %b: tensor<4xf32>, %initial: tensor<f32>)
// CHECK:         %[[FIRST:.*]] = arith.cmpi eq
// CHECK:         %[[ONCE:.*]] = linalg.generic {{.*}} ins(%initial : tensor<f32>)
// CHECK:           arith.select %[[FIRST]]
// CHECK:         %sum = linalg.dot {{.*}} outs(%[[ONCE]] : tensor<f32>)
// CHECK-NEXT:    shard.all_reduce %sum on @grid grid_axes = [0]
func.func @dot(%a: tensor<8xf32>, %b: tensor<8xf32>, %initial: tensor<f32>) -> tensor<f32> {
  %rows = shard.sharding @grid split_axes = [[0]] : !shard.sharding
  %split = shard.shard %a to %rows : tensor<8xf32>
  %sum = linalg.dot ins(%split, %b : tensor<8xf32>, tensor<8xf32>) outs(%initial : tensor<f32>) -> tensor<f32>
  return %sum : tensor<f32>
}

// The padding becomes a halo.
// CHECK-LABEL: func.func @window(%x: tensor<4xf32>
// CHECK:         %[[WIDE:.*]] = tensor.pad %x low[1] high[1]
// CHECK:         %padded = shard.update_halo %[[WIDE]] on @grid {{.*}} halo_sizes = [1, 1] : tensor<6xf32>
// CHECK-NEXT:    linalg.conv_1d ins(%padded, %weights : tensor<6xf32>, tensor<3xf32>)
func.func @window(%x: tensor<8xf32>, %weights: tensor<3xf32>, %out: tensor<8xf32>) -> tensor<8xf32> {
  %rows = shard.sharding @grid split_axes = [[0]] : !shard.sharding
  %split = shard.shard %x to %rows : tensor<8xf32>
  %zero = arith.constant 0.0 : f32
  %padded = tensor.pad %split low[1] high[1] {
  ^bb0(%i: index):
    tensor.yield %zero : f32
  } : tensor<8xf32> to tensor<10xf32>
  %y = linalg.conv_1d ins(%padded, %weights : tensor<10xf32>, tensor<3xf32>) outs(%out : tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// One element moves, and nothing is gathered.
// CHECK-LABEL: func.func @roll(%x: tensor<4xf32>)
// CHECK-NEXT:    %head = shard.redistribute %x on @grid {{.*}} bounds [0:0, 0:1]]
// CHECK-NOT:     shard.all_gather
// CHECK:         tensor.concat dim(0) %tail, %head
func.func @roll(%x: tensor<8xf32>) -> tensor<8xf32> {
  %rows = shard.sharding @grid split_axes = [[0]] : !shard.sharding
  %split = shard.shard %x to %rows : tensor<8xf32>
  %head = tensor.extract_slice %split[0] [1] [1] : tensor<8xf32> to tensor<1xf32>
  %tail = tensor.extract_slice %split[1] [7] [1] : tensor<8xf32> to tensor<7xf32>
  %rolled = tensor.concat dim(0) %tail, %head : (tensor<7xf32>, tensor<1xf32>) -> tensor<8xf32>
  return %rolled : tensor<8xf32>
}
