"""Running a command in this process, or on one MPI rank for each device."""

import sys
import warnings
from argparse import Namespace
from collections.abc import Callable
from math import prod

lazy from mpi4py import MPI

from xdsl_shard.cli import REPLACED_PATHS_OPTION
from xdsl_shard.cli.files import encode_paths, prepare_files
from xdsl_shard.errors import EXPECTED_ERRORS, InputError, ReplicationWarning
from xdsl_shard.runtime.launcher_detection import count_launched_ranks
lazy from xdsl_shard.api.grids import parse_grid, resolve_grid
lazy from xdsl_shard.dialects.functions import entry_function
lazy from xdsl_shard.frontends.mlir import read_module
lazy from xdsl_shard.layout.plan import Plan
lazy from xdsl_shard.runtime.job import abort, abort_on_uncaught_error, agree
lazy from xdsl_shard.runtime.launch import launch, under_launcher


def run_on_backend(args: Namespace, command: Callable[[Namespace, MPI.Comm | None], int]) -> int:
    """
    Call `command` on every rank for `--backend mpi`, and otherwise once, with no communicator.
    """
    if args.backend is None and count_launched_ranks() > 1:
        raise InputError(
            f"{args.command}: a launcher started several ranks; pass --backend mpi to run one "
            "device on each, or --backend sim to simulate the whole grid on each"
        )
    if args.backend != "mpi":
        prepare_files(args)
        return command(args, None)
    return run_on_ranks(args, command, _get_device_count)


def run_on_ranks(
    args: Namespace,
    command: Callable[[Namespace, MPI.Comm], int],
    get_rank_count: Callable[[Namespace], int],
) -> int:
    """
    Call `command` on every rank. Outside a launcher, first launch `get_rank_count(args)` ranks.
    """
    if not under_launcher():
        prepare_files(args)
        paths = f"{REPLACED_PATHS_OPTION}={encode_paths(args.replaced_paths)}"
        argv = [args.command, paths, *args.argv[1:]]
        return launch(get_rank_count(args), [sys.executable, "-P", "-m", "xdsl_shard", *argv])
    if MPI.COMM_WORLD.size == 1 and count_launched_ranks() > 1:
        raise InputError(
            "a launcher started several ranks, but MPI_COMM_WORLD has size 1; use the mpiexec of "
            f"the {MPI.get_vendor()[0]} that mpi4py loads, or srun --mpi=pmi2 or --mpi=pmix"
        )
    abort_on_uncaught_error(comm := MPI.COMM_WORLD)
    if comm.rank:
        warnings.simplefilter("ignore", ReplicationWarning)
    try:
        agree(comm, "commands", _format_shared_options(args))
        prepare_files(args, comm)
        return command(args, comm)
    except (*EXPECTED_ERRORS, KeyboardInterrupt, OSError) as error:
        if isinstance(error, BrokenPipeError):  # Results are printed after the last collective.
            raise
        abort(comm, error)


def _format_shared_options(args: Namespace) -> str:
    """
    Format the options that determine the collectives, and so must be equal on all ranks.

    Paths are omitted, because they may differ between hosts.
    """
    flags = (f"--{x}" for x in ("inputs", "output", "expect", "quiet") if vars(args).get(x))
    seed = [f"--seed={args.seed}"] if "seed" in args else []
    return " ".join([args.command, *flags, *seed])


def _get_device_count(args: Namespace) -> int:
    """Return the grid size from `--plan`, `--grid` or else the program, without compiling it."""
    if args.plan is not None:
        return Plan.load(args.plan).device_grid.size
    if args.grid is not None:
        return prod(parse_grid(args.grid))
    module = read_module(args.program)
    return resolve_grid(
        module, entry_function(module, args.entry), spmd=vars(args).get("spmd", False)
    ).size
