"""Peak memory estimation from liveness."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from xdsl.dialects import func
from xdsl.dialects.builtin import ShapedType
from xdsl.ir import Block, Operation, SSAValue

from xdsl_shard.analysis.liveness import compute_liveness
from xdsl_shard.cost.op_cost import StorageKind
from xdsl_shard.layout.integers import Integer, maximum
from xdsl_shard.rules.control_flow import BRANCHES, LOOPS

BufferIds = tuple[SSAValue, ...]
"""The buffers that a value keeps alive, each identified by the value that allocated it."""


@dataclass
class _MemoryTracker:
    """Simulates reference-counted buffers to find the peak of live bytes."""

    sizes: Mapping[SSAValue, Integer]
    get_storage_kind: Callable[[Operation], StorageKind]
    callees: Mapping[Operation, func.FuncOp]
    live_bytes: Integer = 0
    peak_bytes: Integer = 0
    reference_counts: Counter[SSAValue] = field(default_factory=Counter)
    buffers: dict[SSAValue, BufferIds] = field(default_factory=dict)
    constant_sizes: dict[SSAValue, Integer] = field(default_factory=dict)
    call_stack: list[func.FuncOp] = field(default_factory=list)

    def retain_buffers(self, value: SSAValue, buffers: Iterable[SSAValue]) -> None:
        is_tensor = isinstance(value.type, ShapedType)
        self.buffers[value] = tuple(dict.fromkeys(buffers)) if is_tensor else ()
        for buffer in self.buffers[value]:
            if not self.reference_counts[buffer]:
                self.live_bytes = self.live_bytes + self.sizes.get(buffer, 0)
                self.peak_bytes = maximum(self.peak_bytes, self.live_bytes)
            self.reference_counts[buffer] += 1

    def release_buffers(self, value: SSAValue) -> None:
        for buffer in self.buffers.pop(value, ()):
            self.reference_counts[buffer] -= 1
            if not self.reference_counts[buffer]:
                self.live_bytes = self.live_bytes - self.sizes.get(buffer, 0)

    def get_buffers(self, values: Iterable[SSAValue]) -> BufferIds:
        return tuple(buffer for value in values for buffer in self.buffers.get(value, ()))

    def run_block(self, block: Block, arguments: Sequence[BufferIds]) -> None:
        for value, buffers in zip(block.args, arguments):
            self.retain_buffers(value, buffers)
        unused_arguments = [value for value in block.args if not value.uses]
        for entry in compute_liveness(block):
            self.run_op(entry.op, entry.consumed)
            for value in (*entry.consumed, *entry.dead_after, *unused_arguments):
                self.release_buffers(value)
            unused_arguments = []

    def run_op(self, op: Operation, consumed: Sequence[SSAValue]) -> None:
        storage = self.get_storage_kind(op)
        if isinstance(op, LOOPS + BRANCHES):
            # A loop reuses the buffers of initial values that have no later use.
            for value in consumed:
                self.release_buffers(value)
            for block in (block for region in op.regions for block in region.blocks):
                self.run_block(block, [(argument,) for argument in block.args])
            storage = StorageKind.ALLOCATED
        elif (callee := self.callees.get(op)) is not None and callee not in self.call_stack:
            self.call_stack.append(callee)
            self.run_block(
                callee.body.blocks[0], [self.get_buffers([value]) for value in op.operands]
            )
            self.call_stack.pop()
            storage = StorageKind.ALLOCATED
        for result in op.results:
            if storage is StorageKind.CONSTANT:
                self.constant_sizes[result] = self.sizes.get(result, 0)
            self.retain_buffers(
                result,
                [result]
                if storage is StorageKind.ALLOCATED
                else self.get_buffers(_get_read_operands(op)),
            )


def _get_read_operands(op: Operation) -> Sequence[SSAValue]:
    """Return the operands of `op`, excluding those that a linalg op's body does not use."""
    if op.dialect_name() != "linalg" or not op.regions:
        return op.operands
    arguments = op.regions[0].block.args
    return [value for value, argument in zip(op.operands, arguments) if argument.uses]


def estimate_peak_bytes(
    entry: func.FuncOp,
    sizes: Mapping[SSAValue, Integer],
    get_storage_kind: Callable[[Operation], StorageKind],
    callees: Mapping[Operation, func.FuncOp],
) -> Integer:
    """Return the peak memory of `entry`. Arguments and constants are live throughout the call."""
    tracker = _MemoryTracker(sizes, get_storage_kind, callees, call_stack=[entry])
    block = entry.body.blocks[0]
    tracker.run_block(block, [()] * len(block.args))
    argument_bytes = sum(sizes.get(argument, 0) for argument in block.args)
    return argument_bytes + sum(tracker.constant_sizes.values()) + tracker.peak_bytes
