"""Patches that parse debug info as MLIR prints it: forward-referenced aliases and source ranges."""

import re

from xdsl.dialects.builtin import (
    FileLineColLoc,
    IntAttr,
    LocationAttr,
    NameLoc,
    NoneAttr,
    StringAttr,
)
from xdsl.parser import AttrParser, Parser
from xdsl.utils.mlir_lexer import MLIRTokenKind, StringLiteral

_ALIAS_DEFINITION = re.compile(r'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"|//.*|(#[\w$.-]+)\s*=')
"""Strings and comments also match, without group 1, so that their contents are skipped."""

_parse_upstream_location = AttrParser._parse_location
_parse_upstream_alias = Parser._parse_alias_def


def _parse_remaining_aliases(parser: Parser) -> None:
    """Parse the attribute aliases in the rest of the file, and record where each one ends."""
    position = parser.pos
    ends = vars(parser)["alias_ends"] = {}
    for match in _ALIAS_DEFINITION.finditer(parser.lexer.input.content, position):
        if match[1]:
            parser._resume_from(match.start())
            _parse_upstream_alias(parser)
            ends[match.start()] = parser.pos
    parser._resume_from(position)


def _parse_alias(parser: Parser) -> None:
    if (end := vars(parser).get("alias_ends", {}).get(parser.pos)) is None:
        _parse_upstream_alias(parser)
    else:
        parser._resume_from(end)


def _parse_file_position(parser: AttrParser, filename: str) -> FileLineColLoc:
    """Parse `line`, `line:column` or `line:column to line?:column`, and return the start."""
    line, column = parser.parse_integer(False, False), 0
    if parser.parse_optional_punctuation(":"):
        column = parser.parse_integer(False, False)
        if parser.parse_optional_keyword("to"):
            parser.parse_optional_integer(False, False)
            parser.parse_punctuation(":")
            parser.parse_integer(False, False)
    return FileLineColLoc(StringAttr(filename), IntAttr(line), IntAttr(column))


def _parse_location(parser: AttrParser) -> LocationAttr:
    token = parser._current_token
    if token.kind in (MLIRTokenKind.STRING_LIT, MLIRTokenKind.BYTES_LIT):
        text = StringLiteral.from_span(parser._consume_token().span).bytes_contents
        name = text.decode(errors="replace")
        if parser.parse_optional_punctuation(":"):
            return _parse_file_position(parser, name)
        if not parser.parse_optional_punctuation("("):
            return NameLoc(StringAttr(name), NoneAttr())
        child = _parse_location(parser)
        parser.parse_punctuation(")")
        return NameLoc(StringAttr(name), child)
    if (
        token.kind == MLIRTokenKind.HASH_IDENT
        and isinstance(parser, Parser)
        and token.text not in parser.attribute_aliases
        and "alias_ends" not in vars(parser)
    ):
        _parse_remaining_aliases(parser)
    return _parse_upstream_location(parser)


AttrParser._parse_location = _parse_location  # pyright: ignore[reportAttributeAccessIssue]
Parser._parse_alias_def = _parse_alias  # pyright: ignore[reportAttributeAccessIssue]
