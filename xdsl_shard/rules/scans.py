"""
Rules for torch-mlir's scans, sorts and scatters. The dimensions they operate on are not split.
"""

from string import ascii_letters

from xdsl.ir import Operation

from xdsl_shard.dialects.tm_tensor import ScanOp, ScatterOp, SortOp, TopkOp
from xdsl_shard.rules.global_sizes import GlobalSizes
from xdsl_shard.rules.registry import ShardingRule, build_replicated_rule, register_rule
from xdsl_shard.rules.rule import Rule


@register_rule(ScanOp, SortOp, TopkOp)
def build_scan_or_sort_rule(op: ScanOp | SortOp | TopkOp, sizes: GlobalSizes) -> Rule | None:
    dim, rank = op.dimension.value.data, len(sizes.get_shape(op.operands[0]))
    batch_letters = ascii_letters[: rank - 1]
    subscripts = [
        batch_letters[:dim] + "XYZWVUTSRQ"[min(index, 9)] + batch_letters[dim:]
        if len(sizes.get_shape(value)) == rank
        else batch_letters
        for index, value in enumerate(op.operands)
    ]
    equation = f"{','.join(subscripts)}->{','.join(subscripts[len(op.inputs) :])}"
    return ShardingRule(equation, whole="XYZWVUTSRQ").rule(op, sizes)


@register_rule(ScatterOp)
def build_scatter_rule(op: Operation, sizes: GlobalSizes) -> Rule:
    """Replicate `op`: an update can target any element, and the order of updates matters."""
    return build_replicated_rule(op, sizes)
