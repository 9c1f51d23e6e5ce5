"""
The relative tolerance of each element type.

An error above it is a mismatch, unless the element's rounding noise explains it: see `noise.py`.
"""

import ml_dtypes
import numpy as np

from xdsl_shard.api.sharded_array import is_float

_RELATIVE_TOLERANCES = {"float64": 1e-11, "float32": 3e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


def is_inexact(dtype: np.dtype) -> bool:
    return is_float(dtype) or dtype.kind == "c"


def get_relative_tolerance(*dtypes: np.dtype) -> float:
    """Return the relative tolerance of the least precise of `dtypes`. It is 0 for integers."""
    floats = (ml_dtypes.finfo(dtype).dtype.name for dtype in dtypes if is_inexact(dtype))
    return max((_RELATIVE_TOLERANCES.get(name, 0.0) for name in floats), default=0.0)


def _get_underflow_tolerance(dtype: np.dtype) -> float:
    """
    Return the absolute tolerance for subnormal results.

    Libraries may flush them to zero, except in f16, which is computed in f32.
    """
    info = ml_dtypes.finfo(dtype)
    return float(2 * info.smallest_subnormal if dtype == np.float16 else info.smallest_normal)


def widen_to_double(values: np.ndarray) -> np.ndarray:
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64, copy=False)


def are_identical(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compare elementwise, with NaN equal to NaN."""
    return (first == second) | ((first != first) & (second != second))


@np.errstate(invalid="ignore", over="ignore")
def compute_absolute_error(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the elementwise error: 0 if equal or both NaN, and infinity if only one is NaN."""
    error = np.abs(widen_to_double(actual) - widen_to_double(expected))
    error = np.maximum(error, 0 if is_inexact(expected.dtype) else 1)  # f64 rounds large integers.
    return np.where(are_identical(actual, expected), 0.0, np.where(np.isnan(error), np.inf, error))


@np.errstate(invalid="ignore", over="ignore")
def compute_base_tolerance(expected: np.ndarray, actual_dtype: np.dtype) -> np.ndarray:
    """Return the tolerance of each element of `expected`, before any noise is added."""
    if not is_inexact(expected.dtype):
        return np.zeros(expected.shape)
    dtypes = (expected.dtype, actual_dtype)
    magnitudes = np.nan_to_num(np.abs(widen_to_double(expected)), nan=0.0, posinf=0.0)
    return get_relative_tolerance(*dtypes) * magnitudes + max(map(_get_underflow_tolerance, dtypes))
