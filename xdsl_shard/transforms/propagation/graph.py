"""The input of propagation: a function and its callees as a graph of loop nests."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from xdsl_shard.analysis.call_graph import CallGraph
from xdsl_shard.dialects.element_types import get_numpy_dtype
from xdsl_shard.dialects.locations import describe_op, get_cause, get_source_line
from xdsl_shard.dialects.shard import GetShardingOp, GridOp, ShardingOp, ShardOp, grid_of
from xdsl_shard.errors import InputError
from xdsl_shard.layout import Grid, Layout
from xdsl_shard.layout.loop_nest import LoopNest, make_elementwise_nest
from xdsl_shard.rules import (
    Materialization,
    Rule,
    TensorUse,
    build_replicated_rule,
    control_flow,
    find_rule,
)
from xdsl_shard.rules.control_flow import DataFlowEdge
from xdsl_shard.rules.global_sizes import GlobalSizes
from xdsl_shard.rules.registry import get_captured_tensor_uses
from xdsl_shard.rules.rule import is_tensor

ORIGIN_SEPARATOR = "\n"
"""Separates the origins of an annotation's grid axes, which propagation stores in its location."""


@dataclass(eq=False)
class ShardingNode:
    """An op with a rule, an annotation that reshards a value, or a data-flow edge."""

    op: Operation
    nest: LoopNest
    operands: tuple[TensorUse, ...]
    results: tuple[SSAValue, ...]
    """One value for each of `nest.results`, or all targets of an edge, which share one result."""
    rule: Rule | None = None
    is_data_flow_edge: bool = False

    @property
    def materialization(self) -> Materialization:
        return Materialization.ONCE if self.rule is None else self.rule.materialization


@dataclass
class ShardingGraph:
    grid_op: GridOp
    functions: list[func.FuncOp]
    """The root function, followed by its callees."""
    sizes: GlobalSizes = field(default_factory=GlobalSizes)
    nodes: list[ShardingNode] = field(default_factory=list)
    """In execution order."""
    nodes_by_op: dict[Operation, ShardingNode] = field(default_factory=dict)
    producers: dict[SSAValue, ShardingNode] = field(default_factory=dict)
    fixed_layouts: dict[SSAValue, Layout] = field(default_factory=dict)
    """The layouts that annotations prescribe."""
    origins: dict[SSAValue, str] = field(default_factory=dict)
    """For each value in `fixed_layouts`, a description of its annotation."""
    aliases: dict[SSAValue, SSAValue] = field(default_factory=dict)
    """Maps the result of an annotation that does not reshard to the annotated value."""
    loop_depths: dict[SSAValue, int] = field(default_factory=dict)
    """The number of loops that enclose each value."""
    fallback_nodes: list[ShardingNode] = field(default_factory=list)
    """The nodes of ops that have no rule and run replicated."""

    @property
    def grid(self) -> Grid:
        return self.grid_op.grid

    def resolve_alias(self, value: SSAValue) -> SSAValue:
        return self.aliases.get(value, value)

    def get_operand_values(self, node: ShardingNode) -> list[SSAValue]:
        return [self.resolve_alias(operand.value) for operand in node.operands]


def build_annotated_graphs(module: ModuleOp) -> Iterator[ShardingGraph]:
    """Yield a graph for each root of the call graph that reaches an annotation."""
    call_graph = CallGraph(module)
    for root in call_graph.get_roots():
        functions = call_graph.find_reachable(root)
        ops = [op for function in functions for op in function.walk()]
        if not any(isinstance(op, ShardOp) for op in ops):
            continue
        annotations = [op for op in ops if isinstance(op, ShardOp)]
        grids = {(sharding := _get_sharding_op(op)).grid: sharding for op in annotations}
        if len(grids) > 1:
            names = " and ".join(map(str, grids))
            raise InputError(f"{describe_op(root)}: @{root.sym_name.data} uses two grids, {names}")
        yield build_graph(functions, grid_of(next(iter(grids.values()))), call_graph)


def build_graph(
    functions: list[func.FuncOp], grid_op: GridOp, call_graph: CallGraph
) -> ShardingGraph:
    graph = ShardingGraph(grid_op, functions)
    _ShardingGraphBuilder(graph, call_graph, graph.grid).add_function(functions[0], 0)
    return graph


def _get_sharding_op(op: ShardOp) -> ShardingOp:
    source = op.sharding.owner
    while isinstance(source, GetShardingOp) and isinstance(source.source.owner, ShardOp):
        source = source.source.owner.sharding.owner
    if not isinstance(source, ShardingOp):
        raise InputError(f"{describe_op(op)}: its sharding must come from a shard.sharding op")
    return source


@dataclass
class _ShardingGraphBuilder:
    graph: ShardingGraph
    call_graph: CallGraph
    grid: Grid
    visited: set[func.FuncOp] = field(default_factory=set)

    def add_function(self, function: func.FuncOp, loop_depth: int) -> None:
        if len(function.body.blocks) > 1:
            raise InputError(
                f"{describe_op(function)}: branches between blocks cannot be partitioned; use scf"
            )
        self.visited.add(function)
        call_sites = self.call_graph.call_sites.get(function, [])
        self.add_edges(
            function, control_flow.get_function_argument_edges(function, call_sites), loop_depth
        )
        self.add_block(function.body.block, loop_depth)
        if call_sites:
            self.add_edges(
                call_sites[0], control_flow.get_call_result_edges(function, call_sites), loop_depth
            )
        for argument in filter(is_tensor, function.args):
            self.infer_argument_layout(argument)

    def infer_argument_layout(self, argument: SSAValue) -> None:
        """If the only use of `argument` is an annotation, prescribe that layout for `argument`."""
        graph, use = self.graph, argument.get_unique_use()
        if (
            use is not None
            and isinstance(use.operation, ShardOp)
            and argument not in graph.fixed_layouts
        ):
            layout = graph.fixed_layouts[use.operation.result]
            if not layout.has_dynamic_bounds:
                graph.fixed_layouts[argument] = layout
                graph.origins[argument] = graph.origins[use.operation.result]

    def add_block(self, block: Block, loop_depth: int) -> None:
        for op in block.ops:
            if isinstance(op, ShardOp):
                self.add_annotation(op, loop_depth)
            elif control_flow.is_structured_control_flow(op):
                body_depth = loop_depth + isinstance(op, control_flow.LOOPS)
                for inner in (inner for region in op.regions for inner in region.blocks):
                    self.add_edges(op, control_flow.get_block_argument_edges(op, inner), body_depth)
                    self.add_block(inner, body_depth)
                self.add_edges(op, control_flow.get_branch_result_edges(op), loop_depth)
                self.graph.loop_depths |= dict.fromkeys(op.results, loop_depth)
            elif (callee := self.call_graph.get_callee(op)) is not None:
                if callee not in self.visited:
                    self.add_function(callee, loop_depth)
            elif op is not block.last_op and not isinstance(op, GetShardingOp):
                self.add_op(op, loop_depth)

    def add_op(self, op: Operation, loop_depth: int) -> None:
        results = tuple(filter(is_tensor, op.results))
        if not (results or any(map(is_tensor, op.operands)) or get_captured_tensor_uses(op)):
            return
        try:
            op_rule = find_rule(op, self.graph.sizes)
            rule = op_rule or build_replicated_rule(op, self.graph.sizes)
        except InputError as error:
            raise (
                error if op.name in str(error) else InputError(f"{describe_op(op)}: {error}")
            ) from None
        node = self.graph.nodes_by_op[op] = ShardingNode(
            op, rule.nest, rule.operands, results, rule
        )
        self.add_node(node, loop_depth)
        if op_rule is None:
            self.graph.fallback_nodes.append(node)

    def add_edges(self, op: Operation, edges: list[DataFlowEdge], loop_depth: int) -> None:
        for edge in edges:
            nest = self.build_identity_nest(edge.targets[0], len(edge.sources))
            self.add_node(
                ShardingNode(op, nest, edge.sources, edge.targets, is_data_flow_edge=True),
                loop_depth,
            )

    def add_annotation(self, op: ShardOp, loop_depth: int) -> None:
        graph, value = self.graph, self.graph.resolve_alias(op.src)
        shape = graph.sizes.shapes[op.result] = graph.sizes.get_shape(value)
        layout = _get_sharding_op(op).get_layout(shape, grid=self.grid)
        origin = get_cause(op) or f"the annotation at {get_source_line(op) or describe_op(op)}"
        if (
            not op.for_users
            and value not in graph.fixed_layouts
            and self.can_prescribe_layout(value, layout)
        ):
            graph.fixed_layouts[value], graph.origins[value] = layout, origin
        graph.fixed_layouts[op.result], graph.origins[op.result] = layout, origin
        if graph.fixed_layouts.get(value) == layout:
            graph.aliases[op.result] = value
            return
        nest = self.build_identity_nest(op.result, 1)
        graph.nodes_by_op[op] = ShardingNode(op, nest, (TensorUse(op, 0),), (op.result,))
        self.add_node(graph.nodes_by_op[op], loop_depth)

    def can_prescribe_layout(self, value: SSAValue, layout: Layout) -> bool:
        """
        Return True if an annotation can prescribe `layout` for `value` itself.

        The targets of a data-flow edge share one layout, which their first annotation determines.
        Dynamic shard offsets and halo sizes are not yet available at the op that computes `value`.
        """
        node, fixed_layouts = self.graph.producers.get(value), self.graph.fixed_layouts
        edge_targets = node.results if node is not None and node.is_data_flow_edge else ()
        if any(
            other in fixed_layouts and fixed_layouts[other].spans != layout.spans
            for other in edge_targets
        ):
            return False
        return not layout.has_dynamic_bounds or value in self.graph.functions[0].args

    def build_identity_nest(self, value: SSAValue, operand_count: int) -> LoopNest:
        return make_elementwise_nest(
            self.graph.sizes.get_shape(value), get_numpy_dtype(value.type).itemsize, operand_count
        )

    def add_node(self, node: ShardingNode, loop_depth: int) -> None:
        self.graph.nodes.append(node)
        for result in node.results:
            self.graph.producers[result] = node
            self.graph.loop_depths[result] = loop_depth
