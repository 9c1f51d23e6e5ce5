"""The `mpi` dialect on mpi4py. Importing this does not initialise MPI."""

from itertools import product

import numpy as np
from xdsl.interpreter import (
    Interpreter,
    PythonValues,
    ReturnedValues,
    impl,
    impl_terminator,
    register_impls,
)

from xdsl_shard.dialects import mpi
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.errors import RunError
from xdsl_shard.interpreters.mpi_upstream import UpstreamMpiFunctions
from xdsl_shard.runtime.recording import recordable, recorder_of


@register_impls
class MpiFunctions(UpstreamMpiFunctions):
    """
    Implements `mpi` ops with `comm` as the world communicator. Memrefs are NumPy arrays.

    Construction is collective over `comm`, and all ranks must pass the same options. Without
    `shared_memory`, every transfer uses MPI's collectives and messages, as between hosts. With
    `monitor`, a deadlock raises `RunError`, and every rank must call `finish` after its function
    returns.
    """

    @recordable
    @impl(mpi.CommCreateGroupOp)
    def run_create_group(
        self, interpreter: Interpreter, op: mpi.CommCreateGroupOp, args: PythonValues
    ):
        first_rank, dim_count = args[0], len(op.sizes)
        sizes, strides = args[1 : 1 + dim_count], args[1 + dim_count :]
        offsets = product(*(np.arange(size) * stride for size, stride in zip(sizes, strides)))
        members = tuple(int(first_rank + sum(offset)) for offset in offsets)
        if self.comm_cache.rank not in members or not all(
            0 <= m < self.comm_cache.size for m in members
        ):
            raise RunError(
                f"{describe_op(op)}: rank {self.comm_cache.rank} of {self.comm_cache.size} "
                f"cannot be in a group of the ranks {list(members)}"
            )
        return (self.comm_cache.get_group(members),)

    @impl(mpi.SubarraysOp)
    def run_subarrays(self, interpreter: Interpreter, op: mpi.SubarraysOp, args: PythonValues):
        dim_count, subarrays = op.dims.value.data, []
        for index in range(args[0]):
            values = interpreter.run_ssacfg_region(op.body, (index,))
            for box_offset in range(0, len(values), op.values_per_box):
                rank, *starts_and_sizes = values[box_offset : box_offset + op.values_per_box]
                if 0 not in (sizes := starts_and_sizes[dim_count:]):
                    box = tuple(
                        slice(start, start + size) for start, size in zip(starts_and_sizes, sizes)
                    )
                    subarrays.append((rank, box))
        return (subarrays,)

    @impl_terminator(mpi.YieldOp)
    def run_yield(self, interpreter: Interpreter, op: mpi.YieldOp, args: PythonValues):
        return ReturnedValues(args), ()

    @recordable
    @impl(mpi.CommAllreduceOp)
    def run_comm_allreduce(
        self, interpreter: Interpreter, op: mpi.CommAllreduceOp, args: PythonValues
    ):
        group, send, recv = args
        self.create_collectives(group, interpreter, op).allreduce(
            send, recv, op.operationtype.op_str.data
        )
        return ()

    @recordable
    @impl(mpi.CommReduceOp)
    def run_comm_reduce(self, interpreter: Interpreter, op: mpi.CommReduceOp, args: PythonValues):
        group, send, recv, root = args
        self.create_collectives(group, interpreter, op).reduce(
            send, recv, op.operationtype.op_str.data, root
        )
        return ()

    @recordable
    @impl(mpi.CommBcastOp)
    def run_comm_bcast(self, interpreter: Interpreter, op: mpi.CommBcastOp, args: PythonValues):
        group, send, recv, root = args
        if group.rank == root:
            recorder_of(interpreter).copy(send, recv)
        self.create_collectives(group, interpreter, op).bcast(recv, root)
        return ()

    @recordable
    @impl(mpi.ReduceScatterOp)
    def run_reduce_scatter(
        self, interpreter: Interpreter, op: mpi.ReduceScatterOp, args: PythonValues
    ):
        group, send, recv, subarrays = args
        reduction_name = op.operationtype.op_str.data
        self.create_collectives(group, interpreter, op).reduce_scatter(
            send, recv, subarrays, reduction_name
        )
        return ()

    @recordable
    @impl(mpi.AllgathervOp)
    def run_allgatherv(self, interpreter: Interpreter, op: mpi.AllgathervOp, args: PythonValues):
        group, send, recv, subarrays = args
        self.create_collectives(group, interpreter, op).gather(send, recv, subarrays, None)
        return ()

    @recordable
    @impl(mpi.GathervOp)
    def run_gatherv(self, interpreter: Interpreter, op: mpi.GathervOp, args: PythonValues):
        self.create_collectives(args[0], interpreter, op).gather(*args[1:])
        return ()

    @recordable
    @impl(mpi.ScattervOp)
    def run_scatterv(self, interpreter: Interpreter, op: mpi.ScattervOp, args: PythonValues):
        self.create_collectives(args[0], interpreter, op).scatter(*args[1:])
        return ()

    @recordable
    @impl(mpi.AlltoallwOp)
    def run_alltoallw(self, interpreter: Interpreter, op: mpi.AlltoallwOp, args: PythonValues):
        group, send, recv, sent, received = args
        collectives = self.create_collectives(group, interpreter, op)
        collectives.alltoall(
            collectives.get_peer_buffers(send, sent), collectives.get_peer_buffers(recv, received)
        )
        return ()

    @recordable
    @impl(mpi.NeighborAlltoallwOp)
    def run_neighbor_alltoallw(
        self, interpreter: Interpreter, op: mpi.NeighborAlltoallwOp, args: PythonValues
    ):
        group, send, recv, sent, received = args
        collectives = self.create_collectives(group, interpreter, op)
        collectives.neighbor_alltoall(
            collectives.get_peer_buffers(send, sent), collectives.get_peer_buffers(recv, received)
        )
        return ()

    @recordable
    @impl(mpi.CommBsendOp)
    def run_comm_bsend(self, interpreter: Interpreter, op: mpi.CommBsendOp, args: PythonValues):
        self.create_collectives(args[0], interpreter, op).bsend(*args[1:])
        return ()

    @recordable
    @impl(mpi.CommRecvOp)
    def run_comm_recv(self, interpreter: Interpreter, op: mpi.CommRecvOp, args: PythonValues):
        group, array, source, tag = args
        source = None if source == mpi.ANY_SOURCE else source
        self.create_collectives(group, interpreter, op).recv(
            array, source, tag, op.required is not None
        )
        return ()
