"""The input data of a report."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ContainerType
from xdsl.ir import Attribute

from xdsl_shard.cost.estimate import Cost
from xdsl_shard.cost.rates import Rates
from xdsl_shard.dialects.element_types import get_static_shape
from xdsl_shard.layout import Grid, Layout
from xdsl_shard.layout.integers import are_static
from xdsl_shard.layout.layout import get_intervals
from xdsl_shard.transforms.partition import ReplicationFallback


@dataclass(frozen=True)
class ValueInfo:
    """An argument or result of the entry function. Dynamic sizes in `shape` are None."""

    name: str
    element_type: str
    shape: tuple[int | None, ...]
    layout: Layout | None
    """None in a per-device program."""

    @staticmethod
    def from_type(name: str, value_type: Attribute, layout: Layout | None) -> ValueInfo:
        element_type = (
            value_type.get_element_type() if isinstance(value_type, ContainerType) else value_type
        )
        if layout is None:
            return ValueInfo(name, str(element_type), tuple(get_static_shape(value_type)), None)
        shape = tuple(int(size) if are_static(size) else None for size in layout.shape)
        return ValueInfo(name, str(element_type), shape, layout)

    @property
    def shard_sizes(self) -> list[tuple[int, int] | None]:
        """The minimum and maximum shard size of each dimension, with halos; None if dynamic."""
        if (layout := self.layout) is None:
            return [None if size is None else (size, size) for size in self.shape]
        sizes: list[tuple[int, int] | None] = []
        for span, size in zip(layout.spans, layout.shape):
            if span.is_static(layout.grid, size):
                starts, stops = get_intervals(span, layout.grid, size)
                sizes.append((int((stops - starts).min()), int((stops - starts).max())))
            else:
                sizes.append(None)
        return sizes


@dataclass(frozen=True, repr=False)
class ReportData:
    entry: str
    grid: Grid
    arguments: Sequence[ValueInfo]
    results: Sequence[ValueInfo]
    cost: Cost
    fallbacks: Sequence[ReplicationFallback]
    rates: Rates
    """The rates from which `cost.seconds` was estimated."""
