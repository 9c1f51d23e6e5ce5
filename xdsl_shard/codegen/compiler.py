"""Select the code generator for an op and its array specs, and cache the compiled kernels."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.ir.affine import AffineMap

from xdsl_shard.codegen.accumulation import widen_accumulator
from xdsl_shard.codegen.array_spec import ArraySpec, UnsupportedKernelError
from xdsl_shard.codegen.body import BodyFlattener, ScalarBody, ScalarInstruction
from xdsl_shard.codegen.contraction import Contraction, match_contraction_factors
from xdsl_shard.codegen.emitter import LlvmEmitter
from xdsl_shard.codegen.iteration_space import (
    IterationSpace,
    ShapeMismatchError,
    StridedLoop,
    build_iteration_space,
    compute_linear_coefficients,
    count_iterations,
    is_linear_map,
)
from xdsl_shard.codegen.kernel import Kernel
from xdsl_shard.codegen.loop_nest import LoopNestEmitter, build_copy_schedule
from xdsl_shard.codegen.memory import get_register_type
from xdsl_shard.codegen.schedule import LoopSchedule
from xdsl_shard.codegen.target import Target, get_target
from xdsl_shard.codegen.threads import choose_thread_count, link_stages
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.errors import RunError

_KERNEL_CACHE_SIZE = 4096
"""Unused kernels beyond this count are freed, because a process has limited memory mappings."""


def compile_op_kernel(
    op: LinalgStructuredOperation, specs: Sequence[ArraySpec], zero_initial: bool = False
) -> Kernel:
    """
    Return the kernel for `op`. `specs` describes its inputs, its outs, one destination per out, and
    then `get_captured_arguments(op)`. `zero_initial` guarantees that the outs contain zeros.

    An out is read only if the body reads it, or if the op leaves some of its elements unwritten. A
    destination may alias its out. In an elementwise op it may also alias an input with the same map
    and strides.
    """
    flattener = BodyFlattener(op)
    if len(specs) != (expected_count := len(flattener.array_indices) + len(op.outputs)):
        raise ValueError(f"{describe_op(op)}: got {len(specs)} arrays, expected {expected_count}")
    try:
        return _compile_cached_body(
            flattener.body, flattener.maps, tuple(specs), zero_initial, get_target()
        )
    except ShapeMismatchError as mismatch:
        raise RunError(f"{describe_op(op)}: {mismatch}") from None


def compile_copy_kernel(source: ArraySpec, destination: ArraySpec) -> Kernel:
    """
    Return a kernel that copies between non-overlapping arrays, and broadcasts `source` as NumPy
    does.
    """
    return _compile_cached_copy(source, destination, get_target())


def compile_fold_kernel(op_name: str, specs: Sequence[ArraySpec]) -> Kernel:
    """
    Return a kernel that folds arrays of equal shape and type with the binary `arith` op `op_name`.
    `specs` describes two or more inputs, an out and its destination. f16 and bf16 accumulate in
    f32.
    """
    element_type, identity = specs[0].element_type, AffineMap.identity(len(specs[0].shape))
    instructions = [ScalarInstruction("read", element_type, immediate=0)]
    for array_index in range(1, len(specs) - 2):
        operands = len(instructions) - 1, len(instructions)
        instructions += (
            ScalarInstruction("read", element_type, immediate=array_index),
            ScalarInstruction(op_name, get_register_type(element_type), operands),
        )
    if get_register_type(element_type) != element_type:
        instructions.append(
            ScalarInstruction("arith.truncf", element_type, (len(instructions) - 1,))
        )
    body = ScalarBody(tuple(instructions), (len(instructions) - 1,))
    return _compile_cached_body(
        body, (identity,) * (len(specs) - 1), tuple(specs), False, get_target()
    )


class _KernelBuilder:
    """Collects the stages of a kernel. Consecutive single-threaded stages share a function."""

    def __init__(self, specs: Sequence[ArraySpec], work: int, max_thread_count: int):
        self.specs, self.max_thread_count = specs, max_thread_count
        self.optimize = work > get_target().max_unoptimized_work
        self.stages: list[LlvmEmitter] = []
        self.scratch_bytes = 0

    def _create_nest_emitter(self, schedule: LoopSchedule) -> LoopNestEmitter:
        thread_count = (
            choose_thread_count(schedule.work, self.max_thread_count)
            if schedule.parallel_loops
            else 1
        )
        if not self.stages or thread_count > 1 or self.stages[-1].thread_count > 1:
            self.stages.append(LlvmEmitter(thread_count))
        return LoopNestEmitter(self.stages[-1], schedule, vectorize=self.optimize, parallelize=True)

    def add_nest(self, schedule: LoopSchedule) -> None:
        nest = self._create_nest_emitter(schedule)
        nest.emit_nest(
            {
                array_index: nest.emitter.load_argument(array_index)
                for array_index in schedule.array_indices
            }
        )
        self.scratch_bytes = nest.scratch_bytes

    def add_strided_copy(self, space: IterationSpace, source: int, destination: int) -> None:
        """Add a bitwise copy as integers, which supports any dtype and preserves NaN payloads."""
        array_indices, itemsize = (source, destination), self.specs[source].dtype.itemsize
        word_dtype = np.dtype(f"i{min(itemsize, 8)}")
        word_count = itemsize // word_dtype.itemsize
        loops = [
            StridedLoop(n, tuple(strides[a] * word_count for a in array_indices))
            for n, strides in space.loops
        ]
        specs = (
            replace(self.specs[array_index], dtype=word_dtype) for array_index in array_indices
        )
        nest = self._create_nest_emitter(
            build_copy_schedule([*loops, StridedLoop(word_count, (1, 1))], *specs)
        )
        pointers = (
            nest.emitter.offset_pointer(
                nest.emitter.load_argument(a), space.offsets[a] * itemsize, "i8"
            )
            for a in array_indices
        )
        nest.emit_nest(dict(enumerate(pointers)))

    def add_copy(self, source: int, destination: int) -> None:
        source_spec, destination_spec = self.specs[source], self.specs[destination]
        if (
            source_spec.dtype != destination_spec.dtype
            or np.broadcast_shapes(source_spec.shape, destination_spec.shape)
            != destination_spec.shape
        ):
            raise ValueError(f"cannot copy {source_spec} to {destination_spec}")
        source_strides = [0] * (len(destination_spec.shape) - len(source_spec.shape))
        source_strides += [
            0 if n == 1 else stride for n, stride in zip(source_spec.shape, source_spec.strides)
        ]
        array_indices = range(len(self.specs))
        loops = tuple(
            StridedLoop(
                n,
                tuple(
                    {source: source_stride, destination: stride}.get(array_index, 0)
                    for array_index in array_indices
                ),
            )
            for n, source_stride, stride in zip(
                destination_spec.shape, source_strides, destination_spec.strides
            )
        )
        if destination_spec.size:
            self.add_strided_copy(
                IterationSpace(loops, (0,) * len(array_indices)), source, destination
            )

    def add_contraction(self, contraction: Contraction, accumulates: bool) -> None:
        stage, self.scratch_bytes = contraction.emit_kernel_stage(
            accumulates, self.max_thread_count
        )
        self.stages.append(stage)

    def build_kernel(self) -> Kernel:
        return Kernel(link_stages(self.stages, self.optimize), self.specs, self.scratch_bytes)


@lru_cache(_KERNEL_CACHE_SIZE)
def _compile_cached_copy(source: ArraySpec, destination: ArraySpec, target: Target) -> Kernel:
    builder = _KernelBuilder((source, destination), 2 * destination.size, target.thread_count)
    builder.add_copy(0, 1)
    return builder.build_kernel()


def _check_arrays(
    body: ScalarBody, specs: Sequence[ArraySpec], outs: range, destinations: range
) -> None:
    for out, destination in zip(outs, destinations):
        if replace(specs[out], strides=specs[destination].strides) != specs[destination]:
            raise ShapeMismatchError(
                f"out {out} and destination {destination} differ in shape or dtype"
            )
    accesses = [
        (instruction.immediate, instruction.element_type)
        for instruction in body.instructions
        if instruction.name in ("read", "tensor.extract")
    ]
    accesses += [
        (a, body.instructions[result].element_type) for a, result in zip(destinations, body.results)
    ]
    for array_index, element_type in accesses:
        if (spec := specs[int(array_index)]).element_type != element_type:
            raise ShapeMismatchError(
                f"array {array_index} has dtype {spec.dtype}, expected {element_type}"
            )


def _count_written_elements(indexing_map: AffineMap, space: IterationSpace) -> int:
    if not is_linear_map(indexing_map) or any(
        sum(map(bool, coefficients)) > 1
        for _, coefficients in compute_linear_coefficients(indexing_map)
    ):
        raise UnsupportedKernelError(f"unsupported output indexing map {indexing_map}")
    used_dims = indexing_map.used_dims()
    written_count = count_iterations(
        loop for dim, loop in enumerate(space.loops) if dim in used_dims
    )
    return written_count if count_iterations(space.loops) else 0


def _match_contraction(
    body: ScalarBody, specs: Sequence[ArraySpec], space: IterationSpace, out_index: int
) -> Contraction | None:
    if pair := match_contraction_factors(body, out_index):
        candidates = [
            Contraction(specs, space, (a, b, out_index + 1)) for a, b in (pair, pair[::-1])
        ]
        profitable = (candidate for candidate in candidates if candidate.is_profitable)
        return min(profitable, key=lambda candidate: candidate.estimated_cycles, default=None)
    return None


@lru_cache(_KERNEL_CACHE_SIZE)
def _compile_cached_body(
    body: ScalarBody,
    maps: tuple[AffineMap, ...],
    specs: tuple[ArraySpec, ...],
    zero_initial: bool,
    target: Target,
) -> Kernel:
    output_count = len(body.results)
    outs = range(len(maps) - output_count, len(maps))
    destinations = range(len(maps), len(maps) + output_count)
    maps += maps[outs.start :]
    _check_arrays(body, specs, outs, destinations)
    space = build_iteration_space(maps, specs)
    iteration_count = count_iterations(space.loops)
    written_counts = [_count_written_elements(maps[out], space) for out in outs]
    work = max(
        [iteration_count * body.estimated_instruction_count, *(specs[out].size for out in outs)]
    )
    builder = _KernelBuilder(specs, work, target.thread_count)

    if iteration_count > get_target().max_unoptimized_work and (
        contraction := _match_contraction(body, specs, space, outs.start)
    ):
        if not zero_initial or written_counts[0] < specs[outs.start].size:
            builder.add_copy(outs.start, destinations.start)
        builder.add_contraction(contraction, accumulates=not zero_initial)
        return builder.build_kernel()

    for index, out in enumerate(outs):
        read_index = body.find_read_index(out)
        if read_index is not None and len(maps[out].used_dims()) < len(space.loops):
            body = widen_accumulator(body, read_index, index)

    # If an element is written repeatedly or never, the op updates a copy of the out in place.
    instructions = list(body.instructions)
    for out, destination, written_count in zip(outs, destinations, written_counts):
        read_index = body.find_read_index(out)
        if written_count < specs[out].size or (
            iteration_count > written_count and read_index is not None
        ):
            builder.add_copy(out, destination)
            if read_index is not None:
                instructions[read_index] = instructions[read_index]._replace(immediate=destination)
    if (
        iteration_count
        and [instruction.name for instruction in instructions] == ["read"]
        and written_counts == [iteration_count]
    ):
        builder.add_strided_copy(space, int(instructions[0].immediate), destinations.start)
    elif iteration_count:
        builder.add_nest(
            LoopSchedule(ScalarBody(tuple(instructions), body.results), specs, space, destinations)
        )
    return builder.build_kernel()
