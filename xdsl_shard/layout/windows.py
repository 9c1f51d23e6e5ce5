"""Set operations on windows of one tensor, computed per dimension for all devices at once."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from xdsl_shard.layout.boxes import intersect_boxes, subtract_box
from xdsl_shard.layout.grid import Grid
from xdsl_shard.layout.integers import Integer, are_static
from xdsl_shard.layout.layout import REPLICATED, Layout, Span, get_intervals, make_canonical_span

_Bounds = tuple[np.ndarray, np.ndarray]

_MIN_SHIFT_TOLERANCE = 8
"""Windows whose bounds differ by at most this many elements are near for any shard size."""


def _is_static_dim(layout: Layout, dim: int) -> bool:
    size = layout.shape[dim]
    return are_static(size) and layout.spans[dim].is_static(layout.grid, size)


def _get_bounds(layout: Layout, dim: int) -> _Bounds:
    return get_intervals(layout.spans[dim], layout.grid, layout.shape[dim])


def _replace_bounds(layout: Layout, dim: int, starts: Integer, stops: Integer) -> Layout:
    span = make_canonical_span(
        layout.spans[dim].axes, starts, stops, layout.grid, layout.shape[dim]
    )
    return layout.with_span(dim, span)


def _find_differing_dims(a: Layout, b: Layout) -> list[int]:
    return [dim for dim, (x, y) in enumerate(zip(a.spans, b.spans)) if x != y]


@lru_cache(maxsize=4096)
def clip_layout(layout: Layout) -> Layout:
    """Return `layout` clipped to the tensor's bounds. Dynamic dimensions are unchanged."""
    for dim, span in enumerate(layout.spans):
        if (span.bounds is not None or span.has_halo) and _is_static_dim(layout, dim):
            layout = _replace_bounds(
                layout, dim, *np.clip(_get_bounds(layout, dim), 0, layout.shape[dim])
            )
    return layout


def is_in_bounds(layout: Layout) -> bool:
    """Return True if every box of `layout` provably lies inside the tensor."""
    block_flags = (span.bounds is None and not span.has_halo for span in layout.spans)
    return all(
        is_block
        or (
            _is_static_dim(layout, dim)
            and np.min(bounds := _get_bounds(layout, dim)) >= 0
            and np.max(bounds) <= size
        )
        for dim, (is_block, size) in enumerate(zip(block_flags, layout.shape))
    )


def _span_contains(outer: Span, inner: Span, grid: Grid, size: Integer) -> bool:
    if outer == inner or outer.without_halo() == inner:
        return True
    if not (are_static(size) and outer.is_static(grid, size) and inner.is_static(grid, size)):
        return outer == REPLICATED and inner.bounds is None and not inner.has_halo
    axes = sorted({*outer.axes, *inner.axes})
    device = dict(zip(axes, np.ix_(*(range(grid.shape[axis]) for axis in axes))))
    coordinates = [device.get(axis, 0) for axis in range(len(grid.shape))]
    low, high = outer.get_interval(grid, size, grid.get_position(coordinates, outer.axes))
    start, stop = inner.get_interval(grid, size, grid.get_position(coordinates, inner.axes))
    return bool(np.all((start == stop) | ((low <= start) & (stop <= high))))


def contains_layout(outer: Layout, inner: Layout) -> bool:
    """Return True if each device's `outer` box provably contains its `inner` box."""
    return all(
        _span_contains(a, b, outer.grid, size)
        for a, b, size in zip(outer.spans, inner.spans, outer.shape)
    )


def are_near(a: Layout, b: Layout) -> bool:
    """Return True if `a` is approximately a shift of `b`, so their hull is not much larger."""
    if a.split_axes != b.split_axes:
        return False
    for dim in _find_differing_dims(a, b):
        if not (_is_static_dim(a, dim) and _is_static_dim(b, dim)):
            return False
        (a_start, a_stop), (b_start, b_stop) = _get_bounds(a, dim), _get_bounds(b, dim)
        min_size = np.minimum(a_stop - a_start, b_stop - b_start)
        distance = np.maximum(abs(a_start - b_start), abs(a_stop - b_stop))
        if np.any((min_size > 0) & (distance > np.maximum(min_size, _MIN_SHIFT_TOLERANCE))):
            return False
    return True


def compute_hull(a: Layout, b: Layout) -> Layout:
    """Return each device's bounding box of `a` and `b`, which must satisfy `are_near`."""
    for dim in _find_differing_dims(a, b):
        (a_start, a_stop), (b_start, b_stop) = _get_bounds(a, dim), _get_bounds(b, dim)
        cases = [b_start == b_stop, a_start == a_stop]
        starts = np.select(cases, [a_start, b_start], np.minimum(a_start, b_start))
        stops = np.select(cases, [a_stop, b_stop], np.maximum(a_stop, b_stop))
        a = _replace_bounds(a, dim, starts, stops)
    return a


def _is_hull_exact(a: Layout, b: Layout) -> bool:
    """Return True if the hull of `a` and `b` equals their union."""
    if len(dims := _find_differing_dims(a, b)) != 1:
        return not dims
    (a_start, a_stop), (b_start, b_stop) = _get_bounds(a, dims[0]), _get_bounds(b, dims[0])
    either_empty = (a_start == a_stop) | (b_start == b_stop)
    return bool(np.all(either_empty | ((a_start <= b_stop) & (b_start <= a_stop))))


def _subtract_window(window: Layout, excluded: Layout) -> Iterator[Layout]:
    """Yield disjoint windows that cover `window` minus `excluded`."""
    dims = _find_differing_dims(window, excluded)
    box, excluded_box = (
        tuple(_get_bounds(layout, dim) for dim in dims) for layout in (window, excluded)
    )
    if any(np.array_equal(*bounds) for bounds in intersect_boxes(box, excluded_box)):
        yield window
        return
    for remainder in subtract_box(box, excluded_box):
        if not any(np.array_equal(*bounds) for bounds in remainder):
            layout = window
            for dim, bounds in zip(dims, remainder):
                layout = _replace_bounds(layout, dim, *bounds)
            yield layout


def are_comparable(windows: Sequence[Layout]) -> bool:
    """Return True if every dimension in which `windows` differ is static."""
    dims = {dim for window in windows for dim in _find_differing_dims(window, windows[0])}
    return all(_is_static_dim(window, dim) for window in windows for dim in dims)


def compute_disjoint_union(windows: Sequence[Layout]) -> list[Layout]:
    """
    Return a small set of disjoint windows that cover `windows`, which must be near each other.
    """
    unions: list[Layout] = []
    for window in windows:
        while (other := next((x for x in unions if _is_hull_exact(x, window)), None)) is not None:
            unions.remove(other)
            window = compute_hull(other, window)
        unions.append(window)
    disjoint: list[Layout] = []
    for index, window in enumerate(unions):
        fragments = [window]
        for previous in unions[:index]:
            fragments = [
                rest for fragment in fragments for rest in _subtract_window(fragment, previous)
            ]
        disjoint += fragments
    return disjoint


def compute_halo_widths(core: Layout, window: Layout, dim: int) -> tuple[Integer, Integer] | None:
    """Return the smallest halo around `core` that covers `window` in `dim`, or None if unknown."""
    core_span, window_span = core.spans[dim], window.spans[dim]
    if window_span.without_halo() == core_span:
        return window_span.halo
    if window_span.axes != core_span.axes or not (
        _is_static_dim(core, dim) and _is_static_dim(window, dim)
    ):
        return None
    (low, high), (start, stop) = _get_bounds(core, dim), _get_bounds(clip_layout(window), dim)
    is_nonempty = start < stop
    return int(np.max(low - start, where=is_nonempty, initial=0)), int(
        np.max(stop - high, where=is_nonempty, initial=0)
    )


def subdivide_dim(layout: Layout, dim: int, axes: Sequence[int]) -> Layout | None:
    """
    Return `layout` with each shard of `dim` block-distributed over `axes`.

    Return None if the resulting bounds would be dynamic.
    """
    span = layout.spans[dim]
    finer = layout.with_span(dim, Span((*span.axes, *axes)))
    if span == REPLICATED:
        return finer
    if not are_static(layout.grid.group_size(axes)) or not _is_static_dim(layout, dim):
        return None
    starts, stops = (bounds[:, None] for bounds in _get_bounds(layout, dim))
    positions = np.arange(layout.grid.group_size(axes))
    low, high = Span(tuple(axes)).get_core_interval(layout.grid, stops - starts, positions)
    return _replace_bounds(finer, dim, (starts + low).ravel(), (starts + high).ravel())


def gather_dim(layout: Layout, dim: int, axes: Sequence[int]) -> Layout | None:
    """
    Return `layout` with `dim` gathered over `axes`, which are its innermost grid axes.

    Return None if the resulting bounds would be dynamic.
    """
    outer_axes = layout.spans[dim].axes[: -len(axes)]
    coarser = layout.with_span(dim, Span(outer_axes))
    if not outer_axes:
        return coarser
    if not are_static(layout.grid.group_size(axes)) or not _is_static_dim(layout, dim):
        return None
    (starts, stops), group_size = _get_bounds(layout, dim), layout.grid.group_size(axes)
    return _replace_bounds(coarser, dim, starts[::group_size], stops[group_size - 1 :: group_size])
