"""
Trace ops on placeholders to record their run-time steps and the buffers that those use.

During tracing, a value is either static, like index arithmetic and constants, or a placeholder. A
data-dependent scalar is a placeholder of rank 0.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from xdsl.dialects.builtin import (
    IndexType,
    MemRefType,
)
from xdsl.interpreter import PythonValues
from xdsl.ir import Block, Operation, SSAValue

from xdsl_shard.analysis.effects import is_pure
from xdsl_shard.analysis.liveness import OpLiveness
from xdsl_shard.codegen import ArraySpec, Kernel, compile_copy_kernel, compile_fold_kernel
from xdsl_shard.dialects.element_types import get_element_type, get_static_shape
from xdsl_shard.dialects.shard.halo import IN_PADDING_ATTR
from xdsl_shard.jit.buffers import (
    InputBuffer,
    OwnedBuffer,
    PaddingWidths,
    SymbolicBuffer,
    get_buffer,
)
from xdsl_shard.jit.interpreter import TracingInterpreter
from xdsl_shard.jit.replay import StepRecord
from xdsl_shard.jit.values import as_array, get_array_dtype, is_scalar_type
from xdsl_shard.runtime.accumulation import MAX_SEQUENTIAL_OPERANDS
from xdsl_shard.runtime.recording import NotRecordable, Recorder, Step, StepFactory

TraceRule = Callable[["Tracer", Any, PythonValues], Sequence[object]]
"""Traces one op type: maps the tracer, the op and its operand values to its result values."""


def find_placeholders(value: object) -> list[np.ndarray]:
    """Return the placeholder arrays in `value`, which may be a nested tuple."""
    if isinstance(value, tuple):
        return [array for element in value for array in find_placeholders(element)]
    return [value] if isinstance(value, np.ndarray) and get_buffer(value) else []


def create_undefined_array(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Return a zero-stride array that takes no memory, for uses that only read its shape."""
    return np.ndarray(shape, dtype, bytes(dtype.itemsize), 0, (0,) * len(shape))


def _get_zero_padding(rank: int) -> PaddingWidths:
    return ((0, 0),) * rank


def _compute_max_padding(a: PaddingWidths, b: PaddingWidths) -> PaddingWidths:
    return tuple((max(x[0], y[0]), max(x[1], y[1])) for x, y in zip(a, b))


class Tracer(Recorder):
    """
    Holds the state of one attempt at tracing a segment.

    A pad that has to copy its operand requests reserved padding from the operand's allocation site.
    The request takes effect in the next attempt, which receives the same `reserved_padding`.
    """

    def __init__(
        self,
        executor: TracingInterpreter,
        find_rule: Callable[[Operation], TraceRule | None],
        reserved_padding: dict[Hashable, PaddingWidths],
    ) -> None:
        self._find_rule = find_rule
        self.executor = executor
        self.reserved_padding = reserved_padding
        self.needs_retrace = False
        self.values: dict[SSAValue, Any] = {}
        self.inputs: dict[SSAValue, InputBuffer] = {}
        self.buffers: list[OwnedBuffer] = []
        self.records: list[StepRecord] = []
        self.op: Operation = executor.module
        self.call_stack: list[Operation] = []
        self.loop_depth = 0
        self._operands: PythonValues = ()
        self._used_buffers: list[SymbolicBuffer] = []
        self._time = 0

    def get_value(self, value: SSAValue) -> Any:
        """
        Return the traced `value`. One defined before the segment is a constant or becomes an input.
        """
        if value in self.values:
            return self.values[value]
        if value in self.executor.constants:
            return self.executor.constants[value]
        get_array_dtype(value.type)
        array = as_array(self.executor.get_values([value])[0], value.type)
        buffer = self.inputs[value] = InputBuffer(array)
        self.values[value] = buffer.create_view(
            buffer.origin_offset, array.shape, array.strides, array.dtype
        )
        return self.values[value]

    def define_values(self, values: Sequence[SSAValue], traced_values: Sequence[object]) -> None:
        self.values.update(zip(values, traced_values, strict=True))
        for traced in traced_values:
            self.update_reference_counts(traced, 1)

    def _release_values(self, values: Sequence[SSAValue]) -> None:
        for value in values:
            self.update_reference_counts(self.values.pop(value, None), -1)

    def update_reference_counts(self, traced: object, delta: int) -> None:
        """Add `delta` to the reference count of each buffer that `traced` holds a view of."""
        for element in traced if isinstance(traced, tuple) else ():
            self.update_reference_counts(element, delta)
        if buffer := get_buffer(traced):
            buffer.reference_count += delta

    def trace_block(self, block: Block, arguments: Sequence[object]) -> PythonValues:
        """Trace `block` on `arguments` and return the values of its terminator's operands."""
        outer_op = self.op
        self.define_values(block.args, arguments)
        self._release_values([argument for argument in block.args if argument.first_use is None])
        *entries, terminator = self.executor.get_lifetimes(block)
        for entry in entries:
            self.trace_op(entry)
        results = tuple(map(self.get_value, terminator.op.operands))
        self._release_values(terminator.consumed)
        self.op = outer_op
        return results

    def trace_op(self, entry: OpLiveness) -> None:
        op, constants = entry.op, self.executor.constants
        if op.results and op.results[0] in constants:
            return
        self.op = op
        arguments = self._operands = tuple(map(self.get_value, op.operands))
        self._release_values(entry.consumed)
        start_time = self._time
        if (rule := self._find_rule(op)) and not self._is_static_index_op(entry, arguments):
            results = tuple(rule(self, op, arguments))
        else:
            results = self.trace_fallback(op, arguments)
        if (
            start_time == self._time
            and all(value in constants for value in (*op.operands, *entry.captured))
            and not find_placeholders(results)
        ):
            constants.update(zip(op.results, results))
        else:
            self.define_values(op.results, results)
        self._release_values(entry.dead_after)

    def _is_static_index_op(self, entry: OpLiveness, arguments: PythonValues) -> bool:
        """
        Return whether the op computes indices from static values. Later shapes may depend on them.
        """
        return (
            all(isinstance(get_element_type(r.type), IndexType) for r in entry.op.results)
            and bool(arguments)
            and not find_placeholders((arguments, *map(self.get_value, entry.captured)))
            and is_pure(entry.op)
        )

    def trace_fallback(self, op: Operation, arguments: PythonValues) -> PythonValues:
        """Trace an op that has no `TraceRule` through its interpreter implementation."""
        captured = tuple(map(self.get_value, self.executor.get_captured_values(op)))
        if self.executor.is_recordable(op) and not any(
            get_buffer(argument) and is_scalar_type(value.type)
            for value, argument in zip(op.operands, arguments)
        ):
            return self.executor.evaluate_op(op, arguments, captured, self)
        if not find_placeholders((arguments, captured)) and is_pure(op):
            return self.executor.evaluate_op(op, arguments, captured)
        shapes = [get_static_shape(result.type) for result in op.results]
        if any(None in shape for shape in shapes):
            raise NotRecordable
        return self.record_interpreted_op(op, arguments, shapes)  # pyright: ignore[reportArgumentType]

    def record_interpreted_op(
        self, op: Operation, arguments: PythonValues, shapes: Sequence[Sequence[int]]
    ) -> PythonValues:
        """Record a step that interprets `op` and copies its results into new arrays of `shapes`."""
        if any(isinstance(result.type, MemRefType) for result in op.results):
            raise NotRecordable  # A copy would break the memref's aliasing.
        results = [self.empty(s, get_array_dtype(r.type)) for r, s in zip(op.results, shapes)]
        inputs = (*arguments, *map(self.get_value, self.executor.get_captured_values(op)))
        if any(isinstance(traced, tuple) and find_placeholders(traced) for traced in inputs):
            raise NotRecordable
        dynamic_indices = [index for index, traced in enumerate(inputs) if get_buffer(traced)]
        static_inputs = [None if get_buffer(traced) else traced for traced in inputs]
        arrays = [*results, *(inputs[index] for index in dynamic_indices)]
        prepare = partial(
            self.executor.prepare_interpreted_step, op, static_inputs, dynamic_indices
        )
        self.append_record(StepRecord(op, "interpret", prepare, arrays))
        return tuple(results)

    def append_record(self, record: StepRecord) -> None:
        self._time += 1
        record.time = self._time
        self.records.append(record)
        for array in record.arrays:
            if buffer := get_buffer(array):
                self.mark_used(buffer)

    def mark_used(self, buffer: SymbolicBuffer) -> None:
        """Extend the live range of `buffer` to the current time."""
        if buffer.first_use_time < 0:
            buffer.first_use_time = self._time
        buffer.last_use_time = self._time
        self._used_buffers.append(buffer)

    @contextmanager
    def collect_records(self) -> Iterator[list[StepRecord]]:
        """Collect records in a separate list, for the body of a loop or a branch."""
        outer_records, self.records = self.records, []
        yield self.records
        self.records = outer_records

    @contextmanager
    def enter_loop(self) -> Iterator[list[OwnedBuffer]]:
        """
        Enter a loop body. On exit, extend live ranges over the entire loop.

        This applies to the buffers that the body reads from before the loop, and to those that the
        caller appends to the yielded list.
        """
        start_time, first_use_index = self._time, len(self._used_buffers)
        live_buffers: list[OwnedBuffer] = []
        self.loop_depth += 1
        yield live_buffers
        self.loop_depth -= 1
        for buffer in live_buffers:
            buffer.first_use_time = (
                start_time if buffer.first_use_time < 0 else min(buffer.first_use_time, start_time)
            )
        for buffer in dict.fromkeys((*self._used_buffers[first_use_index:], *live_buffers)):
            if buffer.first_use_time <= start_time:
                self.mark_used(buffer)

    def allocate_buffer(
        self,
        shape: Sequence[int],
        dtype: np.dtype,
        site: Hashable | None,
        padding: PaddingWidths = (),
    ) -> OwnedBuffer:
        """Allocate a buffer with `padding`, which defaults to the padding reserved for `site`."""
        padding = padding or self.reserved_padding.get(site) or _get_zero_padding(len(shape))
        self.buffers.append(OwnedBuffer(shape, np.dtype(dtype), padding, site))
        return self.buffers[-1]

    def request_padding(self, site: Hashable | None, widths: PaddingWidths) -> None:
        """Request `widths` of padding for the buffers that `site` allocates."""
        reserved = self.reserved_padding.get(site) or _get_zero_padding(len(widths))
        if site is not None and (merged := _compute_max_padding(reserved, widths)) != reserved:
            self.reserved_padding[site] = merged
            self.needs_retrace = True

    def find_reusable_buffer(
        self, array: np.ndarray, operands: Sequence[object]
    ) -> OwnedBuffer | None:
        """
        Return the buffer of `array` if no live value and no other of `operands` is a view of it.
        """
        buffer = get_buffer(array)
        if not isinstance(buffer, OwnedBuffer) or buffer.reference_count:
            return None
        return buffer if sum(get_buffer(other) is buffer for other in operands) <= 1 else None

    def can_update_in_place(self, array: np.ndarray, operands: Sequence[object]) -> bool:
        is_broadcast = any(
            size > 1 and not stride for size, stride in zip(array.shape, array.strides)
        )
        return not is_broadcast and self.find_reusable_buffer(array, operands) is not None

    def empty(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        return self.allocate_buffer(shape, dtype, None).get_core()

    def step(
        self, prepare: StepFactory, *arrays: np.ndarray, accessed_views: Sequence[np.ndarray] = ()
    ) -> None:
        self.append_record(
            StepRecord(self.op, "step", prepare, arrays, accessed_views=accessed_views)
        )

    def try_kernel(
        self, compile_kernel: Callable[[], Kernel], fallback: Step, *arrays: np.ndarray
    ) -> None:
        record = StepRecord(
            self.op, "attempt", lambda *_: fallback, arrays, (), lambda _: compile_kernel()
        )
        record.on_failure = fallback
        self.append_record(record)

    def combine_arrays(
        self, op_name: str | None, function: Callable[..., object], *arrays: np.ndarray
    ) -> None:
        def prepare(*bound_arrays: np.ndarray) -> Step:
            return partial(
                Recorder().combine_arrays, op_name, function, *bound_arrays[: len(arrays)]
            )

        is_sequential = len(arrays) - 1 <= MAX_SEQUENTIAL_OPERANDS
        compile_kernel = (
            partial(compile_fold_kernel, op_name) if op_name and is_sequential else None
        )
        written_indices = (len(arrays),)
        self.append_record(
            StepRecord(
                self.op,
                "combine",
                prepare,
                (*arrays, arrays[-1]),
                (),
                compile_kernel,
                written_indices,
            )
        )

    def copy(self, source: np.ndarray, destination: np.ndarray, in_order: bool = False) -> None:
        if source.dtype != destination.dtype:
            self.step(_prepare_copy, source, destination)
        elif destination.size:
            label = "copy" if any(source.strides) else "fill"
            arrays = (np.broadcast_to(source, destination.shape), destination)
            record = StepRecord(self.op, label, _prepare_copy, arrays, (), _compile_copy, (1,))
            if destination.ndim and not in_order:
                record.row_count, record.row_axes = len(destination), (0, 0)
            self.append_record(record)

    def require_static(self, array: np.ndarray) -> np.ndarray:
        if get_buffer(array):
            raise NotRecordable
        return array

    def make_writable(self, array: np.ndarray) -> np.ndarray:
        in_padding = IN_PADDING_ATTR in self.op.attributes and isinstance(
            get_buffer(array), OwnedBuffer
        )
        if in_padding or self.can_update_in_place(array, find_placeholders(self._operands)):
            return array
        result = self.allocate_buffer(array.shape, array.dtype, self.op).get_core()
        self.copy(array, result)
        return result

    def pad_in_place(
        self, array: np.ndarray, widths: PaddingWidths, may_request: bool = True
    ) -> np.ndarray:
        if not any(map(any, widths)):
            return array
        buffer = get_buffer(array)
        if (
            isinstance(buffer, OwnedBuffer)
            and (current := buffer.compute_padding_widths(array)) is not None
        ):
            required = tuple((a + low, b + high) for (a, b), (low, high) in zip(current, widths))
            is_reusable = self.find_reusable_buffer(array, self._operands) is not None
            sides = zip(*(chain(*padding) for padding in (widths, current, buffer.used_padding)))
            is_disjoint = all(edge >= used_width for width, edge, used_width in sides if width)
            if is_reusable or is_disjoint:
                if _compute_max_padding(buffer.padding, required) == buffer.padding:
                    in_use = _get_zero_padding(array.ndim) if is_reusable else buffer.used_padding
                    buffer.used_padding = _compute_max_padding(required, in_use)
                    return buffer.get_padded_view(required)
                if may_request and (is_disjoint or min(map(min, current)) >= 0):
                    self.request_padding(
                        buffer.site, buffer.align_padding(required) if self.loop_depth else required
                    )
        shape = [low + size + high for size, (low, high) in zip(array.shape, widths)]
        result = self.allocate_buffer(shape, array.dtype, self.op)
        self.copy(array, result.get_padded_view(tuple((-low, -high) for low, high in widths)))
        return result.get_core()


def _prepare_copy(source: np.ndarray, destination: np.ndarray) -> Step:
    return partial(np.copyto, destination, source)


def _compile_copy(specs: Sequence[ArraySpec]) -> Kernel:
    return compile_copy_kernel(*specs)
