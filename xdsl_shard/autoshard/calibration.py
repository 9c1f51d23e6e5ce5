"""
Calibration of a machine's `Rates`.

Each probe is a small per-device program whose time is dominated by one rate. It is compiled and run
normally on all ranks at once, and the rate is fitted so that `cost()` predicts the measured time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from xdsl_shard.api.compilation import compile
from xdsl_shard.api.compile_arguments import require_communicator
from xdsl_shard.api.program import Program
from xdsl_shard.api.sharded_array import ShardedArray
from xdsl_shard.cost.rates import Link, Rates
from xdsl_shard.errors import InputError
from xdsl_shard.frontends.mlir import parse_module
from xdsl_shard.layout.plan import Plan

if TYPE_CHECKING:
    from mpi4py import MPI

_BATCH_COUNT = 7
_BATCH_SECONDS = 0.05

_FIT_ROUNDS = 6
"""Secant-method passes over the rates. Several are needed as each probe depends on all rates."""
_MIN_TIME_FRACTION = 0.1
"""The minimum fraction of a probe's time attributed to its rate, whatever the others predict."""

_MATMUL_PROBE = """
  %zero = arith.constant dense<0.0> : !t
  %out = linalg.matmul ins(%in, %y : !t, !t) outs(%zero : !t) -> !t"""
_ADD_PROBE = "%out = arith.addf %in, %y : !t"
_ELEMENTWISE_PROBE = """
  %a = arith.mulf %in, %y : !t
  %b = math.tanh %a : !t
  %c = arith.subf %b, %y : !t
  %d = math.exp %c : !t
  %e = arith.addf %d, %y : !t
  %out = arith.divf %b, %e : !t"""
_STENCIL_PROBE = """
  %zero = arith.constant 0.0 : f32
  %quarter = arith.constant dense<0.25> : !t
  %first = arith.constant 0 : index
  %one = arith.constant 1 : index
  %count = arith.constant 48 : index
  %out = scf.for %iv = %first to %count step %one iter_args(%current = %in) -> (!t) {
    %p = tensor.pad %current low[1, 1] high[1, 1] {
    ^bb0(%i: index, %j: index):
      tensor.yield %zero : f32
    } : !t to tensor<3002x3002xf32>
    %a = tensor.extract_slice %p[0, 1] [3000, 3000] [1, 1] : tensor<3002x3002xf32> to !t
    %b = tensor.extract_slice %p[1, 0] [3000, 3000] [1, 1] : tensor<3002x3002xf32> to !t
    %c = tensor.extract_slice %p[1, 2] [3000, 3000] [1, 1] : tensor<3002x3002xf32> to !t
    %d = tensor.extract_slice %p[2, 1] [3000, 3000] [1, 1] : tensor<3002x3002xf32> to !t
    %ab = arith.addf %a, %b : !t
    %cd = arith.addf %c, %d : !t
    %all = arith.addf %ab, %cd : !t
    %next = arith.mulf %all, %quarter : !t
    scf.yield %next : !t
  }"""
_ALL_REDUCE_PROBE = """
  %out = shard.all_reduce %in on @grid grid_axes = {axes} reduction = max : !t -> !t"""

_PROGRAM_TEMPLATE = """
!t = tensor<{side}x{side}xf32>
shard.grid @grid(shape = {grid})
func.func private @step(%in: !t, %y: !t) -> !t {{
  {step}
  return %out : !t
}}
func.func @main(%x0: !t, %y: !t) -> !t {{
  {calls}
  return %x{count} : !t
}}
"""


def calibrate(comm: MPI.Comm, grid: Mapping[str, int] | None = None) -> Rates:
    """
    Measure the machine's rates. This is collective over `comm` and takes a few seconds.

    If `grid` has several axes, the link rates of each axis are also measured.
    """
    require_communicator(comm)
    plan = Plan(grid or {"devices": comm.size}, source="grid")
    shape = plan.device_grid.shape
    if (device_count := plan.device_grid.size) != comm.size:
        raise InputError(
            f"the grid has {device_count} device(s), but there are {comm.size} rank(s)"
        )

    def run_probe(body: str, side: int, repeat_count: int = 1) -> tuple[Program, float]:
        program = compile(
            parse_module(_generate_probe_source(body, side, repeat_count, shape)),
            comm=comm,
            spmd=True,
        )
        return program, _measure_call_seconds(program, side, comm)

    def run_link_probes(axes: Sequence[int]) -> dict[str, tuple[Program, float]]:
        body = _ALL_REDUCE_PROBE.format(axes=list(axes))
        return {
            "latency_seconds": run_probe(body, 2, 32),
            "bytes_per_second": run_probe(body, 2048),
        }

    compute_probes = {
        "op_seconds": run_probe(_MATMUL_PROBE, 4, 64),
        "memory_bytes_per_second": run_probe(_ADD_PROBE, 3000),
        "loop_flops_per_second": run_probe(_ELEMENTWISE_PROBE, 500, 4),
        "sweep_bytes_per_second": run_probe(_STENCIL_PROBE, 3000),
        "flops_per_second": run_probe(_MATMUL_PROBE, 768, 2),
    }
    rates = fit_rates(Rates(), compute_probes)
    axes = {name: axis for axis, name in enumerate(plan.grid) if shape[axis] > 1}
    if axes:
        rates = fit_rates(rates, run_link_probes(list(axes.values())))
    axis_rates = {
        name: fit_rates(rates, run_link_probes([axis]))
        for name, axis in axes.items()
        if len(axes) > 1
    }
    return replace(
        rates,
        axes={name: Link(x.latency_seconds, x.bytes_per_second) for name, x in axis_rates.items()},
    )


def fit_rates(rates: Rates, probes: Mapping[str, tuple[Program, float]]) -> Rates:
    """Fit each rate named in `probes` so that its program's estimate equals its measured time."""
    for name, (program, seconds) in [*probes.items()] * _FIT_ROUNDS:
        exponent = -1 if name.endswith("per_second") else 1
        unit_time = getattr(rates, name) ** exponent
        baseline, perturbed = (
            program.cost(rates=replace(rates, **{name: (n * unit_time) ** exponent})).seconds
            for n in (1, 1.1)
        )
        contribution = (perturbed - baseline) / 0.1
        unit_time *= (
            max(seconds - (baseline - contribution), _MIN_TIME_FRACTION * seconds) / contribution
        )
        rates = replace(rates, **{name: float(f"{unit_time**exponent:.3g}")})
    return rates


def _generate_probe_source(body: str, side: int, repeat_count: int, grid: Sequence[int]) -> str:
    """Return a program that runs `body` `repeat_count` times, passing `%out` to the next `%in`."""
    calls = "\n".join(
        f"%x{n + 1} = func.call @step(%x{n}, %y) : (!t, !t) -> !t" for n in range(repeat_count)
    )
    sizes = "x".join(map(str, grid))
    return _PROGRAM_TEMPLATE.format(
        side=side, grid=sizes, step=body, calls=calls, count=repeat_count
    )


def _measure_call_seconds(program: Program, side: int, comm: MPI.Comm) -> float:
    """Return the median time per call over batches, timing each batch by its slowest rank."""
    # With elements of 1 / side, a matmul neither overflows nor becomes subnormal.
    arrays = [np.full((side, side), 1 / side, np.float32) for _ in program.parameters]
    arguments = [ShardedArray(None, {comm.rank: array}, comm) for array in arrays]

    def time_batch(call_count: int) -> float:
        comm.barrier()
        start = perf_counter()
        for _ in range(call_count):
            program(*arguments)
        return max(comm.allgather(perf_counter() - start)) / call_count

    time_batch(2)
    call_count = max(1, round(_BATCH_SECONDS / time_batch(2)))
    return median(time_batch(call_count) for _ in range(_BATCH_COUNT))
