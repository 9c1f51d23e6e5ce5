import numpy as np
import pytest

from xdsl_shard.dialects.element_types import get_static_shape
from xdsl_shard.dialects.functions import entry_function
from xdsl_shard.errors import InputError
from xdsl_shard.frontends.mlir import parse_module
from xdsl_shard.reference import evaluate
from xdsl_shard.transforms.specialize import specialize_shapes

PRELUDE = """%c0 = arith.constant 0 : index
%c1 = arith.constant 1 : index
%c3 = arith.constant 3 : index
%zero = arith.constant 0.0 : f32
%n = tensor.dim %x, %c0 : V"""


def specialize_and_check(body, result_type="V", extra_ops="", size=6):
    """
    Specialize `body`, check that its result is unchanged, and return the module and the result
    shape.

    In `body`, `%x` is a vector of `size` elements, `%n` is its size, and `%k` is a run-time index.
    """
    text = f"func.func @main(%x: V, %k: index) -> {result_type} {{\n{PRELUDE}\n{body}\nreturn %r : {result_type}\n}}"
    text = (text + extra_ops).replace("V", "tensor<?xf32>").replace("M", "tensor<?x?xf32>")
    original, module = parse_module(text), parse_module(text)
    entry = entry_function(module)
    specialize_shapes(module, entry, [(size,), None])
    module = parse_module(str(module))
    for k in (0, 2):
        arguments = [np.arange(size, dtype=np.float32), k]
        np.testing.assert_array_equal(
            *(evaluate(m, arguments)[0] for m in (module, original)), strict=True
        )
    return module, get_static_shape(entry.function_type.outputs.data[0])


def build_for_loop(update_op):
    return f"""%r = scf.for %i = %c0 to %k step %c1 iter_args(%a = %x) -> (V) {{
      %b = {update_op}
      scf.yield %b : V
    }}"""


def build_while_loop(update_op):
    return f"""%r, %last = scf.while (%a = %x, %i = %c0) : (V, index) -> (V, index) {{
      %more = arith.cmpi slt, %i, %k : index
      scf.condition(%more) %a, %i : V, index
    }} do {{
    ^bb0(%a: V, %i: index):
      %b = {update_op}
      %j = arith.addi %i, %c1 : index
      scf.yield %b, %j : V, index
    }}"""


def build_if(compared_value, update_op):
    return f"""%a = tensor.cast %x : V to V
    %test = arith.cmpi eq, {compared_value}, %c0 : index
    %r = scf.if %test -> (V) {{
      %b = {update_op}
      scf.yield %b : V
    }} else {{
      scf.yield %x : V
    }}"""


SAME_SIZE_OP, GROWING_OP = "arith.addf %a, %x : V", "tensor.concat dim(0) %a, %x : (V, V) -> V"

STATIC_CASES = {
    "for": (build_for_loop(SAME_SIZE_OP), (6,)),
    "while": (build_while_loop(SAME_SIZE_OP), (6,)),
    "if": (build_if("%k", SAME_SIZE_OP), (6,)),
    "untaken branch": (
        build_if("%n", "tensor.extract_slice %a[9] [%n] [1] : V to V"),
        (6,),
    ),
    "sizes through floats": (
        """%i = arith.index_cast %n : index to i64
        %f = arith.sitofp %i : i64 to f32
        %root = math.sqrt %f : f32
        %j = arith.fptosi %root : f32 to i64
        %m = arith.index_cast %j : i64 to index
        %fits = arith.cmpi ule, %m, %n : index
        cf.assert %fits, "too large"
        %r = tensor.splat %f[%m] : V""",
        (2,),
    ),
    "pad and slices": (
        """%p = tensor.pad %x low[%n] high[%c1] {
        ^bb0(%i: index):
          tensor.yield %zero : f32
        } : V to V
        %s = tensor.extract_slice %x[%c1] [%c3] [1] : V to V
        %r = tensor.insert_slice %s into %p[%k] [%c3] [1] : V into V""",
        (13,),
    ),
    "reshapes": (
        """%half = arith.divui %n, %c3 : index
        %shape = tensor.from_elements %half, %c3 : tensor<2xindex>
        %m = tensor.reshape %x(%shape) : (V, tensor<2xindex>) -> M
        %row = tensor.extract_slice %m[1, 0] [%c1, %c3] [1, 1] : M to M
        %flat = tensor.collapse_shape %row [[0, 1]] : M into V
        %e = tensor.expand_shape %flat [[0, 1]] output_shape [%c3, %c1] : V into M
        %r = tensor.extract_slice %e[0, 0] [%c3, 1] [1, 1] : M to V""",
        (3,),
    ),
    "annotation": (
        """%s = shard.sharding @grid split_axes = [[0]] : !shard.sharding
        %a = shard.shard %x to %s : V
        %e = tensor.empty(%n) : V
        %r = linalg.add ins(%a, %x : V, V) outs(%e : V) -> V""",
        (6,),
    ),
}


@pytest.mark.parametrize("name", STATIC_CASES)
def test_every_size_becomes_static(name):
    body, expected = STATIC_CASES[name]
    module, shape = specialize_and_check(body, extra_ops="shard.grid @grid(shape = 2)")
    assert shape == expected
    for forbidden_text in ("?", "tensor.cast", "tensor.dim", "tensor.reshape", "cf.assert"):
        assert forbidden_text not in str(module)


@pytest.mark.parametrize(
    "body",
    [
        build_for_loop(GROWING_OP),
        build_while_loop(GROWING_OP),
        build_if("%k", GROWING_OP),
        "%r = tensor.extract_slice %x[0] [%k] [1] : V to V",
    ],
)
def test_data_dependent_size_stays_dynamic(body):
    assert specialize_and_check(body)[1] == (None,)


def test_callee_is_cloned_once_per_shape():
    callee = f"func.func private @twice(%x: V) -> V {{\n%r = {GROWING_OP.replace('%a', '%x')}\nreturn %r : V\n}}"
    body = """%a = func.call @twice(%x) : (V) -> V
    %b = func.call @twice(%x) : (V) -> V
    %r = func.call @twice(%a) : (V) -> V"""
    module, shape = specialize_and_check(body, extra_ops=callee)
    assert (shape, len(module.ops), "?" in str(module)) == ((24,), 3, False)


def test_recursion_with_different_shapes_keeps_result_dynamic():
    body = """%stop = arith.cmpi eq, %k, %c0 : index
    %r = scf.if %stop -> (V) {
      scf.yield %x : V
    } else {
      %y = tensor.concat dim(0) %x, %x : (V, V) -> V
      %less = arith.subi %k, %c1 : index
      %z = func.call @main(%y, %less) : (V, index) -> V
      scf.yield %z : V
    }"""
    assert specialize_and_check(body)[1] == (None,)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "%e = tensor.empty(%c3) : V\n%r = arith.addf %e, %x : V",
            ":8: arith.addf: shapes 3 and 6",
        ),
        (
            "%e = tensor.empty(%c3) : V\n%r = linalg.copy ins(%x : V) outs(%e : V) -> V",
            ":8: linalg.copy",
        ),
        ("%e = tensor.cast %x : V to tensor<5xf32>\n%r = math.exp %x : V", ":7: tensor.cast"),
        ("%m = arith.subi %c3, %n : index\n%r = tensor.empty(%m) : V", ":8: tensor.empty: size -3"),
        (
            '%t = arith.cmpi eq, %n, %c3 : index\ncf.assert %t, "not three"\n%r = math.exp %x : V',
            ":8: cf.assert: not three",
        ),
    ],
)
def test_shape_conflict_reports_op_and_location(body, message):
    with pytest.raises(InputError, match=message):
        specialize_and_check(body)
