// The wave equation in three dimensions: second order in time, eighth order in space.
!field = tensor<23x19x17xf64>
!padded = tensor<31x27x25xf64>

func.func @main(%before: !field, %u: !field) -> !field {
  %zero = arith.constant 0.0 : f64
  // The second derivative's coefficients, times the square of the Courant number, 0.1.
  %weights = arith.constant dense<[
    -1.7857142857142857e-4, 2.5396825396825397e-3, -0.02, 0.16, -0.28472222222222222,
    0.16, -0.02, 2.5396825396825397e-3, -1.7857142857142857e-4]> : tensor<9xf64>
  %first = arith.constant 0 : index
  %steps = arith.constant 20 : index
  %one = arith.constant 1 : index
  %final:2 = scf.for %step = %first to %steps step %one iter_args(%old = %before, %now = %u) -> (!field, !field) {
    %p = tensor.pad %now low[4, 4, 4] high[4, 4, 4] {
    ^bb0(%i: index, %j: index, %k: index):
      tensor.yield %zero : f64
    } : !field to !padded
    %twice = arith.addf %now, %now : !field
    %inertia = arith.subf %twice, %old : !field
    %next = linalg.generic {
      indexing_maps = [
        affine_map<(i, j, k, r) -> (i + r, j + 4, k + 4)>,
        affine_map<(i, j, k, r) -> (i + 4, j + r, k + 4)>,
        affine_map<(i, j, k, r) -> (i + 4, j + 4, k + r)>,
        affine_map<(i, j, k, r) -> (r)>,
        affine_map<(i, j, k, r) -> (i, j, k)>],
      iterator_types = ["parallel", "parallel", "parallel", "reduction"]}
      ins(%p, %p, %p, %weights : !padded, !padded, !padded, tensor<9xf64>) outs(%inertia : !field) {
    ^bb0(%x: f64, %y: f64, %z: f64, %weight: f64, %sum: f64):
      %xy = arith.addf %x, %y : f64
      %xyz = arith.addf %xy, %z : f64
      %term = arith.mulf %weight, %xyz : f64
      %total = arith.addf %sum, %term : f64
      linalg.yield %total : f64
    } -> !field
    scf.yield %now, %next : !field, !field
  }
  return %final#1 : !field
}
