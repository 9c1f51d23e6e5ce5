"""Fixed-point propagation: alternating passes over the nodes whose operands or users changed."""

from collections import Counter
from dataclasses import dataclass, field, replace
from enum import StrEnum
from heapq import heappop, heappush
from itertools import cycle

from xdsl.ir import SSAValue

from xdsl_shard.layout import Layout
from xdsl_shard.layout.integers import are_static
from xdsl_shard.rules import Materialization
from xdsl_shard.transforms.propagation.graph import ORIGIN_SEPARATOR, ShardingGraph, ShardingNode
from xdsl_shard.transforms.propagation.split_selection import (
    OpenDim,
    ShardingPreference,
    ShardingState,
    SplitChoice,
    SplitQuery,
    choose_split,
    drop_dynamic_bounds,
)

_ASSUMED_TRIP_COUNT = 16
"""The cost of a reshard inside a loop, relative to one outside it."""

_MAX_VISITS = 24
"""Any split is correct, so a node that does not converge keeps its last. This keeps time linear."""


class Traversal(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"
    FORWARD_BACKWARD = "forward-backward"
    BACKWARD_FORWARD = "backward-forward"


@dataclass
class ShardingSolution:
    graph: ShardingGraph
    choices: dict[ShardingNode, SplitChoice] = field(default_factory=dict)
    layouts: dict[SSAValue, Layout] = field(default_factory=dict)
    origins: dict[ShardingNode, dict[int, str]] = field(default_factory=dict)
    """For each grid axis that a node or its operands use, the annotation that introduced it."""

    def get_layout(self, value: SSAValue) -> Layout:
        return self.layouts[self.graph.resolve_alias(value)]

    def get_axis_origins(self, value: SSAValue) -> dict[int, str]:
        """Return, for each grid axis that splits `value`, the annotation that introduced it."""
        value = self.graph.resolve_alias(value)
        if value in self.graph.fixed_layouts:
            names = cycle(self.graph.origins[value].split(ORIGIN_SEPARATOR))
            return dict(zip(self.graph.fixed_layouts[value].axes, names))
        axes = self.layouts[value].axes if value in self.layouts else ()
        producer_origins = self.origins.get(self.graph.producers[value], {})
        return {axis: producer_origins[axis] for axis in axes if axis in producer_origins}


def propagate_shardings(
    graph: ShardingGraph, traversal: Traversal = Traversal.BACKWARD_FORWARD
) -> ShardingSolution:
    return _PropagationSolver(graph, traversal).run_to_fixed_point()


class _PropagationSolver:
    def __init__(self, graph: ShardingGraph, traversal: Traversal) -> None:
        self.graph, self.grid, self.traversal = graph, graph.grid, traversal
        self.solution = ShardingSolution(graph)
        self.node_indices = {node: i for i, node in enumerate(graph.nodes)}
        self.operands = {node: graph.get_operand_values(node) for node in graph.nodes}
        self.users: dict[SSAValue, dict[ShardingNode, None]] = {
            value: {} for value in graph.producers
        }
        for node, values in self.operands.items():
            for value in values:
                self.users[value][node] = None
        self.states = {
            value: ShardingState(layout, weight=self.estimate_execution_count(value))
            for value, layout in graph.fixed_layouts.items()
            if value in graph.producers
        }
        self.preferences: dict[SSAValue, Counter[ShardingPreference]] = {
            value: Counter() for value in graph.producers
        }
        self.preferences_by_use: dict[tuple[ShardingNode, int], ShardingPreference] = {}
        self.preference_origins: dict[SSAValue, dict[int, str]] = {}
        self.choice_cache: dict[SplitQuery, SplitChoice] = {}
        self.visit_counts: Counter[ShardingNode] = Counter()
        self.dirty_indices: set[int] = set()

    def estimate_execution_count(self, value: SSAValue) -> int:
        return _ASSUMED_TRIP_COUNT ** min(self.graph.loop_depths[value], 8)

    def run_to_fixed_point(self) -> ShardingSolution:
        nodes = self.graph.nodes
        if self.traversal in (Traversal.BACKWARD, Traversal.BACKWARD_FORWARD):
            # Propagate only result annotations first, so that no operand is gathered too early.
            self.dirty_indices = {
                i
                for i, n in enumerate(nodes)
                if any(r in self.graph.fixed_layouts for r in n.results)
            }
            if len(self.dirty_indices) < len(nodes):
                self.run_pass(-1, preferences_only=True)
        self.dirty_indices, direction = set(range(len(nodes))), 1
        while self.dirty_indices:
            self.run_pass(direction)
            direction = -direction
        return self.solution

    def run_pass(self, direction: int, preferences_only: bool = False) -> None:
        """
        Visit the dirty nodes forward (`direction` 1) or backward (-1). With `preferences_only`,
        operand states are neither read nor updated.
        """
        heap = sorted(direction * node_index for node_index in self.dirty_indices)
        while heap:
            current_key = heappop(heap)
            self.dirty_indices.discard(direction * current_key)
            for node in self.visit_node(
                self.graph.nodes[direction * current_key], preferences_only
            ):
                node_index = self.node_indices[node]
                if node_index not in self.dirty_indices and self.visit_counts[node] < _MAX_VISITS:
                    self.dirty_indices.add(node_index)
                    if direction * node_index > current_key:
                        heappush(heap, direction * node_index)

    def get_preferences(
        self, values: tuple[SSAValue, ...], is_rematerializable: bool
    ) -> tuple[ShardingPreference, ...]:
        if fixed_values := [value for value in values if value in self.graph.fixed_layouts]:
            spans = self.graph.fixed_layouts[fixed_values[0]].without_halos().spans
            return (
                ShardingPreference(spans, weight=self.estimate_execution_count(fixed_values[0])),
            )
        if self.traversal is Traversal.FORWARD and not is_rematerializable:
            return ()
        return tuple(
            dict.fromkeys(preference for value in values for preference in self.preferences[value])
        )

    def visit_node(self, node: ShardingNode, preferences_only: bool) -> list[ShardingNode]:
        """Choose a split for `node`, and return the nodes that must be revisited."""
        self.visit_counts[node] += 1
        values = self.operands[node]
        states = tuple(None if preferences_only else self.states.get(value) for value in values)
        is_rematerializable = node.materialization is Materialization.PER_USE and not any(
            value in self.graph.fixed_layouts for value in (*values, *node.results)
        )
        groups = (
            [node.results] if node.is_data_flow_edge else [(result,) for result in node.results]
        )
        preferences = tuple(self.get_preferences(group, is_rematerializable) for group in groups)
        propagates_forward = node.is_data_flow_edge or self.traversal is not Traversal.BACKWARD
        query = SplitQuery(
            node.nest, self.grid, states, preferences, node.is_data_flow_edge, propagates_forward
        )
        if (choice := self.choice_cache.get(query)) is None:
            choice = self.choice_cache[query] = choose_split(query)
        self.solution.choices[node] = choice
        self.update_origins(node)

        invalidated: list[ShardingNode] = []
        is_anchored = any(
            h.is_anchored for h, a in zip(states, node.nest.operands) if h and a.is_read
        )
        for group, layout, unscattered in zip(
            groups, choice.result_layouts, choice.unscattered_layouts
        ):
            if node.is_data_flow_edge:
                layout = unscattered = self.select_edge_layout(group, layout, states)
            for value in group:
                if value in self.graph.fixed_layouts and not node.is_data_flow_edge:
                    self.solution.layouts[value] = self.graph.fixed_layouts[value]
                    continue
                if layout.shape != (shape := self.graph.sizes.get_shape(value)):
                    layout = replace(layout, shape=shape)
                    unscattered = replace(unscattered, shape=shape)
                self.solution.layouts[value] = layout
                is_result_anchored = is_anchored or any(
                    member in self.graph.fixed_layouts for member in group
                )
                state = ShardingState(
                    unscattered,
                    is_result_anchored,
                    choice.has_flexible_offsets,
                    self.estimate_execution_count(value),
                )
                if (
                    not is_rematerializable
                    and not preferences_only
                    and self.states.get(value) != state
                ):
                    self.states[value] = state
                    invalidated += self.users[value]
        for operand_index, (value, preference) in enumerate(
            zip(values, choice.operand_preferences)
        ):
            if node.rule is None and not node.is_data_flow_edge:
                preference = preferences[0][0]
            elif (
                not node.nest.operands[operand_index].is_read
                and (h := states[operand_index])
                and h.is_anchored
            ):
                preference = ShardingPreference((OpenDim.FREE,) * len(preference.spans))
            if self.record_preference(
                node,
                operand_index,
                replace(preference, weight=self.estimate_execution_count(value)),
            ):
                invalidated.append(self.graph.producers[value])
        return invalidated

    def select_edge_layout(
        self,
        targets: tuple[SSAValue, ...],
        chosen: Layout,
        sources: tuple[ShardingState | None, ...],
    ) -> Layout:
        """
        Return the layout of all `targets` of an edge: an annotated target's, else that of a source
        that adds only halos to `chosen`, else `chosen`.
        """
        fixed_layouts = [
            self.graph.fixed_layouts[value]
            for value in targets
            if value in self.graph.fixed_layouts
        ]
        source_layouts = [
            source.layout for source in sources if source and not source.layout.has_dynamic_bounds
        ]
        with_halos = [
            h for h in source_layouts if h.has_halo and h.without_halos().spans == chosen.spans
        ]
        # Shard offsets apply to one size, and a `?` may vary across iterations, branches or calls.
        spans = (
            drop_dynamic_bounds(span if are_static(size) else replace(span, bounds=None))
            for span, size in zip(chosen.spans, self.graph.sizes.get_shape(targets[0]))
        )
        chosen = replace(chosen, spans=tuple(spans))
        return next(iter(fixed_layouts + with_halos), chosen)

    def record_preference(
        self, node: ShardingNode, operand_index: int, preference: ShardingPreference
    ) -> bool:
        """
        Record `preference` for operand `operand_index`. Return True if its producer must be
        revisited.
        """
        previous = self.preferences_by_use.get((node, operand_index))
        if previous == preference:
            return False
        value = self.operands[node][operand_index]
        preferences = self.preferences[value]
        self.preferences_by_use[node, operand_index] = preference
        preferences[preference] += 1
        has_changed = preferences[preference] == 1
        if previous is not None:
            preferences[previous] -= 1
            if not preferences[previous]:
                del preferences[previous]
                has_changed = True
        self.preference_origins[value] = (
            self.preference_origins.get(value, {}) | self.solution.origins[node]
        )
        return has_changed and value not in self.graph.fixed_layouts

    def update_origins(self, node: ShardingNode) -> None:
        origins: dict[int, str] = {}
        for value in node.results:
            origins |= self.preference_origins.get(value, {})
            if value in self.graph.fixed_layouts:
                origins |= self.solution.get_axis_origins(value)
        for value in reversed(self.operands[node]):
            if (state := self.states.get(value)) and state.is_anchored:
                origins |= self.solution.get_axis_origins(value)
        self.solution.origins[node] = origins
