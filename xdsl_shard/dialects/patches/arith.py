"""Patches to `arith`: selects and casts on tensors, missing syntax and ops, and integer folds."""

import operator
from collections.abc import Callable
from enum import IntEnum
from typing import ClassVar, Self

from xdsl.dialects import arith
from xdsl.dialects.builtin import (
    I32,
    AnyFloat,
    BoolAttr,
    IndexType,
    IntegerAttr,
    IntegerType,
    ShapedType,
    UnitAttr,
    container_of,
    i1,
    i32,
    i64,
)
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import (
    AnyAttr,
    IRDLOperation,
    VarConstraint,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    result_def,
    traits_def,
)
from xdsl.irdl.declarative_assembly_format import (
    AttributeVariable,
    CustomDirective,
    ParsingState,
    PrintingState,
    irdl_custom_directive,
)
from xdsl.parser import Parser
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.printer import Printer
from xdsl.traits import ConstantLike, NoMemoryEffect, Pure
from xdsl.utils.exceptions import VerifyException

from xdsl_shard.dialects.patches._patching import (
    add_canonicalization_pattern,
    add_optional_property,
    extend_dialect,
    override_verifier,
    redefine_op,
    set_assembly_format,
)
from xdsl_shard.dialects.patches._types import get_element_type

_Operand = SSAValue | Operation
_NO_FASTMATH = arith.FastMathFlagsAttr("none")
_INTEGER_LIKE = container_of(IntegerType)


infer_boolean_type = arith.ComparisonOperation.infer_result_type
"""Return the type that has `i1` elements and the shape of its argument."""

_PREDICATES: dict[type[Operation], list[str]] = {
    arith.CmpiOp: arith.CMPI_COMPARISON_OPERATIONS,
    arith.CmpfOp: arith.CMPF_COMPARISON_OPERATIONS,
}


def _parse_comparison(op_type: type[arith.CmpiOp | arith.CmpfOp], parser: Parser) -> Operation:
    """Unlike xDSL's parser, accept a quoted predicate and an attribute dictionary."""
    predicate = parser.parse_optional_str_literal() or parser.parse_identifier()
    parser.parse_punctuation(",")
    lhs = parser.parse_unresolved_operand()
    parser.parse_punctuation(",")
    rhs = parser.parse_unresolved_operand()
    properties: dict[str, Attribute] = {}
    if parser.parse_optional_keyword("fastmath"):
        flags = arith.FastMathFlagsAttr.parse_parameter(parser)
        properties["fastmath"] = arith.FastMathFlagsAttr(flags)
    attributes = parser.parse_optional_attr_dict()
    parser.parse_punctuation(":")
    lhs_value, rhs_value = parser.resolve_operands(
        [lhs, rhs], [parser.parse_type()] * 2, parser.pos
    )
    op = op_type(lhs_value, rhs_value, predicate)
    op.properties.update(properties)
    op.attributes.update(attributes)
    return op


def _print_comparison(op: arith.CmpiOp | arith.CmpfOp, printer: Printer) -> None:
    printer.print_string(f" {_PREDICATES[type(op)][op.predicate.value.data]}, ")
    printer.print_list(op.operands, printer.print_operand)
    if isinstance(op, arith.CmpfOp) and op.fastmath != _NO_FASTMATH:
        printer.print_string(" fastmath")
        op.fastmath.print_parameter(printer)
    printer.print_op_attributes(op.attributes)
    printer.print_string(" : ")
    printer.print_attribute(op.lhs.type)


def _verify_comparison(op: arith.CmpiOp | arith.CmpfOp) -> None:
    arith.ComparisonOperation.verify_(op)
    if not 0 <= op.predicate.value.data < len(_PREDICATES[type(op)]):
        raise VerifyException(f"unknown predicate {op.predicate.value.data}")


for _comparison in (arith.CmpiOp, arith.CmpfOp):
    _comparison.parse = classmethod(_parse_comparison)  # pyright: ignore[reportAttributeAccessIssue]
    _comparison.print = _print_comparison  # pyright: ignore[reportAttributeAccessIssue]
    override_verifier(_comparison)(_verify_comparison)

# The upstream pattern folds a comparison of tensors with `?` sizes to a constant with no elements.
arith.CmpiOp.traits = traits_def(Pure())


@redefine_op(arith.SelectOp)
class SelectOp(IRDLOperation):
    T: ClassVar = VarConstraint("T", AnyAttr())

    cond = operand_def(arith.boolLike)
    lhs = operand_def(T)
    rhs = operand_def(T)
    result = result_def(T)

    def verify_(self) -> None:
        if self.cond.type not in (i1, infer_boolean_type(self.result.type)):
            raise VerifyException("expected the condition to be i1 or have the result's shape")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        no_delimiter = parser.Delimiter.NONE
        unresolved_operands = parser.parse_comma_separated_list(
            no_delimiter, parser.parse_unresolved_operand
        )
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        condition_type, type = i1, parser.parse_type()
        if parser.parse_optional_punctuation(","):
            condition_type, type = type, parser.parse_type()
        operands = parser.resolve_operands(
            unresolved_operands, [condition_type, type, type], parser.pos
        )
        return cls.create(operands=operands, result_types=[type], attributes=attributes)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_list(self.operands, printer.print_operand)
        printer.print_op_attributes(self.attributes)
        printer.print_string(" : ")
        types = [self.result.type] if self.cond.type == i1 else self.operand_types[:2]
        printer.print_list(types, printer.print_attribute)


class _Cast(IRDLOperation):
    assembly_format = "$input attr-dict `:` type($input) `to` type($result)"
    traits = traits_def(Pure())

    def __init__(self, op: _Operand, target_type: Attribute):
        IRDLOperation.__init__(self, operands=[op], result_types=[target_type])

    def verify_(self) -> None:
        types = self.operands[0].type, self.results[0].type
        shapes = [type.get_shape() if isinstance(type, ShapedType) else None for type in types]
        if shapes[0] != shapes[1] or not self.can_convert(*map(get_element_type, types)):
            raise VerifyException(
                f"operand type '{types[0]}' and result type '{types[1]}' are cast incompatible"
            )

    def can_convert(self, source: Attribute, target: Attribute) -> bool:
        return True


def _is_narrower(narrow: Attribute, wide: Attribute) -> bool:
    assert isinstance(narrow, IntegerType) and isinstance(wide, IntegerType)
    return narrow.bitwidth < wide.bitwidth


class _FloatToInteger(_Cast):
    input = operand_def(container_of(AnyFloat))
    result = result_def(_INTEGER_LIKE)


class _IntegerToFloat(_Cast):
    input = operand_def(_INTEGER_LIKE)
    result = result_def(container_of(AnyFloat))


class _Extension(_Cast):
    input = operand_def(_INTEGER_LIKE)
    result = result_def(_INTEGER_LIKE)

    def can_convert(self, source: Attribute, target: Attribute) -> bool:
        return _is_narrower(source, target)


class _Truncation(_Extension):
    overflow_flags = opt_prop_def(arith.IntegerOverflowAttr, prop_name="overflowFlags")

    assembly_format = (
        "$input (`overflow` `` $overflowFlags^)? attr-dict `:` type($input) `to` type($result)"
    )

    def can_convert(self, source: Attribute, target: Attribute) -> bool:
        return _is_narrower(target, source)


class _FloatToFloat(_Cast):
    input = operand_def(arith.floatingPointLike)
    result = result_def(arith.floatingPointLike)
    fastmath = opt_prop_def(arith.FastMathFlagsAttr)

    assembly_format = (
        "$input (`fastmath` `` $fastmath^)? attr-dict `:` type($input) `to` type($result)"
    )


class RoundingMode(IntEnum):
    """The values of `arith.truncf`'s `roundingmode`. In lower case, the names are its keywords."""

    TO_NEAREST_EVEN = 0
    DOWNWARD = 1
    UPWARD = 2
    TOWARD_ZERO = 3
    TO_NEAREST_AWAY = 4


def get_rounding_mode(op: Operation) -> RoundingMode:
    mode = op.properties.get("roundingmode")
    return RoundingMode(mode.value.data if isinstance(mode, IntegerAttr) else 0)


@irdl_custom_directive
class OptionalRoundingMode(CustomDirective):
    mode: AttributeVariable

    def parse(self, parser: Parser, state: ParsingState) -> None:
        for mode in RoundingMode:
            if parser.parse_optional_keyword(mode.name.lower()):
                self.mode.set(state, IntegerAttr(mode.value, i32))
                return

    def print(self, printer: Printer, state: PrintingState, op: IRDLOperation) -> None:
        if self.mode.get(op) is not None:
            state.print_whitespace(printer)
            printer.print_string(get_rounding_mode(op).name.lower())


class _FloatTruncation(_FloatToFloat):
    roundingmode = opt_prop_def(IntegerAttr[I32])

    assembly_format = (
        "$input custom<OptionalRoundingMode>($roundingmode) (`fastmath` `` $fastmath^)? attr-dict "
        "`:` type($input) `to` type($result)"
    )
    custom_directives = (OptionalRoundingMode,)

    def verify_(self) -> None:
        super().verify_()
        if self.roundingmode is not None and self.roundingmode.value.data not in RoundingMode:
            raise VerifyException(f"unknown rounding mode {self.roundingmode.value.data}")


class _IndexCast(_Cast):
    input = operand_def(arith.signlessIntegerLike)
    result = result_def(arith.signlessIntegerLike)

    def can_convert(self, source: Attribute, target: Attribute) -> bool:
        return isinstance(source, IndexType) != isinstance(target, IndexType)


for _definition, _upstream_ops in (
    (_FloatToInteger, (arith.FPToSIOp, arith.FPToUIOp)),
    (_IntegerToFloat, (arith.SIToFPOp, arith.UIToFPOp)),
    (_Extension, (arith.ExtSIOp, arith.ExtUIOp)),
    (_Truncation, (arith.TruncIOp,)),
    (_FloatToFloat, (arith.ExtFOp,)),
    (_FloatTruncation, (arith.TruncFOp,)),
    (_IndexCast, (arith.IndexCastOp,)),
):
    for _upstream_op in _upstream_ops:
        redefine_op(_upstream_op)(_definition)


@irdl_op_definition
class IndexCastUIOp(_IndexCast):
    name = "arith.index_castui"


@irdl_op_definition
class RemfOp(arith.FloatingPointLikeBinaryOperation):
    name = "arith.remf"

    traits = traits_def(Pure())


arith.RemUIOp.traits.add_trait(NoMemoryEffect())

# In MLIR, `exact` makes an inexact result poison. Here the flag does not change the result.
for _op in (arith.DivSIOp, arith.DivUIOp, arith.ShRSIOp, arith.ShRUIOp):
    add_optional_property(_op, "isExact", UnitAttr)
    set_assembly_format(_op, "$lhs `,` $rhs (`exact` $isExact^)? attr-dict `:` type($result)")

_Fold = Callable[[int, int], int | None]


def _divide_toward_zero(a: int, b: int) -> int:
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


def _restrict_to_nonzero_divisor(fold: _Fold) -> _Fold:
    """Restrict `fold` to a nonzero second operand."""
    return lambda a, b: fold(a, b) if b else None


def _restrict_to_non_negative(fold: _Fold) -> _Fold:
    """
    Restrict `fold` to non-negative operands.

    The unsigned value of a negative integer depends on its bit width, which a fold does not have.
    """
    return lambda a, b: fold(a, b) if min(a, b) >= 0 else None


for _op, _fold in (
    (arith.DivSIOp, _restrict_to_nonzero_divisor(_divide_toward_zero)),
    (arith.RemSIOp, _restrict_to_nonzero_divisor(lambda a, b: a - b * _divide_toward_zero(a, b))),
    (arith.FloorDivSIOp, _restrict_to_nonzero_divisor(operator.floordiv)),
    (arith.CeilDivSIOp, _restrict_to_nonzero_divisor(lambda a, b: -(-a // b))),
    (arith.MinSIOp, min),
    (arith.MaxSIOp, max),
    (arith.DivUIOp, _restrict_to_non_negative(_restrict_to_nonzero_divisor(operator.floordiv))),
    (arith.RemUIOp, _restrict_to_non_negative(_restrict_to_nonzero_divisor(operator.mod))),
    (
        arith.CeilDivUIOp,
        _restrict_to_non_negative(_restrict_to_nonzero_divisor(lambda a, b: -(-a // b))),
    ),
    (arith.MinUIOp, _restrict_to_non_negative(min)),
    (arith.MaxUIOp, _restrict_to_non_negative(max)),
):
    _op.py_operation = staticmethod(_fold)  # pyright: ignore[reportAttributeAccessIssue, reportArgumentType]


def get_constant_integer(value: SSAValue, unsigned: bool = False) -> int | None:
    """Return the value of an integer or index constant, or None if `value` is not one."""
    if not isinstance(constant := ConstantLike.get_constant_value(value), IntegerAttr):
        return None
    width = value.type.bitwidth if isinstance(value.type, IntegerType) else 64
    return constant.value.data % (1 << width) if unsigned else constant.value.data


class FoldComparison(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: arith.CmpiOp, rewriter: PatternRewriter) -> None:
        predicate = arith.CMPI_COMPARISON_OPERATIONS[op.predicate.value.data]
        lhs, rhs = (get_constant_integer(value, predicate[0] == "u") for value in op.operands)
        if op.lhs is op.rhs:
            lhs = rhs = 0
        if op.result.type == i1 and lhs is not None and rhs is not None:
            result = getattr(operator, predicate[-2:])(lhs, rhs)
            rewriter.replace(op, arith.ConstantOp(BoolAttr.from_bool(result)))


class FoldIntegerCast(RewritePattern):
    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        value = get_constant_integer(op.operands[0], unsigned=op.name.endswith("ui"))
        if value is not None and isinstance(type := op.results[0].type, IntegerType | IndexType):
            value = IntegerAttr(value, i64, truncate_bits=True).value.data
            rewriter.replace(op, arith.ConstantOp(IntegerAttr(value, type, truncate_bits=True)))


add_canonicalization_pattern(FoldComparison(), arith.CmpiOp)
add_canonicalization_pattern(
    FoldIntegerCast(),
    *(arith.IndexCastOp, IndexCastUIOp, arith.ExtSIOp, arith.ExtUIOp, arith.TruncIOp),
)

DIALECT = extend_dialect(arith.Arith, [IndexCastUIOp, RemfOp])
