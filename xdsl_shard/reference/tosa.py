"""
TOSA on NumPy arrays, following its specification. The lowering to linalg is checked against it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from types import SimpleNamespace
from typing import cast

import numpy as np
from xdsl.dialects import tosa
from xdsl.dialects.builtin import DenseArrayBase, FloatAttr, IntegerAttr, IntegerType
from xdsl.dialects.utils import EnumAttribute
from xdsl.interpreter import (
    Interpreter,
    InterpreterFunctions,
    PythonValues,
    ReturnedValues,
    impl,
    impl_terminator,
    register_impls,
)
from xdsl.ir import Attribute, Operation
from xdsl.utils.exceptions import VerifyException

from xdsl_shard.dialects.constants import to_constant_array
from xdsl_shard.dialects.element_types import get_numpy_dtype
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.dialects.tosa import DIALECT, verify_boolean_result
from xdsl_shard.errors import InputError, RunError
from xdsl_shard.reference.accumulation import reduce_axis
from xdsl_shard.reference.scalars import compute_real_power

Array = np.ndarray

TosaProperties = SimpleNamespace
"""An op's properties as Python values, and the `dtype` of its result."""


def _is_integer(x: Array | np.dtype) -> bool:
    return np.result_type(x).kind in "iub"


def _widen_to_64_bits(x: Array, zero_point: Array | None = None) -> Array:
    """Widen `x` to 64 bits. If it is an integer, also subtract `zero_point`."""
    if not _is_integer(x):
        return x.astype(np.float64)
    return x.astype(np.int64) - (0 if zero_point is None else zero_point.item())


def _to_unsigned(x: Array) -> Array:
    return x.astype(f"u{x.itemsize}")


def _saturate_to_dtype(x: Array, dtype: np.dtype) -> Array:
    return np.clip(x, np.iinfo(dtype).min, np.iinfo(dtype).max)


def _apply_scale(x: Array, multiplier: Array, shift: Array, round_twice: bool = False) -> Array:
    rounding_offset = (1 << shift) >> 1
    if round_twice:
        rounding_offset = rounding_offset + (shift > 31) * np.where(x >= 0, 1 << 30, -1 << 30)
    return (x * multiplier + rounding_offset) >> shift


def _get_maximum_ufunc(op: TosaProperties) -> np.ufunc:
    return np.fmax if op.nan_mode == "IGNORE" else np.maximum


def _get_minimum_ufunc(op: TosaProperties) -> np.ufunc:
    return np.fmin if op.nan_mode == "IGNORE" else np.minimum


def _divide_toward_zero(a: Array, b: Array) -> Array:
    if not b.all():
        raise ValueError("division by zero")
    return (a - np.fmod(a, b)) // b


def _count_leading_zeros(x: Array) -> Array:
    return np.vectorize(lambda n: 8 * x.itemsize - int(n).bit_length(), [int])(_to_unsigned(x))


def _run_cast(op: TosaProperties, x: Array) -> Array:
    if _is_integer(x) or op.dtype.kind not in "iu":
        return x
    rounded, limits = np.rint(_widen_to_64_bits(x)), np.iinfo(op.dtype)
    clamped = np.fmax(rounded, limits.min).astype(op.dtype)
    return np.where(rounded >= limits.max, limits.max, clamped)


def _run_negate(
    op: TosaProperties, x: Array, input_zero_point: Array, output_zero_point: Array
) -> Array:
    return (
        _saturate_to_dtype(
            output_zero_point.item() - _widen_to_64_bits(x, input_zero_point), op.dtype
        )
        if _is_integer(x)
        else -x
    )


def _run_mul(op: TosaProperties, a: Array, b: Array, shift: Array) -> Array:
    return (
        _apply_scale(_widen_to_64_bits(a), _widen_to_64_bits(b), shift.item())
        if _is_integer(a)
        else a * b
    )


def _run_arithmetic_right_shift(op: TosaProperties, x: Array, bits: Array) -> Array:
    return (x >> bits) + (bool(op.round) & (bits > 0) & (x >> np.maximum(bits - 1, 0)) & 1)


def _run_table(op: TosaProperties, x: Array, table: Array) -> Array:
    if x.dtype == np.int8:
        return table[_widen_to_64_bits(x) + 128]
    row, fraction = np.divmod(_widen_to_64_bits(x) + 32768, 128)
    return (
        _widen_to_64_bits(table)[row] * (128 - fraction)
        + _widen_to_64_bits(table)[row + 1] * fraction
    )


def _run_rescale(
    op: TosaProperties,
    x: Array,
    multiplier: Array,
    shift: Array,
    input_zero_point: Array,
    output_zero_point: Array,
):
    dtype = op.dtype
    if op.input_unsigned:
        x, input_zero_point = _to_unsigned(x), _to_unsigned(input_zero_point)
    if op.output_unsigned:
        output_zero_point, dtype = _to_unsigned(output_zero_point), np.dtype(f"u{dtype.itemsize}")
    round_twice = op.rounding_mode == "DOUBLE_ROUND"
    scaled = _apply_scale(
        _widen_to_64_bits(x, input_zero_point),
        _widen_to_64_bits(multiplier),
        _widen_to_64_bits(shift),
        round_twice,
    )
    return _saturate_to_dtype(scaled + output_zero_point.item(), dtype).reshape(x.shape)


def _run_reduce(combine: np.ufunc, op: TosaProperties, x: Array) -> Array:
    return reduce_axis(combine, _widen_to_64_bits(x), op.axis)


def _run_argmax(op: TosaProperties, x: Array) -> Array:
    x = _widen_to_64_bits(x)
    if op.nan_mode == "IGNORE" and not _is_integer(x):
        x = np.fmax(x, -np.inf)
    return np.asarray(x.argmax(op.axis))


def _iterate_taps(
    op: TosaProperties, image: Array, kernel: Sequence[int], fill: float = 0
) -> Iterator[Array]:
    """
    Yield a strided view of the padded `image` for each offset in `kernel`, in row-major order.
    """
    pairs = zip(op.pad[::2], op.pad[1::2])
    image = np.pad(image, [(0, 0), *pairs, (0, 0)], constant_values=fill)
    dilation = getattr(op, "dilation", [1] * len(kernel))
    for tap in np.ndindex(*kernel):
        fields = zip(image.shape[1:], tap, kernel, dilation, op.stride)
        yield image[:, *(slice(t * d, n - (k - 1 - t) * d, s) for n, t, k, d, s in fields)]


def _run_convolution(
    op: TosaProperties, image: Array, weights: Array, bias: Array, *zero_points: Array
) -> Array:
    image, weights = map(_widen_to_64_bits, (image, weights), zero_points)
    kernel = weights.shape[1:-1]
    taps = zip(_iterate_taps(op, image, kernel), np.ndindex(*kernel))
    return sum(tap_values @ weights[:, *tap].T for tap_values, tap in taps) + _widen_to_64_bits(
        bias
    )


def _run_depthwise_convolution(
    op: TosaProperties, image: Array, weights: Array, bias: Array, *zero_points: Array
) -> Array:
    image, weights = map(_widen_to_64_bits, (image, weights), zero_points)
    kernel, multiplier = weights.shape[:2], weights.shape[3]
    taps = zip(_iterate_taps(op, image.repeat(multiplier, -1), kernel), np.ndindex(*kernel))
    return sum(tap_values * weights[tap].ravel() for tap_values, tap in taps) + _widen_to_64_bits(
        bias
    )


def _run_transposed_convolution(
    op: TosaProperties, image: Array, weights: Array, bias: Array, *zero_points: Array
) -> Array:
    image, weights = map(_widen_to_64_bits, (image, weights), zero_points)
    (batch, height, width, _), (features, *kernel, _) = image.shape, weights.shape
    rows, columns = np.arange(height) * op.stride[0], np.arange(width) * op.stride[1]
    full = np.zeros((batch, rows[-1] + kernel[0], columns[-1] + kernel[1], features), image.dtype)
    for y, x in np.ndindex(*kernel):
        full[:, rows[:, None] + y, columns + x] += image @ weights[:, y, x].T
    padding = np.maximum(op.out_pad, 0).reshape(2, 2)
    top, bottom, left, right = padding.ravel() - op.out_pad
    full = np.pad(full, [(0, 0), *padding, (0, 0)])
    return full[:, top : full.shape[1] - bottom, left : full.shape[2] - right] + _widen_to_64_bits(
        bias
    )


def _run_max_pool(op: TosaProperties, image: Array) -> Array:
    identity = np.nan if op.nan_mode == "IGNORE" else -np.inf
    fill = np.iinfo(np.int64).min if _is_integer(image) else identity
    return reduce(
        _get_maximum_ufunc(op), _iterate_taps(op, _widen_to_64_bits(image), op.kernel, fill)
    )


def _run_average_pool(
    op: TosaProperties, image: Array, input_zero_point: Array, output_zero_point: Array
) -> Array:
    total = reduce(np.add, _iterate_taps(op, _widen_to_64_bits(image, input_zero_point), op.kernel))
    count = reduce(np.add, _iterate_taps(op, np.ones(image.shape, np.int64), op.kernel))
    if not _is_integer(image):
        return total / count
    bits = 64 - _count_leading_zeros(count - 1)
    mean = _apply_scale(total, (((1 << 30) + 1) << bits) // count, 30 + bits)
    return _saturate_to_dtype(mean + output_zero_point.item(), op.dtype)


def _run_resize(
    op: TosaProperties, image: Array, scale: Array, offset: Array, border: Array
) -> Array:
    image = _widen_to_64_bits(image)
    for axis, numerator, denominator, start, border_size in zip(
        (1, 2), scale[::2], scale[1::2], offset, border
    ):
        output_size = ((image.shape[axis] - 1) * numerator - start + border_size) // denominator + 1
        lower_indices, fraction = np.divmod(np.arange(output_size) * denominator + start, numerator)
        fraction = fraction.reshape(-1, *[1] * (3 - axis))
        low, high = (
            image.take(indices, axis, mode="clip") for indices in (lower_indices, lower_indices + 1)
        )
        if op.mode == "NEAREST_NEIGHBOR":
            image = np.where(2 * fraction >= numerator, high, low)
        else:
            image = low * (numerator - fraction) + high * fraction
            image = image if _is_integer(image) else image / numerator
    return image


def _run_slice(op: TosaProperties, x: Array, start: Array, size: Array) -> Array:
    return x[tuple(slice(first, None if n < 0 else first + n) for first, n in zip(start, size))]


def _build_batch_indices(values: Array, indices: Array) -> tuple[Array, Array]:
    size = values.shape[1]
    if (out_of_bounds := indices[(indices < 0) | (indices >= size)]).size:
        raise ValueError(
            f"index {out_of_bounds[0]} is out of bounds for dimension 1 of size {size}"
        )
    return np.arange(len(values))[:, None], indices


def _run_scatter(op: TosaProperties, original: Array, indices: Array, updates: Array) -> Array:
    result = original.copy()
    result[_build_batch_indices(original, indices)] = updates
    return result


_FUNCTIONS_WITHOUT_PROPERTIES: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in ("abs", "add", "ceil", "floor")},
    **{name: getattr(np, name) for name in ("cos", "exp", "log", "sin", "tanh")},
    **{f"bitwise_{name}": getattr(np, f"bitwise_{name}") for name in ("and", "not", "or", "xor")},
    **{f"logical_{name}": getattr(np, f"logical_{name}") for name in ("and", "not", "or", "xor")},
    "clz": _count_leading_zeros,
    "equal": np.equal,
    "erf": lambda x: np.vectorize(math.erf, [float])(_widen_to_64_bits(x)),
    "gather": lambda values, indices: values[_build_batch_indices(values, indices)],
    "greater": np.greater,
    "greater_equal": np.greater_equal,
    "identity": lambda x: x,
    "intdiv": _divide_toward_zero,
    "logical_left_shift": np.left_shift,
    "logical_right_shift": lambda x, bits: _to_unsigned(x) >> _to_unsigned(bits),
    "matmul": lambda a, b, a_zero, b_zero: (
        _widen_to_64_bits(a, a_zero) @ _widen_to_64_bits(b, b_zero)
    ),
    "pad": lambda x, padding, fill: np.pad(x, padding.reshape(-1, 2), constant_values=fill.item()),
    "pow": compute_real_power,
    "reciprocal": np.reciprocal,
    "reshape": lambda x, shape: x.reshape(shape),
    "rsqrt": lambda x: 1 / np.sqrt(_widen_to_64_bits(x)),
    "select": np.where,
    "sigmoid": lambda x: 1 / (1 + np.exp(-_widen_to_64_bits(x))),
    "sub": np.subtract,
    "tile": np.tile,
}

_FUNCTIONS_WITH_PROPERTIES: dict[str, Callable[..., Array]] = {
    "argmax": _run_argmax,
    "arithmetic_right_shift": _run_arithmetic_right_shift,
    "avg_pool2d": _run_average_pool,
    "cast": _run_cast,
    "clamp": lambda op, x: _get_minimum_ufunc(op)(
        _get_maximum_ufunc(op)(_widen_to_64_bits(x), op.min_val), op.max_val
    ),
    "concat": lambda op, *parts: np.concatenate(parts, op.axis),
    "const": lambda op: to_constant_array(op.values),
    "const_shape": lambda op: to_constant_array(op.values),
    "conv2d": _run_convolution,
    "conv3d": _run_convolution,
    "depthwise_conv2d": _run_depthwise_convolution,
    "max_pool2d": _run_max_pool,
    "maximum": lambda op, a, b: _get_maximum_ufunc(op)(a, b),
    "minimum": lambda op, a, b: _get_minimum_ufunc(op)(a, b),
    "mul": _run_mul,
    "negate": _run_negate,
    "reduce_all": partial(_run_reduce, np.logical_and),
    "reduce_any": partial(_run_reduce, np.logical_or),
    "reduce_max": lambda op, x: _run_reduce(_get_maximum_ufunc(op), op, x),
    "reduce_min": lambda op, x: _run_reduce(_get_minimum_ufunc(op), op, x),
    "reduce_product": partial(_run_reduce, np.multiply),
    "reduce_sum": partial(_run_reduce, np.add),
    "rescale": _run_rescale,
    "resize": _run_resize,
    "reverse": lambda op, x: np.flip(x, op.axis),
    "scatter": _run_scatter,
    "slice": _run_slice,
    "table": _run_table,
    "transpose": lambda op, x: x.transpose(op.perms),
    "transpose_conv2d": _run_transposed_convolution,
}


def _to_python_value(attribute: Attribute) -> object:
    match attribute:
        case IntegerAttr() | FloatAttr():
            return attribute.value.data
        case DenseArrayBase():
            return cast(DenseArrayBase[IntegerType], attribute).get_values()
        case EnumAttribute():
            return attribute.data
        case _:
            return attribute


def _run_op(_: InterpreterFunctions, interpreter: Interpreter, op: Operation, args: PythonValues):
    try:
        verify_boolean_result(op)  # The upstream op classes do not verify this.
    except VerifyException as error:
        raise InputError(f"{describe_op(op)}: {error}") from None
    name = op.name.removeprefix("tosa.")
    dtype = np.dtype(np.int64) if name == "const_shape" else get_numpy_dtype(op.results[0].type)
    properties = {key: _to_python_value(value) for key, value in op.properties.items()}
    settings = TosaProperties(**{"nan_mode": None} | properties, dtype=dtype)
    function = _FUNCTIONS_WITHOUT_PROPERTIES.get(name) or partial(
        _FUNCTIONS_WITH_PROPERTIES[name], settings
    )
    try:
        with np.errstate(all="ignore"):
            return (np.asarray(function(*args)).astype(dtype, copy=False),)
    except (ValueError, IndexError) as error:
        raise RunError(f"{describe_op(op)}: {error}") from None


class _TosaControlFlowFunctions(InterpreterFunctions):
    @impl(tosa.IfOp)
    def run_if(self, interpreter: Interpreter, op: tosa.IfOp, args: PythonValues):
        region = op.true_region if args[0] else op.false_region
        return interpreter.run_ssacfg_region(region, args[1:])

    @impl_terminator(tosa.YieldOp)
    def run_yield(self, interpreter: Interpreter, op: tosa.YieldOp, args: PythonValues):
        return ReturnedValues(args), ()


# Scripts may build ops from the upstream classes, so register those too.
_IMPLEMENTATIONS = {
    f"run_{index}": impl(op_type)(_run_op)
    for index, op_type in enumerate((*DIALECT.operations, *tosa.TOSA.operations))
    if op_type not in (tosa.IfOp, tosa.YieldOp)
}

TosaFunctions = register_impls(
    type("TosaFunctions", (_TosaControlFlowFunctions,), _IMPLEMENTATIONS)
)
