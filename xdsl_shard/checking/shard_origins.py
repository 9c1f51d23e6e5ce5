"""Partitioning that records the global value and the layout of each local value."""

from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from xdsl_shard.checking.probes import list_probed_values
from xdsl_shard.layout import Axes, Layout
from xdsl_shard.transforms.partition.emitter import SpmdEmitter
from xdsl_shard.transforms.partition.requirements import Requirement
from xdsl_shard.transforms.partition.schedule import PartitionSchedule
from xdsl_shard.transforms.partition.scope import LocalTensor, SpmdScope
from xdsl_shard.transforms.propagation.graph import ShardingNode, build_annotated_graphs
from xdsl_shard.transforms.propagation.solver import propagate_shardings


class ShardOrigin(NamedTuple):
    """The global value of which a local value is a shard, and its layout."""

    global_index: int
    """The index of the global value in `list_probed_values`."""
    layout: Layout


class _OriginRecordingEmitter(SpmdEmitter):
    def __init__(
        self, schedule: PartitionSchedule, origins: dict[SSAValue, tuple[SSAValue, Layout]]
    ) -> None:
        super().__init__(schedule)
        self.origins = origins

    def materialize_value(
        self, scope: SpmdScope, value: SSAValue, requirement: Requirement, user: Operation
    ) -> SSAValue:
        local = super().materialize_value(scope, value, requirement, user)
        self.record_origin(self.graph.resolve_alias(value), LocalTensor(local, requirement.layout))
        return local

    def finalize_result(
        self,
        scope: SpmdScope,
        node: ShardingNode,
        result_index: int,
        result: LocalTensor,
        partial_axes: Axes,
    ) -> LocalTensor:
        finalized = super().finalize_result(scope, node, result_index, result, partial_axes)
        if not partial_axes:
            self.record_origin(node.results[result_index], result)
        if finalized is not result:
            self.record_origin(node.results[result_index], finalized)
        return finalized

    def record_origin(self, value: SSAValue, local_value: LocalTensor) -> None:
        if value not in self.unreduced_values and local_value.layout.is_static:
            self.origins.setdefault(local_value.local, (value, local_value.layout))


def partition_with_origins(module: ModuleOp) -> tuple[ModuleOp, dict[int, ShardOrigin]]:
    """
    Return a partitioned clone of the normalized `module`, and the origins by local value index.
    """
    partitioned = module.clone()
    global_indices: dict[SSAValue, int] = {
        value: n for n, value in enumerate(list_probed_values(partitioned))
    }
    origins: dict[SSAValue, tuple[SSAValue, Layout]] = {}
    for graph in list(build_annotated_graphs(partitioned)):
        emitter = _OriginRecordingEmitter(PartitionSchedule(propagate_shardings(graph)), origins)
        for function, local_function in [(f, emitter.emit_function(f)) for f in graph.functions]:
            Rewriter.replace_op(function, local_function)
    return partitioned, {
        local_index: ShardOrigin(global_indices[origins[value][0]], origins[value][1])
        for local_index, value in enumerate(list_probed_values(partitioned))
        if value in origins and origins[value][0] in global_indices
    }
