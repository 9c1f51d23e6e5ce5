"""Normalization, the first step of propagation and partitioning. It exposes splittable loops."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import GreedyRewritePatternApplier, PatternRewriteWalker, RewritePattern

from xdsl_shard.analysis.call_graph import reserve_call_stack
from xdsl_shard.dialects.patches.linalg import rebuild_named_op_bodies
from xdsl_shard.dialects.shard import ShardOp, adopt_stock_ops
from xdsl_shard.transforms.nested_modules import flatten_modules
from xdsl_shard.transforms.normalize.arg_reductions import DecomposeArgReduction
from xdsl_shard.transforms.normalize.broadcasts import FoldBroadcast
from xdsl_shard.transforms.normalize.callee_cloning import clone_callees
from xdsl_shard.transforms.normalize.dimension_refinement import refine_dimensions
from xdsl_shard.transforms.normalize.gathers import resolve_constant_indices
from xdsl_shard.transforms.normalize.reshapes import ComposeReshapes, ExpandRankReducingSlice
from xdsl_shard.transforms.optimize.dead_code import DeadCodePass
from xdsl_shard.transforms.to_linalg import lower_to_linalg


def normalize_module(module: ModuleOp) -> None:
    flatten_modules(module)
    reserve_call_stack(module)
    adopt_stock_ops(module)
    rebuild_named_op_bodies(module)
    lower_to_linalg(module)
    if not any(isinstance(op, ShardOp) for op in module.walk()):
        return
    clone_callees(module)
    _apply_patterns(module, ExpandRankReducingSlice())
    _apply_patterns(module, ComposeReshapes())
    resolve_constant_indices(module)
    DeadCodePass().apply(Context(), module)
    changed = _apply_patterns(module, FoldBroadcast(), DecomposeArgReduction())
    if refine_dimensions(module):
        _apply_patterns(module, ComposeReshapes())
        changed = True
    if changed:
        DeadCodePass().apply(Context(), module)


def _apply_patterns(module: ModuleOp, *patterns: RewritePattern) -> bool:
    """Apply `patterns` in one pass, which suffices because they match only earlier ops."""
    applier = GreedyRewritePatternApplier(list(patterns), dce_enabled=False, folding_enabled=False)
    return PatternRewriteWalker(applier, apply_recursively=False).rewrite_module(module)


@dataclass(frozen=True)
class ShardNormalizePass(ModulePass):
    """Lowers TOSA, and rewrites the reshapes, gathers and reductions that would prevent a split."""

    name = "shard-normalize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        normalize_module(op)
