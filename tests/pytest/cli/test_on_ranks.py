"""The CLI on real MPI ranks."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from user_programs import LAYER, LOOKUP, LOOKUP_PLAN, WEIGHT, X, Y

from xdsl_shard.runtime.launch import build_mpiexec_command

MPI_ARGUMENTS = "m.mlir --plan p.toml --backend mpi"
LONG_RUNNING_PROGRAM = """func.func @main(%weight: tensor<8xf32>) -> tensor<8xf32> {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %many = arith.constant 1000000000000 : index
  %last = scf.for %i = %zero to %many step %one iter_args(%x = %weight) -> (tensor<8xf32>) {
    %y = arith.negf %x : tensor<8xf32>
    scf.yield %y : tensor<8xf32>
  }
  return %last : tensor<8xf32>
}"""


def test_mpi_run_reads_and_writes_safetensors(cli):
    save_file({"x": X, "weight": WEIGHT}, "my in.safetensors")
    status, out, err = cli(
        f"run {MPI_ARGUMENTS} --inputs 'my in.safetensors' -o 'my out.safetensors'"
    )
    assert (status, out.count("result0"), err) == (0, 1, "")
    np.testing.assert_array_equal(load_file("my out.safetensors")["result0"], Y)


def test_rank_error_names_rank_and_preserves_existing_output(cli):
    Path("m.mlir").write_text(LOOKUP)
    Path("p.toml").write_text(LOOKUP_PLAN)
    Path("out.npz").write_text("earlier")
    np.savez("in.npz", ids=[0] * 39 + [3], table=np.zeros(3))
    status, out, err = cli(f"run {MPI_ARGUMENTS} --inputs in.npz -o out.npz")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith("error: rank 1: m.mlir:") and "out of bounds" in err
    assert Path("out.npz").read_text() == "earlier"


@pytest.mark.slow
@pytest.mark.parametrize(
    "other_arguments, message",
    [
        (f"run {MPI_ARGUMENTS.replace('m.mlir', 'other.mlir')}", "different programs"),
        (f"run {MPI_ARGUMENTS} -o out.npz", "different commands"),
        (f"check {MPI_ARGUMENTS}", "different commands"),
    ],
)
def test_mismatched_commands_across_ranks_are_rejected(cli_argv, other_arguments, message):
    Path("other.mlir").write_text(LAYER.replace("subf", "addf"))
    launcher = [
        *build_mpiexec_command(1),
        *cli_argv(f"run {MPI_ARGUMENTS}"),
        ":",
        "-n",
        "1",
        *cli_argv(other_arguments),
    ]
    job = subprocess.run(launcher, capture_output=True, text=True, timeout=60)
    assert (job.returncode, job.stderr.count(message)) == (2, 1), job.stderr


def find_processes(directory):
    """
    Return `environ` and `maps` from /proc, by PID, for other processes running in `directory`.
    """
    processes = {}
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if (process / "cwd").readlink() == directory and int(process.name) != os.getpid():
                processes[int(process.name)] = b"".join(
                    (process / name).read_bytes() for name in ("environ", "maps")
                )
        except OSError:
            continue
    return processes


def wait_for_rank_1(directory):
    """Wait until rank 1 has loaded llvmlite to compile kernels, and return its PID."""
    for _ in range(1200):
        for pid, process_info in sorted(find_processes(directory).items()):
            if b"_RANK=1\0" in process_info and b"llvmlite" in process_info:
                return pid
        time.sleep(0.05)
    pytest.fail("the job did not start")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("stop", ["Ctrl-C", "kill a rank"])
def test_terminated_job_leaves_no_processes_or_files(cli_argv, working_directory, stop):
    Path("m.mlir").write_text(LONG_RUNNING_PROGRAM)
    with subprocess.Popen(
        cli_argv(f"run {MPI_ARGUMENTS} -o out.npz"),
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as job:
        try:
            rank_pid = wait_for_rank_1(working_directory)
            os.kill(*((job.pid, signal.SIGINT) if stop == "Ctrl-C" else (rank_pid, signal.SIGKILL)))
            _, err = job.communicate(timeout=10)
        finally:
            job.kill()
    if stop == "Ctrl-C":
        assert (job.returncode, err) == (130, "")
    else:
        assert (job.returncode, err.count("\n")) == (1, 1)
        assert err.startswith("error: rank 1: killed by signal 9")
    assert not find_processes(working_directory)
    assert sorted(os.listdir()) == ["in.npz", "m.mlir", "p.toml"]
