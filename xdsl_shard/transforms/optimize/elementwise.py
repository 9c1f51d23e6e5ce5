"""Conversion of elementwise `arith` and `math` ops on tensors to `linalg.generic`."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import IndexType, IntegerAttr, ModuleOp, TensorType
from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import AffineMap
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from xdsl_shard.analysis.blocks import walk_control_flow_blocks
from xdsl_shard.dialects.element_types import get_static_shape
from xdsl_shard.dialects.op_traits import Elementwise
from xdsl_shard.dialects.structured import build_generic


def _is_elementwise(op: Operation) -> bool:
    return (
        bool(op.results)
        and isinstance(op.results[0].type, TensorType)
        and Elementwise.applies_to(op)
        and any(isinstance(value.type, TensorType) for value in op.operands)
    )


def _convert_to_generic(op: Operation) -> None:
    tensors = list(dict.fromkeys(v for v in op.operands if isinstance(v.type, TensorType)))
    types = [t for t in op.result_types if isinstance(t, TensorType)]
    shape = get_static_shape(types[0])
    new_ops: list[Operation] = []
    sizes: list[SSAValue] = []
    for dimension, size in enumerate(shape):
        if size is None:
            new_ops.append(index := arith.ConstantOp(IntegerAttr(dimension, IndexType())))
            new_ops.append(dim := tensor.DimOp(tensors[0], index))
            sizes.append(dim.result)
    empties = [tensor.EmptyOp(sizes, result_type) for result_type in types]

    def build_body(*arguments: SSAValue) -> tuple[SSAValue, ...]:
        elements = dict(zip(tensors, arguments))
        return op.create(
            operands=[elements.get(value, value) for value in op.operands],
            result_types=[result_type.element_type for result_type in types],
            properties=dict(op.properties),
            location=op.location,
        ).results

    maps = [AffineMap.identity(len(shape))] * (len(tensors) + len(types))
    generic = build_generic(tensors, [empty.tensor for empty in empties], maps, (), build_body)
    new_ops += [*empties, generic]
    for new in new_ops:
        new.location = op.location
    Rewriter.insert_op(new_ops, InsertPoint.before(op))
    Rewriter.replace_op(op, [], generic.results)


@dataclass(frozen=True)
class ElementwiseToLinalgPass(ModulePass):
    """Converts elementwise ops on tensors to `linalg.generic`, for fusion and code generation."""

    name = "shard-elementwise-to-linalg"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for block in walk_control_flow_blocks(op):
            for inner in block.ops:
                if _is_elementwise(inner):
                    _convert_to_generic(inner)
