"""
Refine the type of one value while keeping the IR valid.

The existing users of a refined value read it through a `tensor.cast` to its old type. An op that
accepts the refined type bypasses the cast. Any other op keeps it.
"""

from collections.abc import Sequence
from typing import cast

from xdsl.dialects import tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX, TensorType
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import VerifyException

from xdsl_shard.dialects.element_types import get_static_shape

type Shape = tuple[int | None, ...]


def get_tensor_shape(value: SSAValue) -> Shape:
    """Return the shape of `value`, or () if it is not a ranked tensor."""
    return get_static_shape(value.type) if isinstance(value.type, TensorType) else ()


def encode_shape(shape: Sequence[int | None]) -> list[int]:
    """Return `shape` with None replaced by `DYNAMIC_INDEX`."""
    return [DYNAMIC_INDEX if n is None else n for n in shape]


def unify_shapes(*shapes: Sequence[int | None]) -> Shape:
    """Return the shape with the static sizes of all `shapes`. Raise if they conflict."""
    columns = [set(column) - {None} for column in zip(*shapes)]
    if any(len(column) > 1 for column in columns) or len(set(map(len, shapes))) > 1:
        texts = ("x".join("?" if n is None else str(n) for n in shape) for shape in shapes)
        raise VerifyException(f"shapes {' and '.join(dict.fromkeys(texts))} must be equal")
    return tuple(next(iter(column), None) for column in columns)


def generalize_shapes(*shapes: Shape) -> Shape:
    """Return the shape that is static only where all `shapes` agree."""
    return tuple(column[0] if len(set(column)) == 1 else None for column in zip(*shapes))


def _build_tensor_type(value: SSAValue, shape: Shape) -> TensorType:
    if any(n is not None and n < 0 for n in shape):
        raise VerifyException(f"size {min(n for n in shape if n is not None)} is negative")
    old = cast(TensorType, value.type)
    return TensorType(old.element_type, encode_shape(shape), old.encoding)


def strip_cast(value: SSAValue) -> SSAValue:
    """Return the source of `value` if it is a cast that only erases static sizes, else `value`."""
    op = value.owner
    if isinstance(op, tensor.CastOp) and isinstance(value.type, TensorType):
        source_shape, result_shape = get_tensor_shape(op.source), get_tensor_shape(value)
        if (
            isinstance(op.source.type, TensorType)
            and generalize_shapes(source_shape, result_shape) == result_shape
        ):
            return op.source
    return value


def strip_operand_casts(op: Operation) -> None:
    op.set_operands([strip_cast(operand) for operand in op.operands])


def cast_operand(op: Operation, operand_index: int, shape: Shape) -> None:
    """Cast operand `operand_index` of `op` to exactly `shape`."""
    value = op.operands[operand_index]
    if get_tensor_shape(value) != shape:
        cast_op = tensor.CastOp(value, _build_tensor_type(value, shape))
        cast_op.location = op.location
        Rewriter.insert_op(cast_op, InsertPoint.before(op))
        op.operands[operand_index] = cast_op.dest


def refine_value(value: SSAValue, shape: Sequence[int | None]) -> None:
    """Add the static sizes of `shape` to the type of `value`, a result or block argument."""
    shape = unify_shapes(get_tensor_shape(value), shape)
    if shape == get_tensor_shape(value):
        return
    refined = Rewriter.replace_value_with_new_type(value, _build_tensor_type(value, shape))
    cast_op = tensor.CastOp(refined, cast(TensorType, value.type))
    refined.replace_uses_with_if(cast_op.dest, lambda use: use.operation is not cast_op)
    if isinstance(owner := refined.owner, Block):
        Rewriter.insert_op(cast_op, InsertPoint.at_start(owner))
        cast_op.location = cast(Operation, owner.parent_op()).location
    else:
        Rewriter.insert_op(cast_op, InsertPoint.after(owner))
        cast_op.location = owner.location
