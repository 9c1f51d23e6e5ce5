"""The Python entry point of the plan search."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import inf
from numbers import Real
from os import PathLike
from time import monotonic

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.rewriter import Rewriter

from xdsl_shard.api.options import CompileOptions
from xdsl_shard.api.program import Program
from xdsl_shard.autoshard import plan_search
from xdsl_shard.cost.estimate import Cost
from xdsl_shard.cost.rates import Rates
from xdsl_shard.dialects.element_types import get_static_shape
from xdsl_shard.dialects.functions import entry_function, verify_signature
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.dialects.shard import ShardOp, adopt_stock_ops
from xdsl_shard.errors import InputError, ReplicationWarning, require_type
from xdsl_shard.frontends.mlir import copy_module, read_module
from xdsl_shard.layout.plan import Plan, PlanLike, resolve_plan
from xdsl_shard.support.garbage_collection import pause_gc
from xdsl_shard.transforms.entry_specialization import prune_to_entry
from xdsl_shard.transforms.specialize import specialize_shapes


@dataclass(frozen=True)
class SearchResult:
    plan: Plan
    """The fastest plan within the memory limit, or the minimum-memory plan if there is none."""
    cost: Cost
    """The cost of the program compiled with `plan`."""
    fits: bool
    timed_out: bool
    """True if the time limit ended the search, so `plan` is the best one evaluated until then."""
    data_parallel: Cost
    unsharded: Cost
    comments: Mapping[str, str] = field(default_factory=dict, repr=False)

    def to_toml(self) -> str:
        """
        Return `plan` as TOML, with the source location of each intermediate value as a comment.
        """
        return self.plan.to_toml(self.comments)


def search(
    source: str | PathLike[str] | ModuleOp,
    grid: Mapping[str, int] | None = None,
    memory_limit: int | None = None,
    *,
    plan: PlanLike | None = None,
    rates: Rates | None = None,
    time_limit: float | None = None,
    entry: str | None = None,
) -> SearchResult:
    """
    Find the plan with the lowest estimated time whose `peak_bytes` are within `memory_limit`.

    The program's annotations and the entries of `plan` are constraints. `grid` defaults to the grid
    of `plan`.
    """
    require_type("source", source, str | PathLike | ModuleOp, "a path or a ModuleOp")
    require_type("grid", grid, Mapping | None, "a mapping such as {'dp': 2, 'tp': 2}")
    require_type("rates", rates, Rates | None, "a Rates")
    for name, limit in (("memory limit", memory_limit), ("time limit", time_limit)):
        require_type(name, limit, Real | None, "a number")
        if limit is not None and not limit >= 0:
            raise InputError(f"{name} {limit}: expected a number that is not negative")
    deadline = inf if time_limit is None else monotonic() + time_limit
    base_plan, rates = _resolve_base_plan(grid, plan), rates or Rates()
    original = copy_module(source) if isinstance(source, ModuleOp) else read_module(source)

    def estimate_plan_cost(plan: Plan | None, module: ModuleOp = original) -> Cost:
        return Program(module.clone(), plan, None, CompileOptions(entry)).cost(rates=rates)

    with pause_gc(), warnings.catch_warnings():
        warnings.simplefilter("ignore", ReplicationWarning)
        module, function = _clone_with_static_shapes(original, entry)
        unannotated = _clone_without_annotations(module)
        limit = inf if memory_limit is None else memory_limit
        outcome = plan_search.search_plan(
            module, function, base_plan, estimate_plan_cost, rates, limit, deadline
        )
        # A program that still references its grid runs replicated on all of its devices.
        uses_grid = any(op.dialect_name() == "shard" for op in unannotated.walk())
        unsharded = estimate_plan_cost(Plan(base_plan.grid) if uses_grid else None, unannotated)
    return SearchResult(
        outcome.best.plan,
        outcome.best.cost,
        outcome.is_within_limit,
        outcome.timed_out,
        outcome.data_parallel.cost,
        unsharded,
        outcome.comments,
    )


def _resolve_base_plan(grid: Mapping[str, int] | None, plan: PlanLike | None) -> Plan:
    if plan is None:
        return Plan(grid or {}, source="search")
    plan = resolve_plan(plan)
    if grid is not None and list(grid.items()) != list(plan.grid.items()):
        if plan.arguments or plan.results or plan.values:
            axes = ",".join(f"{name}={size}" for name, size in grid.items())
            plan.raise_error(f"its grid differs from the grid argument {axes}")
        return replace(plan, grid=grid)
    return plan


def _clone_with_static_shapes(
    original: ModuleOp, entry: str | None
) -> tuple[ModuleOp, func.FuncOp]:
    """Return a clone of `original` and its entry function, prepared as in `Program` for a plan."""
    adopt_stock_ops(module := original.clone())
    prune_to_entry(module, function := entry_function(module, entry))
    verify_signature(function)
    for argument in function.args:
        if None in get_static_shape(argument.type):
            raise InputError(
                f"{describe_op(function)}: the search needs static shapes, "
                f"but argument {argument.index} is {argument.type}"
            )
    if any(
        None in get_static_shape(result.type) for op in function.walk() for result in op.results
    ):
        specialize_shapes(module, function, [None] * len(function.args))
    return module, function


def _clone_without_annotations(module: ModuleOp) -> ModuleOp:
    clone = module.clone()
    for op in [op for op in clone.walk(reverse=True) if op.dialect_name() == "shard"]:
        if isinstance(op, ShardOp):
            Rewriter.replace_op(op, [], [op.src])
        elif op.results and not any(result.first_use for result in op.results):
            Rewriter.erase_op(op)
    return clone
