"""Loop-invariant code motion."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from xdsl_shard.analysis.blocks import walk_control_flow_blocks
from xdsl_shard.analysis.effects import is_pure
from xdsl_shard.dialects.index_builder import to_integer


def _is_always_executed(block: Block) -> bool:
    """Return whether `block` is a loop block that runs at least once. Pure ops can still trap."""
    match loop := block.parent_op():
        case scf.ForOp():
            lower, upper = to_integer(loop.lb), to_integer(loop.ub)
            return isinstance(lower, int) and isinstance(upper, int) and 0 <= lower < upper
        case scf.WhileOp():
            return block is loop.before_region.block
        case _:
            return False


@dataclass(frozen=True)
class HoistPass(ModulePass):
    """Hoists pure, loop-invariant ops out of loops that run at least once."""

    name = "shard-hoist"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for block in list(walk_control_flow_blocks(op)):
            if (loop := block.parent_op()) is None or not _is_always_executed(block):
                continue
            varying: set[SSAValue] = set(block.args)
            for inner in block.ops:
                operands = (value for nested in inner.walk() for value in nested.operands)
                if varying.isdisjoint(operands) and is_pure(inner):
                    inner.detach()
                    Rewriter.insert_op(inner, InsertPoint.before(loop))
                else:
                    varying.update(inner.results)
