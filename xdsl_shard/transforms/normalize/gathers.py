"""
Simplification of gathers whose indices are compile-time constants.

Exporters emit `x[arange(n)]`, a roll or a periodic boundary as a gather, which requires its source
to be replicated. Evaluating the indices shows whether they are affine or a few contiguous runs.
"""

from collections.abc import Sequence
from math import prod

import numpy as np
from xdsl.dialects import linalg, tensor
from xdsl.dialects.builtin import AffineMapAttr, ArrayAttr, ModuleOp, TensorType
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineMap
from xdsl.rewriter import InsertPoint, Rewriter

from xdsl_shard.dialects.element_types import get_static_shape
from xdsl_shard.dialects.index_builder import INDEX, IndexBuilder
from xdsl_shard.dialects.structured import build_generic, compute_loop_sizes
from xdsl_shard.errors import InputError, RunError
from xdsl_shard.layout.integers import make_symbol
from xdsl_shard.rules.global_sizes import GlobalSizes
from xdsl_shard.rules.indexing import evaluate_affine_expr, match_affine_expr, match_affine_value
from xdsl_shard.transforms.constant_evaluation import ConstantEvaluator, compute_backward_slice
from xdsl_shard.transforms.normalize.reshapes import copy_location

_MAX_INDEX_COUNT = 2**22
_MAX_RUN_COUNT = 17


def resolve_constant_indices(module: ModuleOp) -> None:
    evaluator = ConstantEvaluator()
    for op in [op for op in module.walk() if isinstance(op, LinalgStructuredOperation)]:
        extracts = [x for x in op.body.block.ops if isinstance(x, tensor.ExtractOp)]
        is_generic = isinstance(op, linalg.ops.GenericOp)
        if not op.results or not (extracts or (is_generic and _has_unsupported_map(op))):
            continue
        sizes = compute_loop_sizes(op, [get_static_shape(value.type) for value in op.operands])
        if None in sizes or 0 in sizes:
            continue
        sizes = [size or 0 for size in sizes]
        for extract in extracts:
            for dim in range(len(extract.indices)):
                _resolve_extract_index(op, extract, dim, sizes, evaluator)
        if is_generic:
            _resolve_indexing_maps(op, sizes)


def _has_unsupported_map(op: linalg.ops.GenericOp) -> bool:
    exprs = (expr for attribute in op.indexing_maps for expr in attribute.data.results)
    return any(not isinstance(e, AffineDimExpr) and match_affine_expr(e) is None for e in exprs)


def _resolve_indexing_maps(op: linalg.ops.GenericOp, sizes: Sequence[int]) -> None:
    maps = [attribute.data for attribute in op.indexing_maps]
    for operand_index in range(len(op.inputs)):
        exprs = list(maps[operand_index].results)
        for dim, expr in enumerate(exprs):
            if len(loops := expr.used_dims()) == 1 and match_affine_expr(expr) is None:
                (loop,) = loops
                if sizes[loop] > _MAX_INDEX_COUNT:
                    continue
                table = evaluate_affine_expr(expr, [np.arange(sizes[loop])] * len(sizes))
                if (
                    source := _gather_as_concat(op, op.operands[operand_index], dim, table)
                ) is not None:
                    op.operands[operand_index], exprs[dim] = source, AffineDimExpr(loop)
        maps[operand_index] = AffineMap(len(sizes), 0, tuple(exprs))
    op.indexing_maps = ArrayAttr(map(AffineMapAttr, maps))


def _resolve_extract_index(
    op: LinalgStructuredOperation,
    extract: tensor.ExtractOp,
    dim: int,
    sizes: Sequence[int],
    evaluator: ConstantEvaluator,
) -> None:
    index = extract.indices[dim]
    if (
        op.is_ancestor(extract.tensor.owner)
        or match_affine_value(index, op, GlobalSizes()) is not None
    ):
        return
    if (table := _evaluate_index_table(op, index, sizes, evaluator)) is None:
        return
    offset = int(table.flat[0])
    strides = {
        loop: int(table.take(1, loop).flat[0]) - offset
        for loop, n in enumerate(table.shape)
        if n > 1
    }
    loop_indices = np.indices(table.shape, sparse=True)
    if np.any(
        table != offset + sum(stride * loop_indices[loop] for loop, stride in strides.items())
    ):
        if len(strides) != 1:
            return
        if (source := _gather_as_concat(op, extract.tensor, dim, table.ravel())) is None:
            return
        extract.operands[0], offset, strides = source, 0, dict.fromkeys(strides, 1)
    index_ops = {loop: linalg.ops.IndexOp(loop) for loop, stride in strides.items() if stride}
    new_ops: list[Operation] = list(index_ops.values())
    expression = offset + sum(
        make_symbol(x.result) * strides[loop] for loop, x in index_ops.items()
    )
    extract.operands[1 + dim] = IndexBuilder(new_ops.append).emit_index(expression)
    Rewriter.insert_op(copy_location(new_ops, extract), InsertPoint.before(extract))


def _evaluate_index_table(
    op: LinalgStructuredOperation,
    index: SSAValue,
    sizes: Sequence[int],
    evaluator: ConstantEvaluator,
) -> np.ndarray | None:
    """
    Return the value of `index` in each iteration, or None if it is not constant. The array has size
    1 along the loops on which `index` does not depend.
    """
    block = op.body.block
    ops = compute_backward_slice(
        [index], lambda value: value.owner is not block and op.is_ancestor(value.owner)
    )
    used_values = dict.fromkeys(
        (index, *(value for x in ops for inner in x.walk() for value in inner.operands))
    )
    arguments = [argument for argument in block.args if argument in used_values]
    captured = [value for value in used_values if not op.is_ancestor(value.owner)]
    if any(argument.index >= len(op.inputs) for argument in arguments):
        return None
    inputs = [op.inputs[argument.index] for argument in arguments]
    if not evaluator.are_constant([*inputs, *captured]):
        return None
    maps = [op.get_indexing_maps().data[argument.index].data for argument in arguments]
    used_loops = {
        x.dim.value.data
        for slice_op in ops
        for x in slice_op.walk()
        if isinstance(x, linalg.ops.IndexOp)
    }
    used_loops = used_loops.union(*(indexing_map.used_dims() for indexing_map in maps))
    shape = [size if loop in used_loops else 1 for loop, size in enumerate(sizes)]
    if prod(shape) > _MAX_INDEX_COUNT:
        return None
    empty = tensor.EmptyOp((), TensorType(INDEX, shape))
    probe = build_generic(
        inputs, [empty.tensor], [*maps, AffineMap.identity(len(shape))], (), lambda *x: x[-1:]
    )
    body = probe.body.block
    mapping: dict[SSAValue, SSAValue] = dict(zip(arguments, body.args))
    assert body.last_op is not None
    body.insert_ops_before([x.clone(mapping) for x in ops], body.last_op)
    body.last_op.operands[0] = mapping.get(index, index)
    try:
        return np.asarray(evaluator.evaluate_values(probe.results)[0])
    except InputError, RunError:
        return None  # The program reports the error at run time.
    finally:
        probe.erase()


def _gather_as_concat(
    op: Operation, source: SSAValue, dim: int, table: np.ndarray
) -> SSAValue | None:
    """
    Emit the gather of `source` along `dim` at the indices in `table` as a concatenation of at most
    `_MAX_RUN_COUNT` slices. Return None if that is not possible.
    """
    shape = [size or 0 for size in get_static_shape(source.type)]
    runs = np.split(table, np.flatnonzero(np.diff(table) != 1)[:_MAX_RUN_COUNT] + 1)
    if len(runs) > _MAX_RUN_COUNT or 0 in shape or table.min() < 0 or table.max() >= shape[dim]:
        return None

    def replace_dim(values: Sequence[int], value: int) -> list[int]:
        return [*values[:dim], int(value), *values[dim + 1 :]]

    slices = [
        tensor.ExtractSliceOp.from_static_parameters(
            source, replace_dim([0] * len(shape), run[0]), replace_dim(shape, len(run))
        )
        for run in runs
    ]
    concat = tensor.ConcatOp(
        slices, dim, TensorType(slices[0].result.type.element_type, replace_dim(shape, len(table)))
    )
    Rewriter.insert_op(copy_location([*slices, concat], op), InsertPoint.before(op))
    return concat.result
