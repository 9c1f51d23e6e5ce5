"""Simulated devices behave as if each had its own memory."""

import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from user_programs import LAYER, WEIGHT, X, Y

import xdsl_shard
from xdsl_shard import Plan, ShardedArray

VECTOR = "tensor<4xf32>"
ALIASING_RESULTS = f"""func.func @main(%x: {VECTOR}) -> ({VECTOR}, {VECTOR}, {VECTOR}, {VECTOR}, f32) {{
  %ones = arith.constant dense<1.0> : {VECTOR}
  %one = arith.constant 1.0 : f32
  %square = arith.mulf %x, %x : {VECTOR}
  return %x, %ones, %square, %square, %one : {VECTOR}, {VECTOR}, {VECTOR}, {VECTOR}, f32
}}"""


def compile_text(text, plan=None, **options):
    return xdsl_shard.compile(xdsl_shard.parse_module(text), plan, **options)


def increment_shards(shards):
    for shard in shards.values():
        shard += 1


def assert_shards_equal(array, expected):
    for shard in array.shards.values():
        np.testing.assert_array_equal(shard, expected)


@pytest.mark.parametrize("splits", [[], ["a"]])
@pytest.mark.parametrize("get_shards", [lambda x: x.shards, ShardedArray.cores])
def test_in_place_update_of_argument_applies_once(splits, get_shards):
    program = compile_text(LAYER, Plan({"a": 2, "b": 3}, {"x": splits, "weight": []}))
    x, weight = program.distribute(X, WEIGHT)
    program(x, weight)
    increment_shards(get_shards(x))
    np.testing.assert_array_equal(x.gather(), X + 1)
    np.testing.assert_array_equal(program(x, weight)[0].gather(), -(X + 1) @ WEIGHT)


@pytest.mark.parametrize("disable", [(), ("replay",)])
def test_in_place_update_of_result_applies_once(disable):
    program = compile_text(ALIASING_RESULTS, Plan({"a": 3}), disable=disable)
    (x,) = program.distribute(np.ones(4))
    for _ in range(3):
        results = program(x)
        for result in results:
            increment_shards(result.shards)
        for result in results:
            assert_shards_equal(result, 2)
    assert_shards_equal(x, 1)


@pytest.mark.parametrize("make_shard", [lambda array: array, lambda array: array[:]])
def test_from_shards_separates_aliased_shards(make_shard):
    layout, ones = xdsl_shard.Layout.split(xdsl_shard.Grid((3,)), [4]), np.ones(4)
    array = ShardedArray.from_shards(layout, {device: make_shard(ones) for device in range(3)})
    increment_shards(array.shards)
    assert_shards_equal(array, 2)


def test_only_overlapping_views_are_copied():
    matrix = np.zeros((4, 4))
    array = ShardedArray(None, {0: matrix[:, :2], 1: matrix[:, 2:], 2: matrix[:, 1:3]})
    increment_shards(array.shards)
    assert_shards_equal(array, 1)
    np.testing.assert_array_equal(matrix, 1)


def test_all_shards_returns_copies():
    (x,) = compile_text(ALIASING_RESULTS, Plan({"a": 2})).distribute(np.ones(4))
    increment_shards(x.all_shards())
    assert_shards_equal(x, 1)


def test_array_distributed_by_two_programs_is_updated_per_device():
    first, second = (compile_text(ALIASING_RESULTS, Plan({"a": 2})) for _ in range(2))
    (x,) = first.distribute(np.ones(4))
    (alias,) = second.distribute(x)
    x.shards[0] += 1
    assert [shard[0] for shard in alias.shards.values()] == [2, 1]


@pytest.mark.parametrize("spmd", [False, True])
def test_each_device_writes_a_private_copy_of_memref_argument(spmd):
    text = """func.func @main(%buffer: memref<1xf32>) -> memref<1xf32> {
      %zero = arith.constant 0 : index
      %value = memref.load %buffer[%zero] : memref<1xf32>
      %doubled = arith.addf %value, %value : f32
      memref.store %doubled, %buffer[%zero] : memref<1xf32>
      return %buffer : memref<1xf32>
    }"""
    ones = np.ones(1, np.float32)
    if spmd:
        (result,) = compile_text(text, grid=[3], spmd=True)([ones] * 3)
    else:
        (result,) = compile_text(text, Plan({"a": 3}))(ones)
    assert_shards_equal(result, 2)
    assert ones == 1


def test_replicas_share_memory_until_shards_are_accessed():
    text = """func.func @main(%x: tensor<262144xf32>, %i: index) -> f32 {
      %element = tensor.extract %x[%i] : tensor<262144xf32>
      return %element : f32
    }"""
    program, ones = compile_text(text, Plan({"a": 16})), np.ones(2**18, np.float32)
    program(ones, 0)
    tracemalloc.start()
    try:
        x, index = program.distribute(ones, 0)
        program(x, index), program.cost(x, index), x.gather(), x.dtype, repr(x)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 4 * ones.nbytes


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_simulated_program_is_thread_safe(is_dynamic):
    text = LAYER
    if is_dynamic:
        text = """func.func @main(%x: tensor<?x7xf32>, %weight: tensor<7x3xf32>) -> tensor<?x7xf32> {
          %y = arith.negf %x : tensor<?x7xf32>
          return %y : tensor<?x7xf32>
        }"""
    program = compile_text(text, Plan({"tp": 2}, {"x": [[], "tp"]}))

    def call_repeatedly(thread_index):
        row_count = 2 + thread_index if is_dynamic else 5
        for scale in range(100 * thread_index, 100 * thread_index + 50):
            (result,) = program(scale * X[:row_count], WEIGHT)
            expected = -X[:row_count] if is_dynamic else Y
            np.testing.assert_array_equal(result.gather(), scale * expected)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as executor:
            list(executor.map(call_repeatedly, range(4)))
    finally:
        sys.setswitchinterval(interval)
