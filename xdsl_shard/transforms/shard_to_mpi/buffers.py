"""Zero-copy conversion between tensors and the memrefs that MPI reads and writes."""

from collections.abc import Sequence

import numpy as np
from xdsl.dialects import arith, bufferization, memref, tensor
from xdsl.dialects.builtin import (
    MemRefType,
    StridedLayoutAttr,
    TensorType,
    UnitAttr,
)
from xdsl.ir import Attribute, SSAValue
from xdsl.ir.affine import AffineMap

from xdsl_shard.dialects.constants import build_dense_attribute
from xdsl_shard.dialects.element_types import get_element_type, get_static_shape
from xdsl_shard.dialects.structured import build_generic
from xdsl_shard.layout.boxes import Box, get_box_shape
from xdsl_shard.layout.integers import Integer, are_static
from xdsl_shard.transforms.shard_to_mpi.emitter import MpiEmitter


def get_full_box(shape: Sequence[Integer]) -> Box:
    return tuple((0, size) for size in shape)


def emit_to_buffer(emitter: MpiEmitter, value: SSAValue, writable: bool = False) -> SSAValue:
    if not isinstance(value.type, TensorType):
        return value
    view = bufferization.ToBufferOp.build(
        operands=[value],
        result_types=[MemRefType(value.type.element_type, value.type.shape)],
        properties={"read_only": None if writable else UnitAttr()},
    )
    return emitter.insert_op(view)[0]


def emit_to_tensor(emitter: MpiEmitter, value: SSAValue, restrict: bool = True) -> SSAValue:
    if isinstance(value.type, TensorType):
        return value
    return emitter.insert_op(bufferization.ToTensorOp(value, restrict=restrict, writable=restrict))[
        0
    ]


def emit_alloc(emitter: MpiEmitter, element: Attribute, shape: Sequence[Integer]) -> SSAValue:
    static, dynamic = emitter.emit_mixed_indices(shape)
    return emitter.insert_op(memref.AllocOp(dynamic, [], MemRefType(element, static)))[0]  # pyright: ignore[reportArgumentType]


def allocate_result(
    emitter: MpiEmitter, shape: Sequence[Integer], element: Attribute | None = None
) -> SSAValue:
    """Allocate the result buffer of the op being lowered. `element` overrides its element type."""
    result_type = emitter.origin.results[0].type
    declared_shape = get_static_shape(result_type)
    for size, declared_size in zip(shape, declared_shape):
        if declared_size is not None:
            emitter.require_equal(
                size, declared_size, f"the result does not have the shape of {result_type}"
            )
    shape = [
        size if declared_size is None else declared_size
        for size, declared_size in zip(shape, declared_shape)
    ]
    return emit_alloc(emitter, element or get_element_type(result_type), shape)


def cast_to_result(emitter: MpiEmitter, value: SSAValue) -> list[SSAValue]:
    """
    Convert `value`, a tensor or an unaliased buffer, to the result type of the op being lowered.
    """
    result_type = emitter.origin.results[0].type
    if isinstance(result_type, TensorType):
        value = emit_to_tensor(emitter, value)
        return (
            [value]
            if value.type == result_type
            else list(emitter.insert_op(tensor.CastOp(value, result_type)))
        )
    assert isinstance(result_type, MemRefType)
    value = emit_to_buffer(emitter, value, writable=True)
    return (
        [value]
        if value.type == result_type
        else list(emitter.insert_op(memref.CastOp.get(value, result_type)))
    )


def emit_fill(
    emitter: MpiEmitter, buffer: SSAValue, boxes: Sequence[Box], value: SSAValue | None = None
) -> None:
    """Fill `boxes` of `buffer` with `value`, or with zero if `value` is None."""
    element = get_element_type(buffer.type)
    for box in boxes:
        if 0 in (shape := get_box_shape(box)):
            continue
        if value is None:
            # Not every element type has a scalar constant.
            zeros = build_dense_attribute(np.zeros(()), TensorType(element, []))  # pyright: ignore[reportArgumentType]
            (value,) = emitter.insert_op(
                tensor.ExtractOp(emitter.insert_op(arith.ConstantOp(zeros))[0], [], element)
            )
        starts, sizes = (
            emit_mixed_operands(emitter, integers)
            for integers in ([start for start, _ in box], shape)
        )
        strides = StridedLayoutAttr([None] * len(box), None)
        view_type = MemRefType(element, emitter.emit_mixed_indices(shape)[0], strides)  # pyright: ignore[reportArgumentType]
        (view,) = emitter.insert_op(
            memref.SubviewOp.get(buffer, starts, sizes, [1] * len(box), view_type)
        )
        emitter.insert_op(
            build_generic([], [view], [AffineMap.identity(len(box))], (), lambda _, v=value: [v])
        )


def emit_mixed_operands(emitter: MpiEmitter, integers: Sequence[Integer]) -> list[int | SSAValue]:
    """Return static `integers` as Python integers and the others as SSA values."""
    return [int(n) if are_static(n) else emitter.emit_index(n) for n in integers]
