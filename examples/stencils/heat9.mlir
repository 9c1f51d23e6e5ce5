// The heat equation with a nine-point stencil, written as a convolution. It reads corners.
!field = tensor<61x47xf64>
!padded = tensor<63x49xf64>

func.func @main(%u: !field) -> !field {
  %zero = arith.constant 0.0 : f64
  %weights = arith.constant dense<[[0.025, 0.1, 0.025], [0.1, -0.5, 0.1], [0.025, 0.1, 0.025]]> : tensor<3x3xf64>
  %first = arith.constant 0 : index
  %steps = arith.constant 50 : index
  %one = arith.constant 1 : index
  %final = scf.for %step = %first to %steps step %one iter_args(%now = %u) -> (!field) {
    %p = tensor.pad %now low[1, 1] high[1, 1] {
    ^bb0(%i: index, %j: index):
      tensor.yield %zero : f64
    } : !field to !padded
    %next = linalg.conv_2d ins(%p, %weights : !padded, tensor<3x3xf64>) outs(%now : !field) -> !field
    scf.yield %next : !field
  }
  return %final : !field
}
