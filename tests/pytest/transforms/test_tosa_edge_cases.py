"""TOSA ops on extreme floats, `i1` and unsigned types, and dynamic sizes."""

import numpy as np
import pytest
from programs import assert_results, count_collectives
from tosa_cases import TosaCase

import xdsl_shard
from xdsl_shard import InputError, Plan, RunError, parse_module
from xdsl_shard.api.pipeline import Pipeline

AXIS = {"axis": "0 : i32"}
A, B = np.array([False, False, True, True]), np.array([False, True, False, True])
PAIRS = np.stack([A, B])


def assert_case_result(case, expected):
    assert_results(case.to_text(np.shape(expected)), case.arguments, [expected], ["v0"])


@pytest.mark.parametrize("mode", ["PROPAGATE", "IGNORE"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_argmax_of_extreme_floats(dtype, mode):
    max_value, inf, nan = np.finfo(dtype).max, np.inf, np.nan
    first = [max_value, inf, -inf, -0.0, 0.0, -2, inf, nan, -nan, -inf]
    second = [inf, max_value, -max_value, 0.0, -0.0, -1, -nan, inf, nan, -inf]
    expected = [1, 0, 1, 0, 0, 1, *([1, 0] if mode == "PROPAGATE" else [0, 1]), 0, 0]
    case = TosaCase("argmax", [dtype([first, second])], AXIS | {"nan_mode": mode}, np.int32)
    assert_case_result(case, expected)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (TosaCase("maximum", [A, B]), A | B),
        (TosaCase("minimum", [A, B]), A & B),
        (TosaCase("greater", [A, B]), A & ~B),
        (TosaCase("greater_equal", [A, B]), A | ~B),
        (TosaCase("equal", [A, B]), A == B),
        (TosaCase("mul", [A, B, np.int8(0)]), A & B),
        (TosaCase("abs", [A]), A),
        (TosaCase("bitwise_not", [A]), ~A),
        (TosaCase("reduce_max", [PAIRS], AXIS), [A | B]),
        (TosaCase("reduce_min", [PAIRS], AXIS), [A & B]),
        (TosaCase("reduce_product", [PAIRS], AXIS), [A & B]),
        (TosaCase("argmax", [PAIRS], AXIS, np.int32), [0, 1, 0, 0]),
        (
            TosaCase("max_pool2d", [PAIRS.reshape(1, 2, 4, 1)], {"kernel": "array<i64: 2, 1>", "stride": "array<i64: 2, 1>", "pad": "array<i64: 1, 1, 0, 0>"}),
            PAIRS.reshape(1, 2, 4, 1),
        ),
    ],
    ids=lambda value: getattr(value, "name", ""),
)  # fmt: skip
def test_i1_ops_order_false_before_true(case, expected):
    assert_case_result(case, expected)


@pytest.mark.parametrize(
    "case",
    [
        *(TosaCase(name, [A, B]) for name in ("add", "sub", "intdiv", "logical_left_shift")),
        TosaCase("clz", [A]),
        TosaCase("reduce_sum", [PAIRS], AXIS),
    ],
    ids=lambda case: case.name,
)
def test_arithmetic_in_i1_is_rejected(case):
    with pytest.raises(InputError, match=rf"tosa\.{case.name}: .*result of i1; use a logical op"):
        parse_module(case.to_text())


@pytest.mark.parametrize(
    ("source", "target", "zero_points", "values", "expected"),
    [
        ("ui8", "i8", (128, 0), np.uint8([0, 127, 200, 255]), [-128, -2, 127, 127]),
        ("i8", "ui8", (0, 128), np.int8([-128, -1, 36, 127]), [0, 126, 200, 255]),
        ("ui16", "i16", (32768, 0), np.uint16([0, 32767, 40000, 65535]), [-32768, -2, 14464, 32767]),
        ("i16", "ui16", (0, 32768), np.int16([-32768, -1, 9000, 32767]), [0, 32766, 50768, 65535]),
    ],
)  # fmt: skip
def test_rescale_of_unsigned_types(source, target, zero_points, values, expected):
    constants = [(2**30, "i32"), (29, "i8"), *zip(zero_points, (source, target))]
    types = [f"tensor<1x{element}>" for _, element in constants]
    lines = "\n".join(
        f'%c{index} = "tosa.const"() <{{values = dense<{n}> : {t}}}> : () -> {t}'
        for index, ((n, _), t) in enumerate(zip(constants, types))
    )
    input_type, output_type = f"tensor<4x{source}>", f"tensor<4x{target}>"
    flags = f"input_unsigned = {source[0] == 'u'}, output_unsigned = {target[0] == 'u'}".lower()
    text = f"""func.func @main(%x: {input_type}) -> {output_type} {{
      {lines}
      %y = tosa.rescale %x, %c0, %c1, %c2, %c3 {{scale32 = true, rounding_mode = SINGLE_ROUND, per_channel = false, {flags}}}
        : ({input_type}, {", ".join(types)}) -> {output_type}
      return %y : {output_type}
    }}"""
    assert_results(text, [values], [expected], ["x"])


@pytest.mark.parametrize("condition", [False, True])
def test_cond_if_with_inputs(condition):
    t = "tensor<?xi32>"
    text = f"""func.func @main(%c: tensor<1xi1>, %x: {t}, %y: {t}) -> ({t}, {t}) {{
      %r:2 = tosa.cond_if %c (%a = %x, %b = %y) : tensor<1xi1> ({t}, {t}) -> ({t}, {t}) {{
      ^bb0(%a: {t}, %b: {t}):
        %sum = tosa.add %a, %b : ({t}, {t}) -> {t}
        tosa.yield %sum, %a : {t}, {t}
      }} else {{
      ^bb0(%a: {t}, %b: {t}):
        %difference = tosa.sub %b, %a : ({t}, {t}) -> {t}
        tosa.yield %a, %difference : {t}, {t}
      }}
      return %r#0, %r#1 : {t}, {t}
    }}"""
    x, y = np.int32([1, 2, 3]), np.int32([10])
    expected = [x + y, x] if condition else [x, y - x]
    program = assert_results(text, [np.array([condition]), x, y], expected, ["x"])
    assert not count_collectives(program)


def build_sum_of_slices(second_size):
    t, second = "tensor<?x2xi32>", f"tensor<{second_size}x2xi32>"
    return f"""func.func @main(%x: tensor<4x2xi32>, %y: tensor<4x2xi32>, %m: index, %n: index) -> {t} {{
      %a = tensor.extract_slice %x[0, 0] [%m, 2] [1, 1] : tensor<4x2xi32> to {t}
      %b = tensor.extract_slice %y[0, 0] [{"%n" if second_size == "?" else 4}, 2] [1, 1] : tensor<4x2xi32> to {second}
      %sum = tosa.add %a, %b : ({t}, {second}) -> {t}
      return %sum : {t}
    }}"""


X = np.arange(8, dtype=np.int32).reshape(4, 2)


@pytest.mark.filterwarnings("ignore::xdsl_shard.ReplicationWarning")
@pytest.mark.parametrize("second_size", ["?", 4])
def test_data_dependent_size_of_one_is_broadcast(second_size):
    plan = Plan({"x": 2}, {"x": ["x"], "y": ["x"]}, {})
    program = xdsl_shard.compile(parse_module(build_sum_of_slices(second_size)), plan)
    sizes = [(1, 4), (4, 4), *([(3, 1), (1, 1), (0, 1), (1, 0)] if second_size == "?" else [])]
    for m, n in sizes:
        np.testing.assert_array_equal(program(X, 10 * X, m, n)[0].gather(), X[:m] + 10 * X[:n])
    with pytest.raises(RunError):
        program(X, X, 2, 4)


def test_ir_lowered_with_dynamic_sizes_broadcasts():
    module = parse_module(TosaCase("sub", [X, X]).to_text(dynamic=True))
    Pipeline(module, Plan({"x": 2}, {"v0": ["x"]}, {})).lower_to("annotated")
    program = xdsl_shard.compile(parse_module(str(module)))
    for a, b in ((X, X[:1]), (X[:1], X[:, :1]), (X, X[::-1])):
        np.testing.assert_array_equal(program(a, b)[0].gather(), a - b)


def test_provably_equal_sizes_emit_no_broadcast_branch():
    t = "tensor<?xf32>"
    module = parse_module(f"""func.func @main(%x: {t}) -> {t} {{
      %y = tosa.exp %x : ({t}) -> {t}
      %z = tosa.add %x, %y : ({t}, {t}) -> {t}
      return %z : {t}
    }}""")
    assert "scf.if" not in str(Pipeline(module).lower_to("annotated"))
