"""Conversion of strategies to a small set of plan entries from which propagation derives them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from fnmatch import filter as filter_by_glob
from glob import escape
from string import digits
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from xdsl_shard.analysis.call_graph import CallGraph
from xdsl_shard.autoshard.search_graph import NodeSlot, SearchGraph
from xdsl_shard.autoshard.strategies import Strategy
from xdsl_shard.dialects.functions import entry_function
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.dialects.shard import ShardOp
from xdsl_shard.layout import Axes
from xdsl_shard.layout.loop_nest import compute_window
from xdsl_shard.layout.plan import Plan, SplitSpec, get_aliases
from xdsl_shard.rules.rule import is_tensor
from xdsl_shard.transforms.annotate import (
    annotate_from_plan,
    get_argument_names,
    get_or_create_grid,
    normalize_for_plan,
)
from xdsl_shard.transforms.propagation.graph import ShardingGraph, ShardingNode, build_graph
from xdsl_shard.transforms.propagation.solver import ShardingSolution, propagate_shardings
from xdsl_shard.transforms.propagation.split_selection import approximate_as_sharding
from xdsl_shard.transforms.value_names import compute_value_names, format_operand_name

_MAX_CONSTRAINT_ROUNDS = 4
_MAX_LITERAL_NAMES = 3
"""Up to this many names are listed literally, which is more readable than digit-class globs."""


class PlanKey(NamedTuple):
    table: str
    name: str


type PlanEntries = Mapping[PlanKey, tuple[Axes, ...]]
"""The entries that the search adds to the base plan."""


class PlanWriter:
    """Builds plans that extend `base_plan`. The constructor normalizes `module` in place."""

    def __init__(self, module: ModuleOp, function: func.FuncOp, base_plan: Plan) -> None:
        normalize_for_plan(module, function, get_or_create_grid(module, base_plan))
        self.module, self.entry, self.base_plan = module, function.sym_name.data, base_plan
        self.argument_names = get_argument_names(function, base_plan)
        self.graph, calls, self.value_names = self.build_annotated_graph(base_plan)
        self.search_graph = SearchGraph(self.graph, calls)
        self.unconstrained_arguments = {
            PlanKey("arguments", name): value
            for name, value in zip(self.argument_names, self.graph.functions[0].args)
            if is_tensor(value) and value not in self.graph.fixed_layouts
        }
        self.keys = {x: PlanKey("values", name) for x, name in self.value_names.items()}
        self.keys |= {value: key for key, value in self.unconstrained_arguments.items()}
        use_names = [
            format_operand_name(name, operand_index)
            for value, name in self.value_names.items()
            if isinstance(value.owner, Operation)
            for operand_index in range(len(value.owner.operands))
        ]
        argument_keys = [
            alias for name in self.argument_names for alias in (name, *get_aliases(name))
        ]
        self.names_by_table = {
            "arguments": argument_keys,
            "values": [*self.value_names.values(), *use_names],
        }

    def build_annotated_graph(
        self, plan: Plan
    ) -> tuple[ShardingGraph, CallGraph, dict[SSAValue, str]]:
        """Apply `plan` to a clone of the module; return its graph, call graph and value names."""
        module = self.module.clone()
        function, grid = entry_function(module, self.entry), get_or_create_grid(module, plan)
        names = compute_value_names(module, function, self.argument_names)
        annotate_from_plan(module, plan, function, grid)
        calls = CallGraph(module)
        return build_graph(calls.find_reachable(function), grid, calls), calls, names

    def build_plan(self, entries: PlanEntries) -> Plan:
        tables = {
            table: {**getattr(self.base_plan, table), **self.build_table(table, entries)}
            for table in self.names_by_table
        }
        return replace(self.base_plan, **tables)

    def build_table(self, table: str, entries: PlanEntries) -> dict[str, SplitSpec]:
        """Return the `entries` of `table`, using globs for equal splits of numbered names."""
        splits_by_name = {
            name: self.base_plan.to_split_spec(entries[key])
            for name in self.names_by_table[table]
            if (key := PlanKey(table, name)) in entries
        }
        name_groups: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        for name, splits in splits_by_name.items():
            stem, colon, suffix = name.rpartition(":") if table == "values" else (name, "", "")
            pattern = re.sub(r"\d+", "*", escape(stem)) + colon + suffix
            name_groups[pattern, repr(splits)].append(name)
        result: dict[str, SplitSpec] = {}
        for (pattern, _), names in name_groups.items():
            splits = splits_by_name[names[0]]
            matches = filter_by_glob(self.names_by_table[table], pattern) if len(names) > 1 else ()
            if matches and all(splits_by_name.get(name) == splits for name in matches):
                keys = [pattern]
            else:
                keys = build_exact_globs(names) if len(names) > _MAX_LITERAL_NAMES else names
            result |= dict.fromkeys(keys, splits)
        return result

    def build_comments(self, plan: Plan) -> dict[str, str]:
        """Return a comment for each key of `plan.values` that describes its first matching op."""
        values = {name: value for value, name in self.value_names.items()}
        comments: dict[str, str] = {}
        for key in plan.values:
            name, _, operand_index = re.sub(r"\.in(\d+)$", r"\n\1", key).partition("\n")
            if matches := [name] if name in values else filter_by_glob(values, name):
                value = values[matches[0]]
                op = self.graph.producers[value].op if value in self.graph.producers else None
                description = f"operand {operand_index}" if operand_index else str(value.type)
                comments[key] = description if op is None else f"{describe_op(op)}, {description}"
        return comments

    def derive_entries(self, strategies: Mapping[NodeSlot, Strategy]) -> PlanEntries:
        """
        Return entries for the arguments, and for values where propagation misses `strategies`.
        """
        slots = self.search_graph.slots
        entries = {
            key: strategies[slots[self.graph.producers[value]]].results[0].split_axes
            for key, value in self.unconstrained_arguments.items()
        }
        for round_index in range(_MAX_CONSTRAINT_ROUNDS):
            mismatches = self.find_mismatches(entries, strategies, include_leaders=round_index > 1)
            constraints = {
                key: axes
                for node in self.search_graph.nodes
                if slots[node] in mismatches
                for key, axes in self.iter_constraints(
                    node, strategies[slots[node]], mismatches[slots[node]]
                )
                if key not in entries
            }
            if not constraints:
                break
            entries |= constraints
        return entries

    def find_mismatches(
        self, entries: PlanEntries, strategies: Mapping[NodeSlot, Strategy], include_leaders: bool
    ) -> dict[NodeSlot, bool]:
        """
        Find the slots at which propagation from `entries` first diverges from `strategies`.

        Map each slot to whether its result layouts already match. With `include_leaders`, also
        return every other mismatching group leader.
        """
        search_graph = self.search_graph
        graph, _, names = self.build_annotated_graph(self.build_plan(entries))
        solution = propagate_shardings(graph)
        clones: dict[SSAValue, SSAValue] = dict(zip(self.value_names, names))
        clones |= zip(self.graph.functions[0].args, graph.functions[0].args)

        def has_expected_layout(value: SSAValue) -> bool:
            node, result_index = search_graph.get_producer(value)
            expected = strategies[search_graph.slots[node]].results[result_index].split_axes
            return value not in clones or solution.get_layout(clones[value]).split_axes == expected

        mismatches: dict[NodeSlot, bool] = {}
        for node in search_graph.nodes:
            if not node.results or node.results[0] not in clones:
                continue
            slot = search_graph.slots[node]
            results_match = all(map(has_expected_layout, node.results))
            cloned_node = graph.producers[clones[node.results[0]]]
            if results_match and (
                node.is_data_flow_edge or _matches_strategy(solution, cloned_node, strategies[slot])
            ):
                continue
            is_first = node.is_data_flow_edge or all(
                has_expected_layout(x.value) for x in search_graph.reads[node]
            )
            if is_first or (include_leaders and node not in search_graph.deriving_reads):
                mismatches[slot] = results_match and mismatches.get(slot, True)
        return mismatches

    def iter_constraints(
        self, node: ShardingNode, strategy: Strategy, results_match: bool
    ) -> Iterator[tuple[PlanKey, tuple[Axes, ...]]]:
        """Yield entries for the results of `node`, or for its operands if `results_match`."""
        if not results_match:
            for value, layout in zip(node.results, strategy.results):
                if value in self.keys and value not in self.graph.fixed_layouts:
                    yield self.keys[value], layout.split_axes
            return
        for _, operand, value in self.search_graph.reads[node]:
            user, operand_index = node.operands[operand]
            annotation = user.operands[operand_index].owner
            is_annotated = isinstance(annotation, ShardOp) and (
                annotation.for_users or value not in self.keys
            )
            if user is node.op and not is_annotated:
                required = compute_window(
                    node.nest, node.nest.operands[operand], strategy.split, self.graph.grid
                )
                name = format_operand_name(self.value_names[node.results[0]], operand_index)
                yield PlanKey("values", name), approximate_as_sharding(required).split_axes


def build_exact_globs(names: Iterable[str]) -> list[str]:
    """Return globs that match exactly `names`: 1 to 31 become `[1-9]`, `[12][0-9]` and `3[01]`."""
    tails: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
    for name in names:
        head, *_ = re.findall(r"[0-9]|[^0-9]+|$", name)
        tails[len(name), head].append(name.removeprefix(head))
    heads: defaultdict[tuple[str, tuple[str, ...]], str] = defaultdict(str)
    for (_, head), rest in sorted(tails.items()):
        heads["0" if head in set(digits) else head, tuple(sorted(rest))] += head
    globs: list[str] = []
    for (head_class, rest), head in heads.items():
        if head_class != "0" or len(head) == 1:
            prefix = escape(head)
        else:
            prefix = f"[{head[0]}-{head[-1]}]" if len(head) > 2 and head in digits else f"[{head}]"
        globs += [prefix + suffix for suffix in build_exact_globs(rest)] if head else [""]
    return globs


def _matches_strategy(solution: ShardingSolution, node: ShardingNode, strategy: Strategy) -> bool:
    return all(a.axes == b.axes for a, b in zip(solution.choices[node].split, strategy.split))
