"""The rule for elementwise ops."""

from collections.abc import Sequence

from xdsl.dialects import tensor
from xdsl.dialects.builtin import UnrealizedConversionCastOp
from xdsl.ir import Operation, SSAValue

from xdsl_shard.dialects.op_traits import Additive, Elementwise, MayTrap
from xdsl_shard.layout.integers import are_static
from xdsl_shard.layout.loop_nest import LoopNest
from xdsl_shard.rules.global_sizes import GlobalSizes
from xdsl_shard.rules.registry import register_rule
from xdsl_shard.rules.rule import LocalOp, Rule, emit_local_clone, get_tensor_uses


def is_speculatable_arithmetic(op: Operation) -> bool:
    """Return True if `op` is a cast or elementwise arithmetic that cannot trap on any operand."""
    is_cast = isinstance(op, UnrealizedConversionCastOp)
    return is_cast or (Elementwise.applies_to(op) and not MayTrap.applies_to(op))


def _build_loop_nest(op: Operation, sizes: GlobalSizes) -> LoopNest:
    values = [operand.value for operand in get_tensor_uses(op)]
    shapes = [*map(sizes.get_shape, values), sizes.refine_shape(op.results[0], ())]
    loop_sizes = tuple(next(filter(are_static, dim), dim[0]) for dim in zip(*shapes))
    indices = range(len(loop_sizes))
    return LoopNest(
        loop_sizes,
        tuple(sizes.build_access(value, indices) for value in values),
        tuple(sizes.build_result_access(result, indices, loop_sizes) for result in op.results),
    )


def _localize_elementwise(local: LocalOp) -> Sequence[SSAValue]:
    shape = local.result_layouts[0].local_shape
    local.operands = [local.builder.emit_cast(value, shape) for value in local.operands]
    return emit_local_clone(local)


@register_rule("arith", "math", "complex", tensor.CastOp, "tensor.bitcast")
def build_elementwise_rule(op: Operation, sizes: GlobalSizes) -> Rule | None:
    operands = get_tensor_uses(op)
    if not operands:
        return None
    if isinstance(op, tensor.CastOp):
        return Rule(
            _build_loop_nest(op, sizes), operands, lambda local: local.operands, is_additive=True
        )
    is_additive = Additive.applies_to(op)
    return Rule(
        _build_loop_nest(op, sizes),
        operands,
        _localize_elementwise,
        is_additive=is_additive,
        is_pointwise=is_speculatable_arithmetic(op),
    )
