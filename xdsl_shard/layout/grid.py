"""Device grids. Devices are numbered in row-major order."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np

from xdsl_shard.layout.integers import Integer

type Axes = tuple[int, ...]
"""Grid axes, outermost first."""

type Device = Sequence[Integer]
"""A device's coordinate on each grid axis."""


MAX_DEVICES = 2**20


def ravel_index(indices: Sequence[Integer], sizes: Sequence[Integer]) -> Integer:
    linear = 0
    for index, size in zip(indices, sizes):
        linear = linear * size + index
    return linear


def unravel_index(linear: Integer, sizes: Sequence[Integer]) -> tuple[Integer, ...]:
    indices: list[Integer] = []
    for size in reversed(sizes[1:]):
        indices.append(linear % size)
        linear = linear // size
    return (linear, *reversed(indices)) if sizes else ()


@dataclass(frozen=True)
class Grid:
    shape: tuple[Integer, ...]
    name: str = "grid"
    axis_names: tuple[str, ...] = field(default=(), compare=False)

    @property
    def size(self) -> Integer:
        return prod(self.shape)

    def get_axis_name(self, axis: int) -> str:
        return self.axis_names[axis] if self.axis_names else str(axis)

    def device(self, linear: Integer) -> Device:
        """Return the coordinates of the device with row-major index `linear`."""
        return unravel_index(linear, self.shape)

    def get_all_devices(self) -> Device:
        """Return the coordinates of all devices: one array per axis, by linear device index."""
        return self.device(np.arange(self.size))

    def get_linear_index(self, device: Device) -> Integer:
        return ravel_index(device, self.shape)

    def group_size(self, axes: Sequence[int]) -> Integer:
        """Return the number of devices in a group along `axes`."""
        return prod(self.shape[axis] for axis in axes)

    def get_position(self, device: Device, axes: Sequence[int]) -> Integer:
        """Return the row-major index of `device` in its group along `axes`."""
        return ravel_index([device[axis] for axis in axes], [self.shape[axis] for axis in axes])

    def get_peer(self, device: Device, axes: Sequence[int], position: Integer) -> Device:
        """Return the device at `position` in the group of `device` along `axes`."""
        coordinates = dict(zip(axes, unravel_index(position, [self.shape[axis] for axis in axes])))
        return tuple(coordinates.get(axis, index) for axis, index in enumerate(device))
