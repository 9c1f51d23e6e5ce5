"""`shard-simplify`: merges and removes collectives, and folds `grid_shape`."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import arith, func
from xdsl.dialects.builtin import IntegerAttr, ModuleOp, TensorType
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.ir import Block, Operation, SSAValue
from xdsl.ir.affine import AffineMap
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter
from xdsl.rewriter import InsertPoint

from xdsl_shard.analysis.uniformity import find_lockstep_functions
from xdsl_shard.dialects import shard
from xdsl_shard.dialects.element_types import get_static_shape, is_narrow_float_type
from xdsl_shard.dialects.index_builder import INDEX
from xdsl_shard.dialects.reductions import (
    OPERATORS,
    OPERATORS_BY_OP_NAME,
)
from xdsl_shard.dialects.shard import ReductionKind
from xdsl_shard.dialects.shard.canonicalization import can_forward_operand
from xdsl_shard.dialects.shard.traits import CollectiveEffect, get_lockstep_function
from xdsl_shard.layout.integers import are_static

_Collective = shard.CollectiveCommunicationOp


def _fold_grid_shape(op: shard.GridShapeOp) -> None:
    grid = shard.grid_of(op)
    sizes = {axis: grid.grid.shape[axis] for axis in op.queried_axes}
    dynamic_axes = [axis for axis, size in sizes.items() if not are_static(size)]
    if len(dynamic_axes) == len(sizes):
        return
    new_ops: list[Operation] = [shard.GridShapeOp(grid, dynamic_axes)] if dynamic_axes else []
    values: dict[int, SSAValue] = (
        dict(zip(dynamic_axes, new_ops[0].results)) if dynamic_axes else {}
    )
    for axis, size in sizes.items():
        if are_static(size):
            new_ops.append(constant := arith.ConstantOp(IntegerAttr(size, INDEX)))
            values[axis] = constant.result
    for new_op in new_ops:
        new_op.location = op.location
    PatternRewriter(op).replace(op, new_ops, [values[axis] for axis in sizes])


def _may_block_on_other_op(op: Operation) -> bool:
    """Return True if a device may block in `op` on a peer that is executing a different op."""
    return any(
        isinstance(inner, shard.SendOp | shard.RecvOp | func.CallOp)
        or inner.dialect_name() == "mpi"
        or (inner is not op and inner.has_trait(CollectiveEffect))
        for inner in op.walk()
    )


def _can_sink(producer: Operation, user: Operation) -> bool:
    """Return True if the collective `producer` can be moved down to `user`, its only user."""
    if producer.parent is not user.parent or not producer.results[0].has_one_use():
        return False
    if not isinstance(producer.operands[0].type, TensorType):
        return False
    between = producer.next_op
    while between is not None and between is not user:
        if _may_block_on_other_op(between):
            return False
        between = between.next_op
    return True


def _has_single_device_group(op: _Collective | shard.UpdateHaloOp) -> bool:
    return shard.grid_of(op).grid.group_size(op.axes) == 1


def _is_replicated(value: SSAValue, user: _Collective) -> bool:
    """Return True if `value` is equal on all devices in the group of `user`."""
    owner = value.owner
    if isinstance(owner, shard.AllReduceOp | shard.AllGatherOp | shard.BroadcastOp):
        return owner.grid == user.grid and set(user.axes) <= set(owner.axes)
    return isinstance(owner, arith.ConstantOp)


def _is_no_op(op: Operation) -> bool:
    match op:
        case shard.UpdateHaloOp():
            return _has_single_device_group(op) or not any(span.has_halo for span in op.get_spans())
        case shard.RedistributeOp():
            exchange = op.get_exchange()
            is_full_copy = not exchange.reads and not exchange.target.has_halo
            return is_full_copy and exchange.source == exchange.target
        case shard.ShiftOp():
            size = shard.grid_of(op).grid.shape[op.shift_axis.value.data]
            offset = op.offset.value.data
            return offset == 0 or (op.rotate is not None and offset % size == 0)
        case shard.BroadcastOp():
            return _has_single_device_group(op) or _is_replicated(op.input, op)
        case _:
            return isinstance(op, _Collective) and _has_single_device_group(op)


def _are_inverses(first: _Collective, second: _Collective) -> bool:
    """
    Return True if `second` restores the input of `first`. Uneven shards would get new offsets.
    """
    source = first.operands[0]
    if (first.grid, first.axes, source.type) != (second.grid, second.axes, second.results[0].type):
        return False
    if (first.split_dim, first.concat_dim) != (second.concat_dim, second.split_dim):
        return False
    match first, second:
        case shard.AllSliceOp(), shard.AllGatherOp():
            return _is_replicated(source, first)
        case (shard.AllGatherOp(), shard.AllSliceOp()) | (shard.AllToAllOp(), shard.AllToAllOp()):
            same_dim = first.split_dim == first.concat_dim
            return not same_dim and get_static_shape(source.type)[first.concat_dim] is not None
        case _:
            return False


def _fuse_collectives(first: _Collective, second: _Collective) -> _Collective | None:
    """
    Return one collective equivalent to `first` then `second` that sends no more data, or None.
    """
    grid, axes = shard.grid_of(first), first.axes
    source, result_type = first.operands[0], second.results[0].type
    same_shape = get_static_shape(source.type) == get_static_shape(first.results[0].type)
    match first, second:
        case shard.AllReduceOp(), shard.AllSliceOp() if axes == second.axes and same_shape:
            dim = second.split_dim
            return shard.ReduceScatterOp(source, grid, axes, dim, first.kind, result_type)
        case shard.ReduceScatterOp(), shard.AllGatherOp() if (
            axes == second.axes and first.split_dim == second.concat_dim
        ):
            return shard.AllReduceOp(source, grid, axes, first.kind, result_type)
        case shard.AllGatherOp(), shard.AllSliceOp() if (
            axes == second.axes and first.concat_dim != second.split_dim
        ):
            dims = second.split_dim, first.concat_dim
            return shard.AllToAllOp(source, grid, axes, *dims, result_type)
        case shard.AllReduceOp(), shard.AllReduceOp() if (
            first.kind == second.kind
            and any(operator.kind == first.kind for operator in OPERATORS)
            and can_forward_operand(second)
            and set(axes).isdisjoint(second.axes)
        ):
            return shard.AllReduceOp(source, grid, axes + second.axes, first.kind, result_type)
        case _:
            return None


def _replace_with_value(op: Operation, value: SSAValue) -> None:
    PatternRewriter(op).replace(op, [], [value])


def _simplify_collective(op: Operation) -> None:
    if can_forward_operand(op) and _is_no_op(op):
        _replace_with_value(op, op.operands[0])
        return
    first = op.operands[0].owner
    if not (isinstance(op, _Collective) and isinstance(first, _Collective)):
        return
    if _are_inverses(first, op):
        _replace_with_value(op, first.operands[0])
    elif first.grid == op.grid and _can_sink(first, op) and (fused := _fuse_collectives(first, op)):
        fused.location = (op if isinstance(op, shard.ReductionOp) else first).location
        PatternRewriter(op).replace(op, fused)
        PatternRewriter(first).erase(first)
        _simplify_collective(fused)


def _match_elementwise_combiner(op: Operation) -> Operation | None:
    """
    Return the reduction operator that `op` applies elementwise to its first two operands, or None.
    """
    if not isinstance(op, LinalgStructuredOperation):
        return op if op.name in OPERATORS_BY_OP_NAME else None
    if len(op.operands) != 3 or len(op.results) != 1:
        return None
    body: Block = op.body.block
    combiner, terminator = body.first_op, body.last_op
    if combiner is None or terminator is None or combiner.next_op is not terminator:
        return None
    identity = AffineMap.identity(len(get_static_shape(op.results[0].type)))
    is_elementwise = (
        set(combiner.operands) == set(body.args[:2])
        and tuple(terminator.operands) == tuple(combiner.results)
        and all(attribute.data == identity for attribute in op.get_indexing_maps())
    )
    return combiner if is_elementwise and combiner.name in OPERATORS_BY_OP_NAME else None


def _merge_all_reduces(op: Operation) -> None:
    """Rewrite `all_reduce(x) + all_reduce(y)` to `all_reduce(x + y)`, for any reduction kind."""
    left, right = (value.owner for value in op.operands[:2])
    if not (isinstance(left, shard.AllReduceOp) and isinstance(right, shard.AllReduceOp)):
        return
    combiner = _match_elementwise_combiner(op)
    if combiner is None or (left.grid, set(left.axes)) != (right.grid, set(right.axes)):
        return
    kind = OPERATORS_BY_OP_NAME[combiner.name].kind
    if not all(
        all_reduce.kind == kind and can_forward_operand(all_reduce) for all_reduce in (left, right)
    ):
        return
    if kind in (ReductionKind.SUM, ReductionKind.PRODUCT) and is_narrow_float_type(left.input.type):
        return  # Each device's operand would be rounded before the reduction.
    if not (_can_sink(left, op) and _can_sink(right, op)):
        return
    if "overflowFlags" in combiner.properties:  # A partial result may overflow and cancel later.
        combiner.properties["overflowFlags"] = arith.IntegerOverflowAttr("none")
    result = op.results[0]
    merged = shard.AllReduceOp(result, shard.grid_of(left), left.axes, kind)
    merged.location = left.location
    result.replace_uses_with_if(merged.result, lambda use: use.operation is not merged)
    PatternRewriter(op).insert(merged, InsertPoint.after(op))
    _replace_with_value(left, left.input)
    _replace_with_value(right, right.input)


def _is_tensor_collective(op: Operation) -> bool:
    is_collective = isinstance(op, shard.AllSliceOp) or (
        isinstance(op, shard.GridUserOp) and op.has_trait(CollectiveEffect)
    )
    return is_collective and isinstance(op.operands[0].type, TensorType)


@dataclass(frozen=True)
class ShardSimplifyPass(ModulePass):
    """
    Merges collectives, removes inverse, no-op and unused ones, and folds `grid_shape`.

    A collective is rewritten only if every device must execute that same op. Otherwise it may match
    a collective in another branch, which would not be rewritten in the same way.
    """

    name = "shard-simplify"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        shard.adopt_stock_ops(op)
        lockstep = find_lockstep_functions(op)
        # Each rewrite matches only an op's producers, so one pass in program order suffices.
        for inner in list(op.walk()):
            if isinstance(inner, shard.GridShapeOp):
                _fold_grid_shape(inner)
            elif _is_tensor_collective(inner):
                if get_lockstep_function(inner) in lockstep:
                    _simplify_collective(inner)
            elif _reads_all_reduce(inner) and get_lockstep_function(inner) in lockstep:
                _merge_all_reduces(inner)
        for inner in reversed(list(filter(_is_tensor_collective, op.walk()))):
            if not inner.results[0].uses and get_lockstep_function(inner) in lockstep:
                PatternRewriter(inner).erase(inner)


def _reads_all_reduce(op: Operation) -> bool:
    return len(op.operands) > 1 and isinstance(op.operands[0].owner, shard.AllReduceOp)
