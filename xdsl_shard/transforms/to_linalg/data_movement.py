"""Lowering of data movement ops."""

from collections.abc import Collection, Sequence
from math import prod

from xdsl.builder import ImplicitBuilder
from xdsl.dialects import tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    BoolAttr,
    DenseArrayBase,
    TensorType,
    i64,
)
from xdsl.dialects.utils import split_dynamic_index_list
from xdsl.ir import Block, Operation, Region, SSAValue

from xdsl_shard.dialects import tm_tensor
from xdsl_shard.dialects.element_types import get_static_shape
from xdsl_shard.dialects.structured import build_reassociation, build_reshape_ops, can_reshape
from xdsl_shard.errors import InputError
from xdsl_shard.layout.integers import Integer, are_static
from xdsl_shard.transforms.to_linalg.scalars import Scalar
from xdsl_shard.transforms.to_linalg.tensors import (
    ZERO_INDEX,
    Lowering,
    build_tensor_type,
    emit_empty,
    emit_extract,
    emit_index_scalar,
    emit_loop_index,
    emit_map,
    emit_mixed_operands,
    emit_pad,
    emit_sizes,
    extract_single_element,
    get_integer_array_property,
    get_integer_property,
    get_loop_dims,
    get_scalar_type,
    get_shape_values,
    unify_sizes,
)


def emit_collapse_shape(source: SSAValue, groups: Sequence[Sequence[int]]) -> SSAValue:
    """Collapse each of `groups`, a list of adjacent dimensions, into one dimension."""
    shape = emit_sizes(source)
    if len(groups) == len(shape):
        return source
    collapsed_shape = [prod(shape[axis] for axis in group) for group in groups]
    return tensor.CollapseShapeOp.build(
        operands=[source],
        result_types=[build_tensor_type(collapsed_shape, get_scalar_type(source))],
        properties={"reassociation": build_reassociation(groups)},
    ).result


def emit_reshape(source: SSAValue, shape: Sequence[int | None]) -> SSAValue:
    """Reshape `source` to `shape`, in which one size may be None and is then inferred."""
    if shape.count(None) > 1:
        raise InputError(f"a reshape may have only one dynamic size, but has {shape.count(None)}")
    source_shape = get_static_shape(source.type)
    if source_shape.count(None) > 1:
        first, end = source_shape.index(None), len(source_shape) - source_shape[::-1].index(None)
        before, after = (
            [[i] for i in axes] for axes in (range(first), range(end, len(source_shape)))
        )
        source = emit_collapse_shape(source, [*before, range(first, end), *after])
        source_shape = get_static_shape(source.type)
    resolved_source = _infer_dynamic_size(source_shape, shape)
    resolved_target = _infer_dynamic_size(shape, source_shape)
    counts_differ = None not in resolved_source and _multiply_static_sizes(
        resolved_source
    ) != _multiply_static_sizes(resolved_target)
    if counts_differ or not (
        resolved_source == resolved_target or can_reshape(resolved_source, resolved_target)
    ):
        raise InputError(f"cannot reshape {source.type} to {list(shape)}")
    if resolved_source != source_shape:
        source = tensor.CastOp(
            source, build_tensor_type(resolved_source, get_scalar_type(source))
        ).dest
    ops = build_reshape_ops(source, resolved_target)
    return ops[-1].results[0] if ops else source


def _infer_dynamic_size(
    shape: Sequence[int | None], other: Sequence[int | None]
) -> tuple[int | None, ...]:
    """Infer the dynamic size in `shape` from the element count of `other`, if that is static."""
    if None in other:
        return tuple(shape)
    inferred = _multiply_static_sizes(other) // max(_multiply_static_sizes(shape), 1)
    return tuple(inferred if n is None else n for n in shape)


def _multiply_static_sizes(shape: Sequence[int | None]) -> int:
    return prod(n for n in shape if n is not None)


def emit_insert_slice(
    source: SSAValue, target: SSAValue, offsets: Sequence[Integer], strides: Sequence[int]
) -> SSAValue:
    lists = (offsets, emit_sizes(source), strides)
    static, dynamic = zip(
        *(split_dynamic_index_list(emit_mixed_operands(x), DYNAMIC_INDEX) for x in lists)
    )
    keys = ("static_offsets", "static_sizes", "static_strides")
    return tensor.InsertSliceOp.build(
        operands=[source, target, *dynamic],
        result_types=[target.type],
        properties={key: DenseArrayBase.from_list(i64, x) for key, x in zip(keys, static)},
    ).result


def emit_reverse(source: SSAValue, axes: Collection[int]) -> SSAValue:
    shape = emit_sizes(source)

    def emit_source_index(axis: int) -> Scalar:
        return (
            emit_index_scalar(shape[axis] - 1) - emit_loop_index(axis)
            if axis in axes
            else emit_loop_index(axis)
        )

    output = emit_empty(shape, get_scalar_type(source))
    return emit_map(
        output, lambda: emit_extract(source, *map(emit_source_index, range(len(shape))))
    )


def _lower_reshape(op: Operation, source: SSAValue, shape: SSAValue) -> SSAValue:
    declared = get_static_shape(op.results[0].type)
    requested = get_shape_values(shape, len(declared))
    return emit_reshape(
        source, [declared_size if n < 0 else n for n, declared_size in zip(requested, declared)]
    )


def _lower_tensor_reshape(op: Operation, source: SSAValue, _: SSAValue) -> SSAValue | None:
    shape = get_static_shape(op.results[0].type)
    is_ranked = all(isinstance(value.type, TensorType) for value in (source, *op.results))
    return emit_reshape(source, shape) if is_ranked and can_reshape(shape, shape) else None


def _lower_concat(op: Operation, *operands: SSAValue) -> SSAValue:
    axis = get_integer_property(op, "axis")
    columns = enumerate(zip(*map(emit_sizes, operands)))
    shape = [sum(column) if i == axis else unify_sizes(*column) for i, column in columns]
    return tensor.ConcatOp(
        operands, axis, build_tensor_type(shape, get_scalar_type(operands[0]))
    ).result


def _lower_pad(op: Operation, source: SSAValue, padding: SSAValue, fill: SSAValue) -> SSAValue:
    amounts = get_shape_values(padding, 2 * len(get_static_shape(source.type)))
    return emit_pad(source, amounts[::2], amounts[1::2], extract_single_element(fill))


def _lower_slice(op: Operation, source: SSAValue, start: SSAValue, size: SSAValue) -> SSAValue:
    source_shape = emit_sizes(source)
    offsets = get_shape_values(start, len(source_shape))
    counts = get_shape_values(size, len(source_shape))
    shape = [
        n - offset if count == -1 else count
        for n, offset, count in zip(source_shape, offsets, counts)
    ]
    for n, offset, count in zip(source_shape, offsets, shape):
        if offset < 0 or (are_static(n) and offset + count > n):
            raise InputError(f"the slice at {list(offsets)} is out of bounds for {source.type}")
    result_type = build_tensor_type(shape, get_scalar_type(source))
    return tensor.ExtractSliceOp(
        source, offsets, emit_mixed_operands(shape), [1] * len(shape), result_type
    ).result


def _lower_tile(op: Operation, source: SSAValue, multiples: SSAValue) -> SSAValue:
    """Lower to a broadcast. A repeated dimension of size over 1 uses two loops and is collapsed."""
    source_shape = emit_sizes(source)
    shape, input_indices, groups = [], [], []
    for n, repeats in zip(source_shape, get_shape_values(multiples, len(source_shape))):
        group = [n] if repeats == 1 else [repeats] if n == 1 else [repeats, n]
        groups.append(range(len(shape), len(shape) + len(group)))
        shape += group
        input_indices.append(ZERO_INDEX if n == 1 != repeats else get_loop_dims(len(shape))[-1])
    return emit_collapse_shape(
        emit_map(
            emit_empty(shape, get_scalar_type(source)), lambda x: x, [(source, input_indices)]
        ),
        groups,
    )


def _lower_transpose(op: Operation, source: SSAValue) -> SSAValue:
    shape, permutation = emit_sizes(source), get_integer_array_property(op, "perms")
    input_indices = [
        get_loop_dims(len(shape))[permutation.index(axis)] for axis in range(len(shape))
    ]
    output = emit_empty([shape[axis] for axis in permutation], get_scalar_type(source))
    return emit_map(output, lambda x: x, [(source, input_indices)])


def _lower_gather(op: Operation, values: SSAValue, indices: SSAValue) -> SSAValue:
    (batch, _, channels), (other_batch, count) = emit_sizes(values), emit_sizes(indices)
    output = emit_empty([unify_sizes(batch, other_batch), count, channels], get_scalar_type(values))
    return emit_map(
        output,
        lambda row: emit_extract(values, emit_loop_index(0), row, emit_loop_index(2)),
        [(indices, get_loop_dims(2))],
    )


def _lower_scatter(
    op: Operation, original: SSAValue, indices: SSAValue, updates: SSAValue
) -> SSAValue:
    def emit_coordinate(row: Scalar) -> Scalar:
        return emit_loop_index(0).to(i64).where(emit_loop_index(2).equals(0), row.to(i64))

    pairs = emit_map(
        emit_empty([*emit_sizes(indices), 2], i64), emit_coordinate, [(indices, get_loop_dims(2))]
    )
    block = Block(arg_types=[get_scalar_type(original)] * 2)
    with ImplicitBuilder(block) as (update, _):
        tm_tensor.YieldOp(update)
    return tm_tensor.ScatterOp.build(
        operands=[
            [emit_collapse_shape(value, [[0, 1], [2]]) for value in (updates, pairs)],
            [original],
        ],
        result_types=[[original.type]],
        properties={
            "dimension_map": DenseArrayBase.from_list(i64, [0, 1]),
            "unique_indices": BoolAttr.from_bool(False),
        },
        regions=[Region(block)],
    ).results[0]


LOWERINGS: dict[str, Lowering] = {
    "tensor.reshape": _lower_tensor_reshape,
    "tosa.concat": _lower_concat,
    "tosa.gather": _lower_gather,
    "tosa.identity": lambda op, source: source,
    "tosa.pad": _lower_pad,
    "tosa.reshape": _lower_reshape,
    "tosa.reverse": lambda op, source: emit_reverse(source, [get_integer_property(op, "axis")]),
    "tosa.scatter": _lower_scatter,
    "tosa.slice": _lower_slice,
    "tosa.tile": _lower_tile,
    "tosa.transpose": _lower_transpose,
}
