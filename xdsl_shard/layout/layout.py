"""Layouts, which map each device to the box of a tensor that it stores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from xdsl_shard.layout.boxes import Box, Interval, get_block_interval
from xdsl_shard.layout.grid import Axes, Device, Grid
from xdsl_shard.layout.integers import Expression, Integer, are_static, select_entry
lazy from xdsl_shard.report.drawing import render_layout_html, render_layout_text

if TYPE_CHECKING:
    from rich.text import Text


@dataclass(frozen=True)
class Span:
    """
    The distribution of one dimension: an interval for each device position along `axes`.

    `bounds` lists the intervals; None means the block distribution. The intervals of a sharding
    tile the dimension. Those of a window that an op reads may overlap, leave gaps or extend outside
    the tensor. `halo` has the low and high widths that are stored around every interval.
    """

    axes: Axes = ()
    bounds: tuple[Interval, ...] | None = None
    halo: Interval = (0, 0)

    @staticmethod
    def from_offsets(axes: Axes, offsets: Sequence[Integer]) -> Span:
        return Span(axes, tuple(pairwise(offsets)))

    @property
    def has_halo(self) -> bool:
        return self.halo != (0, 0)

    def without_halo(self) -> Span:
        return Span(self.axes, self.bounds) if self.has_halo else self

    def get_core_interval(self, grid: Grid, size: Integer, position: Integer) -> Interval:
        """Return the interval at `position`, excluding the halo."""
        if self.bounds is None:
            return (
                get_block_interval(size, grid.group_size(self.axes), position)
                if self.axes
                else (0, size)
            )
        starts, stops = zip(*self.bounds)
        return select_entry(starts, position), select_entry(stops, position)

    def get_interval(self, grid: Grid, size: Integer, position: Integer) -> Interval:
        """Return the interval at `position`, including the halo."""
        start, stop = self.get_core_interval(grid, size, position)
        return start - self.halo[0], stop + self.halo[1]

    def is_static(self, grid: Grid, size: Integer) -> bool:
        is_enumerable = self.bounds is not None or are_static(size, grid.group_size(self.axes))
        return is_enumerable and not self.has_dynamic_bounds

    @cached_property
    def has_dynamic_bounds(self) -> bool:
        return not are_static(
            *self.halo, *(bound for interval in self.bounds or () for bound in interval)
        )

    def map_integers(self, convert: Callable[[Integer], Integer]) -> Span:
        bounds = self.bounds and tuple((convert(a), convert(b)) for a, b in self.bounds)
        return Span(self.axes, bounds, (convert(self.halo[0]), convert(self.halo[1])))


REPLICATED = Span()


@lru_cache(maxsize=4096)
def get_intervals(span: Span, grid: Grid, size: Integer) -> tuple[np.ndarray, np.ndarray]:
    """Return the starts and stops of the static `span` by position, including halos."""
    positions = np.arange(grid.group_size(span.axes))
    start, stop = span.get_interval(grid, size, positions)
    return np.broadcast_to(start, positions.shape), np.broadcast_to(stop, positions.shape)


def make_canonical_span(
    axes: Axes, starts: Integer, stops: Integer, grid: Grid, size: Integer
) -> Span:
    """
    Return the span with static `starts` and `stops`, omitting `bounds` if they equal the block
    distribution.
    """
    block_span = Span(axes)
    starts, stops = np.broadcast_arrays(starts, stops, np.empty(grid.group_size(axes)))[:2]
    if are_static(size) and all(
        map(np.array_equal, get_intervals(block_span, grid, size), (starts, stops))
    ):
        return block_span
    return Span(axes, tuple(zip(starts.tolist(), stops.tolist())))


def find_nearest_tiling(span: Span, grid: Grid, size: Integer) -> Span:
    """Return a span that tiles the dimension, splitting each overlap or gap of `span` in half."""
    if span.bounds is None:
        return span.without_halo()
    if not span.is_static(grid, size) or not are_static(size):
        starts, stops = zip(*span.bounds)
        is_tiling = starts[1:] == stops[:-1] and not any(
            isinstance(bound, Expression) and bound.operator != "symbol"
            for bound in (*starts, *stops)
        )
        return span.without_halo() if is_tiling and starts[0] == 0 else Span(span.axes)
    starts, stops = get_intervals(span.without_halo(), grid, size)
    offsets = np.clip([0, *(stops[:-1] + starts[1:]) // 2, size], 0, size)
    if np.any(np.diff(offsets) < 0):
        return Span(span.axes)
    return make_canonical_span(span.axes, offsets[:-1], offsets[1:], grid, size)


@lru_cache(maxsize=4096)
def get_local_size(span: Span, grid: Grid, size: Integer) -> int | None:
    """Return the shard size including halos, or None if it is dynamic or varies by device."""
    if span.is_static(grid, size):
        starts, stops = get_intervals(span, grid, size)
        sizes = set(np.unique(stops - starts).tolist())
    elif span.bounds is not None:
        sizes = {stop - start + sum(span.halo) for start, stop in span.bounds}
    elif not span.axes:
        sizes = {size + sum(span.halo)}
    else:
        return None
    return int(sizes.pop()) if len(sizes) == 1 and are_static(*sizes) else None


@dataclass(frozen=True)
class Layout:
    """
    The distribution of a tensor of global `shape` over `grid`, with one span per dimension.

    Devices whose coordinates differ only on axes that no span uses are replicas.
    """

    grid: Grid
    shape: tuple[Integer, ...]
    spans: tuple[Span, ...]

    @staticmethod
    def split(grid: Grid, shape: Sequence[Integer], axes: Sequence[Sequence[int]] = ()) -> Layout:
        """
        Return a layout that block-distributes dimension `i` over the grid axes `axes[i]`.

        Dimensions beyond `len(axes)` are replicated.
        """
        spans = [Span(tuple(dim_axes)) for dim_axes in axes[: len(shape)]]
        return Layout(grid, tuple(shape), (*spans, *[REPLICATED] * (len(shape) - len(spans))))

    @cached_property
    def _hash(self) -> int:
        return hash((self.grid, self.shape, self.spans))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def axes(self) -> Axes:
        """The grid axes that any span uses, in ascending order."""
        return tuple(sorted({axis for span in self.spans for axis in span.axes}))

    @cached_property
    def split_axes(self) -> tuple[Axes, ...]:
        return tuple(span.axes for span in self.spans)

    @property
    def has_dynamic_bounds(self) -> bool:
        return any(span.has_dynamic_bounds for span in self.spans)

    @cached_property
    def is_static(self) -> bool:
        return are_static(*self.grid.shape, *self.shape) and all(
            span.is_static(self.grid, size) for span, size in zip(self.spans, self.shape)
        )

    @property
    def has_halo(self) -> bool:
        return any(span.has_halo for span in self.spans)

    @property
    def global_box(self) -> Box:
        return tuple((0, size) for size in self.shape)

    @cached_property
    def local_shape(self) -> tuple[int | None, ...]:
        return tuple(get_local_size(s, self.grid, size) for s, size in zip(self.spans, self.shape))

    def get_core_box(self, device: Device) -> Box:
        """Return the box of `device`, excluding halos."""
        return tuple(
            span.get_core_interval(self.grid, size, self.grid.get_position(device, span.axes))
            for span, size in zip(self.spans, self.shape)
        )

    def box(self, device: Device) -> Box:
        """Return the box that `device` stores. Halos and windows may extend outside the tensor."""
        return tuple(
            span.get_interval(self.grid, size, self.grid.get_position(device, span.axes))
            for span, size in zip(self.spans, self.shape)
        )

    def with_span(self, dim: int, span: Span) -> Layout:
        return replace(self, spans=(*self.spans[:dim], span, *self.spans[dim + 1 :]))

    def without_halos(self) -> Layout:
        return replace(self, spans=tuple(span.without_halo() for span in self.spans))

    def __str__(self) -> str:
        """Return the split axes of each dimension, with its halos and up to eight intervals."""

        def format_integer(value: Integer) -> str:
            return str(value) if are_static(value) else "?"

        def format_span(span: Span) -> str:
            names = [self.grid.get_axis_name(axis) for axis in span.axes]
            text = names[0] if len(names) == 1 else f"[{', '.join(names)}]"
            if span.bounds is not None and len(span.bounds) <= 8:
                intervals = (f"{format_integer(a)}:{format_integer(b)}" for a, b in span.bounds)
                text += f" at {' '.join(intervals)}"
            return (
                f"{text} halo {'+'.join(map(format_integer, span.halo))}" if span.has_halo else text
            )

        return f"[{', '.join(map(format_span, self.spans))}]"

    def __rich__(self) -> Text:
        return render_layout_text(self)

    def _repr_html_(self) -> str:
        return render_layout_html(self)

    def map_integers(self, convert: Callable[[Integer], Integer]) -> Layout:
        """Apply `convert` to every size, bound and halo, for example to bind run-time values."""
        return Layout(
            replace(self.grid, shape=tuple(map(convert, self.grid.shape))),
            tuple(map(convert, self.shape)),
            tuple(span.map_integers(convert) for span in self.spans),
        )
