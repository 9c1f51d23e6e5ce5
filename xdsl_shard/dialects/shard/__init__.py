"""MLIR 22's `shard` dialect, and `shard.redistribute`. See docs/reference/dialect.md."""

from xdsl.dialects.shard import (
    ReductionKind,
    ReductionKindAttr,
    ShardAxesArrayAttr,
    ShardAxesAttr,
    ShardingType,
)
from xdsl.ir import Dialect, Operation
from xdsl.rewriter import Rewriter

from xdsl_shard.dialects.shard.collective import CollectiveCommunicationOp, ReductionOp
from xdsl_shard.dialects.shard.grid import (
    GridOp,
    GridShapeOp,
    GridUserOp,
    NeighborsLinearIndicesOp,
    ProcessLinearIndexOp,
    ProcessMultiIndexOp,
    grid_of,
)
from xdsl_shard.dialects.shard.halo import UpdateHaloOp
from xdsl_shard.dialects.shard.redistribute import RedistributeOp, SpanAttr
from xdsl_shard.dialects.shard.rooted import (
    BroadcastOp,
    GatherOp,
    RecvOp,
    ReduceOp,
    RootedOp,
    ScatterOp,
    SendOp,
)
from xdsl_shard.dialects.shard.sharding import GetShardingOp, ShardingOp, ShardOp, ShardShapeOp
from xdsl_shard.dialects.shard.symmetric import (
    AllGatherOp,
    AllReduceOp,
    AllSliceOp,
    AllToAllOp,
    ReduceScatterOp,
    ShiftOp,
)

__all__ = [
    "AllGatherOp",
    "AllReduceOp",
    "AllSliceOp",
    "AllToAllOp",
    "BroadcastOp",
    "CollectiveCommunicationOp",
    "GatherOp",
    "GetShardingOp",
    "GridOp",
    "GridShapeOp",
    "GridUserOp",
    "NeighborsLinearIndicesOp",
    "ProcessLinearIndexOp",
    "ProcessMultiIndexOp",
    "RecvOp",
    "RedistributeOp",
    "ReduceOp",
    "ReduceScatterOp",
    "ReductionKind",
    "ReductionKindAttr",
    "ReductionOp",
    "RootedOp",
    "ScatterOp",
    "SendOp",
    "Shard",
    "ShardAxesArrayAttr",
    "ShardAxesAttr",
    "ShardOp",
    "ShardShapeOp",
    "ShardingOp",
    "ShardingType",
    "ShiftOp",
    "SpanAttr",
    "Transfer",
    "UpdateHaloOp",
    "adopt_stock_ops",
    "grid_of",
]

Transfer = CollectiveCommunicationOp | UpdateHaloOp | RedistributeOp

Shard = Dialect(
    "shard",
    [
        AllGatherOp,
        AllReduceOp,
        AllSliceOp,
        AllToAllOp,
        BroadcastOp,
        GatherOp,
        GetShardingOp,
        GridOp,
        GridShapeOp,
        NeighborsLinearIndicesOp,
        ProcessLinearIndexOp,
        ProcessMultiIndexOp,
        RecvOp,
        RedistributeOp,
        ReduceOp,
        ReduceScatterOp,
        ScatterOp,
        SendOp,
        ShardOp,
        ShardShapeOp,
        ShardingOp,
        ShiftOp,
        UpdateHaloOp,
    ],
    [ReductionKindAttr, ShardAxesArrayAttr, ShardingType, SpanAttr],
)

_OP_CLASSES = {op_class.name: op_class for op_class in Shard.operations}


def adopt_stock_ops(module: Operation, verify: bool = True) -> None:
    """
    Replace each op built from upstream's `shard` classes with this package's equivalent.

    If `verify` is true, verify each replacement.
    """
    replacements: list[Operation] = []
    for op in [op for op in module.walk() if not isinstance(op, _OP_CLASSES.get(op.name, object))]:
        replacement = _OP_CLASSES[op.name].create(
            operands=op.operands,
            result_types=op.result_types,
            properties=op.properties,
            attributes=op.attributes,
        )
        replacement.location = op.location
        Rewriter.replace_op(op, replacement)
        replacements.append(replacement)
    for op in replacements if verify else ():
        op.verify()
