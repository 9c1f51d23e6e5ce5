"""
Check TOSA's syntax, reference implementation and lowering against each other and against MLIR.
"""

import shutil
import subprocess

import numpy as np
import pytest
from tosa_cases import (
    FAMILIES,
    OperandSampler,
    TosaCase,
    generate_conversion_cases,
    generate_reduction_cases,
    generate_window_cases,
)
from xdsl.context import Context
from xdsl.dialects import builtin, func, tosa
from xdsl.ir import Block, Region
from xdsl.parser import Parser
from xdsl.utils.exceptions import ParseError, VerifyException

from xdsl_shard.dialects.functions import entry_function
from xdsl_shard.dialects.tosa import DIALECT
from xdsl_shard.errors import InputError, RunError
from xdsl_shard.frontends.mlir import parse_module
from xdsl_shard.reference import evaluate
from xdsl_shard.transforms.specialize import specialize_shapes
from xdsl_shard.transforms.to_linalg import lower_to_linalg

needs_mlir = pytest.mark.skipif(not shutil.which("mlir-opt-22"), reason="needs mlir-opt-22")
parametrize_families = pytest.mark.parametrize("family", FAMILIES)


def run_mlir_opt(text, *options):
    process = subprocess.run(["mlir-opt-22", *options], input=text, text=True, capture_output=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def parse_and_lower(text):
    module = parse_module(text)
    lower_to_linalg(module)
    module.verify()
    assert not [op for op in module.walk() if op.dialect_name() == "tosa"]
    return module


def evaluate_unlowered(case):
    return evaluate(parse_module(case.to_text()), case.arguments)[0]


def assert_module_result(module, case, expected):
    (actual,) = evaluate(module, case.arguments)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), case.to_text()
    if expected.dtype.kind == "f":
        tolerance = 1e-2 if expected.dtype == np.float16 else 1e-4
        np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=case.to_text())
    else:
        np.testing.assert_array_equal(actual, expected, case.to_text())


def build_static_program(family, seed):
    cases = enumerate(family(OperandSampler(seed)))
    return "".join(
        case.to_text(evaluate_unlowered(case).shape, function=f"f{i}") for i, case in cases
    )


@parametrize_families
@pytest.mark.parametrize("seed", range(3))
def test_lowering_preserves_result(family, seed):
    for case in family(OperandSampler(seed)):
        expected = evaluate_unlowered(case)
        assert_module_result(parse_and_lower(case.to_text(expected.shape)), case, expected)


@parametrize_families
@pytest.mark.parametrize("seed", range(4, 6))
def test_dynamic_sizes_run_and_specialize(family, seed):
    for case in family(OperandSampler(seed)):
        expected, module = evaluate_unlowered(case), parse_and_lower(case.to_text(dynamic=True))
        assert_module_result(module, case, expected)
        module = module if seed % 2 else parse_module(case.to_text(dynamic=True))
        specialize_shapes(module, entry_function(module), [x.shape for x in case.arguments])
        module.verify()
        assert "?" not in str(module)
        assert_module_result(module, case, expected)


def test_cases_cover_every_op():
    sampled = {f"tosa.{case.name}" for family in FAMILIES for case in family(OperandSampler(0))}
    unsampled = {op.name for op in DIALECT.operations} - sampled
    assert unsampled == {"tosa.const", "tosa.const_shape", "tosa.cond_if", "tosa.yield"}


@needs_mlir
@parametrize_families
def test_printed_ir_round_trips_through_mlir_opt(family):
    text = build_static_program(family, 0)
    module = parse_module(text)
    for options in ((), ("--mlir-print-op-generic",)):
        assert parse_module(run_mlir_opt(str(module), *options)).is_structurally_equivalent(module)
    functions = [str(function) for function in parse_and_lower(text).ops]
    run_mlir_opt("\n".join(function for function in functions if "tm_tensor" not in function))


@needs_mlir
@pytest.mark.parametrize(
    "family", [generate_conversion_cases, generate_reduction_cases, generate_window_cases]
)
def test_reference_matches_mlir_lowering(family):
    # At the left border of an integer resize, MLIR extrapolates but the specification clamps.
    cases = [c for c in family(OperandSampler(1)) if (c.name, c.dtype) != ("resize", np.int32)]
    passes = "tosa-optional-decompositions,tosa-to-linalg-named,tosa-to-linalg,tosa-to-arith{include-apply-rescale},tosa-to-tensor,canonicalize"
    text = "// -----\n".join(case.to_text(evaluate_unlowered(case).shape) for case in cases)
    output = run_mlir_opt(
        text, f"--pass-pipeline=builtin.module(func.func({passes}))", "--split-input-file"
    )
    for case, module_text in zip(cases, output.split("// -----"), strict=True):
        assert_module_result(parse_module(module_text), case, evaluate_unlowered(case))


def test_dynamic_size_of_one_is_broadcast():
    case = TosaCase("add", [np.ones((3, 2), np.float32), np.ones((3, 2), np.float32)])
    text = case.to_text(dynamic=True)
    case.operands[0] = np.array([[1, 2]], np.float32)
    module = parse_module(text)
    specialize_shapes(module, entry_function(module), [(1, 2), (3, 2)])
    module.verify()
    assert_module_result(module, case, np.array([[2, 3]] * 3, np.float32))
    assert_module_result(parse_and_lower(text), case, np.array([[2, 3]] * 3, np.float32))


@pytest.mark.parametrize(
    ("op", "message"),
    [
        ("tosa.add %a, %b : (A, B) -> A", "shapes are not compatible"),
        ("tosa.reduce_sum %a {axis = 3 : i32} : (A) -> A", "axis 3 is out of range"),
        ("tosa.reduce_sum %a {axis = 1 : i32} : (A) -> A", "the result is tensor<1x1x3xf32>"),
        ("tosa.transpose %a {perms = array<i32: 0, 1, 1>} : (A) -> A", "must be a permutation"),
        ("tosa.matmul %a, %a, %z, %z : (A, A, Z, Z) -> A", "sizes 2 and 3 must be equal"),
        ("tosa.matmul %z, %a, %z, %z : (Z, A, Z, Z) -> A", "ranks"),
        ("tosa.reshape %a, %s : (A, !tosa.shape<3>) -> A", "cannot reshape"),
        ("tosa.slice %a, %s, %s : (A, !tosa.shape<3>, !tosa.shape<3>) -> A", "is out of bounds"),
        ("tosa.bitwise_and %a, %a : (A, A) -> A", "element type f32 is not supported"),
    ],
)
def test_invalid_op_error_reports_name_and_location(op, message):
    text = f"""func.func @main(%a: A, %b: B, %z: Z) {{
      %s = tosa.const_shape {{values = dense<[1, 2, 2]> : tensor<3xindex>}} : () -> !tosa.shape<3>
      %r = {op}
      return
    }}"""
    for letter, shape in {"A": "1x2x3", "B": "1x3x3", "Z": "1"}.items():
        text = text.replace(letter, f"tensor<{shape}xf32>")
    with pytest.raises(InputError, match=f"<text>:3: {op.split()[0]}: .*{message}"):
        parse_and_lower(text)


@pytest.mark.parametrize("index", [-1, 2])
def test_gather_rejects_out_of_bounds_index(index):
    text = """func.func @main(%v: tensor<1x2x1xf32>, %i: tensor<1x1xi32>) -> tensor<1x1x1xf32> {
      %r = tosa.gather %v, %i : (tensor<1x2x1xf32>, tensor<1x1xi32>) -> tensor<1x1x1xf32>
      return %r : tensor<1x1x1xf32>
    }"""
    for module in (parse_module(text), parse_and_lower(text)):
        with pytest.raises(RunError, match="<text>:2: "):
            evaluate(module, [np.zeros((1, 2, 1), np.float32), np.array([[index]], np.int32)])


@pytest.mark.parametrize("flag", [False, True])
def test_cond_if_selects_branch(flag):
    text = """func.func @main(%c: tensor<i1>, %x: tensor<2xf32>) -> tensor<2xf32> {
      %r = tosa.cond_if %c : tensor<i1> -> tensor<2xf32> {
        %y = tosa.abs %x : (tensor<2xf32>) -> tensor<2xf32>
        tosa.yield %y : tensor<2xf32>
      } else {
        tosa.yield %x : tensor<2xf32>
      }
      return %r : tensor<2xf32>
    }"""
    for module in (parse_module(text), parse_and_lower(text)):
        (result,) = evaluate(module, [np.array(flag), np.array([-1, 2], np.float32)])
        assert result.tolist() == [1 if flag else -1, 2]


def test_upstream_op_classes_are_evaluated_and_lowered():
    vector = builtin.TensorType(builtin.f32, [2])
    block = Block(arg_types=[vector])
    total = tosa.AddOp.create(operands=[block.args[0]] * 2, result_types=[vector])
    block.add_ops([total, func.ReturnOp(total)])
    module = builtin.ModuleOp([func.FuncOp("main", ([vector], [vector]), Region(block))])
    for _ in range(2):
        assert evaluate(module, [np.array([1, 2], np.float32)])[0].tolist() == [2, 4]
        lower_to_linalg(module)


def test_upstream_xdsl_lacks_tosa_ops_and_batched_matmul():
    assert {op.name for op in tosa.TOSA.operations} < {op.name for op in DIALECT.operations}
    context = Context()
    for dialect in (builtin.Builtin, func.Func, tosa.TOSA):
        context.load_dialect(dialect)
    text = """func.func @f(%a: T, %z: tensor<1xf32>) {
      %r = tosa.matmul %a, %a, %z, %z : (T, T, tensor<1xf32>, tensor<1xf32>) -> T
      return
    }""".replace("T", "tensor<2x3x3xf32>")
    parse_module(text)
    with pytest.raises((ParseError, VerifyException)):
        Parser(context, text).parse_module().verify()
