"""A split reduction matches the unsharded result and is completed by the cheapest collective."""

import numpy as np
import pytest
from programs import count_collectives, run_and_check

from xdsl_shard import RunError

INDEXING = 'indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>{}], iterator_types = ["parallel", "reduction"]'


def build_reduction(element, body):
    return f"""
    func.func @main(%x: tensor<6x7x{element}>, %start: tensor<6x{element}>) -> tensor<6x{element}> {{
      %r = linalg.generic {{{INDEXING.format("")}}} ins(%x : tensor<6x7x{element}>) outs(%start : tensor<6x{element}>) {{
      ^bb0(%a: {element}, %b: {element}):
        {body} : {element}
        linalg.yield %c : {element}
      }} -> tensor<6x{element}>
      return %r : tensor<6x{element}>
    }}"""


def generate_edge_case_values(element, shape, seed):
    random = np.random.default_rng(seed)
    if element == "f32":
        return random.choice([np.nan, np.inf, -np.inf, *[-2, -1, 1, 2] * 3], shape).astype(
            np.float32
        )
    return (
        random.integers(-128, 128, shape).astype(np.int8)
        if element == "i8"
        else random.random(shape) < 0.3
    )


INTEGER_OPS = ["addi", "muli", "maxsi", "minsi", "maxui", "minui", "andi", "ori", "xori"]
FLOAT_OPS = ["addf", "mulf", "maximumf", "minimumf", "maxnumf", "minnumf"]


@pytest.mark.parametrize(
    ("element", "op"),
    [(element, op) for element in ("i8", "i1") for op in INTEGER_OPS]
    + [("f32", op) for op in FLOAT_OPS],
)
@pytest.mark.parametrize("device_count", [3, 9])
def test_split_reduction_uses_one_all_reduce_for_each_combiner(element, op, device_count):
    inputs = [
        generate_edge_case_values(element, (6, 7), 1),
        generate_edge_case_values(element, 6, 2),
    ]
    text = build_reduction(element, f"%c = arith.{op} %a, %b")
    assert count_collectives(
        run_and_check(text, {"k": device_count}, {"x": [[], "k"]}, inputs=inputs)
    ) == {"all_reduce": 1}


@pytest.mark.parametrize(
    "body",
    ["%c = arith.subf %a, %b", "%twice = arith.addf %b, %b : f32\n%c = arith.addf %a, %twice"],
)
def test_order_dependent_reduction_is_not_split(body):
    assert count_collectives(
        run_and_check(build_reduction("f32", body), {"k": 3}, {"x": [[], "k"]})
    ) == {"all_gather": 1}


@pytest.mark.parametrize(
    ("element", "compare", "update"),
    [
        ("f32", "cmpf ogt,", "maximumf %a, %b"),
        ("f32", "cmpf ole,", "minimumf %a, %b"),
        ("f32", "cmpf olt,", "select %wins, %a, %b"),
        ("i8", "cmpi ugt,", "maxui %a, %b"),
        ("i8", "cmpi sge,", "select %wins, %a, %b"),
    ],
)
def test_split_argmax_preserves_tie_breaking_and_nan(element, compare, update):
    values_type, indices_type = f"tensor<40x{element}>", "tensor<40xi32>"
    text = f"""
    func.func @main(%x: tensor<40x7x{element}>, %start: {values_type}, %start_index: {indices_type}) -> ({values_type}, {indices_type}) {{
      %r:2 = linalg.generic {{{INDEXING.format(", affine_map<(i, j) -> (i)>")}}}
          ins(%x : tensor<40x7x{element}>) outs(%start, %start_index : {values_type}, {indices_type}) {{
      ^bb0(%a: {element}, %b: {element}, %at: i32):
        %j = linalg.index 1 : index
        %here = arith.index_cast %j : index to i32
        %wins = arith.{compare} %a, %b : {element}
        %best = arith.{update} : {element}
        %where = arith.select %wins, %here, %at : i32
        linalg.yield %best, %where : {element}, i32
      }} -> ({values_type}, {indices_type})
      return %r#0, %r#1 : {values_type}, {indices_type}
    }}"""
    inputs = [
        generate_edge_case_values(element, (40, 7), 3),
        generate_edge_case_values(element, 40, 4),
        np.full(40, -5),
    ]
    inputs[0] = inputs[0] // 64 if element == "i8" else inputs[0]
    assert set(
        count_collectives(run_and_check(text, {"k": 3}, {"x": [[], "k"]}, inputs=inputs))
    ) == {"all_reduce"}


PARTIAL_SUMS = """
!y = tensor<5x6xf32>
func.func @main(%a: tensor<5x7xf32>, %b: tensor<5x7xf32>, %w: tensor<7x6xf32>, %bias: !y) -> !y {
  %zero = arith.constant dense<0.0> : !y
  %p = linalg.matmul ins(%a, %w : tensor<5x7xf32>, tensor<7x6xf32>) outs(%bias : !y) -> !y
  %q = linalg.matmul ins(%b, %w : tensor<5x7xf32>, tensor<7x6xf32>) outs(%p : !y) -> !y
  %s = linalg.matmul ins(%b, %w : tensor<5x7xf32>, tensor<7x6xf32>) outs(%zero : !y) -> !y
  %t = arith.subf %q, %bias : !y
  %r = arith.addf %t, %s : !y
  return %r : !y
}"""


@pytest.mark.parametrize(
    ("result", "op"), [([], "all_reduce"), (["k"], "reduce_scatter"), ([[], "k"], "reduce_scatter")]
)
def test_sum_of_partial_results_is_reduced_once(result, op):
    arguments = {"[ab]": [[], "k"], "w": ["k"], "bias": []}
    assert count_collectives(
        run_and_check(PARTIAL_SUMS, {"k": 3}, arguments, {"result0": result})
    ) == {op: 1}


LOOKUP = """
func.func @main(%ids: tensor<9xi64>, %table: tensor<5x4xf32>) -> tensor<9x4xf32> {
  %empty = tensor.empty() : tensor<9x4xf32>
  %r = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i, j)>],
      iterator_types = ["parallel", "parallel"]} ins(%ids : tensor<9xi64>) outs(%empty : tensor<9x4xf32>) {
  ^bb0(%id: i64, %_: f32):
    %row = arith.index_cast %id : i64 to index
    %j = linalg.index 1 : index
    %x = tensor.extract %table[%row, %j] : tensor<5x4xf32>
    linalg.yield %x : f32
  } -> tensor<9x4xf32>
  return %r : tensor<9x4xf32>
}"""


@pytest.mark.parametrize("device_count", [2, 7])
def test_lookup_in_sharded_table_does_not_gather_table(device_count):
    assert count_collectives(run_and_check(LOOKUP, {"v": device_count}, {"table": ["v"]})) == {
        "all_reduce": 1
    }


def test_out_of_bounds_lookup_in_sharded_table_raises():
    with pytest.raises(RunError, match="out of bounds"):
        run_and_check(LOOKUP, {"v": 2}, {"table": ["v"]}, inputs=[np.full(9, 5), np.ones((5, 4))])
