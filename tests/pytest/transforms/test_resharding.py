"""Resharding between any two layouts gives each device its shard with the minimum byte count."""

import random
from itertools import permutations, product
from math import prod

import numpy as np
import pytest
from ranks import run_on_ranks

import xdsl_shard
from xdsl_shard.api.pipeline import Pipeline


def enumerate_split_axes(rank, axis_count):
    """
    Return every ordered assignment of a subset of `axis_count` grid axes to `rank` dimensions.
    """
    splits = []
    for dims in product(range(-1, rank), repeat=axis_count):
        axes_by_dim = [
            [axis for axis in range(axis_count) if dims[axis] == dim] for dim in range(rank)
        ]
        splits += [list(map(list, order)) for order in product(*map(permutations, axes_by_dim))]
    return splits


def build_reshard_program(grid, shape, source, target):
    def format_sharding(axes, halos=(), offsets=()):
        text = f"shard.sharding @grid split_axes = {axes}"
        text += f" halo_sizes = {[n for pair in halos for n in pair]}" if halos else ""
        text += f" sharded_dims_offsets = {[n for dim in offsets for n in dim]}" if offsets else ""
        return text + " : !shard.sharding"

    tensor_type = f"tensor<{'x'.join(map(str, shape))}xf32>"
    return f"""
    shard.grid @grid(shape = {"x".join(map(str, grid))})
    func.func @main(%x: {tensor_type}) -> {tensor_type} {{
      %from = {format_sharding(*source)}
      %to = {format_sharding(*target)}
      %a = shard.shard %x to %from : {tensor_type}
      %b = shard.shard %a to %to annotate_for_users : {tensor_type}
      return %b : {tensor_type}
    }}"""


def compute_shard_indices(grid, shape, device, axes, halos=(), offsets=()):
    """Return the global indices of the shard of `device` along each dimension, including halos."""
    coordinates = np.unravel_index(device, grid)
    halos = list(halos)
    offsets = list(offsets)
    indices = []
    for size, dim_axes in zip(shape, axes):
        shard_count, position = prod(grid[axis] for axis in dim_axes), 0
        for axis in dim_axes:
            position = position * grid[axis] + coordinates[axis]
        sizes = [
            size // shard_count + (i >= shard_count - size % shard_count)
            for i in range(shard_count)
        ]
        boundaries = offsets.pop(0) if offsets and dim_axes else np.cumsum([0, *sizes])
        low, high = halos.pop(0) if halos and dim_axes else (0, 0)
        indices.append(np.arange(boundaries[position] - low, boundaries[position + 1] + high))
    return indices


def check_reshard(comm, grid, shape, source, target):
    program = xdsl_shard.compile(
        xdsl_shard.parse_module(build_reshard_program(grid, shape, source, target)), comm=comm
    )
    array = np.arange(1, prod(shape) + 1, dtype=np.float32).reshape(shape)
    (result,), min_bytes = program(array), []
    for device in range(prod(grid)):
        source_indices, target_indices = (
            compute_shard_indices(grid, shape, device, *layout) for layout in (source, target)
        )
        in_bounds = [(dim >= 0) & (dim < size) for dim, size in zip(target_indices, shape)]
        expected = array[np.ix_(*(dim[mask] for dim, mask in zip(target_indices, in_bounds)))]
        local_count = prod(
            np.isin(dim[mask], source_dim).sum()
            for dim, mask, source_dim in zip(target_indices, in_bounds, source_indices)
        )
        min_bytes.append(4 * (expected.size - local_count))
        if device in result.shards:
            assert result.shards[device].shape == tuple(map(len, target_indices))
            np.testing.assert_array_equal(result.shards[device][np.ix_(*in_bounds)], expected)
    assert program.cost().bytes_received == min_bytes, (source, target)
    assert comm is not None or program.bytes_received == min_bytes
    return program


def check_matrix_pairs(comm, shape, stride=1):
    for source, target in list(product(enumerate_split_axes(2, 2), repeat=2))[::stride]:
        check_reshard(comm, (2, 3), shape, (source,), (target,))


def generate_layout(rng, grid, shape):
    axes = rng.choice(enumerate_split_axes(3, 3))
    split_dims = [(size, prod(grid[axis] for axis in dim)) for size, dim in zip(shape, axes) if dim]
    halos = [(rng.randrange(4), rng.randrange(4)) for _ in split_dims]
    offsets = [
        [0, *sorted(rng.randint(0, size) for _ in range(shard_count - 1)), size]
        for size, shard_count in split_dims
    ]
    return rng.choice([(axes,), (axes, halos), (axes, (), offsets)])


def check_random_pairs(comm, seeds):
    for seed in seeds:
        rng = random.Random(seed)
        grid = rng.choice(
            [(1, 2, 3), (3, 1, 2), (2, 3, 1)] if comm else [(2, 2, 2), (2, 3, 2), (3, 1, 2)]
        )
        shape = [rng.randint(1, 9) for _ in range(3)]
        source, target = generate_layout(rng, grid, shape), generate_layout(rng, grid, shape)
        if seed % 4 == 0:  # Same split axes, different halo sizes.
            target = (source[0], [(rng.randrange(4), rng.randrange(4)) for dim in source[0] if dim])
        check_reshard(comm, grid, shape, source, target)


def check_on_ranks(comm, stride):
    check_matrix_pairs(comm, (6, 12), stride)
    check_matrix_pairs(comm, (7, 5), stride)
    check_random_pairs(comm, range(1000, 1030, stride))


@pytest.mark.parametrize("shape", [(6, 12), (7, 5)])
def test_reshard_between_all_matrix_layouts(shape):
    check_matrix_pairs(None, shape)


def test_reshard_between_random_layouts_with_offsets_and_halos():
    check_random_pairs(None, range(80))


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
def test_reshard_on_six_ranks(stride):
    run_on_ranks(6, check_on_ranks, stride)


@pytest.mark.parametrize(
    ("source", "target", "ops"),
    [
        (([[0], []],), ([[], []],), ["shard.all_gather"]),
        (([[0], []],), ([[], [0]],), ["shard.all_to_all"]),
        (([[0], []],), ([[0], [1]],), []),
        (([[0], [1]],), ([[0], [1]], [(1, 1), (2, 0)]), ["shard.update_halo"]),
        (([[0], [1]],), ([[1], [0]],), ["shard.redistribute"]),
    ],
)
def test_upstream_collective_is_used_when_it_transfers_minimum_bytes(source, target, ops):
    program = check_reshard(None, (2, 3), (7, 11), source, target)
    assert [collective.op for collective in program.cost().collectives] == ops


@pytest.mark.parametrize("stage", ["partitioned", "mpi"])
def test_op_count_is_independent_of_grid_size(stage):
    def count_ops(axis_size):
        text = build_reshard_program(
            (axis_size,) * 3, (4096,) * 3, ([[0, 1], [2], []],), ([[2], [], [1, 0]],)
        )
        return sum(1 for _ in Pipeline(xdsl_shard.parse_module(text)).lower_to(stage).walk())

    assert count_ops(16) <= count_ops(2) + 2  # Constants that are equal on a small grid are shared.


DYNAMIC_RESHARD = """
shard.grid @grid(shape = 3)
func.func @main(%x: tensor<?x4xf32>, %offset: i64, %end: i64, %halo: i64) -> tensor<?x4xf32> {
  %blocks = shard.sharding @grid split_axes = [[0]] : !shard.sharding
  %offsets = shard.sharding @grid split_axes = [[0]] sharded_dims_offsets = [0, 1, %offset, %end] : !shard.sharding
  %halos = shard.sharding @grid split_axes = [[0]] halo_sizes = [%halo, 1] : !shard.sharding
  %a = shard.shard %x to %blocks : tensor<?x4xf32>
  %b = shard.shard %a to %offsets annotate_for_users : tensor<?x4xf32>
  %c = arith.negf %b : tensor<?x4xf32>
  %d = shard.shard %c to %halos annotate_for_users : tensor<?x4xf32>
  return %d : tensor<?x4xf32>
}"""


@pytest.mark.parametrize(("size", "offset", "halo"), [(10, 8, 2), (7, 1, 0)])
def test_reshard_with_dynamic_sizes_offsets_and_halos(size, offset, halo):
    array = np.arange(4 * size, dtype=np.float32).reshape(size, 4)
    (global_result,) = xdsl_shard.compile(xdsl_shard.parse_module(DYNAMIC_RESHARD))(
        array, offset, size, halo
    )
    np.testing.assert_array_equal(global_result.gather(), -array)

    spmd_module = Pipeline(xdsl_shard.parse_module(DYNAMIC_RESHARD)).lower_to("partitioned")
    shards = [array[compute_shard_indices((3,), [size], device, [[0]])[0]] for device in range(3)]
    (spmd_result,) = xdsl_shard.compile(spmd_module, spmd=True)(
        shards, [offset] * 3, [size] * 3, [halo] * 3
    )
    for device in range(3):
        np.testing.assert_array_equal(spmd_result.shards[device], global_result.shards[device])
