"""
Patches that parse and print dense literals, sparse literals and resources as MLIR does.

They patch xDSL's parser, not a lazily loaded dialect, so this module is imported with the plugin
and must be cheap to import.
"""

import math

from xdsl.dialect_interfaces.op_asm import OpAsmDialectInterface
from xdsl.dialects.builtin import (
    AnyDenseElement,
    AnyFloat,
    BytesAttr,
    ComplexType,
    DenseIntOrFPElementsAttr,
    RankedStructure,
    TensorType,
    i1,
)
from xdsl.ir import Attribute
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.lexer import Span

_DenseType = RankedStructure[AnyDenseElement]

_MAX_LIST_ELEMENTS = 100
"""A literal with more elements is printed as a hexadecimal string."""


def _decode_float(parser: AttrParser, text: str, value: float, type: AnyFloat, span: Span) -> float:
    """Return the value of a float literal. Hexadecimal `text` is a bit pattern."""
    if "x" not in text.lower():
        return float(value)
    if "-" in text or int(value).bit_length() > type.bitwidth:
        parser.raise_error(f"Hexadecimal float constant out of range for {type}", span)
    return type.unpack(int(value).to_bytes(type.compile_time_size, "little"), 1)[0]


def _decode_element(parser: AttrParser, literal: AttrParser._TensorLiteralElement, type: object):
    value, span = literal.value, literal.span
    if isinstance(value, tuple) != isinstance(type, ComplexType):
        parser.raise_error(f"Expected a value of type {type}", span)
    if isinstance(type, AnyFloat) and not isinstance(value, tuple):
        return _decode_float(parser, span.text, value, type, span)
    if isinstance(type, ComplexType) and isinstance(component_type := type.element_type, AnyFloat):
        assert isinstance(value, tuple)
        texts = span.text.split(",")
        return tuple(
            _decode_float(parser, text, n, component_type, span) for text, n in zip(texts, value)
        )
    return literal.to_type(parser, type)  # pyright: ignore[reportArgumentType]


def _parse_optional_complex(parser: AttrParser):
    """Parse `(real, imaginary)`. Either component may be hexadecimal independently."""
    start = parser.pos
    if parser.parse_optional_punctuation("(") is None:
        return None
    real, span = parser._parse_bool_int_or_float()
    parser.parse_punctuation(",")
    imaginary, imaginary_span = parser._parse_bool_int_or_float()
    parser.parse_punctuation(")")
    return (real, imaginary), Span(start, imaginary_span.end, span.input)


def _decode_hex_literal(
    parser: AttrParser, text: str, type: _DenseType
) -> DenseIntOrFPElementsAttr:
    element_count, element_size = math.prod(type.get_shape()), type.element_type.compile_time_size
    try:
        data = bytes.fromhex(text[2:])
    except ValueError:
        parser.raise_error("Hex string in denseAttr is invalid")
    if type.element_type == i1 and len(data) == (element_count + 7) // 8:  # MLIR packs 8 per byte.
        data = bytes(0xFF * (data[i // 8] >> i % 8 & 1) for i in range(element_count))
    elif len(data) == element_size:
        data *= element_count
    if len(data) != element_count * element_size:
        parser.raise_error(
            f"Shape mismatch in dense literal. Expected {element_count} elements from the type, "
            f"but got {len(data) // element_size} elements."
        )
    return DenseIntOrFPElementsAttr(type, BytesAttr(data))


def _parse_dense(parser: AttrParser, type: _DenseType | None) -> DenseIntOrFPElementsAttr:
    literals, shape, text = [], None, None
    parser.parse_punctuation("<", " in dense attribute")
    if parser.parse_optional_punctuation(">") is None:
        if (text := parser.parse_optional_str_literal()) is None:
            literals, shape = parser._parse_tensor_literal()
        parser.parse_punctuation(">", " in dense attribute")
    if type is None:
        parser.parse_punctuation(":", " in dense attribute")
        type = parser._parse_dense_literal_type()
    if text is not None:
        return _decode_hex_literal(parser, text, type)
    expected = list(type.get_shape())
    if shape is None and math.prod(expected):
        parser.raise_error("Expected at least one element in the dense literal, but got None")
    if shape and shape != expected:
        parser.raise_error(
            f"Shape mismatch in dense literal. Expected {expected} shape from the type, "
            f"but got {shape} shape."
        )
    values = [_decode_element(parser, literal, type.element_type) for literal in literals]
    return DenseIntOrFPElementsAttr.from_list(type, values)  # pyright: ignore


def _parse_sparse_indices(parser: AttrParser, shape: tuple[int, ...], start: int) -> list[int]:
    """Parse the list of coordinates, and return their row-major indices."""
    literals, literal_shape = parser._parse_tensor_literal()
    coordinates = [literal.value for literal in literals]
    rank = len(shape)
    if not literal_shape:  # One element, with the same coordinate in every dimension.
        coordinates, literal_shape = coordinates * rank, [1, rank]
    if coordinates and literal_shape[1:] != [rank] and (rank, len(literal_shape)) != (1, 1):
        parser.raise_error(f"expected {rank} coordinate(s) for each sparse element", start)
    indices: list[int] = []
    for element_index in range(literal_shape[0]):
        point, index = coordinates[element_index * rank : (element_index + 1) * rank], 0
        for coordinate, size in zip(point, shape):
            if not isinstance(coordinate, int) or not 0 <= coordinate < size:
                parser.raise_error(f"sparse index {point} is outside shape {list(shape)}", start)
            index = index * size + coordinate
        indices.append(index)
    return indices


def _parse_sparse_values(parser: AttrParser, type: _DenseType) -> bytes:
    if (text := parser.parse_optional_str_literal()) is not None:
        return _decode_hex_literal(parser, text, type).data.data
    start, (literals, shape) = parser.pos, parser._parse_tensor_literal()
    if shape and shape != list(type.get_shape()):
        parser.raise_error(f"expected {type.get_shape()[0]} sparse value(s), got {shape}", start)
    values = [_decode_element(parser, literal, type.element_type) for literal in literals]
    return DenseIntOrFPElementsAttr.from_list(type, values).data.data  # pyright: ignore


def parse_sparse_literal(parser: AttrParser, type: _DenseType | None) -> DenseIntOrFPElementsAttr:
    """Parse `<indices, values>` into a dense attribute, followed by `: type` if `type` is None."""
    parser.parse_punctuation("<", " in sparse attribute")
    start = parser.pos
    while (token := parser._consume_token()).text != ">":  # Skip ahead to parse the type first.
        if not token.text:
            parser.raise_error("expected '>' in sparse attribute")
    if type is None:
        parser.parse_punctuation(":", " in sparse attribute")
        type = parser._parse_dense_literal_type()
    end, element_size = parser.pos, type.element_type.compile_time_size
    data = bytearray(math.prod(type.get_shape()) * element_size)
    parser._resume_from(start)
    if parser.parse_optional_punctuation(">") is None:
        indices = _parse_sparse_indices(parser, type.get_shape(), start)
        parser.parse_punctuation(",", " in sparse attribute")
        values = _parse_sparse_values(parser, TensorType(type.element_type, [len(indices)]))
        parser.parse_punctuation(">", " in sparse attribute")
        # As in MLIR, the first value of a repeated index is used.
        for value_index, index in reversed(list(enumerate(indices))):
            value = values[value_index * element_size : (value_index + 1) * element_size]
            data[index * element_size : (index + 1) * element_size] = value
    parser._resume_from(end)
    return DenseIntOrFPElementsAttr(type, BytesAttr(bytes(data)))


_parse_upstream_attribute = AttrParser._parse_optional_builtin_parametrized_attr


def _parse_builtin_attribute(parser: AttrParser) -> Attribute | None:
    if parser.parse_optional_keyword("sparse"):
        return parse_sparse_literal(parser, None)
    return _parse_upstream_attribute(parser)


def _is_splat(attribute: DenseIntOrFPElementsAttr) -> bool:
    """Return True if all elements are bitwise equal. By value, 0.0 == -0.0 and NaN != NaN."""
    data = attribute.data.data
    element_size = attribute.get_element_type().compile_time_size
    return (
        data[element_size : 2 * element_size] in (data[:element_size], b"")
        and data[:element_size] * len(attribute) == data
    )


def _print_dense(attribute: DenseIntOrFPElementsAttr, printer: Printer) -> None:
    """Print `attribute`, unpacking only the elements that are printed individually."""
    element_count, element_type = len(attribute), attribute.get_element_type()
    printer.print_string("dense")
    with printer.in_angle_brackets():
        if element_count == 0:
            return
        if attribute.is_splat():
            attribute._print_one_elem(next(attribute.iter_values()), printer)
        elif element_count > _MAX_LIST_ELEMENTS and element_type != i1:
            printer.print_string(f'"0x{attribute.data.data.hex().upper()}"')
        else:
            shape = attribute.get_shape() if attribute.shape_is_complete else (element_count,)
            attribute._print_dense_list(attribute.get_values(), shape, printer)


def _parse_resource_handle(
    parser: AttrParser, dialect_name: str, interface: OpAsmDialectInterface
) -> str:
    """
    Parse a resource handle, and return the key under which it is stored.

    Resources are stored process-wide, and a duplicate key is renamed. Upstream discards the new
    key, so the second file to use a key would lose its data.
    """
    key = parser.parse_optional_str_literal() or parser.parse_identifier()
    declared_keys: dict[tuple[str, str], str] = vars(parser).setdefault("stored_resources", {})
    if (dialect_name, key) not in declared_keys:
        declared_keys[dialect_name, key] = interface.declare_resource(key)
        parser.dialect_resources.add((dialect_name, declared_keys[dialect_name, key]))
    return declared_keys[dialect_name, key]


for _class, _name, _method in (
    (AttrParser, "parse_dense_int_or_fp_elements_attr", _parse_dense),
    (AttrParser, "_parse_optional_builtin_parametrized_attr", _parse_builtin_attribute),
    (AttrParser, "_parse_optional_complex", _parse_optional_complex),
    (AttrParser, "_parse_dialect_resource_handle", _parse_resource_handle),
    (DenseIntOrFPElementsAttr, "is_splat", _is_splat),
    (DenseIntOrFPElementsAttr, "print_without_type", _print_dense),
):
    setattr(_class, _name, _method)
