"""Boxes of global indices. Each dimension has `start <= stop`; equality makes the box empty."""

from math import prod

from xdsl_shard.layout.integers import Integer, clamp, maximum

type Interval = tuple[Integer, Integer]
"""A half-open range `(start, stop)`."""

type Box = tuple[Interval, ...]


def get_block_interval(size: Integer, block_count: Integer, block_index: Integer) -> Interval:
    """
    Return the interval of block `block_index` in the block distribution of `size` elements.

    Each block has `size // block_count` elements, and the last `size % block_count` have one more.
    """
    base_size, remainder = size // block_count, size % block_count

    def get_offset(index: Integer) -> Integer:
        if isinstance(remainder, int) and remainder == 0:
            return index * base_size
        return index * base_size + maximum(index - (block_count - remainder), 0)

    return get_offset(block_index), get_offset(block_index + 1)


def get_box_shape(box: Box) -> tuple[Integer, ...]:
    return tuple(stop - start for start, stop in box)


def get_box_volume(box: Box) -> Integer:
    return prod(get_box_shape(box))


def intersect_boxes(box: Box, bounds: Box) -> Box:
    """Return the intersection of `box` and `bounds`, which lies within `bounds` even if empty."""
    return tuple(
        (clamp(start, low, high), clamp(stop, low, high))
        for (start, stop), (low, high) in zip(box, bounds)
    )


def subtract_box(box: Box, excluded: Box) -> list[Box]:
    """Return `box` minus `excluded` as two disjoint, often empty, boxes per dimension."""
    overlap = intersect_boxes(excluded, box)
    return [
        (*overlap[:dim], side, *box[dim + 1 :])
        for dim, ((start, stop), (low, high)) in enumerate(zip(box, overlap))
        for side in ((start, low), (high, stop))
    ]


def get_box_slices(box: Box, array_box: Box) -> tuple[slice, ...]:
    """Return the slices that select `box` from an array that stores `array_box`."""
    return tuple(
        slice(start - origin, stop - origin) for (start, stop), (origin, _) in zip(box, array_box)
    )
