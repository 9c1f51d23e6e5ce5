// RUN: xdsl-opt %s -p convert-shard-to-mpi,canonicalize | xdsl-opt | filecheck %s

// CHECK-NOT: shard.grid
shard.grid @grid(shape = 2x3)

// CHECK-LABEL: func.func @over_the_world
// CHECK:         "mpi.unwrap_memref"
// CHECK:         "mpi.allreduce"({{.*}} !mpi.operation<"MPI_SUM">
func.func @over_the_world(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = shard.all_reduce %x on @grid grid_axes = [0, 1] : tensor<4xf32> -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// CHECK-LABEL: func.func @rows_to_columns
// CHECK:         %[[COMM:.*]] = "mpi.comm.create_group"
// CHECK:         %[[OUT:.*]] = memref.alloc() : memref<6x2xf32>
// CHECK-NEXT:    %[[IN:.*]] = bufferization.to_buffer %x read_only
// CHECK-NEXT:    "mpi.alltoallw"(%[[COMM]], %[[IN]], %[[OUT]],
// CHECK-NEXT:    bufferization.to_tensor %[[OUT]] restrict
func.func @rows_to_columns(%x: tensor<2x6xf32>) -> tensor<6x2xf32> {
  %y = shard.all_to_all %x on @grid grid_axes = [1] split_axis = 1 concat_axis = 0 : tensor<2x6xf32> -> tensor<6x2xf32>
  return %y : tensor<6x2xf32>
}

// CHECK-LABEL: func.func @in_place
// CHECK-NOT:     memref.alloc
// CHECK:         "mpi.neighbor_alltoallw"(%{{.*}}, %x, %x,
func.func @in_place(%x: memref<6x6xf32>) {
  %y = shard.update_halo %x on @grid split_axes = [[0], [1]] halo_sizes = [1, 1, 1, 1] : memref<6x6xf32>
  return
}
