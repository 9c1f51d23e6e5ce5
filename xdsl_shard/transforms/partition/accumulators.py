"""f32 accumulators for split f16 and bf16 sums and products, so partial results are not rounded."""

from collections.abc import Sequence

from xdsl.dialects import arith
from xdsl.dialects.builtin import FloatAttr, f32
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from xdsl_shard.dialects.element_types import get_element_type
from xdsl_shard.dialects.structured import generalize_op
from xdsl_shard.layout import Layout
from xdsl_shard.rules.generators import get_splat_constant
from xdsl_shard.transforms.partition.scope import LocalTensor, SpmdScope


def widen_accumulators(
    scope: SpmdScope, op: LinalgStructuredOperation, layouts: dict[int, Layout]
) -> Sequence[SSAValue]:
    """
    Replace the local `op`, which has no uses yet, with one whose outputs at the indices in
    `layouts` are f32. Each must have a sum or product combiner. Return the new op's results.
    """
    generic = generalize_op(op)
    for index, layout in layouts.items():
        initial = _extend_initial_value(scope, LocalTensor(op.outputs[index], layout))
        operand_index = len(op.inputs) + index
        generic.operands[operand_index] = initial
        Rewriter.replace_value_with_new_type(generic.results[index], initial.type)
        value: SSAValue = generic.body.block.args[operand_index]
        value = Rewriter.replace_value_with_new_type(value, f32)
        while (user := value.get_user_of_unique_use()) is not generic.body.block.last_op:
            assert user is not None
            value = _widen_op(user)
    Rewriter.erase_op(op)
    return scope.add_op(generic).results


def _extend_initial_value(scope: SpmdScope, initial: LocalTensor) -> SSAValue:
    shape = scope.compute_local_shape(initial.layout)
    if (splat := get_splat_constant(initial.local)) is None:
        return scope.emit_elementwise_map(
            initial.local, shape, f32, lambda x: arith.ExtFOp(x, f32).result
        )
    return scope.emit_fill(scope.emit_constant(FloatAttr(float(splat.value.data), f32)), shape)


def _widen_op(op: Operation) -> SSAValue:
    """Make `op` compute in f32, and likewise a product that is only a term of its sum."""
    for index, operand in enumerate(op.operands):
        if operand.type == f32:
            continue
        producer = operand.owner
        if (
            isinstance(op, arith.AddfOp | arith.SubfOp)
            and isinstance(producer, arith.MulfOp)
            and producer.parent is op.parent
            and operand.has_one_use()
        ):
            _widen_op(producer)
        else:
            extension = arith.ExtFOp(operand, f32)
            extension.location = op.location
            Rewriter.insert_op(extension, InsertPoint.before(op))
            op.operands[index] = extension.result
    return Rewriter.replace_value_with_new_type(op.results[0], f32)


def round_accumulator(scope: SpmdScope, total: LocalTensor, original: SSAValue) -> LocalTensor:
    """Round the reduced f32 `total` to the element type of the global value `original`."""
    element, shape = get_element_type(original.type), scope.compute_local_shape(total.layout)
    local = scope.emit_elementwise_map(
        total.local, shape, element, lambda x: arith.TruncFOp(x, element).result
    )
    return LocalTensor(local, total.layout)
