"""The `math` ops that xDSL lacks."""

from typing import ClassVar

from xdsl.dialects import arith, math
from xdsl.irdl import (
    IRDLOperation,
    VarConstraint,
    irdl_op_definition,
    operand_def,
    prop_def,
    result_def,
    traits_def,
)
from xdsl.parser import Parser
from xdsl.traits import Pure

from xdsl_shard.dialects.patches._patching import extend_dialect
from xdsl_shard.dialects.patches.arith import infer_boolean_type

_FASTMATH_FORMAT = "(`fastmath` `` $fastmath^)? attr-dict"


class _FloatOp(IRDLOperation):
    T: ClassVar = VarConstraint("T", arith.floatingPointLike)

    fastmath = prop_def(arith.FastMathFlagsAttr, default_value=arith.FastMathFlagsAttr("none"))

    traits = traits_def(Pure())


@irdl_op_definition
class ErfcOp(math.FloatingPointLikeUnaryMathOperation):
    name = "math.erfc"

    traits = traits_def(Pure())


@irdl_op_definition
class ClampFOp(_FloatOp):
    name = "math.clampf"

    operand = operand_def(_FloatOp.T)
    min = operand_def(_FloatOp.T)
    max = operand_def(_FloatOp.T)
    result = result_def(_FloatOp.T)

    assembly_format = (
        f"$operand `to` ` ` `[` $min `,` $max `]` {_FASTMATH_FORMAT} `:` type($result)"
    )


@irdl_op_definition
class SincosOp(_FloatOp):
    name = "math.sincos"

    operand = operand_def(_FloatOp.T)
    sin = result_def(_FloatOp.T)
    cos = result_def(_FloatOp.T)

    assembly_format = f"$operand {_FASTMATH_FORMAT} `:` type($operand)"


class _FloatClassificationOp(_FloatOp):
    """Printed in generic form, since the declarative format cannot infer the result's type."""

    operand = operand_def(_FloatOp.T)
    result = result_def(arith.boolLike)

    @classmethod
    def parse(cls, parser: Parser):
        unresolved_operand = parser.parse_unresolved_operand()
        flags = arith.FastMathFlagsAttr("none")
        if parser.parse_optional_keyword("fastmath"):
            flags = arith.FastMathFlagsAttr(arith.FastMathFlagsAttr.parse_parameter(parser))
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        operand = parser.resolve_operand(unresolved_operand, parser.parse_type())
        return cls.create(
            operands=[operand],
            result_types=[infer_boolean_type(operand.type)],
            properties={"fastmath": flags},
            attributes=attributes,
        )


_CLASSIFICATION_OPS = [
    irdl_op_definition(
        type(f"Is{kind}Op", (_FloatClassificationOp,), {"name": f"math.is{kind.lower()}"})
    )
    for kind in ("Finite", "Inf", "NaN", "Normal")
]

DIALECT = extend_dialect(math.Math, [ErfcOp, ClampFOp, SincosOp, *_CLASSIFICATION_OPS])
