"""Creates, caches and frees the MPI objects that all programs on one communicator share."""

import atexit
import os
import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import cycle
from threading import Lock
from time import monotonic, sleep
from typing import TYPE_CHECKING

import numpy as np
from mpi4py import MPI

from xdsl_shard.errors import InputError, RunError
from xdsl_shard.runtime.job import abort, create_rank_error
from xdsl_shard.runtime.mpi import watchdog
from xdsl_shard.runtime.mpi.coordinator import EXIT_CAUSE, Coordinator
from xdsl_shard.runtime.mpi.exit_registry import has_exited, publish_exit
from xdsl_shard.runtime.mpi.shared_memory import SharedMemoryTransport
from xdsl_shard.runtime.mpi.shm_files import unlink_library_segments

if TYPE_CHECKING:
    from xdsl_shard.runtime.mpi.point_to_point import PointToPoint

MAX_MESSAGE_BYTES = 2**30
"""Libraries before MPI 4 have 32-bit counts, so a larger message is split into several calls."""

_CREATION_TAG = 32767
_EXIT_LOOKUP_DELAY_SECONDS = 0.5
_END_MARKER_TAG = 32766

_creation_lock = Lock()
_creation_locks: dict[int, Lock] = {}
"""Keyed by communicator handle, since threads may first use communicators in any order."""
_process_id = os.getpid()
_open_caches: list[CommunicatorCache] = []
_shared_handles: list[MPI.Datatype | MPI.Op] = []


def as_bytes(array: np.ndarray) -> np.ndarray:
    """Return a byte view of the contiguous `array`. Some dtypes lack the buffer protocol."""
    return array.reshape(-1).view(np.uint8)


def split_into_chunks(array: np.ndarray) -> list[np.ndarray]:
    """Return byte views of the contiguous `array`, each of 1 to `MAX_MESSAGE_BYTES` bytes."""
    memory = as_bytes(array)
    starts = range(0, memory.size, MAX_MESSAGE_BYTES)
    return [memory[start : start + MAX_MESSAGE_BYTES] for start in starts]


@dataclass(eq=False)
class RankGroup:
    """An ordered subset of the ranks of `comm_cache`, which includes the calling rank."""

    comm_cache: CommunicatorCache
    members: tuple[int, ...]

    @property
    def size(self) -> int:
        return len(self.members)

    @cached_property
    def rank(self) -> int:
        return self.members.index(self.comm_cache.rank)

    @cached_property
    def comm(self) -> MPI.Intracomm:
        """The group's communicator. Creating it is collective only over `members`."""
        world_group = self.comm_cache.comm.Get_group()
        member_group = world_group.Incl(self.members)
        comm = self.comm_cache.comm.Create_group(member_group, _CREATION_TAG)
        member_group.Free()
        world_group.Free()
        self.comm_cache.register_finalizer(self, [comm])
        return comm

    def run_collective(self, function: Callable[[], object]) -> None:
        """Call `function`, which blocks in a collective, unless a member fails before it."""
        self.comm_cache.coordinator.run_collective(function, self.members)


class CommunicatorCache:
    """
    Private duplicates of a user's communicator, which isolate our messages from the user's, and the
    groups and transports that are built on them.

    A "world rank" is a rank in this communicator, as opposed to a rank in a `RankGroup`.
    """

    def __init__(self, comm: MPI.Intracomm):
        _wait_for_all_ranks(comm)
        self.comm = comm.Dup()
        unlink_library_segments(self.comm)
        self.rank, self.size = comm.rank, comm.size
        self.buffered_comm, self.monitor_comm = comm.Dup(), comm.Dup()
        self.coordinator = Coordinator(comm.Dup(), self._discard_messages)
        self.endpoints: weakref.WeakSet[PointToPoint] = weakref.WeakSet()
        self._user_comm = comm
        self._groups: dict[tuple[int, ...], RankGroup] = {}
        self._pending_sends = deque[tuple[MPI.Request, MPI.buffer]]()
        self._finalizers: dict[int, weakref.finalize] = {}

    @staticmethod
    def from_comm(comm: MPI.Comm) -> CommunicatorCache:
        """Return the cache attached to `comm` until that is freed. The first call is collective."""
        if not isinstance(comm, MPI.Comm) or (comm and not isinstance(comm, MPI.Intracomm)):
            raise InputError("comm: expected an intracommunicator, such as MPI.COMM_WORLD")
        if not comm or MPI.Is_finalized():
            raise InputError("comm: the communicator has been freed, or MPI has been finalized")
        with _creation_lock:
            key = _get_cache_keyval()
            lock = _creation_locks.setdefault(comm.handle, Lock())
        with lock:
            if (comm_cache := comm.Get_attr(key)) is None:
                assert isinstance(comm, MPI.Intracomm)
                comm.Set_attr(key, comm_cache := CommunicatorCache(comm))
                _open_caches.append(comm_cache)
                watchdog.start_watching(comm_cache.coordinator)
        assert isinstance(comm_cache, CommunicatorCache)
        return comm_cache

    @cached_property
    def shared_memory(self) -> SharedMemoryTransport:
        """The shared-memory transport. The first access is collective."""
        return self.coordinator.run_collective(
            lambda: SharedMemoryTransport(self.comm, self.coordinator)
        )

    def _discard_messages(self) -> None:
        """Receive and discard the undelivered messages of a failed operation. Collective."""
        sent_counts = Counter[tuple[int, int, int]]()
        for endpoint in list(self.endpoints):
            sent_counts.update(endpoint.reset_after_failure())
        undelivered = Counter[tuple[int, int, int]]()
        for counts in self.coordinator.comm.allgather(sent_counts):
            undelivered.update(counts)
        # The user's communicator also carries the user's messages, so receive ours by count.
        for source, destination, tag in undelivered.elements():
            if destination == self.rank:
                _discard_message(self._user_comm, source, tag)
        for comm in (self.comm, self.buffered_comm, self.monitor_comm):
            markers = [comm.Isend(b"", rank, _END_MARKER_TAG) for rank in range(self.size)]
            for source in range(self.size):
                while _discard_message(comm, source, MPI.ANY_TAG) != (_END_MARKER_TAG, 0):
                    pass
            MPI.Request.Waitall(markers)
        if "shared_memory" in vars(self):
            self.shared_memory.clear_slots()

    def get_group(self, members: tuple[int, ...]) -> RankGroup:
        if members not in self._groups:
            self._groups[members] = RankGroup(self, members)
        return self._groups[members]

    def register_finalizer(
        self, owner: object, handles: Sequence[MPI.Request | MPI.Datatype | MPI.Comm]
    ) -> None:
        """Free `handles` when `owner` is garbage-collected or this cache is released."""
        key = id(handles)

        def free_handles() -> None:
            del self._finalizers[key]
            for handle in handles:
                handle.free()

        self._finalizers[key] = weakref.finalize(owner, free_handles)

    def send_copy(self, comm: MPI.Comm, memory: np.ndarray, rank: int, tag: int) -> None:
        """Start sending a copy of `memory` to `rank`, without waiting for the receiver."""
        self._free_completed_sends()
        # Memory from `Alloc_mem` outlives the interpreter, in case the send is pending at exit.
        copy = MPI.Alloc_mem(max(memory.size, 1))
        np.asarray(copy)[: memory.size] = memory
        self._pending_sends.append((comm.Isend([copy, memory.size, MPI.BYTE], rank, tag), copy))

    def _free_completed_sends(self) -> None:
        """Test requests round-robin until two are pending: amortized constant time per send."""
        for _ in range(2):
            while self._pending_sends and self._pending_sends[0][0].Test():
                MPI.Free_mem(self._pending_sends.popleft()[1])
            self._pending_sends.rotate(-1)

    def release(self) -> None:
        """Free the resources that need no other rank, since this one may be exiting on an error."""
        _open_caches.remove(self)
        for request, _ in self._pending_sends:
            request.Free()
        for finalizer in list(self._finalizers.values()):
            finalizer()
        self.coordinator.progress_request.Cancel()
        self.coordinator.progress_request.Wait()
        for comm in (self.coordinator.comm, self.monitor_comm, self.buffered_comm, self.comm):
            comm.Free()


def _wait_for_all_ranks(comm: MPI.Intracomm) -> None:
    """Run a barrier that aborts the job if a rank of `comm` has exited instead of entering it."""
    request, lookup_time = comm.Ibarrier(), monotonic() + _EXIT_LOOKUP_DELAY_SECONDS
    group, world_group = comm.Get_group(), MPI.COMM_WORLD.Get_group()
    world_ranks = cycle(enumerate(group.Translate_ranks(None, world_group)))
    group.Free()
    world_group.Free()
    while not request.Test():
        os.sched_yield()
        if monotonic() > lookup_time:
            # A rank that has entered cannot exit before this one has duplicated `comm`.
            rank, world_rank = next(world_ranks)
            if has_exited(world_rank):
                cause = f"{EXIT_CAUSE} while rank {comm.rank} waits for it in compile()"
                abort(MPI.COMM_WORLD, create_rank_error(RunError, rank, cause))
            sleep(0.01)


def _discard_message(comm: MPI.Comm, source: int, tag: int) -> tuple[int, int]:
    """Receive the next message from `source`, and return its tag and byte count."""
    comm.Mprobe(source, tag, status := MPI.Status()).Recv(np.empty(status.count, np.uint8))
    return status.tag, status.count


def free_at_exit(handle: MPI.Datatype | MPI.Op) -> None:
    _shared_handles.append(handle)


def _close_cache(comm: MPI.Comm, key: int, comm_cache: CommunicatorCache) -> None:
    if comm_cache in _open_caches:
        watchdog.stop_watching(comm_cache.coordinator)
        comm_cache.coordinator.begin_close(has_freed_comm=True)
        if comm_cache.coordinator.finish_close() and "shared_memory" in vars(comm_cache):
            comm_cache.shared_memory.free()
        comm_cache.release()


def _release_all(*_: object) -> None:
    if os.getpid() != _process_id:  # A forked child is not a rank.
        return
    if _open_caches:
        publish_exit()  # The ranks awaited below may be setting up another communicator.
    for comm_cache in _open_caches:
        watchdog.stop_watching(comm_cache.coordinator)
        comm_cache.coordinator.begin_close(has_freed_comm=False)
    for comm_cache in list(_open_caches):
        comm_cache.coordinator.finish_close()
        comm_cache.release()
    while _shared_handles:
        _shared_handles.pop().Free()


@cache
def _get_cache_keyval() -> int:
    # `MPI_Finalize` begins by deleting this attribute, but Python may have ended before that.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=_release_all), True)
    atexit.register(_release_all)
    return MPI.Comm.Create_keyval(delete_fn=_close_cache)
