"""Measures simulator time, memory use, compile time and start-up time."""

import ctypes
import resource
import subprocess
import sys
from pathlib import Path
from time import perf_counter

import numpy as np
from timing import BenchmarkJob, time_call

JAX_STARTUP_SCRIPT = """
import sys; from with_jax import build_variants; from workloads import WORKLOADS
variants, arguments = build_variants(WORKLOADS[sys.argv[1]])
variants["automatic"](*arguments).block_until_ready()
"""

WARMUP_PROGRAM = """
shard.grid @grid(shape = 2)
func.func @main(%x: tensor<1xf32>) -> tensor<1xf32> {
  %y = math.exp %x : tensor<1xf32>
  %z = shard.all_reduce %y on @grid grid_axes = [0] : tensor<1xf32> -> tensor<1xf32>
  return %z : tensor<1xf32>
}
"""


def time_command(*command):
    """Return the minimum wall time of `command` over three runs, in seconds."""
    times = []
    for _ in range(3):
        start = perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=Path(__file__).parent)
        times.append(perf_counter() - start)
    return min(times)


def get_executable_path(name):
    return Path(sys.executable).with_name(name)


def time_compile(directory):
    plan = ("--plan", directory / "plan.toml")
    return time_command(
        get_executable_path("xdsl-shard"),
        "compile",
        directory / "program.mlir",
        *plan,
        "--emit",
        "mpi",
    )


def time_parse_and_print(directory):
    return time_command(get_executable_path("xdsl-opt"), directory / "program.mlir")


def time_startup(directory):
    """Return the seconds to the first result: for xdsl-shard by backend, and for JAX."""
    run = (
        get_executable_path("xdsl-shard"),
        "run",
        directory / "program.mlir",
        "--plan",
        directory / "plan.toml",
    )
    seconds_by_backend = {
        backend: time_command(*run, "--backend", backend) for backend in ("sim", "mpi")
    }
    return seconds_by_backend, time_command(
        sys.executable, "-c", JAX_STARTUP_SCRIPT, directory.name
    )


def get_resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def measure_rank_memory(job):
    """
    Report a rank's RSS after warm-up and after many calls, less the RSS with libraries loaded.
    """
    from mpi4py import MPI

    import xdsl_shard

    comm = MPI.COMM_WORLD
    program = xdsl_shard.compile(job.directory / "program.mlir", job.directory / "plan.toml", comm)
    xdsl_shard.compile(xdsl_shard.parse_module(WARMUP_PROGRAM), comm=comm, spmd=True)(
        [[0.0]] * comm.size
    )
    baseline_bytes = get_resident_bytes()
    arguments = program.distribute(*np.load(job.directory / "inputs.npz").values())
    ctypes.CDLL(None).malloc_trim(0)  # Release the global inputs, which are now sharded.
    start = perf_counter()
    for _ in range(3):
        program(*arguments)
    call_count = min(1000, int(30 / comm.allreduce(perf_counter() - start, MPI.MAX) * 3))
    initial_bytes = get_resident_bytes() - baseline_bytes
    for _ in range(call_count):
        program(*arguments)
    measurements = {
        "first": initial_bytes,
        "last": get_resident_bytes() - baseline_bytes,
        "calls": call_count,
    }
    if comm.rank == 0:
        job.write_report("memory", measurements | {"estimate": program.cost().peak_bytes[0]})


def measure_simulator(job):
    from threadpoolctl import threadpool_limits

    import xdsl_shard
    from xdsl_shard.codegen import set_thread_count

    threadpool_limits(1), set_thread_count(1)  # As on a rank.
    program = xdsl_shard.compile(job.directory / "program.mlir", job.directory / "plan.toml")
    arguments = program.distribute(*np.load(job.directory / "inputs.npz").values())
    job.write_report("simulator", {"compiled": time_call(lambda: program(*arguments))})
    job.check_result(program(*arguments)[0].gather())


if __name__ == "__main__":
    {"memory": measure_rank_memory, "simulator": measure_simulator}[sys.argv[2]](BenchmarkJob())
