"""
Runs many random programs, and prints the count and the smallest cases of each kind of failure.

    python tests/pytest/random_programs/campaign.py --programs 20000 --seed 0 --jobs 2
    python tests/pytest/random_programs/campaign.py --programs 500 --seed 0 --mpi
    python tests/pytest/random_programs/campaign.py --show 1234

`--steps 2` gives shorter programs, which run sooner. Pass the same `--steps` to `--show`.
Programs run in batches in subprocesses, so a crash or a hang is reported as a failure.
"""

import argparse
import gc
import re
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from math import prod
from pathlib import Path
from random import Random

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from random_programs.checks import StageFailure, check_passes, check_program
from random_programs.generator import MAX_STEPS, ProgramGenerator
from random_programs.shrinking import shrink_case
from random_programs.thresholds import use_low_thresholds
from ranks import build_launcher_command


def generate_case(seed, max_steps=MAX_STEPS):
    return ProgramGenerator(Random(seed), max_steps).generate_case()


def check_case(case, seed, reparse=True):
    """
    Check each pass, and with `reparse` the IR round trip. Every fourth seed also runs natively.
    """
    check_passes(case, reparse)
    if seed % 4 == 0:
        check_native_execution(case, seed)


def check_native_execution(case, seed, comm=None):
    with use_low_thresholds() if seed % 3 == 0 else nullcontext():
        check_program(case, comm)


def run_batch(seeds, max_steps, comm=None):
    """Check each of `seeds`, and print a line with the seed and its failure, if any."""
    gc.freeze()
    gc.set_threshold(50_000)
    for seed in seeds:
        case, failures = generate_case(seed, max_steps), [""]
        try:
            check_case(case, seed) if comm is None else check_native_execution(case, seed, comm)
        except StageFailure as failure:
            if comm is not None and failure.stage == "run":
                raise  # The other ranks may be waiting.
            failures = [str(failure)]
        failures = failures if comm is None else comm.allgather(failures[0])
        if comm is None or comm.rank == 0:
            print("seed", seed, max(failures), flush=True)


def run_seeds(seeds, rank_count=None, max_steps=MAX_STEPS):
    """Run `seeds` in subprocesses. Return each seed's failure message, or "" if it passes."""
    messages = {}
    while remaining := [seed for seed in seeds if seed not in messages]:
        arguments = [
            __file__,
            *["--mpi"] * bool(rank_count),
            f"--steps={max_steps}",
            "--batch",
            *map(str, remaining),
        ]
        command = (
            build_launcher_command(rank_count, *arguments)
            if rank_count
            else [sys.executable, *arguments]
        )
        try:
            job = subprocess.run(command, capture_output=True, timeout=120 + 5 * len(remaining))
            output, cause = job.stdout, job.stderr.decode().strip().rpartition("\n")[2]
        except subprocess.TimeoutExpired as expired:
            output, cause = expired.stdout or b"", "timed out"
        lines = re.findall(r"^seed (\d+) (.*)$", output.decode(), re.MULTILINE)
        messages |= {int(seed): failure for seed, failure in lines}
        if len(lines) < len(remaining):
            messages[remaining[len(lines)]] = f"crash: {cause}"
    return messages


def batch_seeds(seeds, mpi, batch_size=250):
    """Yield (seeds, rank count) batches. With `mpi`, all grids in a batch have the same size."""
    seeds_by_rank_count = defaultdict(list)
    for seed in seeds:
        seeds_by_rank_count[prod(ProgramGenerator(Random(seed)).grid) if mpi else None].append(seed)
    for rank_count, group in seeds_by_rank_count.items():
        yield from (
            (group[start : start + batch_size], rank_count)
            for start in range(0, len(group), batch_size)
        )


def print_shrunk_case(seed, max_steps):
    def check_all(case):
        check_passes(case, reparse=True)
        check_native_execution(case, seed)

    case = generate_case(seed, max_steps)
    try:
        check_all(case)
        print(case.text, "This case passes on the simulator.", sep="\n")
    except StageFailure:
        case = shrink_case(case, check_all)
        print(case.text, f"Grid {case.grid}, {case.traversal}, {case.plan}", sep="\n")
        check_all(case)


def run_campaign(options):
    start_time, failures, program_count = time.monotonic(), defaultdict(list), 0

    def run(batch):
        return (
            run_seeds(*batch, options.steps)
            if time.monotonic() - start_time < options.seconds
            else {}
        )

    seeds = range(options.seed, options.seed + options.programs)
    with ThreadPoolExecutor(options.jobs) as pool:
        for messages in filter(None, pool.map(run, batch_seeds(seeds, options.mpi))):
            program_count += len(messages)
            for seed in filter(messages.get, messages):
                print(f"seed {seed}: {messages[seed]}")
                failures[re.sub(r"\d+", "N", messages[seed])].append(seed)
            print(
                f"{program_count} programs, {sum(map(len, failures.values()))} failed", flush=True
            )
    for pattern, failed_seeds in sorted(failures.items()):
        failed_seeds.sort(key=lambda seed: len(generate_case(seed, options.steps).text))
        print(
            f"{len(failed_seeds)} of {pattern}\n  smallest first: {' '.join(map(str, failed_seeds[:5]))}"
        )
    return bool(failures)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="seed of the first program")
    parser.add_argument(
        "--steps",
        type=int,
        default=MAX_STEPS,
        help="maximum number of op families applied in sequence",
    )
    parser.add_argument("--mpi", action="store_true", help="run on real ranks")
    parser.add_argument("--jobs", type=int, default=1, help="number of concurrent batches")
    parser.add_argument(
        "--seconds", type=float, default=1e9, help="time limit for starting new batches"
    )
    parser.add_argument("--show", type=int, metavar="SEED", help="shrink and print one case")
    parser.add_argument("--batch", type=int, nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.show is not None:
        return print_shrunk_case(options.show, options.steps)
    if not options.batch:
        return run_campaign(options)
    if not options.mpi:
        return run_batch(options.batch, options.steps)
    from mpi4py import MPI

    return run_batch(options.batch, options.steps, MPI.COMM_WORLD)


if __name__ == "__main__":
    sys.exit(main())
