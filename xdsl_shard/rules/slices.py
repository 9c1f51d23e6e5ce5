"""Rules for ops that slice, concatenate or pad tensors. The loops are the result's dimensions."""

from collections.abc import Sequence
from itertools import accumulate

from xdsl.dialects import tensor
from xdsl.ir import Operation, SSAValue

from xdsl_shard.dialects.element_types import get_static_shape
from xdsl_shard.layout.integers import Integer, are_static, clamp, select_entry
from xdsl_shard.layout.loop_nest import AffineIndex, DimIndexing, LoopNest, TensorAccess
from xdsl_shard.rules.builder import build_tensor_type
from xdsl_shard.rules.generators import get_splat_constant
from xdsl_shard.rules.global_sizes import GlobalSizes
from xdsl_shard.rules.registry import register_rule
from xdsl_shard.rules.rule import LocalOp, Materialization, Rule, get_tensor_uses
from xdsl_shard.rules.runtime_checks import (
    RuntimeCheck,
    build_equal_size_checks,
    build_slice_bounds_checks,
)

_SliceOp = tensor.ExtractSliceOp | tensor.InsertSliceOp
_SliceDims = Sequence[tuple[Integer, Integer, Integer]]
"""The offset, size and stride of each dimension."""


def get_dropped_dims(op: _SliceOp) -> list[int]:
    """Return the unit dimensions that the rank-reducing slice `op` drops."""
    slice_value = op.result if isinstance(op, tensor.ExtractSliceOp) else op.source
    remaining_sizes = list(slice_value.type.get_shape())  # pyright: ignore[reportAttributeAccessIssue]
    dropped: list[int] = []
    for dim, size in enumerate(op.static_sizes.get_values()):
        if remaining_sizes and remaining_sizes[0] == size:
            remaining_sizes.pop(0)
        else:
            dropped.append(dim)
    return dropped


def _get_slice_dims(op: _SliceOp, sizes: GlobalSizes) -> _SliceDims:
    offsets = sizes.resolve_mixed_integers(op.static_offsets, op.offsets)
    strides = sizes.resolve_mixed_integers(op.static_strides, op.strides)
    return list(zip(offsets, sizes.resolve_mixed_integers(op.static_sizes, op.sizes), strides))


def _build_loop_nest(
    op: Operation,
    sizes: GlobalSizes,
    loop_sizes: Sequence[Integer],
    operands: Sequence[TensorAccess],
    pinned: Sequence[int] = (),
) -> LoopNest:
    result = sizes.build_result_access(op.results[0], range(len(loop_sizes)), loop_sizes)
    return LoopNest(tuple(loop_sizes), tuple(operands), (result,), frozenset(pinned))


def _build_offset_index(
    loop: int, offset: Integer, size: Integer, loop_size: Integer
) -> DimIndexing:
    """Return the index `loop + offset`, which is just `loop` if it spans the dimension exactly."""
    return loop if offset == 0 and size == loop_size else AffineIndex(((loop, 1),), offset)


@register_rule(tensor.ExtractSliceOp)
def build_extract_slice_rule(op: tensor.ExtractSliceOp, sizes: GlobalSizes) -> Rule:
    slice_dims = _get_slice_dims(op, sizes)
    dropped = get_dropped_dims(op)
    shape = sizes.get_shape(op.source)
    indices: list[DimIndexing] = []
    loop_sizes: list[Integer] = []
    pinned: list[int] = []
    for dim, (offset, size, stride) in enumerate(slice_dims):
        if dim in dropped:
            indices.append(AffineIndex((), offset))
            continue
        if stride == 1:
            indices.append(_build_offset_index(len(loop_sizes), offset, shape[dim], size))
        elif are_static(stride) and stride > 0:
            indices.append(AffineIndex(((len(loop_sizes), stride),), offset))
        else:
            indices.append(None)
            pinned.append(len(loop_sizes))
        loop_sizes.append(size)
    is_dense = all(stride == 1 for _, _, stride in slice_dims)

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        if is_dense and not dropped:
            return local.operands
        extents = iter(local.shape)
        offsets = [offset if i is None else 0 for i, (offset, _, _) in zip(indices, slice_dims)]
        local_sizes = [1 if dim in dropped else next(extents) for dim in range(len(slice_dims))]
        strides = [stride for _, _, stride in slice_dims]
        return [
            local.builder.emit_extract_slice(
                local.operands[0], offsets, local_sizes, strides, dropped
            )
        ]

    nest = _build_loop_nest(op, sizes, loop_sizes, [sizes.build_access(op.source, indices)], pinned)
    # A strided window has gaps that should not be sent, so the device that stores it slices it.
    materialization = Materialization.VIEW if is_dense else Materialization.ONCE
    return Rule(
        nest,
        get_tensor_uses(op),
        localize,
        materialization,
        runtime_checks=build_slice_bounds_checks(slice_dims, shape),
    )


def _emit_local_insert(
    local: LocalOp, source: SSAValue, origin: Sequence[Integer], slice_dims: _SliceDims
) -> Sequence[SSAValue]:
    """
    Insert the part of `source` that is in the device's box. `origin` is the shard offset of
    `source`.
    """
    read_offsets, write_offsets, counts = [], [], []
    for loop, (offset, size, stride) in enumerate(slice_dims):
        start, stop = local.loop_ranges[loop]
        if not local.split[loop].axes:
            first, count, write_offset = 0, size, offset
        elif local.rule.nest.sizes[loop] == size and offset == 0:
            first, count, write_offset = start, local.shape[loop], 0
        else:
            first = clamp((start - offset + stride - 1) // stride, 0, size)
            count = clamp((stop - offset + stride - 1) // stride, 0, size) - first
            write_offset = (offset + first * stride - start) * clamp(count, 0, 1)
        read_offsets.append(first - origin[loop])
        write_offsets.append(write_offset)
        counts.append(count)
    local_slice = local.builder.emit_extract_slice(source, read_offsets, counts)
    strides = [stride for _, _, stride in slice_dims]
    return [
        local.builder.emit_insert_slice(
            local_slice, local.operands[-1], write_offsets, counts, strides
        )
    ]


@register_rule(tensor.InsertSliceOp)
def build_insert_slice_rule(op: tensor.InsertSliceOp, sizes: GlobalSizes) -> Rule | None:
    if get_dropped_dims(op):
        return None  # Normalization expands the source to full rank.
    slice_dims, loop_sizes = _get_slice_dims(op, sizes), sizes.get_shape(op.dest)
    indices: list[DimIndexing] = []
    for loop, (offset, size, stride) in enumerate(slice_dims):
        if not are_static(offset, stride) or stride < 1:
            indices.append(None)
        elif stride == 1:
            indices.append(_build_offset_index(loop, -offset, size, loop_sizes[loop]))
        else:
            indices.append(AffineIndex(((loop, 1),), stride - 1 - offset, stride))
    pinned = [
        loop for loop, (_, _, step) in enumerate(slice_dims) if not are_static(step) or step < 1
    ]

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        origin = [start for start, _ in local.compute_box(local.operand_layouts[0])]
        return _emit_local_insert(local, local.operands[0], origin, slice_dims)

    source = sizes.build_access(op.source, indices, is_clipped=True)
    operands = [source, sizes.build_access(op.dest, range(len(loop_sizes)))]
    nest = _build_loop_nest(op, sizes, loop_sizes, operands, pinned)
    checks = build_slice_bounds_checks(slice_dims, loop_sizes) + build_equal_size_checks(
        zip(source.shape, (n for _, n, _ in slice_dims))
    )
    return Rule(nest, get_tensor_uses(op), localize, runtime_checks=checks)


@register_rule(tensor.InsertOp)
def build_insert_rule(op: tensor.InsertOp, sizes: GlobalSizes) -> Rule:
    loop_sizes = sizes.get_shape(op.dest)
    slice_dims = [(sizes.resolve_integer(index), 1, 1) for index in op.indices]

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        element = local.builder.emit_fill(local.scalars[op.scalar], [1] * len(loop_sizes))
        return (
            _emit_local_insert(local, element, [0] * len(loop_sizes), slice_dims)
            if loop_sizes
            else [element]
        )

    nest = _build_loop_nest(
        op, sizes, loop_sizes, [sizes.build_access(op.dest, range(len(loop_sizes)))]
    )
    return Rule(
        nest,
        get_tensor_uses(op),
        localize,
        runtime_checks=build_slice_bounds_checks(slice_dims, loop_sizes),
    )


@register_rule(tensor.ExtractOp)
def build_extract_rule(op: tensor.ExtractOp, sizes: GlobalSizes) -> Rule:
    indices = [sizes.resolve_integer(index) for index in op.indices]
    access = sizes.build_access(op.tensor, [AffineIndex((), index) for index in indices])

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        origin = [local.builder.emit_index(0) for _ in indices]
        return local.builder.add_op(
            tensor.ExtractOp(local.operands[0], origin, op.result.type)
        ).results

    checks = build_slice_bounds_checks([(index, 1, 1) for index in indices], access.shape)
    return Rule(LoopNest((), (access,), ()), get_tensor_uses(op), localize, runtime_checks=checks)


@register_rule(tensor.DimOp, "tensor.rank")
def build_shape_query_rule(op: Operation, sizes: GlobalSizes) -> Rule:
    shape = sizes.get_shape(op.operands[0])
    result, checks = len(shape), ()
    if isinstance(op, tensor.DimOp):
        dim = sizes.resolve_integer(op.index)
        result = select_entry(shape, clamp(dim, 0, len(shape) - 1))
        checks = build_slice_bounds_checks([(dim, 1, 1)], [len(shape)])
    nest = LoopNest((), (), ())
    return Rule(nest, (), lambda local: [local.builder.emit_index(result)], runtime_checks=checks)


@register_rule(tensor.PadOp)
def build_pad_rule(op: tensor.PadOp, sizes: GlobalSizes) -> Rule | None:
    fill = op.region.block.ops.last.operands[0]  # pyright: ignore[reportOptionalMemberAccess]
    padding = get_splat_constant(fill)
    if padding is None and op.is_ancestor(fill.owner):
        return None
    low = sizes.resolve_mixed_integers(op.static_low, op.low)
    high = sizes.resolve_mixed_integers(op.static_high, op.high)
    shape = sizes.get_shape(op.source)
    loop_sizes = [size + before + after for size, before, after in zip(shape, low, high)]
    indices = [
        _build_offset_index(dim, -low[dim], shape[dim], loop_sizes[dim])
        for dim in range(len(shape))
    ]

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        if padding is not None:
            return local.operands
        before, after = [], []
        for dim, (start, stop) in enumerate(local.compute_box(local.operand_layouts[0])):
            before.append(clamp(start + low[dim] - local.loop_ranges[dim][0], 0, local.shape[dim]))
            after.append(local.shape[dim] - before[dim] - (stop - start))
        return [local.builder.emit_pad(local.operands[0], before, after, local.scalars[fill])]

    source = sizes.build_access(
        op.source, indices, is_padded=padding is not None, is_clipped=padding is None
    )
    nest = _build_loop_nest(op, sizes, loop_sizes, [source])
    checks = tuple(RuntimeCheck(0, n, "the padding is negative") for n in dict.fromkeys(low + high))
    operands = get_tensor_uses(op)
    return Rule(
        nest, operands, localize, Materialization.VIEW, padding=padding, runtime_checks=checks
    )


@register_rule(tensor.ConcatOp)
def build_concat_rule(op: tensor.ConcatOp, sizes: GlobalSizes) -> Rule:
    dim, shapes = op.dim.value.data, [sizes.get_shape(value) for value in op.inputs]
    *starts, total = accumulate((shape[dim] for shape in shapes), initial=0)
    loop_sizes = [total if d == dim else size for d, size in enumerate(shapes[0])]
    operands = [
        sizes.build_access(
            value,
            [AffineIndex(((d, 1),), -start) if d == dim else d for d in range(len(loop_sizes))],
            is_clipped=True,
        )
        for value, start in zip(op.inputs, starts)
    ]

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        inputs = [operand for operand in local.operands if get_static_shape(operand.type)[dim] != 0]
        if len(inputs) <= 1:
            return inputs or local.operands[:1]
        sizes_by_dim = list(zip(*(get_static_shape(operand.type) for operand in inputs)))
        shape = [next((n for n in dim_sizes if n is not None), None) for dim_sizes in sizes_by_dim]
        shape[dim] = None if None in sizes_by_dim[dim] else sum(sizes_by_dim[dim])
        result_type = build_tensor_type(op.result.type, shape)
        return local.builder.add_op(tensor.ConcatOp(inputs, dim, result_type)).results

    return Rule(
        _build_loop_nest(op, sizes, loop_sizes, operands),
        get_tensor_uses(op),
        localize,
        Materialization.VIEW,
    )
