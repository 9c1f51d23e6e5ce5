"""`xdsl-shard calibrate`."""

from argparse import ArgumentParser, Namespace
from math import prod
from typing import TYPE_CHECKING

from xdsl_shard.cli.progress import show_progress
lazy from xdsl_shard.api.grids import parse_named_grid
lazy from xdsl_shard.autoshard.calibration import calibrate
lazy from xdsl_shard.cli.backends import run_on_ranks
lazy from xdsl_shard.support.output_files import require_writable, write_text

if TYPE_CHECKING:
    from mpi4py import MPI


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--grid",
        metavar="dp=2,tp=2",
        help="the axes to measure, with one MPI rank for each device "
        "(default: one axis, of two ranks or of all that a launcher started)",
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="a file for the rates (default: standard output)"
    )


def main(args: Namespace) -> int:
    return run_on_ranks(
        args, _run_calibration, lambda args: prod((_parse_grid_option(args) or {"": 2}).values())
    )


def _parse_grid_option(args: Namespace) -> dict[str, int] | None:
    return None if args.grid is None else parse_named_grid(args.grid)


def _run_calibration(args: Namespace, comm: MPI.Comm) -> int:
    require_writable(args.output if comm.rank == 0 else None)
    with show_progress("measuring", comm.rank == 0):
        rates = calibrate(comm, _parse_grid_option(args))
    if comm.rank == 0:
        write_text(args.output, rates.to_toml())
    return 0
