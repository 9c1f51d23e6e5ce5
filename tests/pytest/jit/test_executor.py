import tracemalloc

import numpy as np
import pytest
from jit.stencils import build_jacobi, compute_jacobi

from xdsl_shard.codegen import CACHE_LINE_BYTES
from xdsl_shard.errors import InputError, RunError
from xdsl_shard.frontends.mlir import parse_module
from xdsl_shard.interpreters.executor import Executor
from xdsl_shard.jit.buffers import SymbolicBuffer, assign_offsets, get_address
from xdsl_shard.transforms.optimize import optimize


def create_executor(text, **options):
    module = parse_module(text)
    optimize(module)
    return Executor(module, **options)


SQUARE = """
func.func @main(%x: tensor<?x?xf32>) -> (tensor<?x?xf32>, tensor<?x?xf32>, tensor<?x?xf32>) {
  %y = arith.mulf %x, %x : tensor<?x?xf32>
  return %y, %y, %x : tensor<?x?xf32>, tensor<?x?xf32>, tensor<?x?xf32>
}"""


def test_get_address_matches_ctypes():
    array = np.ones((3, 5))[::-1, 2:]
    assert get_address(array) == array.ctypes.data


def test_live_buffers_do_not_overlap():
    rng = np.random.default_rng(0)
    buffers = [SymbolicBuffer(int(size)) for size in rng.integers(1, 999, 60)]
    for buffer in buffers:
        buffer.first_use_time, buffer.last_use_time = sorted(rng.integers(0, 30, 2).tolist())
    offsets, total_bytes = assign_offsets(buffers)
    for step_index in range(30):
        live = sorted(
            (o, o + b.size)
            for o, b in zip(offsets, buffers)
            if b.first_use_time <= step_index <= b.last_use_time
        )
        bounds = [bound for extent in live for bound in extent]
        assert bounds == sorted(bounds) and max(bounds, default=0) <= total_bytes
    assert not any(offset % CACHE_LINE_BYTES for offset in offsets)


def test_results_do_not_alias_arguments_or_each_other():
    x = np.ones((2, 3), np.float32)
    arrays = [x, *create_executor(SQUARE)(x)]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


def test_live_view_prevents_reuse_of_result_buffer():
    executor = create_executor(SQUARE)
    rows = [executor(np.full((2, 3), n, np.float32))[0][1] for n in range(20)]
    assert [row[0] for row in rows] == [n * n for n in range(20)]


def test_memory_is_constant_when_results_are_reused_as_arguments():
    executor, x = create_executor(SQUARE), np.ones((64, 64), np.float32)
    for _ in range(10):
        x = executor(x)[0]
    tracemalloc.start()
    for _ in range(1000):
        x = executor(x)[0]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes


def test_executor_accepts_varying_shapes_and_strides():
    executor = create_executor(SQUARE)
    for n in [*range(20), 3]:
        x = np.arange(n * 4, dtype=np.float32).reshape(n, 4)[:: (-1) ** n, :: 1 + n % 2]
        np.testing.assert_array_equal(executor(x)[0], x * x)


def test_wrong_argument_type_or_count_is_rejected():
    executor = create_executor(SQUARE)
    executor(np.ones((2, 2), np.float32))
    with pytest.raises(InputError, match="argument 0 is float64"):
        executor(np.ones((2, 2)))
    with pytest.raises(InputError, match="expected 1 argument"):
        executor()


def test_unsupported_op_is_rejected_before_execution():
    with pytest.raises(InputError, match=r"<text>:4: func.call"):
        create_executor("""
          func.func private @outside()
          func.func @main() {
            func.call @outside() : () -> ()
            return
          }""")


def test_error_is_raised_only_when_failing_op_executes():
    executor = create_executor("""
      func.func @main(%x: tensor<?xf32>, %fail: i1, %holds: i1) -> f32 {
        %c5 = arith.constant 5 : index
        cf.assert %holds, "it does not hold"
        %r = scf.if %fail -> f32 {
          %e = tensor.extract %x[%c5] : tensor<?xf32>
          scf.yield %e : f32
        } else {
          %one = arith.constant 1.0 : f32
          scf.yield %one : f32
        }
        return %r : f32
      }""")
    x = np.ones(3, np.float32)
    assert executor(x, False, True) == (1,)
    with pytest.raises(RunError, match=r":6: tensor.extract: index 5 is out of bounds"):
        executor(x, True, True)
    with pytest.raises(RunError, match=r":4: cf.assert: it does not hold"):
        executor(x, False, False)
    assert executor(np.arange(9, dtype=np.float32), True, True) == (5,)


def test_recursion_with_growing_shapes():
    executor = create_executor("""
      func.func @main(%x: tensor<?xi32>, %n: index) -> tensor<?xi32> {
        %c0 = arith.constant 0 : index
        %c1 = arith.constant 1 : index
        %done = arith.cmpi eq, %n, %c0 : index
        %r = scf.if %done -> tensor<?xi32> {
          scf.yield %x : tensor<?xi32>
        } else {
          %y = arith.addi %x, %x : tensor<?xi32>
          %both = tensor.concat dim(0) %x, %y : (tensor<?xi32>, tensor<?xi32>) -> tensor<?xi32>
          %m = arith.subi %n, %c1 : index
          %z = func.call @main(%both, %m) : (tensor<?xi32>, index) -> tensor<?xi32>
          scf.yield %z : tensor<?xi32>
        }
        return %r : tensor<?xi32>
      }""")
    assert executor(np.int32([1]), 3)[0].tolist() == [1, 2, 2, 4, 2, 4, 4, 8]
    assert executor(np.int32([3]), 1)[0].tolist() == [3, 6]


def test_memref_store_does_not_modify_earlier_tensor():
    executor = create_executor("""
      func.func @main(%x: tensor<2xf32>, %v: f32) -> (tensor<2xf32>, tensor<2xf32>) {
        %c0 = arith.constant 0 : index
        %m = bufferization.to_buffer %x : tensor<2xf32> to memref<2xf32>
        %before = bufferization.to_tensor %m : memref<2xf32> to tensor<2xf32>
        linalg.fill ins(%v : f32) outs(%m : memref<2xf32>)
        %w = arith.addf %v, %v : f32
        memref.store %w, %m[%c0] : memref<2xf32>
        %after = bufferization.to_tensor %m : memref<2xf32> to tensor<2xf32>
        return %before, %after : tensor<2xf32>, tensor<2xf32>
      }""")
    x = np.float32([1, 2])
    for v in (3, 4):
        np.testing.assert_equal(executor(x, np.float32(v)), ([1, 2], [2 * v, v]))
    assert x.tolist() == [1, 2]


def test_op_without_kernel_falls_back_to_numpy():
    executor = create_executor("""
      func.func @main(%x: tensor<3xcomplex<f32>>) -> tensor<3xcomplex<f32>> {
        %y = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]} outs(%x : tensor<3xcomplex<f32>>) {
        ^bb0(%a: complex<f32>):
          %b = complex.mul %a, %a : complex<f32>
          linalg.yield %b : complex<f32>
        } -> tensor<3xcomplex<f32>>
        return %y : tensor<3xcomplex<f32>>
      }""")
    for x in np.complex64([[1j, 2, 1 + 1j], [0, 3j, 1]]):
        np.testing.assert_array_equal(executor(x)[0], x * x)


@pytest.mark.parametrize("wave", [False, True])
@pytest.mark.parametrize("step_count", [0, 1, 4, 7, None])
def test_stencil_matches_numpy_without_copies(step_count, wave):
    executor = create_executor(build_jacobi(5, 131, step_count, wave=wave))
    for count in (3, 0, 8):
        u = np.random.default_rng(count).random((5, 131), np.float32)
        expected = compute_jacobi(u, count if step_count is None else step_count, wave)
        np.testing.assert_array_equal(executor(u, count)[0], expected)
    assert not [line for line in executor.listing() if line.startswith("  kernel copy (tensor")]


def test_time_loop_uses_two_scratch_buffers():
    executor = create_executor(build_jacobi(100, 100, 1000))
    executor(np.ones((100, 100), np.float32), 0)
    assert executor.pool.scratch.size < 2.1 * 4 * 100 * 100


def test_temporary_aliases_later_result_buffer(set_target):
    set_target(min_aliased_result_bytes=0)
    executor = Executor(parse_module(build_jacobi(90, 70, 6)))
    inputs = np.random.default_rng(0).random((3, 90, 70), np.float32)
    results = [executor(u, 0)[0] for u in inputs]
    np.testing.assert_allclose(results, [compute_jacobi(u, 6) for u in inputs], rtol=1e-6)
    set_target(min_aliased_result_bytes=2**40)
    (unaliased := Executor(executor.module))(inputs[0], 0)
    assert executor.pool.scratch.size <= unaliased.pool.scratch.size - inputs[0].nbytes
