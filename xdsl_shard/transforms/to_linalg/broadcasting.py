"""
Broadcasting of a dynamic dimension whose size is 1 at run time.

Each check is an `scf.if`, so an operand of the full size keeps its layout and is not copied.
"""

from collections.abc import Hashable, Sequence
from functools import reduce

from xdsl.builder import ImplicitBuilder
from xdsl.dialects import scf, tensor
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.ir import Block, OpResult, Region, SSAValue

from xdsl_shard.dialects.element_types import get_static_shape
from xdsl_shard.dialects.index_builder import to_integer
from xdsl_shard.layout.integers import Integer, are_static, make_symbol
from xdsl_shard.transforms.to_linalg.scalars import Scalar
from xdsl_shard.transforms.to_linalg.tensors import (
    ZERO_INDEX,
    emit_empty,
    emit_index_scalar,
    emit_map,
    emit_sizes,
    get_loop_dims,
    get_scalar_type,
)


def _find_size_source(value: SSAValue, dim: int) -> Hashable:
    """Return a key for the size of `value` along `dim`. Sizes with equal keys are equal."""
    while (size := get_static_shape(value.type)[dim]) is None and isinstance(value, OpResult):
        op = value.op
        if isinstance(op, LinalgStructuredOperation):
            value = op.outputs[value.index]
        elif op.name in ("shard.shard", "tensor.cast") and get_static_shape(op.operands[0].type):
            value = op.operands[0]
        elif isinstance(op, tensor.EmptyOp):
            extent = op.operands[get_static_shape(value.type)[:dim].count(None)]
            if not isinstance(query := extent.owner, tensor.DimOp):
                return extent
            index = to_integer(query.index)
            if not are_static(index) or not 0 <= index < len(get_static_shape(query.source.type)):
                return extent
            value, dim = query.source, index
        else:
            break
    return (value, dim) if size is None else size


def _broadcast_dimension(value: SSAValue, dim: int, size: Integer) -> SSAValue:
    """Return `value`, repeated `size` times along `dim` if that is a `?` of size 1."""
    if get_static_shape(value.type)[dim] is not None:
        return value
    shape = emit_sizes(value)
    is_unit = emit_index_scalar(shape[dim]).equals(1)
    shape[dim], indices = size, get_loop_dims(len(shape))
    indices[dim] = ZERO_INDEX
    with ImplicitBuilder(unit_block := Block()):
        result = emit_map(
            emit_empty(shape, get_scalar_type(value)), lambda x: x, [(value, indices)]
        )
        scf.YieldOp(result if result.type == value.type else tensor.CastOp(result, value.type))  # pyright: ignore[reportArgumentType]
    with ImplicitBuilder(full_block := Block()):
        scf.YieldOp(value)
    regions = Region(unit_block), Region(full_block)
    return scf.IfOp(is_unit.value, [value.type], *regions).results[0]


def _choose_size(first: Scalar, second: Scalar) -> Scalar:
    return second.where(first.equals(1), first)


def broadcast_dynamic_sizes(operands: Sequence[SSAValue]) -> list[SSAValue]:
    """Broadcast each `?` dimension that may be 1 while another operand's size is not."""
    results = list(operands)
    shapes = [get_static_shape(operand.type) for operand in operands]
    for offset in range(1, max(map(len, shapes)) + 1):
        dims = {
            index: len(shape) - offset
            for index, shape in enumerate(shapes)
            if len(shape) >= offset and shape[-offset] != 1
        }
        if len({_find_size_source(operands[index], dim) for index, dim in dims.items()}) < 2:
            continue
        extents = [emit_sizes(operands[index])[dim] for index, dim in dims.items()]
        size = next(filter(are_static, extents), None)
        if size is None:
            size = make_symbol(reduce(_choose_size, map(emit_index_scalar, extents)).value)
        for index, dim in dims.items():
            results[index] = _broadcast_dimension(results[index], dim, size)
    return results
