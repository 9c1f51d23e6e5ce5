"""
Messages between the ranks of one host, through a shared-memory window.

A strided array is copied directly into the window and from there to its destination, one slot at a
time, so the data stays in cache and needs no staging buffer.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from xdsl_shard.codegen.atomic_flags import compile_flag_store, compile_flag_wait
from xdsl_shard.errors import RunError
from xdsl_shard.runtime.mpi.coordinator import Coordinator
from xdsl_shard.runtime.recording import Recorder

type ArraysByRank = Mapping[int, Sequence[np.ndarray]]
"""The arrays to send to or receive from each rank. Both ranks list the same shapes in order."""

MAX_ROUNDS = 256
"""A message that would fill a slot more times than this is sent through MPI instead."""

_MAX_SLOT_BYTES = 2**18
_WINDOW_BYTES_PER_HOST = 2**24
_CACHE_LINE_BYTES = 128
_EMPTY_FLAG = 0


class _SharedSlot(NamedTuple):
    """
    One of the two alternating buffers from a sender to a receiver. The sender waits until `flag` is
    `_EMPTY_FLAG`, writes `memory` and sets `flag`. The receiver waits for that value, reads
    `memory` and clears `flag`.
    """

    flag: np.ndarray
    memory: np.ndarray


class _Packet(NamedTuple):
    """The part of a message that is transferred in one use of `slot`."""

    slot: _SharedSlot
    flag_value: int
    """One plus the byte count of the entire message, so that the receiver detects a mismatch."""
    arrays: list[np.ndarray]

    def iterate_slot_views(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each of `arrays` with its view in the slot's memory."""
        memory = self.slot.memory.view(self.arrays[0].dtype if self.arrays else np.uint8)
        return zip(self.arrays, create_packed_views(memory, self.arrays))


def create_packed_views(memory: np.ndarray, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return consecutive views of the flat array `memory`, with the shapes of `arrays`."""
    views, start = [], 0
    for array in arrays:
        views.append(memory[start : start + array.size].reshape(array.shape))
        start += array.size
    return views


def _split_array(array: np.ndarray, max_bytes: int) -> Iterator[np.ndarray]:
    """Yield views that cover `array` in C order, each of at most `max_bytes`."""
    if array.nbytes <= max_bytes:
        yield array
    elif row_count := max_bytes // (array.nbytes // len(array)):
        yield from (array[start : start + row_count] for start in range(0, len(array), row_count))
    else:
        yield from (chunk for row in array for chunk in _split_array(row, max_bytes))


def _build_packets(
    arrays: Sequence[np.ndarray], slots: Sequence[_SharedSlot], max_bytes: int
) -> list[_Packet]:
    """Split `arrays` into at least one packet, so that a wrongly empty message is detected."""
    groups: list[list[np.ndarray]] = [[]]
    free_bytes = max_bytes
    for chunk in (chunk for array in arrays for chunk in _split_array(array, max_bytes)):
        if chunk.nbytes > free_bytes:
            groups.append([])
            free_bytes = max_bytes
        groups[-1].append(chunk)
        free_bytes -= chunk.nbytes
    flag_value = 1 + sum(array.nbytes for array in arrays)
    return [_Packet(slots[index % 2], flag_value, group) for index, group in enumerate(groups)]


class SharedMemoryTransport:
    def __init__(self, comm: MPI.Intracomm, coordinator: Coordinator):
        """Allocate the shared-memory window. Collective."""
        self._coordinator = coordinator
        host_comm = MPI.Intracomm(comm.Split_type(MPI.COMM_TYPE_SHARED))
        ranks: list[int] = host_comm.allgather(comm.rank)
        host_rank, rank_count = host_comm.rank, host_comm.size
        slot_budget = (
            _WINDOW_BYTES_PER_HOST
            // (2 * rank_count * rank_count)
            // _CACHE_LINE_BYTES
            * _CACHE_LINE_BYTES
        )
        self.slot_bytes = max(_CACHE_LINE_BYTES, min(_MAX_SLOT_BYTES, slot_budget))
        segment_bytes = rank_count * 2 * (_CACHE_LINE_BYTES + self.slot_bytes)
        vote_bytes = 2 * rank_count * 8
        extra_bytes = 0 if host_rank else -(-vote_bytes // _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES
        self._window = MPI.Win.Allocate_shared(segment_bytes + extra_bytes, comm=host_comm)
        self._window.Lock_all(MPI.MODE_NOCHECK)

        def get_slots(sender: int, receiver: int) -> list[_SharedSlot]:
            memory = np.asarray(self._window.Shared_query(sender)[0])[:segment_bytes].reshape(
                rank_count, 2, -1
            )
            return [
                _SharedSlot(row[:8].view(np.int64), row[_CACHE_LINE_BYTES:])
                for row in memory[receiver]
            ]

        self._outgoing = {
            rank: get_slots(host_rank, peer_host_rank) for peer_host_rank, rank in enumerate(ranks)
        }
        self._incoming = {
            rank: get_slots(peer_host_rank, host_rank) for peer_host_rank, rank in enumerate(ranks)
        }
        votes = np.asarray(self._window.Shared_query(0)[0])[
            segment_bytes : segment_bytes + vote_bytes
        ]
        if host_rank == 0:
            votes[:] = 0
        self.clear_slots()
        host_comm.Barrier()
        self._window.Sync()
        host_comm.Free()
        if rank_count == comm.size:
            coordinator.use_shared_memory(votes.data.cast("q"))

    def clear_slots(self) -> None:
        """Mark this rank's outgoing slots as empty. No rank may be in an exchange."""
        for slot in (slot for pair in self._outgoing.values() for slot in pair):
            slot.flag[0] = _EMPTY_FLAG
        self._window.Sync()

    def can_transfer(self, rank: int, nbytes: int) -> bool:
        """Return True if `nbytes` to or from `rank` use shared memory. Equal on both ranks."""
        return rank in self._outgoing and nbytes <= MAX_ROUNDS * self.slot_bytes

    def exchange(
        self, recorder: Recorder, sent: ArraysByRank, received: ArraysByRank, mismatch_message: str
    ) -> None:
        """
        Record the steps that exchange the arrays in `sent` and `received`, which may be strided.
        """
        ranks, max_bytes = sorted({*sent, *received}), self.slot_bytes
        writes = [
            _build_packets(sent.get(rank, ()), self._outgoing[rank], max_bytes) for rank in ranks
        ]
        reads = [
            _build_packets(received.get(rank, ()), self._incoming[rank], max_bytes)
            for rank in ranks
        ]

        def record_packet(packet: _Packet, is_sender: bool) -> None:
            flag = packet.slot.flag
            awaited_flag, next_flag = (
                (_EMPTY_FLAG, packet.flag_value) if is_sender else (packet.flag_value, _EMPTY_FLAG)
            )
            wait = partial(self._wait_for_flag, flag, awaited_flag, mismatch_message)
            recorder.try_kernel(compile_flag_wait, wait, flag, np.array([awaited_flag], np.int64))
            for array, slot_view in packet.iterate_slot_views():
                recorder.copy(
                    *((array, slot_view) if is_sender else (slot_view, array)), in_order=True
                )
            signal = partial(self._set_flag, flag, next_flag)
            recorder.try_kernel(compile_flag_store, signal, flag, np.array([next_flag], np.int64))

        for packets in zip_longest(*writes, *reads):
            for index, packet in enumerate(packets):
                if packet is not None:
                    record_packet(packet, is_sender=index < len(ranks))

    def _set_flag(self, flag: np.ndarray, value: int) -> None:
        self._window.Sync()
        flag[0] = value

    def _wait_for_flag(self, flag: np.ndarray, value: int, mismatch_message: str) -> None:
        word = flag.data

        def has_value() -> bool:
            self._window.Sync()
            if (actual := word[0]) != value and _EMPTY_FLAG not in (actual, value):
                raise RunError(mismatch_message)
            return actual == value

        self._coordinator.wait_until(has_value)
        self._window.Sync()

    def free(self) -> None:
        """Free the shared-memory window. Collective."""
        self._outgoing = self._incoming = {}
        self._window.Unlock_all()
        self._window.Free()
