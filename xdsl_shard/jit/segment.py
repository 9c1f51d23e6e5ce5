"""Trace segments: maximal sequences of ops that can be recorded before any of them runs."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.ir import Operation, SSAValue

from xdsl_shard.analysis.liveness import OpLiveness
from xdsl_shard.errors import InputError, RunError
from xdsl_shard.jit import trace_control, trace_tensor
from xdsl_shard.jit.buffers import OwnedBuffer, PaddingWidths, SymbolicBuffer, get_buffer
from xdsl_shard.jit.interpreter import TracingInterpreter
from xdsl_shard.jit.replay import Replay
from xdsl_shard.jit.trace_linalg import trace_structured
from xdsl_shard.jit.trace_scalars import is_scalar_op, trace_scalar
from xdsl_shard.jit.tracer import Tracer, TraceRule, find_placeholders
from xdsl_shard.jit.values import as_array, from_array, is_scalar_type
from xdsl_shard.runtime.recording import NotRecordable

_TRACE_RULES = trace_tensor.TRACE_RULES | trace_control.TRACE_RULES

_MAX_TRACE_ATTEMPTS = 6


def compute_input_signature(arrays: Sequence[np.ndarray]) -> list[Hashable]:
    """
    Return the shape, strides and dtype of each array, which is all that a recording depends on.
    """
    return [(array.shape, array.strides, array.dtype) for array in arrays]


@dataclass
class TraceSegment:
    op_count: int
    """The number of ops in the segment. If it is 0, the next op must be interpreted."""
    inputs: list[SSAValue]
    signature: list[Hashable]
    replay: Replay
    outputs: list[tuple[SSAValue, object]]
    """The values that later ops use, each with its traced value."""
    dead_values: list[SSAValue]
    """The values defined before the segment whose last use is in it."""

    def __post_init__(self) -> None:
        self._has_only_array_outputs = all(
            get_buffer(t) and not is_scalar_type(v.type) for v, t in self.outputs
        )

    def run(self, inputs: Sequence[np.ndarray]) -> Sequence[object]:
        """Replay the segment on `inputs` and return the run-time values of `outputs`."""
        if self._has_only_array_outputs:
            return self.replay.run(inputs)
        arrays = iter(self.replay.run(inputs))
        return [_substitute_placeholders(traced, value, arrays) for value, traced in self.outputs]


def _substitute_placeholders(
    traced: object, value: SSAValue | None, arrays: Iterator[np.ndarray]
) -> object:
    """Return `traced` with each placeholder replaced by the next of `arrays`."""
    if isinstance(traced, tuple) and find_placeholders(traced):
        return getattr(traced, "_make", tuple)(
            _substitute_placeholders(element, None, arrays) for element in traced
        )
    if not get_buffer(traced):
        return traced
    array = next(arrays)
    return from_array(array, value.type) if value and is_scalar_type(value.type) else array


def _trace_return(tracer: Tracer, entry: OpLiveness) -> list[tuple[SSAValue, object]]:
    """Return the entry function's results as contiguous arrays that alias nothing else."""
    tracer.op = entry.op
    results: list[tuple[SSAValue, object]] = []
    returned_buffers: set[SymbolicBuffer | None] = set()
    for value in entry.op.operands:
        array = as_array(tracer.get_value(value), value.type)
        buffer = get_buffer(array)
        covers_buffer = isinstance(buffer, OwnedBuffer) and buffer.size == array.nbytes
        if not covers_buffer or not array.flags.c_contiguous or buffer in returned_buffers:
            array = tracer.clone_array(array)
        returned_buffers.add(get_buffer(array))
        results.append((value, array))
    return results


def _find_trace_rule(traces_control_flow: bool, op: Operation) -> TraceRule | None:
    if isinstance(op, LinalgStructuredOperation):
        return trace_structured
    if not traces_control_flow and type(op) in trace_control.TRACE_RULES:
        raise NotRecordable
    return _TRACE_RULES.get(type(op)) or (trace_scalar if is_scalar_op(op) else None)


def record_segment(
    executor: TracingInterpreter, block: Sequence[OpLiveness], start: int
) -> TraceSegment:
    """
    Record the ops of `block` from index `start` up to the first graph break.

    An op that raises an error during tracing is also a graph break.
    """
    reserved_padding: dict[Hashable, PaddingWidths] = {}
    attempt_count, stop = 0, len(block) if executor.replay else start + 1
    while True:
        tracer = Tracer(executor, partial(_find_trace_rule, executor.replay), reserved_padding)
        op_count = 0
        outputs = None
        try:
            for entry in map(block.__getitem__, range(start, stop)):
                if entry.op.next_op is not None:
                    tracer.trace_op(entry)
                elif entry.op.parent_op() is executor.entry:
                    outputs = _trace_return(tracer, entry)
                else:
                    break
                op_count += 1
        except NotRecordable, InputError, RunError:
            stop = start + op_count
            continue
        attempt_count += 1
        if not tracer.needs_retrace or attempt_count == _MAX_TRACE_ATTEMPTS:
            break
    if outputs is None:
        outputs = [item for item in tracer.values.items() if item[0] not in tracer.inputs]
    arrays = [array for _, traced in outputs for array in find_placeholders(traced)]
    entries = block[start : start + op_count]
    defined = {result for entry in entries for result in entry.op.results}
    return TraceSegment(
        op_count,
        list(tracer.inputs),
        compute_input_signature(executor.get_arrays(list(tracer.inputs))),
        Replay(tracer.records, tracer.buffers, list(tracer.inputs.values()), arrays, executor.pool),
        outputs,
        [v for e in entries for v in (*e.consumed, *e.dead_after) if v not in defined],
    )
