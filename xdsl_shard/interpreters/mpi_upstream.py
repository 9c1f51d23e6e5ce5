"""
The ops of upstream xDSL's `mpi` dialect, on mpi4py.

A pointer is the memref's array, a datatype is a NumPy dtype, and a vector is a list.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
from xdsl.dialects import mpi
from xdsl.interpreter import Interpreter, InterpreterFunctions, PythonValues, impl
from xdsl.ir import Operation
lazy from mpi4py import MPI

from xdsl_shard.dialects.element_types import get_numpy_dtype
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.errors import RunError
from xdsl_shard.runtime.recording import recordable, recorder_of
lazy from xdsl_shard.runtime.mpi.collectives import MpiCollectives
lazy from xdsl_shard.runtime.mpi.communicators import CommunicatorCache
lazy from xdsl_shard.runtime.mpi.monitor import DeadlockMonitor
lazy from xdsl_shard.runtime.mpi.point_to_point import PointToPoint, convert_mpi_error

if TYPE_CHECKING:
    from xdsl_shard.runtime.mpi.communicators import RankGroup


class RequestSlot:
    """Mutable storage for the request of an `mpi.isend` or `mpi.irecv`."""

    # Not a dataclass, which would evaluate the annotation and so initialize MPI on import.
    def __init__(self, request: MPI.Request) -> None:
        self.request = request


def _get_typed_buffer(op: Operation, array: np.ndarray, count: int, dtype: np.dtype) -> np.ndarray:
    """Return the first `count` elements of type `dtype` in the memory of `array`."""
    if (array.size, array.dtype) == (count, dtype):
        return array
    return _get_byte_buffer(op, array, count, dtype).view(dtype)


def _get_byte_buffer(op: Operation, array: np.ndarray, count: int, dtype: np.dtype) -> np.ndarray:
    """Return the bytes of the first `count` elements of type `dtype` in the memory of `array`."""
    nbytes = int(count) * dtype.itemsize
    if not (array.flags.c_contiguous and 0 <= nbytes <= array.nbytes):
        raise RunError(
            f"{describe_op(op)}: the buffer does not hold {count} contiguous {dtype} elements"
        )
    return array.reshape(-1).view(np.uint8)[:nbytes]


def _get_reduction_buffers(
    op: Operation, send: np.ndarray, recv: np.ndarray, count: int, dtype: np.dtype
):
    """Return the `send` and `recv` buffers of a reduction as views with the same shape."""
    if send.shape == recv.shape:
        return _get_typed_buffer(op, send, count, dtype), _get_typed_buffer(op, recv, count, dtype)
    return _get_byte_buffer(op, send, count, dtype).view(dtype), _get_byte_buffer(
        op, recv, count, dtype
    ).view(dtype)


class UpstreamMpiFunctions(InterpreterFunctions):
    def __init__(self, comm: MPI.Comm, shared_memory: bool = True, monitor: bool = False):
        self.comm = comm
        self.comm_cache = CommunicatorCache.from_comm(comm)
        self._mpi = MPI
        self._world_group = self.comm_cache.get_group(tuple(range(comm.size)))
        self._shared_memory = (
            self.comm_cache.shared_memory if shared_memory and comm.size > 1 else None
        )
        self._point_to_point = (
            DeadlockMonitor(self.comm_cache, comm) if monitor else PointToPoint(self.comm_cache)
        )

    def finish(self) -> None:
        self._point_to_point.finish()

    def create_collectives(
        self, group: RankGroup, interpreter: Interpreter, op: Operation
    ) -> MpiCollectives:
        return MpiCollectives(
            op, recorder_of(interpreter), group, self._shared_memory, self._point_to_point
        )

    @recordable
    @impl(mpi.InitOp)
    def run_init(self, interpreter: Interpreter, op: mpi.InitOp, args: PythonValues):
        """Do nothing, since mpi4py initialises and finalises MPI."""
        return ()

    @recordable
    @impl(mpi.FinalizeOp)
    def run_finalize(self, interpreter: Interpreter, op: mpi.FinalizeOp, args: PythonValues):
        return ()

    @recordable
    @impl(mpi.CommRankOp)
    def run_comm_rank(self, interpreter: Interpreter, op: mpi.CommRankOp, args: PythonValues):
        return (np.int32(self.comm_cache.rank),)

    @recordable
    @impl(mpi.CommSizeOp)
    def run_comm_size(self, interpreter: Interpreter, op: mpi.CommSizeOp, args: PythonValues):
        return (np.int32(self.comm_cache.size),)

    @recordable
    @impl(mpi.UnwrapMemRefOp)
    def run_unwrap_memref(
        self, interpreter: Interpreter, op: mpi.UnwrapMemRefOp, args: PythonValues
    ):
        (array,) = args
        if array.size > np.iinfo(np.int32).max:
            raise RunError(f"{describe_op(op)}: {array.size} elements do not fit a 32-bit count")
        return array, np.int32(array.size), array.dtype

    @recordable
    @impl(mpi.GetDtypeOp)
    def run_get_dtype(self, interpreter: Interpreter, op: mpi.GetDtypeOp, args: PythonValues):
        return (get_numpy_dtype(op.dtype),)

    @recordable
    @impl(mpi.AllreduceOp)
    def run_allreduce(self, interpreter: Interpreter, op: mpi.AllreduceOp, args: PythonValues):
        if op.send_buffer is None:
            args = (recorder_of(interpreter).clone_array(args[0]), *args)
        send, recv = _get_reduction_buffers(op, *args)
        self.create_collectives(self._world_group, interpreter, op).allreduce(
            send, recv, op.operationtype.op_str.data
        )
        return ()

    @recordable
    @impl(mpi.ReduceOp)
    def run_reduce(self, interpreter: Interpreter, op: mpi.ReduceOp, args: PythonValues):
        send, recv, count, dtype, root = args
        send, recv = _get_reduction_buffers(
            op, send, recv if root == self.comm_cache.rank else send, count, dtype
        )
        reduction_name = op.operationtype.op_str.data
        self.create_collectives(self._world_group, interpreter, op).reduce(
            send, recv, reduction_name, int(root)
        )
        return ()

    @recordable
    @impl(mpi.BcastOp)
    def run_bcast(self, interpreter: Interpreter, op: mpi.BcastOp, args: PythonValues):
        self.create_collectives(self._world_group, interpreter, op).bcast(
            _get_typed_buffer(op, *args[:3]), int(args[3])
        )
        return ()

    @impl(mpi.GatherOp)
    def run_gather(self, interpreter: Interpreter, op: mpi.GatherOp, args: PythonValues):
        recv, count, dtype, root = args[3:]
        collectives = self.create_collectives(self._world_group, interpreter, op)
        is_root = collectives.check_rank(root) == self.comm_cache.rank
        gathered = (
            _get_byte_buffer(op, recv, int(count) * self.comm_cache.size, dtype)
            if is_root
            else None
        )
        send = _get_byte_buffer(op, *args[:3])
        if is_root and send.size != int(count) * dtype.itemsize:
            raise RunError(
                f"{describe_op(op)}: the root sends {send.size} bytes, "
                f"but receives {int(count) * dtype.itemsize} from each rank"
            )
        collectives.record_rendezvous(f"gather of {args[2]}[{args[1]}] each to {root}")
        with self._translate_mpi_errors(op):
            self._world_group.run_collective(lambda: self.comm.Gather(send, gathered, root))
        return ()

    @contextmanager
    def _translate_mpi_errors(self, op: Operation) -> Iterator[None]:
        try:
            yield
        except self._mpi.Exception as error:
            raise convert_mpi_error(op, error) from error

    def _start_send(self, op: Operation, args: PythonValues) -> MPI.Request:
        with self._translate_mpi_errors(op):
            return self._point_to_point.isend(
                op, self.comm, _get_byte_buffer(op, *args[:3]), args[3], args[4]
            )

    def _start_receive(self, op: Operation, args: PythonValues) -> MPI.Request:
        with self._translate_mpi_errors(op):
            return self._point_to_point.irecv(
                op, self.comm, _get_byte_buffer(op, *args[:3]), args[3], args[4]
            )

    def _wait_for_request(self, op: Operation, request: MPI.Request) -> MPI.Status:
        with self._translate_mpi_errors(op):
            return self._point_to_point.wait(request)

    @impl(mpi.SendOp)
    def run_send(self, interpreter: Interpreter, op: mpi.SendOp, args: PythonValues):
        self._wait_for_request(op, self._start_send(op, args))
        return ()

    @impl(mpi.RecvOp)
    def run_recv(self, interpreter: Interpreter, op: mpi.RecvOp, args: PythonValues):
        status = self._wait_for_request(op, self._start_receive(op, args))
        return (status,) if op.results else ()

    @impl(mpi.IsendOp)
    def run_isend(self, interpreter: Interpreter, op: mpi.IsendOp, args: PythonValues):
        args[5].request = self._start_send(op, args)
        return ()

    @impl(mpi.IrecvOp)
    def run_irecv(self, interpreter: Interpreter, op: mpi.IrecvOp, args: PythonValues):
        args[5].request = self._start_receive(op, args)
        return ()

    @impl(mpi.TestOp)
    def run_test(self, interpreter: Interpreter, op: mpi.TestOp, args: PythonValues):
        with self._translate_mpi_errors(op):
            is_complete, status = self._point_to_point.test(args[0].request)
        return np.bool_(is_complete), status

    @impl(mpi.WaitOp)
    def run_wait(self, interpreter: Interpreter, op: mpi.WaitOp, args: PythonValues):
        status = self._wait_for_request(op, args[0].request)
        return (status,) if op.results else ()

    @impl(mpi.WaitallOp)
    def run_waitall(self, interpreter: Interpreter, op: mpi.WaitallOp, args: PythonValues):
        slots, count = args
        statuses = [self._wait_for_request(op, slot.request) for slot in slots[:count]]
        return (statuses,) if op.results else ()

    @impl(mpi.NullRequestOp)
    def run_null_request(self, interpreter: Interpreter, op: mpi.NullRequestOp, args: PythonValues):
        args[0].request = self._mpi.Request()
        return ()

    @impl(mpi.GetStatusFieldOp)
    def run_get_status_field(
        self, interpreter: Interpreter, op: mpi.GetStatusFieldOp, args: PythonValues
    ):
        return (np.int32(getattr(args[0], op.field.data.removeprefix("MPI_").lower())),)

    @impl(mpi.AllocateTypeOp)
    def run_allocate(self, interpreter: Interpreter, op: mpi.AllocateTypeOp, args: PythonValues):
        if isinstance(op.dtype, mpi.RequestType):
            return ([RequestSlot(self._mpi.Request()) for _ in range(args[0])],)
        return ([self._mpi.Status() for _ in range(args[0])],)

    @impl(mpi.VectorGetOp)
    def run_vector_get(self, interpreter: Interpreter, op: mpi.VectorGetOp, args: PythonValues):
        vector, index = args
        if not 0 <= index < len(vector):
            raise RunError(
                f"{describe_op(op)}: index {index} is out of bounds for a vector of length "
                f"{len(vector)}"
            )
        return (vector[index],)
