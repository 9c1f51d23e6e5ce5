"""Writing a solution to the IR: an annotation on each tensor, and on each use that reshards it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from xdsl.dialects import func
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from xdsl_shard.dialects.index_builder import IndexBuilder
from xdsl_shard.dialects.locations import attach_cause
from xdsl_shard.dialects.shard import ShardingOp, ShardOp
from xdsl_shard.layout import Layout, Span
from xdsl_shard.layout.integers import are_static
from xdsl_shard.layout.loop_nest import compute_window
from xdsl_shard.transforms.propagation.graph import ORIGIN_SEPARATOR, ShardingNode
from xdsl_shard.transforms.propagation.solver import ShardingSolution
from xdsl_shard.transforms.propagation.split_selection import approximate_as_sharding


def write_annotations(solution: ShardingSolution) -> None:
    graph, writer = solution.graph, _AnnotationWriter()
    for node in graph.nodes:
        if node.rule is not None:
            _annotate_uses(solution, node, writer)
    for value, layout in solution.layouts.items():
        if value not in graph.fixed_layouts and not layout.has_dynamic_bounds:
            writer.annotate_value(value, layout, solution.get_axis_origins(value))


def _annotate_uses(
    solution: ShardingSolution, node: ShardingNode, writer: _AnnotationWriter
) -> None:
    split, grid = solution.choices[node].split, solution.graph.grid
    for (user, operand_index), access in zip(node.operands, node.nest.operands):
        value = user.operands[operand_index]
        source = solution.get_layout(value)
        read_window = compute_window(node.nest, access, split, grid)
        target = approximate_as_sharding(read_window)
        # Partitioning derives windows from the rule, so any shard offsets satisfy an affine index.
        is_satisfied = all(
            source_span.without_halo() == target_span
            if isinstance(index, int)
            else source_span.axes == target_span.axes
            for index, source_span, target_span in zip(access.indices, source.spans, target.spans)
        )
        if not is_satisfied and not (source.has_dynamic_bounds or read_window.has_dynamic_bounds):
            point, origins = InsertPoint.before(node.op), solution.origins[node]
            names = origins
            user.operands[operand_index] = writer.insert_annotation(
                value, target, point, names, node.op, True
            ).result


@dataclass
class _AnnotationWriter:
    shardings: dict[tuple[Block, tuple[Span, ...], tuple[int, ...]], ShardingOp] = field(
        default_factory=dict
    )

    def annotate_value(self, value: SSAValue, layout: Layout, origins: Mapping[int, str]) -> None:
        if isinstance(owner := value.owner, Block):
            op = owner.parent_op()
            assert op is not None
            first = next(op for op in owner.ops if not isinstance(op, ShardingOp) or op.operands)
            point = InsertPoint.before(first)
        else:
            op, point = owner, InsertPoint.after(owner)
        annotation = self.insert_annotation(value, layout, point, origins, op, False)
        value.replace_uses_with_if(annotation.result, lambda use: use.operation is not annotation)

    def insert_annotation(
        self,
        value: SSAValue,
        layout: Layout,
        point: InsertPoint,
        origins: Mapping[int, str],
        op: Operation,
        for_users: bool,
    ) -> ShardOp:
        annotation = ShardOp(value, self.get_or_create_sharding(layout, point.block), for_users)
        annotation.location = attach_cause(
            op.location, ORIGIN_SEPARATOR.join(origins.get(axis, "") for axis in layout.axes)
        )
        Rewriter.insert_op(annotation, point)
        return annotation

    def get_or_create_sharding(self, layout: Layout, block: Block) -> ShardingOp:
        """Return the op for `layout`. Equal shardings share one op at the start of the function."""
        while not isinstance(parent := block.parent_op(), func.FuncOp):
            assert parent is not None and parent.parent is not None
            block = parent.parent
        sizes = tuple(n for n, span in zip(layout.shape, layout.spans) if span.axes)
        if not are_static(*sizes, *layout.grid.shape) or layout.has_halo:
            # Explicit shard offsets on one dimension would require them on all dimensions.
            spans = tuple(Span(span.axes, halo=span.halo) for span in layout.spans)
            layout = Layout(layout.grid, layout.shape, spans)
        spans = layout.spans
        while spans and not spans[-1].axes:
            spans = spans[:-1]
        key = (block, spans, sizes if any(span.bounds for span in spans) else ())
        if (sharding := self.shardings.get(key)) is None:
            sharding = self.shardings[key] = ShardingOp.from_layout(
                layout, IndexBuilder(block.add_op)
            )
            Rewriter.insert_op(sharding, InsertPoint.at_start(block))
        return sharding
