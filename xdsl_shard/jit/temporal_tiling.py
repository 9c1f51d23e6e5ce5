"""
Temporal tiling: run several loop iterations in one pass over memory.

Kernels are split into tiles of rows, and each tile runs as soon as the rows that it accesses are
ready. For a stencil this forms a wavefront that runs all the iterations while its rows are in
cache. Rows near a shard boundary wait for the halo exchanges, which run in program order. Nothing
is recomputed and no message changes.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, groupby, repeat
from typing import NamedTuple

import numpy as np

from xdsl_shard.codegen import ArraySpec, KernelSequence, UnsupportedKernelError
from xdsl_shard.codegen.target import get_target
from xdsl_shard.jit.buffers import (
    OwnedBuffer,
    SymbolicBuffer,
    compute_byte_extent,
    get_address,
    get_buffer,
)
from xdsl_shard.jit.replay import BufferRenaming, KernelInfo, Step, StepRecord, run_kernels

_UNTILED_KEY_STRIDE = 1 << 40
"""Tasks run in key order: this value per preceding untiled record, plus the row waited for."""


class _TiledRecord(NamedTuple):
    """
    A record split into tiles of rows. The last tile may be shorter, so it has a separate kernel.
    """

    start_rows: np.ndarray
    first_tile: list[np.ndarray]
    last_tile: list[np.ndarray]
    kernel_infos: tuple[KernelInfo, KernelInfo]


class _TileTask(NamedTuple):
    """One tile of `record`, or the entire record if `kernel_info` is None."""

    key: int
    record: StepRecord
    start_row: int = 0
    kernel_info: KernelInfo | None = None


class _AccessHistory:
    """For each panel of rows in a buffer, the keys of the last tasks to write and to access it."""

    def __init__(self, buffer: SymbolicBuffer) -> None:
        strides = buffer.get_core().strides if isinstance(buffer, OwnedBuffer) else ()
        row_bytes = max(1, strides[0] if strides else buffer.size)
        self.base_address = buffer.address
        self.panel_bytes = row_bytes * max(1, get_target().tiling_tile_bytes // 16 // row_bytes)
        self.write_keys, self.access_keys = np.zeros(
            (2, buffer.size // self.panel_bytes + 1), np.int64
        )

    def find_overlapping_panels(
        self, first_tile: np.ndarray, last_tile: np.ndarray, tile_count: int
    ) -> tuple[np.ndarray, ...]:
        """
        Return the tile indices and panel indices of all overlapping pairs.

        Every tile except `last_tile` is a translation of `first_tile`.
        """
        tile_stride = (get_address(last_tile) - get_address(first_tile)) // max(1, tile_count - 1)
        origin_offset, size = np.repeat(
            [compute_byte_extent(x.shape, x.strides, x.itemsize) for x in (first_tile, last_tile)],
            [tile_count - 1, 1],
            0,
        ).T
        low = (
            get_address(first_tile)
            - self.base_address
            + tile_stride * np.arange(tile_count)
            - origin_offset
        )
        starts, stops = low // self.panel_bytes, (low + size - 1) // self.panel_bytes + 1
        tile_indices = np.repeat(np.arange(tile_count), stops - starts)
        return tile_indices, np.arange(len(tile_indices)) + (stops - np.cumsum(stops - starts))[
            tile_indices
        ]


def _rename_buffer(array: np.ndarray, renaming: BufferRenaming) -> np.ndarray:
    if (buffer := get_buffer(array)) not in renaming or buffer is None:
        return array
    return renaming[buffer].create_view(
        buffer.get_offset(array), array.shape, array.strides, array.dtype
    )


def _slice_tile(record: StepRecord, start: int, height: int) -> list[np.ndarray]:
    """
    Return the views of `record.arrays` for the tile of `height` rows at row `start`.

    An array with more than `row_count` rows, such as a convolution's input, keeps the extra rows.
    """
    height = min(height, record.row_count - start)
    return [
        array
        if axis is None
        else array[
            (
                *[slice(None)] * axis,
                slice(start, start + height + array.shape[axis] - record.row_count),
            )
        ]
        for array, axis in zip(record.arrays, record.row_axes)
    ]


def _split_into_tiles(record: StepRecord) -> _TiledRecord | None:
    """
    Split `record` into tiles of rows and compile their kernels, or return None if unsupported.
    """
    if record.compile_kernel is None or not record.row_count:
        return None
    written = record.arrays[record.written_indices[0]]
    axis = record.row_axes[record.written_indices[0]] or 0
    height = min(
        record.row_count,
        max(1, get_target().tiling_tile_bytes // max(1, abs(written.strides[axis]))),
    )
    start_rows = np.arange(0, record.row_count, height)
    end_tiles = _slice_tile(record, 0, height), _slice_tile(record, int(start_rows[-1]), height)
    try:
        first_kernel, last_kernel = (
            record.compile_kernel([ArraySpec.from_array(array) for array in tile])
            for tile in end_tiles
        )
    except UnsupportedKernelError:
        return None
    if first_kernel.scratch_bytes or last_kernel.scratch_bytes:
        return None
    return _TiledRecord(
        start_rows,
        *end_tiles,
        (KernelInfo(first_kernel, record.op), KernelInfo(last_kernel, record.op)),
    )


def _schedule_tasks(records: Sequence[StepRecord]) -> Iterator[_TileTask]:
    """
    Yield the tasks of `records`. A task's key is at least that of every earlier conflicting task.
    """
    accesses: dict[SymbolicBuffer, _AccessHistory] = {}

    def register_accesses(
        keys: np.ndarray,
        end_tiles: Iterable[tuple[np.ndarray, np.ndarray]],
        written_indices: Sequence[int],
    ) -> list[int]:
        """Raise `keys` to satisfy dependencies, for all the independent tiles of one record."""
        regions: list[tuple[_AccessHistory, np.ndarray, np.ndarray, bool]] = []
        for index, (first, last) in enumerate(end_tiles):
            if first.size and (buffer := get_buffer(first)):
                history = accesses.get(buffer) or accesses.setdefault(
                    buffer, _AccessHistory(buffer)
                )
                tile_indices, panel_indices = history.find_overlapping_panels(
                    first, last, len(keys)
                )
                regions.append(
                    (history, tile_indices, panel_indices, is_write := index in written_indices)
                )
                np.maximum.at(
                    keys,
                    tile_indices,
                    (history.access_keys if is_write else history.write_keys)[panel_indices],
                )
        for history, tile_indices, panel_indices, is_write in regions:
            np.maximum.at(history.access_keys, panel_indices, keys[tile_indices])
            if is_write:
                np.maximum.at(history.write_keys, panel_indices, keys[tile_indices])
        return keys.tolist()

    untiled_key = 0
    for record in records:
        if (tiled := _split_into_tiles(record)) is None:
            untiled_key = untiled_key + _UNTILED_KEY_STRIDE
            arrays = record.accessed_views or record.arrays
            written_indices = record.written_indices or range(len(arrays))
            yield _TileTask(
                register_accesses(np.array([untiled_key]), zip(arrays, arrays), written_indices)[0],
                record,
            )
            continue
        keys = register_accesses(
            tiled.start_rows.copy(), zip(tiled.first_tile, tiled.last_tile), record.written_indices
        )
        kernel_infos = [*repeat(tiled.kernel_infos[0], len(keys) - 1), tiled.kernel_infos[1]]
        yield from map(_TileTask, keys, repeat(record), tiled.start_rows.tolist(), kernel_infos)


def _prepare_tiles(
    tasks: Sequence[_TileTask], records: Sequence[StepRecord], *arrays: np.ndarray
) -> Step:
    width = 1 + max(len(record.arrays) for record in records)
    origins, strides = np.zeros((2, len(records), width), np.intp)
    remaining = iter(arrays)
    for row, record in enumerate(records):
        for column, (axis, array) in enumerate(zip(record.row_axes, remaining)):
            origins[row, column] = get_address(array)
            strides[row, column] = 0 if axis is None else array.strides[axis]
    record_indices = {record: row for row, record in enumerate(records)}
    rows = [record_indices[task.record] for task in tasks]
    table = origins[rows] + np.array([[task.start_row] for task in tasks]) * strides[rows]
    kernel_infos = [task.kernel_info for task in tasks if task.kernel_info]
    pointers = count(get_address(table), table.strides[0])
    sequence = KernelSequence(
        [(info.kernel.address, pointer) for info, pointer in zip(kernel_infos, pointers)]
    )
    return partial(run_kernels, sequence, kernel_infos, table)


def tile_iterations(
    body: Sequence[StepRecord], iterations: Sequence[BufferRenaming]
) -> list[StepRecord]:
    """
    Return tiled records that run `body` once for each renaming in `iterations`.

    Return an empty list if `body` has control flow, or if too many tiles depend on untiled records.
    All the buffers of `body` must stay live while the returned records run.
    """
    if any(record.bodies for record in body):
        return []
    unrolled = [
        replace(
            record,
            arrays=[_rename_buffer(array, renaming) for array in record.arrays],
            accessed_views=[_rename_buffer(array, renaming) for array in record.accessed_views],
        )
        for renaming in iterations
        for record in body
    ]
    tasks = sorted(_schedule_tasks(unrolled), key=lambda task: task.key)
    is_independent = [task.key < _UNTILED_KEY_STRIDE for task in tasks if task.kernel_info]
    if not is_independent or sum(
        is_independent
    ) < get_target().tiling_min_independent_fraction * len(is_independent):
        return []
    tiled: list[StepRecord] = []
    for is_tiled, group in groupby(tasks, lambda task: task.kernel_info is not None):
        group_tasks = list(group)
        records = list(dict.fromkeys(task.record for task in group_tasks))
        if is_tiled:
            arrays = [array for record in records for array in record.arrays]
            records = [
                StepRecord(
                    records[-1].op, "tiles", partial(_prepare_tiles, group_tasks, records), arrays
                )
            ]
        tiled += records
    return tiled
