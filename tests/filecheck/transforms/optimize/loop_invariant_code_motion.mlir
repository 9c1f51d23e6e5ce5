// RUN: xdsl-opt %s -p shard-hoist | filecheck %s

// CHECK-LABEL: func.func @static_trip_count
// CHECK:         %invariant = arith.divsi %n, %d
// CHECK-NEXT:    scf.for
// CHECK-NEXT:      arith.addi %total, %invariant
func.func @static_trip_count(%n: index, %d: index) -> index {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c9 = arith.constant 9 : index
  %result = scf.for %i = %c0 to %c9 step %c1 iter_args(%total = %c0) -> index {
    %invariant = arith.divsi %n, %d : index
    %sum = arith.addi %total, %invariant : index
    scf.yield %sum : index
  }
  return %result : index
}

// The trip count may be zero, so hoisting could introduce a division by zero.
// CHECK-LABEL: func.func @dynamic_trip_count
// CHECK-NOT:     arith.divsi
// CHECK:         scf.for
// CHECK-NEXT:      arith.divsi %n, %d
func.func @dynamic_trip_count(%n: index, %d: index) -> index {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %result = scf.for %i = %c0 to %n step %c1 iter_args(%total = %c0) -> index {
    %invariant = arith.divsi %n, %d : index
    scf.yield %invariant : index
  }
  return %result : index
}
