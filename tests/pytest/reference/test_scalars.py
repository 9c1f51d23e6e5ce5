import itertools
import math
import operator
from fractions import Fraction

import numpy as np
import pytest
from ml_dtypes import bfloat16
from mlir_opt import requires_mlir, run_mlir_opt
from xdsl.dialects.arith import CMPF_COMPARISON_OPERATIONS, CMPI_COMPARISON_OPERATIONS

from xdsl_shard.errors import RunError
from xdsl_shard.frontends.mlir import parse_module
from xdsl_shard.reference import evaluate

pytestmark = pytest.mark.filterwarnings("error")
FLOATS = [0.0, -0.0, 0.5, -0.5, 1.0, -1.5, 2.5, 0.1, 6e-8, 300.0, math.inf, -math.inf, math.nan]


def evaluate_op(op, types, result_type, *args, suffix=None):
    """
    Return the result of `op` on the tensors `args`, and check that `op` on their last elements
    gives its last element.
    """

    def evaluate_with_types(format_type, values):
        names = ", ".join(f"%x{n}" for n in range(len(types)))
        arguments = ", ".join(f"%x{n}: {format_type(type)}" for n, type in enumerate(types))
        signature = (suffix or "{0}").format(*map(format_type, [*types, result_type]))
        results = "%low, %r" if "extended" in op else "%r"
        text = f"""func.func @main({arguments}) -> {format_type(result_type)} {{
          {results} = {op} {names} : {signature}
          return %r : {format_type(result_type)} }}"""
        return evaluate(parse_module(text), values)[0]

    tensor_result = evaluate_with_types("tensor<?x{}>".format, args)
    np.testing.assert_equal(evaluate_with_types(str, [arg[-1] for arg in args]), tensor_result[-1])
    return tensor_result


def divide_truncating(a, b):
    return int(Fraction(a, b))


SIGNED_OPS = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "divsi": divide_truncating,
    "remsi": lambda a, b: a - b * divide_truncating(a, b),
    "floordivsi": operator.floordiv,
    "ceildivsi": lambda a, b: math.ceil(Fraction(a, b)),
    "maxsi": max,
    "minsi": min,
}
UNSIGNED_OPS = {
    "divui": operator.floordiv,
    "remui": operator.mod,
    "ceildivui": lambda a, b: math.ceil(Fraction(a, b)),
    "maxui": max,
    "minui": min,
}


def get_boundary_integers(width):
    limit = 1 << width - 1
    candidates = (-limit, -limit + 1, -7, -2, -1, 0, 1, 3, 7, limit // 3, limit - 1)
    return sorted({n for n in candidates if -limit <= n < limit})


@pytest.mark.parametrize("width", [1, 8, 32, 64])
def test_integer_ops_wrap_on_overflow(width):
    type, modulus = f"i{width}", 1 << width
    pairs = list(itertools.product(get_boundary_integers(width), repeat=2))

    def check_op(op, oracle, is_unsigned, pairs=pairs, result=type, suffix=None):
        actual = evaluate_op(op, [type] * 2, result, *zip(*pairs), suffix=suffix)
        decode = (lambda n: n % modulus) if is_unsigned else int
        expected = [int(oracle(decode(a), decode(b))) % modulus for a, b in pairs]
        assert [int(n) % modulus for n in actual] == expected, op

    for name, oracle in (SIGNED_OPS | UNSIGNED_OPS).items():
        valid_pairs = [
            (a, b) for a, b in pairs if b or name[:3] not in ("div", "rem", "flo", "cei")
        ]
        check_op(f"arith.{name}", oracle, name in UNSIGNED_OPS, valid_pairs)
    for name in CMPI_COMPARISON_OPERATIONS:
        check_op(f"arith.cmpi {name},", getattr(operator, name[-2:]), name[0] == "u", result="i1")
    shifts = [(a, b) for a, b in pairs if 0 <= b < width]
    check_op("arith.shli", operator.lshift, False, shifts)
    check_op("arith.shrsi", operator.rshift, False, shifts)
    check_op("arith.shrui", operator.rshift, True, shifts)
    check_op("math.ipowi", pow, False, shifts)
    check_op("arith.mulsi_extended", lambda a, b: a * b >> width, False)
    check_op("arith.mului_extended", lambda a, b: a * b >> width, True)
    check_op("arith.addui_extended", lambda a, b: a + b >> width, True, pairs, "i1", "{0}, {2}")


@pytest.mark.parametrize("width", [1, 8, 64])
def test_bit_counts(width):
    bit_strings = [format(n % (1 << width), f"0{width}b") for n in get_boundary_integers(width)]
    for name, count_bits in {
        "ctpop": lambda bits: bits.count("1"),
        "ctlz": lambda bits: width - len(bits.lstrip("0")),
        "cttz": lambda bits: width - len(bits.rstrip("0")),
    }.items():
        actual = evaluate_op(
            f"math.{name}", [f"i{width}"], f"i{width}", get_boundary_integers(width)
        )
        assert actual.tolist() == list(map(count_bits, bit_strings))


@pytest.mark.parametrize(
    ("op", "source", "target", "values", "expected"),
    [
        ("extsi", "i1", "i8", [False, True], [0, -1]),
        ("extui", "i1", "i8", [False, True], [0, 1]),
        ("extui", "i8", "i32", [-1], [255]),
        ("trunci", "i32", "i1", [2, 3], [False, True]),
        ("trunci", "i32", "i8", [200], [-56]),
        ("sitofp", "i1", "f32", [True], [-1]),
        ("uitofp", "i64", "f32", [-1], [2.0**64]),
        ("fptosi", "bf16", "i32", [-2.75, 2.75], [-2, 2]),
        ("fptoui", "f32", "i8", [200.5], [-56]),
        ("fptoui", "f64", "i64", [2.0**63], [-(2**63)]),
        ("index_cast", "i8", "index", [-1], [-1]),
        ("index_castui", "i8", "index", [-1], [255]),
        ("bitcast", "f32", "i32", [1.0], [0x3F800000]),
        ("truncf", "f32", "f16", [1e10], [math.inf]),
        ("truncf", "f64", "bf16", [1 + 2**-8, 1e300, 1 + 2**-8 + 2**-40], [1, math.inf, 1 + 2**-7]),
        ("truncf", "f64", "bf16", [-1e-300, -1 - 3 * 2**-8 + 2**-40], [0, -1 - 2**-7]),
    ],
)
def test_casts(op, source, target, values, expected):
    assert (
        evaluate_op(f"arith.{op}", [source], target, values, suffix="{0} to {1}").tolist()
        == expected
    )


def test_float_min_and_max_handle_signed_zeros_and_nan():
    a, b = [0.0, -0.0, math.nan, 1.0], [-0.0, 0.0, 1.0, math.nan]
    for name, expected in {
        "maximumf": "[0.0, 0.0, nan, nan]",
        "minimumf": "[-0.0, -0.0, nan, nan]",
        "maxnumf": "[0.0, 0.0, 1.0, 1.0]",
        "minnumf": "[-0.0, -0.0, 1.0, 1.0]",
    }.items():
        assert str(evaluate_op(f"arith.{name}", ["f32"] * 2, "f32", a, b).tolist()) == expected


def test_fused_multiply_add_rounds_once():
    a, b = np.random.default_rng(0).normal(size=(2, 50))
    expected = [float(Fraction(x) * Fraction(y) - Fraction(x * y)) for x, y in zip(a, b)]
    assert evaluate_op("math.fma", ["f64"] * 3, "f64", a, b, -(a * b)).tolist() == expected


def test_powers_with_negative_exponents():
    actual = evaluate_op("math.ipowi", ["i32"] * 2, "i32", [1, -1, -1, 2], [-3, -3, -2, -1])
    assert actual.tolist() == [1, -1, 1, 0]
    actual = evaluate_op("math.fpowi", ["f32", "i64"], "f32", [-2, -2], [3, -2], suffix="{0}, {1}")
    assert actual.tolist() == [-8, 0.25]


def test_integer_division_by_zero_raises():
    with pytest.raises(RunError, match=r"^<text>:2: arith.remui: integer division by zero$"):
        evaluate_op("arith.remui", ["i8"] * 2, "i8", [1, 2], [1, 0])


def test_complex_arithmetic():
    text = """func.func @main(%x: f32) -> (complex<f32>, f32) {
      %c = complex.constant [1.0 : f32, 2.0 : f32] : complex<f32>
      %z = complex.create %x, %x : complex<f32>
      %p = complex.mul %z, %c : complex<f32>
      %r = complex.abs %p : complex<f32>
      return %p, %r : complex<f32>, f32 }"""
    assert evaluate(parse_module(text), [3]) == (-3 + 9j, np.float32(math.hypot(3, 9)))


@requires_mlir
@pytest.mark.parametrize(
    ("type", "dtype"),
    [("f16", np.float16), ("bf16", bfloat16), ("f32", np.float32), ("f64", np.float64)],
)
def test_float_ops_match_mlir_constant_folding(type, dtype):
    binary_ops = [
        f"arith.{name}"
        for name in (
            "addf",
            "subf",
            "mulf",
            "divf",
            "remf",
            "maximumf",
            "minimumf",
            "maxnumf",
            "minnumf",
        )
    ]
    binary_ops += ["math.copysign", *(f"arith.cmpf {name}," for name in CMPF_COMPARISON_OPERATIONS)]
    exact_ops = [
        "arith.negf",
        *(
            f"math.{name}"
            for name in (
                "absf",
                "ceil",
                "floor",
                "round",
                "roundeven",
                "trunc",
                "isnan",
                "isinf",
                "isfinite",
                "isnormal",
            )
        ),
    ]
    approximate_ops = [
        f"math.{name}"
        for name in (
            "exp",
            "exp2",
            "expm1",
            "erf",
            "tanh",
            "sin",
            "cos",
            "atan",
            "asin",
            "acosh",
            "sinh",
        )
    ]
    a, b = np.array(list(itertools.product(FLOATS, repeat=2)), dtype).T
    tensor_type, mask_type = f"tensor<{len(a)}x{type}>", f"tensor<{len(a)}xi1>"
    ops = [f"{op} %a, %b" for op in binary_ops] + [f"{op} %a" for op in exact_ops + approximate_ops]
    types = ", ".join(mask_type if "cmpf" in op or ".is" in op else tensor_type for op in ops)
    lines = [f"%r{n} = {op} : {tensor_type}" for n, op in enumerate(ops)]
    text = f"""func.func @main() -> ({types}) {{
      %a = arith.constant dense<"0x{a.tobytes().hex()}"> : {tensor_type}
      %b = arith.constant dense<"0x{b.tobytes().hex()}"> : {tensor_type}
      {chr(10).join(lines)}
      return {", ".join(f"%r{n}" for n in range(len(ops)))} : {types} }}"""
    unfolded, folded = (
        evaluate(parse_module(t), []) for t in (text, run_mlir_opt(text, "--canonicalize"))
    )
    for op, actual, expected in zip(ops, unfolded, folded):
        actual, expected = actual.astype(float), expected.astype(float)
        if op.split()[0] in approximate_ops:
            np.testing.assert_allclose(actual, expected, rtol=3e-7, err_msg=op)
        else:
            assert str(actual.tolist()) == str(expected.tolist()), op
