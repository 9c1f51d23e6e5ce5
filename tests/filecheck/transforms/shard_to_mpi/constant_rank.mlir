// RUN: xdsl-opt %s -p convert-shard-to-mpi,canonicalize | filecheck %s

// Rank 7 is device (1, 0, 1).
module attributes {mpi.dlti = #dlti.map<"MPI:comm_world_rank" = 7>} {
  shard.grid @grid(shape = 2x3x2)

  // CHECK-LABEL: func.func @neighbors
  // CHECK-DAG:     %[[NONE:.*]] = arith.constant -1 : index
  // CHECK-DAG:     %[[UP:.*]] = arith.constant 9 : index
  // CHECK:         return %[[NONE]], %[[UP]]
  func.func @neighbors() -> (index, index) {
    %d:3 = shard.process_multi_index on @grid : index, index, index
    %down, %up = shard.neighbors_linear_indices on @grid[%d#0, %d#1, %d#2] split_axes = [1] : index, index
    return %down, %up : index, index
  }

  // CHECK-LABEL: func.func @rows
  // CHECK-NEXT:    %[[ROWS:.*]] = arith.constant 4 : index
  // CHECK-NEXT:    return %[[ROWS]]
  func.func @rows() -> index {
    %s = shard.sharding @grid split_axes = [[2, 0]] : !shard.sharding
    %d:3 = shard.process_multi_index on @grid : index, index, index
    %rows = shard.shard_shape dims = [13] sharding = %s device = [%d#0, %d#1, %d#2] : index
    return %rows : index
  }
}
