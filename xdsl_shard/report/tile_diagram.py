"""A layout as rows and columns of tiles, with a size bounded independently of the grid's."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from xdsl_shard.layout.boxes import get_box_shape
from xdsl_shard.layout.grid import Axes, Device
from xdsl_shard.layout.integers import are_static
from xdsl_shard.layout.layout import Layout

_MAX_LISTED_DEVICES = 3
"""The maximum number of replicas that a tile's label lists."""


@dataclass(frozen=True)
class DiagramTrack:
    """A row or column of tiles. `label` is empty if all tracks have equal size."""

    label: str = ""
    weight: float = 1
    """The size relative to the largest track."""
    is_ellipsis: bool = False
    """True if this track represents all omitted tracks."""


@dataclass(frozen=True)
class ShardTile:
    device_label: str
    color_index: int | None
    """The first device that stores the shard; None if all do, or for an ellipsis."""
    is_empty: bool = False


@dataclass(frozen=True)
class TileDiagram:
    """A diagram of a layout. Layouts that differ only in the size of even shards compare equal."""

    rows: tuple[DiagramTrack, ...]
    columns: tuple[DiagramTrack, ...]
    cells: tuple[tuple[ShardTile, ...], ...]
    has_row_halo: bool
    has_column_halo: bool

    @staticmethod
    def from_layout(layout: Layout, max_tracks: int) -> TileDiagram:
        """
        Build the diagram of `layout` with at most `max_tracks` rows and `max_tracks` columns.

        The last split dimension maps to columns, and the others are nested in rows. A single split
        dimension maps to rows unless it is the tensor's last dimension.
        """
        if not are_static(*layout.grid.shape):
            return TileDiagram(
                (DiagramTrack(),), (DiagramTrack(),), ((ShardTile("?", None),),), False, False
            )
        split_dims = [dim for dim, span in enumerate(layout.spans) if span.axes or span.has_halo]
        has_columns = len(split_dims) > 1 or split_dims == [len(layout.shape) - 1]
        row_dims, column_dims = (
            (split_dims[:-1], split_dims[-1:]) if has_columns else (split_dims, [])
        )
        rows = _build_tracks(layout, row_dims, max_tracks)
        columns = _build_tracks(layout, column_dims, max_tracks)

        def make_cell(row: int | None, column: int | None) -> ShardTile:
            if row is None or column is None:
                return ShardTile(
                    "⋮" if column is not None else "…" if row is not None else "⋱", None
                )
            row_device = layout.grid.get_peer(
                layout.grid.device(0), _get_dim_axes(layout, row_dims), row
            )
            return _build_tile(
                layout, layout.grid.get_peer(row_device, _get_dim_axes(layout, column_dims), column)
            )

        return TileDiagram(
            tuple(rows.values()),
            tuple(columns.values()),
            tuple(tuple(make_cell(row, column) for column in columns) for row in rows),
            any(layout.spans[dim].has_halo for dim in row_dims),
            any(layout.spans[dim].has_halo for dim in column_dims),
        )


def _get_dim_axes(layout: Layout, dims: Sequence[int]) -> Axes:
    return tuple(axis for dim in dims for axis in layout.spans[dim].axes)


def _build_tracks(
    layout: Layout, dims: Sequence[int], max_tracks: int
) -> dict[int | None, DiagramTrack]:
    """Return the tracks keyed by position along the axes of `dims`. The ellipsis has key None."""
    grid, axes = layout.grid, _get_dim_axes(layout, dims)
    group_size = grid.group_size(axes)
    positions = (
        range(group_size)
        if group_size <= max_tracks
        else [*range(max_tracks - 2), None, group_size - 1]
    )
    is_even = all(layout.local_shape[dim] is not None for dim in dims)
    labels: dict[int, str] = {}
    volumes: dict[int, int] = {}
    for position in (position for position in positions if position is not None):
        shape = get_box_shape(layout.get_core_box(grid.get_peer(grid.device(0), axes, position)))
        sizes = [shape[dim] for dim in dims]
        labels[position] = "x".join(str(n) if are_static(n) else "?" for n in sizes)
        volumes[position] = prod(int(n) for n in sizes if are_static(n))
    max_volume = max(volumes.values()) or 1
    return {
        position: DiagramTrack(weight=0, is_ellipsis=True)
        if position is None
        else DiagramTrack("" if is_even else labels[position], volumes[position] / max_volume)
        for position in positions
    }


def _build_tile(layout: Layout, device: Device) -> ShardTile:
    grid = layout.grid
    replica_axes = [axis for axis in range(len(grid.shape)) if axis not in layout.axes]
    replica_count = grid.group_size(replica_axes)
    is_empty = any(are_static(n) and n == 0 for n in get_box_shape(layout.get_core_box(device)))
    if replica_count == grid.size > 1:
        return ShardTile("all", None, is_empty)
    listed_count = replica_count if replica_count <= _MAX_LISTED_DEVICES else 1
    devices = [
        int(grid.get_linear_index(grid.get_peer(device, replica_axes, p)))
        for p in range(listed_count)
    ]
    suffix = f" +{replica_count - listed_count}" if replica_count > listed_count else ""
    return ShardTile(",".join(map(str, devices)) + suffix, devices[0], is_empty)
