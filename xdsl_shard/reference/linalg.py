"""
Evaluate structured ops from only their indexing maps and bodies.

Loops whose iterations write distinct elements are vectorized. The other loops run sequentially,
unless the body is a reduction: then the terms are combined pairwise, or by `einsum` if they are
products. Sums and products of f16 and bf16 accumulate in f32, and are rounded once.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from string import ascii_letters
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from xdsl.dialects.builtin import TensorType
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.dialects.linalg.ops import IndexOp
from xdsl.interpreter import Interpreter, InterpreterFunctions, PythonValues, impl
from xdsl.ir import Block, Operation, SSAValue
from xdsl.ir.affine import AffineBinaryOpExpr, AffineBinaryOpKind, AffineDimExpr, AffineMap
from xdsl.utils.exceptions import VerifyException

from xdsl_shard.dialects.element_types import get_numpy_dtype
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.dialects.patches.linalg import DIALECT, SoftmaxOp
from xdsl_shard.dialects.patches.linalg.base import infer_loop_sizes
from xdsl_shard.errors import RunError
from xdsl_shard.reference.accumulation import (
    FloatAccumulation,
    PairwiseFold,
    get_accumulator_dtype,
    match_float_accumulation,
    reduce_axis,
)
from xdsl_shard.reference.indexing import check_indices, copy_array, require_writable
from xdsl_shard.reference.lane_evaluator import (
    LaneEvaluator,
    build_index_grid,
    is_vectorizable_block,
)
from xdsl_shard.reference.registration import impl_ops, register_op_impls
from xdsl_shard.reference.scalars import ScalarFunction, convert_dtype

Array = np.ndarray
_Tile = Sequence[range]
"""The iterations that are evaluated together: one range per loop."""

_MAX_TILE_ITERATIONS = 1 << 20
_MAX_EINSUM_TERMS = 256
"""`einsum` may add its terms in order, so a longer floating-point sum takes several calls."""
_MIN_EINSUM_OUTPUTS = 64
"""With fewer outputs, those calls take longer than a pairwise sum of all the products."""
_MULTIPLY_OP_BY_ADD_OP = {
    "arith.addf": "arith.mulf",
    "arith.addi": "arith.muli",
    "complex.add": "complex.mul",
}
_COMBINER_OP_NAMES = {
    *_MULTIPLY_OP_BY_ADD_OP,
    *_MULTIPLY_OP_BY_ADD_OP.values(),
    *("arith.maximumf", "arith.minimumf", "arith.maxnumf", "arith.minnumf"),
    *("arith.maxsi", "arith.minsi", "arith.maxui", "arith.minui"),
    *("arith.andi", "arith.ori", "arith.xori"),
}


def _is_linear_map(indexing_map: AffineMap) -> bool:
    return all(
        node.kind in (AffineBinaryOpKind.Add, AffineBinaryOpKind.Mul)
        for result in indexing_map.results
        for node in result.dfs()
        if isinstance(node, AffineBinaryOpExpr)
    )


class _OperandView:
    """An operand indexed by the loops: one axis per loop, of size 1 if the map does not use it."""

    def __init__(self, op: Operation, array: Array, indexing_map: AffineMap, sizes: Sequence[int]):
        self.array, self.map = array, indexing_map
        self.used_loops = sorted(indexing_map.used_dims())
        self.shape = [size if loop in self.used_loops else 1 for loop, size in enumerate(sizes)]
        self.view = self._create_strided_view(op) if _is_linear_map(indexing_map) else None
        if self.view is None:
            check_indices(op, self._compute_indices([range(size) for size in sizes]), array.shape)

    def _create_strided_view(self, op: Operation) -> Array:
        loop_count = len(self.shape)
        origin = np.array(self.map.eval([0] * loop_count, ()), np.int64)
        unit_vectors = np.eye(loop_count, dtype=np.int64).tolist()
        coefficients = np.array([self.map.eval(unit, ()) for unit in unit_vectors], np.int64)
        coefficients = coefficients.reshape(loop_count, self.array.ndim) - origin
        spans = coefficients * (np.array(self.shape, np.int64)[:, None] - 1)
        for clip in (np.minimum, np.maximum):
            check_indices(op, (origin + clip(spans, 0).sum(axis=0)).tolist(), self.array.shape)
        start = self.array[(*(slice(offset, None) for offset in origin), ...)]
        strides = coefficients @ np.array(start.strides, np.int64)
        # `as_strided` supports only NumPy's built-in dtypes.
        raw = start.view(f"V{start.itemsize}")
        return as_strided(raw, self.shape, strides.tolist()).view(start.dtype)

    def _compute_indices(self, tile: _Tile) -> tuple[Array, ...]:
        return tuple(np.asarray(index) for index in self.map.eval(build_index_grid(tile), ()))  # pyright: ignore[reportArgumentType]

    def _get_slices(self, tile: _Tile) -> tuple[slice, ...]:
        return tuple(
            slice(None) if size == 1 else slice(loop_range.start, loop_range.stop)
            for loop_range, size in zip(tile, self.shape)
        )

    def read_tile(self, tile: _Tile) -> Array:
        if self.view is None:
            return np.asarray(self.array[self._compute_indices(tile)])
        return self.view[(*self._get_slices(tile), ...)]

    def write_tile(self, tile: _Tile, values: Array) -> None:
        if self.view is None:
            self.array[self._compute_indices(tile)] = values
        else:
            self.view[(*self._get_slices(tile), ...)] = values

    def get_window_loops(self) -> list[int]:
        """Return the loops that occur only inside compound index expressions, as in a window."""
        direct_loops = [e.position for e in self.map.results if isinstance(e, AffineDimExpr)]
        return [loop for loop in self.used_loops if loop not in direct_loops]

    def find_colliding_loops(self) -> list[int]:
        """Return the loops along which two iterations may access the same element."""
        unused = [loop for loop in range(len(self.shape)) if loop not in self.used_loops]
        if window_loops := self.get_window_loops():
            indices = self._compute_indices([range(size) for size in self.shape])
            distinct_count = np.unique(np.ravel_multi_index(indices, self.array.shape)).size
            if distinct_count < math.prod(self.shape):
                return unused + window_loops
        return unused


class _OutputReduction(NamedTuple):
    """The op and the term with which a body reduces into one output."""

    combiner: Operation | None
    """None if the reduction has several ops. `term` is then their result on the identity."""
    term: SSAValue


def _match_reductions(
    body: Block, output_count: int, accumulations: dict[int, FloatAccumulation]
) -> list[_OutputReduction] | None:
    """Return the reduction of each output, or None unless `body` only reduces into its outputs."""
    reductions: list[_OutputReduction] = []
    assert body.last_op is not None
    for index, (accumulator, result) in enumerate(
        zip(body.args[-output_count:], body.last_op.operands)
    ):
        op = accumulator.get_user_of_unique_use()
        if (
            op is not None
            and op is result.owner
            and result.has_one_use()
            and op.name in _COMBINER_OP_NAMES
        ):
            term = op.operands[0] if op.operands[-1] is accumulator else op.operands[-1]
            if term in body.args[-output_count:]:
                return None
            reductions.append(_OutputReduction(op, term))
        elif index in accumulations and not accumulations[index].is_scan:
            reductions.append(_OutputReduction(None, result))
        else:
            return None
    return reductions


def _is_contraction(body: Block, combiner: Operation, term: SSAValue) -> bool:
    """
    Return True if `term` is a product, and every other op depends on at most one shaped operand.
    """
    product = term.owner
    if not isinstance(product, Operation) or product.name != _MULTIPLY_OP_BY_ADD_OP.get(
        combiner.name
    ):
        return False
    if product.parent is not body or not term.has_one_use():
        return False
    structured_op = body.parent_op()
    assert structured_op is not None
    sources: dict[SSAValue, set[int]] = {
        arg: {arg.index}
        for arg, operand in zip(body.args, structured_op.operands)
        if operand.type != arg.type
    }
    for op in body.ops:
        if op in (product, combiner, body.last_op):
            continue
        operand_indices = set().union(*(sources.get(operand, ()) for operand in op.operands))
        if len(operand_indices) > 1 or op.regions or isinstance(op, IndexOp):
            return False
        sources.update(dict.fromkeys(op.results, operand_indices))
    return True


def _reduce_pairwise(
    combine: Callable[[Array, Array], Array], terms: Array, axes: Collection[int]
) -> Array:
    for axis in axes:
        terms = np.moveaxis(terms, axis, 0)
        while (count := len(terms)) > 1:
            half = count // 2
            pairs = combine(terms[:half], terms[half : 2 * half])
            terms = np.concatenate([pairs, terms[-1:]]) if count % 2 else pairs
        terms = np.moveaxis(terms, 0, axis)
    return terms


@np.errstate(all="ignore")
def _contract_factors(factors: list[Array], shape: Sequence[int], axes: Collection[int]) -> Array:
    """Sum the product of `factors` over `axes`, which have size 1 in the result."""
    dtype = get_accumulator_dtype(factors[0].dtype)
    a, b = (factor.reshape((1,) * (len(shape) - factor.ndim) + factor.shape) for factor in factors)
    a, b = a.astype(dtype, copy=False), b.astype(dtype, copy=False)
    # `einsum` would hoist a factor that a summed axis does not index, which can hide a NaN.
    a, b = (
        np.broadcast_to(x, [n if k in axes else x.shape[k] for k, n in enumerate(shape)])
        for x in (a, b)
    )
    result_shape = [1 if k in axes else max(sizes) for k, sizes in enumerate(zip(a.shape, b.shape))]

    def format_subscripts(sizes: Sequence[int]) -> str:
        return "".join(letter for letter, size in zip(ascii_letters, sizes) if size != 1)

    subscripts = "{},{}->{}".format(*map(format_subscripts, (a.shape, b.shape, result_shape)))
    sums = np.einsum(subscripts, a.squeeze(), b.squeeze(), optimize=True)
    return convert_dtype(np.reshape(sums, result_shape), dtype)


class _StructuredOpEvaluator:
    """One evaluation of a structured op, which writes to its output arrays in place."""

    def __init__(
        self,
        interpreter: Interpreter,
        op: LinalgStructuredOperation,
        accesses: list[_OperandView],
        sizes: Sequence[int],
    ):
        self.interpreter, self.body, self.sizes = interpreter, op.body.block, sizes
        self.op = op
        self.inputs, self.outputs = accesses[: len(op.inputs)], accesses[len(op.inputs) :]
        self.functions: dict[Operation, ScalarFunction] = {}
        self.dtypes: dict[SSAValue, np.dtype] = {}
        self.accumulations: dict[int, FloatAccumulation] = {}
        """By output index, the floating-point sums and products."""

    def run_loops(self) -> None:
        loops = range(len(self.sizes))
        colliding = [output.find_colliding_loops() for output in self.outputs]
        for index, accumulator in enumerate(self.body.args[len(self.inputs) :]):
            if colliding[index] and (accumulation := match_float_accumulation(accumulator, index)):
                self.accumulations[index] = accumulation
        sequential_loops, reductions = loops, None
        if is_vectorizable_block(self.body):
            sequential_loops = [
                k for k in loops if self.sizes[k] > 1 and any(k in c for c in colliding)
            ]
            if sequential_loops and all(
                self._is_reduction_output(o, sequential_loops) for o in self.outputs
            ):
                reductions = _match_reductions(self.body, len(self.outputs), self.accumulations)
        destinations = self._widen_outputs(
            is_sequential=bool(sequential_loops) and reductions is None
        )
        if reductions is None:
            self._run_sequentially(sequential_loops)
        elif self._uses_einsum(sequential_loops, reductions):
            self._run_contraction(sequential_loops, reductions[0])
        else:
            self._run_reduction(sequential_loops, reductions)
        for index, destination in destinations.items():
            destination[...] = convert_dtype(self.outputs[index].array, destination.dtype)

    def _widen_outputs(self, is_sequential: bool) -> dict[int, Array]:
        """Replace outputs with wider accumulators. Return the replaced arrays by output index."""
        destinations: dict[int, Array] = {}
        for index, accumulation in self.accumulations.items():
            output = self.outputs[index]
            dtype = get_accumulator_dtype(output.array.dtype, is_sequential)
            if dtype == output.array.dtype:
                continue
            self.dtypes.update(dict.fromkeys(accumulation.values, dtype))
            others = (other for other in (*self.inputs, *self.outputs) if other is not output)
            if not any(np.shares_memory(output.array, other.array) for other in others):
                destinations[index] = output.array
                accumulator = output.array.astype(dtype)
                self.outputs[index] = _OperandView(self.op, accumulator, output.map, self.sizes)
        return destinations

    def _uses_einsum(self, loops: Sequence[int], reductions: list[_OutputReduction]) -> bool:
        (combiner, term), *others = reductions
        if others or combiner is None or not _is_contraction(self.body, combiner, term):
            return False
        is_short = math.prod(self.sizes[loop] for loop in loops) <= _MAX_EINSUM_TERMS
        has_many_outputs = math.prod(self.outputs[0].shape) >= _MIN_EINSUM_OUTPUTS
        return not self.accumulations or is_short or has_many_outputs

    def _is_reduction_output(self, output: _OperandView, loops: Collection[int]) -> bool:
        return not any(loop in output.used_loops for loop in loops) and not any(
            np.may_share_memory(output.array, other.array) for other in self.inputs
        )

    def _iterate_tiles(self, lengths: dict[int, int]) -> Iterator[_Tile]:
        """
        Iterate over tiles in order. `lengths` maps loops to tile lengths; others are not tiled.
        """
        ranges_by_loop = [
            [range(size)[start : start + length] for start in range(0, size, length)]
            for loop, size in enumerate(self.sizes)
            for length in [lengths.get(loop, size)]
        ]
        return itertools.product(*ranges_by_loop)

    def _create_lane_evaluator(self, tile: _Tile) -> LaneEvaluator:
        def get_loop_index(loop: int) -> Array:
            shape = [-1 if k == loop else 1 for k in range(len(tile))]
            return np.arange(tile[loop].start, tile[loop].stop).reshape(shape)

        shape = tuple(map(len, tile))
        return LaneEvaluator(
            self.interpreter, shape, get_loop_index, functions=self.functions, dtypes=self.dtypes
        )

    def _run_sequentially(self, loops: Collection[int]) -> None:
        for tile in self._iterate_tiles(dict.fromkeys(loops, 1)):
            args = [access.read_tile(tile) for access in (*self.inputs, *self.outputs)]
            results = self._create_lane_evaluator(tile).run_block(self.body, args)
            if len(results) > 1:  # A result may alias an output that is written before it.
                results = [result.copy() for result in results]
            for output, result in zip(self.outputs, results):
                output.write_tile(tile, result)

    def _run_partial_body(self, tile: _Tile, skipped_ops: Collection[object]) -> LaneEvaluator:
        """Run the body on `tile` without `skipped_ops`, and return the evaluator."""
        lanes = self._create_lane_evaluator(tile)
        lanes.values.update(zip(self.body.args, (access.read_tile(tile) for access in self.inputs)))
        for index, accumulation in self.accumulations.items():
            identity = accumulation.get_identity(self.outputs[index].array.dtype)
            lanes.values[self.body.args[len(self.inputs) + index]] = identity
        lanes.run_ops([op for op in self.body.ops if op not in skipped_ops and op.next_op])
        return lanes

    def _compute_tile_lengths(self, loops: Sequence[int], max_terms: int) -> dict[int, int]:
        """Return tile lengths for `loops`, each at least 1, that limit a tile to `max_terms`."""
        lengths: dict[int, int] = {}
        for loop in reversed(loops):
            lengths[loop] = max(max_terms, 1)
            max_terms //= self.sizes[loop]
        return lengths

    def _get_combiner(
        self, index: int, reduction: _OutputReduction
    ) -> Callable[[Array, Array], Array]:
        """Return the function that combines two partial results of the output at `index`."""
        if reduction.combiner is None:
            return np.errstate(all="ignore")(self.accumulations[index].combine)
        function = self._create_lane_evaluator(()).get_scalar_function(reduction.combiner)
        return lambda left, right: function([left, right])[0]

    def _run_reduction(self, loops: Sequence[int], reductions: list[_OutputReduction]) -> None:
        combiners = list(itertools.starmap(self._get_combiner, enumerate(reductions)))
        folds = list(map(PairwiseFold, combiners))
        max_terms = _MAX_TILE_ITERATIONS // math.prod(self.outputs[0].shape)
        for tile in self._iterate_tiles(self._compute_tile_lengths(loops, max_terms)):
            lanes = self._run_partial_body(tile, [op for op, _ in reductions])
            for fold, combine, (_, term) in zip(folds, combiners, reductions):
                fold.add_term(
                    _reduce_pairwise(combine, np.broadcast_to(lanes[term], lanes.shape), loops)
                )
        for output, combine, fold in zip(self.outputs, combiners, folds):
            self._update_output(output, combine, fold.compute_total())

    def _run_contraction(self, loops: Sequence[int], reduction: _OutputReduction) -> None:
        """Contract with `einsum`, one window offset at a time, or it would copy every window."""
        product, combine = reduction.term.owner, self._get_combiner(0, reduction)
        assert isinstance(product, Operation)
        window_loops = [
            k for access in self.inputs for k in access.get_window_loops() if k in loops
        ]
        blocked_loops = [k for k in loops if k not in window_loops and self.accumulations]
        lengths = self._compute_tile_lengths(blocked_loops, _MAX_EINSUM_TERMS) | dict.fromkeys(
            window_loops, 1
        )
        fold = PairwiseFold(combine)
        for tile in self._iterate_tiles(lengths):
            lanes = self._run_partial_body(tile, (reduction.combiner, product))
            fold.add_term(
                _contract_factors([lanes[x] for x in product.operands], lanes.shape, loops)
            )
        self._update_output(self.outputs[0], combine, fold.compute_total())

    def _update_output(
        self, output: _OperandView, combine: Callable[[Array, Array], Array], total: Array
    ) -> None:
        tile = [range(size) for size in output.shape]
        output.write_tile(tile, combine(output.read_tile(tile), total))


_STRUCTURED_OPS = [op for op in DIALECT.operations if issubclass(op, LinalgStructuredOperation)]


@register_op_impls
class LinalgFunctions(InterpreterFunctions):
    @impl_ops(*_STRUCTURED_OPS)
    def run_structured(
        self, interpreter: Interpreter, op: LinalgStructuredOperation, args: PythonValues
    ) -> PythonValues:
        arrays = [
            np.asarray(arg, get_numpy_dtype(operand_type))
            for arg, operand_type in zip(args, op.operand_types)
        ]
        input_count = len(op.inputs)
        arrays[input_count:] = [
            x.copy() if op.results else require_writable(op, x) for x in arrays[input_count:]
        ]
        maps = [attribute.data for attribute in op.get_indexing_maps()]
        try:
            sizes = infer_loop_sizes(maps, [array.shape for array in arrays])
        except VerifyException as error:
            raise RunError(f"{describe_op(op)}: {error}") from None
        if 0 not in sizes:
            accesses = [
                _OperandView(op, array, indexing_map, sizes)
                for array, indexing_map in zip(arrays, maps)
            ]
            _StructuredOpEvaluator(interpreter, op, accesses, sizes).run_loops()
        return tuple(arrays[input_count:]) if op.results else ()

    @impl(SoftmaxOp)
    @np.errstate(all="ignore")
    def run_softmax(
        self, interpreter: Interpreter, op: SoftmaxOp, args: PythonValues
    ) -> PythonValues:
        source, output = args
        x, axis = source.astype(np.float64), op.dimension.value.data
        exponentials = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
        if isinstance(op.output.type, TensorType):
            output = np.empty_like(output)
        copy_array(
            op,
            output,
            convert_dtype(exponentials / reduce_axis(np.add, exponentials, axis), output.dtype),
        )
        return (output,) if op.results else ()
