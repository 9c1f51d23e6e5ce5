"""Lowering of `redistribute` and `update_halo`: each `Exchange` is one `mpi.neighbor_alltoallw`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.dialects import tensor
from xdsl.dialects.builtin import DenseArrayBase, MemRefType, i64
from xdsl.ir import Block, Operation, Region, SSAValue

from xdsl_shard.dialects import mpi, shard
from xdsl_shard.dialects.element_types import get_element_type, get_static_shape
from xdsl_shard.dialects.index_builder import INDEX
from xdsl_shard.dialects.shard.halo import IN_PADDING_ATTR
from xdsl_shard.layout import Exchange, Grid, Layout, Span
from xdsl_shard.layout.boxes import Box, Interval, get_box_shape, get_box_slices, subtract_box
from xdsl_shard.layout.integers import Integer, are_static, minimum
from xdsl_shard.rules.combiners import build_constant_ops
from xdsl_shard.transforms.shard_to_mpi.buffers import (
    allocate_result,
    cast_to_result,
    emit_fill,
    emit_to_buffer,
)
from xdsl_shard.transforms.shard_to_mpi.collectives import (
    PositionFunction,
    compute_prefix_sums,
    compute_shard_offsets,
    mask_box,
)
from xdsl_shard.transforms.shard_to_mpi.emitter import (
    PEER,
    MpiEmitter,
    SymbolicDeviceGroup,
    compute_not_equal,
)


@dataclass(frozen=True, kw_only=True)
class _ContiguousSpan(Span):
    """A span of adjacent cores. Unlike `bounds`, its representation does not grow with the grid."""

    get_offset: PositionFunction

    def get_core_interval(self, grid: Grid, size: Integer, position: Integer) -> Interval:
        return self.get_offset(position), self.get_offset(position + 1)


def _to_local_box(box: Box, enclosing_box: Box) -> Box:
    """Return `box` relative to the origin of `enclosing_box`."""
    return tuple((side.start, side.stop) for side in get_box_slices(box, enclosing_box))


def _emit_exchange(
    emitter: MpiEmitter,
    group: SymbolicDeviceGroup,
    exchange: Exchange,
    source: SSAValue,
    target: SSAValue,
) -> None:
    """Emit `exchange`. If `source` is `target`, the data that a device retains is not copied."""
    device, peer = group.device, group.grid.get_peer(group.device, group.axes, PEER)
    target_box = exchange.target.box(device)
    source_box = target_box if source is target else exchange.source.box(device)
    retained_boxes = [] if source is target else exchange.get_local_boxes(device)

    def emit_peer_subarrays(boxes: Sequence[Box], enclosing_box: Box) -> SSAValue:
        if group.size == 1 and retained_boxes:
            return emitter.emit_subarrays(
                1, [_to_local_box(box, enclosing_box) for box in retained_boxes]
            )
        is_remote = compute_not_equal(PEER, group.position)
        remote_boxes = [mask_box(is_remote, _to_local_box(box, enclosing_box)) for box in boxes]
        local_boxes = [
            mask_box(1 - is_remote, _to_local_box(box, enclosing_box)) for box in retained_boxes
        ]
        return emitter.emit_subarrays(group.size, [*remote_boxes, *local_boxes])

    sent = emit_peer_subarrays(exchange.get_sent_boxes(device, peer), source_box)
    received = emit_peer_subarrays(exchange.get_sent_boxes(peer, device), target_box)
    emitter.insert_op(
        mpi.NeighborAlltoallwOp(group.get_communicator(), source, target, sent, received)
    )


def _is_in_bounds(layout: Layout) -> bool:
    """Return whether `layout` has no halo and all its bounds are statically within its shape."""
    ends = [
        (end, size)
        for span, size in zip(layout.spans, layout.shape)
        for interval in span.bounds or ()
        for end in interval
    ]
    return not layout.has_halo and all(
        are_static(end, size) and 0 <= end <= size for end, size in ends
    )


def _find_uniform_padding(exchange: Exchange) -> list[Interval] | None:
    """
    Return the padding widths if every device retains its shard and pads it equally, else None.
    """
    layouts = (exchange.source, exchange.target, *exchange.reads)
    if exchange.source.has_halo or not all(layout.is_static for layout in layouts):
        return None
    devices = exchange.source.grid.get_all_devices()
    boxes = (
        exchange.source.box(devices),
        exchange.target.box(devices),
        exchange.get_required_boxes(devices)[0],
    )
    widths: list[Interval] = []
    for source, target, required in zip(*boxes):
        low, high = np.unique(source[0] - target[0]), np.unique(target[1] - source[1])
        if low.size + high.size > 2 or np.any(
            (required[0] > source[0]) | (required[1] < source[1])
        ):
            return None
        widths.append((int(low[0]), int(high[0])))
    return widths if min(map(min, widths), default=-1) >= 0 else None


def _emit_pad(
    op: shard.RedistributeOp, emitter: MpiEmitter, widths: Sequence[Interval]
) -> SSAValue:
    zero_ops = () if op.fill else build_constant_ops(0, get_element_type(op.result.type))
    value = op.fill or [emitter.insert_op(zero_op) for zero_op in zero_ops][-1][0]
    body = Block([tensor.YieldOp(value)], arg_types=[INDEX] * len(widths))
    low, high = (DenseArrayBase.from_list(i64, side) for side in zip(*widths))
    pad = tensor.PadOp.build(
        operands=[op.input, [], []],
        result_types=[op.result.type],
        properties={"static_low": low, "static_high": high},
        regions=[Region(body)],
    )
    return emitter.insert_op(pad)[0]


def lower_redistribute(op: shard.RedistributeOp, emitter: MpiEmitter) -> Sequence[SSAValue]:
    group = emitter.get_group(op, op.axes)
    exchange = op.get_exchange(grid=group.grid)
    if not exchange.source.is_static or None in exchange.source.local_shape:
        for size, expected in zip(
            emitter.emit_shape(op.input), get_box_shape(exchange.source.box(group.device))
        ):
            emitter.require_equal(
                size, expected, "the operand does not have the shape of its layout"
            )
    declared_shapes = get_static_shape(op.input.type), get_static_shape(op.result.type)
    is_exact = declared_shapes == (exchange.source.local_shape, exchange.target.local_shape)
    if is_exact and (widths := _find_uniform_padding(exchange)) is not None:
        # A pad can be bufferized in place, which avoids copying the shard.
        buffer = emit_to_buffer(emitter, _emit_pad(op, emitter, widths), writable=True)
        _emit_exchange(emitter, group, exchange, buffer, buffer)
        return cast_to_result(emitter, buffer)
    target_box = exchange.target.box(group.device)
    local_shape = exchange.target.local_shape
    result = allocate_result(
        emitter,
        [size if n is None else n for size, n in zip(get_box_shape(target_box), local_shape)],
    )
    if exchange.reads or not _is_in_bounds(exchange.target):
        # The exchange then overwrites the regions that the other reads cover.
        fill_boxes = subtract_box(target_box, exchange.get_required_boxes(group.device)[0])
        emit_fill(emitter, result, [_to_local_box(box, target_box) for box in fill_boxes], op.fill)
    _emit_exchange(emitter, group, exchange, emit_to_buffer(emitter, op.input), result)
    return cast_to_result(emitter, result)


def lower_update_halo(op: shard.UpdateHaloOp, emitter: MpiEmitter) -> Sequence[SSAValue]:
    group = emitter.get_group(op, op.axes)
    cores: list[Span] = []
    spans: list[Span] = []
    shape: list[Integer] = []
    for dim, (span, size) in enumerate(zip(op.get_spans(), emitter.emit_shape(op.destination))):
        axis_group = group.replace_axes(span.axes)
        if span.has_halo:
            min_size = minimum(minimum(*span.halo), size - sum(span.halo))
            emitter.require_equal(minimum(min_size, 0), 0, "the halos do not fit in the shard")
            get_offset = compute_shard_offsets(emitter, axis_group, dim, size, sum(span.halo))
        else:
            # This dimension has no exchange, so other devices' sizes are irrelevant.
            get_offset = compute_prefix_sums(emitter, axis_group.size, lambda _, size=size: size)
        cores.append(_ContiguousSpan(span.axes, get_offset=get_offset))
        spans.append(_ContiguousSpan(span.axes, halo=span.halo, get_offset=get_offset))
        shape.append(get_offset(axis_group.size))
    source, target = (
        Layout(group.grid, tuple(shape), tuple(layout_spans)) for layout_spans in (cores, spans)
    )
    buffer = emit_to_buffer(emitter, op.destination, writable=True)
    _emit_exchange(emitter, group, Exchange(source, target), buffer, buffer)
    if isinstance(op.result.type, MemRefType):
        return [buffer]
    results = cast_to_result(emitter, buffer)
    if IN_PADDING_ATTR in op.attributes:
        for view in (buffer.owner, results[0].owner):
            assert isinstance(view, Operation)
            view.attributes[IN_PADDING_ATTR] = op.attributes[IN_PADDING_ATTR]
    return results
