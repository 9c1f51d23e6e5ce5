import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from ranks import run_on_ranks
from user_programs import LAYER, WEIGHT, X, Y

import xdsl_shard
from xdsl_shard import ArrayFiles, Grid, InputError, Layout, Plan, ShardedArray, parse_module

ROW_SPLIT_PLAN = Plan({"tp": 2}, {"weight": ["tp"]})
DOUBLING_PROGRAM = """func.func @main(%weight: tensor<?x1024xf32>) -> tensor<?x1024xf32> {
  %y = arith.addf %weight, %weight : tensor<?x1024xf32>
  return %y : tensor<?x1024xf32>
}"""


def compile_layer(comm=None):
    return xdsl_shard.compile(parse_module(LAYER), ROW_SPLIT_PLAN, comm)


def test_public_names_are_importable_and_documented():
    pages = Path(__file__).parents[3].glob("docs/**/*.md")
    manual = "".join(path.read_text() for path in pages if path.name != "api.md")
    for name in xdsl_shard.__all__:
        assert getattr(xdsl_shard, name).__name__ == name
        assert name in manual


def test_call_does_not_mutate_arguments_or_earlier_results():
    program, x = compile_layer(), X.copy()
    (first,) = program(x, WEIGHT)
    (second,) = program(2 * x, WEIGHT)
    for actual, expected in ((x, X), (first.gather(), Y), (second.gather(), 2 * Y)):
        np.testing.assert_array_equal(actual, expected)


def test_results_are_reused_as_arguments_without_gather(monkeypatch):
    program = xdsl_shard.compile(parse_module(DOUBLING_PROGRAM), ROW_SPLIT_PLAN)
    (value,) = program(np.ones((3, 1024)))
    monkeypatch.delattr(ShardedArray, "gather")
    (value,) = program(*program(value))
    assert [shard[:, 0].tolist() for shard in value.shards.values()] == [[8], [8, 8]]


def test_sharded_argument_is_accepted_in_any_layout():
    program = compile_layer()
    rows = ShardedArray.from_shards(program.argument_layouts[1], {0: WEIGHT[:3], 1: WEIGHT[3:]})
    column_layout = Layout.split(Grid((2,)), (7, 3), [[], [0]])
    columns = ShardedArray.from_shards(column_layout, {0: WEIGHT[:, :1], 1: WEIGHT[:, 1:]})
    for weight in (rows, columns):
        np.testing.assert_array_equal(program(X, weight)[0].gather(), Y)


def test_api_coerces_compatible_argument_types(tmp_path):
    plan = Plan({"tp": np.int64(2)}, {"weight": ["tp"]})
    (result,) = xdsl_shard.compile(parse_module(LAYER), plan, disable="replay")(X, WEIGHT)
    xdsl_shard.write_arrays(tmp_path / "y.npz", {"y": result})
    np.testing.assert_array_equal(ArrayFiles(tmp_path / "y.npz")["y"], Y)


def test_invalid_arguments_raise_input_error():
    program = compile_layer()
    with pytest.raises(InputError, match=r"takes 2 argument\(s\), but got 1"):
        program(X)
    with pytest.raises(InputError, match=r"argument 'x': expected tensor<5x7xf32>"):
        program(WEIGHT, X)
    with pytest.raises(InputError, match=r"device 0 has shape .*, expected \(3, 3\)"):
        ShardedArray.from_shards(program.argument_layouts[1], {0: WEIGHT[:4], 1: WEIGHT[4:]})
    with pytest.raises(InputError, match=r"expected shards for devices \[0, 1\]"):
        ShardedArray.from_shards(program.argument_layouts[1], {0: WEIGHT[:3]})


def test_from_torch_without_torch_names_the_package_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "xdsl_shard.frontends.pytorch.export", raising=False)
    with pytest.raises(InputError, match="torch extra"):
        xdsl_shard.from_torch(object(), ())


def test_name_attribute_allows_names_that_are_invalid_ssa_names():
    text = LAYER.replace("7x3xf32>) ->", '7x3xf32> {shard.name = "0.weight"}) ->', 1)
    program = xdsl_shard.compile(parse_module(text), Plan({"tp": 2}, {"0.weight": ["tp"]}))
    assert program.argument_names == ("x", "0.weight")
    assert program.argument_layouts[1].local_shape == (None, 3)


def check_rank_local_shards(comm):
    program = compile_layer(comm)
    local_shards = {comm.rank: WEIGHT[3:] if comm.rank else WEIGHT[:3]}
    weight = ShardedArray.from_shards(program.argument_layouts[1], local_shards, comm)
    np.testing.assert_array_equal(program(X, weight)[0].gather(), Y)


def check_rank_loads_only_its_checkpoint_slice(comm, path):
    program = xdsl_shard.compile(
        parse_module(DOUBLING_PROGRAM.replace("?", "1024")), ROW_SPLIT_PLAN, comm
    )
    stored, parameter = ArrayFiles(path)["weight"], program.parameters[0]
    tracemalloc.start()
    weight = parameter.distribute_array(stored, program.argument_layouts[0], copy=False)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    (shard,) = weight.shards.values()
    assert (shard.shape, shard[0, 0]) == ((512, 1024), 512 * comm.rank)
    assert peak_bytes < 1.2 * shard.nbytes


def check_rank_mismatches_are_rejected(comm):
    with pytest.raises(InputError, match="different programs"):
        xdsl_shard.compile(
            parse_module(DOUBLING_PROGRAM if comm.rank else LAYER), ROW_SPLIT_PLAN, comm
        )
    with pytest.raises(InputError, match="different plans"):
        xdsl_shard.compile(
            parse_module(LAYER), ROW_SPLIT_PLAN if comm.rank else Plan({"tp": 2}), comm
        )
    with pytest.raises(InputError, match=r"for 3 device\(s\), but there are 2 rank"):
        xdsl_shard.compile(parse_module(LAYER), Plan({"tp": 3}), comm)
    with pytest.raises(
        InputError, match=r"argument .weight.: rank 0 has float64\[4, 1024\].* float64\[5, 1024\]"
    ):
        xdsl_shard.compile(parse_module(DOUBLING_PROGRAM), ROW_SPLIT_PLAN, comm)(
            np.ones((4 + comm.rank, 1024))
        )


def check_collective_fault_is_diagnosed(comm):
    # This initialises MPI, after which a process can no longer start Open MPI's mpiexec.
    from xdsl_shard.runtime.mpi.collectives import MpiCollectives

    assert xdsl_shard.check(compile_layer(comm), X, WEIGHT)
    original_allreduce = MpiCollectives.allreduce
    MpiCollectives.allreduce = lambda self, send, recv, name: original_allreduce(
        self, send, recv, "MPI_MAX"
    )
    divergence = xdsl_shard.check(compile_layer(comm), X, WEIGHT).divergence
    assert (divergence.stage, divergence.producer_name) == ("mpi", "shard.all_reduce")
    assert divergence.op == "<text>:3: linalg.matmul"


def run_rank_checks(comm, checkpoint):
    check_rank_local_shards(comm)
    check_rank_loads_only_its_checkpoint_slice(comm, checkpoint)
    check_rank_mismatches_are_rejected(comm)
    check_collective_fault_is_diagnosed(comm)
    return comm.rank


def test_program_api_on_two_ranks(tmp_path):
    weight = np.repeat(np.arange(1024, dtype=np.float32)[:, None], 1024, 1)
    xdsl_shard.write_arrays(path := tmp_path / "w.safetensors", {"weight": weight})
    assert run_on_ranks(2, run_rank_checks, path, timeout=120) == [0, 1]
