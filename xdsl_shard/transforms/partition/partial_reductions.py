"""Partial results: choosing the sums whose reduction is deferred, and emitting reductions."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from xdsl.dialects import arith
from xdsl.ir import SSAValue

from xdsl_shard.dialects import shard
from xdsl_shard.dialects.element_types import get_element_type
from xdsl_shard.layout import Axes, Layout, Span
from xdsl_shard.layout.loop_nest import LoopSplit, compute_window
from xdsl_shard.layout.windows import subdivide_dim
from xdsl_shard.rules import Materialization
from xdsl_shard.rules.combiners import SUM, Combiner, build_constant
from xdsl_shard.transforms.partition.requirements import Requirement, is_satisfied_locally
from xdsl_shard.transforms.partition.resharding import emit_collective
from xdsl_shard.transforms.partition.scope import LocalTensor, SpmdScope
from xdsl_shard.transforms.propagation.communication_volume import count_stored_elements
from xdsl_shard.transforms.propagation.graph import ShardingNode
from xdsl_shard.transforms.propagation.solver import ShardingSolution


@dataclass(frozen=True)
class PartialSum:
    """An op that takes `operand_indices` unreduced over `axes`; its result is reduced instead."""

    axes: Axes
    split: LoopSplit
    operand_indices: tuple[int, ...]


@dataclass
class _PartialSumFinder:
    solution: ShardingSolution
    use_counts: Counter[SSAValue]
    unreduced: dict[SSAValue, tuple[Axes, Layout]] = field(default_factory=dict)

    def visit_node(self, node: ShardingNode) -> PartialSum | None:
        graph, rule = self.solution.graph, node.rule
        if (
            rule is None
            or len(node.results) != 1
            or node.materialization is not Materialization.ONCE
        ):
            return None
        split, (result,) = self.solution.choices[node].split, node.nest.results
        axes = tuple(sorted(node.nest.get_partial_axes(result, split, graph.grid)))
        if axes and result.accumulator_itemsize:
            return None  # The total is rounded before any other op reads it.
        partial_sum = None
        if axes and rule.combiners == (SUM,):
            partial_sum = self.match_unreduced_operands(
                node, axes, split, [i for i in rule.init_operand_indices if i is not None]
            )
        elif not axes and rule.is_additive:
            partial_sum = self.match_additive_op(node, split)
        if partial_sum or (axes and rule.combiners == (SUM,)):
            axes, split = (partial_sum.axes, partial_sum.split) if partial_sum else (axes, split)
            if self.use_counts[node.results[0]] == 1:
                self.unreduced[node.results[0]] = (
                    axes,
                    compute_window(node.nest, result, split, graph.grid),
                )
        return partial_sum

    def match_unreduced_operands(
        self, node: ShardingNode, axes: Axes, split: LoopSplit, operand_indices: list[int]
    ) -> PartialSum | None:
        """
        Match the `operand_indices` that are partial sums over `axes` in the layout `split` reads.
        """
        graph = self.solution.graph
        values = graph.get_operand_values(node)
        matched = tuple(
            i
            for i in operand_indices
            if self.unreduced.get(values[i])
            == (axes, compute_window(node.nest, node.nest.operands[i], split, graph.grid))
            and graph.producers[values[i]].op.parent is node.op.parent
        )
        return PartialSum(axes, split, matched) if matched else None

    def match_additive_op(self, node: ShardingNode, split: LoopSplit) -> PartialSum | None:
        """Match an additive op that can precede the reduction without increasing communication."""
        graph, nest = self.solution.graph, node.nest
        values = graph.get_operand_values(node)
        operand_indices = [i for i, access in enumerate(nest.operands) if access.is_read]
        pending = [
            self.unreduced[values[i]] for i in operand_indices if values[i] in self.unreduced
        ]
        if not pending:
            return None
        axes = pending[0][0]
        split = tuple(
            Span(tuple(a for a in span.axes if a not in axes))
            if set(span.axes) & set(axes)
            else span
            for span in split
        )
        if (
            partial_sum := self.match_unreduced_operands(node, axes, split, operand_indices)
        ) is None:
            return None
        windows = [
            compute_window(nest, access, split, graph.grid)
            for access in (*nest.operands, *nest.results)
        ]
        other_indices = [i for i in operand_indices if i not in partial_sum.operand_indices]
        needs_no_reshard = all(
            is_satisfied_locally(
                self.solution.get_layout(_strip_use_annotation(values[i])), Requirement(windows[i])
            )
            for i in other_indices
        )
        is_no_larger = count_stored_elements(windows[-1]) <= sum(
            count_stored_elements(windows[i]) for i in partial_sum.operand_indices
        )
        return partial_sum if needs_no_reshard and is_no_larger else None


def _strip_use_annotation(value: SSAValue) -> SSAValue:
    """
    Return `value` without its use annotation, which may hold the sum's reduce-scattered layout.
    """
    op = value.owner
    return op.src if isinstance(op, shard.ShardOp) and op.for_users else value


def find_partial_sums(
    solution: ShardingSolution, external_uses: list[SSAValue]
) -> dict[ShardingNode, PartialSum]:
    """
    Return the ops that take partial sums unreduced, to combine them with others there or later.
    """
    graph = solution.graph
    use_counts = Counter(value for node in graph.nodes for value in graph.get_operand_values(node))
    finder = _PartialSumFinder(solution, use_counts + Counter(external_uses))
    candidates = {
        node: partial_sum for node in graph.nodes if (partial_sum := finder.visit_node(node))
    }
    chosen: dict[ShardingNode, PartialSum] = {}
    deferred_values: set[SSAValue] = set()
    for node, partial_sum in reversed(candidates.items()):
        assert node.rule is not None
        if (
            len(partial_sum.operand_indices) + (not node.rule.is_additive) > 1
            or node.results[0] in deferred_values
        ):
            chosen[node] = partial_sum
            for user, operand_index in node.operands if node.rule.is_additive else ():
                user.operands[operand_index] = _strip_use_annotation(user.operands[operand_index])
            deferred_values.update(
                graph.get_operand_values(node)[i] for i in partial_sum.operand_indices
            )
    return chosen


def emit_first_device_mask(
    scope: SpmdScope, source: LocalTensor, axes: Axes, identity: float
) -> SSAValue:
    """
    Return `source` on the first device of each group along `axes`, and `identity` on the others.
    """
    position = scope.emit_index(scope.grid.get_position(scope.device, axes))
    is_first = scope.add_op(arith.CmpiOp(position, scope.emit_index(0), "eq"))
    element = get_element_type(source.local.type)

    def select_element(x: SSAValue) -> SSAValue:
        return arith.SelectOp(is_first, x, build_constant(identity, element)).result

    return scope.emit_elementwise_map(
        source.local, scope.compute_local_shape(source.layout), element, select_element
    )


def emit_reduction(
    scope: SpmdScope, source: LocalTensor, axes: Axes, combiner: Combiner, target: Layout
) -> LocalTensor:
    """Reduce `source` over `axes`, with a reduce-scatter for those over which `target` is split."""
    element, encoding = get_element_type(source.local.type), combiner.encoding
    if encoding is not None:
        shape, wire_type = scope.compute_local_shape(source.layout), encoding.get_wire_type(element)
        source = source._replace(
            local=scope.emit_elementwise_map(
                source.local, shape, wire_type, lambda x: encoding.encode(x, element)
            )
        )
    for dim, span in enumerate(target.spans):
        scatter_axes = span.axes[len(source.layout.spans[dim].axes) :]
        if (
            scatter_axes
            and (scattered_layout := subdivide_dim(source.layout, dim, scatter_axes)) is not None
        ):
            arguments = {"axes": scatter_axes, "scatter_axis": dim, "kind": combiner.kind}
            build_reduce_scatter = partial(shard.ReduceScatterOp, grid=scope.grid_op, **arguments)
            source = emit_collective(scope, source, scattered_layout, [dim], build_reduce_scatter)
            axes = tuple(axis for axis in axes if axis not in scatter_axes)
    local = source.local
    if axes:
        local = scope.add_op(
            shard.AllReduceOp(local, scope.grid_op, sorted(axes), combiner.kind)
        ).results[0]
    if encoding is not None:
        shape = scope.compute_local_shape(source.layout)
        local = scope.emit_elementwise_map(
            local, shape, element, lambda x: encoding.decode(x, element)
        )
    return LocalTensor(local, source.layout)
