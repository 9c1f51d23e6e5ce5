"""Small programs for the tests of `explain`."""

import xdsl_shard
from xdsl_shard import Plan

UNSAFE_NAME = (
    "</title></svg><img src=x onerror=alert(1)>[bold red]:smile:[/x]\x1b[2J\x9b\u202e\n&lt;"
)


def build_layers_source(layer_count):
    """Return the MLIR source of `layer_count` layers with two matmuls each."""
    weights = "".join(
        f", %up{i}: tensor<8x16xf32>, %down{i}: tensor<16x8xf32>" for i in range(layer_count)
    )
    lines = [
        f"func.func @main(%x0: tensor<4x8xf32>{weights}) -> tensor<4x8xf32> {{",
        "%wide = arith.constant dense<0.0> : tensor<4x16xf32>",
        "%narrow = arith.constant dense<0.0> : tensor<4x8xf32>",
    ]
    for i in range(layer_count):
        lines += [
            f"%h{i} = linalg.matmul ins(%x{i}, %up{i} : tensor<4x8xf32>, tensor<8x16xf32>) outs(%wide : tensor<4x16xf32>) -> tensor<4x16xf32>",
            f"%x{i + 1} = linalg.matmul ins(%h{i}, %down{i} : tensor<4x16xf32>, tensor<16x8xf32>) outs(%narrow : tensor<4x8xf32>) -> tensor<4x8xf32>",
        ]
    return "\n".join([*lines, f"return %x{layer_count} : tensor<4x8xf32>", "}"])


def build_layers_plan(layer_count, device_count=2):
    names = ", ".join(f'"layers.{i}.up", "layers.{i}.down"' for i in range(layer_count))
    return f"""
grid = {{ tp = {device_count} }}
names = ["x", {names}]
[arguments]
"*.up" = [[], "tp"]
"*.down" = ["tp"]
"""


def compile_layers(layer_count, device_count=2):
    module = xdsl_shard.parse_module(build_layers_source(layer_count), "models/model.mlir")
    return xdsl_shard.compile(module, Plan.parse(build_layers_plan(layer_count, device_count)))


def build_unsafe_name_report():
    """Return a report with `UNSAFE_NAME` in every field that can contain user-provided text."""
    from xdsl_shard.cost.estimate import Collective, Cost
    from xdsl_shard.cost.rates import Link, Rates
    from xdsl_shard.report import ExplainReport, ValueInfo
    from xdsl_shard.transforms.partition import ReplicationFallback

    grid = xdsl_shard.Grid((3, 512), UNSAFE_NAME, (UNSAFE_NAME, "tp"))
    values = [
        ValueInfo(
            name, UNSAFE_NAME, (7, 1000), xdsl_shard.Layout.split(grid, (7, 1000), [[0], [1]])
        )
        for name in (UNSAFE_NAME, "long" * 60)
    ]
    collective = Collective("shard.all_gather", [0], 8, None, UNSAFE_NAME, f"{UNSAFE_NAME}:3")
    loads = list(range(grid.size))
    cost = Cost([collective], loads, loads, loads, 1.0, False, [UNSAFE_NAME])
    rates = Rates(axes={UNSAFE_NAME: Link(1.0)})
    return ExplainReport(
        UNSAFE_NAME, grid, values, values, cost, [ReplicationFallback(UNSAFE_NAME, 8)], rates
    )
