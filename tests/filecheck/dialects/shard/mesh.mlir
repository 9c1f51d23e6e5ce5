// RUN: xdsl-opt %s --parsing-diagnostics | filecheck %s

mesh.mesh @m(shape = 2)
// CHECK: the mesh dialect is now called shard: write shard.grid for mesh.mesh
