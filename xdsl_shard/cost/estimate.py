"""Static estimation of the per-device cost of one call of a partitioned program."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from xdsl_shard.cost.abstract_values import AbstractValue
from xdsl_shard.cost.evaluator import CostAccumulator, CostEvaluator
from xdsl_shard.cost.memory import estimate_peak_bytes
from xdsl_shard.cost.rates import Rates
from xdsl_shard.dialects import shard
from xdsl_shard.dialects.functions import entry_function
from xdsl_shard.dialects.locations import get_cause, get_source_line
from xdsl_shard.errors import require_type
from xdsl_shard.layout import Grid
from xdsl_shard.layout.integers import Integer


@dataclass(frozen=True)
class Collective:
    op: str
    axes: list[int]
    bytes: int
    """The maximum bytes that any device receives in one execution."""
    count: int | None
    """Executions per call, or None if that depends on data."""
    cause: str
    location: str | None


@dataclass(frozen=True)
class Cost:
    """The cost of one call. The lists of ints are indexed by linear device index."""

    collectives: list[Collective]
    bytes_received: list[int]
    peak_bytes: list[int]
    flops: list[int]
    seconds: float
    exact: bool = True
    """False if a size, branch condition or trip count is dynamic."""
    assumptions: list[str] = field(default_factory=list)
    """A message for each dynamic value, stating what was assumed."""


def estimate_cost(
    module: ModuleOp,
    entry: str | None = None,
    rates: Rates | None = None,
    argument_shapes: Sequence[Sequence[Sequence[int]] | int | None] = (),
    grid: Grid | None = None,
) -> Cost:
    """
    Estimate the cost of one call of a per-device program with `shard` collectives.

    `argument_shapes[i]` is the shape of argument `i` on each device, or its value if it is an
    integer. A shape is required only if the type has `?` sizes. `grid` provides the sizes of a
    dynamic grid.
    """
    require_type("rates", rates, Rates | None, "a Rates, such as Rates.load returns")
    shard.adopt_stock_ops(module)
    function = entry_function(module, entry)
    evaluator = CostEvaluator(module, rates or Rates(), grid, call_stack=[function])
    cost = CostAccumulator()
    arguments: list[AbstractValue] = []
    for index, argument in enumerate(function.args):
        provided = argument_shapes[index] if index < len(argument_shapes) else None
        if isinstance(provided, int):
            arguments.append(provided)
        else:
            shape = None if provided is None else tuple(np.array(provided, np.int64).T)
            arguments.append(evaluator.make_tensor(function, argument, shape, cost))
    evaluator.run_region(function.body, arguments, cost)
    if mpi_op := next((op for op in module.walk() if op.dialect_name() == "mpi"), None):
        cost.record_assumption(mpi_op, "`mpi` ops are not modeled; assuming 0 bytes received")
    peak = estimate_peak_bytes(
        function, evaluator.max_bytes, evaluator.time_model.get_storage_kind, evaluator.callees
    )

    def to_device_list(value: Integer) -> list[int]:
        return np.broadcast_to(value, evaluator.device_count).tolist()

    collectives = [
        Collective(
            op.name,
            list(op.axes),
            nbytes,
            None if count is None else int(np.max(count)),
            get_cause(op) or "written in the program",
            get_source_line(op),
        )
        for op, (nbytes, count) in cost.collectives.items()
        if isinstance(op, shard.Transfer)
    ]
    return Cost(
        collectives,
        to_device_list(cost.bytes_received),
        to_device_list(peak),
        to_device_list(cost.flops),
        float(np.max(cost.seconds)),
        not cost.assumptions,
        list(cost.assumptions),
    )
