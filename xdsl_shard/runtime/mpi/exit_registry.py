"""
Records in the launcher's name service that a rank has exited.

Until ranks have set up a communicator together, they have no private channel for an exit notice.
Importing this module does not initialise MPI.
"""

import os
import sys
from contextlib import suppress
from functools import cache

lazy from mpi4py import MPI

_LAUNCHER_VARIABLES = ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_RANK")
"""Set by MPICH's and Open MPI's `mpiexec`, whose name services end with the job."""

_process_id = os.getpid()


def _get_service_name(world_rank: int) -> str:
    return f"xdsl-shard-exit-{world_rank}"


def _has_name_service() -> bool:
    return any(name in os.environ for name in _LAUNCHER_VARIABLES)


@cache
def publish_exit() -> None:
    """Record that this process is exiting, if it is a rank. Only the first call has an effect."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or os.getpid() != _process_id or not _has_name_service():
        return
    if mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1:
        with suppress(mpi.Exception, NotImplementedError):
            mpi.Publish_name(_get_service_name(mpi.COMM_WORLD.rank), "exited")


def has_exited(world_rank: int) -> bool:
    with suppress(MPI.Exception, NotImplementedError):
        return _has_name_service() and bool(MPI.Lookup_name(_get_service_name(world_rank)))
    return False
