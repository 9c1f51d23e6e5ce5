"""
The rounding noise of each element, estimated from perturbed runs of the reference.

Samples are drawn only while an error is unexplained, and a tolerance never shrinks. So an estimate
that is accidentally small after a few samples causes more samples, not a failure.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from xdsl_shard.checking.rounding import IntegerKind, SelectionMatch
from xdsl_shard.checking.tolerance import (
    are_identical,
    compute_absolute_error,
    compute_base_tolerance,
    is_inexact,
    widen_to_double,
)
from xdsl_shard.errors import RunError

_NOISE_FACTOR = 4
"""The tolerance of an element, in root-mean-square deviations of its samples."""
_JUMP_FACTOR = 1.25
"""
The minimum tolerance, as a multiple of the largest deviation. It covers a discontinuity that occurs
in only one sample.
"""
_SEEDS = (0, 1, 2, 3, 4, 5, ~0, ~1, *range(6, 30))
_MIN_SAMPLES_TO_REJECT = 8
"""
The minimum sample count to reject a value. These samples include opposite pairs, so both outcomes
of each near-tie have probably occurred.
"""
_GROSS_ERROR_FACTOR = 10


class Noise:
    """The statistics of one tensor over the perturbed runs. Arrays are flattened."""

    def __init__(self, baseline: np.ndarray) -> None:
        self.shape, self.baseline = baseline.shape, baseline.ravel()
        self.sample_count = 0
        self._error_norm = np.zeros(baseline.size)
        self.tolerance = np.zeros(baseline.size)
        self._alternatives: list[tuple[np.ndarray, np.ndarray]] = []
        """For each sample, the flat indices and values of changes that have no finite size."""

    @np.errstate(all="ignore")
    def add_sample(self, sample: np.ndarray) -> None:
        if sample.shape != self.shape:
            return
        sample = sample.ravel()
        self.sample_count += 1
        if is_inexact(sample.dtype):
            errors = np.abs(widen_to_double(sample) - widen_to_double(self.baseline))
            flat_indices = np.flatnonzero(~np.isfinite(errors))
            errors[flat_indices] = 0
            np.hypot(self._error_norm, errors, out=self._error_norm)
            scale = _NOISE_FACTOR / np.sqrt(self.sample_count)
            np.maximum(self.tolerance, scale * self._error_norm, out=self.tolerance)
            np.maximum(self.tolerance, _JUMP_FACTOR * errors, out=self.tolerance)
            flat_indices = flat_indices[
                ~are_identical(sample[flat_indices], self.baseline[flat_indices])
            ]
        else:
            flat_indices = np.flatnonzero(sample != self.baseline)
        if flat_indices.size:
            self._alternatives.append((flat_indices, sample[flat_indices]))

    def _get_samples(self, flat_indices: np.ndarray) -> np.ndarray:
        """
        Return a row with the baseline at `flat_indices`, and one for each set of alternatives.
        """
        samples = np.tile(self.baseline[flat_indices], (1 + len(self._alternatives), 1))
        for row, (changed, values) in zip(samples[1:], self._alternatives):
            indices = np.minimum(np.searchsorted(changed, flat_indices), changed.size - 1)
            is_changed = changed[indices] == flat_indices
            row[is_changed] = values[indices[is_changed]]
        return samples

    def is_unstable(self, flat_indices: np.ndarray) -> np.ndarray:
        samples = self._get_samples(flat_indices)
        return ~are_identical(samples, samples[0]).all(axis=0)

    @np.errstate(all="ignore")
    def is_sampled(self, flat_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
        """True where a run produced the value, or for a finite float one of similar magnitude."""
        samples = self._get_samples(flat_indices)
        if not is_inexact(samples.dtype):
            return (samples == values).any(axis=0)
        samples, values = widen_to_double(samples), widen_to_double(values)
        is_close = np.isfinite(samples) & (np.abs(samples - values) <= np.abs(samples))
        return (is_close | are_identical(samples, values)).any(axis=0)

    def is_interpolated(
        self, flat_indices: np.ndarray, values: np.ndarray, uses_stride: bool
    ) -> np.ndarray:
        """True where an integer lies between two samples, optionally on their common stride."""
        samples = self._get_samples(flat_indices)
        is_inside = (samples.min(axis=0) <= values) & (values <= samples.max(axis=0))
        if not uses_stride:
            return is_inside
        samples = samples.astype(np.int64)
        strides = np.maximum(np.gcd.reduce(samples - samples[0], axis=0), 1)
        return is_inside & ((values.astype(np.int64) - samples[0]) % strides == 0)


class NoiseSampler:
    """Draws perturbed runs. `run(seed)` returns tensors by key, unperturbed if `seed` is None."""

    def __init__(self, run: Callable[[int | None], Mapping[Hashable, np.ndarray]]) -> None:
        self._run = run
        self._noise: dict[Hashable, Noise] = {}
        self.sample_count = 0

    @cached_property
    def baseline(self) -> Mapping[Hashable, np.ndarray]:
        return self._run(None)

    def get_noise(self, key: Hashable) -> Noise:
        if key not in self._noise:
            self._noise[key] = Noise(self.baseline[key])
        return self._noise[key]

    def draw_sample(self) -> bool:
        """Add one perturbed run to the statistics. Return False if no seeds remain."""
        if self.sample_count == len(_SEEDS):
            return False
        baseline, seed = self.baseline, _SEEDS[self.sample_count]
        self.sample_count += 1
        try:
            sample = self._run(seed)
        except RunError:
            return True  # An injected error may put an index out of bounds.
        for key in baseline.keys() & sample.keys():
            self.get_noise(key).add_sample(sample[key])
        return True


@dataclass
class Ranking:
    """Decides which indices an argmax, sort or top-k may return, given the noise of its keys."""

    selection: SelectionMatch
    keys: Noise
    indices: np.ndarray
    """The indices that the baseline run selected."""
    origins: np.ndarray
    """For each element of the checked tensor, its flat index in `indices`."""

    def _to_rows(self, flat_keys: np.ndarray) -> np.ndarray:
        keys = np.moveaxis(flat_keys.reshape(self.keys.shape), self.selection.axis, -1)
        return keys.reshape(-1, keys.shape[-1])

    def _locate_elements(self, flat_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the row of keys, and the rank in that row, for each element at `flat_indices`."""
        axis, shape = self.selection.axis, self.keys.shape
        rank_count = self.indices.shape[axis] if self.indices.ndim == len(shape) else 1
        inner_size = int(np.prod(shape[axis + 1 :]))
        outer, inner = np.divmod(self.origins[flat_indices].astype(np.int64), inner_size)
        outer, ranks = np.divmod(outer, rank_count)
        return outer * inner_size + inner, ranks

    def is_plausible(self, flat_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
        """True where keys within their tolerances can put index `values` at its rank."""
        rows, ranks = self._locate_elements(flat_indices)
        used_rows, rows = np.unique(rows, return_inverse=True)
        keys = widen_to_double(self._to_rows(self.keys.baseline)[used_rows])
        tolerance = self._to_rows(self.keys.tolerance)[used_rows]
        keys = np.where(np.isnan(keys), np.inf, keys) * (-1 if self.selection.is_descending else 1)
        key_count, values = keys.shape[1], values.astype(np.int64)
        is_in_range = (values >= 0) & (values < key_count)
        if self.selection.prefers_last:
            keys, tolerance, values = keys[:, ::-1], tolerance[:, ::-1], key_count - 1 - values
        # A stable sort of all interval bounds breaks ties between exact keys by index.
        bounds = np.stack([keys - tolerance, keys + tolerance], -1).reshape(len(keys), -1)
        order = np.argsort(bounds, axis=1, kind="stable")
        upper_bounds_before = np.cumsum(order & 1, axis=1) - (order & 1)
        lower_bounds_before = np.arange(2 * key_count) - upper_bounds_before
        inverse_order = np.argsort(order, axis=1)
        lower = 2 * np.where(is_in_range, values, 0)
        min_ranks = upper_bounds_before[rows, inverse_order[rows, lower]]
        max_ranks = lower_bounds_before[rows, inverse_order[rows, lower + 1]] - 1
        return is_in_range & (min_ranks <= ranks) & (ranks <= max_ranks)

    def is_repeated(self, flat_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
        """True where an index occurs at more than one rank of a row."""
        rows, ranks = self._locate_elements(flat_indices)
        order = np.lexsort((ranks, values, rows))
        rows, ranks, values = rows[order], ranks[order], values[order]
        starts_group = np.r_[True, (rows[1:] != rows[:-1]) | (values[1:] != values[:-1])]
        starts, groups = np.flatnonzero(starts_group), np.cumsum(starts_group) - 1
        is_repeated = np.empty(order.size, np.bool_)
        is_repeated[order] = (ranks[starts] != np.maximum.reduceat(ranks, starts))[groups]
        return is_repeated


@dataclass
class Tolerance:
    """Decides which errors in the tensor `key` of `sampler` are due to rounding."""

    sampler: NoiseSampler
    key: Hashable
    is_continuous: bool
    """False if a rounding error can change a comparison, and so cause an error of any size."""
    ranking: Ranking | None = None
    integer_kind: IntegerKind = IntegerKind.CATEGORICAL
    accepts_unstable: bool = False
    """True to accept any value for an integer that differs between samples."""

    def find_mismatches(
        self, flat_indices: np.ndarray, actual: np.ndarray, expected: np.ndarray
    ) -> np.ndarray:
        """
        Return the mask of mismatches. All arrays are flat, and `flat_indices` index the tensor.
        """
        excess = compute_absolute_error(actual, expected) - compute_base_tolerance(
            expected, actual.dtype
        )
        is_mismatch = excess > 0
        pending = np.flatnonzero(is_mismatch)
        if self.key not in self.sampler.baseline:
            return is_mismatch
        noise = self.sampler.get_noise(self.key)
        if flat_indices.size and flat_indices.max() >= noise.baseline.size:
            return is_mismatch
        while True:
            arrays = flat_indices[pending], actual[pending], expected[pending]
            pending = pending[~self._is_explained(noise, excess[pending], *arrays)]
            if not pending.size or self._is_conclusive(noise, excess[pending], actual.size):
                break
            if not self.sampler.draw_sample():
                break
        is_unexplained = np.zeros_like(is_mismatch)
        is_unexplained[pending] = True
        if self.ranking is not None:
            is_unexplained |= is_mismatch & self.ranking.is_repeated(flat_indices, actual)
            is_unexplained |= is_mismatch & self.ranking.is_repeated(flat_indices, expected)
        return is_unexplained

    def _is_conclusive(self, noise: Noise, excess: np.ndarray, element_count: int) -> bool:
        """True if the unexplained errors are too many or too large for more samples to explain."""
        if self.sampler.sample_count < _MIN_SAMPLES_TO_REJECT:
            return False
        if not self.is_continuous:
            return excess.size > max(element_count // 4, 16)
        largest = excess.max(initial=0, where=np.isfinite(excess))
        is_gross = largest > _GROSS_ERROR_FACTOR * noise.tolerance.max()
        return bool(is_gross) or excess.size > max(element_count // 32, 16)

    def _is_explained(
        self,
        noise: Noise,
        excess: np.ndarray,
        flat_indices: np.ndarray,
        actual: np.ndarray,
        expected: np.ndarray,
    ) -> np.ndarray:
        if is_inexact(actual.dtype):
            is_explained = np.isfinite(excess) & (excess <= noise.tolerance[flat_indices])
            indices = np.flatnonzero(~np.isfinite(excess))
            is_explained[indices] = (
                noise.is_unstable(flat_indices[indices])
                & noise.is_sampled(flat_indices[indices], actual[indices])
                & noise.is_sampled(flat_indices[indices], expected[indices])
            )
            return is_explained
        if self.accepts_unstable:
            return noise.is_unstable(flat_indices)
        if self.ranking is not None:
            is_plausible = self.ranking.is_plausible
        elif self.integer_kind is IntegerKind.CATEGORICAL:
            is_plausible = noise.is_sampled
        else:
            uses_stride = self.integer_kind is IntegerKind.COUNT
            is_plausible = partial(noise.is_interpolated, uses_stride=uses_stride)
        return is_plausible(flat_indices, actual) & is_plausible(flat_indices, expected)
