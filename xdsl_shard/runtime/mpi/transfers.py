"""Records steps that exchange subarrays with other ranks, through shared memory or MPI."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np
from mpi4py import MPI
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation

from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.dialects.mpi import LOWERED_FROM_ATTR
from xdsl_shard.errors import RunError
from xdsl_shard.runtime.mpi.communicators import RankGroup
from xdsl_shard.runtime.mpi.exchange_steps import prepare_alltoallw, prepare_exchange
from xdsl_shard.runtime.mpi.monitor import DeadlockMonitor
from xdsl_shard.runtime.mpi.point_to_point import (
    SIZE_MISMATCH_MESSAGE,
    PointToPoint,
    convert_mpi_error,
)
from xdsl_shard.runtime.mpi.shared_memory import (
    ArraysByRank,
    SharedMemoryTransport,
    create_packed_views,
)
from xdsl_shard.runtime.recording import Recorder, Step, StepFactory

type PeerBuffer = tuple[int, np.ndarray]
"""The group rank of a destination or source, and the array to send or receive."""

type Subarray = tuple[int, tuple[slice, ...]]


@dataclass
class GroupTransfers:
    """Records the transfers of `op` within `group`."""

    op: Operation
    recorder: Recorder
    group: RankGroup
    shared_memory: SharedMemoryTransport | None
    point_to_point: PointToPoint

    def create_error(self, cause: str) -> RunError:
        return RunError(f"{describe_op(self.op)}: {cause}")

    def check_rank(self, rank: int) -> int:
        if not 0 <= rank < self.group.size:
            raise self.create_error(
                f"rank {rank} is out of bounds for a group of size {self.group.size}"
            )
        return rank

    def get_peer_buffers(
        self, array: np.ndarray, subarrays: Sequence[Subarray]
    ) -> list[PeerBuffer]:
        """Return the rank and the view of `array` for each of `subarrays`."""
        for _, box in subarrays:
            is_in_bounds = all(
                0 <= dim_slice.start <= dim_slice.stop <= size
                for dim_slice, size in zip(box, array.shape)
            )
            if len(box) != array.ndim or not is_in_bounds:
                raise self.create_error(f"subarray {box} is out of bounds for shape {array.shape}")
        return [(self.check_rank(rank), array[(*box, ...)]) for rank, box in subarrays]

    def describe_buffer(self, array: np.ndarray) -> str:
        """Return the dtype and size that ranks must match: a count, or for `shard` ops a shape."""
        sizes = array.shape if LOWERED_FROM_ATTR in self.op.attributes else [array.size]
        return f"{array.dtype}{list(sizes)}"

    def record_rendezvous(
        self, signature: str, sent: Sequence[PeerBuffer] = (), received: Sequence[PeerBuffer] = ()
    ) -> None:
        """
        With a `DeadlockMonitor`, record a step that waits until all members have entered it with
        the same `signature` and matching `sent` and `received` buffers.
        """
        if not isinstance(self.point_to_point, DeadlockMonitor):
            return
        peer_transfers: dict[int, tuple[list[object], list[object]]] = {}
        for direction, peer_buffers in enumerate((sent, received)):
            for rank, array in peer_buffers:
                if rank != self.group.rank and array.size:
                    shapes = peer_transfers.setdefault(self.group.members[rank], ([], []))[
                        direction
                    ]
                    shapes.append((array.shape, array.dtype.name))
        if isinstance(source_op_name := self.op.attributes.get(LOWERED_FROM_ATTR), StringAttr):
            signature = f"{source_op_name.data}: {signature}"
        step = self.point_to_point.prepare_rendezvous(
            self.op, self.group, signature, peer_transfers
        )
        self.recorder.step(lambda: step)

    def exchange(
        self, sent: Sequence[PeerBuffer], received: Sequence[PeerBuffer], dense: bool = False
    ) -> None:
        """Record the sends and receives. With `dense`, use one `MPI_Alltoallw` of the group."""
        local_rank = self.group.rank
        local_copies = zip(
            *([a for rank, a in side if rank == local_rank] for side in (sent, received))
        )
        for source, destination in local_copies:
            self._record_local_copy(source, destination)
        (sent, shared_sent), (received, shared_received) = (
            self._split_by_transport(
                [(rank, a) for rank, a in side if rank != local_rank and a.size], dense
            )
            for side in (sent, received)
        )
        if self.shared_memory and (shared_sent or shared_received):
            sides = map(self._group_by_world_rank, (shared_sent, shared_received))
            self.shared_memory.exchange(
                self.recorder,
                *sides,
                mismatch_message=str(self.create_error(SIZE_MISMATCH_MESSAGE)),
            )
        with self._stage_strided(sent, received) as (sent, received):
            if dense:
                self._record_exchange_step(partial(prepare_alltoallw, self.group), sent, received)
            elif sent or received:
                self._record_exchange_step(
                    partial(prepare_exchange, self.group.comm_cache), sent, received
                )

    def _group_by_world_rank(self, peer_buffers: Iterable[PeerBuffer]) -> ArraysByRank:
        arrays: dict[int, list[np.ndarray]] = {}
        for rank, array in peer_buffers:
            arrays.setdefault(self.group.members[rank], []).append(array)
        return arrays

    def _record_local_copy(self, source: np.ndarray, destination: np.ndarray) -> None:
        if source.size or destination.size:
            if source.shape != destination.shape:
                raise self.create_error(
                    f"expected shape {destination.shape}, but got {source.shape}"
                )
            self.recorder.copy(source, destination)

    def _split_by_transport(
        self, peer_buffers: list[PeerBuffer], dense: bool
    ) -> tuple[list[PeerBuffer], list[PeerBuffer]]:
        """Return the `peer_buffers` that use MPI messages, and those that use shared memory."""
        by_transport: tuple[list[PeerBuffer], list[PeerBuffer]] = ([], [])
        for rank, entries in groupby(
            sorted(peer_buffers, key=lambda entry: entry[0]), lambda p: p[0]
        ):
            rank_buffers = list(entries)
            nbytes = sum(array.nbytes for _, array in rank_buffers)
            can_use_shared_memory = self.shared_memory and self.shared_memory.can_transfer(
                self.group.members[rank], nbytes
            )
            by_transport[1 if can_use_shared_memory and not dense else 0].extend(rank_buffers)
        return by_transport

    @contextmanager
    def _stage_strided(self, *sides: list[PeerBuffer]) -> Iterator[list[list[PeerBuffer]]]:
        """Yield the sent and received `sides`, with strided arrays staged in one buffer."""
        strided = [[a for _, a in side if not a.flags.c_contiguous] for side in sides]
        if not (arrays := [*strided[0], *strided[1]]):
            yield list(sides)
            return
        staging = self.recorder.empty((sum(array.size for array in arrays),), arrays[0].dtype)
        staging_views = dict(zip(map(id, arrays), create_packed_views(staging, arrays)))
        for array in {id(array): array for array in strided[0]}.values():
            self.recorder.copy(array, staging_views[id(array)])
        yield [[(rank, staging_views.get(id(a), a)) for rank, a in side] for side in sides]
        for array in strided[1]:
            self.recorder.copy(staging_views[id(array)], array)

    def _record_step(self, prepare: StepFactory, *arrays: np.ndarray) -> None:
        """Record a step whose `MPI.Exception` becomes a `RunError` with the location of `op`."""

        def prepare_checked_step(*buffers: np.ndarray) -> Step:
            run = prepare(*buffers)

            def run_checked_step() -> None:
                try:
                    run()
                except MPI.Exception as error:
                    raise convert_mpi_error(self.op, error) from error

            return run_checked_step

        self.recorder.step(prepare_checked_step, *arrays)

    def _record_exchange_step(self, prepare: StepFactory, *sides: Sequence[PeerBuffer]) -> None:
        """Record a step whose `prepare` takes each of `sides` as arrays keyed by world rank."""
        ranks = [[rank for rank, _ in side] for side in sides]

        def prepare_by_rank(*buffers: np.ndarray) -> Step:
            remaining = iter(buffers)
            return prepare(*(self._group_by_world_rank(zip(side, remaining)) for side in ranks))

        self._record_step(prepare_by_rank, *(array for side in sides for _, array in side))
