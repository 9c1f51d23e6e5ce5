"""Runs a workload in NumPy: unsharded for the expected result, or sharded manually with mpi4py."""

import numpy as np
from timing import BenchmarkJob, get_shard, time_call
from workloads import JACOBI_STEP_COUNT, RANK_COUNT, apply_stencil


class NumpyOps:
    swap_axes, tanh = staticmethod(np.swapaxes), staticmethod(np.tanh)

    def gelu(self, x):
        return 0.5 * x * (1 + np.tanh(np.float32(np.sqrt(2 / np.pi)) * (x + 0.044715 * x * x * x)))

    def layer_norm(self, x, gain, bias):
        centred = x - x.mean(-1, keepdims=True)
        return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * gain + bias

    def softmax(self, x, reduce_max=lambda x: x, reduce_sum=lambda x: x):
        exponentials = np.exp(x - reduce_max(x.max(-1, keepdims=True)))
        return exponentials / reduce_sum(exponentials.sum(-1, keepdims=True))

    def split_softmax(self, x):
        return self.softmax(x, self.all_reduce_max, self.all_reduce_sum)

    def run_jacobi(self, u):
        padded = np.pad(u, 1)
        for _ in range(JACOBI_STEP_COUNT):
            self.exchange_halos(padded)
            padded[1:-1, 1:-1] = apply_stencil(padded)
        return padded[1:-1, 1:-1]

    def all_reduce_sum(self, x):
        return x

    all_reduce_max = to_columns = exchange_halos = all_reduce_sum


class Mpi4pyOps(NumpyOps):
    def __init__(self, mpi):
        self.mpi, self.comm = mpi, mpi.COMM_WORLD

    def all_reduce_sum(self, x):
        self.comm.Allreduce(self.mpi.IN_PLACE, x)
        return x

    def all_reduce_max(self, x):
        self.comm.Allreduce(self.mpi.IN_PLACE, x, self.mpi.MAX)
        return x

    def exchange_halos(self, padded):
        boundary, halo = (1, 0) if self.comm.rank else (-2, -1)
        self.comm.Sendrecv(padded[boundary], 1 - self.comm.rank, recvbuf=padded[halo])

    def to_columns(self, x):
        blocks = x.reshape(len(x), RANK_COUNT, -1).swapaxes(0, 1)
        if not hasattr(self, "packed"):
            self.packed, self.received = np.empty((2, *blocks.shape), x.dtype)
        self.packed[...] = blocks
        self.comm.Alltoall(self.packed, self.received)
        return self.received.reshape(RANK_COUNT * len(x), -1)


def main():
    from mpi4py import MPI

    job, comm, ops = BenchmarkJob(), MPI.COMM_WORLD, Mpi4pyOps(MPI)
    function, dim = job.workload.function, job.workload.result_split
    shards = [
        get_shard(x, d, comm.rank)
        for x, d in zip(job.workload.generate_inputs(), job.workload.splits)
    ]
    seconds = time_call(lambda: function(ops, *shards), lambda x: comm.allreduce(x, MPI.MAX))
    result_shards = comm.gather(function(ops, *shards))
    if comm.rank == 0:
        job.check_result(result_shards[0] if dim is None else np.concatenate(result_shards, dim))
        job.write_report("mpi4py", {"by hand": seconds})


if __name__ == "__main__":
    main()
