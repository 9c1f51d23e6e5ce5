"""SPMD programs on four MPI ranks, for behavior that the single-collective cases do not cover."""

from pathlib import Path

import numpy as np
import pytest
from collective_cases import DTYPES, compute_halo_update
from mpi_programs import TRANSPORTS, interpret_main, lower_to_mpi
from ranks import run_on_ranks, run_script

from xdsl_shard.dialects.operand_offsets import annotate_operand_offsets
from xdsl_shard.errors import RunError
from xdsl_shard.frontends.mlir import parse_module
from xdsl_shard.interpreters.executor import Executor
from xdsl_shard.interpreters.mpi import MpiFunctions
from xdsl_shard.layout import Grid, Layout, Span


def build_lowered_module(grid, arguments, result_types, body):
    return lower_to_mpi(
        f"shard.grid @g(shape = {grid})\nfunc.func @main({arguments}) -> ({result_types}) {{\n{body}\n}}"
    )


def check_wide_halos_over_uneven_and_empty_shards(comm, functions):
    module = build_lowered_module(
        "?",
        "%x: tensor<?x2xi64>, %low: i64, %high: i64",
        "tensor<?x2xi64>",
        """
      %y = shard.update_halo %x on @g split_axes = [[0]] halo_sizes = [%low, %high] : tensor<?x2xi64>
      return %y : tensor<?x2xi64>""",
    )
    executor = Executor(module, functions=[functions])
    for core_sizes, halo in [
        ((2, 0, 1, 3), (3, 4)),
        ((2, 1, 1, 3), (3, 4)),
        ((0, 0, 5, 0), (0, 2)),
    ]:
        inputs = [
            np.arange(2 * (n + sum(halo))).reshape(-1, 2) + 100 * i
            for i, n in enumerate(core_sizes)
        ]
        expected, _ = compute_halo_update(inputs, [4, 1], [halo, (0, 0)])
        argument = inputs[comm.rank].copy()
        np.testing.assert_array_equal(executor(argument, *halo)[0], expected[comm.rank])
        np.testing.assert_array_equal(argument, inputs[comm.rank])


def check_memref_halos_are_updated_in_place(comm, functions):
    module = build_lowered_module(
        "2x?",
        "%x: memref<3x4xi64>",
        "",
        """
      %y = shard.update_halo %x on @g split_axes = [[1], [0]] halo_sizes = [1, 1, 2, 1] : memref<3x4xi64>
      return""",
    )
    inputs = [np.arange(12).reshape(3, 4) + 100 * i for i in range(4)]
    shard_index = [0, 2, 1, 3][comm.rank]
    expected, _ = compute_halo_update(inputs, [2, 2], [(1, 1), (2, 1)])
    interpret_main(module, functions, inputs[shard_index])
    np.testing.assert_array_equal(inputs[shard_index], expected[shard_index])


def check_dynamic_shapes_are_sent_with_data(comm, functions):
    module = build_lowered_module(
        "4",
        "%x: tensor<?xi64>",
        "tensor<?xi64>, tensor<?xi64>, tensor<?xi64>",
        """
      %a = shard.broadcast %x on @g grid_axes = [0] root = [2] : (tensor<?xi64>) -> tensor<?xi64>
      %b = shard.shift %x on @g grid_axes = [0] shift_axis = 0 offset = 1 : tensor<?xi64> -> tensor<?xi64>
      %c = shard.scatter %x on @g grid_axes = [0] scatter_axis = 0 root = [3] : (tensor<?xi64>) -> tensor<?xi64>
      return %a, %b, %c : tensor<?xi64>, tensor<?xi64>, tensor<?xi64>""",
    )
    results = Executor(module, functions=[functions])(np.arange(comm.rank + 2))
    shifted = [*range(comm.rank + 1)] if comm.rank else [0, 0]
    assert [r.tolist() for r in results] == [
        [0, 1, 2, 3],
        shifted,
        [[0], [1], [2], [3, 4]][comm.rank],
    ]


def check_declared_offsets_avoid_size_exchange(comm, functions):
    t, grid = "tensor<?xi64>", Grid((2, 2))
    for span in (Span((0, 1)), Span.from_offsets((0, 1), [0, 3, 3, 4, 7])):
        module = parse_module(f"""shard.grid @g(shape = 2x2)
        func.func @main(%x: {t}, %padded: {t}) -> ({t}, {t}) {{
          %a = shard.all_gather %x on @g grid_axes = [1] gather_axis = 0 : {t} -> {t}
          %b = shard.update_halo %padded on @g split_axes = [[0, 1]] halo_sizes = [2, 2] : {t}
          return %a, %b : {t}, {t}
        }}""")
        layout = Layout(grid, (7,), (span,))
        for op in module.walk():
            if op.name in ("shard.all_gather", "shard.update_halo"):
                annotate_operand_offsets(op, layout)
        assert str(lower_to_mpi(module)).count("mpi.allgatherv") == 1
        shards = [np.arange(*layout.get_core_box(grid.device(rank))[0]) for rank in range(4)]
        padded = [np.pad(shard, 2, constant_values=-1) for shard in shards]
        executor = Executor(module, functions=[functions])
        gathered, updated = executor(shards[comm.rank], padded[comm.rank])
        assert gathered.tolist() == np.concatenate(shards[comm.rank // 2 * 2 :][:2]).tolist()
        assert updated.tolist() == compute_halo_update(padded, [4], [(2, 2)])[0][comm.rank].tolist()
        assert not any("interpret" in line for line in executor.listing())


def check_collective_in_only_one_group(comm, functions):
    module = build_lowered_module(
        "2x2",
        "%x: tensor<f32>",
        "tensor<f32>",
        """
      %row = shard.process_multi_index on @g axes = [0] : index
      %first = arith.index_cast %row : index to i1
      %y = scf.if %first -> (tensor<f32>) {
        %sum = shard.all_reduce %x on @g grid_axes = [1] reduction = average : tensor<f32> -> tensor<f32>
        scf.yield %sum : tensor<f32>
      } else {
        scf.yield %x : tensor<f32>
      }
      return %y : tensor<f32>""",
    )
    assert (
        interpret_main(module, functions, np.array(comm.rank, np.float32))[0]
        == [0, 1, 2.5, 2.5][comm.rank]
    )


def check_large_sends_do_not_block_and_recv_matches_group(comm, functions):
    size = 50_000
    t = f"tensor<{size}xi64>"
    module = build_lowered_module(
        "2x2",
        f"%x: {t}, %row: index, %column: index",
        f"{t}, {t}",
        f"""
      %0 = shard.send %x on @g grid_axes = [0] destination = [%row] : ({t}, index) -> {t}
      %1 = shard.send %x on @g grid_axes = [1] destination = [%column] : ({t}, index) -> {t}
      %a = shard.recv %x on @g grid_axes = [1] : ({t}) -> {t}
      %b = shard.recv %x on @g grid_axes = [0] : ({t}) -> {t}
      return %a, %b : {t}, {t}""",
    )
    a, b = interpret_main(
        module, functions, np.full(size, comm.rank), 1 - comm.rank // 2, 1 - comm.rank % 2
    )
    assert (set(a), set(b)) == ({comm.rank ^ 1}, {comm.rank ^ 2})


def check_send_to_self(comm, functions):
    t = "tensor<3xi64>"
    body = f"""
      %0 = shard.send %x on @g destination = [] : ({t}) -> {t}
      %a = shard.recv %y on @g : ({t}) -> {t}
      %b = shard.recv %y on @g : ({t}) -> {t}
      return %a, %b : {t}, {t}"""
    module = build_lowered_module("4", f"%x: {t}, %y: {t}", f"{t}, {t}", body)
    results = interpret_main(module, functions, np.arange(3), np.full(3, 7))
    assert [result.tolist() for result in results] == [[0, 1, 2], [7, 7, 7]]


def check_replicas_are_bitwise_identical(comm, functions):
    module = build_lowered_module(
        "4",
        "%x: tensor<?xf32>",
        "tensor<?xf32>, tensor<?xf32>, tensor<?xf32>",
        """
      %a = shard.all_reduce %x on @g grid_axes = [0] : tensor<?xf32> -> tensor<?xf32>
      %b = shard.all_reduce %x on @g grid_axes = [0] reduction = max : tensor<?xf32> -> tensor<?xf32>
      %c = shard.all_reduce %x on @g grid_axes = [0] reduction = min : tensor<?xf32> -> tensor<?xf32>
      return %a, %b, %c : tensor<?xf32>, tensor<?xf32>, tensor<?xf32>""",
    )
    values = np.random.default_rng(comm.rank).standard_normal(41, np.float32)
    values[:2] = (0.0, -0.0) if comm.rank == 1 else (-0.0, 0.0)
    runs = [np.array(interpret_main(module, functions, values)) for _ in range(2)]
    assert len({run.tobytes() for rank_runs in comm.allgather(runs) for run in rank_runs}) == 1
    assert np.signbit(runs[0][1:, :2]).tolist() == [[False, False], [True, True]]


def check_type_conversions_match_numpy(comm, functions):
    pairs = {
        "i1": "index",
        "index": "f32",
        "f16": "bf16",
        "f64": "i1",
        "i8": "f16",
    }
    for source_type, result_type in pairs.items():
        module = build_lowered_module(
            "4",
            f"%x: tensor<3x{source_type}>",
            f"tensor<3x{result_type}>",
            f"""
          %y = shard.all_reduce %x on @g grid_axes = [0] reduction = average : tensor<3x{source_type}> -> tensor<3x{result_type}>
          return %y : tensor<3x{result_type}>""",
        )
        argument = np.array([0, -3, 2]).astype(DTYPES[source_type])
        (result,) = Executor(module, functions=[functions])(argument)
        expected = argument.astype(DTYPES[result_type])
        assert result.tolist() == ([False] * 3 if result_type == "i1" else expected.tolist())


def check_invalid_root_and_rank_count_raise(comm, functions):
    module = build_lowered_module(
        "2x2",
        "%x: tensor<f32>, %i: index",
        "tensor<f32>",
        """
      %y = shard.broadcast %x on @g grid_axes = [0, 1] root = [0, %i] : (tensor<f32>, index) -> tensor<f32>
      return %y : tensor<f32>""",
    )
    with pytest.raises(RunError, match=r"<text>:4: .*the root is out of bounds"):
        interpret_main(module, functions, np.zeros((), np.float32), 2)
    module = build_lowered_module(
        "3x?", "", "index", "%i = shard.process_linear_index on @g : index\nreturn %i : index"
    )
    with pytest.raises(RunError, match=r"number of ranks does not fit @g, of shape 3x\?"):
        interpret_main(module, functions)


def check_upstream_mpi_ops(comm, functions):
    module = parse_module("""
    func.func @main(%x: memref<2xf64>, %y: memref<2xf64>, %all: memref<8xf64>, %next: i32, %last: i32) -> (i32, i32) {
      "mpi.init"() : () -> ()
      %zero = arith.constant 0 : i32
      %one = arith.constant 1 : i32
      %two = arith.constant 2 : i32
      %p, %n, %t = "mpi.unwrap_memref"(%x) : (memref<2xf64>) -> (!llvm.ptr, i32, !mpi.datatype)
      %q, %m, %u = "mpi.unwrap_memref"(%y) : (memref<2xf64>) -> (!llvm.ptr, i32, !mpi.datatype)
      %g, %k, %v = "mpi.unwrap_memref"(%all) : (memref<8xf64>) -> (!llvm.ptr, i32, !mpi.datatype)
      %requests = "mpi.allocate"(%two) <{dtype = !mpi.request}> : (i32) -> !mpi.vector<!mpi.request>
      %r0 = "mpi.vector_get"(%requests, %zero) : (!mpi.vector<!mpi.request>, i32) -> !mpi.request
      %r1 = "mpi.vector_get"(%requests, %one) : (!mpi.vector<!mpi.request>, i32) -> !mpi.request
      "mpi.irecv"(%q, %one, %t, %last, %two, %r0) : (!llvm.ptr, i32, !mpi.datatype, i32, i32, !mpi.request) -> ()
      "mpi.send"(%p, %one, %t, %next, %two) : (!llvm.ptr, i32, !mpi.datatype, i32, i32) -> ()
      %waited = "mpi.wait"(%r0) : (!mpi.request) -> !mpi.status
      %tag = "mpi.status.get"(%waited) <{field = "MPI_TAG"}> : (!mpi.status) -> i32
      "mpi.gather"(%q, %n, %t, %g, %n, %t, %zero) : (!llvm.ptr, i32, !mpi.datatype, !llvm.ptr, i32, !mpi.datatype, i32) -> ()
      "mpi.bcast"(%g, %k, %v, %zero) : (!llvm.ptr, i32, !mpi.datatype, i32) -> ()
      "mpi.request_null"(%r0) : (!mpi.request) -> ()
      "mpi.isend"(%p, %n, %t, %last, %one, %r1) : (!llvm.ptr, i32, !mpi.datatype, i32, i32, !mpi.request) -> ()
      %status = "mpi.recv"(%q, %n, %t, %next, %one) : (!llvm.ptr, i32, !mpi.datatype, i32, i32) -> !mpi.status
      "mpi.waitall"(%requests, %two) : (!mpi.vector<!mpi.request>, i32) -> ()
      %source = "mpi.status.get"(%status) <{field = "MPI_SOURCE"}> : (!mpi.status) -> i32
      "mpi.allreduce"(%p, %one, %t) <{operationtype = !mpi.operation<"MPI_SUM">}> : (!llvm.ptr, i32, !mpi.datatype) -> ()
      "mpi.finalize"() : () -> ()
      return %tag, %source : i32, i32
    }""")
    rank, next_rank = comm.rank, (comm.rank + 1) % 4
    x, y, gathered = np.array([rank, 10.0 + rank]), np.zeros(2), np.zeros(8)
    assert interpret_main(module, functions, x, y, gathered, next_rank, (rank - 1) % 4) == (
        2,
        next_rank,
    )
    assert gathered.tolist() == [3, 0, 0, 0, 1, 0, 2, 0]
    assert (x.tolist(), y.tolist()) == ([6, 10 + rank], [next_rank, 10 + next_rank])


CHECKS = [
    check_wide_halos_over_uneven_and_empty_shards,
    check_memref_halos_are_updated_in_place,
    check_dynamic_shapes_are_sent_with_data,
    check_declared_offsets_avoid_size_exchange,
    check_collective_in_only_one_group,
    check_send_to_self,
    check_replicas_are_bitwise_identical,
    check_invalid_root_and_rank_count_raise,
    check_upstream_mpi_ops,
]


def run_checks(comm):
    for transport in TRANSPORTS:
        with transport(comm) as functions:
            for check in CHECKS:
                check(comm, functions)
    check_type_conversions_match_numpy(comm, MpiFunctions(comm))
    check_large_sends_do_not_block_and_recv_matches_group(comm, MpiFunctions(comm))

    # A program may run on any communicator. Freeing it also frees those derived from it.
    reversed_comm = comm.Split(0, -comm.rank)
    functions = MpiFunctions(reversed_comm, shared_memory=False)
    check_collective_in_only_one_group(reversed_comm, functions)
    check_memref_halos_are_updated_in_place(reversed_comm, MpiFunctions(reversed_comm))
    handles = [
        functions.comm_cache.comm,
        functions.comm_cache.get_group((2, 3) if reversed_comm.rank > 1 else (0, 1)).comm,
    ]
    reversed_comm.Free()
    assert not any(handles)


def test_spmd_programs_on_four_ranks(capsys):
    run_on_ranks(4, run_checks)
    assert capsys.readouterr() == ("", "")  # MPICH warns of handles that were not freed.


def compute_complex_average(comm):
    source_type, result_type = "tensor<1xcomplex<f32>>", "tensor<1xcomplex<f64>>"
    body = f"""
      %y = shard.all_reduce %x on @g grid_axes = [0] reduction = average : {source_type} -> {result_type}
      return %y : {result_type}"""
    executor = Executor(
        build_lowered_module("2", f"%x: {source_type}", result_type, body),
        functions=[MpiFunctions(comm)],
    )
    return executor(np.array([(1 + 2j) * comm.rank], np.complex64))[0].tolist()


def test_all_reduce_averages_complex_numbers():
    assert run_on_ranks(2, compute_complex_average) == [[0.5 + 1j]] * 2


def test_shape_mismatch_between_ranks_is_reported():
    job = run_script(
        2,
        f"""
import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r})
import numpy as np
from mpi4py import MPI
from mpi_programs import MpiFunctions, interpret_main, lower_to_mpi
from xdsl_shard.runtime.job import abort_on_uncaught_error
abort_on_uncaught_error(comm := MPI.COMM_WORLD)
module = lower_to_mpi('''shard.grid @g(shape = 2)
func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {{
  %y = shard.all_reduce %x on @g grid_axes = [0] : tensor<?xf32> -> tensor<?xf32>
  return %y : tensor<?xf32>
}}''')
interpret_main(module, MpiFunctions(comm), np.ones(3 + comm.rank, np.float32))
""",
    )
    assert job.returncode == 1
    assert job.stderr.endswith(
        "<text>:3: mpi.comm.allreduce: the ranks disagree on the size of a message\n"
    )
