"""
Records the control flow around a partitioned program's collectives, for ranks to compare.

Such a program branches only on replicated values. Replicas can still differ if a script modifies
one, or if hosts round differently.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from xdsl.dialects import scf, tensor
from xdsl.dialects.builtin import ModuleOp, TensorType
from xdsl.interpreter import Interpreter, InterpreterFunctions, PythonValues, impl, register_impls
from xdsl.ir import Operation, SSAValue
from xdsl.irdl import IRDLOperation, irdl_op_definition, var_operand_def
from xdsl.rewriter import InsertPoint, Rewriter

from xdsl_shard.analysis.call_graph import CallGraph
from xdsl_shard.analysis.uniformity import iter_communication_ops
from xdsl_shard.dialects.functions import entry_function
from xdsl_shard.dialects.patches.arith import get_constant_integer
from xdsl_shard.runtime.recording import Step, recordable, recorder_of
lazy from xdsl_shard.runtime.mpi.coordinator import Coordinator


@irdl_op_definition
class RecordPathOp(IRDLOperation):
    """Records that it was executed, and the integer in its optional 0-d tensor operand."""

    name = "runtime.record_path"
    decision = var_operand_def()


def insert_path_recording(module: ModuleOp, entry: str) -> dict[Operation, int]:
    """Instrument the branches and loops that contain communication. Return each new op's index."""
    call_sites = CallGraph(module).call_sites
    worklist = list(iter_communication_ops(entry_function(module, entry)))
    ancestors: set[Operation] = set()
    while worklist:
        if (op := worklist.pop()) not in ancestors:
            ancestors.add(op)
            worklist += call_sites.get(op, [])  # pyright: ignore[reportCallIssue, reportArgumentType]
            worklist += filter(None, [op.parent_op()])
    indices: dict[Operation, int] = {}

    def insert_op(point: InsertPoint, operands: Sequence[SSAValue] = ()) -> None:
        Rewriter.insert_op(record_op := RecordPathOp(operands=[operands]), point)
        indices[record_op] = len(indices)

    for op in [op for op in module.walk() if op in ancestors]:
        if isinstance(op, scf.ForOp):
            for bound in (op.lb, op.ub, op.step):
                if get_constant_integer(bound) is None:
                    # A recorded step can read a tensor, but a scalar operand causes a graph break.
                    view = tensor.SplatOp(bound, (), TensorType(bound.type, []))
                    Rewriter.insert_op(view, InsertPoint.before(op))
                    insert_op(InsertPoint.before(op), view.results)
        elif isinstance(op, scf.IfOp | scf.WhileOp | scf.IndexSwitchOp):
            for region in op.regions[1:] if isinstance(op, scf.WhileOp) else op.regions:
                for block in region.blocks:
                    insert_op(InsertPoint.at_start(block))
            insert_op(InsertPoint.after(op))
    return indices


@register_impls
class PathFunctions(InterpreterFunctions):
    def __init__(self, coordinator: Coordinator, indices: dict[Operation, int]) -> None:
        self._coordinator, self._indices = coordinator, indices

    @recordable
    @impl(RecordPathOp)
    def run_record_path(self, interpreter: Interpreter, op: RecordPathOp, args: PythonValues):
        record = partial(self._coordinator.record_path, self._indices[op])

        def prepare(bound: np.ndarray | None = None) -> Step:
            return record if bound is None else lambda: record(bound.item())

        recorder_of(interpreter).step(prepare, *args)
        return ()
