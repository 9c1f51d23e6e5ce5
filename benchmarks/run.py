"""Runs the benchmarks one process at a time, checks every result, and prints Markdown tables."""

import argparse
import json
import subprocess
import sys
import warnings
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory

import overheads
from chart import render_chart
from prepare import prepare_model, prepare_workload
from timing import time_call
from workloads import RANK_COUNT, SUITES, WORKLOADS

from xdsl_shard.runtime.launch import launch

RUNNERS = {
    "xdsl-shard": ("with_xdsl_shard.py", RANK_COUNT),
    "JAX": ("with_jax.py", None),
    "DTensor": ("with_dtensor.py", None),
    "mpi4py": ("with_numpy.py", RANK_COUNT),
    "simulator": ("overheads.py", None),
    "memory": ("overheads.py", RANK_COUNT),
}
LARGE_WORKLOADS = [
    "mlp-1024x1024",
    "block-512x768",
    "jacobi-4096x4096",
    "rows_to_columns-4096x4096",
    "softmax-4096x4096",
]


def get_measurements(directory, runner):
    """Return the measurements of `runner` on the workload in `directory`, running it only once."""
    if not directory.exists():
        prepare_workload(directory, WORKLOADS[directory.name])
    if not (report := directory / f"{runner}.json").exists():
        script, rank_count = RUNNERS[runner]
        command = [sys.executable, str(Path(__file__).with_name(script)), str(directory), runner]
        if launch(rank_count, command) if rank_count else subprocess.run(command).returncode:
            sys.exit(f"{runner} failed on {directory.name}")
    return json.loads(report.read_text())


def get_best_milliseconds(directory, runner):
    return 1000 * min(get_measurements(directory, runner).values())


def format_cell(value):
    if not isinstance(value, float):
        return str(value)
    return f"{value:.3g}" if value < 999 else f"{value:.0f}"


def print_row(*values):
    print(f"| {' | '.join(map(format_cell, values))} |", flush=True)


def print_table_header(*headings):
    print()
    print_row(*headings)
    print_row(*["---"] * len(headings))


def compare_frameworks(root, workloads):
    print_table_header(
        "Workload, ms per call", "xdsl-shard", "JAX", "DTensor", "mpi4py + NumPy", "Speed-up"
    )
    ratios = {}
    for workload in workloads:
        shard_time, jax, dtensor, mpi4py_time = (
            get_best_milliseconds(root / workload.name, x) for x in list(RUNNERS)[:4]
        )
        ratios[workload.name] = min(jax, dtensor) / shard_time
        print_row(
            workload.name, shard_time, jax, dtensor, mpi4py_time, f"{ratios[workload.name]:.2f}x"
        )
    print_row("Geometric mean", *[""] * 4, f"**{geometric_mean(ratios.values()):.2f}x**")
    return ratios


def benchmark_models(root):
    print_table_header("Model, ms per call", "xdsl-shard", "Eager PyTorch", "Speed-up")
    for name in ("llama-4x768", "resnet18-4x224x224"):
        eager = 1000 * time_call(prepare_model(root / name))
        shard_time = get_best_milliseconds(root / name, "xdsl-shard")
        print_row(name, shard_time, eager, f"{eager / shard_time:.2f}x")


def benchmark_simulator(root):
    print_table_header("Workload, ms per call", "Simulator", "Two ranks' times, added", "Ratio")
    for workload in SUITES["standard"]:
        simulated, ranks = (
            get_best_milliseconds(root / workload.name, x) for x in ("simulator", "xdsl-shard")
        )
        print_row(
            workload.name, simulated, RANK_COUNT * ranks, f"{simulated / (RANK_COUNT * ranks):.2f}"
        )


def benchmark_memory(root):
    print_table_header(
        "Workload, MiB on a rank", "`peak_bytes`", "Measured", "Ratio", "Later", "After calls"
    )
    for name in LARGE_WORKLOADS:
        measurements = get_measurements(root / name, "memory")
        estimate, first, last = (measurements[key] / 2**20 for key in ("estimate", "first", "last"))
        print_row(name, estimate, first, f"{first / estimate:.2f}", last, measurements["calls"])


def benchmark_latency(root):
    print_table_header("Command", "Seconds", "Compared with", "Seconds", "Ratio")
    shallow, deep, block = root / "llama-3-layers", root / "llama-32-layers", root / "block-32x256"
    prepare_model(shallow), prepare_model(deep), get_measurements(block, "xdsl-shard")
    compile_time, (startup_times, jax) = overheads.time_compile(deep), overheads.time_startup(block)
    for name, shard_time, baseline_name, baseline_time in [
        (
            "`compile --emit mpi`, 32 layers",
            compile_time,
            "`xdsl-opt` alone",
            overheads.time_parse_and_print(deep),
        ),
        ("The same", compile_time, "3 layers", overheads.time_compile(shallow)),
        *(
            (f"`run --backend {x}`, small block", t, "JAX's first result", jax)
            for x, t in startup_times.items()
        ),
    ]:
        print_row(
            name, shard_time, baseline_name, baseline_time, f"{shard_time / baseline_time:.2f}"
        )


PARTS = {
    "models": benchmark_models,
    "simulator": benchmark_simulator,
    "memory": benchmark_memory,
    "latency": benchmark_latency,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"any of {', '.join([*SUITES, *PARTS])} (default: all)"
    )
    parser.add_argument(
        "--only", default="*", metavar="GLOB", help="run only the workloads that match"
    )
    parser.add_argument(
        "--chart", type=Path, metavar="FILE", help="where to write an SVG of the speed-ups"
    )
    warnings.simplefilter("ignore", FutureWarning)  # From PyTorch's exporter.
    options, ratios = parser.parse_args(), {}
    with TemporaryDirectory() as root:
        for part in options.parts or [*SUITES, *PARTS]:
            if part in PARTS:
                PARTS[part](Path(root))
            elif chosen := [x for x in SUITES[part] if fnmatchcase(x.name, options.only)]:
                ratios |= compare_frameworks(Path(root), chosen)
    if options.chart:
        options.chart.write_text(render_chart(ratios))


if __name__ == "__main__":
    main()
