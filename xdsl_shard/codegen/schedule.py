"""Order the loops of a nest, and choose which are vectorized, tiled or reduced in registers."""

from collections.abc import Sequence
from math import nan, prod
from typing import NamedTuple

from xdsl_shard.codegen.accumulation import match_accumulation
from xdsl_shard.codegen.array_spec import ArraySpec
from xdsl_shard.codegen.body import ScalarBody, ScalarInstruction
from xdsl_shard.codegen.cascade import CascadeSum
from xdsl_shard.codegen.emitter import CACHE_LINE_BYTES, get_bit_width, get_byte_width
from xdsl_shard.codegen.iteration_space import (
    IterationSpace,
    StridedLoop,
    count_iterations,
    merge_loops,
    sort_loops_by_stride,
)
from xdsl_shard.codegen.memory import MAX_SHUFFLE_STRIDE, get_register_type
from xdsl_shard.codegen.operations import get_short_name, is_library_call
from xdsl_shard.codegen.target import get_target
from xdsl_shard.codegen.transposes import STRIP_LENGTH
from xdsl_shard.dialects.reductions import (
    OPERATORS_BY_OP_NAME,
)

_MAX_SHORT_BODY_LENGTH = 8
_UNROLLED_ROW_COUNTS = (4, 5, 3, 2)
_MIN_TRANSPOSE_EXTENT = 4


def _get_reduction_identity(instruction: ScalarInstruction) -> int | float | None:
    """Return the identity of `instruction` if it is a reorderable reduction op, otherwise None."""
    name = f"arith.{get_short_name(instruction)}"
    if (operator := OPERATORS_BY_OP_NAME.get(name)) is None:
        return {"maxnumf": nan, "minnumf": nan, "maxui": 0, "minui": -1}.get(
            get_short_name(instruction)
        )
    if name == operator.float_op_name:
        return operator.identity
    return operator.get_integer_identity(get_bit_width(instruction.element_type))


class ScheduledOutput(NamedTuple):
    array_index: int
    result_index: int
    """The index of the instruction whose value is stored."""
    read_index: int | None
    """The index of the instruction that reads the array's previous value, if any."""
    identity: int | float | None
    """Set if the result reduces into the previous value, and neither has another use."""
    combiner: ScalarInstruction | None
    """The op that combines two partial results, if there is an identity."""
    element_type: str
    """The accumulator's element type, which may be wider than the array's."""

    @property
    def is_float_sum(self) -> bool:
        return self.combiner is not None and self.combiner.name == "arith.addf"


class AccumulatorBuffer(NamedTuple):
    """Scratch memory for an output's accumulators, while outer loops reduce into them."""

    stream: int
    counter_stream: int
    """An index stream that increases by `counter_step` with each visit of an accumulator."""
    counter_step: int
    cascade: CascadeSum


class LoopSchedule:
    """
    The loop structure that stores `body.results` in the arrays at the indices `destinations`. The
    body of a reduction reads its destination.

    A stream is an array or a loop's `linalg.index`; the latter are numbered after the arrays. Each
    loop has one stride per stream.
    """

    def __init__(
        self,
        body: ScalarBody,
        specs: Sequence[ArraySpec],
        space: IterationSpace,
        destinations: Sequence[int],
    ):
        self.body, self.specs, self.offsets = body, specs, space.offsets
        self.outputs = [
            self._analyze_output(index, array_index)
            for index, array_index in enumerate(destinations)
        ]
        self.source_streams = {
            instruction_index: int(instruction.immediate)
            + (len(specs) if instruction.name == "linalg.index" else 0)
            for instruction_index, instruction in enumerate(body.instructions)
            if instruction.name in ("read", "linalg.index")
        }
        """The stream of each `read` and `linalg.index` instruction, by instruction index."""
        self.streams = sorted({*self.source_streams.values(), *destinations})
        self.array_indices = [stream for stream in self.streams if stream < len(specs)]
        self.work = count_iterations(space.loops) * body.estimated_instruction_count

        self.outer_loops = self._order_loops(space)
        self.inner_loop = self.outer_loops.pop(self._choose_inner_loop_index())
        """The vectorized loop."""
        self.window_loops = self._extract_window_loops()
        """Short reduction loops inside `inner_loop`, which accumulate in registers."""
        self.panel_loop = None if self.window_loops else self._extract_panel_loop()
        """The loop tiled with `inner_loop`, if some arrays are contiguous along it instead."""
        self._unroll_long_sum()
        self.buffers: dict[ScheduledOutput, AccumulatorBuffer] = {}
        for output in self.outputs:
            self._add_accumulator_buffer(output)

    def _analyze_output(self, output_index: int, array_index: int) -> ScheduledOutput:
        body, result_index = self.body, self.body.results[output_index]
        if (read_index := body.find_read_index(array_index)) is None:
            return ScheduledOutput(
                array_index, result_index, None, None, None, self.specs[array_index].element_type
            )
        combiner = body.instructions[result_index]
        element_type = body.instructions[read_index].element_type
        accumulation = match_accumulation(body, read_index, output_index)
        if accumulation is not None and not accumulation.is_scan:
            combiner = ScalarInstruction(accumulation.combiner, element_type)
        elif not (
            read_index in combiner.operands
            and body.count_uses(read_index) == body.count_uses(result_index) == 1
            and _get_reduction_identity(combiner) is not None
        ):
            return ScheduledOutput(array_index, result_index, read_index, None, None, element_type)
        return ScheduledOutput(
            array_index,
            result_index,
            read_index,
            _get_reduction_identity(combiner),
            combiner,
            element_type,
        )

    def _unroll_long_sum(self) -> None:
        """Sum a few rows at a time in registers, to offset the extra passes of a cascade."""
        if (
            self.window_loops
            or self.panel_loop
            or not self.outer_loops
            or self.get_reduced_outputs(self.inner_loop)
        ):
            return
        extent, strides = row_loop = self.outer_loops[-1]
        sums = [output for output in self.get_reduced_outputs(row_loop) if output.is_float_sum]
        if sums == self.outputs and extent > get_target().max_sequential_terms:
            unroll_factor = next(
                (
                    unroll_factor
                    for unroll_factor in _UNROLLED_ROW_COUNTS
                    if extent % unroll_factor == 0
                ),
                1,
            )
            self.outer_loops[-1] = StridedLoop(
                extent // unroll_factor, tuple(stride * unroll_factor for stride in strides)
            )
            self.window_loops = [StridedLoop(unroll_factor, strides)]

    def _add_accumulator_buffer(self, output: ScheduledOutput) -> None:
        """
        Allocate a buffer for `output` if its accumulator is widened or its sum needs a cascade.
        """
        panel_loops = [self.panel_loop] if self.panel_loop else []
        loops = [*self.outer_loops, self.inner_loop, *panel_loops]
        is_reduced = [loop.strides[output.array_index] == 0 for loop in loops]
        inner_index = len(self.outer_loops)
        # The inner loop reduces in registers. With a panel loop, it does so once per strip.
        counter_step = STRIP_LENGTH if panel_loops and is_reduced[inner_index] else 1
        counter_strides, visit_count = [0] * len(loops), 1
        for index in reversed(range(len(loops))):
            if is_reduced[index] and index != inner_index:
                counter_strides[index] = visit_count * counter_step
                visit_count *= loops[index].extent
            elif is_reduced[index] and panel_loops:
                counter_strides[index] = visit_count
                visit_count *= -(-self.inner_loop.extent // STRIP_LENGTH)
        terms_per_visit = count_iterations(self.window_loops)
        is_long_sum = (
            output.is_float_sum
            and visit_count * terms_per_visit > get_target().max_sequential_terms
        )
        is_widened = output.element_type != self.specs[output.array_index].element_type
        if output.read_index is None or visit_count == 1 or not (is_long_sum or is_widened):
            return

        # The loops outside all reductions reuse the same accumulators.
        buffer_strides, size = [0] * len(loops), 1
        outer_indices = range(is_reduced.index(True), inner_index)
        for index in (*range(inner_index, len(loops)), *reversed(outer_indices)):
            if not is_reduced[index]:
                buffer_strides[index] = size
                size *= loops[index].extent
        elements_per_line = CACHE_LINE_BYTES // get_byte_width(output.element_type)
        visits_per_run = get_target().cascade_run_length >> (terms_per_visit.bit_length() - 1)
        run_length = max(1, visits_per_run) if is_long_sum else visit_count
        cascade = CascadeSum(
            output.element_type,
            visit_count,
            run_length,
            -(-size // elements_per_line) * elements_per_line,
        )

        stream = len(self.inner_loop.strides)
        loops = [
            StridedLoop(loop.extent, (*loop.strides, *strides))
            for loop, *strides in zip(loops, buffer_strides, counter_strides)
        ]
        self.outer_loops, self.inner_loop = loops[:inner_index], loops[inner_index]
        self.panel_loop = loops[-1] if panel_loops else None
        self.window_loops = [
            StridedLoop(extent, (*strides, 0, 0)) for extent, strides in self.window_loops
        ]
        self.streams += [stream, stream + 1]
        self.source_streams[output.read_index] = stream
        self.buffers[output] = AccumulatorBuffer(stream, stream + 1, counter_step, cascade)

    def get_accumulator_stream(self, output: ScheduledOutput) -> int:
        return self.buffers[output].stream if output in self.buffers else output.array_index

    def get_reduced_outputs(self, loop: StridedLoop) -> list[ScheduledOutput]:
        return [output for output in self.outputs if loop.strides[output.array_index] == 0]

    def _is_sequential(self, loop: StridedLoop) -> bool:
        return any(output.identity is None for output in self.get_reduced_outputs(loop))

    def _order_loops(self, space: IterationSpace) -> list[StridedLoop]:
        """Sort the loops by stride, but preserve the relative order of sequential loops."""
        loops: list[StridedLoop] = []
        for dim, (extent, strides) in enumerate(space.loops):
            strides = (*strides, *(int(d == dim) for d in range(len(space.loops))))
            used_strides = tuple(stride * (i in self.streams) for i, stride in enumerate(strides))
            loops.append(StridedLoop(extent, used_strides))
        sequential = (loop for loop in loops if loop.extent != 1 and self._is_sequential(loop))
        loops = merge_loops(
            next(sequential) if self._is_sequential(x) else x for x in sort_loops_by_stride(loops)
        )
        return loops or [StridedLoop(1, (1,) * (self.streams[-1] + 1))]

    def _choose_inner_loop_index(self) -> int:
        outer_sequential_indices = [
            i for i, loop in enumerate(self.outer_loops) if self._is_sequential(loop)
        ][:-1]
        candidates = [
            i for i in reversed(range(len(self.outer_loops))) if i not in outer_sequential_indices
        ]
        return min(candidates, key=lambda i: self._estimate_inner_loop_cost(self.outer_loops[i]))

    def _get_gathered_arrays(self, loop: StridedLoop) -> list[int]:
        """Return the indices of the arrays whose stride in `loop` requires a load per lane."""
        return [a for a in self.array_indices if abs(loop.strides[a]) > MAX_SHUFFLE_STRIDE]

    def _estimate_inner_loop_cost(self, loop: StridedLoop) -> float:
        """Estimate the instructions per iteration if `loop` is innermost."""
        lane_count = (
            1 if self._is_sequential(loop) else min(loop.extent, get_target().cpu.vector_bytes // 4)
        )
        strided_store_count = sum(
            abs(loop.strides[output.array_index]) > 1 for output in self.outputs
        )
        setup_cost = 20 if self.get_reduced_outputs(loop) else 4
        gather_count = len(self._get_gathered_arrays(loop))
        return (
            self.body.estimated_instruction_count / lane_count
            + 2 * (gather_count + strided_store_count)
            + setup_cost / loop.extent
        )

    def _extract_window_loops(self) -> list[StridedLoop]:
        window = [loop for loop in self.outer_loops if self.get_reduced_outputs(loop)]
        if (
            self.get_reduced_outputs(self.inner_loop)
            or count_iterations(window) > get_target().max_unrolled_window
            or any(self.get_reduced_outputs(loop) != self.outputs for loop in window)
        ):
            return []
        self.outer_loops = [loop for loop in self.outer_loops if loop not in window]
        return window

    def get_transposed_arrays(self, panel_loop: StridedLoop) -> list[int]:
        """Return the indices of the inputs to load in transposed tiles of `panel_loop`."""
        written = [output.array_index for output in self.outputs]
        return [
            a
            for a in self._get_gathered_arrays(self.inner_loop)
            if panel_loop.strides[a] == 1 and a not in written
        ]

    def _extract_panel_loop(self) -> StridedLoop | None:
        for i, loop in enumerate(self.outer_loops):
            is_large = min(loop.extent, self.inner_loop.extent) >= _MIN_TRANSPOSE_EXTENT
            if is_large and self.get_transposed_arrays(loop) and not self._is_sequential(loop):
                return self.outer_loops.pop(i)
        return None

    @property
    def parallel_loops(self) -> list[StridedLoop]:
        loops = (*self.outer_loops, self.panel_loop, self.inner_loop)
        return [loop for loop in loops if loop and not self.get_reduced_outputs(loop)]

    def choose_lane_count(self, loop: StridedLoop) -> int:
        """Return the vector width for `loop`: usually several registers, to hide latency."""
        if self._is_sequential(loop):
            return 1
        instructions = [
            instruction
            for instruction in self.body.instructions
            if instruction.name != "arith.constant"
        ]
        if self._get_gathered_arrays(loop) or any(map(is_library_call, instructions)):
            return get_target().cpu.vector_bytes // 4
        max_element_bytes = max(
            (
                get_byte_width(get_register_type(instruction.element_type))
                for instruction in instructions
            ),
            default=4,
        )
        if any(instruction.name.startswith("math") for instruction in instructions):
            register_count = 4 if self.work >= get_target().min_unrolled_work else 2
        else:
            register_count = (
                4
                if len(instructions) <= _MAX_SHORT_BODY_LENGTH and self.get_reduced_outputs(loop)
                else 2
            )
        return register_count * get_target().cpu.vector_bytes // max(max_element_bytes, 2)

    def should_prefetch(self, array_index: int) -> bool:
        """Return True if the array at `array_index` is too large for a core's private caches."""
        spec = self.specs[array_index]
        element_count = prod(size for size, stride in zip(spec.shape, spec.strides) if stride)
        return element_count * spec.dtype.itemsize >= get_target().min_prefetch_bytes

    def uses_nontemporal_stores(self, output: ScheduledOutput) -> bool:
        spec, inner = self.specs[output.array_index], self.inner_loop
        itemsize = spec.dtype.itemsize
        is_long_row = inner.strides[output.array_index] == 1 and inner.extent * itemsize >= 1024
        is_written_once = output.read_index is None and not (self.window_loops or self.panel_loop)
        return (
            is_long_row
            and is_written_once
            and spec.size * itemsize >= get_target().min_streaming_store_bytes
        )
