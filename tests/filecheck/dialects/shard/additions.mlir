// RUN: xdsl-opt %s | filecheck %s
// RUN: xdsl-opt %s --print-op-generic | xdsl-opt | filecheck %s

shard.grid @g(shape = 2)

func.func @additions(%x: tensor<?xf32>, %scalar: tensor<f32>, %n: index, %fill: f32) {
  // CHECK{LITERAL}: %a = shard.redistribute %x on @g shape = [%n] from [[0]] to [[0] bounds [-1:3, 2:%n] halo [%n, 0]] reads [[0]] fill %fill : tensor<?xf32> -> tensor<?xf32>
  %a = shard.redistribute %x on @g shape = [%n] from [[0]] to [[0] bounds [-1:3, 2:%n] halo [%n, 0]] reads [[0]] fill %fill : tensor<?xf32> -> tensor<?xf32>
  // CHECK{LITERAL}: %b = shard.redistribute %scalar on @g shape = [] from [] to [] : tensor<f32> -> tensor<f32>
  %b = shard.redistribute %scalar on @g shape = [] from [] to [] : tensor<f32> -> tensor<f32>
  // CHECK: %c = shard.reduce_scatter %x on @g scatter_axis = 0 :
  %c = shard.reduce_scatter %x on @g scatter_dim = 0 : tensor<?xf32> -> tensor<?xf32>
  // CHECK: %d = shard.scatter %x on @g scatter_axis = 0 root = [] :
  %d = "shard.scatter"(%x) <{grid = @g, root = array<i64>, scatter_dim = 0 : index}> : (tensor<?xf32>) -> tensor<?xf32>
  return
}
