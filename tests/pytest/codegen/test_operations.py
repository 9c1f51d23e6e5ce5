"""Each scalar op on edge-case values, against the reference."""

import ml_dtypes
import numpy as np
import pytest
from codegen.harness import DTYPES, GenericOpHarness, assert_identical
from xdsl.dialects.arith import CMPF_COMPARISON_OPERATIONS, CMPI_COMPARISON_OPERATIONS

INTEGER_TYPES = ["i1", "i8", "i16", "i32", "i64"]
FLOAT_TYPES = ["bf16", "f16", "f32", "f64"]


def get_edge_cases(element):
    dtype = DTYPES[element]
    if element == "i1":
        return np.array([False, True])
    if element in INTEGER_TYPES:
        info = np.iinfo(dtype)
        values = [0, 1, -1, 2, -2, 3, 7, -7, 100, info.bits - 1, info.bits, info.max, info.min]
        return np.array([*values, info.min + 1], dtype)
    info = ml_dtypes.finfo(dtype)
    magnitudes = [
        0,
        0.1,
        0.5,
        1,
        1.5,
        2.5,
        3,
        100.7,
        300,
        info.max,
        info.smallest_subnormal,
        np.inf,
    ]
    return np.array([*map(float, magnitudes), *(-float(x) for x in magnitudes), np.nan]).astype(
        dtype
    )


def build_elementwise(lines, inputs, result_type, size):
    """Return a harness with one result per op in `lines`, so that one kernel tests them all."""
    inputs = [np.resize(array, size) for array in inputs]
    result_types = [result_type] * len(lines) if isinstance(result_type, str) else result_type
    body = "\n".join(f"%r{i} = {line}" for i, line in enumerate(lines))
    body += f"\nlinalg.yield {', '.join(f'%r{i}' for i in range(len(lines)))} : {', '.join(result_types)}"
    outs = [np.zeros(size, DTYPES[element]) for element in result_types]
    return GenericOpHarness("i", ";".join("i" * (len(inputs) + len(outs))), body, inputs, outs)


def check_ops(lines, inputs, result_type, compare=assert_identical):
    """
    Compare `lines` with the reference in a vectorized kernel with a tail, and in a scalar kernel.
    """
    vectors = build_elementwise(lines, inputs, result_type, max(len(inputs[0]), 1029))
    expected = vectors.run_reference()
    for line, actual, expected_result in zip(lines, vectors.run_native(), expected):
        print(line)
        compare(actual, expected_result)
    step = len(inputs[0]) // 3 + 1
    scalars = build_elementwise(lines, [array[::step] for array in inputs], result_type, 2)
    for actual, expected_result in zip(scalars.run_native(), expected):
        compare(actual, expected_result[::step][:2])


def build_all_pairs(left, right):
    return [array.ravel() for array in np.meshgrid(left, right)]


def assert_close(actual, expected):
    info = ml_dtypes.finfo(actual.dtype)
    tolerance = {"rtol": 4 * float(info.eps), "atol": 2 * float(info.smallest_subnormal)}
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), **tolerance)
    zeros = (actual == 0) & (expected == 0)
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))


@pytest.mark.parametrize("element", INTEGER_TYPES)
def test_integer_arithmetic_matches_reference(element):
    names = "addi subi muli andi ori xori minsi maxsi minui maxui shli shrui shrsi"
    lines = [f"arith.{name} %a, %b : {element}" for name in names.split()]
    lines += [f"math.{name} %a : {element}" for name in ("absi", "ctlz", "cttz", "ctpop")]
    check_ops(lines, build_all_pairs(get_edge_cases(element), get_edge_cases(element)), element)


@pytest.mark.parametrize("element", INTEGER_TYPES)
def test_integer_division_and_power_match_reference(element):
    names = "divsi divui remsi remui floordivsi ceildivsi ceildivui"
    lines = [f"arith.{name} %a, %b : {element}" for name in names.split()]
    values = get_edge_cases(element)
    check_ops(
        [*lines, f"math.ipowi %b, %a : {element}"],
        build_all_pairs(values, values[values != 0]),
        element,
    )


@pytest.mark.parametrize("element", INTEGER_TYPES[1:])
def test_extended_arithmetic_matches_reference(element):
    body = f"""%sum, %carry = arith.addui_extended %a, %b : {element}, i1
        %low, %signed = arith.mulsi_extended %a, %b : {element}
        %same, %unsigned = arith.mului_extended %a, %b : {element}
        linalg.yield %sum, %low, %signed, %unsigned, %carry : {element}, {element}, {element}, {element}, i1"""
    a, b = build_all_pairs(get_edge_cases(element), get_edge_cases(element))
    GenericOpHarness(
        "i", "i;i;i;i;i;i;i", body, [a, b], [a, a, a, a, a != 0]
    ).check_against_reference()


@pytest.mark.parametrize("element", INTEGER_TYPES + FLOAT_TYPES)
def test_comparisons_match_reference(element):
    name, predicates = "cmpi", CMPI_COMPARISON_OPERATIONS
    if element in FLOAT_TYPES:
        name, predicates = "cmpf", CMPF_COMPARISON_OPERATIONS
    lines = [f"arith.{name} {predicate}, %a, %b : {element}" for predicate in predicates]
    check_ops(lines, build_all_pairs(get_edge_cases(element), get_edge_cases(element)), "i1")


@pytest.mark.parametrize("element", FLOAT_TYPES)
def test_float_arithmetic_matches_reference_exactly(element):
    names = "addf subf mulf divf maximumf minimumf maxnumf minnumf remf"
    lines = [f"arith.{name} %a, %b : {element}" for name in names.split()]
    lines += [
        f"math.{name} %a : {element}"
        for name in ("absf", "ceil", "floor", "round", "roundeven", "trunc", "sqrt")
    ]
    lines += [f"arith.negf %a : {element}", f"math.copysign %a, %b : {element}"]
    check_ops(lines, build_all_pairs(get_edge_cases(element), get_edge_cases(element)), element)


@pytest.mark.parametrize("element", FLOAT_TYPES)
def test_math_functions_match_reference(element):
    names = "exp exp2 expm1 log log2 log10 log1p erf erfc cbrt rsqrt sin cos tan asin acos atan"
    names += " sinh cosh tanh asinh acosh atanh"
    lines = [f"math.{name} %a : {element}" for name in names.split()]
    lines += [f"math.{name} %a, %b : {element}" for name in ("atan2", "powf")]
    check_ops(
        lines,
        build_all_pairs(get_edge_cases(element), get_edge_cases(element)),
        element,
        assert_close,
    )


@pytest.mark.parametrize("element", ["f32", "f64"])
def test_constant_operand_gives_same_result_as_variable(element):
    """NumPy and LLVM both special-case constants, for example `pow(x, 0.5)` as `sqrt(x)`."""
    x = get_edge_cases(element)
    for value in (0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 2.0):
        lines = [
            f"{name} {operands} : {element}"
            for name in ("math.powf", "math.atan2", "arith.remf", "arith.maximumf", "arith.maxnumf")
            for operands in ("%a, %b", "%b, %a")
        ]
        expected = build_elementwise(
            lines, [x, np.full_like(x, value)], element, len(x)
        ).run_reference()
        lines = [f"arith.constant {value} : {element}", *(y.replace("%b", "%r0") for y in lines)]
        constant = build_elementwise(lines, [x], element, len(x))
        for results in (constant.run_native(), constant.run_reference()):
            for actual, expected_result in zip(results[1:], expected):
                assert_close(actual, expected_result)


@pytest.mark.parametrize("element", FLOAT_TYPES)
def test_fpowi_matches_reference(element):
    check_ops(
        [f"math.fpowi %a, %b : {element}, i32"],
        build_all_pairs(get_edge_cases(element), get_edge_cases("i32")),
        element,
        assert_close,
    )
    for exponent in (0, 1, 2, 3, -2):
        body = f"%n = arith.constant {exponent} : i64\n%r = math.fpowi %a, %n : {element}, i64\nlinalg.yield %r : {element}"
        generic = GenericOpHarness(
            "i", "i;i", body, [get_edge_cases(element)], [get_edge_cases(element)]
        )
        assert_close(*generic.run_native(), *generic.run_reference())


def test_fma_rounds_once():
    a = np.full(300, 1 + 2**-12, np.float32)
    body = "%r = math.fma %a, %a, %b : f32\nlinalg.yield %r : f32"
    (result,) = GenericOpHarness("i", "i;i;i", body, [a, -(a * a)], [a]).run_native()
    assert (result == 2**-24).all()


@pytest.mark.parametrize("source", INTEGER_TYPES + FLOAT_TYPES)
def test_casts_match_reference(source):
    casts = []
    for target in INTEGER_TYPES + FLOAT_TYPES:
        bits = [int(element.lstrip("bfi")) for element in (source, target)]
        if source in FLOAT_TYPES and target in FLOAT_TYPES:
            names = ["extf"] * (bits[0] < bits[1]) + ["truncf"] * (bits[0] > bits[1])
        elif source in FLOAT_TYPES or target in FLOAT_TYPES:
            names = [] if source in FLOAT_TYPES else ["sitofp", "uitofp"]
        else:
            names = ["extsi", "extui"] * (bits[0] < bits[1]) + ["trunci"] * (bits[0] > bits[1])
        casts += [(name, target) for name in names + ["bitcast"] * (bits[0] == bits[1])]
    lines = [f"arith.{name} %a : {source} to {target}" for name, target in casts]
    check_ops(lines, [get_edge_cases(source)], [target for _, target in casts])


@pytest.mark.parametrize(("element", "bits"), [("bf16", 8), ("f16", 11)])
def test_truncf_from_f64_rounds_once(element, bits):
    above_midpoint = np.full(2, 1 + 2.0**-bits + 2.0**-40)
    (result,) = build_elementwise(
        [f"arith.truncf %a : f64 to {element}"], [above_midpoint], element, 2
    ).run_native()
    assert float(result[0]) == 1 + 2.0 ** (1 - bits)


@pytest.mark.parametrize("source", FLOAT_TYPES)
@pytest.mark.parametrize("target", INTEGER_TYPES[1:])
def test_float_to_integer_casts_truncate_and_saturate(source, target):
    x = np.resize(get_edge_cases(source), 500)
    lines = [f"arith.{name} %a : {source} to {target}" for name in ("fptosi", "fptoui")]
    for actual, kind in zip(build_elementwise(lines, [x], target, 500).run_native(), "iu"):
        info = np.iinfo(f"{kind}{actual.itemsize}")
        numbers = np.nan_to_num(x.astype(float), posinf=1e30, neginf=-1e30)
        expected = [min(max(int(number), info.min), info.max) for number in numbers]
        assert actual.view(info.dtype).tolist() == expected


@pytest.mark.parametrize("element", FLOAT_TYPES)
def test_float_classification_matches_reference(element):
    lines = [f"math.{name} %a : {element}" for name in ("isnan", "isinf", "isfinite", "isnormal")]
    check_ops(lines, [get_edge_cases(element)], "i1")


def test_clamp_and_sincos_match_reference():
    body = """%low = arith.constant -1.0 : f32
        %high = arith.constant 2.0 : f32
        %x = math.clampf %a to [%low, %high] : f32
        %sin, %cos = math.sincos %x : f32
        linalg.yield %sin, %cos : f32, f32"""
    x = get_edge_cases("f32")
    generic = GenericOpHarness("i", "i;i;i", body, [x], [x, x])
    for actual, expected in zip(generic.run_native(), generic.run_reference()):
        assert_close(actual, expected)
