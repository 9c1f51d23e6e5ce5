"""Lowering of the collectives that do not reduce, and the exchange of sizes within a group."""

from collections.abc import Callable, Sequence

from xdsl.dialects import scf, tensor
from xdsl.dialects.builtin import TensorType, UnitAttr
from xdsl.ir import Block, SSAValue

from xdsl_shard.dialects import mpi, shard
from xdsl_shard.dialects.index_builder import INDEX, get_mixed_integers
from xdsl_shard.dialects.operand_offsets import OPERAND_OFFSETS_ATTR, get_declared_offsets
from xdsl_shard.layout.boxes import Box, Interval, get_block_interval, get_box_shape
from xdsl_shard.layout.grid import ravel_index
from xdsl_shard.layout.integers import Integer, are_static, clamp
from xdsl_shard.transforms.shard_to_mpi.buffers import (
    allocate_result,
    cast_to_result,
    emit_alloc,
    emit_fill,
    emit_to_buffer,
    emit_to_tensor,
    get_full_box,
)
from xdsl_shard.transforms.shard_to_mpi.emitter import (
    PEER,
    MpiEmitter,
    SymbolicDeviceGroup,
    build_table_lookup,
    compute_not_equal,
)

PositionFunction = Callable[[Integer], Integer]
"""Maps a position in a group to a size or an offset."""


def replace_interval(box: Box, dim: int, interval: Interval) -> Box:
    return (*box[:dim], interval, *box[dim + 1 :])


def compute_block_box(
    shape: Sequence[Integer], dim: int, group: SymbolicDeviceGroup, position: Integer
) -> Box:
    """Return the block at `position` when `shape` is split along `dim` over `group`."""
    start, stop = get_block_interval(shape[dim], group.size, position)
    if are_static(shape[dim], group.size) and shape[dim] % group.size == 0:
        stop = start + shape[dim] // group.size  # Makes the block size fold to a constant.
    return replace_interval(get_full_box(shape), dim, (start, stop))


def mask_box(condition: Integer, box: Box) -> Box:
    """Return `box` if `condition` is 1, or an empty box if it is 0. Its rank must be at least 1."""
    start, stop = box[0]
    return replace_interval(box, 0, (start, start + (stop - start) * condition))


def compute_peer_position(
    op: shard.CollectiveCommunicationOp, emitter: MpiEmitter, group: SymbolicDeviceGroup
) -> Integer:
    """Return the position in `group` of the root, source or destination of `op`."""
    if op.peer is None:
        return mpi.ANY_SOURCE
    name, static, dynamic = op.peer
    coordinates = get_mixed_integers([int(index) for index in static.iter_values()], dynamic)
    sizes = [group.grid.shape[axis] for axis in group.axes]
    emitter.require_in_bounds(coordinates, sizes, name)
    return ravel_index(coordinates, sizes)


def gather_sizes(
    emitter: MpiEmitter, group: SymbolicDeviceGroup, sizes: Sequence[Integer]
) -> list[PositionFunction]:
    """Return each of `sizes` as a function of group position. Only dynamic sizes are exchanged."""
    if not (dynamic_sizes := [size for size in sizes if not are_static(size)]) or group.size == 1:
        return [lambda _, size=size: size for size in sizes]
    row_type, row = TensorType(INDEX, [1, len(dynamic_sizes)]), (0, len(dynamic_sizes))
    (local_row,) = emitter.insert_op(
        tensor.FromElementsOp(*emitter.emit_indices(dynamic_sizes), result_type=row_type)
    )
    rows = emit_alloc(emitter, INDEX, [group.size, len(dynamic_sizes)])
    subarrays = emitter.emit_subarrays(group.size, [((PEER, PEER + 1), row)])
    emitter.insert_op(
        mpi.AllgathervOp(
            group.get_communicator(), emit_to_buffer(emitter, local_row), rows, subarrays
        )
    )
    table = emit_to_tensor(emitter, rows)

    def create_lookup(size: Integer) -> PositionFunction:
        return lambda position: (
            size
            if are_static(size)
            else build_table_lookup(table, position, dynamic_sizes.index(size))
        )

    return [create_lookup(size) for size in sizes]


def compute_prefix_sums(
    emitter: MpiEmitter, count: Integer, get_size: PositionFunction
) -> PositionFunction:
    """Return the exclusive prefix sums of `get_size`. Position `count` gives the total."""
    if (peer_size := get_size(PEER)) == get_size(0):
        return lambda position: position * peer_size

    static, dynamic = emitter.emit_mixed_indices([count + 1])
    (zeros,) = emitter.insert_op(
        tensor.SplatOp(emitter.emit_index(0), dynamic, TensorType(INDEX, static))
    )
    start, stop, step = emitter.emit_indices([0, count, 1])
    body = Block(arg_types=[INDEX, zeros.type])
    inner, partial_sums = emitter.create_loop_emitter(body), body.args[1]
    end = inner.emit_index(build_table_lookup(partial_sums, PEER) + peer_size)
    inner.insert_op(
        scf.YieldOp(
            *inner.insert_op(tensor.InsertOp(end, partial_sums, inner.emit_index(PEER + 1)))
        )
    )
    (table,) = emitter.insert_op(scf.ForOp(start, stop, step, [zeros], body))
    return lambda position: build_table_lookup(table, position)


def compute_shard_offsets(
    emitter: MpiEmitter, group: SymbolicDeviceGroup, dim: int, size: Integer, halo_size: Integer = 0
) -> PositionFunction:
    """
    Return the offset of each device's operand, excluding halos, when concatenated along `dim`.
    """
    declared_offsets = get_declared_offsets(
        emitter.origin, dim, group.grid, group.device, group.axes
    )
    if declared_offsets is None or are_static(size):
        (get_size,) = gather_sizes(emitter, group, [size])
        return compute_prefix_sums(
            emitter, group.size, lambda position: get_size(position) - halo_size
        )
    local_size = declared_offsets(group.position + 1) - declared_offsets(group.position)
    emitter.require_equal(
        size - halo_size, local_size, f"the operand does not fit its {OPERAND_OFFSETS_ATTR}"
    )
    return declared_offsets


def _allocate_concatenation(
    emitter: MpiEmitter,
    group: SymbolicDeviceGroup,
    local_box: Box,
    dim: int,
    get_offset: PositionFunction,
) -> tuple[SSAValue, SSAValue, Box]:
    """Return the result buffer, per-peer subarrays and full box of a concatenation along `dim`."""
    box = get_full_box(get_box_shape(local_box))
    result_box = replace_interval(box, dim, (0, get_offset(group.size)))
    peer_box = replace_interval(box, dim, (get_offset(PEER), get_offset(PEER + 1)))
    return (
        allocate_result(emitter, get_box_shape(result_box)),
        emitter.emit_subarrays(group.size, [peer_box]),
        result_box,
    )


def lower_gather(op: shard.AllGatherOp | shard.GatherOp, emitter: MpiEmitter) -> Sequence[SSAValue]:
    group, shape, dim = emitter.get_group(op, op.axes), emitter.emit_shape(op.input), op.concat_dim
    result, subarrays, box = _allocate_concatenation(
        emitter,
        group,
        get_full_box(shape),
        dim,
        compute_shard_offsets(emitter, group, dim, shape[dim]),
    )
    operands = group.get_communicator(), emit_to_buffer(emitter, op.input), result, subarrays
    if isinstance(op, shard.AllGatherOp):
        emitter.insert_op(mpi.AllgathervOp(*operands))
    else:
        root = compute_peer_position(op, emitter, group)
        emit_fill(emitter, result, [mask_box(compute_not_equal(group.position, root), box)])
        emitter.insert_op(mpi.GathervOp(*operands, emitter.emit_index(root)))
    return cast_to_result(emitter, result)


def lower_all_to_all(op: shard.AllToAllOp, emitter: MpiEmitter) -> Sequence[SSAValue]:
    group, shape, dim = emitter.get_group(op, op.axes), emitter.emit_shape(op.input), op.concat_dim
    if op.split_dim != dim:
        get_offset = compute_shard_offsets(emitter, group, dim, shape[dim])
    else:
        (get_operand_size,) = gather_sizes(emitter, group, [shape[dim]])

        def compute_received_size(position: Integer) -> Integer:
            low, high = get_block_interval(get_operand_size(position), group.size, group.position)
            return high - low

        get_offset = compute_prefix_sums(emitter, group.size, compute_received_size)
    local_box = compute_block_box(shape, op.split_dim, group, group.position)
    result, received, _ = _allocate_concatenation(emitter, group, local_box, dim, get_offset)
    sent = emitter.emit_subarrays(group.size, [compute_block_box(shape, op.split_dim, group, PEER)])
    emitter.insert_op(
        mpi.AlltoallwOp(
            group.get_communicator(), emit_to_buffer(emitter, op.input), result, sent, received
        )
    )
    return cast_to_result(emitter, result)


def _gather_peer_shape(
    emitter: MpiEmitter, group: SymbolicDeviceGroup, shape: Sequence[Integer], position: Integer
):
    """Return `shape` as it is on the device at `position`."""
    return [get_size(position) for get_size in gather_sizes(emitter, group, shape)]


def lower_scatter(op: shard.ScatterOp, emitter: MpiEmitter) -> Sequence[SSAValue]:
    group = emitter.get_group(op, op.axes)
    root = compute_peer_position(op, emitter, group)
    shape = _gather_peer_shape(emitter, group, emitter.emit_shape(op.input), root)
    result = allocate_result(
        emitter, get_box_shape(compute_block_box(shape, op.split_dim, group, group.position))
    )
    subarrays = emitter.emit_subarrays(
        group.size, [compute_block_box(shape, op.split_dim, group, PEER)]
    )
    emitter.insert_op(
        mpi.ScattervOp(
            group.get_communicator(),
            emit_to_buffer(emitter, op.input),
            result,
            subarrays,
            emitter.emit_index(root),
        )
    )
    return cast_to_result(emitter, result)


def lower_broadcast(op: shard.BroadcastOp, emitter: MpiEmitter) -> Sequence[SSAValue]:
    group = emitter.get_group(op, op.axes)
    root = compute_peer_position(op, emitter, group)
    result = allocate_result(
        emitter, _gather_peer_shape(emitter, group, emitter.emit_shape(op.input), root)
    )
    emitter.insert_op(
        mpi.CommBcastOp(
            group.get_communicator(),
            emit_to_buffer(emitter, op.input),
            result,
            emitter.emit_index(root),
        )
    )
    return cast_to_result(emitter, result)


def lower_shift(op: shard.ShiftOp, emitter: MpiEmitter) -> Sequence[SSAValue]:
    group, offset = emitter.get_group(op, (op.shift_axis.value.data,)), op.offset.value.data
    group_size, position = group.size, group.position

    def find_peer(step: int) -> tuple[Integer, Integer]:
        """Return `(position + step, 1)`, or `(position, 0)` if no such device exists."""
        if op.rotate is not None:
            return (position + group_size + step % group_size) % group_size, 1
        exists = 1 - compute_not_equal(clamp(position + step, 0, group_size - 1), position + step)
        return position + step * exists, exists

    (destination, send_count), (source, receive_count) = find_peer(offset), find_peer(-offset)
    shape = emitter.emit_shape(op.input)
    box = get_full_box(_gather_peer_shape(emitter, group, shape, source))
    result = allocate_result(emitter, get_box_shape(box))
    emit_fill(emitter, result, [mask_box(1 - receive_count, box)])
    sent = emitter.emit_subarrays(send_count, [get_full_box(shape)], destination)
    received = emitter.emit_subarrays(receive_count, [box], source)
    emitter.insert_op(
        mpi.NeighborAlltoallwOp(
            group.get_communicator(), emit_to_buffer(emitter, op.input), result, sent, received
        )
    )
    return cast_to_result(emitter, result)


def _compute_tag(group: SymbolicDeviceGroup) -> int:
    """Return the tag that confines an any-source receive to `group`. Axes of size 1 are ignored."""
    spanning = [axis for axis, size in enumerate(group.grid.shape) if size != 1]
    return sum(1 << bit for bit, axis in enumerate(spanning) if axis in group.axes)


def lower_send(op: shard.SendOp, emitter: MpiEmitter) -> Sequence[SSAValue]:
    group = emitter.get_group(op, op.axes)
    peer_and_tag = emitter.emit_indices(
        [compute_peer_position(op, emitter, group), _compute_tag(group)]
    )
    emitter.insert_op(
        mpi.CommBsendOp(group.get_communicator(), emit_to_buffer(emitter, op.input), *peer_and_tag)
    )
    return cast_to_result(emitter, op.input)


def lower_recv(op: shard.RecvOp, emitter: MpiEmitter) -> Sequence[SSAValue]:
    group = emitter.get_group(op, op.axes)
    peer_and_tag = emitter.emit_indices(
        [compute_peer_position(op, emitter, group), _compute_tag(group)]
    )
    # Over no axes and with nothing to receive, the op is the identity.
    result = (
        allocate_result(emitter, emitter.emit_shape(op.input))
        if op.axes
        else emit_to_buffer(emitter, op.input, writable=True)
    )
    emitter.insert_op(receive := mpi.CommRecvOp(group.get_communicator(), result, *peer_and_tag))
    receive.required = UnitAttr() if op.axes else None
    return cast_to_result(emitter, result)
