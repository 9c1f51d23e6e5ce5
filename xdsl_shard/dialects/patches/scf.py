"""Patches to `scf`: unsigned loops, unparenthesized result types, and an `scf.if` verifier."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import SupportsInt

from xdsl.dialects import scf
from xdsl.dialects.builtin import IndexType, IntegerType, UnitAttr, i1
from xdsl.dialects.utils import parse_assignment
from xdsl.ir import Attribute, Region
from xdsl.parser import Parser
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.printer import Printer
from xdsl.traits import IsTerminator
from xdsl.utils.exceptions import VerifyException

from xdsl_shard.dialects.patches._patching import add_optional_property, override_verifier

_UNSIGNED_PROPERTY = "unsignedCmp"
_print_signed_for = scf.ForOp.print


def _parse_result_types(parser: Parser) -> Sequence[Attribute]:
    if parser.parse_optional_punctuation("->") is None:
        return ()
    types = parser.parse_optional_comma_separated_list(parser.Delimiter.PAREN, parser.parse_type)
    return [parser.parse_type()] if types is None else types


def _parse_if(parser: Parser) -> scf.IfOp:
    condition, types = parser.parse_operand(i1), _parse_result_types(parser)
    then_region, else_region = scf.IfOp.parse_region_with_yield(parser), Region()
    if parser.parse_optional_keyword("else"):
        else_region = scf.IfOp.parse_region_with_yield(parser)
    return scf.IfOp(condition, types, then_region, else_region, parser.parse_optional_attr_dict())


def _parse_for(parser: Parser) -> scf.ForOp:
    start = parser.pos
    has_keyword = parser.parse_optional_keyword("unsigned") is not None
    counter, unresolved_lower_bound = parse_assignment(parser)
    bounds = [unresolved_lower_bound]
    for keyword in ("to", "step"):
        parser.parse_keyword(keyword)
        bounds.append(parser.parse_unresolved_operand())
    iter_args, types = [], ()
    if parser.parse_optional_keyword("iter_args"):
        iter_args = parser.parse_comma_separated_list(
            parser.Delimiter.PAREN, lambda: parse_assignment(parser)
        )
        types = _parse_result_types(parser)
    counter_type = parser.parse_type() if parser.parse_optional_punctuation(":") else IndexType()
    lower_bound, upper_bound, step = parser.resolve_operands(bounds, [counter_type] * 3, start)
    initial_values = parser.resolve_operands([value for _, value in iter_args], types, start)
    arguments = [name.resolve(type) for (name, _), type in zip(iter_args, types)]
    body = parser.parse_region([counter.resolve(counter_type), *arguments])
    last_op = body.blocks[0].last_op
    if not iter_args and (last_op is None or not last_op.has_trait(IsTerminator)):
        body.blocks[0].add_op(scf.YieldOp())
    op = scf.ForOp(lower_bound, upper_bound, step, initial_values, body)
    op.attributes.update(parser.parse_optional_attr_dict())
    if op.attributes.pop(_UNSIGNED_PROPERTY, None) is not None or has_keyword:
        op.properties[_UNSIGNED_PROPERTY] = UnitAttr()
    return op


def _print_for(op: scf.ForOp, printer: Printer) -> None:
    if is_unsigned_loop(op):
        printer.print_string(" unsigned")
    _print_signed_for(op, printer)


def is_unsigned_loop(op: scf.ForOp) -> bool:
    return _UNSIGNED_PROPERTY in op.properties


def get_counter_width(op: scf.ForOp) -> int:
    return op.lb.type.bitwidth if isinstance(op.lb.type, IntegerType) else 64


def decode_loop_bounds(op: scf.ForOp, bounds: Iterable[SupportsInt]) -> list[int]:
    """Convert the signed `bounds` (lower bound, upper bound, step) to the signedness of `op`."""
    if is_unsigned_loop(op):
        return [int(bound) % (1 << get_counter_width(op)) for bound in bounds]
    return [int(bound) for bound in bounds]


def encode_loop_counter(op: scf.ForOp, counter: int) -> int:
    """Return the signed value that has the bits of `counter`."""
    sign_bit = 1 << (get_counter_width(op) - 1)
    return counter - 2 * sign_bit if counter >= sign_bit else counter


@dataclass
class _SignedLoopPattern(RewritePattern):
    """Apply an upstream pattern, which compares bounds as signed, to signed loops only."""

    pattern: RewritePattern

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: scf.ForOp, rewriter: PatternRewriter) -> None:
        if not is_unsigned_loop(op):
            self.pattern.match_and_rewrite(op, rewriter)


_ForPatterns = scf.ForOpHasCanonicalizationPatternsTrait
_get_upstream_patterns = _ForPatterns.get_canonicalization_patterns
_ForPatterns.get_canonicalization_patterns = staticmethod(  # pyright: ignore[reportAttributeAccessIssue]
    lambda: tuple(map(_SignedLoopPattern, _get_upstream_patterns()))
)

add_optional_property(scf.ForOp, _UNSIGNED_PROPERTY, UnitAttr)
scf.ForOp.print = _print_for  # pyright: ignore[reportAttributeAccessIssue]
scf.IfOp.parse = staticmethod(_parse_if)  # pyright: ignore[reportAttributeAccessIssue]
scf.ForOp.parse = staticmethod(_parse_for)  # pyright: ignore[reportAttributeAccessIssue]


@override_verifier(scf.IfOp)
def _verify_if(op: scf.IfOp) -> None:
    for region in op.regions:
        terminator = region.block.last_op if region.blocks else None
        if list(terminator.operand_types if terminator else ()) != list(op.result_types):
            raise VerifyException("expected both branches to yield values of the result types")


DIALECT = scf.Scf
