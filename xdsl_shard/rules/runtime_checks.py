"""
Run-time checks of the preconditions of ops.

A device has only its shard of a tensor, and the out-of-bounds part of a window is filled with
zeros. Indices and sizes are therefore checked against the global shape, before any communication.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from xdsl_shard.layout.integers import Integer, are_static, clamp, iter_symbol_keys
from xdsl_shard.layout.loop_nest import AffineIndex, LoopNest
from xdsl_shard.rules.global_sizes import GlobalDim


class RuntimeCheck(NamedTuple):
    """An assertion that `low <= high`."""

    low: Integer
    high: Integer
    message: str = "index out of bounds"


def build_slice_bounds_checks(
    slice_dims: Sequence[tuple[Integer, Integer, Integer]], shape: Sequence[Integer]
) -> tuple[RuntimeCheck, ...]:
    """
    Return checks that the slice is within `shape`. `slice_dims` has the offset, size and stride of
    each dimension. Terms are checked before their sum, which could overflow.
    """
    pairs: list[tuple[Integer, Integer]] = []
    for (offset, size, stride), extent in zip(slice_dims, shape):
        if size == 0 or (offset == 0 and size == extent and stride == 1):
            continue
        if not are_static(size):
            pairs += [(0, size), (size * clamp(stride * stride, 0, 1), extent)]
        if not are_static(stride):
            step = stride * clamp(size - 1, 0, 1)
            pairs += [(-extent, step), (step, extent)]
        is_nonempty = clamp(size, 0, 1)
        for index in (offset, offset + (size - 1) * stride):
            pairs += [(0, index * is_nonempty), (index * is_nonempty, extent - is_nonempty)]
    return tuple(RuntimeCheck(*pair) for pair in dict.fromkeys(pairs))


def _filter_scalar_checks(checks: Iterable[RuntimeCheck]) -> tuple[RuntimeCheck, ...]:
    """
    Return the `checks` that depend only on run-time scalars. A `GlobalDim` would require a
    collective, and the verifier has checked constants.
    """
    return tuple(
        check
        for check in checks
        if (keys := [*iter_symbol_keys(check.low), *iter_symbol_keys(check.high)])
        and not any(isinstance(key, GlobalDim) for key in keys)
    )


def build_equal_size_checks(pairs: Iterable[tuple[Integer, Integer]]) -> tuple[RuntimeCheck, ...]:
    unequal_pairs = ((a, b) for a, b in pairs if a != b)
    ordered_pairs = (ordered for pair in unequal_pairs for ordered in (pair, pair[::-1]))
    return _filter_scalar_checks(
        RuntimeCheck(a, b, "the sizes do not match") for a, b in ordered_pairs
    )


def build_loop_size_checks(nest: LoopNest) -> tuple[RuntimeCheck, ...]:
    """Return checks that each dimension indexed by a loop has that loop's size."""
    return build_equal_size_checks(
        (nest.sizes[index], size)
        for access in nest.operands + nest.results
        for index, size in zip(access.indices, access.shape)
        if isinstance(index, int)
    )


def build_window_bounds_checks(nest: LoopNest) -> tuple[RuntimeCheck, ...]:
    """Return checks that the affine accesses of `nest` are in bounds, unless a loop is empty."""

    def generate_checks() -> Iterator[RuntimeCheck]:
        is_nonempty = 1
        for size in nest.sizes:
            is_nonempty = is_nonempty * clamp(size, 0, 1)
        for access in (access for access in nest.operands if not access.is_clipped):
            for index, size in zip(access.indices, access.shape):
                if isinstance(index, AffineIndex):
                    start, stop = index.get_interval([(0, nest.sizes[n]) for n, _ in index.terms])
                    yield from (
                        RuntimeCheck(0, start * is_nonempty),
                        RuntimeCheck(stop * is_nonempty, size),
                    )

    return _filter_scalar_checks(generate_checks()) if nest.affine_loops else ()
