"""Undefined operations raise an error with their source line, regardless of the sharding."""

import re

import numpy as np
import pytest

import xdsl_shard
from xdsl_shard.errors import RunError
from xdsl_shard.reference import evaluate

SIZE = 37
T = f"tensor<{SIZE}xi64>"


def build_source(body):
    """Wrap `body` in `@main`. `%x` is data, `%k` has one invalid element, and `%bad` equals it."""
    return f"""func.func @main(%x: {T}, %k: {T}, %bad: i64) -> {T} {{
      %e = tensor.empty() : {T}
      %at = arith.index_cast %bad : i64 to index
      {body}
      return %r : {T}
    }}"""


def build_map_op(body):
    return f"""%r = linalg.map ins(%x, %k : {T}, {T}) outs(%e : {T}) (%p: i64, %q: i64, %o: i64) {{
        %i = arith.index_cast %q : i64 to index
        {body}
        linalg.yield %y : i64
      }}"""


def build_nonzero_assertion(value):
    return f"""%zero = arith.constant 0 : i64
      %ok = arith.cmpi ne, {value}, %zero : i64
      cf.assert %ok, "it is zero" // fails"""


BOUNDS, DIVISION = "out of bounds", "integer division by zero"
HEAD = f"%head = tensor.extract_slice %x[0] [%at] [1] : {T} to tensor<?xi64>\n"
OUT_OF_BOUNDS_INDICES = (SIZE, -1, 2**40, -(2**63), 2**63 - 1)
CASES = {
    "lookup": (
        build_map_op(f"%y = tensor.extract %x[%i] : {T} // fails"),
        OUT_OF_BOUNDS_INDICES,
        BOUNDS,
    ),
    "lookup and sum": (
        build_map_op(f"%t = tensor.extract %x[%i] : {T} // fails\n%y = arith.addi %t, %p : i64"),
        OUT_OF_BOUNDS_INDICES,
        BOUNDS,
    ),
    "extract": (
        f"%y = tensor.extract %x[%at] : {T} // fails\n%r = tensor.splat %y : {T}",
        OUT_OF_BOUNDS_INDICES,
        BOUNDS,
    ),
    "insert": (
        f"%r = tensor.insert %bad into %x[%at] : {T} // fails",
        OUT_OF_BOUNDS_INDICES,
        BOUNDS,
    ),
    "extract_slice": (
        f"%s = tensor.extract_slice %x[%at] [9] [1] : {T} to tensor<9xi64> // fails\n"
        f"%r = tensor.insert_slice %s into %k[3] [9] [1] : tensor<9xi64> into {T}",
        (SIZE - 8, *OUT_OF_BOUNDS_INDICES),
        BOUNDS,
    ),
    "insert_slice": (
        f"%s = tensor.extract_slice %x[3] [9] [1] : {T} to tensor<9xi64>\n"
        f"%r = tensor.insert_slice %s into %k[%at] [9] [2] : tensor<9xi64> into {T} // fails",
        (SIZE - 16, *OUT_OF_BOUNDS_INDICES),
        BOUNDS,
    ),
    "size of a slice": (
        f"%s = tensor.extract_slice %x[3] [%at] [1] : {T} to tensor<?xi64> // fails\n"
        f"%r = tensor.insert_slice %s into %k[1] [%at] [1] : tensor<?xi64> into {T}",
        (SIZE - 2, *OUT_OF_BOUNDS_INDICES),
        BOUNDS,
    ),
    "stride of a slice": (
        f"%s = tensor.extract_slice %x[0] [9] [1] : {T} to tensor<9xi64>\n"
        f"%r = tensor.insert_slice %s into %k[0] [9] [%at] : tensor<9xi64> into {T} // fails",
        (5, 2**61, *OUT_OF_BOUNDS_INDICES),
        BOUNDS,
    ),
    "window": (
        f"{HEAD}%w = arith.constant dense<1> : tensor<2xi64>\n"
        f"%o = arith.constant dense<0> : tensor<1xi64>\n"
        f"%c = linalg.conv_1d ins(%head, %w : tensor<?xi64>, tensor<2xi64>) outs(%o : tensor<1xi64>) -> tensor<1xi64> // fails\n"
        f"%r = tensor.insert_slice %c into %k[0] [1] [1] : tensor<1xi64> into {T}",
        [1],
        BOUNDS,
    ),
    "size of an insertion": (
        f"{HEAD}%two = arith.constant 2 : index\n"
        f"%r = tensor.insert_slice %head into %k[0] [%two] [1] : tensor<?xi64> into {T} // fails",
        [3, 1],
        "",
    ),
    "expansion": (
        f"{HEAD}%one = arith.constant 1 : index\n"
        "%m = tensor.expand_shape %head [[0, 1]] output_shape [%one, 2] : tensor<?xi64> into tensor<?x2xi64> // fails\n"
        "%y = tensor.collapse_shape %m [[0, 1]] : tensor<?x2xi64> into tensor<?xi64>\n"
        f"%r = tensor.insert_slice %y into %k[0] [%at] [1] : tensor<?xi64> into {T}",
        [1],
        "",
    ),
    "dimension": (
        f"%m = tensor.expand_shape %x [[0, 1, 2]] output_shape [1, {SIZE}, 1] : {T} into tensor<1x{SIZE}x1xi64>\n"
        f"%d = tensor.dim %m, %at : tensor<1x{SIZE}x1xi64> // fails\n"
        f"%y = arith.index_cast %d : index to i64\n%r = tensor.splat %y : {T}",
        [3, -1],
        "",
    ),
    "padding": (
        "%p = tensor.pad %x low[%at] high[5] { // fails\n"
        f"^bb0(%i: index):\ntensor.yield %bad : i64\n}} : {T} to tensor<?xi64>\n"
        f"%r = tensor.extract_slice %p[0] [{SIZE}] [1] : tensor<?xi64> to {T}",
        [-2],
        "is negative",
    ),
    "assertion": (
        build_nonzero_assertion("%bad") + f"\n%r = arith.addi %x, %k : {T}",
        [0],
        "it is zero",
    ),
    "assertion in a body": (
        build_map_op(build_nonzero_assertion("%q") + "\n%y = arith.addi %p, %q : i64"),
        [0],
        "it is zero",
    ),
    "divsi": (f"%r = arith.divsi %x, %k : {T} // fails", [0], DIVISION),
    "remui in a body": (build_map_op("%y = arith.remui %p, %q : i64 // fails"), [0], DIVISION),
    "scalar floordivsi": (
        f"%y = arith.floordivsi %bad, %bad : i64 // fails\n%r = tensor.splat %y : {T}",
        [0],
        DIVISION,
    ),
    "linalg.div": (
        f"%r = linalg.div ins(%x, %k : {T}, {T}) outs(%e : {T}) -> {T} // fails",
        [0],
        DIVISION,
    ),
}
SPLITS = {"replicated": {}, "split": {"x": ["a"], "k": ["b"]}}


def make_arguments(bad_value):
    keys = np.arange(SIZE) % 5 + 1
    keys[SIZE - 3] = bad_value
    return np.arange(SIZE), keys, np.int64(bad_value)


def build_error_pattern(text, cause):
    line = text[: text.index("// fails")].count("\n") + 1
    return f"<text>:{line}: .*{re.escape(cause)}"


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", CASES)
def test_error_reports_source_line(name, split):
    body, bad_values, cause = CASES[name]
    module = xdsl_shard.parse_module(text := build_source(body))
    compiled = xdsl_shard.compile(module, xdsl_shard.Plan({"a": 2, "b": 2}, SPLITS[split]))
    for bad_value in bad_values:
        with pytest.raises(RunError, match=build_error_pattern(text, cause)):
            compiled(*make_arguments(bad_value))
    # A failed call leaves the program usable, and later calls are still checked.
    valid_arguments = make_arguments(2)
    np.testing.assert_array_equal(
        compiled(*valid_arguments)[0].gather(), evaluate(module, valid_arguments)[0]
    )
    with pytest.raises(RunError, match=build_error_pattern(text, cause)):
        compiled(*make_arguments(bad_values[0]))


def test_trapping_ipowi_is_not_computed_on_halos():
    module = xdsl_shard.parse_module(f"""shard.grid @grid(shape = 2)
    func.func @main(%x: {T}, %k: {T}) -> {T} {{
      %s = shard.sharding @grid split_axes = [[0]] halo_sizes = [1, 1] : !shard.sharding
      %a = shard.shard %x to %s : {T}
      %b = shard.shard %k to %s : {T}
      %z = math.ctlz %b : {T}
      %zeros = shard.shard %z to %s : {T}
      %n = arith.subi %b, %zeros : {T}
      %m = shard.shard %n to %s : {T}
      %p = math.ipowi %a, %m : {T}
      %r = shard.shard %p to %s : {T}
      return %r : {T}
    }}""")
    (result,) = xdsl_shard.compile(module)(np.full(SIZE, 2), np.full(SIZE, 60))
    np.testing.assert_array_equal(result.gather(), np.full(SIZE, 2 ** (60 - 58)))
