"""`shard.redistribute`, the IR representation of an `Exchange`."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    I64,
    ArrayAttr,
    DenseArrayBase,
    IndexType,
    SymbolRefAttr,
    TensorType,
    i64,
)
from xdsl.dialects.shard import ShardAxesAttr
from xdsl.ir import Attribute, ParametrizedAttribute, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from xdsl_shard.dialects.element_types import get_element_type, get_static_shape
from xdsl_shard.dialects.index_builder import INDEX, IndexBuilder, fill_dynamic_entries, to_integer
from xdsl_shard.dialects.shard.collective import replace_shape, verify_dim_size
from xdsl_shard.dialects.shard.grid import (
    GridOp,
    GridUserOp,
    build_axes_attr,
    grid_of,
    verify_axes,
    verify_index_list,
)
from xdsl_shard.dialects.shard.traits import CollectiveEffect
from xdsl_shard.layout import Axes, Exchange, Grid, Layout, Span
from xdsl_shard.layout.integers import Integer, are_static


def _build_i64_array(entries: Sequence[int]) -> DenseArrayBase[I64]:
    return DenseArrayBase.from_list(i64, entries)


@irdl_attr_definition
class SpanAttr(ParametrizedAttribute):
    """A `Span`. `bounds` alternates starts and stops, and is empty for the block rule."""

    name = "shard.span"

    axes: ShardAxesAttr
    bounds: DenseArrayBase[I64]
    halo: DenseArrayBase[I64]

    def to_span(self, values: Iterator[Integer]) -> Span:
        """Return the `Span`, taking each dynamic entry from `values`."""
        endpoints = fill_dynamic_entries(self.bounds.get_values(), values)
        low, high = fill_dynamic_entries(self.halo.get_values(), values)
        bounds = tuple(zip(endpoints[::2], endpoints[1::2])) or None
        return Span(tuple(self.axes.get_values()), bounds, (low, high))

    def verify(self) -> None:
        if len(self.bounds) % 2 or len(self.halo) != 2:
            raise VerifyException(
                "expected an even number of bounds and 2 halo sizes, "
                f"but got {len(self.bounds)} and {len(self.halo)}"
            )


@irdl_op_definition
class RedistributeOp(GridUserOp):
    """
    Redistributes a tensor of global `shape` from each device's `source` box to its `target` box.
    Elements outside the tensor, or outside a non-empty `reads`, are `fill`, or zero by default.
    """

    name = "shard.redistribute"

    input = operand_def(TensorType)
    dynamic = var_operand_def(IndexType)
    """The dynamic entries of `shape`, `source`, `target` and `reads`, in that order."""
    fill = opt_operand_def()
    shape = prop_def(DenseArrayBase[I64])
    source = prop_def(ArrayAttr[SpanAttr])
    target = prop_def(ArrayAttr[SpanAttr])
    reads = prop_def(ArrayAttr[ArrayAttr[SpanAttr]], default_value=ArrayAttr(()))
    result = result_def(TensorType)

    irdl_options = (AttrSizedOperandSegments(),)

    traits = traits_def(CollectiveEffect())

    def __init__(
        self,
        value: SSAValue,
        grid: GridOp,
        exchange: Exchange,
        index_builder: IndexBuilder,
        fill: SSAValue | None = None,
        result_type: Attribute | None = None,
    ):
        dynamic: list[SSAValue] = []

        def encode_entries(integers: Sequence[Integer]) -> DenseArrayBase[I64]:
            static, values = index_builder.emit_mixed_indices(integers)
            dynamic.extend(values)
            return _build_i64_array(static)

        def encode_span(span: Span) -> SpanAttr:
            endpoints = [end for interval in span.bounds or () for end in interval]
            return SpanAttr(
                build_axes_attr(span.axes), encode_entries(endpoints), encode_entries(span.halo)
            )

        def encode_layout(layout: Layout) -> ArrayAttr[SpanAttr]:
            return ArrayAttr(map(encode_span, layout.spans))

        properties = {
            "grid": grid.reference,
            "shape": encode_entries(exchange.source.shape),
            "source": encode_layout(exchange.source),
            "target": encode_layout(exchange.target),
            "reads": ArrayAttr(map(encode_layout, exchange.reads)),
        }
        super().__init__(
            operands=[value, dynamic, fill],
            properties=properties,
            result_types=[result_type or replace_shape(value.type, exchange.target.local_shape)],
        )

    @property
    def axes(self) -> Axes:
        """The grid axes along which data may be transferred, in ascending order."""
        return tuple(sorted(axis for span in self.source for axis in span.axes.get_values()))

    def get_exchange(
        self, values: Sequence[Integer] | None = None, grid: Grid | None = None
    ) -> Exchange:
        """Return the op's `Exchange`. The entries of `dynamic` are `values`, or else symbols."""
        layout_grid = grid or grid_of(self).grid
        remaining = map(to_integer, self.dynamic) if values is None else iter(values)
        shape = fill_dynamic_entries(self.shape.get_values(), remaining)
        source, target, *reads = (
            Layout(layout_grid, shape, tuple(span.to_span(remaining) for span in spans))
            for spans in (self.source, self.target, *self.reads)
        )
        return Exchange(source, target, tuple(reads))

    def verify_(self) -> None:
        element = get_element_type(self.input.type)
        if get_element_type(self.result.type) != element:
            raise VerifyException("input and result must have the same element type")
        if self.fill is not None and self.fill.type != element:
            raise VerifyException(f"fill must be of the element type, {element}")
        layouts = (self.source, self.target, *self.reads)
        shapes = (get_static_shape(self.input.type), get_static_shape(self.result.type))
        if any(len(dims) != len(self.shape) for dims in (*layouts, *shapes)):
            raise VerifyException("shape, layouts, input and result must have the same rank")
        arrays = [
            array for spans in layouts for span in spans for array in (span.bounds, span.halo)
        ]
        entries = [entry for array in (self.shape, *arrays) for entry in array.get_values()]
        verify_index_list("layout", entries, self.dynamic)

        exchange = self.get_exchange()
        verify_axes(self.axes, exchange.source.grid)
        verify_exchange(exchange)
        _verify_local_type(exchange.source, self.input, "operand")
        _verify_local_type(exchange.target, self.result, "result")

    def print(self, printer: Printer) -> None:
        _RedistributePrinter(printer, iter(self.dynamic)).print_op(self)

    @classmethod
    def parse(cls, parser: Parser) -> RedistributeOp:
        return _RedistributeParser(parser).parse_op()


def verify_exchange(exchange: Exchange) -> None:
    """Verify the static entries of `exchange`. Interpreters call it again with run-time values."""
    for layout in (exchange.source, exchange.target, *exchange.reads):
        _verify_spans(layout)
    _verify_bounds_tile_shape(exchange.source)


def _verify_spans(layout: Layout) -> None:
    for dim, (span, size) in enumerate(zip(layout.spans, layout.shape)):
        verify_axes(span.axes, layout.grid)
        if span.bounds is not None and len(span.bounds) != layout.grid.group_size(span.axes):
            raise VerifyException(f"dimension {dim} needs one pair of bounds for each position")
        lengths = [size, *span.halo, *(stop - start for start, stop in span.bounds or ())]
        if any(are_static(length) and length < 0 for length in lengths):
            raise VerifyException(f"dimension {dim} has a negative size, halo or interval")


def _verify_bounds_tile_shape(layout: Layout) -> None:
    for dim, (span, size) in enumerate(zip(layout.spans, layout.shape)):
        if span.bounds is None:
            continue
        for (_, stop), (start, _) in pairwise([(0, 0), *span.bounds, (size, size)]):
            if are_static(stop, start) and stop != start:
                raise VerifyException(f"the source's bounds do not tile dimension {dim}")


def _verify_local_type(layout: Layout, value: SSAValue, role: str) -> None:
    """
    Verify the shape of `value` against the local shape of `layout`.

    A size that depends on run-time values is skipped, because the type may be more static.
    """
    for dim, (span, size) in enumerate(zip(layout.spans, layout.shape)):
        if (local_size := layout.local_shape[dim]) is not None or span.is_static(layout.grid, size):
            verify_dim_size(value, dim, local_size, role)


class _RedistributePrinter:
    def __init__(self, printer: Printer, dynamic: Iterator[SSAValue]):
        self.printer = printer
        self.dynamic = dynamic

    def print_op(self, op: RedistributeOp) -> None:
        printer = self.printer
        printer.print_string(" ")
        printer.print_ssa_value(op.input)
        printer.print_string(" on ")
        printer.print_attribute(op.grid)
        self.print_entries(" shape = ", op.shape.get_values())
        self.print_spans(" from ", op.source)
        self.print_spans(" to ", op.target)
        for read in op.reads:
            self.print_spans(" reads ", read)
        if op.fill is not None:
            printer.print_string(" fill ")
            printer.print_ssa_value(op.fill)
        printer.print_op_attributes(op.attributes)
        printer.print_string(" : ")
        printer.print_list((op.input.type, op.result.type), printer.print_attribute, " -> ")

    def print_entry(self, entry: int) -> None:
        if entry == DYNAMIC_INDEX:
            self.printer.print_ssa_value(next(self.dynamic))
        else:
            self.printer.print_int(entry)

    def print_entries(self, label: str, entries: Sequence[int]) -> None:
        with self.printer.delimited(f"{label}[", "]"):
            self.printer.print_list(entries, self.print_entry)

    def print_spans(self, label: str, spans: ArrayAttr[SpanAttr]) -> None:
        with self.printer.delimited(f"{label}[", "]"):
            self.printer.print_list(spans, self.print_span)

    def print_span(self, span: SpanAttr) -> None:
        self.print_entries("", span.axes.get_values())
        if endpoints := span.bounds.get_values():
            with self.printer.delimited(" bounds [", "]"):
                self.printer.print_list(
                    zip(endpoints[::2], endpoints[1::2]),
                    lambda interval: self.printer.print_list(interval, self.print_entry, ":"),
                )
        if any(halo := span.halo.get_values()):
            self.print_entries(" halo ", halo)


class _RedistributeParser:
    def __init__(self, parser: Parser):
        self.parser = parser
        self.dynamic: list[SSAValue] = []

    def parse_op(self) -> RedistributeOp:
        parser = self.parser
        value = parser.parse_unresolved_operand()
        parser.parse_keyword("on")
        properties: dict[str, Attribute] = {"grid": SymbolRefAttr(parser.parse_symbol_name())}
        parser.parse_keyword("shape")
        parser.parse_punctuation("=")
        properties["shape"] = _build_i64_array(self.parse_entries())
        parser.parse_keyword("from")
        properties["source"] = self.parse_spans()
        parser.parse_keyword("to")
        properties["target"] = self.parse_spans()
        reads: list[Attribute] = []
        while parser.parse_optional_keyword("reads"):
            reads.append(self.parse_spans())
        fill = parser.parse_unresolved_operand() if parser.parse_optional_keyword("fill") else None
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        input_type = parser.parse_type()
        parser.parse_punctuation("->")
        element = get_element_type(input_type)
        return RedistributeOp.build(
            operands=[
                parser.resolve_operand(value, input_type),
                self.dynamic,
                None if fill is None else parser.resolve_operand(fill, element),
            ],
            properties=properties | {"reads": ArrayAttr(reads)},
            attributes=attributes,
            result_types=[parser.parse_type()],
        )

    def parse_entry(self) -> int:
        if (operand := self.parser.parse_optional_unresolved_operand()) is None:
            return self.parser.parse_integer(allow_boolean=False)
        self.dynamic.append(self.parser.resolve_operand(operand, INDEX))
        return DYNAMIC_INDEX

    def parse_entries(self) -> list[int]:
        return self.parser.parse_comma_separated_list(Parser.Delimiter.SQUARE, self.parse_entry)

    def parse_interval(self) -> tuple[int, int]:
        start = self.parse_entry()
        self.parser.parse_punctuation(":")
        return start, self.parse_entry()

    def parse_spans(self) -> ArrayAttr[SpanAttr]:
        return ArrayAttr(
            self.parser.parse_comma_separated_list(Parser.Delimiter.SQUARE, self.parse_span)
        )

    def parse_span(self) -> SpanAttr:
        parser = self.parser
        axes = parser.parse_comma_separated_list(Parser.Delimiter.SQUARE, parser.parse_integer)
        bounds: list[tuple[int, int]] = []
        if parser.parse_optional_keyword("bounds"):
            bounds = parser.parse_comma_separated_list(Parser.Delimiter.SQUARE, self.parse_interval)
        halo = self.parse_entries() if parser.parse_optional_keyword("halo") else [0, 0]
        endpoints = [end for interval in bounds for end in interval]
        return SpanAttr(build_axes_attr(axes), _build_i64_array(endpoints), _build_i64_array(halo))
