"""
Reduction of a propagation graph to its independent decisions.

A node whose split can be derived from one operand joins the group of that operand's producer. The
first node of a group is its leader. Groups with equal signatures and equivalent neighbors form an
equivalence class, and one strategy is chosen per class.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from math import prod
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from xdsl_shard.analysis.call_graph import CallGraph
from xdsl_shard.autoshard.strategies import can_derive_split, find_candidate_loops
from xdsl_shard.cost.op_cost import StorageKind, classify_storage, find_backing_buffer
from xdsl_shard.dialects.index_builder import to_integer
from xdsl_shard.dialects.patches.scf import decode_loop_bounds
from xdsl_shard.layout.integers import are_static
from xdsl_shard.rules import Materialization
from xdsl_shard.transforms.propagation.graph import ShardingGraph, ShardingNode

_MAX_UNGROUPED_NODES = 24
"""In a graph with at most this many nodes, each splittable node is a separate decision."""

_MAX_CLASSES = 96
_MAX_REFINEMENT_ROUNDS = 12


class NodeSlot(NamedTuple):
    """A node's group class and its index in the group. Equivalent nodes share a slot."""

    class_index: int
    member_index: int


class OperandRead(NamedTuple):
    """A use of `value` that requires it in the layout that `user` reads."""

    user: ShardingNode
    operand_index: int
    value: SSAValue


class SearchGraph:
    def __init__(self, graph: ShardingGraph, call_graph: CallGraph) -> None:
        self.graph, self.call_graph = graph, call_graph
        self.get_storage_kind = cache(classify_storage)
        self.execution_counts: dict[Block | None, int] = {None: 1}
        self.nodes = [node for node in graph.nodes if not self.is_rematerialized(node)]
        self.reads = {node: self._collect_reads(node) for node in self.nodes}
        self.uses: defaultdict[SSAValue, list[OperandRead]] = defaultdict(list)
        for read in (read for reads in self.reads.values() for read in reads):
            self.uses[read.value].append(read)
        self.deriving_reads: dict[ShardingNode, OperandRead] = {}
        """For each node other than a leader, the read from which its split is derived."""
        self.slots: dict[ShardingNode, NodeSlot] = {}
        groups = self._build_groups()
        self.representatives: list[list[ShardingNode]] = []
        """The first group of each class. The strategy is chosen for its leader."""
        for group, class_index in zip(groups, self._classify_groups(groups)):
            self.slots |= {
                node: NodeSlot(class_index, member_index) for member_index, node in enumerate(group)
            }
            if class_index == len(self.representatives):
                self.representatives.append(group)
        self.class_sizes = Counter(self.slots[group[0]].class_index for group in groups)

    def is_rematerialized(self, node: ShardingNode) -> bool:
        """Return True if each user recomputes the result of `node` in its required layout."""
        while node.rule is None and not node.is_data_flow_edge:
            node = self.graph.producers[self.graph.get_operand_values(node)[0]]
        return node.materialization is Materialization.PER_USE

    def get_producer(self, value: SSAValue) -> tuple[ShardingNode, int]:
        """Return the node that produces `value`, and the result index in that node's loop nest."""
        node = self.graph.producers[value]
        return node, 0 if node.is_data_flow_edge else node.results.index(value)

    def find_constant_operands(self, node: ShardingNode) -> list[int]:
        """Return the indices of the operands of `node` that are resident constants."""
        owners = [value.owner for value in self.graph.get_operand_values(node)]
        return [
            operand_index
            for operand_index, owner in enumerate(owners)
            if isinstance(owner, Operation) and self.get_storage_kind(owner) is StorageKind.CONSTANT
        ]

    def count_executions(self, block: Block | None) -> int:
        """Return the executions of `block` per call. As in `cost()`, a dynamic trip count is 1."""
        if block not in self.execution_counts:
            assert block is not None
            self.execution_counts[block] = 1  # Terminates recursive calls.
            op = block.parent_op()
            sites = self.call_graph.call_sites.get(op) or [op]  # pyright: ignore[reportArgumentType]
            self.execution_counts[block] = _get_trip_count(op) * sum(
                self.count_executions(site and site.parent) for site in sites
            )
        return self.execution_counts[block]

    def count_reshards(self, read: OperandRead) -> int:
        """Return the reshards per call for `read`. Loop-invariant reshards are hoisted."""
        owner, user = read.value.owner, read.user.operands[read.operand_index].user
        return min(
            self.count_executions(owner if isinstance(owner, Block) else owner.parent),
            self.count_executions(user.parent),
        )

    def _collect_reads(self, node: ShardingNode) -> list[OperandRead]:
        operands = zip(node.nest.operands, self.graph.get_operand_values(node))
        return [
            OperandRead(node, operand_index, value)
            for operand_index, (access, value) in enumerate(operands)
            if access.is_read and not self.is_rematerialized(self.graph.producers[value])
        ]

    def _build_groups(self) -> list[list[ShardingNode]]:
        groups: dict[ShardingNode, list[ShardingNode]] = {}
        node_indices = {node: index for index, node in enumerate(self.nodes)}
        should_merge = sum(not node.is_data_flow_edge for node in self.nodes) > _MAX_UNGROUPED_NODES
        for node in self.nodes:
            is_unconstrained = node.rule is not None and not any(
                x in self.graph.fixed_layouts for x in node.results
            )
            reads = [
                x for x in self.reads[node] if can_derive_split(node.nest, node.nest.operands[x[1]])
            ]
            if reads and is_unconstrained and (should_merge or not find_candidate_loops(node.nest)):
                read = max(reads, key=lambda read: node_indices[self.graph.producers[read.value]])
                self.deriving_reads[node] = read
                groups[node] = groups[self.graph.producers[read.value]]
                groups[node].append(node)
            else:
                groups[node] = [node]
        return [group for node, group in groups.items() if node is group[0]]

    def _classify_groups(self, groups: Sequence[Sequence[ShardingNode]]) -> list[int]:
        """Return each group's class index, by partition refinement up to `_MAX_CLASSES` classes."""
        if len(groups) <= _MAX_CLASSES:
            return list(range(len(groups)))
        node_indices = {
            node: (i, j) for i, group in enumerate(groups) for j, node in enumerate(group)
        }
        edges: list[list[tuple[tuple[int, ...], int]]] = [[] for _ in groups]
        for read in (read for reads in self.reads.values() for read in reads):
            producer, result_index = self.get_producer(read.value)
            (source, source_member), (target, target_member) = (
                node_indices[producer],
                node_indices[read.user],
            )
            is_deriving = self.deriving_reads.get(read.user) == read
            port = source_member, result_index, target_member, read.operand_index, is_deriving
            edges[source].append(((0, *port), target))
            edges[target].append(((1, *port), source))
        classes = _assign_ids(
            (
                *map(self._get_node_signature, group),
                frozenset(port for port, other in edges[index] if other == index),
            )
            for index, group in enumerate(groups)
        )
        for _ in range(_MAX_REFINEMENT_ROUNDS):
            refined = _assign_ids(
                (class_index, frozenset((port, classes[other]) for port, other in group_edges))
                for class_index, group_edges in zip(classes, edges)
            )
            if refined == classes or max(refined) >= _MAX_CLASSES:
                break
            classes = refined
        return classes

    def _get_node_signature(self, node: ShardingNode) -> Hashable:
        """Return a key that is equal for nodes with identical strategies and costs."""
        bound = tuple(self.graph.fixed_layouts.get(value) for value in node.results)
        if node.rule is None:
            return node.nest, bound, node.is_data_flow_edge
        return (
            node.nest,
            bound,
            tuple(op.name for op in node.op.walk()),
            self.get_storage_kind(node.op),
            tuple(
                find_backing_buffer(x.value, self.get_storage_kind) is None for x in node.operands
            ),
            tuple(self.find_constant_operands(node)),
            self.count_executions(node.op.parent),
        )

    def find_batch_arguments(self) -> list[int]:
        """
        Return the indices of the arguments whose first dimension is the batch dimension.

        That is the leading argument dimension whose connected loop nests have the most iterations.
        """
        parent: dict[Hashable, Hashable] = {}

        def find_root(member: Hashable) -> Hashable:
            while (ancestor := parent.get(member, member)) != member:
                parent[member] = parent.get(ancestor, ancestor)
                member = ancestor
            return member

        for node in self.nodes:
            results = [(x, node.nest.results[self.get_producer(x)[1]]) for x in node.results]
            operands = [(x.value, node.nest.operands[x.operand_index]) for x in self.reads[node]]
            for value, access in results + operands:
                for dim, index in enumerate(access.indices):
                    if (loop := node.nest.find_leading_loop(index)) is not None:
                        parent[find_root((value, dim))] = find_root((node, loop))
        iteration_counts: Counter[Hashable] = Counter()
        for node in (node for node in self.nodes if not node.is_data_flow_edge):
            roots = dict.fromkeys(
                find_root((node, loop)) for loop in find_candidate_loops(node.nest)
            )
            iteration_counts.update(dict.fromkeys(roots, prod(filter(are_static, node.nest.sizes))))
        argument_roots = [find_root((argument, 0)) for argument in self.graph.functions[0].args]
        batch_root = max(argument_roots, key=iteration_counts.__getitem__, default=None)
        return [
            index
            for index, root in enumerate(argument_roots)
            if root == batch_root and iteration_counts[root]
        ]


def _assign_ids(keys: Iterable[Hashable]) -> list[int]:
    """Return an id for each of `keys`, numbering distinct keys in order of first occurrence."""
    ids: dict[Hashable, int] = {}
    return [ids.setdefault(key, len(ids)) for key in keys]


def _get_trip_count(op: Operation | None) -> int:
    """Return the static trip count if `op` is an `scf.for` that has one, and otherwise 1."""
    if not isinstance(op, scf.ForOp):
        return 1
    bounds = [to_integer(bound) for bound in (op.lb, op.ub, op.step)]
    if not are_static(*bounds):
        return 1
    start, stop, step = decode_loop_bounds(op, bounds)
    return max(-((start - stop) // step), 0) if step > 0 else 1
