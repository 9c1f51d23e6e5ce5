import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from ranks import build_launcher_command, run_on_ranks, run_script

from xdsl_shard.errors import InputError
from xdsl_shard.runtime import launch
from xdsl_shard.runtime.job import agree, share_cores

FAILING_RANK_SCRIPT = """
import os, signal
from mpi4py import MPI
from xdsl_shard.errors import InputError, RunError
from xdsl_shard.runtime.job import abort_on_uncaught_error
abort_on_uncaught_error(MPI.COMM_WORLD)
if MPI.COMM_WORLD.rank == 1:
    {}
MPI.COMM_WORLD.Barrier()
"""


def describe_rank(comm):
    agree(comm, "programs", "the same")
    with pytest.raises(InputError, match=r"different shapes: rank 0 has \(4,\), but rank 1 has"):
        agree(comm, "shapes", (4 + comm.rank,))
    return comm.rank, comm.size, launch.under_launcher(), share_cores(comm)


def test_ranks_form_one_job_and_divide_cores(monkeypatch):
    for name in launch.THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    cores_per_rank = max(1, len(launch.list_usable_cores()) // 2)
    assert run_on_ranks(2, describe_rank) == [
        (0, 2, True, cores_per_rank),
        (1, 2, True, cores_per_rank),
    ]
    assert not launch.under_launcher()


@pytest.mark.parametrize(
    "failure, status, message",
    [
        ("raise InputError('a.mlir:3: bad')", 2, "a.mlir:3: bad"),
        ("raise RunError('a.mlir:4: failed')", 1, "a.mlir:4: failed"),
        ("raise MemoryError", 1, "out of memory"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 1, "killed by signal 9"),
        ("os._exit(3)", 1, "exited with status 3"),
    ],
)
def test_rank_failure_terminates_job_with_one_message(failure, status, message):
    job = run_script(2, FAILING_RANK_SCRIPT.format(failure), timeout=30)
    assert (job.returncode, job.stdout) == (status, "")
    assert job.stderr.startswith(f"error: rank 1: {message}")
    assert job.stderr.count("\n") == 1


def test_explicit_exit_status_is_propagated_without_message():
    job = run_script(2, "from mpi4py import MPI; raise SystemExit(2)")
    assert (job.returncode, job.stderr) == (2, "")


def test_error_under_external_mpiexec_aborts_job():
    source = FAILING_RANK_SCRIPT.format("raise InputError('bad')")
    command = [*launch.build_mpiexec_command(2), sys.executable, "-c", source]
    job = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert job.returncode != 0
    assert "error: rank 1: bad" in job.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_ranks_terminate_when_launcher_is_killed(signal_number):
    source = "import os, time; os.write(1, b'%d\\n' % os.getpid()); time.sleep(60)"
    with subprocess.Popen(
        build_launcher_command(2, "-c", source),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as job:
        processes = [Path(f"/proc/{int(job.stdout.readline())}") for _ in range(2)]
        os.kill(job.pid, signal_number)
        job.wait(10)
    deadline = time.monotonic() + 10
    while any(process.exists() for process in processes):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_rank_count_above_limit_is_rejected():
    with pytest.raises(InputError, match="cannot start 100000 ranks; the limit"):
        launch.launch(100_000, ["true"])


def test_missing_mpi_library_error_suggests_mpich_extra(monkeypatch, tmp_path):
    monkeypatch.setenv("MPI4PY_LIBMPI", str(tmp_path / "libmpi.so"))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"xdsl-shard\[mpich\]"):
        launch.launch(2, ["true"])
