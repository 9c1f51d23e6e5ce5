"""Executors that communicate, and temporal tiling of loops."""

import numpy as np
import pytest
from jit.stencils import build_jacobi, compute_jacobi
from jit.test_random_programs import check_random_program
from ranks import run_on_ranks

from xdsl_shard.codegen.target import override_target
from xdsl_shard.frontends.mlir import make_context, parse_module
from xdsl_shard.interpreters.executor import Executor
from xdsl_shard.interpreters.shard import ShardFunctions
from xdsl_shard.runtime.simulator import Simulator
from xdsl_shard.transforms.optimize import optimize

ROW_COUNT, COLUMN_COUNT = 401, 7
CASES = [(21, False), (None, False), (19, True), (None, True)]


def run_on_simulator(module, *shards):
    simulator = Simulator([len(shards)])
    first_executor = Executor(module, None, [ShardFunctions(simulator, 0)])
    other_executors = [
        Executor(module, None, [ShardFunctions(simulator, d)], like=first_executor)
        for d in range(1, len(shards))
    ]
    executors = [first_executor, *other_executors]
    for _ in range(2):
        results = simulator.run(lambda device: executors[device](*shards[device]))
    return results, simulator.bytes_received, first_executor.listing()


@pytest.mark.parametrize("wave", [False, True])
def test_simulated_time_step_has_no_copy_kernel(wave):
    module = parse_module(build_jacobi(4, 5, 6, device_count=3, wave=wave))
    optimize(module)
    u = np.random.default_rng(0).random((12, 5), np.float32)
    results, bytes_received, listing = run_on_simulator(
        module, *((shard, 0) for shard in np.split(u, 3))
    )
    np.testing.assert_array_equal(
        np.concatenate([r for (r,) in results]), compute_jacobi(u, 6, wave)
    )
    assert bytes_received == [6 * 20, 6 * 40, 6 * 20]
    assert not [line for line in listing if line.startswith("  kernel copy")]


def test_combining_all_reduces_preserves_results_and_bytes_received():
    text = """
      shard.grid @g(shape = 3)
      func.func @main(%a: tensor<2x3xf32>, %b: tensor<3xf32>, %c: tensor<f32>) -> (tensor<2x3xf32>, tensor<3xf32>, tensor<3xf32>, tensor<f32>) {
        %x = shard.all_reduce %a on @g grid_axes = [0] : tensor<2x3xf32> -> tensor<2x3xf32>
        %inexact = shard.all_reduce %c on @g grid_axes = [0] reduction = max : tensor<f32> -> tensor<f32>
        %first = shard.all_reduce %b on @g grid_axes = [0] : tensor<3xf32> -> tensor<3xf32>
        %square = arith.mulf %b, %b : tensor<3xf32>
        %y = shard.all_reduce %square on @g grid_axes = [0] : tensor<3xf32> -> tensor<3xf32>
        %z = shard.all_reduce %first on @g grid_axes = [0] : tensor<3xf32> -> tensor<3xf32>
        return %x, %y, %z, %inexact : tensor<2x3xf32>, tensor<3xf32>, tensor<3xf32>, tensor<f32>
      }"""
    rng = np.random.default_rng(0)
    shards = [[rng.random(shape, np.float32) for shape in ((2, 3), 3, ())] for _ in range(3)]
    module = parse_module(text)
    optimize(module)
    module.verify()
    assert str(module).count("all_reduce") == 4
    np.testing.assert_equal(
        run_on_simulator(module, *shards)[:2], run_on_simulator(parse_module(text), *shards)[:2]
    )


@pytest.mark.parametrize(("step_count", "wave"), CASES)
def test_temporal_tiling_on_simulator(step_count, wave, set_target):
    set_target(tiling_min_carried_bytes=0, tiling_tile_bytes=2000)
    module = parse_module(build_jacobi(ROW_COUNT, 131, step_count, 3, wave))
    optimize(module)
    u = np.random.default_rng(0).random((3 * ROW_COUNT, 131), np.float32)
    results, _, listing = run_on_simulator(module, *((shard, 27) for shard in np.split(u, 3)))
    np.testing.assert_array_equal(
        np.concatenate([r for (r,) in results]), compute_jacobi(u, step_count or 27, wave)
    )
    assert any("tiles" in line for line in listing)


@override_target(tiling_min_carried_bytes=0, tiling_tile_bytes=100)
def check_temporal_tiling(comm):
    from xdsl_shard.interpreters.mpi import MpiFunctions
    from xdsl_shard.transforms.shard_to_mpi import ConvertShardToMPIPass

    functions = MpiFunctions(comm)
    for step_count, wave in CASES:
        module = parse_module(build_jacobi(ROW_COUNT, COLUMN_COUNT, step_count, comm.size, wave))
        optimize(module)
        ConvertShardToMPIPass().apply(make_context(), module)
        executor = Executor(module, None, [functions])
        for count in (27, 3):
            u = np.random.default_rng(count).random(
                (comm.size * ROW_COUNT, COLUMN_COUNT), np.float32
            )
            (result,) = executor(np.split(u, comm.size)[comm.rank], count)
            expected = compute_jacobi(u, step_count or count, wave)
            np.testing.assert_array_equal(result, np.split(expected, comm.size)[comm.rank])
        assert any("tiles" in line for line in executor.listing())


def test_temporal_tiling_on_mpi(monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.path.parents[1]), prepend=":")
    run_on_ranks(3, check_temporal_tiling)


@pytest.mark.parametrize("seed", range(100, 108))
def test_temporal_tiling_of_random_programs(seed, set_target):
    set_target(tiling_min_carried_bytes=0, tiling_tile_bytes=1, tiling_min_independent_fraction=0)
    check_random_program(seed)
