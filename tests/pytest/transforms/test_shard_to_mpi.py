"""Tests of the output of `convert-shard-to-mpi` that require no MPI ranks."""

import subprocess
import sys

import pytest
from collective_cases import generate_collective_cases
from mpi_programs import build_redistribute_module, lower_to_mpi

from xdsl_shard.errors import InputError
from xdsl_shard.frontends.mlir import parse_module
from xdsl_shard.layout import Exchange, Grid, Layout
from xdsl_shard.reference import evaluate


def wrap_with_static_rank(rank, text):
    return (
        f'module attributes {{mpi.dlti = #dlti.map<"MPI:comm_world_rank" = {rank}>}} {{\n{text}\n}}'
    )


def test_output_has_no_shard_ops_and_round_trips():
    for case in list(generate_collective_cases((2, 3)))[::7]:
        text = str(lower_to_mpi(case.text))
        assert "shard." not in text
        assert str(parse_module(text)) == text


def test_reshard_op_count_is_independent_of_grid_size():
    def count_ops(axis_size):
        grid, shape = Grid((axis_size,) * 3), (10**5 + 1, 10**5 + 3)
        layouts = (Layout.split(grid, shape, axes) for axes in ([[0, 1], [2]], [[2], [1, 0]]))
        return sum(1 for _ in lower_to_mpi(build_redistribute_module(Exchange(*layouts))).walk())

    # On a 2x2x2 grid, a few constants and index expressions are equal and are deduplicated.
    assert max(count_ops(16), count_ops(64)) <= 1.05 * count_ops(2)


def test_communicator_is_created_once_outside_loops():
    module = lower_to_mpi("""
    shard.grid @g(shape = 2x3)
    func.func @main(%x: tensor<2xf32>, %n: index) {
      scf.for %i = %n to %n step %n {
        %a = shard.all_reduce %x on @g grid_axes = [1] : tensor<2xf32> -> tensor<2xf32>
        %b = shard.all_gather %x on @g grid_axes = [1] gather_axis = 0 : tensor<2xf32> -> tensor<6xf32>
      }
      return
    }""")
    setup_ops = [
        op for op in module.walk() if op.name in ("mpi.comm.create_group", "mpi.subarrays")
    ]
    assert [op.parent_op().name for op in setup_ops] == ["func.func"] * 2


@pytest.mark.parametrize(
    "sharding, expected",
    [
        ("[[]]", (11, 12, 15)),
        ("[[0], [1], [2]]", (4, 3, 3)),
        ("[[2, 0]] halo_sizes = [1, %five]", (1, 12, 15)),
        ("[[], [0]] sharded_dims_offsets = [0, %five, 12, 12]", (11, 7, 15)),
    ],
)
def test_sharding_value_is_lowered_across_calls(sharding, expected):
    module = lower_to_mpi(
        wrap_with_static_rank(
            24,
            f"""
    shard.grid @g(shape = 3x4x5)
    func.func private @make(%five: i64) -> !shard.sharding {{
      %s = shard.sharding @g split_axes = {sharding} : !shard.sharding
      return %s : !shard.sharding
    }}
    func.func private @measure(%s: !shard.sharding) -> (index, index, index) {{
      %d:3 = shard.process_multi_index on @g : index, index, index
      %n:3 = shard.shard_shape dims = [11, 12, 15] sharding = %s device = [%d#0, %d#1, %d#2] : index, index, index
      return %n#0, %n#1, %n#2 : index, index, index
    }}
    func.func @main() -> (index, index, index) {{
      %five = arith.constant 5 : i64
      %s = func.call @make(%five) : (i64) -> !shard.sharding
      %n:3 = func.call @measure(%s) : (!shard.sharding) -> (index, index, index)
      return %n#0, %n#1, %n#2 : index, index, index
    }}""",
        )
    )
    assert "shard" not in str(module)
    assert evaluate(module, ()) == expected


@pytest.mark.parametrize(
    "grid, op, message",
    [
        (
            "2",
            "all_reduce %x on @g grid_axes = [0] reduction = generic : T -> T",
            "a generic reduction",
        ),
        (
            "2",
            "all_reduce %x on @g grid_axes = [0] reduction = bitwise_or : T -> T",
            "a bitwise_or reduction",
        ),
        ("?x?", "process_linear_index on @g : index", "several `\\?` axes"),
        ("2", "get_sharding %x : T -> !shard.sharding", "not the result of a shard.shard"),
        ("1", "process_linear_index on @g : index", "names rank 1, which @g lacks"),
    ],
)
def test_op_without_lowering_is_rejected(grid, op, message):
    text = f"shard.grid @g(shape = {grid})\nfunc.func @main(%x: T) {{\n%y = shard.{op}\nreturn\n}}"
    with pytest.raises(InputError, match=f"<text>:4: shard.*{message}"):
        lower_to_mpi(wrap_with_static_rank(1, text.replace("T", "tensor<2xf32>")))


def test_imports_do_not_initialize_mpi():
    modules = ["interpreters.mpi", "runtime.job", "runtime.launch", "transforms.shard_to_mpi"]
    imports = "".join(f"import xdsl_shard.{name}\n" for name in modules)
    check = "import sys; assert 'mpi4py.MPI' not in sys.modules"
    subprocess.run([sys.executable, "-c", imports + check], check=True)
