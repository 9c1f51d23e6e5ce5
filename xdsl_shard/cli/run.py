"""`xdsl-shard run`."""

import sys
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

lazy import numpy as np

from xdsl_shard.cli import options
from xdsl_shard.cli.progress import show_progress
lazy from xdsl_shard.api.array_files import require_array_count, write_arrays
lazy from xdsl_shard.cli.backends import run_on_backend
lazy from xdsl_shard.errors import InputError
lazy from xdsl_shard.support.output_files import require_writable
lazy from xdsl_shard.support.piped_files import STANDARD_STREAM

if TYPE_CHECKING:
    from mpi4py import MPI

    from xdsl_shard.api.sharded_array import ShardedArray
    from xdsl_shard.cost.estimate import Cost

_MAX_RESULT_LINES = 12


def add_arguments(parser: ArgumentParser) -> None:
    options.add_program_options(parser)
    options.add_run_options(parser)
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="an .npz, .npy or .safetensors file for the results"
    )
    parser.add_argument(
        "--spmd",
        action="store_true",
        help="the program is per-device: arrays have a leading axis over the devices, "
        "or keys such as arg0.3",
    )
    parser.add_argument("-q", "--quiet", action="store_true", help="print no summary")


def main(args: Namespace) -> int:
    return run_on_backend(args, _run_program)


def _run_program(args: Namespace, comm: MPI.Comm | None) -> int:
    is_root = comm is None or comm.rank == 0
    require_writable(args.output if is_root else None)
    with show_progress("compiling", is_root):
        program = options.compile_program(args, comm)
    if args.output is not None:
        require_array_count(args.output, len(program.result_layouts))
    with show_progress("reading the inputs", is_root):
        arguments = program.distribute(*options.open_inputs(args, program))
    with show_progress("running", is_root):
        results = program(*arguments)
    summary = []
    if not args.quiet:
        summary = list(_describe_results(results, comm))
        with suppress(InputError):  # The cost of some runnable programs cannot be estimated.
            cost = program.cost(*arguments)
            received = program.bytes_received if comm is None else cost.bytes_received
            summary.append(_format_communication(cost, received, comm is None))
    if args.output is not None:
        with show_progress(f"writing {args.output}", is_root):
            arrays = {key: array for key, array in _gather_results(results) if is_root}
            if is_root:
                write_arrays(args.output, arrays)
    if is_root and summary:
        print("\n".join(summary), file=sys.stderr if args.output == STANDARD_STREAM else sys.stdout)
    return 0


def _gather_results(results: Sequence[ShardedArray]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the output key and array of each result, or of each shard if their shapes differ."""
    for index, result in enumerate(results):
        if result.layout is not None:
            yield f"result{index}", result.gather()
            continue
        shards = result.all_shards()
        if len({shard.shape for shard in shards.values()}) == 1:
            yield f"result{index}", np.stack(list(shards.values()))
        else:
            yield from ((f"result{index}.{device}", shard) for device, shard in shards.items())


def _describe_results(results: Sequence[ShardedArray], comm: MPI.Comm | None) -> Iterator[str]:
    """Yield a summary line for each result, without gathering its elements."""
    for index, result in enumerate(results[:_MAX_RESULT_LINES]):
        shard_summaries = [
            (shard.shape, _compute_extrema(shard)) for shard in result.cores().values()
        ]
        shard_summaries = shard_summaries if comm is None else comm.allgather(shard_summaries[0])
        if (layout := result.layout) is None:
            shapes = " or ".join(dict.fromkeys(str(list(shape)) for shape, _ in shard_summaries))
            description = f"{shapes} on each device"
        else:
            description = (
                f"{list(layout.shape)}, {f'split {layout}' if layout.axes else 'not split'}"
            )
        extrema = [value for _, values in shard_summaries for value in values]
        yield f"result{index}: {result.dtype}{description}{_format_range(extrema)}"
    if len(results) > _MAX_RESULT_LINES:
        yield f"and {len(results) - _MAX_RESULT_LINES} more results"


def _compute_extrema(shard: np.ndarray) -> list[float]:
    """Return the minimum and maximum of `shard`, or `[]` if it is empty or complex."""
    if not shard.size or shard.dtype.kind == "c":
        return []
    with np.errstate(invalid="ignore"):
        return [np.asarray(extremum).item() for extremum in (shard.min(), shard.max())]


def _format_range(values: Sequence[float]) -> str:
    if any(value != value for value in values):
        return ", with NaN"
    if not values:
        return ""
    low, high = (f"{x:.6g}" if isinstance(x, float) else x for x in (min(values), max(values)))
    return f", {low}" if low == high else f", from {low} to {high}"


def _format_communication(cost: Cost, received: Sequence[int], is_measured: bool) -> str:
    counts = Counter(collective.op.removeprefix("shard.") for collective in cost.collectives)
    fallback = "no collectives" if cost.exact else "no shard collectives"  # It may have `mpi` ops.
    ops = ", ".join(f"{count} {op}" for op, count in counts.items()) or fallback
    line = f"{len(received)} device{'s' * (len(received) > 1)}: {ops}"
    if not counts:
        return line
    low, high = min(received), max(received)
    amount = f"{high:,}" if low == high else f"{low:,} to {high:,}"
    return f"{line}; each received {'' if is_measured or cost.exact else 'about '}{amount} bytes"
