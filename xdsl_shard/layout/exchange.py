"""Data movement from a source layout to a target layout."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from xdsl_shard.layout.boxes import Box, get_box_volume, intersect_boxes, subtract_box
from xdsl_shard.layout.grid import Axes, Device
from xdsl_shard.layout.integers import Integer
from xdsl_shard.layout.layout import Layout


@dataclass(frozen=True)
class Exchange:
    """
    A transfer in which each device receives the in-bounds part of its `target` box that is missing
    from its `source` box.

    The core boxes of `source` must tile the tensor, and its halos must be up to date. A device
    receives only from its own group along `axes`, which stores one complete copy of the tensor, so
    the sends are spread over the replicas.
    """

    source: Layout
    target: Layout
    reads: tuple[Layout, ...] = ()
    """Disjoint subregions of `target` if only those are read, as in a star stencil."""

    @property
    def axes(self) -> Axes:
        return self.source.axes

    def get_required_boxes(self, device: Device) -> list[Box]:
        """Return the boxes that `device` reads, clipped to the tensor."""
        global_box = self.source.global_box
        return [
            intersect_boxes(read.box(device), global_box) for read in self.reads or (self.target,)
        ]

    def get_local_boxes(self, device: Device) -> list[Box]:
        """Return the required boxes that `device` copies from its own shard."""
        source_box = self.source.box(device)
        return [intersect_boxes(box, source_box) for box in self.get_required_boxes(device)]

    def get_sent_boxes(self, sender: Device, receiver: Device) -> list[Box]:
        """
        Return the boxes that `sender` sends to `receiver`, a different device of its group.

        Both devices compute the same order. The box count is the same for every pair of devices, so
        many boxes are empty.
        """
        missing = self.get_required_boxes(receiver)
        if self.source.has_halo:
            source_box = self.source.box(receiver)
            missing = [remainder for box in missing for remainder in subtract_box(box, source_box)]
        core = self.source.get_core_box(sender)
        return [intersect_boxes(box, core) for box in missing]

    def count_received_elements(self) -> np.ndarray:
        """Return the received element counts by linear device index. Requires static layouts."""
        grid = self.source.grid
        devices = grid.get_all_devices()
        count = sum(map(get_box_volume, self.get_required_boxes(devices))) - sum(
            map(get_box_volume, self.get_local_boxes(devices))
        )
        return np.broadcast_to(count, grid.size)

    def map_integers(self, convert: Callable[[Integer], Integer]) -> Exchange:
        reads = tuple(read.map_integers(convert) for read in self.reads)
        return Exchange(self.source.map_integers(convert), self.target.map_integers(convert), reads)


def count_all_reduce_bytes(nbytes: Integer, device_count: int) -> Integer:
    """Return the bytes that each device receives in a ring all-reduce of `nbytes`, rounded up."""
    return -(-2 * nbytes * (device_count - 1) // device_count)
