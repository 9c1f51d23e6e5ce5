"""Each rewrite is checked by running the program before and after it."""

import numpy as np
import pytest
from shard_programs import simulate_main
from xdsl.transforms.canonicalize import CanonicalizePass
from xdsl.transforms.common_subexpression_elimination import CommonSubexpressionEliminationPass

from xdsl_shard.frontends.mlir import make_context, parse_module
from xdsl_shard.transforms.simplify import ShardSimplifyPass

T = "tensor<4x4xi32>"
SLICED = "tensor<2x4xi32>"
GATHERED = "tensor<8x4xi32>"
DYNAMIC = "tensor<?x4xi32>"
SIMPLIFY_PASSES = [ShardSimplifyPass()]
ALL_PASSES = [CanonicalizePass(), CommonSubexpressionEliminationPass(), *SIMPLIFY_PASSES]


def simplify_and_list_ops(lines, result_type=T, passes=SIMPLIFY_PASSES, argument=T):
    """
    Apply `passes` and return the names of the remaining `shard` ops.

    Assert that the results are unchanged and that the total bytes received do not increase.
    """
    body = "\n".join(lines)
    module = parse_module(f"""shard.grid @g(shape = 2x2x1)
      func.func @main(%x: {argument}, %z: {argument}) -> {result_type} {{
        {body}
        return %y : {result_type}
      }}""")
    rng = np.random.default_rng(0)
    row_counts = [4] * 4 if argument == T else [3, 3, 1, 1]
    arguments = [list(rng.integers(-9, 9, (2, n, 4), np.int32)) for n in row_counts]
    expected, bytes_before = simulate_main(module, (2, 2, 1), arguments)
    for module_pass in passes:
        module_pass.apply(make_context(), module)
    module.verify()
    results, bytes_after = simulate_main(module, (2, 2, 1), arguments)
    np.testing.assert_equal(results, expected)
    assert sum(bytes_after) <= sum(bytes_before)
    names = [op.name.removeprefix("shard.") for op in module.walk() if op.dialect_name() == "shard"]
    return [name for name in names if name not in ("grid", "process_linear_index")]


def build_collective(result, name, operand, options="", axes=(0,), types=(T, T)):
    signature = f"({types[0]}) -> {types[1]}" if "[" in options else " -> ".join(types)
    return f"%{result} = shard.{name} %{operand} on @g grid_axes = {list(axes)} {options} : {signature}"


def build_two_all_reduces(kind="sum", axes=(0,)):
    option = f"reduction = {kind}"
    return [
        build_collective("a", "all_reduce", "x", option),
        build_collective("b", "all_reduce", "z", option, axes),
    ]


COMBINERS = {"sum": "addi", "product": "muli", "max": "maxsi", "min": "minsi"}
COMBINERS |= {"bitwise_and": "andi", "bitwise_or": "ori", "bitwise_xor": "xori"}


@pytest.mark.parametrize("kind", [*COMBINERS, "average"])
def test_all_reduces_merge_only_across_matching_combiner(kind):
    for combiner in [*COMBINERS.values(), "maxui"]:
        remaining = simplify_and_list_ops(
            [*build_two_all_reduces(kind), f"%y = arith.{combiner} %a, %b : {T}"]
        )
        assert len(remaining) == (1 if COMBINERS.get(kind) == combiner else 2)


def test_all_reduces_over_different_axes_are_not_merged():
    assert (
        len(
            simplify_and_list_ops(
                [*build_two_all_reduces(axes=[1]), f"%y = arith.addi %a, %b : {T}"]
            )
        )
        == 2
    )


@pytest.mark.parametrize("second, remaining", [("%q", 1), ("%p", 2), ("%out", 2)])
def test_all_reduces_merge_across_linalg(second, remaining):
    identity_map = "affine_map<(i, j) -> (i, j)>"
    generic = f"""%y = linalg.generic {{indexing_maps = [{identity_map}, {identity_map}, {identity_map}], iterator_types = ["parallel", "parallel"]}}
        ins(%a, %b : {T}, {T}) outs(%x : {T}) {{
      ^bb0(%p: i32, %q: i32, %out: i32):
        %r = arith.addi %p, {second} : i32
        linalg.yield %r : i32
      }} -> {T}"""
    assert len(simplify_and_list_ops([*build_two_all_reduces(), generic])) == remaining


def test_chain_of_sums_is_reduced_once():
    first = f"%c = linalg.add ins(%a, %b : {T}, {T}) outs(%x : {T}) -> {T}"
    last = [build_collective("d", "all_reduce", "x"), f"%y = arith.addi %c, %d : {T}"]
    assert simplify_and_list_ops([*build_two_all_reduces(), first, *last]) == ["all_reduce"]


GATHER = build_collective("a", "all_gather", "x", "gather_axis = 0", types=(T, GATHERED))
SWAPPED = "tensor<2x8xi32>"
FOLDING_CASES = {
    "gather, slice": (
        [GATHER, build_collective("y", "all_slice", "a", "slice_axis = 0", types=(GATHERED, T))],
        T,
        [],
    ),
    "gather, slice across": (
        [
            GATHER,
            build_collective(
                "y", "all_slice", "a", "slice_axis = 1", types=(GATHERED, "tensor<8x2xi32>")
            ),
        ],
        "tensor<8x2xi32>",
        ["all_to_all"],
    ),
    "slice, gather of data that is not replicated": (
        [
            build_collective("a", "all_slice", "x", "slice_axis = 0", types=(T, SLICED)),
            build_collective("y", "all_gather", "a", "gather_axis = 0", types=(SLICED, T)),
        ],
        T,
        ["all_slice", "all_gather"],
    ),
    "reduce, slice": (
        [
            build_collective("a", "all_reduce", "x"),
            build_collective("y", "all_slice", "a", "slice_axis = 0", types=(T, SLICED)),
        ],
        SLICED,
        ["reduce_scatter"],
    ),
    "reduce_scatter, gather": (
        [
            build_collective("a", "reduce_scatter", "x", "scatter_axis = 0", types=(T, SLICED)),
            build_collective("y", "all_gather", "a", "gather_axis = 0", types=(SLICED, T)),
        ],
        T,
        ["all_reduce"],
    ),
    "inverse all_to_all pair": (
        [
            build_collective(
                "a", "all_to_all", "x", "split_axis = 0 concat_axis = 1", types=(T, SWAPPED)
            ),
            build_collective(
                "y", "all_to_all", "a", "split_axis = 1 concat_axis = 0", types=(SWAPPED, T)
            ),
        ],
        T,
        [],
    ),
    "two axes": (
        [
            build_collective("a", "all_reduce", "x"),
            build_collective("y", "all_reduce", "a", axes=[1]),
        ],
        T,
        ["all_reduce"],
    ),
    "one axis twice": (
        [build_collective("a", "all_reduce", "x"), build_collective("y", "all_reduce", "a")],
        T,
        ["all_reduce"] * 2,
    ),
    "broadcast of a replica": (
        [
            build_collective("a", "all_reduce", "x"),
            build_collective("y", "broadcast", "a", "root = [1]"),
        ],
        T,
        ["all_reduce"],
    ),
    "axis of size 1": ([build_collective("y", "all_reduce", "x", axes=[2])], T, []),
    "rotation by axis size": (
        [build_collective("y", "shift", "x", "shift_axis = 0 offset = 2 rotate")],
        T,
        [],
    ),
    "shift by axis size": (
        [build_collective("y", "shift", "x", "shift_axis = 0 offset = 2")],
        T,
        ["shift"],
    ),
}


@pytest.mark.parametrize("name", FOLDING_CASES)
def test_collectives_cancel_or_fuse(name):
    lines, result, remaining = FOLDING_CASES[name]
    assert simplify_and_list_ops(lines, result) == remaining


def test_gather_and_slice_of_uneven_shards_do_not_cancel():
    lines = [
        build_collective("a", "all_gather", "x", "gather_axis = 0", types=(DYNAMIC, DYNAMIC)),
        build_collective("y", "all_slice", "a", "slice_axis = 0", types=(DYNAMIC, DYNAMIC)),
    ]
    assert simplify_and_list_ops(lines, DYNAMIC, argument=DYNAMIC) == ["all_gather", "all_slice"]


def build_device_0_branch(then_lines, else_lines):
    return [
        "%me = shard.process_linear_index on @g : index",
        "%zero = arith.constant 0 : index",
        "%first = arith.cmpi eq, %me, %zero : index",
        f"%y = scf.if %first -> ({T}) {{",
        *[*then_lines, f"scf.yield %r : {T}", "} else {"],
        *[*else_lines, f"scf.yield %r : {T}", "}"],
    ]


@pytest.mark.parametrize("operands", ["addi %a, %b", "addi %x, %z"], ids=["merged", "unused"])
def test_collectives_in_divergent_branches_are_preserved(operands):
    then_lines = [*build_two_all_reduces(), f"%r = arith.{operands} : {T}"]
    else_lines = [*build_two_all_reduces(), f"%r = arith.subi %a, %b : {T}"]
    assert (
        len(simplify_and_list_ops(build_device_0_branch(then_lines, else_lines), passes=ALL_PASSES))
        == 4
    )


def test_unused_collective_in_uniform_control_flow_is_erased():
    lines = [build_collective("a", "all_reduce", "x"), f"%y = arith.addi %x, %z : {T}"]
    assert (
        simplify_and_list_ops(lines)
        == simplify_and_list_ops(lines, passes=[CanonicalizePass()])
        == []
    )


def test_send_to_self_is_preserved():
    lines = [
        build_collective("a", "send", "x", "destination = []", axes=[]),
        build_collective("y", "recv", "z", "source = []", axes=[]),
    ]
    assert simplify_and_list_ops(lines, passes=ALL_PASSES) == ["send", "recv"]
