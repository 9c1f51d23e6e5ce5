"""Comparison of each device's shard with the expected values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from xdsl_shard.checking.noise import Tolerance
from xdsl_shard.checking.tolerance import compute_absolute_error, compute_base_tolerance
from xdsl_shard.layout import Layout
from xdsl_shard.layout.boxes import get_box_shape, get_box_slices, intersect_boxes


@dataclass(frozen=True)
class Mismatch:
    """The first element that differs from its expected value."""

    device: int | None
    """The linear device index, or None for a global value."""
    index: tuple[int, ...] | None
    """
    The element's index, or None if the shapes differ. `actual` and `expected` are then shapes.
    """
    actual: object
    expected: object
    mismatch_count: int = 0
    """The number of mismatching elements on the device."""
    is_local: bool = False
    """True if `index` is relative to the device's shard, and False if it is global."""

    def __str__(self) -> str:
        device = "" if self.device is None else f"on device {self.device} "
        if self.index is None:
            return f"{device}the shape is {self.actual}, not {self.expected}"
        index = f"{'local ' * self.is_local}index {list(self.index)}"
        actual, expected = (
            f"{x:.9g}" if type(x) is float else x for x in (self.actual, self.expected)
        )
        others = f" ({self.mismatch_count:,} elements differ)" if self.mismatch_count > 1 else ""
        return f"{device}at {index} it is {actual}, not {expected}{others}"


@dataclass(frozen=True)
class Comparison:
    """The result of comparing an array with its expected values."""

    error: float
    """The largest absolute difference."""
    mismatch: Mismatch | None
    """The first mismatch, or None if all errors are within the tolerance."""


def _compute_flat_indices(
    origin: tuple[int, ...], shape: tuple[int, ...], global_shape: tuple[int, ...]
) -> np.ndarray:
    """Return the row-major indices in `global_shape` of the box of `shape` at `origin`."""
    flat_indices = np.zeros((), np.int64)
    for start, size, global_size in zip(origin, shape, global_shape):
        flat_indices = flat_indices[..., None] * global_size + np.arange(start, start + size)
    return flat_indices.ravel()


def compare_shards(
    shards: Mapping[int, np.ndarray] | Mapping[None, np.ndarray],
    layout: Layout | None,
    expected: np.ndarray,
    get_tolerance: Callable[[], Tolerance],
) -> Comparison:
    """
    Compare `shards`, including replicas, with their regions of `expected`.

    If `layout` is None, compare each shard with all of `expected`. `get_tolerance` runs the
    reference, so it is called only if the base tolerance is exceeded.
    """
    error, mismatch = 0.0, None
    for device, actual in shards.items():
        expected_shard, origin, shape = expected, (0,) * expected.ndim, expected.shape
        if layout is not None and device is not None:
            coordinates = layout.grid.device(device)
            box = layout.box(coordinates)
            core = intersect_boxes(layout.get_core_box(coordinates), layout.global_box)
            expected_shard = np.asarray(expected[get_box_slices(core, layout.global_box)])
            shape = get_box_shape(box)
            origin = tuple(start for start, _ in core)
            if actual.shape == shape:
                actual = (
                    np.asarray(actual[get_box_slices(core, box)])
                    if expected_shard.size
                    else expected_shard
                )
                shape = expected_shard.shape
        if actual.shape != shape:
            return Comparison(np.inf, Mismatch(device, None, list(actual.shape), list(shape)))
        errors = compute_absolute_error(actual, expected_shard)
        error = max(error, float(np.max(errors, initial=0.0)))
        if (
            mismatch is not None
            or not (errors > compute_base_tolerance(expected_shard, actual.dtype)).any()
        ):
            continue
        flat_indices = _compute_flat_indices(origin, shape, expected.shape)
        is_mismatch = get_tolerance().find_mismatches(
            flat_indices, actual.ravel(), expected_shard.ravel()
        )
        if is_mismatch.any():
            local_index = np.unravel_index(np.argmax(is_mismatch), shape)
            index = tuple(int(a + b) for a, b in zip(local_index, origin))
            is_local = layout is None and device is not None
            values = actual[local_index].item(), expected_shard[local_index].item()
            mismatch = Mismatch(device, index, *values, int(is_mismatch.sum()), is_local)
    return Comparison(error, mismatch)
