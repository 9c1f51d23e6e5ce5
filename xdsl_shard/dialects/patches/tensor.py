"""Patches to `tensor`: missing ops, MLIR's shape verifiers, and folds of constants and sizes."""

import math
from collections.abc import Sequence

from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    AnyFloat,
    DenseIntOrFPElementsAttr,
    FloatAttr,
    IndexType,
    IntegerAttr,
    IntegerType,
    TensorType,
    UnrankedTensorType,
)
from xdsl.dialects.utils import verify_dynamic_index_list
from xdsl.dialects.utils.reshape_ops_utils import ArrayOfIntArrayAttr, verify_reshape_like_types
from xdsl.ir import Attribute, Operation, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.traits import NoMemoryEffect, Pure, RecursiveMemoryEffect
from xdsl.utils.exceptions import VerifyException

from xdsl_shard.dialects.patches._patching import (
    add_canonicalization_pattern,
    extend_dialect,
    override_verifier,
)
from xdsl_shard.dialects.patches._types import get_element_type
from xdsl_shard.dialects.patches.arith import get_constant_integer

tensor.YieldOp.traits.add_trait(NoMemoryEffect())


@irdl_op_definition
class GenerateOp(IRDLOperation):
    """A tensor whose body computes each element from its indices."""

    name = "tensor.generate"

    dynamic_extents = var_operand_def(IndexType)
    result = result_def(TensorType)
    body = region_def("single_block")

    traits = traits_def(RecursiveMemoryEffect())

    assembly_format = "$dynamic_extents $body attr-dict `:` type($result)"

    def __init__(self, dynamic_extents: Sequence[SSAValue], body: Region, result_type: TensorType):
        super().__init__(operands=[dynamic_extents], result_types=[result_type], regions=[body])

    def verify_(self) -> None:
        _verify_dynamic_sizes(self)
        _verify_element_body(self.body, self.result)


@irdl_op_definition
class RankOp(IRDLOperation):
    name = "tensor.rank"

    tensor = operand_def(TensorType | UnrankedTensorType)
    result = result_def(IndexType)

    traits = traits_def(Pure())

    assembly_format = "$tensor attr-dict `:` type($tensor)"


@irdl_op_definition
class BitcastOp(IRDLOperation):
    name = "tensor.bitcast"

    source = operand_def(TensorType[IntegerType | AnyFloat])
    dest = result_def(TensorType[IntegerType | AnyFloat])

    traits = traits_def(Pure())

    assembly_format = "$source attr-dict `:` type($source) `to` type($dest)"

    def verify_(self) -> None:
        source = SSAValue.get(self.source, type=TensorType[IntegerType | AnyFloat]).type
        if source.element_type.bitwidth != self.dest.type.element_type.bitwidth:
            raise VerifyException(f"{source} and {self.dest.type} have different element widths")
        _verify_shape(self.dest, source.get_shape())


def _get_shape(value: SSAValue) -> tuple[int, ...]:
    assert isinstance(value.type, TensorType)
    return value.type.get_shape()


def _format_shape(shape: Sequence[int]) -> str:
    return "x".join("?" if n == DYNAMIC_INDEX else str(n) for n in shape) or "scalar"


def _verify_shape(value: SSAValue, expected: Sequence[int]) -> None:
    shape = _get_shape(value)
    if len(shape) != len(expected) or any(
        a != b and DYNAMIC_INDEX not in (a, b) for a, b in zip(shape, expected)
    ):
        raise VerifyException(
            f"expected the shape {_format_shape(expected)}, but found {value.type}"
        )


def _verify_same_element_type(op: Operation) -> None:
    source, result = op.operands[0].type, op.results[0].type
    if get_element_type(source) != get_element_type(result):
        raise VerifyException(f"expected {source} and {result} to have the same element type")


def _verify_dynamic_sizes(op: Operation) -> None:
    if len(op.operands) != (count := _get_shape(op.results[0]).count(DYNAMIC_INDEX)):
        raise VerifyException(
            f"incorrect number of dynamic sizes, has {len(op.operands)}, expected {count}"
        )


def _verify_element_body(body: Region, result: SSAValue) -> None:
    if list(body.block.arg_types) != [IndexType()] * len(_get_shape(result)):
        raise VerifyException("expected the body to take one index for each dimension")
    element, terminator = get_element_type(result.type), body.block.last_op
    if not isinstance(terminator, tensor.YieldOp) or list(terminator.operand_types) != [element]:
        raise VerifyException(f"expected the body to yield one {element}")


override_verifier(tensor.EmptyOp)(_verify_dynamic_sizes)


def _verify_reassociation(collapsed: SSAValue, expanded: SSAValue, groups: ArrayOfIntArrayAttr):
    assert isinstance(collapsed.type, TensorType) and isinstance(expanded.type, TensorType)
    verify_reshape_like_types(collapsed.type, expanded.type, groups)
    if not _get_shape(collapsed) and any(n != 1 for n in _get_shape(expanded)):
        raise VerifyException(f"expected every size of {expanded.type} to be 1")


@override_verifier(tensor.CollapseShapeOp)
def _verify_collapse_shape(op: tensor.CollapseShapeOp) -> None:
    _verify_same_element_type(op)
    _verify_reassociation(op.result, op.src, op.reassociation)


@override_verifier(tensor.ExpandShapeOp)
def _verify_expand_shape(op: tensor.ExpandShapeOp) -> None:
    _verify_same_element_type(op)
    sizes = op.static_output_shape.get_values()
    verify_dynamic_index_list(sizes, op.dynamic_output_shape, DYNAMIC_INDEX, " in output_shape")
    _verify_shape(op.result, sizes)
    _verify_reassociation(op.src, op.result, op.reassociation)


@override_verifier(tensor.PadOp)
def _verify_pad(op: tensor.PadOp) -> None:
    _verify_same_element_type(op)
    low = op.static_low.get_values()
    source = _get_shape(op.source)
    high = op.static_high.get_values()
    if not len(low) == len(source) == len(high):
        raise VerifyException(f"expected {len(source)} low and high pad sizes")
    verify_dynamic_index_list(low, op.low, DYNAMIC_INDEX, " in the low padding")
    verify_dynamic_index_list(high, op.high, DYNAMIC_INDEX, " in the high padding")
    extents_by_dim = zip(low, source, high)
    _verify_shape(
        op.result,
        [DYNAMIC_INDEX if DYNAMIC_INDEX in extents else sum(extents) for extents in extents_by_dim],
    )
    _verify_element_body(op.region, op.result)


def _verify_slice(
    op: tensor.ExtractSliceOp | tensor.InsertSliceOp, full_tensor: SSAValue, slice_tensor: SSAValue
) -> None:
    _verify_same_element_type(op)
    lists = [op.static_offsets, op.static_sizes, op.static_strides]
    offsets, sizes, strides = (values.get_values() for values in lists)
    for role, static, dynamic in (
        ("offset", offsets, op.offsets),
        ("size", sizes, op.sizes),
        ("stride", strides, op.strides),
    ):
        verify_dynamic_index_list(static, dynamic, DYNAMIC_INDEX, f" in the {role} arguments")
        if len(static) != len(_get_shape(full_tensor)):
            raise VerifyException(
                f"expected {len(_get_shape(full_tensor))} {role} values, got {len(static)}"
            )
    if find_dropped_dims(sizes, _get_shape(slice_tensor)) is None:
        raise VerifyException(
            f"expected {slice_tensor.type} to have the shape {_format_shape(sizes)} "
            "or a rank-reduced version"
        )
    for dim, dim_values in enumerate(zip(offsets, sizes, strides, _get_shape(full_tensor))):
        offset, size, stride, extent = dim_values
        last_index = offset + (size - 1) * stride
        if (
            DYNAMIC_INDEX not in dim_values
            and size
            and not (0 <= offset < extent > last_index >= 0)
        ):
            raise VerifyException(f"slice along dimension {dim} runs out-of-bounds of {extent}")


def find_dropped_dims(sizes: Sequence[int], shape: Sequence[int]) -> list[int] | None:
    """
    Return the unit dimensions of `sizes` that a rank-reducing slice omits from `shape`.

    Return None if `shape` is not a rank-reduced version of `sizes`.
    """
    dropped: list[int] = []
    for dim, size in enumerate(sizes):
        reduced_dim = dim - len(dropped)
        if reduced_dim == len(shape) or shape[reduced_dim] != size:
            if size != 1:
                return None
            dropped.append(dim)
    return dropped if len(sizes) - len(dropped) == len(shape) else None


override_verifier(tensor.ExtractSliceOp)(lambda op: _verify_slice(op, op.source, op.result))
override_verifier(tensor.InsertSliceOp)(lambda op: _verify_slice(op, op.dest, op.source))


def _verify_count(role: str, values: Sequence[SSAValue], expected: int) -> None:
    if len(values) != expected:
        raise VerifyException(f"expected {expected} {role}, but found {len(values)}")


override_verifier(tensor.FromElementsOp)(
    lambda op: _verify_count("elements", op.elements, math.prod(_get_shape(op.result)))
)


def _get_element_attribute(values: DenseIntOrFPElementsAttr, linear_index: int) -> Attribute | None:
    type = values.get_element_type()
    data = values.data.data[linear_index * type.compile_time_size :][: type.compile_time_size]
    if isinstance(type, IntegerType | IndexType):
        return IntegerAttr(type.unpack(data, 1)[0], type)
    return FloatAttr(type.unpack(data, 1)[0], type) if isinstance(type, AnyFloat) else None


class FoldExtract(RewritePattern):
    """Fold `tensor.extract` at constant indices from a constant or `tensor.from_elements`."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tensor.ExtractOp, rewriter: PatternRewriter) -> None:
        linear_index = 0
        for index, size in zip(map(get_constant_integer, op.indices), _get_shape(op.tensor)):
            if index is None or not 0 <= index < size:
                return
            linear_index = linear_index * size + index
        match op.tensor.owner:
            case tensor.FromElementsOp(elements=elements):
                rewriter.replace(op, (), [elements[linear_index]])
            case arith.ConstantOp(value=DenseIntOrFPElementsAttr() as values):
                element = _get_element_attribute(values, linear_index)
                if isinstance(element, FloatAttr) or (
                    isinstance(element, IntegerAttr) and _is_signless(element.type)
                ):
                    rewriter.replace(op, arith.ConstantOp(element))
            case _:
                pass


def _is_signless(type: Attribute) -> bool:
    return not isinstance(type, IntegerType) or type == IntegerType(type.bitwidth)


class FoldStaticDim(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tensor.DimOp, rewriter: PatternRewriter) -> None:
        dim = get_constant_integer(op.index)
        if dim is None or not isinstance(op.source.type, TensorType):
            return
        if 0 <= dim < len(shape := _get_shape(op.source)) and shape[dim] != DYNAMIC_INDEX:
            rewriter.replace(op, arith.ConstantOp(IntegerAttr(shape[dim], IndexType())))


add_canonicalization_pattern(FoldExtract(), tensor.ExtractOp)
add_canonicalization_pattern(FoldStaticDim(), tensor.DimOp)

DIALECT = extend_dialect(tensor.Tensor, [BitcastOp, GenerateOp, RankOp])
