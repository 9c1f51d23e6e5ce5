"""An operation that fails on one rank raises on every rank, and later operations are correct."""

import gc
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from random import Random
from threading import Thread
from unittest.mock import patch

import numpy as np
import pytest
from failing_programs import IDS, SOURCES, TABLE, compile_program
from ranks import run_on_ranks

import xdsl_shard
from xdsl_shard import InputError, Plan, RunError, ShardedArray, parse_module


def compute_expected(name, ids, table, device_count):
    if name == "sum":
        return table[ids].sum()
    if name in SOURCES:
        return np.roll(table[ids], 0 if name == "local" else -int(table[0]))
    return np.stack([table[0][ids].sum(0)] * device_count)


def assert_correct_result(program, name, scale=1):
    ids, table, device_count = IDS, TABLE * scale, program.grid.size
    if program.options.spmd:
        ids, table = np.stack([ids] * device_count), np.stack([table] * device_count)
    actual = program(ids, table)[0].gather()
    np.testing.assert_array_equal(actual, compute_expected(name, ids, table, device_count))


@contextmanager
def duplicate_comm(comm):
    """
    Yield a duplicate of `comm`, because the transport of votes depends on the programs that a
    communicator has already run.
    """
    yield (duplicate := comm.Dup())
    duplicate.Free()


def run_random_calls(comm, device_count, seed, call_count, disable=()):
    """
    Make `call_count` calls, some with an invalid index or value on some devices. Return the error
    messages.
    """
    random, errors = Random(seed), []
    names = [*SOURCES, "monitored", "unmonitored"]
    programs = {name: compile_program(name, comm, device_count, disable) for name in names}
    for _ in range(call_count):
        program = programs[name := random.choice(names)]
        leading_shape = (device_count,) * program.options.spmd
        generator = np.random.default_rng(random.getrandbits(32))
        ids = generator.integers(5, size=(*leading_shape, 12))
        table = np.broadcast_to(generator.integers(6, size=5), (*leading_shape, 5)).astype("f4")
        invalid_value = random.choice([None, None, 99, 2**40])
        for _ in range(random.randint(1, 2) if invalid_value else 0):
            ids.flat[random.randrange(ids.size)] = invalid_value
        is_distributed = random.random() < 0.5
        try:
            arguments = program.distribute(ids, table) if is_distributed else (ids, table)
            actual = program(*arguments)[0].gather()
        except (InputError, RunError) as error:
            assert type(error) is {99: RunError, 2**40: InputError}[invalid_value], error
            errors.append(str(error))
        else:
            assert invalid_value is None
            np.testing.assert_array_equal(actual, compute_expected(name, ids, table, device_count))
    assert errors
    return errors


def check_random_calls(comm, seed, call_count):
    for disable in ([], ["shared-memory"], ["shared-memory", "replay"]):
        with duplicate_comm(comm) as duplicate:
            errors = run_random_calls(duplicate, comm.size, seed, call_count, disable)
        assert comm.allgather(errors) == [errors] * comm.size


def check_error_reports_rank_and_cause(comm):
    program, last_rank = compile_program("sum", comm), comm.size - 1
    with pytest.raises(RunError, match=rf"^rank {last_rank}: <text>:\d+: .*out of bounds"):
        program([*IDS[:-1], 99], TABLE)
    assert_correct_result(program, "sum")
    with pytest.raises(InputError, match=r"^rank 0: argument 'ids': the value \d+ does not fit"):
        program(np.array([2**40, *IDS[1:]]), TABLE)
    with pytest.raises(InputError, match=rf"^rank {last_rank}: missing\.mlir"):
        source = "missing.mlir" if comm.rank == last_rank else parse_module(SOURCES["sum"])
        xdsl_shard.compile(source, Plan({"p": comm.size}), comm)
    assert_correct_result(program, "sum", 2)


def check_large_messages_are_discarded(comm):
    """Sends above MPI's eager limit stay incomplete until the receiver discards them."""
    size = 300_000
    text = SOURCES["for"].replace("12x", f"{size}x").replace("<11x", f"<{size // 2}x")
    text = text.replace("<1x", f"<{size // 2}x").replace("[0] [1] [1]", f"[0] [{size // 2}] [1]")
    module = parse_module(text.replace("[1] [11] [1]", f"[{size // 2}] [{size // 2}] [1]"))
    plan, table = Plan({"p": comm.size}, {"ids": ["p"], "table": []}), TABLE + 1
    for disable in ([], ["shared-memory"]):
        program = xdsl_shard.compile(module, plan, comm, disable=disable)
        for index in (0, -1):
            ids = np.arange(size) % 7 % 5
            ids[index] = 99
            with pytest.raises(RunError, match="out of bounds"):
                program(ids, table)
            ids[index] = 0
            expected = np.roll(table[ids], size // 2)
            np.testing.assert_array_equal(program(ids, table)[0].gather(), expected)


def check_python_errors(comm):
    for disable in ([], ["shared-memory"]):
        program = compile_program("for", comm, disable=disable)
        (result,) = program(IDS, TABLE)
        for raised, expected, message in [
            (MemoryError, RunError, "rank 1: out of memory"),
            (KeyboardInterrupt, KeyboardInterrupt, "rank 1: KeyboardInterrupt"),
        ]:
            for target, function in [
                ("jit.buffers.MemoryPool.acquire_allocation", lambda p=program: p(IDS, TABLE)),
                ("api.sharded_array.get_box_shape", result.gather),
            ]:
                fault = patch(f"xdsl_shard.{target}", side_effect=raised)
                with (
                    fault if comm.rank == 1 else nullcontext(),
                    pytest.raises(expected, match=message),
                ):
                    function()
                assert_correct_result(program, "for", 2)


def check_interrupt_while_waiting_for_slow_rank(comm):
    program = compile_program("sum", comm)
    assert_correct_result(program, "sum")
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    if comm.rank == 0:
        signal.setitimer(signal.ITIMER_REAL, 0.3)
    else:
        time.sleep(0.8)
    with pytest.raises(KeyboardInterrupt, match="rank 0"):
        program(IDS, TABLE)
    signal.signal(signal.SIGALRM, previous_handler)
    assert_correct_result(program, "sum")


def check_different_arguments(comm):
    program, is_last = compile_program("while", comm), comm.rank == comm.size - 1
    different_ids = r"different values of argument 'ids': rank 0 has .*, but rank \d has"
    for call in (program, program.distribute):
        with pytest.raises(InputError, match=different_ids):
            call([*IDS[:-1], int(is_last)], TABLE)
        with pytest.raises(InputError, match="different values of argument 'table'"):
            call(IDS, TABLE + is_last)
    with pytest.raises(InputError, match="different numbers of arguments"):
        program(*[IDS, TABLE][is_last:])
    program(IDS, np.repeat(TABLE, 2)[::2] if is_last else TABLE)

    (first, table), (second, _) = (program.distribute(ids, TABLE) for ids in (IDS, IDS[::-1]))
    with pytest.raises(InputError, match=different_ids):
        program(second if is_last else first, table)
    with pytest.raises(InputError, match=r"different arrays for gather\(\)"):
        (second if is_last else first).gather()
    with pytest.raises(InputError, match=r"from_shards\(\): replicas differ"):
        ShardedArray.from_shards(table.layout, {comm.rank: TABLE + is_last}, comm)
    program(first, ShardedArray.from_shards(table.layout, {comm.rank: TABLE}, comm))
    if is_last:
        table.shards[comm.rank][0] += 1
    for _ in range(2):
        with pytest.raises(InputError, match="argument 'table': replicas differ"):
            program(first, table)
    if not is_last:
        table.shards[comm.rank][0] += 1
    np.testing.assert_array_equal(
        program(first, table)[0].gather(), np.roll(table.gather()[IDS], -3)
    )

    with pytest.raises(InputError, match="different values of argument 'table'"):
        compile_program("monitored", comm)([IDS] * comm.size, np.ones((comm.size, 5)) + is_last)
    assert_correct_result(program, "while")


def check_different_files(comm, directory):
    from xdsl_shard.api.array_files import CheckpointTensor

    program = compile_program("sum", comm)
    for suffix in ("safetensors", "npz"):
        path = directory / f"{comm.rank}.{suffix}"
        arrays = {"same": IDS, "per_rank": (IDS + comm.rank) % 5, "reversed": IDS[::-1]}
        xdsl_shard.write_arrays(path, arrays)
        comm.Barrier()
        local_files = xdsl_shard.ArrayFiles(path)
        shared_files = xdsl_shard.ArrayFiles(directory / f"0.{suffix}")
        assert program(local_files["same"], TABLE)[0].gather() == TABLE[IDS].sum()
        for array in (local_files["per_rank"], shared_files["reversed" if comm.rank else "same"]):
            with pytest.raises(InputError, match="different values of argument 'ids'"):
                program(array, TABLE)
    read = CheckpointTensor.__getitem__
    with patch.object(CheckpointTensor, "__getitem__", autospec=True, side_effect=read) as spy:
        program(xdsl_shard.ArrayFiles(directory / "0.safetensors")["same"], TABLE)
    assert spy.call_count == 1


def check_threads(comm):
    programs = {name: compile_program(name, comm) for name in ("sum", "for")}
    with ThreadPoolExecutor(2) as pool:
        for names in (["sum"] * 20, ["sum", "for"] * 10):
            calls = [
                pool.submit(assert_correct_result, programs[n], n, i) for i, n in enumerate(names)
            ]
            for call in calls:
                call.result(60)
        with (
            patch("xdsl_shard.runtime.mpi.coordinator.THREAD_MATCH_TIMEOUT_SECONDS", 0.1),
            pytest.raises(InputError, match=r"'table'.*give each thread a communicator"),
        ):
            pool.submit(programs["sum"], IDS, TABLE + comm.rank).result(60)
        program = compile_program("monitored", comm)
        with pytest.raises(InputError, match="workers of a thread pool"):
            pool.submit(program, {comm.rank: IDS}, {comm.rank: TABLE}).result(60)

    results = {}

    def call_with_shards(scale):
        time.sleep(0.05 * ((scale + comm.rank) % 2))
        results[scale] = program({comm.rank: IDS}, {comm.rank: TABLE * scale})[0].gather()[0]

    threads = [Thread(target=call_with_shards, args=[n], name=f"scale {n}") for n in (1, 2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    for scale in (1, 2):
        np.testing.assert_array_equal(results[scale], TABLE[IDS] * scale * comm.size)


def check_freed_communicator(comm):
    with duplicate_comm(comm) as duplicate:
        program = compile_program("for", duplicate)
        arguments = program.distribute(IDS, TABLE)
        (result,) = program(*arguments)
    for function in (
        lambda p=program, a=arguments: p(*a),
        lambda p=program: p.distribute(IDS, TABLE),
        result.gather,
        result.all_shards,
        lambda r=result: ShardedArray.from_shards(r.layout, r.shards, duplicate),
        lambda: compile_program("sum", duplicate, comm.size),
        lambda a=arguments: compile_program("sum", comm)(*a),
    ):
        with pytest.raises(InputError, match="has been freed"):
            function()
    assert result.shards[comm.rank].sum() > 0
    del program, arguments, result, function
    gc.collect()


def run_checks(comm, directory):
    check_error_reports_rank_and_cause(comm)
    check_large_messages_are_discarded(comm)
    check_python_errors(comm)
    check_interrupt_while_waiting_for_slow_rank(comm)
    check_different_arguments(comm)
    check_different_files(comm, directory)
    check_threads(comm)
    check_freed_communicator(comm)
    check_random_calls(comm, 0, 40)


def test_errors_propagate_to_all_three_ranks(tmp_path, capsys):
    run_on_ranks(3, run_checks, tmp_path, timeout=180)
    assert capsys.readouterr() == ("", "")


def test_random_calls_on_simulated_devices():
    run_random_calls(None, 3, 0, 100)


@pytest.mark.slow
@pytest.mark.parametrize("rank_count", [1, 2, 4, 5])
def test_random_calls_on_mpi_ranks(rank_count, capsys):
    run_on_ranks(rank_count, check_random_calls, rank_count, 1000, timeout=600)
    assert capsys.readouterr() == ("", "")
