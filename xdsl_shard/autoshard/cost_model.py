"""Costs of strategies and reshards on the most loaded device, consistent with `cost()`."""

from collections.abc import Sequence
from functools import cache
from math import prod

import numpy as np

from xdsl_shard.autoshard.strategies import Strategy
from xdsl_shard.cost.op_cost import OpTimeModel, StorageKind, count_flops
from xdsl_shard.cost.rates import Rates
from xdsl_shard.layout import Axes, Grid, Layout
from xdsl_shard.layout.boxes import intersect_boxes
from xdsl_shard.layout.exchange import count_all_reduce_bytes
from xdsl_shard.layout.loop_nest import compute_window
from xdsl_shard.rules import TensorUse
from xdsl_shard.transforms.propagation.communication_volume import estimate_static_layout
from xdsl_shard.transforms.propagation.graph import ShardingNode

_MAX_SAMPLED_DEVICES = 32
"""Larger grids are sampled. The sample includes the last device, whose blocks are largest."""


class SearchCostModel:
    def __init__(self, grid: Grid, rates: Rates) -> None:
        self.grid = grid
        self.rates = rates.resolve_axis_names(grid)
        self.time_model = OpTimeModel(rates)
        self.sampled_devices = np.unique(
            np.linspace(0, grid.size - 1, _MAX_SAMPLED_DEVICES).astype(np.int64)
        )
        self.get_boxes = cache(self._compute_boxes)
        self.get_max_shard_shape = cache(self._compute_max_shard_shape)
        self.get_reshard_costs = cache(self._compute_reshard_costs)
        self.get_link_cost = cache(self._compute_link_cost)

    def _compute_boxes(self, layout: Layout) -> np.ndarray:
        """
        Return the clipped boxes of `layout`, indexed by `[dim, start or stop, sampled device]`.
        """
        layout = estimate_static_layout(layout)
        box = intersect_boxes(layout.box(self.grid.device(self.sampled_devices)), layout.global_box)
        bounds = [
            [np.broadcast_to(bound, self.sampled_devices.shape) for bound in interval]
            for interval in box
        ]
        return np.array(bounds, float).reshape(len(box), 2, len(self.sampled_devices))

    def _compute_max_shard_shape(self, layout: Layout) -> tuple[int, ...]:
        boxes = self.get_boxes(layout)
        return tuple(map(int, np.maximum(boxes[:, 1] - boxes[:, 0], 0).max(axis=1)))

    def count_shard_elements(self, layout: Layout) -> int:
        return prod(self.get_max_shard_shape(layout))

    def estimate_compute_seconds(self, node: ShardingNode, strategy: Strategy) -> float:
        op, nest = node.op, node.nest
        if node.rule is None or self.time_model.get_storage_kind(op) in (
            StorageKind.VIEW,
            StorageKind.CONSTANT,
        ):
            return 0.0
        shapes = {
            operand: self.get_max_shard_shape(
                compute_window(nest, access, strategy.split, self.grid)
            )
            for operand, access in zip(node.operands, nest.operands)
        }
        flops = count_flops(op, [shapes.get(TensorUse(op, i), ()) for i in range(len(op.operands))])
        bytes_read = {
            operand.value: prod(shapes[operand]) * access.itemsize
            for operand, access in zip(node.operands, nest.operands)
            if operand.user is op and access.is_read
        }
        bytes_written = [
            self.count_shard_elements(compute_window(nest, access, strategy.split, self.grid))
            * access.itemsize
            for access in nest.results
        ]
        return self.time_model.estimate_seconds(op, flops, bytes_read, sum(bytes_written))

    def estimate_result_reshard(self, node: ShardingNode, strategy: Strategy) -> tuple[float, int]:
        """Return the seconds and extra bytes to reduce and reshard into `strategy.results`."""
        seconds, extra_bytes = 0.0, 0
        for access, layout in zip(node.nest.results, strategy.results):
            computed = compute_window(node.nest, access, strategy.split, self.grid)
            partial_axes = node.nest.get_partial_axes(access, strategy.split, self.grid)
            nbytes = self.count_shard_elements(computed) * access.partial_itemsize
            extra_bytes += nbytes if partial_axes else 0
            for dim, span in enumerate(layout.spans if partial_axes else ()):
                computed_axes = computed.spans[dim].axes
                scatter_axes = span.axes[len(computed_axes) :]
                if (
                    scatter_axes
                    and span.axes[: len(computed_axes)] == computed_axes
                    and set(scatter_axes) <= set(partial_axes)
                ):
                    computed = computed.with_span(dim, span)
                    nbytes = self.count_shard_elements(computed) * access.partial_itemsize
                    received = nbytes * (self.grid.group_size(scatter_axes) - 1)
                    seconds += self.rates.estimate_transfer_seconds(scatter_axes, received)
                    partial_axes = tuple(axis for axis in partial_axes if axis not in scatter_axes)
            device_count = self.grid.group_size(partial_axes)
            seconds += self.rates.estimate_transfer_seconds(
                partial_axes, count_all_reduce_bytes(nbytes, device_count)
            )
            if computed.split_axes != layout.split_axes:
                seconds += self.get_reshard_costs((computed,), (layout,), access.itemsize)[0].item()
        return seconds, extra_bytes

    def _compute_reshard_costs(
        self, sources: Sequence[Layout], targets: Sequence[Layout], itemsize: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the seconds and copied bytes of each reshard, indexed by `[source, target]`."""
        source_boxes = np.stack([self.get_boxes(layout) for layout in sources])[:, None]
        target_boxes = np.stack([self.get_boxes(layout) for layout in targets])[None]
        starts = np.maximum(source_boxes[:, :, :, 0], target_boxes[:, :, :, 0])
        stops = np.minimum(source_boxes[:, :, :, 1], target_boxes[:, :, :, 1])
        target_bytes = (
            np.maximum(target_boxes[:, :, :, 1] - target_boxes[:, :, :, 0], 0).prod(axis=2)
            * itemsize
        )
        received = (target_bytes - np.maximum(stops - starts, 0).prod(axis=2) * itemsize).max(
            axis=2
        )
        seconds, copied = np.zeros(received.shape), target_bytes.max(axis=2) * (received > 0)
        copy_seconds = self.rates.estimate_local_copy_seconds(copied, received)
        for i, j in np.argwhere(received).tolist():
            before, after = sources[i].split_axes, targets[j].split_axes
            latency, byte_seconds = self.get_link_cost(before, after)
            # Halos are filled in place.
            seconds[i, j] = (
                latency + byte_seconds * received[i, j] + copy_seconds[i, j] * (before != after)
            )
        return seconds, copied

    def _compute_link_cost(
        self, source: Sequence[Axes], target: Sequence[Axes]
    ) -> tuple[float, float]:
        """
        Return the total latency and the seconds per byte of a reshard from `source` to `target`.

        It takes one collective per dimension that loses axes, or one if only shard offsets differ.
        """
        removed_axes = [
            tuple(
                axis for n, axis in enumerate(source_axes, 1) if source_axes[:n] != target_axes[:n]
            )
            for source_axes, target_axes in zip(source, target)
        ]
        collectives = [axes for axes in removed_axes if axes] or [sum(source, ())]
        estimate_seconds, axes = self.rates.estimate_transfer_seconds, sum(collectives, ())
        byte_seconds = (estimate_seconds(axes, 2**30) - estimate_seconds(axes, 0)) / 2**30
        return sum(estimate_seconds(group_axes, 0) for group_axes in collectives), byte_seconds
