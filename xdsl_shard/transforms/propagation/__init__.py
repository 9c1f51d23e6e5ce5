"""The `sharding-propagation` pass."""

from dataclasses import dataclass
from typing import Literal

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from xdsl_shard.transforms.normalize import normalize_module
from xdsl_shard.transforms.propagation.annotation_writer import write_annotations
from xdsl_shard.transforms.propagation.graph import build_annotated_graphs
from xdsl_shard.transforms.propagation.solver import Traversal, propagate_shardings


@dataclass(frozen=True)
class ShardingPropagationPass(ModulePass):
    """Annotates every tensor with a sharding inferred from the existing annotations."""

    name = "sharding-propagation"

    traversal: Literal["forward", "backward", "forward-backward", "backward-forward"] = (
        "backward-forward"
    )

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        normalize_module(op)
        for graph in list(build_annotated_graphs(op)):
            write_annotations(propagate_shardings(graph, Traversal(self.traversal)))
