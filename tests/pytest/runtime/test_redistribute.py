"""`shard.redistribute` on MPI ranks delivers the correct elements with the minimum byte count."""

from itertools import cycle, permutations, product
from math import prod
from unittest.mock import patch

import numpy as np
import pytest
from mpi_programs import TRANSPORTS, build_redistribute_module, lower_to_mpi
from ranks import run_on_ranks

from xdsl_shard.interpreters.executor import Executor
from xdsl_shard.layout import Exchange, Grid, Layout, Span

FILL_VALUE = -7


def compute_global_indices(layout, device):
    """
    Return the global linear index of each element of the shard of `device`, or -1 if it is out of
    bounds.
    """
    indices = np.ix_(*(np.arange(start, stop) for start, stop in layout.box(device)))
    linear, in_bounds = np.zeros((), np.int64), np.ones((), bool)
    for index, size in zip(indices, layout.shape):
        linear, in_bounds = linear * size + index, in_bounds & (index >= 0) & (index < size)
    return np.where(in_bounds, linear, -1)


def check_exchanges(comm, exchanges):
    from xdsl_shard.runtime.mpi.transfers import GroupTransfers

    for exchange, transport in zip(exchanges, cycle(TRANSPORTS)):
        device = exchange.source.grid.device(comm.rank)
        source_indices = compute_global_indices(exchange.source, device)
        target_indices = compute_global_indices(exchange.target, device)
        read_indices = [
            compute_global_indices(read, device).ravel()
            for read in exchange.reads or [exchange.target]
        ]
        is_required = np.isin(target_indices, np.concatenate(read_indices)) & (target_indices >= 0)
        module = lower_to_mpi(build_redistribute_module(exchange, FILL_VALUE))
        spy = patch.object(
            GroupTransfers, "exchange", autospec=True, side_effect=GroupTransfers.exchange
        )
        with transport(comm) as functions, spy as calls:
            executor = Executor(module, functions=[functions])
            for scale in (1, 3):
                (result,) = executor(source_indices * scale)
                expected = np.where(is_required, target_indices * scale, FILL_VALUE)
                np.testing.assert_array_equal(result, expected, str(exchange))
        transfers, _, received = calls.call_args.args
        received_count = sum(
            peer_buffer.size for rank, peer_buffer in received if rank != transfers.group.rank
        )
        assert received_count == np.sum(is_required & ~np.isin(target_indices, source_indices)), (
            exchange
        )
    return len(exchanges)


def enumerate_matrix_exchanges(shape):
    grid = Grid((2, 3))
    orders = [axes for count in range(3) for axes in permutations(range(2), count)]
    splits = [(a, b) for a, b in product(orders, orders) if not set(a) & set(b)]
    layouts = [Layout.split(grid, shape, split) for split in splits]
    return [Exchange(source, target) for source, target in permutations(layouts, 2)]


def generate_layout(rng, grid, shape, allow_windows):
    dims = rng.integers(len(shape) + 1, size=len(grid.shape))
    spans = []
    for dim, size in enumerate(shape):
        axes = tuple(int(axis) for axis in rng.permutation(len(dims)) if dims[axis] == dim)
        shard_count, span_kind = grid.group_size(axes), rng.integers(3 + allow_windows)
        if span_kind == 1 and axes:
            offsets = sorted(rng.integers(size + 1, size=shard_count - 1).tolist())
            spans.append(Span.from_offsets(axes, [0, *offsets, size]))
        elif span_kind == 2:
            spans.append(Span(axes, halo=tuple(rng.integers(4, size=2).tolist())))
        elif span_kind == 3:
            bounds = np.sort(rng.integers(-2, size + 3, (shard_count, 2))).tolist()
            spans.append(Span(axes, tuple(map(tuple, bounds))))
        else:
            spans.append(Span(axes))
    return Layout(grid, shape, tuple(spans))


def generate_exchanges(grid, count):
    rng, grid = np.random.default_rng(grid), Grid(grid)
    exchanges = []
    for _ in range(count):
        shape = tuple(rng.choice([0, 1, 4, 5, 7, 7, 9], rng.integers(4)).tolist())
        layouts = (
            generate_layout(rng, grid, shape, allow_windows) for allow_windows in (False, True)
        )
        exchanges.append(Exchange(*layouts))
    return exchanges


def build_star_stencil_exchange(grid):
    """Return a halo exchange whose corners are not read, so they are filled and never sent."""
    bounds = [(0, 3), (3, 7)]
    rows, columns = (Span((axis,), tuple(bounds)) for axis in range(2))
    halo_bounds = [tuple((a - 1, a) for a, _ in bounds), tuple((b, b + 1) for _, b in bounds)]
    source = Layout(grid, (7, 7), (rows, columns))
    target = Layout(grid, (7, 7), (Span((0,), halo=(1, 1)), Span((1,), halo=(1, 1))))
    reads = [
        target.with_span(1, columns),
        *(source.with_span(1, Span((1,), s)) for s in halo_bounds),
    ]
    return Exchange(source, target, tuple(reads))


def test_redistribute_between_sampled_layouts():
    exchanges = [build_star_stencil_exchange(Grid((2, 2))), *generate_exchanges((2, 2), 20)]
    assert run_on_ranks(4, check_exchanges, exchanges) == [21] * 4


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(6, 12), (7, 5)], ids=str)
def test_redistribute_between_all_matrix_layouts(shape):
    assert run_on_ranks(6, check_exchanges, enumerate_matrix_exchanges(shape)) == [110] * 6


@pytest.mark.slow
@pytest.mark.parametrize("grid, count", [((2, 1, 3), 100), ((2, 2, 2), 50), ((2, 4, 2), 10)])
def test_redistribute_between_random_layouts_on_3d_grid(grid, count):
    run_on_ranks(prod(grid), check_exchanges, generate_exchanges(grid, count))
