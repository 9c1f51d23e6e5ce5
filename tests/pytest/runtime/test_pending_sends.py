"""Thousands of sends may be pending before the first receive."""

import numpy as np
import pytest
from ranks import run_on_ranks

import xdsl_shard

PROGRAM = """!t = tensor<4xi64>
shard.grid @g(shape = 2)
func.func @main(%x: !t, %count: index) -> !t {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %device = shard.process_linear_index on @g : index
  %peer = arith.subi %one, %device : index
  scf.for %i = %zero to %count step %one {
    %sent = shard.send %x on @g grid_axes = [0] destination = [%peer] : (!t, index) -> !t
  }
  %start = shard.all_reduce %x on @g grid_axes = [0] : !t -> !t
  %total = scf.for %i = %zero to %count step %one iter_args(%sum = %start) -> (!t) {
    %received = shard.recv %x on @g grid_axes = [0] source = [%peer] : (!t, index) -> !t
    %next = arith.addi %sum, %received : !t
    scf.yield %next : !t
  }
  return %total : !t
}"""


def run_with_pending_sends(comm):
    program = xdsl_shard.compile(xdsl_shard.parse_module(PROGRAM), comm=comm, spmd=True)
    (total,) = program(np.ones((2, 4), np.int64), [5000, 5000])
    return total.gather()


@pytest.mark.parametrize("backend", ["sim", "mpi"])
def test_every_pending_send_is_received(backend):
    is_simulated = backend == "sim"
    totals = (
        [run_with_pending_sends(None)] if is_simulated else run_on_ranks(2, run_with_pending_sends)
    )
    np.testing.assert_array_equal(totals, 5002)
