// Conjugate gradients for Poisson's equation, until the residual is small.
// The results are the solution and the number of iterations.
!field = tensor<37x29xf64>
!padded = tensor<39x31xf64>
#same = affine_map<(i, j) -> (i, j)>
#scalar = affine_map<(i, j) -> ()>

func.func private @dot(%a: !field, %b: !field) -> f64 {
  %zero = arith.constant dense<0.0> : tensor<f64>
  %sum = linalg.contract indexing_maps = [#same, #same, #scalar]
    ins(%a, %b : !field, !field) outs(%zero : tensor<f64>) -> tensor<f64>
  %value = tensor.extract %sum[] : tensor<f64>
  return %value : f64
}

// a * x + y
func.func private @axpy(%a: f64, %x: !field, %y: !field) -> !field {
  %everywhere = tensor.splat %a : !field
  %scaled = arith.mulf %everywhere, %x : !field
  %sum = arith.addf %scaled, %y : !field
  return %sum : !field
}

func.func private @minus_laplacian(%u: !field) -> !field {
  %zero = arith.constant 0.0 : f64
  %four = arith.constant dense<4.0> : !field
  %p = tensor.pad %u low[1, 1] high[1, 1] {
  ^bb0(%i: index, %j: index):
    tensor.yield %zero : f64
  } : !field to !padded
  %north = tensor.extract_slice %p[0, 1] [37, 29] [1, 1] : !padded to !field
  %south = tensor.extract_slice %p[2, 1] [37, 29] [1, 1] : !padded to !field
  %west = tensor.extract_slice %p[1, 0] [37, 29] [1, 1] : !padded to !field
  %east = tensor.extract_slice %p[1, 2] [37, 29] [1, 1] : !padded to !field
  %vertical = arith.addf %north, %south : !field
  %horizontal = arith.addf %west, %east : !field
  %around = arith.addf %vertical, %horizontal : !field
  %centre = arith.mulf %four, %u : !field
  %result = arith.subf %centre, %around : !field
  return %result : !field
}

func.func @main(%u: !field) -> (!field, i64) {
  %guess = arith.constant dense<0.0> : !field
  %tolerance = arith.constant 1.0e-20 : f64
  %none = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %initial = func.call @dot(%u, %u) : (!field, !field) -> f64
  %final:5 = scf.while (%x = %guess, %r = %u, %p = %u, %rr = %initial, %n = %none)
      : (!field, !field, !field, f64, i64) -> (!field, !field, !field, f64, i64) {
    %large = arith.cmpf ogt, %rr, %tolerance : f64
    scf.condition(%large) %x, %r, %p, %rr, %n : !field, !field, !field, f64, i64
  } do {
  ^bb0(%x: !field, %r: !field, %p: !field, %rr: f64, %n: i64):
    %ap = func.call @minus_laplacian(%p) : (!field) -> !field
    %pap = func.call @dot(%p, %ap) : (!field, !field) -> f64
    %alpha = arith.divf %rr, %pap : f64
    %minus_alpha = arith.negf %alpha : f64
    %next_x = func.call @axpy(%alpha, %p, %x) : (f64, !field, !field) -> !field
    %next_r = func.call @axpy(%minus_alpha, %ap, %r) : (f64, !field, !field) -> !field
    %next_rr = func.call @dot(%next_r, %next_r) : (!field, !field) -> f64
    %beta = arith.divf %next_rr, %rr : f64
    %next_p = func.call @axpy(%beta, %p, %next_r) : (f64, !field, !field) -> !field
    %next_n = arith.addi %n, %one : i64
    scf.yield %next_x, %next_r, %next_p, %next_rr, %next_n : !field, !field, !field, f64, i64
  }
  return %final#0, %final#4 : !field, i64
}
