"""Benchmarks a workload in JAX on two host devices, with automatic sharding and `shard_map`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from timing import BenchmarkJob, time_call
from workloads import JACOBI_STEP_COUNT, RANK_COUNT, apply_stencil


class AutoShardedOps:
    swap_axes, tanh = staticmethod(jnp.swapaxes), staticmethod(jnp.tanh)
    gelu = staticmethod(jax.nn.gelu)
    softmax = split_softmax = staticmethod(jax.nn.softmax)

    def layer_norm(self, x, gain, bias):
        return jax.nn.standardize(x, epsilon=1e-5) * gain + bias

    def run_jacobi(self, u):
        return lax.fori_loop(0, JACOBI_STEP_COUNT, lambda _, u: apply_stencil(self.pad(u)), u)

    def pad(self, u):
        return jnp.pad(u, 1)

    def all_reduce_sum(self, x):
        return x

    to_columns = all_reduce_sum


class ShardMapOps(AutoShardedOps):
    def all_reduce_sum(self, x):
        return lax.psum(x, "d")

    def split_softmax(self, x):
        exponentials = jnp.exp(x - lax.pmax(x.max(-1, keepdims=True), "d"))
        return exponentials / lax.psum(exponentials.sum(-1, keepdims=True), "d")

    def pad(self, u):
        above, below = lax.ppermute(u[-1:], "d", [(0, 1)]), lax.ppermute(u[:1], "d", [(1, 0)])
        return jnp.pad(jnp.concatenate([above, u, below]), ((0, 0), (1, 1)))

    def to_columns(self, x):
        return lax.all_to_all(x, "d", 1, 0, tiled=True)


def make_partition_spec(dim):
    return PartitionSpec() if dim is None else PartitionSpec(*[None] * dim, "d")


def build_variants(workload):
    """Return the jitted variants of `workload` by name, and their distributed arguments."""
    jax.config.update("jax_num_cpu_devices", RANK_COUNT)
    mesh = Mesh(np.array(jax.devices()), ("d",))
    specs = tuple(map(make_partition_spec, workload.splits))
    result = make_partition_spec(workload.result_split)
    mapped = partial(workload.function, ShardMapOps())
    variants = {
        "automatic": jax.jit(
            partial(workload.function, AutoShardedOps()), out_shardings=NamedSharding(mesh, result)
        ),
        "shard_map": jax.jit(jax.shard_map(mapped, mesh=mesh, in_specs=specs, out_specs=result)),
    }
    return variants, [
        jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(workload.generate_inputs(), specs)
    ]


def main():
    job, measurements = BenchmarkJob(), {}
    variants, arguments = build_variants(job.workload)
    for name, variant in variants.items():
        measurements[name] = time_call(
            lambda variant=variant: variant(*arguments).block_until_ready()
        )
        job.check_result(variant(*arguments))
    job.write_report("JAX", measurements)


if __name__ == "__main__":
    main()
