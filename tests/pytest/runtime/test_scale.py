"""Large messages and many ranks."""

import os

import numpy as np
import pytest
from collective_cases import generate_collective_cases
from mpi_programs import interpret_main, lower_to_mpi
from ranks import run_on_ranks

from xdsl_shard.interpreters.executor import Executor
from xdsl_shard.interpreters.mpi import MpiFunctions

pytestmark = pytest.mark.slow

ELEMENT_COUNT = 2**31 + 5


def check_large_transfers(comm):
    t = f"tensor<{ELEMENT_COUNT}xi8>"
    programs = {
        f"shift %x on @g grid_axes = [0] shift_axis = 0 offset = 1 rotate : {t} -> {t}": 2
        - comm.rank,
        f"broadcast %x on @g grid_axes = [0] root = [1] : ({t}) -> {t}": 2,
        f"all_reduce %x on @g grid_axes = [0] : {t} -> {t}": 3,
    }
    argument = np.full(ELEMENT_COUNT, comm.rank + 1, np.int8)
    for op, expected in programs.items():
        module = lower_to_mpi(
            f"shard.grid @g(shape = 2)\nfunc.func @main(%x: {t}) -> {t} {{\n%y = shard.{op}\nreturn %y : {t}\n}}"
        )
        (result,) = Executor(module, functions=[MpiFunctions(comm, shared_memory=False)])(argument)
        assert (result.size, result.min(), result.max()) == (ELEMENT_COUNT, expected, expected), op
        del result


def test_messages_over_2_gib_are_not_truncated():
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 20 * 2**30:
        pytest.skip("needs 20 GiB of memory")
    run_on_ranks(2, check_large_transfers)


def check_sampled_cases(comm, grid, stride):
    from mpi4py import MPI

    for index, case in enumerate(list(generate_collective_cases(grid))[::stride]):
        functions = MpiFunctions(comm, shared_memory=index % 2 == 0)
        case.check(
            comm.rank, *interpret_main(lower_to_mpi(case.text), functions, case.inputs[comm.rank])
        )
    return MPI.get_vendor()[0]


def test_collectives_on_sixteen_ranks():
    run_on_ranks(16, check_sampled_cases, (4, 4), 5)


def check_cases_and_count_shared_memory_peers(comm):
    transport = MpiFunctions(comm).comm_cache.shared_memory
    return sum(transport.can_transfer(rank, 0) for rank in range(4)), check_sampled_cases(
        comm, (2, 2), 1
    )


def test_collectives_when_only_some_ranks_share_memory(monkeypatch):
    monkeypatch.setenv("MPIR_CVAR_NUM_CLIQUES", "2")  # MPICH treats this host as two nodes.
    for peer_count, vendor in run_on_ranks(4, check_cases_and_count_shared_memory_peers):
        assert peer_count == 2 or vendor != "MPICH"
