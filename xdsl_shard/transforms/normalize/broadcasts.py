"""Folding a broadcast into its users, so that its smaller source is resharded, not its result."""

from xdsl.dialects.builtin import AffineMapAttr, ArrayAttr
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import AffineMap
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from xdsl_shard.dialects.structured import generalize_op
from xdsl_shard.rules.rule import is_tensor
from xdsl_shard.transforms.optimize.dead_code import get_bounded_loops


def _match_broadcast(value: SSAValue) -> tuple[SSAValue, AffineMap] | None:
    """Return the source and its indexing map if `value` is the result of a broadcast, else None."""
    op = value.owner
    if not isinstance(op, LinalgStructuredOperation) or len(op.operands) != 2 or not op.inputs:
        return None
    block = op.body.block
    if (
        block.first_op is None
        or tuple(block.first_op.operands) != block.args[:1]
        or len(block.ops) > 1
    ):
        return None
    input_map, output_map = (attribute.data for attribute in op.get_indexing_maps())
    is_broadcast = len(
        input_map.used_dims()
    ) < input_map.num_dims and output_map == AffineMap.identity(input_map.num_dims)
    return (op.inputs[0], input_map) if is_broadcast and is_tensor(op.inputs[0]) else None


class FoldBroadcast(RewritePattern):
    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not isinstance(op, LinalgStructuredOperation) or not op.results:
            return
        if not any(sources := [_match_broadcast(value) for value in op.inputs]):
            return
        maps, operands = [attribute.data for attribute in op.get_indexing_maps()], list(op.operands)
        for operand_index, source in enumerate(sources):
            if source is not None:
                folded_maps = [
                    *maps[:operand_index],
                    source[1].compose(maps[operand_index]),
                    *maps[operand_index + 1 :],
                ]
                if len(set().union(*map(get_bounded_loops, folded_maps))) == maps[0].num_dims:
                    maps, operands[operand_index] = folded_maps, source[0]
        if operands != list(op.operands):
            generic = generalize_op(op)
            generic.set_operands(operands)
            generic.indexing_maps = ArrayAttr(map(AffineMapAttr, maps))
            rewriter.replace(op, generic)
