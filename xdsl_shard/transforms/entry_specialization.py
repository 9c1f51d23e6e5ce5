"""Specializing a module for one entry function and its argument values."""

from collections.abc import Mapping

from xdsl.dialects import arith, func, tensor
from xdsl.dialects.builtin import IntegerAttr, ModuleOp, StringAttr
from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from xdsl_shard.analysis.call_graph import CallGraph
from xdsl_shard.dialects.shard import GridOp, GridUserOp, ShardingOp, grid_of
from xdsl_shard.transforms.constant_evaluation import ConstantEvaluator, compute_backward_slice


def prune_to_entry(module: ModuleOp, entry: func.FuncOp) -> list[GridOp]:
    """Erase the functions and grids that `entry` does not reach. Return the grids that it uses."""
    call_graph = CallGraph(module)
    reachable = call_graph.find_reachable(entry)
    for function in call_graph.functions.values():
        if function not in reachable:
            Rewriter.erase_op(function)
        elif function is not entry:
            function.sym_visibility = StringAttr("private")
    entry.sym_visibility = None
    users = {
        op.grid: op
        for function in reachable
        for op in function.walk()
        if isinstance(op, GridUserOp)
    }
    grids = [grid_of(op) for op in users.values()]
    for op in [op for op in module.ops if isinstance(op, GridOp) and grids and op not in grids]:
        Rewriter.erase_op(op)
    return grids


def _get_sharding_operands(function: func.FuncOp) -> list[SSAValue]:
    return [value for op in function.walk() if isinstance(op, ShardingOp) for value in op.operands]


def find_layout_argument_indices(function: func.FuncOp) -> list[int]:
    """Return the indices of the arguments whose values determine shard offsets or halo sizes."""
    operands = _get_sharding_operands(function)
    ops = compute_backward_slice(operands, lambda value: not isinstance(value.owner, tensor.DimOp))
    used = {*operands, *(value for op in ops for value in op.operands)}
    return [argument.index for argument in function.args if argument in used]


def specialize_layouts(function: func.FuncOp, arguments: Mapping[int, object]) -> None:
    """Fold the shard offsets and halo sizes that `arguments`, keyed by index, determine."""
    evaluator = ConstantEvaluator(
        {function.args[index]: value for index, value in arguments.items()}
    )
    operands = [
        x for x in dict.fromkeys(_get_sharding_operands(function)) if evaluator.are_constant([x])
    ]
    for operand, value in zip(operands, evaluator.evaluate_values(operands) if operands else ()):
        constant = arith.ConstantOp(IntegerAttr(int(value), operand.type))  # pyright: ignore[reportArgumentType, reportCallIssue]
        Rewriter.insert_op(constant, InsertPoint.at_start(function.body.blocks[0]))
        operand.replace_uses_with_if(
            constant.result, lambda use: isinstance(use.operation, ShardingOp)
        )
