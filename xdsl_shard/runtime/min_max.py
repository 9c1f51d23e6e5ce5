"""Floating-point maximum and minimum that propagate NaN and order -0 below +0."""

from collections.abc import Callable
from functools import partial

import numpy as np


def _compute_extremum(
    select: np.ufunc, merge_bits: np.ufunc, a: np.ndarray, b: np.ndarray, out: np.ndarray
) -> None:
    """
    Write `select(a, b)` to `out`. NumPy may return either of -0 and +0, so equal elements are
    combined with `merge_bits` instead.
    """
    bits_dtype = np.dtype(f"u{a.itemsize}")
    is_equal, merged = a == b, merge_bits(a.view(bits_dtype), b.view(bits_dtype))
    select(a, b, out=out)
    np.copyto(out.view(bits_dtype), merged, where=is_equal)


maximum = partial(_compute_extremum, np.maximum, np.bitwise_and)
minimum = partial(_compute_extremum, np.minimum, np.bitwise_or)

FLOAT_MIN_MAX: dict[np.ufunc, Callable[..., None]] = {np.maximum: maximum, np.minimum: minimum}
"""Maps `np.maximum` and `np.minimum` to their floating-point replacements."""
