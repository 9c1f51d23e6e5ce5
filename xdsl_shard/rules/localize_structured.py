"""Emitting a structured op for one device, with its loops and operand windows rebased to zero."""

from collections.abc import Sequence

from xdsl.builder import ImplicitBuilder
from xdsl.dialects import arith, cf, linalg, scf, tensor
from xdsl.dialects.builtin import AffineMapAttr, ArrayAttr
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineExpr, AffineMap
from xdsl.rewriter import InsertPoint, Rewriter

from xdsl_shard.dialects.index_builder import IndexBuilder
from xdsl_shard.dialects.structured import generalize_op
from xdsl_shard.layout import REPLICATED
from xdsl_shard.layout.boxes import Box
from xdsl_shard.layout.integers import Integer, are_static, make_symbol
from xdsl_shard.layout.loop_nest import AffineIndex, DimIndexing
from xdsl_shard.rules.combiners import build_constant
from xdsl_shard.rules.indexing import evaluate_affine_expr
from xdsl_shard.rules.rule import LocalOp


def localize_structured_op(local: LocalOp) -> Sequence[SSAValue]:
    op = local.clone_op()
    assert isinstance(op, LinalgStructuredOperation)
    clones = dict(zip(local.op.walk(), op.walk()))
    index_ops = [x for x in clones.values() if isinstance(x, linalg.ops.IndexOp)]
    for access_index, (user, operand_index) in enumerate(local.rule.operands):
        if isinstance(extract := clones[user], tensor.ExtractOp):
            _rebase_extract(local, extract, access_index)
        elif user is local.op and operand_index < len(op.inputs):
            op = _rebase_input(local, op, operand_index, access_index)
    if index_ops and not isinstance(op, linalg.ops.GenericOp):
        # A named op's body is not printed, so a change to it would be lost.
        named_op, op = op, generalize_op(op)
        named_op.drop_all_references()
        index_ops = [x for x in op.walk() if isinstance(x, linalg.ops.IndexOp)]
    for index_op in index_ops:
        if (start := local.loop_ranges[index_op.dim.value.data][0]) != 0:
            local_index = index_op.clone()
            Rewriter.replace_op(
                index_op, [local_index, arith.AddiOp(local_index, local.builder.emit_index(start))]
            )
    return local.builder.add_op(op).results


def _rebase_affine_expr(
    local: LocalOp, expr: AffineExpr, index: DimIndexing, start: Integer
) -> AffineExpr | None:
    """
    Rewrite `expr` over local loops, relative to the window's `start`. Return None if not affine.
    """
    if isinstance(index, int):
        return expr
    if start == 0 and all(local.loop_ranges[loop][0] == 0 for loop in expr.used_dims()):
        return expr
    if index is None or index.divisor != 1:
        return None
    result = AffineExpr.constant(0)
    for loop, coefficient in index.terms:
        result = result + AffineDimExpr(loop) * coefficient
        if coefficient < 0:
            extent = local.builder.compute_extent(local.split[loop], local.rule.nest.sizes[loop])
            if not are_static(extent):
                return None
            result = result - coefficient * (extent - 1)
    return result


def _rebase_input(
    local: LocalOp, op: LinalgStructuredOperation, operand_index: int, access_index: int
) -> LinalgStructuredOperation:
    """Rebase the indexing map of input `operand_index`. Return `op` or its generic replacement."""
    maps = list(op.get_indexing_maps())
    indexing_map, access = maps[operand_index].data, local.rule.nest.operands[access_index]
    if all(isinstance(expr, AffineDimExpr) for expr in indexing_map.results):
        return op
    window = local.compute_box(local.operand_layouts[access_index])
    exprs = [
        _rebase_affine_expr(local, expr, index, start)
        for expr, index, (start, _) in zip(indexing_map.results, access.indices, window)
    ]
    if None in exprs:
        _replace_input_with_extract(local, op, operand_index, indexing_map, window)
        # The operand now only defines the loop sizes.
        aligned_dims = [dim for dim, index in enumerate(access.indices) if isinstance(index, int)]
        shape = local.builder.compute_local_shape(local.operand_layouts[access_index])
        op.operands[operand_index] = local.builder.emit_empty(
            op.operands[operand_index].type, [shape[d] for d in aligned_dims]
        )
        exprs = [exprs[dim] for dim in aligned_dims]
    results = tuple(expr for expr in exprs if expr is not None)
    if results == indexing_map.results or (
        local.op.name != "linalg.generic" and not _has_offset(access.indices)
    ):
        return op
    maps[operand_index] = AffineMapAttr(AffineMap(indexing_map.num_dims, 0, results))
    if not isinstance(op, linalg.ops.GenericOp):
        named_op, op = op, generalize_op(op)
        named_op.erase()
    op.indexing_maps = ArrayAttr(maps)
    return op


def _has_offset(indices: Sequence[DimIndexing]) -> bool:
    return any(isinstance(index, AffineIndex) and index.offset != 0 for index in indices)


def _replace_input_with_extract(
    local: LocalOp,
    op: LinalgStructuredOperation,
    operand_index: int,
    indexing_map: AffineMap,
    window: Box,
) -> None:
    """Read input `operand_index` with a `tensor.extract` in the body, not through its map."""
    block = op.body.block
    new_ops: list[Operation] = [linalg.ops.IndexOp(loop) for loop in range(indexing_map.num_dims)]

    def hoist_index(integer: Integer) -> Integer:
        return integer if are_static(integer) else make_symbol(local.builder.emit_index(integer))

    global_indices = [
        make_symbol(x.results[0]) + hoist_index(start)
        for x, (start, _) in zip(new_ops, local.loop_ranges)
    ]
    body_builder = IndexBuilder(new_ops.append)
    indices = [
        body_builder.emit_index(evaluate_affine_expr(expr, global_indices) - hoist_index(start))
        for expr, (start, _) in zip(indexing_map.results, window)
    ]
    extract = tensor.ExtractOp(op.operands[operand_index], indices, block.args[operand_index].type)
    block.args[operand_index].replace_all_uses_with(extract.result)
    Rewriter.insert_op([*new_ops, extract], InsertPoint.at_start(block))


def _rebase_extract(local: LocalOp, extract: tensor.ExtractOp, access_index: int) -> None:
    """
    Make the indices of `extract` local. A split lookup yields zero outside the device's shard.
    """
    layout, builder = local.operand_layouts[access_index], local.builder
    lookup_loops = range(local.op.get_num_loops(), len(local.split))  # pyright: ignore[reportAttributeAccessIssue]
    prologue = Block()
    is_in_shard: SSAValue | None = None
    for dim, (start, stop) in enumerate(local.compute_box(layout)):
        if layout.spans[dim] == REPLICATED:
            continue
        index, origin = extract.indices[dim], builder.emit_index(start)
        with ImplicitBuilder(prologue):
            extract.operands[1 + dim] = arith.SubiOp(index, origin).result
        if local.rule.nest.operands[access_index].indices[dim] in lookup_loops:
            size, extent = builder.emit_index(layout.shape[dim]), builder.emit_index(stop - start)
            with ImplicitBuilder(prologue):
                cf.AssertOp(arith.CmpiOp(index, size, "ult"), "index out of bounds")
                in_bounds = arith.CmpiOp(extract.indices[dim], extent, "ult").result
                is_in_shard = (
                    in_bounds
                    if is_in_shard is None
                    else arith.AndIOp(is_in_shard, in_bounds).result
                )
    for op in prologue.ops:
        op.location = extract.location
    Rewriter.inline_block(prologue, InsertPoint.before(extract))
    if is_in_shard is None:
        return
    element, then_block, else_block = extract.result.type, Block(), Block()
    with ImplicitBuilder(else_block):
        scf.YieldOp(build_constant(-0.0, element))
    guard = scf.IfOp(is_in_shard, [element], Region(then_block), Region(else_block))
    Rewriter.insert_op(guard, InsertPoint.before(extract))
    extract.result.replace_all_uses_with(guard.results[0])
    extract.detach()
    then_block.add_ops([extract, scf.YieldOp(extract.result)])
