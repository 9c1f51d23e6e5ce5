"""Digests of arrays, with which ranks check that they have the same values."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from xxhash import xxh3_64

_CHUNK_BYTES = 2**20
_SAMPLE_COUNT = 8
_SAMPLE_LENGTH = 16


def compute_digest(array: np.ndarray) -> int:
    """Return a 64-bit digest of the shape, element type and values, whatever the strides."""
    dtype = array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype
    state = xxh3_64(repr((array.shape, dtype.kind, dtype.itemsize)).encode())
    if not dtype.hasobject:
        for chunk in _iterate_chunks(array, dtype):
            state.update(np.ascontiguousarray(chunk, dtype).reshape(-1).view(np.uint8).data)
    return state.intdigest()


def _iterate_chunks(array: np.ndarray, dtype: np.dtype) -> Iterator[np.ndarray]:
    """Yield `array` in C order, in chunks that are either small or need no copy."""
    if array.nbytes <= _CHUNK_BYTES or (array.flags.c_contiguous and array.dtype == dtype):
        yield array
    elif row_count := _CHUNK_BYTES // (array.nbytes // len(array)):
        yield from (array[start : start + row_count] for start in range(0, len(array), row_count))
    else:
        yield from (chunk for row in array for chunk in _iterate_chunks(row, dtype))


def compute_sample_digest(array: Any) -> int:
    """Return a digest of a few short runs along the diagonal of a file-backed array."""
    shape = tuple(array.shape)
    samples = []
    for sample_index in range(_SAMPLE_COUNT):
        starts = [(size - 1) * sample_index // (_SAMPLE_COUNT - 1) for size in shape]
        lengths = [*[1] * (len(shape) - 1), _SAMPLE_LENGTH]
        index = tuple(
            slice(max(start + 1 - length, 0), start + 1) for start, length in zip(starts, lengths)
        )
        samples.append(np.asarray(array[index]).reshape(-1))
    return compute_digest(np.concatenate(samples))


def describe_values(array: np.ndarray, digest: int) -> str:
    """Describe `array` for an error message: by its value if it has one element, or `digest`."""
    if array.size == 1:
        return f"{array.dtype} {array.tolist()}"
    return f"{array.dtype}{list(array.shape)} with digest {digest:016x}"
