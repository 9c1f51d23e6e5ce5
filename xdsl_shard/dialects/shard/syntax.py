"""Custom assembly format directives for syntax that xDSL's directives cannot express."""

from xdsl.dialects.builtin import IntegerAttr
from xdsl.dialects.utils import DynamicIndexList
from xdsl.irdl import IRDLOperation
from xdsl.irdl.declarative_assembly_format import (
    AttributeVariable,
    CustomDirective,
    ParsingState,
    PrintingState,
    VariadicOperandVariable,
    irdl_custom_directive,
)
from xdsl.parser import Parser
from xdsl.printer import Printer

from xdsl_shard.dialects.shard.collective import build_dim_attr


@irdl_custom_directive
class ScatterAxis(CustomDirective):
    """`scatter_axis = 0`, which releases after MLIR 22 spell `scatter_dim = 0`."""

    axis: AttributeVariable

    def parse(self, parser: Parser, state: ParsingState) -> None:
        if parser.parse_optional_keyword("scatter_dim") is None:
            parser.parse_keyword("scatter_axis")
        parser.parse_punctuation("=")
        self.axis.set(state, build_dim_attr(parser.parse_integer(allow_boolean=False)))

    def print(self, printer: Printer, state: PrintingState, op: IRDLOperation) -> None:
        state.print_whitespace(printer)
        if isinstance(axis := self.axis.get(op), IntegerAttr):
            printer.print_string(f"scatter_axis = {axis.value.data}")


@irdl_custom_directive
class OptionalIndexList(DynamicIndexList):
    """An optional index list, for which absent and empty are distinct."""

    dynamic_position: VariadicOperandVariable
    static_position: AttributeVariable

    def set_empty(self, state: ParsingState) -> None:
        self.dynamic_position.set(state, [])

    def is_present(self, op: IRDLOperation) -> bool:
        return self.static_position.get(op) is not None
