"""Memory effect and canonicalization traits, which generic passes query on `shard` ops."""

from collections.abc import Set
from dataclasses import dataclass

from xdsl.dialects import arith, func, scf
from xdsl.dialects.builtin import MemRefType
from xdsl.ir import Block, Operation
from xdsl.pattern_rewriter import RewritePattern
from xdsl.traits import (
    EffectInstance,
    HasCanonicalizationPatternsTrait,
    MemoryEffect,
    MemoryEffectKind,
)

lazy from xdsl_shard.dialects.shard.canonicalization import PATTERNS

_NO_EFFECT = frozenset[EffectInstance]()
_READ_WRITE_EFFECTS = frozenset(
    map(EffectInstance, (MemoryEffectKind.READ, MemoryEffectKind.WRITE))
)


def get_lockstep_function(op: Operation) -> func.FuncOp | None:
    """
    Return the function that contains `op`, if `op` executes in lockstep within it, or else None.

    In lockstep, all devices that call the function execute `op` the same number of times.
    """
    region = op.parent_region()
    if region is None or region.first_block is not region.last_block:
        return None
    match region.parent:
        case func.FuncOp() as function:
            return function
        case scf.ForOp() as loop if all(
            isinstance(bound.owner, arith.ConstantOp) for bound in (loop.lb, loop.ub, loop.step)
        ):
            return get_lockstep_function(loop)
        case _:
            return None


def _is_entry_function(function: func.FuncOp) -> bool:
    if function.sym_name.data == "main" or function.parent is None:
        return True
    return not any(isinstance(op, func.FuncOp) and op is not function for op in function.parent.ops)


class CollectiveEffect(MemoryEffect):
    """
    Lets DCE and CSE erase a collective on tensors, but only if it is erased on every device.

    Under divergent control flow, the matching call on a peer may be a different op.
    """

    @classmethod
    def get_effects(cls, op: Operation) -> Set[EffectInstance]:
        if any(isinstance(value.type, MemRefType) for value in (op.operands[0], op.results[0])):
            return _READ_WRITE_EFFECTS
        function = get_lockstep_function(op)
        return (
            _NO_EFFECT
            if function is not None and _is_entry_function(function)
            else _READ_WRITE_EFFECTS
        )


class AnnotationEffect(MemoryEffect):
    """
    Keeps an annotation of a block argument or of a value that has other users.

    Such an annotation constrains the sharding even if its result is unused.
    """

    @classmethod
    def get_effects(cls, op: Operation) -> Set[EffectInstance]:
        source = op.operands[0]
        if "annotate_for_users" in op.properties or isinstance(source.owner, arith.ConstantOp):
            return _NO_EFFECT
        in_use = any(use.operation.name != op.name for use in source.uses)
        return _READ_WRITE_EFFECTS if in_use or isinstance(source.owner, Block) else _NO_EFFECT


@dataclass(frozen=True)
class HasShardPatterns(HasCanonicalizationPatternsTrait):
    @classmethod
    def get_canonicalization_patterns(cls) -> tuple[RewritePattern, ...]:
        return PATTERNS
