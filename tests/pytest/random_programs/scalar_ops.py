"""Families that cover every `arith`, `math` and `complex` op, and linalg's elementwise ops."""

from dataclasses import replace
from itertools import product

import numpy as np
from random_programs.builder import (
    DTYPES,
    INTEGER_BITS,
    MAX_EXACT_INTEGER,
    TensorValue,
    join_commas,
    require,
)

from xdsl_shard.dialects.patches.arith import RoundingMode
from xdsl_shard.dialects.patches.linalg import bodies, einsums

# A signature is "operand types:result types". Besides these letters, `x` is the type of the
# family's operand, `d` a nonzero value of that type, and `a` a new argument of that type.
_TYPES_BY_LETTER = {"b": "i1", "n": "i32", "w": "i64", "r": "f32"}
_INTEGER_OPS = {
    "x,x:x": "arith: addi subi muli andi ori xori maxsi minsi maxui minui shli shrsi shrui",
    "x,d:x": "arith: divsi divui remsi remui floordivsi ceildivsi ceildivui",
    "d,x:x": "math: ipowi",
    "x:x": "math: absi ctlz cttz ctpop",
    "x,x:x,b": "arith: addui_extended",
    "x,x:x,x": "arith: mulsi_extended mului_extended",
    "x,x:b": "arith: cmpi",
}
_FLOAT_OPS = {
    "x,x:x": "arith: addf subf mulf divf remf maximumf minimumf; math: atan2 powf",
    "x:x": "math: absf acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 "
    "floor log log10 log1p log2 round roundeven rsqrt sin sinh sqrt tan tanh trunc",
    "x,a:x": "math: copysign",
    "x,x,x:x": "math: fma clampf",
    "x,n:x": "math: fpowi",
    "x:b": "math: isfinite isinf isnan isnormal",
    "x:x,x": "math: sincos",
    "x,x:b": "arith: cmpf",
}
_COMPLEX_OPS = {
    "x,x:x": "complex: add sub mul div pow atan2",
    "x:x": "complex: conj cos exp expm1 log log1p neg rsqrt sign sin sqrt tan tanh",
    "x:r": "complex: abs angle im re",
    "x,x:b": "complex: eq neq",
    "a:w": "complex: bitcast",
    "r,r:x": "complex: create",
}
_PREDICATE_COUNTS = {"arith.cmpi": 10, "arith.cmpf": 16}
_EXACT_FLAG_OPS = ("arith.divsi", "arith.divui", "arith.shrsi", "arith.shrui")


def _choose_op(b, signatures):
    ops = [
        (f"{dialect.strip()}.{name}", *(side.split(",") for side in signature.split(":")))
        for signature, text in signatures.items()
        for dialect, names in (group.split(":") for group in text.split(";"))
        for name in names.split()
    ]
    return b.choose(*ops)


def _add_nonzero_argument(b, x):
    draw = b.make_sampler(x.shape, x.element)
    return b.add_argument(x.shape, x.element, lambda r: np.where(y := draw(r), y, np.ones_like(y)))


def _ensure_exact_zero_signs(b, x):
    """Return `x`, or a new argument if its zero signs may vary, which division would expose."""
    return x if x.exact_zero_signs or not x.is_float else b.add_argument(x.shape, x.element)


def _scale_by_quarter(b, x):
    """Usually multiply float `x` by 0.25, to exercise rounding. The result must not be summed."""
    if not x.is_float or b.draw_bool(0.3):
        return x
    quarter = f"arith.constant 0.25 : {x.element}"
    return b.emit_elementwise(
        x, lambda p: b.emit(f"arith.mulf {p}, {b.emit(quarter)} : {x.element}"), x
    )


def _create_operands(b, x, letters):
    def create_operand(index, letter):
        if letter == "d":
            return _add_nonzero_argument(b, x)
        if letter == "a":
            return b.add_argument(x.shape, x.element)
        is_first = letter == "x" and "x" not in letters[:index]
        value = (
            x if is_first else b.choose_operand(x.shape, _TYPES_BY_LETTER.get(letter, x.element))
        )
        return _scale_by_quarter(b, b.clamp_to_bound(_ensure_exact_zero_signs(b, value), 12))

    return [create_operand(*pair) for pair in enumerate(letters)]


def _make_result_template(x, element):
    return TensorValue("", x.shape, element, is_inexact=element not in INTEGER_BITS)


def generate_scalar_op(b, x):
    """Emit a scalar op, either directly on tensors or in the body of a generic."""
    is_complex = x.element.startswith("complex")
    require(is_complex or x.is_float or x.element in INTEGER_BITS)
    signatures = _COMPLEX_OPS if is_complex else _FLOAT_OPS if x.is_float else _INTEGER_OPS
    name, operand_letters, result_letters = _choose_op(b, signatures)
    require(x.element != "index" or (name.startswith("arith") and "extended" not in name))
    operands = _create_operands(b, x, operand_letters)
    results = [
        _make_result_template(x, _TYPES_BY_LETTER.get(letter, x.element))
        for letter in result_letters
    ]
    predicate = b.draw_int(0, _PREDICATE_COUNTS.get(name, 1) - 1)
    properties = f"<{{predicate = {predicate} : i64}}>" if name in _PREDICATE_COUNTS else ""
    if name in _EXACT_FLAG_OPS and b.draw_bool(0.5):
        properties = "<{isExact}>"

    def emit_op(names, get_type):
        operand_types, result_types = (
            join_commas(map(get_type, values)) for values in (operands, results)
        )
        text = (
            f'"{name}"({join_commas(names)}) {properties} : ({operand_types}) -> ({result_types})'
        )
        return b.emit(text, len(results))

    if is_complex or b.draw_bool(0.6):
        dims = range(x.rank)
        outputs = [b.bind_name(y, b.emit_empty(y.shape, y.element).name) for y in results]
        generic_results = b.emit_generic(
            x.rank,
            [(value, dims) for value in operands],
            [(value, dims) for value in outputs],
            lambda *names: emit_op(names[: len(operands)], lambda value: value.element),
        )
        return generic_results if len(results) > 1 else [generic_results]
    names = emit_op([value.name for value in operands], b.format_type)
    return [b.bind_name(*pair) for pair in zip(results, names if len(results) > 1 else [names])]


def generate_named_elementwise(b, x):
    require(x.element not in ("i1", "index"))
    integer_ops = ("add", "sub", "mul", "div", "div_unsigned", "max", "min", "select")
    name = b.choose(*(einsums.ELEMENTWISE if x.is_float else integer_ops))
    require(not x.is_float or name != "div_unsigned")
    function = einsums.FUNCTION_ALIASES.get(name, name)
    letters = ["x", "xd" if "div" in name and not x.is_float else "xx", "bxx"]
    operands = _create_operands(b, x, letters[bodies.get_arity(function) - 1])
    head = name
    if b.draw_bool(0.3):
        head = f"elementwise kind=#linalg.elementwise_kind<{function}>"
    output = b.emit_empty(x.shape, x.element)
    text = f"linalg.{head} ins({b.format_operands(*operands)}) outs({b.format_operands(output)}) ->"
    return [b.emit_tensor(_make_result_template(x, x.element), text)]


def generate_conversion(b, x):
    """Emit a type conversion of the unclamped `x`, which may round, wrap or saturate."""
    require(x.element != "index")
    target = b.choose(*MAX_EXACT_INTEGER, *INTEGER_BITS)
    if b.draw_bool(0.25):
        # The bit pattern of a computed NaN is unspecified.
        source = b.add_argument(x.shape, x.element) if x.is_float else x
        same_width_types = [
            ("f16", "bf16", "i16"),
            ("f32", "i32"),
            ("f64", "i64"),
            ("i8",),
            ("i1",),
        ]
        target = b.choose(*next(names for names in same_width_types if x.element in names))
        dialect = (
            "arith" if x.is_float or target in MAX_EXACT_INTEGER else b.choose("arith", "tensor")
        )
        text = f"{dialect}.bitcast {source.name} : {b.format_type(x)} to"
        return [b.emit_tensor(_make_result_template(x, target), text)]
    if target == "index":
        require(not x.is_float)
        return [
            b.emit_tensor(
                _make_result_template(x, target),
                f"arith.index_castui {x.name} : {b.format_type(x)} to",
            )
        ]
    require({x.element, target} != {"f16", "bf16"})
    x, output = _scale_by_quarter(b, x), b.emit_empty(x.shape, target)
    cast = f"{{cast = #linalg.type_fn<cast_{b.choose('signed', 'unsigned')}>}}"
    text = f"linalg.copy {cast} ins({b.format_operands(x)}) outs({b.format_operands(output)}) ->"
    return [
        b.emit_tensor(
            replace(_make_result_template(x, target), exact_zero_signs=x.exact_zero_signs), text
        )
    ]


def generate_truncf_with_rounding_mode(b, x):
    """
    Emit `arith.truncf` on a new argument, so that its input does not depend on earlier rounding.
    """
    require(x.is_float)
    source, target = b.choose(("f64", "f32"), *product(("f64", "f32"), ("f16", "bf16")))
    wide = b.add_argument(x.shape, source, lambda r: r.normal(size=x.shape).astype(DTYPES[source]))
    mode = b.choose(*RoundingMode).name.lower()
    return [
        b.emit_tensor(
            _make_result_template(x, target),
            f"arith.truncf {wide.name} {mode} : {b.format_type(wide)} to",
        )
    ]


def generate_fill_rng(b, x):
    require(x.rank == 2 and x.is_float)
    scalars = join_commas(
        [b.emit_constant(1, "f64"), b.emit_constant(9, "f64"), b.emit_scalar("i32")]
    )
    text = f"linalg.fill_rng_2d ins({scalars} : f64, f64, i32) outs({b.format_operands(x)}) ->"
    return [b.emit_tensor(_make_result_template(x, x.element), text)]
