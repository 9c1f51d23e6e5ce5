"""Parsing of MLIR text into verified IR, with concise errors that include the source location."""

import re
from bisect import bisect_right
from collections.abc import Callable
from functools import cache
from math import prod
from os import PathLike

from xdsl.context import Context
from xdsl.dialects import get_all_dialects
from xdsl.dialects.builtin import (
    DenseResourceAttr,
    FileLineColLoc,
    IntAttr,
    ModuleOp,
    StringAttr,
    SymbolRefAttr,
    TensorType,
)
from xdsl.ir import Dialect, Operation, TypeAttribute
from xdsl.parser import Parser
from xdsl.universe import Universe
from xdsl.utils.exceptions import MultipleSpansParseError, ParseError

from xdsl_shard.analysis.call_graph import reserve_call_stack
from xdsl_shard.dialects.constants import (
    build_dense_attribute,
    get_resource_interface,
    to_constant_array,
)
from xdsl_shard.dialects.locations import combine_locations, describe_op
from xdsl_shard.dialects.mesh import format_rename_message
from xdsl_shard.dialects.registry import DIALECTS
from xdsl_shard.dialects.shard import adopt_stock_ops
from xdsl_shard.errors import InputError, format_suggestion, require_type
from xdsl_shard.support.garbage_collection import pause_gc
from xdsl_shard.support.text_files import read_utf8
from xdsl_shard.transforms.nested_modules import flatten_modules

MAX_NESTING = 50
"""The maximum nesting depth of ops. Parsers, passes and interpreters are all recursive."""

MAX_RANK = 32
"""The maximum tensor rank, which is the limit of some NumPy functions."""

MAX_CONSTANT_BYTES = 2**32
"""The maximum size of a `dense` constant. xDSL stores every element, even for a splat."""

_MAX_MESSAGE_LENGTH = 400
_SIMPLE_TENSOR_TYPE = re.compile(r"tensor<[\w?]+>")
_OP_NAME = re.compile(r'(?:%[^=]*=\s*)?"?([\w.]+)')


def make_context() -> Context:
    """Return a context that lazily loads any dialect that is available to `xdsl-opt`."""
    context = Context()
    for name, factory in _get_dialect_factories().items():
        context.register_dialect(name, factory)
    return context


@cache
def _get_dialect_factories() -> dict[str, Callable[[], Dialect]]:
    return get_all_dialects() | Universe.get_multiverse().all_dialects | DIALECTS


def read_module(path: str | PathLike[str]) -> ModuleOp:
    """Read and parse the MLIR text at `path`. See `parse_module`."""
    return parse_module(read_mlir_text(path), str(path))


def read_mlir_text(path: str | PathLike[str]) -> str:
    """Return the text at `path`. Raise `InputError` if it is binary, such as MLIR bytecode."""
    cause = "this is not MLIR text in UTF-8; bytecode cannot be read"
    if "\0" in (text := read_utf8(path, cause)):
        raise InputError(f"{path}: {cause}")
    return text


def parse_module(text: str, name: str = "<text>") -> ModuleOp:
    """
    Parse and verify the MLIR in `text`. Raise `InputError` if it is invalid.

    Each op gets a source location, with `name` as the file name. Resources are inlined as `dense`
    attributes.
    """
    require_type("text", text, str, "a string")
    with pause_gc():
        module = _LocatingParser(text, name).parse_source()
        _check_definition_order(module)
        verify_module(module)
        flatten_modules(module)
        reserve_call_stack(module)
    return module


def copy_module(source: ModuleOp) -> ModuleOp:
    """Return a verified copy of `source`, in the form that `parse_module` returns."""
    module = source.clone()
    adopt_stock_ops(module, verify=False)  # Upstream verifiers reject this package's `GridOp`.
    verify_module(module)
    flatten_modules(module)
    reserve_call_stack(module)
    return module


def _check_definition_order(module: ModuleOp) -> None:
    """Reject a use before its definition, which xDSL accepts but MLIR allows only across blocks."""
    defined: set[Operation] = set()
    for op in module.walk(region_first=True):
        for operand in op.operands:
            if isinstance(owner := operand.owner, Operation) and owner not in defined:
                block = owner.parent
                if (
                    block
                    and owner.parent_op() is not module
                    and block.find_ancestor_op_in_block(op)
                ):
                    name = f"%{operand.name_hint}" if operand.name_hint else "a value"
                    raise InputError(f"{describe_op(op)}: {name} is used before it is defined")
        defined.add(op)


def verify_module(module: ModuleOp) -> None:
    """Verify `module`. Raise `InputError` with the location of the first invalid op."""
    try:
        module.verify()
    except InputError, MemoryError:
        raise
    except Exception as error:  # xDSL's verifiers raise arbitrary exception types on invalid IR.
        op, cause = _find_first_invalid_op(module) or (module, error)
        text, hint = _truncate_message(cause), _suggest_symbol(module, op)
        raise InputError(f"{describe_op(op)}: {text.rstrip('.') if hint else text}{hint}") from None


def _find_first_invalid_op(module: ModuleOp) -> tuple[Operation, Exception] | None:
    for op in module.walk(region_first=True):
        try:
            op.verify(verify_nested_ops=False)
            for region in op.regions:
                for block in region.blocks:
                    if not block.ops:
                        block.verify()
        except Exception as error:
            return op, error
    return None


def _truncate_message(cause: object) -> str:
    text = " ".join(str(cause).split()) or "malformed IR"
    return text if len(text) <= _MAX_MESSAGE_LENGTH else f"{text[:_MAX_MESSAGE_LENGTH]}..."


def _suggest_symbol(module: ModuleOp, op: Operation) -> str:
    """Return a spelling suggestion if `op` refers to an undefined function or grid, or else ""."""
    names = (child.get_attr_or_prop("sym_name") for child in module.ops)
    defined = [f"@{name.data}" for name in names if isinstance(name, StringAttr)]
    used = (str(value) for value in op.properties.values() if isinstance(value, SymbolRefAttr))
    return "".join(format_suggestion(name, defined) for name in used if name not in defined)


class _LocatingParser(Parser):
    """A parser that records the source location of each op and enforces the size limits."""

    def __init__(self, text: str, name: str):
        self.file = StringAttr(name)
        self.text = text
        self.line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
        self.depth = 0
        self.open_op_start: int | None = None
        """The text offset of the most recently started op, or None once any op has ended."""
        self.tensor_types: dict[str, TypeAttribute | None] = {}

    def parse_source(self) -> ModuleOp:
        """Return the parsed module. Convert parser exceptions to `InputError`."""
        try:
            super().__init__(make_context(), self.text, self.file.data)  # Reads the first token.
            module = self.parse_module()
        except MultipleSpansParseError as error:
            span = error.refs[0][0] if error.refs else error.span
            raise self._create_error(span.start, error.msg) from None
        except ParseError as error:
            raise self._diagnose_error(error.span.start, self._rewrite_message(error.msg)) from None
        except RecursionError:
            cause = f"this is nested too deeply; the limit is {MAX_NESTING} levels"
            raise self._create_error(self.pos, cause) from None
        except MemoryError:
            raise self._create_error(self.pos, "out of memory while parsing") from None
        except Exception as error:  # xDSL's parsers raise arbitrary exception types on bad input.
            raise self._diagnose_error(self.pos, str(error)) from None
        if not isinstance(module.location, FileLineColLoc):
            module.location = self._get_location(0)
        if self.dialect_resources:
            self._inline_resources(module)
        return module

    def _diagnose_error(self, position: int, cause: str) -> InputError:
        """Return an error at the true location of `cause`, which xDSL may report at a later one."""
        preceding_text = self.text[:position].rstrip()
        if cause.startswith("values used but not defined"):
            name = f"%{next(iter(self.forward_ssa_references))}"
            if use := re.search(rf"{re.escape(name)}(?![\w$.-])", self.text):
                others = set(re.findall(r"%[\w$.-]+", self.text)) - {name}
                return self._create_error(
                    use.start(), f"{name} is not defined{format_suggestion(name, others)}"
                )
        if self.depth and preceding_text == self.text.rstrip():
            return self._create_error(position, f"unexpected end of file: {cause}")
        is_on_a_new_line = "\n" in self.text[len(preceding_text) : position]
        if (
            self.open_op_start is not None
            and is_on_a_new_line
            and not preceding_text.endswith(("{", ":"))
        ):
            op = _OP_NAME.match(self.text, self.open_op_start)
            return self._create_error(self.open_op_start, f"{op[1]}: {cause}" if op else cause)
        return self._create_error(position, cause)

    def _rewrite_message(self, cause: str) -> str:
        if mesh_op := re.fullmatch(r"'(mesh\.\w+)' is not registered", cause):
            return format_rename_message(mesh_op[1])
        if cause == "Could not parse entire input!":
            return "expected an op, such as func.func"
        return cause

    def _get_location(self, position: int) -> FileLineColLoc:
        line = bisect_right(self.line_starts, position)
        column = position - self.line_starts[line - 1] + 1
        return FileLineColLoc(self.file, IntAttr(line), IntAttr(column))

    def _create_error(self, position: int, cause: object) -> InputError:
        location = self._get_location(position)
        return InputError(
            f"{self.file.data}:{location.line.data}:{location.column.data}: "
            f"{_truncate_message(cause)}"
        )

    def parse_operation(self) -> Operation:
        start = self.open_op_start = self.pos
        if self.depth > MAX_NESTING:
            raise RecursionError
        self.depth += 1
        op = super().parse_operation()
        self.depth, self.open_op_start = self.depth - 1, None
        location = self._get_location(start)
        is_module = isinstance(op, ModuleOp)  # Messages take the file name from its location.
        op.location = location if is_module else combine_locations(op.location, location)
        return op

    def parse_optional_type(self) -> TypeAttribute | None:
        """Parse a type. Cache tensor types, because a model repeats a few thousands of times."""
        if (match := _SIMPLE_TENSOR_TYPE.match(self.text, self.pos)) is None:
            return super().parse_optional_type()
        if (tensor_type := self.tensor_types.get(match[0])) is None:
            tensor_type = self.tensor_types[match[0]] = super().parse_optional_type()
            if isinstance(tensor_type, TensorType) and tensor_type.get_num_dims() > MAX_RANK:
                self.raise_error(f"the limit for a tensor is {MAX_RANK} dimensions", match.start())
        else:
            self._resume_from(match.end())
        return tensor_type

    def _parse_dense_literal_type(self):
        start, literal_type = self.pos, super()._parse_dense_literal_type()
        if (
            prod(literal_type.get_shape()) * literal_type.element_type.compile_time_size
            > MAX_CONSTANT_BYTES
        ):
            self.raise_error(
                f"the limit for a dense constant is {MAX_CONSTANT_BYTES >> 30} GiB; "
                "create it with linalg.fill, or pass it as an argument",
                start,
            )
        return literal_type

    def _get_op_by_name(self, name: str) -> type[Operation]:
        stack = self._parser_state.dialect_stack
        dialect = name.partition(".")[0]
        if dialect != "mesh" and (op_type := self.ctx.get_optional_op(name, dialect_stack=stack)):
            return op_type
        start = self.text.rfind(name, 0, self.pos)
        if dialect == "mesh":
            self.raise_error(format_rename_message(name), start)
        for dialect_name in (dialect, "func", "arith", "math", "tensor", "linalg", "scf", "shard"):
            self.ctx.get_optional_dialect(dialect_name)
        op_names = (op_type.name for op_type in self.ctx.loaded_ops)
        self.raise_error(f"unknown op {name}{format_suggestion(name, op_names)}", start)

    def _inline_resources(self, module: ModuleOp) -> None:
        """Move resource data from xDSL's global store into `module`, to make it self-contained."""
        try:
            for op in module.walk():
                for attributes in (op.properties, op.attributes):
                    for key, value in attributes.items():
                        if isinstance(value, DenseResourceAttr):
                            attributes[key] = build_dense_attribute(
                                to_constant_array(value),
                                value.type,  # pyright: ignore[reportArgumentType]
                            )
        except InputError as error:
            raise InputError(f"{describe_op(op)}: {error}") from None  # pyright: ignore[reportPossiblyUnboundVariable]
        finally:
            for _, key in self.dialect_resources:
                get_resource_interface()._blob_storage.pop(key, None)
