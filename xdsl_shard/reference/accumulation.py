"""Floating-point sums and products: wide accumulators, and orders with a small rounding error."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import bf16, f16
from xdsl.ir import BlockArgument, Operation, SSAValue

from xdsl_shard.dialects.element_types import get_numpy_dtype

type Array = np.ndarray

MAX_SEQUENTIAL_TERMS = 64
"""Up to this many terms may be added in order."""
_SCAN_CHUNK_LENGTH = 1 << 15
"""A scan widens this many rows at a time, so that the wide copy can stay in the cache."""

_ACCUMULATING_OPS: dict[str, tuple[np.ufunc, tuple[int, ...]]] = {
    "arith.addf": (np.add, (0, 1)),
    "arith.subf": (np.add, (0,)),
    "math.fma": (np.add, (2,)),
    "complex.add": (np.add, (0, 1)),
    "complex.sub": (np.add, (0,)),
    "arith.mulf": (np.multiply, (0, 1)),
}
"""The function that combines partial results, and the operand indices valid for an accumulator."""


def is_narrow_float(dtype: np.dtype) -> bool:
    """True for f16 and bf16."""
    return dtype.itemsize == 2 and dtype.kind not in "iu"


def get_accumulator_dtype(dtype: np.dtype, is_sequential: bool = False) -> np.dtype:
    """f32 for f16 and bf16. A sequential accumulation is in double precision, to limit drift."""
    if is_sequential:
        return np.dtype(np.complex128 if dtype.kind == "c" else np.float64)
    return np.dtype(np.float32) if is_narrow_float(dtype) else dtype


@dataclass(frozen=True)
class FloatAccumulation:
    """An output of a structured op whose body only adds terms to it, or only multiplies it."""

    combine: np.ufunc
    values: frozenset[SSAValue]
    """The values that have the accumulator's precision."""
    is_scan: bool
    """True if another output receives the running value."""

    def get_identity(self, dtype: np.dtype) -> Array:
        return (
            np.ones((), dtype) if self.combine is np.multiply else np.asarray(-np.zeros((), dtype))
        )


def _get_select_alternatives(value: SSAValue) -> list[SSAValue]:
    """Return the values that the `arith.select` or `scf.if` that defines `value` chooses from."""
    owner = value.owner
    if isinstance(owner, arith.SelectOp):
        return [owner.lhs, owner.rhs]
    if isinstance(owner, scf.IfOp):
        terminators = (region.block.last_op for region in owner.regions)
        return [op.operands[owner.results.index(value)] for op in terminators if op is not None]
    return []


def match_float_accumulation(
    accumulator: BlockArgument, output_index: int
) -> FloatAccumulation | None:
    """Follow the uses of `accumulator`. Return None unless they are a sum or a product."""
    terminator = accumulator.block.last_op
    assert terminator is not None
    chain: list[SSAValue] = [accumulator]
    arithmetic: list[Operation] = []
    is_scan = False
    for use in (use for value in chain for use in value.uses):
        op, parent = use.operation, use.operation.parent_op()
        if op is terminator:
            is_scan |= use.index != output_index
            continue
        if isinstance(op, scf.YieldOp) and isinstance(parent, scf.IfOp):
            result = parent.results[use.index]
        elif isinstance(op, arith.SelectOp):
            result = op.result
        elif op.name in _ACCUMULATING_OPS and use.index in _ACCUMULATING_OPS[op.name][1]:
            if op in arithmetic:
                return None
            arithmetic.append(op)
            result = op.results[0]
        else:
            return None
        if result not in chain:
            chain.append(result)
    functions = {_ACCUMULATING_OPS[op.name][0] for op in arithmetic}
    required = [terminator.operands[output_index]]
    required += [alternative for value in chain for alternative in _get_select_alternatives(value)]
    if len(functions) != 1 or not set(required) <= set(chain):
        return None
    # As in a matmul, a product that is only a term of a narrow sum is not rounded.
    products = [
        term
        for op in arithmetic
        if op.name in ("arith.addf", "arith.subf") and accumulator.type in (f16, bf16)
        for term in op.operands
        if isinstance(term.owner, arith.MulfOp)
        and term.has_one_use()
        and accumulator.block.is_ancestor(term.owner)
    ]
    return FloatAccumulation(functions.pop(), frozenset((*chain, *products)), is_scan)


class PairwiseFold:
    """Combines a sequence of arrays as a balanced tree, and stores one array for each level."""

    def __init__(self, combine: Callable[[Array, Array], Array]):
        self._combine = combine
        self._subtrees: list[Array] = []
        self._term_count = 0

    def add_term(self, term: Array) -> None:
        self._term_count += 1
        for _ in range((self._term_count & -self._term_count).bit_length() - 1):
            term = self._combine(self._subtrees.pop(), term)
        self._subtrees.append(term)

    def compute_total(self) -> Array:
        *earlier_subtrees, total = self._subtrees
        for subtree in reversed(earlier_subtrees):
            total = self._combine(subtree, total)
        return total


def reduce_axis(combine: np.ufunc, array: Array, axis: int) -> Array:
    """Reduce `axis` to size 1. NumPy sums pairwise only along a contiguous axis."""
    if combine is not np.add or array.shape[axis] <= MAX_SEQUENTIAL_TERMS:
        return combine.reduce(array, axis, keepdims=True)
    rows = np.ascontiguousarray(np.moveaxis(array, axis, -1))
    return np.moveaxis(combine.reduce(rows, -1, keepdims=True), -1, axis)


def _has_rounding_error(combine: np.ufunc, dtype: np.dtype) -> bool:
    return combine in (np.add, np.multiply) and dtype.kind not in "biu"


def _scan_in_blocks(rows: Array) -> Array:
    """Return the cumulative sum of `rows`, computed per block and offset by the block totals."""
    block_size = MAX_SEQUENTIAL_TERMS
    if len(rows) <= block_size:
        return np.add.accumulate(rows)
    result = np.empty(rows.shape, rows.dtype)
    end = (len(rows) - 1) // block_size * block_size
    blocks = result[:end].reshape(end // block_size, block_size, *rows.shape[1:])
    np.add.accumulate(rows[:end].reshape(blocks.shape), 1, out=blocks)
    np.add.accumulate(rows[end:], out=result[end:])
    offsets = _scan_in_blocks(blocks[:, -1])
    blocks[1:] += offsets[:-1, None]
    result[end:] += offsets[-1]
    return result


@np.errstate(all="ignore")
def scan_rows(combine: np.ufunc, rows: Array) -> Array:
    """The inclusive scan of `rows` along axis 0. Each element is rounded once."""
    is_long_sum = combine is np.add and len(rows) > MAX_SEQUENTIAL_TERMS
    if not _has_rounding_error(combine, rows.dtype):
        return combine.accumulate(rows, dtype=rows.dtype)
    dtype = get_accumulator_dtype(rows.dtype, is_sequential=is_long_sum)
    if dtype == rows.dtype:
        return _scan_in_blocks(rows) if is_long_sum else combine.accumulate(rows)
    result, previous = np.empty_like(rows), None
    intermediate = np.float32 if rows.dtype == get_numpy_dtype(bf16) else dtype
    for start in range(0, len(rows), _SCAN_CHUNK_LENGTH):
        chunk = slice(start, start + _SCAN_CHUNK_LENGTH)
        # Conversions between bf16 and f64 are faster by way of f32.
        totals = rows[chunk].astype(intermediate).astype(dtype, copy=False)
        if previous is not None:
            totals[0] = combine(previous, totals[0])
        result[chunk] = combine.accumulate(totals, out=totals).astype(intermediate, copy=False)
        previous = totals[-1]
    return result


@np.errstate(all="ignore")
def scatter_updates(combine: np.ufunc, target: Array, indices: Array, updates: Array) -> None:
    """
    Do `combine.at(target, indices, updates)` without drift. `target` and `updates` are flat.
    `indices` is a matrix, any two rows of which are either equal or disjoint.
    """
    flat_indices = indices.ravel()
    if not _has_rounding_error(combine, target.dtype) or not indices.size:
        return combine.at(target, flat_indices, updates)
    if target.size <= 2 * indices.size:
        return _scatter_densely(combine, target, flat_indices, updates)
    # Only the rows of `target` that are written need an accumulator.
    _, first_rows, row_indices, counts = np.unique_all(indices[:, 0])
    if counts.max() <= (1 if is_narrow_float(target.dtype) else MAX_SEQUENTIAL_TERMS):
        return combine.at(target, flat_indices, updates)
    written, row_length = indices[first_rows].ravel(), indices.shape[1]
    totals = target[written]
    _scatter_densely(
        combine,
        totals,
        (row_indices[:, None] * row_length + np.arange(row_length)).ravel(),
        updates,
    )
    target[written] = totals


def _scatter_densely(combine: np.ufunc, target: Array, indices: Array, updates: Array) -> None:
    dtype = get_accumulator_dtype(target.dtype, is_sequential=combine is np.add)
    if dtype != target.dtype:
        totals = target.astype(dtype)
        combine.at(totals, indices, updates.astype(dtype))
        target[...] = totals
    elif combine is np.add and (counts := np.bincount(indices)).max() > MAX_SEQUENTIAL_TERMS:
        # There is no wider type, so sum each element's updates pairwise. Short keys sort faster.
        order = np.argsort(indices.astype(np.min_scalar_type(target.size)), kind="stable")
        written = np.flatnonzero(counts)
        target[written] += np.add.reduceat(updates[order], (counts.cumsum() - counts)[written])
    else:
        combine.at(target, indices, updates)
