"""Sharding rules: which box of each operand an op reads. Higher layers name no specific op."""

from xdsl_shard.rules import elementwise, generators, reshapes, scans, slices, structured
from xdsl_shard.rules.registry import ShardingRule, build_replicated_rule, find_rule
from xdsl_shard.rules.rule import LocalOp, Materialization, Rule, TensorUse

RULE_MODULES = (structured, elementwise, generators, reshapes, slices, scans)
"""Importing each of these modules registers its rules."""

__all__ = [
    "LocalOp",
    "Materialization",
    "Rule",
    "ShardingRule",
    "TensorUse",
    "build_replicated_rule",
    "find_rule",
]
