"""
Bind recorded steps to memory, so that they can be replayed with little overhead.

Every array of a step is at a fixed offset from a base: the scratch space, an input or a result.
When a base address changes, only the pointers and Python steps that depend on it are rebound.
"""

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from xdsl.ir import Operation

from xdsl_shard.codegen import ArraySpec, Kernel, KernelSequence, UnsupportedKernelError
from xdsl_shard.jit.buffers import (
    InputBuffer,
    MemoryPool,
    SymbolicBuffer,
    assign_offsets,
    create_array_view,
    find_aliasable_temporary,
    get_address,
    get_buffer,
)
from xdsl_shard.runtime.recording import Step

BufferRenaming = Mapping[SymbolicBuffer, SymbolicBuffer]

_MAX_CACHED_STEPS = 8
_SCRATCH_BASE = 0


class RecordedBody(NamedTuple):
    """The records of a loop or branch body, and the buffer renaming to run them with."""

    records: Sequence[StepRecord]
    renaming: BufferRenaming


@dataclass(eq=False, slots=True)
class StepRecord:
    """
    One traced effect of an op. `prepare` builds its step from each body's steps, then `arrays`.
    """

    op: Operation
    label: str
    prepare: Callable[..., Step]
    arrays: Sequence[np.ndarray]
    bodies: Sequence[RecordedBody] = ()
    compile_kernel: Callable[[list[ArraySpec]], Kernel] | None = None
    """Compiles a kernel that replaces the step, or raises `UnsupportedKernelError`."""
    written_indices: Sequence[int] = ()
    """The indices of the `arrays` that the kernel writes."""
    row_count: int = 0
    """The trip count of the kernel's outermost loop, or 0 unless its iterations are independent."""
    row_axes: Sequence[int | None] = ()
    """For each array, the axis that the outermost loop indexes."""
    accessed_views: Sequence[np.ndarray] = ()
    """The views of `arrays` that the step reads or writes. If empty, it may access all of them."""
    on_failure: Step | None = None
    """The step to run if the kernel fails. If None, a failure raises an error."""
    kernel: Kernel | None = None
    time: int = 0


class KernelInfo(NamedTuple):
    """The fields of a `StepRecord` that replay uses to call its kernel and handle a failure."""

    kernel: Kernel
    op: Operation
    on_failure: Step | None = None


class _ArrayLocation(NamedTuple):
    base_index: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype


@dataclass(eq=False)
class _PythonStep:
    prepare: Callable[..., Step]
    arrays: list[_ArrayLocation | np.ndarray]
    steps: list[Step]
    index: int
    base_indices: list[int]
    step_cache: dict[tuple[int, ...], Step] = field(default_factory=dict)

    def bind_addresses(self, addresses: Sequence[int]) -> None:
        """Set `steps[index]` to the step prepared for the base `addresses`."""
        key = tuple([addresses[base] for base in self.base_indices])
        if (step := self.step_cache.get(key)) is None:
            if len(self.step_cache) == _MAX_CACHED_STEPS:
                del self.step_cache[next(iter(self.step_cache))]
            arrays = (
                create_array_view(addresses[a.base_index] + a.offset, *a[2:])
                if isinstance(a, _ArrayLocation)
                else a
                for a in self.arrays
            )
            step = self.step_cache[key] = self.prepare(*arrays)
        self.steps[self.index] = step


def _walk_records(records: Sequence[StepRecord]) -> Iterator[StepRecord]:
    for record in records:
        yield record
        for inner in {id(body.records): body.records for body in record.bodies}.values():
            yield from _walk_records(inner)


def _compile_record(record: StepRecord) -> SymbolicBuffer | None:
    """Set `record.kernel` if it can be compiled. Return the kernel's scratch buffer, if any."""
    if record.compile_kernel is None:
        return None
    try:
        record.kernel = record.compile_kernel(
            [ArraySpec.from_array(array) for array in record.arrays]
        )
    except UnsupportedKernelError:
        return None
    if not record.kernel.scratch_bytes:
        return None
    scratch = SymbolicBuffer(record.kernel.scratch_bytes)
    scratch.first_use_time = scratch.last_use_time = record.time
    record.arrays = [*record.arrays, np.asarray(scratch)]
    return scratch


def run_kernels(
    sequence: KernelSequence, kernel_infos: Sequence[KernelInfo], *_tables: object
) -> None:
    """Run `sequence`, resuming after each handled failure. `_tables` are only kept alive."""
    row = -1
    while failure := sequence.run_from_row(row + 1):
        row, error_code = failure
        kernel, op, on_failure = kernel_infos[row]
        if on_failure is None:
            raise kernel.decode_error(error_code, op)  # pyright: ignore[reportArgumentType]
        on_failure()


def _format_records(records: Sequence[StepRecord], indent: str) -> Iterator[str]:
    for record in records:
        kind = "kernel" if record.kernel else "python"
        yield f"{indent}{kind} {record.label} ({record.op.name})"
        for inner in {id(body.records): body.records for body in record.bodies}.values():
            yield from _format_records(inner, indent + "  ")


class Replay:
    """Runs records on arrays shaped like `inputs`, and returns arrays shaped like `outputs`."""

    def __init__(
        self,
        records: Sequence[StepRecord],
        buffers: Sequence[SymbolicBuffer],
        inputs: Sequence[InputBuffer],
        outputs: Sequence[np.ndarray],
        pool: MemoryPool,
    ) -> None:
        scratch = [
            buffer for record in _walk_records(records) if (buffer := _compile_record(record))
        ]
        self.listing = list(_format_records(records, ""))
        output_buffers = [buffer for output in outputs if (buffer := get_buffer(output))]
        results = [b for b in dict.fromkeys(output_buffers) if not isinstance(b, InputBuffer)]
        locations = {buffer: (1 + i, -buffer.origin_offset) for i, buffer in enumerate(inputs)}
        locations = {**locations, **{b: (1 + len(inputs) + i, 0) for i, b in enumerate(results)}}
        temporaries = [
            b for b in (*buffers, *scratch) if b not in locations and b.first_use_time >= 0
        ]
        self._result_sizes = [buffer.size for buffer in results]
        for index, result in enumerate(results):
            if (aliased := find_aliasable_temporary(result, temporaries)) is not None:
                temporaries.remove(aliased)
                locations[aliased] = locations[result]
                self._result_sizes[index] = max(result.size, aliased.size)
        offsets, self.scratch_bytes = assign_offsets(temporaries)
        locations.update((b, (_SCRATCH_BASE, offset)) for b, offset in zip(temporaries, offsets))

        self._pool = pool
        pool.reserve(self.scratch_bytes, self._result_sizes)
        self._addresses = [0] * (1 + len(inputs) + len(results))
        self._pointers: list[list[tuple[ctypes.Array[ctypes.c_size_t], int, int]]]
        self._pointers = [[] for _ in self._addresses]
        self._python_steps: list[list[_PythonStep]] = [[] for _ in self._addresses]
        self._keep_alive: list[object] = []
        self._locations: dict[SymbolicBuffer, tuple[int, int]] = locations
        self._steps = self._build_steps(records, {})
        self._outputs = [self._locate_array(output, {}) for output in outputs]
        del self._locations

    def _locate_array(
        self, array: np.ndarray, renaming: BufferRenaming
    ) -> _ArrayLocation | np.ndarray:
        """Return the location of a placeholder. A constant `array` is returned unchanged."""
        if (buffer := get_buffer(array)) is None:
            return array
        base, start = self._locations[renaming.get(buffer, buffer)]
        offset = start + buffer.get_offset(array)
        return _ArrayLocation(base, offset, array.shape, array.strides, array.dtype)

    def _build_pointer_table(self, arrays: Sequence[_ArrayLocation | np.ndarray]) -> int:
        """Build a kernel's table of pointers to `arrays` and return its address."""
        table = (ctypes.c_size_t * (len(arrays) + 1))()  # Scratch has a slot even if unused.
        self._keep_alive.append(table)
        for index, array in enumerate(arrays):
            if isinstance(array, _ArrayLocation):
                self._pointers[array.base_index].append((table, index, array.offset))
            else:
                table[index] = get_address(array)
                self._keep_alive.append(array)
        return ctypes.addressof(table)

    def _build_steps(self, records: Sequence[StepRecord], renaming: BufferRenaming) -> list[Step]:
        """Return the steps of `records`, with consecutive kernels merged into one step."""
        steps: list[Step] = []
        rows: list[tuple[int, int]] = []
        kernel_infos: list[KernelInfo] = []
        for record, next_record in zip(records, [*records[1:], None]):
            arrays = [self._locate_array(array, renaming) for array in record.arrays]
            if record.kernel is None:
                self._add_python_step(record, arrays, renaming, steps)
                continue
            rows.append((record.kernel.address, self._build_pointer_table(arrays)))
            kernel_infos.append(KernelInfo(record.kernel, record.op, record.on_failure))
            if next_record is None or next_record.kernel is None:
                steps.append(partial(run_kernels, KernelSequence(rows), kernel_infos))
                rows, kernel_infos = [], []
        return steps

    def _add_python_step(
        self,
        record: StepRecord,
        arrays: list[_ArrayLocation | np.ndarray],
        renaming: BufferRenaming,
        steps: list[Step],
    ) -> None:
        bodies = [
            self._build_steps(
                inner, {**renaming, **{a: renaming.get(b, b) for a, b in body_renaming.items()}}
            )
            for inner, body_renaming in record.bodies
        ]
        base_indices = sorted({a.base_index for a in arrays if isinstance(a, _ArrayLocation)}) or [
            _SCRATCH_BASE
        ]
        step = _PythonStep(
            partial(record.prepare, *bodies), arrays, steps, len(steps), base_indices
        )
        steps.append(NotImplementedError)  # Replaced when the step is bound.
        for base in base_indices:
            self._python_steps[base].append(step)

    def _rebind_addresses(self, addresses: list[int]) -> None:
        """Update the pointers and Python steps whose base differs in `addresses`."""
        stale_steps: list[_PythonStep] = []
        previous, self._addresses = self._addresses, [0] * len(addresses)
        for base, address in enumerate(addresses):
            if address != previous[base]:
                for table, index, offset in self._pointers[base]:
                    table[index] = address + offset
                stale_steps += self._python_steps[base]
        for step in stale_steps:
            step.bind_addresses(addresses)
        self._addresses = addresses

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        pool = self._pool
        addresses = [pool.scratch.address, *map(get_address, inputs)]
        output_buffers: list[tuple[np.ndarray, int]] = []
        for size in self._result_sizes:
            allocation = pool.acquire_allocation(size)
            output_buffers.append((allocation.owner, allocation.offset))
            addresses.append(allocation.address)
        if addresses != self._addresses:
            self._rebind_addresses(addresses)
        for step in self._steps:
            step()
        outputs: list[np.ndarray] = []
        for output in self._outputs:
            if isinstance(output, _ArrayLocation):
                base, offset, shape, strides, dtype = output
                if base > len(inputs):
                    owner, start = output_buffers[base - len(inputs) - 1]
                    output = np.ndarray(shape, dtype, owner, start + offset, strides)
                else:
                    owner = inputs[base - 1]
                    output = create_array_view(
                        addresses[base] + offset, shape, strides, dtype, owner
                    )
            outputs.append(output)
        return outputs
