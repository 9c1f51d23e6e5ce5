"""A rewrite pattern over collectives: an all-reduce becomes a reduce-scatter and an all-gather."""

from pathlib import Path

import numpy as np
from xdsl.pattern_rewriter import (
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
    op_type_rewrite_pattern,
)

import xdsl_shard
from xdsl_shard.dialects import shard


class SplitAllReduce(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: shard.AllReduceOp, rewriter: PatternRewriter):
        grid, shape = shard.grid_of(op), op.input.type.get_shape()
        if not shape or shape[0] < 0 or shape[0] % grid.grid.group_size(op.axes):
            return
        scatter = shard.ReduceScatterOp(op.input, grid, op.axes, 0, op.reduction.data)
        rewriter.replace(op, [scatter, shard.AllGatherOp(scatter.result, grid, op.axes, 0)])


mlp = Path(__file__).parent / "mlp"
module, context = xdsl_shard.read_module(mlp / "model.mlir"), xdsl_shard.make_context()
xdsl_shard.ShardAnnotatePass(str(mlp / "tp.toml")).apply(context, module)
xdsl_shard.ShardingPropagationPass().apply(context, module)
xdsl_shard.ShardPartitionPass().apply(context, module)
PatternRewriteWalker(SplitAllReduce()).rewrite_module(module)

# The module is now per-device, and takes the same shards as the original program.
original = xdsl_shard.compile(mlp / "model.mlir", mlp / "tp.toml")
rewritten = xdsl_shard.compile(module, spmd=True)
random = np.random.default_rng(0)
arguments = original.distribute(*(random.normal(size=p.shape) for p in original.parameters))
for device, actual in rewritten(*arguments)[0].shards.items():
    np.testing.assert_allclose(actual, original(*arguments)[0].shards[device], rtol=1e-5)
for collective in rewritten.cost().collectives:
    print(collective.op, collective.bytes, "bytes")
