"""The tolerances of a program's results, from perturbed runs of the unsharded program."""

from collections.abc import Hashable

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.interpreter import Interpreter

from xdsl_shard.checking.noise import NoiseSampler, Ranking, Tolerance
from xdsl_shard.checking.perturbation import Baseline, PerturbedInterpreter
from xdsl_shard.checking.rounding import IntegerKind, RoundingAnalysis, classify_integers
from xdsl_shard.checking.stage_runner import StageRunner
from xdsl_shard.dialects.functions import entry_function
from xdsl_shard.reference import find_unsupported_ops, register_reference
from xdsl_shard.transforms.to_linalg import has_lowering, lower_op


def is_baseline_exact(source: ModuleOp) -> bool:
    """Return True if the baseline run of `ResultNoise` executes `source` itself, unlowered."""
    register_reference(interpreter := Interpreter(source))
    return not any(map(has_lowering, source.walk())) and not find_unsupported_ops(
        source, interpreter
    )


class ResultNoise:
    """
    Estimates the rounding noise of each result. See `RoundingAnalysis` for `includes_all_ops`.
    """

    def __init__(self, runner: StageRunner, includes_all_ops: bool) -> None:
        self._runner = runner
        program = runner.program
        # The reference interpolates in f64, so a resize differs from it even on one device.
        includes_all_ops |= any(op.name == "tosa.resize" for op in program.source.walk())
        if is_baseline_exact(program.source):
            module = program.source.clone()
        else:
            module = program.create_pipeline(*runner.arrays).module
            # Lowering exposes the scalar ops. It would hide the keys of an argmax.
            for op in [op for op in module.walk() if has_lowering(op) and op.name != "tosa.argmax"]:
                lower_op(op)
        self._analysis = RoundingAnalysis(module, includes_all_ops)
        self._baseline = Baseline()
        self._sampler = NoiseSampler(self._collect_values)

    def get_baseline_results(self) -> list[np.ndarray]:
        return [x for key, x in self._sampler.baseline.items() if isinstance(key, int)]

    def _collect_values(self, seed: int | None) -> dict[Hashable, np.ndarray]:
        """Return the results by index, and the keys of their selections by execution."""
        baseline = self._baseline
        interpreter = PerturbedInterpreter(self._analysis, baseline, seed)
        results = self._runner.run_unsharded(self._analysis.module, interpreter).results
        keys = interpreter.selection_keys
        if seed is None:
            origins = filter(None, baseline.result_origins)
            keys = {x.execution: baseline.operands[x.execution][0] for x in origins}
        return {**dict(enumerate(results)), **keys}

    def get_tolerance(self, index: int) -> Tolerance:
        """Return the tolerance of result `index`."""
        analysis = self._analysis
        function = entry_function(analysis.module, self._runner.program.function.sym_name.data)
        returned = [op.operands for op in function.walk() if isinstance(op, func.ReturnOp)]
        kinds = {classify_integers(values[index]) for values in returned if index < len(values)}
        kind = kinds.pop() if len(kinds) == 1 else IntegerKind.CATEGORICAL
        ranking = self._find_ranking(index)
        return Tolerance(self._sampler, index, analysis.is_continuous, ranking, kind)

    def _find_ranking(self, index: int) -> Ranking | None:
        """Return the ranking whose indices are result `index`, if there is one."""
        result, origins = self._sampler.baseline[index].ravel(), self._baseline.result_origins
        if index >= len(origins) or (origin := origins[index]) is None:
            return None
        keys = self._sampler.get_noise(origin.execution)
        if not keys.baseline.size:
            return None
        ranking = Ranking(
            self._analysis.selections[origin.execution[0]],
            keys,
            self._baseline.indices[origin.execution],
            np.ravel(origin.flat_indices),
        )
        # This fails if a sort carries other values than indices, or an initial value is selected.
        return ranking if ranking.is_plausible(np.arange(result.size), result).all() else None
