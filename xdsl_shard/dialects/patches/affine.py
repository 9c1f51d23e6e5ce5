"""`affine.max`, which xDSL lacks."""

from typing import Self

from xdsl.dialects import affine
from xdsl.dialects.builtin import AffineMapAttr, IndexType
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from xdsl_shard.dialects.patches._patching import extend_dialect

affine.MinOp.traits.add_trait(Pure())


@irdl_op_definition
class MaxOp(IRDLOperation):
    name = "affine.max"

    arguments = var_operand_def(IndexType)
    result = result_def(IndexType)
    map = prop_def(AffineMapAttr)

    traits = traits_def(Pure())

    print = affine.MinOp.print  # pyright: ignore[reportAssignmentType]

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        min_op = affine.MinOp.parse(parser)
        op = cls.create(
            operands=min_op.operands, result_types=min_op.result_types, properties=min_op.properties
        )
        min_op.erase()
        return op

    def verify_(self) -> None:
        if len(self.operands) != (count := self.map.data.num_dims + self.map.data.num_symbols):
            raise VerifyException(f"expected {count} operands, but got {len(self.operands)}")


DIALECT = extend_dialect(affine.Affine, [MaxOp])
