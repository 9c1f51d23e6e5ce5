// RUN: xdsl-opt %s -p 'shard-annotate{plan="%S/mlp.toml"}' | filecheck %s
// RUN: xdsl-opt %s -p 'shard-annotate{plan="%S/named.toml"}' | filecheck %s --check-prefix NAMED
// RUN: ! xdsl-opt %s -p 'shard-annotate{plan="%S/misspelt.toml"}' 2> %t
// RUN: filecheck %s --check-prefix MISSPELT < %t

func.func @main(%x: tensor<6x6xf32>, %up_weight: tensor<6x6xf32>, %gate_weight: tensor<6x6xf32>) -> tensor<6x6xf32> {
  %up = arith.mulf %x, %up_weight : tensor<6x6xf32>
  %y = arith.mulf %up, %gate_weight : tensor<6x6xf32>
  return %y : tensor<6x6xf32>
}

// A name, a glob and a result.
// CHECK:      shard.grid @grid(shape = 2x3) {shard.axis_names = ["dp", "tp"]}
// CHECK:      %[[ROWS:.*]] = shard.sharding @grid split_axes = {{\[\[}}0]] :
// CHECK-NEXT: %[[X:.*]] = shard.shard %x to %[[ROWS]] :
// CHECK-NEXT: %[[COLUMNS:.*]] = shard.sharding @grid split_axes = {{\[\[}}], [1]] :
// CHECK-NEXT: %[[UP:.*]] = shard.shard %up_weight to %[[COLUMNS]] :
// CHECK:      %[[GATE:.*]] = shard.shard %gate_weight to
// CHECK-NEXT: %up = arith.mulf %[[X]], %[[UP]]
// CHECK-NEXT: %y = arith.mulf %up, %[[GATE]]
// CHECK-NEXT: %[[REPLICATED:.*]] = shard.sharding @grid split_axes = {{\[\[}}]] :
// CHECK-NEXT: %[[Y:.*]] = shard.shard %y to %[[REPLICATED]] annotate_for_users
// CHECK-NEXT: return %[[Y]]

// The plan's own names, two axes on one dimension, and an `argN` key. Other values are unconstrained.
// NAMED:      split_axes = {{\[\[}}1, 0]] :
// NAMED-NEXT: shard.shard %x to
// NAMED-NEXT: split_axes = {{\[\[}}0], [1]] :
// NAMED-NEXT: shard.shard %gate_weight to
// NAMED-NOT:  shard.shard

// MISSPELT: misspelt.toml: [arguments] 'up_wieght' matches nothing; did you mean 'up_weight'?
