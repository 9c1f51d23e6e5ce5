"""Loop nests, and the tensor boxes that each device accesses under a split of their loops."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod

import numpy as np

from xdsl_shard.layout.boxes import Interval
from xdsl_shard.layout.grid import Axes, Grid, unravel_index
from xdsl_shard.layout.integers import Integer, are_static, clamp, minimum
from xdsl_shard.layout.layout import (
    REPLICATED,
    Layout,
    Span,
    get_intervals,
    get_local_size,
    make_canonical_span,
)

type LoopSplit = tuple[Span, ...]
"""For each loop, the distribution of its iterations over the devices."""


@dataclass(frozen=True)
class AffineIndex:
    """The index `(sum(coefficient * loop) + offset) // divisor`."""

    terms: tuple[tuple[int, int], ...] = ()
    """Pairs of `(loop index, coefficient)`."""
    offset: Integer = 0
    divisor: int = 1

    def get_interval(self, loop_intervals: Sequence[Interval]) -> Interval:
        """Return the range of the index when the loop of `terms[i]` covers `loop_intervals[i]`."""
        first, extent, is_nonempty = self.offset, 0, 1
        for (_, coefficient), (start, stop) in zip(self.terms, loop_intervals):
            first = first + coefficient * (start if coefficient > 0 else stop - 1)
            extent = extent + abs(coefficient) * (stop - start - 1)
            is_nonempty = is_nonempty * minimum(stop - start, 1)
        if self.divisor != 1:
            extent = (first + extent) // self.divisor - first // self.divisor
            first = first // self.divisor
        return first, first + (extent + 1) * is_nonempty


type DimIndexing = int | AffineIndex | None
"""How a dimension is indexed: by a loop of equal size (int), affinely, or arbitrarily (None)."""


@dataclass(frozen=True)
class TensorAccess:
    """How a loop nest reads or writes one tensor."""

    indices: tuple[DimIndexing, ...]
    shape: tuple[Integer, ...]
    itemsize: int
    is_read: bool = True
    """False for a destination operand whose initial contents are ignored."""
    is_clipped: bool = False
    """True if indices may be out of bounds, in which case nothing is read."""
    is_padded: bool = False
    """True if indices may be out of bounds, in which case a constant is read."""
    accumulator_itemsize: int | None = None
    """The item size of a split reduction's partial results, if it is larger than `itemsize`."""

    @property
    def partial_itemsize(self) -> int:
        return self.accumulator_itemsize or self.itemsize

    @cached_property
    def loops(self) -> frozenset[int]:
        """The loops that index the tensor."""
        aligned = [index for index in self.indices if isinstance(index, int)]
        affine = [index for index in self.indices if isinstance(index, AffineIndex)]
        return frozenset((*aligned, *(loop for index in affine for loop, _ in index.terms)))


@dataclass(frozen=True)
class LoopNest:
    """A generalized einsum. Each result is reduced over the loops that do not index it."""

    sizes: tuple[Integer, ...]
    operands: tuple[TensorAccess, ...]
    results: tuple[TensorAccess, ...]
    unsplittable_loops: frozenset[int] = frozenset()
    factor_groups: tuple[tuple[int, ...], ...] = ()
    """
    Groups of loops that together index one dimension, outermost first. A device's range of that
    dimension is contiguous only if every loop before a split loop has local size 1.
    """

    @cached_property
    def _hash(self) -> int:
        return hash(
            (self.sizes, self.operands, self.results, self.unsplittable_loops, self.factor_groups)
        )

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def reduction_loops(self) -> frozenset[int]:
        loops = frozenset(range(len(self.sizes)))
        return frozenset(loop for result in self.results for loop in loops - result.loops)

    @cached_property
    def affine_loops(self) -> frozenset[int]:
        """The loops that appear in an `AffineIndex`."""
        indices = [index for access in self.operands + self.results for index in access.indices]
        return frozenset(loop for i in indices if isinstance(i, AffineIndex) for loop, _ in i.terms)

    def can_split(self, loop: int, axes: Axes, grid: Grid) -> bool:
        # A window lists an interval for each position, so the group size must be static.
        is_enumerable = loop not in self.affine_loops or are_static(grid.group_size(axes))
        return is_enumerable and loop not in self.unsplittable_loops

    def is_valid_split(self, split: LoopSplit, grid: Grid) -> bool:
        """Return True if `split` uses only splittable loops and keeps factor groups contiguous."""
        return all(
            self.can_split(loop, span.axes, grid) for loop, span in enumerate(split) if span.axes
        ) and all(
            get_local_size(split[outer], grid, self.sizes[outer]) == 1
            for group in self.factor_groups
            for factor_index, loop in enumerate(group)
            if split[loop].axes
            for outer in group[:factor_index]
        )

    def redistribute_factor_axes(self, split: LoopSplit, grid: Grid) -> LoopSplit:
        """
        Reassign the grid axes of each factor group to its loops, outermost loop first.

        A loop gets the leading axes whose group size equals its size, or else all remaining axes.
        """
        spans = list(split)
        for group in self.factor_groups:
            axes = [axis for loop in group for axis in split[loop].axes]
            for loop in group:
                matching_counts = (
                    n for n in range(len(axes)) if grid.group_size(axes[:n]) == self.sizes[loop]
                )
                axis_count = len(axes) if loop == group[-1] else next(matching_counts, len(axes))
                loop_axes, axes = tuple(axes[:axis_count]), axes[axis_count:]
                spans[loop] = (
                    split[loop] if loop_axes == split[loop].axes and not axes else Span(loop_axes)
                )
        return tuple(spans)

    def find_leading_loop(self, index: DimIndexing) -> int | None:
        """
        Return the loop to split when the dimension indexed by `index` is split, or None.

        For a convolution, this is the output loop rather than the kernel loop.
        """
        if not isinstance(index, AffineIndex):
            return None if index in self.unsplittable_loops else index
        excluded = self.unsplittable_loops.union(*(group[1:] for group in self.factor_groups))
        candidates = [
            (loop, abs(coefficient)) for loop, coefficient in index.terms if loop not in excluded
        ]

        def get_priority(term: tuple[int, int]) -> tuple[bool, float]:
            size = self.sizes[term[0]]
            return term[0] not in self.reduction_loops, term[1] * size if are_static(
                size
            ) else np.inf

        return max(candidates, key=get_priority)[0] if candidates else None

    def get_partial_axes(self, result: TensorAccess, split: LoopSplit, grid: Grid) -> Axes:
        """Return the grid axes over which `result` is a partial reduction under `split`."""
        axes = [a for loop, span in enumerate(split) if loop not in result.loops for a in span.axes]
        return tuple(axis for axis in axes if grid.shape[axis] != 1)


def make_elementwise_nest(shape: Sequence[Integer], itemsize: int, operand_count: int) -> LoopNest:
    """Return an elementwise nest with `operand_count` operands and one result, all of `shape`."""
    access = TensorAccess(tuple(range(len(shape))), tuple(shape), itemsize)
    return LoopNest(tuple(shape), (access,) * operand_count, (access,))


@lru_cache(maxsize=4096)
def compute_window(nest: LoopNest, access: TensorAccess, split: LoopSplit, grid: Grid) -> Layout:
    """Return the layout of the boxes that the devices access through `access` under `split`."""
    spans = [
        _compute_affine_span(nest, access, dim, split, grid)
        if isinstance(index, AffineIndex)
        else (REPLICATED if index is None else split[index])
        for dim, index in enumerate(access.indices)
    ]
    return Layout(grid, access.shape, tuple(spans))


def _compute_affine_span(
    nest: LoopNest, access: TensorAccess, dim: int, split: LoopSplit, grid: Grid
) -> Span:
    index, size = access.indices[dim], access.shape[dim]
    assert isinstance(index, AffineIndex)
    loops = [(split[loop], nest.sizes[loop]) for loop, _ in index.terms]
    group_sizes = [grid.group_size(span.axes) for span, _ in loops]
    axes = tuple(axis for span, _ in loops for axis in span.axes)
    is_static = are_static(index.offset, size) and all(span.is_static(grid, n) for span, n in loops)

    def get_bounds(position: Integer) -> Interval:
        positions = unravel_index(position, group_sizes)
        start, stop = index.get_interval(
            [s.get_core_interval(grid, n, p) for (s, n), p in zip(loops, positions)]
        )
        if access.is_clipped or (is_static and not access.is_padded):
            return clamp(start, 0, size), clamp(stop, 0, size)
        return start, stop

    if is_static:
        return make_canonical_span(axes, *get_bounds(np.arange(prod(group_sizes))), grid, size)
    return Span(axes, tuple(get_bounds(position) for position in range(prod(group_sizes))))


def propose_loop_spans(
    nest: LoopNest, index: DimIndexing, span: Span, size: Integer, grid: Grid
) -> list[Span]:
    """Return candidate spans for the leading loop of `index` that align with `span`, best first."""
    loop = nest.find_leading_loop(index)
    if loop is None or not span.axes or not nest.can_split(loop, span.axes, grid):
        return []
    if not isinstance(index, AffineIndex):
        return [span.without_halo()]
    block_span = Span(span.axes)
    coefficient = dict(index.terms)[loop]
    sizes = [nest.sizes[other] for other, _ in index.terms]
    if coefficient < 0 or not (are_static(index.offset, *sizes) and span.is_static(grid, size)):
        return [block_span]
    # Assign each iteration to the device that stores the midpoint of the range it accesses.
    other_extent = sum(c * (nest.sizes[other] - 1) for other, c in index.terms if other != loop)
    starts, stops = get_intervals(span.without_halo(), grid, size)
    offsets = -((index.offset + other_extent // 2 - starts[1:] * index.divisor) // coefficient)
    offsets = np.array([0, *np.clip(offsets, 0, nest.sizes[loop]), nest.sizes[loop]])
    # Aligning with one operand of a concatenation would put all the others on one device.
    balanced_size = max(np.max(stops - starts) * index.divisor, nest.sizes[loop] / len(starts))
    if np.max(np.diff(offsets)) > 1.25 * balanced_size + 2:
        return [block_span]
    return [
        make_canonical_span(span.axes, offsets[:-1], offsets[1:], grid, nest.sizes[loop]),
        block_span,
    ]
