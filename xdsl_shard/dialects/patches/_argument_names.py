"""
A patch that preserves the full name of a block argument in its location.

xDSL drops the numeric suffix of `%w_1`, but plans refer to arguments by name.
"""

from collections.abc import Sequence

from xdsl.dialects.builtin import NameLoc, NoneAttr, StringAttr
from xdsl.ir import BlockArgument, Region, SSAValue
from xdsl.parser import Parser
from xdsl.utils.lexer import Span

_register_upstream_definition = Parser._register_ssa_definition
_parse_upstream_region = Parser.parse_optional_region


def _has_numeric_suffix(name: str) -> bool:
    return SSAValue.extract_valid_name_hint(name) not in (name, "")


def _register_with_name(parser: Parser, name: str, values: Sequence[SSAValue], span: Span) -> None:
    _register_upstream_definition(parser, name, values, span)
    if values and isinstance(value := values[0], BlockArgument) and _has_numeric_suffix(name):
        value.location = NameLoc(StringAttr(name), NoneAttr())


def _parse_region_with_names(
    parser: Parser, arguments: Sequence[Parser.Argument] | None = None
) -> Region | None:
    """Parse a region, without letting debug locations overwrite the arguments' name locations."""
    for argument in arguments or ():
        if not isinstance(argument.location, NameLoc) and _has_numeric_suffix(
            argument.name.text[1:]
        ):
            argument.location = None
    return _parse_upstream_region(parser, arguments)


Parser._register_ssa_definition = _register_with_name  # pyright: ignore[reportAttributeAccessIssue]
Parser.parse_optional_region = _parse_region_with_names  # pyright: ignore[reportAttributeAccessIssue]
