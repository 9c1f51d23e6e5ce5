"""
Per-device programs with one collective each, and their expected results computed in NumPy.

This module does not import `xdsl_shard`, so the expected results are independent of every backend.
"""

from dataclasses import dataclass
from functools import reduce
from itertools import cycle, permutations, product
from math import ceil, prod

import ml_dtypes
import numpy as np

DTYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
    "i1": np.bool_,
    "i8": np.int8,
    "i16": np.int16,
    "i32": np.int32,
    "i64": np.int64,
    "index": np.int64,
    "complex<f32>": np.complex64,
    "complex<f64>": np.complex128,
}
GRIDS = [(3,), (2, 3), (2, 1, 3), (2, 2, 2)]
REDUCTION_OPS = ("all_reduce", "reduce", "reduce_scatter")
OPS = (*REDUCTION_OPS, "all_gather", "all_slice", "all_to_all", "broadcast", "gather", "scatter")
OPS += ("shift", "send_recv", "update_halo")


@dataclass
class CollectiveCase:
    """A program whose `@main` has one argument and one result. Lists are by linear device index."""

    name: str
    grid: tuple
    text: str
    inputs: list
    expected: list
    bytes_received: list

    def check(self, device, result):
        """Assert that `result` equals the expected result of `device`."""
        expected = self.expected[device]
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype), self.text
        wide_dtype = np.int64 if expected.dtype.kind in "bi" else np.complex128
        np.testing.assert_array_equal(
            result.astype(wide_dtype), expected.astype(wide_dtype), self.text
        )


def compute_device_groups(grid, axes):
    """Return the linear device indices of each group, with the first of `axes` outermost."""
    other_axes = [axis for axis in range(len(grid)) if axis not in axes]
    device_indices = np.arange(prod(grid)).reshape(grid).transpose([*other_axes, *axes])
    return device_indices.reshape(-1, prod(grid[axis] for axis in axes)).tolist()


def split_blocks(array, block_count, dim):
    """Split `array` along `dim` into `block_count` blocks. The last ones take the remainder."""
    base_size, remainder = divmod(array.shape[dim], block_count)
    sizes = [base_size] * (block_count - remainder) + [base_size + 1] * remainder
    return np.split(array, np.cumsum(sizes)[:-1], dim)


def get_reduction_kinds(element):
    if element.startswith("complex"):
        return ["sum", "product"]
    bitwise = ["bitwise_and", "bitwise_or", "bitwise_xor"] if element.startswith("i") else []
    return ["sum", "product", "max", "min", "average", *bitwise]


def compute_reduction(kind, arrays, dtype):
    """Reduce `arrays` in a wide type. Inputs are small, so the result is exact in any order."""
    dtype = np.dtype(dtype)
    is_integer = dtype.kind in "bi"
    wide_dtype = np.int64 if is_integer else np.complex128 if dtype.kind == "c" else np.float64
    sign = -1 if dtype.kind == "b" else 1  # As a signed number, `true` is -1.
    operands = [array.astype(dtype).astype(wide_dtype) * sign for array in arrays]
    ufunc_names = {
        "sum": "add",
        "average": "add",
        "product": "multiply",
        "max": "maximum",
        "min": "minimum",
    }
    total = reduce(getattr(np, ufunc_names.get(kind, kind)), operands)

    def narrow(values):
        return np.asarray(values & 1 if dtype.kind == "b" else values).astype(dtype)

    if kind != "average":
        return narrow(total)
    mean = narrow(total).astype(wide_dtype) / len(arrays)
    return narrow(np.trunc(mean).astype(wide_dtype) if is_integer else mean)


def compute_collective(op, inputs, *, kind=None, dtype=None, dim=0, concat_dim=0, root=0):
    """Return the results of one device group, and the bytes that each of its devices receives."""
    group_size = len(inputs)
    positions = range(group_size)
    if op in REDUCTION_OPS:
        total = compute_reduction(kind, inputs, dtype)
        if op == "all_reduce":
            return [total] * group_size, [
                ceil(2 * total.nbytes * (group_size - 1) / group_size)
            ] * group_size
        if op == "reduce_scatter":
            parts = split_blocks(total, group_size, dim)
            return parts, [part.nbytes * (group_size - 1) for part in parts]
        results = [total if i == root else np.zeros_like(total) for i in positions]
        return results, [total.nbytes * (group_size - 1) * (i == root) for i in positions]
    if op in ("all_gather", "gather"):
        gathered = np.concatenate(inputs, concat_dim)
        receiver_mask = [op == "all_gather" or i == root for i in positions]
        results = [
            gathered if is_receiver else np.zeros_like(gathered) for is_receiver in receiver_mask
        ]
        return results, [
            (gathered.nbytes - local.nbytes) * is_receiver
            for local, is_receiver in zip(inputs, receiver_mask)
        ]
    if op == "all_slice":
        return [split_blocks(inputs[i], group_size, dim)[i] for i in positions], [0] * group_size
    if op == "all_to_all":
        chunks = [split_blocks(array, group_size, dim) for array in inputs]
        results = [np.concatenate([parts[i] for parts in chunks], concat_dim) for i in positions]
        return results, [results[i].nbytes - chunks[i][i].nbytes for i in positions]
    results = (
        [inputs[root]] * group_size
        if op == "broadcast"
        else split_blocks(inputs[root], group_size, dim)
    )
    return results, [results[i].nbytes * (i != root) for i in positions]


def compute_shift(inputs, offset, rotate):
    results, received = [np.zeros_like(array) for array in inputs], [0] * len(inputs)
    for source, array in enumerate(inputs):
        target = (source + offset) % len(inputs) if rotate else source + offset
        if 0 <= target < len(inputs):
            results[target], received[target] = array, array.nbytes * (source != target)
    return results, received


def compute_halo_update(inputs, device_counts, halos):
    """
    Return each device's array with updated halos, and the bytes that it receives.

    `device_counts` has the number of devices along each dimension. `inputs` is in row-major order.
    """
    coordinates = list(product(*map(range, device_counts)))
    owners = []  # By dimension and global index: (owner's position, local index).
    for dim, (low, high) in enumerate(halos):
        sizes = {
            coordinate[dim]: array.shape[dim] for coordinate, array in zip(coordinates, inputs)
        }
        owners.append(
            [(position, i) for position, size in sizes.items() for i in range(low, size - high)]
        )
    results, received = [array.copy() for array in inputs], [0] * len(inputs)
    for device_index, (coordinate, result) in enumerate(zip(coordinates, results)):
        starts = [
            sum(position < local_position for position, _ in owner)
            for local_position, owner in zip(coordinate, owners)
        ]
        for cell in np.ndindex(result.shape):
            index = [start + i - low for start, i, (low, _) in zip(starts, cell, halos)]
            if all(0 <= i < len(owner) for i, owner in zip(index, owners)):
                owner_coordinate, local_index = zip(*(owner[i] for i, owner in zip(index, owners)))
                result[cell] = inputs[coordinates.index(owner_coordinate)][local_index]
                received[device_index] += result.itemsize * (owner_coordinate != coordinate)
    return results, received


def _generate_array(rng, shape, element, kind):
    dtype = np.dtype(DTYPES[element])
    if dtype.kind == "b":
        return rng.integers(0, 2, shape).astype(dtype)
    if dtype.kind == "i":
        return rng.integers(-100, 100, shape).astype(dtype)
    values = (
        rng.choice([-2.0, -1.0, 1.0, 2.0], shape)
        if kind == "product"
        else rng.integers(-15, 15, shape)
    )
    if kind in ("max", "min"):
        values = np.where(rng.random(shape) < 0.1, np.nan, values)
    if dtype.kind == "c":
        values = values * rng.choice([1, 1j], shape)
    return values.astype(dtype)


def _format_type(arrays, element, dynamic, container="tensor"):
    sizes = ["?" if dynamic else size for size in arrays[0].shape]
    return f"{container}<{''.join(f'{size}x' for size in sizes)}{element}>"


def make_case(rng, op, grid, axes, element, uneven, kind=None):
    """
    Generate a random case of `op` over `axes` of `grid`.

    With `uneven`, every dimension is dynamic, sizes may not be divisible by the group size, and the
    root is an SSA operand.
    """
    axes, group_size = list(axes), prod(grid[axis] for axis in axes)
    dim = int(rng.integers(2))
    concat_dim = int(rng.integers(2))
    root = int(rng.integers(group_size))
    result_element, container, setup = element, "tensor", ""
    if op in REDUCTION_OPS:
        kind = kind or str(rng.choice(get_reduction_kinds(element)))
        if rng.random() < 0.3:
            result_element = {"f16": "f32", "f32": "f64", "i8": "i32", "i64": "i16"}.get(
                element, element
            )
    if op in ("all_reduce", "update_halo") and rng.random() < 0.3:
        container = "memref"

    shape = rng.integers(1, 4, 2)
    shape[dim] = rng.integers(0, 2 * group_size + 2) if uneven else shape[dim] * group_size
    shapes = [shape.copy() for _ in range(group_size)]
    if uneven and op in ("all_gather", "gather", "all_to_all"):
        for local_shape in shapes:
            local_shape[concat_dim] = rng.integers(0, 5)

    coordinates = (
        [int(i) for i in np.unravel_index(root, [grid[axis] for axis in axes])] if axes else []
    )
    extra_types = ""
    if uneven and axes and op in ("broadcast", "gather", "reduce", "scatter"):
        setup = f"%root = arith.constant {coordinates[0]} : index"
        coordinates[0], extra_types = "%root", ", index"
    root_clause = f"root = [{', '.join(map(str, coordinates))}]"
    grid_clause, group_axes = f"on @grid grid_axes = {axes}", axes
    options = {
        "all_gather": f"gather_axis = {concat_dim}",
        "all_reduce": f"reduction = {kind}",
        "all_slice": f"slice_axis = {dim}",
        "all_to_all": f"split_axis = {dim} concat_axis = {concat_dim}",
        "broadcast": root_clause,
        "gather": f"gather_axis = {concat_dim} {root_clause}",
        "reduce": f"reduction = {kind} {root_clause}",
        "reduce_scatter": f"reduction = {kind} scatter_axis = {dim}",
        "scatter": f"scatter_axis = {dim} {root_clause}",
    }.get(op)

    def compute_expected(arrays):
        dtype = DTYPES[result_element]
        return compute_collective(
            op, arrays, kind=kind, dtype=dtype, dim=dim, concat_dim=concat_dim, root=root
        )

    if op in ("shift", "send_recv"):
        group_axes = [axes[rng.integers(len(axes))]]
        offset, rotate = int(rng.integers(-3, 4)), op == "send_recv" or rng.random() < 0.5
        options = f"shift_axis = {group_axes[0]} offset = {offset} {'rotate' * rotate}"

        def compute_expected(arrays):
            return compute_shift(arrays, offset, rotate)

    if op == "update_halo":
        split_index = int(rng.integers(len(axes) + 1))
        split = [axes[:split_index], axes[split_index:]]
        device_counts = [prod(grid[axis] for axis in dim_axes) for dim_axes in split]
        halos = [rng.integers(0, 3, 2).tolist() if dim_axes else [0, 0] for dim_axes in split]
        cores = [rng.integers(2, 5, n) if uneven else [3] * n for n in device_counts]
        shapes = [np.add(core, np.sum(halos, 1)) for core in product(*cores)]
        widths = [width for halo, dim_axes in zip(halos, split) if dim_axes for width in halo]

        def compute_expected(arrays):
            return compute_halo_update(arrays, device_counts, halos)

    inputs, expected, received = ([None] * prod(grid) for _ in range(3))
    for group in compute_device_groups(grid, group_axes):
        arrays = [
            _generate_array(rng, tuple(local_shape), element, kind)
            for _, local_shape in zip(group, cycle(shapes))
        ]
        for device, *values in zip(group, arrays, *compute_expected(arrays)):
            inputs[device], expected[device], received[device] = values

    input_type = _format_type(inputs, element, uneven, container)
    result_type = _format_type(expected, result_element, uneven, container)
    if op == "update_halo":
        sizes = f"halo_sizes = {widths}" if widths else ""
        body = f"%y = shard.update_halo %x on @grid split_axes = {split} {sizes} : {input_type}"
    elif op == "send_recv":
        body = _format_ring_exchange(grid, axes, group_axes[0], offset, input_type)
    elif "root" in options:
        body = f"%y = shard.{op} %x {grid_clause} {options} : ({input_type}{extra_types}) -> {result_type}"
    else:
        body = f"%y = shard.{op} %x {grid_clause} {options} : {input_type} -> {result_type}"
    text = f"""shard.grid @grid(shape = {"x".join(map(str, grid))})
func.func @main(%x: {input_type}) -> {result_type} {{
  {setup}
  {body}
  return %y : {result_type}
}}"""
    name = f"{op}-{axes}-{element}-{'uneven' if uneven else 'even'}"
    return CollectiveCase(name, tuple(grid), text, inputs, expected, received)


def _format_ring_exchange(grid, axes, axis, offset, tensor_type):
    """Return IR in which each device sends to the peer at `offset` along `axis`, then receives."""
    size, index_types = grid[axis], ", ".join(["index"] * len(axes))
    coordinates = [f"%at{grid_axis}" for grid_axis in axes]
    destination, source = (
        ", ".join(coordinates).replace(f"%at{axis}", name) for name in ("%to", "%from")
    )
    return f"""{", ".join(coordinates)} = shard.process_multi_index on @grid axes = {axes} : {index_types}
  %size = arith.constant {size} : index
  %ahead = arith.constant {offset % size} : index
  %behind = arith.constant {-offset % size} : index
  %0 = arith.addi %at{axis}, %ahead : index
  %to = arith.remsi %0, %size : index
  %1 = arith.addi %at{axis}, %behind : index
  %from = arith.remsi %1, %size : index
  %sent = shard.send %x on @grid grid_axes = {axes} destination = [{destination}] : ({tensor_type}, {index_types}) -> {tensor_type}
  %y = shard.recv %x on @grid grid_axes = {axes} source = [{source}] : ({tensor_type}, {index_types}) -> {tensor_type}"""


def generate_collective_cases(grid, ops=OPS, seed=0):
    """Yield each op on every ordered subset of the axes, even and uneven, cycling through types."""
    rng = np.random.default_rng([seed, *grid])
    for op in ops:
        elements = cycle(rng.permutation(list(DTYPES)).tolist())
        min_axis_count = 1 if op in ("shift", "send_recv") else 0
        for axis_count in range(min_axis_count, len(grid) + 1):
            for axes, uneven in product(permutations(range(len(grid)), axis_count), (False, True)):
                yield make_case(rng, op, grid, axes, next(elements), uneven)


def generate_reduction_cases(grid, seed=0):
    """Yield a case over all grid axes for each element type and each reduction kind it supports."""
    rng = np.random.default_rng([seed, *grid])
    ops = cycle(REDUCTION_OPS)
    for element in DTYPES:
        for kind in get_reduction_kinds(element):
            yield make_case(rng, next(ops), grid, range(len(grid)), element, False, kind)
