"""Lowering of TOSA's elementwise ops, each to one `linalg.generic`."""

import operator
from collections.abc import Callable
from functools import partial

from xdsl.dialects import arith, math
from xdsl.dialects.builtin import i8, i32, i64
from xdsl.ir import Attribute, Operation, SSAValue

from xdsl_shard.transforms.to_linalg.broadcasting import broadcast_dynamic_sizes
from xdsl_shard.transforms.to_linalg.scalars import (
    Scalar,
    emit_constant,
    get_splat_value,
    get_value_range,
    is_float,
    is_unsigned,
)
from xdsl_shard.transforms.to_linalg.tensors import (
    Lowering,
    emit_elementwise,
    emit_extract,
    extract_single_element,
    get_integer_property,
    get_scalar_type,
    get_string_property,
    get_zero_point,
    should_ignore_nan,
    subtract_zero_point,
)

_MAX_UNROLLED_EXPONENT = 8


def _emit_power(base: Scalar, exponent: Scalar) -> Scalar:
    number = get_splat_value(exponent.value)
    if number is not None and abs(number) <= _MAX_UNROLLED_EXPONENT and number == int(number):
        return base.apply_op(None, math.FPowIOp, emit_constant(number, i64))
    return base.apply_op(None, math.PowFOp, exponent)


def _wrap_float_op(build: Callable[..., Operation]) -> Callable[[Scalar], Scalar]:
    return lambda x: x.apply_op(None, build)


_SCALAR_FUNCTIONS: dict[str, Callable[..., Scalar]] = {
    "abs": lambda x: x.apply_op(math.AbsIOp, math.AbsFOp),
    "add": operator.add,
    "bitwise_and": operator.and_,
    "bitwise_not": lambda x: x ^ -1,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "ceil": _wrap_float_op(math.CeilOp),
    "clz": lambda x: x.apply_op(math.CountLeadingZerosOp, None),
    "cos": _wrap_float_op(math.CosOp),
    "equal": Scalar.equals,
    "erf": _wrap_float_op(math.ErfOp),
    "exp": Scalar.exp,
    "floor": _wrap_float_op(math.FloorOp),
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "intdiv": operator.truediv,
    "log": _wrap_float_op(math.LogOp),
    "logical_and": operator.and_,
    "logical_left_shift": operator.lshift,
    "logical_not": lambda x: x ^ -1,
    "logical_or": operator.or_,
    "logical_right_shift": lambda x, y: x.apply_op(arith.ShRUIOp, None, y),
    "logical_xor": operator.xor,
    "pow": _emit_power,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": _wrap_float_op(math.RsqrtOp),
    "select": lambda condition, x, y: x.where(condition, y),
    "sigmoid": lambda x: 1 / ((-x).exp() + 1),
    "sin": _wrap_float_op(math.SinOp),
    "sub": operator.sub,
    "tanh": _wrap_float_op(math.TanhOp),
}


def _lower_elementwise(body: Callable[..., Scalar], op: Operation, *operands: SSAValue) -> SSAValue:
    return emit_elementwise(broadcast_dynamic_sizes(operands), get_scalar_type(op.results[0]), body)


def _lower_cast(op: Operation, source: SSAValue) -> SSAValue:
    return _lower_elementwise(lambda x: x.to(get_scalar_type(op.results[0])), op, source)


def _lower_min_max(
    combine: Callable[..., Scalar], op: Operation, a: SSAValue, b: SSAValue
) -> SSAValue:
    return _lower_elementwise(lambda x, y: combine(x, y, should_ignore_nan(op)), op, a, b)


def _lower_clamp(op: Operation, source: SSAValue) -> SSAValue:
    low, high = get_integer_property(op, "min_val"), get_integer_property(op, "max_val")
    return _lower_elementwise(lambda x: x.clamp(low, high, should_ignore_nan(op)), op, source)


def saturate_to_type(x: Scalar, zero_point: Scalar | None, result_type: Attribute) -> Scalar:
    """Add `zero_point` to the wide integer `x` and clamp it to `result_type`."""
    return (
        (x if zero_point is None else x + zero_point.to(x.type))
        .clamp(*get_value_range(result_type))
        .to(result_type)
    )


def apply_scale(x: Scalar, multiplier: Scalar, shift: Scalar, double_round: bool = False) -> Scalar:
    """Return `x * multiplier / 2**shift` as an i64, rounding half up."""
    x, shift = x.to(i64), shift.to(i64)
    half = (x.coerce_operand(1) << shift) >> 1
    if double_round:
        half += x.coerce_operand(1 << 30).where(x >= 0, -1 << 30).where(shift > 31, 0)
    return (x * multiplier.to(i64) + half) >> shift


def _lower_negate(
    op: Operation, source: SSAValue, source_zero: SSAValue, zero: SSAValue
) -> SSAValue:
    result_type = get_scalar_type(source)
    if is_float(result_type):
        return _lower_elementwise(lambda x: -x, op, source)
    input_zero, output_zero = get_zero_point(source_zero), get_zero_point(zero)
    return _lower_elementwise(
        lambda x: saturate_to_type(
            -subtract_zero_point(x, input_zero, i64), output_zero, result_type
        ),
        op,
        source,
    )


def _lower_multiply(op: Operation, a: SSAValue, b: SSAValue, shift: SSAValue) -> SSAValue:
    result_type = get_scalar_type(op.results[0])
    if is_float(result_type) or get_splat_value(shift) == 0:
        return _lower_elementwise(lambda x, y: x.to(result_type) * y.to(result_type), op, a, b)
    bits = extract_single_element(shift)
    return _lower_elementwise(lambda x, y: apply_scale(x, y, bits).to(result_type), op, a, b)


def _lower_shift_right(op: Operation, a: SSAValue, b: SSAValue) -> SSAValue:
    def shift_with_rounding(x: Scalar, bits: Scalar) -> Scalar:
        rounding_bit = (x >> (bits - 1).max(0)) & 1
        return (x >> bits) + rounding_bit.where(bits > 0, 0)

    return _lower_elementwise(
        shift_with_rounding if get_integer_property(op, "round") else operator.rshift, op, a, b
    )


def _lower_table(op: Operation, source: SSAValue, table: SSAValue) -> SSAValue:
    def look_up(x: Scalar) -> Scalar:
        return emit_extract(table, x.to(i32) + 128)

    def interpolate(x: Scalar) -> Scalar:
        position = x.to(i32) + 32768
        row = position >> 7
        base, next_entry = emit_extract(table, row).to(i32), emit_extract(table, row + 1).to(i32)
        return (base << 7) + (next_entry - base) * (position & 127)

    return _lower_elementwise(look_up if get_scalar_type(source) == i8 else interpolate, op, source)


def _lower_rescale(op: Operation, source: SSAValue, *parameters: SSAValue) -> SSAValue:
    result_type = get_scalar_type(op.results[0])
    from_unsigned = bool(get_integer_property(op, "input_unsigned"))
    to_unsigned = bool(get_integer_property(op, "output_unsigned")) or is_unsigned(result_type)
    input_zero = extract_single_element(parameters[2]).to(i64, from_unsigned)
    output_zero = extract_single_element(parameters[3]).to(i64, to_unsigned)
    min_value, max_value = get_value_range(result_type)
    bounds = (0, max_value - min_value) if to_unsigned else (min_value, max_value)
    double_round = get_string_property(op, "rounding_mode") == "DOUBLE_ROUND"

    def rescale(x: Scalar, multiplier: Scalar, shift: Scalar) -> Scalar:
        wide = apply_scale(x.to(i64, from_unsigned) - input_zero, multiplier, shift, double_round)
        return (wide + output_zero).clamp(*bounds).to(result_type)

    if get_integer_property(op, "per_channel"):
        return _lower_elementwise(rescale, op, source, *parameters[:2])
    scale = [extract_single_element(parameter) for parameter in parameters[:2]]
    return _lower_elementwise(lambda x: rescale(x, *scale), op, source)


LOWERINGS: dict[str, Lowering] = {
    **{
        f"tosa.{name}": partial(_lower_elementwise, body)
        for name, body in _SCALAR_FUNCTIONS.items()
    },
    "tosa.arithmetic_right_shift": _lower_shift_right,
    "tosa.cast": _lower_cast,
    "tosa.clamp": _lower_clamp,
    "tosa.maximum": partial(_lower_min_max, Scalar.max),
    "tosa.minimum": partial(_lower_min_max, Scalar.min),
    "tosa.mul": _lower_multiply,
    "tosa.negate": _lower_negate,
    "tosa.rescale": _lower_rescale,
    "tosa.table": _lower_table,
}
