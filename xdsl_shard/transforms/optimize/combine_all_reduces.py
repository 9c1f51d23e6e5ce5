"""Combine small all-reduces, whose cost is dominated by latency, not bandwidth."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import prod

from xdsl.context import Context
from xdsl.dialects import tensor
from xdsl.dialects.builtin import IntegerAttr, ModuleOp, TensorType, i64
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from xdsl_shard.analysis.blocks import walk_control_flow_blocks
from xdsl_shard.analysis.effects import is_pure
from xdsl_shard.dialects import shard
from xdsl_shard.dialects.element_types import get_numpy_dtype
from xdsl_shard.dialects.shard.traits import get_lockstep_function
from xdsl_shard.dialects.structured import build_reshape_ops
from xdsl_shard.layout.integers import are_static

_MAX_OPERAND_BYTES = 16 << 10
_MAX_COMBINED_OPS = 64


def _get_combine_key(op: Operation) -> Hashable | None:
    """Return a key that is equal for all-reduces that can be combined, or None for any other op."""
    if not isinstance(op, shard.AllReduceOp) or op.input.type != op.result.type:
        return None
    value_type = op.input.type
    if not isinstance(value_type, TensorType) or not value_type.has_static_shape():
        return None
    device_count = shard.grid_of(op).grid.group_size(op.axes)
    size = prod(value_type.get_shape()) * get_numpy_dtype(value_type).itemsize
    # Bytes received are rounded up per all-reduce, so only exact counts preserve the total.
    if (
        not are_static(device_count)
        or not 0 < size <= _MAX_OPERAND_BYTES
        or 2 * size % device_count
    ):
        return None
    return op.grid, op.axes, op.kind, value_type.element_type


def _combine_all_reduces(ops: Sequence[shard.AllReduceOp]) -> None:
    """Replace `ops` with one all-reduce of their concatenated operands, inserted at the last op."""
    last = ops[-1]

    def insert_op(new: Operation) -> SSAValue:
        new.location = last.location
        Rewriter.insert_op(new, InsertPoint.before(last))
        return new.results[0]

    def emit_reshape(value: SSAValue, shape: Sequence[int]) -> SSAValue:
        return [value, *map(insert_op, build_reshape_ops(value, shape))][-1]

    types = [SSAValue.get(op.input, type=TensorType).type for op in ops]
    sizes = [prod(value_type.get_shape()) for value_type in types]
    concat = tensor.ConcatOp.create(
        operands=[emit_reshape(op.input, [size]) for op, size in zip(ops, sizes)],
        result_types=[TensorType(types[0].element_type, [sum(sizes)])],
        properties={"dim": IntegerAttr(0, i64)},
    )
    reduced = insert_op(
        shard.AllReduceOp(insert_op(concat), shard.grid_of(last), last.axes, last.kind)
    )
    offset = 0
    for op, size, value_type in zip(ops, sizes, types):
        chunk = insert_op(tensor.ExtractSliceOp.from_static_parameters(reduced, [offset], [size]))
        Rewriter.replace_op(op, [], [emit_reshape(chunk, value_type.get_shape())])
        offset += size


def _find_combinable_groups(block: Block) -> list[list[shard.AllReduceOp]]:
    """Group the all-reduces with equal keys and no result use or side effect between them."""
    groups: list[list[shard.AllReduceOp]] = []
    open_groups: dict[Hashable, list[shard.AllReduceOp]] = {}
    pending: dict[SSAValue, tuple[Hashable, list[shard.AllReduceOp]]] = {}
    for op in block.ops:
        key = _get_combine_key(op)
        if open_groups and key is None and not is_pure(op):
            open_groups.clear()
        for value in (v for inner in op.walk() for v in inner.operands) if open_groups else ():
            if value in pending and open_groups.get(pending[value][0]) is pending[value][1]:
                del open_groups[pending[value][0]]
        if key is not None and isinstance(op, shard.AllReduceOp):
            if key not in open_groups or len(open_groups[key]) == _MAX_COMBINED_OPS:
                groups.append([])
                open_groups[key] = groups[-1]
            open_groups[key].append(op)
            pending[op.result] = key, open_groups[key]
    return groups


@dataclass(frozen=True)
class CombineAllReducesPass(ModulePass):
    """Merges small, independent all-reduces. The bytes received per device do not change."""

    name = "shard-combine-all-reduces"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for block in list(walk_control_flow_blocks(op)):
            if block.first_op is not None and get_lockstep_function(block.first_op) is not None:
                for group in _find_combinable_groups(block):
                    if len(group) > 1:
                        _combine_all_reduces(group)
