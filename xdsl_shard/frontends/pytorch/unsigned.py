"""
Rewriting unsigned tensors as signed ones, because torch-mlir treats all integers as signed.

Inside the graph an unsigned value is zero-extended to a wider type, and masked after each op that
can overflow. Arguments and results are the signed type of the same width, with the same bits.
"""

# pyright: reportMissingImports=false

import operator
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from xdsl_shard.frontends.pytorch.decompositions import COMPARISON_OPS, UnsupportedOpError, get_ops
from xdsl_shard.frontends.pytorch.rewriting import rewrite_node

aten = torch.ops.aten

SIGNED_DTYPES = {
    torch.uint8: torch.int8,
    torch.uint16: torch.int16,
    torch.uint32: torch.int32,
    torch.uint64: torch.int64,
}
_WIDE_DTYPES = {
    torch.uint8: torch.int16,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
}
_SELECTION_OPS = get_ops(
    "alias cat clone embedding expand flip gather index index_put index_select permute repeat "
    "roll select select_scatter slice slice_scatter split_with_sizes squeeze unsqueeze view where"
)
_MODULAR_OPS = get_ops(
    "_assert_tensor_metadata add arange bitwise_and bitwise_left_shift bitwise_not "
    "bitwise_or bitwise_xor constant_pad_nd copy cumsum eq full full_like mul ne neg scalar_tensor "
    "scatter sub sum"
)
"""With the selection ops, those that give the same bits on uint64 and on int64."""


def remove_unsigned_types(graph: Graph) -> None:
    dtypes = {node: _get_dtypes(node.meta.get("val")) for node in graph.nodes}
    if not any(x in SIGNED_DTYPES for node_dtypes in dtypes.values() for x in node_dtypes):
        return
    operand_dtypes = {
        node: map_aggregate(node.args, lambda x: dtypes[x][0] if isinstance(x, Node) else None)
        for node in graph.nodes
    }
    for node, result_dtypes in dtypes.items():
        if node.op == "placeholder" and result_dtypes[0] in SIGNED_DTYPES:
            _widen_argument(node, result_dtypes[0])
        elif node.op == "call_function" and node.target is not operator.getitem:
            used = {*result_dtypes, *_get_dtypes(operand_dtypes[node])}
            if used & SIGNED_DTYPES.keys():
                rewrite_node(node, partial(_call_signed, operand_dtypes[node], result_dtypes))
    output: Any = graph.output_node()
    for index, dtype in enumerate(operand_dtypes[output][0]):
        if dtype in SIGNED_DTYPES:
            with graph.inserting_before(output):
                cast = graph.call_function(aten.alias.default, (output.args[0][index],))
            output.args = ((*output.args[0][:index], cast, *output.args[0][index + 1 :]),)
            rewrite_node(cast, lambda _, x, dtype=dtype: x.to(SIGNED_DTYPES[dtype]))


def _get_dtypes(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return [dtype for item in value for dtype in _get_dtypes(item)] or [None]
    return [value if isinstance(value, torch.dtype) else getattr(value, "dtype", None)]


def _widen_argument(node: Node, dtype: torch.dtype) -> None:
    with node.meta["val"].fake_mode:
        node.meta["val"] = node.meta["val"].to(SIGNED_DTYPES[dtype])
    node.meta.pop("tensor_meta", None)
    with node.graph.inserting_before(next(x for x in node.graph.nodes if x.op != "placeholder")):
        cast = node.graph.call_function(aten.alias.default, (node,))
    node.replace_all_uses_with(cast, lambda user: user is not cast)
    rewrite_node(cast, lambda _, x: _wrap_unsigned(x, dtype))


def _wrap_unsigned(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return `x` modulo the range of `dtype`, in the wide type."""
    x = x.to(_WIDE_DTYPES[dtype])
    return x if dtype == torch.uint64 else x & torch.iinfo(dtype).max


def _widen_literal(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return _WIDE_DTYPES.get(value, value)
    return value - 2**64 if type(value) is int and value >= 2**63 else value


def _call_signed(
    operand_dtypes: Any, result_dtypes: list[Any], op: Any, *args: Any, **kwargs: Any
) -> Any:
    """Call `op` on widened `args`. The dtypes are those of the original operands and results."""
    packet, dtype = op.overloadpacket, result_dtypes[0]
    if op is aten.view.dtype:
        source = operand_dtypes[0]
        result = args[0].to(SIGNED_DTYPES.get(source, source)).view(SIGNED_DTYPES.get(dtype, dtype))
        return _wrap_unsigned(result, dtype) if dtype in SIGNED_DTYPES else result
    if packet in (aten._to_copy, torch.ops.prims.convert_element_type):
        return _convert_dtype(args[0], operand_dtypes[0], dtype)
    args, kwargs = map_aggregate((args, kwargs), _widen_literal)  # pyright: ignore[reportAssignmentType]
    if torch.uint64 in (*result_dtypes, *_get_dtypes(operand_dtypes)):
        if packet in COMPARISON_OPS:
            args = tuple(x ^ -(2**63) for x in args)
        elif packet not in _SELECTION_OPS | _MODULAR_OPS:
            raise UnsupportedOpError("is not supported on uint64")
    result = op(*args, **kwargs)

    def convert_result(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if dtype not in SIGNED_DTYPES:
            return x.to(dtype)
        return x if packet in _SELECTION_OPS else _wrap_unsigned(x, dtype)

    if isinstance(result, tuple | list):
        return list(map(convert_result, result, result_dtypes))
    return convert_result(result, dtype)


def _convert_dtype(x: torch.Tensor, source: torch.dtype, target: torch.dtype) -> torch.Tensor:
    if source == torch.uint64 and (target.is_floating_point or target.is_complex):
        high, low = (x >> 32) & 0xFFFFFFFF, x & 0xFFFFFFFF
        return (high.double() * 2.0**32 + low.double()).to(target)
    if target not in SIGNED_DTYPES:
        return x.to(target)
    if x.is_floating_point() and target == torch.uint64:
        x = torch.where(x.double() >= 2.0**63, x.double() - 2.0**64, x.double())
    return _wrap_unsigned(x.long() if x.is_floating_point() else x, target)
