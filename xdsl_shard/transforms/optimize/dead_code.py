"""Dead code elimination for ops and for individual results of `linalg.generic`."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import tensor
from xdsl.dialects.builtin import AffineMapAttr, ModuleOp
from xdsl.dialects.linalg.ops import GenericOp, YieldOp
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineMap
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from xdsl_shard.analysis.blocks import get_control_flow_blocks, walk_control_flow_blocks
from xdsl_shard.analysis.effects import is_pure, is_tensor_linalg


def get_bounded_loops(indexing_map: AffineMap) -> set[int]:
    """Return the loops whose extent is defined by an operand with `indexing_map`."""
    return {e.position for e in indexing_map.results if isinstance(e, AffineDimExpr)}


def _find_shape_source(value: SSAValue) -> SSAValue:
    while isinstance(value, OpResult) and is_tensor_linalg(value.op):
        value = value.op.outputs[value.index]
    return value


def _bypass_shape_uses(op: Operation) -> None:
    """
    Redirect the operands that `op` uses only for their shape to the producer's output operand.
    """
    if isinstance(op, tensor.DimOp):
        op.operands[0] = _find_shape_source(op.source)
    elif is_tensor_linalg(op) and isinstance(op, GenericOp):
        for index in range(len(op.inputs), len(op.operands)):
            source = _find_shape_source(op.operands[index])
            is_unread = op.body.block.args[index].first_use is None
            if is_unread and source is not op.operands[index] and _overwrites_output(op, index):
                op.operands[index] = source


def _overwrites_output(op: GenericOp, index: int) -> bool:
    indexing_map = op.indexing_maps.data[index].data
    return (
        len(get_bounded_loops(indexing_map)) == len(indexing_map.results) == indexing_map.num_dims
    )


def _find_live_operands(op: GenericOp, terminator: Operation) -> list[int]:
    """
    Return the indices of the operands that used results, side effects or loop bounds depend on.
    """
    block, input_count = op.body.block, len(op.inputs)
    used = [input_count + r.index for r in op.results if r.first_use is not None]
    worklist: list[SSAValue] = [block.args[index] for index in used]
    for inner in block.ops:
        if inner is not terminator and not is_pure(inner):
            worklist += [value for nested in inner.walk() for value in nested.operands]
    bounded = {loop for i in used for loop in get_bounded_loops(op.indexing_maps.data[i].data)}
    for argument, indexing_map in zip(block.args, op.indexing_maps):
        if not bounded >= (loops := get_bounded_loops(indexing_map.data)):
            bounded |= loops
            worklist.append(argument)
    live_values: set[SSAValue] = set()
    while worklist:
        if (value := worklist.pop()) in live_values:
            continue
        live_values.add(value)
        if isinstance(value, OpResult) and value.op.parent is block:
            worklist += [operand for nested in value.op.walk() for operand in nested.operands]
        elif value.owner is block and (index := block.args.index(value)) >= input_count:
            worklist.append(terminator.operands[index - input_count])
    return [argument.index for argument in block.args if argument in live_values]


def _drop_dead_results(op: GenericOp) -> None:
    block, input_count = op.body.block, len(op.inputs)
    terminator = block.last_op
    assert terminator is not None
    live_indices = _find_live_operands(op, terminator)
    results = [op.results[index - input_count] for index in live_indices if index >= input_count]
    if len(results) in (0, len(op.results)):
        return
    Rewriter.replace_op(terminator, YieldOp(*(terminator.operands[r.index] for r in results)))
    _erase_dead_ops(block)
    for argument in reversed(block.args):
        if argument.index not in live_indices:
            block.erase_arg(argument)
    new_op = GenericOp(
        [op.operands[index] for index in live_indices if index < input_count],
        [op.operands[index] for index in live_indices if index >= input_count],
        op.detach_region(op.body),
        [AffineMapAttr(op.indexing_maps.data[index].data) for index in live_indices],
        op.iterator_types,
        [result.type for result in results],
    )
    new_op.location = op.location
    Rewriter.insert_op(new_op, InsertPoint.before(op))
    for old, new in zip(results, new_op.results):
        old.replace_all_uses_with(new)
    Rewriter.erase_op(op)


def _erase_dead_ops(block: Block) -> None:
    for op in reversed(block.ops):
        unused_count = sum(result.first_use is None for result in op.results)
        if unused_count == len(op.results) and is_pure(op):
            Rewriter.erase_op(op)
        elif unused_count and is_tensor_linalg(op) and isinstance(op, GenericOp):
            _drop_dead_results(op)
        elif op.regions:
            for inner in get_control_flow_blocks(op):
                _erase_dead_ops(inner)


@dataclass(frozen=True)
class DeadCodePass(ModulePass):
    """Erases unused ops and results, such as a softmax's index. Keeps asserts and communication."""

    name = "shard-drop-dead"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for block in walk_control_flow_blocks(op):
            for inner in block.ops:
                _bypass_shape_uses(inner)
        _erase_dead_ops(op.body.block)
