"""Traversal of the blocks that contain tensor-level ops."""

from collections.abc import Iterator

from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation

_CONTROL_FLOW_OPS = (FuncOp, ModuleOp, scf.ForOp, scf.WhileOp, scf.IfOp)


def get_control_flow_blocks(op: Operation) -> list[Block]:
    """Return the blocks of a module, function, loop or branch, and none for scalar op bodies."""
    if not isinstance(op, _CONTROL_FLOW_OPS):
        return []
    return [block for region in op.regions for block in region.blocks]


def walk_control_flow_blocks(op: Operation) -> Iterator[Block]:
    """Yield the `get_control_flow_blocks` of `op` and of its nested ops, in post-order."""
    for block in get_control_flow_blocks(op):
        for nested in block.ops:
            if nested.regions:
                yield from walk_control_flow_blocks(nested)
        yield block
