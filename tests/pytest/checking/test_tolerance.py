"""`check` rejects wrong elements, and accepts those that differ only by rounding."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from xdsl.irdl import IRDLOperation, irdl_op_definition, operand_def, result_def, traits_def
from xdsl.parser import Parser

import xdsl_shard
from xdsl_shard import NumpySemantics, Plan, ShardingRule
from xdsl_shard.runtime import numpy_collectives

DTYPES = {"f64": np.float64, "f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


class Argsort(NumpySemantics):
    def evaluate(self, op, x):
        return (np.argsort(x, axis=1, kind="stable"),)


class RmsNorm(NumpySemantics):
    def evaluate(self, op, x):
        x = x.astype(np.float32)
        return (x / np.sqrt(np.mean(x * x, axis=1, keepdims=True)),)


@irdl_op_definition
class WrongArgsortOp(IRDLOperation):
    """An argsort whose sharding rule incorrectly omits `whole="j"`."""

    name = "wrong.argsort"
    x = operand_def()
    result = result_def()
    traits = traits_def(ShardingRule("ij->ij"), Argsort())


@irdl_op_definition
class WrongRmsNormOp(IRDLOperation):
    """An RMS norm whose sharding rule incorrectly omits `whole="j"`."""

    name = "wrong.rms_norm"
    x = operand_def()
    result = result_def()
    traits = traits_def(ShardingRule("ij->ij"), RmsNorm())


def compile_function(argument_type, result_type, body, split=([], "d"), device_count=2):
    """Compile `body`, which computes `%y` from `%x`."""
    context = xdsl_shard.make_context()
    context.load_op(WrongArgsortOp)
    context.load_op(WrongRmsNormOp)
    text = f"""func.func @main(%x: {argument_type}) -> {result_type} {{
      {body}
      return %y : {result_type}
    }}"""
    plan = Plan({"d": device_count}, {"x": list(split)})
    return xdsl_shard.compile(Parser(context, text).parse_module(), plan)


def compile_after_sum(shape, element, result_type, body):
    """Compile `body`, which reads `%sums`: the sums over the last dimension of a 3-D `%x`."""
    rows, columns, _ = shape
    argument_type = f"tensor<{'x'.join(map(str, shape))}x{element}>"
    sums_type = f"tensor<{rows}x{columns}x{element}>"
    body = f"""%zero = arith.constant dense<0.0> : SUMS
      %sums = linalg.reduce {{arith.addf}} ins(%x : {argument_type}) outs(%zero : SUMS) dimensions = [2]
      {body}""".replace("SUMS", sums_type)
    return compile_function(
        argument_type, result_type.replace("SUMS", sums_type), body, ([], [], "d"), 3
    )


def compile_argmax(shape, element="f32", dialect="tosa"):
    result_type, maxima_type = f"tensor<{shape[0]}xi32>", f"tensor<{shape[0]}x{element}>"
    body = f"%y = tosa.argmax %sums {{axis = 1 : i32}} : (SUMS) -> {result_type}"
    if dialect == "linalg":
        body = f"""%lowest = arith.constant dense<-1000.0> : {maxima_type}
          %first = arith.constant dense<0> : {result_type}
          %maxima, %y = linalg.generic {{indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i)>], iterator_types = ["parallel", "reduction"]}} ins(%sums : SUMS) outs(%lowest, %first : {maxima_type}, {result_type}) {{
          ^bb0(%key: {element}, %best: {element}, %best_index: i32):
            %j = linalg.index 1 : index
            %index = arith.index_cast %j : index to i32
            %maximum = arith.maximumf %key, %best : {element}
            %is_greater = arith.cmpf ogt, %key, %best : {element}
            %selected = arith.select %is_greater, %index, %best_index : i32
            linalg.yield %maximum, %selected : {element}, i32
          }} -> ({maxima_type}, {result_type})"""
    return compile_after_sum(shape, element, result_type, body)


def compile_argsort(shape, element="f32"):
    rows, columns, _ = shape
    indices_type = f"tensor<{rows}x{columns}xi64>"
    body = f"""%empty = tensor.empty() : {indices_type}
      %iota = linalg.generic {{indexing_maps = [affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]}} outs(%empty : {indices_type}) {{
      ^bb0(%unused: i64):
        %j = linalg.index 1 : index
        %index = arith.index_cast %j : index to i64
        linalg.yield %index : i64
      }} -> {indices_type}
      %sorted:2 = tm_tensor.sort dimension(1) outs(%sums, %iota : SUMS, {indices_type}) {{
      ^bb0(%a: {element}, %b: {element}, %i: i64, %k: i64):
        %is_ordered = arith.cmpf ole, %a, %b : {element}
        tm_tensor.yield %is_ordered : i1
      }} -> SUMS, {indices_type}
      %y = arith.trunci %sorted#1 : {indices_type} to tensor<{rows}x{columns}xi32>"""
    return compile_after_sum(shape, element, f"tensor<{rows}x{columns}xi32>", body)


def draw_normal(shape, element="f32"):
    return np.random.default_rng(0).normal(size=shape).astype(DTYPES[element])


def draw_near_ties(shape):
    """
    Return an array whose `[i, j, :]` slices are permutations of each other for a fixed `i`, so that
    their sums differ only by rounding.
    """
    terms = np.broadcast_to(draw_normal((shape[0], 1, shape[2])), shape)
    return np.random.default_rng(1).permuted(terms, axis=2)


def is_accepted(program, x, expected):
    (result,) = xdsl_shard.check(program, x, expect=[np.asarray(expected)]).results
    assert result.reference.mismatch is None
    return result.passed


@pytest.mark.parametrize("element", DTYPES)
def test_large_element_does_not_mask_errors_in_small_elements(element):
    tensor_type = f"tensor<4x{element}>"
    program = compile_function(tensor_type, tensor_type, f"%y = math.exp %x : {tensor_type}", ["d"])
    x = np.array([-8, 1, 2, 10 if element == "f16" else 20], np.float64)
    expected = np.exp(x)
    assert is_accepted(program, x, expected)
    assert not is_accepted(program, x, [-999, -999, -999, expected[3]])
    relative_error = {"f64": 1e-10, "f32": 1e-4, "f16": 1e-2, "bf16": 6e-2}[element]
    for factor in (0, np.nan, np.inf, 1 + relative_error):
        assert not is_accepted(program, x, expected * [factor, 1, 1, 1])


def test_non_finite_values_must_match():
    tensor_type = "tensor<4xf32>"
    program = compile_function(tensor_type, tensor_type, f"%y = math.log %x : {tensor_type}", ["d"])
    x, expected = np.array([-1, 0, np.inf, 1]), np.array([np.nan, -np.inf, np.inf, 0])
    assert is_accepted(program, x, expected)
    for index, value in [(0, 0), (0, np.inf), (1, np.inf), (1, -3e38), (2, np.nan), (3, 1e-20)]:
        assert not is_accepted(program, x, np.where(np.arange(4) == index, value, expected))


@pytest.mark.parametrize("element", DTYPES)
def test_tolerance_scales_per_row(element):
    shape = (8, 16, 96)
    program = compile_after_sum(shape, element, "SUMS", "%y = arith.negf %sums : SUMS")
    x = (draw_normal(shape) * np.logspace(-4, 3, 8)[:, None, None]).astype(DTYPES[element])
    expected = -x.astype(np.float64).sum(axis=2)
    assert is_accepted(program, x, expected)
    expected[0] = expected[0, ::-1]
    assert not is_accepted(program, x, expected)


@pytest.mark.parametrize(
    ("op", "element", "result_element"), [("argsort", "f32", "i64"), ("rms_norm", "bf16", "bf16")]
)
def test_incorrect_sharding_rule_fails_check(op, element, result_element):
    argument_type, result_type = (f"tensor<16x512x{name}>" for name in (element, result_element))
    body = f'%y = "wrong.{op}"(%x) : ({argument_type}) -> {result_type}'
    program = compile_function(argument_type, result_type, body)
    report = xdsl_shard.check(program, draw_normal((16, 512), element))
    assert not report
    assert (report.divergence.stage, report.divergence.producer_name) == (
        "partitioned",
        f"wrong.{op}",
    )


@pytest.mark.parametrize("element", ["f32", "bf16"])
def test_argmax_rejects_all_zero_indices(element):
    shape = (32, 8, 24)
    program, x = compile_argmax(shape, element), draw_normal(shape, element)
    assert is_accepted(program, x, x.astype(np.float64).sum(axis=2).argmax(axis=1))
    assert not is_accepted(program, x, np.zeros(32, np.int32))


@pytest.mark.parametrize(("element", "dialect"), [("f64", "tosa"), ("f32", "linalg")])
def test_argmax_of_near_ties_accepts_only_tied_indices(element, dialect):
    shape = (2, 50, 48)
    program, x = compile_argmax(shape, element, dialect), draw_near_ties(shape)
    x[:, 20] -= 0.001
    x[1, 7] += 0.001
    assert is_accepted(program, x, [49, 7])
    for wrong_indices in ([20, 7], [50, 7], [-1, 7], [49, 8]):
        assert not is_accepted(program, x, wrong_indices)


def test_exact_ties_must_be_broken_by_index():
    shape = (1, 4, 6)
    x = np.ones(shape, np.float32)
    assert not is_accepted(compile_argmax(shape), x, [3])
    assert not is_accepted(compile_argsort(shape), x, [[1, 0, 2, 3]])


def test_argsort_of_near_ties_accepts_only_permutations_of_tied_indices():
    shape = (1, 6, 48)
    program, x = compile_argsort(shape), draw_near_ties(shape)
    x[:, 3:] += 0.001
    assert is_accepted(program, x, [[2, 0, 1, 5, 4, 3]])
    assert is_accepted(program, x, [[0, 1, 2, 3, 4, 5]])
    assert not is_accepted(program, x, [[0, 1, 3, 2, 4, 5]])
    assert not is_accepted(program, x, [[0, 0, 0, 3, 3, 3]])


@pytest.mark.parametrize("element", ["f32", "bf16"])
def test_long_argsort_is_accepted(element):
    shape = (2, 4000, 12)
    x = draw_normal(shape, element)
    expected = x.astype(np.float64).sum(axis=2).argsort(axis=1)
    assert is_accepted(compile_argsort(shape, element), x, expected)


def test_only_booleans_near_the_threshold_may_differ():
    shape = (50, 100, 12)
    body = "%y = arith.cmpf ogt, %sums, %zero : SUMS"
    program, x = compile_after_sum(shape, "f32", "tensor<50x100xi1>", body), draw_normal(shape)
    x[1:] -= x[1:].mean(axis=2, keepdims=True)
    expected = x.astype(np.float64).sum(axis=2) > 0
    assert is_accepted(program, x, expected)
    expected[0, 0] ^= True
    assert not is_accepted(program, x, expected)


def test_quantized_sum_may_differ_by_rounding_error():
    shape, result_type = (20, 50, 12), "tensor<20x50xi32>"
    body = f"%y = arith.fptosi %sums : SUMS to {result_type}"
    program, x = compile_after_sum(shape, "f32", result_type, body), draw_normal(shape) * 1e7
    x[0] /= 1e6
    expected = x.astype(np.float64).sum(axis=2).astype(np.int32)
    assert is_accepted(program, x, expected)
    expected[0, 0] += 1
    assert not is_accepted(program, x, expected)


@pytest.mark.parametrize("shape", [(300, 300, 6), (1, 4, 60_000)])
def test_cancellation_in_sums_is_accepted(shape):
    program = compile_after_sum(shape, "f32", "SUMS", "%y = arith.negf %sums : SUMS")
    x = np.sort(draw_normal(shape), axis=2)
    x -= x.mean(axis=2, keepdims=True)
    assert is_accepted(program, x, -x.astype(np.float64).sum(axis=2))


def test_cancellation_in_linalg_body_is_accepted():
    tensor_type = "tensor<1000xf32>"
    body = f"""%one = arith.constant 1.0 : f32
      %y = linalg.map ins(%x : {tensor_type}) outs(%x : {tensor_type}) (%a: f32, %unused: f32) {{
        %tanh = math.tanh %a : f32
        %difference = arith.subf %one, %tanh : f32
        linalg.yield %difference : f32
      }}"""
    x = np.linspace(0, 12, 1000, dtype=np.float32)
    expected = 1 - np.tanh(x.astype(np.float64))
    assert is_accepted(compile_function(tensor_type, tensor_type, body, ["d"]), x, expected)


@pytest.mark.parametrize("is_continuous", [False, True])
def test_error_estimate_covers_every_element_of_large_tensor(is_continuous):
    shape = (200, 1000, 3)
    x = draw_normal(shape, "bf16")
    sums = x.astype(np.float64).sum(axis=2)
    body, expected = "%y = math.floor %sums : SUMS", np.floor(sums)
    if is_continuous:
        body = """%powers = math.exp %sums : SUMS
          %offset = arith.constant dense<1.5> : SUMS
          %y = arith.subf %powers, %offset : SUMS"""
        expected = np.exp(sums) - 1.5
    assert is_accepted(compile_after_sum(shape, "bf16", "SUMS", body), x, expected)


def test_check_terminates_on_convergence_loop():
    tensor_type = "tensor<64xf32>"
    body = f"""%half = arith.constant dense<0.5> : {tensor_type}
      %false = arith.constant dense<false> : tensor<i1>
      %y = scf.while (%old = %x) : ({tensor_type}) -> {tensor_type} {{
        %halved = arith.mulf %old, %half : {tensor_type}
        %new = arith.addf %halved, %x : {tensor_type}
        %changed = arith.cmpf one, %old, %new : {tensor_type}
        %any = linalg.reduce {{arith.ori}} ins(%changed : tensor<64xi1>) outs(%false : tensor<i1>) dimensions = [0]
        %continues = tensor.extract %any[] : tensor<i1>
        scf.condition(%continues) %new : {tensor_type}
      }} do {{
      ^bb0(%next: {tensor_type}):
        scf.yield %next : {tensor_type}
      }}"""
    x = draw_normal(64)
    assert not is_accepted(compile_function(tensor_type, tensor_type, body, ["d"]), x, 2.01 * x)


def test_diagnosis_locates_error_in_small_element(monkeypatch):
    all_reduce = numpy_collectives.all_reduce

    def double_first_element(kind, inputs, outputs):
        received = all_reduce(kind, inputs, outputs)
        outputs[1][0, 0] *= 2
        return received

    monkeypatch.setattr(numpy_collectives, "all_reduce", double_first_element)
    shape = (4, 4, 24)
    program = compile_after_sum(shape, "f32", "SUMS", "%y = arith.negf %sums : SUMS")
    x = draw_normal(shape) * np.array([1e-6, 1, 1, 1e6])[:, None, None]
    divergence = xdsl_shard.check(program, x).divergence
    assert (divergence.producer_name, divergence.mismatch.index) == ("shard.all_reduce", (0, 0))


def test_bf16_model_matches_pytorch_and_rejects_scaled_result():
    directory = Path(__file__).parents[1] / "models/llama_bf16"
    program = xdsl_shard.compile(directory / "model.mlir", directory / "tp.toml")
    inputs = np.load(directory / "inputs.npz")
    arguments = [inputs[f"arg{index}"] for index in range(len(inputs))]
    expected = np.load(directory / "expected.npz")["result0"]
    assert xdsl_shard.check(program, *arguments, expect=[expected])
    assert not xdsl_shard.check(program, *arguments, expect=[1.1 * expected])
