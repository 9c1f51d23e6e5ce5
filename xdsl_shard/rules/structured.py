"""The rule for all structured linalg ops, derived from their indexing maps and bodies."""

from collections.abc import Sequence
from dataclasses import replace

from xdsl.dialects import cf, linalg, scf, tensor
from xdsl.dialects.builtin import ComplexType, MemRefType, f32, i1
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.ir import Block
from xdsl.ir.affine import AffineDimExpr, AffineExpr
from xdsl.traits import is_side_effect_free

from xdsl_shard.dialects.element_types import is_narrow_float_type
from xdsl_shard.dialects.op_traits import Additive
from xdsl_shard.layout.integers import Integer, are_static
from xdsl_shard.layout.loop_nest import AffineIndex, DimIndexing, LoopNest, TensorAccess
from xdsl_shard.rules.combiners import OR, PRODUCT, SUM, Combiner, match_combiner
from xdsl_shard.rules.elementwise import is_speculatable_arithmetic
from xdsl_shard.rules.global_sizes import GlobalSizes
from xdsl_shard.rules.indexing import match_affine_expr, match_affine_value
from xdsl_shard.rules.localize_structured import localize_structured_op
from xdsl_shard.rules.registry import get_captured_tensor_uses, register_rule
from xdsl_shard.rules.rule import Materialization, Rule, TensorUse, get_tensor_uses, is_tensor
from xdsl_shard.rules.runtime_checks import build_window_bounds_checks

_LINALG_BODY_OPS = (linalg.ops.IndexOp, linalg.ops.YieldOp)
_SPLITTABLE_BODY_OPS = (*_LINALG_BODY_OPS, cf.AssertOp, scf.IfOp, scf.YieldOp)


def _convert_to_index(expr: AffineExpr, size: Integer) -> DimIndexing:
    if isinstance(expr, AffineDimExpr):
        return expr.position
    affine = match_affine_expr(expr)
    return None if size == 1 and affine == AffineIndex() else affine


def _infer_loop_sizes(
    exprs: Sequence[Sequence[AffineExpr]], shapes: Sequence[Sequence[Integer]], loop_count: int
) -> list[Integer]:
    """
    Return the size of each loop, static if possible, or None if it indexes no dimension directly.
    """
    loops: list[Integer] = [None] * loop_count
    for results, shape in zip(exprs, shapes):
        for expr, size in zip(results, shape):
            if isinstance(expr, AffineDimExpr):
                current_size = loops[expr.position]
                if current_size is None or (are_static(size) and not are_static(current_size)):
                    loops[expr.position] = size
    return loops


def _build_captured_access(
    op: LinalgStructuredOperation,
    operand: TensorUse,
    loop_sizes: Sequence[Integer],
    sizes: GlobalSizes,
) -> TensorAccess:
    shape = sizes.get_shape(operand.value)
    indices: list[DimIndexing] = [None] * len(shape)
    if isinstance(operand.user, tensor.ExtractOp):
        for dim, value in enumerate(operand.user.indices):
            indices[dim] = affine = match_affine_value(value, op, sizes)
            match affine:
                case AffineIndex(((loop, 1),), 0, 1) if loop_sizes[loop] == shape[dim]:
                    indices[dim] = loop
                case _:
                    pass
    return sizes.build_access(operand.value, indices, is_clipped=True)


def _is_table_lookup(body: Block, captured: Sequence[TensorUse]) -> bool:
    """
    Return True if `body` only yields a table element, which the device that stores it can supply.
    """
    if len(captured) != 1 or not isinstance(extract := captured[0].user, tensor.ExtractOp):
        return False
    terminator = body.last_op
    assert terminator is not None
    is_yielded = tuple(terminator.operands) == (extract.result,) and extract.result.has_one_use()
    return is_yielded and not isinstance(extract.result.type, ComplexType)


@register_rule(LinalgStructuredOperation)
def build_structured_rule(op: LinalgStructuredOperation, sizes: GlobalSizes) -> Rule | None:
    if any(isinstance(value.type, MemRefType) for value in op.operands):
        return None
    maps = [attribute.data for attribute in op.get_indexing_maps()]
    exprs = [indexing_map.results for indexing_map in maps]
    shapes = [sizes.get_shape(value) for value in op.operands]
    loop_sizes = _infer_loop_sizes(exprs, shapes, maps[0].num_dims)
    if None in loop_sizes:
        return None
    body, input_count = op.body.block, len(op.inputs)
    body_ops = list(op.body.walk())
    terminator = body_ops[-1]

    operands, accesses = list(get_tensor_uses(op)), []
    pinned: set[int] = set()
    for _, operand_index in operands:
        indices = [
            _convert_to_index(expr, size)
            for expr, size in zip(exprs[operand_index], shapes[operand_index])
        ]
        is_read = body.args[operand_index].first_use is not None
        if operand_index >= input_count:
            for dim, (index, expr) in enumerate(zip(tuple(indices), exprs[operand_index])):
                if not isinstance(index, int) or indices.count(index) > 1 or index in pinned:
                    indices[dim] = None
                    pinned |= expr.used_dims()
            # Destination elements that are not overwritten reach the result, so they count as read.
            is_partly_written = any(
                i is None and n != 1 for i, n in zip(indices, shapes[operand_index])
            )
            may_be_empty = any(
                not (are_static(n) and n) for i, n in enumerate(loop_sizes) if i not in indices
            )
            is_read = is_read or is_partly_written or may_be_empty
        accesses.append(sizes.build_access(op.operands[operand_index], indices, is_read=is_read))

    output_indices = range(len(accesses) - len(op.outputs), len(accesses))
    for value, i in zip(op.results, output_indices):
        # A dimension that no loop spans takes its size from the destination.
        dims = zip(accesses[i].indices, accesses[i].shape)
        shape = [loop_sizes[index] if isinstance(index, int) else size for index, size in dims]
        sizes.shapes.setdefault(value, sizes.refine_shape(value, shape))
    results = [
        sizes.build_access(r, accesses[i].indices) for r, i in zip(op.results, output_indices)
    ]
    combiners: list[Combiner | None] = []
    sequential_loops: set[int] = set()
    for result, accumulator, yielded in zip(results, body.args[input_count:], terminator.operands):
        reduced = set(range(len(loop_sizes))) - result.loops
        combiners.append(match_combiner(accumulator, yielded) if reduced else None)
        if combiners[-1] is None:
            sequential_loops |= reduced
    pinned |= sequential_loops
    for index, (result, combiner) in enumerate(zip(op.results, combiners)):
        if combiner in (SUM, PRODUCT) and is_narrow_float_type(result.type):
            results[index] = replace(results[index], accumulator_itemsize=f32.size)

    captured = get_captured_tensor_uses(op) if any(x.operands for x in body_ops[:-1]) else []
    operands += captured
    accesses += [_build_captured_access(op, operand, loop_sizes, sizes) for operand in captured]
    if not all(
        is_speculatable_arithmetic(x)
        or isinstance(x, _SPLITTABLE_BODY_OPS)
        or is_side_effect_free(x)
        for x in body_ops
    ):
        pinned = set(range(len(loop_sizes)))
    init_operand_indices: Sequence[int | None] = output_indices
    if not pinned and _is_table_lookup(body, captured) and len(results[0].loops) == len(loop_sizes):
        # Model the lookup as a reduction over the table, to which one device contributes.
        table, indices = accesses[-1], list(accesses[-1].indices)
        for dim in (dim for dim, index in enumerate(table.indices) if index is None):
            indices[dim] = len(loop_sizes)
            loop_sizes.append(table.shape[dim])
        accesses[-1] = replace(table, indices=tuple(indices))
        combiners, init_operand_indices = [OR if terminator.operands[0].type == i1 else SUM], [None]

    nest = LoopNest(tuple(loop_sizes), tuple(accesses), tuple(results), frozenset(pinned))
    is_aligned = not (nest.reduction_loops or nest.affine_loops or captured)
    is_pointwise = is_aligned and all(map(is_speculatable_arithmetic, body_ops[:-1]))
    tensor_arguments = [
        argument for argument, value in zip(body.args, op.inputs) if is_tensor(value)
    ]
    additive_values = [
        *tensor_arguments,
        *(x.results[0] for x in body_ops if Additive.applies_to(x)),
    ]
    reads_nothing = not any(access.is_read for access in accesses)
    is_cheap = len(op.results) == 1 and all(
        is_speculatable_arithmetic(x) or isinstance(x, _LINALG_BODY_OPS) for x in body_ops
    )
    return Rule(
        nest,
        tuple(operands),
        localize_structured_op,
        Materialization.PER_USE
        if reads_nothing and is_cheap and not pinned
        else Materialization.ONCE,
        tuple(combiners),
        tuple(init_operand_indices),
        is_additive=is_pointwise
        and len(op.results) == 1
        and len(additive_values) == len(tensor_arguments) + len(body_ops) - 1
        and all(value in additive_values for x in body_ops for value in x.operands),
        is_pointwise=is_pointwise,
        runtime_checks=build_window_bounds_checks(nest),
    )
