"""Rules for ops that read no tensor, which are rematerialized in each user's layout."""

from collections.abc import Callable, Sequence

from xdsl.dialects import arith, linalg, tensor
from xdsl.dialects.builtin import DenseIntOrFPElementsAttr, FloatAttr, IntegerAttr
from xdsl.ir import Attribute, Operation, SSAValue

from xdsl_shard.dialects.element_types import get_static_shape
from xdsl_shard.dialects.shard import ShardOp
from xdsl_shard.layout.loop_nest import LoopNest
from xdsl_shard.rules.global_sizes import GlobalSizes
from xdsl_shard.rules.registry import register_rule
from xdsl_shard.rules.rule import LocalOp, Materialization, Rule, is_tensor


def get_splat_constant(value: SSAValue) -> IntegerAttr | FloatAttr | None:
    """Return the constant value of the scalar `value`, or of all its elements, or None."""
    match op := value.owner:
        case arith.ConstantOp(value=IntegerAttr() | FloatAttr() as scalar):
            return scalar
        case arith.ConstantOp(value=DenseIntOrFPElementsAttr() as dense) if len(dense):
            data = dense.data.data
            width = len(data) // len(dense)
            if data[width:] != data[:-width]:
                return None
            first: Attribute = next(iter(dense.iter_attrs()))
            if isinstance(first, IntegerAttr) and str(first.type).startswith(("si", "ui")):
                return None  # `arith` has no such scalar.
            return first if isinstance(first, IntegerAttr | FloatAttr) else None
        case linalg.ops.FillOp() | tensor.SplatOp() | ShardOp():
            scalar = get_splat_constant(op.operands[0])
            element = op.results[0].type.get_element_type()  # pyright: ignore[reportAttributeAccessIssue]
            return scalar if scalar is not None and scalar.type == element else None
        case _:
            return None


def _build_generator_rule(
    op: Operation,
    sizes: GlobalSizes,
    dynamic_sizes: Sequence[SSAValue],
    emit_result: Callable[[LocalOp], SSAValue],
) -> Rule:
    result, remaining_sizes = op.results[0], iter(dynamic_sizes)
    shape = tuple(
        sizes.resolve_integer(next(remaining_sizes)) if n is None else n
        for n in get_static_shape(result.type)
    )
    nest = LoopNest(shape, (), (sizes.build_result_access(result, range(len(shape)), shape),))
    return Rule(nest, (), lambda local: [emit_result(local)], Materialization.PER_USE)


@register_rule(tensor.EmptyOp)
def build_empty_rule(op: tensor.EmptyOp, sizes: GlobalSizes) -> Rule:
    return _build_generator_rule(
        op, sizes, op.operands, lambda local: local.builder.emit_empty(op.tensor.type, local.shape)
    )


@register_rule(tensor.SplatOp)
def build_splat_rule(op: tensor.SplatOp, sizes: GlobalSizes) -> Rule:
    def emit_result(local: LocalOp) -> SSAValue:
        return local.builder.emit_fill(local.scalars[op.input], local.shape)

    return _build_generator_rule(op, sizes, op.dynamicSizes, emit_result)


@register_rule(arith.ConstantOp, tensor.FromElementsOp)
def build_literal_rule(op: Operation, sizes: GlobalSizes) -> Rule | None:
    (result,) = op.results
    if not is_tensor(result):
        return None

    def emit_result(local: LocalOp) -> SSAValue:
        builder = local.builder
        if (
            local.shape != get_static_shape(result.type)
            and (scalar := get_splat_constant(result)) is not None
        ):
            return builder.emit_fill(builder.emit_constant(scalar), local.shape)
        # All devices run one program, so it contains the global literal. The slice is a view.
        global_literal = (
            local.scalars.get(result) or builder.add_op(op.clone(local.scalars)).results[0]
        )
        return builder.emit_extract_slice(
            global_literal, [start for start, _ in local.loop_ranges], local.shape
        )

    return _build_generator_rule(op, sizes, (), emit_result)
