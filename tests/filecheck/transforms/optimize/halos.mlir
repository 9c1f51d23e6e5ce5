// RUN: xdsl-opt %s -p shard-halos-in-place | filecheck %s

shard.grid @g(shape = 2)

// The update writes only the padding.
// CHECK-LABEL: func.func @halo_within_padding
// CHECK:         shard.update_halo %padded {{.*}}{shard.in_padding}
func.func @halo_within_padding(%x: tensor<4xf32>, %zero: f32) -> (tensor<6xf32>) {
  %padded = tensor.pad %x low[1] high[1] {
  ^bb0(%i: index):
    tensor.yield %zero : f32
  } : tensor<4xf32> to tensor<6xf32>
  %updated = shard.update_halo %padded on @g split_axes = [[0]] halo_sizes = [1, 1] : tensor<6xf32>
  return %updated : tensor<6xf32>
}

// The low halo overlaps an element of %x.
// CHECK-LABEL: func.func @halo_exceeds_padding
// CHECK:         shard.update_halo
// CHECK-NOT:     shard.in_padding
// CHECK:         return
func.func @halo_exceeds_padding(%x: tensor<4xf32>, %zero: f32) -> (tensor<6xf32>) {
  %padded = tensor.pad %x low[1] high[1] {
  ^bb0(%i: index):
    tensor.yield %zero : f32
  } : tensor<4xf32> to tensor<6xf32>
  %updated = shard.update_halo %padded on @g split_axes = [[0]] halo_sizes = [2, 1] : tensor<6xf32>
  return %updated : tensor<6xf32>
}

// Another user reads the original padding.
// CHECK-LABEL: func.func @padding_has_other_user
// CHECK:         shard.update_halo
// CHECK-NOT:     shard.in_padding
// CHECK:         return
func.func @padding_has_other_user(%x: tensor<4xf32>, %zero: f32) -> (tensor<6xf32>, tensor<6xf32>) {
  %padded = tensor.pad %x low[1] high[1] {
  ^bb0(%i: index):
    tensor.yield %zero : f32
  } : tensor<4xf32> to tensor<6xf32>
  %updated = shard.update_halo %padded on @g split_axes = [[0]] halo_sizes = [1, 1] : tensor<6xf32>
  return %updated, %padded : tensor<6xf32>, tensor<6xf32>
}
