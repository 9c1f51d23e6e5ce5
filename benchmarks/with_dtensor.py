"""Benchmarks a workload on PyTorch's DTensor over gloo, in eager mode and with `torch.compile`."""

import os
from functools import partial

import torch
import torch.distributed as dist
from timing import BenchmarkJob, time_call
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn import functional
from workloads import JACOBI_STEP_COUNT, RANK_COUNT, apply_stencil, jacobi


class TorchOps:
    swap_axes, tanh = staticmethod(torch.transpose), staticmethod(torch.tanh)
    gelu = staticmethod(partial(functional.gelu, approximate="tanh"))
    softmax = split_softmax = staticmethod(partial(torch.softmax, dim=-1))

    def layer_norm(self, x, gain, bias):
        return functional.layer_norm(x, x.shape[-1:], gain, bias)

    def all_reduce_sum(self, x):
        return x


def write_jacobi_step(source, target):
    target[1:-1, 1:-1] = apply_stencil(source)


class DTensorOps(TorchOps):
    def __init__(self, step):
        self.step = step

    def all_reduce_sum(self, x):
        return x.redistribute(placements=[Replicate()])

    def to_columns(self, x):
        return x.redistribute(placements=[Shard(1)])

    def split_softmax(self, x):
        """Compute softmax with all-reduces, because DTensor's softmax gathers a split dimension."""
        exponentials = torch.exp(x - self.all_reduce_sum(x.amax(-1, keepdim=True)))
        return exponentials / self.all_reduce_sum(exponentials.sum(-1, keepdim=True))

    def run_jacobi(self, u):
        """Exchange halos between the local tensors, because DTensor would gather for a pad."""
        source = functional.pad(u.to_local(), (1, 1, 1, 1))
        target, peer = source.clone(), 1 - dist.get_rank()
        boundary, halo = (-2, -1) if peer else (1, 0)
        for _ in range(JACOBI_STEP_COUNT):
            for request in [dist.isend(source[boundary], peer), dist.irecv(source[halo], peer)]:
                request.wait()
            self.step(source, target)
            source, target = target, source
        return DTensor.from_local(source[1:-1, 1:-1], u.device_mesh, u.placements)


def reduce_max_seconds(seconds):
    dist.all_reduce(shared := torch.tensor(seconds, dtype=torch.float64), dist.ReduceOp.MAX)
    return shared.item()


def run_and_wait(variant, arguments):
    local = variant(*arguments).to_local()
    return local.wait() if hasattr(local, "wait") else local


@torch.no_grad()
def run_rank(rank):
    job, measurements = BenchmarkJob(), {}
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // RANK_COUNT))
    store = dist.FileStore(str(job.directory / "store"), RANK_COUNT)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANK_COUNT)
    mesh, function = init_device_mesh("cpu", (RANK_COUNT,)), job.workload.function
    arguments = [
        distribute_tensor(torch.from_numpy(x), mesh, [Replicate() if dim is None else Shard(dim)])
        for x, dim in zip(job.workload.generate_inputs(), job.workload.splits)
    ]
    eager = partial(function, DTensorOps(write_jacobi_step))
    compiled = (
        partial(function, DTensorOps(torch.compile(write_jacobi_step)))
        if function is jacobi
        else torch.compile(eager)
    )
    for name, variant in {"eager": eager, "compiled": compiled}.items():
        measurements[name] = time_call(
            partial(run_and_wait, variant, arguments), reduce_max_seconds
        )
        job.check_result(variant(*arguments).full_tensor().numpy())
    if rank == 0:
        job.write_report("DTensor", measurements)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, nprocs=RANK_COUNT)
