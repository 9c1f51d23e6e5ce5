"""Helpers that run a sharded program and check it against the NumPy reference and its cost."""

import shutil
from collections import Counter
from itertools import chain

import numpy as np
from mlir_opt import format_module, run_mlir_opt

import xdsl_shard
from xdsl_shard.dialects.element_types import get_numpy_dtype, get_static_shape
from xdsl_shard.reference import evaluate


def generate_arguments(program, seed=0):
    """Return random arguments with small integer values, so that sums are exact in any order."""
    random = np.random.default_rng(seed)
    return [
        random.integers(0, 5, get_static_shape(value.type)).astype(get_numpy_dtype(value.type))
        for value in program.function.args
    ]


def run_and_check(text, grid=None, arguments=None, results=None, inputs=None, **options):
    """Compile and simulate `text`, check its results and bytes received, and return the program."""
    module = xdsl_shard.parse_module(text)
    plan = grid and xdsl_shard.Plan(grid, arguments or {}, results or {})
    program = xdsl_shard.compile(module, plan, **options)
    inputs = generate_arguments(program) if inputs is None else inputs
    for result, expected in zip(program(*inputs), evaluate(module, inputs), strict=True):
        np.testing.assert_allclose(result.gather(), expected, rtol=1e-5, atol=1e-6)
    if (cost := program.cost(*inputs)).exact:
        assert cost.bytes_received == program.bytes_received
    return program


def count_collectives(program):
    """Return the number of collectives in `program`, by op name without the dialect prefix."""
    return dict(Counter(x.op.removeprefix("shard.") for x in program.cost().collectives))


def assert_results(text, inputs, expected, split_names=(), device_count=2):
    """
    Assert that the reference and the compiled program both return `expected`, bit for bit.

    The arguments in `split_names` are split along dimension 0. The IR is also printed and parsed
    back after each stage, in custom and generic form.
    """
    module = xdsl_shard.parse_module(text)
    plan = xdsl_shard.Plan({"x": device_count}, {name: ["x"] for name in split_names}, {})
    program = xdsl_shard.compile(module, plan, strict=True)
    for results in (evaluate(module, inputs), [result.gather() for result in program(*inputs)]):
        for actual, value in zip(map(np.asarray, results), expected, strict=True):
            value = np.asarray(value, actual.dtype)
            assert actual.shape == value.shape
            assert actual.tobytes() == value.tobytes(), f"{actual}, expected {value}"
    pipeline, texts = program.create_pipeline(*inputs), []
    for stage in chain(["source"], pipeline.run_stages("optimized")):
        current = module if stage == "source" else pipeline.module
        for generic in (False, True):
            texts.append(format_module(current, generic))
            assert xdsl_shard.parse_module(texts[-1]).is_structurally_equivalent(current)
    if shutil.which("mlir-opt-22"):
        upstream_texts = [text for text in texts if "shard.redistribute" not in text]
        run_mlir_opt("\n// -----\n".join(upstream_texts), "--split-input-file")
    return program
