"""Compare lowered collectives on MPI ranks with their NumPy definitions."""

from itertools import cycle
from math import prod

import numpy as np
import pytest
from collective_cases import GRIDS, generate_collective_cases, generate_reduction_cases
from mpi_programs import TRANSPORTS, interpret_main, lower_to_mpi
from ranks import run_on_ranks

from xdsl_shard.interpreters.executor import Executor


def check_cases(comm, grid, stride):
    """Check one in every `stride` cases. If `stride` > 1, each case runs on only one transport."""
    selected_cases = [*generate_collective_cases(grid), *generate_reduction_cases(grid)][::stride]
    for case, next_transport in zip(selected_cases, cycle(TRANSPORTS)):
        module = lower_to_mpi(case.text)
        for transport in TRANSPORTS if stride == 1 else [next_transport]:
            with transport(comm) as functions:
                argument = case.inputs[comm.rank]
                case.check(comm.rank, *interpret_main(module, functions, argument.copy()))
                executor = Executor(module, functions=[functions])
                for order in "CCF":  # Recorded, replayed, and strided.
                    case.check(comm.rank, *executor(np.array(argument, order=order)))
    return len(selected_cases)


@pytest.mark.parametrize("grid, stride", [((3,), 3), ((2, 1, 2), 11)], ids=str)
def test_sampled_collectives_match_numpy(grid, stride):
    assert min(run_on_ranks(prod(grid), check_cases, grid, stride)) > 30


@pytest.mark.slow
@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_all_collectives_match_numpy_for_all_axis_orders(grid):
    assert min(run_on_ranks(prod(grid), check_cases, grid, 1, timeout=900)) > 100
