"""Selection of a strategy for each class of node groups, formulated as an integer program."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from math import inf

import numpy as np

from xdsl_shard.autoshard.cost_model import SearchCostModel
from xdsl_shard.autoshard.integer_program import IntegerProgram, LinearExpression
from xdsl_shard.autoshard.live_buffers import (
    PartialResultBuffer,
    ReshardBuffers,
    ResultBuffer,
    find_peak_live_sets,
    get_reshard_buffers,
)
from xdsl_shard.autoshard.milp_solver import MilpSolver
from xdsl_shard.autoshard.search_graph import NodeSlot, SearchGraph
from xdsl_shard.autoshard.strategies import Strategy, derive_strategy, enumerate_strategies
from xdsl_shard.cost.rates import Rates
from xdsl_shard.layout import Axes, Layout
from xdsl_shard.layout.loop_nest import LoopSplit, compute_window
from xdsl_shard.transforms.propagation.graph import ShardingNode


@dataclass(frozen=True)
class StrategyAssignment:
    strategies: dict[NodeSlot, Strategy]
    peak_bytes: float
    """The modeled peak, which may differ from that of the compiled program."""
    is_within_limit: bool


class StrategyPlanner:
    """
    Assigns grid axes in stages: the first two together, and then one at a time.

    The number of strategies grows exponentially with the number of axes in a stage.
    """

    def __init__(self, search_graph: SearchGraph, rates: Rates) -> None:
        self.search_graph, self.grid = search_graph, search_graph.graph.grid
        self.cost_model = SearchCostModel(self.grid, rates)
        self.peak_live_sets = find_peak_live_sets(search_graph)
        self.reshard_counts: Counter[ReshardBuffers] = Counter()
        for value, reads in search_graph.uses.items():
            self.reshard_counts[get_reshard_buffers(search_graph, value)] += max(
                map(search_graph.count_reshards, reads)
            )
        axes = [axis for axis, size in enumerate(self.grid.shape) if size > 1]
        self.stages = [tuple(axes[:2]), *zip(axes[2:])]
        self.derive_strategy = cache(derive_strategy)
        self.get_stage_model = cache(lambda axes, base_splits: _StageModel(self, axes, base_splits))

    def solve(self, memory_limit: float, deadline: float) -> StrategyAssignment | None:
        """
        Return the fastest assignment within `memory_limit`, or else the minimum-memory one.

        Return None if no solution is found before `deadline`.
        """
        base_splits: tuple[LoopSplit | None, ...] = (None,) * len(self.search_graph.representatives)
        assignment = None
        for stage, axes in enumerate(self.stages):
            remaining_group_size = self.grid.group_size(sum(self.stages[stage + 1 :], ()))
            if (
                assignment := self.get_stage_model(axes, base_splits).solve(
                    memory_limit * remaining_group_size, deadline
                )
            ) is None:
                break
            base_splits = tuple(
                assignment.strategies[NodeSlot(class_index, 0)].split
                for class_index in range(len(base_splits))
            )
        return assignment


class _StageModel:
    """The integer program of one stage, which extends `base_splits` with `axes`."""

    def __init__(
        self, planner: StrategyPlanner, axes: Axes, base_splits: Sequence[LoopSplit | None]
    ) -> None:
        self.planner = planner
        self.search_graph = planner.search_graph
        self.cost_model = planner.cost_model
        self.grid, self.program = planner.grid, IntegerProgram()
        self.candidates: dict[NodeSlot, list[Strategy]] = {}
        self.choice_variables: list[np.ndarray] = []
        """For each class, one binary variable per candidate strategy."""
        self.buffer_sizes: dict[Hashable, LinearExpression] = {}
        for group, base_split in zip(self.search_graph.representatives, base_splits):
            candidates = self.enumerate_leader_strategies(group[0], axes, base_split)
            self.choice_variables.append(
                self.program.add_variables(len(candidates), is_integer=True)
            )
            self.program.add_constraint(1, self.choice_variables[-1], LinearExpression.sum([]), 1)
            self.add_node(group[0], candidates)
            for node in group[1:]:
                _, operand_index, value = self.search_graph.deriving_reads[node]
                producer, result_index = self.search_graph.get_producer(value)
                source_layouts = self.get_result_layouts(
                    ResultBuffer(self.search_graph.slots[producer], result_index)
                )
                access = node.nest.operands[operand_index]
                self.add_node(
                    node, [planner.derive_strategy(node.nest, access, x) for x in source_layouts]
                )
        for buffers, execution_count in planner.reshard_counts.items():
            self.add_reshard_costs(buffers, execution_count)
        self.program.live_bytes = [
            LinearExpression.sum(
                self.buffer_sizes[buffer].scale(n) for buffer, n in live_set.items()
            ).merge_duplicates()
            for live_set in planner.peak_live_sets
        ]
        self.solver = MilpSolver(self.program)

    def solve(self, memory_limit: float, deadline: float) -> StrategyAssignment | None:
        solution = self.solver.solve(memory_limit, deadline) if memory_limit > 0 else None
        is_within_limit = solution is not None
        if solution is None and (solution := self.solver.solve(None, deadline)) is None:
            return None
        if not is_within_limit and self.program.compute_peak_bytes(solution) <= memory_limit:
            # The branching variables now include a solution within the limit, so retry.
            feasible = self.solver.solve(memory_limit, deadline)
            solution, is_within_limit = solution if feasible is None else feasible, True
        chosen = [int(np.argmax(solution[columns])) for columns in self.choice_variables]
        selected = {
            slot: candidates[chosen[slot.class_index]]
            for slot, candidates in self.candidates.items()
        }
        return StrategyAssignment(
            selected, self.program.compute_peak_bytes(solution), is_within_limit
        )

    def enumerate_leader_strategies(
        self, node: ShardingNode, axes: Axes, base_split: LoopSplit | None
    ) -> list[Strategy]:
        bound = [self.search_graph.graph.fixed_layouts.get(value) for value in node.results]
        if node.rule is None and (layout := next(filter(None, bound), None)) is not None:
            return [Strategy(layout.without_halos().spans, (layout,))]
        candidates = enumerate_strategies(node.nest, self.grid, axes, base_split)
        return list(
            dict.fromkeys(
                Strategy(
                    split,
                    tuple(
                        bound_layout or layout_choice
                        for bound_layout, layout_choice in zip(bound, results)
                    ),
                )
                for split, results in candidates
            )
        )

    def get_node(self, slot: NodeSlot) -> ShardingNode:
        return self.search_graph.representatives[slot.class_index][slot.member_index]

    def get_result_layouts(self, result: ResultBuffer) -> list[Layout]:
        return [strategy.results[result.result_index] for strategy in self.candidates[result.slot]]

    def compute_operand_windows(self, slot: NodeSlot, operand_index: int) -> list[Layout]:
        nest = self.get_node(slot).nest
        return [
            compute_window(nest, nest.operands[operand_index], x.split, self.grid)
            for x in self.candidates[slot]
        ]

    def build_size_expression(
        self, slot: NodeSlot, layouts: Sequence[Layout], itemsize: int
    ) -> LinearExpression:
        sizes = [self.cost_model.count_shard_elements(layout) * itemsize for layout in layouts]
        return LinearExpression.from_columns(self.choice_variables[slot.class_index], sizes)

    def add_node(self, node: ShardingNode, candidates: list[Strategy]) -> None:
        search_graph, cost_model, program = self.search_graph, self.cost_model, self.program
        slot = search_graph.slots[node]
        self.candidates[slot] = candidates
        columns = self.choice_variables[slot.class_index]
        class_size = search_graph.class_sizes[slot.class_index]
        costs = {
            strategy: (
                cost_model.estimate_compute_seconds(node, strategy),
                *cost_model.estimate_result_reshard(node, strategy),
            )
            for strategy in dict.fromkeys(candidates)
        }
        compute_seconds, reshard_seconds, partial_bytes = np.array(
            [costs[strategy] for strategy in candidates]
        ).T
        execution_count = class_size * search_graph.count_executions(node.op.parent)
        program.seconds.append(
            LinearExpression.from_columns(
                columns, (compute_seconds + reshard_seconds) * execution_count
            )
        )
        self.buffer_sizes[PartialResultBuffer(slot)] = LinearExpression.from_columns(
            columns, partial_bytes
        )
        for result_index, access in enumerate(node.nest.results):
            result = ResultBuffer(slot, result_index)
            self.buffer_sizes[result] = self.build_size_expression(
                slot, self.get_result_layouts(result), access.itemsize
            )
            if node.is_data_flow_edge and not node.operands:
                program.resident_bytes.append(self.buffer_sizes[result].scale(class_size))
        for operand_index in search_graph.find_constant_operands(node):
            itemsize = node.nest.operands[operand_index].itemsize
            constant_bytes = self.build_size_expression(
                slot, self.compute_operand_windows(slot, operand_index), itemsize
            )
            program.resident_bytes.append(constant_bytes.scale(class_size))

    def add_reshard_costs(self, buffers: ReshardBuffers, execution_count: int) -> None:
        """Add the time and size of `buffers`. Users that require one layout share one reshard."""
        class_index = buffers.source.slot.class_index
        source_layouts = self.get_result_layouts(buffers.source)
        itemsize = (
            self.get_node(buffers.source.slot).nest.results[buffers.source.result_index].itemsize
        )
        requirements = dict.fromkeys(
            (slot.class_index, tuple(self.compute_operand_windows(slot, i)))
            for slot, i in buffers.uses
        )
        seconds: list[LinearExpression] = []
        sizes: list[LinearExpression] = []

        def add_costs(columns: np.ndarray, costs: Sequence[np.ndarray]) -> None:
            seconds.append(LinearExpression.from_columns(columns, costs[0] * execution_count))
            sizes.append(LinearExpression.from_columns(columns, costs[1]))

        sources, source_indices = _deduplicate_layouts(source_layouts)
        for required in (
            required
            for user_class, required in requirements
            if user_class == class_index and list(required) != source_layouts
        ):
            targets, target_indices = _deduplicate_layouts(required)
            costs = self.cost_model.get_reshard_costs(sources, targets, itemsize)
            add_costs(
                self.choice_variables[class_index],
                [table[source_indices, target_indices] for table in costs],
            )
        if external_requirements := [
            (user_class, required)
            for user_class, required in requirements
            if user_class != class_index
        ]:
            targets, _ = _deduplicate_layouts(
                [layout for _, required in external_requirements for layout in required]
            )
            costs = self.cost_model.get_reshard_costs(sources, targets, itemsize)
            if costs[0].any():
                source_indicators = _build_indicators(
                    self.choice_variables[class_index], source_layouts, sources
                )
                user_indicators = [
                    _build_indicators(self.choice_variables[user_class], required, targets)
                    for user_class, required in external_requirements
                ]
                add_costs(self.add_reshard_variables(source_indicators, user_indicators), costs)
        self.program.seconds += seconds
        self.buffer_sizes[buffers] = LinearExpression.sum(sizes).merge_duplicates()

    def add_reshard_variables(
        self,
        source_indicators: Sequence[LinearExpression],
        user_indicators: Sequence[Sequence[LinearExpression]],
    ) -> np.ndarray:
        """
        Return a variable per source and target layout that is 1 if a user requires that reshard.
        """
        program, shape = self.program, (len(source_indicators), len(user_indicators[0]))
        pairs = [program.add_variables(*shape) for _ in user_indicators]
        for columns, target_indicators in zip(pairs, user_indicators):
            for marginal, indicator in zip(
                (*columns, *columns.T), (*source_indicators, *target_indicators)
            ):
                program.add_constraint(0, marginal, indicator, 0)
        if len(pairs) == 1:
            return pairs[0]
        shared = program.add_variables(*shape)
        for columns in pairs:
            for shared_column, user_column in zip(shared.reshape(-1, 1), columns.reshape(-1, 1)):
                program.add_constraint(
                    0, shared_column, LinearExpression.from_columns(user_column), inf
                )
        return shared


def _deduplicate_layouts(layouts: Sequence[Layout]) -> tuple[tuple[Layout, ...], list[int]]:
    """Return the distinct `layouts`, and the index of each input among them."""
    index_by_layout: dict[Layout, int] = {}
    indices = [index_by_layout.setdefault(layout, len(index_by_layout)) for layout in layouts]
    return tuple(index_by_layout), indices


def _build_indicators(
    columns: np.ndarray, layouts: Sequence[Layout], distinct: Sequence[Layout]
) -> list[LinearExpression]:
    """Return, for each layout in `distinct`, the sum of the `columns` that select it."""
    indices_by_layout: dict[Layout, list[int]] = {layout: [] for layout in distinct}
    for index, layout in enumerate(layouts):
        indices_by_layout[layout].append(index)
    return [
        LinearExpression.from_columns(columns[indices]) for indices in indices_by_layout.values()
    ]
