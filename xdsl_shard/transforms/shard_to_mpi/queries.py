"""Lowering of the ops that do not communicate: indices, shapes, shardings and slices."""

from collections.abc import Sequence
from math import prod

from xdsl.dialects import tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX, TensorType
from xdsl.ir import SSAValue

from xdsl_shard.dialects import shard
from xdsl_shard.dialects.element_types import get_element_type
from xdsl_shard.dialects.index_builder import INDEX, get_mixed_integers, to_integer
from xdsl_shard.layout import Device
from xdsl_shard.layout.boxes import get_block_interval, get_box_shape
from xdsl_shard.layout.integers import Integer, make_symbol, minimum
from xdsl_shard.transforms.shard_to_mpi.buffers import cast_to_result, emit_mixed_operands
from xdsl_shard.transforms.shard_to_mpi.collectives import compute_block_box
from xdsl_shard.transforms.shard_to_mpi.emitter import MpiEmitter, build_table_lookup

SHARDING_TABLE_TYPE = TensorType(INDEX, [DYNAMIC_INDEX, DYNAMIC_INDEX])
"""
The lowered type of a `!shard.sharding` value. It has one row per dimension, and a last row for all
further dimensions. The columns are: the shard count, 1 if there are shard offsets, the two halo
sizes, the stride of each grid axis in a device's position, and the shard offsets.
"""

_SHARD_COUNT_COLUMN, _HAS_OFFSETS_COLUMN, _FIRST_STRIDE_COLUMN = 0, 1, 4


def lower_grid_shape(op: shard.GridShapeOp, emitter: MpiEmitter) -> Sequence[SSAValue]:
    shape = shard.grid_of(op).grid.shape
    if not all(isinstance(shape[axis], int) for axis in op.queried_axes):
        shape = emitter.prologue.get_grid(op).shape
    return emitter.emit_indices([shape[axis] for axis in op.queried_axes])


def lower_multi_index(op: shard.ProcessMultiIndexOp, emitter: MpiEmitter) -> Sequence[SSAValue]:
    device = emitter.get_group(op).device
    return emitter.emit_indices([device[axis] for axis in op.queried_axes])


def lower_linear_index(op: shard.ProcessLinearIndexOp, emitter: MpiEmitter) -> Sequence[SSAValue]:
    return [emitter.emit_index(emitter.get_group(op).prologue.rank)]


def lower_neighbors(op: shard.NeighborsLinearIndicesOp, emitter: MpiEmitter) -> Sequence[SSAValue]:
    grid, device = emitter.prologue.get_grid(op), [to_integer(index) for index in op.device]
    emitter.require_in_bounds(device, grid.shape, "device")
    return emitter.emit_indices(op.compute_neighbors(grid, device))


def lower_shard(op: shard.ShardOp, emitter: MpiEmitter) -> Sequence[SSAValue]:
    return [op.src]


def lower_get_sharding(op: shard.GetShardingOp, emitter: MpiEmitter) -> Sequence[SSAValue]:
    if not isinstance(annotation := op.source.owner, shard.ShardOp):
        raise emitter.create_error("the operand is not the result of a shard.shard")
    return [annotation.sharding]


def lower_sharding(op: shard.ShardingOp, emitter: MpiEmitter) -> Sequence[SSAValue]:
    grid = emitter.prologue.get_grid(op)
    halos = [to_integer(value) for value in op.dynamic_halo_sizes]
    shard_offsets = op.get_shard_offsets(
        grid, [to_integer(value) for value in op.dynamic_sharded_dims_offsets]
    )
    rows: list[list[Integer]] = []
    for dim, span in enumerate(op.build_spans(len(op.axes_by_dim) + 1, halos)):
        strides = [0] * len(grid.shape)
        for index, axis in enumerate(span.axes):
            strides[axis] = prod(grid.shape[inner] for inner in span.axes[index + 1 :])
        header = [grid.group_size(span.axes), int(dim in shard_offsets), *span.halo]
        rows.append([*header, *strides, *shard_offsets.get(dim, [0])])
    width = max(map(len, rows))
    cells = emitter.emit_indices([cell for row in rows for cell in row + [0] * (width - len(row))])
    (table,) = emitter.insert_op(
        tensor.FromElementsOp(*cells, result_type=TensorType(INDEX, [len(rows), width]))
    )
    return emitter.insert_op(tensor.CastOp(table, SHARDING_TABLE_TYPE))


def lower_shard_shape(op: shard.ShardShapeOp, emitter: MpiEmitter) -> Sequence[SSAValue]:
    dims = get_mixed_integers(op.dims.get_values(), op.dims_dynamic)
    device = get_mixed_integers(op.device.get_values(), op.device_dynamic)
    if isinstance(sharding := op.sharding.owner, shard.ShardingOp):
        grid = emitter.prologue.get_grid(sharding)
        emitter.require_in_bounds(device, grid.shape, "device")
        return emitter.emit_indices(
            get_box_shape(sharding.get_layout(dims, grid=grid).get_core_box(device))
        )
    last_row = (
        make_symbol(emitter.insert_op(tensor.DimOp(op.sharding, emitter.emit_index(0)))[0]) - 1
    )
    rows = [minimum(dim, last_row) for dim in range(len(dims))]
    return emitter.emit_indices(
        [_compute_size_from_table(op.sharding, *pair, device) for pair in zip(rows, dims)]
    )


def _compute_size_from_table(
    table: SSAValue, row: Integer, size: Integer, device: Device
) -> Integer:
    """
    Return the shard size on `device` of a dimension of `size`, from `row` of a sharding table.
    """
    position = sum(
        index * build_table_lookup(table, row, _FIRST_STRIDE_COLUMN + axis)
        for axis, index in enumerate(device)
    )
    start, stop = get_block_interval(
        size, build_table_lookup(table, row, _SHARD_COUNT_COLUMN), position
    )
    has_offsets = build_table_lookup(table, row, _HAS_OFFSETS_COLUMN)
    low, high = (
        build_table_lookup(
            table, row, _FIRST_STRIDE_COLUMN + len(device) + has_offsets * offset_index
        )
        for offset_index in (position, position + 1)
    )
    return (stop - start) * (1 - has_offsets) + (high - low)


def lower_all_slice(op: shard.AllSliceOp, emitter: MpiEmitter) -> Sequence[SSAValue]:
    group = emitter.get_group(op, op.axes)
    box = compute_block_box(emitter.emit_shape(op.input), op.split_dim, group, group.position)
    starts, shape = emit_mixed_operands(emitter, [start for start, _ in box]), get_box_shape(box)
    sliced = TensorType(get_element_type(op.input.type), emitter.emit_mixed_indices(shape)[0])
    view = tensor.ExtractSliceOp(
        op.input, starts, emit_mixed_operands(emitter, shape), [1] * len(box), sliced
    )
    return cast_to_result(emitter, emitter.insert_op(view)[0])
