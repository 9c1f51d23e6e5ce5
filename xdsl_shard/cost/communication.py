"""The result shape and received bytes of each communication op, for all devices at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from xdsl_shard.cost.abstract_values import Shape
from xdsl_shard.dialects import shard
from xdsl_shard.dialects.element_types import get_numpy_dtype
from xdsl_shard.dialects.index_builder import fill_dynamic_entries
from xdsl_shard.layout import Axes, Grid
from xdsl_shard.layout.boxes import get_block_interval, get_box_shape
from xdsl_shard.layout.exchange import count_all_reduce_bytes
from xdsl_shard.layout.grid import ravel_index
from xdsl_shard.layout.integers import Integer


@dataclass
class _GridGroups:
    """The groups of `grid` along `axes`. Array values are indexed by linear device index."""

    grid: Grid
    axes: Axes

    def __post_init__(self) -> None:
        self.size: int = self.grid.group_size(self.axes)
        self.devices = self.grid.get_all_devices()
        self.position: Integer = self.grid.get_position(self.devices, self.axes)

    def get_peer_value(self, values: Integer, position: Integer) -> Integer:
        """Return, for each device, the entry of `values` at `position` in its group."""
        if np.ndim(values) == 0:
            return values
        peer = self.grid.get_peer(self.devices, self.axes, np.clip(position, 0, self.size - 1))
        return values[self.grid.get_linear_index(peer)]

    def compute_prefix_sum(self, values: Integer) -> Integer:
        """Return the inclusive prefix sum of `values` within each group."""
        if np.ndim(values) == 0:
            return values * (self.position + 1)
        first_device = self.grid.get_linear_index(self.grid.get_peer(self.devices, self.axes, 0))
        table = np.zeros((self.grid.size // self.size, self.size), np.int64)
        _, group_index = np.unique(first_device, return_inverse=True)
        table[group_index, self.position] = values
        return table.cumsum(1)[group_index, self.position]

    def compute_sum(self, values: Integer) -> Integer:
        if np.ndim(values) == 0:
            return values * self.size
        return self.get_peer_value(self.compute_prefix_sum(values), self.size - 1)

    def get_block_size(self, size: Integer) -> Integer:
        start, stop = get_block_interval(size, self.size, self.position)
        return stop - start

    def infer_result_shape(self, op: shard.CollectiveCommunicationOp, shape: Shape) -> Shape:
        def sum_over_group(split: Callable[[Integer], Integer]) -> Integer:
            sizes = shape[op.concat_dim or 0]
            if op.split_dim != op.concat_dim:
                return self.compute_sum(sizes)
            distinct = np.unique(sizes).tolist()
            return sum(split(n) * self.compute_sum(np.equal(sizes, n) * 1) for n in distinct)

        return op.infer_result_shape(shape, self.get_block_size, sum_over_group)


def estimate_transfer(
    op: shard.Transfer, grid: Grid, shape: Shape, values: Sequence[Integer]
) -> tuple[Shape, Integer]:
    """
    Return the result shape of `op` and the bytes that each device receives.

    `shape` is the input shape, and `values` are the integer operands.
    """
    itemsize = get_numpy_dtype(op.results[0].type).itemsize
    if isinstance(op, shard.AllReduceOp):
        return shape, count_all_reduce_bytes(prod(shape) * itemsize, grid.group_size(op.axes))
    if isinstance(op, shard.RedistributeOp):
        exchange = op.get_exchange([int(np.max(value)) for value in values], grid)
        result = get_box_shape(exchange.target.box(grid.get_all_devices()))
        return result, exchange.count_received_elements() * itemsize
    if isinstance(op, shard.UpdateHaloOp):
        return shape, _count_halo_elements(op, grid, shape, values) * itemsize
    result, element_count = _estimate_collective(op, grid, shape, values)
    return result, element_count * itemsize


def _count_halo_elements(
    op: shard.UpdateHaloOp, grid: Grid, shape: Shape, values: Sequence[Integer]
) -> Integer:
    core_sizes: list[Integer] = []
    filled_sizes: list[Integer] = []
    for span, size in zip(op.get_spans(values), shape):
        groups, (low, high) = _GridGroups(grid, span.axes), span.halo
        core_size = np.maximum(size - low - high, 0)
        stop = groups.compute_prefix_sum(core_size)
        core_sizes.append(core_size)
        filled_sizes.append(
            np.minimum(low, stop - core_size)
            + core_size
            + np.minimum(high, groups.compute_sum(core_size) - stop)
        )
    return prod(filled_sizes) - prod(core_sizes)


def _estimate_collective(
    op: shard.CollectiveCommunicationOp, grid: Grid, shape: Shape, values: Sequence[Integer]
) -> tuple[Shape, Integer]:
    """Return the result shape of `op` and the elements that each device receives."""
    if isinstance(op, shard.ShiftOp):
        groups = _GridGroups(grid, (op.shift_axis.value.data,))
        source = groups.position - op.offset.value.data
        if op.rotate is not None:
            source = source % groups.size
        source = np.where((source >= 0) & (source < groups.size), source, groups.position)
        result = tuple(groups.get_peer_value(size, source) for size in shape)
        return result, prod(result) * (source != groups.position)

    groups = _GridGroups(grid, op.axes)
    peer = -1 if groups.size > 1 else 0  # Assume that an any-source receive is remote.
    if op.peer is not None:
        coordinates = fill_dynamic_entries(op.peer[1].get_values(), values)
        peer = ravel_index(coordinates, [grid.shape[axis] for axis in op.axes])
    is_peer = np.equal(groups.position, peer)
    local_shape = op.infer_result_shape(
        shape, groups.get_block_size, lambda split: split(shape[op.concat_dim or 0])
    )
    if op.concat_dim is not None:
        result = groups.infer_result_shape(op, shape)
        is_receiver = is_peer if isinstance(op, shard.GatherOp) else True
        return result, (prod(result) - prod(local_shape)) * is_receiver
    match op:
        case shard.BroadcastOp() | shard.ScatterOp():
            result = groups.infer_result_shape(
                op, tuple(groups.get_peer_value(size, peer) for size in shape)
            )
            return result, prod(result) * ~is_peer
        case shard.RecvOp():
            return shape, prod(shape) * ~is_peer
        case shard.ReduceOp():
            return shape, prod(shape) * (groups.size - 1) * is_peer
        case shard.ReduceScatterOp():
            return local_shape, prod(local_shape) * (groups.size - 1)
        case _:
            return local_shape, 0
