"""Lower TOSA and some composite ops to linalg, so that they require no rules or kernels."""

from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.builder import Builder, ImplicitBuilder
from xdsl.context import Context
from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import ModuleOp, TensorType, UnknownLoc
from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import VerifyException

from xdsl_shard.dialects.element_types import get_static_shape
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.errors import InputError
from xdsl_shard.transforms.to_linalg import (
    data_movement,
    elementwise,
    reductions,
    region_and_affine_ops,
    sliding_windows,
)
from xdsl_shard.transforms.to_linalg.tensors import Lowering, get_scalar_type
lazy from xdsl_shard.dialects.tosa import verify_boolean_result


def _lower_constant(op: Operation) -> SSAValue:
    properties = {"value": op.properties["values"]}
    return arith.ConstantOp.create(result_types=op.result_types, properties=properties).result


LOWERINGS: dict[str, Lowering] = {
    "tosa.const": _lower_constant,
    "tosa.const_shape": lambda op: None,  # Erased with its last user.
    **elementwise.LOWERINGS,
    **region_and_affine_ops.LOWERINGS,
    **data_movement.LOWERINGS,
    **reductions.LOWERINGS,
    **sliding_windows.LOWERINGS,
}

_ERASABLE_OP_NAMES = ("arith.constant", "linalg.index", "tensor.dim", "tosa.const_shape")
"""The ops that lowering erases if it leaves them unused."""


def has_lowering(op: Operation) -> bool:
    return op.name in LOWERINGS


def lower_to_linalg(module: ModuleOp) -> None:
    for op in [op for op in module.walk() if has_lowering(op)]:
        lower_op(op)


def lower_op(op: Operation) -> None:
    try:
        if op.dialect_name() == "tosa":
            verify_boolean_result(op)  # Upstream op classes do not verify this.
        _apply_lowering(op)
    except (InputError, VerifyException) as error:
        raise InputError(f"{describe_op(op)}: {error}") from None


def _apply_lowering(op: Operation) -> None:
    previous, block = op.prev_op, op.parent
    if block is None:  # A tosa.const_shape that was erased with its last user.
        return
    with ImplicitBuilder(Builder(InsertPoint.before(op))):
        values = LOWERINGS[op.name](op, *op.operands)
        if values is None:
            _erase_if_unused(op)
            return
        values = [values] if isinstance(values, SSAValue) else values
        results = [
            _cast_to_declared_type(old, new) for old, new in zip(op.results, values, strict=True)
        ]
    new_ops = list(_walk_op_range(previous.next_op if previous else block.first_op, op))
    for new in new_ops:
        if isinstance(new.location, UnknownLoc):
            new.location = op.location
    producers = [value.op for value in op.operands if isinstance(value, OpResult)]
    for old, new in zip(op.results, results):
        new.name_hint = new.name_hint or old.name_hint
        old.replace_all_uses_with(new)
    Rewriter.erase_op(op)
    for candidate in (*reversed(new_ops), *producers):
        _erase_if_unused(candidate)


def _walk_op_range(first: Operation | None, end: Operation) -> Iterator[Operation]:
    while first is not None and first is not end:
        yield from first.walk()
        first = first.next_op


def _erase_if_unused(op: Operation) -> None:
    if op.name in _ERASABLE_OP_NAMES and op.parent is not None and not op.results[0].uses:
        Rewriter.erase_op(op)


def _cast_to_declared_type(declared: SSAValue, value: SSAValue) -> SSAValue:
    """Cast `value` to the type of `declared`. A lowering may infer different dynamic dimensions."""
    if value.type == declared.type:
        return value
    if not isinstance(declared.type, TensorType) or not _are_types_compatible(declared, value):
        raise InputError(f"the result is {value.type}, but is declared as {declared.type}")
    return tensor.CastOp(value, declared.type).dest


def _are_types_compatible(a: SSAValue, b: SSAValue) -> bool:
    first, second = get_static_shape(a.type), get_static_shape(b.type)
    same_element_and_rank = get_scalar_type(a) == get_scalar_type(b) and len(first) == len(second)
    return same_element_and_rank and all(m == n or None in (m, n) for m, n in zip(first, second))


@dataclass(frozen=True)
class LowerToLinalgPass(ModulePass):
    """Lowers TOSA, softmax, attention and computed tensors to linalg's structured ops."""

    name = "shard-lower-to-linalg"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        lower_to_linalg(op)
