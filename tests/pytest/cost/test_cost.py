import json
from dataclasses import asdict

import numpy as np
import pytest
from shard_programs import simulate_main

from xdsl_shard.cost.estimate import estimate_cost
from xdsl_shard.cost.rates import Link, Rates
from xdsl_shard.errors import InputError
from xdsl_shard.frontends.mlir import parse_module
from xdsl_shard.layout import Grid

TENSOR_TYPE = "tensor<6xf32>"
CONSTANTS = "\n".join(f"%c{n} = arith.constant {n} : index" for n in range(6))


def build_all_reduce(result, operand):
    return f"%{result} = shard.all_reduce %{operand} on @g grid_axes = [0] : {TENSOR_TYPE} -> {TENSOR_TYPE}"


def build_module(body, arguments=f"%x: {TENSOR_TYPE}", result_type=TENSOR_TYPE, preamble=""):
    text = f"""shard.grid @g(shape = 3) {preamble}
      func.func @main({arguments}) -> {result_type} {{
        {CONSTANTS}
        {body}
        return %y : {result_type}
      }}"""
    return parse_module(text, "p.mlir")


def check_exact_cost(module):
    """
    Return the cost of `module`. Assert that it is exact and matches the simulator's received bytes.
    """
    cost = estimate_cost(module)
    _, received = simulate_main(module, (3,), [[np.ones(6, np.float32)]] * 3)
    assert cost.bytes_received == received
    assert cost.exact
    return cost


def build_for_loop(body, stop="%c5", result="y", initial="x", index="i", carried="a"):
    return f"""%{result} = scf.for %{index} = %c0 to {stop} step %c2 iter_args(%{carried} = %{initial}) -> ({TENSOR_TYPE}) {{
      {body}
      scf.yield %next_{carried} : {TENSOR_TYPE}
    }}"""


def test_trip_counts_multiply_across_nested_loops_and_calls():
    callee = f"func.func private @f(%p: {TENSOR_TYPE}) -> {TENSOR_TYPE} {{ {build_all_reduce('q', 'p')} return %q : {TENSOR_TYPE} }}"
    call = f"%next_b = func.call @f(%b) : ({TENSOR_TYPE}) -> {TENSOR_TYPE}"
    inner = build_for_loop(call, "%c4", "next_a", "a", "j", "b")
    cost = check_exact_cost(build_module(build_for_loop(inner), preamble=callee))
    assert json.loads(json.dumps(asdict(cost)))["collectives"] == [
        {
            "op": "shard.all_reduce",
            "axes": [0],
            "bytes": 32,
            "count": 6,
            "cause": "written in the program",
            "location": "p.mlir:1",
        }
    ]


@pytest.mark.parametrize("stop, count", [("%c5", 2), ("%c0", 0)])
def test_branch_on_induction_variable_is_counted_exactly(stop, count):
    body = f"""%late = arith.cmpi ugt, %i, %c1 : index
      %next_a = scf.if %late -> ({TENSOR_TYPE}) {{ {build_all_reduce("r", "a")} scf.yield %r : {TENSOR_TYPE} }} else {{ scf.yield %a : {TENSOR_TYPE} }}"""
    assert [
        collective.count
        for collective in check_exact_cost(build_module(build_for_loop(body, stop))).collectives
    ] == [count]


def build_while_loop(stop):
    return f"""%y, %trip_count = scf.while (%a = %x, %i = %c0) : ({TENSOR_TYPE}, index) -> ({TENSOR_TYPE}, index) {{
        %more = arith.cmpi slt, %i, {stop} : index
        scf.condition(%more) %a, %i : {TENSOR_TYPE}, index
      }} do {{
      ^bb0(%b: {TENSOR_TYPE}, %j: index):
        {build_all_reduce("r", "b")}
        %k = arith.addi %j, %c1 : index
        scf.yield %r, %k : {TENSOR_TYPE}, index
      }}"""


def test_counted_while_loop_has_exact_trip_count():
    assert check_exact_cost(build_module(build_while_loop("%c4"))).collectives[0].count == 4


@pytest.mark.parametrize(
    "body",
    [build_while_loop("%n"), build_for_loop(build_all_reduce("next_a", "a"), "%n")],
    ids=["while", "for"],
)
def test_dynamic_trip_count_is_reported_as_assumption(body):
    module = build_module(body, f"%x: {TENSOR_TYPE}, %n: index")
    cost = estimate_cost(module)
    assert (cost.exact, cost.collectives[0].count, cost.bytes_received) == (False, None, [32] * 3)
    assert "trip count" in cost.assumptions[0]
    assert estimate_cost(module, argument_shapes=[None, 1]).collectives[0].count == 1


def test_sizes_are_derived_from_device_index():
    body = f"""%me = shard.process_linear_index on @g : index
      %table = arith.constant dense<[2, 0, 3]> : tensor<3xindex>
      %start = tensor.extract %table[%me] : tensor<3xindex>
      %s = shard.sharding @g split_axes = [[0]] : !shard.sharding
      %size = shard.shard_shape dims = [4] sharding = %s device = [%me] : index
      %part = tensor.extract_slice %x[0] [%start] [1] : {TENSOR_TYPE} to tensor<?xf32>
      %fill = arith.constant 0.0 : f32
      %padded = tensor.pad %part low[%size] high[1] {{ ^bb0(%at: index): tensor.yield %fill : f32 }} : tensor<?xf32> to tensor<?xf32>
      %twice = arith.addf %padded, %padded : tensor<?xf32>
      %y = shard.all_gather %twice on @g grid_axes = [0] gather_axis = 0 : tensor<?xf32> -> tensor<?xf32>"""
    cost = check_exact_cost(build_module(body, result_type="tensor<?xf32>"))
    assert cost.flops == [4, 2, 6]
    assert cost.bytes_received == [32, 40, 24]


def test_flops_and_peak_memory_of_uneven_matmul():
    rows_type, square_type = "tensor<?x8xf32>", "tensor<8x8xf32>"
    body = f"""%n = tensor.dim %x, %c0 : {rows_type}
      %empty = tensor.empty(%n) : {rows_type}
      %zero = arith.constant 0.0 : f32
      %zeros = linalg.fill ins(%zero : f32) outs(%empty : {rows_type}) -> {rows_type}
      %wt = linalg.transpose ins(%w : {square_type}) outs(%w : {square_type}) permutation = [1, 0]
      %p = linalg.matmul ins(%x, %wt : {rows_type}, {square_type}) outs(%zeros : {rows_type}) -> {rows_type}
      %q = linalg.add ins(%p, %x : {rows_type}, {rows_type}) outs(%empty : {rows_type}) -> {rows_type}
      %r = linalg.mul ins(%q, %q : {rows_type}, {rows_type}) outs(%empty : {rows_type}) -> {rows_type}
      %y = linalg.matmul ins(%r, %w : {rows_type}, {square_type}) outs(%zeros : {rows_type}) -> {rows_type}"""
    module = build_module(body, f"%x: {rows_type}, %w: {square_type}", rows_type)
    row_counts = [0, 1, 5]
    cost = estimate_cost(module, argument_shapes=[[(n, 8) for n in row_counts]])
    assert cost.flops == [n * (2 * 2 * 64 + 2 * 8) for n in row_counts]
    # Both arguments and at most two results are live at once, because %q is fused into %r.
    assert cost.peak_bytes == [256 + 3 * n * 32 for n in row_counts]
    assert not estimate_cost(module).exact


def test_peak_memory_excludes_dead_gather_and_unused_part_of_constant():
    gather = f"shard.all_gather %x on @g grid_axes = [0] gather_axis = 0 : {TENSOR_TYPE} -> tensor<18xf32>"
    body = f"""%first = {gather}
      %e = tensor.extract %first[%c0] : tensor<18xf32>
      %second = {gather}
      %weights = arith.constant dense<[1.0, 2.0, 3.0]> : tensor<3xf32>
      %y = shard.all_slice %weights on @g grid_axes = [0] slice_axis = 0 : tensor<3xf32> -> tensor<1xf32>"""
    assert (
        estimate_cost(build_module(body, result_type="tensor<1xf32>")).peak_bytes
        == [24 + 72 + 4] * 3
    )


def test_peak_memory_is_independent_of_trip_count():
    peaks = [
        estimate_cost(
            build_module(build_for_loop(build_all_reduce("next_a", "a"), stop))
        ).peak_bytes
        for stop in ("%c1", "%c5")
    ]
    assert peaks == [[3 * 24] * 3] * 2


def test_per_axis_rates_override_defaults():
    rates = Rates(latency_seconds=1, bytes_per_second=8, axes={"tp": Link(bytes_per_second=2)})
    assert Rates.parse(rates.to_toml()) == rates
    grid_rates = rates.resolve_axis_names(Grid((2, 2), axis_names=("dp", "tp")))
    assert [grid_rates.estimate_transfer_seconds(axes, 8) for axes in ([], [0], [0, 1])] == [
        0,
        2,
        5,
    ]
    assert (
        estimate_cost(build_module(build_all_reduce("y", "x")), rates=rates).seconds == 1 + 32 / 8
    )


@pytest.mark.parametrize(
    "text, message",
    [
        ("flops_per_sec = 1", "did you mean 'flops_per_second'"),
        ("bytes_per_second = 0", "positive"),
        ("axes = 1", "a table"),
    ],
)
def test_invalid_rates_are_rejected(text, message):
    with pytest.raises(InputError, match=message):
        Rates.parse(text)


@pytest.mark.parametrize("value", [0, -1.0, float("nan")])
def test_rates_must_be_positive(value):
    for rates_type in (Rates, Link):
        with pytest.raises(InputError, match="'bytes_per_second' must be a positive number"):
            rates_type(bytes_per_second=value)
