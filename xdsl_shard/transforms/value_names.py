"""
The names by which plans refer to the intermediate tensors of a normalized program.

SSA numbers change with every edit and differ between layers. A tensor is therefore named after its
anchor: of the arguments that it depends on, the one whose first use is latest. Tensors with the
same anchor are numbered, as in `layers.0.q_proj.weight:2`, so one glob matches identical layers.
"""

from collections import Counter
from collections.abc import Sequence

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from xdsl_shard.analysis.call_graph import CallGraph
from xdsl_shard.dialects.shard import ShardOp
from xdsl_shard.rules.control_flow import is_structured_control_flow
from xdsl_shard.rules.rule import is_tensor


def compute_value_names(
    module: ModuleOp, entry: func.FuncOp, argument_names: Sequence[str]
) -> dict[SSAValue, str]:
    """
    Return the name of each tensor reachable from `entry`. Annotations have no name and affect none.
    A tensor that depends on no argument is named `@function:n`.
    """
    names: dict[SSAValue, str] = {}
    for function in CallGraph(module).find_reachable(entry):
        namer = _ValueNamer(f"@{function.sym_name.data}", names)
        if function is entry:
            namer.anchors = dict(zip(function.args, argument_names))
        for block in function.body.blocks:
            namer.visit_block(block, namer.default_anchor)
    return names


def format_operand_name(result_name: str, operand_index: int) -> str:
    """
    Return the name of operand `operand_index` of the op whose first tensor result is `result_name`.
    """
    return f"{result_name}.in{operand_index}"


class _ValueNamer:
    def __init__(self, default_anchor: str, names: dict[SSAValue, str]) -> None:
        self.default_anchor, self.names = default_anchor, names
        self.anchors: dict[SSAValue, str] = {}
        self.first_use_order = {default_anchor: 0}
        """The rank of each anchor, in order of first use."""
        self.counts: Counter[str] = Counter()

    def visit_block(self, block: Block, anchor: str) -> None:
        self.assign_names([x for x in block.args if x not in self.anchors], anchor)
        for op in block.ops:
            if isinstance(op, ShardOp):
                self.anchors[op.result] = self.anchors.get(op.src, self.default_anchor)
                continue
            anchor = self.select_anchor(op)
            for region in op.regions if is_structured_control_flow(op) else ():
                for inner in region.blocks:
                    self.visit_block(inner, anchor)
            self.assign_names(op.results, anchor)

    def select_anchor(self, op: Operation) -> str:
        users = [op] if is_structured_control_flow(op) else op.walk()
        candidates = [self.anchors[x] for user in users for x in user.operands if x in self.anchors]
        for anchor in candidates:
            self.first_use_order.setdefault(anchor, len(self.first_use_order))
        return max(candidates, key=self.first_use_order.__getitem__, default=self.default_anchor)

    def assign_names(self, values: Sequence[SSAValue], anchor: str) -> None:
        for value in filter(is_tensor, values):
            self.counts[anchor] += 1
            self.anchors[value], self.names[value] = anchor, f"{anchor}:{self.counts[anchor]}"
