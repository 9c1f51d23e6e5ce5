"""Emitting the SPMD program from a `PartitionSchedule`."""

from collections.abc import Iterable, Sequence

from xdsl.dialects import func
from xdsl.dialects.builtin import FunctionType
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.traits import is_side_effect_free

from xdsl_shard.dialects import shard
from xdsl_shard.dialects.locations import attach_cause
from xdsl_shard.layout import Axes, Layout
from xdsl_shard.layout.loop_nest import compute_window
from xdsl_shard.rules import LocalOp, TensorUse, control_flow
from xdsl_shard.rules.builder import build_tensor_type
from xdsl_shard.rules.combiners import SUM
from xdsl_shard.rules.generators import get_splat_constant
from xdsl_shard.rules.rule import is_tensor
from xdsl_shard.rules.runtime_checks import build_loop_size_checks
from xdsl_shard.transforms.partition.accumulators import round_accumulator, widen_accumulators
from xdsl_shard.transforms.partition.partial_reductions import (
    emit_first_device_mask,
    emit_reduction,
)
from xdsl_shard.transforms.partition.requirements import Requirement, is_satisfied_locally
from xdsl_shard.transforms.partition.resharding import emit_reshard, emit_slice_and_pad
from xdsl_shard.transforms.partition.schedule import OpInstance, PartitionSchedule
from xdsl_shard.transforms.partition.scope import LocalTensor, SpmdScope
from xdsl_shard.transforms.propagation.graph import ShardingNode
from xdsl_shard.transforms.propagation.split_selection import compute_scattered_layout


class SpmdEmitter:
    def __init__(self, schedule: PartitionSchedule) -> None:
        self.schedule, self.solution, self.graph = schedule, schedule.solution, schedule.graph
        self.unreduced_values = {
            self.graph.get_operand_values(node)[operand]
            for node, partial_sum in schedule.partial_sums.items()
            for operand in partial_sum.operand_indices
        }

    def emit_function(self, function: func.FuncOp) -> func.FuncOp:
        original = function.body.block
        block = Block(arg_types=map(self.get_local_type, original.args))
        grid_op = self.graph.grid_op
        scope = SpmdScope(block.add_op, grid=grid_op.grid, grid_op=grid_op, global_block=original)
        self.emit_block(scope, block)
        _erase_unused_arithmetic(block, set(scope.size_queries))
        assert block.last_op is not None
        local = function.clone_without_regions()
        local.body.add_block(block)
        local.function_type = FunctionType.from_lists(block.arg_types, block.last_op.operand_types)
        return local

    def get_local_type(self, value: SSAValue) -> Attribute:
        if not is_tensor(value):
            return value.type
        return build_tensor_type(value.type, self.solution.get_layout(value).local_shape)

    def map_values(
        self, scope: SpmdScope, global_values: Iterable[SSAValue], local_values: Iterable[SSAValue]
    ) -> None:
        for value, local in zip(global_values, local_values):
            local.name_hint = value.name_hint
            if is_tensor(value):
                scope.tensors[value] = LocalTensor(local, self.solution.get_layout(value))
            else:
                scope.scalars[value] = local

    def emit_block(self, scope: SpmdScope, block: Block) -> None:
        self.map_values(scope, scope.global_block.args, block.args)
        for op in scope.global_block.ops:
            scope.location = op.location
            if (node := self.graph.nodes_by_op.get(op)) is not None:
                for instance in self.schedule.instances[node]:
                    self.emit_op_instance(scope, node, instance)
            elif isinstance(op, shard.GetShardingOp):
                sharding = shard.ShardingOp.from_layout(self.solution.get_layout(op.source), scope)
                scope.scalars[op.result] = scope.add_op(sharding).result
            elif not isinstance(op, shard.ShardOp):
                self.emit_control_flow_or_scalar(scope, op)

    def emit_control_flow_or_scalar(self, scope: SpmdScope, op: Operation) -> None:
        """
        Emit a control-flow or scalar op. Scalars are replicated, so all devices take one path.
        """
        if op.regions and not control_flow.is_structured_control_flow(op):
            scope.insert(op.clone(scope.scalars))
            return
        operands: list[SSAValue] = []
        for operand_index, value in enumerate(op.operands):
            if not is_tensor(value):
                operands.append(scope.scalars[value])
                continue
            requirement = self.schedule.forwarded_requirements[TensorUse(op, operand_index)]
            local = self.materialize_value(scope, value, requirement, op)
            operands.append(
                scope.emit_cast(local, self.schedule.forwarded_shapes[TensorUse(op, operand_index)])
            )
        regions = [Region() for _ in op.regions]
        for region, local_region in zip(op.regions, regions):
            for original in region.blocks:
                local_region.add_block(
                    block := Block(arg_types=map(self.get_local_type, original.args))
                )
                self.emit_block(
                    scope.create_child(original, block, isinstance(op, control_flow.LOOPS)), block
                )
        local_op = op.create(
            operands=operands,
            result_types=[self.get_local_type(result) for result in op.results],
            properties=dict(op.properties),
            attributes=dict(op.attributes),
            regions=regions,
            location=op.location,
        )
        scope.insert(local_op)
        self.map_values(scope, op.results, local_op.results)

    def materialize_value(
        self, scope: SpmdScope, value: SSAValue, requirement: Requirement, user: Operation
    ) -> SSAValue:
        """
        Return the local tensor of `value` that satisfies `requirement`, resharding on first use.
        """
        value = self.graph.resolve_alias(value)
        if (local := scope.copies.get((value, requirement))) is not None:
            return local
        copy = self.schedule.copies[value][requirement]
        if (local := scope.copies.get((value, copy))) is None:
            source = scope.tensors[value]
            if (
                copy != requirement
                and requirement.fill is None
                and is_satisfied_locally(source.layout, requirement)
            ):
                copy = requirement  # Defer the larger copy until a user requires it.
            insertion_scope = (
                scope if copy.layout.has_dynamic_bounds else scope.find_hoisting_scope(value)
            )
            local = insertion_scope.copies[value, copy] = self.reshard_value(
                insertion_scope, value, source, copy, user
            )
        if copy != requirement:
            local = scope.copies[value, requirement] = emit_slice_and_pad(
                scope, LocalTensor(local, copy.layout), requirement
            )
        return local

    def reshard_value(
        self,
        scope: SpmdScope,
        value: SSAValue,
        source: LocalTensor,
        requirement: Requirement,
        user: Operation,
    ) -> SSAValue:
        """
        Reshard `source` to `requirement`, and record the cause in the locations of the new ops.
        """
        location = scope.location
        if source.layout.axes and source.layout != requirement.layout:
            cause = _describe_reshard(
                _skip_annotations(user).name, source.layout, requirement.layout
            )
            changed_axes = [
                a.axes + b.axes
                for a, b in zip(source.layout.spans, requirement.layout.spans)
                if a != b
            ]
            origins = self.get_reshard_origins(value, sum(changed_axes, ()), user)
            scope.location = attach_cause(user.location, _append_origins(cause, origins))
        local = scope.emit_cast(
            emit_reshard(scope, source, requirement), requirement.layout.local_shape
        )
        scope.location = location
        return local

    def get_reshard_origins(self, value: SSAValue, axes: Axes, user: Operation) -> list[str]:
        values = [value, *(user.results if isinstance(user, shard.ShardOp) else ())]
        if (node := self.graph.nodes_by_op.get(_skip_annotations(user))) is not None:
            values += self.graph.get_operand_values(node)
        return self.get_origins(values, axes)

    def get_origins(self, values: Iterable[SSAValue], axes: Axes) -> list[str]:
        return [
            axis_origins.get(axis, "")
            for axis_origins in map(self.solution.get_axis_origins, values)
            for axis in axes
        ]

    def emit_op_instance(self, scope: SpmdScope, node: ShardingNode, instance: OpInstance) -> None:
        values, rule = self.graph.get_operand_values(node), node.rule
        if rule is None:
            assert instance.requirements[0] is not None
            local = self.materialize_value(scope, values[0], instance.requirements[0], node.op)
            if instance.produced_copy is None:
                scope.tensors[node.results[0]] = LocalTensor(local, instance.requirements[0].layout)
            else:
                scope.copies[node.results[0], instance.produced_copy] = local
            return
        for check in dict.fromkeys(rule.runtime_checks + build_loop_size_checks(node.nest)):
            scope.emit_runtime_check(*check)
        nest, grid = node.nest, scope.grid
        operand_layouts = [
            compute_window(nest, access, instance.split, grid) for access in nest.operands
        ]
        result_layouts = [
            compute_window(nest, access, instance.split, grid) for access in nest.results
        ]
        operands = [
            scope.emit_empty(value.type, scope.compute_local_shape(layout))
            if requirement is None
            else self.materialize_value(scope, value, requirement, node.op)
            for value, requirement, layout in zip(values, instance.requirements, operand_layouts)
        ]
        partial_axes = [
            nest.get_partial_axes(access, instance.split, grid) for access in nest.results
        ]
        if (partial_sum := self.schedule.partial_sums.get(node)) is not None:
            partial_axes = [partial_sum.axes]
        for tensor_index, axes, identity in self.find_operands_to_mask(node, partial_axes):
            operands[tensor_index] = emit_first_device_mask(
                scope,
                LocalTensor(operands[tensor_index], operand_layouts[tensor_index]),
                axes,
                identity,
            )
        local_op = LocalOp(
            node.op,
            rule,
            scope,
            instance.split,
            operands,
            operand_layouts,
            result_layouts,
            scope.scalars,
        )
        local_results = rule.localize(local_op)
        widened_layouts = {
            index: layout
            for index, (access, axes, layout) in enumerate(
                zip(nest.results, partial_axes, result_layouts)
            )
            if axes and access.accumulator_itemsize
        }
        if widened_layouts:
            structured = local_results[0].owner
            assert isinstance(structured, LinalgStructuredOperation)
            local_results = widen_accumulators(scope, structured, widened_layouts)
        results = list(zip(node.op.results, local_results, strict=True))
        scope.scalars.update((value, local) for value, local in results if not is_tensor(value))
        tensors = [(value, local) for value, local in results if is_tensor(value)]
        for tensor_index, ((value, local), layout) in enumerate(zip(tensors, result_layouts)):
            local.name_hint = local.name_hint or value.name_hint
            local_tensor = LocalTensor(scope.emit_cast(local, layout.local_shape), layout)
            if instance.produced_copy is not None:
                scope.copies[value, instance.produced_copy] = emit_slice_and_pad(
                    scope, local_tensor, instance.produced_copy
                )
            else:
                scope.tensors[value] = local_tensor  # Finalizing may query this result's size.
                scope.tensors[value] = self.finalize_result(
                    scope, node, tensor_index, local_tensor, partial_axes[tensor_index]
                )

    def find_operands_to_mask(
        self, node: ShardingNode, partial_axes: Sequence[Axes]
    ) -> Iterable[tuple[int, Axes, float]]:
        """
        Yield the operands that must contribute to a partial result on only one device of each
        group, as (operand index, grid axes, identity).
        """
        rule, values = node.rule, self.graph.get_operand_values(node)
        assert rule is not None
        if not any(partial_axes):
            return
        if rule.is_additive:
            candidates = [
                (i, partial_axes[0], SUM) for i, x in enumerate(node.nest.operands) if x.is_read
            ]
        else:
            candidates = list(zip(rule.init_operand_indices, partial_axes, rule.combiners))
        for operand_index, axes, combiner in candidates:
            if operand_index is None or not axes or combiner is None or combiner.identity is None:
                continue
            splat = get_splat_constant(values[operand_index])
            is_identity = splat is not None and splat.value.data == combiner.identity
            if not is_identity and values[operand_index] not in self.unreduced_values:
                yield operand_index, axes, combiner.identity

    def finalize_result(
        self,
        scope: SpmdScope,
        node: ShardingNode,
        result_index: int,
        result: LocalTensor,
        partial_axes: Axes,
    ) -> LocalTensor:
        """
        Reduce `result` over `partial_axes`, and reshard it to its annotated layout if required.
        """
        value = node.results[result_index]
        layout = self.solution.get_layout(node.results[result_index])
        copies = self.schedule.copies.get(value, {}).values()
        if not copies or value in self.unreduced_values:
            return result
        if partial_axes:
            assert node.rule is not None
            combiner = SUM if node.rule.is_additive else node.rule.combiners[result_index]
            assert combiner is not None
            required_layouts = [copy.layout for copy in copies]
            target = compute_scattered_layout(
                result.layout,
                partial_axes,
                [layout] if set(partial_axes) & set(layout.axes) else required_layouts,
            )
            cause = f"{node.op.name} reduces along a split dimension"
            origins = self.get_origins(self.find_partial_sum_sources(node), partial_axes)
            scope.location = attach_cause(node.op.location, _append_origins(cause, origins))
            result = emit_reduction(scope, result, partial_axes, combiner, target)
            scope.location = node.op.location
            if node.nest.results[result_index].accumulator_itemsize:
                result = round_accumulator(scope, result, value)
            if not set(result.layout.axes) <= set(layout.axes):
                return result  # Its users require this split, which overrides the annotation.
        if not self.must_reshard(value, result.layout, layout):
            return result
        return LocalTensor(
            self.reshard_value(scope, value, result, Requirement(layout), node.op), layout
        )

    def find_partial_sum_sources(self, node: ShardingNode) -> list[SSAValue]:
        """Return the operands of the first op that contributes to the partial result of `node`."""
        while (partial_sum := self.schedule.partial_sums.get(node)) is not None:
            node = self.graph.producers[
                self.graph.get_operand_values(node)[partial_sum.operand_indices[0]]
            ]
        return self.graph.get_operand_values(node)

    def must_reshard(self, value: SSAValue, computed_layout: Layout, layout: Layout) -> bool:
        """
        Return True if `value` must be resharded to `layout`. Different shard offsets alone do not
        count, because each user's requirement is satisfied directly.
        """
        if self.schedule.is_rematerializable(value):
            return False
        return layout.has_halo or computed_layout.split_axes != layout.split_axes


def _skip_annotations(op: Operation) -> Operation:
    while isinstance(op, shard.ShardOp) and (use := op.result.first_use) is not None:
        op = use.operation
    return op


def _describe_reshard(user_name: str, source: Layout, target: Layout) -> str:
    if source.split_axes != target.split_axes:
        return f"{user_name} needs {target}, but its operand is {source}"
    changed_axes = (a.axes for a, b in zip(source.spans, target.spans) if a != b)
    axes = ", ".join(
        source.grid.get_axis_name(axis) for dim_axes in changed_axes for axis in dim_axes
    )
    return f"{user_name} reads beyond its shard along grid axis {axes}"


def _append_origins(cause: str, origins: Iterable[str]) -> str:
    names = [name for name in dict.fromkeys(origins) if name]
    return f"{cause}, following {' and '.join(names)}" if names else cause


def _erase_unused_arithmetic(block: Block, removable: set[Operation]) -> None:
    for op in list(block.ops)[::-1]:
        for inner in (inner for region in op.regions for inner in region.blocks):
            if control_flow.is_structured_control_flow(op):
                _erase_unused_arithmetic(inner, removable)
        if op.results and not op.regions and all(result.first_use is None for result in op.results):
            is_pure = op.dialect_name() in ("arith", "tensor", "shard") and is_side_effect_free(op)
            if is_pure or op in removable:
                block.erase_op(op)
