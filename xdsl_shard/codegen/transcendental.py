"""
`exp`, `tanh`, `log` and `erf` as branch-free vector code, accurate to 3 ULP.

LLVM would call the C library for each lane. The polynomials are fitted on first use.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import NamedTuple

from xdsl_shard.codegen.emitter import LlvmEmitter, LlvmValue

_LN2_HIGH = 355 / 512
"""The leading bits of log(2), few enough that the product with any exponent is exact."""
_LN2_LOW = float(2 * sum(Fraction(1, k * 3**k) for k in range(1, 50, 2)) - Fraction(_LN2_HIGH))


class _FloatFormat(NamedTuple):
    integer_type: str
    fraction_bits: int
    exponent_bias: int
    exp_degree: int
    log_degree: int


_FLOAT_FORMATS = {
    "float": _FloatFormat("i32", 23, 127, 4, 2),
    "double": _FloatFormat("i64", 52, 1023, 10, 7),
}


@cache
def _fit_polynomial(
    function: Callable[[float], float], low: float, high: float, degree: int
) -> list[float]:
    """Interpolate `function` at Chebyshev nodes. Return the coefficients, highest power first."""
    angles = (math.pi * (i + 0.5) / (degree + 1) for i in range(degree + 1))
    nodes = [Fraction((low + high + (high - low) * math.cos(angle)) / 2) for angle in angles]
    differences = [Fraction(function(float(node))) for node in nodes]
    for order in range(1, degree + 1):
        for i in range(degree, order - 1, -1):
            differences[i] = (differences[i] - differences[i - 1]) / (nodes[i] - nodes[i - order])
    result: list[Fraction] = []
    for node, difference in zip(reversed(nodes), reversed(differences)):
        result = [a - node * b for a, b in zip([*result, difference], [0, *result])]
    return [float(coefficient) for coefficient in result]


def _emit_polynomial(e: LlvmEmitter, x: LlvmValue, coefficients: list[float]) -> LlvmValue:
    result = e.call_intrinsic("fmuladd", x, *coefficients[:2])
    for coefficient in coefficients[2:]:
        result = e.call_intrinsic("fmuladd", result, x, coefficient)
    return result


def _emit_upper_clamp(e: LlvmEmitter, x: LlvmValue, limit: float) -> LlvmValue:
    """Emit `min(x, limit)`, which propagates a NaN in `x`."""
    return e.emit_select(e.emit_compare("olt", limit, x), limit, x)


def _compute_exp_tail(r: float) -> float:
    """Return (exp(r) - 1 - r) / r^2."""
    return math.fsum(r**k / math.factorial(k + 2) for k in range(20))


def _emit_exp_decomposition(e: LlvmEmitter, x: LlvmValue) -> tuple[LlvmValue, LlvmValue]:
    """
    Emit n and p such that exp(x) = 2^n (1 + p). The low bits of the returned integer are n plus the
    exponent bias; its high bits are unrelated.
    """
    float_format = _FLOAT_FORMATS[x.element_type]
    # Adding this constant rounds to an integer, and leaves that in the low mantissa bits.
    rounding_constant = 1.5 * 2**float_format.fraction_bits + float_format.exponent_bias
    shifted = e.call_intrinsic("fmuladd", x, 1 / math.log(2), rounding_constant)
    n = e.emit_binary("fsub", shifted, rounding_constant)
    r = e.call_intrinsic("fmuladd", n, -_LN2_LOW, e.call_intrinsic("fmuladd", n, -_LN2_HIGH, x))
    tail = _emit_polynomial(
        e, r, _fit_polynomial(_compute_exp_tail, -0.347, 0.347, float_format.exp_degree)
    )
    p = e.call_intrinsic("fmuladd", e.emit_binary("fmul", r, r), tail, r)
    return e.emit_cast("bitcast", shifted, float_format.integer_type), p


def _emit_power_of_two(e: LlvmEmitter, biased_exponent: LlvmValue, element_type: str) -> LlvmValue:
    return e.emit_cast(
        "bitcast",
        e.emit_binary("shl", biased_exponent, _FLOAT_FORMATS[element_type].fraction_bits),
        element_type,
    )


def _emit_exp(e: LlvmEmitter, x: LlvmValue) -> LlvmValue:
    float_format = _FLOAT_FORMATS[x.element_type]
    limit = (float_format.exponent_bias + float_format.fraction_bits + 2) * math.log(2)
    x = _emit_upper_clamp(e, e.emit_select(e.emit_compare("ogt", -limit, x), -limit, x), limit)
    n, p = _emit_exp_decomposition(e, x)
    # Scale by two factors, so that the result overflows or becomes subnormal correctly.
    exponent_sum = e.emit_binary("add", n, float_format.exponent_bias)
    half_exponent = e.emit_binary("lshr", exponent_sum, 1)
    first_scale = _emit_power_of_two(e, half_exponent, x.element_type)
    second_scale = _emit_power_of_two(
        e, e.emit_binary("sub", exponent_sum, half_exponent), x.element_type
    )
    return e.emit_binary(
        "fmul", e.call_intrinsic("fmuladd", p, first_scale, first_scale), second_scale
    )


def _emit_tanh(e: LlvmEmitter, x: LlvmValue) -> LlvmValue:
    """Emit m / (m + 2) with m = exp(2|x|) - 1, which has no cancellation near zero."""
    magnitude = _emit_upper_clamp(e, e.call_intrinsic("fabs", x), 20.0)
    n, p = _emit_exp_decomposition(e, e.emit_binary("fadd", magnitude, magnitude))
    scale = _emit_power_of_two(e, n, x.element_type)
    m = e.call_intrinsic("fmuladd", p, scale, e.emit_binary("fsub", scale, 1.0))
    return e.call_intrinsic("copysign", e.emit_binary("fdiv", m, e.emit_binary("fadd", m, 2.0)), x)


def _compute_log_tail(z: float) -> float:
    """Return (2 atanh(s) - 2s) / s^3, where z = s^2."""
    return math.fsum(2 * z**k / (2 * k + 3) for k in range(20))


def _emit_log(e: LlvmEmitter, x: LlvmValue) -> LlvmValue:
    """Emit n log(2) + 2 atanh(s), where x = 2^n (1 + f) and s = f / (2 + f)."""
    float_format = _FLOAT_FORMATS[x.element_type]
    shift = float_format.fraction_bits
    is_subnormal = e.emit_compare("olt", x, 2.0 ** (1 - float_format.exponent_bias))
    normal = e.emit_select(is_subnormal, e.emit_binary("fmul", x, 2.0**shift), x)
    bits = e.emit_cast("bitcast", normal, float_format.integer_type)
    sqrt_half_bits = int((float_format.exponent_bias - 2 + math.sqrt(2)) * 2**shift)
    exponent = e.emit_binary("ashr", e.emit_binary("sub", bits, sqrt_half_bits), shift)
    mantissa = e.emit_cast(
        "bitcast", e.emit_binary("sub", bits, e.emit_binary("shl", exponent, shift)), x.element_type
    )
    n = e.emit_cast("sitofp", e.emit_cast("trunc", exponent, "i32"), x.element_type)
    n = e.emit_select(is_subnormal, e.emit_binary("fsub", n, shift), n)
    f = e.emit_binary("fsub", mantissa, 1.0)
    s = e.emit_binary("fdiv", f, e.emit_binary("fadd", f, 2.0))
    z = e.emit_binary("fmul", s, s)
    tail = _emit_polynomial(
        e, z, _fit_polynomial(_compute_log_tail, 0.0, 0.0295, float_format.log_degree)
    )
    low_order_sum = e.emit_binary(
        "fmul", s, e.emit_binary("fsub", e.emit_binary("fmul", z, tail), f)
    )
    low_order_sum = e.emit_binary(
        "fadd", e.call_intrinsic("fmuladd", n, _LN2_LOW, low_order_sum), f
    )
    result = e.emit_select(
        e.emit_compare("oeq", x, math.inf),
        x,
        e.call_intrinsic("fmuladd", n, _LN2_HIGH, low_order_sum),
    )
    result = e.emit_select(e.emit_compare("oeq", x, 0.0), -math.inf, result)
    return e.emit_select(e.emit_compare("ult", x, 0.0), math.nan, result)


def _compute_erf_tail(z: float) -> float:
    """Return erf(x) / x - 1, where z = x^2."""
    return math.erf(math.sqrt(z)) / math.sqrt(z) - 1


def _compute_shifted_log_erfc(x: float) -> float:
    return math.log(math.erfc(1 + x))


def _emit_erf(e: LlvmEmitter, x: LlvmValue) -> LlvmValue:
    magnitude = _emit_upper_clamp(e, e.call_intrinsic("fabs", x), 4.0)
    tail = _emit_polynomial(
        e,
        e.emit_binary("fmul", magnitude, magnitude),
        _fit_polynomial(_compute_erf_tail, 0.0, 1.0, 6),
    )
    result_below_one = e.call_intrinsic("fmuladd", magnitude, tail, magnitude)
    exponent = _emit_polynomial(
        e,
        e.emit_binary("fsub", magnitude, 1.0),
        _fit_polynomial(_compute_shifted_log_erfc, 0.0, 3.0, 8),
    )
    n, p = _emit_exp_decomposition(e, exponent)
    scale = _emit_power_of_two(e, n, x.element_type)
    result_above_one = e.emit_binary("fsub", 1.0, e.call_intrinsic("fmuladd", p, scale, scale))
    return e.call_intrinsic(
        "copysign",
        e.emit_select(e.emit_compare("oge", magnitude, 1.0), result_above_one, result_below_one),
        x,
    )


INLINE_FUNCTIONS: dict[tuple[str, str], Callable[..., LlvmValue]] = {
    ("erf", "float"): _emit_erf,
    **{("exp", element): _emit_exp for element in _FLOAT_FORMATS},
    **{("log", element): _emit_log for element in _FLOAT_FORMATS},
    **{("tanh", element): _emit_tanh for element in _FLOAT_FORMATS},
}
