"""
Rules for reshapes. Each dimension of the expanded shape is a loop, and a factor of a collapsed
dimension.
"""

from collections.abc import Sequence
from math import prod

from xdsl.dialects import tensor
from xdsl.ir import SSAValue

from xdsl_shard.dialects.element_types import get_static_shape
from xdsl_shard.layout.integers import Integer, are_static
from xdsl_shard.layout.loop_nest import AffineIndex, DimIndexing, LoopNest
from xdsl_shard.rules.builder import build_tensor_type
from xdsl_shard.rules.global_sizes import GlobalSizes
from xdsl_shard.rules.registry import register_rule
from xdsl_shard.rules.rule import LocalOp, Rule, get_tensor_uses
from xdsl_shard.rules.runtime_checks import build_equal_size_checks


def get_reassociation_groups(op: tensor.CollapseShapeOp | tensor.ExpandShapeOp) -> list[list[int]]:
    return [[dim.value.data for dim in group] for group in op.reassociation]


def _compute_collapsed_indices(
    groups: Sequence[Sequence[int]], expanded_shape: Sequence[Integer]
) -> tuple[list[DimIndexing], frozenset[int], tuple[tuple[int, ...], ...]]:
    """Return the index of each collapsed dimension, and the nest's `pinned` and `factors`."""
    indices: list[DimIndexing] = []
    splittable: set[int] = set()
    factors: list[tuple[int, ...]] = []
    for group in groups:
        outer_dim, *inner_dims = [dim for dim in group if expanded_shape[dim] != 1] or group[:1]
        if not inner_dims:
            indices.append(outer_dim)
        elif all(are_static(expanded_shape[dim]) and expanded_shape[dim] for dim in inner_dims):
            strides = [
                prod(expanded_shape[dim] for dim in inner_dims[i:])
                for i in range(len(inner_dims) + 1)
            ]
            indices.append(AffineIndex(tuple(zip((outer_dim, *inner_dims), strides))))
            factors.append((outer_dim, *inner_dims))
        else:
            indices.append(None)
            continue
        splittable |= {outer_dim, *inner_dims}
    return indices, frozenset(range(len(expanded_shape))) - splittable, tuple(factors)


def _collapse_shape(
    groups: Sequence[Sequence[int]], expanded_shape: Sequence[Integer]
) -> list[Integer]:
    return [prod(expanded_shape[dim] for dim in group) for group in groups]


def _collapse_static_shape(groups: Sequence[Sequence[int]], source: SSAValue) -> list[int | None]:
    sizes = [[get_static_shape(source.type)[dim] for dim in group] for group in groups]
    return [None if None in group else prod(n or 0 for n in group) for group in sizes]


@register_rule(tensor.CollapseShapeOp)
def build_collapse_shape_rule(op: tensor.CollapseShapeOp, sizes: GlobalSizes) -> Rule:
    groups, expanded_shape = get_reassociation_groups(op), sizes.get_shape(op.src)
    indices, pinned, factors = _compute_collapsed_indices(groups, expanded_shape)
    sizes.shapes.setdefault(
        op.result, sizes.refine_shape(op.result, _collapse_shape(groups, expanded_shape))
    )

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        (source,) = local.operands
        result_type = build_tensor_type(source.type, _collapse_static_shape(groups, source))
        collapse = op.create(
            operands=[source], result_types=[result_type], properties={**op.properties}
        )
        return local.builder.add_op(collapse).results

    operand = sizes.build_access(op.src, range(len(expanded_shape)))
    result = sizes.build_access(op.result, indices)
    return Rule(
        LoopNest(expanded_shape, (operand,), (result,), pinned, factors),
        get_tensor_uses(op),
        localize,
        is_additive=True,
    )


@register_rule(tensor.ExpandShapeOp)
def build_expand_shape_rule(op: tensor.ExpandShapeOp, sizes: GlobalSizes) -> Rule:
    groups, source_shape = get_reassociation_groups(op), sizes.get_shape(op.src)
    expanded_shape = list(
        sizes.resolve_mixed_integers(op.static_output_shape, op.dynamic_output_shape)
    )
    indices, pinned, factors = _compute_collapsed_indices(groups, expanded_shape)
    checks = build_equal_size_checks(zip(source_shape, _collapse_shape(groups, expanded_shape)))
    for index, size in zip(indices, source_shape):
        if isinstance(index, int) and not are_static(expanded_shape[index]):
            expanded_shape[index] = size

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        builder, shape = local.builder, [local.builder.fold_index(size) for size in local.shape]
        grouped = [[shape[dim] for dim in group] for group in groups]
        source = builder.emit_cast(
            local.operands[0], [prod(g) if are_static(*g) else None for g in grouped]
        )
        static, dynamic = builder.emit_mixed_indices(shape)
        result_type = build_tensor_type(source.type, shape)
        expand = tensor.ExpandShapeOp(source, dynamic, op.reassociation, static, result_type)
        return builder.add_op(expand).results

    operand = sizes.build_access(op.src, indices)
    result = sizes.build_result_access(op.result, range(len(expanded_shape)), expanded_shape)
    nest = LoopNest(tuple(expanded_shape), (operand,), (result,), pinned, factors)
    return Rule(nest, get_tensor_uses(op), localize, is_additive=True, runtime_checks=checks)
