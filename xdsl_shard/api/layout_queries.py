"""Queries on annotated IR."""

from xdsl.ir import SSAValue

from xdsl_shard.dialects.element_types import get_static_shape
from xdsl_shard.dialects.shard import GetShardingOp, ShardingOp, ShardOp
from xdsl_shard.errors import require_type
from xdsl_shard.layout import Layout
from xdsl_shard.layout.integers import Integer, make_symbol


def layout_of(value: SSAValue) -> Layout | None:
    """
    Return the layout that the tensor `value` is annotated with, or None if it has no annotation.

    After sharding propagation, every tensor is annotated.
    """
    require_type("value", value, SSAValue, "an SSAValue")
    users = (use.operation for use in value.uses)
    result_annotations = (op for op in users if isinstance(op, ShardOp) and not op.for_users)
    if not isinstance(annotation := next(result_annotations, value.owner), ShardOp):
        return None
    sharding = annotation.sharding.owner
    if isinstance(sharding, GetShardingOp) and sharding.source is not value:
        source = layout_of(sharding.source)
        return source and Layout(source.grid, _get_symbolic_shape(value), source.spans)
    return (
        sharding.get_layout(_get_symbolic_shape(value))
        if isinstance(sharding, ShardingOp)
        else None
    )


def _get_symbolic_shape(value: SSAValue) -> tuple[Integer, ...]:
    """Return the shape of `value`, with a symbol for each dynamic size."""
    return tuple(
        make_symbol(None) if size is None else size for size in get_static_shape(value.type)
    )
