"""TOSA's tensor ops in MLIR 22's syntax. xDSL defines a third of them, and no batched `matmul`."""

from collections.abc import Iterator, Mapping
from typing import ClassVar, Self, cast

from xdsl.dialects import tosa
from xdsl.dialects.builtin import (
    I32,
    BoolAttr,
    DenseArrayBase,
    DenseIntOrFPElementsAttr,
    DenseResourceAttr,
    FloatAttr,
    IntAttr,
    IntegerAttr,
    TensorType,
    i1,
    i32,
    i64,
)
from xdsl.dialects.tosa import NanMode, NanModeAttr, RoundingMode, RoundingModeAttr
from xdsl.dialects.utils import EnumAttribute, parse_assignment, print_assignment
from xdsl.ir import Attribute, Dialect, Operation, ParametrizedAttribute, TypeAttribute
from xdsl.irdl import (
    AnyAttr,
    IRDLOperation,
    VarConstraint,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException
from xdsl.utils.str_enum import StrEnum

from xdsl_shard.dialects.element_types import get_element_type, get_static_shape
from xdsl_shard.dialects.op_traits import (
    Division,
    PositiveDomain,
    PreservesValues,
    RoundsInternally,
)
from xdsl_shard.dialects.patches._patching import redefine_op


class ResizeMode(StrEnum):
    NEAREST_NEIGHBOR = "NEAREST_NEIGHBOR"
    BILINEAR = "BILINEAR"


@irdl_attr_definition
class ResizeModeAttr(EnumAttribute[ResizeMode]):
    name = "tosa.resize_mode"

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> ResizeMode:
        with parser.in_angle_brackets():
            return parser.parse_str_enum(ResizeMode)


@irdl_attr_definition
class ShapeType(ParametrizedAttribute, TypeAttribute):
    """A list of `rank` compile-time constant sizes."""

    name = "tosa.shape"

    rank: IntAttr

    def print_parameters(self, printer: Printer) -> None:
        printer.print_string(f"<{self.rank.data}>")

    @classmethod
    def parse_parameters(cls, parser: AttrParser) -> list[Attribute]:
        with parser.in_angle_brackets():
            return [IntAttr(parser.parse_integer())]


_ENUM_PROPERTIES: dict[str, type[EnumAttribute]] = {
    "nan_mode": NanModeAttr,
    "rounding_mode": RoundingModeAttr,
    "mode": ResizeModeAttr,
}
"""The properties whose values the custom syntax writes as bare keywords."""

_ENTRIES_PER_DIMENSION = {"kernel": 1, "stride": 1, "dilation": 1, "pad": 2, "out_pad": 2}


def _parse_attribute_entry(parser: Parser) -> tuple[str, Attribute]:
    position = parser.pos
    if (key := parser.parse_optional_identifier()) in _ENUM_PROPERTIES:
        parser.parse_punctuation("=")
        if (attribute := parser.parse_optional_attribute()) is None:
            attribute = _ENUM_PROPERTIES[key](
                parser.parse_str_enum(_ENUM_PROPERTIES[key].enum_type)
            )
        return key, attribute
    parser._resume_from(position)
    return parser._parse_attribute_entry()


class TosaOperation(IRDLOperation):
    """`operands {properties and attributes} : functional-type`, with one result."""

    OPERAND_RANKS: ClassVar[tuple[int, ...]] = ()
    """The required ranks of the leading operands."""

    BROADCAST_COUNT: ClassVar[int] = 0
    """The number of leading operands that are broadcast to the result's shape."""

    traits = traits_def(Pure())

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        position = parser.pos
        operands = parser.parse_optional_undelimited_comma_separated_list(
            parser.parse_optional_unresolved_operand, parser.parse_unresolved_operand
        )
        entries = parser.parse_optional_comma_separated_list(
            parser.Delimiter.BRACES, lambda: _parse_attribute_entry(parser)
        )
        parser.parse_punctuation(":")
        signature = parser.parse_function_type()
        attributes = dict(entries or ())
        names = [name for name in cls.get_irdl_definition().properties if name in attributes]
        properties = {name: attributes.pop(name) for name in names}
        return cls.create(
            operands=parser.resolve_operands(operands or (), signature.inputs.data, position),
            result_types=signature.outputs.data,
            properties=properties,
            attributes=attributes,
        )

    def print(self, printer: Printer) -> None:
        def print_entry(entry: tuple[str, Attribute]) -> None:
            key, value = entry
            printer.print_identifier_or_string_literal(key)
            printer.print_string(" = ")
            if key in _ENUM_PROPERTIES and isinstance(value, EnumAttribute):
                printer.print_string(value.data)
            else:
                printer.print_attribute(value)

        if self.operands:
            printer.print_string(" ")
            printer.print_list(self.operands, printer.print_operand)
        entries = self.properties | self.attributes
        if entries.get("nan_mode") == _PROPAGATE:
            del entries["nan_mode"]
        if entries:
            printer.print_string(" ")
            with printer.in_braces():
                printer.print_list(sorted(entries.items()), print_entry)
        printer.print_string(" : ")
        printer.print_function_type(self.operand_types, self.result_types)

    def verify_(self) -> None:
        shapes = [get_static_shape(operand.type) for operand in self.operands]
        if any(len(shape) != rank for shape, rank in zip(shapes, self.OPERAND_RANKS)):
            raise VerifyException(f"expected operands of ranks {list(self.OPERAND_RANKS)}")
        verify_boolean_result(self)
        if self.BROADCAST_COUNT:
            _verify_broadcast(self, shapes[: self.BROADCAST_COUNT])
        if shapes:
            _verify_dimensions(self.properties, len(shapes[0]))


_NUMERIC_OPS = frozenset(
    f"tosa.{name}"
    for names in (
        "add sub negate intdiv pow clz clamp table rescale reduce_sum argmax",
        "logical_left_shift logical_right_shift arithmetic_right_shift",
        "matmul conv2d conv3d depthwise_conv2d transpose_conv2d avg_pool2d resize",
    )
    for name in names.split()
)
"""The ops whose result can be outside {0, 1} when all operand elements are 0 or 1."""


def verify_boolean_result(op: Operation) -> None:
    """Reject arithmetic in `i1`: `true + true` is false in MLIR's lowering, and true in PyTorch."""
    if op.name not in _NUMERIC_OPS or get_element_type(op.results[0].type) != i1:
        return
    if op.properties.get("mode") != ResizeModeAttr(ResizeMode.NEAREST_NEIGHBOR):
        raise VerifyException(
            "TOSA does not define this op for a result of i1; "
            "use a logical op, or tosa.cast the operands to a wider integer type"
        )


def _verify_broadcast(op: TosaOperation, shapes: list[tuple[int | None, ...]]) -> None:
    def are_compatible(result: int | None, *sizes: int | None) -> bool:
        if None not in sizes and set(sizes) == {1}:
            return result in (1, None)
        return len({result, *(size for size in sizes if size != 1)} - {None}) <= 1

    result = get_static_shape(op.results[0].type)
    if any(len(shape) != len(result) for shape in shapes) or not all(
        map(are_compatible, result, *shapes)
    ):
        raise VerifyException(f"'{op.name}' Operand and result tensor shapes are not compatible")


def _verify_dimensions(properties: Mapping[str, Attribute], rank: int) -> None:
    for key, value in properties.items():
        if key == "axis" and isinstance(value, IntegerAttr) and not 0 <= value.value.data < rank:
            raise VerifyException(f"axis {value.value.data} is out of range for rank {rank}")
        if not isinstance(value, DenseArrayBase):
            continue
        entries = value.get_values()
        if key == "perms":
            if sorted(entries) != list(range(rank)):
                raise VerifyException(f"perms must be a permutation of {rank} dimensions")
        elif len(entries) != (count := _ENTRIES_PER_DIMENSION[key] * (rank - 2)):
            raise VerifyException(f"{key} must have {count} entries")
        elif key != "out_pad" and min(entries) < (minimum := 0 if key == "pad" else 1):
            raise VerifyException(f"the entries of {key} must be at least {minimum}")


@irdl_op_definition
class ConstOp(IRDLOperation):
    """MLIR gives this op no custom syntax."""

    name = "tosa.const"

    values = prop_def(DenseIntOrFPElementsAttr | DenseResourceAttr)
    output = result_def(TensorType)

    traits = traits_def(Pure())


@redefine_op(tosa.IfOp)
class IfOp(IRDLOperation):
    """Both regions take `input_list` as arguments, and may also capture enclosing values."""

    cond = operand_def(TensorType.constr(i1))
    input_list = var_operand_def(TensorType)
    output = var_result_def(TensorType)
    true_region = region_def("single_block")
    false_region = region_def("single_block")

    def verify_(self) -> None:
        if any(size not in (1, None) for size in get_static_shape(self.cond.type)):
            raise VerifyException(f"expected a condition of one element, but got {self.cond.type}")
        for region in self.regions:
            if region.block.arg_types != self.input_list.types:
                raise VerifyException("expected both regions to take arguments of the input types")
            terminator = region.block.last_op
            if terminator is None or terminator.operand_types != self.result_types:
                raise VerifyException("expected both regions to yield values of the result types")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start, condition = parser.pos, parser.parse_unresolved_operand()
        assignments = parser.parse_optional_comma_separated_list(
            parser.Delimiter.PAREN, lambda: parse_assignment(parser)
        )
        parser.parse_punctuation(":")
        operand_types, result_types = [parser.parse_type()], ()
        if assignments is not None:
            signature = parser.parse_function_type()
            operand_types = [*operand_types, *signature.inputs]
            result_types = signature.outputs.data
        elif parser.parse_optional_punctuation("->"):
            result_types = parser.parse_optional_comma_separated_list(
                parser.Delimiter.PAREN, parser.parse_type
            )
            if result_types is None:
                result_types = [parser.parse_type()]
        unresolved_operands = [condition, *(value for _, value in assignments or ())]
        operands = parser.resolve_operands(unresolved_operands, operand_types, start)
        regions = [parser.parse_region()]
        parser.parse_keyword("else")
        regions.append(parser.parse_region())
        return cls.create(
            operands=operands,
            result_types=result_types,
            regions=regions,
            attributes=parser.parse_optional_attr_dict(),
        )

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_operand(self.cond)
        if self.input_list:
            printer.print_string(" ")
            with printer.in_parens():
                pairs = zip(self.true_region.block.args, self.input_list)
                printer.print_list(pairs, lambda pair: print_assignment(printer, *pair))
        printer.print_string(" : ")
        printer.print_attribute(self.cond.type)
        if self.input_list:
            printer.print_string(" ")
            printer.print_function_type(self.input_list.types, self.result_types)
        else:
            printer.print_string(" -> ")
            with printer.in_parens():
                printer.print_list(self.result_types, printer.print_attribute)
        for separator, region in zip((" ", " else "), self.regions):
            printer.print_string(separator)
            printer.print_region(region)
        printer.print_op_attributes(self.attributes)


_PROPAGATE = NanModeAttr(NanMode.PROPAGATE)
_SAME_TYPE = TensorType.constr(VarConstraint("T", AnyAttr()))
_BOOL_TENSOR = TensorType.constr(i1)
_TYPE_CONSTRAINTS = {"": TensorType, "same": _SAME_TYPE, "bool": _BOOL_TENSOR, "shape": ShapeType}

_PROPERTIES = {
    "acc_type": prop_def(TypeAttribute),
    "axis": prop_def(IntegerAttr[I32]),
    "local_bound": opt_prop_def(BoolAttr),
    "max_val": prop_def(IntegerAttr | FloatAttr),
    "min_val": prop_def(IntegerAttr | FloatAttr),
    "mode": prop_def(ResizeModeAttr),
    "nan_mode": prop_def(NanModeAttr, default_value=_PROPAGATE),
    "perms": prop_def(DenseArrayBase.constr(i32)),
    "rounding_mode": prop_def(
        RoundingModeAttr, default_value=RoundingModeAttr(RoundingMode.SINGLE_ROUND)
    ),
    "values": prop_def(DenseIntOrFPElementsAttr),
    **dict.fromkeys(_ENTRIES_PER_DIMENSION, prop_def(DenseArrayBase.constr(i64))),
    **dict.fromkeys(
        ("round", "scale32", "per_channel", "input_unsigned", "output_unsigned"),
        prop_def(BoolAttr),
    ),
}


def _define_ops(
    names: str, signature: str, properties: str = "", ranks: tuple[int, ...] = (), broadcast=0
) -> Iterator[type[TosaOperation]]:
    """
    Yield an op class for each of the space-separated `names`.

    In `signature`, `x:same` declares an operand `x` that satisfies `_TYPE_CONSTRAINTS["same"]`, and
    `*x` is variadic. `broadcast` is the op's `BROADCAST_COUNT`.
    """
    operands, result = signature.split("->")
    fields: dict[str, object] = {"OPERAND_RANKS": ranks, "BROADCAST_COUNT": broadcast}
    fields["__annotations__"] = dict.fromkeys(fields, ClassVar[object])
    for operand in operands.split():
        name, _, constraint = operand.partition(":")
        define_operand = var_operand_def if name.startswith("*") else operand_def
        fields[name.lstrip("*")] = define_operand(_TYPE_CONSTRAINTS[constraint])
    fields["output"] = result_def(_TYPE_CONSTRAINTS[result.strip()])
    fields |= {key: _PROPERTIES[key] for key in properties.split()}
    for name in names.split():
        class_name = name.title().replace("_", "") + "Op"
        op_class = type(class_name, (TosaOperation,), {"name": f"tosa.{name}", **fields})
        yield irdl_op_definition(cast(type[TosaOperation], op_class))


_UNARY = "input1:same -> same"
_BINARY = "input1:same input2:same -> same"
_CONVOLUTION = "input weight bias input_zp weight_zp ->"
_CONVOLUTION_PROPERTIES = "pad stride dilation acc_type local_bound"

_OPERATIONS = (
    _define_ops("abs bitwise_not ceil clz cos exp floor identity log", _UNARY, broadcast=1),
    _define_ops("erf reciprocal rsqrt sigmoid sin tanh", _UNARY, broadcast=1),
    _define_ops("logical_not", "input1:bool -> bool", broadcast=1),
    _define_ops("negate", "input1:same input1_zp output_zp -> same", broadcast=1),
    _define_ops("clamp", "input:same -> same", "min_val max_val nan_mode", broadcast=1),
    _define_ops("cast", "input ->", broadcast=1),
    _define_ops("table", "input1 table ->", broadcast=1),
    _define_ops(
        "rescale",
        "input multiplier shift input_zp output_zp ->",
        "scale32 rounding_mode per_channel input_unsigned output_unsigned",
        broadcast=1,
    ),
    _define_ops("add sub pow intdiv bitwise_and bitwise_or bitwise_xor", _BINARY, broadcast=2),
    _define_ops("logical_left_shift logical_right_shift", _BINARY, broadcast=2),
    _define_ops("arithmetic_right_shift", _BINARY, "round", broadcast=2),
    _define_ops("maximum minimum", _BINARY, "nan_mode", broadcast=2),
    _define_ops("mul", "input1:same input2:same shift ->", broadcast=2),
    _define_ops(
        "logical_and logical_or logical_xor", "input1:bool input2:bool -> bool", broadcast=2
    ),
    _define_ops("equal greater greater_equal", "input1:same input2:same -> bool", broadcast=2),
    _define_ops("select", "input1:bool input2:same input3:same -> same", broadcast=3),
    _define_ops("reduce_all reduce_any", "input:bool -> bool", "axis"),
    _define_ops("reduce_product reduce_sum", "input:same -> same", "axis"),
    _define_ops("reduce_max reduce_min", "input:same -> same", "axis nan_mode"),
    _define_ops("argmax", "input ->", "axis nan_mode"),
    _define_ops("matmul", "a b a_zp b_zp ->", ranks=(3, 3)),
    _define_ops("conv2d depthwise_conv2d", _CONVOLUTION, _CONVOLUTION_PROPERTIES, (4, 4, 1)),
    _define_ops("conv3d", _CONVOLUTION, _CONVOLUTION_PROPERTIES, (5, 5, 1)),
    _define_ops("transpose_conv2d", _CONVOLUTION, "out_pad stride acc_type local_bound", (4, 4, 1)),
    _define_ops(
        "avg_pool2d", "input:same input_zp output_zp -> same", "kernel stride pad acc_type", (4,)
    ),
    _define_ops("max_pool2d", "input:same -> same", "kernel stride pad nan_mode", (4,)),
    _define_ops("concat", "*input1:same -> same", "axis"),
    _define_ops("pad", "input1:same padding:shape pad_const:same -> same"),
    _define_ops("reshape", "input1:same shape:shape -> same"),
    _define_ops("reverse", "input1:same -> same", "axis"),
    _define_ops("slice", "input1:same start:shape size:shape -> same"),
    _define_ops("tile", "input1:same multiples:shape -> same"),
    _define_ops("transpose", "input1:same -> same", "perms"),
    _define_ops("gather", "values:same indices -> same", ranks=(3, 2)),
    _define_ops("scatter", "values_in:same indices input:same -> same", ranks=(3, 2, 3)),
    _define_ops("resize", "input scale:shape offset:shape border:shape ->", "mode", (4,)),
    _define_ops("const_shape", "-> shape", "values"),
)

DIALECT = Dialect(
    "tosa",
    [ConstOp, IfOp, tosa.YieldOp, *(op for family in _OPERATIONS for op in family)],
    [NanModeAttr, RoundingModeAttr, ResizeModeAttr, ShapeType],
)

Division.attach_by_name(DIALECT, "intdiv")
PositiveDomain.attach_by_name(DIALECT, "rsqrt log reciprocal")
PreservesValues.attach_by_name(DIALECT, "cast identity reshape slice tile transpose concat select")
RoundsInternally.attach_by_name(
    DIALECT,
    "avg_pool2d conv2d conv3d depthwise_conv2d transpose_conv2d matmul reduce_product reduce_sum "
    "resize cos erf exp log pow rsqrt sigmoid sin tanh",
)
