"""Resharding a value with the simplest ops that achieve the minimum communication volume."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from xdsl.dialects import arith
from xdsl.dialects.builtin import i64
from xdsl.ir import Attribute, Operation, SSAValue

from xdsl_shard.dialects import shard
from xdsl_shard.dialects.element_types import get_element_type
from xdsl_shard.dialects.operand_offsets import annotate_operand_offsets
from xdsl_shard.layout import Axes, Exchange, Layout, Span
from xdsl_shard.layout.boxes import get_box_volume, intersect_boxes
from xdsl_shard.layout.integers import are_static, clamp
from xdsl_shard.layout.windows import (
    clip_layout,
    compute_halo_widths,
    contains_layout,
    gather_dim,
    subdivide_dim,
)
from xdsl_shard.rules.builder import build_tensor_type
from xdsl_shard.rules.combiners import build_constant_ops
from xdsl_shard.transforms.partition.requirements import Requirement, is_satisfied_locally
from xdsl_shard.transforms.partition.scope import LocalTensor, SpmdScope
from xdsl_shard.transforms.propagation.communication_volume import estimate_static_layout


def emit_reshard(
    scope: SpmdScope, source_tensor: LocalTensor, requirement: Requirement
) -> SSAValue:
    local, source = source_tensor
    if source.spans == requirement.layout.spans and requirement.fill is None:
        return local
    exchange = requirement.build_exchange(source)
    if (steps := _plan_collectives(exchange)) is not None:
        for step in steps:
            source_tensor = _emit_reshard_collective(scope, source_tensor, step)
        return source_tensor.local
    if is_satisfied_locally(source, requirement):
        return emit_slice_and_pad(
            scope, source_tensor, requirement, is_padding_valid=requirement.fill is None
        )
    if (halo_layout := _find_halo_layout(exchange)) is not None:
        return _emit_halo_update(scope, source_tensor, halo_layout, requirement)
    fill = None if requirement.fill is None else scope.emit_constant(requirement.fill)
    return scope.add_op(shard.RedistributeOp(local, scope.grid_op, exchange, scope, fill)).results[
        0
    ]


def emit_slice_and_pad(
    scope: SpmdScope,
    source_tensor: LocalTensor,
    requirement: Requirement,
    is_padding_valid: bool = True,
) -> SSAValue:
    """
    Slice and pad `source_tensor` to the box of `requirement`, without communication. Unless
    `is_padding_valid`, stored elements outside the global tensor are padded again.
    """
    local, source = source_tensor
    target = replace(requirement.layout, shape=source.shape)
    if source.spans == target.spans and is_padding_valid:
        return local
    source_box, target_box = source.box(scope.device), target.box(scope.device)
    valid_box = source_box if is_padding_valid else intersect_boxes(source_box, source.global_box)
    offsets, sizes, low, high = [], [], [], []
    for dim, extent in enumerate(scope.compute_local_shape(target)):
        (start, stop), (origin, _), (valid_start, valid_stop) = (
            target_box[dim],
            source_box[dim],
            valid_box[dim],
        )
        source_span, target_span = source.spans[dim], target.spans[dim]
        if source_span == target_span and (
            is_padding_valid or not (target_span.has_halo or target_span.bounds)
        ):
            offset, size, pad_low = 0, extent, 0
        elif source_span.without_halo() == target_span:
            offset, size, pad_low = source_span.halo[0], extent, 0
        elif target_span.without_halo() == source_span and is_padding_valid:
            offset = 0
            size = scope.compute_extent(source_span, source.shape[dim])
            pad_low = target_span.halo[0]
        elif (
            requirement.fill is None
            and not target_span.has_halo
            and not target_span.is_static(scope.grid, target.shape[dim])
        ):
            offset, size, pad_low = start - origin, extent, 0  # The slice reports any bounds error.
        else:
            offset = clamp(start, valid_start, valid_stop) - origin
            size = scope.fold_index(
                clamp(stop, valid_start, valid_stop) - clamp(start, valid_start, valid_stop)
            )
            pad_low = clamp(valid_start - start, 0, extent)
        pad_high = scope.fold_index(extent - size - pad_low)
        offsets.append(offset)
        sizes.append(size)
        low.append(pad_low)
        high.append(pad_high)
    local = scope.emit_extract_slice(local, offsets, sizes)
    if any(map(scope.fold_index, low + high)):
        local = scope.emit_pad(
            local, low, high, _emit_fill_value(scope, requirement.fill, local.type)
        )
    return scope.emit_cast(local, target.local_shape)


def _emit_fill_value(scope: SpmdScope, fill: Attribute | None, tensor_type: Attribute) -> SSAValue:
    if fill is not None:
        return scope.emit_constant(fill)
    *_, zero = map(scope.add_op, build_constant_ops(0, get_element_type(tensor_type)))
    return zero.results[0]


@dataclass(frozen=True)
class _ReshardCollective:
    """An upstream collective over `axes`: it concatenates one dimension, splits one, or both."""

    axes: Axes
    concat_dim: int | None
    split_dim: int | None
    result_layout: Layout


@lru_cache(maxsize=1024)
def _plan_collectives(exchange: Exchange) -> list[_ReshardCollective] | None:
    """Return upstream collectives that implement `exchange` with no extra volume, or None."""
    source, target = exchange.source, exchange.target
    if exchange.reads or source.has_halo or target.has_halo:
        return None
    prefix_lengths = list(map(_get_common_prefix_length, source.split_axes, target.split_axes))
    dropped = {
        d: axes[n:]
        for d, (axes, n) in enumerate(zip(source.split_axes, prefix_lengths))
        if axes[n:]
    }
    added = {
        axes[n:]: d
        for d, (axes, n) in enumerate(zip(target.split_axes, prefix_lengths))
        if axes[n:]
    }
    if not (dropped or added) or set(dropped) & set(added.values()):
        return None
    # Slices go first and gathers last, which minimizes the operand size of each collective.
    plan = [(axes, None, dim) for axes, dim in added.items() if axes not in dropped.values()]
    if any(set(axes) & set(source.axes) for axes, _, _ in plan):
        return None
    plan += [(axes, dim, added[axes]) for dim, axes in dropped.items() if axes in added]
    plan += [(axes, dim, None) for dim, axes in dropped.items() if axes not in added]
    steps, layout, received = [], source, 0
    for axes, concat_dim, split_dim in plan:
        result_layout = layout if concat_dim is None else gather_dim(layout, concat_dim, axes)
        result_layout = (
            result_layout
            if split_dim is None or result_layout is None
            else subdivide_dim(result_layout, split_dim, axes)
        )
        if result_layout is None or sum(map(len, result_layout.split_axes)) != len(
            result_layout.axes
        ):
            return None
        received = received + _estimate_received_elements(Exchange(layout, result_layout))
        steps.append(_ReshardCollective(axes, concat_dim, split_dim, layout := result_layout))
    is_exact = layout.spans == target.spans and np.array_equal(
        received, _estimate_received_elements(exchange)
    )
    return steps if is_exact else None


def _get_common_prefix_length(a: Axes, b: Axes) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))


def _estimate_received_elements(exchange: Exchange) -> np.ndarray:
    reads = tuple(map(estimate_static_layout, exchange.reads))
    return Exchange(
        estimate_static_layout(exchange.source), estimate_static_layout(exchange.target), reads
    ).count_received_elements()


def emit_collective(
    scope: SpmdScope,
    source_tensor: LocalTensor,
    result_layout: Layout,
    dims: Sequence[int],
    build_op: Callable[..., Operation],
) -> LocalTensor:
    """Emit the op from `build_op`. If uneven, its operand and result are both `?` along `dims`."""
    operand_shape = list(source_tensor.layout.local_shape)
    result_shape = list(result_layout.local_shape)
    for dim in dims:
        if None in (operand_shape[dim], result_shape[dim]):
            operand_shape[dim] = result_shape[dim] = None
    op = build_op(
        scope.emit_cast(source_tensor.local, operand_shape),
        result_type=build_tensor_type(source_tensor.local.type, result_shape),
    )
    if isinstance(op, shard.AllGatherOp | shard.AllToAllOp):
        annotate_operand_offsets(op, source_tensor.layout)
    return LocalTensor(
        scope.emit_cast(scope.add_op(op).results[0], result_layout.local_shape), result_layout
    )


def _emit_reshard_collective(
    scope: SpmdScope, source_tensor: LocalTensor, step: _ReshardCollective
) -> LocalTensor:
    grid, axes, concat_dim, split_dim = scope.grid_op, step.axes, step.concat_dim, step.split_dim

    def build_op(value: SSAValue, result_type: Attribute) -> Operation:
        if concat_dim is not None and split_dim is not None:
            return shard.AllToAllOp(value, grid, axes, split_dim, concat_dim, result_type)
        if concat_dim is not None:
            return shard.AllGatherOp(value, grid, axes, concat_dim, result_type)
        assert split_dim is not None
        return shard.AllSliceOp(value, grid, axes, split_dim, result_type)

    if scope.grid.group_size(axes) == 1:
        return LocalTensor(source_tensor.local, step.result_layout)
    return emit_collective(
        scope,
        source_tensor,
        step.result_layout,
        [d for d in (concat_dim, split_dim) if d is not None],
        build_op,
    )


@lru_cache(maxsize=1024)
def _find_halo_layout(exchange: Exchange) -> Layout | None:
    """Return a layout whose halo update transfers exactly the data of `exchange`, or None."""
    source, target = exchange.source, clip_layout(exchange.target)
    if source.has_halo:
        return None
    spans: list[Span] = []
    for dim, span in enumerate(source.spans):
        if not span.axes or contains_layout(source, source.with_span(dim, target.spans[dim])):
            if set(target.spans[dim].axes) & (set(source.axes) - set(span.axes)):
                return None
            spans.append(target.spans[dim])
        elif (widths := compute_halo_widths(source, exchange.target, dim)) is not None:
            spans.append(replace(span, halo=widths))
        else:
            return None
    layout = replace(source, spans=tuple(spans))
    static_layout = estimate_static_layout(layout)
    devices = static_layout.grid.get_all_devices()
    halo_volumes = get_box_volume(
        intersect_boxes(static_layout.box(devices), static_layout.global_box)
    ) - get_box_volume(static_layout.get_core_box(devices))
    return (
        layout
        if layout.has_halo and np.all(halo_volumes == _estimate_received_elements(exchange))
        else None
    )


def _emit_halo_update(
    scope: SpmdScope, source_tensor: LocalTensor, layout: Layout, requirement: Requirement
) -> SSAValue:
    core = layout.without_halos()
    local = emit_slice_and_pad(scope, source_tensor, Requirement(core, fill=requirement.fill))
    low, high = zip(*(span.halo for span in layout.spans))
    local = scope.emit_pad(local, low, high, _emit_fill_value(scope, requirement.fill, local.type))
    split_axes = [span.axes if span.has_halo else () for span in layout.spans]
    while not split_axes[-1]:
        split_axes.pop()
    widths = [
        int(width)
        if are_static(width)
        else scope.add_op(arith.IndexCastOp(scope.emit_index(width), i64)).result
        for span in layout.spans
        if span.has_halo
        for width in span.halo
    ]
    update = scope.add_op(shard.UpdateHaloOp(local, scope.grid_op, split_axes, widths))
    annotate_operand_offsets(update, core)
    # Halo elements beyond the grid boundary keep their padding value.
    return emit_slice_and_pad(scope, LocalTensor(update.results[0], layout), requirement)
