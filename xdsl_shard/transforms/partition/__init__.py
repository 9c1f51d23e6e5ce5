"""The `shard-partition` pass."""

import warnings
from dataclasses import dataclass, field

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.errors import InputError, ReplicationWarning
from xdsl_shard.layout import Exchange, Layout
from xdsl_shard.rules.rule import is_tensor
from xdsl_shard.transforms.normalize import normalize_module
from xdsl_shard.transforms.normalize.callee_cloning import merge_equivalent_clones
from xdsl_shard.transforms.partition.emitter import SpmdEmitter
from xdsl_shard.transforms.partition.schedule import PartitionSchedule
from xdsl_shard.transforms.propagation.communication_volume import estimate_static_layout
from xdsl_shard.transforms.propagation.graph import ShardingNode, build_annotated_graphs
from xdsl_shard.transforms.propagation.solver import ShardingSolution, propagate_shardings


@dataclass(frozen=True)
class LayoutSignature:
    """The layouts of a function's arguments and results, with None for non-tensor values."""

    arguments: tuple[Layout | None, ...]
    results: tuple[Layout | None, ...]


@dataclass(frozen=True)
class ReplicationFallback:
    """An op that has no rule and therefore runs replicated. The field names are JSON keys."""

    place: str
    bytes: int
    """The maximum number of bytes that one device receives to gather the op's operands."""

    def __str__(self) -> str:
        return (
            f"{self.place} has no sharding rule, so it runs replicated "
            f"and each device receives up to {self.bytes} bytes"
        )


@dataclass
class PartitionResult:
    signatures: dict[str, LayoutSignature] = field(default_factory=dict)
    fallbacks: list[ReplicationFallback] = field(default_factory=list)


def partition_module(module: ModuleOp, strict: bool = False) -> PartitionResult:
    """Rewrite `module` to its SPMD form, inferring the shardings of unannotated values."""
    normalize_module(module)
    result = PartitionResult()
    for graph in list(build_annotated_graphs(module)):
        solution = propagate_shardings(graph)
        fallbacks = [
            _build_fallback(solution, node) for node in graph.fallback_nodes if graph.grid.size != 1
        ]
        if strict and fallbacks:
            raise InputError(str(fallbacks[0]))
        result.fallbacks += fallbacks
        result.signatures[graph.functions[0].sym_name.data] = _get_layout_signature(solution)
        emitter = SpmdEmitter(PartitionSchedule(solution))
        for function, local_function in [(f, emitter.emit_function(f)) for f in graph.functions]:
            Rewriter.replace_op(function, local_function)
    merge_equivalent_clones(module)
    return result


def _get_layout_signature(solution: ShardingSolution) -> LayoutSignature:
    def get_layouts(values: tuple[SSAValue, ...]) -> tuple[Layout | None, ...]:
        return tuple(solution.get_layout(value) if is_tensor(value) else None for value in values)

    block = solution.graph.functions[0].body.block
    assert block.last_op is not None
    return LayoutSignature(get_layouts(block.args), get_layouts(tuple(block.last_op.operands)))


def _build_fallback(solution: ShardingSolution, node: ShardingNode) -> ReplicationFallback:
    graph, total_bytes = solution.graph, 0
    for access, value in dict.fromkeys(zip(node.nest.operands, graph.get_operand_values(node))):
        producer = graph.producers[value]
        if producer.rule is None and not producer.is_data_flow_edge:
            (value,) = graph.get_operand_values(producer)
        layout = estimate_static_layout(solution.get_layout(value))
        received = Exchange(
            layout, Layout.split(layout.grid, layout.shape)
        ).count_received_elements()
        total_bytes += int(received.max()) * access.itemsize
    return ReplicationFallback(describe_op(node.op), total_bytes)


@dataclass(frozen=True)
class ShardPartitionPass(ModulePass):
    """Produces the SPMD program that each device runs, with local types and collectives."""

    name = "shard-partition"

    strict: bool = False
    """Reject an op that has no rule, instead of running it replicated."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for fallback in partition_module(op, self.strict).fallbacks:
            warnings.warn(str(fallback), ReplicationWarning, stacklevel=1)
