"""The regions of a value that its users require, and the sharing of copies among them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce

import numpy as np
from xdsl.ir import Attribute

from xdsl_shard.layout import REPLICATED, Exchange, Layout
from xdsl_shard.layout.windows import (
    are_comparable,
    are_near,
    clip_layout,
    compute_disjoint_union,
    compute_hull,
    contains_layout,
    is_in_bounds,
)
from xdsl_shard.transforms.propagation.communication_volume import count_stored_elements


@dataclass(frozen=True)
class Requirement:
    """The layout in which a user requires a value."""

    layout: Layout
    reads: tuple[Layout, ...] = ()
    """The disjoint regions of the boxes of `layout` that are read. Empty if all is read."""
    fill: Attribute | None = None
    """The padding value, if elements outside the tensor are read."""

    @staticmethod
    def from_window(
        layout: Layout, reads: Sequence[Layout] = (), fill: Attribute | None = None
    ) -> Requirement:
        """Return a canonical requirement, without a redundant `reads` or `fill`."""
        if fill is not None and is_in_bounds(layout):
            fill = None
        if not are_comparable([layout, *reads]):
            reads = ()
        if reads:
            reads = compute_disjoint_union(reads)
            if sum(map(count_stored_elements, reads)) == count_stored_elements(layout):
                reads = ()
        return Requirement(layout, tuple(reads), fill)

    def build_exchange(self, source: Layout) -> Exchange:
        return Exchange(source, replace(self.layout, shape=source.shape), self.reads)


@lru_cache(maxsize=4096)
def is_satisfied_locally(source: Layout, requirement: Requirement) -> bool:
    """Return True if every device already stores in `source` all that `requirement` reads."""
    # A replicated dimension contains any window, even one with dynamic bounds.
    spans = (a if a == REPLICATED else b for a, b in zip(source.spans, requirement.layout.spans))
    if not source.axes or contains_layout(
        source, clip_layout(replace(requirement.layout, spans=tuple(spans)))
    ):
        return True
    is_static = source.is_static and requirement.layout.is_static
    return is_static and not np.any(requirement.build_exchange(source).count_received_elements())


def _merge_requirements(requirements: Sequence[Requirement]) -> Requirement:
    if len(requirements) == 1:
        return requirements[0]
    reads = [
        read for requirement in requirements for read in requirement.reads or (requirement.layout,)
    ]
    fill = next(
        (requirement.fill for requirement in requirements if requirement.fill is not None), None
    )
    return Requirement.from_window(
        reduce(compute_hull, [requirement.layout for requirement in requirements]), reads, fill
    )


def _have_compatible_fills(a: Requirement, b: Requirement) -> bool:
    return a.fill is None or b.fill is None or a.fill == b.fill


def assign_shared_copies(
    requirements: Iterable[Requirement], source: Layout | None
) -> dict[Requirement, Requirement]:
    """
    Map each of `requirements` to the copy that satisfies it.

    Windows that are shifts of one another share a copy, so that a stencil has one exchange.
    `source` is the layout of the value, or None if the value is computed on demand.
    """
    requirements = list(requirements)
    if len(requirements) == 1:
        return {requirements[0]: requirements[0]}
    locally_satisfied = [
        requirement
        for requirement in requirements
        if source and requirement.fill is None and is_satisfied_locally(source, requirement)
    ]
    clusters: list[list[Requirement]] = []
    for requirement in (
        requirement for requirement in requirements if requirement not in locally_satisfied
    ):
        for cluster in clusters[-32:]:  # Bounded, so that many unrelated windows take linear time.
            is_near = any(are_near(requirement.layout, other.layout) for other in cluster[-32:])
            if is_near and all(_have_compatible_fills(requirement, other) for other in cluster):
                cluster.append(requirement)
                break
        else:
            clusters.append([requirement])
    copies = [_merge_requirements(cluster) for cluster in clusters]
    assignment = {
        requirement: copy for cluster, copy in zip(clusters, copies) for requirement in cluster
    }
    largest = sorted(copies, key=lambda copy: -count_stored_elements(copy.layout))[:8]
    for requirement in requirements:
        assigned = assignment.get(requirement, requirement)
        for copy in largest:
            # Reading the core through its padded copy lets the original be dropped or reused.
            is_useful = (
                requirement not in locally_satisfied
                or copy.layout.split_axes == assigned.layout.split_axes
            )
            is_complete = not copy.reads or (
                requirement in locally_satisfied and _is_within_reads(requirement, copy)
            )
            is_covered = assigned.fill in (None, copy.fill) and contains_layout(
                copy.layout, assigned.layout
            )
            if copy is assigned or (is_useful and is_complete and is_covered):
                assigned = copy
                break
        assignment[requirement] = assigned
    return assignment


def _is_within_reads(requirement: Requirement, copy: Requirement) -> bool:
    return any(contains_layout(read, requirement.layout) for read in copy.reads)
