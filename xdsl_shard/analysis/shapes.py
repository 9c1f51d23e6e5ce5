"""Result shapes of ops without control flow, for any representation of sizes."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, repeat
from math import prod

from xdsl.dialects import tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX, ShapedType
from xdsl.ir import Operation, SSAValue

from xdsl_shard.dialects import shard
from xdsl_shard.dialects.index_builder import fill_dynamic_entries
from xdsl_shard.dialects.op_traits import Elementwise, HasDynamicSizeOperands, PreservesShape
from xdsl_shard.layout.integers import Integer

type Shape = tuple[Integer, ...]


def infer_result_shapes(
    op: Operation,
    get_shape: Callable[[SSAValue], Shape],
    get_integer: Callable[[SSAValue], Integer],
) -> Sequence[Shape] | None:
    """
    Return the shape of each result of `op`, or None if there is no formula for it.

    `get_shape` gives the shape of a tensor operand and `get_integer` the value of an index operand.
    """

    def merge_sizes(static: Iterable[int], dynamic: Sequence[SSAValue]) -> Shape:
        return fill_dynamic_entries(static, map(get_integer, dynamic))

    result_type = op.results[0].type
    declared = result_type.get_shape() if isinstance(result_type, ShapedType) else ()
    match op:
        case tensor.InsertOp() | tensor.InsertSliceOp():
            return [get_shape(op.dest)]
        case tensor.ExtractSliceOp():
            return [fill_dynamic_entries(declared, chain(map(get_integer, op.sizes), repeat(1)))]
        case tensor.ExpandShapeOp():
            return [merge_sizes(op.static_output_shape.get_values(), op.dynamic_output_shape)]
        case tensor.CollapseShapeOp():
            sizes, groups = get_shape(op.src), op.reassociation
            return [tuple(prod(sizes[dim.value.data] for dim in group) for group in groups)]
        case tensor.PadOp():
            lows = merge_sizes(op.static_low.get_values(), op.low)
            highs = merge_sizes(op.static_high.get_values(), op.high)
            return [tuple(map(sum, zip(lows, get_shape(op.source), highs)))]
        case tensor.ConcatOp():
            by_dim = enumerate(zip(*map(get_shape, op.inputs)))
            return [tuple(sum(n) if dim == op.dim.value.data else n[0] for dim, n in by_dim)]
    if HasDynamicSizeOperands.applies_to(op):
        first_size_index = len(op.operands) - declared.count(DYNAMIC_INDEX)
        return [
            fill_dynamic_entries(
                declared, chain(map(get_integer, op.operands[first_size_index:]), repeat(1))
            )
        ]
    if PreservesShape.applies_to(op) or isinstance(op, shard.ShardOp):
        return [get_shape(op.operands[0])]
    if Elementwise.applies_to(op):
        return [max(map(get_shape, op.operands), key=len)] * len(op.results)
    if op.dialect_name() in ("linalg", "tm_tensor"):
        return [get_shape(value) for value in op.operands[-len(op.results) :]]
    return None
