"""Verification, memory effects, and parsing and printing helpers shared by all structured ops."""

from abc import ABC
from collections.abc import Collection, Sequence, Set
from functools import cache

from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    AffineMapAttr,
    ArrayAttr,
    MemRefType,
    ShapedType,
    TensorType,
)
from xdsl.dialects.linalg import ops as upstream
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.dialects.linalg.attrs import IteratorTypeAttr
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineMap
from xdsl.irdl import traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import EffectInstance, RecursiveMemoryEffect
from xdsl.utils.exceptions import VerifyException

from xdsl_shard.dialects.patches._types import get_element_type


class BodyEffects(RecursiveMemoryEffect):
    """On tensors, an op has only the effects of its body, such as a `cf.assert`."""

    @classmethod
    def get_effects(cls, op: Operation) -> Set[EffectInstance] | None:
        if any(isinstance(operand.type, MemRefType) for operand in op.operands):
            return None
        return super().get_effects(op)


def get_value_shape(value: SSAValue) -> tuple[int, ...]:
    return value.type.get_shape() if isinstance(value.type, ShapedType) else ()


def infer_result_types(outputs: Sequence[SSAValue]) -> list[Attribute]:
    """Return the result types of an op with `outputs`: the type of each tensor output."""
    return [output.type for output in outputs if isinstance(output.type, TensorType)]


@cache
def build_projection_maps(
    loop_count: int, *loops_by_operand: tuple[int, ...]
) -> ArrayAttr[AffineMapAttr]:
    """Return an indexing map for each operand, whose dimensions are indexed by the listed loops."""
    maps = (AffineMap(loop_count, 0, tuple(map(AffineDimExpr, dims))) for dims in loops_by_operand)
    return ArrayAttr(map(AffineMapAttr, maps))


def build_iterator_types(
    loop_count: int, reduction_loops: Collection[int] = ()
) -> ArrayAttr[IteratorTypeAttr]:
    return _build_cached_iterator_types(
        tuple(loop in reduction_loops for loop in range(loop_count))
    )


@cache
def _build_cached_iterator_types(reduction_flags: tuple[bool, ...]) -> ArrayAttr[IteratorTypeAttr]:
    return ArrayAttr(
        IteratorTypeAttr.reduction() if flag else IteratorTypeAttr.parallel()
        for flag in reduction_flags
    )


def infer_loop_sizes(maps: Sequence[AffineMap], shapes: Sequence[Sequence[int]]) -> list[int]:
    """Return each loop's size, or `DYNAMIC_INDEX`. Raise `VerifyException` if `shapes` conflict."""
    sizes: dict[int, int] = {}
    for operand_index, (indexing_map, shape) in enumerate(zip(maps, shapes)):
        for dim, (expression, size) in enumerate(zip(indexing_map.results, shape)):
            if not isinstance(expression, AffineDimExpr):
                continue
            inferred_size = sizes.get(expression.position, DYNAMIC_INDEX)
            if inferred_size == DYNAMIC_INDEX:
                sizes[expression.position] = size
            elif size not in (inferred_size, DYNAMIC_INDEX):
                raise VerifyException(
                    f"inferred input/output operand #{operand_index} has shape's dimension #{dim} "
                    f"to be {inferred_size}, but found {size}"
                )
    if maps and len(sizes) != maps[0].num_dims:
        maps_text = ", ".join(map(str, maps))
        raise VerifyException(f"invalid indexing maps are non-invertible: ({maps_text})")
    return [sizes[loop] for loop in range(len(sizes))]


def _verify_access_bounds(maps: Sequence[AffineMap], shapes: Sequence[Sequence[int]]) -> None:
    """Verify that compound index expressions are in bounds at the first and last iterations."""
    sizes = infer_loop_sizes(maps, shapes)
    if 0 in sizes:
        return
    first_iteration, last_iteration = [0] * len(sizes), [size - 1 for size in sizes]
    for operand_index, (indexing_map, shape) in enumerate(zip(maps, shapes)):
        for dim, (expression, size) in enumerate(zip(indexing_map.results, shape)):
            if isinstance(expression, AffineDimExpr) or size == DYNAMIC_INDEX:
                continue
            if any(sizes[loop] == DYNAMIC_INDEX for loop in expression.used_dims()):
                continue
            low, high = sorted(
                (expression.eval(first_iteration, ()), expression.eval(last_iteration, ()))
            )
            if low < 0:
                raise VerifyException(
                    f"unexpected result less than 0 at expression #{dim} in {indexing_map}"
                )
            if high >= size and DYNAMIC_INDEX not in sizes:
                raise VerifyException(
                    f"inferred input/output operand #{operand_index} has shape's dimension #{dim} "
                    f"to be greater than or equal to {high + 1}, but found {size}"
                )


def _format_types(types: Sequence[Attribute]) -> str:
    return f"({', '.join(map(str, types))})"


class StructuredOp(LinalgStructuredOperation, ABC):
    traits = traits_def(BodyEffects())

    def verify_(self) -> None:
        type_classes = {type(operand.type) for operand in self.operands}
        if TensorType in type_classes and MemRefType in type_classes:
            raise VerifyException("expected to have pure tensor or buffer semantics")
        self._verify_maps()
        self._verify_types()

    def _verify_maps(self) -> None:
        maps = [attribute.data for attribute in self.get_indexing_maps()]
        shapes = [get_value_shape(operand) for operand in self.operands]
        if len(maps) != len(shapes):
            raise VerifyException(
                f"expected the number of indexing_map ({len(maps)}) to be equal to the number "
                f"of input/output operands ({len(shapes)})"
            )
        loop_count = len(self.get_iterator_types())
        for index, (indexing_map, shape) in enumerate(zip(maps, shapes)):
            if indexing_map.num_dims != loop_count:
                raise VerifyException(
                    f"expected indexing_map #{index} to have {loop_count} dim(s) to match the "
                    "number of loops"
                )
            if indexing_map.num_symbols:
                raise VerifyException(f"unexpected symbols in indexing_map #{index}")
            if len(indexing_map.results) != len(shape):
                raise VerifyException(
                    f"expected operand #{index} of rank {len(shape)} to match the result count "
                    f"of indexing_map #{index}, {len(indexing_map.results)}"
                )
        _verify_access_bounds(maps, shapes)

    def _verify_types(self) -> None:
        block, outputs = self.body.block, self.outputs
        element_types = [get_element_type(operand.type) for operand in self.operands]
        if not isinstance(block.last_op, upstream.YieldOp):
            raise VerifyException("expected the body to end with linalg.yield")
        for role, actual, expected in (
            ("body arguments", block.arg_types, element_types),
            ("yielded values", block.last_op.operand_types, element_types[len(self.inputs) :]),
            ("results", self.result_types, infer_result_types(outputs)),
        ):
            if list(actual) != expected:
                raise VerifyException(
                    f"expected {role} of types {_format_types(expected)}, "
                    f"but found {_format_types(actual)}"
                )


def parse_operands(parser: Parser, keyword: str) -> Sequence[SSAValue]:
    """Parse an optional operand list such as `ins(%a, %b : f32, f32)`."""
    start = parser.pos
    if parser.parse_optional_keyword(keyword) is None:
        return ()
    parser.parse_punctuation("(")
    if parser.parse_optional_punctuation(")"):
        return ()
    unresolved_operands = parser.parse_comma_separated_list(
        parser.Delimiter.NONE, parser.parse_unresolved_operand
    )
    parser.parse_punctuation(":")
    types = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
    parser.parse_punctuation(")")
    return parser.resolve_operands(unresolved_operands, types, start)


def print_operands(printer: Printer, keyword: str, values: Sequence[SSAValue]) -> None:
    if not values:
        return
    printer.print_string(f" {keyword}")
    with printer.in_parens():
        printer.print_list(values, printer.print_ssa_value)
        printer.print_string(" : ")
        printer.print_list((value.type for value in values), printer.print_attribute)


def parse_extra_attributes(parser: Parser) -> dict[str, Attribute]:
    """Parse an optional `attrs = {...}`."""
    if parser.parse_optional_keyword("attrs") is None:
        return {}
    parser.parse_punctuation("=")
    return parser.parse_optional_attr_dict()


def parse_result_types(parser: Parser) -> Sequence[Attribute]:
    if parser.parse_optional_punctuation("->") is None:
        return ()
    types = parser.parse_optional_comma_separated_list(parser.Delimiter.PAREN, parser.parse_type)
    if types is None:
        return parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
    return types


def print_result_types(printer: Printer, types: Sequence[Attribute]) -> None:
    if not types:
        return
    printer.print_string(" -> ")
    if len(types) == 1:
        printer.print_attribute(types[0])
        return
    with printer.in_parens():
        printer.print_list(types, printer.print_attribute)
