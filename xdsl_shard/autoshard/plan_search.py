"""
The plan search loop.

The integer program proposes plans, and each is compiled to get its actual cost, because the model
omits fusion, shared halos and combined collectives.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from itertools import product
from math import inf, prod
from time import monotonic

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from xdsl_shard.autoshard.plan_writer import PlanEntries, PlanKey, PlanWriter
from xdsl_shard.autoshard.strategies import enumerate_splits
from xdsl_shard.autoshard.strategy_planner import StrategyAssignment, StrategyPlanner
from xdsl_shard.cost.estimate import Cost
from xdsl_shard.cost.rates import Rates
from xdsl_shard.dialects.element_types import get_static_shape
from xdsl_shard.layout import REPLICATED, Axes
from xdsl_shard.layout.plan import Plan

_MAX_SOLVES = 6
_MAX_LOCAL_SEARCH_PLANS = 128
_COMPILED_NODE_BUDGET = 3000
_MIN_LOCAL_SEARCH_PLANS = 24
"""Local search is skipped with a smaller budget, as it would rarely improve the plan."""
_MODEL_ERROR_FACTOR = 1.25
"""The fastest plan is compiled unless its modeled peak exceeds the limit times this factor."""


@dataclass(frozen=True)
class EvaluatedPlan:
    """A plan and the cost of the program compiled with it."""

    plan: Plan
    cost: Cost

    @property
    def peak_bytes(self) -> int:
        return max(self.cost.peak_bytes)


@dataclass(frozen=True)
class SearchOutcome:
    best: EvaluatedPlan
    """The fastest plan within the memory limit, or the minimum-memory plan if there is none."""
    is_within_limit: bool
    timed_out: bool
    data_parallel: EvaluatedPlan
    """The baseline that splits the batch dimension of unconstrained arguments over all axes."""
    comments: dict[str, str]
    """The `comments` argument for `Plan.to_toml`."""


def search_plan(
    module: ModuleOp,
    function: func.FuncOp,
    base_plan: Plan,
    estimate_plan_cost: Callable[[Plan], Cost],
    rates: Rates,
    memory_limit: float = inf,
    deadline: float = inf,
) -> SearchOutcome:
    """
    Search for the best extension of `base_plan`, modifying `module` in place.

    `deadline` is a `time.monotonic` value.
    """
    state = _PlanSearch(
        PlanWriter(module, function, base_plan), estimate_plan_cost, memory_limit, deadline
    )
    data_parallel = state.evaluate_entries(state.make_data_parallel_entries())
    if state.writer.search_graph.nodes and not state.update_timed_out():
        state.solve_with_feedback(StrategyPlanner(state.writer.search_graph, rates))
        state.update_timed_out()
        state.run_local_search()
    best = state.evaluate_entries(state.best_entries)
    return SearchOutcome(
        best,
        state.is_within_limit,
        state.timed_out,
        data_parallel,
        state.writer.build_comments(best.plan),
    )


class _PlanSearch:
    def __init__(
        self,
        writer: PlanWriter,
        estimate_plan_cost: Callable[[Plan], Cost],
        memory_limit: float,
        deadline: float,
    ) -> None:
        self.writer, self.estimate_plan_cost = writer, estimate_plan_cost
        self.memory_limit, self.deadline = memory_limit, deadline
        self.axes = tuple(axis for axis, size in enumerate(writer.graph.grid.shape) if size > 1)
        self.evaluated_plans: dict[Hashable, EvaluatedPlan] = {}
        self.best_entries: PlanEntries = {}
        self.best_score: tuple[float, ...] = (inf,)
        self.timed_out = False

    @property
    def is_within_limit(self) -> bool:
        return self.best_score[0] == 0

    def update_timed_out(self) -> bool:
        """Update and return `timed_out`."""
        self.timed_out = monotonic() >= self.deadline
        return self.timed_out

    def evaluate_entries(self, entries: PlanEntries) -> EvaluatedPlan:
        """Compile the plan for `entries` unless it is cached, and update `best_entries`."""
        key = frozenset(entries.items())
        if key not in self.evaluated_plans:
            plan = self.writer.build_plan(entries)
            evaluated = self.evaluated_plans[key] = EvaluatedPlan(
                plan, self.estimate_plan_cost(plan)
            )
            peak, seconds = evaluated.peak_bytes, float(f"{evaluated.cost.seconds:.12g}")
            excess = max(peak - self.memory_limit, 0)
            score = excess, seconds, len(plan.values), peak
            if score < self.best_score:
                self.best_entries, self.best_score = entries, score
        return self.evaluated_plans[key]

    def make_data_parallel_entries(self) -> PlanEntries:
        keys = (
            PlanKey("arguments", self.writer.argument_names[i])
            for i in self.writer.search_graph.find_batch_arguments()
        )
        return {key: (self.axes,) for key in keys if key in self.writer.unconstrained_arguments}

    def solve_with_feedback(self, planner: StrategyPlanner) -> None:
        """Solve repeatedly, correcting the model's memory limit by each plan's compiled peak."""
        peaks: dict[Hashable, int] = {}

        def get_compiled_peak(assignment: StrategyAssignment) -> int:
            if (key := tuple(assignment.strategies.values())) not in peaks:
                peaks[key] = self.evaluate_entries(
                    self.writer.derive_entries(assignment.strategies)
                ).peak_bytes
            return peaks[key]

        if (fastest := planner.solve(inf, self.deadline)) is None:
            return
        if (
            fastest.peak_bytes <= _MODEL_ERROR_FACTOR * self.memory_limit
            and get_compiled_peak(fastest) <= self.memory_limit
        ):
            return
        # A model limit of `low` is too tight, and one of `high` is too loose.
        low, high, model_limit = 0.0, fastest.peak_bytes, self.memory_limit
        for attempt in range(_MAX_SOLVES):
            if attempt >= self.get_compile_budget(_MAX_SOLVES) and self.is_within_limit:
                break
            model_limit = min(model_limit, high * (1 - 1e-5))
            if (
                model_limit <= low
                or self.update_timed_out()
                or not (assignment := planner.solve(model_limit, self.deadline))
            ):
                break
            error = get_compiled_peak(assignment) - assignment.peak_bytes
            if assignment.peak_bytes + error <= self.memory_limit:
                low = model_limit
                model_limit = max(
                    self.memory_limit - error, 1.02 * max(model_limit, assignment.peak_bytes)
                )
            elif assignment.is_within_limit:
                high, model_limit = assignment.peak_bytes, self.memory_limit - error
            else:
                break
        if (
            not self.is_within_limit
            and not self.update_timed_out()
            and (minimum_memory := planner.solve(0, self.deadline))
        ):
            get_compiled_peak(minimum_memory)

    def get_compile_budget(self, max_plans: int) -> int:
        """Return how many plans one phase may compile, inversely proportional to the node count."""
        return min(_COMPILED_NODE_BUDGET // len(self.writer.graph.nodes) + 1, max_plans)

    def run_local_search(self) -> None:
        """Evaluate the neighbors of the best plan, restarting from the first improvement."""
        if (budget := self.get_compile_budget(_MAX_LOCAL_SEARCH_PLANS)) < _MIN_LOCAL_SEARCH_PLANS:
            return
        max_plan_count, current = len(self.evaluated_plans) + budget, None
        while current is not self.best_entries:
            current = self.best_entries
            for entries in self.iter_neighbors(current, budget // 2):
                if len(self.evaluated_plans) >= max_plan_count or self.update_timed_out():
                    return
                self.evaluate_entries(entries)
                if current is not self.best_entries:
                    break

    def iter_neighbors(self, entries: PlanEntries, max_combinations: int) -> Iterator[PlanEntries]:
        """Yield variants of `entries` that drop `values` entries or change argument splits."""
        value_keys = [key for key in entries if key.table == "values"]
        yield {key: axes for key, axes in entries.items() if key not in value_keys}
        for dropped in value_keys:
            yield {key: axes for key, axes in entries.items() if key != dropped}
        if len(self.axes) > 3:
            return
        choices = {
            key: self.enumerate_argument_splits(key) for key in self.writer.unconstrained_arguments
        }
        if prod(map(len, choices.values())) <= max_combinations:
            yield from (
                dict(zip(choices, combination)) for combination in product(*choices.values())
            )
        for key, layouts in choices.items():
            yield from ({**entries, key: axes} for axes in layouts)

    def enumerate_argument_splits(self, key: PlanKey) -> list[tuple[Axes, ...]]:
        rank = len(get_static_shape(self.writer.unconstrained_arguments[key].type))
        splits = enumerate_splits((REPLICATED,) * rank, range(rank), self.axes)
        return [tuple(span.axes for span in split) for split in splits]
