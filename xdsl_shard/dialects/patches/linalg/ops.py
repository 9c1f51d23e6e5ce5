"""The linalg ops that have their own custom syntax."""

from abc import ABC
from collections.abc import Sequence
from typing import ClassVar, Self

from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    I64,
    AffineMapAttr,
    ArrayAttr,
    DenseArrayBase,
    IndexType,
    IntegerAttr,
    MemRefType,
    ShapedType,
    StringAttr,
    TensorType,
    i64,
)
from xdsl.dialects.linalg import ops as upstream
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.dialects.linalg.attrs import IteratorType, IteratorTypeAttr
from xdsl.ir import Attribute, Operation, Region, SSAValue, SSAValues
from xdsl.irdl import (
    AttrSizedOperandSegments,
    IRDLOperation,
    ParsePropInAttrDict,
    SameVariadicOperandSize,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import NoMemoryEffect
from xdsl.utils.exceptions import VerifyException

from xdsl_shard.dialects.patches._patching import redefine_op
from xdsl_shard.dialects.patches._types import get_element_type
from xdsl_shard.dialects.patches.linalg import base
from xdsl_shard.dialects.patches.linalg.bodies import build_body

_Values = SSAValue | Sequence[SSAValue]
_Dimensions = DenseArrayBase | Sequence[int]
_ITERATOR_TYPES_BY_NAME: dict[Attribute, Attribute] = {
    StringAttr(str(kind)): IteratorTypeAttr(kind) for kind in IteratorType
}
_print_upstream_generic = upstream.GenericOp.print


@redefine_op(upstream.GenericOp)
class GenericOp(base.StructuredOp):
    indexing_maps = prop_def(ArrayAttr[AffineMapAttr])
    iterator_types = prop_def(ArrayAttr[IteratorTypeAttr])
    doc = opt_prop_def(StringAttr)
    library_call = opt_prop_def(StringAttr)

    irdl_options = (AttrSizedOperandSegments(),)

    print = _print_upstream_generic  # pyright: ignore[reportAssignmentType]

    def get_indexing_maps(self) -> ArrayAttr[AffineMapAttr]:
        return self.indexing_maps

    def get_iterator_types(self) -> ArrayAttr[IteratorTypeAttr]:
        return self.iterator_types

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        attributes = parser.parse_optional_attr_dict()
        names = ("indexing_maps", "iterator_types", "doc", "library_call")
        properties = {name: attributes.pop(name) for name in names if name in attributes}
        if isinstance(iterators := properties.get("iterator_types"), ArrayAttr):
            properties["iterator_types"] = ArrayAttr(
                _ITERATOR_TYPES_BY_NAME.get(iterator) or iterator for iterator in iterators
            )
        operands = [base.parse_operands(parser, "ins"), base.parse_operands(parser, "outs")]
        attributes |= base.parse_extra_attributes(parser)
        body = parser.parse_region()
        return cls.build(
            operands=operands,
            result_types=[base.parse_result_types(parser)],
            properties=properties,
            attributes=attributes,
            regions=[body],
        )


upstream.IndexOp.traits._traits = frozenset([NoMemoryEffect()])
upstream.YieldOp.traits.add_trait(NoMemoryEffect())


@redefine_op(upstream.IndexOp)
class IndexOp(IRDLOperation):
    dim = prop_def(IntegerAttr[I64])
    result = result_def(IndexType)

    assembly_format = "$dim attr-dict `:` type($result)"

    def verify_(self) -> None:
        if (parent := self.parent_op()) is None:
            return
        if not isinstance(parent, LinalgStructuredOperation):
            raise VerifyException("expected parent op with LinalgOp interface")
        if not 0 <= self.dim.value.data < (loop_count := len(parent.get_iterator_types())):
            raise VerifyException(
                f"expected dim ({self.dim.value.data}) to be lower than the number of loops "
                f"({loop_count}) of the enclosing LinalgOp"
            )


def _as_list(values: _Values) -> list[SSAValue]:
    return [SSAValue.get(values)] if isinstance(values, SSAValue | Operation) else list(values)


class _ShortFormOp(base.StructuredOp, ABC):
    """An op with the syntax `ins(...) outs(...) keyword = [...]` and inferred result types."""

    KEYWORD: ClassVar[str | None] = None

    @property
    def input(self) -> SSAValue:
        return self.operands[0]

    @property
    def init(self) -> SSAValue:
        return self.operands[-1]

    @property
    def result(self) -> Sequence[SSAValue]:
        return self.res

    def _initialize(
        self, inputs: _Values, outputs: _Values, dimensions: _Dimensions, body: Region | None
    ) -> None:
        inputs, outputs = _as_list(inputs), _as_list(outputs)
        if not isinstance(dimensions, DenseArrayBase):
            dimensions = DenseArrayBase.from_list(i64, dimensions)
        IRDLOperation.__init__(
            self,
            operands=[inputs, outputs],
            result_types=[base.infer_result_types(outputs)],
            properties={self.KEYWORD: dimensions} if self.KEYWORD else {},
            regions=[body or build_body([*inputs, *outputs], lambda first, *_: [first])],
        )

    def _get_operand_rank(self, operand_index: int) -> int:
        return len(base.get_value_shape(self.operands[operand_index]))

    def _get_remaining_dims(self, excluded: DenseArrayBase[I64], rank: int) -> tuple[int, ...]:
        """Return the dimensions below `rank` that are not in `excluded`, which is validated."""
        dimensions = excluded.get_values()
        remaining = tuple(dim for dim in range(rank) if dim not in dimensions)
        if len(remaining) + len(dimensions) != rank:
            raise VerifyException(
                f"expected {self.KEYWORD} to be distinct and in the range [0, {rank - 1}], "
                f"but found {list(dimensions)}"
            )
        return remaining

    def get_iterator_types(self) -> ArrayAttr[IteratorTypeAttr]:
        return base.build_iterator_types(self._get_operand_rank(-1))

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start, payload = parser.pos, _parse_payload(parser)
        inputs, outputs = base.parse_operands(parser, "ins"), base.parse_operands(parser, "outs")
        if not outputs or (cls.KEYWORD and len(inputs) != len(outputs)):
            parser.raise_error(f"{cls.name}: wrong number of inputs or outputs", start)
        dimensions = []
        if cls.KEYWORD:
            parser.parse_keyword(cls.KEYWORD)
            parser.parse_punctuation("=")
            dimensions = parser.parse_comma_separated_list(
                parser.Delimiter.SQUARE, parser.parse_integer
            )
        attributes = parser.parse_optional_attr_dict()
        op = cls.__new__(cls)
        op._initialize(
            inputs, outputs, dimensions, cls._parse_body(parser, payload, inputs, outputs)
        )
        op.attributes.update(attributes)
        return op

    @classmethod
    def _parse_body(
        cls,
        parser: Parser,
        payload: _Payload | None,
        inputs: Sequence[SSAValue],
        outputs: Sequence[SSAValue],
    ) -> Region | None:
        return None

    def print(self, printer: Printer) -> None:
        base.print_operands(printer, "ins", self.inputs)
        base.print_operands(printer, "outs", self.outputs)
        if self.KEYWORD:
            printer.print_string(f" {self.KEYWORD} = ")
            with printer.in_square_brackets():
                printer.print_list(getattr(self, self.KEYWORD).get_values(), printer.print_int)
        printer.print_op_attributes(self.attributes)


_Payload = tuple[type[Operation], dict[str, Attribute]]


def _parse_payload(parser: Parser) -> _Payload | None:
    """Parse an optional single-op body in short form, such as `{ arith.addf }`."""
    if parser.parse_optional_punctuation("{") is None:
        return None
    payload = parser._get_op_by_name(parser.parse_identifier()), parser.parse_optional_attr_dict()
    parser.parse_punctuation("}")
    return payload


def _parse_body_argument(parser: Parser) -> Parser.Argument:
    argument = parser.parse_argument()
    argument.location = parser.parse_optional_location()
    return argument


class _OpWithBody(_ShortFormOp, ABC):
    @classmethod
    def _parse_body(
        cls,
        parser: Parser,
        payload: _Payload | None,
        inputs: Sequence[SSAValue],
        outputs: Sequence[SSAValue],
    ) -> Region:
        if payload is None:
            arguments = parser.parse_comma_separated_list(
                parser.Delimiter.PAREN, lambda: _parse_body_argument(parser)
            )
            body = parser.parse_region(arguments)
            if not cls.KEYWORD and len(arguments) == len(inputs):  # `linalg.map` before MLIR 22.
                body.block.insert_arg(get_element_type(outputs[0].type), len(inputs))
            return body
        op_type, attributes = payload
        property_names = (
            op_type.get_irdl_definition().properties if issubclass(op_type, IRDLOperation) else {}
        )
        properties = {name: attributes.pop(name) for name in property_names if name in attributes}

        def emit_payload(*args: SSAValue) -> Sequence[SSAValue]:
            operands = (args[-1], *args[:-1]) if cls.KEYWORD else args[:-1]
            return op_type.create(
                operands=operands,
                result_types=[args[-1].type],
                properties=properties,
                attributes=attributes,
            ).results

        return build_body([*inputs, *outputs], emit_payload)

    def print(self, printer: Printer) -> None:
        super().print(printer)
        printer.print_string(" ")
        with printer.in_parens():
            printer.print_list(self.body.block.args, printer.print_block_argument)
        printer.print_string(" ")
        printer.print_region(self.body, print_entry_block_args=False)


@redefine_op(upstream.TransposeOp)
class TransposeOp(_ShortFormOp):
    KEYWORD: ClassVar[str | None] = "permutation"

    permutation = prop_def(DenseArrayBase.constr(i64))

    irdl_options = (SameVariadicOperandSize(), ParsePropInAttrDict())

    def __init__(
        self,
        input: SSAValue,
        init: SSAValue,
        permutation: _Dimensions,
        result: Attribute | None = None,
    ):
        self._initialize(input, init, permutation, None)

    def get_indexing_maps(self) -> ArrayAttr[AffineMapAttr]:
        permutation = self.permutation.get_values()
        loops = tuple(range(len(permutation)))
        self._get_remaining_dims(self.permutation, len(loops))
        return base.build_projection_maps(len(loops), tuple(map(permutation.index, loops)), loops)


@redefine_op(upstream.BroadcastOp)
class BroadcastOp(_ShortFormOp):
    KEYWORD: ClassVar[str | None] = "dimensions"

    dimensions = prop_def(DenseArrayBase.constr(i64))

    irdl_options = (SameVariadicOperandSize(), ParsePropInAttrDict())

    def __init__(
        self,
        input: SSAValue,
        init: SSAValue,
        dimensions: _Dimensions,
        result: Attribute | None = None,
    ):
        self._initialize(input, init, dimensions, None)

    @property
    def hidden_region(self) -> Region:
        return self.body

    def get_indexing_maps(self) -> ArrayAttr[AffineMapAttr]:
        rank = self._get_operand_rank(-1)
        return base.build_projection_maps(
            rank, self._get_remaining_dims(self.dimensions, rank), tuple(range(rank))
        )


@redefine_op(upstream.ReduceOp)
class ReduceOp(_OpWithBody):
    KEYWORD: ClassVar[str | None] = "dimensions"

    dimensions = prop_def(DenseArrayBase.constr(i64))

    irdl_options = (SameVariadicOperandSize(), ParsePropInAttrDict())

    def __init__(self, input: _Values, init: _Values, dimensions: _Dimensions, region: Region):
        self._initialize(input, init, dimensions, region)

    @property
    def region(self) -> Region:
        return self.body

    def get_indexing_maps(self) -> ArrayAttr[AffineMapAttr]:
        rank, input_count = self._get_operand_rank(0), len(self.inputs)
        parallel_dims = self._get_remaining_dims(self.dimensions, rank)
        return base.build_projection_maps(
            rank, *[tuple(range(rank))] * input_count, *[parallel_dims] * input_count
        )

    def get_iterator_types(self) -> ArrayAttr[IteratorTypeAttr]:
        return base.build_iterator_types(self._get_operand_rank(0), self.dimensions.get_values())


@irdl_op_definition
class MapOp(_OpWithBody):
    name = "linalg.map"

    inputs = var_operand_def(ShapedType)
    outputs = operand_def(ShapedType)  # pyright: ignore[reportAssignmentType]

    def __init__(self, inputs: Sequence[SSAValue], init: SSAValue, body: Region):
        self._initialize(inputs, init, (), body)

    def get_indexing_maps(self) -> ArrayAttr[AffineMapAttr]:
        rank = self._get_operand_rank(-1)
        return base.build_projection_maps(rank, *[tuple(range(rank))] * len(self.operands))


# The generic form has exactly one output and no segment sizes, but callers expect a sequence.
MapOp.outputs = property(lambda op: SSAValues(op.operands[-1:]))  # pyright: ignore[reportAttributeAccessIssue]


@irdl_op_definition
class SoftmaxOp(IRDLOperation):
    name = "linalg.softmax"

    input = operand_def(TensorType | MemRefType)
    output = operand_def(TensorType | MemRefType)
    dimension = prop_def(IntegerAttr[I64])
    result = var_result_def(TensorType)

    traits = traits_def(base.BodyEffects())

    assembly_format = (
        "attr-dict `dimension` `(` $dimension `)` `ins` `(` $input `:` type($input) `)` "
        "`outs` `(` $output `:` type($output) `)` (`->` type($result)^)?"
    )

    def __init__(self, input: SSAValue, output: SSAValue, dimension: int):
        super().__init__(
            operands=[input, output],
            result_types=[base.infer_result_types([output])],
            properties={"dimension": IntegerAttr(dimension, i64)},
        )

    def verify_(self) -> None:
        source, target = base.get_value_shape(self.input), base.get_value_shape(self.output)
        if len(source) != len(target) or any(
            a != b and DYNAMIC_INDEX not in (a, b) for a, b in zip(source, target)
        ):
            raise VerifyException("incompatible output shape")
        if not 0 <= self.dimension.value.data < len(source):
            raise VerifyException("incorrect dimension specified")
        if list(self.result_types) != base.infer_result_types([self.output]):
            raise VerifyException("expected the result to have the type of the output")
