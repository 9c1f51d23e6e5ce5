"""The patterns that `canonicalize` applies to `shard` ops."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from xdsl.dialects import arith, func
from xdsl.dialects.builtin import DenseIntOrFPElementsAttr, TensorType
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from xdsl_shard.dialects.index_builder import get_mixed_integers
from xdsl_shard.dialects.shard.collective import CollectiveCommunicationOp
from xdsl_shard.dialects.shard.grid import grid_of
from xdsl_shard.dialects.shard.rooted import RecvOp, SendOp
from xdsl_shard.dialects.shard.sharding import ShardingOp, ShardOp
from xdsl_shard.layout.integers import Integer, are_static

_MAX_LOOKBACK_OPS = 16
"""The number of preceding ops to search for an equal constant. The bound keeps the pass linear."""


def can_forward_operand(op: Operation) -> bool:
    """
    Return True if the operand of `op` can replace its result. A memref result is a new buffer.
    """
    operand_type = op.operands[0].type
    return isinstance(operand_type, TensorType) and operand_type == op.results[0].type


def _may_send_to_self(op: SendOp | RecvOp) -> bool:
    """Return True if the enclosing function has a matching send or recv over no axes, or a call."""
    scope: Operation = op
    while not isinstance(scope, func.FuncOp) and (parent := scope.parent_op()) is not None:
        scope = parent
    counterpart_type = RecvOp if isinstance(op, SendOp) else SendOp
    return any(
        isinstance(other, func.CallOp) or (isinstance(other, counterpart_type) and not other.axes)
        for other in scope.walk()
    )


class RemoveCollectiveOverNoAxes(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: CollectiveCommunicationOp, rewriter: PatternRewriter) -> None:
        if op.axes or not can_forward_operand(op):
            return
        if isinstance(op, SendOp | RecvOp) and _may_send_to_self(op):
            return
        rewriter.replace(op, [], [op.operands[0]])


def _to_mixed_values(integers: Sequence[Integer]) -> list[int | SSAValue]:
    return [n if are_static(n) else n.operands[0] for n in integers]


def _are_evenly_spaced(offsets: Sequence[Integer]) -> bool:
    return (
        are_static(*offsets) and offsets[0] == 0 and len({b - a for a, b in pairwise(offsets)}) == 1
    )


class NormalizeSharding(RewritePattern):
    """Fold constant operands into the static lists, and drop zero halos and even offsets."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ShardingOp, rewriter: PatternRewriter) -> None:
        if not op.static_halo_sizes and not op.static_sharded_dims_offsets:
            return
        grid = grid_of(op)
        halos = get_mixed_integers(op.static_halo_sizes.get_values(), op.dynamic_halo_sizes)
        offsets_by_dim = op.get_shard_offsets(grid.grid).values()
        offsets = (
            []
            if all(map(_are_evenly_spaced, offsets_by_dim))
            else [offset for dim_offsets in offsets_by_dim for offset in dim_offsets]
        )
        halos = _to_mixed_values(halos) if any(size != 0 for size in halos) else []
        normalized = ShardingOp(grid, op.axes_by_dim, halos, _to_mixed_values(offsets))
        if normalized.properties == op.properties:
            normalized.drop_all_references()
            return
        normalized.location = op.location
        normalized.attributes.update(op.attributes)
        rewriter.replace(op, normalized)


def _are_equal(a: SSAValue, b: SSAValue) -> bool:
    """Return True if `a` and `b` are the same value, equal shardings or equal constants."""
    first, second = a.owner, b.owner
    return a is b or (
        isinstance(first, ShardingOp | arith.ConstantOp)
        and isinstance(second, type(first))
        and first.properties == second.properties
        and tuple(first.operands) == tuple(second.operands)
    )


def _find_earlier_annotations(op: ShardOp) -> Iterator[ShardOp]:
    """
    Yield the `shard.shard` ops before `op` that annotate the same value or an equal constant.

    Unlike MLIR, xDSL does not merge equal constants before canonicalization.
    """
    for use in op.src.uses:
        other = use.operation
        if isinstance(other, ShardOp) and other is not op and other.is_before_in_block(op):
            yield other
    source = op.src.owner
    if isinstance(source, arith.ConstantOp) and isinstance(source.value, DenseIntOrFPElementsAttr):
        other = op
        for _ in range(_MAX_LOOKBACK_OPS):
            if (other := other.prev_op) is None:
                return
            if isinstance(other, ShardOp) and _are_equal(other.src, op.src):
                yield other


class FoldDuplicateShard(RewritePattern):
    """
    Erase a duplicate annotation. If two annotations of a definition differ, chain the second onto
    the result of the first.
    """

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ShardOp, rewriter: PatternRewriter) -> None:
        earlier = [
            other for other in _find_earlier_annotations(op) if other.for_users == op.for_users
        ]
        for other in earlier:
            if _are_equal(other.sharding, op.sharding):
                rewriter.replace(op, [], [other.result])
                return
        if earlier and not op.for_users and not isinstance(op.src.owner, ShardOp):
            op.operands[0] = earlier[0].result
            rewriter.notify_op_modified(op)


PATTERNS = (RemoveCollectiveOverNoAxes(), NormalizeSharding(), FoldDuplicateShard())
