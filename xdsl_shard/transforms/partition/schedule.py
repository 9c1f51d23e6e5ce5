"""A backward pass that determines which boxes each op computes and which copies are made."""

from collections import defaultdict
from dataclasses import dataclass, replace

from xdsl.ir import SSAValue

from xdsl_shard.layout import REPLICATED, Layout
from xdsl_shard.layout.loop_nest import LoopSplit, compute_window
from xdsl_shard.layout.windows import clip_layout, is_in_bounds
from xdsl_shard.rules import Materialization, TensorUse
from xdsl_shard.rules.rule import get_tensor_uses
from xdsl_shard.transforms.partition.partial_reductions import find_partial_sums
from xdsl_shard.transforms.partition.requirements import Requirement, assign_shared_copies
from xdsl_shard.transforms.propagation.graph import ShardingNode
from xdsl_shard.transforms.propagation.solver import ShardingSolution


@dataclass(frozen=True)
class OpInstance:
    """One local instance of an op."""

    split: LoopSplit
    requirements: tuple[Requirement | None, ...]
    """One for each operand. None for a destination that `tensor.empty` can replace."""
    produced_copy: Requirement | None = None
    """The copy that the instance produces, or None if it computes the value in its own layout."""


class PartitionSchedule:
    """
    For each node, the instances that compute it and the copies of its results. A copy is a result
    in a layout that some user requires.
    """

    def __init__(self, solution: ShardingSolution) -> None:
        self.solution, self.graph = solution, solution.graph
        self.instances: dict[ShardingNode, list[OpInstance]] = {}
        self.copies: dict[SSAValue, dict[Requirement, Requirement]] = {}
        """For each value and each requirement on it, the copy that satisfies the requirement."""
        self.forwarded_requirements: dict[TensorUse, Requirement] = {}
        """The requirement of each tensor operand of a control-flow op."""
        self.forwarded_shapes: dict[TensorUse, tuple[int | None, ...]] = {}
        """The local shape that each of those operands must have."""
        self.requirements: defaultdict[SSAValue, dict[Requirement, None]] = defaultdict(dict)

        terminator = self.graph.functions[0].body.block.last_op
        assert terminator is not None
        returned = get_tensor_uses(terminator)
        self.partial_sums = find_partial_sums(
            solution, [self.graph.resolve_alias(x.value) for x in returned]
        )
        for operand in returned:
            self.require_control_flow_operand(operand, solution.get_layout(operand.value))
        for node in (node for node in self.graph.nodes if node.is_data_flow_edge):
            for operand in node.operands:
                self.require_control_flow_operand(operand, solution.get_layout(node.results[0]))
        for node in reversed(self.graph.nodes):
            if not node.is_data_flow_edge:
                self.instances[node] = self.build_instances(node)
                for instance in self.instances[node]:
                    for value, requirement in zip(
                        self.graph.get_operand_values(node), instance.requirements
                    ):
                        if requirement is not None:
                            self.requirements[value][requirement] = None
        for value in self.requirements.keys() - self.copies.keys():
            self.copies[value] = assign_shared_copies(
                self.requirements[value], solution.get_layout(value)
            )

    def require_control_flow_operand(self, operand: TensorUse, layout: Layout) -> None:
        value = self.graph.resolve_alias(operand.value)
        requirement = Requirement(replace(layout, shape=self.graph.sizes.get_shape(value)))
        self.forwarded_requirements[operand] = requirement
        self.forwarded_shapes[operand] = layout.local_shape
        self.requirements[value][requirement] = None

    def is_rematerializable(self, value: SSAValue) -> bool:
        node = self.graph.producers[value]
        while node.rule is None and not node.is_data_flow_edge:
            node = self.graph.producers[self.graph.get_operand_values(node)[0]]
        return node.materialization is Materialization.PER_USE

    def build_instances(self, node: ShardingNode) -> list[OpInstance]:
        if node.rule is not None and node.materialization is Materialization.ONCE:
            return [self.build_instance(node, self.choose_node_split(node))]
        (value,) = node.results
        layout = self.solution.get_layout(value)
        is_rematerializable = self.is_rematerializable(value)
        requirements = self.requirements[value]
        # Rematerializing two windows as one shared copy would compute unused elements.
        self.copies[value] = (
            {requirement: requirement for requirement in requirements}
            if is_rematerializable
            else assign_shared_copies(requirements, None)
        )
        instances: list[OpInstance] = []
        needs_full_result = False
        for copy in dict.fromkeys(self.copies[value].values()):
            if not self.can_compute_in_layout(node, copy, layout, is_rematerializable):
                needs_full_result = True
            elif node.rule is None:
                instances.append(OpInstance((), (copy,), copy))
            else:
                reads = [clip_layout(read).spans for read in copy.reads]
                instances.append(
                    replace(
                        self.build_instance(node, clip_layout(copy.layout).spans, reads),
                        produced_copy=copy,
                    )
                )
        if needs_full_result and node.rule is None:
            instances.append(OpInstance((), (Requirement(layout),)))
        elif needs_full_result:
            replicated_split = (REPLICATED,) * len(node.nest.sizes)
            instances.append(
                self.build_instance(
                    node, replicated_split if is_rematerializable else self.choose_node_split(node)
                )
            )
        return instances

    def can_compute_in_layout(
        self, node: ShardingNode, copy: Requirement, layout: Layout, is_rematerializable: bool
    ) -> bool:
        """
        Return True if `node` can compute its result directly in the layout of `copy`. That must
        have the split axes of `layout`, unless the node is rematerializable.
        """
        target = copy.layout
        if target.has_dynamic_bounds or not (
            is_rematerializable or target.split_axes == layout.split_axes
        ):
            return False
        if node.rule is None:
            return is_rematerializable or not (layout.has_halo or layout.has_dynamic_bounds)
        spans = enumerate(target.spans)
        return (
            node.nest.results[0].indices == tuple(range(len(node.nest.sizes)))
            and is_in_bounds(clip_layout(target))
            and all(
                s == REPLICATED or node.nest.can_split(loop, s.axes, target.grid)
                for loop, s in spans
            )
        )

    def choose_node_split(self, node: ShardingNode) -> LoopSplit:
        if node in self.partial_sums:
            return self.partial_sums[node].split
        return self.find_split_computing_halos(node) or self.solution.choices[node].split

    def find_split_computing_halos(self, node: ShardingNode) -> LoopSplit | None:
        """
        Return a split that computes the result's halos from the operands' valid halos, or None.
        """
        if node.rule is None or not node.rule.is_pointwise:
            return None
        if not (layout := self.solution.get_layout(node.results[0])).has_halo:
            return None
        spans = dict(zip(node.nest.results[0].indices, layout.spans))
        split = tuple(spans.get(loop, REPLICATED) for loop in range(len(node.nest.sizes)))
        operands_match = all(
            compute_window(node.nest, access, split, layout.grid).spans
            == self.solution.get_layout(value).spans
            for access, value in zip(node.nest.operands, self.graph.get_operand_values(node))
            if access.is_read
        )
        return split if operands_match else None

    def build_instance(
        self, node: ShardingNode, split: LoopSplit, reads: list[LoopSplit] | None = None
    ) -> OpInstance:
        assert node.rule is not None
        nest, grid = node.nest, self.solution.graph.grid
        requirements: list[Requirement | None] = []
        for access, value in zip(nest.operands, self.graph.get_operand_values(node)):
            layout = compute_window(nest, access, split, grid)
            if access.is_read:
                read_windows = [compute_window(nest, access, read, grid) for read in reads or ()]
                requirements.append(
                    Requirement.from_window(layout, read_windows, node.rule.padding)
                )
            else:
                can_rematerialize = (
                    self.is_rematerializable(value) and not layout.has_dynamic_bounds
                )
                requirements.append(Requirement(layout) if can_rematerialize else None)
        return OpInstance(split, tuple(requirements))
