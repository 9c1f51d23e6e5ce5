"""`xdsl-shard compile`."""

from argparse import ArgumentParser, Namespace

from xdsl_shard.cli.options import add_program_options
from xdsl_shard.cli.progress import show_progress
lazy from xdsl_shard.api.grids import parse_grid, require_same_grid, set_grid_shape
lazy from xdsl_shard.api.options import CompileOptions
lazy from xdsl_shard.api.pipeline import Pipeline
lazy from xdsl_shard.dialects.functions import entry_function
lazy from xdsl_shard.frontends.mlir import read_module
lazy from xdsl_shard.layout.plan import Plan
lazy from xdsl_shard.support.garbage_collection import pause_gc
lazy from xdsl_shard.support.output_files import require_writable, write_text


def add_arguments(parser: ArgumentParser) -> None:
    add_program_options(parser)
    parser.add_argument(
        "--emit",
        choices=("annotated", "partitioned", "optimized", "mpi"),
        required=True,
        help="the last stage to run",
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="(default: standard output)")


def main(args: Namespace) -> int:
    require_writable(args.output)
    plan = None if args.plan is None else Plan.load(args.plan)
    with pause_gc(), show_progress("compiling"):
        module = read_module(args.program)
        if args.entry is not None:
            entry_function(module, args.entry)
        if args.grid is not None and plan is not None:
            require_same_grid(plan, parse_grid(args.grid))
        elif args.grid is not None:
            set_grid_shape(module, parse_grid(args.grid))
        options = CompileOptions.from_keywords(
            entry=args.entry, strict=args.strict, disable=args.disable
        )
        Pipeline(module, plan, options).lower_to(args.emit)
        text = f"{module!s}\n"
    write_text(args.output, text)
    return 0
