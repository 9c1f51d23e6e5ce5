"""Per-op cost: flop count, execution time and result storage."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from functools import cache
from math import prod

from xdsl.dialects import arith, func, scf, tensor
from xdsl.dialects.builtin import DenseIntOrFPElementsAttr, ShapedType
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.dialects.linalg.attrs import IteratorType
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineMap
from xdsl.traits import IsTerminator

from xdsl_shard.cost.abstract_values import Shape
from xdsl_shard.cost.rates import Rates
from xdsl_shard.dialects import shard
from xdsl_shard.dialects.element_types import get_numpy_dtype
from xdsl_shard.dialects.op_traits import (
    Division,
    Elementwise,
    TensorView,
    UnitCost,
)
from xdsl_shard.layout.integers import Integer, maximum

_SOFTMAX_FLOPS = 5
"""Flops per element: a maximum, a subtraction, an exponential, a sum and a division."""

_TRANSCENDENTAL_COST = 16
"""The cost of the polynomial approximation of `exp`, `tanh` and so on, relative to an addition."""
_DIVISION_COST = 4

_SLICE_OPS = (tensor.ExtractSliceOp, shard.AllSliceOp)
_ALIASING_SHARD_OPS = (shard.AllSliceOp, shard.SendOp, shard.ShardOp)


class StorageKind(Enum):
    """Where the results of an op are stored."""

    ALLOCATED = auto()
    """Computed into a new buffer."""
    CONSTANT = auto()
    """Resident throughout the call."""
    VIEW = auto()
    """Aliases its operands' buffers, or requires no buffer."""
    FUSED = auto()
    """Computed inside its user, so its operands stay live until that user."""


def _is_arithmetic(op: Operation) -> bool:
    """Return True if `op` counts as a flop. Constants and conversions do not."""
    if op.dialect_name() == "arith":
        return len(op.operands) > 1 or isinstance(op, arith.NegfOp)
    return Elementwise.applies_to(op) and bool(op.operands)


def _get_indexing_maps(op: LinalgStructuredOperation) -> list[AffineMap]:
    return [attribute.data for attribute in op.get_indexing_maps()]


def _count_iterations(op: LinalgStructuredOperation, shapes: Sequence[Shape]) -> Integer:
    loop_sizes = {
        index.position: size
        for indexing, shape in zip(_get_indexing_maps(op), shapes)
        for index, size in zip(indexing.results, shape)
        if isinstance(index, AffineDimExpr)
    }
    return prod(loop_sizes.values())


def count_flops(op: Operation, shapes: Sequence[Shape]) -> Integer:
    """Return the flops of `op` for the operand `shapes`. A multiply-add counts as two."""
    if op.name == "linalg.softmax":
        return _SOFTMAX_FLOPS * prod(shapes[0])
    if op.name == "tm_tensor.attention":
        (*queries, depth), (*_, keys, width) = shapes[0], shapes[2]
        return prod(queries) * keys * (2 * depth + 2 * width + _SOFTMAX_FLOPS)
    flops_per_iteration = sum(map(_is_arithmetic, op.walk()))
    if not flops_per_iteration or not any(shapes):
        return 0
    if isinstance(op, LinalgStructuredOperation):
        return flops_per_iteration * _count_iterations(op, shapes)
    return flops_per_iteration * prod(next(filter(None, shapes)))


def _is_contraction(op: Operation) -> bool:
    if not isinstance(op, LinalgStructuredOperation):
        return op.name == "tm_tensor.attention"
    is_reduction = any(
        iterator_type.data != IteratorType.PARALLEL for iterator_type in op.get_iterator_types()
    )
    has_multiply = any(isinstance(inner, arith.MulfOp) for inner in op.body.block.ops)
    return is_reduction and has_multiply and len(set(_get_indexing_maps(op)[: len(op.inputs)])) > 1


def _get_relative_cost(op: Operation) -> int:
    """Return the cost of the scalar `op` relative to an addition."""
    if op.dialect_name() == "math" and not UnitCost.applies_to(op):
        return _TRANSCENDENTAL_COST
    return _DIVISION_COST if Division.applies_to(op) else 1


def _estimate_seconds_per_flop(op: Operation, rates: Rates) -> float:
    if _is_contraction(op):
        return 1 / rates.flops_per_second
    if op.name == "linalg.softmax":
        return (3 + _TRANSCENDENTAL_COST + _DIVISION_COST) / 5 / rates.loop_flops_per_second
    relative_costs = [
        _get_relative_cost(inner) for inner in op.walk() if _is_arithmetic(inner)
    ] or [1]
    return sum(relative_costs) / len(relative_costs) / rates.loop_flops_per_second


def _is_stencil_loop(loop: Operation | None) -> bool:
    """Return True if `loop` is a stencil loop whose rows temporal tiling keeps in cache."""
    if not isinstance(loop, scf.ForOp) or loop.body.block.args[0].uses:
        return False

    def is_row_tileable(op: Operation) -> bool:
        if isinstance(op, shard.UpdateHaloOp):
            return not any(op.axes_by_dim[1:])
        if isinstance(op, LinalgStructuredOperation):
            return _has_permutation_map(op, -1)
        return op.dialect_name() == "tensor" or Elementwise.applies_to(op)

    return all(map(is_row_tileable, list(loop.body.block.ops)[:-1]))


class OpTimeModel:
    """Estimates the execution time of single ops, for both `cost()` and the plan search."""

    def __init__(self, rates: Rates) -> None:
        self.rates = rates
        self.get_storage_kind = cache(classify_storage)
        self._is_stencil_loop = cache(_is_stencil_loop)

    def estimate_seconds(
        self,
        op: Operation,
        flops: Integer,
        bytes_read: Mapping[SSAValue, Integer],
        bytes_written: Integer,
    ) -> Integer:
        """
        Return the time of `op`, from the bytes of each operand and the total of its results.

        `bytes_written` is ignored for a fused op.
        """
        rates, is_allocated = self.rates, self.get_storage_kind(op) is StorageKind.ALLOCATED
        buffers: dict[SSAValue, Integer] = {}
        for value, nbytes in bytes_read.items():
            if (buffer := find_backing_buffer(value, self.get_storage_kind)) is not None:
                buffers[buffer] = maximum(buffers.get(buffer, 0), nbytes)
        traffic = sum(buffers.values()) + bytes_written * is_allocated
        if isinstance(op, tensor.PadOp) and op.source in buffers and _is_computed(op.source):
            # The source is padded in place.
            traffic = maximum(bytes_written - bytes_read[op.source], 0)
        is_in_cache = self._is_stencil_loop(op.parent_op())
        bandwidth = rates.sweep_bytes_per_second if is_in_cache else rates.memory_bytes_per_second
        compute_time = flops * _estimate_seconds_per_flop(op, rates)
        memory_time = traffic / bandwidth
        # Compute and memory traffic overlap, so combine their times with a smooth maximum.
        return rates.op_seconds * is_allocated + (compute_time**2 + memory_time**2) ** 0.5


def _is_computed(value: SSAValue) -> bool:
    owner = value.owner if isinstance(value.owner, Operation) else value.owner.parent_op()
    return not isinstance(owner, func.FuncOp | arith.ConstantOp)


def find_backing_buffer(
    value: SSAValue, get_storage_kind: Callable[[Operation], StorageKind]
) -> SSAValue | None:
    """Return the value whose buffer `value` aliases, or None if reading it accesses no memory."""
    while isinstance(value.type, ShapedType):
        owner = value.owner
        if not isinstance(owner, Operation) or get_storage_kind(owner) in (
            StorageKind.ALLOCATED,
            StorageKind.CONSTANT,
        ):
            return value
        if get_storage_kind(owner) is StorageKind.FUSED or not owner.operands:
            break
        value = owner.operands[0]
    return None


def _is_splat(op: arith.ConstantOp) -> bool:
    if not isinstance(op.value, DenseIntOrFPElementsAttr):
        return False
    data = op.value.data.data
    return data.startswith(memoryview(data)[get_numpy_dtype(op.result.type).itemsize :])


def _is_only_sliced(op: Operation) -> bool:
    return all(isinstance(use.operation, _SLICE_OPS) for use in op.results[0].uses)


def _has_permutation_map(op: LinalgStructuredOperation, operand_index: int) -> bool:
    """Return True if each iteration accesses a distinct element of operand `operand_index`."""
    indexing = op.get_indexing_maps().data[operand_index].data
    dims = {index for index in indexing.results if isinstance(index, AffineDimExpr)}
    return len(dims) == len(indexing.results) == indexing.num_dims


def _is_elementwise(op: Operation) -> bool:
    if isinstance(op, LinalgStructuredOperation):
        return len(op.results) == 1 and _has_permutation_map(op, -1)
    return Elementwise.applies_to(op) and len(op.results) == 1


def _is_copy_like(op: Operation) -> bool:
    """Return True if `op` is a transpose, broadcast, copy or fill, whether named or generic."""
    if not (isinstance(op, LinalgStructuredOperation) and _is_elementwise(op)):
        return False
    terminator = op.body.block.last_op
    return (
        terminator is not None
        and terminator.prev_op is None
        and isinstance(terminator.operands[0], BlockArgument)
    )


def _can_fuse_into_user(op: Operation) -> bool:
    if not _is_elementwise(op):
        return False
    uses = list(op.results[0].uses)
    if not uses or any(use.operation is not uses[0].operation for use in uses):
        return False
    user = uses[0].operation
    if user.parent is not op.parent:
        return False
    if isinstance(user, LinalgStructuredOperation):
        input_count = len(user.operands) - len(user.results)
        return all(
            use.index < input_count and _has_permutation_map(user, use.index) for use in uses
        )
    return _is_elementwise(user)


def classify_storage(op: Operation) -> StorageKind:
    if not any(isinstance(result.type, ShapedType) for result in op.results):
        return StorageKind.VIEW
    if TensorView.applies_to(op) or isinstance(op, _ALIASING_SHARD_OPS):
        source = op.operands[0].owner
        if isinstance(source, arith.ConstantOp) and _is_only_sliced(source):
            return StorageKind.VIEW if _is_splat(source) else StorageKind.CONSTANT
        return StorageKind.VIEW
    if isinstance(op, arith.ConstantOp):
        return StorageKind.VIEW if _is_only_sliced(op) or _is_splat(op) else StorageKind.CONSTANT
    uses = (use for result in op.results for use in result.uses)
    if any(use.operation.has_trait(IsTerminator, value_if_unregistered=False) for use in uses):
        return StorageKind.ALLOCATED
    if isinstance(op, tensor.EmptyOp | tensor.SplatOp) or _is_copy_like(op):
        return StorageKind.VIEW
    return StorageKind.FUSED if _can_fuse_into_user(op) else StorageKind.ALLOCATED
