"""Each component of the run-time estimate, in isolation."""

import re
from math import inf
from pathlib import Path

import pytest

import xdsl_shard
from xdsl_shard import Plan, Rates

INFINITE_RATES = dict.fromkeys(("flops", "loop_flops", "memory_bytes", "sweep_bytes", "bytes"), inf)


def estimate_seconds(program, **rates):
    """
    Return the estimated run time of `program` with zero latency and all rates infinite except
    `rates`.
    """
    rates = {f"{name}_per_second": rate for name, rate in (INFINITE_RATES | rates).items()}
    return program.cost(rates=Rates(op_seconds=0, latency_seconds=0, **rates)).seconds


def test_reshard_cost_counts_received_and_locally_copied_bytes():
    text = "func.func @main(%x: tensor<8x8xf32>) -> tensor<8x8xf32> { return %x : tensor<8x8xf32> }"
    plan = Plan({"a": 4}, {"x": ["a"]}, {"result0": [[], "a"]})
    program = xdsl_shard.compile(xdsl_shard.parse_module(text), plan)
    assert (estimate_seconds(program, bytes=1), estimate_seconds(program, memory_bytes=1)) == (
        48,
        2 * 16,
    )


@pytest.mark.parametrize(
    ("split", "rate", "unused_rate"),
    [(["a"], "sweep_bytes", "memory_bytes"), ([[], "a"], "memory_bytes", "sweep_bytes")],
)
def test_stencil_time_step_reads_and_writes_field_once(split, rate, unused_rate):
    path = Path(__file__).parents[3] / "examples/stencils/heat5.mlir"
    even_sizes = {"61": "60", "63": "62", "47": "80", "49": "82"}
    text = re.sub("|".join(even_sizes), lambda size: even_sizes[size[0]], path.read_text())
    program = xdsl_shard.compile(xdsl_shard.parse_module(text), Plan({"a": 2}, {"u": split}))
    assert estimate_seconds(program, **{rate: 1}) == pytest.approx(50 * 60 * 80 * 8, rel=0.1)
    assert estimate_seconds(program, **{unused_rate: 1}) == 0
