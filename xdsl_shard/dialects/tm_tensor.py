"""torch-mlir's `tm_tensor` dialect, which has ops that linalg cannot express. xDSL lacks it."""

from collections.abc import Sequence

from xdsl.dialects.builtin import (
    I64,
    BoolAttr,
    DenseArrayBase,
    FloatAttr,
    IntegerAttr,
    TensorType,
    i1,
    i64,
)
from xdsl.dialects.utils import AbstractYieldOperation
from xdsl.ir import Attribute, Dialect, Region, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    IRDLOperation,
    ParsePropInAttrDict,
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    region_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.irdl.declarative_assembly_format import (
    AttributeVariable,
    CustomDirective,
    ParsingState,
    PrintingState,
    irdl_custom_directive,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator, Pure
from xdsl.utils.exceptions import VerifyException

from xdsl_shard.dialects.element_types import get_element_type, get_static_shape
from xdsl_shard.dialects.op_traits import (
    RoundsInternally,
    Sorts,
)

_INS = "`ins` `(` $inputs `:` type($inputs) `)`"
_OPTIONAL_INS = "(`ins` `(` $inputs^ `:` type($inputs) `)`)?"
_OUTS = "`outs` `(` $outputs `:` type($outputs) `)`"
_RESULTS = "(`->` type($res)^)?"


@irdl_op_definition
class YieldOp(AbstractYieldOperation[Attribute]):
    name = "tm_tensor.yield"

    traits = traits_def(IsTerminator(), Pure())


class TmTensorOperation(IRDLOperation):
    """Base class of destination-style ops. As in linalg, `outputs[i]` initializes result `i`."""

    inputs = var_operand_def(TensorType)
    outputs = var_operand_def(TensorType)
    res = var_result_def(TensorType)

    irdl_options = (AttrSizedOperandSegments(), ParsePropInAttrDict())
    traits = traits_def(Pure())

    def verify_operand_counts(self, input_counts: Sequence[int], output_count: int) -> None:
        if len(self.inputs) not in input_counts or len(self.outputs) != output_count:
            counts = " or ".join(map(str, input_counts))
            raise VerifyException(f"expected {counts} inputs and {output_count} outputs")
        if self.outputs.types != self.res.types:
            raise VerifyException("expected the results to have the types of the outputs")


def _verify_body(region: Region, tensors: Sequence[SSAValue], result_type: Attribute) -> None:
    """Verify that `region` takes two elements of each of `tensors` and yields one `result_type`."""
    types = tuple(get_element_type(value.type) for value in tensors for _ in range(2))
    if region.block.arg_types != types:
        raise VerifyException(f"expected a body with arguments ({', '.join(map(str, types))})")
    terminator = region.block.last_op
    if not isinstance(terminator, YieldOp) or terminator.operand_types != (result_type,):
        raise VerifyException(f"expected the body to yield one {result_type}")


def _verify_dimension(dimension: int, value: SSAValue) -> None:
    if not 0 <= dimension < len(get_static_shape(value.type)):
        raise VerifyException(f"dimension {dimension} is out of range for {value.type}")


@irdl_op_definition
class ScanOp(TmTensorOperation):
    """
    A prefix scan with `body(accumulator, element)`. The results are all accumulator values and the
    final one. An exclusive scan takes its initial value from `outputs[1]`.
    """

    name = "tm_tensor.scan"

    dimension = prop_def(IntegerAttr[I64])
    inclusive = prop_def(BoolAttr)
    body = region_def("single_block")

    assembly_format = (
        "`dimension` `(` $dimension `)` `inclusive` `(` $inclusive `)` attr-dict "
        f"{_INS} {_OUTS} $body {_RESULTS}"
    )

    def verify_(self) -> None:
        self.verify_operand_counts([1], 2)
        _verify_dimension(self.dimension.value.data, self.inputs[0])
        _verify_body(self.body, self.inputs, get_element_type(self.outputs[0].type))


@irdl_custom_directive
class UniqueIndices(CustomDirective):
    """`true` or `false`. An empty flag parses as `true`, which is how release 0.1.0 printed it."""

    flag: AttributeVariable

    def parse(self, parser: Parser, state: ParsingState) -> None:
        self.flag.set(state, BoolAttr.from_bool(parser.parse_optional_boolean() is not False))

    def print(self, printer: Printer, state: PrintingState, op: IRDLOperation) -> None:
        printer.print_string("false" if self.flag.get(op) == BoolAttr.from_bool(False) else "true")


@irdl_op_definition
class ScatterOp(TmTensorOperation):
    """
    Stores `body(update, current)`. The inputs are the updates and an index matrix, whose row `i` is
    the start of slice `i` of the updates along the dimensions in `dimension_map`.
    """

    name = "tm_tensor.scatter"

    dimension_map = prop_def(DenseArrayBase.constr(i64))
    unique_indices = prop_def(BoolAttr, default_value=BoolAttr.from_bool(True))
    body = region_def("single_block")

    assembly_format = (
        "attr-dict `unique_indices` `(` custom<UniqueIndices>($unique_indices) `)` "
        f"{_INS} {_OUTS} $body {_RESULTS}"
    )
    custom_directives = (UniqueIndices,)

    def verify_(self) -> None:
        self.verify_operand_counts([2], 1)
        updates, indices, original = (get_static_shape(value.type) for value in self.operands)
        dimensions = self.dimension_map.get_values()
        if len(indices) != 2 or indices[1] not in (None, len(dimensions)):
            raise VerifyException(f"expected a matrix of indices with {len(dimensions)} columns")
        if not 0 <= len(updates) - 1 <= len(original) < len(dimensions) + len(updates):
            raise VerifyException("the indices and the updates do not cover the output's rank")
        for dimension in dimensions:
            _verify_dimension(dimension, self.outputs[0])
        _verify_body(self.body, self.outputs, get_element_type(self.inputs[0].type))


@irdl_op_definition
class SortOp(TmTensorOperation):
    """
    Sorts the outputs together. The body yields true if its first element may precede its second.
    """

    name = "tm_tensor.sort"

    dimension = prop_def(IntegerAttr[I64])
    body = region_def("single_block")

    assembly_format = (
        f"attr-dict `dimension` `(` $dimension `)` {_OPTIONAL_INS} {_OUTS} $body {_RESULTS}"
    )

    def verify_(self) -> None:
        self.verify_operand_counts([0], max(len(self.outputs), 1))
        for output in self.outputs:
            _verify_dimension(self.dimension.value.data, output)
        _verify_body(self.body, self.outputs, i1)


@irdl_op_definition
class TopkOp(TmTensorOperation):
    """
    The top k values and their indices. The body yields true if its first element ranks higher.
    """

    name = "tm_tensor.topk"

    dimension = prop_def(IntegerAttr[I64])
    body = region_def("single_block")

    assembly_format = f"attr-dict `dimension` `(` $dimension `)` {_INS} {_OUTS} $body {_RESULTS}"

    def verify_(self) -> None:
        self.verify_operand_counts([1, 2], 2)
        for operand in self.operands:
            _verify_dimension(self.dimension.value.data, operand)
        _verify_body(self.body, self.inputs[:1], i1)


@irdl_op_definition
class AttentionOp(TmTensorOperation):
    """`softmax(query @ key.T * scale + mask) @ value`. An `i1` mask selects the scores to keep."""

    name = "tm_tensor.attention"

    scale = opt_prop_def(FloatAttr)
    """Defaults to `1 / sqrt(head dimension)`."""

    assembly_format = f"attr-dict {_INS} {_OUTS} {_RESULTS}"

    def verify_(self) -> None:
        self.verify_operand_counts([3, 4], 1)
        ranks = {len(get_static_shape(value.type)) for value in self.operands}
        if len(ranks) != 1 or min(ranks) < 2:
            raise VerifyException(f"expected equal operand ranks >= 2, but got {sorted(ranks)}")


DIALECT = Dialect("tm_tensor", [AttentionOp, ScanOp, ScatterOp, SortOp, TopkOp, YieldOp])

RoundsInternally.attach([AttentionOp])
Sorts.attach([SortOp, TopkOp])
