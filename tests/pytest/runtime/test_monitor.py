"""SPMD programs that would hang on MPI raise the same error on every rank."""

import time

import numpy as np
import pytest
from ranks import run_on_ranks

import xdsl_shard
from xdsl_shard import InputError, RunError, entry_function, parse_module
from xdsl_shard.analysis.uniformity import is_lockstep

T = "tensor<2xi32>"
SUM = f"%a = shard.all_reduce %x on @g grid_axes = [0] : {T} -> {T}"
MAX = SUM.replace("[0]", "[0] reduction = max")
DYNAMIC_SUM = SUM.replace("%x", "%open").replace("2x", "?x")
UNEVEN_SUM = DYNAMIC_SUM.replace("%open", "%part")
SEND = f"%a = shard.send %x on @g grid_axes = [0] destination = [0] : ({T}) -> {T}"
RECV = f"%a = shard.recv %x on @g grid_axes = [0] source = [1] : ({T}) -> {T}"
RECV_ANY = RECV.replace(" source = [1]", "")
BROADCAST = f"%a = shard.broadcast %x on @g grid_axes = [0] root = [1] : ({T}) -> {T}"
BROADCAST_FROM_SELF = BROADCAST.replace("[1]", "[%me]").replace(f"({T})", f"({T}, index)")
SHIFT = f"%a = shard.shift %x on @g grid_axes = [0] shift_axis = 0 offset = 1 : {T} -> {T}"
HALO = "%a = shard.update_halo %wide on @g split_axes = [[0]] halo_sizes = [1, 1] : tensor<4x?xi32>"

BUFFER_OPERANDS = "%p, %count, %t"
SEND_RECV_TYPES = "!llvm.ptr, i32, !mpi.datatype, i32, i32"
MPI_SETUP = f"""
  %memory = memref.alloc() : memref<100000xi32>
  {BUFFER_OPERANDS} = "mpi.unwrap_memref"(%memory) : (memref<100000xi32>) -> (!llvm.ptr, i32, !mpi.datatype)
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c2 = arith.constant 2 : i32
  %requests = "mpi.allocate"(%c2) <{{dtype = !mpi.request}}> : (i32) -> !mpi.vector<!mpi.request>
  %r0 = "mpi.vector_get"(%requests, %c0) : (!mpi.vector<!mpi.request>, i32) -> !mpi.request
  %r1 = "mpi.vector_get"(%requests, %c1) : (!mpi.vector<!mpi.request>, i32) -> !mpi.request
"""


def build_mpi_op(name, rank, tag, request=None):
    if request is None:
        return f'"mpi.{name}"({BUFFER_OPERANDS}, %c{rank}, %c{tag}) : ({SEND_RECV_TYPES}) -> ()\n'
    return f'"mpi.{name}"({BUFFER_OPERANDS}, %c{rank}, %c{tag}, %r{request}) : ({SEND_RECV_TYPES}, !mpi.request) -> ()\n'


def build_loop(bound, body):
    return f"scf.for %i = %zero to {bound} step %one {{ {body} }}\n"


def build_if(then_body, else_body, condition="%first"):
    return f"scf.if {condition} {{ {then_body} }} else {{ {else_body} }}\n"


def build_module(body):
    return parse_module(f"""shard.grid @g(shape = 3x1)
      func.func @main(%x: {T}, %n: index) -> {T} {{
        %me = shard.process_linear_index on @g : index
        %zero = arith.constant 0 : index
        %one = arith.constant 1 : index
        %first = arith.cmpi eq, %me, %zero : index
        %second = arith.cmpi eq, %me, %one : index
        %element = tensor.extract %x[%zero] : {T}
        %data = arith.trunci %element : i32 to i1
        %open = tensor.cast %x : {T} to tensor<?xi32>
        %part = tensor.extract_slice %x[0] [%me] [1] : {T} to tensor<?xi32>
        %wide = tensor.splat %element[%me] : tensor<4x?xi32>
        {body}
        %sum = shard.all_reduce %x on @g grid_axes = [0] : {T} -> {T}
        return %sum : {T}
      }}""")


def build_rank_1_branch(body):
    return build_if(body, "", "%second")


def rewrite_to_column_operand(op):
    column = op.replace("%x", "%column").replace("2x", "2x1x")
    return f"%column = tensor.splat %element : tensor<2x1xi32>\n{column}"


def build_upstream_allreduce(memref_type):
    return f"""%small = memref.alloc() : {memref_type}
      %q, %m, %u = "mpi.unwrap_memref"(%small) : ({memref_type}) -> (!llvm.ptr, i32, !mpi.datatype)
      "mpi.allreduce"(%q, %m, %u) <{{operationtype = !mpi.operation<"MPI_SUM">}}> : (!llvm.ptr, i32, !mpi.datatype) -> ()"""


WAIT_FOR_REQUEST_1 = '"mpi.wait"(%r1) : (!mpi.request) -> ()'
INVALID_CASES = [
    (build_if(SUM, ""), "deadlock; device 0 waits at <text>:15: .*; device 1-2 has returned"),
    (build_if(SUM, MAX), "do not match; device 0 .*MPI_SUM.*; device 1-2 .*MPI_MAX"),
    (build_if(SUM, SUM.replace("[0]", "[0] reduction = average")), "do not match.*sum.*average"),
    (
        build_if(BROADCAST, rewrite_to_column_operand(BROADCAST)),
        r"do not match.*int32\[2\].*int32\[2, 1\]",
    ),
    (
        build_if(RECV, build_rank_1_branch(rewrite_to_column_operand(SEND))),
        r"do not match.*message of int32\[2\]",
    ),
    (build_if(SEND, ""), "device 0 returned without receiving what device 0 sent"),
    (build_if(SUM, "", "%data"), "deadlock; device 0, 2 has returned; device 1 waits"),
    (build_loop("%n", SUM), "device 0 has returned; device 1-2 waits"),
    (build_if(RECV, ""), "deadlock; device 0 waits at <text>:13: mpi.comm.recv"),
    (
        build_rank_1_branch(SEND),
        "<text>:13: .*device 0 returned without receiving what device 1 sent",
    ),
    (BROADCAST_FROM_SELF, "do not match.*from 0.*from 1.*from 2"),
    (UNEVEN_SUM, r"do not match.*int32\[0\].*int32\[1\].*int32\[2\]"),
    (build_if(SHIFT, SHIFT.replace("offset = 1", "offset = 2")), "do not match"),
    (HALO, "do not match"),
    (
        MPI_SETUP
        + build_if(build_mpi_op("recv", 1, 1), build_rank_1_branch(build_mpi_op("send", 0, 2))),
        "deadlock",
    ),
    (
        MPI_SETUP + build_rank_1_branch(build_mpi_op("send", 0, 2)),
        "mpi.send: device 0 returned without",
    ),
    (
        MPI_SETUP
        + build_if(
            build_mpi_op("irecv", 1, 2, 0) + build_mpi_op("irecv", 1, 2, 1) + WAIT_FOR_REQUEST_1,
            build_rank_1_branch(build_mpi_op("send", 0, 2)),
        ),
        "deadlock; device 0 waits at .*mpi.irecv",
    ),
]
RECEIVE_FROM_ALL = build_if(RECV_ANY + "\n" + RECV_ANY.replace("%a", "%b"), SEND)
VALID_BODIES = [
    build_if(SUM, DYNAMIC_SUM),
    build_if(
        build_upstream_allreduce("memref<2x3xi32>"), build_upstream_allreduce("memref<6xi32>")
    ),
    RECEIVE_FROM_ALL,
    build_if(SUM, SUM, "%data") + build_loop("%one", BROADCAST) + SHIFT,
    MPI_SETUP
    + build_if(build_mpi_op("recv", 1, 1), build_rank_1_branch(build_mpi_op("send", 0, 1))),
]
X = np.array([[0, 5], [1, 6], [2, 7]], np.int32)


def compile_body(body, comm, **options):
    return xdsl_shard.compile(build_module(body), comm=comm, spmd=True, **options)


def assert_sums(program, trip_counts=(2, 2, 2)):
    assert program(X, np.array(trip_counts))[0].gather().tolist() == [[3, 18]] * 3


def check_invalid_programs_raise_and_later_calls_succeed(comm, disable):
    valid_programs = [compile_body(body, comm, disable=disable) for body in VALID_BODIES]
    for body, message in INVALID_CASES:
        with pytest.raises(RunError, match=message):
            compile_body(body, comm, disable=disable)(X, np.array([2, 3, 3]))
        for program in valid_programs:
            assert_sums(program)


def check_later_calls_are_monitored(comm):
    program = compile_body(build_loop("%n", SUM), comm)
    assert_sums(program)
    with pytest.raises(RunError, match="deadlock"):
        program(X, np.array([200, 200, 201]))
    assert_sums(program, (0, 0, 0))


def check_slow_rank_is_not_a_deadlock(comm):
    program = compile_body(RECEIVE_FROM_ALL, comm)
    for slow_rank in range(comm.size):
        time.sleep(0.3 * (comm.rank == slow_rank))
        assert_sums(program)


def check_different_scalar_arguments_are_rejected(comm):
    module = parse_module("""
      func.func @main(%x: tensor<6xf32>, %n: index) -> tensor<6xf32> {
        %zero = arith.constant 0 : index
        %one = arith.constant 1 : index
        %y = scf.for %i = %zero to %n step %one iter_args(%now = %x) -> (tensor<6xf32>) {
          %low = tensor.extract_slice %now[0] [1] [1] : tensor<6xf32> to tensor<1xf32>
          %high = tensor.extract_slice %now[1] [5] [1] : tensor<6xf32> to tensor<5xf32>
          %next = tensor.concat dim(0) %high, %low : (tensor<5xf32>, tensor<1xf32>) -> tensor<6xf32>
          scf.yield %next : tensor<6xf32>
        }
        return %y : tensor<6xf32>
      }""")
    program = xdsl_shard.compile(module, xdsl_shard.Plan({"p": 3}, {"x": ["p"]}), comm)
    with pytest.raises(InputError, match=r"argument .n.: rank 0 has int64 1, but rank 1 has"):
        program(np.arange(6.0), 1 + comm.rank)
    assert program(np.arange(6.0), 2)[0].gather().tolist() == [2, 3, 4, 5, 0, 1]


def check_locally_detected_errors(comm):
    recv_in_singleton_group = RECV_ANY.replace("[0]", "[1]")
    with pytest.raises(RunError, match=r"<text>:13: .*deadlock; the group has one device"):
        compile_body(recv_in_singleton_group, comm)(X, np.zeros(3, int))
    send_to_invalid_rank = MPI_SETUP + "%c9 = arith.constant 9 : i32\n" + build_mpi_op("send", 9, 0)
    with pytest.raises(RunError, match=r"<text>:\d+: mpi.send: .*(?i:invalid rank)"):
        compile_body(send_to_invalid_rank, comm)(X, np.zeros(3, int))


def run_checks(comm):
    check_invalid_programs_raise_and_later_calls_succeed(comm, [])
    check_invalid_programs_raise_and_later_calls_succeed(comm, ["shared-memory", "replay"])
    check_later_calls_are_monitored(comm)
    check_slow_rank_is_not_a_deadlock(comm)
    check_locally_detected_errors(comm)
    check_different_scalar_arguments_are_rejected(comm)


def test_monitor_on_three_ranks(capsys):
    run_on_ranks(3, run_checks, timeout=120)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    "body", [*(body for body, _ in INVALID_CASES), *VALID_BODIES], ids=lambda _: ""
)
def test_statically_unverifiable_program_is_monitored(body):
    assert not is_lockstep(entry_function(build_module(body)))


def test_recursive_entry_function_is_monitored():
    recursive_call = f"%r = func.call @main(%x, %n) : ({T}, index) -> {T}"
    assert not is_lockstep(entry_function(build_module(build_if(recursive_call, "", "%data"))))


def test_static_collectives_in_static_loops_are_not_monitored():
    assert is_lockstep(entry_function(build_module(build_loop("%one", SHIFT) + BROADCAST)))
