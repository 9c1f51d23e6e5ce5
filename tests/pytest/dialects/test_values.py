"""Results of syntax that upstream xDSL lacks, on the reference and on sharded native kernels."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from programs import assert_results
from xdsl.transforms.canonicalize import CanonicalizePass

import xdsl_shard
from xdsl_shard import InputError, evaluate, make_context, parse_module

DTYPES = {"f64": np.float64, "f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
ROUNDING_MODES = ("to_nearest_even", "downward", "upward", "toward_zero", "to_nearest_away")


def test_divisions_and_shifts_accept_exact_flag():
    tensor_type = "tensor<4xi8>"
    text = f"""func.func @main(%a: {tensor_type}, %b: {tensor_type}) -> ({tensor_type}, {tensor_type}, {tensor_type}, {tensor_type}) {{
      %0 = arith.divsi %a, %b exact : {tensor_type}
      %1 = arith.divui %a, %b exact : {tensor_type}
      %2 = arith.shrsi %a, %b exact : {tensor_type}
      %3 = arith.shrui %a, %b exact : {tensor_type}
      return %0, %1, %2, %3 : {tensor_type}, {tensor_type}, {tensor_type}, {tensor_type}
    }}"""
    expected = [[-4, 4, -32, 0], [124, 4, 32, 0], [-2, 1, -8, 0], [62, 1, 8, 0]]
    assert_results(text, [np.int8([-8, 16, -128, 0]), np.int8([2, 4, 4, 1])], expected, ["a"])


def round_exactly(value, dtype, mode):
    """Round `value` to `dtype` in rounding mode `mode`, using rational arithmetic."""
    if not np.isfinite(value) or value == 0:
        return value
    info, is_negative = ml_dtypes.finfo(dtype), value < 0
    ulp = Fraction(2) ** (max(int(np.frexp(value)[1]) - 1, info.minexp) - info.nmant)
    count, remainder = divmod(abs(Fraction(value)), ulp)
    is_away_from_zero = mode == ("downward" if is_negative else "upward")
    if mode.startswith("to_nearest"):
        rounds_tie_up = mode == "to_nearest_away" or count % 2
        count += remainder > ulp / 2 or (remainder == ulp / 2 and rounds_tie_up)
    else:
        count += is_away_from_zero and remainder > 0
    magnitude, max_finite = count * ulp, float(info.max)
    if magnitude > max_finite:
        magnitude = np.inf if is_away_from_zero or mode.startswith("to_nearest") else max_finite
    return -float(magnitude) if is_negative else float(magnitude)


@pytest.mark.parametrize(
    ("source", "target"),
    [("f64", "f32"), ("f64", "f16"), ("f64", "bf16"), ("f32", "f16"), ("f32", "bf16")],
)
def test_truncf_rounding_modes_match_exact_rounding(source, target):
    info, source_dtype = ml_dtypes.finfo(DTYPES[target]), DTYPES[source]
    epsilon, tiny, max_finite = map(float, (info.eps, info.smallest_subnormal, info.max))
    max_ulp = epsilon * 2.0 ** (info.maxexp - 1)
    values = [0.1, *(1 + epsilon * n / 2 for n in range(4)), *(tiny * n / 2 for n in range(6))]
    x = source_dtype([*values, 2 - epsilon / 2, max_finite, max_finite + max_ulp / 2, np.inf])
    x = np.concatenate([x, np.nextafter(x, source_dtype(0)), np.nextafter(x, source_dtype(np.inf))])
    x = np.concatenate([x, -x, source_dtype([np.nan])])
    source_type, target_type = (f"tensor<{len(x)}x{element}>" for element in (source, target))
    ops = "\n".join(
        f"%{mode} = arith.truncf %x {mode} : {source_type} to {target_type}"
        for mode in ROUNDING_MODES
    )
    types = ", ".join([target_type] * len(ROUNDING_MODES))
    names = ", ".join(f"%{mode}" for mode in ROUNDING_MODES)
    text = f"func.func @main(%x: {source_type}) -> ({types}) {{ {ops}\n return {names} : {types} }}"
    expected = [
        [round_exactly(n, DTYPES[target], mode) for n in x.tolist()] for mode in ROUNDING_MODES
    ]
    assert_results(text, [x], expected, ["x"], device_count=3)


def build_loop(element, bounds=None, keyword="unsigned"):
    """
    Return a function that adds the induction variable to `%x` in a tensor loop and in a linalg
    body.
    """
    tensor_type, names = "tensor<4xi64>", ("%low", "%high", "%step")
    parameters = "" if bounds else "".join(f", {name}: {element}" for name in names)
    constants = [f"{x} = arith.constant {n} : {element}" for x, n in zip(names, bounds or ())]
    cast = {"index": "arith.index_cast", "i64": "arith.bitcast"}.get(element, "arith.extsi")
    loop_header = f"scf.for {keyword} %i = %low to %high step %step iter_args"
    return f"""func.func @main(%x: {tensor_type}{parameters}) -> ({tensor_type}, {tensor_type}) {{
      {" ".join(constants)}
      %outer = {loop_header}(%sum = %x) -> {tensor_type} : {element} {{
        %wide = {cast} %i : {element} to i64
        %splat = tensor.splat %wide : {tensor_type}
        %next = arith.addi %sum, %splat : {tensor_type}
        scf.yield %next : {tensor_type}
      }}
      %inner = linalg.generic {{indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]}} outs(%x : {tensor_type}) {{
      ^bb0(%element: i64):
        %total = {loop_header}(%sum = %element) -> i64 : {element} {{
          %wide = {cast} %i : {element} to i64
          %next = arith.addi %sum, %wide : i64
          scf.yield %next : i64
        }}
        linalg.yield %total : i64
      }} -> {tensor_type}
      return %outer, %inner : {tensor_type}, {tensor_type}
    }}"""


@pytest.mark.parametrize(
    ("element", "keyword", "bounds", "induction_values"),
    [
        ("i8", "unsigned", (100, -56, 25), [100, 125, -106, -81]),
        ("i8", "unsigned", (-2, 3, 1), []),
        ("i8", "unsigned", (1, -1, -56), [1, -55]),
        ("i8", "", (100, 127, 20), [100, 120]),
        ("i32", "unsigned", (2**31 - 1, -(2**31), 1), [2**31 - 1]),
        ("index", "unsigned", (5, -1, 2**63 - 1), [5, 4 - 2**63]),
    ],
)
def test_induction_values_respect_signedness_and_width(element, keyword, bounds, induction_values):
    x = np.arange(4)
    expected = [x + sum(induction_values)] * 2
    assert_results(build_loop(element, None, keyword), [x, *bounds], expected, ["x"])
    text = build_loop(element, bounds, keyword)
    assert_results(text, [x], expected, ["x"])
    CanonicalizePass().apply(make_context(), module := parse_module(text))
    np.testing.assert_array_equal(evaluate(module, [x]), expected)


def test_cost_uses_unsigned_trip_count():
    text = """shard.grid @g(shape = 2)
    func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
      %low = arith.constant 100 : i8
      %high = arith.constant 250 : i8
      %step = arith.constant 50 : i8
      %y = scf.for unsigned %i = %low to %high step %step iter_args(%a = %x) -> tensor<4xf32> : i8 {
        %b = shard.all_reduce %a on @g grid_axes = [0] : tensor<4xf32> -> tensor<4xf32>
        scf.yield %b : tensor<4xf32>
      }
      return %y : tensor<4xf32>
    }"""
    (collective,) = xdsl_shard.compile(parse_module(text), spmd=True).cost().collectives
    assert collective.count == 3


def build_sparse(literal, tensor_type):
    return f"""func.func @main(%flags: {tensor_type.rpartition("x")[0]}xi1>, %x: {tensor_type}) -> {tensor_type} {{
      %constant = arith.constant sparse<{literal}> : {tensor_type}
      %y = arith.select %flags, %constant, %x : {tensor_type.rpartition("x")[0]}xi1>, {tensor_type}
      return %y : {tensor_type}
    }}"""


@pytest.mark.parametrize(
    ("literal", "tensor_type", "expected"),
    [
        ("[[0, 1], [1, 0], [0, 1]], [1.5, 0xFF800000, 3.0]", "tensor<2x2xf32>", [[0, 1.5], [-np.inf, 0]]),
        ("1, 2.0", "tensor<2x2xbf16>", [[0, 0], [0, 2]]),
        ("", "tensor<3xf64>", [0.0, 0.0, 0.0]),
        ("[3, 1], [4, -5]", "tensor<4xi8>", [0, -5, 0, 4]),
        ('[[1], [2]], "0x0100000002000000"', "tensor<3xi32>", [0, 1, 2]),
        ("[[0], [2]], true", "tensor<3xi1>", [True, False, True]),
    ],
)  # fmt: skip
def test_sparse_constant_evaluates_to_dense_values(literal, tensor_type, expected):
    x = np.ones(np.shape(expected), np.asarray(expected).dtype if "f" not in tensor_type else float)
    assert_results(build_sparse(literal, tensor_type), [x != 0, x], [expected], ["x"])


@pytest.mark.parametrize(
    ("literal", "message"),
    [
        ("[[0, 2]], [1.0]", r"sparse index \[0, 2\] is outside shape \[2, 2\]"),
        ("[[0, -1]], [1.0]", "is outside shape"),
        ("[0, 1], [1.0]", "expected 2 coordinate"),
        ("[[0, 1]], [1.0, 2.0]", "expected 1 sparse value"),
    ],
)
def test_invalid_sparse_constant_is_rejected(literal, message):
    with pytest.raises(InputError, match=f"<text>:2:.*{message}"):
        parse_module(build_sparse(literal, "tensor<2x2xf32>"))
