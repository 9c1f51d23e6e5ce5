"""
Emit contractions C += A B with any linear indexing maps: matmuls, einsums and convolutions.

Loops form three groups: row loops index only A and C, column loops only B and C, and depth loops do
not index C. Each group is partitioned into blocks. An operand's block is used in place if the
matmul routine supports its strides, and is otherwise packed into scratch memory. For the image of a
convolution, this packing is im2col.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from xdsl_shard.codegen.array_spec import ArraySpec
from xdsl_shard.codegen.blas import emit_blas_matmul, find_gemm_address, is_blas_layout
from xdsl_shard.codegen.body import ScalarBody
from xdsl_shard.codegen.cascade import CascadeSum
from xdsl_shard.codegen.emitter import CACHE_LINE_BYTES, LlvmEmitter, LlvmValue, make_constant
from xdsl_shard.codegen.iteration_space import (
    IterationSpace,
    StridedLoop,
    count_iterations,
    merge_loops,
)
from xdsl_shard.codegen.loop_nest import LoopNestEmitter, build_copy_schedule
from xdsl_shard.codegen.memory import get_storage_type
from xdsl_shard.codegen.microkernel import (
    TILE_ROW_COUNT,
    MatrixView,
    emit_tiled_matmul,
    get_tile_column_count,
)
from xdsl_shard.codegen.target import get_target
from xdsl_shard.codegen.threads import choose_thread_count

A, B, C = range(3)
ROWS, COLUMNS, DEPTH = range(3)
_OPERAND_LOOP_GROUPS = {A: (ROWS, DEPTH), B: (DEPTH, COLUMNS), C: (ROWS, COLUMNS)}


def match_contraction_factors(body: ScalarBody, init_index: int) -> tuple[int, int] | None:
    """Return the array indices `(a, b)` if `body` only adds a * b to the array at `init_index`."""

    def get_read_array_index(instruction_index: int) -> int | None:
        instruction = body.instructions[instruction_index]
        if instruction.name == "arith.extf":
            return get_read_array_index(instruction.operands[0])
        return int(instruction.immediate) if instruction.name == "read" else None

    if len(body.results) != 1 or (total := body.instructions[body.results[0]]).name != "arith.addf":
        return None
    if any(
        instruction.name not in ("read", "arith.extf", "arith.mulf", "arith.addf")
        for instruction in body.instructions
    ):
        return None
    for previous, product in (total.operands, total.operands[::-1]):
        if (
            get_read_array_index(previous) == init_index
            and body.instructions[product].name == "arith.mulf"
        ):
            a, b = map(get_read_array_index, body.instructions[product].operands)
            if a is not None and b is not None and init_index not in (a, b):
                return a, b
    return None


class _LoopBlocking(NamedTuple):
    """
    The blocking of a loop group: a block is `size` iterations of `loop` and all of `inner_loops`.
    """

    outer_loops: list[StridedLoop]
    loop: StridedLoop
    size: int
    inner_loops: list[StridedLoop]

    @property
    def block_count(self) -> int:
        return -(-self.loop.extent // self.size)

    def get_block_loops(self, size: int | None = None) -> list[StridedLoop]:
        loops = [StridedLoop(size or self.size, self.loop.strides), *self.inner_loops]
        return [loop for loop in loops if loop.extent > 1]


def _choose_blocking(
    group: Sequence[StridedLoop], target_size: int, multiple: int
) -> _LoopBlocking:
    """Split `group` into even blocks near `target_size`, divisible by `multiple` if possible."""
    *outer, loop = group
    inner: list[StridedLoop] = []
    while outer and count_iterations(inner) * loop.extent <= target_size:
        inner.insert(0, loop)
        loop = outer.pop()
    inner_iteration_count = count_iterations(inner)
    block_count = -(-loop.extent // (target_size // inner_iteration_count))
    size = -(-loop.extent // block_count)
    aligned_sizes = (
        n for n in range(size, size * 5 // 4 + 1) if n * inner_iteration_count % multiple == 0
    )
    return _LoopBlocking(outer, loop, min(next(aligned_sizes, size), loop.extent), inner)


def _find_uniform_stride(block: Sequence[StridedLoop], operand: int) -> int | None:
    """Return the single stride with which the loops of `block` access `operand`, or None."""
    loops = merge_loops(StridedLoop(loop.extent, (loop.strides[operand],)) for loop in block)
    return None if len(loops) > 1 else loops[0].strides[0] if loops else 1


@dataclass
class Contraction:
    """`array_indices` locates A, B and C in `specs`. Grouped loops have only their strides."""

    specs: Sequence[ArraySpec]
    space: IterationSpace
    array_indices: tuple[int, int, int]

    def __post_init__(self) -> None:
        self.dtype = np.dtype(
            "f8" if self.specs[self.array_indices[C]].element_type == "double" else "f4"
        )
        self.element_type = ArraySpec((), (), self.dtype).element_type
        self.batch_loops: list[StridedLoop] = []
        groups: list[list[StridedLoop]] = [[], [], []]
        for extent, strides in self.space.loops:
            a, b, c = operand_strides = tuple(
                strides[array_index] for array_index in self.array_indices
            )
            if extent > 1:
                group_index = DEPTH if not c else ROWS if not b else COLUMNS if not a else None
                (self.batch_loops if group_index is None else groups[group_index]).append(
                    StridedLoop(extent, operand_strides)
                )
        self.loop_groups = [
            merge_loops(sorted(group, key=lambda loop: -abs(loop.strides[sort_operand])))
            for group, sort_operand in zip(groups, (C, C, A))
        ]
        self.sizes = [count_iterations(group) for group in self.loop_groups]

    @property
    def is_profitable(self) -> bool:
        """False for a product with a vector: it reuses no element, so a loop nest is as fast."""
        return min(self.sizes) > 1

    @property
    def needs_cascade(self) -> bool:
        return self.sizes[DEPTH] > get_target().gemm_max_sequential_depth

    def _needs_conversion(self, operand: int) -> bool:
        return self.specs[self.array_indices[operand]].dtype != self.dtype

    @property
    def uses_blas(self) -> bool:
        target = get_target()
        prefers_blas = target.prefers_blas
        if not (target.cpu.vector_bytes < 64 if prefers_blas is None else prefers_blas):
            return False
        if min(self.sizes) < get_target().gemm_min_blas_extent or not find_gemm_address(
            self.element_type
        ):
            return False
        for operand, group_indices in _OPERAND_LOOP_GROUPS.items():
            rows, columns = (self.loop_groups[group_index][-1] for group_index in group_indices)
            strides = rows.strides[operand], columns.strides[operand]
            if (
                self._needs_conversion(operand)
                or min(rows.extent, columns.extent) < get_target().gemm_min_blas_extent
                or not is_blas_layout(rows.extent, columns.extent, *strides)
            ):
                return False
        return self.loop_groups[COLUMNS][-1].strides[C] == 1

    @property
    def estimated_cycles(self) -> float:
        """The approximate cycles per batch element, used to choose which operand is B."""
        if self.uses_blas:
            return 0
        rows, columns, depth = self.sizes
        width, inner = get_tile_column_count(self.element_type), self.loop_groups[COLUMNS][-1]
        cycles = max(rows, 4) * max(columns / width, 0.6) * depth
        for operand, size in ((B, depth * columns), (C, rows * columns)):
            cycles += size * (0.1 if inner.strides[operand] == 1 else 1)
        return cycles + rows * depth * (0 if self.loop_groups[DEPTH][-1].strides[A] == 1 else 0.3)

    def emit_kernel_stage(self, accumulates: bool, thread_count: int) -> tuple[LlvmEmitter, int]:
        """Emit C = A B, or C += A B if `accumulates`. Return the stage and its scratch bytes."""
        if self.uses_blas:
            e = LlvmEmitter()
            blockings = [
                _LoopBlocking(group[:-1], group[-1], group[-1].extent, [])
                for group in self.loop_groups
            ]
            if self.needs_cascade:
                size = min(blockings[DEPTH].size, get_target().gemm_cascade_run_depth)
                blockings[DEPTH] = blockings[DEPTH]._replace(size=size)
        else:
            e = LlvmEmitter(
                choose_thread_count(count_iterations(self.space.loops) // 2, thread_count)
            )
            blockings = self._choose_blockings(
                e.thread_count, get_target().gemm_block_rows, self._block_column_count
            )
            rows, columns, depth = (blocking.get_block_loops() for blocking in blockings)
            if self.must_pack(A, rows, depth) or self.must_pack(C, rows, columns):
                blockings = self._choose_blockings(
                    e.thread_count,
                    get_target().gemm_packed_block_rows,
                    get_target().gemm_block_columns,
                )
        block_emitter = _BlockLoopEmitter(self, e, blockings, accumulates)
        block_emitter.emit_loops()
        return e, block_emitter.scratch_bytes

    @property
    def _block_column_count(self) -> int:
        rows, _, depth = self.sizes
        is_cached = (
            rows > get_target().gemm_max_unpacked_extent
            and rows * depth * self.dtype.itemsize <= get_target().gemm_max_cached_a_bytes
        )
        return (
            get_target().gemm_narrow_block_columns
            if is_cached and len(self.loop_groups[COLUMNS]) == 1
            else get_target().gemm_block_columns
        )

    def _choose_blockings(
        self, thread_count: int, row_count: int, column_count: int
    ) -> list[_LoopBlocking]:
        column_count = min(column_count, self.sizes[COLUMNS])
        width = get_tile_column_count(self.element_type)
        depth = get_target().gemm_b_block_bytes // max(column_count, width) // self.dtype.itemsize
        if self.sizes[ROWS] <= get_target().gemm_max_unpacked_extent:
            depth = min(depth, get_target().gemm_b_panel_bytes // width // self.dtype.itemsize)
        task_count = count_iterations(self.batch_loops) * -(-self.sizes[COLUMNS] // column_count)
        if task_count % thread_count and task_count < 4 * thread_count:
            # Row and column blocking changes no sum, so results do not depend on the thread count.
            if self.sizes[ROWS] > self.sizes[COLUMNS]:
                row_count = min(row_count, -(-self.sizes[ROWS] // thread_count))
            else:
                column_count = min(column_count, -(-self.sizes[COLUMNS] // thread_count))
        multiples = TILE_ROW_COUNT if thread_count == 1 else 1, width, 1
        return [
            _choose_blocking(*arguments)
            for arguments in zip(self.loop_groups, (row_count, column_count, depth), multiples)
        ]

    def must_pack(
        self, operand: int, rows: Sequence[StridedLoop], columns: Sequence[StridedLoop]
    ) -> bool:
        row_stride = _find_uniform_stride(rows, operand)
        column_stride = _find_uniform_stride(columns, operand)
        if row_stride is None or column_stride is None or self._needs_conversion(operand):
            return True
        if self.uses_blas:
            return False
        if operand == A:
            return (
                abs(column_stride) > get_target().gemm_max_unpacked_stride
                and self.sizes[COLUMNS] > get_target().gemm_max_unpacked_extent
            )
        is_reused = (
            operand == B
            and self.sizes[ROWS] > get_target().gemm_max_unpacked_extent
            and abs(row_stride) > get_target().gemm_max_unpacked_stride
        )
        return column_stride != 1 or is_reused


class _BlockLoopEmitter:
    """Emits the loops over a contraction's blocks."""

    def __init__(
        self,
        contraction: Contraction,
        e: LlvmEmitter,
        blockings: list[_LoopBlocking],
        accumulates: bool,
    ):
        self.contraction = contraction
        self.emitter = e
        self.blockings = blockings
        self.accumulates = accumulates
        self.storage_types = [
            get_storage_type(contraction.specs[array_index].element_type)
            for array_index in contraction.array_indices
        ]
        self.buffers: dict[int, MatrixView] = {}
        self.cascade: CascadeSum | None = None
        self.scratch_bytes = 0
        self._allocate_packing_buffers()

    def _allocate_packing_buffers(self) -> None:
        e, contraction = self.emitter, self.contraction
        elements_per_line = CACHE_LINE_BYTES // contraction.dtype.itemsize
        offsets_and_pitches: dict[int, tuple[int, int]] = {}
        total_size = 0
        for operand, group_indices in _OPERAND_LOOP_GROUPS.items():
            rows, columns = (
                self.blockings[group_index].get_block_loops() for group_index in group_indices
            )
            has_cascade = operand == C and contraction.needs_cascade
            if has_cascade or contraction.must_pack(operand, rows, columns):
                # An odd number of cache lines per row maps a column to all cache sets.
                pitch = (-(-count_iterations(columns) // elements_per_line) | 1) * elements_per_line
                offsets_and_pitches[operand] = total_size, pitch
                size = count_iterations(rows) * pitch
                if has_cascade:
                    self.cascade = self._create_cascade(size)
                    size = self.cascade.element_count
                total_size += size
        if not offsets_and_pitches:
            return
        self.scratch_bytes = (
            total_size * e.thread_count * contraction.dtype.itemsize + CACHE_LINE_BYTES
        )
        scratch = e.load_scratch_pointer(len(contraction.specs))
        scratch = e.offset_pointer(
            scratch, e.emit_binary("mul", e.thread_index, total_size), contraction.element_type
        )
        for operand, (offset, pitch) in offsets_and_pitches.items():
            self.buffers[operand] = MatrixView(
                e.offset_pointer(scratch, offset, contraction.element_type), pitch, 1
            )

    def _create_cascade(self, level_stride: int) -> CascadeSum:
        """Create a cascade whose terms are the block products along the depth loops."""
        blocking = self.blockings[DEPTH]
        block_count = count_iterations(blocking.outer_loops) * blocking.block_count
        blocks_per_run = max(
            1, get_target().gemm_cascade_run_depth // count_iterations(blocking.get_block_loops())
        )
        run_length = 1 << (blocks_per_run.bit_length() - 1)
        return CascadeSum(self.contraction.element_type, block_count, run_length, level_stride)

    def _emit_accumulator_loops(self) -> Iterator[tuple[LlvmValue, int]]:
        """Emit a loop over the packed block of C, a cache line at a time."""
        assert self.cascade is not None
        elements_per_line = CACHE_LINE_BYTES // self.contraction.dtype.itemsize
        for start, lane_count in self.emitter.emit_chunk_loops(
            self.cascade.level_stride, elements_per_line
        ):
            yield (
                self.emitter.offset_pointer(
                    self.buffers[C].pointer, start, self.contraction.element_type
                ),
                lane_count,
            )

    def _advance_pointers(
        self, pointers: list[LlvmValue], loop: StridedLoop, index: LlvmValue
    ) -> list[LlvmValue]:
        return [
            self.emitter.offset_pointer(
                pointer, self.emitter.emit_binary("mul", index, stride), element_type
            )
            for pointer, stride, element_type in zip(pointers, loop.strides, self.storage_types)
        ]

    def _emit_chunk_loops(
        self, pointers: list[LlvmValue], blocking: _LoopBlocking, is_parallel: bool
    ) -> Iterator[tuple[list[LlvmValue], list[StridedLoop], LlvmValue]]:
        for start, size in self.emitter.emit_chunk_loops(
            blocking.loop.extent, blocking.size, is_parallel
        ):
            yield (
                self._advance_pointers(pointers, blocking.loop, start),
                blocking.get_block_loops(size),
                start,
            )

    def emit_loops(self) -> None:
        e = self.emitter
        contraction = self.contraction
        (row_blocking, column_blocking, _) = self.blockings
        pointers = [
            e.offset_pointer(
                e.load_argument(array_index), contraction.space.offsets[array_index], element_type
            )
            for array_index, element_type in zip(contraction.array_indices, self.storage_types)
        ]
        outer = [*contraction.batch_loops, *column_blocking.outer_loops, *row_blocking.outer_loops]
        trip_counts = [loop.extent for loop in outer]
        trip_counts += [blocking.block_count for blocking in (column_blocking, row_blocking)]
        # Parallelize the loop with the best load balance.
        parallel_level = max(
            range(len(trip_counts)),
            key=lambda i: trip_counts[i] / -(-trip_counts[i] // e.thread_count),
        )
        with ExitStack() as stack:
            for level, loop in enumerate(outer):
                index = stack.enter_context(e.emit_loop(loop.extent, level == parallel_level))
                pointers = self._advance_pointers(pointers, loop, index)
            for strip, columns, _ in self._emit_chunk_loops(
                pointers, column_blocking, parallel_level == len(outer)
            ):
                for block, rows, _ in self._emit_chunk_loops(
                    strip, row_blocking, parallel_level == len(outer) + 1
                ):
                    self._emit_output_block(block, rows, columns)

    def _emit_output_block(
        self, pointers: list[LlvmValue], rows: list[StridedLoop], columns: list[StridedLoop]
    ):
        e, blocking = self.emitter, self.blockings[DEPTH]
        emit_matmul = emit_blas_matmul if self.contraction.uses_blas else emit_tiled_matmul
        destination = pointers[C]
        c = self._emit_block_view(C, destination, rows, columns, copy_in=self.accumulates)
        if self.cascade is not None:
            for pointer, lane_count in self._emit_accumulator_loops():
                self.cascade.emit_clear(e, pointer, lane_count)
        outer_index = make_constant(0, "i64")
        with ExitStack() as stack:
            for loop in blocking.outer_loops:
                index = stack.enter_context(e.emit_loop(loop.extent))
                pointers = self._advance_pointers(pointers, loop, index)
                outer_index = e.emit_binary(
                    "add", e.emit_binary("mul", outer_index, loop.extent), index
                )
            for block, depth, start in self._emit_chunk_loops(
                pointers, blocking, is_parallel=False
            ):
                a = self._emit_block_view(A, block[A], rows, depth)
                b = self._emit_block_view(B, block[B], depth, columns)
                sizes = count_iterations(rows), count_iterations(columns), count_iterations(depth)
                first_index = e.emit_binary("mul", outer_index, blocking.block_count)
                block_index = e.emit_binary(
                    "add", first_index, e.emit_binary("udiv", start, blocking.size)
                )
                accumulates = e.emit_compare(
                    "ne", e.emit_binary("or", block_index, self.accumulates), 0
                )
                emit_matmul(e, self.contraction.element_type, sizes, a, b, c, accumulates)
                if self.cascade is not None:
                    self.cascade.emit_carry(e, block_index, self._emit_accumulator_loops)
        if C in self.buffers:
            self._emit_packing_copy(C, destination, rows, columns, to_buffer=False)

    def _emit_block_view(
        self,
        operand: int,
        pointer: LlvmValue,
        rows: list[StridedLoop],
        columns: list[StridedLoop],
        copy_in: bool = True,
    ) -> MatrixView:
        """
        Return a view of a block of `operand`: in place, or else its packing buffer, into which the
        block is copied if `copy_in`.
        """
        if operand not in self.buffers:
            return MatrixView(
                pointer,
                _find_uniform_stride(rows, operand) or 0,
                _find_uniform_stride(columns, operand) or 0,
            )
        if copy_in:
            self._emit_packing_copy(operand, pointer, rows, columns, to_buffer=True)
        return self.buffers[operand]

    def _emit_packing_copy(
        self,
        operand: int,
        pointer: LlvmValue,
        rows: list[StridedLoop],
        columns: list[StridedLoop],
        to_buffer: bool,
    ) -> None:
        buffer, direction = self.buffers[operand], 1 if to_buffer else -1
        if self.cascade is not None and not to_buffer:
            buffer = buffer._replace(
                pointer=self.cascade.get_total_pointer(self.emitter, buffer.pointer)
            )
        loops: list[StridedLoop] = []
        for block, packed_stride in ((columns, 1), (rows, buffer.row_stride)):
            for loop in reversed(block):
                loops.append(
                    StridedLoop(loop.extent, (loop.strides[operand], packed_stride)[::direction])
                )
                packed_stride *= loop.extent
        dtypes = (
            self.contraction.specs[self.contraction.array_indices[operand]].dtype,
            self.contraction.dtype,
        )
        schedule = build_copy_schedule(
            loops, *(ArraySpec((), (), dtype) for dtype in dtypes[::direction])
        )
        LoopNestEmitter(self.emitter, schedule).emit_nest(
            dict(enumerate((pointer, buffer.pointer)[::direction]))
        )
