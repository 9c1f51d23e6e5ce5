"""Scripts whose ranks would deadlock exit with an error message instead."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import build_launcher_command, run_script

from xdsl_shard.runtime.launch import build_mpiexec_command

IMPORTS = """
import os, sys, time
import numpy as np
from mpi4py import MPI
import xdsl_shard
comm = MPI.COMM_WORLD
"""
PRELUDE = f"""{IMPORTS}
sys.path[:0] = [{str(Path(__file__).parents[1])!r}]
from failing_programs import IDS, TABLE, compile_program
program = compile_program("while", comm, disable=DISABLE)
ids, table = program.distribute(IDS, TABLE)
"""
EXITED = r"rank 1: exited \(sys.exit, .*\) while rank 0 waits for it in "
DIVERGED = "rank 1: took a different branch or trip count than rank 0 in a call of @main"
WRITE_TO_REPLICA = """
replica = table.shards[comm.rank]
program(ids, table)
replica[0] += comm.rank
program(ids, table)
"""

COMMON_CASES = {
    "exit": ("if comm.rank: sys.exit()\nprogram(ids, table)", EXITED + "a call of @main"),
    "gather_then_barrier": (
        "if comm.rank == 0: ids.gather()\ncomm.Barrier()",
        r"rank 0: waits for the other ranks in gather\(\), but rank 1 waits for it in Barrier\(\) at <string>:\d+",
    ),
    "gather_then_bcast": (
        "from xdsl_shard.runtime.mpi import watchdog\nwatchdog._COLLECTIVE_SAMPLE_COUNT = 2\n"
        "def main(c):\n  x = None if c.rank else ids.gather()\n  c.bcast([x, len(IDS)], root=0)\nmain(comm)",
        r"rank 0: waits for the other ranks in gather\(\), but rank 1 waits for it in bcast\(\)",
    ),
    "write_then_call": (
        "if comm.rank == 0: xdsl_shard.write_arrays(OUTPUT, {'ids': ids})\nprogram(ids, table)",
        r"rank 1: is in a call of @main \(program 1\), but rank 0 is in gather\(\)",
    ),
    "while_trip_counts": (WRITE_TO_REPLICA, DIVERGED),
}
SLOW_CASES = {
    "exit_with_status": ("if comm.rank: sys.exit(3)\nprogram(ids, table)", EXITED),
    "finalize": ("if comm.rank: MPI.Finalize(); sys.exit()\nprogram(ids, table)", EXITED),
    "gather_then_exit": ("if comm.rank == 0: ids.gather()", EXITED + r"gather\(\)"),
    "call_counts": ("for _ in range(3 - comm.rank): program(ids, table)", EXITED),
    "exit_then_barrier": (
        "if comm.rank: sys.exit()\ndef main(c):\n  MPI.COMM_WORLD.barrier()\nmain(comm)",
        r"rank 1: exited .*, but rank 0 waits for it in barrier\(\)",
    ),
    "different_programs": (
        "[program, compile_program('sum', comm)][comm.rank](ids, table)",
        r"rank 1: is in a call of @main \(program 2\), but rank 0 is in a call of @main \(program 1\)",
    ),
    "different_communicators": (
        "[program, compile_program('sum', comm.Dup())][comm.rank](IDS, TABLE)",
        r"rank \d: waits for the other ranks in a call of .* on another communicator",
    ),
    "free": (
        "other = comm.Dup(); program = compile_program('sum', other)\n"
        "other.Free() if comm.rank else program(IDS, TABLE)",
        "rank 1: freed the communicator while rank 0 waits",
    ),
    "for_trip_counts": (
        f"program = compile_program('for', comm, disable=DISABLE){WRITE_TO_REPLICA}",
        DIVERGED,
    ),
    "uncaught_error": (
        "program(np.array([*IDS[:-1], 99]), TABLE)",
        r"rank 1: <text>:\d+: .*out of bounds",
    ),
}


def build_script(body, disable=(), output_path=""):
    return f"DISABLE, OUTPUT = {disable!r}, {str(output_path)!r}\n{PRELUDE}{body}"


@pytest.mark.parametrize(
    "name, disable",
    [
        pytest.param(name, disable, marks=[pytest.mark.slow] * bool(disable or name in SLOW_CASES))
        for name in COMMON_CASES | SLOW_CASES
        for disable in ([], ["shared-memory"])
    ],
    ids=str,
)
def test_job_exits_and_reports_rank_and_cause(name, disable, tmp_path):
    body, message = (COMMON_CASES | SLOW_CASES)[name]
    job = run_script(2, build_script(body, disable, tmp_path / "out.npz"), timeout=90)
    assert job.returncode == 1
    assert re.fullmatch(f"error: {message}.*\n", job.stderr)
    assert not (tmp_path / "out.npz").exists()


def test_exit_before_first_compile_under_mpiexec():
    source = f"{IMPORTS}if comm.rank: sys.exit()\nxdsl_shard.compile('model.mlir', comm=comm)"
    command = [*build_mpiexec_command(2), sys.executable, "-c", source]
    job = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert job.returncode != 0
    assert re.search(f"error: {EXITED}", job.stderr)


@pytest.mark.parametrize("seconds", [0.7, pytest.param(5, marks=pytest.mark.slow)])
def test_slow_rank_and_early_exit_are_not_errors(seconds):
    body = f"""
time.sleep({seconds} * comm.rank)
program(ids, table)
time.sleep({seconds} * (1 - comm.rank))
comm.Barrier()
if comm.rank:
    sys.exit()
time.sleep({seconds})
print(table.gather().sum())  # A replicated array needs no other rank.
"""
    job = run_script(2, build_script(body), timeout=90)
    assert (job.returncode, job.stdout, job.stderr) == (0, "28.0\n", "")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_sigkill_leaves_no_file_in_dev_shm():
    source = f"""{IMPORTS}
from xdsl_shard.interpreters.mpi import MpiFunctions
MpiFunctions(comm)
os.write(1, b"%d\\n" % os.getpid())
time.sleep(60)"""
    command = build_launcher_command(2, "-c", source)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
        process_ids = [int(job.stdout.readline()) for _ in range(2)]
        maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in process_ids)
        paths = re.findall(r"/dev/shm/\S+", maps)
        remaining_paths = list(filter(os.path.exists, paths))
        os.kill(process_ids[0], signal.SIGKILL)
        job.wait(30)
    assert paths
    assert remaining_paths == []
