"""
Tracing of loops, branches and calls.

A loop body is traced once. Each loop-carried value has a buffer, and the body writes the next value
to a buffer of the same shape and padding. Instead of copying it back, the next iteration swaps the
buffers. This permutation repeats after a few iterations, which are called the phases of the loop.
"""

from collections.abc import Sequence
from functools import partial
from itertools import cycle
from typing import Any, cast

import numpy as np
from xdsl.dialects import cf, func, scf
from xdsl.dialects.builtin import MemRefType, i1
from xdsl.interpreter import PythonValues
from xdsl.ir import Block, Operation, SSAValue

from xdsl_shard.codegen import CACHE_LINE_BYTES
from xdsl_shard.codegen.target import get_target
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.dialects.patches.scf import (
    decode_loop_bounds,
    encode_loop_counter,
    is_unsigned_loop,
)
from xdsl_shard.errors import RunError
from xdsl_shard.jit import temporal_tiling
from xdsl_shard.jit.buffers import OwnedBuffer, SymbolicBuffer, get_buffer
from xdsl_shard.jit.replay import BufferRenaming, RecordedBody, StepRecord
from xdsl_shard.jit.trace_scalars import trace_scalar
from xdsl_shard.jit.tracer import Tracer, TraceRule
from xdsl_shard.jit.values import as_array, get_array_dtype
from xdsl_shard.runtime.recording import NotRecordable, Step

_MAX_PHASES = 12
_TILE_DEPTHS = range(8, 17)
"""The candidates for the number of iterations that temporal tiling runs in one pass."""


def _as_tensor_arrays(
    traced_values: Sequence[object], values: Sequence[SSAValue]
) -> list[np.ndarray]:
    """Convert `traced_values` to arrays. Raise `NotRecordable` for a memref or an opaque type."""
    if any(isinstance(value.type, MemRefType) for value in values):
        raise NotRecordable  # A memref cannot move to another buffer.
    for value in values:
        get_array_dtype(value.type)
    return [as_array(traced, value.type) for traced, value in zip(traced_values, values)]


def _align_rows(tracer: Tracer, array: np.ndarray, site: SSAValue) -> None:
    """Increase the padding reserved for `site` so that each long row starts on a cache line."""
    if (padding := tracer.reserved_padding.get(site)) and any(padding[-1]):
        line_length = CACHE_LINE_BYTES // array.itemsize
        size = array.shape[-1]
        (low, high) = padding[-1]
        if size >= 8 * line_length:
            tracer.reserved_padding[site] = (
                *padding[:-1],
                (low + -low % line_length, high + -(size + high) % line_length),
            )


def _initialize_carried_buffers(
    tracer: Tracer, initial_values: PythonValues, sites: Sequence[SSAValue]
) -> list[OwnedBuffer]:
    """Return one buffer per loop-carried value, filled from `initial_values`."""
    carried: list[OwnedBuffer] = []
    for array, site in zip(_as_tensor_arrays(initial_values, sites), sites):
        _align_rows(tracer, array, site)
        buffer = tracer.allocate_buffer(array.shape, array.dtype, site)
        if (reusable := tracer.find_reusable_buffer(array, initial_values)) and reusable.is_core(
            array
        ):
            tracer.request_padding(reusable.site, buffer.padding)
            tracer.request_padding(site, reusable.padding)
            if reusable.padding == buffer.padding:
                buffer, reusable.site = reusable, site
                reusable.reclaim_core()
        if buffer is not reusable:
            tracer.copy(array, buffer.get_core())
        carried.append(buffer)
    return carried


def _compute_phases(
    tracer: Tracer,
    carried: Sequence[OwnedBuffer],
    yielded: Sequence[np.ndarray],
    live_buffers: list[OwnedBuffer],
) -> list[BufferRenaming]:
    """Store `yielded` in buffers that match `carried`, and return the renaming of each phase."""
    successors: dict[SymbolicBuffer, SymbolicBuffer] = {}
    for old, array in zip(carried, yielded):
        if array.shape != old.shape:
            raise NotRecordable
        new = tracer.find_reusable_buffer(array, ())
        if new is not None and new.is_core(array) and new not in successors.values():
            tracer.request_padding(new.site, old.padding)
            tracer.request_padding(old.site, new.padding)
        else:
            new = None
        if new is None or new.padding != old.padding:
            new = tracer.allocate_buffer(old.shape, old.dtype, old.site, old.padding)
            tracer.copy(array, new.get_core())
        successors[old] = new
        live_buffers += (old, new)
    for first in [buffer for buffer in carried if buffer not in successors.values()]:
        last = first
        while last in successors:
            last = successors[last]
        successors[last] = first
    phases: list[BufferRenaming] = [{buffer: buffer for buffer in successors}]
    while (next_phase := {a: successors[b] for a, b in phases[-1].items()}) != phases[0]:
        phases.append(next_phase)
        if len(phases) > _MAX_PHASES:
            raise NotRecordable
    return phases


def _copy_to_results(
    tracer: Tracer, arrays: Sequence[np.ndarray], results: Sequence[np.ndarray] | None = None
) -> Sequence[np.ndarray]:
    """
    Copy `arrays` to `results`, which all exits of an op share. Allocate `results` if it is None.
    """
    if results is None:
        results = [tracer.empty(array.shape, array.dtype) for array in arrays]
    for array, result in zip(arrays, results):
        if array.shape != result.shape:
            raise NotRecordable
        tracer.copy(array, result)
    return results


def _run_steps(steps: Sequence[Step]) -> None:
    for step in steps:
        step()


def _prepare_for(op: scf.ForOp, tile_depth: int, *arguments: Any) -> Step:
    tiled, *bodies, lower, upper, stride, index = arguments
    phases, exits = bodies[::2], bodies[1::2]
    uses_index = op.body.block.args[0].first_use is not None
    is_unsigned = is_unsigned_loop(op)

    def run() -> None:
        iterations = _get_iteration_range(op, lower, upper, stride)
        while tiled and len(iterations) >= tile_depth:
            _run_steps(tiled)
            iterations = iterations[tile_depth:]
        for counter, steps in zip(iterations, cycle(phases)):
            if uses_index:
                index[()] = encode_loop_counter(op, counter) if is_unsigned else counter
            for step in steps:
                step()
        _run_steps(exits[len(iterations) % len(exits)])

    return run


def _choose_tile_depth(trip_count: int | None, phase_count: int) -> int:
    """Return the multiple of `phase_count` that leaves the smallest remainder of `trip_count`."""
    choices = [n for n in _TILE_DEPTHS if n % phase_count == 0]
    return min(choices, key=lambda n: (trip_count or 0) % n)


def _try_temporal_tiling(
    tracer: Tracer,
    body: Sequence[StepRecord],
    iterations: Sequence[BufferRenaming],
    live_buffers: list[OwnedBuffer],
) -> list[StepRecord]:
    """
    Return tiled records for `iterations` if the loop's data exceeds the cache, else no records.
    """
    carried_bytes = sum(buffer.size for buffer in set(live_buffers))
    if (
        not tracer.executor.tile
        or tracer.needs_retrace
        or carried_bytes < get_target().tiling_min_carried_bytes
    ):
        return []
    used = dict.fromkeys(get_buffer(array) for record in body for array in record.arrays)
    start_time = min((record.time for record in body), default=0)
    temporaries = [
        b
        for b in used
        if isinstance(b, OwnedBuffer) and b.first_use_time >= start_time and b not in live_buffers
    ]
    if (
        get_target().thread_count > get_target().tiling_max_thread_count
        or sum(buffer.size for buffer in temporaries) > carried_bytes
    ):
        return []
    if tiled := temporal_tiling.tile_iterations(body, iterations):
        live_buffers += temporaries
    return tiled


def _get_iteration_range(op: scf.ForOp, *bounds: np.ndarray) -> range:
    lower, upper, stride = decode_loop_bounds(op, bounds)
    if stride <= 0:
        raise RunError(f"{describe_op(op)}: the step is {stride}, but must be positive")
    return range(lower, upper, stride)


def _trace_for(tracer: Tracer, op: scf.ForOp, arguments: PythonValues) -> Sequence[object]:
    block, bounds = op.body.block, _as_tensor_arrays(arguments[:3], op.operands[:3])
    trip_count = None if any(map(get_buffer, bounds)) else len(_get_iteration_range(op, *bounds))
    if trip_count == 0:
        return arguments[3:]
    if trip_count == 1:
        return tracer.trace_block(block, (arguments[0], *arguments[3:]))
    carried = _initialize_carried_buffers(tracer, arguments[3:], block.args[1:])
    index = tracer.allocate_buffer((), bounds[0].dtype, None)
    with tracer.enter_loop() as live_buffers, tracer.collect_records() as body:
        index.reference_count += 1
        live_buffers.append(index)
        yielded = tracer.trace_block(block, [buffer.get_core() for buffer in (index, *carried)])
        phases = _compute_phases(
            tracer, carried, _as_tensor_arrays(yielded, op.results), live_buffers
        )
        tile_depth, tiled = _choose_tile_depth(trip_count, len(phases)), []
        if block.args[0].first_use is None and (trip_count is None or trip_count >= tile_depth):
            tiled = _try_temporal_tiling(
                tracer, body, phases * (tile_depth // len(phases)), live_buffers
            )
    with tracer.collect_records() as exit_records:
        last_phase = phases[(trip_count or 0) % len(phases)]
        results = [cast(OwnedBuffer, last_phase[buffer]).reclaim_core() for buffer in carried]
        if trip_count is None and len(phases) > 1:
            results = _copy_to_results(tracer, results)
    bodies = [RecordedBody(records, phase) for phase in phases for records in (body, exit_records)]
    prepare = partial(_prepare_for, op, tile_depth)
    tracer.append_record(
        StepRecord(
            op, "loop", prepare, [*bounds, index.get_core()], [RecordedBody(tiled, {}), *bodies]
        )
    )
    for buffer in live_buffers:
        tracer.mark_used(buffer)
    return results


def _prepare_while(*arguments: Any) -> Step:
    *bodies, condition = arguments
    phases = list(zip(bodies[::3], bodies[1::3], bodies[2::3]))

    def run() -> None:
        for before, exit_steps, after in cycle(phases):
            _run_steps(before)
            if not condition:
                return _run_steps(exit_steps)
            _run_steps(after)

    return run


def _trace_while(tracer: Tracer, op: scf.WhileOp, arguments: PythonValues) -> Sequence[object]:
    before_block: Block = op.before_region.block
    carried = _initialize_carried_buffers(tracer, arguments, before_block.args)
    condition = tracer.allocate_buffer((), np.dtype(np.bool_), None)
    with tracer.enter_loop() as live_buffers:
        live_buffers.append(condition)
        with tracer.collect_records() as before:
            flag, *forwarded = tracer.trace_block(
                before_block, [buffer.get_core() for buffer in carried]
            )
            tracer.copy(as_array(flag, i1), condition.get_core())
        with tracer.collect_records() as exit_records:
            results = _copy_to_results(tracer, _as_tensor_arrays(forwarded, op.results))
        with tracer.collect_records() as after:
            yielded = tracer.trace_block(op.after_region.block, forwarded)
            phases = _compute_phases(
                tracer, carried, _as_tensor_arrays(yielded, before_block.args), live_buffers
            )
    bodies = [
        RecordedBody(records, phase)
        for phase in phases
        for records in (before, exit_records, after)
    ]
    tracer.append_record(StepRecord(op, "loop", _prepare_while, [condition.get_core()], bodies))
    return results


def _prepare_if(
    then_steps: Sequence[Step], else_steps: Sequence[Step], condition: np.ndarray
) -> Step:
    return lambda: _run_steps(then_steps if condition else else_steps)


def _trace_if(tracer: Tracer, op: scf.IfOp, arguments: PythonValues) -> Sequence[object]:
    (condition,) = arguments
    if not get_buffer(condition):
        region = op.true_region if condition else op.false_region
        return tracer.trace_block(region.block, ()) if region.blocks else ()
    results = None
    bodies: list[RecordedBody] = []
    for region in op.regions:
        with tracer.collect_records() as records:
            yielded = tracer.trace_block(region.block, ()) if region.blocks else ()
            results = _copy_to_results(tracer, _as_tensor_arrays(yielded, op.results), results)
        bodies.append(RecordedBody(records, {}))
    tracer.append_record(StepRecord(op, "branch", _prepare_if, [condition], bodies))
    return results or ()


def _trace_call(tracer: Tracer, op: func.CallOp, arguments: PythonValues) -> Sequence[object]:
    callee = tracer.executor.get_op_for_symbol(op.callee)
    if not callee.regions[0].blocks:
        return tracer.trace_fallback(op, arguments)
    is_recursive = any(map(callee.is_ancestor, (op, *tracer.call_stack)))
    if is_recursive or len(callee.regions[0].blocks) > 1:
        raise NotRecordable
    tracer.call_stack.append(op)
    results = tracer.trace_block(callee.regions[0].block, arguments)
    tracer.call_stack.pop()
    return results


def _trace_assert(tracer: Tracer, op: cf.AssertOp, arguments: PythonValues) -> Sequence[object]:
    is_statically_true = not get_buffer(arguments[0]) and arguments[0]
    return () if is_statically_true else trace_scalar(tracer, op, arguments)


TRACE_RULES: dict[type[Operation], TraceRule] = {
    cf.AssertOp: _trace_assert,
    scf.ForOp: _trace_for,
    scf.WhileOp: _trace_while,
    scf.IfOp: _trace_if,
    func.CallOp: _trace_call,
}
