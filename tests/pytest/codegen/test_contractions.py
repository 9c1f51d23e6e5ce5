"""Matmuls, einsums and convolutions, against NumPy."""

import numpy as np
import pytest
from codegen.harness import (
    DTYPES,
    ELEMENT_TYPES,
    GenericOpHarness,
    assert_identical,
    draw_small_integers,
)
from numpy.lib.stride_tricks import sliding_window_view

from xdsl_shard.codegen import contraction


def build_contraction(loops, maps, a, b, c):
    """Return a harness for `c += a * b`, which extends `a` and `b` to the element type of `c`."""
    element = ELEMENT_TYPES[c.dtype]
    body, names = "", []
    for name, array in (("%a", a), ("%b", b)):
        if array.dtype != c.dtype:
            body += f"{name}_wide = arith.extf {name} : {ELEMENT_TYPES[array.dtype]} to {element}\n"
        names.append(name + "_wide" * (array.dtype != c.dtype))
    body += f"%p = arith.mulf {', '.join(names)} : {element}\n%s = arith.addf %c, %p : {element}\nlinalg.yield %s : {element}"
    return GenericOpHarness(loops, maps, body, [a, b], [c])


def check_einsum(formula, sizes, seed=0, types=("f32", "f32"), **options):
    rng = np.random.default_rng(seed)
    maps = formula.replace("->", ",").split(",")
    a, b, c = (
        draw_small_integers(rng, [sizes[loop] for loop in m], element)
        for m, element in zip(maps, (types[0], *types))
    )
    if options.get("zero_initial"):
        c[...] = 0
    generic = build_contraction(list(sizes), ";".join(map(",".join, maps)), a, b, c)
    expected = c.astype(float) + np.einsum(formula, a.astype(float), b.astype(float), optimize=True)
    np.testing.assert_array_equal(
        *generic.run_native(seed=seed, **options), expected.astype(c.dtype)
    )


@pytest.mark.parametrize("seed", range(30))
def test_random_einsum_matches_numpy(seed, thread_counts):
    rng = np.random.default_rng(seed)
    sizes = {loop: rng.choice([2, 3, 7, 16, 33, 50]) for loop in "mnk"}
    sizes |= {loop: rng.choice([1, 2, 5]) for loop in "bpqr" if rng.random() < 0.5}
    a, b, c = (
        "".join(rng.permutation([loop for loop in loops if loop in sizes]))
        for loops in ("bmpkr", "bnqkr", "bmpnq")
    )
    types = [("f32", "f32"), ("f64", "f64"), ("bf16", "f32"), ("f16", "f32"), ("f32", "f64")]
    options = {
        "random_strides": seed % 3 == 0,
        "zero_initial": seed % 2 == 0,
        "in_place": seed % 4 == 1,
    }
    check_einsum(f"{a},{b}->{c}", sizes, seed, types[seed % 5], **options)


@pytest.mark.parametrize("formula", ["mk,kn->mn", "mk,nk->mn", "km,kn->nm"])
@pytest.mark.parametrize(
    "sizes", [(1, 70, 90), (16, 1100, 130), (601, 40, 1031), (130, 131, 257), (9, 9, 0)]
)
def test_multi_block_matmul_matches_numpy(formula, sizes, thread_counts):
    check_einsum(formula, dict(zip("mnk", sizes)), zero_initial=formula == "mk,nk->mn")


@pytest.fixture(params=["blas", "tiles"])
def gemm_backend(request, set_target):
    """Run the test with BLAS and with the tiled kernel, regardless of the host's default."""
    set_target(prefers_blas=request.param == "blas")


@pytest.mark.parametrize("formula", ["mk,kn->mn", "mk,nk->mn", "km,kn->nm"])
def test_large_matmul_matches_numpy(formula, gemm_backend):
    check_einsum(formula, {"m": 140, "n": 270, "k": 1150})


def test_large_contraction_with_outer_loops_matches_numpy(gemm_backend):
    sizes = {"b": 2, "m": 128, "n": 129, "r": 2, "k": 130}
    check_einsum("rbmk,bkrn->bmn", sizes, types=("f64", "f64"), zero_initial=True)


def test_large_matmul_without_blas_matches_numpy(monkeypatch):
    monkeypatch.setattr(contraction, "find_gemm_address", lambda element: None)
    check_einsum("mk,kn->mn", {"m": 140, "n": 270, "k": 150})


@pytest.mark.parametrize("element", ["bf16", "f16"])
def test_16_bit_results_accumulate_in_f32(element):
    ones = np.ones((4, 4096), DTYPES[element])
    (result,) = build_contraction(
        "mnk", "m,k; n,k; m,n", ones, ones, np.zeros((4, 4), DTYPES[element])
    ).run_native()
    assert (result == 4096).all()


def test_nan_and_infinity_propagate_only_to_their_rows():
    a, b = np.ones((20, 30), np.float32), np.ones((30, 21), np.float32)
    a[3, 4], a[7, 0], b[0, 20] = np.nan, np.inf, 0
    generic = build_contraction("mnk", "m,k; k,n; m,n", a, b, np.zeros((20, 21), np.float32))
    generic.check_against_reference(zero_initial=True)


def test_results_are_independent_of_thread_count(set_target):
    rng = np.random.default_rng(0)
    a, b, c = (rng.random(shape, np.float32) for shape in ((50, 700), (700, 300), (50, 300)))
    generic = build_contraction("mnk", "m,k; k,n; m,n", a, b, c)
    set_target(thread_count=1)
    (single_threaded,) = generic.run_native()
    set_target(thread_count=2)
    assert_identical(*generic.run_native(), single_threaded)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("groups", "channels", "filters", "size", "window", "stride", "dilation"),
    [
        (1, 3, 8, 19, 7, 2, 1),
        (1, 70, 45, 7, 3, 1, 1),
        (2, 5, 6, 30, 3, 1, 2),
        (1, 9, 17, 6, 1, 2, 1),
        (6, 1, 1, 14, 3, 1, 1),
    ],
)
def test_convolution_matches_numpy(
    channels_last, groups, channels, filters, size, window, stride, dilation, thread_counts
):
    rng = np.random.default_rng(0)
    dilated_window = (window - 1) * dilation + 1
    image_size = (size - 1) * stride + dilated_window
    image = draw_small_integers(rng, (2, groups, channels, image_size, image_size))
    weights = draw_small_integers(rng, (groups, filters, channels, window, window))
    out = draw_small_integers(rng, (2, groups, filters, size, size))
    patches = sliding_window_view(image, (dilated_window, dilated_window), (3, 4))
    patches = patches[..., ::stride, ::stride, ::dilation, ::dilation]
    expected = out + np.einsum("ngchwij,gfcij->ngfhw", patches, weights, optimize=True)
    spatial_indices = f"h * {stride} + i * {dilation}, w * {stride} + j * {dilation}"
    maps = f"n,g,c,{spatial_indices}; g,f,c,i,j; n,g,f,h,w"
    if channels_last:
        maps = f"n,{spatial_indices},g,c; i,j,c,g,f; n,h,w,g,f"
        image, out, expected = (x.transpose(0, 3, 4, 1, 2) for x in (image, out, expected))
        weights = weights.transpose(3, 4, 2, 0, 1)
    np.testing.assert_array_equal(
        *build_contraction("ngfhwcij", maps, image, weights, out).run_native(), expected
    )
