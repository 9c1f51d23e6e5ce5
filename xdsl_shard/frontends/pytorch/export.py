"""The export pipeline, and the signature of the exported function."""

# pyright: reportMissingImports=false

from collections.abc import Mapping, Sequence

import torch
from xdsl.dialects.builtin import (
    ArrayAttr,
    DictionaryAttr,
    IntegerType,
    ModuleOp,
    NameLoc,
    Signedness,
    StringAttr,
    TensorType,
)
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from xdsl_shard.dialects.functions import entry_function
from xdsl_shard.dialects.patches.tensor import BitcastOp
from xdsl_shard.errors import InputError
from xdsl_shard.frontends.pytorch.lowering import lower_graph
from xdsl_shard.frontends.pytorch.tracing import trace_module
from xdsl_shard.frontends.pytorch.unsigned import SIGNED_DTYPES
from xdsl_shard.layout.plan import ArgumentName
from xdsl_shard.transforms.annotate import ALIASES_ATTRIBUTE, NAME_ATTRIBUTE

UPDATES_ATTRIBUTE = "shard.updates"
"""On a result that is the new value of an input or a buffer: the name of that input or buffer."""


def export_module(
    module: object, example_inputs: Sequence[object] | Mapping[str, object]
) -> tuple[ModuleOp, tuple[str, ...]]:
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"from_torch: expected a torch.nn.Module, but got {type(module).__name__}")
    trace = trace_module(module, example_inputs)
    program = lower_graph(trace.graph_module, f"<{type(module).__name__}>")
    function = entry_function(program)
    _restore_unsigned_types(function, trace.argument_dtypes, trace.result_dtypes)
    _name_arguments(function, trace.argument_names)
    if trace.updated_names:
        result_count = len(trace.result_dtypes) - len(trace.updated_names)
        updates = [DictionaryAttr({UPDATES_ATTRIBUTE: StringAttr(x)}) for x in trace.updated_names]
        function.res_attrs = ArrayAttr([DictionaryAttr({})] * result_count + updates)
    return program, trace.argument_names


def _restore_unsigned_types(
    function: FuncOp, argument_dtypes: Sequence[torch.dtype], result_dtypes: Sequence[torch.dtype]
) -> None:
    """Declare unsigned arguments and results as such. The body computes on signless integers."""
    block, terminator = function.body.block, function.get_return_op()
    assert terminator is not None
    for argument, dtype in zip(block.args, argument_dtypes, strict=True):
        if dtype in SIGNED_DTYPES:
            cast = BitcastOp.create(operands=[argument], result_types=[argument.type])
            argument.replace_uses_with_if(cast.results[0], lambda x, op=cast: x.operation is not op)
            Rewriter.insert_op(cast, InsertPoint.at_start(block))
            Rewriter.replace_value_with_new_type(argument, _get_unsigned_type(argument, dtype))
    for index, (result, dtype) in enumerate(zip(terminator.operands, result_dtypes, strict=True)):
        if dtype in SIGNED_DTYPES:
            result_type = _get_unsigned_type(result, dtype)
            cast = BitcastOp.create(operands=[result], result_types=[result_type])
            Rewriter.insert_op(cast, InsertPoint.before(terminator))
            terminator.operands[index] = cast.results[0]
    function.update_function_type()


def _get_unsigned_type(value: SSAValue, dtype: torch.dtype) -> TensorType:
    assert isinstance(value.type, TensorType)
    return TensorType(IntegerType(8 * dtype.itemsize, Signedness.UNSIGNED), value.type.get_shape())


def _name_arguments(function: FuncOp, names: Sequence[ArgumentName]) -> None:
    """Record `names` so that they survive printing. Not every name is a valid SSA name."""
    attributes: list[DictionaryAttr] = []
    for argument, name in zip(function.args, names, strict=True):
        argument.location = NameLoc(StringAttr(text := str(name)), argument.location)
        argument.name_hint = text if text.isascii() and SSAValue.is_valid_name_hint(text) else ""
        entries: dict[str, Attribute] = {}
        if argument.name_hint != text:
            entries[NAME_ATTRIBUTE] = StringAttr(text)
        if name.aliases:
            entries[ALIASES_ATTRIBUTE] = ArrayAttr(map(StringAttr, name.aliases))
        attributes.append(DictionaryAttr(entries))
    if any(dictionary.data for dictionary in attributes):
        function.arg_attrs = ArrayAttr(attributes)
