"""
The shard offsets of an operand's `?` dimensions, recorded so devices need not exchange sizes.

`{shard.operand_cuts = [[array<i16: 0>, array<i64: 7>], []]}` means that dimension 0 has global size
7 and is split over grid axis 0 by the block rule. Two or more values are explicit shard offsets,
and `[]` gives no information.
"""

from collections.abc import Callable

from xdsl.dialects.builtin import I16, I64, ArrayAttr, DenseArrayBase, i16, i64
from xdsl.ir import Attribute, Operation
from xdsl.utils.hints import isa

from xdsl_shard.layout import Axes, Device, Grid, Layout, Span
from xdsl_shard.layout.boxes import get_block_interval
from xdsl_shard.layout.integers import Integer, are_static, select_entry

OPERAND_OFFSETS_ATTR = "shard.operand_cuts"


def annotate_operand_offsets(op: Operation, layout: Layout) -> None:
    """
    Record the shard offsets of `layout` on `op`. Even layouts need no annotation.

    `op` is an `all_gather`, `gather`, `all_to_all` or `update_halo`.
    """

    def encode_dim(span: Span, size: Integer, local_size: int | None) -> ArrayAttr[Attribute]:
        offsets = [size] if span.bounds is None else [0, *(stop for _, stop in span.bounds)]
        if local_size is not None or not are_static(*offsets):
            return ArrayAttr(())
        offsets_attr = DenseArrayBase.from_list(i64, [int(offset) for offset in offsets])
        return ArrayAttr((DenseArrayBase.from_list(i16, span.axes), offsets_attr))

    dims = list(map(encode_dim, layout.spans, layout.shape, layout.local_shape))
    if any(dim.data for dim in dims):
        op.attributes[OPERAND_OFFSETS_ATTR] = ArrayAttr(dims)


def get_declared_offsets(
    op: Operation, dim: int, grid: Grid, device: Device, axes: Axes
) -> Callable[[Integer], Integer] | None:
    """
    Return a function from a position along `axes` to the offset of its core along `dim`.

    Offsets are relative to the concatenation of the group's cores, so the position after the last
    gives the concatenated size. Return None if `op` has no applicable annotation.
    """
    dims = op.attributes.get(OPERAND_OFFSETS_ATTR)
    if not isa(dims, ArrayAttr[ArrayAttr]) or dim >= len(dims) or len(dims.data[dim]) != 2:
        return None
    axes_array, offsets_array = dims.data[dim]
    if not (isa(axes_array, DenseArrayBase[I16]) and isa(offsets_array, DenseArrayBase[I64])):
        return None
    split_axes, offsets = tuple(axes_array.get_values()), offsets_array.get_values()
    # A group's shards are contiguous only if `axes` are the innermost of `split_axes`.
    if split_axes[-len(axes) :] != axes or not all(
        0 <= axis < len(grid.shape) for axis in split_axes
    ):
        return None
    shard_count = grid.group_size(split_axes)
    first_shard = grid.get_position(grid.get_peer(device, axes, 0), split_axes)
    if len(offsets) not in (1, shard_count + 1):
        return None

    def get_offset(shard_index: Integer) -> Integer:
        return (
            get_block_interval(offsets[0], shard_count, shard_index)[0]
            if len(offsets) == 1
            else select_entry(offsets, shard_index)
        )

    return lambda position: get_offset(first_shard + position) - get_offset(first_shard)
