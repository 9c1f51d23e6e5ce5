"""A program's point-to-point messages, passed to MPI without deadlock detection."""

from collections import Counter

import numpy as np
from mpi4py import MPI
from xdsl.ir import Operation

from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.errors import RunError
from xdsl_shard.runtime.mpi.communicators import CommunicatorCache, as_bytes, split_into_chunks
from xdsl_shard.runtime.mpi.exchange_steps import cancel_receive

SIZE_MISMATCH_MESSAGE = "the ranks disagree on the size of a message"


def convert_mpi_error(op: Operation, error: MPI.Exception) -> RunError:
    is_mismatch = error.error_class in (MPI.ERR_TRUNCATE, MPI.ERR_IN_STATUS)
    cause = SIZE_MISMATCH_MESSAGE if is_mismatch else MPI.Get_error_string(error.error_class)
    return RunError(f"{describe_op(op)}: {cause}")


class PointToPoint:
    """Sends and receives messages. Methods take the `op` that `DeadlockMonitor` names in errors."""

    def __init__(self, comm_cache: CommunicatorCache) -> None:
        self.comm_cache = comm_cache
        self._self_message_counts = Counter[int]()
        comm_cache.endpoints.add(self)

    def finish(self) -> None:
        """Mark the end of a program call."""

    def reset_after_failure(self) -> Counter[tuple[int, int, int]]:
        """
        Reset the state of a failed call. Return the sent minus received message counts on the
        user's communicator, by source, destination and tag.
        """
        self._self_message_counts.clear()
        return Counter()

    def isend(
        self, op: Operation, comm: MPI.Comm, memory: np.ndarray, rank: int, tag: int
    ) -> MPI.Request:
        return comm.Isend(memory, rank, tag)

    def irecv(
        self, op: Operation, comm: MPI.Comm, memory: np.ndarray, rank: int, tag: int
    ) -> MPI.Request:
        return comm.Irecv(memory, rank, tag)

    def wait(self, request: MPI.Request) -> MPI.Status:
        request.Wait(status := MPI.Status())
        return status

    def test(self, request: MPI.Request) -> tuple[bool, MPI.Status]:
        return request.Test(status := MPI.Status()), status

    def send_copy(
        self, op: Operation | None, comm: MPI.Comm, memory: np.ndarray, rank: int, tag: int
    ) -> None:
        self.comm_cache.send_copy(comm, memory, rank, tag)

    def send_buffered(
        self, op: Operation | None, array: np.ndarray, rank: int, tag: int, buffer_type: str
    ) -> None:
        """Send an `array` of any size without blocking. A monitor checks `buffer_type`."""
        self._self_message_counts[tag] += rank == self.comm_cache.rank
        for chunk in split_into_chunks(array) or [as_bytes(array)]:
            self.send_copy(op, self.comm_cache.buffered_comm, chunk, rank, tag)

    def has_self_message(self, tag: int) -> bool:
        """Return True if this rank's message to itself is pending. `MPI_Iprobe` may miss it."""
        return self._self_message_counts[tag] > 0

    def receive_buffered(
        self, op: Operation, array: np.ndarray, rank: int, tag: int, buffer_type: str
    ) -> int:
        """Receive a message from `send_buffered` into `array`, and return its size in bytes."""
        if rank == MPI.ANY_SOURCE:
            # In MPICH 5, such a receive misses a message that already arrived from another host.
            comm, probed = self.comm_cache.buffered_comm, MPI.Status()
            self.comm_cache.coordinator.wait_until(lambda: comm.Iprobe(MPI.ANY_SOURCE, tag, probed))
            rank = probed.source
        byte_count = 0
        for chunk in split_into_chunks(array) or [as_bytes(array)]:
            status = self._receive_chunk(op, chunk, rank, tag)
            byte_count += status.count
        self._self_message_counts[tag] -= rank == self.comm_cache.rank
        return byte_count

    def _receive_chunk(self, op: Operation, chunk: np.ndarray, rank: int, tag: int) -> MPI.Status:
        request = self.irecv(op, self.comm_cache.buffered_comm, chunk, rank, tag)
        status = MPI.Status()
        try:
            self.comm_cache.coordinator.wait_until(lambda: request.Test(status))
        except BaseException:
            cancel_receive(request)
            raise
        return status
