"""The data-flow edges of control-flow ops. All values on an edge share one layout."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import func, scf
from xdsl.ir import Block, Operation, SSAValue

from xdsl_shard.rules.rule import TensorUse, is_tensor

LOOPS = (scf.ForOp, scf.WhileOp)
BRANCHES = (scf.IfOp, scf.IndexSwitchOp, scf.ExecuteRegionOp)


@dataclass(frozen=True)
class DataFlowEdge:
    """At run time, each of `targets` takes the value of one of `sources`."""

    sources: tuple[TensorUse, ...]
    targets: tuple[SSAValue, ...]


def _get_operand_uses(op: Operation | None, skip: int = 0) -> list[TensorUse]:
    assert op is not None
    return [TensorUse(op, index) for index in range(skip, len(op.operands))]


def _build_edges(
    sources: Sequence[Sequence[TensorUse]], targets: Sequence[Sequence[SSAValue]]
) -> list[DataFlowEdge]:
    return [
        DataFlowEdge(tuple(operands[index] for operands in sources), values)
        for index, values in enumerate(zip(*targets))
        if is_tensor(values[0])
    ]


def is_structured_control_flow(op: Operation) -> bool:
    return isinstance(op, LOOPS + BRANCHES) and all(len(r.blocks) <= 1 for r in op.regions)


def get_block_argument_edges(op: Operation, block: Block) -> list[DataFlowEdge]:
    """Return the edges that define the arguments of `block` in `op`, and a loop's results."""
    if isinstance(op, scf.ForOp):
        sources = [_get_operand_uses(op, skip=3), _get_operand_uses(block.last_op)]
        return _build_edges(sources, [block.args[1:], op.results])
    if not isinstance(op, scf.WhileOp):
        return []
    before, after = op.before_region.block, op.after_region.block
    if block is before:
        return _build_edges(
            [_get_operand_uses(op), _get_operand_uses(after.last_op)], [before.args]
        )
    return _build_edges([_get_operand_uses(before.last_op, skip=1)], [after.args, op.results])


def get_branch_result_edges(op: Operation) -> list[DataFlowEdge]:
    """Return the edges that define the results of the branch `op`, or none if it is a loop."""
    if isinstance(op, LOOPS):
        return []
    yielded = [_get_operand_uses(block.last_op) for region in op.regions for block in region.blocks]
    return _build_edges(yielded, [op.results])


def get_function_argument_edges(
    function: func.FuncOp, calls: Sequence[func.CallOp]
) -> list[DataFlowEdge]:
    return _build_edges([_get_operand_uses(call) for call in calls], [function.args])


def get_call_result_edges(
    function: func.FuncOp, calls: Sequence[func.CallOp]
) -> list[DataFlowEdge]:
    return _build_edges(
        [_get_operand_uses(function.body.block.last_op)], [call.results for call in calls]
    )
