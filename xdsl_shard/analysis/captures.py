"""The values that an op's regions use but do not define."""

from xdsl.ir import Operation, SSAValue, Use


def get_captured_uses(op: Operation) -> list[Use]:
    """Return each use, in the regions of `op`, of a value defined outside them, in walk order."""
    nested_ops = [nested for region in op.regions for nested in region.walk()]
    local_owners = {*nested_ops, *(nested.parent for nested in nested_ops)}
    return [
        use
        for nested in nested_ops
        for operand, use in zip(nested.operands, nested.operand_uses)
        if operand.owner not in local_owners
    ]


def get_captured_values(op: Operation) -> tuple[SSAValue, ...]:
    """Return the distinct values that the regions of `op` capture, in order of first use."""
    if not op.regions:
        return ()
    return tuple(dict.fromkeys(use.operation.operands[use.index] for use in get_captured_uses(op)))
