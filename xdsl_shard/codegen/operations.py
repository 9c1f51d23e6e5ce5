"""
Emit `arith` and `math` ops on scalars and vectors.

Where MLIR specifies poison, these produce a fixed value, so that no result depends on the
optimizer. Out-of-range float-to-integer conversions saturate.
"""

from collections.abc import Sequence
from math import inf

from xdsl.dialects.arith import CMPF_COMPARISON_OPERATIONS, CMPI_COMPARISON_OPERATIONS

from xdsl_shard.codegen.array_spec import UnsupportedKernelError
from xdsl_shard.codegen.body import ScalarInstruction
from xdsl_shard.codegen.emitter import (
    FLOAT_BITS,
    LlvmEmitter,
    LlvmValue,
    get_bit_width,
    make_constant,
)
from xdsl_shard.codegen.libm import call_libm
from xdsl_shard.codegen.memory import (
    NARROW_FLOATS,
    convert_from_storage,
    convert_to_storage,
    get_register_type,
    get_storage_type,
    round_to_nearest,
)
from xdsl_shard.codegen.transcendental import INLINE_FUNCTIONS
from xdsl_shard.dialects.patches.arith import RoundingMode

_INSTRUCTIONS = {
    **{f"{name}i": name for name in ("add", "sub", "mul", "and", "or", "xor")},
    **{f"{name}f": f"f{name}" for name in ("add", "sub", "mul", "div", "rem")},
}
_INTRINSICS = {
    **{f"{kind}{sign}i": f"{sign}{kind}" for kind in ("min", "max") for sign in "su"},
    **{name: name for name in ("ceil", "floor", "trunc", "round", "roundeven")},
    **{name: name for name in ("sqrt", "fma", "copysign", "ctpop")},
    "absf": "fabs",
    "maximumf": "maximum",
    "minimumf": "minimum",
    "maxnumf": "maximumnum",
    "minnumf": "minimumnum",
}
LIBRARY_FUNCTIONS = {
    **{
        f"{a}{name}{h}": f"{a}{name}{h}"
        for name in ("sin", "cos", "tan")
        for a in ("", "a")
        for h in ("", "h")
    },
    **{name: name for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p")},
    **{name: name for name in ("atan2", "cbrt", "erf", "erfc")},
    "powf": "pow",
}
INTEGER_DIVISIONS = ("divsi", "divui", "remsi", "remui", "floordivsi", "ceildivsi", "ceildivui")
_SIGNED_CASTS = ("extsi", "trunci", "index_cast")
_UNSIGNED_CASTS = ("extui", "index_castui")
# If the operands of these ops are 16-bit floats, the result is too, and needs no rounding.
_EXACT_OPS = ("select", "negf", "absf", "copysign", "maximumf", "minimumf", "maxnumf", "minnumf")
_MAX_EXPANDED_EXPONENT = 4


def get_short_name(instruction: ScalarInstruction) -> str:
    """Return the name of `instruction` without an `arith.` or `math.` prefix."""
    dialect, _, name = instruction.name.partition(".")
    return name if dialect in ("arith", "math") else instruction.name


def is_library_call(instruction: ScalarInstruction) -> bool:
    """Return True if `instruction` is emitted as a call to the C math library."""
    name = get_short_name(instruction)
    return (
        name in LIBRARY_FUNCTIONS
        and (name, get_register_type(instruction.element_type)) not in INLINE_FUNCTIONS
    )


def emit_operation(
    e: LlvmEmitter, instruction: ScalarInstruction, operands: Sequence[LlvmValue], source_type: str
) -> LlvmValue:
    """Emit `instruction` without run-time checks. `source_type` is its first operand's type."""
    name = get_short_name(instruction)
    if name in ("isnan", "isinf", "isfinite", "isnormal"):
        return _emit_float_class_test(e, name, operands[0], source_type)
    if name in ("bitcast", "builtin.unrealized_conversion_cast"):
        return _emit_bitcast(e, operands[0], source_type, instruction.element_type, name)
    if name == "truncf" and instruction.immediate:
        return _emit_rounding_in_mode(
            e, operands[0], instruction.element_type, RoundingMode(instruction.immediate)
        )
    value = _emit_unrounded_operation(e, name, instruction, operands)
    if instruction.element_type in FLOAT_BITS and name not in _EXACT_OPS:
        return round_to_nearest(e, value, instruction.element_type)
    return value


def _emit_unrounded_operation(
    e: LlvmEmitter, name: str, instruction: ScalarInstruction, operands: Sequence[LlvmValue]
) -> LlvmValue:
    if name in _INSTRUCTIONS:
        return e.emit_binary(_INSTRUCTIONS[name], *operands)
    if name == "fma" and instruction.element_type in NARROW_FLOATS:
        a, b, c = (e.emit_cast("fpext", x, "double") for x in operands)
        return _emit_sum_rounded_to_odd(e, e.emit_binary("fmul", a, b), c)
    if name in _INTRINSICS:
        return e.call_intrinsic(_INTRINSICS[name], *operands)
    if name in LIBRARY_FUNCTIONS:
        if emit_inline := INLINE_FUNCTIONS.get((name, operands[0].element_type)):
            return emit_inline(e, *operands)
        return call_libm(e, LIBRARY_FUNCTIONS[name], operands)
    if name in INTEGER_DIVISIONS:
        return _emit_integer_division(e, name, *operands)
    match name, *operands:
        case "select", condition, a, b:
            return e.emit_select(condition, a, b)
        case "cmpi", a, b:
            return e.emit_compare(CMPI_COMPARISON_OPERATIONS[int(instruction.immediate)], a, b)
        case "cmpf", a, b:
            return e.emit_compare(CMPF_COMPARISON_OPERATIONS[int(instruction.immediate)], a, b)
        case "negf", a:
            return e.emit_value(f"fneg {a}", a.element_type, a.lane_count)
        case "clampf", a, low, high:
            return e.call_intrinsic("maximum", e.call_intrinsic("minimum", a, high), low)
        case "sincos", a:
            return call_libm(e, "cos" if instruction.immediate else "sin", operands)
        case "rsqrt", a:
            return e.emit_binary("fdiv", 1.0, e.call_intrinsic("sqrt", a))
        case (("absi" | "ctlz" | "cttz"), a):
            intrinsic = f"llvm.{name.removesuffix('i')}.{a.intrinsic_suffix}"
            return e.call_function(
                intrinsic, a.element_type, a, LlvmValue("false", "i1"), lane_count=a.lane_count
            )
        case (("shli" | "shrui" | "shrsi"), a, b):
            return _emit_shift(e, name, a, b)
        case (("addui_extended" | "mului_extended" | "mulsi_extended"), a, b):
            return _emit_extended_arithmetic(
                e, name, a, b, is_high_result=instruction.immediate == 1
            )
        case "fpowi", a, b:
            return _emit_float_power(e, a, b)
        case "ipowi", a, b:
            return _emit_integer_power(e, a, b)
        case (("extf" | "truncf"), a):
            return a
        case (("sitofp" | "uitofp"), a) if (a.element_type, instruction.element_type) == (
            "i64",
            "bfloat",
        ):
            halves = (
                e.emit_cast(name, e.emit_binary("and", a, mask), "double")
                for mask in (~0x7FF, 0x7FF)
            )
            return _emit_sum_rounded_to_odd(e, *halves)
        case (("sitofp" | "uitofp"), a):
            return e.emit_cast(
                name,
                a,
                "double" if instruction.element_type in NARROW_FLOATS else instruction.element_type,
            )
        case (("fptosi" | "fptoui"), a):
            suffix = LlvmValue("", instruction.element_type, a.lane_count).intrinsic_suffix
            return e.call_function(
                f"llvm.{name}.sat.{suffix}.{a.intrinsic_suffix}",
                instruction.element_type,
                a,
                lane_count=a.lane_count,
            )
        case _, a if name in _SIGNED_CASTS + _UNSIGNED_CASTS:
            return _emit_integer_cast(e, a, instruction.element_type, signed=name in _SIGNED_CASTS)
    raise UnsupportedKernelError(instruction.name)


def _emit_rounding_in_mode(
    e: LlvmEmitter, value: LlvmValue, element_type: str, mode: RoundingMode
) -> LlvmValue:
    """
    Round `value` to `element_type` in `mode`. Adding 1 to the bits of a float yields the next
    greater magnitude.
    """
    bits_type = f"i{get_bit_width(element_type)}"

    def decode_bits(bits: LlvmValue) -> LlvmValue:
        return convert_from_storage(
            e, e.emit_cast("bitcast", bits, get_storage_type(element_type)), element_type
        )

    def compute_magnitude(x: LlvmValue) -> LlvmValue:
        return e.call_intrinsic("fabs", e.emit_cast("fpext", x, "double"))

    def offset_bits(operator: str, bits: LlvmValue, condition: LlvmValue) -> LlvmValue:
        return e.emit_binary(operator, bits, e.emit_cast("zext", condition, bits_type))

    nearest = round_to_nearest(e, value, element_type)
    bits = e.emit_cast("bitcast", convert_to_storage(e, nearest, element_type), bits_type)
    magnitude, nearest_magnitude = compute_magnitude(value), compute_magnitude(nearest)
    if mode == RoundingMode.TO_NEAREST_AWAY:
        next_magnitude = compute_magnitude(decode_bits(e.emit_binary("add", bits, 1)))
        midpoint = e.emit_binary(
            "fmul", e.emit_binary("fadd", nearest_magnitude, next_magnitude), 0.5
        )
        return decode_bits(offset_bits("add", bits, e.emit_compare("oeq", magnitude, midpoint)))
    bits = offset_bits("sub", bits, e.emit_compare("ogt", nearest_magnitude, magnitude))
    if mode != RoundingMode.TOWARD_ZERO:
        is_outward = e.emit_compare("ogt" if mode == RoundingMode.UPWARD else "olt", value, 0.0)
        is_inexact = e.emit_compare("one", nearest_magnitude, magnitude)
        bits = offset_bits("add", bits, e.emit_binary("and", is_outward, is_inexact))
    return decode_bits(bits)


def _emit_sum_rounded_to_odd(e: LlvmEmitter, a: LlvmValue, b: LlvmValue) -> LlvmValue:
    """Emit `a + b` as a `double` rounded to odd, which rounds to 16 bits as the exact sum would."""
    total = e.emit_binary("fadd", a, b)
    effective_b = e.emit_binary("fsub", total, a)
    residuals = (
        e.emit_binary("fsub", a, e.emit_binary("fsub", total, effective_b)),
        e.emit_binary("fsub", b, effective_b),
    )
    error = e.emit_binary(
        "fmul", e.emit_binary("fadd", *residuals), e.call_intrinsic("copysign", 1.0, total)
    )
    is_rounded_up, is_inexact = (
        e.emit_cast("zext", e.emit_compare(p, error, 0.0), "i64") for p in ("olt", "one")
    )
    bits = e.emit_binary("sub", e.emit_cast("bitcast", total, "i64"), is_rounded_up)
    return e.emit_cast("bitcast", e.emit_binary("or", bits, is_inexact), "double")


def _emit_integer_cast(
    e: LlvmEmitter, value: LlvmValue, element_type: str, signed: bool
) -> LlvmValue:
    if get_bit_width(element_type) < get_bit_width(value.element_type):
        return e.emit_cast("trunc", value, element_type)
    return e.emit_cast("sext" if signed else "zext", value, element_type)


def _emit_bitcast(
    e: LlvmEmitter, value: LlvmValue, source_type: str, target_type: str, name: str
) -> LlvmValue:
    if source_type == target_type:
        return value
    if name != "bitcast" or get_bit_width(source_type) != get_bit_width(target_type):
        raise UnsupportedKernelError(f"unsupported {name} from {source_type} to {target_type}")
    return convert_from_storage(
        e,
        e.emit_cast(
            "bitcast", convert_to_storage(e, value, source_type), get_storage_type(target_type)
        ),
        target_type,
    )


def _emit_float_class_test(
    e: LlvmEmitter, name: str, value: LlvmValue, element_type: str
) -> LlvmValue:
    magnitude = e.call_intrinsic("fabs", value)
    result = e.emit_compare({"isnan": "uno", "isinf": "oeq"}.get(name, "olt"), magnitude, inf)
    if name == "isnormal":
        min_exponent = {"half": -14, "double": -1022}.get(element_type, -126)
        return e.emit_binary("and", result, e.emit_compare("oge", magnitude, 2.0**min_exponent))
    return result


def _emit_integer_division(e: LlvmEmitter, name: str, a: LlvmValue, b: LlvmValue) -> LlvmValue:
    """Emit a division that cannot trap: the caller checks for `b` = 0, and INT_MIN / -1 wraps."""
    if a.element_type == "i1":
        return make_constant(0, "i1") if name.startswith("rem") else a
    signed = name.endswith("si")
    would_trap = e.emit_compare("eq", b, 0)
    if signed:
        min_integer = 1 << (get_bit_width(a.element_type) - 1)
        overflows = e.emit_binary(
            "and", e.emit_compare("eq", a, min_integer), e.emit_compare("eq", b, -1)
        )
        would_trap = e.emit_binary("or", would_trap, overflows)
    if not b.text.isdigit() or b.text == "0":
        b = e.emit_select(would_trap, 1, b)
    sign = "s" if signed else "u"
    if name.startswith("rem"):
        return e.emit_binary(f"{sign}rem", a, b)
    quotient = e.emit_binary(f"{sign}div", a, b)
    if name.startswith("div"):
        return quotient
    needs_adjustment = e.emit_compare("ne", e.emit_binary("mul", quotient, b), a)
    is_floor = name.startswith("floor")
    if signed:
        has_rounding_sign = e.emit_compare(
            "slt" if is_floor else "sge", e.emit_binary("xor", a, b), 0
        )
        needs_adjustment = e.emit_binary("and", needs_adjustment, has_rounding_sign)
    return e.emit_binary(
        "sub" if is_floor else "add",
        quotient,
        e.emit_cast("zext", needs_adjustment, a.element_type),
    )


def _emit_shift(e: LlvmEmitter, name: str, a: LlvmValue, amount: LlvmValue) -> LlvmValue:
    """Emit a shift. An `amount` of at least the bit width shifts out every bit."""
    max_amount = get_bit_width(a.element_type) - 1
    if name == "shrsi":
        return e.emit_binary("ashr", a, e.call_intrinsic("umin", amount, max_amount))
    shifted = e.emit_binary("shl" if name == "shli" else "lshr", a, amount)
    return e.emit_select(e.emit_compare("ule", amount, max_amount), shifted, 0)


def _emit_extended_arithmetic(
    e: LlvmEmitter, name: str, a: LlvmValue, b: LlvmValue, is_high_result: bool
) -> LlvmValue:
    low = e.emit_binary(name[:3], a, b)
    if not is_high_result:
        return low
    if name == "addui_extended":
        return e.emit_compare("ult", low, a)
    width = get_bit_width(a.element_type)
    wide = [
        _emit_integer_cast(e, x, f"i{2 * width}", signed=name == "mulsi_extended") for x in (a, b)
    ]
    return e.emit_cast(
        "trunc", e.emit_binary("lshr", e.emit_binary("mul", *wide), width), a.element_type
    )


def _emit_float_power(e: LlvmEmitter, base: LlvmValue, exponent: LlvmValue) -> LlvmValue:
    if exponent.text.isdigit() and int(exponent.text) <= _MAX_EXPANDED_EXPONENT:
        result = make_constant(1.0, base.element_type)
        for _ in range(int(exponent.text)):
            result = e.emit_binary("fmul", result, base)
        return result
    # A large odd exponent becomes an even `double`, so the sign is restored separately.
    wide = e.emit_cast("fpext", base, "double")
    power = call_libm(e, "pow", [wide, e.emit_cast("sitofp", exponent, "double")])
    return e.emit_select(
        e.emit_cast("trunc", exponent, "i1"), e.call_intrinsic("copysign", power, wide), power
    )


def _emit_integer_power(e: LlvmEmitter, base: LlvmValue, exponent: LlvmValue) -> LlvmValue:
    """Emit exponentiation by squaring. A negative `exponent` yields 0 unless `base` is 1 or -1."""
    lane_count = max(base.lane_count, exponent.lane_count)
    one = make_constant(1, base.element_type)
    result, square, remaining_bits = (
        e.create_variable(value, lane_count) for value in (one, base, exponent)
    )
    with e.emit_loop(get_bit_width(base.element_type)):
        factor = e.emit_select(
            e.emit_cast("trunc", remaining_bits.load_value(), "i1"), square.load_value(), 1
        )
        result.store_value(e.emit_binary("mul", result.load_value(), factor))
        square.store_value(e.emit_binary("mul", square.load_value(), square.load_value()))
        remaining_bits.store_value(_emit_shift(e, "shrui", remaining_bits.load_value(), one))
    is_unit = e.emit_binary("or", e.emit_compare("eq", base, 1), e.emit_compare("eq", base, -1))
    return e.emit_select(
        e.emit_binary("or", is_unit, e.emit_compare("sge", exponent, 0)), result.load_value(), 0
    )
