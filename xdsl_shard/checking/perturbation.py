"""An interpreter for the reference that injects random rounding errors (Monte Carlo arithmetic)."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.interpreter import OpImplResult, PythonValues
from xdsl.ir import Operation, SSAValue

from xdsl_shard.checking.rounding import (
    FloatReduction,
    RoundingAnalysis,
    SelectionMatch,
    build_magnitude_op,
    is_integer_copy,
)
from xdsl_shard.checking.tolerance import is_inexact, widen_to_double
from xdsl_shard.dialects.op_traits import (
    BoundedByOne,
    CorrectlyRounded,
)
from xdsl_shard.dialects.patches.linalg.base import infer_loop_sizes
from xdsl_shard.reference.lane_evaluator import InstrumentedInterpreter
from xdsl_shard.reference.scalars import ScalarFunction

_FUNCTION_ULPS = 4
"""The largest error of an approximated function, such as `math.exp`, in f32 or f64."""
_OPAQUE_ULPS = 16
_SUM_ERROR_FACTOR = 2
"""The largest error of a sum, in units of epsilon times the sum of its terms' absolute values."""
_MAX_DRIFT_FACTOR = 16
"""The largest additional error of a sum with correlated roundings, in epsilons of the result."""
_DISCONTINUITY_GAIN = 6
"""Amplifies the error in the operands of comparisons, so that few samples find each near-tie."""
_MAX_BASELINE_BYTES = 1 << 29
_POOL_SIZE = 1_000_003

type Execution = tuple[Operation, int]
"""An op, and the number of its earlier executions."""


class IndexOrigin(NamedTuple):
    """For each element of an integer tensor, its flat index in the index result of a selection."""

    execution: Execution
    flat_indices: np.ndarray


@dataclass
class Baseline:
    """The values that the unperturbed run on one device records for the perturbed runs."""

    op_count: int = 0
    byte_count: int = 0
    operands: dict[Execution, Sequence[Any]] = field(default_factory=dict)
    """The operands of discontinuous ops and selections."""
    magnitudes: dict[Execution, Sequence[np.ndarray]] = field(default_factory=dict)
    """The result of each sum for the absolute values of its terms."""
    magnitude_ops: dict[Operation, Operation] = field(default_factory=dict)
    indices: dict[Execution, np.ndarray] = field(default_factory=dict)
    """The index results of selections."""
    result_origins: Sequence[IndexOrigin | None] = ()

    def reserve_memory(self, arrays: Sequence[Any]) -> bool:
        """Return False if recording `arrays` would exceed `_MAX_BASELINE_BYTES`."""
        self.byte_count += sum(np.asarray(array).nbytes + 256 for array in arrays)
        return self.byte_count <= _MAX_BASELINE_BYTES


@cache
def _get_random_pool(limit: float) -> np.ndarray:
    """Return uniform floats in [-1, 1] if `limit` is 0, else in [-limit, limit] and rounded."""
    uniform = np.random.default_rng(0).random(_POOL_SIZE, np.float32) * 2 - 1
    return np.rint(uniform * limit).astype(np.int8) if limit else uniform


def _is_float_value(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) and is_inexact(value.dtype)


def _are_small_integers(values: Sequence[Any]) -> bool:
    """True if all floats in `values` are integers on which sums and products are exact."""
    arrays = [np.asarray(value) for value in values if _is_float_value(value)]
    if any(array.dtype.kind == "c" for array in arrays):
        return False

    def is_exact(array: np.ndarray) -> bool:
        wide, limit = widen_to_double(array), 2 ** (ml_dtypes.finfo(array.dtype).nmant + 1)
        return bool(((wide == np.rint(wide)) & (np.abs(wide) < limit)).all())

    return all(is_exact(array.flat[:16]) for array in arrays) and all(map(is_exact, arrays))


def _view_bits(array: np.ndarray) -> np.ndarray:
    return array.view(f"i{array.itemsize}")


def _restore_type(array: np.ndarray, original: object) -> Any:
    return array[()] if isinstance(original, np.generic) else array


class PerturbedInterpreter(InstrumentedInterpreter):
    """
    Runs the reference with rounding errors that are determined by `seed`.

    If `seed` is None, it injects no errors and records `baseline`. Seeds `n` and `~n` inject
    opposite errors. Errors depend only on the op and the seed, so replicas stay identical.
    """

    def __init__(self, analysis: RoundingAnalysis, baseline: Baseline, seed: int | None) -> None:
        super().__init__(analysis.module)
        self.analysis, self.baseline, self.seed = analysis, baseline, seed
        self._sample_index = 0 if seed is None else max(seed, ~seed)
        self.selection_keys: dict[Execution, np.ndarray] = {}
        self._execution_counts = Counter[Operation]()
        self._origins: dict[SSAValue, IndexOrigin | None] = {}
        self._op_count = self._random_state = 0

    def run_scalar_function(
        self, function: ScalarFunction, args: Sequence[np.ndarray]
    ) -> Sequence[np.ndarray]:
        op = function.op
        if op in self.analysis.discontinuous_ops:
            return function(self._amplify_errors(self._start_execution(op), args))
        results = function(args)
        if op in self.analysis.rounding_ops and self.seed is not None:
            return self._perturb_scalar_results(op, args, results)
        return results

    def _run_op(self, op: Operation, inputs: PythonValues) -> OpImplResult:
        analysis, baseline = self.analysis, self.baseline
        self._op_count += 1
        if self.seed is None:
            baseline.op_count = self._op_count
        elif self._op_count > 2 * baseline.op_count + 100:
            # A loop that runs until convergence may never end while errors are injected.
            self.analysis = analysis = RoundingAnalysis(ModuleOp([]), True)
        if op in analysis.discontinuous_ops:
            inputs = self._amplify_errors(self._start_execution(op), inputs)
        if selection := analysis.selections.get(op):
            return self._run_selection(op, selection, inputs)
        if self.seed is None:
            result = super()._run_op(op, inputs)
            self._propagate_origins(op, inputs)
            return result
        if reduction := analysis.reductions.get(op):
            return self._run_reduction(op, reduction, inputs)
        if op in analysis.opaque_ops:
            self._start_execution(op)
            result = super()._run_op(op, self._perturb_opaque_values(inputs))
            return OpImplResult(self._perturb_opaque_values(result.values), None)
        result = super()._run_op(op, inputs)
        if op in analysis.rounding_ops:
            return OpImplResult(self._perturb_scalar_results(op, inputs, result.values), None)
        return result

    def _start_execution(self, op: Operation) -> Execution:
        count = self._execution_counts[op]
        self._execution_counts[op] = count + 1
        self._random_state = hash((self._sample_index, self.analysis.op_indices[op], count))
        return op, count

    def _draw_errors(self, shape: tuple[int, ...], limit: float = 0) -> np.ndarray:
        self._random_state = hash((self._random_state, 1))
        pool, size = _get_random_pool(limit), math.prod(shape)
        start = self._random_state % _POOL_SIZE
        errors = pool[start : start + size]
        if errors.size < size:
            errors = np.resize(np.roll(pool, -start), size)
        return (-errors if (self.seed or 0) < 0 else errors).reshape(shape)

    @np.errstate(all="ignore")
    def _perturb_value(self, value: Any, ulps: int, mask: Any = True) -> Any:
        """Perturb the elements in `mask` by up to `ulps`, except for zeros, infinities and NaN."""
        array = np.asarray(value)
        info = ml_dtypes.finfo(array.dtype)
        if array.dtype.kind == "c":
            errors = self._draw_errors(array.shape) + 1j * self._draw_errors(array.shape)
            perturbed = np.asarray(array + array * errors * (ulps * info.eps), array.dtype)
            return _restore_type(np.where(np.isfinite(perturbed), perturbed, array), value)
        # f16 and bf16 are computed in f32 and rounded once: half of the elements change by 1 ULP.
        steps = self._draw_errors(array.shape, ulps + 0.49 if array.itemsize > 2 else 1)
        if self._sample_index % 4 == 1:  # So that no element is unchanged in all samples.
            steps = np.where(steps, steps, np.sign(self._draw_errors(array.shape)).astype(np.int8))
        bits = _view_bits(array)
        magnitude = bits & np.iinfo(bits.dtype).max
        largest = _view_bits(np.asarray(info.max, array.dtype))
        mask = mask & (magnitude > ulps) & (magnitude < largest - ulps)
        return _restore_type(np.asarray(bits + steps * mask).view(array.dtype), value)

    def _perturb_opaque_values(self, values: PythonValues) -> PythonValues:
        return tuple(
            self._perturb_value(x, _OPAQUE_ULPS) if _is_float_value(x) else x for x in values
        )

    @np.errstate(all="ignore")
    def _perturb_scalar_results(
        self, op: Operation, operands: Sequence[Any], results: Sequence[Any]
    ) -> tuple[Any, ...]:
        self._start_execution(op)
        if not CorrectlyRounded.applies_to(op):
            perturbed = [self._perturb_value(result, _FUNCTION_ULPS) for result in results]
            if BoundedByOne.applies_to(op):
                (value,), (result,) = perturbed, results
                return (_restore_type(np.where(np.abs(value) > 1, result, value), result),)
            return tuple(perturbed)
        (result,) = results
        if _are_small_integers([result, *operands]):
            return (result,)
        # An op such as `x + 0` or `x + -1e30` returns an operand in every implementation.
        bits, mask = _view_bits(np.asarray(result)), True
        for operand in map(np.asarray, operands):
            if operand.dtype == result.dtype:
                mask = mask & (_view_bits(operand) != bits)
        return (self._perturb_value(result, 1, mask),)

    @np.errstate(all="ignore")
    def _amplify_errors(self, execution: Execution, operands: Sequence[Any]) -> tuple[Any, ...]:
        """Return `operands` with their differences from the baseline scaled up."""
        if self.seed is None:
            if self.baseline.reserve_memory(operands):
                self.baseline.operands[execution] = [np.array(operand) for operand in operands]
            return tuple(operands)
        amplified = list(operands)
        for index, exact in enumerate(self.baseline.operands.get(execution, ())):
            if _is_float_value(operand := operands[index]) and operand.shape == exact.shape:
                error = widen_to_double(np.asarray(operand)) - widen_to_double(exact)
                value = np.asarray(widen_to_double(exact) + _DISCONTINUITY_GAIN * error).astype(
                    exact.dtype
                )
                is_changed = np.isfinite(value) & (error != 0)
                amplified[index] = _restore_type(np.where(is_changed, value, operand), operand)
        return tuple(amplified)

    def _run_selection(
        self, op: Operation, selection: SelectionMatch, inputs: PythonValues
    ) -> OpImplResult:
        execution = self._start_execution(op)
        keys, index = inputs[0], selection.index_result
        values = super()._run_op(op, (*self._amplify_errors(execution, [keys]), *inputs[1:])).values
        if self.seed is not None:
            if any(x and x.execution == execution for x in self.baseline.result_origins):
                self.selection_keys[execution] = keys
            if len(op.results) > 1 and any(op.results[1 - index].uses):
                values = list(values)
                values[1 - index] = super()._run_op(op, inputs).values[1 - index]
        elif execution in self.baseline.operands:
            indices = self.baseline.indices[execution] = values[index]
            flat_indices = np.arange(indices.size).reshape(indices.shape).astype(indices.dtype)
            is_representable = not is_inexact(indices.dtype) and indices.itemsize >= 4
            origin = IndexOrigin(execution, flat_indices) if is_representable else None
            self._origins[op.results[index]] = origin
        return OpImplResult(tuple(values), None)

    def _propagate_origins(self, op: Operation, inputs: PythonValues) -> None:
        origins = self._origins
        if isinstance(op, func.ReturnOp):
            self.baseline.result_origins = [origins.get(value) for value in op.operands]
        elif isinstance(op, func.CallOp):
            origins.update(zip(op.results, self.baseline.result_origins))
        elif op.operands and (origin := origins.get(op.operands[0])) and is_integer_copy(op):
            (flat_indices,) = super()._run_op(op, (origin.flat_indices, *inputs[1:])).values
            is_representable = np.asarray(flat_indices).itemsize >= 4
            origins[op.results[0]] = (
                origin._replace(flat_indices=flat_indices) if is_representable else None
            )

    def _compute_magnitudes(
        self, execution: Execution, reduction: FloatReduction, inputs: PythonValues
    ) -> Sequence[np.ndarray]:
        """Return the results of a sum for the absolute values of its terms."""
        op, baseline = execution[0], self.baseline
        if (magnitudes := baseline.magnitudes.get(execution)) is not None:
            return magnitudes
        if op not in baseline.magnitude_ops:
            baseline.magnitude_ops[op] = build_magnitude_op(op, reduction)
        first_output = len(op.inputs) if isinstance(op, LinalgStructuredOperation) else 0
        inputs = tuple(
            np.asarray(np.abs(x), x.dtype)
            if _is_float_value(x) and (index >= first_output or x.dtype.kind == "c")
            else np.array(x)
            if index >= first_output
            else x
            for index, x in enumerate(inputs)
        )
        magnitudes = super()._run_op(baseline.magnitude_ops[op], inputs).values
        magnitudes = magnitudes or inputs[first_output:]
        if baseline.reserve_memory(magnitudes):
            baseline.magnitudes[execution] = magnitudes
        return magnitudes

    @np.errstate(all="ignore")
    def _run_reduction(
        self, op: Operation, reduction: FloatReduction, inputs: PythonValues
    ) -> OpImplResult:
        execution = self._start_execution(op)
        random_state = self._random_state
        magnitudes = self._compute_magnitudes(execution, reduction, inputs)
        results = super()._run_op(op, inputs).values
        outputs = list(results or inputs[-len(magnitudes) :])
        self._random_state = random_state
        term_count = self._count_terms(op, inputs, outputs[0])
        for index, (output, magnitude) in enumerate(zip(outputs, magnitudes)):
            if not _is_float_value(output) or _are_small_integers([magnitude, output, *inputs]):
                continue
            work_dtype = np.result_type(np.float32 if output.itemsize < 4 else output.dtype)
            info, value = np.finfo(work_dtype), output.astype(work_dtype, copy=False)
            drift_factor = min(math.sqrt(term_count), _MAX_DRIFT_FACTOR)
            if reduction.is_product:
                drift_factor = max(drift_factor, term_count / 4)
            bound = np.abs(value) * (info.eps * drift_factor)
            if magnitude.shape == output.shape:
                max_magnitude = min(16 * float(ml_dtypes.finfo(output.dtype).max), float(info.max))
                magnitude = np.fmin(np.abs(magnitude.astype(work_dtype)), max_magnitude)
                bound += magnitude * (info.eps * _SUM_ERROR_FACTOR)
            errors = self._draw_errors(output.shape)
            if output.dtype.kind == "c":
                errors = errors + 1j * self._draw_errors(output.shape)
            perturbed = np.asarray(value + bound * errors).astype(output.dtype, copy=False)
            if output.itemsize < 4:
                perturbed = self._perturb_value(perturbed, 1)
            outputs[index] = np.where(np.isfinite(perturbed), perturbed, output)
            if not results:
                output[...] = outputs[index]
        return OpImplResult(tuple(outputs) if results else (), None)

    @staticmethod
    def _count_terms(op: Operation, inputs: PythonValues, output: np.ndarray) -> int:
        """Return an estimate of the number of terms in one element of `output`."""
        if op.name == "tm_tensor.scan":
            return output.shape[op.dimension.value.data]  # pyright: ignore[reportAttributeAccessIssue]
        if not isinstance(op, LinalgStructuredOperation):
            return len(inputs[0])
        maps = [attribute.data for attribute in op.get_indexing_maps()]
        sizes = infer_loop_sizes(maps, [np.shape(x) for x in inputs])
        return math.prod(sizes) // max(output.size, 1)
