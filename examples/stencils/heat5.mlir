// The heat equation with a five-point stencil. The boundary is held at zero.
!field = tensor<61x47xf64>
!padded = tensor<63x49xf64>

func.func @main(%u: !field) -> !field {
  %zero = arith.constant 0.0 : f64
  %rate = arith.constant dense<0.2> : !field
  %four = arith.constant dense<4.0> : !field
  %first = arith.constant 0 : index
  %steps = arith.constant 50 : index
  %one = arith.constant 1 : index
  %final = scf.for %step = %first to %steps step %one iter_args(%now = %u) -> (!field) {
    %p = tensor.pad %now low[1, 1] high[1, 1] {
    ^bb0(%i: index, %j: index):
      tensor.yield %zero : f64
    } : !field to !padded
    %north = tensor.extract_slice %p[0, 1] [61, 47] [1, 1] : !padded to !field
    %south = tensor.extract_slice %p[2, 1] [61, 47] [1, 1] : !padded to !field
    %west = tensor.extract_slice %p[1, 0] [61, 47] [1, 1] : !padded to !field
    %east = tensor.extract_slice %p[1, 2] [61, 47] [1, 1] : !padded to !field
    %two = arith.addf %north, %south : !field
    %three = arith.addf %two, %west : !field
    %around = arith.addf %three, %east : !field
    %centre = arith.mulf %four, %now : !field
    %laplacian = arith.subf %around, %centre : !field
    %change = arith.mulf %rate, %laplacian : !field
    %next = arith.addf %now, %change : !field
    scf.yield %next : !field
  }
  return %final : !field
}
