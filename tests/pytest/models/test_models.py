"""Exported models match PyTorch's results and use the collectives of a hand-sharded version."""

from pathlib import Path

import numpy as np
import pytest
from programs import count_collectives
from ranks import run_on_ranks

import xdsl_shard

MODELS_DIRECTORY = Path(__file__).parent
TWO_ALL_REDUCES_PER_LAYER = {"all_reduce": 4}

EXPECTED_COLLECTIVES = {
    ("llama/model", "dp_uneven"): {},
    ("llama/model", "tp"): TWO_ALL_REDUCES_PER_LAYER,
    ("llama/model", "dp_tp"): TWO_ALL_REDUCES_PER_LAYER,
    ("llama/model", "tp_vocabulary"): {"all_reduce": 5},
    ("llama/model", "sequence"): {"all_gather": 4},
    ("llama/model", "tp_uneven"): None,
    ("llama/model", "fsdp"): None,
    ("llama/tosa", "dp_uneven"): {},
    ("llama/tosa", "tp"): TWO_ALL_REDUCES_PER_LAYER,
    ("bert/model", "dp_uneven"): {},
    ("bert/model", "tp"): TWO_ALL_REDUCES_PER_LAYER,
    ("resnet/model", "tiles"): {"update_halo": 6, "all_reduce": 1},
    ("mlp_train/model", "dp"): None,
    ("mlp_train/model", "tp"): {"all_reduce": 1},
    ("mlp_train/model", "fsdp"): None,
}
"""Collective counts by (model, plan). None means that the counts are not checked."""


def check_model(comm, model, plan):
    path = MODELS_DIRECTORY / f"{model}.mlir"
    program = xdsl_shard.compile(path, plan and path.with_name(f"{plan}.toml"), comm)
    inputs, expected = (np.load(path.with_name(f"{name}.npz")) for name in ("inputs", "expected"))
    for index, result in enumerate(program(*(inputs[f"arg{i}"] for i in range(len(inputs))))):
        np.testing.assert_allclose(result.gather(), expected[f"result{index}"], atol=2e-5)
    return program


def check_models(comm, cases):
    for case in cases:
        check_model(comm, *case)


@pytest.mark.parametrize(("model", "plan"), EXPECTED_COLLECTIVES)
def test_simulated_model_matches_pytorch_and_expected_collectives(model, plan):
    program = check_model(None, model, plan)
    assert program.cost().bytes_received == program.bytes_received
    assert EXPECTED_COLLECTIVES[model, plan] in (None, count_collectives(program))


def test_models_match_pytorch_on_two_ranks():
    cases = [("mlp_train/model", plan) for plan in ("dp", "tp", "fsdp")]
    run_on_ranks(2, check_models, [*cases, ("llama/model", "tp_vocabulary")])


def test_tiled_resnet_matches_pytorch_on_four_ranks():
    run_on_ranks(4, check_models, [("resnet/model", "tiles")])


def test_sharding_reduces_per_device_flops_and_peak_memory():
    def estimate_plan_cost(plan):
        directory = MODELS_DIRECTORY / "llama"
        return xdsl_shard.compile(
            directory / "model.mlir", plan and directory / f"{plan}.toml"
        ).cost()

    unsharded = estimate_plan_cost(None)
    dp_tp = estimate_plan_cost("dp_tp")
    fsdp = estimate_plan_cost("fsdp")
    assert max(dp_tp.flops) < 0.3 * unsharded.flops[0]
    assert max(dp_tp.peak_bytes) < 0.6 * unsharded.peak_bytes[0]
    assert max(fsdp.peak_bytes) < 0.65 * unsharded.peak_bytes[0]


@pytest.mark.parametrize("rank_count", [2, 3])
def test_mlp_example_uses_one_all_reduce(rank_count):
    run_on_ranks(rank_count, check_mlp)


def check_mlp(comm):
    plan = xdsl_shard.Plan({"tp": comm.size}, {"arg1": [[], "tp"], "arg3": ["tp"]})
    program = xdsl_shard.compile(
        MODELS_DIRECTORY.parents[2] / "examples/mlp/model.mlir", plan, comm
    )
    rng = np.random.default_rng(0)
    x, w1, b, w2 = (rng.normal(0, 0.1, layout.shape) for layout in program.argument_layouts)
    h = x @ w1 + b
    expected = 0.5 * h * (1 + np.tanh(0.797724 * (h + 0.044715 * h**3))) @ w2
    np.testing.assert_allclose(program(x, w1, b, w2)[0].gather(), expected, atol=1e-5)
    assert count_collectives(program) == {"all_reduce": 1}


def test_model_matches_pytorch_on_512_simulated_devices():
    plan = xdsl_shard.Plan.load(MODELS_DIRECTORY / "mlp_train/tp.toml")
    arguments = {"x": ["dp", "k"], "0.weight": ["tp", "k"], "2.weight": [[], "tp"]}
    plan = xdsl_shard.Plan({"dp": 4, "tp": 16, "k": 8}, arguments, names=plan.names)
    program = xdsl_shard.compile(MODELS_DIRECTORY / "mlp_train/model.mlir", plan)
    inputs, expected = (
        np.load(MODELS_DIRECTORY / f"mlp_train/{name}.npz") for name in ("inputs", "expected")
    )
    for result, expected_result in zip(program(*inputs.values()), expected.values(), strict=True):
        np.testing.assert_allclose(result.gather(), expected_result, atol=1e-5)
