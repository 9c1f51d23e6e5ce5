"""Accuracy of long and low-precision sums in kernels and the reference, against exact values."""

import numpy as np
import pytest
from codegen.harness import DTYPES, GenericOpHarness, assert_identical, draw_small_integers

from xdsl_shard.codegen.llvm_backend import get_host_cpu

MAX_RELATIVE_ERROR = {"f32": 1e-6, "f64": 2e-15}

REDUCTIONS = {
    "columns": ("ij", (9001, 19), "j"),
    "rows": ("ij", (3, 70001), "i"),
    "all": ("ij", (301, 307), ""),
    "outer_and_inner": ("ijk", (2100, 3, 37), "j"),
    "middle": ("ijk", (5, 3001, 9), "i,k"),
    "interleaved": ("ijkl", (67, 3, 71, 9), "j,l"),
    "window": ("ij", (61, 40), "j"),
}


def build_reduction(name, element, body, create_array):
    """Return the harness for `REDUCTIONS[name]` and the number of terms in each of its sums."""
    loops, shape, output_loops = REDUCTIONS[name]
    output_shape = [size for loop, size in zip(loops, shape) if loop in output_loops]
    source, initial = create_array(shape), create_array(output_shape)
    maps = f"{','.join(loops)}; {output_loops}"
    op = GenericOpHarness(loops, maps, body.replace("T", element), [source], [initial])
    return op, source.size // initial.size


def assert_accurate(op, expected, max_error, **options):
    for results in (op.run_native(**options), op.run_reference()):
        np.testing.assert_allclose(results[0].astype(float), expected, rtol=max_error)


ADD = "%r = arith.addf %a, %b : T\nlinalg.yield %r : T"
MULTIPLY_ADD = "%p = arith.mulf %a, %b : T\n%r = arith.addf %c, %p : T\nlinalg.yield %r : T"


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize("element", ["f32", "f64"])
def test_long_sum_of_equal_values_does_not_drift(name, element):
    value = DTYPES[element].type(0.1)
    op, term_count = build_reduction(name, element, ADD, lambda shape: np.full(shape, value))
    assert_accurate(op, float(value) * (term_count + 1), MAX_RELATIVE_ERROR[element])


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize("element, random_strides", [("bf16", False), ("f16", True)])
def test_narrow_sum_is_rounded_once(name, element, random_strides, thread_counts):
    rng = np.random.default_rng(0)
    op, _ = build_reduction(
        name, element, ADD, lambda shape: (rng.integers(0, 9, shape) / 8).astype(DTYPES[element])
    )
    loops, _, output_loops = REDUCTIONS[name]
    exact = np.einsum(f"{loops}->{output_loops.replace(',', '')}", op.inputs[0].astype(float))
    expected = np.asarray(exact + op.outs[0].astype(float)).astype(DTYPES[element])
    assert_identical(op.run_native(random_strides=random_strides)[0], expected)
    assert_identical(op.run_reference()[0], expected)


ACCUMULATION_BODIES = {
    "subtraction": ("%r = arith.subf %b, %a : T", -1),
    "two_additions": ("%s = arith.addf %b, %a : T\n%r = arith.addf %a, %s : T", 2),
    "fma": ("%two = arith.constant 2.0 : T\n%r = math.fma %a, %two, %b : T", 2),
    "select": (
        "%is_number = arith.cmpf ord, %a, %a : T\n%s = arith.addf %b, %a : T\n"
        "%r = arith.select %is_number, %s, %b : T",
        1,
    ),
    "branch": (
        "%is_number = arith.cmpf ord, %a, %a : T\n%r = scf.if %is_number -> T {\n"
        "%s = arith.addf %b, %a : T\nscf.yield %s : T\n} else {\nscf.yield %b : T\n}",
        1,
    ),
}


@pytest.mark.parametrize("form", ACCUMULATION_BODIES)
@pytest.mark.parametrize("name, element", [("columns", "bf16"), ("rows", "f32")])
def test_every_form_of_sum_is_accurate(form, name, element):
    (body, factor), value = ACCUMULATION_BODIES[form], DTYPES[element].type(0.1)
    body += "\nlinalg.yield %r : T"
    op, term_count = build_reduction(name, element, body, lambda shape: np.full(shape, value))
    expected = DTYPES[element].type(float(value) * (factor * term_count + 1))
    assert_accurate(op, float(expected), 1e-6)


def test_narrow_product_is_rounded_once():
    body = ADD.replace("addf", "mulf")
    op, term_count = build_reduction(
        "columns", "f16", body, lambda shape: np.full(shape, 1 + 2**-10, np.float16)
    )
    assert_accurate(op, float(np.float16((1 + 2**-10) ** (term_count + 1))), 0)


def test_recurrence_is_rounded_at_each_step():
    body = "%s = arith.mulf %b, %a : T\n%r = arith.addf %s, %a : T\nlinalg.yield %r : T"
    ones, zero = np.ones(300, DTYPES["bf16"]), np.zeros((), DTYPES["bf16"])
    assert_accurate(GenericOpHarness("i", "i; ", body.replace("T", "bf16"), [ones], [zero]), 256, 0)


@pytest.mark.parametrize("element", ["bf16", "f32"])
@pytest.mark.parametrize("shape", [(700, 9), (700, 1)])
def test_running_sum_is_rounded_once(element, shape):
    source = np.full(shape, 0.1, DTYPES[element])
    body = f"%r = arith.addf %a, %c : {element}\nlinalg.yield %r, %r : {element}, {element}"
    op = GenericOpHarness("ij", "i,j; i,j; j", body, [source], [source, np.zeros_like(source[0])])
    expected = source.astype(float).cumsum(0).astype(source.dtype)
    for running, total in (op.run_native(), op.run_reference()):
        assert_identical(running, expected)
        assert_identical(total, expected[-1])


def test_sums_along_different_loops_in_one_op_are_exact(thread_counts):
    source = np.full((3, 67, 40), 51, DTYPES["bf16"])
    body = (
        "%r = arith.addf %a, %b : bf16\n%s = arith.addf %a, %c : bf16\n"
        "linalg.yield %r, %s : bf16, bf16"
    )
    outs = [np.zeros((3, size), source.dtype) for size in (67, 40)]
    op = GenericOpHarness("hij", "h,i,j; h,i; h,j", body, [source], outs)
    for rows, columns in (op.run_native(), op.run_reference()):
        assert_identical(rows, np.full_like(rows, 40 * 51))
        assert_identical(columns, np.full_like(columns, 67 * 51))


@pytest.mark.parametrize("output_loops", ["", "i", "j"])
@pytest.mark.parametrize("element", ["bf16", "f32"])
def test_sum_with_transposed_operand_matches_reference(output_loops, element, thread_counts):
    rng, sizes = np.random.default_rng(0), {"i": 75, "j": 330}
    inputs = [abs(draw_small_integers(rng, shape, element)) for shape in ((75, 330), (330, 75))]
    initial = draw_small_integers(rng, [sizes[loop] for loop in output_loops], element)
    body = MULTIPLY_ADD.replace("T", element)
    GenericOpHarness(
        "ij", f"i,j; j,i; {output_loops}", body, inputs, [initial]
    ).check_against_reference()


@pytest.mark.parametrize("name", ["columns", "rows"])
@pytest.mark.parametrize("value", [-0.0, np.inf, np.nan])
def test_long_sum_preserves_special_values(name, value):
    op, _ = build_reduction(name, "f32", ADD, lambda shape: np.full(shape, -0.0, np.float32))
    op.inputs[0][2, 2] = value
    op.check_against_reference()


@pytest.mark.parametrize("rows, columns", [(1, 1), (1, 20), (7, 1), (7, 20)])
@pytest.mark.parametrize("element", ["bf16", "f32"])
def test_deep_matmul_does_not_drift(rows, columns, element):
    depth, value = 100_003, DTYPES[element].type(0.1)
    inputs = [np.full((rows, depth), value), np.ones((depth, columns), value.dtype)]
    initial = np.zeros((rows, columns), value.dtype)
    op = GenericOpHarness(
        "ijk", "i,k; k,j; i,j", MULTIPLY_ADD.replace("T", element), inputs, [initial]
    )
    assert_accurate(op, float(value.dtype.type(float(value) * depth)), 4e-6)


@pytest.mark.parametrize("size", [13, 128])
@pytest.mark.parametrize("zero_initial", [False, True])
def test_matmul_cascade_counts_each_block_once(size, zero_initial, thread_counts, set_target):
    set_target(
        gemm_max_sequential_depth=256,
        gemm_cascade_run_depth=128,
        gemm_b_panel_bytes=32 * get_host_cpu().vector_bytes,
    )
    rng, depth = np.random.default_rng(0), 2503
    inputs = [draw_small_integers(rng, shape) for shape in ((size, depth), (depth, size))]
    initial = np.full((size, size), 0 if zero_initial else 5, np.float32)
    op = GenericOpHarness(
        "ijk", "i,k; k,j; i,j", MULTIPLY_ADD.replace("T", "f32"), inputs, [initial]
    )
    op.check_against_reference(zero_initial=zero_initial)
