import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import xdsl_shard
from xdsl_shard import InputError, Plan, RunError, entry_function, parse_module
from xdsl_shard.dialects.locations import describe_op

PROGRAM = """#early = loc("early.py":1:2)
module {
  func.func @main(%x_1: tensor<4xi32> loc("net.py":1:1), %0: tensor<4xi32> loc(#late)) -> tensor<4xi32> {
    %y = arith.divsi %x_1, %0 : tensor<4xi32> loc(LOCATION)
    return %y : tensor<4xi32> loc(#early)
  } loc(#late)
} loc(#late)
// #late = loc("comment.py":1:1)
#late = loc("net.py":40:8)
#named = loc("#late = layer"(#late))
#metadata = [1, 2]
#both = loc(fused<#metadata>["name", #named, #early])
"""


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("unknown", "m.mlir:4"),
        ("#early", "early.py:1 (m.mlir:4)"),
        ("#late", "net.py:40 (m.mlir:4)"),
        ("#named", "net.py:40 (m.mlir:4)"),
        ("#both", "net.py:40 (m.mlir:4)"),
        ("callsite(#named at #early)", "net.py:40 (m.mlir:4)"),
        ("callsite(unknown at #early)", "early.py:1 (m.mlir:4)"),
        ("fused[]", "m.mlir:4"),
        ('"layer1/div"', 'm.mlir:4 ("layer1/div")'),
        ('"a.py":7', "a.py:7 (m.mlir:4)"),
        ('"a.py":7:2 to :9', "a.py:7 (m.mlir:4)"),
        ('"a.py":7:2 to 8:9', "a.py:7 (m.mlir:4)"),
        (r'"caf\C3\A9.py":7:2', "café.py:7 (m.mlir:4)"),
    ],
)
def test_each_location_kind_resolves_to_source_line(location, expected):
    module = parse_module(PROGRAM.replace("LOCATION", location), "m.mlir")
    assert describe_op(entry_function(module).body.block.first_op) == f"{expected}: arith.divsi"


def test_errors_name_the_source_line():
    text = PROGRAM.replace("LOCATION", "#both")
    program = xdsl_shard.compile(parse_module(text, "m.mlir"), Plan({"x": 2}, {"x_1": ["x"]}, {}))
    assert program.argument_names == ("x_1", "arg1")
    with pytest.raises(RunError, match=r"net.py:40 \(m.mlir:4\): arith.divsi: .*division by zero"):
        program(np.int32([1, 2, 3, 4]), np.int32([1, 1, 1, 0]))
    with pytest.raises(InputError, match=r"^early.py:1 \(m.mlir:5\): func.return"):
        parse_module(text.replace("-> tensor<4xi32>", "-> i32"), "m.mlir")
    with pytest.raises(InputError, match=r"^m.mlir: there is no function @other"):
        entry_function(parse_module(text, "m.mlir"), "other")


@pytest.mark.parametrize(
    ("location", "aliases", "message"),
    [
        ("#missing", "", "undefined symbol alias '#missing'"),
        ("#cycle", "#cycle = loc(#cycle)", "undefined symbol alias '#cycle'"),
        ("#metadata", "", "Expected location alias"),
        ("#late", "#late = loc(unknown)", "re-declaration of alias '#late'"),
    ],
)
def test_invalid_location_alias_is_rejected(location, aliases, message):
    with pytest.raises(InputError, match=rf"^m.mlir:\d+:\d+: .*{message}"):
        parse_module(PROGRAM.replace("LOCATION", location) + aliases, "m.mlir")


def test_deep_call_site_chain_is_resolved():
    aliases = [f"#c{n + 1} = loc(callsite(#c{n} at #c{n}))" for n in range(1500)]
    text = "\n".join([PROGRAM.replace("LOCATION", "#c1500"), "#c0 = loc(#late)", *aliases])
    assert "net.py:40" in describe_op(entry_function(parse_module(text)).body.block.first_op)


def test_xdsl_opt_resolves_forward_alias_references():
    command = [Path(sys.executable).with_name("xdsl-opt"), "--print-debuginfo"]
    text = PROGRAM.replace("LOCATION", "#late")
    assert 'loc("net.py":40:8)' in subprocess.check_output(command, input=text, text=True)
