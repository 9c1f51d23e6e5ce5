"""Recording of intermediate values, with a probe op that runs on every interpreter and backend."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from xdsl.dialects.builtin import IntAttr, ModuleOp, TensorType
from xdsl.interpreter import Interpreter, InterpreterFunctions, PythonValues, impl, register_impls
from xdsl.ir import Operation, OpResult
from xdsl.irdl import IRDLOperation, irdl_op_definition, operand_def, prop_def
from xdsl.rewriter import InsertPoint, Rewriter

_MAX_RECORDED_EXECUTIONS = 32
"""The number of executions that are recorded for each value, starting with the first."""


def list_probed_values(module: ModuleOp) -> list[OpResult]:
    """Return the tensor results to probe. A value has the same index in a clone of `module`."""
    return [
        result
        for op in module.walk(region_first=True)
        if op.name != "tensor.empty" and _is_outside_kernel(op)
        for result in op.results
        if isinstance(result.type, TensorType)
    ]


def _is_outside_kernel(op: Operation) -> bool:
    """Return True if `op` is nested only in `builtin`, `func` and `scf` ops."""
    parent = op.parent_op()
    return parent is None or (
        parent.dialect_name() in ("builtin", "func", "scf") and _is_outside_kernel(parent)
    )


@irdl_op_definition
class ProbeOp(IRDLOperation):
    """Records `value`. `number` is the index of the value in `list_probed_values`."""

    name = "check.probe"

    value = operand_def()
    number = prop_def(IntAttr)


def clone_with_probes(module: ModuleOp) -> ModuleOp:
    """Return a clone of `module` with a `ProbeOp` after each value of `list_probed_values`."""
    probed = module.clone()
    for value_index, value in enumerate(list_probed_values(probed)):
        probe = ProbeOp(operands=[value], properties={"number": IntAttr(value_index)})
        Rewriter.insert_op(probe, InsertPoint.after(value.op))
    return probed


@dataclass
class ProbeTrace:
    """The values that the probes recorded on one device."""

    values: dict[tuple[int, int], np.ndarray] = field(default_factory=dict)
    """The arrays by value index and execution index, in execution order."""
    execution_counts: Counter[int] = field(default_factory=Counter)


@register_impls
@dataclass
class ProbeFunctions(InterpreterFunctions):
    trace: ProbeTrace

    @impl(ProbeOp)
    def run_probe(self, interpreter: Interpreter, op: ProbeOp, args: PythonValues):
        value_index, trace = op.number.data, self.trace
        if trace.execution_counts[value_index] < _MAX_RECORDED_EXECUTIONS:
            trace.values[value_index, trace.execution_counts[value_index]] = np.array(args[0])
        trace.execution_counts[value_index] += 1
        return ()
