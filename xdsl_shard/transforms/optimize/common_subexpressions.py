"""Common subexpression elimination. xDSL's `cse` does not treat linalg on tensors as pure."""

from collections import ChainMap
from collections.abc import Hashable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.traits import IsolatedFromAbove

from xdsl_shard.analysis.blocks import get_control_flow_blocks
from xdsl_shard.analysis.effects import is_pure


def _compute_fingerprint(op: Operation, value_numbers: dict[SSAValue, int]) -> Hashable:
    """Return a key that is equal for equivalent ops. Values defined inside `op` are numbered."""
    blocks: list[Hashable] = []
    for region in op.regions:
        for block in region.blocks:
            value_numbers.update({value: len(value_numbers) + value.index for value in block.args})
            blocks.append(tuple(_compute_fingerprint(inner, value_numbers) for inner in block.ops))
    value_numbers.update({value: len(value_numbers) + value.index for value in op.results})
    return (
        op.name,
        tuple(value_numbers.get(value, value) for value in op.operands),
        tuple(op.properties.items()),
        tuple(op.attributes.items()),
        tuple(op.result_types),
        tuple(blocks),
    )


def _eliminate_in_block(block: Block, seen: ChainMap[Hashable, Operation]) -> None:
    for op in block.ops:
        if blocks := get_control_flow_blocks(op):
            for inner in blocks:
                _eliminate_in_block(
                    inner, ChainMap() if op.has_trait(IsolatedFromAbove) else seen.new_child()
                )
            continue
        # Fingerprints are costly, and few ops have the name and operands of another.
        first = seen.setdefault((op.name, *op.operands), op)
        if first is op or not is_pure(op):
            continue
        if first not in seen:
            seen[first] = seen[_compute_fingerprint(first, {})] = first
        if (equivalent := seen.setdefault(_compute_fingerprint(op, {}), op)) is not op:
            Rewriter.replace_op(op, [], equivalent.results)


@dataclass(frozen=True)
class CommonSubexpressionsPass(ModulePass):
    """Replaces each pure op with an earlier equivalent op, if there is one."""

    name = "shard-cse"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        _eliminate_in_block(op.body.block, ChainMap())
