import numpy as np
import pytest
from xdsl.dialects import get_all_dialects

from xdsl_shard.errors import InputError, RunError
from xdsl_shard.frontends.mlir import parse_module
from xdsl_shard.reference import evaluate
from xdsl_shard.transforms.to_linalg import lower_to_linalg

RANDOM = np.random.default_rng(0)
ELEMENT_TYPES = {"bool": "i1", "int64": "i64", "float32": "f32"}


def build_program(op_prefix, inputs, outputs, body=""):
    types = [
        f"tensor<{''.join(f'{n}x' for n in x.shape)}{ELEMENT_TYPES[x.dtype.name]}>"
        for x in (*inputs, *outputs)
    ]
    names, input_count = [f"%v{i}" for i in range(len(types))], len(inputs)
    ins = (
        f"ins({', '.join(names[:input_count])} : {', '.join(types[:input_count])})"
        if inputs
        else ""
    )
    results = ", ".join(types[input_count:])
    return f"""func.func @main({", ".join(f"{n}: {t}" for n, t in zip(names, types))}) -> ({results}) {{
      %r:{len(outputs)} = tm_tensor.{op_prefix} {ins} outs({", ".join(names[input_count:])} : {results}) {body} -> {results}
      return {", ".join(f"%r#{i}" for i in range(len(outputs)))} : {results}
    }}"""


def evaluate_op(op_prefix, inputs, outputs, body="", lower=False):
    module = parse_module(build_program(op_prefix, inputs, outputs, body))
    assert parse_module(str(module)).is_structurally_equivalent(module)
    if lower:
        lower_to_linalg(module)
        module.verify()
    return evaluate(module, [*inputs, *outputs])


def build_body(op_text, result_type="i64", arguments="%a: i64, %b: i64"):
    return f"{{ ^bb0({arguments}):\n %y = {op_text}\n tm_tensor.yield %y : {result_type} }}"


COMBINERS = {"addi": np.add, "maxsi": np.maximum, "subi": np.subtract}


@pytest.mark.parametrize("name", COMBINERS)
@pytest.mark.parametrize("inclusive", [True, False])
@pytest.mark.parametrize("shape", [(5,), (1, 3), (4, 3), (0, 2)])
def test_scan_matches_numpy_accumulate(name, inclusive, shape):
    x, initial = RANDOM.integers(-9, 9, shape), np.asarray(RANDOM.integers(-9, 9, shape[1:]))
    op_prefix = f"scan dimension(0) inclusive({str(inclusive).lower()})"
    result, _ = evaluate_op(op_prefix, [x], [x, initial], build_body(f"arith.{name} %a, %b : i64"))
    rows = x if inclusive else np.concatenate([initial[None], x])[:-1]
    np.testing.assert_array_equal(result, COMBINERS[name].accumulate(rows))


SCATTER = "scatter {dimension_map = array<i64: 1, 0>} unique_indices(false)"


@pytest.mark.parametrize("name", COMBINERS)
@pytest.mark.parametrize("count", [0, 1, 23])
def test_scatter_applies_overlapping_windows_in_order(name, count):
    original, updates = RANDOM.integers(9, size=(3, 4, 2)), RANDOM.integers(9, size=(count, 2, 2))
    indices = RANDOM.integers(3, size=(count, 2))
    (result,) = evaluate_op(
        SCATTER, [updates, indices], [original], build_body(f"arith.{name} %a, %b : i64")
    )
    expected = original.copy()
    for update, (j, i) in zip(updates, indices):
        expected[i, j : j + 2] = COMBINERS[name](update, expected[i, j : j + 2])
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("index", [-1, 3])
def test_scatter_rejects_out_of_bounds_index(index):
    inputs = [np.array([1]), np.array([[0, index]])]
    with pytest.raises(RunError, match=f"<text>:2: tm_tensor.scatter: index {index} is out of"):
        evaluate_op(
            SCATTER, inputs, [np.zeros((3, 3), np.int64)], build_body("arith.addi %a, %b : i64")
        )


@pytest.mark.parametrize("size", [0, 1, 2, 7, 16, 37])
@pytest.mark.parametrize(
    ("comparison", "sign"),
    [
        ("sle, %a, %b", 1),
        ("slt, %b, %a", -1),
        ("sge, %a, %b", -1),
        ("ule, %a, %b", 1),
        ("ugt, %a, %b", -1),
    ],
)
def test_sort_is_stable(size, comparison, sign):
    x = RANDOM.integers(6, size=(size, 3))
    comparator = build_body(
        f"arith.cmpi {comparison} : i64", "i1", "%a: i64, %b: i64, %i: i64, %j: i64"
    )
    values, order = evaluate_op("sort dimension(0)", [], [x, np.indices(x.shape)[0]], comparator)
    np.testing.assert_array_equal(order, np.argsort(sign * x, 0, kind="stable"))
    np.testing.assert_array_equal(values, np.take_along_axis(x, order, 0))


def test_topk_breaks_ties_by_lowest_index():
    x = np.array([[1, 5, 3, 5], [-np.inf, 0, -np.inf, -np.inf]], np.float32)
    outputs = [np.full((2, 2), -np.inf, np.float32), np.full((2, 2), 9)]
    comparator = build_body("arith.cmpf ogt, %a, %b : f32", "i1", "%a: f32, %b: f32")
    values, indices = evaluate_op("topk dimension(1)", [x], outputs, comparator)
    assert (values.tolist(), indices.tolist()) == ([[5, 5], [0, -np.inf]], [[1, 3], [1, 0]])


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("mask_type", [None, bool, np.float32])
def test_attention_matches_numpy(lower, mask_type):
    query, key, value = (
        RANDOM.normal(size=(2, *s)).astype(np.float32) for s in ((3, 4), (5, 4), (5, 6))
    )
    is_unmasked = np.broadcast_to(np.tri(3, 5, -1, bool) | (mask_type is None), (2, 3, 5))
    masks = {
        None: [],
        bool: [is_unmasked],
        np.float32: [np.where(is_unmasked, 0, -np.inf).astype(np.float32)],
    }
    inputs = [query, key, value, *masks[mask_type]]
    (result,) = evaluate_op("attention", inputs, [np.ones((2, 3, 6), np.float32)], lower=lower)
    weights = np.exp(query @ key.mT / 2) * is_unmasked
    expected = weights / np.maximum(weights.sum(-1, keepdims=True), 1e-30) @ value
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_body_with_wrong_yield_type_is_rejected():
    x = np.zeros(3, np.int64)
    with pytest.raises(InputError, match="expected the body to yield one i1"):
        parse_module(
            build_program("sort dimension(0)", [], [x], build_body("arith.addi %a, %b : i64"))
        )


def test_upstream_xdsl_has_no_tm_tensor_dialect():
    assert "tm_tensor" not in get_all_dialects()
