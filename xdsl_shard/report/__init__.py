"""The `explain` report of a compiled program, rendered as terminal text, JSON or HTML."""

from xdsl_shard.report.data import ValueInfo
from xdsl_shard.report.report import ExplainReport

__all__ = ["ExplainReport", "ValueInfo"]
