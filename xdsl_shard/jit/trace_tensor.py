"""Tracing of `tensor`, `memref` and `bufferization` ops as views and in-place updates."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from xdsl.dialects import arith, bufferization, memref, tensor
from xdsl.interpreter import PythonValues
from xdsl.ir import Operation, SSAValue

from xdsl_shard.dialects.element_types import get_numpy_dtype, get_static_shape
from xdsl_shard.jit.buffers import OwnedBuffer, PaddingWidths, get_buffer
from xdsl_shard.jit.tracer import Tracer, TraceRule, create_undefined_array, find_placeholders
from xdsl_shard.jit.values import as_array
from xdsl_shard.reference import indexing
from xdsl_shard.runtime.recording import NotRecordable, Step


def _require_static(values: PythonValues) -> PythonValues:
    if find_placeholders(values):
        raise NotRecordable
    return values


def _trace_empty(tracer: Tracer, op: tensor.EmptyOp, arguments: PythonValues) -> Sequence[object]:
    return (
        create_undefined_array(
            indexing.compute_result_shape(op, _require_static(arguments)),
            get_numpy_dtype(op.tensor.type),
        ),
    )


def _trace_splat(tracer: Tracer, op: tensor.SplatOp, arguments: PythonValues) -> Sequence[object]:
    shape = indexing.compute_result_shape(op, _require_static(arguments[1:]))
    return (np.broadcast_to(as_array(arguments[0], op.input.type), shape),)


def _trace_constant(tracer: Tracer, op: arith.ConstantOp, _: PythonValues) -> Sequence[object]:
    literals = tracer.executor.literals
    if op not in literals:
        (value,) = tracer.executor.evaluate_op(op, (), ())
        if isinstance(value, np.ndarray) and value.size > 1 and value.flags.c_contiguous:
            elements = value.reshape(-1).view(np.uint8).reshape(value.size, -1)
            if (elements[-1] == elements[0]).all() and (elements == elements[0]).all():
                value = np.broadcast_to(np.array(value.flat[0]), value.shape)
        literals[op] = value
    return (literals[op],)


def _trace_view(tracer: Tracer, op: Operation, arguments: PythonValues) -> Sequence[object]:
    """Trace an op whose implementation reads only the shape and strides of its first operand."""
    if find_placeholders(arguments[1:]):
        return tracer.trace_fallback(op, arguments)
    return tracer.executor.evaluate_op(op, arguments, ())


def _trace_reshape(tracer: Tracer, op: Operation, arguments: PythonValues) -> Sequence[object]:
    source, sizes = arguments[0], arguments[1:]
    if find_placeholders(sizes):
        return tracer.trace_fallback(op, arguments)
    (reshaped,) = tracer.executor.evaluate_op(
        op, (create_undefined_array(source.shape, source.dtype), *sizes), ()
    )
    try:
        return (np.reshape(source, reshaped.shape, copy=False),)
    except ValueError:
        return (tracer.clone_array(source).reshape(reshaped.shape),)


def _trace_extract_slice(
    tracer: Tracer, op: tensor.ExtractSliceOp, arguments: PythonValues
) -> Sequence[object]:
    if not find_placeholders(arguments[1:]):
        return _trace_view(tracer, op, arguments)
    sizes = _require_static(arguments[1 + len(op.offsets) :][: len(op.sizes)])
    if len(sizes) != get_static_shape(op.result.type).count(None):
        return tracer.trace_fallback(op, arguments)
    source, *indices = map(as_array, arguments, op.operand_types)
    result = tracer.empty(indexing.compute_result_shape(op, sizes), source.dtype)
    tracer.step(partial(_prepare_extract, op), source, result, *indices)
    return (result,)


def _prepare_extract(
    op: tensor.ExtractSliceOp, source: np.ndarray, result: np.ndarray, *indices: Any
) -> Step:
    return lambda: indexing.copy_array(
        op, result, indexing.get_slice_view(op, source, indices, op.result.type)
    )


def _get_element_view(op: Operation, array: np.ndarray, indices: Sequence[Any]) -> np.ndarray:
    integers = [int(index) for index in indices]
    indexing.check_indices(op, integers, array.shape)
    return array[(*integers, ...)]


def _get_insertion_view(
    op: Operation, destination: np.ndarray, indices: Sequence[Any]
) -> np.ndarray:
    if isinstance(op, tensor.InsertSliceOp):
        return indexing.get_slice_view(op, destination, indices, op.source.type)
    return _get_element_view(op, destination, indices)


def _prepare_insert(
    op: Operation, source: np.ndarray, destination: np.ndarray, *indices: np.ndarray
) -> Step:
    return lambda: indexing.copy_array(op, _get_insertion_view(op, destination, indices), source)


def _record_copy(tracer: Tracer, target: np.ndarray, source: np.ndarray) -> None:
    if target.shape != source.shape or not target.flags.writeable:
        raise NotRecordable
    tracer.copy(source, target)


def _trace_insert(tracer: Tracer, op: Operation, arguments: PythonValues) -> Sequence[object]:
    source, destination, *indices = map(as_array, arguments, op.operand_types)
    if find_placeholders(arguments[2:]):
        result = tracer.make_writable(destination)
        tracer.step(partial(_prepare_insert, op), source, result, *indices)
        return (result,)
    result = tracer.make_writable(destination)
    _record_copy(tracer, _get_insertion_view(op, result, indices), source)
    return (result,)


def _trace_extract(tracer: Tracer, op: Operation, arguments: PythonValues) -> Sequence[object]:
    source, indices = arguments[0], arguments[1:]
    if find_placeholders(indices) or not get_buffer(source):
        return tracer.trace_fallback(op, arguments)
    # A view blocks in-place use.
    return (tracer.clone_array(_get_element_view(op, source, indices)),)


def _get_pad_value(tracer: Tracer, op: tensor.PadOp) -> np.ndarray | None:
    """Return the padding value of `op`, or None if its region computes it."""
    block = op.region.block
    *body, terminator = block.ops
    value: SSAValue = terminator.operands[0]
    if body == [value.owner] and isinstance(value.owner, arith.ConstantOp):
        return as_array(_trace_constant(tracer, value.owner, ())[0], value.type)
    return None if body or value.owner is block else as_array(tracer.get_value(value), value.type)


def _get_padding_views(array: np.ndarray, widths: PaddingWidths) -> list[np.ndarray]:
    """Return views that together cover the outer `widths` of `array`."""
    views: list[np.ndarray] = []
    for dimension, (low, high) in enumerate(widths):
        size = array.shape[dimension]
        before, array, after = np.split(array, [low, size - high], dimension)
        views += (before, after)
    return views


def _trace_pad(tracer: Tracer, op: tensor.PadOp, arguments: PythonValues) -> Sequence[object]:
    source, amounts = arguments[0], iter(_require_static(arguments[1:]))
    low = indexing.substitute_dynamic_values(op.static_low.get_values(), amounts)
    high = indexing.substitute_dynamic_values(op.static_high.get_values(), amounts)
    if min((*low, *high), default=0) < 0:
        raise NotRecordable
    widths = tuple(zip(low, high))
    shape = [size + sum(width) for size, width in zip(source.shape, widths)]
    indexing.check_shape(op, create_undefined_array(shape, source.dtype), op.result.type)
    if (value := _get_pad_value(tracer, op)) is None:
        return tracer.record_interpreted_op(op, arguments, [shape])
    result = tracer.pad_in_place(source, widths)
    for border in _get_padding_views(result, widths):
        tracer.copy(value, border)
    return (result,)


def _trace_concat(tracer: Tracer, op: tensor.ConcatOp, arguments: PythonValues) -> Sequence[object]:
    """
    Pad the largest operand in place if it is over half the result, like a shard between halos.
    """
    dimension = op.dim.value.data
    if len({(*a.shape[:dimension], *a.shape[dimension + 1 :]) for a in arguments}) != 1:
        raise NotRecordable
    sizes = [array.shape[dimension] for array in arguments]
    if get_static_shape(op.result.type)[dimension] not in (None, sum(sizes)):
        raise NotRecordable
    largest_index = sizes.index(max(sizes))
    widths = [(0, 0)] * arguments[0].ndim
    widths[dimension] = (sum(sizes[:largest_index]), sum(sizes[largest_index + 1 :]))
    result = tracer.pad_in_place(
        arguments[largest_index], tuple(widths), 2 * max(sizes) > sum(sizes)
    )
    for index, part in enumerate(np.split(result, np.cumsum(sizes[:-1]), dimension)):
        if index != largest_index:
            tracer.copy(arguments[index], part)
    return (result,)


def _trace_alloc(tracer: Tracer, op: Operation, arguments: PythonValues) -> Sequence[object]:
    shape = indexing.compute_result_shape(op, _require_static(arguments))
    return (tracer.allocate_buffer(shape, get_numpy_dtype(op.results[0].type), op).get_core(),)


def _trace_to_buffer(
    tracer: Tracer, op: bufferization.ToBufferOp, arguments: PythonValues
) -> Sequence[object]:
    return (tracer.make_writable(arguments[0]),) if op.read_only is None else arguments


def _trace_to_tensor(tracer: Tracer, op: Operation, arguments: PythonValues) -> Sequence[object]:
    """Alias the memref if no live memref can still write to it. Otherwise copy it."""
    return (tracer.make_writable(arguments[0]),)


def _trace_copy(tracer: Tracer, op: memref.CopyOp, arguments: PythonValues) -> Sequence[object]:
    source, target = arguments
    if not isinstance(get_buffer(target), OwnedBuffer) or get_buffer(source) is get_buffer(target):
        return tracer.trace_fallback(op, arguments)  # The two may overlap.
    _record_copy(tracer, target, source)
    return ()


TRACE_RULES: dict[type[Operation], TraceRule] = {
    arith.ConstantOp: _trace_constant,
    bufferization.ToBufferOp: _trace_to_buffer,
    bufferization.ToTensorOp: _trace_to_tensor,
    memref.AllocOp: _trace_alloc,
    memref.AllocaOp: _trace_alloc,
    memref.CastOp: _trace_view,
    memref.CopyOp: _trace_copy,
    memref.DeallocOp: _trace_view,
    memref.DimOp: _trace_view,
    memref.SubviewOp: _trace_view,
    tensor.CastOp: _trace_view,
    tensor.CollapseShapeOp: _trace_reshape,
    tensor.ConcatOp: _trace_concat,
    tensor.DimOp: _trace_view,
    tensor.EmptyOp: _trace_empty,
    tensor.ExpandShapeOp: _trace_reshape,
    tensor.ExtractOp: _trace_extract,
    tensor.ExtractSliceOp: _trace_extract_slice,
    tensor.InsertOp: _trace_insert,
    tensor.InsertSliceOp: _trace_insert,
    tensor.PadOp: _trace_pad,
    tensor.ReshapeOp: _trace_reshape,
    tensor.SplatOp: _trace_splat,
}
