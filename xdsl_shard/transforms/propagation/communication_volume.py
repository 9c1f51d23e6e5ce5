"""Estimates of the communication volume of resharding, for comparing splits."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from xdsl_shard.layout import Exchange, Grid, Layout, Span
from xdsl_shard.layout.boxes import get_box_volume, intersect_boxes
from xdsl_shard.layout.integers import are_static

# The values that estimates substitute for dynamic sizes.
_ASSUMED_DIM_SIZE = 256
_ASSUMED_AXIS_SIZE = 2


def estimate_static_grid(grid: Grid) -> Grid:
    return replace(
        grid, shape=tuple(n if are_static(n) else _ASSUMED_AXIS_SIZE for n in grid.shape)
    )


def estimate_static_layout(layout: Layout) -> Layout:
    """Return `layout` with assumed values for dynamic sizes, and without dynamic shard offsets."""
    if layout.is_static:
        return layout
    return Layout(
        estimate_static_grid(layout.grid),
        tuple(size if are_static(size) else _ASSUMED_DIM_SIZE for size in layout.shape),
        tuple(Span(span.axes) if span.has_dynamic_bounds else span for span in layout.spans),
    )


@lru_cache(maxsize=4096)
def count_resharded_elements(source: Layout, target: Layout) -> int:
    """Return the number of elements that all devices receive to reshard `source` to `target`."""
    if source.spans == target.spans or not source.axes:
        return 0
    source = estimate_static_layout(source)
    is_exact = target.is_static
    target = estimate_static_layout(replace(target, shape=source.shape))
    element_count = int(Exchange(source, target).count_received_elements().sum())
    return element_count if is_exact else element_count + (source.split_axes == target.split_axes)


@lru_cache(maxsize=4096)
def count_stored_elements(layout: Layout) -> int:
    """Return the number of in-bounds elements that all devices store in `layout`."""
    layout = estimate_static_layout(layout)
    box = intersect_boxes(layout.box(layout.grid.get_all_devices()), layout.global_box)
    return int(np.broadcast_to(get_box_volume(box), layout.grid.size).sum())
