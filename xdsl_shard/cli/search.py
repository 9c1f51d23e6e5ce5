"""`xdsl-shard search`."""

import re
import sys
from argparse import ArgumentParser, Namespace
from decimal import Decimal
from typing import TYPE_CHECKING

from xdsl_shard.cli.options import add_source_options
from xdsl_shard.cli.progress import show_progress
lazy from xdsl_shard.api.grids import parse_named_grid
lazy from xdsl_shard.autoshard.api import search
lazy from xdsl_shard.cost.rates import Rates
lazy from xdsl_shard.errors import InputError, RunError
lazy from xdsl_shard.report.units import format_bytes, format_seconds
lazy from xdsl_shard.support.output_files import require_writable, write_text
lazy from xdsl_shard.support.piped_files import STANDARD_STREAM

if TYPE_CHECKING:
    from xdsl_shard.autoshard.api import SearchResult

_BYTE_SIZE_PATTERN = re.compile(r"([0-9]{1,30}(?:\.[0-9]+)?(?:e[0-9]{1,2})?) ?(?:([kmgt])(i?))?b?")


def add_arguments(parser: ArgumentParser) -> None:
    add_source_options(parser)
    parser.add_argument("--grid", metavar="dp=2,tp=2", help="the axes (default: those of --plan)")
    parser.add_argument(
        "--memory-limit", metavar="BYTES", help="for each device, such as 500000, 2GB or 1.5GiB"
    )
    parser.add_argument(
        "--time-limit", metavar="SECONDS", type=float, help="stop the search after this time"
    )
    parser.add_argument("--rates", metavar="FILE", help="the machine's rates; see `calibrate`")
    parser.add_argument(
        "-o", "--output", metavar="PLAN", help="a file for the plan (default: standard output)"
    )


def main(args: Namespace) -> int:
    if args.grid is None and args.plan is None:
        raise InputError("search: --grid or --plan is required, such as --grid dp=2,tp=2")
    grid = None if args.grid is None else parse_named_grid(args.grid)
    limit = None if args.memory_limit is None else _parse_bytes(args.memory_limit)
    rates = None if args.rates is None else Rates.load(args.rates)
    require_writable(args.output)
    with show_progress("searching"):
        result = search(
            args.program,
            grid,
            limit,
            plan=args.plan,
            rates=rates,
            time_limit=args.time_limit,
            entry=args.entry,
        )
    if result.fits:
        write_text(args.output, result.to_toml())
    summary_stream = sys.stderr if args.output in (None, STANDARD_STREAM) else sys.stdout
    print(_format_summary(result, limit), file=summary_stream, flush=True)
    if not result.fits:
        required_bytes = max(result.cost.peak_bytes)
        raise RunError(
            f"{args.program}: no plan was found that fits in {limit} bytes; "
            f"the minimum-memory plan requires {required_bytes} ({format_bytes(required_bytes)})"
        )
    return 0


def _parse_bytes(text: str) -> int:
    if (match := _BYTE_SIZE_PATTERN.fullmatch(text.lower())) is None:
        raise InputError(f"memory limit {text!r}: expected bytes, such as 500000, 2GB or 1.5GiB")
    number, prefix, is_binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if is_binary else 1000) ** power)


def _format_summary(result: SearchResult, limit: int | None) -> str:
    costs = {
        "found" if result.fits else "min. memory": result.cost,
        "data parallel": result.data_parallel,
        "no sharding": result.unsharded,
    }
    format_row = "{:13}  {:>9}  {:>11}  {:>10}  {:>11}{}".format
    lines = [format_row("per device", "est. time", "peak memory", "received", "collectives", "")]
    for name, cost in costs.items():
        peak, received = max(cost.peak_bytes), max(cost.bytes_received)
        cells = format_seconds(cost.seconds), format_bytes(peak), format_bytes(received)
        note = "  over the limit" if limit is not None and peak > limit else ""
        lines.append(format_row(name, *cells, len(cost.collectives), note))
    lines += [f"assumed: {assumption}" for assumption in result.cost.assumptions]
    if result.timed_out:
        lines.append("The time limit ended the search; this is the best plan so far.")
    return "\n".join(lines)
