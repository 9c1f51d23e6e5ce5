"""Memory planning for recorded steps: symbolic buffers, offset assignment and a memory pool."""

import ctypes
import sys
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from math import prod

import numpy as np

from xdsl_shard.codegen import CACHE_LINE_BYTES
from xdsl_shard.codegen.target import get_target

PaddingWidths = tuple[tuple[int, int], ...]
"""The low and high padding of each dimension, in elements."""

_WORD_BYTES = ctypes.sizeof(ctypes.c_size_t)
_DATA_FIELDS = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_size_t))
"""`_DATA_FIELDS[id(x) // _WORD_BYTES]` is the first word after the object header of `x`."""


def get_address(array: np.ndarray) -> int:
    """
    Return `array.ctypes.data`, ten times faster. It is the first field in NumPy's array struct.
    """
    return _DATA_FIELDS[id(array) // _WORD_BYTES]


def _align_size(size: int) -> int:
    return -(-size // CACHE_LINE_BYTES) * CACHE_LINE_BYTES


class MemoryRegion:
    """`size` bytes at `address`, which are valid while `owner` is alive."""

    def __init__(self, address: int, size: int, owner: object) -> None:
        self.owner = owner
        self.address = address
        self.size = size

    @property
    def __array_interface__(self) -> dict[str, object]:
        shape = (self.size,)
        return {"data": (self.address, False), "shape": shape, "typestr": "|u1", "version": 3}


def compute_byte_extent(
    shape: Sequence[int], strides: Sequence[int], itemsize: int
) -> tuple[int, int]:
    """Return how many bytes of a strided array precede its first element, and how many it spans."""
    if 0 in shape:
        return 0, 0
    spans = [(size - 1) * stride for size, stride in zip(shape, strides)]
    return -sum(n for n in spans if n < 0), sum(map(abs, spans)) + itemsize


def create_array_view(
    address: int,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: np.dtype,
    owner: object = None,
) -> np.ndarray:
    """
    Return an array at `address` that references only `owner`, so bound steps retain no memory.
    """
    origin_offset, size = compute_byte_extent(shape, strides, dtype.itemsize)
    return np.ndarray(
        shape,
        dtype,
        np.asarray(MemoryRegion(address - origin_offset, size, owner)),
        origin_offset,
        strides,
    )


class SymbolicBuffer(MemoryRegion):
    """A buffer with no run-time address yet. Its views are placeholders and are never accessed."""

    def __init__(self, size: int) -> None:
        pages = np.empty(size, np.uint8)
        super().__init__(get_address(pages), size, pages)
        self.reference_count = 0
        """The number of live values that are views of this buffer."""
        self.first_use_time = self.last_use_time = -1
        """The times of the first and last steps that use this buffer, or -1 if it is unused."""

    def get_offset(self, array: np.ndarray) -> int:
        return get_address(array) - self.address if array.size else 0

    def create_view(
        self, offset: int, shape: Sequence[int], strides: Sequence[int] | None, dtype: np.dtype
    ) -> np.ndarray:
        return np.ndarray(shape, dtype, np.asarray(self), offset, strides)


class InputBuffer(SymbolicBuffer):
    """Represents an input array of a segment, which the caller owns."""

    def __init__(self, like: np.ndarray) -> None:
        self.origin_offset, size = compute_byte_extent(like.shape, like.strides, like.itemsize)
        super().__init__(size)


class OwnedBuffer(SymbolicBuffer):
    """A buffer allocated for one array, its core, with padding reserved for in-place pads."""

    def __init__(
        self, shape: Sequence[int], dtype: np.dtype, padding: PaddingWidths, site: Hashable | None
    ) -> None:
        self.shape, self.dtype, self.padding = tuple(shape), dtype, padding
        self.site = site
        """The allocation site, from which `Tracer.request_padding` can request more padding."""
        self._padded_shape = tuple(low + size + high for size, (low, high) in zip(shape, padding))
        super().__init__(prod(self._padded_shape) * dtype.itemsize)
        self.used_padding: PaddingWidths = ((0, 0),) * len(shape)
        """The part of `padding` that live values may cover."""

    def get_padded_view(self, widths: PaddingWidths) -> np.ndarray:
        """Return a view of the core extended by `widths`, which may be negative."""
        window = (
            slice(start - low, start + size + high)
            for size, (start, _), (low, high) in zip(self.shape, self.padding, widths)
        )
        return self.create_view(0, self._padded_shape, None, self.dtype)[(*window, ...)]

    def align_padding(self, widths: PaddingWidths) -> PaddingWidths:
        """
        Increase `widths` so that each row of the core starts on a cache line, if rows are long.
        """
        *outer_widths, (low, high) = widths
        low, high = max(low, 0), max(high, 0)
        line_length, row_length = CACHE_LINE_BYTES // self.dtype.itemsize, self.shape[-1]
        if not outer_widths or row_length < 8 * line_length:
            return widths
        return (
            *outer_widths,
            (low + -low % line_length, high + -(row_length + high) % line_length),
        )

    def get_core(self) -> np.ndarray:
        return self.get_padded_view(((0, 0),) * len(self.shape))

    def reclaim_core(self) -> np.ndarray:
        """
        Reset `used_padding` and return the core, for a new value that is the buffer's only user.
        """
        self.used_padding = ((0, 0),) * len(self.shape)
        return self.get_core()

    def compute_padding_widths(self, array: np.ndarray) -> PaddingWidths | None:
        """
        Invert `get_padded_view`. Return None if `array` is not a unit-step box of this buffer.
        """
        padded = self.create_view(0, self._padded_shape, None, self.dtype)
        if array.strides != padded.strides or array.dtype != self.dtype or not array.size:
            return None
        offset = self.get_offset(array)
        widths: list[tuple[int, int]] = []
        for stride, size, core_size, (low, high) in zip(
            padded.strides, array.shape, self.shape, self.padding
        ):
            start, offset = divmod(offset, stride)
            widths.append((low - start, start + size - low - core_size))
            if widths[-1][1] > high:
                return None
        return tuple(widths)

    def is_core(self, array: np.ndarray) -> bool:
        return self.compute_padding_widths(array) == ((0, 0),) * len(self.shape)


def get_buffer(value: object) -> SymbolicBuffer | None:
    """Return the buffer that `value` is a view of, or None if `value` is not a placeholder."""
    while isinstance(value, np.ndarray):
        value = value.base
    return value if isinstance(value, SymbolicBuffer) else None


def assign_offsets(buffers: Sequence[SymbolicBuffer]) -> tuple[list[int], int]:
    """
    Return offsets at which simultaneously live `buffers` do not overlap, and the total size.

    Allocation is first-fit, in order of decreasing size.
    """
    offsets = [0] * len(buffers)
    first, last, start, end = np.zeros((4, len(buffers)), np.int64)
    for assigned_count, index in enumerate(
        sorted(range(len(buffers)), key=lambda i: -buffers[i].size)
    ):
        buffer = buffers[index]
        size, offset = _align_size(buffer.size), 0
        conflicts = np.flatnonzero(
            (first[:assigned_count] <= buffer.last_use_time)
            & (last[:assigned_count] >= buffer.first_use_time)
        )
        for low, high in sorted(zip(start[conflicts].tolist(), end[conflicts].tolist())):
            if offset + size <= low:
                break
            offset = max(offset, high)
        offsets[index] = start[assigned_count] = offset
        first[assigned_count] = buffer.first_use_time
        last[assigned_count] = buffer.last_use_time
        end[assigned_count] = offset + size
    return offsets, int(end.max(initial=0))


def find_aliasable_temporary(
    result: SymbolicBuffer, temporaries: Sequence[SymbolicBuffer]
) -> SymbolicBuffer | None:
    """
    Return a temporary of similar size that is dead before a large `result` is first used.

    The temporary can then use the memory of `result`.
    """
    if result.size < get_target().min_aliased_result_bytes:
        return None
    sizes = range(result.size // 2, result.size * 9 // 8)
    candidates = (
        temporary
        for temporary in temporaries
        if temporary.last_use_time < result.first_use_time and temporary.size in sizes
    )
    return max(candidates, key=lambda buffer: buffer.size, default=None)


class Allocation:
    """Memory aligned to a cache line. Every array that uses it holds a reference to `owner`."""

    __slots__ = ("address", "offset", "owner", "size")

    def __init__(self, size: int) -> None:
        self.size = size
        self.owner = np.empty(size + CACHE_LINE_BYTES, np.uint8)
        self.offset = -get_address(self.owner) % CACHE_LINE_BYTES
        self.address = get_address(self.owner) + self.offset

    def get_reference_count(self) -> int:
        return sys.getrefcount(self.owner)


_UNUSED_REFERENCE_COUNT = Allocation(0).get_reference_count()


class MemoryPool:
    """One device's memory: the scratch space that all replays share, and their result buffers."""

    def __init__(self) -> None:
        self.scratch = Allocation(0)
        self._free_lists: dict[int, deque[Allocation]] = defaultdict(lambda: deque(maxlen=2))

    def reserve(self, scratch_size: int, result_sizes: Sequence[int]) -> None:
        """
        Reserve capacity for one more replay, whose previous results may be live when it reruns.
        """
        if scratch_size > self.scratch.size:
            self.scratch = Allocation(scratch_size)
        for size in result_sizes:
            free_list = self._free_lists[size]
            self._free_lists[size] = deque(free_list, (free_list.maxlen or 0) + 2)

    def acquire_allocation(self, size: int) -> Allocation:
        """Return `size` bytes that no array references. Reference them before the next call."""
        free_list = self._free_lists[size]
        for _ in range(len(free_list)):
            free_list.rotate(-1)
            if free_list[-1].get_reference_count() == _UNUSED_REFERENCE_COUNT:
                return free_list[-1]
        free_list.append(Allocation(size))
        return free_list[-1]

    def clear_free_lists(self) -> None:
        self._free_lists.clear()
