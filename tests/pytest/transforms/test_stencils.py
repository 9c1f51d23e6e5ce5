"""The stencil examples match NumPy, and each time step receives exactly its halo."""

import tracemalloc
from itertools import product
from math import prod
from pathlib import Path

import numpy as np
import pytest
from programs import count_collectives, run_and_check
from ranks import run_on_ranks

import xdsl_shard

EXAMPLES = Path(__file__).parents[3] / "examples" / "stencils"


def shift_array(u, offset):
    radius = max(map(abs, offset))
    return np.pad(u, radius)[
        tuple(slice(radius + d, radius + d + n) for d, n in zip(offset, u.shape))
    ]


def sum_neighbors(u):
    return sum(shift_array(u, offset) for offset in [(-1, 0), (1, 0), (0, -1), (0, 1)])


def solve_heat5(u):
    for _ in range(50):
        u = u + 0.2 * (sum_neighbors(u) - 4 * u)
    return u


def solve_heat9(u):
    for _ in range(50):
        u = (
            0.5 * u
            + 0.1 * sum_neighbors(u)
            + 0.025 * sum(shift_array(u, x) for x in product((-1, 1), repeat=2))
        )
    return u


def solve_wave(previous, u):
    weights = [-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560]
    for _ in range(20):
        laplacian = sum(
            weights[abs(r)] * shift_array(u, r * e)
            for e in np.eye(3, dtype=int)
            for r in range(-4, 5)
        )
        previous, u = u, 2 * u - previous + 0.1 * laplacian
    return u


def solve_poisson(b):
    def build_second_difference_matrix(n):
        return 2 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1)

    row_count, column_count = b.shape
    matrix = np.kron(build_second_difference_matrix(row_count), np.eye(column_count)) + np.kron(
        np.eye(row_count), build_second_difference_matrix(column_count)
    )
    return np.linalg.solve(matrix, b.ravel()).reshape(b.shape)


SOLVERS = {
    "heat5": solve_heat5,
    "heat9": solve_heat9,
    "wave": solve_wave,
    "conjugate_gradients": solve_poisson,
}
CASES = [*product(SOLVERS, ["rows", "tiles"]), ("wave", "blocks")]


def check_example(comm, name, plan):
    program = xdsl_shard.compile(EXAMPLES / f"{name}.mlir", EXAMPLES / f"{plan}.toml", comm)
    random = np.random.default_rng(0)
    inputs = [random.standard_normal(layout.shape) for layout in program.argument_layouts]
    np.testing.assert_allclose(program(*inputs)[0].gather(), SOLVERS[name](*inputs), atol=1e-8)
    return program


def check_plan(comm, plan):
    for name in (name for name, other in CASES if other == plan):
        check_example(comm, name, plan)


def compute_halo_bytes(program, radius, include_corners):
    layout = program.argument_layouts[-1]
    totals = []
    for device in range(layout.grid.size):
        core = layout.get_core_box(layout.grid.device(device))
        core_shape = [stop - start for start, stop in core]
        padded_shape = [
            min(stop + radius, n) - max(start - radius, 0)
            for (start, stop), n in zip(core, layout.shape)
        ]
        face_element_count = sum(
            (b - a) * prod(core_shape) // a for a, b in zip(core_shape, padded_shape)
        )
        totals.append(
            8 * (prod(padded_shape) - prod(core_shape) if include_corners else face_element_count)
        )
    return np.array(totals)


@pytest.mark.parametrize(("name", "plan"), CASES)
def test_simulated_example_receives_only_halos(name, plan):
    program = check_example(None, name, plan)
    if name == "conjugate_gradients":
        cost = program.cost()
        assert not cost.exact
        assert [x.count for x in cost.collectives] == [1, None, None, None]
        return
    step_count, radius = (20, 4) if name == "wave" else (50, 1)
    expected = (
        step_count * compute_halo_bytes(program, radius, include_corners=name == "heat9")
    ).tolist()
    assert program.bytes_received == program.cost().bytes_received == expected
    uses_update_halo = plan == "rows" or name == "heat9"
    assert count_collectives(program) == {"update_halo" if uses_update_halo else "redistribute": 1}


@pytest.mark.parametrize(("plan", "rank_count"), [("rows", 3), ("tiles", 6), ("blocks", 8)])
def test_examples_match_numpy_on_mpi(plan, rank_count):
    run_on_ranks(rank_count, check_plan, plan)


def test_halo_may_be_wider_than_neighbor_shard():
    program = run_and_check((EXAMPLES / "wave.mlir").read_text(), {"x": 11}, {"u": ["x"]})
    assert (
        program.bytes_received
        == (20 * compute_halo_bytes(program, 4, include_corners=False)).tolist()
    )


def test_peak_memory_is_independent_of_step_count():
    def measure_peak_bytes(step_count):
        text = (
            (EXAMPLES / "heat5.mlir").read_text().replace("constant 50", f"constant {step_count}")
        )
        program = xdsl_shard.compile(xdsl_shard.parse_module(text), EXAMPLES / "tiles.toml")
        program(np.ones((61, 47)))
        tracemalloc.start()
        program(np.ones((61, 47)))
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_bytes(600) < measure_peak_bytes(20) + 5 * 61 * 47 * 8


INTERIOR = """
!u = tensor<14x9xf32>
!inner = tensor<12x7xf32>
func.func @main(%u: !u, %steps: index) -> !u {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %final = scf.for %i = %c0 to %steps step %c1 iter_args(%v = %u) -> (!u) {
    %n = tensor.extract_slice %v[0, 1] [12, 7] [1, 1] : !u to !inner
    %s = tensor.extract_slice %v[2, 1] [12, 7] [1, 1] : !u to !inner
    %w = tensor.extract_slice %v[1, 0] [12, 7] [1, 1] : !u to !inner
    %e = tensor.extract_slice %v[1, 2] [12, 7] [1, 1] : !u to !inner
    %a = arith.negf %n : !inner
    %b = arith.addf %a, %w : !inner
    %c = arith.addf %b, %s : !inner
    %d = arith.subf %c, %e : !inner
    %next = tensor.insert_slice %d into %v[1, 1] [12, 7] [1, 1] : !inner into !u
    scf.yield %next : !u
  }
  return %final : !u
}"""


def test_interior_update_exchanges_only_borders():
    inputs = [np.arange(126, dtype=np.float32).reshape(14, 9), 3]
    program = run_and_check(INTERIOR, {"x": 4}, {"u": ["x"]}, inputs=inputs)
    assert count_collectives(program) == {"update_halo": 1}
    assert program.bytes_received == [3 * 4 * 7 * neighbor_count for neighbor_count in (1, 2, 2, 1)]
    steps = program.get_executable().executors[1].listing()
    assert [step for step in steps if step.startswith("  kernel copy")] == [
        "  kernel copy (tensor.insert_slice)"
    ]


SCAN = """
!all = tensor<5x7xf32>
!row = tensor<7xf32>
func.func @main(%xs: !all, %steps: index) -> !all {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zeros = arith.constant dense<0.0> : !row
  %final:2 = scf.for %i = %c0 to %steps step %c1 iter_args(%total = %zeros, %ys = %xs) -> (!row, !all) {
    %x = tensor.extract_slice %xs[%i, 0] [1, 7] [1, 1] : !all to !row
    %sum = arith.addf %total, %x : !row
    %next = tensor.insert_slice %sum into %ys[%i, 0] [1, 7] [1, 1] : !row into !all
    scf.yield %sum, %next : !row, !all
  }
  return %final#1 : !all
}"""


def test_loop_over_unsplit_dimension_does_not_redistribute():
    xs = np.arange(35, dtype=np.float32).reshape(5, 7)
    program = run_and_check(SCAN, {"x": 3}, {"xs": [[], "x"]}, inputs=[xs, 5])
    assert "redistribute" not in str(program.get_executable().module)
    np.testing.assert_array_equal(program(xs, 5)[0].gather(), xs.cumsum(0))
    with pytest.raises(xdsl_shard.RunError, match=r"<text>:9: .*out of bounds"):
        program(xs, 6)


DECLARED_HALOS = """
shard.grid @grid(shape = 3)
func.func @main(%u: tensor<10xf32>) -> tensor<10xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c5 = arith.constant 5 : index
  %edge = arith.constant 7.0 : f32
  %halos = shard.sharding @grid split_axes = [[0]] halo_sizes = [2, 1] : !shard.sharding
  %annotated = shard.shard %u to %halos : tensor<10xf32>
  %final = scf.for %i = %c0 to %c5 step %c1 iter_args(%v = %annotated) -> (tensor<10xf32>) {
    %p = tensor.pad %v low[2] high[1] {
    ^bb0(%j: index):
      tensor.yield %edge : f32
    } : tensor<10xf32> to tensor<13xf32>
    %left = tensor.extract_slice %p[0] [10] [1] : tensor<13xf32> to tensor<10xf32>
    %right = tensor.extract_slice %p[3] [10] [1] : tensor<13xf32> to tensor<10xf32>
    %next = arith.subf %left, %right : tensor<10xf32>
    scf.yield %next : tensor<10xf32>
  }
  return %final : tensor<10xf32>
}"""


def test_declared_halos_are_preserved_and_updated():
    program = run_and_check(DECLARED_HALOS)
    assert program.result_layouts[0].local_shape == (None,)
    assert program.result_layouts[0].spans[0].halo == (2, 1)
    assert program.bytes_received == [5 * 4 * element_count for element_count in (1, 3, 2)]
