"""Prepares steps that exchange arrays through MPI. Preparation binds buffers but sends nothing."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
from mpi4py import MPI

from xdsl_shard.runtime.mpi.communicators import CommunicatorCache, RankGroup, split_into_chunks
from xdsl_shard.runtime.mpi.shared_memory import ArraysByRank


def _list_chunks(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [chunk for array in arrays for chunk in split_into_chunks(array)]


def _create_requests(
    create_request: Callable[[np.ndarray, int, int], MPI.Prequest], arrays: ArraysByRank
) -> list[MPI.Prequest]:
    # `MPI_Startall` starts requests in any order, so each has a distinct tag.
    return [
        create_request(chunk, rank, tag)
        for rank, buffers in arrays.items()
        for tag, chunk in enumerate(_list_chunks(buffers))
    ]


def cancel_receive(request: MPI.Request) -> None:
    """Cancel `request`, and wait until MPI can no longer write to its buffer."""
    with suppress(MPI.Exception):  # A truncated receive is complete too.
        if not request.Test():
            request.Cancel()
            request.Wait()


def prepare_exchange(
    comm_cache: CommunicatorCache, sent: ArraysByRank, received: ArraysByRank
) -> Callable[[], None]:
    """
    Return a step that exchanges contiguous arrays, keyed by world rank, by persistent requests.
    """
    receives = _create_requests(comm_cache.comm.Recv_init, received)
    sends = _create_requests(comm_cache.comm.Send_init, sent)
    requests, coordinator = [*receives, *sends], comm_cache.coordinator
    is_complete = partial(MPI.Request.Testall, requests)

    def run_exchange() -> None:
        try:
            MPI.Prequest.Startall(requests)
            coordinator.wait_until(is_complete)
        except BaseException:
            if coordinator.is_active:
                coordinator.abandoned_sends += sends
                for receive in receives:
                    cancel_receive(receive)
            raise

    comm_cache.register_finalizer(run_exchange, requests)
    return run_exchange


def prepare_alltoallw(
    group: RankGroup, sent: ArraysByRank, received: ArraysByRank
) -> Callable[[], None]:
    """
    Return a step that calls `MPI_Alltoallw` on contiguous arrays, keyed by world rank. The
    datatypes contain the arrays' absolute addresses.
    """
    datatypes: list[MPI.Datatype] = []

    def build_buffer_spec(arrays: ArraysByRank) -> list:
        counts, types = [0] * group.size, [MPI.BYTE] * group.size
        for position, rank in enumerate(group.members):
            if buffers := _list_chunks(arrays.get(rank, ())):
                sizes, addresses = [p.size for p in buffers], [MPI.Get_address(p) for p in buffers]
                datatypes.append(MPI.BYTE.Create_hindexed(sizes, addresses).Commit())
                counts[position], types[position] = 1, datatypes[-1]
        return [MPI.BOTTOM, counts, [0] * group.size, types]

    outgoing, incoming = build_buffer_spec(sent), build_buffer_spec(received)

    def run_alltoallw(kept_alive: object = (sent, received)) -> None:
        group.run_collective(lambda: group.comm.Alltoallw(outgoing, incoming))

    group.comm_cache.register_finalizer(run_alltoallw, datatypes)
    return run_alltoallw
