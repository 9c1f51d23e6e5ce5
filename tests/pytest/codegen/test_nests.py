"""Loop nests on random shapes and strides, against the reference."""

import ctypes

import numpy as np
import pytest
from codegen.harness import (
    DTYPES,
    GenericOpHarness,
    assert_identical,
    copy_with_guard_pages,
    draw_small_integers,
)

from xdsl_shard.codegen import (
    ArraySpec,
    KernelSequence,
    UnsupportedKernelError,
    compile_copy_kernel,
    compile_op_kernel,
)
from xdsl_shard.errors import RunError

SIZES = [0, 1, 1, 2, 3, 5, 8, 13, 16, 17, 33, 64, 71]
COMBINERS = {
    "f32": ["addf", "maximumf", "minimumf", "maxnumf", "minnumf", "subf"],
    "f64": ["addf", "maximumf"],
    "bf16": ["maximumf", "minnumf"],
    "i32": ["addi", "muli", "maxsi", "minsi", "maxui", "minui", "andi", "ori", "xori", "subi"],
    "i8": ["addi", "maxui", "minsi"],
    "i1": ["andi", "ori", "xori", "maxsi", "minsi"],
}


@pytest.mark.parametrize("seed", range(40))
def test_random_reduction_matches_reference(seed, thread_counts):
    """Compute one elementwise and one reduced result from permuted and broadcast operands."""
    rng = np.random.default_rng(seed)
    loops = "ijk"[: rng.integers(1, 4)]
    sizes = {loop: rng.choice(SIZES) * (30 if loops == "i" else 1) for loop in loops}
    element = rng.choice(list(COMBINERS))
    loop_order = list(rng.permutation(list(loops)))
    maps = [[x for x in rng.permutation(loop_order) if rng.random() < p] for p in (1, 0.6, 1, 0.5)]
    a, b, c, d = (draw_small_integers(rng, [sizes[loop] for loop in m], element) for m in maps)
    if element[0] != "i" and a.size:
        a.flat[rng.integers(a.size)] = rng.choice([np.nan, np.inf, -0.0])
    body = f"""%x = arith.{"xori" if element[0] == "i" else "subf"} %a, %b : {element}
        %y = arith.{rng.choice(COMBINERS[element])} %d, %x : {element}
        linalg.yield %x, %y : {element}, {element}"""
    generic = GenericOpHarness(loops, ";".join(map(",".join, maps)), body, [a, b], [c, d])
    generic.check_against_reference(seed=seed, random_strides=True, in_place=seed % 2)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("output_loops", ["i", "j", ""])
def test_argmax_breaks_ties_by_first_index(seed, output_loops, thread_counts):
    x = draw_small_integers(np.random.default_rng(seed), (19, 7, 21))
    shape = {"i": 19, "j": 7, "": ()}[output_loops]
    body = """%i = linalg.index 0 : index
        %k = linalg.index 2 : index
        %hundred = arith.constant 100 : index
        %scaled = arith.muli %i, %hundred : index
        %position = arith.addi %scaled, %k : index
        %index = arith.index_cast %position : index to i64
        %best = arith.maximumf %a, %b : f32
        %greater = arith.cmpf ogt, %a, %b : f32
        %where = arith.select %greater, %index, %c : i64
        linalg.yield %best, %where : f32, i64"""
    outs = [np.full(shape, -np.inf, np.float32), np.zeros(shape, np.int64)]
    GenericOpHarness(
        "ijk", f"i,j,k;{output_loops};{output_loops}", body, [x], outs
    ).check_against_reference(seed=seed, random_strides=True)


def test_stored_running_sum_is_not_reordered():
    x = draw_small_integers(np.random.default_rng(0), (5, 300))
    body = "%s = arith.addf %a, %c : f32\nlinalg.yield %s, %s : f32, f32"
    running, total = GenericOpHarness(
        "ij", "i,j;i,j;i", body, [x], [x, np.zeros(5, np.float32)]
    ).run_native()
    assert_identical(running, x.cumsum(axis=1) + 0)
    assert_identical(total, x.sum(axis=1))


@pytest.mark.parametrize("width", [3, 14, 37])
@pytest.mark.parametrize("stride", [1, 2, 4])
def test_max_pooling_matches_reference(width, stride, thread_counts):
    rng = np.random.default_rng(0)
    image = draw_small_integers(rng, (5, 4 * stride + 3, (width - 1) * stride + 3))
    body = "%r = arith.maximumf %a, %c : f32\nlinalg.yield %r : f32"
    maps = f"c, h * {stride} + i, w * {stride} + j; i,j; c,h,w"
    out = draw_small_integers(rng, (5, 5, width))
    GenericOpHarness(
        "chwij", maps, body, [image, np.zeros((3, 3), np.float32)], [out]
    ).check_against_reference()


@pytest.mark.parametrize(
    "access", ["i floordiv 3, j mod 7", "39 - i, 2", "(i + j) ceildiv 3, (j - 50) mod 9", "i, i"]
)
def test_affine_access_matches_reference(access):
    x = np.arange(1600, dtype=np.int32).reshape(40, 40)
    out = np.zeros((40, 53), np.int32)
    GenericOpHarness(
        "ij", f"{access}; i,j", "linalg.yield %a : i32", [x], [out]
    ).check_against_reference(random_strides=True)


def test_unwritten_elements_keep_initial_values():
    x, out = np.arange(5, dtype=np.int32), np.full((5, 5), -1, np.int32)
    (result,) = GenericOpHarness("i", "i; i,i", "linalg.yield %a : i32", [x], [out]).run_native()
    np.fill_diagonal(out, x)
    assert_identical(result, out)


def build_table_lookup(ids, table, assertion=""):
    body = f"""%row = arith.index_cast %a : i64 to index
        %column = linalg.index 1 : index
        {assertion}
        %r = tensor.extract %t0[%row, %column] : tensor<{len(table)}x45xf32>
        linalg.yield %r : f32"""
    maps = "i,j; i,j" if ids.ndim == 2 else "i; i,j"
    return GenericOpHarness(
        "ij", maps, body, [ids], [np.zeros((len(ids), 45), np.float32)], [table]
    )


@pytest.mark.parametrize("shape", [(2,), (30,), (30, 45)])
def test_extract_checks_bounds(shape, thread_counts):
    rng = np.random.default_rng(0)
    ids, table = rng.integers(9, size=shape), draw_small_integers(rng, (9, 45))
    for seed in range(3):
        build_table_lookup(ids, table).check_against_reference(seed=seed, random_strides=True)
    for invalid_index in (9, -1, 2**62):
        ids.flat[-1] = invalid_index
        with pytest.raises(RunError, match=r"test.mlir:8: tensor.extract: index out of bounds"):
            build_table_lookup(ids, table).run_native()
    with pytest.raises(RunError, match="out of bounds"):
        build_table_lookup(ids * 0, table[:0]).run_native()


def test_failed_assertion_reports_its_message():
    assertion = """%zero = arith.constant 0 : i64
        %ok = arith.cmpi sge, %a, %zero : i64
        cf.assert %ok, "negative index" """
    with pytest.raises(RunError, match=r"test.mlir:9: cf.assert: negative index"):
        build_table_lookup(
            np.arange(-1, 40)[::-1], np.zeros((40, 45), np.float32), assertion
        ).run_native()


@pytest.mark.parametrize("size", [3, 1001])
def test_division_by_zero_fails_only_in_taken_branch(size):
    divisors = np.arange(size, dtype=np.int32)[::-1]
    branch = """%zero = arith.constant 0 : i32
        %taken = arith.cmpi {}, %b, %zero : i32
        %r = scf.if %taken -> (i32) {{
          %q = arith.divsi %a, %b : i32
          scf.yield %q : i32
        }} else {{
          scf.yield %a : i32
        }}
        linalg.yield %r : i32"""
    arrays = [divisors + 50, divisors], [divisors]
    (result,) = GenericOpHarness("i", "i;i;i", branch.format("ne"), *arrays).run_native()
    assert_identical(result, (divisors + 50) // np.maximum(divisors, 1))
    with pytest.raises(RunError, match=r"arith.divsi: integer division by zero"):
        GenericOpHarness("i", "i;i;i", branch.format("sge"), *arrays).run_native()


def test_extract_in_untaken_branch_does_not_load():
    x = np.arange(700, dtype=np.float32)
    body = """%i = linalg.index 0 : index
        %margin = arith.constant 150 : index
        %size = arith.constant 700 : index
        %j = arith.subi %i, %margin : index
        %inside = arith.cmpi ult, %j, %size : index
        %r = scf.if %inside -> (f32) {
          %x = tensor.extract %t0[%j] : tensor<700xf32>
          scf.yield %x : f32
        } else {
          scf.yield %a : f32
        }
        linalg.yield %r : f32"""
    (result,) = GenericOpHarness("i", "i", body, [], [np.zeros(1000, np.float32)], [x]).run_native()
    assert_identical(result, np.pad(x, 150))


def test_arrays_incompatible_with_indexing_maps_are_rejected():
    x = np.zeros(8, np.float32)
    op = GenericOpHarness("i", "i + 1; i", "linalg.yield %a : f32", [x], [x[:7]]).op
    with pytest.raises(RunError, match="indices 1 to 8 are out of bounds"):
        compile_op_kernel(op, [ArraySpec.from_array(x)] * 3)
    with pytest.raises(ValueError, match="do not match the kernel's specs"):
        compile_op_kernel(op, [ArraySpec.from_array(array) for array in (x, x[:7], x[:7])])(
            x, x[:7], x[:2]
        )


def test_loop_in_body_is_unsupported():
    x = np.zeros(8, np.float32)
    body = "%i = linalg.index 0 : index\nscf.for %j = %i to %i step %i {}\nlinalg.yield %a : f32"
    with pytest.raises(UnsupportedKernelError):
        GenericOpHarness("i", "i;i", body, [x], [x]).run_native()


def test_equivalent_ops_share_cached_kernel():
    x = np.zeros(8, np.float32)

    def compile_fill_kernel(literal):
        body = f"%k = arith.constant {literal} : f32\nlinalg.yield %k : f32"
        return compile_op_kernel(
            GenericOpHarness("i", "i", body, [], [x]).op, [ArraySpec.from_array(x)] * 2
        )

    assert compile_fill_kernel("0.0") is compile_fill_kernel("0.0")
    assert compile_fill_kernel("0.0") is not compile_fill_kernel("-0.0")


@pytest.mark.parametrize("seed", range(40))
def test_copy_kernel_handles_random_strides_and_broadcasts(seed, thread_counts):
    rng = np.random.default_rng(seed)
    dtypes = [*DTYPES.values(), np.dtype(np.complex64), np.dtype(np.complex128)]
    dtype, shape = dtypes[seed % len(dtypes)], rng.choice(SIZES, rng.integers(4))
    source_shape = [1 if rng.random() < 0.2 else n for n in shape[rng.random() < 0.2 :]]
    source = copy_with_guard_pages(rng.integers(100, size=source_shape).astype(dtype), rng)
    destination = copy_with_guard_pages(np.zeros(shape, dtype), rng)
    assert (
        compile_copy_kernel(ArraySpec.from_array(source), ArraySpec.from_array(destination))(
            source, destination
        )
        == 0
    )
    assert (destination == source).all()


@pytest.mark.parametrize("dtype", ["i1", "i2", "f4", "f8"])
@pytest.mark.parametrize("shape", [(5, 300), (65, 9), (131, 77)])
def test_copy_kernel_handles_transposed_source(dtype, shape, thread_counts):
    rng = np.random.default_rng(0)
    source = copy_with_guard_pages(
        rng.integers(100, size=shape).astype(dtype), rng, random_strides=False
    ).T
    destination = copy_with_guard_pages(np.zeros(source.shape, dtype), rng, random_strides=False)
    compile_copy_kernel(ArraySpec.from_array(source), ArraySpec.from_array(destination))(
        source, destination
    )
    assert_identical(destination, source)


def test_copy_larger_than_cache_supports_unaligned_destination():
    source = np.arange(2100 * 2101, dtype=np.int32).reshape(2100, 2101)
    padded = np.zeros((2102, 2103), np.int32)
    compile_copy_kernel(ArraySpec.from_array(source), ArraySpec.from_array(padded[1:-1, 1:-1]))(
        source, padded[1:-1, 1:-1]
    )
    assert (padded == np.pad(source, 1)).all()


def test_kernel_sequence_stops_at_first_error():
    x, two, zero = (np.full(4, n, np.int32) for n in (12, 2, 0))
    body = "%r = arith.divsi %a, %b : i32\nlinalg.yield %r : i32"
    op = GenericOpHarness("i", "i;i;i", body, [x, x], [x]).op
    kernel = compile_op_kernel(op, [ArraySpec.from_array(x)] * 4)
    tables = [
        (ctypes.c_void_p * 5)(*(a.ctypes.data for a in (x, divisor, x, x)))
        for divisor in (two, zero)
    ]
    halving_call, failing_call = ((kernel.address, ctypes.addressof(table)) for table in tables)
    assert KernelSequence([])() is None
    assert KernelSequence([halving_call])() is None
    failed_index, error_code = KernelSequence([halving_call, failing_call, halving_call])()
    assert failed_index == 1
    assert "division by zero" in str(kernel.decode_error(error_code, op))
    assert (x == 3).all()
