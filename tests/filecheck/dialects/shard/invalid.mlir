// RUN: xdsl-opt %s --split-input-file --verify-diagnostics | filecheck %s

shard.grid @g(shape = 2x3)
func.func @f(%x: tensor<6xf32>) {
  // CHECK: index 2 is out of bounds
  %s = shard.sharding @g split_axes = [[2]] : !shard.sharding
  return
}

// -----

shard.grid @g(shape = 2x3)
func.func @f(%x: tensor<6xf32>) {
  // CHECK: more split dimensions than the tensor
  %s = shard.sharding @g split_axes = [[], [0]] : !shard.sharding
  %y = shard.shard %x to %s : tensor<6xf32>
  return
}

// -----

shard.grid @g(shape = 2x3)
func.func @f(%x: tensor<6xf32>) {
  // CHECK: offsets has wrong size. Expected 7, but got 6
  %s = shard.sharding @g split_axes = [[0, 1]] sharded_dims_offsets = [0, 1, 2, 3, 4, 6] : !shard.sharding
  return
}

// -----

shard.grid @g(shape = 2x3)
func.func @f(%x: tensor<6xf32>) {
  // CHECK: offsets has wrong size. Expected 3, but got 4
  %s = shard.sharding @g split_axes = [[0]] sharded_dims_offsets = [0, 1, 6, 6] : !shard.sharding
  return
}

// -----

shard.grid @g(shape = 2x3)
func.func @f(%x: tensor<6xf32>) {
  // CHECK: offsets do not cover dimension 0
  %s = shard.sharding @g split_axes = [[0]] sharded_dims_offsets = [0, 1, 5] : !shard.sharding
  %y = shard.shard %x to %s : tensor<6xf32>
  return
}

// -----

shard.grid @g(shape = 2x3)
func.func @f(%x: tensor<6xf32>) {
  // CHECK: halo sizes must be non-negative
  %s = shard.sharding @g split_axes = [[0]] halo_sizes = [-1, 0] : !shard.sharding
  return
}

// -----

shard.grid @g(shape = 2x3)
func.func @f(%x: tensor<6xf32>) {
  // CHECK: halos of dimension 0 exceed its size
  %y = shard.update_halo %x on @g split_axes = [[0]] halo_sizes = [4, 3] : tensor<6xf32>
  return
}

// -----

shard.grid @g(shape = 2x3)
func.func @f(%x: tensor<6xf32>) {
  // CHECK: grid symbol "other"
  %y = shard.process_linear_index on @other : index
  return
}

// -----

shard.grid @g(shape = 2x3)
func.func @f(%x: tensor<6xf32>) {
  // CHECK: Split axis 1 is out of bounds
  %y = shard.all_slice %x on @g slice_axis = 1 : tensor<6xf32> -> tensor<6xf32>
  return
}

// -----

shard.grid @g(shape = 2x3)
func.func @f(%x: tensor<6xf32>) {
  // CHECK: Expected 12, but got 6
  %y = shard.all_gather %x on @g grid_axes = [0] gather_axis = 0 : tensor<6xf32> -> tensor<6xf32>
  return
}

// -----

shard.grid @g(shape = 2x3)
func.func @f(%x: tensor<6xf32>) {
  // CHECK: Got 3, but expected value in the range [0, 2]
  %y = shard.broadcast %x on @g grid_axes = [1] root = [3] : (tensor<6xf32>) -> tensor<6xf32>
  return
}

// -----

shard.grid @g(shape = 2x3)
func.func @f(%x: tensor<6xf32>) {
  // CHECK: bounds do not tile dimension 0
  %y = shard.redistribute %x on @g shape = [13] from [[0] bounds [0:6, 7:13]] to [[]] : tensor<6xf32> -> tensor<13xf32>
  return
}

// -----

shard.grid @g(shape = 2x3)
func.func @f(%x: tensor<6xf32>) {
  // CHECK: result axis 0. Expected dynamic, but got 2
  %y = shard.redistribute %x on @g shape = [6] from [[]] to [[0] bounds [0:2, 2:6]] : tensor<6xf32> -> tensor<2xf32>
  return
}
