"""Lowering of reductions along an axis, matrix products, softmax and attention."""

import math
import operator
import sys
from collections.abc import Callable
from functools import partial

from xdsl.dialects.arith import BitcastOp
from xdsl.dialects.builtin import FloatAttr, f32, f64, i1, i8, i64
from xdsl.dialects.math import RsqrtOp
from xdsl.ir import Attribute, Operation, SSAValue

from xdsl_shard.dialects.element_types import is_narrow_float_type
from xdsl_shard.errors import InputError
from xdsl_shard.transforms.to_linalg.scalars import (
    Scalar,
    emit_constant,
    get_bitwidth,
    get_value_range,
    is_float,
)
from xdsl_shard.transforms.to_linalg.tensors import (
    ZERO_INDEX,
    Lowering,
    convert_elements,
    emit_elementwise,
    emit_fill,
    emit_generic,
    emit_index_scalar,
    emit_loop_index,
    emit_sizes,
    get_integer_property,
    get_loop_dims,
    get_scalar_type,
    get_zero_point,
    should_ignore_nan,
    subtract_zero_point,
    unify_sizes,
)

ScalarCombiner = Callable[[Scalar, Scalar], Scalar]


def get_accumulator_type(scalar_type: Attribute) -> Attribute:
    """Return the type of a sum that is used further before it is rounded to `scalar_type`."""
    return f32 if is_narrow_float_type(scalar_type) else scalar_type


def _emit_reduction(
    source: SSAValue, axis: int, combine: ScalarCombiner, initial: float
) -> SSAValue:
    """Reduce `source` along `axis`, which the result keeps with size 1."""
    shape = emit_sizes(source)
    input_indices, output_indices = get_loop_dims(len(shape)), get_loop_dims(len(shape))
    shape[axis], output_indices[axis] = 1, ZERO_INDEX
    output = emit_fill(shape, emit_constant(initial, get_scalar_type(source)))
    return emit_generic(
        len(shape), [(source, input_indices)], [(output, output_indices)], combine, [axis]
    )[0]


def _lower_reduction(
    combine: ScalarCombiner, initial: float, op: Operation, source: SSAValue
) -> SSAValue:
    return _emit_reduction(source, get_integer_property(op, "axis"), combine, initial)


def get_min_max_combiner(op: Operation, is_max: bool) -> tuple[ScalarCombiner, float]:
    """Return the min or max combiner for the `nan_mode` of `op`, and its identity."""
    skip_nan = should_ignore_nan(op)
    low, high = (
        (math.nan, math.nan) if skip_nan else get_value_range(get_scalar_type(op.operands[0]))
    )
    return partial(Scalar.max if is_max else Scalar.min, skip_nan=skip_nan), low if is_max else high


def _compute_order_key(x: Scalar) -> Scalar:
    """Return an i64 in the order of the f64 `x`. Both zeros are equal, and NaN is the greatest."""
    bits, max_key = Scalar.from_op(BitcastOp(x.value, i64)), get_value_range(i64)[1]
    return bits.where(bits >= 0, -(bits & max_key)).where(x.equals(x), max_key)


def _lower_argmax(op: Operation, source: SSAValue) -> SSAValue:
    # With NaN-free keys the combiner is a simple maximum, so the axis can be sharded.
    if get_scalar_type(source) == i1:
        source = convert_elements(source, i8)
    elif should_ignore_nan(op):
        source = emit_elementwise(
            [source], get_scalar_type(source), lambda x: x.max(-math.inf, skip_nan=True)
        )
    elif get_scalar_type(source) == f64:
        source = emit_elementwise([source], i64, _compute_order_key)
    elif is_float(get_scalar_type(source)):
        max_finite = sys.float_info.max
        source = emit_elementwise(
            [source], f64, lambda x: x.to(f64).min(max_finite).min(math.inf, True)
        )

    def combine(x: Scalar, best: Scalar, best_index: Scalar) -> tuple[Scalar, Scalar]:
        index = emit_loop_index(axis).to(best_index.type)
        return x.max(best), index.where(x > best, best_index)

    axis, shape = get_integer_property(op, "axis"), emit_sizes(source)
    input_indices, output_indices = get_loop_dims(len(shape)), get_loop_dims(len(shape))
    del shape[axis], output_indices[axis]
    best = emit_fill(
        shape, emit_constant(get_value_range(get_scalar_type(source))[0], get_scalar_type(source))
    )
    best_index = emit_fill(shape, emit_constant(0, get_scalar_type(op.results[0])))
    outputs = [(best, output_indices), (best_index, output_indices)]
    return emit_generic(len(input_indices), [(source, input_indices)], outputs, combine, [axis])[1]


def create_multiply_add(a_zero: Scalar | None, b_zero: Scalar | None) -> Callable[..., Scalar]:
    def multiply_add(a: Scalar, b: Scalar, total: Scalar) -> Scalar:
        return total + subtract_zero_point(a, a_zero, total.type) * subtract_zero_point(
            b, b_zero, total.type
        )

    return multiply_add


def _emit_matmul(
    a: SSAValue,
    b: SSAValue,
    result_type: Attribute,
    zero_points: tuple[Scalar | None, Scalar | None] = (None, None),
    transposed: bool = False,
) -> SSAValue:
    """Emit `a @ b` over the last two dimensions, or `a @ b.T` if `transposed`."""
    order = slice(None, None, -1 if transposed else 1)
    *batch, rows, depth = emit_sizes(a)
    *other_batch, first, second = emit_sizes(b)
    other_depth, columns = (first, second)[order]
    unify_sizes(depth, other_depth)
    output = emit_fill(
        [*map(unify_sizes, batch, other_batch), rows, columns], emit_constant(0, result_type)
    )
    *outer, i, j, k = get_loop_dims(loop_count := len(batch) + 3)
    inputs = [(a, [*outer, i, k]), (b, [*outer, *(k, j)[order]])]
    return emit_generic(
        loop_count,
        inputs,
        [(output, [*outer, i, j])],
        create_multiply_add(*zero_points),
        [loop_count - 1],
    )[0]


def _lower_matmul(op: Operation, a: SSAValue, b: SSAValue, a_zero: SSAValue, b_zero: SSAValue):
    return _emit_matmul(
        a, b, get_scalar_type(op.results[0]), (get_zero_point(a_zero), get_zero_point(b_zero))
    )


def _emit_softmax_exponentials(
    source: SSAValue, axis: int, floor: float = -math.inf
) -> tuple[SSAValue, SSAValue]:
    """Return `exp(source - max(row maximum, floor))` and its sums along `axis`."""
    row_max = _emit_reduction(source, axis, Scalar.max, floor)
    accumulator_type = get_accumulator_type(get_scalar_type(source))
    exponentials = emit_elementwise(
        [source, row_max],
        accumulator_type,
        lambda x, shift: (x.to(accumulator_type) - shift.to(accumulator_type)).exp(),
    )
    return exponentials, _emit_reduction(exponentials, axis, operator.add, 0)


def _lower_softmax(op: Operation, source: SSAValue, output: SSAValue) -> SSAValue:
    if not op.results:
        raise InputError("only a softmax of tensors is supported")
    softmax_operands = _emit_softmax_exponentials(source, get_integer_property(op, "dimension"))
    result_type = get_scalar_type(source)
    return emit_elementwise(
        softmax_operands, result_type, lambda x, total: (x / total).to(result_type), output
    )


def _lower_attention(
    op: Operation, query: SSAValue, key: SSAValue, value: SSAValue, *rest: SSAValue
):
    *masks, output = rest
    accumulator_type = f64 if get_bitwidth(get_scalar_type(query)) > 32 else f32
    shape = emit_sizes(query)
    last_axis = len(shape) - 1
    if isinstance(scale_attribute := op.properties.get("scale"), FloatAttr):
        scale = emit_constant(scale_attribute.value.data, accumulator_type)
    else:
        scale = (
            emit_index_scalar(shape[last_axis]).to(i64).to(accumulator_type).apply_op(None, RsqrtOp)
        )

    def compute_score(x: Scalar, mask: Scalar | None = None) -> Scalar:
        x *= scale
        if mask is None:
            return x
        return x.where(mask, -math.inf) if mask.type == i1 else x + mask.to(accumulator_type)

    scores = emit_elementwise(
        [_emit_matmul(query, key, accumulator_type, transposed=True), *masks],
        accumulator_type,
        compute_score,
    )
    # With a finite floor, a fully masked row gives zeros, as in PyTorch.
    floor = -sys.float_info.max if accumulator_type == f64 else float.fromhex("-0x1.fffffep127")
    softmax_operands = _emit_softmax_exponentials(scores, last_axis, floor)
    weights = emit_elementwise(
        softmax_operands, accumulator_type, lambda x, total: x / total.where(total.not_equals(0), 1)
    )
    return convert_elements(_emit_matmul(weights, value, accumulator_type), get_scalar_type(output))


LOWERINGS: dict[str, Lowering] = {
    "linalg.softmax": _lower_softmax,
    "tm_tensor.attention": _lower_attention,
    "tosa.argmax": _lower_argmax,
    "tosa.matmul": _lower_matmul,
    "tosa.reduce_all": partial(_lower_reduction, operator.and_, -1),
    "tosa.reduce_any": partial(_lower_reduction, operator.or_, 0),
    "tosa.reduce_max": lambda op, source: _lower_reduction(
        *get_min_max_combiner(op, is_max=True), op, source
    ),
    "tosa.reduce_min": lambda op, source: _lower_reduction(
        *get_min_max_combiner(op, is_max=False), op, source
    ),
    "tosa.reduce_product": partial(_lower_reduction, operator.mul, 1),
    "tosa.reduce_sum": partial(_lower_reduction, operator.add, 0),
}
