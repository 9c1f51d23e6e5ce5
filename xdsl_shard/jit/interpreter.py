"""The interpreter state that tracing reads: constants, liveness and op implementations."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.interpreter import (
    Interpreter,
    InterpreterFunctions,
    OpImplResult,
    PythonValues,
)
from xdsl.ir import Block, Operation, SSAValue
from xdsl.utils.scoped_dict import ScopedDict

from xdsl_shard.analysis.liveness import OpLiveness, compute_liveness
from xdsl_shard.dialects.functions import entry_function
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.errors import RunError
from xdsl_shard.jit.buffers import MemoryPool
from xdsl_shard.jit.values import as_array, from_array
from xdsl_shard.reference import register_reference
from xdsl_shard.runtime.recording import Recorder, Step

_EAGER_RECORDER = Recorder()


@dataclass
class _SharedAnalysis:
    """Analysis results that the executors of all devices share."""

    lifetimes: dict[Block, list[OpLiveness]] = field(default_factory=dict)
    captured: dict[Operation, tuple[SSAValue, ...]] = field(default_factory=dict)
    literals: dict[Operation, object] = field(default_factory=dict)


class TracingInterpreter(Interpreter):
    """An interpreter that evaluates single ops for the tracer. `Executor` documents its options."""

    def __init__(
        self,
        module: ModuleOp,
        entry: str | None,
        functions: Sequence[InterpreterFunctions],
        like: TracingInterpreter | None,
        replay: bool,
        tile: bool,
    ) -> None:
        self.constants: dict[SSAValue, object] = {}
        """The values that are equal in every evaluation, such as communicators."""
        super().__init__(module, _ctx=ScopedDict(name="root", local_scope=self.constants))
        register_reference(self)
        for implementations in functions:
            self.register_implementations(implementations, override=True)
        self.entry = entry_function(module, entry)
        self.replay, self.tile = replay, tile
        self.pool = MemoryPool()
        self.recorder = _EAGER_RECORDER
        self._analysis = _SharedAnalysis() if like is None else like._analysis
        self.literals = self._analysis.literals
        self._inside_op = False

    def get_lifetimes(self, block: Block) -> list[OpLiveness]:
        if (entries := self._analysis.lifetimes.get(block)) is None:
            entries = compute_liveness(block)
            self._analysis.captured.update((e.op, e.captured) for e in entries if e.captured)
            self._analysis.lifetimes[block] = entries
        return entries

    def get_captured_values(self, op: Operation) -> tuple[SSAValue, ...]:
        return self._analysis.captured.get(op, ())

    def get_arrays(self, values: Sequence[SSAValue]) -> list[np.ndarray]:
        return [as_array(self._ctx[value], value.type) for value in values]

    def is_recordable(self, op: Operation) -> bool:
        _, implementation = self._impls._impl_dict.get(type(op), (None, None))
        return hasattr(implementation, "recordable")

    def _run_op(self, op: Operation, inputs: PythonValues) -> OpImplResult:
        """
        Bypass xDSL's version, which prints the module into every exception, even a caught one.
        """
        if (registered := self._impls._impl_dict.get(type(op))) is None:
            return super()._run_op(op, inputs)
        functions, implementation = registered
        return implementation(functions, self, op, inputs)

    def evaluate_op(
        self,
        op: Operation,
        arguments: PythonValues,
        captured: PythonValues,
        recorder: Recorder = _EAGER_RECORDER,
    ) -> PythonValues:
        """Run the implementation of `op`. Its regions are interpreted op by op."""
        saved_state = self._ctx, self.recorder, self._inside_op
        self._ctx = ScopedDict(
            self._ctx, local_scope=dict(zip(self.get_captured_values(op), captured))
        )
        self.recorder, self._inside_op = recorder, True
        try:
            return tuple(self._run_op(op, tuple(arguments)).values)
        finally:
            self._ctx, self.recorder, self._inside_op = saved_state

    def prepare_interpreted_step(
        self,
        op: Operation,
        static_inputs: Sequence[object],
        dynamic_indices: Sequence[int],
        *arrays: np.ndarray,
    ) -> Step:
        """
        Return a step that evaluates `op`.

        `static_inputs` lists the op's operands, then its captured values. `arrays` holds one
        destination per result, then one source per entry of `dynamic_indices`, which index
        `static_inputs`.
        """
        values, operand_count = (*op.operands, *self.get_captured_values(op)), len(op.operands)
        destinations, sources = arrays[: len(op.results)], arrays[len(op.results) :]

        def run_step() -> None:
            inputs = list(static_inputs)
            for index, array in zip(dynamic_indices, sources):
                inputs[index] = from_array(array, values[index].type)
            results = self.evaluate_op(
                op, tuple(inputs[:operand_count]), tuple(inputs[operand_count:])
            )
            if len(results) > 1:  # One result may be a view of another's destination.
                results = [np.array(result) for result in results]
            for destination, result in zip(destinations, results):
                if np.shape(result) != destination.shape:
                    raise RunError(
                        f"{describe_op(op)}: a result has shape {np.shape(result)}, "
                        f"expected {destination.shape}"
                    )
                destination[...] = result

        return run_step
