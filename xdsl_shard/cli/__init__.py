"""
The `xdsl-shard` command.

Each subcommand is a module in this package, with `add_arguments(parser)` and `main(args) -> int`.
The modules import the compiler lazily, so that `--help` is fast.
"""

import argparse
import atexit
import gc
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
lazy from importlib.metadata import version

lazy from xdsl_shard.cli.files import decode_paths, list_closed_paths, prepare_files
lazy from xdsl_shard.errors import (
    EXPECTED_ERRORS,
    ReplicationWarning,
    format_error_message,
    get_exit_status,
)

REPLACED_PATHS_OPTION = "--_replaced-paths"
"""The hidden option that passes a command's spooled inputs to the ranks that it launches."""

COMMANDS = {
    "run": "Run a program on simulated devices or on MPI ranks.",
    "compile": "Print a program's IR after a stage of compilation.",
    "check": "Compare the sharded program with the unsharded one, and find the first mismatch.",
    "explain": "Show layouts, collectives, memory and time, without running anything.",
    "search": "Find a plan for a grid.",
    "calibrate": "Measure this machine's rates, for estimates of time.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """
    Run the command line `argv`, and return the exit status.

    The status is 0 for success, 1 if a check or the program fails, and 2 for invalid input.
    """
    if argv is None:
        # Most objects live until the process exits, so frequent garbage collection wastes time.
        gc.set_threshold(2_000_000)
        atexit.register(gc.freeze)
    try:
        try:
            return _run_command(_parse_arguments(list(sys.argv[1:] if argv is None else argv)))
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Redirect stdout, because Python flushes it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        print(f"error: {error.filename or 'output'}: {error.strerror or error}", file=sys.stderr)
        return 1


def _parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="xdsl-shard",
        description="Partition a tensor program over a grid of devices, and run it.",
        epilog="Exit status: 0 for success, 1 if a check or the program fails, 2 for bad input.",
    )
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:
            import_module(f"{__name__}.{name}").add_arguments(command)
            command.add_argument(
                REPLACED_PATHS_OPTION, dest="replaced_paths", help=argparse.SUPPRESS
            )
    args = parser.parse_args(argv, argparse.Namespace(argv=argv))
    if args.version:
        print(f"xdsl-shard {version('xdsl-shard')}")
        parser.exit()
    if args.command is None:
        parser.error(f"choose a command: {', '.join(COMMANDS)}")
    return args


def _run_command(args: argparse.Namespace) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("default", ReplicationWarning)
        warnings.showwarning = lambda message, *_, **__: _print_diagnostic("warning", message)
        try:
            args.replaced_paths = decode_paths(args.replaced_paths)
            args.closed_paths = list_closed_paths(args)
            # Commands that can run on MPI call `prepare_files` in `cli.ranks`.
            if "backend" not in args and args.command != "calibrate":
                prepare_files(args)
            return import_module(f"{__name__}.{args.command}").main(args)
        except EXPECTED_ERRORS as error:
            _print_diagnostic("error", format_error_message(error))
            return get_exit_status(error)


def _print_diagnostic(severity: str, message: object) -> None:
    print(f"{severity}: {message}", file=sys.stderr)
