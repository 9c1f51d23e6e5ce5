import gc
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from xdsl_shard.dialects.functions import entry_function
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.errors import InputError
from xdsl_shard.frontends.mlir import MAX_NESTING, parse_module, read_module
from xdsl_shard.reference import evaluate

PROGRAM = """// é
func.func @main(%x: f32) -> f32 {
  %y = arith.negf %x : f32
  return %y : f32
}
"""


def build_resource_program(hex_data):
    return f"""func.func @main() -> (tensor<2xf32>, tensor<2xf32>) {{
  %a = arith.constant dense_resource<weights> : tensor<2xf32>
  %b = arith.constant dense_resource<weights> : tensor<2xf32>
  return %a, %b : tensor<2xf32>, tensor<2xf32>
}}
{{-# dialect_resources: {{ builtin: {{ weights: "0x04000000{hex_data}" }} }} #-}}"""


def test_byte_order_mark_and_crlf_are_accepted(tmp_path):
    path = tmp_path / "a b.mlir"
    path.write_bytes(PROGRAM.replace("\n", "\r\n").encode("utf-8-sig"))
    locations = [describe_op(op) for op in entry_function(read_module(path)).walk()]
    assert locations == [f"{path}:2: func.func", f"{path}:3: arith.negf", f"{path}:4: func.return"]
    assert gc.isenabled()


@pytest.mark.parametrize("content", [None, b"ML\xefR\x0d", PROGRAM.encode("utf-16-le")])
def test_unreadable_file_is_rejected(tmp_path, content):
    path = tmp_path / "model.mlir"
    if content:
        path.write_bytes(content)
    with pytest.raises(InputError, match=r"model\.mlir: (No such file|this is not MLIR text)"):
        read_module(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("negf", "negg", r"3:8: unknown op arith.negg; did you mean 'arith.negf'\?"),
        ("arith.negf", "arth.negf", "3:8: .*did you mean 'arith.negf'"),
        ("arith.negf", "mesh.mesh_shape", "3:8: .*shard.grid_shape"),
        ("negf %x", "negf %xx", r"3:19: %xx is not defined; did you mean '%x'\?"),
        ("negf %x :", "addi %x, %x :", "3:3: arith.addi: .*f32"),
        ("arith.negf %x : f32", "func.call @mian(%x) : (f32) -> f32", "3: .*did you mean '@main'"),
        ("-> f32", f"-> tensor<{'1x' * 33}f32>", "2:.*the limit for a tensor is 32 dimensions"),
        ("%x : f32\n", "%x : f64\n", "3:.*f64"),
        ("-> f32", "-> f64", "4: func.return: "),
        ("}", "", "[56]:.*unexpected end of file"),
        ("// é", "\x01", "1:1: "),
        ("return %y : f32", "", "[23]: "),
        ("%y = arith.negf %x : f32", "%y = arith.negf %y : f32", "3: .*before it is defined"),
    ],
)
def test_invalid_ir_reports_one_line_error_with_location(old, new, message):
    with pytest.raises(InputError, match=f"^m.mlir:{message}") as caught:
        parse_module(PROGRAM.replace(old, new), "m.mlir")
    assert "\n" not in str(caught.value)
    assert gc.isenabled()


def test_truncated_text_is_rejected_with_location():
    text = build_resource_program("00" * 8)
    for end in range(text.index("{") + 1, len(text), 3):
        with pytest.raises(InputError, match=r"^<text>:\d"):
            parse_module(text[:end])


def test_nesting_above_limit_is_rejected():
    def build_nested_ifs(depth):
        return f"func.func @main(%c: i1) {{ {'scf.if %c {' * depth} {'}' * depth} return }}"

    evaluate(parse_module(build_nested_ifs(MAX_NESTING)), [True])
    for text in (build_nested_ifs(MAX_NESTING + 1), build_nested_ifs(5000), "#a = " + "[" * 5000):
        with pytest.raises(InputError, match=f"the limit is {MAX_NESTING}"):
            parse_module(text)


def test_resources_are_scoped_to_their_module():
    arrays = [np.float32([1, 2]), np.float32([3, -np.inf])]
    modules = [parse_module(build_resource_program(array.tobytes().hex())) for array in arrays]
    for module, array in zip(modules, arrays):
        np.testing.assert_array_equal(evaluate(parse_module(str(module)), []), [array, array])


@pytest.mark.parametrize(("data", "cause"), [("00", "expected 8"), ("zz", "not hexadecimal")])
def test_invalid_resource_is_rejected(data, cause):
    with pytest.raises(InputError, match=f"<text>:2: arith.constant: .*{cause}"):
        parse_module(build_resource_program(data))


def test_resources_round_trip_through_xdsl_opt():
    parts = [build_resource_program(np.float32([n, 2]).tobytes().hex()) for n in (1, 3)]
    command = [Path(sys.executable).with_name("xdsl-opt"), "--split-input-file"]
    output = subprocess.check_output(command, input="\n// -----\n".join(parts), text=True)
    results = [evaluate(parse_module(part), []) for part in output.split("// -----")]
    assert np.array(results).tolist() == [[[1, 2]] * 2, [[3, 2]] * 2]


def test_entry_function_selects_main_or_only_public_function():
    def build_module(*headers):
        return parse_module("\n".join(f"func.func {header}() {{ return }}" for header in headers))

    assert entry_function(build_module("@f", "@main")).sym_name.data == "main"
    assert entry_function(build_module("private @f", "@g")).sym_name.data == "g"
    with pytest.raises(InputError, match="choose the entry from @f, @g"):
        entry_function(build_module("@f", "@g"))
    with pytest.raises(InputError, match="no function @forwad; did you mean 'forward'"):
        entry_function(build_module("@forward"), "forwad")
    with pytest.raises(InputError, match="no other public function"):
        entry_function(build_module("private @f"))
