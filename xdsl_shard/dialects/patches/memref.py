"""Patches to `memref`: missing custom syntax, and copies between dynamic and static shapes."""

from xdsl.dialects import memref
from xdsl.dialects.builtin import MemRefType, StringAttr, TensorType, UnitAttr
from xdsl.ir import Attribute
from xdsl.parser import Parser
from xdsl.utils.exceptions import VerifyException
from xdsl.utils.type import have_compatible_shape

from xdsl_shard.dialects.patches._literals import parse_sparse_literal
from xdsl_shard.dialects.patches._patching import override_verifier, set_parse_format
from xdsl_shard.dialects.patches._types import get_element_type

set_parse_format(memref.CastOp, "$source attr-dict `:` type($source) `to` type($dest)")
set_parse_format(memref.RankOp, "$source attr-dict `:` type($source)")
set_parse_format(
    memref.CopyOp, "$source `,` $destination attr-dict `:` type($source) `to` type($destination)"
)
set_parse_format(
    memref.ExtractAlignedPointerAsIndexOp,
    "$source `:` type($source) `->` type($aligned_pointer) attr-dict",
)


@override_verifier(memref.CopyOp)
def _verify_copy(op: memref.CopyOp) -> None:
    source, destination = op.operand_types
    if not have_compatible_shape(source, destination):
        raise VerifyException("Expected source and destination to have the same shape.")
    if get_element_type(source) != get_element_type(destination):
        raise VerifyException("Expected source and destination to have the same element type.")


def _parse_global(parser: Parser) -> memref.GlobalOp:
    visibility = StringAttr(parser.parse_optional_str_literal() or "public")
    properties: dict[str, Attribute] = {"sym_visibility": visibility}
    if parser.parse_optional_keyword("constant"):
        properties["constant"] = UnitAttr()
    properties["sym_name"] = parser.parse_symbol_name()
    parser.parse_punctuation(":")
    properties["type"] = type = parser.parse_type()
    if not isinstance(type, MemRefType):
        parser.raise_error(f"expected a memref type, but found {type}")
    parser.parse_punctuation("=", " and an initial value")
    value_type = TensorType(type.element_type, type.shape)
    if parser.parse_optional_keyword("uninitialized"):
        properties["initial_value"] = UnitAttr()
    elif parser.parse_optional_keyword("sparse"):
        properties["initial_value"] = parse_sparse_literal(parser, value_type)  # pyright: ignore[reportArgumentType]
    else:
        parser.parse_keyword("dense")
        properties["initial_value"] = parser.parse_dense_int_or_fp_elements_attr(value_type)  # pyright: ignore[reportArgumentType]
    attributes = parser.parse_optional_attr_dict()
    if "alignment" in attributes:
        properties["alignment"] = attributes.pop("alignment")
    return memref.GlobalOp.create(properties=properties, attributes=attributes)


memref.GlobalOp.parse = staticmethod(_parse_global)  # pyright: ignore[reportAttributeAccessIssue]

DIALECT = memref.MemRef
