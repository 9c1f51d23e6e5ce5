"""`convert-shard-to-mpi`: lower `shard` ops to `mpi` and upstream ops (docs/internals/mpi.md)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import FunctionType, ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.traits import IsolatedFromAbove

from xdsl_shard.dialects import shard
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.errors import InputError
from xdsl_shard.transforms.shard_to_mpi import collectives, exchanges, queries, reductions
from xdsl_shard.transforms.shard_to_mpi.emitter import MpiEmitter, Prologue

# In lowering order: the earlier lowerings inspect ops of the later types.
_LOWERINGS: dict[type[Operation], Callable[..., Sequence[SSAValue]]] = {
    shard.GetShardingOp: queries.lower_get_sharding,
    shard.ShardOp: queries.lower_shard,
    shard.GridShapeOp: queries.lower_grid_shape,
    shard.ProcessMultiIndexOp: queries.lower_multi_index,
    shard.ProcessLinearIndexOp: queries.lower_linear_index,
    shard.NeighborsLinearIndicesOp: queries.lower_neighbors,
    shard.ShardShapeOp: queries.lower_shard_shape,
    shard.AllSliceOp: queries.lower_all_slice,
    shard.AllGatherOp: collectives.lower_gather,
    shard.GatherOp: collectives.lower_gather,
    shard.AllToAllOp: collectives.lower_all_to_all,
    shard.ScatterOp: collectives.lower_scatter,
    shard.BroadcastOp: collectives.lower_broadcast,
    shard.ShiftOp: collectives.lower_shift,
    shard.SendOp: collectives.lower_send,
    shard.RecvOp: collectives.lower_recv,
    shard.AllReduceOp: reductions.lower_reduction,
    shard.ReduceOp: reductions.lower_reduction,
    shard.ReduceScatterOp: reductions.lower_reduction,
    shard.RedistributeOp: exchanges.lower_redistribute,
    shard.UpdateHaloOp: exchanges.lower_update_halo,
    shard.ShardingOp: queries.lower_sharding,
    shard.GridOp: lambda op, emitter: (),
}


@dataclass(frozen=True)
class ConvertShardToMPIPass(ModulePass):
    """Lowers a per-device program to MPI, with one rank for each device, in linear order."""

    name = "convert-shard-to-mpi"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        shard.adopt_stock_ops(op)
        ops_by_type: dict[type[Operation], list[Operation]] = {
            op_type: [] for op_type in _LOWERINGS
        }
        for inner in op.walk():
            if type(inner) in ops_by_type:
                ops_by_type[type(inner)].append(inner)
            elif inner.dialect_name() == "shard":
                raise InputError(f"{describe_op(inner)}: cannot be lowered to MPI")
            else:
                _convert_sharding_types(inner)

        prologues: dict[Block, Prologue] = {}
        for op_type, lower in _LOWERINGS.items():
            for inner in ops_by_type[op_type]:
                if op_type is shard.ShardingOp and not inner.results[0].uses:
                    Rewriter.erase_op(inner)
                    continue
                if (block := _find_entry_block(inner)) not in prologues:
                    prologues[block] = Prologue(block, inner)
                prologue = prologues[block]
                prologue.emitter.origin = inner
                results = lower(inner, MpiEmitter(InsertPoint.before(inner), inner, prologue))
                Rewriter.replace_op(inner, [], results)
        for prologue in prologues.values():
            prologue.finalize()


def _find_entry_block(op: Operation) -> Block:
    """Return the outermost entry block whose values `op` may use."""
    while (parent := op.parent_op()) is not None and not parent.has_trait(IsolatedFromAbove):
        op = parent
    region = op.parent_region()
    assert region is not None
    return region.blocks[0]


def _convert_type(value_type: Attribute) -> Attribute:
    return queries.SHARDING_TABLE_TYPE if isinstance(value_type, shard.ShardingType) else value_type


def _convert_sharding_types(op: Operation) -> None:
    """
    Convert the sharding types of an op that forwards shardings, such as a function, call or loop.
    """
    arguments = [arg for region in op.regions for block in region.blocks for arg in block.args]
    for value in (*op.results, *arguments):
        if isinstance(value.type, shard.ShardingType):
            Rewriter.replace_value_with_new_type(value, queries.SHARDING_TABLE_TYPE)
    if isinstance(op, FuncOp):
        type_lists = op.function_type.inputs, op.function_type.outputs
        op.function_type = FunctionType.from_lists(*([*map(_convert_type, s)] for s in type_lists))
