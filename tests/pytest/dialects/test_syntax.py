"""Syntax, folds and verification that upstream xDSL lacks or implements incorrectly."""

import json
import subprocess
import sys

import pytest
from mlir_opt import format_module, requires_mlir, run_mlir_opt
from xdsl.transforms.canonicalize import CanonicalizePass
from xdsl.transforms.common_subexpression_elimination import CommonSubexpressionEliminationPass

from xdsl_shard.errors import InputError
from xdsl_shard.frontends.mlir import make_context, parse_module

M, V, INTS, BOOLS = "tensor<4x4xf32>", "tensor<4xf32>", "tensor<4xi8>", "tensor<4xi1>"
ARGUMENTS = (
    f"%m: {M}, %v: {V}, %s: f32, %i: index, %n: {INTS}, %b: {BOOLS}, %one: tensor<f32>, "
    "%open: tensor<?xf32>, %shape: tensor<2xindex>, %buffer: memref<4xf32>, %any: memref<?xf32>"
)
IDENTITY_MAP = "affine_map<(i) -> (i)>"
BITS = ", ".join("true" if n % 3 else "false" for n in range(120))
INDEX_CONSTANTS = "%c = arith.constant 4 : index\n%d = arith.constant -7 : index\n"

SYNTAX_CASES = {
    "hex f32": "arith.constant dense<0xFF800000> : tensor<f32>",
    "hex f16": "arith.constant dense<[0xFC00, 0x3C00]> : tensor<2xf16>",
    "hex bf16": "arith.constant dense<[0xFF80, 1.5]> : tensor<2xbf16>",
    "hex f64": "arith.constant dense<0x7FF8000000000000> : tensor<2xf64>",
    "hex complex": "arith.constant dense<(0x7F800000, 1.0)> : tensor<complex<f32>>",
    "signed zeros": "arith.constant dense<[0.0, -0.0]> : tensor<2xf32>",
    "many booleans": f"arith.constant dense<[{BITS}]> : tensor<120xi1>",
    "packed booleans": 'arith.constant dense<"0xB601"> : tensor<9xi1>',
    "cmpf attributes": f"arith.cmpf olt, %v, %v fastmath<nnan> {{note}} : {V}",
    "cmpi attributes": f"arith.cmpi ult, %n, %n {{note}} : {INTS}",
    "select of tensors": f"arith.select %b, %v, %v : {BOOLS}, {V}",
    "sitofp of tensors": f"arith.sitofp %n : {INTS} to {V}",
    "fptoui of tensors": f"arith.fptoui %v : {V} to {INTS}",
    "extsi of tensors": f"arith.extsi %b : {BOOLS} to {INTS}",
    "trunci with flags": f"arith.trunci %n overflow<nsw> : {INTS} to {BOOLS}",
    "extf with flags": "arith.extf %s fastmath<contract> : f32 to f64",
    "index_cast of tensors": f"arith.index_cast %n : {INTS} to tensor<4xindex>",
    "exact": "\n".join(
        f"arith.{name} %i, %i exact : index" for name in ("divsi", "divui", "shrsi", "shrui")
    ),
    "rounding mode": "arith.truncf %s toward_zero fastmath<contract> {note} : f32 to f16",
    "unsigned for": "scf.for unsigned %k = %i to %i step %i {}",
    "cond_if with inputs": f"""%flag = arith.constant dense<true> : tensor<1xi1>
        tosa.cond_if %flag (%x = %v) : tensor<1xi1> ({V}) -> {V} {{ ^bb0(%x: {V}): tosa.yield %x : {V} }}
        else {{ ^bb0(%y: {V}): tosa.yield %y : {V} }}""",
    "index_castui": "arith.index_castui %i : index to i32",
    "remf": "arith.remf %s, %s : f32",
    "erfc": "math.erfc %s : f32",
    "clampf": "math.clampf %s to [%s, %s] : f32",
    "sincos": "math.sincos %s : f32",
    "isnan": f"math.isnan %v : {V}",
    "affine.max": "affine.max affine_map<(i)[n] -> (i, n, 0)>(%i)[%i]",
    "for": "scf.for %k = %i to %i step %i iter_args(%t = %s) -> f32 { scf.yield %t : f32 }",
    "if": "%yes = arith.constant true\n scf.if %yes -> f32 { scf.yield %s : f32 } else { scf.yield %s : f32 }",
    "generate": "tensor.generate %i { ^bb0(%j: index): tensor.yield %s : f32 } : tensor<?xf32>",
    "rank": f"tensor.rank %v : {V}",
    "bitcast": f"tensor.bitcast %v : {V} to tensor<4xi32>",
    "pad to a static size": "tensor.pad %open low[0] high[%i] { ^bb0(%j: index): tensor.yield %s : f32 } : tensor<?xf32> to tensor<9xf32>",
    "memref.copy": "memref.copy %buffer, %any : memref<4xf32> to memref<?xf32>",
    "memref.cast": "memref.cast %buffer : memref<4xf32> to memref<?xf32>",
    "memref.rank": "memref.rank %buffer : memref<4xf32>",
    "pointer": "memref.extract_aligned_pointer_as_index %buffer : memref<4xf32> -> index",
    "global": 'builtin.module { memref.global "private" constant @g : memref<2xf32> = dense<[1.0, 2.0]> {alignment = 64} }',
    "several results": f"""linalg.generic {{indexing_maps = [{IDENTITY_MAP}, {IDENTITY_MAP}], iterator_types = ["parallel"]}}
        outs(%v, %v : {V}, {V}) {{ ^bb0(%x: f32, %y: f32): linalg.yield %y, %x : f32, f32 }} -> ({V}, {V})""",
    "add a scalar": f"linalg.add ins(%v, %s : {V}, f32) outs(%v : {V}) -> {V}",
    "complex fill": """%number = complex.create %s, %s : complex<f32>
        %e = tensor.empty() : tensor<2xcomplex<f32>>
        linalg.fill ins(%number : complex<f32>) outs(%e : tensor<2xcomplex<f32>>) -> tensor<2xcomplex<f32>>""",
    "leading attributes": f"linalg.mul {{note}} ins(%v, %v : {V}, {V}) outs(%v : {V}) -> {V}",
    "unsigned copy": f"linalg.copy {{cast = #linalg.type_fn<cast_unsigned>}} ins(%n : {INTS}) outs(%v : {V}) -> {V}",
    "transposed matmul": f"""linalg.matmul indexing_maps = [affine_map<(i, j, k) -> (k, i)>, affine_map<(i, j, k) -> (k)>,
        affine_map<(i, j, k) -> (i, j)>] {{cast = #linalg.type_fn<cast_unsigned>}} ins(%m, %n : {M}, {INTS}) outs(%m : {M}) -> {M}""",
    "contract": f"""linalg.contract indexing_maps = [{IDENTITY_MAP}, {IDENTITY_MAP}, affine_map<(i) -> ()>]
        ins(%v, %n : {V}, {INTS}) outs(%one : tensor<f32>) -> tensor<f32>""",
    "elementwise": f"linalg.elementwise kind=#linalg.elementwise_kind<max_signed> ins(%v, %v : {V}, {V}) outs(%v : {V}) -> {V}",
    "short reduce": f"linalg.reduce {{ arith.subf }} ins(%m : {M}) outs(%v : {V}) dimensions = [1]",
    "reduce two": f"""linalg.reduce ins(%m, %m : {M}, {M}) outs(%v, %v : {V}, {V}) dimensions = [0]
        (%w: f32, %x: f32, %y: f32, %z: f32) {{ linalg.yield %w, %z : f32, f32 }}""",
    "short map": f"linalg.map {{ arith.subf }} ins(%v, %v : {V}, {V}) outs(%v : {V})",
    "index in map": f"linalg.map outs(%v : {V}) (%x: f32) {{ %j = linalg.index 0 : index\n linalg.yield %s : f32 }}",
    "transpose attributes": f"linalg.transpose ins(%m : {M}) outs(%m : {M}) permutation = [1, 0] {{note}}",
    "broadcast attributes": f"linalg.broadcast ins(%v : {V}) outs(%m : {M}) dimensions = [0] {{note}}",
    "softmax": f"linalg.softmax dimension(1) ins(%m : {M}) outs(%m : {M}) -> {M}",
}

FOLD_CASES = {
    "arith.divsi %d, %c : index": "-1 : index",
    "arith.floordivsi %d, %c : index": "-2 : index",
    "arith.ceildivsi %d, %c : index": "-1 : index",
    "arith.remsi %d, %c : index": "-3 : index",
    "arith.minsi %d, %c : index": "-7 : index",
    "arith.maxsi %d, %c : index": "4 : index",
    "arith.remui %c, %c : index": "0 : index",
    "arith.cmpi slt, %d, %c : index": "true",
    "arith.cmpi ult, %d, %c : index": "false",
    "arith.index_cast %d : index to i8": "-7 : i8",
    "arith.constant -1 : i8\n%e = arith.extui %r : i8 to i32": "255 : i32",
    f"arith.constant 0 : index\n%e = tensor.dim %v, %r : {V}": "4 : index",
    "arith.constant dense<[9, 8, 7, 6, 5]> : tensor<5xindex>\n%e = tensor.extract %r[%c] : tensor<5xindex>": "5 : index",
    "tensor.from_elements %i, %i, %i, %i, %d : tensor<5xindex>\n%e = tensor.extract %r[%c] : tensor<5xindex>": "-7 : index",
}

INVALID_CASES = {
    f"linalg.add ins(%v, %open : {V}, tensor<?xf32>) outs(%five : tensor<5xf32>) -> tensor<5xf32>": "to be 4, but found 5",
    f"linalg.fill ins(%s : f32) outs(%v : {V}) -> {M}": "expected results of types",
    f"tensor.collapse_shape %m [[0, 1]] : {M} into tensor<15xf32>": "static value of 16",
    f"tensor.extract_slice %v[3] [2] [1] : {V} to tensor<2xf32>": "out-of-bounds",
    f"tensor.extract_slice %v[0] [2] [1] : {V} to tensor<3xf32>": "rank-reduced",
    f"tensor.expand_shape %one [] output_shape [4] : tensor<f32> into {V}": "to be 1",
    "%yes = arith.constant true scf.if %yes -> (f32) { scf.yield %s : f32 }": "both branches",
    "tensor.empty() : tensor<?xf32>": "dynamic sizes",
}


def build_function(body):
    return f"func.func @main({ARGUMENTS}, %five: tensor<5xf32>) {{\n{body}\nfunc.return\n}}"


def build_fold_function(case):
    result = "%e" if "%e =" in case else "%r"
    result_type = FOLD_CASES[case].partition(" : ")[2] or "i1"
    return f"func.func @main({ARGUMENTS}) -> {result_type} {{\n{INDEX_CONSTANTS}%r = {case}\nreturn {result} : {result_type}\n}}"


def parse_and_canonicalize(text):
    module = parse_module(text)
    CanonicalizePass().apply(make_context(), module)
    module.verify()
    return module


@pytest.mark.parametrize("generic", [False, True])
@pytest.mark.parametrize("case", SYNTAX_CASES)
def test_syntax_round_trips(case, generic):
    module = parse_module(build_function(SYNTAX_CASES[case]))
    assert parse_module(format_module(module, generic)).is_structurally_equivalent(module)


@requires_mlir
@pytest.mark.parametrize("generic", [False, True])
def test_syntax_round_trips_through_mlir_opt(generic):
    source = build_function("\n".join(SYNTAX_CASES.values()))
    expected = run_mlir_opt(source)
    assert run_mlir_opt(format_module(parse_module(source), generic)) == expected
    mlir_output = run_mlir_opt(source, *["--mlir-print-op-generic"] * generic)
    assert run_mlir_opt(format_module(parse_module(mlir_output))) == expected


@requires_mlir
@pytest.mark.parametrize("option", ["", "--mlir-print-op-generic", "--mlir-print-local-scope"])
def test_every_op_parses_with_debug_info(option):
    source = build_function("\n".join(SYNTAX_CASES.values()))
    module = parse_module(run_mlir_opt(source, "--mlir-print-debuginfo", *option.split()))
    assert run_mlir_opt(format_module(module)) == run_mlir_opt(source)


@pytest.mark.parametrize("case", FOLD_CASES)
def test_op_folds_to_constant(case):
    constant, _ = parse_and_canonicalize(build_fold_function(case)).body.block.first_op.body.ops
    assert str(constant.value) == FOLD_CASES[case]


@pytest.mark.parametrize("case", INVALID_CASES)
def test_invalid_op_is_rejected(case):
    with pytest.raises(InputError, match=f"<text>:2: .*{INVALID_CASES[case]}"):
        parse_module(build_function(case))


def test_trapping_ops_are_not_folded():
    text = f"""func.func @main() -> (index, index) {{ {INDEX_CONSTANTS} %zero = arith.constant 0 : index
      %t = arith.constant dense<1> : tensor<4xindex>
      %q = arith.divsi %c, %zero : index
      %e = tensor.extract %t[%c] : tensor<4xindex>
      return %q, %e : index, index }}"""
    assert {"arith.divsi", "tensor.extract"} <= {
        op.name for op in parse_and_canonicalize(text).walk()
    }


def test_only_side_effect_free_linalg_ops_are_eliminated():
    asserting_op = f"""linalg.generic {{indexing_maps = [{IDENTITY_MAP}], iterator_types = ["parallel"]}}
        outs(%b : {BOOLS}) {{ ^bb0(%x: i1): cf.assert %x, "no" linalg.yield %x : i1 }} -> {BOOLS}"""
    store = "linalg.fill ins(%s : f32) outs(%buffer : memref<4xf32>)"
    module = parse_and_canonicalize(
        build_function(
            "\n".join([asserting_op, asserting_op, store, store, SYNTAX_CASES["short map"]])
        )
    )
    CommonSubexpressionEliminationPass().apply(make_context(), module)
    names = [op.name for op in module.body.block.first_op.body.ops]
    assert names == ["linalg.generic"] * 2 + ["linalg.fill"] * 2 + ["func.return"]


UPSTREAM_SCRIPT = """
import json, sys
from xdsl.context import Context
from xdsl.dialects import get_all_dialects
from xdsl.parser import Parser
from xdsl.transforms.canonicalize import CanonicalizePass

def parse_and_print(text, fold):
    context = Context()
    for name, factory in get_all_dialects().items():
        context.register_dialect(name, factory)
    try:
        module = Parser(context, text).parse_module()
        module.verify()
        if fold:
            CanonicalizePass().apply(context, module)
        return str(module)
    except Exception:
        return None

print(json.dumps([parse_and_print(*case) for case in json.load(sys.stdin)]))
"""


def run_upstream_xdsl(texts, fold=False):
    """Parse and print each of `texts` with unpatched xDSL in a subprocess. Errors give None."""
    cases = json.dumps([(text, fold) for text in texts])
    command = [sys.executable, "-c", UPSTREAM_SCRIPT]
    return json.loads(subprocess.check_output(command, input=cases, text=True, timeout=60))


def test_upstream_xdsl_still_requires_each_patch():
    """On failure, the listed cases work in upstream xDSL, so their patches can be removed."""
    texts = [build_function(case) for case in SYNTAX_CASES.values()]
    upstream = run_upstream_xdsl(texts + [build_function(case) for case in INVALID_CASES])
    patched = [str(parse_module(text)) for text in texts] + [None] * len(INVALID_CASES)
    upstream += run_upstream_xdsl(map(build_fold_function, FOLD_CASES), fold=True)
    patched += [str(parse_and_canonicalize(build_fold_function(case))) for case in FOLD_CASES]
    assert [
        case
        for case, a, b in zip([*SYNTAX_CASES, *INVALID_CASES, *FOLD_CASES], upstream, patched)
        if a == b
    ] == []
