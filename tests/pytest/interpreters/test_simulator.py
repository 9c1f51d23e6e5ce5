import signal
import threading

import numpy as np
import pytest
from shard_programs import simulate_main

from xdsl_shard.dialects.shard import GridOp
from xdsl_shard.errors import InputError, RunError
from xdsl_shard.frontends.mlir import parse_module
from xdsl_shard.runtime.simulator import DeviceGroup, Participant, Simulator

TENSOR_TYPE = "tensor<2xi32>"
SUM = f"shard.all_reduce %x on @g grid_axes = [0] : {TENSOR_TYPE} -> {TENSOR_TYPE}"
MAX = f"shard.all_reduce %x on @g grid_axes = [0] reduction = max : {TENSOR_TYPE} -> {TENSOR_TYPE}"
SEND = f"shard.send %x on @g grid_axes = [0] destination = [0] : ({TENSOR_TYPE}) -> {TENSOR_TYPE}"
RECV = f"shard.recv %x on @g grid_axes = [0] : ({TENSOR_TYPE}) -> {TENSOR_TYPE}"
LOCAL_OP = f"arith.addi %x, %x : {TENSOR_TYPE}"


def simulate_branches(first_op, other_op, device_count=3):
    """
    Run `first_op` (line 7) on device 0 and `other_op` (line 10) on the other devices.

    Return each device's first result element, and the bytes that each device received.
    """
    text = f"""shard.grid @g(shape = {device_count})
      func.func @main(%x: {TENSOR_TYPE}) -> {TENSOR_TYPE} {{
        %me = shard.process_linear_index on @g : index
        %zero = arith.constant 0 : index
        %first = arith.cmpi eq, %me, %zero : index
        %y = scf.if %first -> ({TENSOR_TYPE}) {{
          %a = {first_op}
          scf.yield %a : {TENSOR_TYPE}
        }} else {{
          %b = {other_op}
          scf.yield %b : {TENSOR_TYPE}
        }}
        return %y : {TENSOR_TYPE}
      }}"""
    arguments = [[np.full(2, device + 1, np.int32)] for device in range(device_count)]
    results, received = simulate_main(parse_module(text, "p.mlir"), (device_count,), arguments)
    return [int(result[0]) for (result,) in results], received


def test_equal_collectives_in_different_branches_match():
    assert simulate_branches(SUM, SUM)[0] == [6, 6, 6]


def test_recv_without_source_accepts_any_sender():
    assert simulate_branches(RECV, SEND, device_count=2) == ([2, 2], [8, 0])


def test_deadlock_error_names_blocking_op_of_each_device():
    with pytest.raises(RunError) as error:
        simulate_branches(RECV, SUM)
    assert str(error.value) == (
        "p.mlir:7: shard.recv: deadlock; device 0 waits at p.mlir:7: shard.recv; "
        "device 1-2 waits at p.mlir:10: shard.all_reduce"
    )


def test_early_return_is_reported_as_deadlock():
    with pytest.raises(RunError, match="device 0 has returned; device 1-2 waits"):
        simulate_branches(LOCAL_OP, SUM)


def test_mismatched_collectives_name_both_ops():
    with pytest.raises(RunError, match=r"do not match.*sum.*max.*p.mlir:7.*p.mlir:10"):
        simulate_branches(SUM, MAX)


def test_unreceived_message_raises_run_error():
    with pytest.raises(RunError, match="device 0 returned without receiving what device 1 sent"):
        simulate_branches(LOCAL_OP, SEND)


def wait_at_barrier(simulator, device):
    group = DeviceGroup(tuple(range(simulator.grid.size)))
    participant = Participant(GridOp("g", [1]), {}, (np.zeros(1),))
    simulator.join_collective(device, group, participant, lambda arrays: [1] * len(arrays))


def test_error_aborts_all_devices_and_simulator_is_reusable():
    simulator = Simulator((4,))

    def fail_on_device_2(device):
        if device == 2:
            raise KeyError("lost")
        wait_at_barrier(simulator, device)

    with pytest.raises(KeyError, match="lost"):
        simulator.run(fail_on_device_2)
    assert simulator.run(lambda device: wait_at_barrier(simulator, device) or device) == [
        0,
        1,
        2,
        3,
    ]
    assert simulator.bytes_received == [1] * 4


def test_simulator_is_reusable_after_interrupt():
    simulator = Simulator((2,))

    def loop_until_interrupted(device):
        wait_at_barrier(simulator, device)
        if device == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        while True:
            wait_at_barrier(simulator, device)

    previous_handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            simulator.run(loop_until_interrupted)
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert simulator.run(lambda device: wait_at_barrier(simulator, device) or device) == [0, 1]


def test_512_devices_are_scheduled_deterministically():
    orders = []
    simulator = Simulator((8, 8, 8))

    def record_order(device):
        for _ in range(3):
            orders[-1].append(device)
            wait_at_barrier(simulator, device)

    for _ in range(2):
        orders.append([])
        simulator.run(record_order)
    assert orders[0] == orders[1]
    assert len(orders[0]) == 3 * 512


def test_device_count_above_limit_is_rejected():
    with pytest.raises(InputError, match="at most 4096"):
        Simulator((100, 100))
