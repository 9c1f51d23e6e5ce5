"""Emit any body as a loop nest whose innermost loop is vectorized."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from xdsl_shard.codegen.array_spec import ArraySpec
from xdsl_shard.codegen.body import ScalarBody, ScalarInstruction
from xdsl_shard.codegen.body_emitter import BodyEmitter
from xdsl_shard.codegen.cascade import CascadeSum
from xdsl_shard.codegen.emitter import (
    CACHE_LINE_BYTES,
    LlvmEmitter,
    LlvmValue,
    LlvmVariable,
    get_byte_width,
    make_constant,
)
from xdsl_shard.codegen.iteration_space import IterationSpace, StridedLoop
from xdsl_shard.codegen.memory import (
    get_register_type,
    get_storage_type,
    load_strided,
    round_to_nearest,
    store_nontemporal,
    store_strided,
)
from xdsl_shard.codegen.operations import emit_operation
from xdsl_shard.codegen.schedule import LoopSchedule, ScheduledOutput
from xdsl_shard.codegen.target import get_target
from xdsl_shard.codegen.transposes import PANEL_HEIGHT, STRIP_LENGTH, emit_panel_transpose

_PREFETCH_DISTANCE_BYTES = 4096
"""With a long loop body, the hardware prefetcher alone keeps too few cache lines in flight."""

StreamCursors = dict[int, LlvmValue]
"""The current pointer or index of each stream."""


def build_copy_schedule(
    loops: Iterable[StridedLoop], source: ArraySpec, destination: ArraySpec
) -> LoopSchedule:
    """
    Schedule a copy from array 0 to array 1, which may convert between float types. Each of `loops`
    has a stride for both arrays.
    """
    instructions = [ScalarInstruction("read", source.element_type)]
    if source.element_type != destination.element_type:
        instructions.append(ScalarInstruction("arith.truncf", destination.element_type, (0,)))
    body = ScalarBody(tuple(instructions), (len(instructions) - 1,))
    return LoopSchedule(body, (source, destination), IterationSpace(tuple(loops), (0, 0)), [1])


class LoopNestEmitter:
    """Emits a `LoopSchedule`. If `parallelize`, one loop is partitioned among the threads."""

    def __init__(
        self,
        e: LlvmEmitter,
        schedule: LoopSchedule,
        vectorize: bool = True,
        parallelize: bool = False,
    ):
        self.emitter, self.schedule, self.vectorize = e, schedule, vectorize
        self.element_types = {
            array_index: schedule.specs[array_index].element_type
            for array_index in schedule.array_indices
        }
        self.element_types |= {
            buffer.stream: o.element_type for o, buffer in schedule.buffers.items()
        }
        self.scratch_bytes = 0
        # Parallelize the outermost loop with enough iterations, or else the longest loop.
        candidates = schedule.parallel_loops if parallelize else []
        self.parallel_loop = max(
            candidates, key=lambda x: min(x.extent, 8 * e.thread_count), default=None
        )

    def emit_nest(self, pointers: Mapping[int, LlvmValue]) -> None:
        e, schedule = self.emitter, self.schedule
        cursors = {stream: make_constant(0, "i64") for stream in schedule.streams}
        for array_index in schedule.array_indices:
            storage_type = get_storage_type(self.element_types[array_index])
            cursors[array_index] = e.offset_pointer(
                pointers[array_index], schedule.offsets[array_index], storage_type
            )
        cursors |= self._allocate_buffers()
        with self._emit_loops(schedule.outer_loops, cursors) as cursors:
            if schedule.panel_loop:
                self._emit_transposed_tiles(schedule.panel_loop, schedule.inner_loop, cursors)
            else:
                self._emit_inner_loop(schedule.inner_loop, cursors)
        if any(map(schedule.uses_nontemporal_stores, schedule.outputs)):
            e.emit_void("fence seq_cst")

    def _allocate_buffers(self) -> StreamCursors:
        e, offset = self.emitter, 0
        cursors: StreamCursors = {}
        for stream, _, _, cascade in self.schedule.buffers.values():
            nbytes = cascade.element_count * get_byte_width(cascade.element_type)
            cursors[stream] = e.offset_pointer(
                e.load_scratch_pointer(len(self.schedule.specs)), offset, "i8"
            )
            if self.parallel_loop is not None and not self.parallel_loop.strides[stream]:
                cursors[stream] = e.offset_pointer(
                    cursors[stream], e.emit_binary("mul", e.thread_index, nbytes), "i8"
                )
                nbytes *= e.thread_count
            offset += nbytes
        self.scratch_bytes = offset + CACHE_LINE_BYTES if offset else 0
        return cursors

    def _advance_cursors(
        self, cursors: StreamCursors, loop: StridedLoop, index: LlvmValue
    ) -> StreamCursors:
        e, advanced = self.emitter, dict(cursors)
        for stream, cursor in cursors.items():
            if loop.strides[stream]:
                offset = e.emit_binary("mul", index, loop.strides[stream])
                if stream in self.element_types:
                    advanced[stream] = e.offset_pointer(
                        cursor, offset, get_storage_type(self.element_types[stream])
                    )
                else:
                    advanced[stream] = e.emit_binary("add", cursor, offset)
        return advanced

    @contextmanager
    def _emit_loops(
        self, loops: Sequence[StridedLoop], cursors: StreamCursors
    ) -> Iterator[StreamCursors]:
        with ExitStack() as stack:
            for loop in loops:
                index = stack.enter_context(
                    self.emitter.emit_loop(loop.extent, loop is self.parallel_loop)
                )
                cursors = self._advance_cursors(cursors, loop, index)
            yield cursors

    def _emit_chunk_loops(
        self, loop: StridedLoop, chunk_size: int, cursors: StreamCursors
    ) -> Iterator[tuple[StreamCursors, int]]:
        for start, length in self.emitter.emit_chunk_loops(
            loop.extent, chunk_size, loop is self.parallel_loop
        ):
            yield self._advance_cursors(cursors, loop, start), length

    def _emit_transposed_tiles(
        self, panel_loop: StridedLoop, inner_loop: StridedLoop, cursors: StreamCursors
    ) -> None:
        """Tile both loops, and load arrays strided along `inner_loop` via a transposed buffer."""
        storage_types = {
            a: get_storage_type(self.element_types[a])
            for a in self.schedule.get_transposed_arrays(panel_loop)
        }
        buffers = {
            a: self.emitter.emit_alloca(element_type, STRIP_LENGTH, PANEL_HEIGHT)
            for a, element_type in storage_types.items()
        }

        def make_buffered_loop(loop: StridedLoop, extent: int, stride: int) -> StridedLoop:
            strides = (stride if a in buffers else s for a, s in enumerate(loop.strides))
            return StridedLoop(extent, tuple(strides))

        for strip, length in self._emit_chunk_loops(inner_loop, STRIP_LENGTH, cursors):
            for tile, height in self._emit_chunk_loops(panel_loop, PANEL_HEIGHT, strip):
                for a, buffer in buffers.items():
                    emit_panel_transpose(
                        self.emitter,
                        tile[a],
                        inner_loop.strides[a],
                        buffer,
                        storage_types[a],
                        height,
                        length,
                    )
                with self._emit_loops(
                    [make_buffered_loop(panel_loop, height, STRIP_LENGTH)], tile | buffers
                ) as row:
                    self._emit_inner_loop(make_buffered_loop(inner_loop, length, 1), row)

    def _load_stream(
        self, cursors: StreamCursors, stream: int, element_type: str, stride: int, lane_count: int
    ) -> LlvmValue:
        """Load from `stream`, and extend the value if `element_type` is wider than the stream's."""
        value = load_strided(
            self.emitter, cursors[stream], self.element_types[stream], stride, lane_count
        )
        return self.emitter.emit_cast("fpext", value, get_register_type(element_type))

    def _round_value(self, value: LlvmValue, source_type: str, target_type: str) -> LlvmValue:
        return (
            value
            if source_type == target_type
            else round_to_nearest(self.emitter, value, target_type)
        )

    def _store_stream(
        self, cursors: StreamCursors, stream: int, element_type: str, stride: int, value: LlvmValue
    ):
        """Store `value` in `stream`, rounded if `element_type` is wider than the stream's."""
        target_type = self.element_types[stream]
        store_strided(
            self.emitter,
            cursors[stream],
            self._round_value(value, element_type, target_type),
            target_type,
            stride,
        )

    def _emit_stream_read(
        self,
        body_emitter: BodyEmitter,
        instruction_index: int,
        cursors: StreamCursors,
        stride: int,
        lane_count: int,
    ):
        instruction = body_emitter.body.instructions[instruction_index]
        stream = self.schedule.source_streams[instruction_index]
        if instruction.name == "read":
            body_emitter.values[instruction_index] = self._load_stream(
                cursors, stream, instruction.element_type, stride, lane_count
            )
            if (
                stride == 1
                and stream == instruction.immediate
                and self.schedule.should_prefetch(stream)
            ):
                for line_offset in range(
                    0, lane_count * get_byte_width(self.element_types[stream]), CACHE_LINE_BYTES
                ):
                    self.emitter.emit_prefetch(
                        self.emitter.offset_pointer(
                            cursors[stream], _PREFETCH_DISTANCE_BYTES + line_offset, "i8"
                        )
                    )
        else:
            body_emitter.set_loop_index(instruction_index, cursors[stream], stride, lane_count)

    def _emit_inner_loop(self, loop: StridedLoop, cursors: StreamCursors) -> None:
        lane_count = self.schedule.choose_lane_count(loop) if self.vectorize else 1
        if self.schedule.get_reduced_outputs(loop):
            lane_count = min(lane_count, 1 << (loop.extent.bit_length() - 1))
        with ExitStack() as stack:
            for output in self.schedule.buffers:
                stack.enter_context(self._use_accumulator_buffer(output, loop, cursors, lane_count))
            self._emit_vector_loop(loop, cursors, lane_count)

    @contextmanager
    def _use_accumulator_buffer(
        self, output: ScheduledOutput, loop: StridedLoop, cursors: StreamCursors, lane_count: int
    ) -> Iterator[None]:
        """Wrap one visit of the buffer: the first loads initial values, the last stores totals."""
        e, array_index, element_type = self.emitter, output.array_index, output.element_type
        stream, counter_stream, counter_step, cascade = self.schedule.buffers[output]
        stride = loop.strides[array_index]

        def emit_vector_loops() -> Iterable[tuple[StreamCursors, int]]:
            # Use the main loop's lane count, so that each thread visits the same accumulators.
            return self._emit_chunk_loops(loop, lane_count, cursors) if stride else [(cursors, 1)]

        visit_index = e.emit_binary("udiv", cursors[counter_stream], counter_step)
        with e.emit_if(e.emit_compare("eq", visit_index, 0)):
            for chunk_cursors, width in emit_vector_loops():
                e.emit_store(
                    chunk_cursors[stream],
                    self._load_stream(chunk_cursors, array_index, element_type, stride, width),
                )
                cascade.emit_clear(e, chunk_cursors[stream], width)
        yield
        cascade.emit_carry(
            e,
            visit_index,
            lambda: (
                (chunk_cursors[stream], width) for chunk_cursors, width in emit_vector_loops()
            ),
        )
        with e.emit_if(e.emit_compare("eq", visit_index, cascade.term_count - 1)):
            for chunk_cursors, width in emit_vector_loops():
                total = e.emit_load(
                    cascade.get_total_pointer(e, chunk_cursors[stream]), element_type, width
                )
                self._store_stream(chunk_cursors, array_index, element_type, stride, total)

    def _emit_vector_loop(self, loop: StridedLoop, cursors: StreamCursors, lane_count: int) -> None:
        e, schedule = self.emitter, self.schedule
        reduced_outputs = schedule.get_reduced_outputs(loop)
        carried_read_indices = [output.read_index for output in reduced_outputs]
        invariant = BodyEmitter(e, schedule.body, schedule.specs)
        for instruction_index, stream in schedule.source_streams.items():
            is_varying = any(
                enclosed_loop.strides[stream] for enclosed_loop in (loop, *schedule.window_loops)
            )
            if not is_varying and instruction_index not in carried_read_indices:
                self._emit_stream_read(invariant, instruction_index, cursors, 0, 1)
        invariant.emit_ready_instructions()

        # In a reduction each lane has a partial result. These are combined after the loop.
        partials = {
            o: e.create_variable(self._emit_initial_accumulator(o, cursors, lane_count), lane_count)
            for o in reduced_outputs
        }
        sums = [variable for output, variable in partials.items() if output.is_float_sum]
        if sums and loop.extent // lane_count > get_target().max_sequential_terms:
            chunks = self._emit_cascade_loops(loop, lane_count, cursors, sums)
        else:
            chunks = self._emit_chunk_loops(loop, lane_count, cursors)
        for chunk_cursors, width in chunks:
            if schedule.window_loops:
                results = self._emit_window_reduction(invariant, loop, chunk_cursors, width)
            else:
                results = self._emit_body(invariant, loop, chunk_cursors, width, partials)
            for output, value in results.items():
                stream = schedule.get_accumulator_stream(output)
                if width == lane_count and schedule.uses_nontemporal_stores(output):
                    store_nontemporal(e, chunk_cursors[stream], value, output.element_type)
                else:
                    self._store_stream(
                        chunk_cursors, stream, output.element_type, loop.strides[stream], value
                    )
        for output, variable in partials.items():
            self._emit_horizontal_reduction(output, variable.load_value(), cursors)

    def _emit_cascade_loops(
        self,
        loop: StridedLoop,
        lane_count: int,
        cursors: StreamCursors,
        sums: Sequence[LlvmVariable],
    ) -> Iterator[tuple[StreamCursors, int]]:
        """Like `_emit_chunk_loops`, but carry `sums` into cascades after each run of vectors."""
        e = self.emitter
        vector_count, remainder = divmod(loop.extent, lane_count)
        run_count = -(-vector_count // get_target().cascade_run_length)
        cascades = [
            CascadeSum(variable.element_type, run_count, 1, lane_count) for variable in sums
        ]
        pointers = [
            e.emit_alloca(cascade.element_type, lane_count, cascade.level_count)
            for cascade in cascades
        ]
        for cascade, pointer in zip(cascades, pointers):
            cascade.emit_clear(e, pointer, lane_count)
        with e.emit_loop(run_count) as run_index:
            first_vector_index = e.emit_binary("mul", run_index, get_target().cascade_run_length)
            start = self._advance_cursors(
                cursors, loop, e.emit_binary("mul", first_vector_index, lane_count)
            )
            length = e.call_intrinsic(
                "umin",
                e.emit_binary("sub", vector_count, first_vector_index),
                get_target().cascade_run_length,
            )
            with e.emit_loop(
                length
                if vector_count % get_target().cascade_run_length
                else get_target().cascade_run_length
            ) as index:
                yield (
                    self._advance_cursors(start, loop, e.emit_binary("mul", index, lane_count)),
                    lane_count,
                )
            for variable, cascade, pointer in zip(sums, cascades, pointers):
                e.emit_store(pointer, variable.load_value())
                cascade.emit_carry(e, run_index, partial(iter, [(pointer, lane_count)]))
                variable.store_value(make_constant(-0.0, variable.element_type))
        for variable, cascade, pointer in zip(sums, cascades, pointers):
            variable.store_value(
                e.emit_load(
                    cascade.get_total_pointer(e, pointer), variable.element_type, lane_count
                )
            )
        if remainder:
            yield (
                self._advance_cursors(
                    cursors, loop, make_constant(vector_count * lane_count, "i64")
                ),
                remainder,
            )

    def _emit_body(
        self,
        invariant: BodyEmitter,
        loop: StridedLoop,
        cursors: StreamCursors,
        lane_count: int,
        carried: Mapping[ScheduledOutput, LlvmVariable],
    ) -> dict[ScheduledOutput, LlvmValue]:
        """Emit the body for one vector. Update the `carried` outputs, and return the others."""
        e, body_emitter = self.emitter, invariant.clone_state()
        for output, variable in carried.items():
            if output.read_index is not None:
                body_emitter.values[output.read_index] = e.resize_vector(
                    variable.load_value(), lane_count
                )
        for instruction_index, stream in self.schedule.source_streams.items():
            if instruction_index not in body_emitter.values:
                self._emit_stream_read(
                    body_emitter, instruction_index, cursors, loop.strides[stream], lane_count
                )
        body_emitter.emit_ready_instructions()
        results: dict[ScheduledOutput, LlvmValue] = {}
        for output in self.schedule.outputs:
            result_type = body_emitter.body.instructions[output.result_index].element_type
            value = self._round_value(
                body_emitter.values[output.result_index], result_type, output.element_type
            )
            results[output] = e.emit_broadcast(value, lane_count)
        for output, variable in carried.items():
            variable.store_first_lanes(results.pop(output))
        return results

    def _emit_window_reduction(
        self, invariant: BodyEmitter, loop: StridedLoop, cursors: StreamCursors, lane_count: int
    ) -> dict[ScheduledOutput, LlvmValue]:
        totals: dict[ScheduledOutput, LlvmVariable] = {}
        for output in self.schedule.outputs:
            stream = self.schedule.get_accumulator_stream(output)
            initial_value = self._load_stream(
                cursors, stream, output.element_type, loop.strides[stream], lane_count
            )
            totals[output] = self.emitter.create_variable(initial_value, lane_count)
        with self._emit_loops(self.schedule.window_loops, cursors) as window_cursors:
            self._emit_body(invariant, loop, window_cursors, lane_count, totals)
        return {output: total.load_value() for output, total in totals.items()}

    def _emit_initial_accumulator(
        self, output: ScheduledOutput, cursors: StreamCursors, lane_count: int
    ) -> LlvmValue:
        if lane_count == 1 or output.identity is None:
            stream = self.schedule.get_accumulator_stream(output)
            return self._load_stream(cursors, stream, output.element_type, 1, 1)
        return make_constant(output.identity, get_register_type(output.element_type))

    def _emit_horizontal_reduction(
        self, output: ScheduledOutput, value: LlvmValue, cursors: StreamCursors
    ) -> None:
        """Reduce the lanes of `value`, and store the result in the accumulator of `output`."""
        e, combiner, element_type = self.emitter, output.combiner, output.element_type
        stream = self.schedule.get_accumulator_stream(output)
        if value.lane_count > 1:
            assert combiner is not None
            while half := value.lane_count // 2:
                halves = [e.shuffle_lanes(value, range(first, first + half)) for first in (0, half)]
                value = emit_operation(e, combiner, halves, element_type)
            value = emit_operation(
                e,
                combiner,
                [self._load_stream(cursors, stream, element_type, 1, 1), value],
                element_type,
            )
        self._store_stream(cursors, stream, element_type, 1, value)
