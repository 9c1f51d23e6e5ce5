"""Reducing collectives on f16 and bf16 round once, on the simulator and on every transport."""

from itertools import product

import numpy as np
import pytest
from collective_cases import DTYPES, split_blocks
from mpi_programs import TRANSPORTS, interpret_main, lower_to_mpi
from ranks import run_on_ranks
from shard_programs import simulate_main

from xdsl_shard.frontends.mlir import parse_module
from xdsl_shard.interpreters.executor import Executor
from xdsl_shard.layout import Grid

OPERATIONS = ("all_reduce", "reduce", "reduce_scatter")


def build_program(operation, kind, element_type, device_count, size):
    source = result = f"tensor<{size}x{element_type}>"
    options, types = "", f"{source} -> {result}"
    if operation == "reduce":
        options, types = "root = [1]", f"({source}) -> {result}"
    elif operation == "reduce_scatter":
        result = f"tensor<{size // device_count}x{element_type}>"
        options, types = "scatter_axis = 0", f"{source} -> {result}"
    return f"""shard.grid @grid(shape = {device_count})
    func.func @main(%x: {source}) -> {result} {{
      %r = shard.{operation} %x on @grid grid_axes = [0] reduction = {kind} {options} : {types}
      return %r : {result}
    }}"""


def create_case(operation, kind, element_type, device_count, size):
    """Return the program, and each device's input and expected result."""
    rng, dtype = np.random.default_rng(0), DTYPES[element_type]
    inputs = (rng.integers(128, 256, (device_count, size)) / 128).astype(dtype)
    if kind == "average":
        inputs *= dtype(2**14)  # The sum overflows f16.
    function = {"sum": np.sum, "product": np.prod, "average": np.mean}[kind]
    total = function(inputs.astype(float), axis=0).astype(dtype)
    expected = {
        "all_reduce": [total] * device_count,
        "reduce": [
            total if device == 1 else np.zeros_like(total) for device in range(device_count)
        ],
        "reduce_scatter": split_blocks(total, device_count, 0),
    }
    return (
        build_program(operation, kind, element_type, device_count, size),
        inputs,
        expected[operation],
    )


def assert_same_dtype_and_values(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual.astype(float), expected.astype(float))


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(
    "kind, element_type, device_count",
    [("sum", "bf16", 70), ("product", "bf16", 3), ("average", "f16", 5)],
)
def test_simulated_reduction_is_rounded_once(operation, kind, element_type, device_count):
    text, inputs, expected = create_case(operation, kind, element_type, device_count, 210)
    results, _ = simulate_main(parse_module(text), Grid((device_count,)), [[x] for x in inputs])
    for (actual,), value in zip(results, expected, strict=True):
        assert_same_dtype_and_values(actual, value)


def test_simulated_sum_over_many_devices_does_not_drift():
    module = parse_module(build_program("all_reduce", "sum", "f32", 256, 1))
    results, _ = simulate_main(module, Grid((256,)), [[np.float32([0.1])]] * 256)
    np.testing.assert_allclose(results[0][0], 25.6, rtol=3e-7)


def check_narrow_reductions(comm, reductions):
    for operation, (kind, element_type, size) in product(OPERATIONS, reductions):
        if operation == "reduce_scatter":
            size *= comm.size
        text, inputs, expected = create_case(operation, kind, element_type, comm.size, size)
        module = lower_to_mpi(text)
        for transport in TRANSPORTS:
            with transport(comm) as functions:
                argument = inputs[comm.rank]
                assert_same_dtype_and_values(
                    *interpret_main(module, functions, argument), expected[comm.rank]
                )
                assert_same_dtype_and_values(
                    *Executor(module, functions=[functions])(argument), expected[comm.rank]
                )


def test_reduction_on_ranks_is_rounded_once():
    reductions = [("sum", "bf16", 50), ("product", "f16", 2), ("average", "f16", 50)]
    run_on_ranks(3, check_narrow_reductions, reductions)


@pytest.mark.slow
@pytest.mark.parametrize("rank_count", [4, 10])
def test_reduction_on_many_ranks_is_rounded_once(rank_count):
    run_on_ranks(rank_count, check_narrow_reductions, [("sum", "bf16", 7), ("sum", "f16", 51)])
