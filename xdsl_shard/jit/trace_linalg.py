"""Tracing of structured linalg ops: each becomes a view or a kernel."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.dialects.linalg.ops import IndexOp
from xdsl.interpreter import PythonValues
from xdsl.ir import BlockArgument
from xdsl.ir.affine import AffineConstantExpr, AffineDimExpr, AffineMap

from xdsl_shard.analysis.effects import is_tensor_linalg
from xdsl_shard.codegen import (
    ArraySpec,
    Kernel,
    UnsupportedKernelError,
    compile_op_kernel,
    get_captured_arguments,
)
from xdsl_shard.codegen.iteration_space import compute_linear_coefficients, is_linear_map
from xdsl_shard.errors import RunError
from xdsl_shard.jit.buffers import OwnedBuffer, create_array_view, get_address, get_buffer
from xdsl_shard.jit.replay import StepRecord
from xdsl_shard.jit.tracer import Tracer, create_undefined_array
from xdsl_shard.jit.values import as_array
from xdsl_shard.runtime.recording import Step


def _map_dims_to_loops(indexing_map: AffineMap, shape: Sequence[int]) -> list[int | None] | None:
    """
    Return the loop that indexes each dimension, with None for index 0 of a unit dimension.

    Return None if `indexing_map` has any other result, or repeats a loop.
    """
    loops: list[int | None] = []
    for expression, size in zip(indexing_map.results, shape):
        if isinstance(expression, AffineDimExpr) and expression.position not in loops:
            loops.append(expression.position)
        elif size == 1 and expression == AffineConstantExpr(0):
            loops.append(None)
        else:
            return None
    return loops


def _is_bijective_map(indexing_map: AffineMap, shape: Sequence[int]) -> bool:
    loops = _map_dims_to_loops(indexing_map, shape)
    return loops is not None and len(loops) - loops.count(None) == indexing_map.num_dims


def _as_view(
    tracer: Tracer,
    op: LinalgStructuredOperation,
    arrays: Sequence[np.ndarray],
    maps: Sequence[AffineMap],
) -> np.ndarray | None:
    """
    Return the result of a fill, broadcast, transpose or copy as a view, or None for other ops.
    """
    block, shape = op.body.block, arrays[-1].shape
    if len(op.results) > 1 or (terminator := block.first_op) is not block.last_op:
        return None
    output_loops = _map_dims_to_loops(maps[-1], shape)
    if terminator is None or output_loops is None or not _is_bijective_map(maps[-1], shape):
        return None
    (element,) = terminator.operands
    if not isinstance(element, BlockArgument) or element.block is not block:
        return np.broadcast_to(as_array(tracer.get_value(element), element.type), shape)
    source = arrays[element.index]
    input_loops = _map_dims_to_loops(maps[element.index], source.shape)
    sizes = {None: 1, **dict(zip(output_loops, shape))}
    if input_loops is None or tuple(sizes[loop] for loop in input_loops) != source.shape:
        return None
    strides = dict(zip(input_loops, source.strides))
    return _create_strided_view(source, shape, [strides.get(loop, 0) for loop in output_loops])


def _create_strided_view(
    source: np.ndarray, shape: Sequence[int], strides: Sequence[int]
) -> np.ndarray:
    if buffer := get_buffer(source):
        return buffer.create_view(buffer.get_offset(source), shape, strides, source.dtype)
    return create_array_view(get_address(source), shape, strides, source.dtype, source)


def _choose_destination(
    tracer: Tracer,
    op: LinalgStructuredOperation,
    output_index: int,
    read_operands: dict[int, np.ndarray],
    maps: Sequence[AffineMap],
    initial: np.ndarray,
) -> np.ndarray:
    """Return the array for a result: its initial value or an input if reusable, else a new one."""
    if output_index in read_operands and tracer.can_update_in_place(
        read_operands[output_index], list(read_operands.values())
    ):
        return read_operands[output_index]
    if output_index not in read_operands:
        for index, array in read_operands.items():
            buffer = tracer.find_reusable_buffer(array, ())
            if (
                buffer is not None
                and index < len(op.inputs)
                and (buffer.shape, buffer.dtype) == (initial.shape, initial.dtype)
                and all(
                    other_index < len(op.inputs)
                    and maps[other_index] == maps[output_index]
                    and buffer.is_core(view)
                    for other_index, view in read_operands.items()
                    if get_buffer(view) is buffer
                )
            ):
                return buffer.reclaim_core()
    return tracer.allocate_buffer(
        initial.shape, initial.dtype, op.results[output_index - len(op.inputs)]
    ).get_core()


def _compile_structured_op(
    op: LinalgStructuredOperation, from_zero: bool, specs: list[ArraySpec]
) -> Kernel:
    try:
        return compile_op_kernel(op, specs, from_zero)
    except RunError:  # The reference implementation raises it again if the op is executed.
        raise UnsupportedKernelError from None


def _is_zero(array: np.ndarray) -> bool:
    varies = any(stride for stride, size in zip(array.strides, array.shape) if size > 1)
    return not (get_buffer(array) or varies or any(array.flat[:1].tobytes()))


def _bufferize_results(
    tracer: Tracer,
    op: LinalgStructuredOperation,
    arrays: list[np.ndarray],
    maps: Sequence[AffineMap],
) -> list[np.ndarray]:
    """
    Return a destination per result. Replace unread initial values in `arrays` by undefined ones.
    """
    output_indices = range(len(op.inputs), len(arrays))
    read_operands = dict(enumerate(arrays))
    for output_index in output_indices:
        is_unused = op.body.block.args[output_index].first_use is None
        if is_unused and _is_bijective_map(maps[output_index], arrays[output_index].shape):
            arrays[output_index] = create_undefined_array(
                arrays[output_index].shape, read_operands.pop(output_index).dtype
            )
    results: list[np.ndarray] = []
    for output_index in output_indices:
        results.append(
            _choose_destination(tracer, op, output_index, read_operands, maps, arrays[output_index])
        )
        tracer.update_reference_counts(results[-1], 1)
    tracer.update_reference_counts(tuple(results), -1)
    return results


def _find_row_axes(op: LinalgStructuredOperation, maps: Sequence[AffineMap]) -> list[int | None]:
    """Return the axis that loop 0 indexes in each operand, or [] if that loop cannot be tiled."""
    if not maps[0].num_dims or not all(map(is_linear_map, maps)):
        return []
    axes: list[int | None] = []
    for indexing_map in maps:
        steps = [coefficients[0] for _, coefficients in compute_linear_coefficients(indexing_map)]
        if [step for step in steps if step] not in ([], [1]):
            return []
        axes.append(steps.index(1) if 1 in steps else None)
    outer_loop = AffineDimExpr(0)
    if any(
        outer_loop not in indexing_map.results for indexing_map in maps[len(op.inputs) :]
    ) or any(isinstance(inner, IndexOp) and inner.dim.value.data == 0 for inner in op.body.walk()):
        return []
    return axes


def _has_unaliased_outputs(op: LinalgStructuredOperation, arrays: Sequence[object]) -> bool:
    """Return whether the memrefs that `op` writes provably alias no other entry of `arrays`."""
    buffers = list(map(get_buffer, arrays))
    outputs = buffers[len(op.inputs) : len(op.operands)]
    return all(isinstance(buffer, OwnedBuffer) and buffers.count(buffer) == 1 for buffer in outputs)


def trace_structured(
    tracer: Tracer, op: LinalgStructuredOperation, arguments: PythonValues
) -> Sequence[object]:
    executor, captured = tracer.executor, tracer.executor.get_captured_values(op)
    arrays = [as_array(argument, value.type) for argument, value in zip(arguments, op.operands)]
    maps = [attribute.data for attribute in op.get_indexing_maps()]
    input_count, operand_count = len(op.inputs), len(arrays)
    if is_tensor_linalg(op):
        if (view := _as_view(tracer, op, arrays, maps)) is not None:
            return (view,)
        results = destinations = _bufferize_results(tracer, op, arrays, maps)
    elif not op.results and _has_unaliased_outputs(op, [*arrays, *map(tracer.get_value, captured)]):
        results, destinations = [], arrays[input_count:]
    else:
        return tracer.trace_fallback(op, arguments)

    kernel_captures = get_captured_arguments(op) if captured else []
    static_inputs = [None] * operand_count + [
        None if value in kernel_captures else tracer.get_value(value) for value in captured
    ]
    dynamic_indices = [
        *range(operand_count),
        *(operand_count + captured.index(value) for value in kernel_captures),
    ]
    written_indices = range(operand_count, operand_count + len(destinations))

    def prepare_fallback(*bound_arrays: np.ndarray) -> Step:
        sources = (*bound_arrays[:operand_count], *bound_arrays[written_indices.stop :])
        return executor.prepare_interpreted_step(
            op,
            static_inputs,
            dynamic_indices,
            *bound_arrays[operand_count:][: len(results)],
            *sources,
        )

    from_zero = all(map(_is_zero, arrays[input_count:]))
    arrays += [
        *destinations,
        *(as_array(tracer.get_value(value), value.type) for value in kernel_captures),
    ]
    record = StepRecord(
        op,
        "compute",
        prepare_fallback,
        arrays,
        (),
        partial(_compile_structured_op, op, from_zero),
        written_indices,
    )
    if tracer.loop_depth and (axes := _find_row_axes(op, maps)):
        record.row_count = destinations[0].shape[axes[input_count] or 0]
        record.row_axes = [*axes, *axes[input_count:], *[None] * len(kernel_captures)]
    tracer.append_record(record)
    return results
