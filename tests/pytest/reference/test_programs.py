import numpy as np
import pytest
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, TensorType, f32
from xdsl.ir import Block, Region
from xdsl.irdl import IRDLOperation, irdl_op_definition, operand_def, result_def, traits_def

from xdsl_shard.dialects.numpy_semantics import NumpySemantics
from xdsl_shard.errors import InputError, RunError
from xdsl_shard.frontends.mlir import parse_module
from xdsl_shard.reference import evaluate

pytestmark = pytest.mark.filterwarnings("error")
X = np.arange(6).reshape(2, 3)
TENSOR, MEMREF = "tensor<?x?xindex>", "memref<?x?xindex>"


def evaluate_body(body, result_type):
    constants = " ".join(f"%c{n} = arith.constant {n} : index" for n in range(5))
    text = f"""func.func @main(%x: {TENSOR}) -> {result_type} {{ {constants}
      {body}
      return %r : {result_type} }}
    memref.global "private" @counter : memref<index> = dense<40>
    memref.global "private" constant @fixed : memref<index> = dense<1>
    func.func private @elsewhere() -> index
    shard.grid @grid(shape = 2)"""
    argument = X.copy()
    (result,) = evaluate(parse_module(text), [argument])
    np.testing.assert_array_equal(argument, X)
    return result


@pytest.mark.parametrize(
    ("body", "type", "expected"),
    [
        (
            f"%r = tensor.extract_slice %x[1, 0] [1, %c2] [1, 2] : {TENSOR} to tensor<?xindex>",
            "tensor<?xindex>",
            [3, 5],
        ),
        (
            f"%r = tensor.extract_slice %x[1, 2] [1, 3] [1, -1] : {TENSOR} to tensor<3xindex>",
            "tensor<3xindex>",
            [5, 4, 3],
        ),
        (
            f"%r = tensor.extract_slice %x[%c2, 0] [%c0, %c3] [1, 1] : {TENSOR} to {TENSOR}",
            TENSOR,
            X[2:],
        ),
        (
            f"%e = tensor.from_elements %c4 : tensor<index>\n%r = tensor.insert_slice %e into %x[0, 1] [1, 1] [1, 1] : tensor<index> into {TENSOR}",
            TENSOR,
            [[0, 4, 2], [3, 4, 5]],
        ),
        (f"%r = tensor.insert %c0 into %x[%c1, %c2] : {TENSOR}", TENSOR, [[0, 1, 2], [3, 4, 0]]),
        (
            f"%r = tensor.pad %x low[%c1, 0] high[0, 1] {{ ^bb0(%i: index, %j: index): tensor.yield %j : index }} : {TENSOR} to {TENSOR}",
            TENSOR,
            [[0, 1, 2, 3], [0, 1, 2, 3], [3, 4, 5, 3]],
        ),
        (
            f"%r = tensor.generate %c3, %c2 {{ ^bb0(%i: index, %j: index): %e = tensor.extract %x[%j, %i] : {TENSOR}\n tensor.yield %e : index }} : {TENSOR}",
            TENSOR,
            X.T,
        ),
        (
            f"%r = tensor.concat dim(0) %x, %x : ({TENSOR}, {TENSOR}) -> {TENSOR}",
            TENSOR,
            np.vstack([X, X]),
        ),
        (
            f"%f = tensor.collapse_shape %x [[0, 1]] : {TENSOR} into tensor<?xindex>\n%r = tensor.expand_shape %f [[0, 1]] output_shape [%c3, %c2] : tensor<?xindex> into {TENSOR}",
            TENSOR,
            X.reshape(3, 2),
        ),
        (
            f"%s = tensor.from_elements %c3, %c2 : tensor<2xindex>\n%r = tensor.reshape %x(%s) : ({TENSOR}, tensor<2xindex>) -> {TENSOR}",
            TENSOR,
            X.reshape(3, 2),
        ),
        (f"%r = tensor.splat %c4[%c1, %c2] : {TENSOR}", TENSOR, [[4, 4]]),
        (f"%r = tensor.empty(%c1, %c2) : {TENSOR}", TENSOR, [[0, 0]]),
        ("%r = affine.max affine_map<(i)[n] -> (i floordiv 2, n - 3)>(%c3)[%c1]", "index", 1),
        (
            f"%s = shard.sharding @grid split_axes = [[0]] : !shard.sharding\n%r = shard.shard %x to %s : {TENSOR}",
            TENSOR,
            X,
        ),
        (
            f"""%b = bufferization.to_buffer %x : {TENSOR} to {MEMREF}
            %row = memref.subview %b[1, 0] [1, 3] [1, 1] : {MEMREF} to memref<3xindex, strided<[1], offset: ?>>
            memref.store %c0, %row[%c1] : memref<3xindex, strided<[1], offset: ?>>
            %r = bufferization.to_tensor %b restrict : {MEMREF} to {TENSOR}
            linalg.fill ins(%c1 : index) outs(%b : {MEMREF})""",
            TENSOR,
            [[0, 1, 2], [3, 0, 5]],
        ),
        (
            """%last = scf.for %i = %c1 to %c4 step %c2 iter_args(%old = %c0) -> index {
              %g = memref.get_global @counter : memref<index>
              %n = memref.load %g[] : memref<index>
              %m = arith.addi %n, %i : index
              memref.store %m, %g[] : memref<index>
              scf.yield %m : index
            }
            %r = scf.while (%n = %last) : (index) -> index {
              %go = arith.cmpi sgt, %n, %c4 : index
              scf.condition(%go) %n : index
            } do { ^bb0(%n: index):
              %third = arith.divsi %n, %c3 : index
              scf.yield %third : index
            }""",
            "index",
            4,
        ),
        (
            """%flag = arith.constant 7 : i32
            cf.switch %flag : i32, [default: ^end(%c0 : index), 5: ^end(%c1 : index), 7: ^end(%c2 : index)]
            ^end(%r: index):""",
            "index",
            2,
        ),
    ],
)
def test_op_returns_expected_result(body, type, expected):
    result = evaluate_body(body, type)
    np.testing.assert_array_equal(result, expected, strict=True)
    assert isinstance(result, int if type == "index" else np.ndarray)


@pytest.mark.parametrize(
    ("body", "type", "message"),
    [
        (f"%r = tensor.extract %x[%c2, %c0] : {TENSOR}", "index", "index 2 is out of bounds"),
        (
            f"%r = tensor.extract_slice %x[1, 0] [%c2, %c2] [1, 1] : {TENSOR} to {TENSOR}",
            TENSOR,
            "out of bounds",
        ),
        (
            f"%r = tensor.cast %x : {TENSOR} to tensor<3x?xindex>",
            "tensor<3x?xindex>",
            "does not match",
        ),
        (f"%r = tensor.dim %x, %c2 : {TENSOR}", "index", "no dimension 2"),
        (
            f"%e = tensor.empty(%c1, %c3) : {TENSOR} %r = arith.addi %x, %e : {TENSOR}",
            TENSOR,
            "differ in shape",
        ),
        (
            "%r = memref.get_global @fixed : memref<index> memref.store %c0, %r[] : memref<index>",
            "memref<index>",
            "read-only",
        ),
    ],
)
def test_run_error_reports_source_location(body, type, message):
    with pytest.raises(RunError, match=f"^<text>:2: .*{message}"):
        evaluate_body(body, type)


@pytest.mark.parametrize(
    "op",
    [
        '"test.op"() : () -> index',
        "func.call @elsewhere() : () -> index",
        "arith.constant 0 : index %n = arith.constant 1 : i4",
        "arith.constant 0 : index %n = arith.constant 0.1 : f32 %h = arith.truncf %n {roundingmode = 1 : i32} : f32 to f16",
    ],
)
def test_unsupported_op_is_rejected_before_execution(op):
    with pytest.raises(InputError, match=r"^<text>:3: .* cannot be run"):
        evaluate_body(f"%q = arith.divsi %c1, %c0 : index\n%r = {op}", "index")


class SortSemantics(NumpySemantics):
    def evaluate(self, op, *arrays):
        return (np.sort(arrays[0]),)


@irdl_op_definition
class SortOp(IRDLOperation):
    name = "mine.sort"

    input = operand_def()
    result = result_def()

    traits = traits_def(SortSemantics())


def test_custom_op_is_evaluated_through_numpy_semantics_trait():
    block = Block(arg_types=[TensorType(f32, [3])])
    sort = SortOp(operands=block.args, result_types=block.arg_types)
    block.add_ops([sort, func.ReturnOp(sort)])
    module = ModuleOp([func.FuncOp("f", (block.arg_types, block.arg_types), Region(block))])
    assert evaluate(module, [[3, 1, 2]])[0].tolist() == [1, 2, 3]
