"""The order and precision in which a collective combines the arrays of its devices."""

from collections.abc import Callable, Sequence
from itertools import batched

import ml_dtypes
import numpy as np

MAX_SEQUENTIAL_OPERANDS = 8
"""Sums and products of more operands are reduced as a tree with this fan-in."""

NARROW_FLOAT_DTYPES = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))


@np.errstate(all="ignore")
def reduce_arrays(
    combine: Callable[..., object], operands: Sequence[np.ndarray], out: np.ndarray
) -> None:
    """
    Reduce `operands` into `out` with `combine(left, right, out=...)`. `out` may alias the first or
    second operand. Sums and products of f16 and bf16 accumulate in f32 and are rounded once.
    """
    is_sum_or_product = combine in (np.add, np.multiply)
    if is_sum_or_product and out.dtype in NARROW_FLOAT_DTYPES and len(operands) > 2:
        reduce_arrays(combine, operands, total := np.empty(out.shape, np.float32))
        out[...] = total
        return
    if is_sum_or_product and len(operands) > MAX_SEQUENTIAL_OPERANDS:
        groups = list(batched(operands, MAX_SEQUENTIAL_OPERANDS, strict=False))
        operands = [np.empty_like(out) for _ in groups]
        for group, subtotal in zip(groups, operands):
            reduce_arrays(combine, group, subtotal)
        return reduce_arrays(combine, operands, out)
    total, *remaining = operands
    if not remaining or total.dtype != out.dtype:
        out[...] = total
        total = out
    for operand in remaining:
        combine(total, operand.astype(out.dtype, copy=False), out=out)
        total = out
