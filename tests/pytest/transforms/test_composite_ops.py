"""Lowering of non-TOSA composite ops to linalg."""

import numpy as np
import pytest

from xdsl_shard.frontends.mlir import parse_module
from xdsl_shard.reference import evaluate
from xdsl_shard.transforms.to_linalg import lower_to_linalg

X = np.arange(12, dtype=np.float32).reshape(3, 4) / 4


def lower_and_evaluate(absent_op_name, text, *arguments):
    """
    Lower `text` to linalg, assert that it has no `absent_op_name` op, and return its first result.
    """
    module = parse_module(text)
    lower_to_linalg(module)
    module.verify()
    assert absent_op_name not in [op.name for op in module.walk()]
    return evaluate(module, arguments)[0]


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_does_not_overflow(axis):
    text = f"""func.func @main(%x: T) -> T {{
      %r = linalg.softmax dimension({axis}) ins(%x : T) outs(%x : T) -> T
      return %r : T
    }}""".replace("T", "tensor<?x4xf32>")
    expected = np.exp(X) / np.exp(X).sum(axis, keepdims=True)
    np.testing.assert_allclose(lower_and_evaluate("linalg.softmax", text, X + 1000), expected, 1e-5)


def test_generate_with_affine_map_of_negative_values():
    text = """func.func @main(%n: index) -> tensor<?x3xindex> {
      %r = tensor.generate %n {
      ^bb0(%i: index, %j: index):
        %y = affine.apply affine_map<(i)[j] -> ((i - 4) mod 3 + ((i - j * 5) ceildiv 2) * 10 + (j - 1) floordiv 2)>(%i)[%j]
        tensor.yield %y : index
      } : tensor<?x3xindex>
      return %r : tensor<?x3xindex>
    }"""
    i, j = np.indices((7, 3))
    expected = (i - 4) % 3 - (j * 5 - i) // 2 * 10 + (j - 1) // 2
    for name in ("tensor.generate", "affine.apply"):
        np.testing.assert_array_equal(lower_and_evaluate(name, text, 7), expected)


PAD = """func.func @main(%x: tensor<3x4xf32>, %n: index) -> tensor<?x6xf32> {{
  %r = tensor.pad %x low[%n, 0] high[1, 2] {{
  ^bb0(%i: index, %j: index):
    %k = arith.index_cast {} : index to i32
    %y = arith.sitofp %k : i32 to f32
    tensor.yield %y : f32
  }} : tensor<3x4xf32> to tensor<?x6xf32>
  return %r : tensor<?x6xf32>
}}"""


def test_pad_with_index_dependent_value_is_lowered():
    expected = np.indices((6, 6), np.float32)[0]
    expected[2:5, :4] = X
    np.testing.assert_array_equal(
        lower_and_evaluate("tensor.pad", PAD.format("%i"), X, 2), expected
    )


def test_pad_with_index_independent_value_is_not_lowered():
    result = lower_and_evaluate("linalg.generic", PAD.format("%n"), X, 2)
    np.testing.assert_array_equal(result, np.pad(X, [(2, 1), (0, 2)], constant_values=2))


@pytest.mark.parametrize("source", ["3x4", "?x4", "?x?"])
@pytest.mark.parametrize("target", ["2x3x2", "2x?x2"])
def test_reshape_is_lowered(source, target):
    source_type, target_type = f"tensor<{source}xf32>", f"tensor<{target}xf32>"
    text = f"""func.func @main(%x: {source_type}, %s: tensor<3xi64>) -> {target_type} {{
      %r = tensor.reshape %x(%s) : ({source_type}, tensor<3xi64>) -> {target_type}
      return %r : {target_type}
    }}"""
    result = lower_and_evaluate("tensor.reshape", text, X, np.array([2, 3, 2]))
    np.testing.assert_array_equal(result, X.reshape(2, 3, 2))
