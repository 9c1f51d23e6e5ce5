"""
Unlinks the files in `/dev/shm` that the MPI library creates in `MPI_Init`.

MPICH and Open MPI remove them only in `MPI_Finalize`, so a job that is aborted or killed would
leave them behind. Memory that is mapped stays valid after its file is unlinked.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from mpi4py import MPI

_SEGMENT_PATTERN = re.compile(
    rb" (/dev/shm/(?:mpich_shm_|vader_segment\.|sm_segment\.)\S+)$", re.MULTILINE
)


def unlink_library_segments(comm: MPI.Comm) -> None:
    """Unlink each segment that every rank of its host has mapped. Collective."""
    paths: set[bytes] = set()
    with suppress(OSError):
        paths = set(_SEGMENT_PATTERN.findall(Path("/proc/self/maps").read_bytes()))
    host = MPI.Intracomm(comm.Split_type(MPI.COMM_TYPE_SHARED))
    paths = paths.intersection(*host.allgather(paths))
    if comm.size < MPI.COMM_WORLD.size:
        # Open MPI may map a peer's segment on first contact, and its `mpiexec` also removes it.
        paths = {path for path in paths if comm.size > 1 and b"mpich" in path}
    for path in paths if host.rank == 0 else ():
        with suppress(OSError):
            os.unlink(path)
    host.Free()
