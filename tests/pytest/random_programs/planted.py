"""
Mutation test: injects faults into each stage, and checks that the random programs detect them.

    python tests/pytest/random_programs/planted.py

Each fault is one source edit to one function, applied in memory in a separate process.
"""

import importlib
import inspect
import sys
import textwrap
from multiprocessing import get_context
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from random_programs.campaign import check_case, generate_case
from random_programs.checks import StageFailure, check_passes

MAX_PROGRAMS = 3000

FAULTS = {
    "the last of equal maxima wins": (
        "transforms.normalize.arg_reductions:ArgReduction.build_decomposition",
        "if pattern.is_strict else",
        "if not pattern.is_strict else",
    ),
    "a second annotation on a value is ignored": (
        "transforms.propagation.graph:_ShardingGraphBuilder.add_annotation",
        "if graph.fixed_layouts.get(value) == layout:",
        "if value in graph.fixed_layouts:",
    ),
    "a reduction with two combiners is split": (
        "rules.combiners:_match_combiner_chain",
        " or combiner not in (None, op_combiner)",
        "",
    ),
    "combined all-reduces all read the first's result": (
        "transforms.optimize.combine_all_reduces:_combine_all_reduces",
        "offset += size",
        "pass",
    ),
    "an unsigned maximum is signed": (
        "rules.combiners:_flip_sign_bit",
        "-(2 ** (_get_bit_width(element) - 1))",
        "0",
    ),
    "an initial value counts on every device": (
        "transforms.partition.partial_reductions:emit_first_device_mask",
        '"eq"',
        '"sge"',
    ),
    "a strided insertion rounds down": (
        "rules.slices:_emit_local_insert",
        "(start - offset + stride - 1)",
        "(start - offset)",
    ),
    "a halo beyond the edge stands in for padding": (
        "transforms.partition.resharding:emit_reshard",
        "is_padding_valid=requirement.fill is None",
        "is_padding_valid=True",
    ),
    "an exchange sends what halos already hold": (
        "layout.exchange:Exchange.get_sent_boxes",
        "if self.source.has_halo:",
        "if False:",
    ),
    "a kernel extends unsigned integers by their sign": (
        "codegen.operations:_emit_integer_cast",
        '"sext" if signed else "zext"',
        '"sext"',
    ),
}


def get_target_function(name):
    module, _, path = FAULTS[name][0].partition(":")
    target = importlib.import_module(f"xdsl_shard.{module}")
    for attribute in path.split("."):
        target = getattr(target, attribute)
    return inspect.unwrap(target)


def compile_faulty_code(name):
    function, (_, original, mutated) = get_target_function(name), FAULTS[name]
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(original) == 1, (
        f"'{name}': {original!r} must occur once in {function.__qualname__}"
    )
    namespace = dict(function.__globals__)
    exec(source.replace(original, mutated), namespace)
    return inspect.unwrap(namespace[function.__name__]).__code__


def find_first_failure(names, seeds):
    """Inject the faults in `names`. Return the first failing seed and its message, or None."""
    for name in names:
        get_target_function(name).__code__ = compile_faulty_code(name)
    for seed in seeds:
        try:
            check_case(generate_case(seed), seed)
        except StageFailure as failure:
            return seed, str(failure)
    return None


def main():
    """Inject all faults until a program fails, then try each fault alone on that program."""
    check_passes(generate_case(0))  # Import the passes before forking.
    undetected, start = list(FAULTS), 0
    with get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        while undetected and (
            failure := pool.apply(find_first_failure, (undetected, range(start, MAX_PROGRAMS)))
        ):
            seed, start = failure[0], failure[0] + 1
            if pool.apply(find_first_failure, ([], [seed])):
                sys.exit(f"program {seed} fails with no fault injected")
            for name in list(undetected):
                if single_failure := pool.apply(find_first_failure, ([name], [seed])):
                    print(f"caught by program {seed}: {name} ({single_failure[1]})", flush=True)
                    undetected.remove(name)
    print(f"caught {len(FAULTS) - len(undetected)} of {len(FAULTS)}", *undetected, sep="\nmissed: ")
    return bool(undetected)


if __name__ == "__main__":
    sys.exit(main())
