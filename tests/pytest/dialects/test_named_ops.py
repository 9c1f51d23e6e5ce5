import subprocess
import sys

import pytest
from mlir_opt import format_module, requires_mlir, run_mlir_opt
from xdsl.dialects.linalg import Linalg
from xdsl.dialects.linalg import ops as upstream
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.rewriter import Rewriter

from xdsl_shard.dialects.patches.linalg import DIALECT, NAMED_OPS, bodies, einsums
from xdsl_shard.dialects.structured import generalize_op
from xdsl_shard.frontends.mlir import parse_module


def build_function(name, inputs, output, attributes=""):
    names = [f"%in{n}" for n in range(len(inputs))]
    arguments = ", ".join(f"{name}: {type}" for name, type in zip(names, inputs))
    return f"""func.func @{name}({arguments}, %out: {output}) -> {output} {{
      %r = linalg.{name} {attributes} ins({", ".join(names)} : {", ".join(inputs)}) outs(%out : {output}) -> {output}
      return %r : {output} }}"""


def build_einsum_function(name, source, target):
    *inputs, output = einsums.EINSUMS[name].split(":")[1].replace("->", ",").split(",")
    attributes = ""
    if name in einsums.CONVOLUTIONS | einsums.POOLINGS:
        rank = sum(letter in "DHW" for letter in inputs[1])
        strides = f"dense<{[2, 3, 1][:rank]}> : vector<{rank}xi64>"
        attributes = (
            f"{{strides = {strides}, dilations = dense<{[3, 1, 2][:rank]}> : vector<{rank}xi64>}}"
        )
    types = [
        f"tensor<{'?x' * len(subscripts)}{source}>" if subscripts else "i32"
        for subscripts in inputs
    ]
    return build_function(name, types, f"tensor<{'?x' * len(output)}{target}>", attributes)


def build_elementwise_function(name):
    tensor_type = "tensor<2x3xi8>" if name == "div_unsigned" else "tensor<2x3xf16>"
    inputs = [tensor_type] * bodies.get_arity(einsums.FUNCTION_ALIASES.get(name, name))
    return build_function(
        name,
        ["tensor<2x3xi1>", tensor_type, tensor_type] if name == "select" else inputs,
        tensor_type,
    )


def build_all_named_ops(source, target):
    is_float = target[0] == "f"
    names = [name for name in einsums.EINSUMS if not (is_float and name.endswith("unsigned"))]
    return "\n".join(
        [build_einsum_function(name, source, target) for name in names]
        + [build_elementwise_function(name) for name in einsums.ELEMENTWISE]
        + [build_function("fill", [target], f"tensor<3x{target}>")]
        + [build_function("copy", [f"tensor<3x{source}>"], f"tensor<3x{target}>")]
    )


@requires_mlir
@pytest.mark.parametrize("types", [("bf16", "f32"), ("i8", "i32"), ("i64", "f16"), ("f32", "i8")])
def test_indexing_maps_and_bodies_match_mlir(types):
    text = build_all_named_ops(*types)
    module = parse_module(text)
    assert (
        run_mlir_opt(format_module(module))
        == run_mlir_opt(format_module(module, generic=True))
        == run_mlir_opt(text)
    )
    for op in list(module.walk()):
        if op.name in NAMED_OPS:
            Rewriter.replace_op(op, generalize_op(op))
    expected = run_mlir_opt(text, "--linalg-generalize-named-ops", "--canonicalize")
    assert run_mlir_opt(format_module(module), "--canonicalize") == expected


@requires_mlir
def test_fill_rng_2d_body_matches_mlir():
    text = build_function("fill_rng_2d", ["f64", "f64", "i32"], "tensor<3x4xf32>")
    module = parse_module(text)
    op = module.body.block.first_op.body.block.first_op
    Rewriter.replace_op(op, generalize_op(op))
    expected = run_mlir_opt(text, "--linalg-generalize-named-ops", "--canonicalize")
    expected_names, actual_names = (
        sorted(op.name for op in parse_module(module_text).walk())
        for module_text in (expected, run_mlir_opt(format_module(module), "--canonicalize"))
    )
    assert actual_names == expected_names


def test_upstream_op_classes_are_patched_in_place():
    assert set(Linalg.operations) <= set(DIALECT.operations)
    assert NAMED_OPS["linalg.matmul"] is upstream.MatmulOp
    for op_type in (upstream.BroadcastOp, upstream.ReduceOp, upstream.TransposeOp):
        assert issubclass(op_type, LinalgStructuredOperation)


BUILD_BEFORE_IMPORT_SCRIPT = """
from xdsl.context import Context
from xdsl.dialects import builtin, func, linalg
from xdsl.parser import Parser

context = Context()
for dialect in (builtin.Builtin, func.Func, linalg.Linalg):
    context.load_dialect(dialect)
module = Parser(context, '''
func.func @main(%x: tensor<1x2xi8>, %y: tensor<2x1xi8>, %z: tensor<1x1xi32>, %window: tensor<2x2xf32>,
                %v: tensor<2xf32>) -> (tensor<1x1xi32>, tensor<2x2xf32>) {
  %p = linalg.matmul ins(%x, %y : tensor<1x2xi8>, tensor<2x1xi8>) outs(%z : tensor<1x1xi32>) -> tensor<1x1xi32>
  %b = linalg.broadcast ins(%v : tensor<2xf32>) outs(%window : tensor<2x2xf32>) dimensions = [1]
  func.return %p, %b : tensor<1x1xi32>, tensor<2x2xf32>
}''').parse_module()
assert "arith.extsi" not in [op.name for op in module.walk()], "xDSL's matmul converts its operands now"

from xdsl_shard.dialects.patches.linalg import rebuild_named_op_bodies
from xdsl_shard.reference import evaluate

arguments = [[[100, 100]], [[100], [2]], [[0]], [[9, 9], [9, 9]], [1, 2]]
rebuild_named_op_bodies(module)
module.verify()
product, broadcast = evaluate(module, arguments)
assert product.item() == 10200 and broadcast.tolist() == [[1, 1], [2, 2]]
"""


def test_ops_built_before_patching_are_adopted():
    subprocess.run([sys.executable, "-c", BUILD_BEFORE_IMPORT_SCRIPT], check=True, timeout=60)
