"""The options that several commands share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

lazy from xdsl_shard.api.array_files import ArrayFiles
lazy from xdsl_shard.api.compilation import compile
lazy from xdsl_shard.api.memory_check import require_memory
lazy from xdsl_shard.checking.random_inputs import generate_random_inputs
lazy from xdsl_shard.runtime.simulator import check_device_limit

if TYPE_CHECKING:
    from mpi4py import MPI

    from xdsl_shard.api.program import Program


def add_source_options(parser: ArgumentParser) -> None:
    """Add PROGRAM, `--plan` and `--entry` to `parser`."""
    parser.add_argument(
        "program", metavar="PROGRAM", help="a file of MLIR text, or - for standard input"
    )
    parser.add_argument("--plan", metavar="FILE", help="the grid and shardings, in TOML")
    parser.add_argument(
        "--entry", metavar="NAME", help="the function (default: @main, or the only public one)"
    )


def add_program_options(parser: ArgumentParser) -> None:
    """Add the options that `compile_program` reads to `parser`."""
    add_source_options(parser)
    parser.add_argument("--grid", metavar="2x3", help="the grid sizes that are ? in the IR")
    parser.add_argument(
        "--strict", action="store_true", help="reject an op that has no sharding rule"
    )
    parser.add_argument(
        "--disable",
        metavar="NAME,...",
        action="extend",
        type=lambda names: names.split(","),
        default=[],
        help="optimizations to skip",
    )


def add_run_options(parser: ArgumentParser) -> None:
    """Add `--inputs`, `--seed` and `--backend` to `parser`."""
    parser.add_argument(
        "--inputs",
        metavar="FILE",
        action="extend",
        nargs="+",
        default=[],
        help=".npz, .npy or .safetensors files, or a checkpoint's directory or index; "
        "arrays are keyed by name or argN (default: random values)",
    )
    parser.add_argument("--seed", type=int, default=0, help="for random inputs (default: 0)")
    parser.add_argument(
        "--backend",
        choices=("sim", "mpi"),
        help="simulate every device in this process (the default), or use one MPI rank for each",
    )


def compile_program(args: Namespace, comm: MPI.Comm | None = None) -> Program:
    return compile(
        args.program,
        args.plan,
        comm,
        entry=args.entry,
        grid=args.grid,
        spmd=getattr(args, "spmd", False),
        strict=args.strict,
        disable=args.disable,
    )


def open_inputs(args: Namespace, program: Program) -> Sequence[object]:
    """
    Return lazily loaded arguments from `--inputs` or `--seed`, after checking the memory limit.
    """
    if program.comm is None:
        check_device_limit(program.grid)
    if args.inputs:
        device_count = program.grid.size if program.options.spmd else None
        arrays = ArrayFiles(*args.inputs).select(program.argument_names, "arg", device_count)
    else:
        arrays = generate_random_inputs(program, args.seed)
    require_memory(program, *arrays)
    return arrays
