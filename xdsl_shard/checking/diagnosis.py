"""Localization of a wrong result to the first stage, and the first op in it, with a mismatch."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp, NameLoc, UnknownLoc
from xdsl.ir import Operation, OpResult

from xdsl_shard.api.pipeline import Pipeline
from xdsl_shard.checking.comparison import Mismatch, compare_shards
from xdsl_shard.checking.noise import NoiseSampler, Tolerance
from xdsl_shard.checking.perturbation import Baseline, PerturbedInterpreter
from xdsl_shard.checking.probes import ProbeTrace, clone_with_probes, list_probed_values
from xdsl_shard.checking.rounding import RoundingAnalysis
from xdsl_shard.checking.shard_origins import partition_with_origins
from xdsl_shard.checking.stage_runner import DeviceRun, StageRunner
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.layout import Layout
from xdsl_shard.transforms.normalize import normalize_module

STAGES = {
    "annotated": "the annotated program, run by the reference",
    "partitioned": "the partitioned program, run by the reference on simulated devices",
    "optimized": "the optimized program, run by the reference on simulated devices",
    "kernels": "the optimized program, run with native kernels on simulated devices",
    "mpi": "the program on MPI ranks",
}


@dataclass(frozen=True)
class Divergence:
    """The first stage and op at which a value differs from its expected value."""

    stage: str
    """The first of `STAGES` whose results differ from the reference."""
    op: str | None = None
    """The location of the first source op with a mismatch, or None if the probes detected none."""
    producer_name: str | None = None
    """The name of the op in the stage's IR, such as a collective, that produced the value."""
    mismatch: Mismatch | None = None
    """The first mismatching element of the value."""

    def __str__(self) -> str:
        stage = f"first mismatch at stage '{self.stage}' ({STAGES[self.stage]})"
        if self.op is None:
            return f"{stage}; no mismatch was detected at an individual op"
        is_producer = self.op.rpartition(" ")[2] == self.producer_name
        producer = "" if is_producer else f", in its {self.producer_name}"
        return f"{stage}\n  first op: {self.op}{producer}\n  {self.mismatch}"


class _ValuePair(NamedTuple):
    """A value on one device, and its expected value from the previous stage."""

    value: OpResult
    device: int | None
    actual: np.ndarray
    expected: np.ndarray
    trace_key: tuple[int, tuple[int, int]]
    """The device and the key of `expected` in the traces of the previous stage."""
    layout: Layout | None = None
    global_value: OpResult | None = None
    """The value of the annotated program that `value` is a shard of."""


def _find_producer(value: OpResult) -> Operation:
    """Return the op that computes `value`, skipping casts and annotations."""
    op = value.op
    while op.name in ("tensor.cast", "shard.shard") and isinstance(
        owner := op.operands[0].owner, Operation
    ):
        op = owner
    return op


def _get_source_location(op: Operation) -> Hashable:
    """
    Return the location of the source op of `op`, which every pass preserves.

    If it is unknown, as in a module built in Python, return `op`, which matches no other op.
    """
    location = op.location
    while isinstance(location, NameLoc):
        location = location.location
    return op if isinstance(location, UnknownLoc) else location


def _interleave_traces(traces: Sequence[ProbeTrace]) -> Iterator[tuple[int, tuple[int, int]]]:
    """Yield the devices and keys of `traces`, interleaved so that an error precedes its effects."""
    entries = [(i, d, key) for d, trace in enumerate(traces) for i, key in enumerate(trace.values)]
    return ((device, key) for _, device, key in sorted(entries))


class Diagnosis:
    """Compares the stages of a program. It runs in one process, even for a program on MPI."""

    def __init__(self, runner: StageRunner, pipeline: Pipeline, optimized: ModuleOp) -> None:
        self.runner, self.pipeline, self.optimized = runner, pipeline, optimized
        self.source = runner.program.source
        self.annotated = pipeline.lower_to("annotated").clone()
        normalize_module(self.annotated)

    def _build_tolerance_lookup(self, stage: str) -> Callable[[Hashable], Tolerance]:
        """Return a function from a `trace_key` of the stage before `stage` to its tolerance."""
        is_global = stage in ("annotated", "partitioned")
        if is_global:
            module = self.source if stage == "annotated" else self.annotated
        else:
            module = (
                self.pipeline.lower_to("partitioned") if stage == "optimized" else self.optimized
            )
        analysis = RoundingAnalysis(probed := clone_with_probes(module), includes_all_ops=True)
        baselines = defaultdict[int, Baseline](Baseline)

        def collect_values(seed: int | None) -> dict[Hashable, np.ndarray]:
            def create_interpreter(device: int) -> PerturbedInterpreter:
                return PerturbedInterpreter(analysis, baselines[device], seed)

            if is_global:
                runs = [self.runner.run_unsharded(probed, create_interpreter(0))]
            else:
                runs = self.runner.run_simulated(probed, create_interpreter=create_interpreter)
            return {
                (device, key): array
                for device, run in enumerate(runs)
                for key, array in run.trace.values.items()
            }

        sampler = NoiseSampler(collect_values)
        return lambda key: Tolerance(sampler, key, analysis.is_continuous, accepts_unstable=True)

    def find_first_failing_stage(
        self, has_mismatch: Callable[[Sequence[DeviceRun], bool], bool]
    ) -> str:
        """Return the first stage for which `has_mismatch(runs, is_global)` is True."""
        runner = self.runner
        if has_mismatch([runner.run_unsharded(self.annotated)], True):
            return "annotated"
        if has_mismatch(runner.run_simulated(self.pipeline.lower_to("partitioned")), False):
            return "partitioned"
        if has_mismatch(runner.run_simulated(self.optimized), False):
            return "optimized"
        if runner.program.comm is None or has_mismatch(
            runner.run_simulated(self.optimized, True), False
        ):
            return "kernels"
        return "mpi"

    def find_divergence(self, stage: str, rank_runs: Sequence[DeviceRun] = ()) -> Divergence:
        """
        Return the first op of `stage` with a mismatch.

        For stage `mpi`, `rank_runs` must be the runs of the optimized module, with probes, on MPI.
        """
        sources = {_get_source_location(op): op for op in self.source.walk(region_first=True)}
        get_tolerance = self._build_tolerance_lookup(stage)
        pairs = self._pair_values(stage, rank_runs)
        for value, device, actual, expected, key, layout, global_value in pairs:
            comparison = compare_shards(
                {device: actual},  # pyright: ignore[reportArgumentType]
                layout,
                expected,
                partial(get_tolerance, key),
            )
            if mismatch := comparison.mismatch:
                op = _find_producer(value)
                source = sources.get(_get_source_location(op))
                if source is None:
                    source = op if global_value is None else _find_producer(global_value)
                return Divergence(stage, describe_op(source), op.name, mismatch)
        return Divergence(stage)

    def _pair_values(self, stage: str, rank_runs: Sequence[DeviceRun]) -> Iterable[_ValuePair]:
        """Return the values of `stage` in execution order, paired with the previous stage's."""
        runner = self.runner

        def simulate_traces(module: ModuleOp, kernels: bool = False) -> list[ProbeTrace]:
            return [run.trace for run in runner.run_simulated(clone_with_probes(module), kernels)]

        if stage == "annotated":
            before, after = ([self._record_global_trace(x)] for x in (self.source, self.annotated))
            pairs = _pair_by_source_location(self.source, before, self.annotated, after)
            return (pair._replace(device=None) for pair in pairs)
        if stage == "partitioned":
            return self._pair_local_with_global(simulate_traces)
        optimized = self.optimized
        if stage == "optimized":
            partitioned = self.pipeline.lower_to("partitioned")
            return _pair_by_source_location(
                partitioned, simulate_traces(partitioned), optimized, simulate_traces(optimized)
            )
        before, after = simulate_traces(optimized), [run.trace for run in rank_runs]
        values, after = list_probed_values(optimized), after or simulate_traces(optimized, True)
        return (
            _ValuePair(
                values[key[0]],
                device,
                after[device].values[key],
                before[device].values[key],
                (device, key),
            )
            for device, key in _interleave_traces(after)
            if key in before[device].values
        )

    def _record_global_trace(self, module: ModuleOp) -> ProbeTrace:
        return self.runner.run_unsharded(clone_with_probes(module)).trace

    def _pair_local_with_global(
        self, simulate_traces: Callable[[ModuleOp], list[ProbeTrace]]
    ) -> Iterator[_ValuePair]:
        local, origins = partition_with_origins(self.annotated)
        global_trace = self._record_global_trace(self.annotated)
        traces = simulate_traces(local)
        values = list_probed_values(local)
        global_values = list_probed_values(self.annotated)
        for device, (value_index, execution) in _interleave_traces(traces):
            if (origin := origins.get(value_index)) is None:
                continue
            trace, count = traces[device], global_trace.execution_counts[origin.global_index]
            if count in (1, trace.execution_counts[value_index]):
                key = origin.global_index, min(execution, count - 1)
                actual = trace.values[value_index, execution]
                yield _ValuePair(
                    values[value_index],
                    device,
                    actual,
                    global_trace.values[key],
                    (0, key),
                    origin.layout,
                    global_values[origin.global_index],
                )


def _pair_by_source_location(
    old_module: ModuleOp,
    old_traces: Sequence[ProbeTrace],
    new_module: ModuleOp,
    new_traces: Sequence[ProbeTrace],
) -> Iterator[_ValuePair]:
    """Pair the last values that `old_module` and `new_module` compute for each source op."""

    def find_last_values(module: ModuleOp) -> dict[Hashable, tuple[int, OpResult]]:
        return {
            (_get_source_location(value.op), value.op.dialect_name() == "shard", value.index): (
                value_index,
                value,
            )
            for value_index, value in enumerate(list_probed_values(module))
            if value.op.name != "shard.shard"
        }

    old, new = find_last_values(old_module), find_last_values(new_module)
    matches = {
        value_index: (old[key][0], value) for key, (value_index, value) in new.items() if key in old
    }
    for device, (value_index, execution) in _interleave_traces(new_traces):
        old_index, value = matches.get(value_index, (-1, None))
        if (
            value is None
            or old_traces[device].execution_counts[old_index]
            != new_traces[device].execution_counts[value_index]
        ):
            continue
        actual = new_traces[device].values[value_index, execution]
        expected = old_traces[device].values[old_index, execution]
        if (actual.size, actual.dtype) == (expected.size, expected.dtype):
            key = device, (old_index, execution)
            yield _ValuePair(value, device, actual.reshape(expected.shape), expected, key)
