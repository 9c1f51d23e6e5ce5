"""Bounds-checked element access, slicing and reshaping, common to tensors and memrefs."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from xdsl.dialects import memref, tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX
from xdsl.ir import Attribute, Operation

from xdsl_shard.dialects.element_types import get_static_shape
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.dialects.patches.tensor import find_dropped_dims
from xdsl_shard.errors import RunError


def substitute_dynamic_values(static: Sequence[int], dynamic: Iterator[int]) -> tuple[int, ...]:
    """Return `static` with each `DYNAMIC_INDEX` replaced by the next value of `dynamic`."""
    return tuple(int(next(dynamic)) if n == DYNAMIC_INDEX else n for n in static)


def compute_result_shape(op: Operation, dynamic_sizes: Sequence[int]) -> tuple[int, ...]:
    """Return the result shape of `op`, with its dynamic dimensions taken from `dynamic_sizes`."""
    sizes = iter(dynamic_sizes)
    shape = tuple(
        int(next(sizes)) if n is None else n for n in get_static_shape(op.results[0].type)
    )
    if min(shape, default=0) < 0:
        raise RunError(f"{describe_op(op)}: the shape {shape} has a negative size")
    if math.prod(filter(None, shape)) >= 2**59:  # NumPy counts bytes in 63 bits.
        raise RunError(f"{describe_op(op)}: the shape {shape} is too large")
    return shape


def check_shape(op: Operation, array: np.ndarray, expected_type: Attribute) -> np.ndarray:
    expected = get_static_shape(expected_type)
    is_ranked = not expected_type.name.startswith("unranked")
    if is_ranked and (
        array.ndim != len(expected)
        or any(n not in (None, m) for n, m in zip(expected, array.shape))
    ):
        raise RunError(f"{describe_op(op)}: the shape {array.shape} does not match {expected_type}")
    return array


def check_indices(op: Operation, indices: Sequence[np.ndarray | int], shape: Sequence[int]) -> None:
    for dim, (index, size) in enumerate(zip(indices, shape)):
        extrema = (index.min(), index.max()) if isinstance(index, np.ndarray) else (index,)
        for extremum in extrema:
            if not 0 <= extremum < size:
                raise RunError(
                    f"{describe_op(op)}: index {extremum} is out of bounds for dimension {dim} "
                    f"of size {size}"
                )


def get_dimension_size(op: Operation, array: np.ndarray, dim: int) -> int:
    if not 0 <= dim < array.ndim:
        raise RunError(f"{describe_op(op)}: there is no dimension {dim} in the shape {array.shape}")
    return array.shape[dim]


def get_slice_view(
    op: tensor.ExtractSliceOp | tensor.InsertSliceOp | memref.SubviewOp,
    array: np.ndarray,
    dynamic: Sequence[int],
    slice_type: Attribute,
) -> np.ndarray:
    """Return the view of `array` that `op` selects, rank-reduced to `slice_type`."""
    values = iter(dynamic)
    static_sizes = op.static_sizes.get_values()
    offsets = substitute_dynamic_values(op.static_offsets.get_values(), values)
    sizes = substitute_dynamic_values(static_sizes, values)
    strides = substitute_dynamic_values(op.static_strides.get_values(), values)
    slices: list[slice] = []
    for dim, (offset, size, stride, extent) in enumerate(zip(offsets, sizes, strides, array.shape)):
        last = offset + (size - 1) * stride
        if size == 0:
            slices.append(slice(0, 0))
        elif size < 0 or not (0 <= offset < extent and 0 <= last < extent):
            raise RunError(
                f"{describe_op(op)}: the slice with offset {offset}, size {size} and stride "
                f"{stride} is out of bounds for dimension {dim} of size {extent}"
            )
        elif stride < 0:
            slices.append(slice(offset, last - 1 if last else None, stride))
        else:
            slices.append(slice(offset, last + 1, stride or 1))
    view = array[(*slices, ...)]
    if view.shape != sizes:  # A stride of 0 repeats an element.
        view = np.broadcast_to(view, sizes)
    result_shape = [DYNAMIC_INDEX if n is None else n for n in get_static_shape(slice_type)]
    if len(result_shape) == len(sizes):
        return view
    return view.squeeze(tuple(find_dropped_dims(static_sizes, result_shape) or ()))


def compute_collapsed_shape(
    op: tensor.CollapseShapeOp | memref.CollapseShapeOp, shape: Sequence[int]
) -> list[int]:
    return [math.prod(shape[dim.value.data] for dim in group) for group in op.reassociation]


def reshape_array(op: Operation, array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    if min(shape, default=0) < 0 or math.prod(shape) != array.size:
        raise RunError(f"{describe_op(op)}: cannot reshape {array.shape} to {tuple(shape)}")
    return array.reshape(shape)


def copy_array(op: Operation, target: np.ndarray, source: np.ndarray) -> None:
    if target.shape != source.shape:
        raise RunError(f"{describe_op(op)}: cannot copy the shape {source.shape} to {target.shape}")
    require_writable(op, target)[...] = source


def require_writable(op: Operation, array: np.ndarray) -> np.ndarray:
    if not array.flags.writeable:
        raise RunError(f"{describe_op(op)}: the buffer is read-only")
    return array
