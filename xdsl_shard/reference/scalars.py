"""
The elementwise semantics of `arith`, `math`, `complex` and `affine` ops.

One table serves scalars, tensors and the bodies of linalg ops. Each entry has a conversion for the
operands and a function to apply. The result is then rounded or wrapped to the op's result type.
"""

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial, reduce
from typing import Any

import numpy as np
from xdsl.dialects import arith
from xdsl.dialects.builtin import AffineMapAttr, IndexType, IntegerAttr, bf16
from xdsl.ir import Attribute, Operation

from xdsl_shard.dialects.element_types import get_numpy_dtype
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.dialects.patches.arith import RoundingMode, get_rounding_mode
from xdsl_shard.errors import RunError

Array = np.ndarray
_Function = Callable[..., Any]
_BF16 = get_numpy_dtype(bf16)


def to_runtime_value(array: Array | np.generic, value_type: Attribute) -> object:
    """Convert a scalar to its interpreter value: an int for `index`, otherwise a NumPy scalar."""
    return int(array) if isinstance(value_type, IndexType) else np.asarray(array)[()]


def _return_unchanged(x: Array) -> Array:
    return x


def _as_signed(x: Array) -> Array:
    if x.dtype.kind == "i":
        return x
    return -x.astype(np.int8) if x.dtype.kind == "b" else x.view(f"i{x.itemsize}")


def _as_unsigned(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def _widen_to_f32(x: Array) -> Array:
    """Widen f16 and bf16 to f32, which has over twice the precision, so double rounding is safe."""
    return x.astype(np.float32) if x.itemsize < 4 else x


def _widen_to_f64(x: Array) -> Array:
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64, copy=False)


def _round_to_odd(nearest: Array, error: Array) -> Array:
    """
    Round to odd where `error` is nonzero, so that a later narrowing has no double-rounding error.
    """
    nearest = np.asarray(nearest)
    is_even = nearest.view(f"i{nearest.itemsize}") & 1 == 0
    neighbor = np.nextafter(nearest, np.copysign(np.inf, error).astype(nearest.dtype))
    return np.where(is_even & (np.abs(error) > 0) & np.isfinite(nearest), neighbor, nearest)


@np.errstate(all="ignore")
def convert_dtype(x: Array, dtype: np.dtype) -> Array:
    """Convert `x` to `dtype`. Round floats once, to nearest even; keep the low bits of integers."""
    x = np.asarray(x)
    if x.dtype == dtype:
        return x
    if dtype.kind == "b":
        return np.asarray(x.astype(np.int64) & 1, np.bool_)
    if dtype == _BF16 and x.dtype != np.float32:
        # The cast to bf16 rounds to f32 first.
        if x.dtype.kind in "iu" and x.itemsize == 8:
            low = x & 0x7FF
            high, low = (x - low).astype(np.float64), low.astype(np.float64)
            x = _round_to_odd(high + low, low - (high + low - high))
        nearest = x.astype(np.float32)
        x = _round_to_odd(nearest, x.astype(np.float64) - nearest)
    return x.astype(dtype)


def _round_in_mode(mode: RoundingMode, dtype: np.dtype, x: Array) -> Array:
    """Round `x` to `dtype` in `mode`, by choosing one of the two values that enclose it."""
    nearest = convert_dtype(x, dtype)
    infinity: Any = np.asarray(np.inf, dtype)
    below = np.where(_widen_to_f64(nearest) > x, np.nextafter(nearest, -infinity), nearest)
    above = np.where(_widen_to_f64(nearest) < x, np.nextafter(nearest, infinity), nearest)
    match mode:
        case RoundingMode.DOWNWARD:
            return below
        case RoundingMode.UPWARD:
            return above
        case RoundingMode.TOWARD_ZERO:
            return np.where(x < 0, above, below)
        case _:
            is_tie = x == (_widen_to_f64(below) + _widen_to_f64(above)) / 2
            return np.where(is_tie, np.where(x < 0, below, above), nearest)


def _floor_divide(a: Array, b: Array) -> Array:
    if np.any(b == 0) and np.broadcast(a, b).size:
        raise ZeroDivisionError
    return a // b


def _ceil_divide(a: Array, b: Array) -> Array:
    quotient = _floor_divide(a, b)
    return quotient + (quotient * b != a)


def _divide_toward_zero(a: Array, b: Array) -> Array:
    quotient = _floor_divide(a, b)
    return quotient + ((quotient * b != a) & (quotient < 0))


def _compute_remainder(a: Array, b: Array) -> Array:
    return a - b * _divide_toward_zero(a, b)


def _compute_integer_power(base: Array, exponent: Array) -> Array:
    """For a negative `exponent`, raise the integer quotient 1 / `base` to its absolute value."""
    inverse = _divide_toward_zero(np.ones_like(base), np.where(exponent < 0, base, 1))
    negative_power = np.where(exponent & 1, inverse, inverse * inverse)
    return np.where(exponent < 0, negative_power, np.power(base, np.maximum(exponent, 0)))


def _add_with_carry(a: Array, b: Array) -> tuple[Array, Array]:
    total = np.asarray(_as_signed(a) + _as_signed(b))
    return total, _as_unsigned(total) < _as_unsigned(_as_signed(a))


def _multiply_extended(
    convert_operand: Callable[[Array], Array], a: Array, b: Array
) -> tuple[Array, Array]:
    """Return the low and high halves of `a * b`. 64-bit operands are split into 32-bit limbs."""
    width = 1 if a.dtype.kind == "b" else 8 * a.itemsize
    a, b = convert_operand(a), convert_operand(b)
    wide_dtype = np.dtype(f"{a.dtype.kind}8")
    a, b = a.astype(wide_dtype), b.astype(wide_dtype)
    if width < 64:
        return a * b, a * b >> width
    limb_mask = 0xFFFFFFFF
    carry = _as_unsigned(np.asarray((a & limb_mask) * (b & limb_mask))) >> 32
    first = (a >> 32) * (b & limb_mask) + carry.astype(wide_dtype)
    second = (a & limb_mask) * (b >> 32) + (first & limb_mask)
    return a * b, (a >> 32) * (b >> 32) + (first >> 32) + (second >> 32)


def _count_leading_zeros(x: Array) -> Array:
    if x.dtype.kind == "b":
        return ~x
    x = _as_unsigned(x)
    for shift in (1, 2, 4, 8, 16, 32):
        x = x | x >> shift
    return np.bitwise_count(~x)


def _count_trailing_zeros(x: Array) -> Array:
    return ~x if x.dtype.kind == "b" else np.bitwise_count(~_as_unsigned(x) & _as_unsigned(x) - 1)


def _select_extremum(choose: _Function, prefers_negative_zero: bool, a: Array, b: Array) -> Array:
    """Apply `choose` with -0.0 ordered below 0.0, which NumPy leaves unspecified."""
    return np.where(a == b, np.where(np.signbit(a) == prefers_negative_zero, a, b), choose(a, b))


_select_maximum = partial(_select_extremum, np.maximum, False)
_select_minimum = partial(_select_extremum, np.minimum, True)


def _round_half_away(x: Array) -> Array:
    truncated = np.trunc(x)
    return np.where(np.abs(x - truncated) >= 0.5, truncated + np.sign(x), truncated)


def _compute_exact_fma(a: float, b: float, c: float) -> float:
    if not all(map(math.isfinite, (a, b, c))):
        return c if math.isfinite(a) and math.isfinite(b) else a * b + c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact) if exact else a * b + c
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _compute_fma(a: Array, b: Array, c: Array) -> Array:
    if a.dtype == np.float64:
        return np.asarray(np.frompyfunc(_compute_exact_fma, 3, 1)(a, b, c), np.float64)
    # The product is exact. Knuth's TwoSum yields the rounding error of the sum.
    product, c = _widen_to_f64(a) * _widen_to_f64(b), _widen_to_f64(c)
    total = product + c
    effective_c = total - product
    return _round_to_odd(total, (product - (total - effective_c)) + (c - effective_c))


def compute_real_power(base: Array, exponent: Array) -> Array:
    """
    Compute C's `pow`. For a scalar `exponent` of 0.5 NumPy uses `sqrt`, which differs at -0 and
    -inf.
    """
    ignores_sign = (exponent == 0.5) & ((base == 0) | np.isinf(base))
    return np.power(np.where(ignores_sign, np.abs(base), base), exponent)


def _compute_float_power(base: Array, exponent: Array) -> Array:
    """Compute `math.fpowi`. A large odd `exponent` is even as a float, so restore the sign."""
    power = np.power(_widen_to_f64(base), _widen_to_f64(_as_signed(exponent)))
    return np.where(exponent & 1, np.copysign(power, _widen_to_f64(base)), power)


def _apply_libm_function(function: Callable[[float], float], x: Array) -> Array:
    """Apply `function`, which NumPy lacks, to each element of `x`. The loop runs in C."""
    return np.fromiter(map(function, x.ravel().data), np.float64, x.size).reshape(x.shape)


def _make_complex(real: Array, imaginary: Array) -> Array:
    """Combine the parts without multiplying by 1j, which would turn an infinity into NaN."""
    result = np.empty(np.broadcast_shapes(real.shape, imaginary.shape), np.complex128)
    result.real, result.imag = real, imaginary
    return result


def _is_normal(x: Array) -> Array:
    smallest = np.finfo(np.float32 if x.dtype == _BF16 else x.dtype).smallest_normal
    return np.isfinite(x) & (np.abs(_widen_to_f32(x)) >= smallest)


def _is_unordered(a: Array, b: Array) -> Array:
    return np.isnan(a) | np.isnan(b)


_FUNCTIONS_BY_CONVERSION: dict[Callable[[Array], Array], dict[str, _Function]] = {
    _return_unchanged: {
        "arith.select": np.where,
        "arith.andi": operator.and_,
        "arith.ori": operator.or_,
        "arith.xori": operator.xor,
        "arith.addui_extended": _add_with_carry,
        "arith.mulsi_extended": partial(_multiply_extended, _as_signed),
        "arith.mului_extended": partial(_multiply_extended, _as_unsigned),
        "math.ctlz": _count_leading_zeros,
        "math.cttz": _count_trailing_zeros,
        "math.isnormal": _is_normal,
        "math.fma": _compute_fma,
        "math.fpowi": _compute_float_power,
        "complex.add": operator.add,
        "complex.sub": operator.sub,
        "complex.mul": operator.mul,
        "complex.neg": operator.neg,
        "complex.conj": np.conj,
        "complex.re": np.real,
        "complex.im": np.imag,
        "complex.eq": operator.eq,
        "complex.neq": operator.ne,
        "complex.create": _make_complex,
    },
    _as_signed: {
        "arith.addi": operator.add,
        "arith.subi": operator.sub,
        "arith.muli": operator.mul,
        "arith.divsi": _divide_toward_zero,
        "arith.remsi": _compute_remainder,
        "arith.floordivsi": _floor_divide,
        "arith.ceildivsi": _ceil_divide,
        "arith.maxsi": np.maximum,
        "arith.minsi": np.minimum,
        "arith.shrsi": operator.rshift,
        "arith.extsi": _return_unchanged,
        "arith.trunci": _return_unchanged,
        "arith.index_cast": _return_unchanged,
        "arith.sitofp": _return_unchanged,
        "math.absi": np.abs,
        "math.ipowi": _compute_integer_power,
    },
    _as_unsigned: {
        "arith.divui": _floor_divide,
        "arith.remui": _compute_remainder,
        "arith.ceildivui": _ceil_divide,
        "arith.maxui": np.maximum,
        "arith.minui": np.minimum,
        "arith.shli": operator.lshift,
        "arith.shrui": operator.rshift,
        "arith.extui": _return_unchanged,
        "arith.index_castui": _return_unchanged,
        "arith.uitofp": _return_unchanged,
        "math.ctpop": np.bitwise_count,
    },
    _widen_to_f32: {
        "arith.addf": operator.add,
        "arith.subf": operator.sub,
        "arith.mulf": operator.mul,
        "arith.divf": operator.truediv,
        "arith.remf": np.fmod,
        "arith.negf": operator.neg,
        "arith.maximumf": _select_maximum,
        "arith.minimumf": _select_minimum,
        "arith.maxnumf": partial(_select_extremum, np.fmax, False),
        "arith.minnumf": partial(_select_extremum, np.fmin, True),
        "arith.extf": _return_unchanged,
        "arith.truncf": _return_unchanged,
        "math.absf": np.abs,
        "math.ceil": np.ceil,
        "math.floor": np.floor,
        "math.trunc": np.trunc,
        "math.round": _round_half_away,
        "math.roundeven": np.rint,
        "math.copysign": np.copysign,
        "math.sqrt": np.sqrt,
        "math.clampf": lambda x, low, high: _select_maximum(_select_minimum(x, high), low),
        "math.isnan": np.isnan,
        "math.isinf": np.isinf,
        "math.isfinite": np.isfinite,
    },
    _widen_to_f64: {
        **{
            f"{dialect}.{name}": getattr(np, name)
            for dialect, names in (
                ("math", "exp exp2 expm1 log log2 log10 log1p cbrt sin cos tan sinh cosh tanh"),
                ("math", "asin acos atan asinh acosh atanh atan2"),
                ("complex", "abs angle exp expm1 log log1p sqrt sin cos tan tanh sign pow"),
            )
            for name in names.split()
        },
        "math.rsqrt": lambda x: 1 / np.sqrt(x),
        "math.powf": compute_real_power,
        "math.erf": partial(_apply_libm_function, math.erf),
        "math.erfc": partial(_apply_libm_function, math.erfc),
        "math.sincos": lambda x: (np.sin(x), np.cos(x)),
        "complex.div": operator.truediv,
        "complex.rsqrt": lambda z: 1 / np.sqrt(z),
        "complex.atan2": lambda y, x: -1j * np.log((x + 1j * y) / np.sqrt(x * x + y * y)),
    },
}
_IMPLEMENTATIONS_BY_OP_NAME = {
    name: (conversion, function)
    for conversion, row in _FUNCTIONS_BY_CONVERSION.items()
    for name, function in row.items()
}
# An unrealized cast is how exporters change an integer's signedness.
_BITCASTS = (
    *("arith.bitcast", "complex.bitcast", "tensor.bitcast"),
    "builtin.unrealized_conversion_cast",
)
_AFFINE_COMBINERS = {"affine.apply": np.minimum, "affine.min": np.minimum, "affine.max": np.maximum}

_FLOAT_TO_INTEGER_KINDS = {"arith.fptosi": "i", "arith.fptoui": "u"}

SCALAR_OP_NAMES = frozenset(
    (
        *_IMPLEMENTATIONS_BY_OP_NAME,
        *_BITCASTS,
        *_AFFINE_COMBINERS,
        *_FLOAT_TO_INTEGER_KINDS,
        "arith.cmpi",
        "arith.cmpf",
    )
)


def _convert_saturating(kind: str, dtype: np.dtype, x: Array) -> Array:
    """
    Convert floats to integers. MLIR leaves overflow undefined; here it saturates, and NaN is 0.
    """
    bit_width = 1 if dtype.kind == "b" else 8 * dtype.itemsize
    low, high = (
        (-(2 ** (bit_width - 1)), 2 ** (bit_width - 1) - 1)
        if kind == "i"
        else (0, 2**bit_width - 1)
    )
    truncated = np.where(np.isnan(x), 0, np.maximum(x, low)).astype(f"{kind}8")
    return np.where(x >= high, high, truncated)


def _get_float_comparison(predicate: str) -> _Function:
    match predicate:
        case "false" | "true":
            return lambda a, b: np.full(np.broadcast(a, b).shape, predicate == "true")
        case "uno":
            return _is_unordered
        case "ord":
            return lambda a, b: ~_is_unordered(a, b)
        case "one":
            return lambda a, b: (a < b) | (a > b)
        case _ if predicate.startswith("o"):
            return getattr(operator, predicate[1:])
        case _:
            return lambda a, b: getattr(operator, predicate[1:])(a, b) | _is_unordered(a, b)


def _get_implementation(op: Operation) -> tuple[Callable[[Array], Array], _Function]:
    """Return the operand conversion and the function that implement `op`."""
    match op.name, op.properties:
        case "arith.cmpi", {"predicate": IntegerAttr() as attribute}:
            predicate = arith.CMPI_COMPARISON_OPERATIONS[attribute.value.data]
            return _as_unsigned if predicate[0] == "u" else _as_signed, getattr(
                operator, predicate[-2:]
            )
        case "arith.cmpf", {"predicate": IntegerAttr() as attribute}:
            return _widen_to_f32, _get_float_comparison(
                arith.CMPF_COMPARISON_OPERATIONS[attribute.value.data]
            )
        case "arith.truncf", _ if mode := get_rounding_mode(op):
            return _widen_to_f64, partial(_round_in_mode, mode, get_numpy_dtype(op.results[0].type))
        case name, {"map": AffineMapAttr(data=affine_map)}:
            dim_count, choose = affine_map.num_dims, _AFFINE_COMBINERS[name]
            return _return_unchanged, lambda *args: reduce(
                choose, affine_map.eval(args[:dim_count], args[dim_count:])
            )
        case name, _ if name in _FLOAT_TO_INTEGER_KINDS:
            return _widen_to_f64, partial(
                _convert_saturating,
                _FLOAT_TO_INTEGER_KINDS[name],
                get_numpy_dtype(op.results[0].type),
            )
        case name, _ if name in _BITCASTS:
            dtype = get_numpy_dtype(op.results[0].type)
            return _return_unchanged, lambda x: x.view(dtype)
        case name, _:
            return _IMPLEMENTATIONS_BY_OP_NAME[name]


class ScalarFunction:
    """An op of `SCALAR_OP_NAMES` as a callable on arrays that broadcast together."""

    def __init__(self, op: Operation):
        self.op = op
        self.convert_operand, self.function = _get_implementation(op)
        self.operand_dtypes = [get_numpy_dtype(value_type) for value_type in op.operand_types]
        self.result_dtypes = [get_numpy_dtype(value_type) for value_type in op.result_types]

    @np.errstate(all="ignore")
    def __call__(self, args: Sequence[object]) -> list[Array]:
        arrays = map(np.asarray, args, self.operand_dtypes)
        try:
            results = self.function(*map(self.convert_operand, arrays))
        except ZeroDivisionError:
            raise RunError(f"{describe_op(self.op)}: integer division by zero") from None
        if not isinstance(results, tuple):
            return [convert_dtype(results, self.result_dtypes[0])]
        return list(map(convert_dtype, results, self.result_dtypes))
