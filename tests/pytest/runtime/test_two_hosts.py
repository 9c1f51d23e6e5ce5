"""Two network namespaces emulate two hosts, so the ranks cannot rely on shared memory."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
MPIEXEC = Path(sys.executable).with_name("mpiexec")
ADDRESSES = ("10.77.0.1", "10.77.0.2")

# MPICH's launcher runs this instead of ssh, with a separate hostname, IPC namespace and /dev/shm.
REMOTE_SHELL = """#!/bin/sh
[ "$1" = -x ] && shift
host=$1; shift
exec ip netns exec "{prefix}$host" unshare --uts --ipc --mount \\
  sh -c "hostname far && mount -t tmpfs tmpfs /dev/shm && exec $*"
"""

CHECK_HOSTS_SCRIPT = """
from mpi4py import MPI
assert MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED).size < MPI.COMM_WORLD.size
"""


def run_ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


@pytest.fixture
def run_on_two_hosts(tmp_path):
    if not (shutil.which("ip") and MPIEXEC.exists()):
        pytest.skip("needs iproute2 and the mpich wheel")
    prefix = f"shard{os.getpid()}-"
    first, second = namespaces = [prefix + address for address in ADDRESSES]
    shell = tmp_path / "remote"
    shell.write_text(REMOTE_SHELL.format(prefix=prefix))
    shell.chmod(0o755)

    def run_job(rank_count, *arguments):
        launcher = [MPIEXEC, "-launcher", "ssh", "-launcher-exec", shell, "-iface", "wire"]
        command = [*launcher, "-hosts", ",".join(ADDRESSES), "-n", str(rank_count), sys.executable]
        environment = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "wire", "FI_TCP_IFACE": "wire"}
        job = subprocess.run(
            ["ip", "netns", "exec", first, *command, *arguments],
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert job.returncode == 0, job.stdout + job.stderr

    try:
        try:
            for namespace in namespaces:
                run_ip("netns", "add", namespace)
            run_ip(
                "-n", first, "link", "add", "wire", "type", "veth", "peer", "wire", "netns", second
            )
        except subprocess.CalledProcessError:
            pytest.skip("cannot make network namespaces")
        for namespace, address in zip(namespaces, ADDRESSES):
            run_ip("-n", namespace, "address", "add", f"{address}/24", "dev", "wire")
            run_ip("-n", namespace, "link", "set", "wire", "up")
            run_ip("-n", namespace, "link", "set", "lo", "up")
        for _ in range(100):  # MPI ignores a link until the kernel detects its carrier.
            if all(
                "state UP" in run_ip("-n", namespace, "link", "show", "wire")
                for namespace in namespaces
            ):
                break
            time.sleep(0.05)
        yield run_job
    finally:
        for namespace in namespaces:
            subprocess.run(["ip", "netns", "delete", namespace], capture_output=True)


def test_llama_and_stencil_pass_check_on_two_hosts(run_on_two_hosts):
    llama, stencils = ROOT / "tests/pytest/models/llama", ROOT / "examples/stencils"
    check_command = ("-m", "xdsl_shard", "check", "--backend", "mpi")
    data_options = ("--inputs", llama / "inputs.npz", "--expect", llama / "expected.npz")
    run_on_two_hosts(2, "-c", CHECK_HOSTS_SCRIPT)
    run_on_two_hosts(
        2, *check_command, llama / "model.mlir", "--plan", llama / "tp.toml", *data_options
    )
    run_on_two_hosts(3, *check_command, stencils / "heat5.mlir", "--plan", stencils / "rows.toml")


@pytest.mark.slow
def test_errors_on_one_rank_are_raised_on_both_hosts(run_on_two_hosts):
    source = f"""
import sys; sys.path[:0] = {[str(ROOT / "tests/pytest"), str(ROOT / "tests/pytest/runtime")]!r}
from mpi4py import MPI
from test_failures import run_random_calls
errors = run_random_calls(comm := MPI.COMM_WORLD, 3, 0, 40)
assert comm.allgather(errors) == [errors] * 3"""
    run_on_two_hosts(3, "-c", source)
