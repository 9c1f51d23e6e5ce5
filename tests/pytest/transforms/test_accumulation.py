"""
Low-precision and long sums in complete programs equal the rounded exact value for every device
count.
"""

import numpy as np
import pytest
from codegen.harness import DTYPES

import xdsl_shard
from xdsl_shard.reference import evaluate

DTYPES = DTYPES | {"complex<f32>": np.dtype(np.complex64)}


def run_reference_and_sharded(text, inputs, splits, device_counts=(1, 2, 3, 4)):
    """
    Yield the first result of the reference, then that of the compiled program for each of
    `device_counts`.
    """
    module = xdsl_shard.parse_module(text)
    yield evaluate(module, inputs)[0]
    for device_count in device_counts:
        plan = xdsl_shard.Plan({"x": device_count}, splits) if device_count > 1 else None
        program = xdsl_shard.compile(module, plan)
        yield program(*inputs)[0].gather()
        assert program.cost(*inputs).bytes_received == program.bytes_received


def assert_rounded_once(text, inputs, splits, exact, **options):
    for actual in run_reference_and_sharded(text, inputs, splits, **options):
        expected = np.broadcast_to(exact, actual.shape).astype(actual.dtype)
        np.testing.assert_array_equal(actual.astype(float), expected.astype(float))


def create_eighths(shape, element):
    """Return random multiples of 1/8, whose sums are exact in f32 but not in f16 or bf16."""
    return (np.random.default_rng(0).integers(0, 9, shape) / 8).astype(DTYPES[element])


def build_column_sum(rows, element, operation="arith.addf"):
    source, result = f"tensor<{rows}x16x{element}>", f"tensor<16x{element}>"
    return f"""func.func @main(%x: {source}, %initial: {result}) -> {result} {{
      %r = linalg.reduce {{{operation}}} ins(%x : {source}) outs(%initial : {result})
          dimensions = [0]
      return %r : {result}
    }}"""


@pytest.mark.parametrize("element, rows", [("bf16", 4096), ("f16", "?")])
def test_narrow_column_sum_is_rounded_once(element, rows):
    inputs = [create_eighths((4096, 16), element), create_eighths(16, element)]
    exact = inputs[0].astype(float).sum(0) + inputs[1].astype(float)
    assert_rounded_once(build_column_sum(rows, element), inputs, {"x": ["x"]}, exact)


def test_partial_sums_may_exceed_the_range_of_f16():
    source = np.repeat(np.float16([1000, -1000]), 16 * 100).reshape(200, 16)
    inputs = [source, np.ones(16, np.float16)]
    assert_rounded_once(build_column_sum(200, "f16"), inputs, {"x": ["x"]}, 1)


def test_narrow_product_is_rounded_once():
    inputs = [np.full((300, 16), 1 + 2**-7, DTYPES["bf16"]), np.ones(16, DTYPES["bf16"])]
    text = build_column_sum(300, "bf16", "arith.mulf")
    assert_rounded_once(text, inputs, {"x": ["x"]}, (1 + 2**-7) ** 300, device_counts=[1, 3])


@pytest.mark.parametrize(
    "element, operation, rows",
    [("f32", "arith.addf", 2**20), ("complex<f32>", "complex.add", 2**16)],
)
def test_long_column_sum_does_not_drift(element, operation, rows):
    inputs = [np.full((rows, 16), 0.1, DTYPES[element]), np.zeros(16, DTYPES[element])]
    text = build_column_sum(rows, element, operation)
    for actual in run_reference_and_sharded(text, inputs, {}, [1]):
        np.testing.assert_allclose(actual, rows / 10, rtol=5e-7)


MATMUL = """func.func @main(%a: tensor<6x999xbf16>, %b: tensor<999x8xbf16>) -> tensor<6x8xbf16> {
  %zero = arith.constant dense<0.0> : tensor<6x8xbf16>
  %r = linalg.matmul ins(%a, %b : tensor<6x999xbf16>, tensor<999x8xbf16>)
      outs(%zero : tensor<6x8xbf16>) -> tensor<6x8xbf16>
  return %r : tensor<6x8xbf16>
}"""


def test_split_matmul_is_rounded_once():
    a = create_eighths((6, 999), "bf16")
    b = create_eighths((999, 8), "bf16") + DTYPES["bf16"].type(9)
    exact = a.astype(float) @ b.astype(float)
    assert_rounded_once(MATMUL, [a, b], {"a": [[], "x"], "b": ["x"]}, exact)


def test_partial_results_are_reduced_in_f32():
    plan = xdsl_shard.Plan({"x": 2}, {"a": [[], "x"], "b": ["x"]}, {"result0": []})
    program = xdsl_shard.compile(xdsl_shard.parse_module(MATMUL), plan)
    assert program.cost().bytes_received == [6 * 8 * 4] * 2


def test_fusion_preserves_the_rounding_of_a_product():
    text = """func.func @main(%x: tensor<512xbf16>, %initial: tensor<bf16>) -> tensor<bf16> {
      %squares = arith.mulf %x, %x : tensor<512xbf16>
      %r = linalg.reduce {arith.addf} ins(%squares : tensor<512xbf16>)
          outs(%initial : tensor<bf16>) dimensions = [0]
      return %r : tensor<bf16>
    }"""
    # The square, 1 + 2**-6 + 2**-14, is rounded to 1 + 2**-6.
    inputs = [np.full(512, 1 + 2**-7, DTYPES["bf16"]), np.array(-512 - 8, DTYPES["bf16"])]
    assert_rounded_once(text, inputs, {"x": ["x"]}, 0, device_counts=[1, 2])


def test_memref_sum_is_rounded_once():
    text = """func.func @main(%x: tensor<900x4xbf16>) -> tensor<4xbf16> {
      %source = bufferization.to_buffer %x : tensor<900x4xbf16> to memref<900x4xbf16>
      %total = memref.alloc() : memref<4xbf16>
      %zero = arith.constant 0.0 : bf16
      linalg.fill ins(%zero : bf16) outs(%total : memref<4xbf16>)
      linalg.reduce {arith.addf} ins(%source : memref<900x4xbf16>) outs(%total : memref<4xbf16>)
          dimensions = [0]
      %r = bufferization.to_tensor %total restrict : memref<4xbf16> to tensor<4xbf16>
      return %r : tensor<4xbf16>
    }"""
    assert_rounded_once(text, [np.ones((900, 4), DTYPES["bf16"])], {}, 900, device_counts=[1])


def test_overlapping_writes_are_rounded_once():
    text = """func.func @main(%x: tensor<900xbf16>, %initial: tensor<3xbf16>) -> tensor<3xbf16> {
      %r = linalg.generic {
          indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i mod 3)>],
          iterator_types = ["reduction"]
        } ins(%x : tensor<900xbf16>) outs(%initial : tensor<3xbf16>) {
      ^bb0(%term: bf16, %total: bf16):
        %sum = arith.addf %total, %term : bf16
        linalg.yield %sum : bf16
      } -> tensor<3xbf16>
      return %r : tensor<3xbf16>
    }"""
    inputs = [np.ones(900, DTYPES["bf16"]), np.zeros(3, DTYPES["bf16"])]
    assert_rounded_once(text, inputs, {}, 300, device_counts=[1])


def test_softmax_denominator_may_exceed_the_range_of_f16():
    text = """func.func @main(%x: tensor<2x131072xf16>) -> tensor<2x131072xf16> {
      %r = linalg.softmax dimension(1) ins(%x : tensor<2x131072xf16>)
          outs(%x : tensor<2x131072xf16>) -> tensor<2x131072xf16>
      return %r : tensor<2x131072xf16>
    }"""
    inputs = [np.ones((2, 2**17), np.float16)]
    assert_rounded_once(text, inputs, {"x": [[], "x"]}, 2**-17, device_counts=[1, 3])


def test_tosa_sum_is_rounded_once():
    text = """func.func @main(%x: tensor<4096x4xbf16>) -> tensor<1x4xbf16> {
      %r = tosa.reduce_sum %x {axis = 0 : i32} : (tensor<4096x4xbf16>) -> tensor<1x4xbf16>
      return %r : tensor<1x4xbf16>
    }"""
    source = create_eighths((4096, 4), "bf16")
    exact = source.astype(float).sum(0)
    assert_rounded_once(text, [source], {"x": ["x"]}, exact, device_counts=[1, 3])


def test_tosa_average_pool_sum_may_exceed_the_range_of_f16():
    text = """func.func @main(%x: tensor<1x32x32x2xf16>) -> tensor<1x1x1x2xf16> {
      %zero = "tosa.const"() <{values = dense<0.0> : tensor<1xf16>}> : () -> tensor<1xf16>
      %r = tosa.avg_pool2d %x, %zero, %zero {acc_type = f16, kernel = array<i64: 32, 32>,
          pad = array<i64: 0, 0, 0, 0>, stride = array<i64: 1, 1>}
          : (tensor<1x32x32x2xf16>, tensor<1xf16>, tensor<1xf16>) -> tensor<1x1x1x2xf16>
      return %r : tensor<1x1x1x2xf16>
    }"""
    inputs = [np.full((1, 32, 32, 2), 100, np.float16)]
    assert_rounded_once(text, inputs, {"x": [[], "x"]}, 100, device_counts=[1, 2])


def build_addition_body(element):
    return f"""{{
      ^bb0(%a: {element}, %b: {element}):
        %sum = arith.addf %a, %b : {element}
        tm_tensor.yield %sum : {element}
      }}"""


MAX_RELATIVE_ERRORS = [("bf16", 0), ("f16", 0), ("f32", 0), ("f64", 4e-15)]


@pytest.mark.parametrize("element, max_error", MAX_RELATIVE_ERRORS)
def test_long_scan_does_not_drift(element, max_error):
    length, value = 100_003, DTYPES[element].type(0.1)
    source, last = f"tensor<2x{length}x{element}>", f"tensor<2x{element}>"
    text = f"""func.func @main(%x: {source}) -> {source} {{
      %zero = arith.constant dense<0.0> : {last}
      %r:2 = tm_tensor.scan dimension(1) inclusive(true) ins(%x : {source})
          outs(%x, %zero : {source}, {last}) {build_addition_body(element)} -> {source}, {last}
      return %r#0 : {source}
    }}"""
    expected = (np.arange(1, length + 1) * float(value)).astype(value.dtype).astype(float)
    for actual in run_reference_and_sharded(text, [np.full((2, length), value)], {"x": ["x"]}, [2]):
        np.testing.assert_allclose(actual.astype(float), [expected] * 2, rtol=max_error)


@pytest.mark.parametrize("element, max_error", MAX_RELATIVE_ERRORS)
@pytest.mark.parametrize("size", [3, 30_000])
def test_scatter_with_duplicate_indices_does_not_drift(element, max_error, size):
    count, value = 10_000, DTYPES[element].type(0.1)
    updates, table = f"tensor<{count}x2x{element}>", f"tensor<{size}x2x{element}>"
    indices = f"tensor<{count}x1xi32>"
    text = f"""func.func @main(%updates: {updates}, %indices: {indices}, %x: {table}) -> {table} {{
      %r = tm_tensor.scatter {{dimension_map = array<i64: 0>}} unique_indices(false)
          ins(%updates, %indices : {updates}, {indices}) outs(%x : {table})
          {build_addition_body(element)} -> {table}
      return %r : {table}
    }}"""
    rows = np.arange(count, dtype=np.int32)[:, None] % 2 * 2
    expected = np.ones((size, 2), value.dtype)
    expected[[0, 2]] = 1 + count // 2 * float(value)
    inputs = [np.full((count, 2), value), rows, np.ones((size, 2), value.dtype)]
    for actual in run_reference_and_sharded(text, inputs, {}, [1]):
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=max_error)
