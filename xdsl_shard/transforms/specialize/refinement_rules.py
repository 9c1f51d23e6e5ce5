"""Rules that refine an op without control flow from its operand shapes and constant sizes."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, cast

from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX, DenseArrayBase, TensorType, i32, i64
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import AffineDimExpr

from xdsl_shard.analysis.shapes import infer_result_shapes
from xdsl_shard.dialects import shard
from xdsl_shard.dialects.constants import to_constant_array
from xdsl_shard.dialects.index_builder import fill_dynamic_entries, to_integer
from xdsl_shard.dialects.op_traits import Elementwise
from xdsl_shard.dialects.patches.tensor import find_dropped_dims
from xdsl_shard.dialects.structured import compute_loop_sizes
from xdsl_shard.layout.integers import are_static
from xdsl_shard.transforms.specialize.type_refinement import (
    Shape,
    cast_operand,
    encode_shape,
    get_tensor_shape,
    refine_value,
    strip_operand_casts,
    unify_shapes,
)

_MixedIndices = list[int | SSAValue]
"""Sizes or offsets, each either static or an SSA value."""


def _fold_mixed_indices(static: Iterable[int], dynamic: Iterable[SSAValue]) -> _MixedIndices:
    """Merge `static` and `dynamic` into one list, folding constant operands to integers."""
    entries = fill_dynamic_entries(static, dynamic)
    return [
        n if isinstance(n, int) or not are_static(to_integer(n)) else to_integer(n) for n in entries
    ]


def _to_static_shape(entries: _MixedIndices) -> Shape:
    return tuple(n if isinstance(n, int) else None for n in entries)


def _apply_static_sizes(entries: _MixedIndices, shape: Sequence[int | None]) -> _MixedIndices:
    return [
        old if n is None else n
        for old, n in zip(entries, unify_shapes(_to_static_shape(entries), shape))
    ]


def _set_mixed_indices(op: Operation, leading_count: int, **lists: _MixedIndices) -> None:
    """Set each property in `lists`, and its dynamic operands after the first `leading_count`."""
    dynamic = [[n for n in entries if not isinstance(n, int)] for entries in lists.values()]
    op.set_operands([*op.operands[:leading_count], *(n for values in dynamic for n in values)])
    for key, entries in lists.items():
        op.properties[key] = DenseArrayBase.from_list(i64, encode_shape(_to_static_shape(entries)))
    if "operandSegmentSizes" in op.properties:
        counts = [*[1] * leading_count, *map(len, dynamic)]
        op.properties["operandSegmentSizes"] = DenseArrayBase.from_list(i32, counts)


def _combine_sizes(combine: Callable[[list[int]], int], sizes: Sequence[int | None]) -> int | None:
    return None if None in sizes else combine(cast(list[int], sizes))


def _get_reassociation(op: tensor.CollapseShapeOp | tensor.ExpandShapeOp) -> list[list[int]]:
    return [[axis.value.data for axis in group] for group in op.reassociation]


def _infer_shapes(op: Operation) -> list[Shape]:
    """Return the result shapes. A dynamic size is passed as NaN, so that it propagates."""
    shapes = infer_result_shapes(
        op,
        lambda value: tuple(math.nan if n is None else n for n in get_tensor_shape(value)),
        lambda value: n if are_static(n := to_integer(value)) else math.nan,
    )
    return [tuple(None if math.isnan(n) else n for n in shape) for shape in shapes or ()]


def _refine_results(op: Operation) -> None:
    for result, shape in zip(op.results, _infer_shapes(op)):
        refine_value(result, shape)


def _refine_cast(op: tensor.CastOp) -> None:
    if op.source.type == op.dest.type:
        op.dest.replace_all_uses_with(op.source)
    elif all(isinstance(value.type, TensorType) for value in (op.source, op.dest)):
        shape = unify_shapes(get_tensor_shape(op.source), get_tensor_shape(op.dest))
        if shape != get_tensor_shape(op.source):
            refine_value(op.dest, shape)


def _refine_allocation(op: tensor.EmptyOp | tensor.SplatOp) -> None:
    leading_count = 1 if isinstance(op, tensor.SplatOp) else 0
    sizes = _fold_mixed_indices(
        encode_shape(get_tensor_shape(op.results[0])), op.operands[leading_count:]
    )
    op.set_operands([*op.operands[:leading_count], *(n for n in sizes if not isinstance(n, int))])
    refine_value(op.results[0], _to_static_shape(sizes))


def _refine_slice_indices(
    op: tensor.ExtractSliceOp | tensor.InsertSliceOp, slice_value: SSAValue, old_shape: Shape
) -> Shape:
    """Fold the offsets, sizes and strides of `op`, and return the new shape of `slice_value`."""
    static = op.static_sizes.get_values()
    dropped = find_dropped_dims(static, encode_shape(old_shape)) or ()
    kept = [axis for axis in range(len(static)) if axis not in dropped]
    sizes = _fold_mixed_indices(static, op.sizes)
    for axis, size in zip(
        kept, _apply_static_sizes([sizes[axis] for axis in kept], get_tensor_shape(slice_value))
    ):
        sizes[axis] = size
    _set_mixed_indices(
        op,
        1 if isinstance(op, tensor.ExtractSliceOp) else 2,
        static_offsets=_fold_mixed_indices(op.static_offsets.get_values(), op.offsets),
        static_sizes=sizes,
        static_strides=_fold_mixed_indices(op.static_strides.get_values(), op.strides),
    )
    return _to_static_shape([sizes[axis] for axis in kept])


def _refine_extract_slice(op: tensor.ExtractSliceOp) -> None:
    refine_value(op.result, _refine_slice_indices(op, op.result, get_tensor_shape(op.result)))


def _refine_insert_slice(op: tensor.InsertSliceOp, old_shape: Shape) -> None:
    cast_operand(op, 0, _refine_slice_indices(op, op.source, old_shape))
    _refine_results(op)


def _refine_pad(op: tensor.PadOp) -> None:
    low = _fold_mixed_indices(op.static_low.get_values(), op.low)
    high = _fold_mixed_indices(op.static_high.get_values(), op.high)
    _set_mixed_indices(op, 1, static_low=low, static_high=high)
    _refine_results(op)


def _refine_expand_shape(op: tensor.ExpandShapeOp) -> None:
    sizes = _fold_mixed_indices(op.static_output_shape.get_values(), op.dynamic_output_shape)
    for group, source_size in zip(_get_reassociation(op), get_tensor_shape(op.src)):
        _infer_missing_size(sizes, group, source_size)
    shape = _to_static_shape(sizes)
    source = tuple(
        _combine_sizes(math.prod, [shape[i] for i in group]) for group in _get_reassociation(op)
    )
    unify_shapes(source, get_tensor_shape(op.src))
    _set_mixed_indices(op, 1, static_output_shape=sizes)
    cast_operand(op, 0, source)
    refine_value(op.result, shape)


def _infer_missing_size(sizes: _MixedIndices, axes: Sequence[int], product: int | None) -> None:
    """If exactly one of `axes` is dynamic in `sizes`, compute it from their `product`."""
    dynamic_axes = [axis for axis in axes if not isinstance(sizes[axis], int)]
    static_product = math.prod(n for axis in axes if isinstance(n := sizes[axis], int))
    if product is not None and len(dynamic_axes) == 1 and static_product:
        sizes[dynamic_axes[0]] = product // static_product


def _refine_reshape(op: tensor.ReshapeOp) -> None:
    match op.shape.owner:
        case tensor.FromElementsOp(elements=elements):
            refine_value(
                op.result,
                _to_static_shape(_fold_mixed_indices([DYNAMIC_INDEX] * len(elements), elements)),
            )
        case arith.ConstantOp(value=value):
            refine_value(op.result, to_constant_array(value).tolist())


def _refine_concat(op: tensor.ConcatOp) -> None:
    axis, shapes = op.dim.value.data, [get_tensor_shape(operand) for operand in op.inputs]
    common_shape = unify_shapes(*((*shape[:axis], None, *shape[axis + 1 :]) for shape in shapes))
    refine_value(op.result, unify_shapes(common_shape, *_infer_shapes(op)))


def _refine_elementwise(op: Operation) -> None:
    tensors = [(i, x) for i, x in enumerate(op.operands) if isinstance(x.type, TensorType)]
    shape = unify_shapes(*(get_tensor_shape(x) for _, x in tensors))
    for operand_index, _ in tensors:
        cast_operand(op, operand_index, shape)
    for result in op.results if tensors else ():
        refine_value(result, shape)


def _refine_structured(op: LinalgStructuredOperation) -> None:
    if not op.results:
        return
    sizes = compute_loop_sizes(op, [get_tensor_shape(operand) for operand in op.operands])
    for operand_index, indexing_map in list(enumerate(op.get_indexing_maps()))[len(op.inputs) :]:
        shape = [
            sizes[index.position] if isinstance(index, AffineDimExpr) else None
            for index in indexing_map.data.results
        ]
        cast_operand(
            op, operand_index, unify_shapes(shape, get_tensor_shape(op.operands[operand_index]))
        )
    _refine_results(op)


def _accept_any_shape(op: Operation) -> None:
    pass


_REFINEMENT_RULES: dict[type[Operation], Callable[[Any], None]] = {
    tensor.CastOp: _refine_cast,
    tensor.ConcatOp: _refine_concat,
    tensor.EmptyOp: _refine_allocation,
    tensor.ExpandShapeOp: _refine_expand_shape,
    tensor.ExtractSliceOp: _refine_extract_slice,
    tensor.PadOp: _refine_pad,
    tensor.ReshapeOp: _refine_reshape,
    tensor.SplatOp: _refine_allocation,
    **dict.fromkeys((shard.ShardOp, tensor.CollapseShapeOp, tensor.InsertOp), _refine_results),
    **dict.fromkeys((tensor.DimOp, tensor.ExtractOp, shard.GetShardingOp), _accept_any_shape),
}


def refine_op(op: Operation) -> None:
    """Refine the types of `op` if it has a rule. Raise `VerifyException` if sizes conflict."""
    if isinstance(op, tensor.InsertSliceOp):
        rule = partial(_refine_insert_slice, old_shape=get_tensor_shape(op.source))
    elif isinstance(op, LinalgStructuredOperation):
        rule = _refine_structured
    elif Elementwise.applies_to(op):
        rule = _refine_elementwise
    elif op.dialect_name() == "tm_tensor" and op.results:
        rule = _refine_results
    elif (rule := _REFINEMENT_RULES.get(type(op))) is None:
        return
    strip_operand_casts(op)
    rule(cast(Any, op))
    op.verify(verify_nested_ops=False)
