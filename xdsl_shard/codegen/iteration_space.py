"""An op's iteration space, as loops that each have a constant stride in every array."""

from collections.abc import Iterable, Sequence
from functools import cache
from math import prod
from typing import NamedTuple

from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineBinaryOpKind,
    AffineDimExpr,
    AffineExpr,
    AffineMap,
)

from xdsl_shard.codegen.array_spec import ArraySpec, UnsupportedKernelError


class ShapeMismatchError(Exception):
    """The shapes or types of the arrays do not match the op's indexing maps or body."""


class StridedLoop(NamedTuple):
    extent: int
    strides: tuple[int, ...]


class IterationSpace(NamedTuple):
    """
    Array i is accessed at `offsets[i]` plus the sum of each loop's index times its `strides[i]`.
    """

    loops: tuple[StridedLoop, ...]
    offsets: tuple[int, ...]


def count_iterations(loops: Iterable[StridedLoop]) -> int:
    return prod(loop.extent for loop in loops)


@cache
def is_linear_map(indexing_map: AffineMap) -> bool:
    def is_linear_node(expr: AffineExpr) -> bool:
        if not isinstance(expr, AffineBinaryOpExpr):
            return True
        if expr.kind == AffineBinaryOpKind.Mul:
            return not (expr.lhs.used_dims() and expr.rhs.used_dims())
        return expr.kind == AffineBinaryOpKind.Add

    return all(is_linear_node(node) for result in indexing_map.results for node in result.dfs())


@cache
def compute_linear_coefficients(indexing_map: AffineMap) -> tuple[tuple[int, tuple[int, ...]], ...]:
    """Return `(constant, coefficient per loop)` for each result of the linear `indexing_map`."""
    dims = range(indexing_map.num_dims)
    origin = indexing_map.eval([0 for _ in dims], [])
    unit_points = [indexing_map.eval([int(d == unit) for d in dims], []) for unit in dims]
    return tuple((c, tuple(point[i] - c for point in unit_points)) for i, c in enumerate(origin))


def _infer_loop_extents(maps: Sequence[AffineMap], specs: Sequence[ArraySpec]) -> list[int]:
    extents: dict[int, int] = {}
    for array_index, (indexing_map, spec) in enumerate(zip(maps, specs)):
        if len(spec.shape) != len(indexing_map.results):
            raise ShapeMismatchError(
                f"array {array_index} has rank {len(spec.shape)}, expected "
                f"{len(indexing_map.results)}"
            )
        for result, size in zip(indexing_map.results, spec.shape):
            if isinstance(result, AffineDimExpr):
                extent = extents.setdefault(result.position, size)
                if size != extent:
                    raise ShapeMismatchError(f"loop {result} has sizes {extent} and {size}")
    if len(extents) != maps[0].num_dims:
        raise UnsupportedKernelError(
            f"operand dimensions define only {len(extents)} of {maps[0].num_dims} loop extents"
        )
    return [extents[loop] for loop in range(len(extents))]


def build_iteration_space(maps: Sequence[AffineMap], specs: Sequence[ArraySpec]) -> IterationSpace:
    """
    Build the iteration space, and check that every linear access is in bounds. An array with no map
    or a nonlinear map gets zero strides: the body indexes it, with run-time bounds checks.
    """
    extents = _infer_loop_extents(maps, specs)
    offsets = [0] * len(specs)
    strides = [[0] * len(specs) for _ in extents]
    for array_index, (indexing_map, spec) in enumerate(zip(maps, specs)):
        if not is_linear_map(indexing_map):
            continue
        for dim, (constant_term, coefficients) in enumerate(
            compute_linear_coefficients(indexing_map)
        ):
            spans = [c * (n - 1) for c, n in zip(coefficients, extents)]
            min_index = constant_term + sum(span for span in spans if span < 0)
            max_index = constant_term + sum(span for span in spans if span > 0)
            if all(extents) and not 0 <= min_index <= max_index < spec.shape[dim]:
                raise ShapeMismatchError(
                    f"indices {min_index} to {max_index} are out of bounds for dimension {dim} of "
                    f"operand {array_index}, of size {spec.shape[dim]}"
                )
            offsets[array_index] += constant_term * spec.strides[dim]
            for loop_index, coefficient in enumerate(coefficients):
                strides[loop_index][array_index] += coefficient * spec.strides[dim]
    return IterationSpace(
        tuple(StridedLoop(n, tuple(s)) for n, s in zip(extents, strides)), tuple(offsets)
    )


def sort_loops_by_stride(loops: Iterable[StridedLoop]) -> list[StridedLoop]:
    """Drop the loops of extent 1, and sort the others with the largest strides outermost."""
    non_unit_loops = (loop for loop in loops if loop.extent != 1)
    return sorted(non_unit_loops, key=lambda loop: -sum(map(abs, loop.strides)))


def merge_loops(loops: Iterable[StridedLoop]) -> list[StridedLoop]:
    """Coalesce adjacent loops where that preserves the accesses and their order."""
    result: list[StridedLoop] = []
    for loop in loops:
        if result and result[-1].strides == tuple(s * loop.extent for s in loop.strides):
            loop = StridedLoop(result.pop().extent * loop.extent, loop.strides)
        result.append(loop)
    return result
