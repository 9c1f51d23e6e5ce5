"""Differential checking of a sharded program against the unsharded one on the NumPy reference."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from xdsl.dialects.builtin import MemRefType

from xdsl_shard.api.program import Program
from xdsl_shard.api.sharded_array import (
    ShardedArray,
    as_numpy,
    convert_array,
    get_array_shape,
    is_float,
)
from xdsl_shard.checking.comparison import Comparison, compare_shards
from xdsl_shard.checking.diagnosis import Diagnosis, Divergence
from xdsl_shard.checking.noise import Tolerance
from xdsl_shard.checking.probes import clone_with_probes
from xdsl_shard.checking.random_inputs import generate_random_inputs
from xdsl_shard.checking.result_noise import ResultNoise, is_baseline_exact
from xdsl_shard.checking.stage_runner import DeviceRun, StageRunner
from xdsl_shard.checking.tolerance import is_inexact
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.errors import InputError, ReplicationWarning, require_type
from xdsl_shard.reference import evaluate
from xdsl_shard.runtime.job import on_first_rank

_MAX_RESULT_LINES = 12


@dataclass(frozen=True)
class ResultCheck:
    """The comparisons for one result of a program."""

    name: str
    """The name of the result, such as `result0`."""
    reference: Comparison
    """The comparison of the sharded result with the unsharded result."""
    expected: Comparison | None
    """The comparison of the sharded result with the caller's expected values, if any."""
    has_finite_value: bool
    """False if all reference values are NaN or infinite, so that a match is weak evidence."""

    @property
    def passed(self) -> bool:
        """True if no comparison has a mismatch."""
        return not (self.reference.mismatch or (self.expected and self.expected.mismatch))

    def __str__(self) -> str:
        outcomes = [
            f"differs from {label}: {comparison.mismatch}"
            if comparison.mismatch
            else f"matches {label} (largest error {comparison.error:.2g})"
            for label, comparison in (
                ("the reference", self.reference),
                ("the expected values", self.expected),
            )
            if comparison is not None
        ]
        note = "" if self.has_finite_value else "; none of its values is finite"
        return f"{self.name} {' and '.join(outcomes)}{note}"


@dataclass(frozen=True)
class CheckReport:
    """The result of `check`. It is truthy if the check passed, and prints as `xdsl-shard check`."""

    results: list[ResultCheck]
    """The comparisons for each result."""
    divergence: Divergence | None = None
    """The first stage and op with a mismatch, or None if all results match the reference."""

    def __bool__(self) -> bool:
        """Return True if all results passed."""
        return all(result.passed for result in self.results)

    def __repr__(self) -> str:
        failed = [result for result in self.results if not result.passed]
        shown = failed or self.results
        lines = list(map(str, shown[:_MAX_RESULT_LINES]))
        if len(shown) > _MAX_RESULT_LINES:
            lines.append(f"and {len(shown) - _MAX_RESULT_LINES} more results with the same outcome")
        if self.divergence is not None:
            lines.append(str(self.divergence))
        elif failed:
            lines.append("sharding is not the cause: the unsharded program gives the same results")
        return "\n".join([*lines, "FAILED" if failed else "ok"])


def check(
    program: Program, *arguments: object, expect: Sequence[object] | None = None, seed: int = 0
) -> CheckReport:
    """
    Run `program` sharded and unsharded on `arguments`, and compare the results.

    If `expect` is provided, also compare each result with its array in `expect`. With no
    `arguments`, generate random ones from `seed`. On MPI the call is collective, and every rank
    gets the same report.
    """
    require_type("program", program, Program, "a Program, such as compile returns")
    require_type(
        "expect", expect, Sequence | np.ndarray | None, "a list with an array for each result"
    )
    if program.options.spmd:
        raise InputError(f"{describe_op(program.function)}: cannot check a per-device program")
    arguments = arguments or tuple(generate_random_inputs(program, seed))
    sharded = program(*arguments)
    arrays = [convert_array(x, p.dtype, str(p)) for p, x in zip(program.parameters, arguments)]
    results = [ShardedArray(result.layout, result.all_shards()) for result in sharded]
    expected = None if expect is None else _convert_expected_arrays(expect, results)
    checker = _ResultChecker(StageRunner(program, arrays, program.argument_layouts), results)
    comm = program.comm
    with warnings.catch_warnings(action="ignore", category=ReplicationWarning):
        report = on_first_rank(comm, lambda: checker.build_report(expected))
        if not any(result.reference.mismatch for result in report.results):
            return report
        stage = on_first_rank(
            comm, lambda: checker.diagnosis.find_first_failing_stage(checker.has_mismatch)
        )
        probed = clone_with_probes(program.get_executable().module) if stage == "mpi" else None
        runs = () if probed is None else checker.runner.run_on_ranks(probed)
        return replace(
            report,
            divergence=on_first_rank(comm, lambda: checker.diagnosis.find_divergence(stage, runs)),
        )


def _convert_expected_arrays(
    expect: Sequence[object], results: Sequence[ShardedArray]
) -> list[np.ndarray]:
    """Validate `expect` against `results`, and convert it to NumPy arrays."""
    if len(expect) != len(results):
        raise InputError(
            f"expected values: got {len(expect)} array(s) for {len(results)} result(s)"
        )
    arrays: list[np.ndarray] = []
    for index, (provided, result) in enumerate(zip(expect, results)):
        name = f"{getattr(provided, 'file', 'expected values')}: result{index}"
        if (shape := get_array_shape(provided)) != result.shape:
            raise InputError(f"{name}: the result has shape {result.shape}, but got shape {shape}")
        array = as_numpy(provided)
        keeps_type = is_float(array.dtype) and is_float(result.dtype)
        arrays.append(
            convert_array(
                array, array.dtype.newbyteorder("=") if keeps_type else result.dtype, name
            )
        )
    return arrays


@dataclass
class _ResultChecker:
    runner: StageRunner
    results: Sequence[ShardedArray]

    @cached_property
    def reference_results(self) -> list[np.ndarray]:
        program = self.runner.program
        if is_baseline_exact(program.source):
            return self._noise_from_all_ops.get_baseline_results()
        arrays = [
            array.copy() if isinstance(parameter.type, MemRefType) else array
            for parameter, array in zip(program.parameters, self.runner.arrays)
        ]
        return list(
            map(np.asarray, evaluate(program.source, arrays, program.function.sym_name.data))
        )

    @cached_property
    def diagnosis(self) -> Diagnosis:
        program = self.runner.program
        pipeline = program.create_pipeline(*self.runner.arrays)
        return Diagnosis(self.runner, pipeline, program.get_executable().module)

    @cached_property
    def _noise_from_all_ops(self) -> ResultNoise:
        return ResultNoise(self.runner, includes_all_ops=True)

    @cached_property
    def _noise_from_sharding(self) -> ResultNoise:
        return ResultNoise(self.runner, includes_all_ops=False)

    def compare_result(
        self, index: int, result: ShardedArray, expected: np.ndarray, is_external: bool = False
    ) -> Comparison:
        """
        Compare `result`, the result at `index`, with `expected`.

        `is_external` is True if `expected` comes from another implementation of the program.
        """

        def get_tolerance() -> Tolerance:
            if is_external or is_inexact(expected.dtype):
                return self._noise_from_all_ops.get_tolerance(index)
            return self._noise_from_sharding.get_tolerance(index)

        return compare_shards(result.shards, result.layout, expected, get_tolerance)

    def build_report(self, expected: Sequence[np.ndarray] | None) -> CheckReport:
        return CheckReport(
            [
                ResultCheck(
                    f"result{index}",
                    self.compare_result(index, result, reference),
                    None
                    if expected is None
                    else self.compare_result(index, result, expected[index], True),
                    not reference.size or bool(np.isfinite(reference).any()),
                )
                for index, (result, reference) in enumerate(
                    zip(self.results, self.reference_results)
                )
            ]
        )

    def has_mismatch(self, runs: Sequence[DeviceRun], is_global: bool) -> bool:
        """Return True if a result of `runs` differs from the reference."""
        for index, (result, expected) in enumerate(zip(self.results, self.reference_results)):
            shards = {device: run.results[index] for device, run in enumerate(runs)}
            actual = ShardedArray(None if is_global else result.layout, shards)
            if self.compare_result(index, actual, expected).mismatch:
                return True
        return False
