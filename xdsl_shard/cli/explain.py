"""`xdsl-shard explain`."""

import sys
import warnings
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

lazy from rich.console import Console

from xdsl_shard.cli.options import add_program_options, compile_program
from xdsl_shard.cli.progress import show_progress
lazy from xdsl_shard.cost.rates import Rates
lazy from xdsl_shard.errors import ReplicationWarning
lazy from xdsl_shard.support.garbage_collection import pause_gc
lazy from xdsl_shard.support.output_files import require_writable, write_text

if TYPE_CHECKING:
    from xdsl_shard.report import ExplainReport

_ASCII_TRANSLATION = str.maketrans("┌┬┐├┼┤└┴┘─│░━⋮…⋱µ", "+++++++++-|#=:~~u")
"""The fallback for streams that cannot encode box-drawing characters."""


def add_arguments(parser: ArgumentParser) -> None:
    add_program_options(parser)
    parser.add_argument("--spmd", action="store_true", help="the program is already per-device")
    parser.add_argument(
        "--rates", metavar="FILE", help="the machine's rates in TOML, for the time estimate"
    )
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print the full report as JSON")
    formats.add_argument("--html", metavar="FILE", help="write a self-contained web page")


def main(args: Namespace) -> int:
    require_writable(args.html)
    rates = None if args.rates is None else Rates.load(args.rates)
    # Suppress `ReplicationWarning`, because the report lists the replicated ops.
    with (
        pause_gc(),
        show_progress("compiling"),
        warnings.catch_warnings(action="ignore", category=ReplicationWarning),
    ):
        report = compile_program(args).explain(rates=rates)
    if args.html is not None:
        write_text(args.html, report.to_html())
    elif args.json:
        print(report.to_json())
    else:
        _print_report(report)
    return 0


def _print_report(report: ExplainReport) -> None:
    console = Console()
    if sys.stdout.isatty():
        text = report.to_text(
            console.width, colour=bool(console.color_system) and not console.no_color
        )
    else:
        text = report.to_text()
    try:
        print(text)
    except UnicodeEncodeError:
        print(text.translate(_ASCII_TRANSLATION).encode("ascii", "backslashreplace").decode())
