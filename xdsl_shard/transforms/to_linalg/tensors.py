"""Tensor-level helpers for lowerings. They emit ops into the implicit builder."""

from collections.abc import Callable, Collection, Sequence
from typing import cast

from xdsl.builder import ImplicitBuilder
from xdsl.dialects import tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    DenseArrayBase,
    IntegerAttr,
    IntegerType,
    TensorType,
)
from xdsl.dialects.linalg.ops import FillOp, IndexOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineExpr, AffineMap

from xdsl_shard.dialects.element_types import get_element_type, get_static_shape
from xdsl_shard.dialects.index_builder import INDEX, IndexBuilder
from xdsl_shard.dialects.structured import build_generic
from xdsl_shard.errors import InputError
from xdsl_shard.layout.integers import Integer, are_static, make_symbol
from xdsl_shard.transforms.to_linalg.scalars import Scalar, emit_constant, get_splat_value, is_float

type Lowering = Callable[..., SSAValue | Sequence[SSAValue] | None]
"""Takes an op and its operands. Returns the new results, or None to keep the op."""

type IndexedOperand = tuple[SSAValue, Sequence[AffineExpr]]
"""An operand of a structured op, and its index along each dimension."""

type BodyBuilder = Callable[..., Scalar | tuple[Scalar, ...]]

ZERO_INDEX = AffineExpr.constant(0)


def get_integer_property(op: Operation, key: str) -> int:
    return cast(IntegerAttr, op.properties[key]).value.data


def get_integer_array_property(op: Operation, key: str) -> tuple[int, ...]:
    return cast(DenseArrayBase[IntegerType], op.properties[key]).get_values()


def get_string_property(op: Operation, key: str) -> str | None:
    return getattr(op.properties.get(key), "data", None)


def should_ignore_nan(op: Operation) -> bool:
    return get_string_property(op, "nan_mode") == "IGNORE" and is_float(
        get_scalar_type(op.operands[0])
    )


def get_shape_values(shape: SSAValue, count: int) -> tuple[int, ...]:
    """Return the `count` entries of a constant `!tosa.shape`."""
    owner = shape.owner
    if not isinstance(owner, Operation) or owner.name != "tosa.const_shape":
        raise InputError("shape operands must come from tosa.const_shape")
    values = get_integer_array_property(owner, "values")
    if len(values) != count:
        raise InputError(f"expected a shape operand with {count} entries, not {len(values)}")
    return values


def get_scalar_type(value: SSAValue) -> Attribute:
    """Return the element type of `value`."""
    return get_element_type(value.type)


def get_loop_dims(count: int) -> list[AffineExpr]:
    return [AffineExpr.dimension(index) for index in range(count)]


def emit_loop_index(dim: int) -> Scalar:
    return Scalar.from_op(IndexOp(dim))


def emit_index_scalar(size: Integer) -> Scalar:
    return Scalar(IndexBuilder(lambda _: None).emit_index(size))


def emit_sizes(value: SSAValue) -> list[Integer]:
    """Return the shape of `value`, emitting a `tensor.dim` for each dynamic dimension."""
    return [
        make_symbol(tensor.DimOp(value, emit_constant(axis, INDEX).value).result)
        if size is None
        else size
        for axis, size in enumerate(get_static_shape(value.type))
    ]


def unify_sizes(*candidates: Integer) -> Integer:
    """Return the size that all `candidates` must equal, preferring a static one."""
    static_sizes = sorted({size for size in candidates if are_static(size)})
    if len(static_sizes) > 1:
        raise InputError(f"sizes {static_sizes[0]} and {static_sizes[1]} must be equal")
    return static_sizes[0] if static_sizes else candidates[0]


def emit_mixed_operands(values: Sequence[Integer]) -> list[SSAValue | int]:
    return [n if are_static(n) else emit_index_scalar(n).value for n in values]


def build_tensor_type(shape: Sequence[Integer], scalar_type: Attribute) -> TensorType:
    if any(are_static(n) and n < 0 for n in shape):
        raise InputError("the result would have a negative size")
    return TensorType(scalar_type, [n if are_static(n) else DYNAMIC_INDEX for n in shape])


def emit_empty(shape: Sequence[Integer], scalar_type: Attribute) -> SSAValue:
    dynamic = [emit_index_scalar(n).value for n in shape if not are_static(n)]
    return tensor.EmptyOp(dynamic, build_tensor_type(shape, scalar_type)).tensor


def emit_fill(shape: Sequence[Integer], scalar: Scalar) -> SSAValue:
    output = emit_empty(shape, scalar.type)
    return FillOp([scalar.value], [output], [output.type]).results[0]


def emit_extract(source: SSAValue, *indices: Scalar) -> Scalar:
    values = [index.to(INDEX).value for index in indices]
    return Scalar.from_op(tensor.ExtractOp(source, values, get_scalar_type(source)))


def extract_single_element(source: SSAValue) -> Scalar:
    if (number := get_splat_value(source)) is not None:
        return emit_constant(number, get_scalar_type(source))
    return emit_extract(source, *[emit_constant(0, INDEX)] * len(get_static_shape(source.type)))


def emit_pad(source: SSAValue, low: Sequence[int], high: Sequence[int], fill: Scalar) -> SSAValue:
    if min((*low, *high)) < 0:
        raise InputError(f"padding must not be negative, but low={low} and high={high}")
    if not any((*low, *high)):
        return source
    shape = [n + a + b for n, a, b in zip(emit_sizes(source), low, high)]
    block = Block(arg_types=[INDEX] * len(shape))
    with ImplicitBuilder(block):
        tensor.YieldOp(fill.value)
    result_type = build_tensor_type(shape, get_scalar_type(source))
    return tensor.PadOp(source, [], [], Region(block), low, high, result_type).result


def emit_generic(
    loop_count: int,
    inputs: Sequence[IndexedOperand],
    outputs: Sequence[IndexedOperand],
    body: BodyBuilder,
    reductions: Collection[int] = (),
) -> Sequence[SSAValue]:
    """Emit a `linalg.generic` with `loop_count` loops. `body` receives one element per operand."""

    def build_body(*arguments: SSAValue) -> list[SSAValue]:
        results = body(*map(Scalar, arguments))
        return [r.value for r in (results if isinstance(results, tuple) else (results,))]

    maps = [AffineMap(loop_count, 0, tuple(indices)) for _, indices in (*inputs, *outputs)]
    operands = ([value for value, _ in accesses] for accesses in (inputs, outputs))
    return build_generic(next(operands), next(operands), maps, reductions, build_body).results


def emit_map(
    output: SSAValue, body: BodyBuilder, inputs: Sequence[IndexedOperand] = ()
) -> SSAValue:
    """Overwrite `output` using one loop per dimension. `body` receives one element per input."""
    rank = len(get_static_shape(output.type))
    return emit_generic(rank, inputs, [(output, get_loop_dims(rank))], lambda *xs: body(*xs[:-1]))[
        0
    ]


def emit_elementwise(
    operands: Sequence[SSAValue],
    result_type: Attribute,
    body: BodyBuilder,
    output: SSAValue | None = None,
) -> SSAValue:
    """
    Emit an elementwise op with NumPy broadcasting, except that dynamic dimensions never broadcast.
    A splat constant operand becomes a scalar in the body.
    """
    shapes = [emit_sizes(operand) for operand in operands]
    rank = max(map(len, shapes))
    columns = zip(*([1] * (rank - len(shape)) + shape for shape in shapes))
    shape = [unify_sizes(*([n for n in column if n != 1] or [1])) for column in columns]
    splat_values = [get_splat_value(operand) for operand in operands]

    def get_broadcast_indices(operand_shape: Sequence[Integer]) -> list[AffineExpr]:
        aligned = zip(
            operand_shape,
            shape[rank - len(operand_shape) :],
            get_loop_dims(rank)[rank - len(operand_shape) :],
        )
        return [ZERO_INDEX if n == 1 != total else loop for n, total, loop in aligned]

    def build_body(*arguments: Scalar) -> Scalar | tuple[Scalar, ...]:
        remaining = iter(arguments)
        pairs = zip(operands, splat_values)
        return body(
            *(
                next(remaining) if n is None else emit_constant(n, get_scalar_type(x))
                for x, n in pairs
            )
        )

    inputs = [
        (x, get_broadcast_indices(operand_shape))
        for x, operand_shape, n in zip(operands, shapes, splat_values)
        if n is None
    ]
    return emit_map(output or emit_empty(shape, result_type), build_body, inputs)


def convert_elements(source: SSAValue, result_type: Attribute) -> SSAValue:
    if get_scalar_type(source) == result_type:
        return source
    return emit_elementwise([source], result_type, lambda x: x.to(result_type))


def get_zero_point(source: SSAValue) -> Scalar | None:
    """Return the zero point in `source`, or None if it is 0, as TOSA requires for floats."""
    if is_float(get_scalar_type(source)) or get_splat_value(source) == 0:
        return None
    return extract_single_element(source)


def subtract_zero_point(x: Scalar, zero_point: Scalar | None, result_type: Attribute) -> Scalar:
    """Return the quantised `x` minus `zero_point`, computed in the wider `result_type`."""
    return (
        x.to(result_type) if zero_point is None else x.to(result_type) - zero_point.to(result_type)
    )
