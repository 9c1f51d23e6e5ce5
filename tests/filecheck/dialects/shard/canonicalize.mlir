// RUN: xdsl-opt %s -p canonicalize,cse,shard-simplify | filecheck %s

shard.grid @g(shape = 2x?)
shard.grid @line(shape = 2)

// CHECK-LABEL: @shardings
func.func @shardings(%n: i64) -> (!shard.sharding, !shard.sharding, !shard.sharding) {
  %three = arith.constant 3 : i64
  // CHECK-NEXT: halo_sizes = [3, %n]
  %a = shard.sharding @g split_axes = [[0]] halo_sizes = [%three, %n] : !shard.sharding
  // CHECK-NEXT: @g split_axes = {{[^a-z]*}} : !shard.sharding
  %b = shard.sharding @g split_axes = [[0]] halo_sizes = [0, 0] : !shard.sharding
  // CHECK-NEXT: @line split_axes = {{[^a-z]*}} : !shard.sharding
  %c = shard.sharding @line split_axes = [[0]] sharded_dims_offsets = [0, %three, 6] : !shard.sharding
  return %a, %b, %c : !shard.sharding, !shard.sharding, !shard.sharding
}

// An unused annotation of an argument is kept, and its duplicate is removed.
// CHECK-LABEL: @annotations
// CHECK-NEXT: shard.sharding
// CHECK-NEXT: shard.shard %x
// CHECK-NEXT: return %x
func.func @annotations(%x: tensor<4xf32>) -> tensor<4xf32> {
  %s = shard.sharding @line split_axes = [[0]] : !shard.sharding
  %a = shard.shard %x to %s : tensor<4xf32>
  %b = shard.shard %x to %s : tensor<4xf32>
  return %x : tensor<4xf32>
}

// CHECK-LABEL: @effects
// CHECK-NEXT: shard.update_halo
// CHECK-NEXT: shard.update_halo
// CHECK-NEXT: shard.send
// CHECK-NEXT: return %x
func.func @effects(%x: tensor<4xf32>, %buffer: memref<4xf32>) -> tensor<4xf32> {
  %a = shard.update_halo %buffer on @g split_axes = [[0]] halo_sizes = [1, 1] : memref<4xf32>
  %b = shard.update_halo %buffer on @g split_axes = [[0]] halo_sizes = [1, 1] : memref<4xf32>
  %c = shard.send %x on @g grid_axes = [0] destination = [1] : (tensor<4xf32>) -> tensor<4xf32>
  %d = shard.all_reduce %x on @g : tensor<4xf32> -> tensor<4xf32>
  return %d : tensor<4xf32>
}

// CHECK-LABEL: @sizes
// CHECK-NEXT: %columns = shard.grid_shape @g axes = [1] : index
// CHECK-NEXT: %rows = arith.constant 2 : index
func.func @sizes() -> (index, index) {
  %rows, %columns = shard.grid_shape @g : index, index
  return %rows, %columns : index, index
}
