"""
xDSL's `mpi` dialect, extended with the ops that it lacks.

Upstream ops use `MPI_COMM_WORLD` and 32-bit counts. The added ops take a communicator, and a memref
instead of MPI's address, count and datatype. The memref may be strided and of any size.
"""

from abc import ABC
from collections.abc import Sequence

from xdsl.dialects import mpi
from xdsl.dialects.builtin import I64, IndexType, IntegerAttr, MemRefType, StringAttr, UnitAttr, i64
from xdsl.dialects.mpi import MPIBaseOp, OperationType
from xdsl.ir import Block, Dialect, ParametrizedAttribute, Region, SSAValue, TypeAttribute
from xdsl.irdl import (
    SameVariadicOperandSize,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import HasParent, IsTerminator, Pure
from xdsl.utils.exceptions import VerifyException

MAXIMUM = OperationType(StringAttr("MAXIMUM"))
"""`arith.maximumf` as a user-defined operation: `MPI_MAX` need not propagate NaN."""

MINIMUM = OperationType(StringAttr("MINIMUM"))

ANY_SOURCE = -1

LOWERED_FROM_ATTR = "shard.lowered_from"
"""
Attribute with the description of the collective that a transfer was lowered from. Ranks compare it
to detect mismatched collectives.
"""


@irdl_attr_definition
class CommType(ParametrizedAttribute, TypeAttribute):
    """An `MPI_Comm`."""

    name = "mpi.comm"


@irdl_attr_definition
class SubarraysType(ParametrizedAttribute, TypeAttribute):
    """A list of boxes of a buffer, each paired with a rank, like MPI's subarray datatypes."""

    name = "mpi.subarrays"


@irdl_op_definition
class CommCreateGroupOp(MPIBaseOp):
    """
    `MPI_Comm_create_group` of the world ranks `first + sum(i[k] * strides[k])` for all `i[k] <
    sizes[k]`, in row-major order. Equal groups share one communicator, which is created on first
    use by a collective and freed when MPI is finalized.
    """

    name = "mpi.comm.create_group"

    first = operand_def(IndexType)
    sizes = var_operand_def(IndexType)
    strides = var_operand_def(IndexType)
    comm = result_def(CommType)

    irdl_options = (SameVariadicOperandSize(),)
    traits = traits_def(Pure())

    def __init__(self, first: SSAValue, sizes: Sequence[SSAValue], strides: Sequence[SSAValue]):
        super().__init__(operands=[first, sizes, strides], result_types=[CommType()])


@irdl_op_definition
class SubarraysOp(MPIBaseOp):
    """
    A loop of `MPI_Type_create_subarray`. The body runs for each index below `count`, and yields any
    number of boxes, each as a rank, `dims` starts and `dims` sizes. Empty boxes are omitted.
    """

    name = "mpi.subarrays"

    count = operand_def(IndexType)
    dims = prop_def(IntegerAttr[I64])
    body = region_def("single_block")
    result = result_def(SubarraysType)

    traits = traits_def(Pure())

    def __init__(self, count: SSAValue, dims: int, body: Block):
        super().__init__(
            operands=[count],
            properties={"dims": IntegerAttr(dims, i64)},
            regions=[Region(body)],
            result_types=[SubarraysType()],
        )

    @property
    def values_per_box(self) -> int:
        return 1 + 2 * self.dims.value.data

    def verify_(self) -> None:
        if self.body.block.arg_types != (IndexType(),):
            raise VerifyException("the body must take one index")
        terminator = self.body.block.last_op
        if not isinstance(terminator, YieldOp) or len(terminator.values) % self.values_per_box:
            raise VerifyException(f"the body must yield {self.values_per_box} values for each box")


@irdl_op_definition
class YieldOp(MPIBaseOp):
    name = "mpi.yield"

    values = var_operand_def(IndexType)

    traits = traits_def(IsTerminator(), HasParent(SubarraysOp), Pure())

    def __init__(self, values: Sequence[SSAValue]):
        super().__init__(operands=[values])


class TransferOp(MPIBaseOp, ABC):
    """Base class of the added ops that transfer data from `send_buffer` to `recv_buffer`."""

    def __init__(self, *operands: SSAValue, operationtype: OperationType | None = None):
        super().__init__(operands=operands, properties={"operationtype": operationtype})


@irdl_op_definition
class CommAllreduceOp(TransferOp):
    """`MPI_Allreduce`."""

    name = "mpi.comm.allreduce"

    comm = operand_def(CommType)
    send_buffer = operand_def(MemRefType)
    recv_buffer = operand_def(MemRefType)
    operationtype = prop_def(OperationType)


@irdl_op_definition
class CommReduceOp(TransferOp):
    """`MPI_Reduce`."""

    name = "mpi.comm.reduce"

    comm = operand_def(CommType)
    send_buffer = operand_def(MemRefType)
    recv_buffer = operand_def(MemRefType)
    root = operand_def(IndexType)
    operationtype = prop_def(OperationType)


@irdl_op_definition
class CommBcastOp(TransferOp):
    """`MPI_Bcast` from the root's `send_buffer` into every rank's `recv_buffer`."""

    name = "mpi.comm.bcast"

    comm = operand_def(CommType)
    send_buffer = operand_def(MemRefType)
    recv_buffer = operand_def(MemRefType)
    root = operand_def(IndexType)


@irdl_op_definition
class ReduceScatterOp(TransferOp):
    """`MPI_Reduce_scatter`. Each rank receives its box in `parts` of the reduced send buffers."""

    name = "mpi.reduce_scatter"

    comm = operand_def(CommType)
    send_buffer = operand_def(MemRefType)
    recv_buffer = operand_def(MemRefType)
    parts = operand_def(SubarraysType)
    operationtype = prop_def(OperationType)


@irdl_op_definition
class AllgathervOp(TransferOp):
    """`MPI_Allgatherv`. Each rank's `send_buffer` fills its box of every `recv_buffer`."""

    name = "mpi.allgatherv"

    comm = operand_def(CommType)
    send_buffer = operand_def(MemRefType)
    recv_buffer = operand_def(MemRefType)
    parts = operand_def(SubarraysType)


@irdl_op_definition
class GathervOp(TransferOp):
    """`MPI_Gatherv`. Each rank's `send_buffer` fills its box of the root's `recv_buffer`."""

    name = "mpi.gatherv"

    comm = operand_def(CommType)
    send_buffer = operand_def(MemRefType)
    recv_buffer = operand_def(MemRefType)
    parts = operand_def(SubarraysType)
    root = operand_def(IndexType)


@irdl_op_definition
class ScattervOp(TransferOp):
    """`MPI_Scatterv`. Each rank receives its box in `parts` of the root's `send_buffer`."""

    name = "mpi.scatterv"

    comm = operand_def(CommType)
    send_buffer = operand_def(MemRefType)
    recv_buffer = operand_def(MemRefType)
    parts = operand_def(SubarraysType)
    root = operand_def(IndexType)


@irdl_op_definition
class AlltoallwOp(TransferOp):
    """
    `MPI_Alltoallw`. For each pair of ranks, the `sent` boxes fill the `received` boxes in order.
    """

    name = "mpi.alltoallw"

    comm = operand_def(CommType)
    send_buffer = operand_def(MemRefType)
    recv_buffer = operand_def(MemRefType)
    sent = operand_def(SubarraysType)
    received = operand_def(SubarraysType)


@irdl_op_definition
class NeighborAlltoallwOp(TransferOp):
    """
    `MPI_Neighbor_alltoallw`: like `mpi.alltoallw`, but a rank waits only for the ranks listed in
    `sent` and `received`. The two buffers may alias if the boxes sent and received are disjoint.
    """

    name = "mpi.neighbor_alltoallw"

    comm = operand_def(CommType)
    send_buffer = operand_def(MemRefType)
    recv_buffer = operand_def(MemRefType)
    sent = operand_def(SubarraysType)
    received = operand_def(SubarraysType)


@irdl_op_definition
class CommBsendOp(TransferOp):
    """`MPI_Bsend` with unbounded buffering, so it never blocks on the receiver."""

    name = "mpi.comm.bsend"

    comm = operand_def(CommType)
    send_buffer = operand_def(MemRefType)
    dest = operand_def(IndexType)
    tag = operand_def(IndexType)


@irdl_op_definition
class CommRecvOp(TransferOp):
    """
    `MPI_Recv` of a message from `mpi.comm.bsend`. `source` may be `ANY_SOURCE`.

    In a group of one rank it does not block: if no message is pending, `recv_buffer` is unchanged,
    unless `required` is set.
    """

    name = "mpi.comm.recv"

    comm = operand_def(CommType)
    recv_buffer = operand_def(MemRefType)
    source = operand_def(IndexType)
    tag = operand_def(IndexType)
    required = opt_prop_def(UnitAttr)


MPI = Dialect(
    "mpi",
    [
        *mpi.MPI.operations,
        CommCreateGroupOp,
        SubarraysOp,
        YieldOp,
        CommAllreduceOp,
        CommReduceOp,
        CommBcastOp,
        ReduceScatterOp,
        AllgathervOp,
        GathervOp,
        ScattervOp,
        AlltoallwOp,
        NeighborAlltoallwOp,
        CommBsendOp,
        CommRecvOp,
    ],
    [*mpi.MPI.attributes, CommType, SubarraysType],
)
