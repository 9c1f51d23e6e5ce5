"""`search` returns the optimal plan under its constraints, and reports that plan's cost."""

from fnmatch import filter as filter_by_glob
from itertools import count
from pathlib import Path
from runpy import run_path

import numpy as np
import pytest
from programs import run_and_check
from small_programs import (
    build_gram_matrix_source,
    build_two_matmul_source,
    build_two_softmax_source,
    enumerate_plan_costs,
)
from xdsl.parser import Parser

import xdsl_shard
from xdsl_shard import InputError, Plan, Rates, parse_module, search
from xdsl_shard.autoshard import milp_solver, plan_search
from xdsl_shard.autoshard.plan_writer import build_exact_globs
from xdsl_shard.cost.rates import Link

ROOT = Path(__file__).parents[3]
MODELS = ROOT / "tests/pytest/models"
MLP = build_two_matmul_source(16, 256, 1024)


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def no_local_search(monkeypatch):
    """
    Disable local search, so that only the integer program selects the plan, as on large programs.
    """
    monkeypatch.setattr(plan_search, "_MAX_LOCAL_SEARCH_PLANS", 0)


def compile_serialized_plan(module, search_result, rates=None):
    """
    Compile `module` with the TOML form of `search_result`'s plan. Assert that the cost is
    unchanged.
    """
    program = xdsl_shard.compile(module, Plan.parse(search_result.to_toml()))
    assert program.cost(rates=rates) == search_result.cost
    return program


def get_split_axes(layouts):
    return [layout.split_axes for layout in layouts]


@pytest.mark.parametrize(
    ("text", "grid", "intermediate_names"),
    [
        (build_gram_matrix_source(1000, 64), {"a": 2}, ["h"]),
        (build_gram_matrix_source(100, 301), {"a": 3}, ["h"]),
        (build_two_softmax_source(64, 31), {"a": 2}, []),
        mark_slow(build_two_matmul_source(8, 16, 32), {"a": 2}, ["h"]),
        mark_slow(build_two_matmul_source(500, 31, 65), {"a": 3}, ["h"]),
        mark_slow(build_two_softmax_source(64, 64), {"a": 2, "b": 2}, []),
    ],
    ids=["gram", "uneven gram", "softmax", "mlp", "uneven mlp", "softmax on two axes"],
)
def test_search_matches_exhaustive_search_at_every_memory_limit(text, grid, intermediate_names):
    module, min_peak_bytes = parse_module(text), float("inf")
    for seconds, peak_bytes in sorted(enumerate_plan_costs(module, grid, intermediate_names)):
        if peak_bytes < min_peak_bytes:
            min_peak_bytes, search_result = peak_bytes, search(module, grid, peak_bytes)
            assert search_result.fits and max(search_result.cost.peak_bytes) <= peak_bytes
            assert search_result.cost.seconds <= seconds * (1 + 1e-9)


@pytest.mark.parametrize(
    ("model", "plan"),
    [
        ("mlp_train", "fsdp"),
        ("llama", "tp"),
        mark_slow("llama", "dp_tp"),
        mark_slow("llama", "sequence"),
        mark_slow("bert", "tp"),
        mark_slow("resnet", "tiles"),
    ],
)
def test_search_matches_manual_plan_at_equal_memory_limit(model, plan):
    directory = MODELS / model
    module = xdsl_shard.read_module(directory / "model.mlir")
    plan = Plan.load(directory / f"{plan}.toml")
    manual_cost = xdsl_shard.compile(module, plan).cost()
    search_result = search(
        module, None, max(manual_cost.peak_bytes), plan=Plan(plan.grid, names=plan.names)
    )
    assert search_result.fits and search_result.cost.seconds <= manual_cost.seconds * (1 + 1e-9)
    assert model != "llama" or any("layers.*." in key for key in search_result.plan.arguments)
    inputs, expected = (np.load(directory / f"{name}.npz") for name in ("inputs", "expected"))
    results = compile_serialized_plan(module, search_result)(
        *(inputs[f"arg{i}"] for i in range(len(inputs)))
    )
    for index, result in enumerate(results):
        np.testing.assert_allclose(result.gather(), expected[f"result{index}"], atol=2e-5)


@pytest.mark.usefixtures("no_local_search")
class TestIntegerProgram:
    def test_wide_mlp_is_split_by_columns_then_rows(self):
        search_result = search(module := parse_module(MLP), {"tp": 2})
        assert search_result.plan.arguments == {"x": [], "up": [[], "tp"], "down": ["tp"]}
        assert (
            search_result.cost.seconds
            < search_result.data_parallel.seconds
            < search_result.unsharded.seconds
        )
        assert search_result.fits and not search_result.timed_out
        compile_serialized_plan(module, search_result)

    @pytest.mark.parametrize(("slow_axis", "fast_axis"), ["ab", "ba"])
    def test_collectives_avoid_high_latency_axis(self, slow_axis, fast_axis):
        rates = Rates(axes={slow_axis: Link(latency_seconds=1.0)})
        search_result = search(module := parse_module(MLP), {"a": 2, "b": 2}, rates=rates)
        assert [x.axes for x in search_result.cost.collectives] == [["ab".index(fast_axis)]]
        compile_serialized_plan(module, search_result, rates)

    def test_flops_are_divided_over_three_axes(self):
        text, grid = build_two_matmul_source(256, 128, 512), {"a": 2, "b": 2, "c": 2}
        search_result = search(parse_module(text), grid)
        assert max(search_result.cost.flops) == search_result.unsharded.flops[0] // 8

    def test_annotations_constrain_search(self):
        module = parse_module(MLP)
        grid = xdsl_shard.GridOp("g", [2])
        function = xdsl_shard.entry_function(module)
        module.body.block.insert_op_before(grid, function)
        xdsl_shard.annotate(function.args[1], grid, [[0]])
        original_text, search_result = str(module), search(module, {"tp": 2})
        assert str(module) == original_text
        assert compile_serialized_plan(module, search_result).argument_layouts[1].split_axes == (
            (0,),
            (),
        )

    def test_partial_plan_constrains_search(self):
        values = {"h": ["tp"], "y.in1": []}
        partial_plan = Plan({"tp": 2}, {"d*": [[], "tp"]}, {"result0": [[], "tp"]}, values=values)
        search_result = search(module := parse_module(MLP), plan=partial_plan)
        assert values.items() <= search_result.plan.values.items()
        program = compile_serialized_plan(module, search_result)
        constrained_layouts = [program.argument_layouts[2], *program.result_layouts]
        assert get_split_axes(constrained_layouts) == [((), (0,))] * 2

    def test_infeasible_limit_returns_minimum_memory_plan(self):
        search_result = search(module := parse_module(MLP), {"tp": 2}, 1000)
        required_bytes = max(search_result.cost.peak_bytes)
        assert (
            not search_result.fits and required_bytes < 0.51 * search_result.unsharded.peak_bytes[0]
        )
        assert search(module, {"tp": 2}, required_bytes).fits


def test_search_shards_custom_op():
    directory = ROOT / "examples/custom_op"
    context = xdsl_shard.make_context()
    context.load_op(run_path(str(directory / "demo_dialect.py"))["RmsNormOp"])
    text = (directory / "model.mlir").read_text().replace("7x16", "701x16")
    search_result = search(module := Parser(context, text).parse_module(), {"rows": 3})
    program = compile_serialized_plan(module, search_result)
    assert (
        program.argument_layouts[0].split_axes == ((0,), ()) and not search_result.cost.collectives
    )
    x = np.random.default_rng(0).normal(size=(701, 16))
    expected = x + x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + 1e-6)
    np.testing.assert_allclose(program(x, np.ones(16))[0].gather(), expected, atol=1e-5)


def test_stencil_is_split_under_memory_limit():
    text = (ROOT / "examples/stencils/heat5.mlir").read_text()
    search_result = search(parse_module(text), {"a": 2}, 50_000)
    assert search_result.fits and not search_result.plan.values
    run_and_check(text, search_result.plan.grid, search_result.plan.arguments)


@pytest.mark.parametrize("ticks", [0, 2, 4, 9])
def test_timeout_returns_incumbent_plan(monkeypatch, ticks):
    clock = count().__next__
    for module in ("xdsl_shard.autoshard.api", plan_search.__name__, milp_solver.__name__):
        monkeypatch.setattr(f"{module}.monotonic", clock)
    search_result = search(module := parse_module(MLP), {"tp": 2}, time_limit=ticks)
    assert (
        search_result.timed_out
        and search_result.cost.seconds <= search_result.data_parallel.seconds
    )
    compile_serialized_plan(module, search_result)


def test_single_device_cost_equals_unsharded_cost():
    search_result = search(parse_module(MLP), {"one": 1})
    assert search_result.cost == search_result.unsharded


def test_dynamic_shapes_are_rejected():
    module = parse_module("func.func @main(%x: tensor<?xf32>) { return }")
    with pytest.raises(InputError, match="the search needs static shapes"):
        search(module, {"a": 2})


def test_globs_match_only_selected_names():
    names = [f"w[{layer}].{part}:2" for layer in range(40) for part in range(12)]
    assert build_exact_globs(f"w.{n}.x" for n in range(1, 32)) == [
        "w.[1-9].x",
        "w.[12][0-9].x",
        "w.3[01].x",
    ]
    rng = np.random.default_rng(0)
    for fraction in (0.1, 0.5, 0.98):
        selected = [name for name in names if rng.random() < fraction]
        assert sorted(
            x for glob in build_exact_globs(selected) for x in filter_by_glob(names, glob)
        ) == sorted(selected)


def test_plan_can_constrain_intermediate_values_and_uses():
    def list_collectives(values):
        plan = Plan({"a": 2}, {"x": [], "up": [], "down": []}, values=values)
        cost = xdsl_shard.compile(parse_module(MLP), plan).cost()
        return [x.op for x in cost.collectives]

    assert list_collectives({"up:1": [[], "a"]}) == list_collectives({"h": [[], "a"]}) != []
    assert list_collectives({"up:1": ["a"], "down:1.in0": []}) == ["shard.all_gather"]
    with pytest.raises(InputError, match=r"\[values\] 'up:7' matches nothing"):
        list_collectives({"up:7": []})
