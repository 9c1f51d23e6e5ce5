"""Regression tests for bugs found by random programs or by reading MLIR's op definitions."""

import numpy as np
import pytest
from random_programs.builder import DTYPES, ProgramArgument, TensorValue
from random_programs.checks import check_passes, check_program
from random_programs.generator import RandomCase

import xdsl_shard
from xdsl_shard.api.pipeline import Pipeline
from xdsl_shard.reference import evaluate

ROWS = "%rows = shard.sharding @grid split_axes = [[0]] : !shard.sharding"


def check_all_stages(signature, body, inputs, expected, grid=(3,)):
    """Assert that the reference and every stage return `expected`. `body` must define `%r`."""
    shape, result = "x".join(map(str, grid)), signature.rpartition("-> ")[2]
    text = f"""shard.grid @grid(shape = {shape})
    func.func @main{signature} {{\n{ROWS}\n{body}\nreturn %r : {result}\n}}"""
    module = xdsl_shard.parse_module(text)
    assert np.asarray(evaluate(module, inputs)[0]).tobytes() == expected.tobytes()
    arguments = [ProgramArgument("", "", lambda _, x=x: x) for x in inputs]
    element = next(name for name, dtype in DTYPES.items() if dtype == expected.dtype)
    case = RandomCase(text, grid, arguments, [TensorValue("%r", expected.shape, element)], [None])
    check_passes(case, reparse=True)
    check_program(case)


@pytest.mark.parametrize(
    "wrapped",
    [
        "scf.execute_region -> tensor<6xi64> {{ {} }}",
        "scf.index_switch %n -> tensor<6xi64> case 1 {{ {} }} default {{ scf.yield %x : tensor<6xi64> }}",
        "scf.index_switch %n -> tensor<6xi64> case 2 {{ scf.yield %x : tensor<6xi64> }} default {{ {} }}",
    ],
)
def test_cost_counts_collectives_in_execute_region_and_index_switch(wrapped):
    reverse = """%y = tosa.reverse %x {axis = 0 : i32} : (tensor<6xi64>) -> tensor<6xi64>
      %z = shard.shard %y to %rows : tensor<6xi64>
      scf.yield %z : tensor<6xi64>"""
    body = f"%x = shard.shard %a to %rows : tensor<6xi64>\n%r = {wrapped.format(reverse)}"
    signature = "(%a: tensor<6xi64>, %n: index) -> tensor<6xi64>"
    check_all_stages(signature, body, [np.arange(6), 1], np.arange(6)[::-1])


def test_strided_result_has_destination_size():
    body = """%e = tensor.empty(%n) : tensor<?xi64>
      %nine = arith.constant 9 : i64
      %f = linalg.fill ins(%nine : i64) outs(%e : tensor<?xi64>) -> tensor<?xi64>
      %g = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (2 * i + 1)>], iterator_types = ["parallel"]}
          ins(%a : tensor<2xi64>) outs(%f : tensor<?xi64>) {
      ^bb0(%p: i64, %q: i64):
        linalg.yield %p : i64
      } -> tensor<?xi64>
      %halos = shard.sharding @grid split_axes = [[0]] halo_sizes = [0, 1] : !shard.sharding
      %r = shard.shard %g to %halos : tensor<?xi64>"""
    signature = "(%a: tensor<2xi64>, %n: index) -> tensor<?xi64>"
    check_all_stages(signature, body, [np.array([1, 2]), 5], np.array([9, 1, 9, 2, 9]))


def test_pad_of_dynamic_dim_with_halos_on_another_dim():
    body = """%x = shard.shard %a to %rows : tensor<6x?xi64>
      %seven = arith.constant 7 : i64
      %p = tensor.pad %x low[1, 2] high[1, 0] {
      ^bb0(%i: index, %j: index):
        tensor.yield %seven : i64
      } : tensor<6x?xi64> to tensor<8x?xi64>
      %wider = shard.sharding @grid split_axes = [[0]] sharded_dims_offsets = [0, 5, 8] : !shard.sharding
      %r = shard.shard %p to %wider : tensor<8x?xi64>"""
    x = np.arange(18).reshape(6, 3)
    expected = np.pad(x, [(1, 1), (2, 0)], constant_values=7)
    check_all_stages("(%a: tensor<6x?xi64>) -> tensor<8x?xi64>", body, [x], expected, grid=(2,))


def test_loop_invariant_factor_in_sum_preserves_nan():
    body = """%x = shard.shard %a to %rows : tensor<3xf64>
      %zero = arith.constant dense<0.0> : tensor<f64>
      %r = linalg.generic {indexing_maps = [affine_map<(k) -> (k)>, affine_map<(k) -> (0)>, affine_map<(k) -> ()>], iterator_types = ["reduction"]}
          ins(%x, %b : tensor<3xf64>, tensor<1xf64>) outs(%zero : tensor<f64>) {
      ^bb0(%p: f64, %q: f64, %total: f64):
        %product = arith.mulf %p, %q : f64
        %sum = arith.addf %total, %product : f64
        linalg.yield %sum : f64
      } -> tensor<f64>"""
    module = xdsl_shard.parse_module(f"""shard.grid @grid(shape = 3)
      func.func @main(%a: tensor<3xf64>, %b: tensor<1xf64>) -> tensor<f64> {{
      {ROWS}\n{body}\nreturn %r : tensor<f64> }}""")
    inputs = [np.array([1.0, 0.0, 2.0]), np.array([np.inf])]
    assert np.isnan(evaluate(module, inputs)[0])
    assert np.isnan(xdsl_shard.compile(module)(*inputs)[0].gather())


@pytest.mark.parametrize("element", ["ui8", "complex<f32>"])
def test_halos_support_types_without_arith_zero_constant(element):
    tensor, x = f"tensor<5x{element}>", np.arange(5).astype(DTYPES[element])
    body = f"""%x = shard.shard %a to %rows : {tensor}
      %halos = shard.sharding @grid split_axes = [[0]] halo_sizes = [1, 1] : !shard.sharding
      %r = shard.shard %x to %halos annotate_for_users : {tensor}"""
    check_all_stages(f"(%a: {tensor}) -> {tensor}", body, [x], x)


SCALARS = [
    # In an FMA the intermediate product does not overflow, and the sum is rounded once.
    ("math.fma", "f64 f64 f64 f64", [1e308, 10, -np.inf], -np.inf),
    ("math.fma", "f64 f64 f64 f64", [2.0**1023, 2, -(2.0**1023)], 2.0**1023),
    ("math.fma", "f64 f64 f64 f64", [2.0**1020, 1 + 2**-52, -(2.0**1020)], 2.0**968),
    ("math.fma", "f32 f32 f32 f32", [1 + 2**-12, 1 + 2**-12, 2**-80], 1 + 2**-11 + 2**-23),
    ("math.fma", "bf16 bf16 bf16 bf16", [1 + 2**-4, 1 + 2**-4, 2**-80], 1 + 2**-3 + 2**-7),
    ("math.fma", "bf16 bf16 bf16 bf16", [-1 - 2**-4, 1 + 2**-4, 2**-80], -1 - 2**-3),
    ("math.fpowi", "f64 i64 f64", [-1, 2**62 + 1], -1),
    ("arith.sitofp", "i64 bf16", [2**62 + 2**54 + 1], 2.0**62 + 2**55),
    ("arith.sitofp", "i64 bf16", [-(2**62) - 3 * 2**54 + 1], -(2.0**62) - 2**55),
    ("arith.uitofp", "i64 bf16", [-(2**63) + 2**55 + 1], 2.0**63 + 2**56),
    ("arith.fptoui", "f32 i8", [-3], 0),
    ("arith.fptosi", "f32 i32", [np.inf], 2**31 - 1),
]


@pytest.mark.parametrize(("name", "elements", "operands", "result"), SCALARS)
def test_scalar_op_rounds_and_saturates_correctly(name, elements, operands, result):
    *operand_types, result_type = types = [f"tensor<35x{element}>" for element in elements.split()]
    *inputs, expected = map(
        np.full, [35] * len(types), [*operands, result], map(DTYPES.get, elements.split())
    )
    names = [f"%a{index}" for index in range(len(inputs))]
    parameters = ", ".join(map(": ".join, zip(names, operand_types)))
    module = xdsl_shard.parse_module(f"""func.func @main({parameters}) -> {result_type} {{
      %r = "{name}"({", ".join(names)}) : ({", ".join(operand_types)}) -> {result_type}
      return %r : {result_type}
    }}""")
    assert evaluate(module, inputs)[0].tolist() == expected.tolist()
    assert xdsl_shard.compile(module)(*inputs)[0].gather().tolist() == expected.tolist()


def test_matmul_with_splat_operand():
    body = """%ones = arith.constant dense<1.0> : tensor<12x12xf32>
      %r = linalg.matmul ins(%ones, %a : tensor<12x12xf32>, tensor<12x37xf32>) outs(%a : tensor<12x37xf32>) -> tensor<12x37xf32>"""
    a = np.arange(12 * 37, dtype=np.float32).reshape(12, 37)
    check_all_stages("(%a: tensor<12x37xf32>) -> tensor<12x37xf32>", body, [a], a + a.sum(0))


def test_fill_rng_keeps_global_indices_after_ir_round_trip():
    text = f"""shard.grid @grid(shape = 3)
    func.func @main(%a: tensor<6x2xf64>, %low: f64, %high: f64, %seed: i32) -> tensor<6x2xf64> {{
      {ROWS}
      %x = linalg.fill_rng_2d ins(%low, %high, %seed : f64, f64, i32) outs(%a : tensor<6x2xf64>) -> tensor<6x2xf64>
      %r = shard.shard %x to %rows : tensor<6x2xf64>
      return %r : tensor<6x2xf64>
    }}"""
    (expected,) = evaluate(xdsl_shard.parse_module(text), [np.zeros((6, 2)), 1.0, 9.0, 5])
    partitioned_text = str(Pipeline(xdsl_shard.parse_module(text)).lower_to("partitioned"))
    program = xdsl_shard.compile(xdsl_shard.parse_module(partitioned_text), spmd=True)
    (result,) = program(np.zeros((3, 2, 2)), [1.0] * 3, [9.0] * 3, [5] * 3)
    np.testing.assert_array_equal(np.concatenate(list(result.shards.values())), expected)


def test_overlapping_subslices_of_slice_with_dynamic_offset():
    body = """%x = shard.shard %a to %rows : tensor<9x9xi32>
      %s = tensor.extract_slice %x[0, %at] [9, 6] [1, 1] : tensor<9x9xi32> to tensor<9x6xi32>
      %inner = tensor.extract_slice %s[2, 1] [7, 4] [1, 1] : tensor<9x6xi32> to tensor<7x4xi32>
      %y = tensor.insert_slice %inner into %s[1, 1] [7, 4] [1, 1] : tensor<7x4xi32> into tensor<9x6xi32>
      %columns = shard.sharding @grid split_axes = [[], [1]] : !shard.sharding
      %r = shard.shard %y to %columns : tensor<9x6xi32>"""
    a = np.arange(81, dtype=np.int32).reshape(9, 9)
    expected = a[:, 2:8].copy()
    expected[1:8, 1:5] = a[2:9, 3:7]
    check_all_stages(
        "(%a: tensor<9x9xi32>, %at: index) -> tensor<9x6xi32>", body, [a, 2], expected, (2, 3)
    )


@pytest.mark.parametrize("inside", ["", "%t = shard.shard %x to %rows : !t"])
def test_annotation_on_loop_result_determines_layout(inside):
    text = f"""!t = tensor<?xf32>
    shard.grid @grid(shape = 3)
    func.func @main(%a: !t, %one: index, %n: index) -> !t {{
      {ROWS}
      %y = scf.for %i = %one to %n step %one iter_args(%x = %a) -> (!t) {{
        {inside}
        %z = arith.addf %x, %x : !t
        scf.yield %z : !t
      }}
      %cuts = shard.sharding @grid split_axes = [[0]] sharded_dims_offsets = [0, 4, 4, 6] : !shard.sharding
      %r = shard.shard %y to %cuts : !t
      return %r : !t
    }}"""
    partitioning = Pipeline(xdsl_shard.parse_module(text))
    partitioning.lower_to("partitioned")
    (span,) = partitioning.partitioning.signatures["main"].results[0].spans
    assert span.bounds == ((0, 4), (4, 4), (4, 6))
    (result,) = xdsl_shard.compile(xdsl_shard.parse_module(text))(np.arange(6.0), 1, 3)
    assert [shard.tolist() for shard in result.shards.values()] == [[0, 4, 8, 12], [], [16, 20]]


@pytest.mark.parametrize("stage", [None, "annotated"], ids=["propagated", "partition alone"])
def test_shard_offsets_do_not_propagate_to_growing_loop_carried_tensor(stage):
    text = """shard.grid @grid(shape = 3)
    func.func @main(%a: tensor<5xf32>) -> tensor<9xf32> {
      %cuts = shard.sharding @grid split_axes = [[0]] sharded_dims_offsets = [0, 0, 4, 5] : !shard.sharding
      %x = shard.shard %a to %cuts : tensor<5xf32>
      %open = tensor.cast %x : tensor<5xf32> to tensor<?xf32>
      %one = arith.constant 1 : index
      %three = arith.constant 3 : index
      %y = scf.for %i = %one to %three step %one iter_args(%t = %open) -> (tensor<?xf32>) {
        %front = arith.constant dense<7.0> : tensor<2xf32>
        %longer = tensor.concat dim(0) %front, %t : (tensor<2xf32>, tensor<?xf32>) -> tensor<?xf32>
        scf.yield %longer : tensor<?xf32>
      }
      %r = tensor.cast %y : tensor<?xf32> to tensor<9xf32>
      return %r : tensor<9xf32>
    }"""
    pipeline = Pipeline(xdsl_shard.parse_module(text))
    pipeline.stage = stage
    program = xdsl_shard.compile(pipeline.lower_to("partitioned"), spmd=True)
    (result,) = program(np.split(np.arange(5.0), [0, 4]))
    assert np.concatenate(list(result.shards.values())).tolist() == [7, 7, 7, 7, 0, 1, 2, 3, 4]


def test_annotation_on_folded_branch_does_not_conflict_with_plan():
    text = f"""shard.grid @grid(shape = 3)
    func.func @main(%a: tensor<?xf32>) -> tensor<?xf32> {{
      {ROWS}
      %true = arith.constant true
      %x = scf.if %true -> tensor<?xf32> {{
        scf.yield %a : tensor<?xf32>
      }} else {{
        %b = arith.negf %a : tensor<?xf32>
        scf.yield %b : tensor<?xf32>
      }}
      %r = shard.shard %x to %rows : tensor<?xf32>
      return %r : tensor<?xf32>
    }}"""
    program = xdsl_shard.compile(
        xdsl_shard.parse_module(text), xdsl_shard.Plan({"x": 3}, {"a": []})
    )
    (result,) = program(np.arange(4.0))
    assert [shard.tolist() for shard in result.shards.values()] == [[0], [1], [2, 3]]


@pytest.mark.parametrize(
    "power",
    [
        "math.powf %x, %half : tensor<3xf32>",
        "tosa.pow %x, %one_half : (tensor<3xf32>, tensor<1xf32>) -> tensor<3xf32>",
    ],
)
def test_pow_one_half_is_not_rewritten_to_sqrt(power):
    body = f"""%x = shard.shard %a to %rows : tensor<3xf32>
      %half = arith.constant dense<0.5> : tensor<3xf32>
      %one_half = arith.constant dense<0.5> : tensor<1xf32>
      %r = {power}"""
    inputs, expected = np.float32([-0.0, -np.inf, 4]), np.float32([0, np.inf, 2])
    check_all_stages("(%a: tensor<3xf32>) -> tensor<3xf32>", body, [inputs], expected)


def test_collapse_shape_preserves_dynamic_size_of_empty_tensor():
    body = """%x = shard.shard %a to %rows : tensor<?x2x5x0xi64>
      %y = tensor.collapse_shape %x [[0, 1], [2], [3]] : tensor<?x2x5x0xi64> into tensor<?x5x0xi64>
      %r = tensor.collapse_shape %y [[0, 1], [2]] : tensor<?x5x0xi64> into tensor<?x0xi64>"""
    signature = "(%a: tensor<?x2x5x0xi64>) -> tensor<?x0xi64>"
    check_all_stages(signature, body, [np.zeros((4, 2, 5, 0), int)], np.zeros((40, 0), int))


def test_recursion_with_constant_base_case_preserves_caller_values():
    t = "tensor<4xi64>"
    text = f"""func.func @main(%x: {t}, %again: i1) -> {t} {{
      %no = arith.constant false
      %a = arith.addi %x, %x : {t}
      %r = scf.if %again -> {t} {{
        %b = func.call @main(%a, %no) : ({t}, i1) -> {t}
        %c = arith.addi %a, %b : {t}
        scf.yield %c : {t}
      }} else {{
        scf.yield %a : {t}
      }}
      return %r : {t}
    }}"""
    (result,) = xdsl_shard.compile(xdsl_shard.parse_module(text))(np.arange(4), True)
    assert result.gather().tolist() == [0, 6, 12, 18]


def test_scatter_result_gets_halos_along_dynamic_dim():
    body = """%three = arith.constant 3 : index
      %part = tensor.extract_slice %a[0, 0, 0] [2, 1, %three] [1, 1, 1] : tensor<?x?x?xi64> to tensor<2x?xi64>
      %row = arith.constant dense<1> : tensor<1x1xi64>
      %y = tm_tensor.scatter {dimension_map = array<i64: 0>} unique_indices(false)
          ins(%new, %row : tensor<1x?xi64>, tensor<1x1xi64>) outs(%part : tensor<2x?xi64>) {
      ^bb0(%p: i64, %q: i64):
        tm_tensor.yield %p : i64
      } -> tensor<2x?xi64>
      %halos = shard.sharding @grid split_axes = [[], [0]] halo_sizes = [4, 1] : !shard.sharding
      %r = shard.shard %y to %halos : tensor<2x?xi64>"""
    signature = "(%a: tensor<?x?x?xi64>, %new: tensor<1x?xi64>) -> tensor<2x?xi64>"
    inputs = [np.arange(8).reshape(2, 1, 4), np.array([[7, 8, 9]])]
    check_all_stages(signature, body, inputs, np.array([[0, 1, 2], [7, 8, 9]]), grid=(2,))
