"""Enumeration of the strategies for executing one loop nest on a grid."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from xdsl_shard.layout import REPLICATED, Axes, Grid, Layout, Span
from xdsl_shard.layout.loop_nest import (
    LoopNest,
    LoopSplit,
    TensorAccess,
    compute_window,
    propose_loop_spans,
)
from xdsl_shard.transforms.propagation.communication_volume import estimate_static_layout
from xdsl_shard.transforms.propagation.split_selection import approximate_as_sharding, assign_span


class Strategy(NamedTuple):
    split: LoopSplit
    results: tuple[Layout, ...]
    """The layout of each result after any partial results are reduced."""


def find_candidate_loops(nest: LoopNest) -> list[int]:
    """Return the loops worth splitting: leading loops of a tensor dimension, of size not 0 or 1."""
    leading_loops = {
        nest.find_leading_loop(i) for x in nest.operands + nest.results for i in x.indices
    }
    return [
        loop for loop, size in enumerate(nest.sizes) if loop in leading_loops and size not in (0, 1)
    ]


def enumerate_splits(base_split: LoopSplit, loops: Sequence[int], axes: Axes) -> list[LoopSplit]:
    """
    Return every extension of `base_split` that adds each of `axes` to at most one of `loops`.

    All orders of the axes within a loop are included.
    """
    splits = [base_split]
    for axis in axes:
        splits += [
            assign_span(
                split, loop, Span((*loop_axes[:insert_index], axis, *loop_axes[insert_index:]))
            )
            for split in splits
            for loop in loops
            for loop_axes in [split[loop].axes]
            for insert_index in range(len(loop_axes) + 1)
        ]
    return splits


def enumerate_strategies(
    nest: LoopNest, grid: Grid, axes: Axes, base_split: LoopSplit | None
) -> list[Strategy]:
    """Return all strategies that extend `base_split` with `axes`."""
    splits = enumerate_splits(
        base_split or (REPLICATED,) * len(nest.sizes), find_candidate_loops(nest), axes
    )
    return [
        Strategy(split, results)
        for split in splits
        for results in product(
            *(_enumerate_result_layouts(nest, access, split, grid) for access in nest.results)
        )
    ]


def _enumerate_result_layouts(
    nest: LoopNest, access: TensorAccess, split: LoopSplit, grid: Grid
) -> Iterator[Layout]:
    """Yield the all-reduced layout of a result, then its reduce-scattered layouts if partial."""
    yield (computed := approximate_as_sharding(compute_window(nest, access, split, grid)))
    partial_axes = nest.get_partial_axes(access, split, grid)
    for scatter_axes in dict.fromkeys([partial_axes, *zip(partial_axes)] if partial_axes else ()):
        for dim, (span, size) in enumerate(
            zip(computed.spans, estimate_static_layout(computed).shape)
        ):
            if size > 1 and span.bounds is None:
                yield computed.with_span(dim, Span(span.axes + scatter_axes))


def can_derive_split(nest: LoopNest, access: TensorAccess) -> bool:
    """
    Return True if the layout of operand `access` determines the split of every candidate loop.
    """
    return set(find_candidate_loops(nest)) <= set(map(nest.find_leading_loop, access.indices))


def derive_strategy(nest: LoopNest, access: TensorAccess, layout: Layout) -> Strategy:
    """Return the strategy that keeps operand `access` in `layout` as far as possible."""
    split, grid = (REPLICATED,) * len(nest.sizes), layout.grid
    for index, span, size in zip(access.indices, layout.spans, access.shape):
        loop = nest.find_leading_loop(index)
        if loop is not None and (spans := propose_loop_spans(nest, index, span, size, grid)):
            split = assign_span(split, loop, spans[0])
    return Strategy(
        split,
        tuple(approximate_as_sharding(compute_window(nest, x, split, grid)) for x in nest.results),
    )
