"""The layouts that propagation chooses in straight-line code and control flow."""

import pytest
from programs import count_collectives, run_and_check
from xdsl.context import Context

import xdsl_shard
from xdsl_shard.api.pipeline import Pipeline
from xdsl_shard.transforms.annotate import apply_plan
from xdsl_shard.transforms.partition import partition_module
from xdsl_shard.transforms.propagation import ShardingPropagationPass

MATMUL = """
func.func @main(%x: tensor<{m}x{k}xf32>, %w: tensor<{k}x{n}xf32>) -> tensor<{m}x{n}xf32> {{
  %zero = arith.constant dense<0.0> : tensor<{m}x{n}xf32>
  %r = linalg.matmul ins(%x, %w : tensor<{m}x{k}xf32>, tensor<{k}x{n}xf32>) outs(%zero : tensor<{m}x{n}xf32>) -> tensor<{m}x{n}xf32>
  return %r : tensor<{m}x{n}xf32>
}}"""


def format_layouts(program):
    return [str(layout) for layout in (*program.argument_layouts, *program.result_layouts)]


def test_consistent_operand_split_is_kept_even_if_gather_is_cheaper():
    program = run_and_check(MATMUL.format(m=40, k=2, n=40), {"a": 2}, {"x": [[], "a"]})
    assert count_collectives(program) == {"all_reduce": 1}
    assert format_layouts(program) == ["[[], a]", "[a, []]", "[[], []]"]


@pytest.mark.parametrize(("m", "n", "result"), [(40, 4, "[a, []]"), (4, 40, "[[], a]")])
def test_conflict_reshards_smaller_operand(m, n, result):
    program = run_and_check(MATMUL.format(m=m, k=30, n=n), {"a": 2}, {"x": ["a"], "w": [[], "a"]})
    assert format_layouts(program)[-1] == result
    assert program.bytes_received == [30 * 2 * 4] * 2


CHAIN = """
func.func @main(%a: tensor<8xf32>, %b: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>) {
  %p = arith.negf %a : tensor<8xf32>
  %q = arith.negf %b : tensor<8xf32>
  return %p, %q : tensor<8xf32>, tensor<8xf32>
}"""


@pytest.mark.parametrize(
    ("traversal", "sizes"),
    [
        ("forward", [4, 8, 4, 4]),
        ("backward", [4, 4, 8, 4]),
        ("forward-backward", [4, 4, 4, 4]),
        ("backward-forward", [4, 4, 4, 4]),
    ],
)
def test_traversal_option_limits_propagation_direction(traversal, sizes):
    module = xdsl_shard.parse_module(CHAIN)
    apply_plan(module, xdsl_shard.Plan({"x": 2}, {"a": ["x"]}, {"result1": ["x"]}), module.ops.last)
    ShardingPropagationPass(traversal).apply(Context(), module)
    signature = partition_module(module).signatures["main"]
    assert [layout.local_shape[0] for layout in signature.arguments + signature.results] == sizes


MULTIPLE_USERS = """
!t = tensor<6x4xf32>
func.func @main(%x: !t, %y: !t) -> (!t, !t, !t) {
  %table = arith.constant dense<[[1.0, 2.0, 3.0, 4.0], [5.0, 6.0, 7.0, 8.0], [9.0, 1.0, 2.0, 3.0],
    [4.0, 5.0, 6.0, 7.0], [8.0, 9.0, 1.0, 2.0], [3.0, 4.0, 5.0, 6.0]]> : !t
  %a = arith.addf %x, %table : !t
  %b = arith.mulf %y, %table : !t
  %c = arith.subf %b, %a : !t
  %d = arith.mulf %a, %b : !t
  return %b, %c, %d : !t, !t, !t
}"""


def test_constant_is_rematerialized_and_shared_value_is_resharded_once():
    results = {"result*": [[], "a"]}
    assert count_collectives(
        run_and_check(MULTIPLE_USERS, {"a": 3}, {"x": ["a"], "y": [[], "a"]}, results)
    ) == {"all_to_all": 1}


CONTROL_FLOW = """
!t = tensor<7x5xf32>
func.func private @twice(%x: !t) -> !t {
  %r = arith.addf %x, %x : !t
  return %r : !t
}
func.func @main(%rows: !t, %columns: !t, %flag: i1) -> (!t, !t) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  %zero = arith.constant dense<0.0> : !t
  %other = func.call @twice(%columns) : (!t) -> !t
  %sum = scf.for %i = %c0 to %c3 step %c1 iter_args(%outer = %zero) -> (!t) {
    %inner = scf.for %j = %c0 to %c3 step %c1 iter_args(%acc = %outer) -> (!t) {
      %a = arith.addf %acc, %rows : !t
      %b = arith.addf %a, %other : !t
      %c = scf.if %flag -> (!t) {
        %doubled = func.call @twice(%b) : (!t) -> !t
        scf.yield %doubled : !t
      } else {
        scf.yield %b : !t
      }
      scf.yield %c : !t
    }
    scf.yield %inner : !t
  }
  %again = func.call @twice(%sum) : (!t) -> !t
  return %again, %other : !t, !t
}"""
CONTROL_FLOW_PLAN = {"grid": {"a": 3}, "arguments": {"rows": ["a"], "columns": [[], "a"]}}


def test_loop_invariant_reshard_is_hoisted():
    program = run_and_check(CONTROL_FLOW, **CONTROL_FLOW_PLAN)
    assert [(x.op, x.count) for x in program.cost().collectives] == [("shard.all_to_all", 1)]


def test_function_is_specialized_once_per_layout():
    plan = xdsl_shard.Plan(**CONTROL_FLOW_PLAN, results={"result0": ["a"]})
    module = Pipeline(xdsl_shard.parse_module(CONTROL_FLOW), plan).lower_to("partitioned")
    types = [
        str(op.args[0].type) for op in module.ops if op.name == "func.func" and len(op.args) == 1
    ]
    assert sorted(types) == ["tensor<7x?xf32>", "tensor<?x5xf32>"]


def test_layout_propagates_through_recursive_call():
    text = """
    func.func @main(%x: tensor<7xf32>, %n: i64) -> tensor<7xf32> {
      %one = arith.constant 1 : i64
      %more = arith.cmpi sgt, %n, %one : i64
      %r = scf.if %more -> (tensor<7xf32>) {
        %less = arith.subi %n, %one : i64
        %y = arith.addf %x, %x : tensor<7xf32>
        %z = func.call @main(%y, %less) : (tensor<7xf32>, i64) -> tensor<7xf32>
        scf.yield %z : tensor<7xf32>
      } else {
        scf.yield %x : tensor<7xf32>
      }
      return %r : tensor<7xf32>
    }"""
    program = run_and_check(text, {"a": 3}, {"x": ["a"]}, inputs=[[1.0] * 7, 4])
    assert (count_collectives(program), str(program.result_layouts[0])) == ({}, "[a]")


NO_RULE = """
func.func @main(%x: tensor<6xf32>) -> tensor<6xf32> {
  %m = bufferization.to_buffer %x : tensor<6xf32> to memref<6xf32>
  %y = bufferization.to_tensor %m : memref<6xf32> to tensor<6xf32>
  return %y : tensor<6xf32>
}"""


def test_op_without_rule_is_replicated_with_warning():
    with pytest.warns(xdsl_shard.ReplicationWarning) as warnings:
        run_and_check(NO_RULE, {"a": 3}, {"x": ["a"]})
    assert "<text>:3: bufferization.to_buffer has no sharding rule" in str(warnings[0].message)
    assert "16 bytes" in str(warnings[0].message)
    with pytest.raises(xdsl_shard.InputError, match="no sharding rule"):
        run_and_check(NO_RULE, {"a": 3}, {"x": ["a"]}, strict=True)


def test_argument_names_keep_numeric_suffix():
    program = run_and_check(
        CHAIN.replace("%a", "%w_1").replace("%b", "%w_2"), {"x": 2}, {"w_2": ["x"]}
    )
    assert format_layouts(program) == ["[[]]", "[x]", "[[]]", "[x]"]
