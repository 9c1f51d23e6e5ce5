"""Lowering of the ops that contain a region or an affine map."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import cast

from xdsl.dialects import scf
from xdsl.dialects.builtin import AffineMapAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineBinaryOpKind,
    AffineConstantExpr,
    AffineDimExpr,
    AffineExpr,
    AffineSymExpr,
)
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.traits import is_side_effect_free

from xdsl_shard.dialects.element_types import get_static_shape
from xdsl_shard.dialects.index_builder import get_mixed_integers, to_integer
from xdsl_shard.layout.integers import Integer, maximum, minimum
from xdsl_shard.transforms.to_linalg.data_movement import emit_insert_slice
from xdsl_shard.transforms.to_linalg.scalars import Scalar
from xdsl_shard.transforms.to_linalg.tensors import (
    Lowering,
    emit_empty,
    emit_index_scalar,
    emit_loop_index,
    emit_map,
    emit_sizes,
    extract_single_element,
    get_integer_array_property,
    get_scalar_type,
)

_AFFINE_OPERATORS: dict[AffineBinaryOpKind, Callable[[Integer, Integer], Integer]] = {
    AffineBinaryOpKind.Add: lambda a, b: a + b,
    AffineBinaryOpKind.Mul: lambda a, b: a * b,
    AffineBinaryOpKind.FloorDiv: lambda a, b: a // b,
    AffineBinaryOpKind.CeilDiv: lambda a, b: (a + b - 1) // b,
    AffineBinaryOpKind.Mod: lambda a, b: a - a // b * b,  # Not negative, unlike `arith.remsi`.
}


def _lower_affine(
    combine: Callable[[Integer, Integer], Integer], op: Operation, *operands: SSAValue
):
    affine_map = cast(AffineMapAttr, op.properties["map"]).data

    def evaluate(expression: AffineExpr) -> Integer:
        match expression:
            case AffineBinaryOpExpr(kind, left, right):
                return _AFFINE_OPERATORS[kind](evaluate(left), evaluate(right))
            case AffineDimExpr(position):
                return to_integer(operands[position])
            case AffineSymExpr(position):
                return to_integer(operands[affine_map.num_dims + position])
            case _:
                return cast(AffineConstantExpr, expression).value

    return emit_index_scalar(reduce(combine, map(evaluate, affine_map.results))).value


def _emit_generated_tensor(op: Operation, shape: Sequence[Integer]) -> SSAValue:
    """Emit a tensor of `shape` whose elements the region of `op` computes from their indices."""
    source = op.regions[0].block

    def build_body() -> Scalar:
        indices = [emit_loop_index(axis).value for axis in range(len(shape))]
        for argument, index in zip(source.args, indices):
            argument.replace_all_uses_with(index)
        return Scalar(cast(Operation, source.last_op).operands[0])

    result = emit_map(emit_empty(shape, get_scalar_type(op.results[0])), build_body)
    target = cast(Operation, result.owner).regions[0].block
    _splice_ops(source, cast(Operation, target.last_op))
    return result


def _splice_ops(source: Block, before: Operation) -> None:
    """Move all ops of `source` except its terminator in front of `before`."""
    for inner in list(source.ops)[:-1]:
        inner.detach()
        Rewriter.insert_op(inner, InsertPoint.before(before))


def _lower_generate(op: Operation, *extents: SSAValue) -> SSAValue:
    dynamic = map(to_integer, extents)
    shape = get_static_shape(op.results[0].type)
    return _emit_generated_tensor(op, [next(dynamic) if n is None else n for n in shape])


def _lower_pad(op: Operation, source: SSAValue, *dynamic: SSAValue) -> SSAValue | None:
    """Lower a `tensor.pad`, unless its padding value can be hoisted out of its region."""
    block = op.regions[0].block
    is_uniform = not any(argument.uses for argument in block.args)
    if is_uniform and all(map(is_side_effect_free, list(block.ops)[:-1])):
        _splice_ops(block, op)
        return None
    amounts = get_mixed_integers(
        get_integer_array_property(op, "static_low")
        + get_integer_array_property(op, "static_high"),
        dynamic,
    )
    low, high = amounts[: len(block.args)], amounts[len(block.args) :]
    background = _emit_generated_tensor(
        op, [n + a + b for n, a, b in zip(emit_sizes(source), low, high)]
    )
    return emit_insert_slice(source, background, low, [1] * len(low))


def _lower_cond_if(op: Operation, condition: SSAValue, *inputs: SSAValue) -> Sequence[SSAValue]:
    for region in op.regions:
        for argument, value in zip(region.block.args, inputs, strict=True):
            argument.replace_all_uses_with(value)
            region.block.erase_arg(argument)
    then_region, else_region = map(Rewriter.move_region_contents_to_new_regions, op.regions)
    return scf.IfOp(
        extract_single_element(condition).value, op.result_types, then_region, else_region
    ).results


LOWERINGS: dict[str, Lowering] = {
    "affine.apply": partial(_lower_affine, minimum),
    "affine.max": partial(_lower_affine, maximum),
    "affine.min": partial(_lower_affine, minimum),
    "tensor.generate": _lower_generate,
    "tensor.pad": _lower_pad,
    "tosa.cond_if": _lower_cond_if,
    "tosa.yield": lambda op, *values: scf.YieldOp(*values).results,
}
