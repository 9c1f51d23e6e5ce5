// RUN: xdsl-opt %s | filecheck %s
// RUN: xdsl-opt %s --print-op-generic | xdsl-opt | filecheck %s

// CHECK: shard.grid @g(shape = 3x?)
shard.grid @g(shape = 3x?)
shard.grid @fixed(shape = 2)

func.func @ops(%x: tensor<6x4xi16>, %buffer: memref<9xi8>, %i: index, %n: i64) {
  // CHECK{LITERAL}: %a, %b = shard.grid_shape @g : index, index
  %a, %b = shard.grid_shape @g : index, index
  // CHECK{LITERAL}: %c = shard.process_multi_index on @g axes = [1] : index
  %c = shard.process_multi_index on @g axes = [1] : index
  // CHECK{LITERAL}: %d = shard.process_linear_index on @g : index
  %d = shard.process_linear_index on @g : index
  // CHECK{LITERAL}: %e, %f = shard.neighbors_linear_indices on @g[%i, %c] split_axes = [1, 0] : index, index
  %e, %f = shard.neighbors_linear_indices on @g[%i, %c] split_axes = [1, 0] : index, index
  // CHECK{LITERAL}: %g = shard.sharding @g split_axes = [[], [1]] halo_sizes = [%n, 1] : !shard.sharding
  %g = shard.sharding @g split_axes = [[], [1]] halo_sizes = [%n, 1] : !shard.sharding
  // CHECK{LITERAL}: %h = shard.sharding @fixed split_axes = [[0]] sharded_dims_offsets = [0, %n, 6] : !shard.sharding
  %h = shard.sharding @fixed split_axes = [[0]] sharded_dims_offsets = [0, %n, 6] : !shard.sharding
  // CHECK{LITERAL}: %j = shard.shard %x to %h annotate_for_users : tensor<6x4xi16>
  %j = shard.shard %x to %h annotate_for_users : tensor<6x4xi16>
  // CHECK{LITERAL}: %k = shard.get_sharding %j : tensor<6x4xi16> -> !shard.sharding
  %k = shard.get_sharding %j : tensor<6x4xi16> -> !shard.sharding
  // CHECK{LITERAL}: %l, %m = shard.shard_shape dims = [%i, 4] sharding = %g device = [0, %c] : index, index
  %l, %m = shard.shard_shape dims = [%i, 4] sharding = %g device = [0, %c] : index, index
  // CHECK{LITERAL}: %o = shard.all_gather %x on @g grid_axes = [1] gather_axis = 1 : tensor<6x4xi16> -> tensor<6x?xi16>
  %o = shard.all_gather %x on @g grid_axes = [1] gather_axis = 1 : tensor<6x4xi16> -> tensor<6x?xi16>
  // CHECK{LITERAL}: %p = shard.all_reduce %buffer on @g grid_axes = [0] reduction = bitwise_xor : memref<9xi8> -> memref<9xi32>
  %p = shard.all_reduce %buffer on @g grid_axes = [0] reduction = bitwise_xor : memref<9xi8> -> memref<9xi32>
  // CHECK{LITERAL}: %q = shard.all_slice %x on @g grid_axes = [0] slice_axis = 0 : tensor<6x4xi16> -> tensor<2x4xi16>
  %q = shard.all_slice %x on @g grid_axes = [0] slice_axis = 0 : tensor<6x4xi16> -> tensor<2x4xi16>
  // CHECK{LITERAL}: %r = shard.all_to_all %x on @g grid_axes = [0] split_axis = 0 concat_axis = 1 : tensor<6x4xi16> -> tensor<2x12xi16>
  %r = shard.all_to_all %x on @g grid_axes = [0] split_axis = 0 concat_axis = 1 : tensor<6x4xi16> -> tensor<2x12xi16>
  // CHECK{LITERAL}: %s = shard.broadcast %x on @g grid_axes = [1, 0] root = [%i, 2] : (tensor<6x4xi16>, index) -> tensor<6x4xi16>
  %s = shard.broadcast %x on @g grid_axes = [1, 0] root = [%i, 2] : (tensor<6x4xi16>, index) -> tensor<6x4xi16>
  // CHECK{LITERAL}: %t = shard.gather %x on @g grid_axes = [0] gather_axis = 0 root = [1] : (tensor<6x4xi16>) -> tensor<18x4xi16>
  %t = shard.gather %x on @g grid_axes = [0] gather_axis = 0 root = [1] : (tensor<6x4xi16>) -> tensor<18x4xi16>
  // CHECK{LITERAL}: %u = shard.recv %x on @g grid_axes = [0] : (tensor<6x4xi16>) -> tensor<6x4xi16>
  %u = shard.recv %x on @g grid_axes = [0] : (tensor<6x4xi16>) -> tensor<6x4xi16>
  // CHECK{LITERAL}: %v = shard.recv %x on @g source = [] : (tensor<6x4xi16>) -> tensor<6x4xi16>
  %v = shard.recv %x on @g source = [] : (tensor<6x4xi16>) -> tensor<6x4xi16>
  // CHECK{LITERAL}: %w = shard.reduce %x on @g grid_axes = [0] reduction = generic root = [0] : (tensor<6x4xi16>) -> tensor<6x4xi16>
  %w = shard.reduce %x on @g grid_axes = [0] reduction = generic root = [0] : (tensor<6x4xi16>) -> tensor<6x4xi16>
  // CHECK{LITERAL}: %y = shard.reduce_scatter %x on @g grid_axes = [0] scatter_axis = 0 : tensor<6x4xi16> -> tensor<2x4xi64>
  %y = shard.reduce_scatter %x on @g grid_axes = [0] scatter_axis = 0 : tensor<6x4xi16> -> tensor<2x4xi64>
  // CHECK{LITERAL}: %z = shard.scatter %x on @g grid_axes = [0] scatter_axis = 0 root = [0] : (tensor<6x4xi16>) -> tensor<2x4xi16>
  %z = shard.scatter %x on @g grid_axes = [0] scatter_axis = 0 root = [0] : (tensor<6x4xi16>) -> tensor<2x4xi16>
  // CHECK{LITERAL}: %sent = shard.send %x on @g grid_axes = [0] destination = [%i] : (tensor<6x4xi16>, index) -> tensor<6x4xi16>
  %sent = shard.send %x on @g grid_axes = [0] destination = [%i] : (tensor<6x4xi16>, index) -> tensor<6x4xi16>
  // CHECK{LITERAL}: %moved = shard.shift %x on @g grid_axes = [0] shift_axis = 0 offset = -1 : tensor<6x4xi16> -> tensor<6x4xi16>
  %moved = shard.shift %x on @g grid_axes = [0] shift_axis = 0 offset = -1 : tensor<6x4xi16> -> tensor<6x4xi16>
  // CHECK{LITERAL}: %fresh = shard.update_halo %buffer on @g split_axes = [[1, 0]] halo_sizes = [1, %n] : memref<9xi8>
  %fresh = shard.update_halo %buffer on @g split_axes = [[1, 0]] halo_sizes = [1, %n] : memref<9xi8>
  return
}
