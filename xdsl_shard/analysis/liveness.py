"""Liveness of the values that a block defines."""

from dataclasses import dataclass, field

from xdsl.ir import Block, Operation, SSAValue

from xdsl_shard.analysis.captures import get_captured_values


@dataclass(eq=False, slots=True)
class OpLiveness:
    """An op, and the values of its block whose live ranges end at it."""

    op: Operation
    captured: tuple[SSAValue, ...]
    consumed: list[SSAValue] = field(default_factory=list)
    """Operands that neither a later op nor this op's regions use."""
    dead_after: list[SSAValue] = field(default_factory=list)
    """Values that this op is the last to capture, and its unused results."""


def compute_liveness(block: Block) -> list[OpLiveness]:
    """Return an `OpLiveness` for each op of `block`, in program order."""
    live: set[SSAValue] = set()
    entries: list[OpLiveness] = []
    for op in reversed(block.ops):
        entries.append(entry := OpLiveness(op, get_captured_values(op)))
        entry.dead_after += [result for result in op.results if result not in live]
        for values, dead in ((entry.captured, entry.dead_after), (op.operands, entry.consumed)):
            for value in values:
                owner = value.owner
                if value not in live and (owner is block or owner.parent is block):
                    live.add(value)
                    dead.append(value)
    return entries[::-1]
