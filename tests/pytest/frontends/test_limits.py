"""Unsupported function signatures and call depth limits."""

import re
import sys

import numpy as np
import pytest

import xdsl_shard
from xdsl_shard import InputError, Plan, RunError, parse_module
from xdsl_shard.analysis import call_graph
from xdsl_shard.cli import main

TENSOR_TYPE = "tensor<4xf32>"
X = np.float32([1, 2, 3, 4])


@pytest.fixture(autouse=True)
def restore_recursion_limit():
    limit = sys.getrecursionlimit()
    yield
    sys.setrecursionlimit(limit)


@pytest.mark.parametrize("role", ["argument", "result"])
@pytest.mark.parametrize(
    "type_text", ["!stencil.field<?xf64>", "tensor<*xf32>", "tuple<f32>", "!shard.sharding"]
)
def test_unsupported_signature_is_rejected(type_text, role, tmp_path, capsys):
    path = tmp_path / "m.mlir"
    path.write_text(
        f"func.func @main(%x: {type_text}) {{ return }}"
        if role == "argument"
        else f'func.func @main() -> {type_text} {{ %y = "test.op"() : () -> {type_text} return %y : {type_text} }}'
    )
    message = f"m.mlir:1: func.func: {role} 0: type {type_text} is not supported"
    with pytest.raises(InputError, match=re.escape(message)):
        xdsl_shard.compile(path)
    search = ["search", "--grid", "x=2", "-o", str(tmp_path / "plan.toml")]
    for command in (["run"], ["check"], ["explain"], search):
        assert main([*command, str(path)]) == 2
        assert message in capsys.readouterr().err


def build_call_chain(call_count):
    """Return `call_count` chained functions that each negate their argument and call the next."""
    lines = []
    for index in range(call_count):
        name = f"private @f{index}" if index else "@main"
        lines.append(f"""func.func {name}(%x: {TENSOR_TYPE}) -> {TENSOR_TYPE} {{
          %negated = arith.negf %x : {TENSOR_TYPE}
          %y = func.call @f{index + 1}(%negated) : ({TENSOR_TYPE}) -> {TENSOR_TYPE}
          return %y : {TENSOR_TYPE}
        }}""")
    lines.append(
        f"func.func private @f{call_count}(%x: {TENSOR_TYPE}) -> {TENSOR_TYPE} {{ return %x : {TENSOR_TYPE} }}"
    )
    return "\n".join(lines)


@pytest.mark.parametrize("call_count", [251, pytest.param(1999, marks=pytest.mark.slow)])
def test_deep_call_chain_compiles_and_runs(call_count):
    module = parse_module(build_call_chain(call_count))
    assert xdsl_shard.evaluate(module, [X])[0].tolist() == [-1, -2, -3, -4]
    for disable in ((), ["shard-inline"]):
        program = xdsl_shard.compile(module, Plan({"x": 2}, {"x": ["x"]}, {}), disable=disable)
        assert program(X)[0].gather().tolist() == [-1, -2, -3, -4]
        assert program.cost().collectives == []


def test_call_depth_above_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(call_graph, "MAX_CALL_DEPTH", 5)
    parse_module(build_call_chain(5))
    with pytest.raises(InputError, match=r"^<text>:3: func.call: .* the limit is 5 levels"):
        parse_module(build_call_chain(6))


def test_unbounded_recursion_is_a_run_error():
    module = parse_module(build_call_chain(1).replace("call @f1", "call @main"))
    with pytest.raises(RunError, match=r"calls nest too deeply; the limit is \d+ Python frames"):
        xdsl_shard.evaluate(module, [X])
    with pytest.raises(RunError, match="calls nest too deeply"):
        xdsl_shard.compile(module)(X)
