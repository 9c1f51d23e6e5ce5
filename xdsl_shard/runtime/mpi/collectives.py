"""
Records each MPI operation as steps: copies to and from staging buffers, and one MPI call.

Small groups on one host use a direct pairwise exchange instead, as do groups whose MPI counts would
overflow. The choice depends only on values that are equal in the group, so all members select the
same algorithm.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from math import prod

import numpy as np
from mpi4py import MPI

from xdsl_shard.layout.boxes import get_block_interval
from xdsl_shard.runtime.accumulation import NARROW_FLOAT_DTYPES
from xdsl_shard.runtime.mpi import communicators
from xdsl_shard.runtime.mpi.communicators import as_bytes, split_into_chunks
from xdsl_shard.runtime.mpi.reduction_ops import COMBINERS, get_arith_op_name, get_mpi_handles
from xdsl_shard.runtime.mpi.shared_memory import create_packed_views
from xdsl_shard.runtime.mpi.transfers import GroupTransfers, PeerBuffer, Subarray

MAX_DIRECT_RANKS = 8
"""In larger groups, MPI's tree and ring algorithms are faster than a message to each peer."""

MAX_SINGLE_EXCHANGE_BYTES = 2**16
"""
Up to this size, an all-reduce is one exchange, after which each rank reduces the full buffers.
"""


def _get_slices_shape(box: Sequence[slice]) -> tuple[int, ...]:
    return tuple(dim_slice.stop - dim_slice.start for dim_slice in box)


class MpiCollectives(GroupTransfers):
    """Records the collectives and buffered messages of one op within one group."""

    def neighbor_alltoall(self, sent: Sequence[PeerBuffer], received: Sequence[PeerBuffer]) -> None:
        self.record_rendezvous("exchange", sent, received)
        self.exchange(sent, received)

    def alltoall(self, sent: Sequence[PeerBuffer], received: Sequence[PeerBuffer]) -> None:
        self.record_rendezvous("all-to-all", sent, received)
        self.exchange(sent, received, dense=not self._uses_direct_exchange(0))

    def bcast(self, array: np.ndarray, root: int) -> None:
        is_root = self.check_rank(root) == self.group.rank
        self.record_rendezvous(f"broadcast of {self.describe_buffer(array)} from {root}")
        with self._stage_contiguous(array, read=is_root, written=not is_root) as memory:
            self._record_chunked_calls(lambda chunk: self.group.comm.Bcast(chunk, root), memory)

    def gather(
        self, send: np.ndarray, recv: np.ndarray, subarrays: Sequence[Subarray], root: int | None
    ) -> None:
        """Gather `send` into `subarrays` of `recv` on `root`, or on all ranks if that is None."""
        receivers = range(self.group.size) if root is None else [self.check_rank(root)]
        peer_buffers = (
            self.get_peer_buffers(recv, subarrays) if self.group.rank in receivers else []
        )
        counts = self._compute_counts(subarrays, send.itemsize)
        self._check_size(send, counts)
        sent = [(rank, send) for rank in receivers]
        destination = "all" if root is None else root
        self.record_rendezvous(
            f"gather of {send.dtype}[{sum(counts) // send.itemsize}] to {destination}",
            sent,
            peer_buffers,
        )
        if self._uses_direct_exchange(sum(counts)):
            return self.exchange(sent, peer_buffers)

        def call_mpi(source: np.ndarray, packed: np.ndarray) -> None:
            if root is None:
                return self.group.comm.Allgatherv(source, [packed, counts])
            self.group.comm.Gatherv(source, [packed, counts] if peer_buffers else [packed, 0], root)

        with self._stage_packed(recv, peer_buffers, read=False) as packed:
            self._record_collective_call(call_mpi, self.recorder.make_contiguous(send), packed)

    def scatter(
        self, send: np.ndarray, recv: np.ndarray, subarrays: Sequence[Subarray], root: int
    ) -> None:
        peer_buffers = (
            self.get_peer_buffers(send, subarrays)
            if self.check_rank(root) == self.group.rank
            else []
        )
        counts = self._compute_counts(subarrays, send.itemsize)
        self._check_size(recv, counts)
        self.record_rendezvous(
            f"scatter of {recv.dtype}[{sum(counts) // recv.itemsize}] from {root}",
            peer_buffers,
            [(root, recv)],
        )
        if self._uses_direct_exchange(sum(counts)):
            return self.exchange(peer_buffers, [(root, recv)])

        def call_mpi(packed: np.ndarray, result: np.ndarray) -> None:
            self.group.comm.Scatterv(
                [packed, counts] if peer_buffers else [packed, 0], result, root
            )

        with (
            self._stage_packed(send, peer_buffers, read=True) as packed,
            self._stage_contiguous(recv) as result,
        ):
            self._record_collective_call(call_mpi, packed, result)

    def allreduce(self, send: np.ndarray, recv: np.ndarray, reduction_name: str) -> None:
        if not self._uses_direct_exchange(0):
            return self.reduce(send, recv, reduction_name, None)
        self._check_operands(send, recv, reduction_name)
        self.record_rendezvous(f"{reduction_name} of {self.describe_buffer(send)} to all")
        if send.nbytes > MAX_SINGLE_EXCHANGE_BYTES:
            return self._reduce_in_blocks(send, recv, reduction_name, None)
        ranks, source = range(self.group.size), self.recorder.make_contiguous(send).reshape(-1)
        with self._stage_contiguous(recv) as result:
            self._reduce_directly([(r, source) for r in ranks], result.reshape(-1), reduction_name)

    def reduce(
        self, send: np.ndarray, recv: np.ndarray, reduction_name: str, root: int | None
    ) -> None:
        """Reduce `send` into `recv` on `root`, or on all ranks if that is None."""
        is_receiver = root is None or self.check_rank(root) == self.group.rank
        self._check_operands(send, recv if is_receiver else send, reduction_name)
        self.record_rendezvous(
            f"{reduction_name} of {self.describe_buffer(send)} to {'all' if root is None else root}"
        )
        if self._requires_wide_accumulator(send, reduction_name):
            return self._reduce_in_blocks(
                send, recv, reduction_name, root, not self._uses_direct_exchange(send.nbytes)
            )
        datatype, operation = get_mpi_handles(reduction_name, send.dtype)

        def call_mpi(source: np.ndarray, result: np.ndarray | None = None) -> None:
            buffers = [source, datatype], None if result is None else [result, datatype]
            if root is None:
                return self.group.comm.Allreduce(buffers[0], [result, datatype], operation)
            self.group.comm.Reduce(*buffers, operation, root)

        if not is_receiver:
            return self._record_chunked_calls(call_mpi, self.recorder.make_contiguous(send))
        with self._stage_contiguous(recv) as result:
            self._record_chunked_calls(call_mpi, self.recorder.make_contiguous(send), result)

    def reduce_scatter(
        self, send: np.ndarray, recv: np.ndarray, subarrays: Sequence[Subarray], reduction_name: str
    ) -> None:
        self._check_operands(recv, recv, reduction_name)
        self._check_size(recv, self._compute_counts(subarrays, send.itemsize))
        peer_buffers = self.get_peer_buffers(send, subarrays)
        received = [(rank, recv) for rank in range(self.group.size)]
        self.record_rendezvous(
            f"{reduction_name} of {self.describe_buffer(send)}, scattered", peer_buffers, received
        )
        if self._uses_direct_exchange(send.nbytes):
            return self._reduce_directly(peer_buffers, recv, reduction_name)
        if self._requires_wide_accumulator(send, reduction_name):
            return self._reduce_directly(peer_buffers, recv, reduction_name, dense=True)
        datatype, operation = get_mpi_handles(reduction_name, send.dtype)
        counts = self._compute_counts(subarrays, 1)

        def call_mpi(source: np.ndarray, result: np.ndarray) -> None:
            buffers = [source, datatype], [result, datatype]
            self.group.comm.Reduce_scatter(*buffers, counts, operation)

        with (
            self._stage_packed(send, peer_buffers, read=True) as packed,
            self._stage_contiguous(recv) as result,
        ):
            self._record_collective_call(call_mpi, packed, result)

    def bsend(self, array: np.ndarray, destination: int, tag: int) -> None:
        rank = self.group.members[self.check_rank(destination)]
        # In a group of one, a message that is never received is not an error.
        op = self.op if self.group.size > 1 else None
        send, buffer_type = self.point_to_point.send_buffered, self.describe_buffer(array)
        self._record_call(
            lambda x: send(op, x, rank, tag, buffer_type), self.recorder.make_contiguous(array)
        )

    def recv(self, array: np.ndarray, source: int | None, tag: int, required: bool) -> None:
        rank = MPI.ANY_SOURCE if source is None else self.group.members[self.check_rank(source)]
        is_only_member, buffer_type = self.group.size == 1, self.describe_buffer(array)

        def call_mpi(memory: np.ndarray) -> None:
            if is_only_member and not self.point_to_point.has_self_message(tag):
                if required:
                    raise self.create_error(
                        "deadlock; the group has one device and no pending message"
                    )
                return
            byte_count = self.point_to_point.receive_buffered(
                self.op, memory, rank, tag, buffer_type
            )
            if byte_count != memory.size:
                raise self.create_error(f"expected {memory.size} bytes, but {byte_count} were sent")

        with self._stage_contiguous(array, read=is_only_member and not required) as result:
            self._record_call(call_mpi, result)

    def _uses_direct_exchange(self, nbytes: int) -> bool:
        if nbytes > communicators.MAX_MESSAGE_BYTES or self.group.size == 1:
            return True
        if self.shared_memory is None or self.group.size > MAX_DIRECT_RANKS:
            return False
        return all(self.shared_memory.can_transfer(rank, 0) for rank in self.group.members)

    def _compute_counts(self, subarrays: Sequence[Subarray], element_size: int) -> list[int]:
        """Return each rank's element count in `subarrays`, multiplied by `element_size`."""
        counts = [0] * self.group.size
        for rank, box in subarrays:
            counts[self.check_rank(rank)] += prod(_get_slices_shape(box)) * element_size
        return counts

    def _check_size(self, array: np.ndarray, counts: Sequence[int]) -> None:
        if array.nbytes != counts[self.group.rank]:
            raise self.create_error(
                f"a buffer of shape {array.shape} has {array.nbytes} bytes, "
                f"expected {counts[self.group.rank]}"
            )

    def _check_operands(self, send: np.ndarray, recv: np.ndarray, reduction_name: str) -> None:
        if reduction_name not in COMBINERS:
            raise self.create_error(f"the operation {reduction_name} is not supported")
        if (send.shape, send.dtype) != (recv.shape, recv.dtype):
            raise self.create_error(
                f"the send buffer is {send.dtype}{list(send.shape)}, "
                f"but the receive buffer is {recv.dtype}{list(recv.shape)}"
            )

    def _requires_wide_accumulator(self, send: np.ndarray, reduction_name: str) -> bool:
        """Return True if MPI's reduction would round a partial result to f16 or bf16."""
        is_rounded = reduction_name in ("MPI_SUM", "MPI_PROD") and send.dtype in NARROW_FLOAT_DTYPES
        return is_rounded and self.group.size > 2

    def _reduce_in_blocks(
        self,
        send: np.ndarray,
        recv: np.ndarray,
        reduction_name: str,
        root: int | None,
        dense: bool = False,
    ) -> None:
        """Reduce one block on each rank, and send it to `root`, or to all ranks if that is None."""
        local_rank, ranks = self.group.rank, range(self.group.size)
        blocks = [slice(*get_block_interval(send.size, self.group.size, rank)) for rank in ranks]
        source = self.recorder.make_contiguous(send).reshape(-1)
        sent = list(enumerate(source[block_slice] for block_slice in blocks))
        if root is not None and root != local_rank:
            total = self.recorder.empty(source[blocks[local_rank]].shape, source.dtype)
            self._reduce_directly(sent, total, reduction_name, dense)
            return self.exchange([(root, total)], [], dense)
        with self._stage_contiguous(recv) as result:
            received = [
                (rank, result.reshape(-1)[block_slice]) for rank, block_slice in enumerate(blocks)
            ]
            _, total = received.pop(local_rank)
            self._reduce_directly(sent, total, reduction_name, dense)
            self.exchange([(rank, total) for rank, _ in received if root is None], received, dense)

    def _reduce_directly(
        self,
        sent: Sequence[PeerBuffer],
        result: np.ndarray,
        reduction_name: str,
        dense: bool = False,
    ) -> None:
        """Send each rank its buffer in `sent`, and reduce the received ones in rank order."""
        local_rank, group_size = self.group.rank, self.group.size
        if group_size == 1:
            return self.exchange(sent, [(local_rank, result)])
        # The first peer's operand is received into `result`, which is then the accumulator.
        receive_buffers = [
            result,
            *(self.recorder.empty(result.shape, result.dtype) for _ in range(2, group_size)),
        ]
        peers = [rank for rank in range(group_size) if rank != local_rank]
        received = list(zip(peers, receive_buffers))
        self.exchange(
            [peer_buffer for peer_buffer in sent if peer_buffer[0] != local_rank], received, dense
        )
        if result.size:
            operands = (
                *receive_buffers[:local_rank],
                dict(sent)[local_rank],
                *receive_buffers[local_rank:],
            )
            self.recorder.combine_arrays(
                get_arith_op_name(reduction_name, result.dtype),
                COMBINERS[reduction_name],
                *operands,
                result,
            )

    @contextmanager
    def _stage_contiguous(
        self, array: np.ndarray, read: bool = False, written: bool = True
    ) -> Iterator[np.ndarray]:
        """
        Yield `array` if it is contiguous, or else a staging buffer. That is copied from `array`
        first if `read`, and back afterwards if `written`.
        """
        if array.flags.c_contiguous:
            yield array
            return
        staging = self.recorder.empty(array.shape, array.dtype)
        if read:
            self.recorder.copy(array, staging)
        yield staging
        if written:
            self.recorder.copy(staging, array)

    @contextmanager
    def _stage_packed(
        self, buffer: np.ndarray, peer_buffers: list[PeerBuffer], read: bool
    ) -> Iterator[np.ndarray]:
        """
        Yield an array with `peer_buffers` packed in rank order: `buffer` itself if it already has
        that layout, or else a staging buffer. That is packed first if `read`, and otherwise
        unpacked afterwards.
        """
        arrays = [
            array for _, array in sorted(peer_buffers, key=lambda peer_buffer: peer_buffer[0])
        ]
        offsets = list(accumulate((array.nbytes for array in arrays), initial=0))
        if offsets[-1] == buffer.nbytes and all(
            array.flags.c_contiguous and array.ctypes.data == buffer.ctypes.data + offset
            for array, offset in zip([buffer, *arrays], [0, *offsets])
        ):
            yield buffer
            return
        packed = self.recorder.empty((offsets[-1] // buffer.itemsize,), buffer.dtype)
        pairs = list(zip(arrays, create_packed_views(packed, arrays)))
        for array, staging in pairs if read else ():
            self.recorder.copy(array, staging)
        yield packed
        for array, staging in () if read else pairs:
            self.recorder.copy(staging, array)

    def _record_call(self, call_mpi: Callable[..., object], *arrays: np.ndarray) -> None:
        """Record a step that calls `call_mpi` with byte views of the contiguous `arrays`."""
        self._record_step(lambda *buffers: partial(call_mpi, *map(as_bytes, buffers)), *arrays)

    def _record_collective_call(self, call_mpi: Callable[..., object], *arrays: np.ndarray) -> None:
        """Like `_record_call`, for a `call_mpi` that blocks until all members have called it."""
        run = self.group.run_collective
        self._record_step(
            lambda *buffers: partial(run, partial(call_mpi, *map(as_bytes, buffers))), *arrays
        )

    def _record_chunked_calls(self, call_mpi: Callable[..., object], *arrays: np.ndarray) -> None:
        """Record one collective call for each tuple of corresponding chunks of `arrays`."""
        for array_chunks in zip(*map(split_into_chunks, arrays)):
            self._record_collective_call(call_mpi, *array_chunks)
