"""Rewrites that reduce each change of shape to one canonical reshape."""

from collections.abc import Sequence

from xdsl.dialects import tensor
from xdsl.dialects.builtin import TensorType
from xdsl.ir import Operation
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from xdsl_shard.dialects.element_types import get_static_shape
from xdsl_shard.dialects.structured import build_reassociation, build_reshape_ops, can_reshape
from xdsl_shard.rules.slices import get_dropped_dims

RESHAPES = (tensor.CollapseShapeOp, tensor.ExpandShapeOp)


def copy_location(ops: Sequence[Operation], source: Operation) -> Sequence[Operation]:
    """Assign the location of `source` to `ops` and their nested ops. Return `ops`."""
    for op in ops:
        for inner in op.walk():
            inner.location = source.location
    return ops


class ComposeReshapes(RewritePattern):
    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, RESHAPES) or not isinstance(op.src.owner, RESHAPES):
            return
        chain: list[Operation] = [op]
        while isinstance(producer := chain[0].operands[0].owner, RESHAPES):
            chain.insert(0, producer)
        source, shape = chain[0].operands[0], get_static_shape(op.result.type)
        if not can_reshape(get_static_shape(source.type), shape):
            return
        ops = build_reshape_ops(source, shape)
        if [new_op.result_types for new_op in ops if isinstance(new_op, RESHAPES)] == [
            x.result_types for x in chain
        ]:
            for unused in reversed(ops):
                unused.erase()
            return
        rewriter.replace(op, copy_location(ops, op), [ops[-1].results[0] if ops else source])


class ExpandRankReducingSlice(RewritePattern):
    """
    Gives a slice its full rank and a reshape, so it stays on the device that stores the index.
    """

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, tensor.ExtractSliceOp | tensor.InsertSliceOp):
            return
        if not (dropped := get_dropped_dims(op)):
            return
        shape = op.static_sizes.get_values()
        kept_dims = [dim for dim in range(len(shape)) if dim not in dropped]
        groups = build_reassociation(
            [range(a, b) for a, b in zip([0, *kept_dims[1:]], [*kept_dims[1:], len(shape)])]
            if kept_dims
            else []
        )
        full_type = TensorType(op.result.type.element_type, shape)  # pyright: ignore[reportAttributeAccessIssue]
        if isinstance(op, tensor.InsertSliceOp):
            expand = tensor.ExpandShapeOp(op.source, op.sizes, groups, shape, full_type)
            rewriter.insert(copy_location([expand], op))
            op.operands[0] = expand.result
            return
        full_rank_slice = op.create(
            operands=op.operands, result_types=[full_type], properties=dict(op.properties)
        )
        collapse = tensor.CollapseShapeOp.create(
            operands=full_rank_slice.results,
            result_types=op.result_types,
            properties={"reassociation": groups},
        )
        rewriter.replace(op, copy_location([full_rank_slice, collapse], op))
