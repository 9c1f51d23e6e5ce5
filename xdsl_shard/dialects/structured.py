"""Helpers that build and inspect structured linalg ops and tensor reshapes."""

import math
from collections.abc import Callable, Collection, Sequence

from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    AffineMapAttr,
    ArrayAttr,
    IndexType,
    IntegerAttr,
    TensorType,
    i64,
)
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import AffineMap

from xdsl_shard.dialects.element_types import get_static_shape
from xdsl_shard.dialects.patches.linalg.base import (
    build_iterator_types,
    infer_loop_sizes,
    infer_result_types,
)
from xdsl_shard.dialects.patches.linalg.bodies import build_body

_Reassociation = Sequence[Sequence[int]]


def build_generic(
    inputs: Sequence[SSAValue],
    outputs: Sequence[SSAValue],
    maps: Sequence[AffineMap],
    reduction_loops: Collection[int],
    body: Callable[..., Sequence[SSAValue]],
) -> GenericOp:
    """
    Return a new `linalg.generic`.

    `body` is called with the block arguments under an `ImplicitBuilder`, and returns the values to
    yield.
    """
    return GenericOp(
        inputs,
        outputs,
        build_body([*inputs, *outputs], body),
        [AffineMapAttr(indexing_map) for indexing_map in maps],
        build_iterator_types(maps[0].num_dims, reduction_loops).data,
        infer_result_types(outputs),
    )


def generalize_op(op: LinalgStructuredOperation) -> GenericOp:
    """Return a new `linalg.generic` that is equivalent to `op` and has the same operands."""
    generic = GenericOp(
        op.inputs,
        op.outputs,
        op.body.clone(),
        op.get_indexing_maps(),
        op.get_iterator_types().data,
        op.result_types,
    )
    generic.attributes.update(op.attributes)
    generic.location = op.location
    return generic


def compute_loop_sizes(
    op: LinalgStructuredOperation, operand_shapes: Sequence[Sequence[int | None]]
) -> tuple[int | None, ...]:
    """Return each loop's size, or None if dynamic. Raise `VerifyException` if shapes conflict."""
    maps = [attribute.data for attribute in op.get_indexing_maps()]
    shapes = [[DYNAMIC_INDEX if n is None else n for n in shape] for shape in operand_shapes]
    return tuple(None if n == DYNAMIC_INDEX else n for n in infer_loop_sizes(maps, shapes))


def build_reassociation(groups: _Reassociation) -> ArrayAttr[ArrayAttr[IntegerAttr]]:
    return ArrayAttr(ArrayAttr(IntegerAttr(dim, i64) for dim in group) for group in groups)


def can_reshape(source: Sequence[int | None], target: Sequence[int | None]) -> bool:
    """
    Return True if the shapes `source` and `target` determine the reshape.

    Both must be static, or have one dynamic size each. That size cannot be inferred if `target`
    contains a 0.
    """
    dynamic_counts = source.count(None), target.count(None)
    return dynamic_counts == (0, 0) or (dynamic_counts == (1, 1) and 0 not in target)


def build_reshape_ops(value: SSAValue, shape: Sequence[int | None]) -> list[Operation]:
    """
    Return new ops that reshape `value` to `shape`, or `[]` if it already has that shape.

    The last op produces the result. Dimensions are collapsed only where necessary: 2x3x4x5 becomes
    6x10x2 via 6x20. The shapes must satisfy `can_reshape`.
    """
    value = SSAValue.get(value, type=TensorType)
    source, element = value.type.get_shape(), value.type.element_type
    target = tuple(DYNAMIC_INDEX if n is None else n for n in shape)
    if source == target:
        return []
    if not can_reshape(get_static_shape(value.type), shape):
        raise ValueError(f"cannot reshape {value.type} to {list(shape)}")
    if 0 in target:  # With no elements, size products do not determine a reassociation.
        return [tensor.EmptyOp((), TensorType(element, target))]
    source_groups, target_groups = _match_dim_groups(source, target)
    collapsed_shape = tuple(
        _multiply_sizes([source[dim] for dim in group]) for group in source_groups
    )
    ops: list[Operation] = []
    if collapsed_shape != source:
        ops.append(
            tensor.CollapseShapeOp.create(
                operands=[value],
                result_types=[TensorType(element, collapsed_shape)],
                properties={"reassociation": build_reassociation(source_groups)},
            )
        )
    if collapsed_shape != target:
        ops += _build_expand_ops(
            ops[0].results[0] if ops else value, target_groups, TensorType(element, target)
        )
    return ops


def _build_expand_ops(
    value: SSAValue, groups: _Reassociation, result_type: TensorType
) -> list[Operation]:
    shape = result_type.get_shape()
    ops: list[Operation] = []
    sizes: list[SSAValue] = []
    for dim, group in enumerate(groups):
        if DYNAMIC_INDEX in (factors := [shape[d] for d in group]):
            ops.append(index := arith.ConstantOp(IntegerAttr(dim, IndexType())))
            ops.append(source_size := tensor.DimOp(value, index))
            if (static_product := _multiply_static_sizes(factors)) != 1:
                ops.append(divisor := arith.ConstantOp(IntegerAttr(static_product, IndexType())))
                ops.append(arith.DivSIOp(source_size, divisor))
            sizes.append(ops[-1].results[0])
    return [
        *ops,
        tensor.ExpandShapeOp(value, sizes, build_reassociation(groups), shape, result_type),
    ]


def _multiply_static_sizes(sizes: Sequence[int]) -> int:
    return math.prod(n for n in sizes if n != DYNAMIC_INDEX)


def _multiply_sizes(sizes: Sequence[int]) -> int:
    return DYNAMIC_INDEX if DYNAMIC_INDEX in sizes else math.prod(sizes)


def _match_dim_groups(
    source: Sequence[int], target: Sequence[int]
) -> tuple[_Reassociation, _Reassociation]:
    """
    Partition both shapes into the most groups such that paired groups have equal element counts.
    """
    if _multiply_sizes(source) != _multiply_sizes(target):
        raise ValueError(f"cannot reshape {list(source)} to {list(target)}")
    if not source or not target:
        return [], []

    def compute_boundary_keys(shape: Sequence[int]) -> list[int]:
        """
        Return a key for each boundary between adjacent dimensions.

        The key is the product of the sizes before the boundary or, if one of those is dynamic, the
        negated product of the sizes after it.
        """
        return [
            -math.prod(shape[boundary:])
            if DYNAMIC_INDEX in shape[:boundary]
            else math.prod(shape[:boundary])
            for boundary in range(1, len(shape))
        ]

    source_boundaries, target_boundaries = [0], [0]
    target_keys = compute_boundary_keys(target)
    for boundary, key in enumerate(compute_boundary_keys(source), 1):
        if key in target_keys[target_boundaries[-1] :]:
            source_boundaries.append(boundary)
            target_boundaries.append(target_keys.index(key, target_boundaries[-1]) + 1)

    def build_groups(boundaries: list[int], rank: int) -> _Reassociation:
        return [range(start, end) for start, end in zip(boundaries, [*boundaries[1:], rank])]

    return build_groups(source_boundaries, len(source)), build_groups(
        target_boundaries, len(target)
    )
