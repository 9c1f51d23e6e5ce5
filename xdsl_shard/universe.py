"""Entry point that registers this package's dialects and passes with upstream `xdsl-opt`."""

from functools import partial
from pkgutil import resolve_name

from xdsl.universe import XDSL_UNIVERSE, Universe

from xdsl_shard.dialects.registry import DIALECTS

_PASS_PATHS = {
    "shard-annotate": "annotate:ShardAnnotatePass",
    "shard-normalize": "normalize:ShardNormalizePass",
    "sharding-propagation": "propagation:ShardingPropagationPass",
    "shard-partition": "partition:ShardPartitionPass",
    "shard-simplify": "simplify:ShardSimplifyPass",
    "convert-shard-to-mpi": "shard_to_mpi:ConvertShardToMPIPass",
    "shard-lower-to-linalg": "to_linalg:LowerToLinalgPass",
    "shard-optimize": "optimize:OptimizePass",
    "shard-inline": "optimize.inline:InlinePass",
    "shard-elementwise-to-linalg": "optimize.elementwise:ElementwiseToLinalgPass",
    "shard-hoist": "optimize.loop_invariant_code_motion:HoistPass",
    "shard-cse": "optimize.common_subexpressions:CommonSubexpressionsPass",
    "shard-drop-dead": "optimize.dead_code:DeadCodePass",
    "shard-fuse": "optimize.fuse:FusePass",
    "shard-halos-in-place": "optimize.in_place_halos:HalosInPlacePass",
    "shard-combine-all-reduces": "optimize.combine_all_reduces:CombineAllReducesPass",
}

# Remove the upstream dialects that this package overrides. xDSL rejects duplicate dialect names,
# but checks for them only after it has loaded every entry point.
for _name in DIALECTS:
    XDSL_UNIVERSE.all_dialects.pop(_name, None)

UNIVERSE = Universe(
    all_dialects=DIALECTS,
    all_passes={
        name: partial(resolve_name, f"xdsl_shard.transforms.{path}")
        for name, path in _PASS_PATHS.items()
    },
)
