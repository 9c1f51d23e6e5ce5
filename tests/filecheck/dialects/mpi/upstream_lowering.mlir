// RUN: xdsl-opt %s -p lower-mpi | filecheck %s

// CHECK: call @MPI_Init
// CHECK: call @MPI_Comm_rank
func.func @main() -> i32 {
  "mpi.init"() : () -> ()
  %rank = "mpi.comm.rank"() : () -> i32
  return %rank : i32
}
