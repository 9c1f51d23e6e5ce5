"""`xdsl-shard check`."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from xdsl_shard.cli import options
from xdsl_shard.cli.progress import show_progress
lazy from xdsl_shard.api.array_files import ArrayFiles
lazy from xdsl_shard.checking.differential import check
lazy from xdsl_shard.cli.backends import run_on_backend

if TYPE_CHECKING:
    from mpi4py import MPI


def add_arguments(parser: ArgumentParser) -> None:
    options.add_program_options(parser)
    options.add_run_options(parser)
    parser.add_argument(
        "--expect",
        metavar="FILE",
        help="an .npz, .npy or .safetensors file with result0, result1...",
    )


def main(args: Namespace) -> int:
    return run_on_backend(args, _run_check)


def _run_check(args: Namespace, comm: MPI.Comm | None) -> int:
    is_root = comm is None or comm.rank == 0
    files = None if args.expect is None else ArrayFiles(args.expect)
    with show_progress("compiling", is_root):
        program = options.compile_program(args, comm)
    names = [f"result{index}" for index in range(len(program.result_layouts))]
    expect = None if files is None else files.select(names, "result")
    with show_progress("checking", is_root):
        report = check(program, *options.open_inputs(args, program), expect=expect)
    if is_root:
        print(report, flush=True)
    if comm is not None:
        comm.Barrier()  # Wait for the report: a launcher may kill the job once any rank fails.
    return 0 if report else 1
