"""Side-effect queries that decide whether an op may be erased, deduplicated or hoisted."""

from typing import TypeGuard

from xdsl.dialects import scf
from xdsl.dialects.builtin import MemRefType, ShapedType
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.ir import Operation
from xdsl.traits import IsTerminator, is_side_effect_free

_VALUE_DIALECTS = ("arith", "math", "complex", "tensor", "linalg", "tm_tensor")


def has_value_semantics(op: Operation) -> bool:
    """Return True if the dialect of `op` computes results from operands alone."""
    return op.dialect_name() in _VALUE_DIALECTS


def is_pure(op: Operation) -> bool:
    """Return True if `op` has results and no memory effect, assertion or communication."""
    if not op.results or _has_memrefs(op):
        return False
    dialect = op.dialect_name()
    if dialect in ("shard", "mpi") and any(isinstance(v.type, ShapedType) for v in op.operands):
        return False
    if not has_value_semantics(op) and not isinstance(op, scf.ForOp | scf.IfOp):
        return is_side_effect_free(op)
    return all(
        is_pure(nested) or nested.has_trait(IsTerminator, value_if_unregistered=False)
        for region in op.regions
        for block in region.blocks
        for nested in block.ops
    )


def is_tensor_linalg(op: object) -> TypeGuard[LinalgStructuredOperation]:
    """Return True if `op` is a structured linalg op on tensors rather than memrefs."""
    return isinstance(op, LinalgStructuredOperation) and bool(op.results) and not _has_memrefs(op)


def _has_memrefs(op: Operation) -> bool:
    return any(type(value.type) is MemRefType for value in (*op.operands, *op.results))
