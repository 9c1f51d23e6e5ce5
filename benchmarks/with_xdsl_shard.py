"""Benchmarks a workload compiled with `xdsl_shard.compile`. Runs on each rank."""

import numpy as np
from mpi4py import MPI
from timing import BenchmarkJob, time_call

import xdsl_shard


def main():
    job, comm = BenchmarkJob(), MPI.COMM_WORLD
    program = xdsl_shard.compile(job.directory / "program.mlir", job.directory / "plan.toml", comm)
    arguments = program.distribute(*np.load(job.directory / "inputs.npz").values())
    seconds = time_call(lambda: program(*arguments), lambda x: comm.allreduce(x, MPI.MAX))
    result = program(*arguments)[0].gather()
    if comm.rank == 0:
        job.check_result(result)
        job.write_report("xdsl-shard", {"compiled": seconds})


if __name__ == "__main__":
    main()
