"""
Choosing the split of one loop nest from its operands' layouts and its users' preferences.

The candidates are the splits that an operand or a user proposes. A loop on which the operands agree
stays split. Otherwise the split with the fewest communicated bytes is chosen.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache
from math import prod
from typing import NamedTuple

from xdsl_shard.layout import REPLICATED, Axes, Grid, Layout, Span
from xdsl_shard.layout.exchange import count_all_reduce_bytes
from xdsl_shard.layout.layout import find_nearest_tiling
from xdsl_shard.layout.loop_nest import (
    AffineIndex,
    LoopNest,
    LoopSplit,
    TensorAccess,
    compute_window,
    propose_loop_spans,
)
from xdsl_shard.transforms.propagation.communication_volume import (
    count_resharded_elements,
    count_stored_elements,
    estimate_static_grid,
)


class OpenDim(Enum):
    """A dimension for which a user prefers no particular split."""

    FREE = auto()
    """The user can adopt a split at no cost."""
    REQUIRES_COMMUNICATION = auto()
    """The user can adopt a split, but must then communicate."""


@dataclass(frozen=True)
class ShardingState:
    """The current sharding of a value during propagation."""

    layout: Layout
    is_anchored: bool = True
    """True if `layout` derives from an annotation. Otherwise it is replicated only by default."""
    has_flexible_offsets: bool = False
    """True if the value derives from a window, so other shard offsets on the same axes are free."""
    weight: int = 1
    """The estimated execution count of the value's producer."""


@dataclass(frozen=True)
class ShardingPreference:
    """The sharding that one user prefers for a value."""

    spans: tuple[Span | OpenDim, ...]
    occupied_axes: frozenset[int] = frozenset()
    """Grid axes over which the user splits other loops, so it cannot adopt a split over them."""
    has_flexible_offsets: bool = False
    weight: int = 1


@dataclass(frozen=True)
class SplitQuery:
    nest: LoopNest
    grid: Grid
    operand_states: tuple[ShardingState | None, ...]
    """None for an operand that is available in any layout."""
    result_preferences: tuple[tuple[ShardingPreference, ...], ...]
    """For each result, the preferences of its users."""
    is_data_flow_edge: bool = False
    propagates_forward: bool = True
    """True if the operands' splits propagate to the results."""


@dataclass(frozen=True)
class SplitChoice:
    split: LoopSplit
    result_layouts: tuple[Layout, ...]
    unscattered_layouts: tuple[Layout, ...]
    """
    The result layouts before any reduce-scatter, which depends on users and must not bias them.
    """
    operand_preferences: tuple[ShardingPreference, ...]
    has_flexible_offsets: bool


_SplitProposal = dict[int, list[Span]]
"""For each loop, the spans that one operand or user proposes, best first."""


class _SplitCost(NamedTuple):
    """Compared in field order."""

    communicated_bytes: int
    negated_device_count: int
    """In 64ths, so that of two splits over equally many devices the one with more axes wins."""
    flexible_reshard_bytes: int
    """The bytes resharded for values with flexible offsets."""
    explicit_offset_loop_count: int


def choose_split(query: SplitQuery) -> SplitChoice:
    return _SplitSelector(query).search_splits()


def assign_span(split: LoopSplit, loop: int, span: Span) -> LoopSplit:
    """Return `split` with `span` for `loop`, and with `span.axes` removed from the other loops."""

    def remove_axes(other: Span) -> Span:
        remaining_axes = tuple(axis for axis in other.axes if axis not in span.axes)
        return other if remaining_axes == other.axes else Span(remaining_axes)

    return tuple(span if i == loop else remove_axes(other) for i, other in enumerate(split))


def drop_dynamic_bounds[SpanOrOpen: Span | OpenDim](span: SpanOrOpen) -> SpanOrOpen:
    """Return `span` without run-time shard offsets and halos, which earlier ops cannot use."""
    if isinstance(span, Span) and span.has_dynamic_bounds:
        return replace(span, bounds=None, halo=(0, 0))
    return span


def approximate_as_sharding(layout: Layout) -> Layout:
    """
    Return the nearest layout that an annotation can express: no overlaps and no repeated axis.
    """
    spans: list[Span] = []
    for span, size in zip(layout.spans, layout.shape):
        can_split = span.axes and not any(set(span.axes) & set(other.axes) for other in spans)
        spans.append(find_nearest_tiling(span, layout.grid, size) if can_split else REPLICATED)
    return replace(layout, spans=tuple(spans))


def compute_scattered_layout(
    computed_layout: Layout, partial_axes: Axes, targets: Sequence[Layout]
) -> Layout:
    """
    Return the layout of a partial result after its reduction: `computed_layout`, further split over
    the `partial_axes` on which all `targets` agree.
    """
    for dim, span in enumerate(computed_layout.spans):
        target_axes = {target.spans[dim].axes for target in targets}
        if len(target_axes) == 1:
            axes = target_axes.pop()
            scatter_axes = axes[len(span.axes) :]
            is_finer = scatter_axes and axes[: len(span.axes)] == span.axes
            if is_finer and set(scatter_axes) <= set(partial_axes) - set(computed_layout.axes):
                computed_layout = computed_layout.with_span(dim, Span(axes))
    return computed_layout


class _SplitSelector:
    def __init__(self, query: SplitQuery) -> None:
        self.query = query
        self.nest, self.grid = query.nest, query.grid
        self.operand_proposals = [
            self.build_proposal(access, state.layout.spans)
            if state and query.propagates_forward
            else {}
            for access, state in zip(self.nest.operands, query.operand_states)
        ]
        self.user_proposals = [
            self.build_proposal(access, [drop_dynamic_bounds(span) for span in preference.spans])
            for access, preferences in zip(self.nest.results, query.result_preferences)
            for preference in preferences
        ]
        self.required_axes = dict(self.find_required_splits())
        self.estimate_split_cost = cache(self.estimate_split_cost)

    def build_proposal(
        self, access: TensorAccess, spans: Sequence[Span | OpenDim]
    ) -> _SplitProposal:
        proposal: _SplitProposal = {}
        for index, span, size in zip(access.indices, spans, access.shape):
            if isinstance(span, Span) and span.axes and index is not None:
                options = propose_loop_spans(self.nest, index, span, size, self.grid)
                if options and (loop := self.nest.find_leading_loop(index)) is not None:
                    proposal.setdefault(loop, options)
        if not self.nest.factor_groups:
            return proposal
        split = tuple(proposal.get(loop, [REPLICATED])[0] for loop in range(len(self.nest.sizes)))
        return {
            loop: proposal[loop] if span == split[loop] else [span]
            for loop, span in enumerate(self.nest.redistribute_factor_axes(split, self.grid))
            if span.axes and self.nest.can_split(loop, span.axes, self.grid)
        }

    def find_required_splits(self) -> Iterator[tuple[int, Axes]]:
        """
        Yield each loop that all operands split identically, and its axes, if no proposal conflicts.
        """
        read_operands = [
            (access, state, proposal)
            for access, state, proposal in zip(
                self.nest.operands, self.query.operand_states, self.operand_proposals
            )
            if state and access.is_read and not self.query.is_data_flow_edge
        ]
        proposed = {loop: spans[0].axes for _, _, p in read_operands for loop, spans in p.items()}
        for loop, axes in proposed.items():
            other_proposals = [p for _, _, p in read_operands] + (
                [] if loop in self.nest.reduction_loops else self.user_proposals
            )
            has_conflict = any(
                (spans[0].axes != axes if other == loop else set(spans[0].axes) & set(axes))
                for p in other_proposals
                for other, spans in p.items()
            )
            has_unsplit_operand = any(
                state.is_anchored
                and loop not in p
                and loop in map(self.nest.find_leading_loop, access.indices)
                for access, state, p in read_operands
            )
            is_factor = any(loop in group for group in self.nest.factor_groups)
            if (
                not has_conflict
                and not has_unsplit_operand
                and not (is_factor and self.is_regrouped(loop, axes))
            ):
                yield loop, axes

    def is_regrouped(self, loop: int, axes: Axes) -> bool:
        """
        Return True if `axes` came to `loop` from another factor, so keeping them also reshards.
        """
        (access,), (state,) = self.nest.operands, self.query.operand_states
        operand_axes = zip(access.indices, state.layout.split_axes if state else ())
        return (loop, axes) not in [
            (self.nest.find_leading_loop(index), a) for index, a in operand_axes
        ]

    def search_splits(self) -> SplitChoice:
        proposals = [
            proposal for proposal in self.operand_proposals + self.user_proposals if proposal
        ]
        updates = dict.fromkeys(
            (loop, span)
            for p in proposals
            for loop, spans in p.items()
            for span in (*spans, REPLICATED)
        )
        updates |= {(loop, Span(span.axes)): None for loop, span in updates}
        # Start from the best proposal, then run a local search that changes one loop at a time.
        initial_splits = [
            self.merge_proposals([*reversed(proposals), first]) for first in proposals
        ]
        best = min(
            [*initial_splits, (REPLICATED,) * len(self.nest.sizes)], key=self.estimate_split_cost
        )
        while updates:
            candidate = min(
                (assign_span(best, *update) for update in updates), key=self.estimate_split_cost
            )
            if self.estimate_split_cost(candidate) >= self.estimate_split_cost(best):
                break
            best = candidate
        layouts = (self.compute_result_layout(i, best) for i in range(len(self.nest.results)))
        return SplitChoice(
            best,
            tuple(map(approximate_as_sharding, layouts)),
            tuple(
                approximate_as_sharding(compute_window(self.nest, x, best, self.grid))
                for x in self.nest.results
            ),
            tuple(self.compute_operand_preference(i, best) for i in range(len(self.nest.operands))),
            self.are_result_offsets_flexible(best),
        )

    def merge_proposals(self, proposals: Sequence[_SplitProposal]) -> LoopSplit:
        """Merge `proposals`. Later ones take precedence, and `required_axes` overrides all."""
        split: LoopSplit = (REPLICATED,) * len(self.nest.sizes)
        for proposal in proposals:
            for loop, spans in proposal.items():
                split = assign_span(split, loop, spans[0])
        for loop, axes in self.required_axes.items():
            if split[loop].axes != axes:
                split = assign_span(split, loop, Span(axes))
        return split

    def resolve_preference(self, preference: ShardingPreference, layout: Layout) -> Layout:
        """Return the layout that `preference` requires of a value in `layout`."""
        spans = [
            span
            if isinstance(span, Span)
            else (REPLICATED if preference.occupied_axes & set(source_span.axes) else source_span)
            for span, source_span in zip(preference.spans, layout.spans)
        ]
        return replace(layout, spans=tuple(spans))

    def compute_result_layout(self, result_index: int, split: LoopSplit) -> Layout:
        access = self.nest.results[result_index]
        computed_layout = compute_window(self.nest, access, split, self.grid)
        if not (partial_axes := self.nest.get_partial_axes(access, split, self.grid)):
            return computed_layout
        return compute_scattered_layout(
            computed_layout,
            partial_axes,
            [
                self.resolve_preference(w, computed_layout)
                for w in self.query.result_preferences[result_index]
            ],
        )

    def estimate_split_cost(self, split: LoopSplit) -> _SplitCost:
        nest, grid = self.nest, estimate_static_grid(self.grid)
        is_valid = nest.is_valid_split(split, self.grid)
        if not is_valid or any(
            split[loop].axes != axes for loop, axes in self.required_axes.items()
        ):
            return _SplitCost(2**120, not is_valid, 0, 0)
        byte_counts = [0, 0]

        def add_reshard_cost(
            source: Layout, target: Layout, element_cost: int, has_flexible_offsets: bool
        ) -> None:
            is_avoidable = has_flexible_offsets and source.split_axes == target.split_axes
            byte_counts[is_avoidable] += element_cost * count_resharded_elements(source, target)

        for access, state in zip(nest.operands, self.query.operand_states):
            if state and access.is_read:
                has_flexible_offsets = state.has_flexible_offsets or self.has_split_affine_index(
                    access, split
                )
                target = compute_window(nest, access, split, self.grid)
                add_reshard_cost(
                    state.layout, target, state.weight * access.itemsize, has_flexible_offsets
                )
        for result_index, (access, preferences) in enumerate(
            zip(nest.results, self.query.result_preferences)
        ):
            layout = self.compute_result_layout(result_index, split)
            if partial_axes := nest.get_partial_axes(access, split, self.grid):
                weight = max((h.weight for h in self.query.operand_states if h), default=1)
                scatter_group_size = grid.group_size(
                    [axis for axis in partial_axes if axis in layout.axes]
                )
                reduce_group_size = grid.group_size(partial_axes) // scatter_group_size
                size = weight * access.partial_itemsize * count_stored_elements(layout)
                byte_counts[0] += size * (scatter_group_size - 1) + count_all_reduce_bytes(
                    size, reduce_group_size
                )
            targets = {
                self.resolve_preference(preference, layout): preference
                for preference in preferences
            }
            for target, preference in targets.items():
                add_reshard_cost(
                    layout,
                    target,
                    preference.weight * access.itemsize,
                    preference.has_flexible_offsets,
                )
            byte_counts[0] += any(
                span is OpenDim.REQUIRES_COMMUNICATION and result_span.axes
                for w in preferences
                for span, result_span in zip(w.spans, layout.spans)
            )
        device_count = prod(grid.group_size(span.axes) + len(span.axes) / 64 for span in split)
        return _SplitCost(
            byte_counts[0],
            -round(64 * device_count),
            byte_counts[1],
            sum(s.bounds is not None for s in split),
        )

    def has_split_affine_index(self, access: TensorAccess, split: LoopSplit) -> bool:
        affine = (index for index in access.indices if isinstance(index, AffineIndex))
        return any(split[loop].axes for index in affine for loop, _ in index.terms)

    def are_result_offsets_flexible(self, split: LoopSplit) -> bool:
        operands = zip(self.nest.operands, self.query.operand_states, self.operand_proposals)
        flexible_flags = [
            state.has_flexible_offsets or self.has_split_affine_index(access, split)
            for access, state, proposal in operands
            if state and proposal and access.is_read
        ]
        return bool(flexible_flags) and all(flexible_flags) and not self.query.is_data_flow_edge

    def compute_operand_preference(
        self, operand_index: int, split: LoopSplit
    ) -> ShardingPreference:
        """
        Return the preference that `split` implies for operand `operand_index`. A split that only
        this operand proposed is not propagated back to it.
        """
        nest, access = self.nest, self.nest.operands[operand_index]
        target = approximate_as_sharding(compute_window(nest, access, split, self.grid))
        other_proposals = [
            *self.operand_proposals[:operand_index],
            *self.operand_proposals[operand_index + 1 :],
            *self.user_proposals,
        ]
        spans: list[Span | OpenDim] = []
        self_proposed_axes: set[int] = set()
        for index, span in zip(access.indices, target.spans):
            loop = nest.find_leading_loop(index)
            if loop is None:
                is_constant_index = isinstance(index, AffineIndex) and not index.terms
                spans.append(OpenDim.REQUIRES_COMMUNICATION if is_constant_index else REPLICATED)
            elif not span.axes:
                loop_preference = self.get_loop_preference(loop)
                is_free_window = loop_preference is OpenDim.FREE and isinstance(index, AffineIndex)
                spans.append(OpenDim.REQUIRES_COMMUNICATION if is_free_window else loop_preference)
            elif self.query.is_data_flow_edge or any(
                loop in proposal for proposal in other_proposals
            ):
                spans.append(span)
            else:
                spans.append(OpenDim.FREE if self.get_loop_preference(loop) != REPLICATED else span)
                self_proposed_axes |= set(span.axes)
        occupied_axes = {axis for span in split for axis in span.axes} - self_proposed_axes
        occupied_axes = occupied_axes.union(
            *(
                preference.occupied_axes
                for preferences in self.query.result_preferences
                for preference in preferences
            )
        )
        has_flexible_offsets = self.has_split_affine_index(
            access, split
        ) and target != compute_window(nest, access, split, self.grid)
        return ShardingPreference(
            tuple(spans), frozenset(occupied_axes - self_proposed_axes), has_flexible_offsets
        )

    def get_loop_preference(self, loop: int) -> Span | OpenDim:
        """Return the combined preference of the results' users about a new split of `loop`."""
        preferred_spans = [
            preference.spans[dim]
            for access, preferences in zip(self.nest.results, self.query.result_preferences)
            for dim, index in enumerate(access.indices)
            if self.nest.find_leading_loop(index) == loop
            for preference in preferences
        ]
        if any(isinstance(span, Span) for span in preferred_spans):
            return REPLICATED
        is_inner = any(loop in group[1:] for group in self.nest.factor_groups)
        is_costly = (
            is_inner
            or loop in self.nest.reduction_loops
            or OpenDim.REQUIRES_COMMUNICATION in preferred_spans
        )
        return OpenDim.REQUIRES_COMMUNICATION if is_costly else OpenDim.FREE
