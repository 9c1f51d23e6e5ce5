"""Lookup of a module's entry function, and validation of its signature."""

from xdsl.dialects.builtin import (
    AnyFloat,
    ComplexType,
    IndexType,
    IntegerType,
    MemRefType,
    ModuleOp,
    TensorType,
    UnrankedTensorType,
    VectorType,
)
from xdsl.dialects.func import FuncOp

from xdsl_shard.dialects.element_types import get_numpy_dtype
from xdsl_shard.dialects.locations import describe_op, get_source_line
from xdsl_shard.errors import InputError, format_suggestion, require_type

_ARRAY_TYPES = (
    TensorType | MemRefType | VectorType | IntegerType | IndexType | AnyFloat | ComplexType
)


def entry_function(module: ModuleOp, name: str | None = None) -> FuncOp:
    """Return the function `name`. The default is `@main`, or else the only public function."""
    require_type("module", module, ModuleOp, "a ModuleOp, such as read_module returns")
    require_type("entry", name, str | None, "a function's name")
    functions = {
        op.sym_name.data: op for op in module.ops if isinstance(op, FuncOp) and op.body.blocks
    }
    symbol_name = "main" if name is None else name.removeprefix("@")
    if symbol_name in functions:
        return functions[symbol_name]
    filename = (get_source_line(module) or "program").rsplit(":", 1)[0]
    if name is not None:
        hint = format_suggestion(symbol_name, functions)
        raise InputError(f"{filename}: there is no function @{symbol_name}{hint}")
    public_functions = [
        op
        for op in functions.values()
        if op.sym_visibility is None or op.sym_visibility.data == "public"
    ]
    if len(public_functions) == 1:
        return public_functions[0]
    if not public_functions:
        raise InputError(f"{filename}: there is no @main and no other public function")
    names = ", ".join(f"@{op.sym_name.data}" for op in public_functions)
    raise InputError(f"{filename}: there is no @main; choose the entry from {names}")


def verify_signature(function: FuncOp, per_device: bool = False) -> None:
    """Raise `InputError` if an argument or a result has a type that no array can represent."""
    signature = function.function_type
    for role, types in (("argument", signature.inputs), ("result", signature.outputs)):
        allows_unranked = per_device and role == "result"
        for index, value_type in enumerate(types):
            prefix = f"{describe_op(function)}: {role} {index}"
            if not isinstance(value_type, _ARRAY_TYPES) and not (
                allows_unranked and isinstance(value_type, UnrankedTensorType)
            ):
                expected = "expected a ranked tensor, a memref or a number"
                raise InputError(f"{prefix}: type {value_type} is not supported; {expected}")
            try:
                get_numpy_dtype(value_type)
            except InputError as error:
                raise InputError(f"{prefix}: {error}") from None
