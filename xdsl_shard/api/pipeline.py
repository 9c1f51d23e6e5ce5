"""The pass pipeline that lowers a program on global tensors to MPI."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from xdsl_shard.api.options import CompileOptions
from xdsl_shard.dialects.functions import entry_function
from xdsl_shard.errors import ReplicationWarning
from xdsl_shard.layout.plan import Plan
from xdsl_shard.support.garbage_collection import pause_gc
from xdsl_shard.transforms.annotate import apply_plan
from xdsl_shard.transforms.optimize import optimize
from xdsl_shard.transforms.partition import PartitionResult, partition_module
from xdsl_shard.transforms.propagation import ShardingPropagationPass
from xdsl_shard.transforms.simplify import ShardSimplifyPass
lazy from xdsl_shard.transforms.shard_to_mpi import ConvertShardToMPIPass

STAGES = ("annotated", "partitioned", "optimized", "mpi")


@dataclass
class Pipeline:
    """Lowers `module` in place, one stage at a time. `stage` is the last completed stage."""

    module: ModuleOp
    plan: Plan | None = None
    options: CompileOptions = field(default_factory=CompileOptions)
    partitioning: PartitionResult = field(default_factory=PartitionResult, init=False)
    stage: str | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.stage = "partitioned" if self.options.spmd else None

    def lower_to(self, stage: str) -> ModuleOp:
        """Run the remaining stages up to and including `stage`, and return the module."""
        for _ in self.run_stages(stage):
            pass
        return self.module

    def run_stages(self, last_stage: str = STAGES[-1]) -> Iterator[str]:
        """
        Run the remaining stages up to and including `last_stage`. Yield each name once it has run.
        """
        first_index = 0 if self.stage is None else STAGES.index(self.stage) + 1
        for stage in STAGES[first_index : STAGES.index(last_stage) + 1]:
            with pause_gc():
                self._run_stage(stage)
            self.stage = stage
            yield stage

    def _run_stage(self, stage: str) -> None:
        module, context = self.module, Context()
        if stage == "annotated":
            if self.plan is not None:
                apply_plan(module, self.plan, entry_function(module, self.options.entry))
            ShardingPropagationPass().apply(context, module)
        elif stage == "partitioned":
            self.partitioning = partition_module(module, self.options.strict)
            for fallback in self.partitioning.fallbacks:
                warnings.warn(str(fallback), ReplicationWarning, stacklevel=1)
            if not self.partitioning.signatures:
                ShardSimplifyPass().apply(context, module)  # Partitioned IR is already simplified.
        elif stage == "optimized":
            optimize(module, self.options.disabled_passes)
        else:
            ConvertShardToMPIPass().apply(context, module)
