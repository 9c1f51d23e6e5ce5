"""Compare the vectorized linalg reference with explicit Python loops."""

import itertools
import random
import tracemalloc

import numpy as np
import pytest

from xdsl_shard.errors import RunError
from xdsl_shard.frontends.mlir import parse_module
from xdsl_shard.reference import evaluate, linalg

pytestmark = pytest.mark.filterwarnings("error")

# Each body yields %r from the elements %a, %b and %out, the index %i and the captured %table.
BODIES = {
    "%p = arith.muli %a, %b : i64\n%r = arith.addi %out, %p : i64": lambda a, b, out, i: (
        out + a * b
    ),
    "%p = arith.muli %a, %a : i64\n%r = arith.addi %p, %out : i64": lambda a, b, out, i: (
        out + a * a
    ),
    "%d = arith.subi %a, %b : i64\n%p = arith.muli %d, %i : i64\n%r = arith.addi %out, %p : i64": lambda a, b, out, i: (
        out + (a - b) * i
    ),
    "%r = arith.maxsi %a, %out : i64": lambda a, b, out, i: max(a, out),
    "%r = arith.xori %out, %three : i64": lambda a, b, out, i: out ^ 3,
    "%r = arith.subi %b, %out : i64": lambda a, b, out, i: b - out,
    "%r = arith.addi %out, %out : i64": lambda a, b, out, i: 2 * out,
    "%r = arith.addi %a, %i : i64": lambda a, b, out, i: a + i,
    """%c = arith.cmpi ult, %a, %three : i64
       %r = scf.if %c -> i64 {
         %k = arith.index_cast %a : i64 to index
         %e = tensor.extract %table[%k] : tensor<3xi64>
         %s = arith.addi %e, %i : i64
         scf.yield %s : i64
       } else {
         %q = arith.divsi %out, %a : i64
         scf.yield %q : i64
       }""": lambda a, b, out, i: (7, 8, 9)[a] + i if 0 <= a < 3 else int(out / a),
    """%r = scf.for %k = %a to %b step %three iter_args(%s = %out) -> i64 : i64 {
         %t = arith.subi %k, %s : i64
         scf.yield %t : i64
       }""": lambda a, b, out, i: [out := k - out for k in range(a, b, 3)][-1] if a < b else out,
    "%r = func.call @difference(%a, %out) : (i64, i64) -> i64": lambda a, b, out, i: a - out,
    "%r = scf.execute_region -> i64 { %s = arith.subi %i, %b : i64\n scf.yield %s : i64 }": lambda a, b, out, i: (
        i - b
    ),
}


def generate_index_expression(rng, loops):
    x, y = rng.choice(loops), rng.choice(loops)
    return rng.choice(
        [x, x, x, x, "0", f"2 * {x} + 1", f"{x} + {y}", f"5 - {x}", f"{x} // 2", f"({x} + {y}) % 3"]
    )


@pytest.mark.parametrize("seed", range(240))
def test_random_generic_matches_explicit_loops(seed, monkeypatch):
    rng, body = random.Random(seed), list(BODIES)[seed % len(BODIES)]
    monkeypatch.setattr(linalg, "_MAX_TILE_ITERATIONS", rng.choice([1, 7, 1000]))
    loops = ["d0", "d1", "d2"][: rng.randint(1, 3)]
    sizes = [rng.choice([0, 1, 2, 2, 3, 3, 3, 5, 5]) for _ in loops]
    maps = [rng.sample(loops, len(loops))]
    maps += [
        [generate_index_expression(rng, loops) for _ in range(rng.randint(0, 2))] for _ in "bo"
    ]
    shapes = [
        [sizes[loops.index(e)] if e in loops else 11 for e in expressions] for expressions in maps
    ]
    arrays = [np.random.default_rng(seed).integers(-4, 9, shape) for shape in shapes]
    arrays[0] = np.asfortranarray(arrays[0])
    expected = np.array(arrays[2])
    for point in itertools.product(*map(range, sizes)):
        a, b, out = (
            tuple(eval(e, dict(zip(loops, point))) for e in expressions) for expressions in maps
        )
        value = BODIES[body](int(arrays[0][a]), int(arrays[1][b]), int(expected[out]), point[0])
        expected[out] = (value + 2**63) % 2**64 - 2**63

    container = rng.choice(["tensor", "memref"])
    a, b, out = (f"{container}<{'?x' * len(shape)}i64>" for shape in shapes)
    maps_text = ", ".join(
        f"affine_map<({', '.join(loops)}) -> ({', '.join(expressions)})>" for expressions in maps
    )
    text = f"""func.func private @difference(%x: i64, %y: i64) -> i64 {{
      %d = arith.subi %x, %y : i64
      return %d : i64 }}
    func.func @main(%x: {a}, %y: {b}, %z: {out}) -> {out} {{
      %three = arith.constant 3 : i64
      %table = arith.constant dense<[7, 8, 9]> : tensor<3xi64>
      {"%w =" * (container == "tensor")} linalg.generic {{
          indexing_maps = [{maps_text.replace("//", "floordiv").replace("%", "mod")}],
          iterator_types = [{", ".join(['"reduction"'] * len(loops))}]}}
          ins(%x, %y : {a}, {b}) outs(%z : {out}) {{
        ^bb0(%a: i64, %b: i64, %out: i64):
          %index = linalg.index 0 : index
          %i = arith.index_cast %index : index to i64
          {body}
          linalg.yield %r : i64
      }} {f"-> {out}" * (container == "tensor")}
      return {"%w" if container == "tensor" else "%z"} : {out} }}"""
    if "%i " not in body and "%i," not in body:
        text = "\n".join(line for line in text.splitlines() if "%index" not in line)
    initial = np.array(arrays[2])
    np.testing.assert_array_equal(evaluate(parse_module(text), arrays)[0], expected, strict=True)
    assert container == "memref" or (arrays[2] == initial).all()


def test_argmax_returns_first_index_of_equal_maxima():
    text = """func.func @main(%x: tensor<?x?xf32>, %best: tensor<?xf32>, %at: tensor<?xindex>) -> tensor<?xindex> {
      %r:2 = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i)>],
          iterator_types = ["parallel", "reduction"]} ins(%x : tensor<?x?xf32>) outs(%best, %at : tensor<?xf32>, tensor<?xindex>) {
        ^bb0(%new: f32, %old: f32, %position: index):
          %j = linalg.index 1 : index
          %wins = arith.cmpf ogt, %new, %old : f32
          %value = arith.maximumf %new, %old : f32
          %where = arith.select %wins, %j, %position : index
          linalg.yield %value, %where : f32, index
      } -> (tensor<?xf32>, tensor<?xindex>)
      return %r#1 : tensor<?xindex> }"""
    x = np.random.default_rng(0).integers(0, 4, (7, 9))
    (actual,) = evaluate(parse_module(text), [x, np.full(7, -np.inf), np.zeros(7)])
    np.testing.assert_array_equal(actual, x.argmax(1))
    with pytest.raises(RunError, match=r":2: linalg.generic: .* to be 7, but found 6"):
        evaluate(parse_module(text), [x, np.zeros(6), np.zeros(7)])


@pytest.mark.parametrize(("type", "tolerance"), [("f32", 1e-4), ("bf16", 0.2)])
def test_convolution_memory_is_proportional_to_operand_size(type, tolerance):
    x, w, y = f"tensor<2x4x8000x{type}>", f"tensor<3x4x32x{type}>", f"tensor<2x3x3969x{type}>"
    module = parse_module(f"""func.func @main(%x: {x}, %w: {w}) -> {y} {{
      %zero = tensor.empty() : {y}
      %y = linalg.conv_1d_ncw_fcw {{strides = dense<2> : vector<1xi64>, dilations = dense<2> : vector<1xi64>}}
        ins(%x, %w : {x}, {w}) outs(%zero : {y}) -> {y}
      return %y : {y} }}""")
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(2, 4, 8000)), rng.normal(size=(3, 4, 32)) / 10
    tracemalloc.start()
    (actual,) = evaluate(module, [x, w])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    windows = np.lib.stride_tricks.sliding_window_view(x, 63, axis=2)[:, :, ::2, ::2]
    np.testing.assert_allclose(
        actual.astype(float), np.einsum("ncwk,fck->nfw", windows, w), atol=tolerance
    )
    assert peak < 4 * x.nbytes


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (
            '%ok = arith.cmpi slt, %i, %two : index\n cf.assert %ok, "too far"',
            "5: cf.assert: too far",
        ),
        (
            "%j = arith.subi %i, %two : index\n %e = tensor.extract %x[%j] : tensor<3xf32>",
            "5: tensor.extract: index -2 is out",
        ),
        ("%q = arith.divsi %two, %i : index", "4: arith.divsi: integer division by zero"),
    ],
)
def test_error_in_linalg_body_reports_op_and_location(op, message):
    text = f"""func.func @main(%x: tensor<3xf32>) {{ %two = arith.constant 2 : index
      %y = linalg.map outs(%x : tensor<3xf32>) (%old: f32) {{
        %i = linalg.index 0 : index
        {op}
        linalg.yield %old : f32 }}
      return }}"""
    with pytest.raises(RunError, match=f"^<text>:{message}"):
        evaluate(parse_module(text), [np.zeros(3)])


def test_out_of_bounds_convolution_window_raises():
    text = """func.func @main(%x: tensor<?xf32>, %y: tensor<3xf32>) {
      %z = linalg.conv_1d ins(%x, %y : tensor<?xf32>, tensor<3xf32>) outs(%y : tensor<3xf32>) -> tensor<3xf32>
      return }"""
    with pytest.raises(RunError, match="index 4 is out of bounds for dimension 0 of size 4"):
        evaluate(parse_module(text), [np.zeros(4), np.zeros(3)])


def test_softmax_handles_large_and_infinite_inputs():
    text = """func.func @main(%x: tensor<2x3xf32>) -> tensor<2x3xf32> {
      %y = linalg.softmax dimension(1) ins(%x : tensor<2x3xf32>) outs(%x : tensor<2x3xf32>) -> tensor<2x3xf32>
      return %y : tensor<2x3xf32> }"""
    (actual,) = evaluate(parse_module(text), [[[900, 900, -np.inf], np.log([1, 2, 5])]])
    np.testing.assert_allclose(actual, [[0.5, 0.5, 0], [0.125, 0.25, 0.625]], rtol=1e-6)
